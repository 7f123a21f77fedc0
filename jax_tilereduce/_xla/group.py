"""Groups that are whole arrays inside XLA."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.algebra import AND, OR, XOR, Algebra, Arrays, Combine, Group, Monoid, broadcast, pairwise, sliced

_SYMBOLIC_CHUNK = 1024


@dataclasses.dataclass(frozen=True)
class XlaGroup(Group):
    partitioned: bool = False
    """Whether XLA may have spread the elements over devices."""

    def lift(self, algebra: Algebra, values: Arrays) -> Arrays:
        return algebra.lift(values, self)

    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        dtype = x.dtype if dtype is None else dtype
        if self.partitioned and (monoid is XOR or (monoid in (AND, OR) and dtype != np.bool_)):
            # No all-reduce is bitwise.
            identity = (jnp.asarray(monoid.identity(dtype)),)
            return self.fold(lambda a, b: (monoid.combine(a[0], b[0]),), identity, (x.astype(dtype),))[0]
        result = super().reduce(monoid, x, dtype)
        if (
            self.partitioned
            and self.axes
            and monoid.combine in (lax.max, lax.min)
            and jnp.issubdtype(dtype, jnp.floating)
        ):
            # An all-reduce may lose a NaN.
            return jnp.where(super().reduce(OR, x != x), np.nan, result)
        return result

    def exp(self, x: jax.Array) -> jax.Array:
        return jnp.exp(x)

    def fold_axis(self, combine: Combine, identity: Arrays, states: Arrays, axis: int) -> Arrays:
        n = states[0].shape[axis]
        if not isinstance(n, int):
            return _in_chunks(combine, identity, states, axis)[0]
        return pairwise(combine, states, axis) if n else broadcast(identity, _resized(states[0], axis, 1))

    def accumulate(
        self, monoid: Monoid | None, combine: Combine, identity: Arrays, states: Arrays, axis: int, reverse: bool
    ) -> Arrays:
        """The inclusive scan of `states` along `axis`."""
        if monoid is not None and monoid.accumulate is not None and states[0].dtype != np.bool_:
            return (monoid.accumulate(states[0], axis, reverse),)
        if isinstance(states[0].shape[axis], int):
            return tuple(lax.associative_scan(combine, states, reverse, axis))

        def ordered(arrays: Arrays) -> Arrays:
            return tuple(jnp.flip(x, axis) for x in arrays) if reverse else arrays

        return ordered(_in_chunks(combine, identity, ordered(states), axis)[1])


def _resized(x: jax.Array, axis: int, *lengths: Any) -> tuple[Any, ...]:
    return *x.shape[:axis], *lengths, *x.shape[axis + 1 :]


def _in_chunks(combine: Combine, identity: Arrays, states: Arrays, axis: int) -> tuple[Arrays, Arrays]:
    """The total and the running totals along an axis whose symbolic length allows no fixed tree."""
    n = states[0].shape[axis]
    count = (n + _SYMBOLIC_CHUNK - 1) // _SYMBOLIC_CHUNK
    padded = count * _SYMBOLIC_CHUNK

    def chunked(x: jax.Array, fill: jax.Array) -> jax.Array:
        x = lax.concatenate([x, jnp.broadcast_to(fill, _resized(x, axis, padded - n))], axis)
        return jnp.moveaxis(x.reshape(_resized(x, axis, count, _SYMBOLIC_CHUNK)), axis, 0)

    def step(carry: Arrays, chunk: Arrays) -> tuple[Arrays, Arrays]:
        running = broadcast(combine(carry, lax.associative_scan(combine, chunk, axis=axis)), chunk[0].shape)
        return sliced(running, axis, _SYMBOLIC_CHUNK - 1, _SYMBOLIC_CHUNK), running

    def joined(x: jax.Array) -> jax.Array:
        x = jnp.moveaxis(x, 0, axis).reshape(_resized(states[0], axis, padded))
        return lax.pad(x, np.zeros((), x.dtype), [(0, (n - padded) * (i == axis), 0) for i in range(x.ndim)])

    start = broadcast(identity, _resized(states[0], axis, 1))
    total, running = lax.scan(step, start, tuple(map(chunked, states, identity)))
    return total, tuple(map(joined, running))
