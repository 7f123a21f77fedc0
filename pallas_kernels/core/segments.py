"""Cuts segments into pieces of bounded length, so that no long segment holds up a thread.

The axis is cut at every multiple of `chunk`. A piece ends either at such a cut, and is the *tail* of the
chunk before it, or at the end of its segment, and is that segment's *last*. Every element is in one piece.

    segments  a a a a a a a a a b c c c c
    cuts             |       |       |
    pieces    tail    tail    l l t t l l      (t for tail, l for last)

The tails are few. A scan of their states, which starts again for each segment, gives the *carry* at each
cut: all of its segment that comes before. Any piece then needs only the carry at its start.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core import stages
from pallas_kernels.core.algebra import Traits, Wrapper
from pallas_kernels.core.arrays import Arrays, broadcast, choose
from pallas_kernels.core.elements import Elements, Operands
from pallas_kernels.core.finish import Running
from pallas_kernels.core.group import Group
from pallas_kernels.core.grouping import Tiles
from pallas_kernels.core.operation import Operation


class Piece(NamedTuple):
    start: jax.Array
    stop: jax.Array
    continues: jax.Array
    """Whether its segment began earlier, so that the carry at cut `start / chunk` comes first."""

    @classmethod
    def of(cls, begin: jax.Array, stop: jax.Array, chunk: int) -> "Piece":
        """The piece that ends at `stop`, of the segment that starts at `begin`."""
        size = np.array(chunk, stop.dtype)
        start = jnp.maximum(begin, lax.div(jnp.maximum(stop, 1) - 1, size) * size)
        return cls(start, stop, begin < start)


def tail_stop(begin: jax.Array, end: jax.Array, cut: jax.Array) -> jax.Array:
    """A segment that does not go on through the cut has an empty tail there."""
    return jnp.where((begin < cut) & (cut < end), cut, begin)


def within(offsets: jax.Array, length: int) -> jax.Array:
    """Safe to index with, whatever they hold."""
    most = min(length, jnp.iinfo(offsets.dtype).max) if isinstance(length, int) else length
    return jnp.clip(offsets, 0, jnp.asarray(most, offsets.dtype))


def tail_count(length: int, chunk: int) -> int:
    return (length + chunk - 1) // chunk - 1


def bisect(holds: Callable[[jax.Array], jax.Array], highest: int, zeros: jax.Array) -> jax.Array:
    """The last index up to `highest` at which a condition that never comes back still `holds`, or else 0."""

    def halve(state: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        step, found = state
        further = jnp.minimum(found + step, jnp.asarray(highest, found.dtype))
        return step >> 1, jnp.where(holds(further), further, found)

    first = 1 << ((highest + 1).bit_length() - 1 if isinstance(highest, int) else 30)
    return lax.while_loop(lambda state: state[0] > 0, halve, (jnp.asarray(first, zeros.dtype), zeros))[1]


def starts(ids: jax.Array, axis: int, reverse: bool = False) -> jax.Array:
    """Where a scan meets a new id."""
    position = lax.broadcasted_iota(np.int32, ids.shape, axis)
    return (ids != jnp.roll(ids, -1 if reverse else 1, axis)) | (position == (ids.shape[axis] - 1 if reverse else 0))


def take(x: jax.Array, index: jax.Array, axis: int) -> jax.Array:
    """Entries along `axis`, of an array that may broadcast there or have further axes of its own."""
    if x.shape[axis] == 1:
        return x
    if index.size == index.shape[axis]:  # XLA copies whole rows faster than single entries.
        return jnp.take(x, index.reshape(-1), axis, mode="clip")
    return jnp.take_along_axis(x, index, axis, mode="clip")


def carries(operation: Operation, tails: Arrays, ids: jax.Array) -> Operation:
    """The scan that gives the carries, from the states of the `tails` and their segments' `ids`."""
    axis, rank = operation.grouping.axis, operation.grouping.rank  # type: ignore[attr-defined]
    merged = stages.pieces(stages.merge(operation, tails, Tiles.along([axis], rank)))
    # What differs from one segment to the next serves only `lift` and `finalize`.
    captured = tuple(lax.slice_in_dim(x, 0, 1, axis=axis) for x in merged.operands.captured)
    operands = Operands(Elements((*tails, starts(ids, axis))), (), captured)
    return merged.replace(operands=operands, algebra=Restarting(merged.algebra), finish=Running(axis))


class Restarting(Wrapper):
    """For a scan that starts again wherever the last of the values is true. That flag also leads the state."""

    @property
    def traits(self) -> Traits:
        return Traits(commutative=False, passes=3, native=False, lanes=self.inner.traits.lanes)

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return np.dtype(bool), *self.inner.state_dtypes

    def identity(self) -> Arrays:
        return jnp.asarray(False), *self.inner.identity()

    def lift(self, values: Arrays, group: Group) -> Arrays:
        states = self.inner.lift(values[:-1], dataclasses.replace(group, axes=(), strides=()))
        states = broadcast((values[-1], *states), group.shape)
        return group.fold(self.combine, self.identity(), states) if group.axes else states

    def estimator(self) -> None:
        return None

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return left[0] | right[0], *self.inner.combine(choose(right[0], self.inner.identity(), left[1:]), right[1:])

    def finalize(self, state: Arrays) -> Arrays:
        return self.inner.finalize(state[1:])
