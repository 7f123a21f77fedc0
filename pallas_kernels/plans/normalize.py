"""Plans the normalize kernel, for tiles that fit the registers of a block."""

import dataclasses
import math
from fractions import Fraction

import jax
import numpy as np

from pallas_kernels.core.arrays import Arrays
from pallas_kernels.core.finish import Output
from pallas_kernels.core.operation import Operation
from pallas_kernels.gpu import WARP, WARPGROUP, Gpu
from pallas_kernels.plans import fixed, tuning
from pallas_kernels.plans.launch import Launch
from pallas_kernels.plans.layout import VECTOR_BYTES, Layout, Packet, Stream, ceil_div

_REGISTERS, _THREAD_REGISTERS, _SPARE_REGISTERS = 2**16, 255, 32
_MAX_THREADS = 512
"""With more, the spare registers would outnumber those that hold elements."""
_MAX_ABREAST = 4
"""Each tile of a thread takes its own steps across the team."""


def launches(operation: Operation, gpu: Gpu) -> Arrays:
    layout, outputs, finish = lay_out(operation, gpu), list(operation.outputs), operation.finish
    assert layout is not None, "tiles that do not fit take a reduction and a second pass"
    leading = _summed_leading_axes(operation)
    rows = math.prod(operation.shape[:leading])
    slots = min(rows, layout.blocks * layout.teams_per_block * rows // layout.teams)
    partial_shape = (slots, *(1,) * (leading - 1), *operation.shape[leading:])
    for i, output in enumerate(finish.outputs):
        if output.summed:
            outputs[i] = jax.ShapeDtypeStruct(partial_shape, output.accumulator)
    results = Launch(f"tile_normalize_{operation.algebra.name}", layout, tuple(outputs), gpu)(operation)
    # The slots lie along the first axis, which an output does not count as summed if its length is 1.
    over_slots = (y._replace(summed=tuple(sorted({0, *y.summed}))) if y.summed else y for y in finish.outputs)
    return *map(Output.of, over_slots, results), *results[len(finish.outputs) :]


def capacity(arrays: int) -> int:
    """About the most elements of a tile that fit, if a thread holds so many arrays."""
    return _MAX_THREADS * _room(_MAX_THREADS) // arrays


def lay_out(operation: Operation, gpu: Gpu) -> Layout | None:
    """None if the tiles do not fit."""
    if operation.algebra.traits.fixed_order:
        return fixed.normalize(operation, _MAX_THREADS, _room(_MAX_THREADS))
    table, outputs = tuning.TUNING, operation.finish.outputs
    sums = sum(bool(output.summed) for output in outputs)
    rows = math.prod(operation.shape[: _summed_leading_axes(operation)])
    if sums and rows == 1:  # No thread would have anything to add up.
        return None
    stream = Stream.of(operation, written=[output.dtype for output in outputs if not output.summed])
    if not stream.geometry.along_rows and stream.packet.run == 1:
        abreast = max(n for n in range(1, _MAX_ABREAST + 1) if stream.packet.abreast % n == 0)
        stream = dataclasses.replace(stream, packet=Packet(1, abreast))
    # Without sums to keep, what broadcasts is loaded late and is soon dead.
    held = [x for x in jax.tree.leaves(operation.elements) if sums or math.prod(x.shape) == math.prod(operation.shape)]
    words = max(1, sum(ceil_div(x.dtype.itemsize, 4) for x in held)) + sums
    if (shape := _team(stream, words, operation.algebra.traits.commutative, gpu)) is None:
        return None

    team, span = shape
    loads = stream.loads(table.bytes_in_flight, table.max_elements // words)
    unroll = ceil_div(stream.packets, team)
    layout = stream.layout(team, span, max(loads, unroll), 1, gpu.cores * table.min_blocks_per_core * WARPGROUP)
    return _with_rounds(layout, rows, gpu) if sums else layout


def _room(threads: int) -> int:
    """The registers of a thread that can hold elements. Working on them takes a third as many again."""
    return (min(_THREAD_REGISTERS, _REGISTERS // max(WARPGROUP, threads)) - _SPARE_REGISTERS) * 3 // 4


def _team(stream: Stream, words: int, commutative: bool, gpu: Gpu) -> tuple[int, int] | None:
    """The smallest team, and its span, in which each thread holds little. Failing that, any that holds the tile."""
    table, fitting = tuning.TUNING, []
    least, widest = stream.least_team(table.max_loads, table.held_column_span)
    if stream.geometry.along_rows and stream.packets > 4 and 4 <= stream.itemsize < VECTOR_BYTES / stream.packet.run:
        least = max(least, 2)  # Narrow stores that each touch their own sector take twice as long.
    sector = max(1, 32 // (stream.packet.abreast * stream.itemsize))
    for team in (1 << power for power in range(_MAX_THREADS.bit_length()) if 1 << power >= least):
        span = 1 if team == 1 else min(widest, _MAX_THREADS // team)
        elements = ceil_div(stream.packets, team) * math.prod(stream.packet)
        if span < min(widest, sector) * (team > 1) or elements * words > _room(team * span):
            continue
        # Warps exchange one state for each tile, or to keep an order, one for each packet.
        states = stream.packet.abreast * (1 if commutative else ceil_div(stream.packets, team))
        if (
            team * span > WARP
            and 4 * (stream.state_words + 1) * states * max(WARPGROUP, team * span) > gpu.shared_bytes // 2
        ):
            continue
        small = stream.geometry.along_rows and team < table.large_team
        preferred = table.held_row_elements if small else table.max_elements
        if elements <= preferred and elements * words <= table.held_words:
            return team, span
        fitting.append((team, span))
    return fitting[-1] if fitting else None


def _summed_leading_axes(operation: Operation) -> int:
    """How many kept axes at the front every summed output is summed over, or has no choice about."""
    summed = [output.summed for output in operation.finish.outputs if output.summed]
    pairs = enumerate(zip(operation.shape, operation.grouping.lengths, strict=True))
    shared = [n == 1 or (length == 1 and all(axis in axes for axes in summed)) for axis, (n, length) in pairs]
    return int(np.argmin([*shared, False])) if summed else 0


def _with_rounds(layout: Layout, rows: int, gpu: Gpu) -> Layout:
    """As many blocks as run at once, each of which visits the same places of many rows and leaves one row of sums."""
    layout = dataclasses.replace(layout, repeat=1)
    # The fewest blocks that take whole rows. A team may take several short rows, or parts of two.
    unit = Fraction(layout.teams, rows * layout.teams_per_block).numerator
    wanted = gpu.cores * tuning.TUNING.resident_threads // layout.threads
    blocks = ceil_div(ceil_div(layout.blocks, ceil_div(layout.blocks, wanted)), unit) * unit
    return layout if blocks >= layout.blocks else dataclasses.replace(layout, resident=blocks)
