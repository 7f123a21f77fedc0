"""The finishes that have an algebra, in jnp."""

import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from jax_tilereduce._xla import blocks, cpu, cpu_chunks
from jax_tilereduce._xla.cpu import CpuGroup, Windows
from jax_tilereduce._xla.target import Target
from jax_tilereduce._xla.tiling import Tiling, read
from pallas_kernels.core import stages
from pallas_kernels.core.algebra import Algebra, Estimate, first_accurate
from pallas_kernels.core.arrays import Arrays, Shape, broadcast, concatenate, interleaved, is_static
from pallas_kernels.core.finish import Running
from pallas_kernels.core.group import Group
from pallas_kernels.core.grouping import Tiles
from pallas_kernels.core.operation import Operation

_MOST_PADDING = 1 / 8
"""Of an axis. Beyond this its last tile is reduced apart."""


def reduce(operation: Operation, target: Target) -> Arrays:
    if blocks.are_needed(operation, target):
        return blocks.in_blocks(functools.partial(reduce, target=Target("cpu", in_chunk=True)), operation, target)
    shape, grouping = operation.shape, operation.grouping
    target = target._replace(fixed_order=operation.algebra.traits.fixed_order and not target.in_chunk)
    if Tiling(shape, grouping, target).is_padded and is_static(shape) and target.devices == 1:
        # A sum in sequence stays accurate only over short tiles.
        if target.cpu and operation.algebra.traits.monoid and grouping.size(shape) <= 256:
            return _by_windows(operation, target)
        for axis, (n, length) in enumerate(zip(shape, grouping.lengths, strict=True)):
            if length and n > length and -n % length > _MOST_PADDING * n:
                return _with_last_tile_apart(operation, axis, target)
    return _run(operation, target)


def scan(operation: Operation, target: Target) -> Arrays:
    if 0 in operation.shape:
        return tuple(jnp.zeros(y.shape, y.dtype) for y in operation.outputs)
    traits, group = operation.algebra.traits, Tiling(operation.shape, operation.grouping, target).group()
    chunk = 2 * cpu_chunks.CHUNK // len(operation.algebra.state_dtypes)
    along_rows = isinstance(group, CpuGroup) and group.is_large and not group.has_columns()
    stores_states = along_rows and not (traits.monoid or traits.separable or traits.lanes or target.in_chunk)
    if stores_states and math.prod(operation.shape) > 2 * chunk:
        return cpu_chunks.in_chunks(functools.partial(scan, target=target._replace(in_chunk=True)), operation, chunk)
    return scan_outputs(operation, _run(operation.replace(finish=operation.finish.bare), target), target)


def scan_outputs(operation: Operation, results: Arrays, target: Target) -> Arrays:
    """What a `Running` finish writes, from the results of its bare form."""
    finish, elements, shape = operation.finish, operation.elements, operation.shape
    if finish.apply is not None:
        values, where = read(elements, elements.written_out().sources, target)
        results = finish.apply(operation.operands.captured, results, values, Group(shape, valid=where))
    return interleaved(broadcast(results, shape), finish.widths)


def apply(operation: Operation, results: Arrays, groups: Any) -> Arrays:
    """The second pass of an `Applied` finish, given the groups' `results` and their `Tiling` or `Segmenting`."""
    finish, of_groups = operation.finish, (operation.operands.captured, results)
    values, _, (captured, beside), restore = groups.beside(operation.elements, of_groups)
    inputs = captured, beside, values
    applied = cpu.applied(finish, *inputs) if groups.target.one_cpu else finish.apply(*inputs)
    return tuple(output.of(restore(x)) for output, x in zip(finish.outputs, applied, strict=True))


def _run(operation: Operation, target: Target) -> Arrays:
    work = _Work(operation, target)
    if not (isinstance(work.group, CpuGroup) and work.group.is_large) or operation.algebra.traits.lanes:
        return work.results(work.careful())
    estimates, traits = work.estimates(), operation.algebra.traits
    if target.in_chunk or math.prod(operation.shape) < 2 * cpu_chunks.CHUNK:
        return work.results(first_accurate(estimates, work.careful))

    in_chunks = functools.partial(cpu_chunks.in_chunks, functools.partial(_run, target=target._replace(in_chunk=True)))
    # XLA would store elements that it reads twice, although they far outnumber those of their arrays.
    expands = 8 * sum(x.size for x in jax.tree.leaves(operation.elements)) < math.prod(operation.shape)
    if traits.passes == 2 and (expands or (work.group.size <= 8 and not work.group.is_vectorised)):
        return in_chunks(operation)
    if (estimate := next(estimates, None)) is not None:
        state, accurate = estimate
        return cpu_chunks.corrected(work.results(state), work.restored(accurate), lambda: in_chunks(operation))
    # The sums of a derivative have terms in common, with each other or with the casts of the forward pass.
    shares = len(operation.algebra.state_dtypes) > 1 or operation.elements.dtypes[0].itemsize < 4
    if traits.additive and not traits.native and shares:
        return in_chunks(operation)
    reads_once = traits.monoid or traits.additive or isinstance(operation.finish, Running)
    computes = operation.elements.formula or traits.costly_merge
    return in_chunks(operation) if computes and not reads_once else work.results(work.careful())


class _Work:
    """An operation whose tiles are axes of their own."""

    def __init__(self, operation: Operation, target: Target) -> None:
        self._tiling, self._finish = Tiling(operation.shape, operation.grouping, target), operation.finish
        elements, initial, captured, _ = operation.operands
        self._initial = tuple(map(self._tiling.groups, initial))
        self._algebra = operation.algebra.bind(tuple(map(self._tiling.groups, captured)))
        self._read = functools.partial(self._tiling.read, elements)
        self._scans = isinstance(self._finish, Running)
        self.group = self._tiling.group()

    def careful(self) -> Arrays:
        if self._scans:
            return self.group.running(self._algebra, self._read, self._finish)
        return self.group.lift(self._algebra, self._read)

    def estimates(self) -> Iterator[Estimate]:
        complete = self._algebra.finishes and not self._initial
        return self.group.estimates(self._algebra, self._read, self._finish, complete)  # type: ignore[attr-defined]

    def results(self, state: Arrays) -> Arrays:
        shape = self.group.shape if self._scans else self.group.reduced_shape
        return tuple(map(self.restored, _finished(self._algebra, state, self._initial, shape)))

    def restored(self, x: jax.Array) -> jax.Array:
        return self._tiling.from_elements(x) if self._scans else self._tiling.from_groups(x)


def _finished(algebra: Algebra, state: Arrays, initial: Arrays, shape: Shape) -> Arrays:
    state = broadcast(state, shape)
    if initial:
        state = algebra.combine(broadcast(algebra.lift_initial(initial), shape), state)
    return broadcast(algebra.finalize(state), shape)


def _by_windows(operation: Operation, target: Target) -> Arrays:
    elements, grouping = operation.elements.written_out(), operation.grouping
    values, where = read(elements, elements.sources, target)
    axes = tuple(axis for axis, length in enumerate(grouping.lengths) if length != 1)
    group = Windows(operation.shape, axes, where, target=target, window=grouping.tile_shape(operation.shape))
    algebra = operation.algebra
    return _finished(algebra, algebra.lift(values, group), operation.operands.initial, group.reduced_shape)


def _with_last_tile_apart(operation: Operation, axis: int, target: Target) -> Arrays:
    lengths, tile_shape = operation.grouping.lengths, operation.grouping.tile_shape(operation.shape)
    length, inner = tile_shape[axis], math.prod(tile_shape[axis + 1 :])
    rest = operation.shape[axis] % length
    whole = operation.shape[axis] - rest

    def states(start: int, size: int, length: int) -> Arrays:
        piece = cpu_chunks.piece(stages.pieces(operation), axis, start, size)
        tiles = Tiles((*lengths[:axis], length, *lengths[axis + 1 :]))
        return reduce(piece.replace(grouping=tiles), target._replace(fused=True))

    def in_a_whole_tile(position: jax.Array) -> jax.Array:
        outer, within = jnp.divmod(position, rest * inner)
        return outer * (length * inner) + within

    last = operation.algebra.relocate(states(whole, rest, rest), in_a_whole_tile)
    joined = concatenate([states(0, whole, length), last], axis)
    return reduce(stages.merge(operation, joined, Tiles.along([], len(lengths))), target)
