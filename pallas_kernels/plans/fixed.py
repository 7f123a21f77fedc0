"""Layouts in which a tile's elements meet in an order that depends on nothing but the tile's shape and dtype.

That order is set by the run, the team, the unroll, the steps and the splits. The number of tiles, their place in memory
and the GPU may choose only which tiles share a thread or a block.
"""

import dataclasses
import math

from pallas_kernels.core.operation import Operation
from pallas_kernels.gpu import WARP, WARPGROUP
from pallas_kernels.plans import tuning
from pallas_kernels.plans.layout import VECTOR_BYTES, Layout, Packet, Stream, ceil_div, ceil_power, floor_power

_STEPS = 16
"""A tile that would take more has a larger team, and then more splits."""
_SECTOR_BYTES = 32


def reduce(operation: Operation) -> Layout:
    stream, table = _stream(operation), tuning.TUNING
    loads = stream.loads(table.bytes_in_flight, table.max_elements)
    team = min(ceil_power(ceil_div(stream.packets, loads)), WARP)
    if _may_cross_warps(operation, stream) and stream.packets > team * loads * _STEPS:
        team = WARPGROUP
    return _layout(operation, stream, team, loads, ceil_div(stream.packets, team * loads * _STEPS), 2 * WARPGROUP)


def normalize(operation: Operation, most_threads: int, most_elements: int) -> Layout | None:
    """None if a tile does not fit so many threads, each with so many elements."""
    stream = _stream(operation)
    size, least = stream.geometry.tile_size, min(floor_power(stream.packets), 2)
    team = min(max(least, ceil_power(ceil_div(size, tuning.TUNING.held_row_elements))), most_threads)
    if size > team * most_elements or (team > WARP and not _may_cross_warps(operation, stream)):
        return None
    return _layout(operation, stream, team, ceil_div(stream.packets, team), 1, most_threads)


def _stream(operation: Operation) -> Stream:
    """It goes by the values, since which arrays they are absorbed from depends on the batch."""
    stream, itemsize = Stream.of(operation), operation.elements.dtypes[0].itemsize
    lengths = zip(operation.shape, operation.grouping.tile_shape(operation.shape), strict=True)
    *_, innermost = (1, 1), *((n, length) for n, length in lengths if length > 1)
    run = math.gcd(VECTOR_BYTES // itemsize, *innermost) if stream.geometry.width == 1 else 1
    return dataclasses.replace(
        stream, packet=Packet(run, 1), itemsize=itemsize, element_bytes=itemsize * stream.geometry.width
    )


def _may_cross_warps(operation: Operation, stream: Stream) -> bool:
    return operation.algebra.traits.commutative and stream.state_words <= tuning.TUNING.max_state_words


def _layout(operation: Operation, stream: Stream, team: int, loads: int, splits: int, most_threads: int) -> Layout:
    table, span = tuning.TUNING, 1
    if not stream.geometry.along_rows:
        room = min(table.max_elements // (stream.packet.run * loads), table.max_state_words // stream.state_words)
        abreast = math.gcd(VECTOR_BYTES // stream.itemsize, stream.columns, floor_power(max(1, room)))
        stream = dataclasses.replace(stream, packet=stream.packet._replace(abreast=abreast))
        reach = most_threads if _may_cross_warps(operation, stream) else WARP
        wanted = min(ceil_div(_SECTOR_BYTES, abreast * stream.itemsize), floor_power(stream.columns))
        span = min(wanted, reach // team) if team > 1 else 1
    return dataclasses.replace(stream.layout(team, span, loads, splits, enough=1), repeat=1)
