"""Rewrites that win on a CPU, each beside the condition under which it does.

XLA's long float sums and maxima run at the speed of memory. Most other things it runs one element
at a time, or after writing out an array of the input's size, which costs ten such passes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._xla.group import XlaGroup
from pallas_kernels.algebra import ADD, Algebra, Arrays, Combine, Group, Monoid, Shape, broadcast, select

_LARGE = 2**14
"""Below this many elements the extra operations cost more than they save."""
_DROPS_NAN = jax.__version_info__ < (0, 12, 1)


@dataclasses.dataclass(frozen=True)
class CpuGroup(XlaGroup):
    reads_once: bool = False
    """Whether all there is to do is one `reduce` of the input. Reshaping anything computed would write it out."""

    @property
    def is_large(self) -> bool:
        return _is_large(self.shape) and bool(self.axes)

    def lift(self, algebra: Algebra, values: Arrays) -> Arrays:
        """Short groups are combined slice by slice, in one elementwise loop."""
        if not self.is_large or (algebra.monoid and len(self.shape) - 1 not in self.axes):
            return algebra.lift(values, dataclasses.replace(self, reads_once=algebra.monoid is not None))
        # XLA does not vectorise a loop that its threads cannot share evenly.
        longest = 16 if math.prod(self.reduced_shape) % 2 == 0 else 1 if algebra.costly else 8
        if self.size > longest:
            return super().lift(algebra, values)

        def element(position: int, index: Shape) -> Arrays:
            def pick(x: jax.Array) -> jax.Array:
                for axis, i in zip(self.axes, index, strict=True):
                    x = lax.index_in_dim(x, i if x.shape[axis] > 1 else 0, axis)
                return x

            single = XlaGroup(self.reduced_shape, (), jax.tree.map(pick, self.valid), position)
            return broadcast(algebra.lift(tuple(map(pick, values)), single), self.reduced_shape)

        indices = np.ndindex(*(self.shape[axis] for axis in self.axes))
        return functools.reduce(algebra.combine, (element(*item) for item in enumerate(indices)))

    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        dtype = x.dtype if dtype is None else dtype
        if not _selects(monoid) or not self.axes:
            return self._reduce(monoid, x, dtype)
        # Widening changes no comparison, so it can wait for the result.
        narrow = (x.dtype in (jnp.bfloat16, jnp.float16) and dtype == np.float32) or x.dtype.kind == dtype.kind == "i"
        result = self._reduce(monoid, x, x.dtype if narrow and x.dtype.itemsize < dtype.itemsize else dtype)
        if _DROPS_NAN and jnp.issubdtype(x.dtype, jnp.floating):
            result = self._restore_nan(x, result)
        return result.astype(dtype)

    def _restore_nan(self, x: jax.Array, result: jax.Array) -> jax.Array:
        def restored() -> jax.Array:
            return jnp.where(self._reduce(ADD, x != x, np.dtype(np.float32)) > 0, np.nan, result)

        return lax.cond(_may_hold_nan(x), restored, lambda: result) if self.is_large else restored()

    def _reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype) -> jax.Array:
        if not self.is_large:
            return super().reduce(monoid, x, dtype)
        axis = self.axes[-1]
        n, columns = self.shape[axis], math.prod(self.shape[axis + 1 :])
        if monoid is ADD and x.dtype.itemsize == 1 and n >= 64:
            # XLA widens all the bytes first, unless it sums few at a time.
            x, whole = self.masked(x, ADD.identity(x.dtype)).astype(dtype), n - n % 32
            runs = lax.slice_in_dim(x, 0, whole, axis=axis).reshape(*self.shape[:axis], -1, 32, *self.shape[axis + 1 :])
            parts = lax.optimization_barrier(monoid.reduce(runs, (axis + 1,))), lax.slice_in_dim(x, whole, n, axis=axis)
            return lax.expand_dims(sum(monoid.reduce(part, self.axes) for part in parts), self.axes)
        if self.reads_once and 1 < columns <= 8 and n >= _LARGE and (rows := math.gcd(n, 256)) >= 16:
            # Several rows side by side fill the vector registers.
            x = self.masked(x.astype(dtype), monoid.identity(dtype)).reshape(*self.shape[:axis], -1, rows * columns)
            x = lax.optimization_barrier(monoid.reduce(x, (axis,))).reshape(
                *self.shape[:axis], -1, *self.shape[axis + 1 :]
            )
            return lax.expand_dims(monoid.reduce(x, self.axes), self.axes)
        if _selects(monoid) and columns == 1 and n >= 2**18:
            # XLA takes the extremes of a few long rows at a third of the speed of many short ones.
            x = _blocks(monoid, self.masked(x.astype(dtype), monoid.identity(dtype)), axis, _block_length(n))
            return lax.expand_dims(monoid.reduce(lax.optimization_barrier(x), self.axes), self.axes)
        return super().reduce(monoid, x, dtype)

    def shorten(self, monoid: Monoid, x: jax.Array, limit: int) -> tuple[jax.Array, "CpuGroup"]:
        if not self.is_large:
            return x, self
        longest = max(self.axes, key=self.shape.__getitem__)
        window = tuple(limit if axis == longest else 1 for axis in range(len(self.shape)))
        x = _windows(monoid, self.masked(x, monoid.identity(x.dtype)), window)
        return x, dataclasses.replace(self, shape=x.shape, valid=None)

    def shortcut(self, quick: Callable[[], tuple[Arrays, jax.Array]], careful: Callable[[], Arrays]) -> Arrays:
        if not self.is_large:
            return careful()
        state, good = quick()
        return lax.cond(good.all(), lambda: state, careful)

    def locate(self, monoid: Monoid, x: jax.Array, dtype: np.dtype, index: np.dtype) -> tuple[jax.Array, jax.Array]:
        """Finds the extreme of each block, then searches the winning block alone."""
        plainly = functools.partial(super().locate, monoid, x, dtype, index)
        adjacent = self.is_large and self.axes[-1] - self.axes[0] < len(self.axes)
        if not adjacent or self.size >= 2**31 or self.valid is not None:
            return plainly()
        n, length = self.size, _block_length(self.size)
        lines = jnp.broadcast_to(x, self.shape).reshape(math.prod(self.shape[: self.axes[0]]), n, -1)

        if n < 128:
            at = (jnp.argmax if monoid.combine is lax.max else jnp.argmin)(lines.astype(dtype), 1, keepdims=True)
            best = jnp.take_along_axis(lines, at, 1, mode="promise_in_bounds").astype(dtype)
            return best.reshape(self.reduced_shape), at.astype(index).reshape(self.reduced_shape)

        def first(x: jax.Array) -> tuple[jax.Array, jax.Array]:
            # The plain way writes out its comparisons, which costs little for these few elements.
            search = CpuGroup.locate if x.shape[1] >= 128 else Group.locate
            return search(CpuGroup(x.shape, (1,), strides=(1,)), monoid, x, dtype, index)

        def by_blocks() -> tuple[jax.Array, jax.Array]:
            start = first(_blocks(monoid, lines, 1, length))[1] * length
            within = jnp.minimum(start + jnp.arange(length, dtype=index)[:, None], n - 1)
            best, offset = first(jnp.take_along_axis(lines, within, 1, mode="promise_in_bounds"))
            return best.reshape(self.reduced_shape), (start + offset).reshape(self.reduced_shape)

        if _DROPS_NAN and jnp.issubdtype(x.dtype, jnp.floating):
            return lax.cond(_may_hold_nan(x), plainly, by_blocks)
        return by_blocks()

    def accumulate(
        self, monoid: Monoid | None, combine: Combine, identity: Arrays, states: Arrays, axis: int, reverse: bool
    ) -> Arrays:
        """Down columns, a loop over the rows writes each element once."""
        shape = states[0].shape
        if not (self.is_large and math.prod(shape[axis + 1 :]) >= 32 and (n := shape[axis]) > 16):
            return super().accumulate(monoid, combine, identity, states, axis, reverse)
        nothing, period = broadcast(identity, (*shape[:axis], 1, *shape[axis + 1 :])), math.isqrt(n)

        def step(i: jax.Array, carry: Any) -> Any:
            # Two levels keep the rounding error that of chains of sqrt(n).
            earlier, recent, results = carry
            row = n - 1 - i if reverse else i
            recent = combine(recent, tuple(lax.dynamic_index_in_dim(x, row, axis) for x in states))
            total = combine(earlier, recent)
            results = tuple(
                lax.dynamic_update_index_in_dim(*pair, row, axis) for pair in zip(results, total, strict=True)
            )
            settle = i % period == 0
            return select(settle, total, earlier), select(settle, nothing, recent), results

        nothing = tuple(jnp.zeros_like(x, shape=y.shape).at[...].set(y) for x, y in zip(states, nothing, strict=True))
        return lax.fori_loop(0, n, step, (nothing, nothing, tuple(map(jnp.zeros_like, states))))[2]


@dataclasses.dataclass(frozen=True)
class Windows(CpuGroup):
    """Ragged tiles with no padded copy, for an operator that needs nothing but `reduce`."""

    window: Shape = ()

    @property
    def reduced_shape(self) -> Shape:
        return tuple(-(-n // length) for n, length in zip(self.shape, self.window, strict=True))

    def lift(self, algebra: Algebra, values: Arrays) -> Arrays:
        return algebra.lift(values, self)

    def _reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype) -> jax.Array:
        return _windows(monoid, self.masked(x.astype(dtype), monoid.identity(dtype)), self.window)


def top_k_without_keys(x: jax.Array, k: int, keyed: Callable[[], Arrays]) -> Arrays:
    """Of float32 along the last axis. XLA's order is ours but for NaNs and zeros, and keys cost a copy."""
    if not _is_large(x.shape):
        return keyed()
    best = tuple(lax.top_k(x, k))
    tied_zeros = lax.cond((best[0] == 0).any(), lambda: ((x == 0) & jnp.signbit(x)).any(), lambda: False)
    return lax.cond(tied_zeros | _may_hold_nan(x), keyed, lambda: best)


def _is_large(shape: Shape) -> bool:
    return all(isinstance(n, int) for n in shape) and math.prod(shape) >= _LARGE


def _selects(monoid: Monoid) -> bool:
    return monoid.combine in (lax.max, lax.min)


def _may_hold_nan(x: jax.Array) -> jax.Array:
    """A sum is several times as fast as a search."""
    return jnp.isnan(x.sum(dtype=None if x.dtype.itemsize >= 4 else np.float32))


def _block_length(n: int) -> int:
    """Long blocks are reduced faster, and take longer to search."""
    return 1024 if n >= 2**18 else 64 if n >= 1024 else 16


def _blocks(monoid: Monoid, x: jax.Array, axis: int, length: int) -> jax.Array:
    """The last, short block is reduced apart, since padding slows all the others by a quarter."""
    n, window = x.shape[axis], tuple(length if i == axis else 1 for i in range(x.ndim))
    whole = lax.reduce_window(x, monoid.identity(x.dtype), monoid.combine, window, window, "VALID")
    if n % length == 0:
        return whole
    rest = monoid.reduce(lax.slice_in_dim(x, n - n % length, n, axis=axis), (axis,))
    return lax.concatenate([whole, lax.expand_dims(rest, (axis,))], axis)


def _windows(monoid: Monoid, x: jax.Array, window: Shape) -> jax.Array:
    padding = [(0, -n % length) for n, length in zip(x.shape, window, strict=True)]
    return lax.reduce_window(x, monoid.identity(x.dtype), monoid.combine, window, window, padding)
