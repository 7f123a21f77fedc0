"""The elements that share a result, as an operator sees them."""

import dataclasses
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core import floats
from pallas_kernels.core.arrays import Arrays, Combine, Shape, pairwise
from pallas_kernels.core.monoids import ADD, MIN, MUL, Monoid

LONGEST_PRODUCT = 64
"""This many mantissas cannot overflow."""


@dataclasses.dataclass(frozen=True)
class Group:
    """Elements of `shape` that share a result along `axes`. Reductions keep those axes.

    This class serves one thread's registers. Subclasses serve whole arrays inside XLA.
    """

    shape: Shape
    axes: tuple[int, ...] = ()
    valid: jax.Array | None = None
    origin: jax.Array | int = 0
    """Where in its tile each group's first element lies."""
    strides: tuple[int, ...] = ()
    """How far one step along each of `axes` moves in the tile."""

    @property
    def reduced_shape(self) -> Shape:
        return tuple(1 if axis in self.axes else n for axis, n in enumerate(self.shape))

    @property
    def size(self) -> int:
        return math.prod(self.shape[axis] for axis in self.axes)

    def masked(self, x: jax.Array, fill: jax.typing.ArrayLike) -> jax.Array:
        x = jnp.broadcast_to(x, self.shape)
        return x if self.valid is None else jnp.where(self.valid, x, fill)

    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        """Accumulates in `dtype`, which is that of `x` by default."""
        x = x if dtype is None else x.astype(dtype)
        x = self.masked(x, monoid.identity(x.dtype))
        return lax.expand_dims(monoid.reduce(x, self.axes), self.axes) if self.axes else x

    def held(self, x: jax.Array) -> jax.Array:
        """`x`, which several reductions are about to read. If a group has a NaN, it may become all NaN."""
        return x

    def unshared(self, x: jax.Array) -> jax.Array:
        """`x`, for a reduction that should share no work on it with those that follow."""
        return x

    def rounded(self, product: jax.Array) -> jax.Array:
        """A product of each group that all its readers must see alike. A multiply-add would skip its rounding."""
        return lax.optimization_barrier(product)

    def near(self, mean: jax.Array) -> jax.Array:
        """The `mean` of the first value, or anything that is within about a hundred standard deviations of it."""
        return mean

    def exp(self, x: jax.Array) -> jax.Array:
        """For x <= 0, where the rough one errs by under 1e-7."""
        return floats.rough_exp(x) if x.dtype == np.float32 else jnp.exp(x)

    def count(self, dtype: np.dtype) -> jax.Array:
        if self.valid is None:
            return jnp.full(self.reduced_shape, self.size, dtype)
        return self.reduce(ADD, self.valid, dtype)

    def offsets(self, dtype: np.dtype) -> jax.Array:
        """Of each element from its group's origin."""
        steps = zip(self.axes, self.strides, strict=True)
        terms = (lax.broadcasted_iota(dtype, self.shape, axis) * jnp.asarray(step, dtype) for axis, step in steps)
        return sum(terms, jnp.zeros((), dtype))

    def locate(self, monoid: Monoid, x: jax.Array, dtype: np.dtype, index: np.dtype) -> tuple[jax.Array, jax.Array]:
        """The `MAX` or `MIN` as `dtype`, and its first position. The highest unsigned `index` is none."""
        x = x.astype(dtype)
        best, nowhere = self.reduce(monoid, x), MIN.identity(index)
        first = self.reduce(MIN, jnp.where((x == best) | (x != x), self.offsets(index), nowhere))
        position = first + jnp.asarray(self.origin).astype(index)
        return best, position if self.valid is None else jnp.where(first == nowhere, nowhere, position)

    def plain_product(self, x: jax.Array) -> Arrays:
        """The product, the same from `floats.split`, and whether it stayed in range, which a zero or an inf shows."""
        product = self.reduce(MUL, x)
        return product, *floats.split(product), floats.is_normal(product)

    def multiply(self, mantissas: jax.Array) -> Arrays:
        """The product of mantissas from `floats.split`, split likewise, so that no length overflows."""
        if isinstance(self.size, int) and self.size <= LONGEST_PRODUCT:
            return floats.split(self.reduce(MUL, mantissas))

        def combine(left: Arrays, right: Arrays) -> Arrays:
            mantissa, carried = floats.split(left[0] * right[0])
            return mantissa, left[1] + right[1] + carried

        one, zero = jnp.ones((), mantissas.dtype), jnp.zeros((), np.int32)
        return self.fold_unordered(combine, (one, zero), (mantissas, zero))

    def fold(self, combine: Combine, identity: Arrays, states: Arrays) -> Arrays:
        """Combines one state for each element, in order."""
        states = tuple(self.masked(x, fill) for x, fill in zip(states, identity, strict=True))
        for axis in reversed(self.axes):
            states = self.fold_axis(combine, identity, states, axis)
        return states

    def fold_unordered(self, combine: Combine, identity: Arrays, states: Arrays) -> Arrays:
        """`fold` for a commutative `combine` that closes over no array."""
        return self.fold(combine, identity, states)

    def fold_axis(self, combine: Combine, identity: Arrays, states: Arrays, axis: int) -> Arrays:
        return pairwise(combine, states, axis)
