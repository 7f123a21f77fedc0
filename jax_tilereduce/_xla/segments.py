"""Segments in jnp. A reduction takes each piece as a masked row, and a scan starts again at a flag."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._tracing.varying import vary, varying_axes
from jax_tilereduce._xla import algebraic
from jax_tilereduce._xla.group import delayed
from jax_tilereduce._xla.target import ANYWHERE, Target
from jax_tilereduce._xla.tiling import read
from pallas_kernels.core import segments, stages
from pallas_kernels.core.arrays import Arrays, Shape, all_of, broadcast, choose, is_static
from pallas_kernels.core.elements import Elements, Operands
from pallas_kernels.core.finish import Running
from pallas_kernels.core.group import Group
from pallas_kernels.core.grouping import Tiles
from pallas_kernels.core.operation import Operation

_CARRY_COST = 32
"""Of one tail's carry, in elements gathered."""
_SCATTER_CHUNK = 64
"""A scatter adds in sequence, which stays accurate for this many."""
_SCATTERS = {lax.add: "add", lax.max: "max", lax.min: "min"}


def count_below(ascending: jax.Array, limits: jax.Array) -> jax.Array:
    """For each limit, how many entries are less."""
    if not is_static(ascending.shape):  # `jnp.searchsorted` needs to know the length.
        none = vary(jnp.zeros_like(limits, np.int32), varying_axes((ascending, limits)))
        return segments.bisect(lambda count: ascending[count - 1] < limits, ascending.size, none)
    # Unrolled, the bisection is one launch on a GPU, but can take half a minute to compile for a CPU.
    unrolled = functools.partial(jnp.searchsorted, method="scan_unrolled")
    return lax.platform_dependent(ascending, limits, cpu=jnp.searchsorted, default=unrolled)


@dataclasses.dataclass(frozen=True)
class Segmenting:
    """Lines up what belongs to the segments with their elements, as `Tiling` does for tiles."""

    shape: Shape
    axis: int
    offsets: jax.Array
    target: Target = ANYWHERE

    @classmethod
    def of(cls, operation: Operation, target: Target = ANYWHERE) -> Any:
        return cls(operation.shape, operation.grouping.axis, operation.operands.bounds[0], target)  # type: ignore[attr-defined]

    @functools.cached_property
    def limits(self) -> tuple[jax.Array, jax.Array]:
        """Where each segment begins and ends."""
        count = self.offsets.shape[self.axis] - 1
        offsets = segments.within(self.offsets, self.shape[self.axis])
        begin, end = (lax.slice_in_dim(offsets, i, count + i, axis=self.axis) for i in range(2))
        return begin, jnp.maximum(begin, end)

    @functools.cached_property
    def ids(self) -> jax.Array:
        return self.owners(1, self.shape[self.axis])

    def owners(self, step: int, count: int) -> jax.Array:
        """The segments of `count` rows that lie `step` apart."""

        def by_search(begins: jax.Array) -> jax.Array:
            rows = jnp.arange(count, dtype=begins.dtype) * step
            return count_below(begins[1:], rows + 1)

        def by_counting(begins: jax.Array) -> jax.Array:
            """Several times as fast, but a GPU would need atomics."""
            return jnp.zeros(count, np.int32).at[(begins[1:] + (step - 1)) // step].add(1, mode="drop").cumsum()

        return jnp.apply_along_axis(by_counting if self.target.cpu else by_search, self.axis, self.limits[0])

    def take(self, x: jax.Array, index: jax.Array) -> jax.Array:
        return segments.take(x, index, self.axis)

    def spread(self, x: jax.Array) -> jax.Array:
        """An array that broadcasts to the segments, as one that broadcasts to the elements."""
        if 0 in x.shape:
            return jnp.zeros((*x.shape[: self.axis], 1, *x.shape[self.axis + 1 :]), x.dtype)
        return self.take(x, self.ids)

    def inside(self) -> jax.Array:
        """Which elements lie in a segment."""
        first, last = (lax.index_in_dim(self.offsets, i, self.axis) for i in (0, self.offsets.shape[self.axis] - 1))
        rows = self.along(jnp.arange(self.shape[self.axis], dtype=self.offsets.dtype))
        return (first <= rows) & (rows < last)

    def along(self, vector: jax.Array) -> jax.Array:
        return jnp.expand_dims(vector, [i for i in range(len(self.shape)) if i != self.axis])

    def beside(self, elements: Elements, of_groups: Any) -> tuple[Arrays, Group, Any, Callable[[jax.Array], jax.Array]]:
        values, where = read(elements, elements.written_out().sources, self.target)
        group, restore = (
            Group(self.shape, valid=all_of(where, self.inside())),
            functools.partial(jnp.broadcast_to, shape=self.shape),
        )
        return values, group, jax.tree.map(self.spread, of_groups), restore

    def totals(self, running: Arrays, identity: Arrays, reverse: bool) -> Arrays:
        """Where an inclusive scan ends in each segment."""
        begin, end = self.limits
        return choose(begin < end, tuple(self.take(x, begin if reverse else end - 1) for x in running), identity)

    def finished(self, operation: Operation, running: Arrays, earlier: Arrays) -> Arrays:
        """The results of a scan, from its inclusive states and the state, if any, that each segment starts from."""
        finish, algebra = operation.finish, operation.algebra.bind(operation.operands.captured)
        if finish.exclusive:
            before = delayed(running, algebra.identity(), self.axis, finish.reverse)
            running = choose(segments.starts(self.ids, self.axis, finish.reverse), algebra.identity(), before)
        if earlier:
            running = algebra.combine(broadcast(tuple(map(self.spread, earlier)), self.shape), running)
        return broadcast(algebra.finalize(running), self.shape)


def scan(operation: Operation, target: Target) -> Arrays:
    if 0 in operation.shape:
        return algebraic.scan(operation, target)
    groups, (elements, initial, captured, _) = Segmenting.of(operation, target), operation.operands
    axis, reverse = groups.axis, operation.finish.reverse
    values, where = read(elements, elements.written_out().sources, target)
    flagged = Elements((*values, segments.starts(groups.ids, axis, reverse)), where, extent=operation.shape)
    algebra = segments.Restarting(stages.ToStates(operation.algebra))
    whole = Operation(
        Operands(flagged, (), captured), Tiles(operation.grouping.lengths), algebra, Running(axis, reverse)
    )
    earlier = initial and operation.algebra.bind(captured).lift_initial(initial)
    return algebraic.scan_outputs(operation, groups.finished(operation, algebraic.scan(whole, target), earlier), target)


def reduce(operation: Operation, target: Target) -> Arrays:
    groups, algebra = Segmenting.of(operation, target), operation.algebra.bind(operation.operands.captured)
    if 0 in operation.shape or 0 in operation.counts:
        states = broadcast(algebra.identity(), operation.counts)
    else:
        length, count = operation.shape[groups.axis], operation.counts[groups.axis]
        scatters = _scatters(operation, target)
        chunk = _SCATTER_CHUNK if scatters else _chunk(length, count)
        begin, end = groups.limits
        last, tails = segments.Piece.of(begin, end, chunk), segments.tail_count(length, chunk)
        # The last of these cuts is past the end. It keeps a symbolic number of them from being zero.
        ids = lax.slice_in_dim(groups.owners(chunk, tails + 2), 1, tails + 2, axis=groups.axis)
        states, before_cuts = (_by_scatter if scatters else _by_gather)(operation, groups, last, ids, chunk)
        if tails != 0:
            carries = algebraic.scan(segments.carries(operation, before_cuts, ids), target._replace(fused=False))
            carries = tuple(groups.take(x, jnp.maximum(last.start // chunk, 1) - 1) for x in carries)
            states = algebra.combine(
                broadcast(choose(last.continues, carries, algebra.identity()), operation.counts), states
            )
    return algebraic.reduce(stages.merge(operation, states, Tiles.along([], len(operation.shape))), target)


def _chunk(length: int, count: int) -> int:
    """Each segment gathers two chunks, and each chunk has one carry."""
    if not is_static((length, count)):
        return _CARRY_COST
    mean = -(-length // count)
    return 1 << max(1, min(mean, math.isqrt(_CARRY_COST * mean)).bit_length() - 1)


def _by_gather(
    operation: Operation, groups: Segmenting, last: segments.Piece, ids: jax.Array, chunk: int
) -> tuple[Arrays, Arrays]:
    """The states of the last pieces and of the tails. A tail is empty, its segment's first piece or a whole chunk."""
    axis, (begin, end), (elements, _, captured, _) = groups.axis, groups.limits, operation.operands
    first_rows = groups.along(jnp.arange(ids.shape[axis], dtype=begin.dtype)) * chunk
    if groups.target.differentiated:  # What lies in no segment may be NaN.
        elements = Elements(elements.arrays, all_of(elements.where, groups.inside()))

    operands, tiles = (
        Operands(elements, (), tuple(groups.take(x, ids) for x in captured)),
        Tiles.along([axis], ids.ndim, chunk),
    )
    whole = algebraic.reduce(Operation(operands, tiles, stages.ToStates(operation.algebra)), groups.target)
    whole = operation.algebra.relocate(whole, lambda position: position + first_rows.astype(position.dtype))
    firsts = _piece_states(operation, groups, begin, jnp.minimum(end, (begin // chunk + 1) * chunk), chunk)
    began, nothing = groups.take(begin, ids), operation.algebra.bind(operands.captured).identity()
    tails = choose(began < first_rows + chunk, tuple(groups.take(x, ids) for x in firsts), nothing)
    tails = choose(began <= first_rows, whole, tails)
    return _piece_states(operation, groups, last.start, last.stop, chunk), tails


def _piece_states(operation: Operation, groups: Segmenting, start: jax.Array, stop: jax.Array, chunk: int) -> Arrays:
    """Of one piece for each segment, which is gathered as a row of `chunk` elements and masked."""
    axis, elements, target = (
        groups.axis,
        operation.elements.written_out(),
        groups.target._replace(fused=True),
    )
    algebra, counts = stages.ToStates(operation.algebra), operation.counts

    def widened(x: jax.Array) -> jax.Array:
        return jnp.expand_dims(x, axis + 1)

    rows = widened(start) + jnp.expand_dims(groups.along(jnp.arange(chunk, dtype=start.dtype)), axis)

    def gathered(x: jax.Array) -> jax.Array:
        if x.shape[axis] == 1:
            return widened(x)
        x = groups.take(x, lax.collapse(rows, axis, axis + 2))
        return x.reshape(*x.shape[:axis], counts[axis], chunk, *x.shape[axis + 1 :])

    values, where = read(elements, tuple(map(gathered, elements.sources)), target)
    shape = (*counts[: axis + 1], chunk, *counts[axis + 1 :])
    pieces = Elements(values, all_of(where, rows < widened(stop)), extent=shape)
    operands = Operands(pieces, (), tuple(map(widened, operation.operands.captured)))
    states = algebraic.reduce(Operation(operands, Tiles.along([axis + 1], len(shape)), algebra), target)
    return algebra.relocate(
        tuple(x.squeeze(axis + 1) for x in states), lambda position: position + start.astype(position.dtype)
    )


def _scatters(operation: Operation, target: Target) -> bool:
    """A CPU stores what it gathers, which for short segments is all the elements twice."""
    traits, axis = operation.algebra.traits, operation.grouping.axis  # type: ignore[attr-defined]
    shapes = (*operation.shape, *operation.counts, *operation.operands.bounds[0].shape)
    if not (target.one_cpu and is_static(shapes) and operation.operands.bounds[0].size == operation.counts[axis] + 1):
        return False
    named = traits.additive or (traits.monoid is not None and traits.monoid.combine in _SCATTERS)
    return named and operation.shape[axis] < 512 * operation.counts[axis]


def _by_scatter(
    operation: Operation, groups: Segmenting, last: segments.Piece, ids: jax.Array, chunk: int
) -> tuple[Arrays, Arrays]:
    """Numbers the pieces in order, and scatters the states of single elements to them."""
    axis, (elements, _, captured, _), cuts = groups.axis, operation.operands, ids.shape[groups.axis]
    values, where = read(elements, elements.written_out().sources, groups.target)
    algebra, length = operation.algebra.bind(tuple(map(groups.spread, captured))), operation.shape[axis]
    (begin, end), scatter = (
        groups.limits,
        _SCATTERS[lax.add if algebra.traits.additive else algebra.traits.monoid.combine],
    )
    numbering = _Numbering.of(jnp.append(jnp.where(begin < end, begin, length), end.max()), length, chunk)

    def scattered(x: jax.Array, identity: jax.Array) -> jax.Array:
        bins = jnp.full((*x.shape[:axis], begin.size + cuts + 1, *x.shape[axis + 1 :]), identity)
        places = bins.at[(slice(None),) * axis + (numbering.of_all[:length],)]
        return getattr(places, scatter)(x, mode="drop", wrap_negative_indices=False)

    def piece_before(stop: jax.Array, exists: jax.Array) -> Arrays:
        found = tuple(groups.take(x, numbering.at(jnp.maximum(stop, 1) - 1)) for x in pieces)
        return choose(exists, found, algebra.identity())

    states = broadcast(algebra.lift(values, Group(operation.shape, valid=where)), operation.shape)
    pieces, cut = tuple(map(scattered, states, algebra.identity())), groups.along(jnp.arange(1, cuts + 1)) * chunk
    return piece_before(last.stop, begin < end), piece_before(cut, groups.take(begin, ids) < cut)


class _Numbering(NamedTuple):
    """Which piece each element is in, from one bit for each. A running sum over all of them is far slower."""

    starts: jax.Array
    """A bit is set where a piece starts."""
    earlier: jax.Array
    """For each word, how many pieces start before it, less one."""

    @classmethod
    def of(cls, starts: jax.Array, length: int, chunk: int) -> "_Numbering":
        """`starts` are distinct, or else at the `length`. A piece also starts at each cut."""
        words = jnp.arange(-(-length // 32))
        bits = jnp.where(starts < length, 1 << (starts & 31).astype(np.uint32), 0)
        marks = jnp.zeros(words.size, np.uint32).at[starts >> 5].add(bits, mode="drop") | (words * 32 % chunk == 0)
        counts = lax.population_count(marks).astype(np.int32)
        return cls(marks, counts.cumsum() - counts - 1)

    @property
    def of_all(self) -> jax.Array:
        return _counted(self.starts[:, None], self.earlier[:, None], jnp.arange(32)).reshape(-1)

    def at(self, position: jax.Array) -> jax.Array:
        starts, earlier = (x.at[position >> 5].get(mode="clip") for x in self)
        return _counted(starts, earlier, position & 31)


def _counted(word: jax.Array, earlier: jax.Array, bit: jax.Array) -> jax.Array:
    return earlier + lax.population_count(word << (31 - bit).astype(np.uint32)).astype(np.int32)
