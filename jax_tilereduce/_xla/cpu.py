"""Rewrites that win on a CPU, each beside the condition under which it does.

XLA's long float sums and maxima run at the speed of memory. Most other things it runs one element
at a time, or after writing out an array of the input's size, which costs ten such passes.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._xla import loops
from jax_tilereduce._xla.group import XlaGroup
from pallas_kernels.core import floats
from pallas_kernels.core.algebra import Algebra, Estimate, Read
from pallas_kernels.core.arrays import Arrays, Combine, Shape, broadcast, is_static
from pallas_kernels.core.finish import Applied, Finish, Running
from pallas_kernels.core.group import LONGEST_PRODUCT, Group
from pallas_kernels.core.monoids import ADD, AND, MUL, Monoid, selects

_LARGE = 2**14
"""Below this many elements the extra operations cost more than they save."""
_RUN = 32
_DROPS_NAN = jax.__version_info__ < (0, 12, 1)


@dataclasses.dataclass(frozen=True)
class CpuGroup(XlaGroup):
    reads_once: bool = False
    """Whether all there is to do is one `reduce` of the input. Reshaping anything computed would write it out."""
    first_value: Callable[[], jax.Array] | None = None
    """Computes the first value of each group, from the first entries of the elements' arrays."""

    @property
    def is_large(self) -> bool:
        return _is_large(self.shape) and bool(self.axes) and not self.target.fixed_order

    def lift(self, algebra: Algebra, read: Read) -> Arrays:
        values, group = read()
        monoid = algebra.traits.monoid
        if not self.is_large or (monoid and len(self.shape) - 1 not in self.axes):
            return algebra.lift(values, dataclasses.replace(group, reads_once=monoid is not None))  # type: ignore[call-arg]
        return self._slice_by_slice(algebra, values, group) if self._is_short else algebra.lift(values, group)

    def estimates(self, algebra: Algebra, read: Read, finish: Finish, complete: bool) -> Iterator[Estimate]:
        def read_as_needed() -> tuple[Arrays, Group]:
            values, group = read()
            if isinstance(finish, Running):
                return values, _RunningGroup(self.shape, self.axes, group.valid, of=self, finish=finish)
            fields = {field.name: getattr(group, field.name) for field in dataclasses.fields(group)}
            traits = algebra.traits
            # Slices pay for sums. For a product they do not, and for exponentials only if the loop is vectorised.
            pays = traits.native or (traits.passes > 1 and self.is_vectorised)
            return values, _SlicedGroup(**fields) if self._is_short and pays else group

        if (estimator := algebra.estimator()) is None or (isinstance(finish, Running) and not algebra.traits.separable):
            return iter(())
        anchored = estimator.anchored(*read_as_needed())
        return anchored.estimates(lambda: anchored.lift(*read_as_needed()), complete)

    @property
    def is_vectorised(self) -> bool:
        """XLA does not vectorise a loop over the results that its threads cannot share evenly."""
        return math.prod(self.reduced_shape) % 2 == 0

    @property
    def _is_short(self) -> bool:
        return self.size <= (16 if self.is_vectorised else 8)

    def near(self, mean: jax.Array) -> jax.Array:
        """XLA fuses the two passes of a variance only if nothing else uses the mean."""
        if self.first_value is None or self.valid is not None or self.size > _LARGE:
            return mean
        return self.first_value().astype(mean.dtype)

    def unshared(self, x: jax.Array) -> jax.Array:
        """XLA would store the widened elements."""
        return lax.optimization_barrier(x) if x.dtype.itemsize < 4 else x

    def plain_product(self, x: jax.Array) -> Arrays:
        """Short runs leave the range far more seldom than whole groups do."""
        if self.size <= 4 * _RUN:
            return super().plain_product(x)
        runs, rest = self._products_of_runs(x, _RUN)
        mantissas, exponents = floats.split(runs)
        mantissa, carried = rest.multiply(mantissas)
        exponent = carried + rest.reduce(ADD, exponents)
        return floats.scaled(mantissa, exponent), mantissa, exponent, rest.reduce(AND, floats.is_normal(runs))

    def _products_of_runs(self, x: jax.Array, length: int) -> tuple[jax.Array, "CpuGroup"]:
        longest = max(self.axes, key=self.shape.__getitem__)
        runs = _windows(
            MUL, self.masked(x, 1), tuple(length if axis == longest else 1 for axis in range(len(self.shape)))
        )
        return runs, dataclasses.replace(self, shape=runs.shape, valid=None)

    def _slice_by_slice(self, algebra: Algebra, values: Arrays, group: Group) -> Arrays:
        """Short groups are combined in one elementwise loop."""

        def state(position: int, index: Shape) -> Arrays:
            pick = functools.partial(_pick, self.axes, index)
            single = XlaGroup(self.reduced_shape, (), jax.tree.map(pick, group.valid), position)
            return broadcast(algebra.lift(tuple(map(pick, values)), single), self.reduced_shape)

        # A tree, since XLA's time to compile a chain of costly merges can grow exponentially with its length.
        def total(states: list[Arrays]) -> Arrays:
            half = len(states) // 2
            return algebra.combine(total(states[:half]), total(states[half:])) if half else states[0]

        indices = np.ndindex(*(self.shape[axis] for axis in self.axes))
        return total([state(*item) for item in enumerate(indices)])

    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        dtype = x.dtype if dtype is None else dtype
        if not selects(monoid) or not self.axes:
            return self._reduce(monoid, x, dtype)
        # Widening changes no comparison, so it can wait for the result.
        narrow = (x.dtype in (jnp.bfloat16, jnp.float16) and dtype == np.float32) or x.dtype.kind == dtype.kind in "iu"
        result = self._reduce(monoid, x, x.dtype if narrow and x.dtype.itemsize < dtype.itemsize else dtype)
        if _DROPS_NAN and jnp.issubdtype(x.dtype, jnp.floating):
            result = self._restore_nan(x, result)
        return result.astype(dtype)

    def _restore_nan(self, x: jax.Array, result: jax.Array) -> jax.Array:
        def restored() -> jax.Array:
            return jnp.where(self._reduce(ADD, x != x, np.dtype(np.float32)) > 0, np.nan, result)

        return lax.cond(may_hold_nan(x), restored, lambda: result) if self.is_large else restored()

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
        if selects(monoid) and columns == 1 and n >= 2**18:
            # XLA takes the extremes of a few long rows at a third of the speed of many short ones.
            x = _blocks(monoid, self.masked(x.astype(dtype), monoid.identity(dtype)), axis, _block_length(n))
            return lax.expand_dims(monoid.reduce(lax.optimization_barrier(x), self.axes), self.axes)
        return super().reduce(monoid, x, dtype)

    def multiply(self, mantissas: jax.Array) -> Arrays:
        """Runs of mantissas go through XLA's own product first."""
        if not self.is_large or self.size <= LONGEST_PRODUCT:
            return super().multiply(mantissas)
        runs, rest = self._products_of_runs(mantissas, LONGEST_PRODUCT)
        runs, exponents = floats.split(runs)
        mantissa, carried = rest.multiply(runs)
        return mantissa, carried + rest.reduce(ADD, exponents)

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
            return lax.cond(may_hold_nan(x), plainly, by_blocks)
        return by_blocks()

    def running(self, algebra: Algebra, read: Read, finish: Running) -> Arrays:
        """A loop lifts the elements too, so their states are never stored."""
        costly = len(algebra.state_dtypes) > loops.FEW_LEAVES or algebra.traits.passes == 2
        long_tree = costly and is_static(self.shape) and self.size > 4
        if len(self.axes) != 1 or not (self.has_columns(algebra.traits.lanes) or long_tree):
            return super().running(algebra, read, finish)

        def lift(inputs: Any, shape: Shape) -> Arrays:
            values, valid, origin = inputs
            return algebra.lift(values, XlaGroup(shape, (), valid, origin))

        (values, group), [axis] = read(), self.axes
        line = dataclasses.replace(self, shape=tuple(n if i == axis else 1 for i, n in enumerate(self.shape)))
        arrays, finish = (values, group.valid, line.turns(finish.reverse)), dataclasses.replace(finish, axis=axis)
        scan = loops.down_columns if self.has_columns(algebra.traits.lanes) else loops.in_pieces
        return scan(algebra.combine, algebra.identity(), lift, arrays, self.shape, finish)

    def has_columns(self, lanes: int = 0) -> bool:
        """Whether a row of a scan outweighs a turn of a loop."""
        return self.is_large and math.prod(self.shape[self.axes[-1] + 1 :]) >= 32 * (lanes or 1) and self.size > 16

    def accumulate(
        self, monoid: Monoid | None, combine: Combine, identity: Arrays, states: Arrays, axis: int, reverse: bool
    ) -> Arrays:
        if monoid is None or not self.has_columns():
            return super().accumulate(monoid, combine, identity, states, axis, reverse)
        return loops.down_columns(combine, identity, lambda x, _: x, states, self.shape, Running(axis, reverse))


@dataclasses.dataclass(frozen=True)
class _SlicedGroup(CpuGroup):
    """Short groups, whose reductions are elementwise operations on their slices."""

    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        x = x if dtype is None else x.astype(dtype)
        x, indices = self.masked(x, monoid.identity(x.dtype)), np.ndindex(*(self.shape[axis] for axis in self.axes))
        return functools.reduce(monoid.combine, (_pick(self.axes, index, x) for index in indices))


@dataclasses.dataclass(frozen=True, kw_only=True)
class _RunningGroup(Group):
    """Makes a separable estimator a scan: each element's group is all that the scan has met there."""

    of: XlaGroup
    finish: Running

    def reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype | None = None) -> jax.Array:
        x = x if dtype is None else x.astype(dtype)
        identity = jnp.asarray(monoid.identity(x.dtype))

        def combine(left: Arrays, right: Arrays) -> Arrays:
            return (monoid.combine(left[0], right[0]),)

        return self.of.scan(monoid, combine, (identity,), (self.masked(x, identity),), self.finish)[0]

    def count(self, dtype: np.dtype) -> jax.Array:
        if self.valid is not None:
            return super().count(dtype)
        offsets = self.of.offsets(dtype)
        return (self.size - 1 - offsets if self.finish.reverse else offsets) + (0 if self.finish.exclusive else 1)


@dataclasses.dataclass(frozen=True)
class Windows(CpuGroup):
    """Overhanging tiles with no padded copy, for an operator that needs nothing but `reduce`."""

    window: Shape = ()

    @property
    def reduced_shape(self) -> Shape:
        return tuple(-(-n // length) for n, length in zip(self.shape, self.window, strict=True))

    def fold(self, combine: Combine, identity: Arrays, states: Arrays) -> Arrays:
        raise NotImplementedError("windows serve only the reductions that XLA knows by name")

    def _reduce(self, monoid: Monoid, x: jax.Array, dtype: np.dtype) -> jax.Array:
        return _windows(monoid, self.masked(x.astype(dtype), monoid.identity(dtype)), self.window)


def applied(finish: Applied, captured: Arrays, results: Arrays, values: Arrays) -> Arrays:
    """XLA stores whatever a reduction has in common with another pass, even a cast or a broadcast.

    So each pass gets its inputs by a route of its own: the elementwise one through a rounding that changes nothing,
    and each sum through one more barrier.
    """
    captured, results = lax.optimization_barrier((captured, results))
    outputs = list(finish.apply(captured, results, tuple(map(floats.as_rounded, values))))
    for i, output in enumerate(finish.outputs):
        if output.summed:
            captured, results, values = lax.optimization_barrier((captured, results, values))
            outputs[i] = finish.apply(captured, results, values)[i]
    return tuple(outputs)


def top_k_without_keys(x: jax.Array, k: int, keyed: Callable[[], Arrays]) -> Arrays:
    """Of float32 along the last axis. Keys cost a copy, and XLA's order is ours but for NaNs and zeros.

    Its top-k tells subnormal numbers apart, where all else on a CPU takes them for zeros.
    """
    if not _is_large(x.shape):
        return keyed()
    best = tuple(lax.top_k(x, k))

    def has_unusual_zero() -> jax.Array:
        return ((x.view(np.int32) & 0x7F800000 == 0) & (x.view(np.int32) != 0)).any()

    tied_zeros = lax.cond((jnp.abs(best[0]) < np.finfo(np.float32).tiny).any(), has_unusual_zero, lambda: False)
    return lax.cond(tied_zeros | may_hold_nan(x), keyed, lambda: best)


def _is_large(shape: Shape) -> bool:
    return is_static(shape) and math.prod(shape) >= _LARGE


def _pick(axes: tuple[int, ...], index: Shape, x: jax.Array) -> jax.Array:
    for axis, i in zip(axes, index, strict=True):
        x = lax.index_in_dim(x, i if x.shape[axis] > 1 else 0, axis)
    return x


def may_hold_nan(x: jax.Array) -> jax.Array:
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
