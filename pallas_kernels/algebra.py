"""What a reduction is, as the kernels and the jnp lowering both see it.

An `Algebra` says how elements become states and how states merge. It never learns where it
runs: a `Group` may be a few registers of one GPU thread or a whole array inside XLA.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

Arrays = tuple[jax.Array, ...]
Combine = Callable[[Arrays, Arrays], Arrays]
Shape = tuple[int, ...]
Tile = tuple[int | None, ...]
"""For each axis, how many elements share a result. 1 keeps the axis and None reduces all of it."""


class Algebra(Protocol):
    """A monoid over states, which are tuples of arrays that every method treats elementwise.

    `combine` is associative and leaves a state unchanged beside `identity`. Lifting a group
    equals lifting its valid elements one by one and combining them in row-major order.
    """

    @property
    def commutative(self) -> bool: ...

    @property
    def costly(self) -> bool:
        """Whether `combine` takes far longer than `lift` takes for one more element."""

    @property
    def monoid(self) -> "Monoid | None":
        """The reduction that `combine` amounts to, if XLA knows it by name."""

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]: ...

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        """Of what `finalize` gives."""

    def bind(self, captured: Arrays) -> "Algebra":
        """Supplies `Operands.captured`, in whatever shape the caller holds it. Call this first."""

    def identity(self) -> Arrays: ...

    def lift(self, values: Arrays, group: "Group") -> Arrays:
        """The state of each group of `values`, with the group's axes kept at length 1."""

    def combine(self, left: Arrays, right: Arrays) -> Arrays: ...

    def seed(self, initial: Arrays) -> Arrays:
        """The state that an `initial` value stands for."""

    def finalize(self, state: Arrays) -> Arrays: ...

    def relocate(self, state: Arrays, move: Callable[[jax.Array], jax.Array]) -> Arrays:
        """`state` with `move` applied to every position that it holds."""


class Operands(NamedTuple):
    """The inputs of a reduction or a scan. All have one rank, with length 1 where they broadcast."""

    arrays: Arrays
    where: jax.Array | None = None
    initial: Arrays = ()
    """Broadcast to the tiles, not to the elements."""
    captured: Arrays = ()
    """What user functions close over. Broadcast to the tiles, then followed by their own axes."""

    @property
    def elementwise(self) -> Arrays:
        return self.arrays if self.where is None else (*self.arrays, self.where)

    @property
    def shape(self) -> Shape:
        return jnp.broadcast_shapes(*(x.shape for x in self.elementwise))


def tile_counts(shape: Shape, tile: Tile) -> Shape:
    return tuple(1 if t is None else (n + t - 1) // t for n, t in zip(shape, tile, strict=True))


def tile_lengths(shape: Shape, tile: Tile) -> Shape:
    return tuple(n if t is None else t for n, t in zip(shape, tile, strict=True))


def extreme(dtype: np.dtype, *, highest: bool) -> np.ndarray:
    """The highest or lowest value of `dtype`: an infinity where it has one."""
    if dtype == np.bool_:
        return np.array(highest)
    if jnp.issubdtype(dtype, jnp.integer):
        limits: Any = jnp.iinfo(dtype)
    elif np.isinf(infinity := np.array(np.inf if highest else -np.inf).astype(dtype)):
        return infinity
    else:
        limits = jnp.finfo(dtype)
    return np.array(limits.max if highest else limits.min, dtype)


class Monoid(NamedTuple):
    """One of the reductions that XLA knows by name."""

    combine: Callable[[jax.Array, jax.Array], jax.Array]
    reduce: Callable[[jax.Array, Sequence[int]], jax.Array]
    identity: Callable[[np.dtype], np.ndarray]
    accumulate: Callable[..., jax.Array] | None = None


ADD = Monoid(lax.add, lax.reduce_sum, lambda dtype: np.zeros((), dtype), lax.cumsum)
MUL = Monoid(lax.mul, lax.reduce_prod, lambda dtype: np.ones((), dtype), lax.cumprod)
MAX = Monoid(lax.max, lax.reduce_max, functools.partial(extreme, highest=False), lax.cummax)
MIN = Monoid(lax.min, lax.reduce_min, functools.partial(extreme, highest=True), lax.cummin)
AND = Monoid(lax.bitwise_and, lax.reduce_and, lambda dtype: np.array(-1).astype(dtype))
OR = Monoid(lax.bitwise_or, lax.reduce_or, ADD.identity)
XOR = Monoid(lax.bitwise_xor, lax.reduce_xor, ADD.identity)


@dataclasses.dataclass(frozen=True)
class Group:
    """Elements of `shape` that share a result along `axes`. Reductions keep those axes."""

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

    def shorten(self, monoid: Monoid, x: jax.Array, limit: int) -> tuple[jax.Array, "Group"]:
        """Reduces up to `limit` elements of each group at a time, if that pays, and gives what is left."""
        return x, self

    def shortcut(self, quick: Callable[[], tuple[Arrays, jax.Array]], careful: Callable[[], Arrays]) -> Arrays:
        """What `careful` gives. Where branching pays, `quick` goes first and says if its state is good."""
        return careful()

    def sample(self, x: jax.Array) -> jax.Array:
        """One valid element of each group, or anything if it has none."""
        if self.valid is not None or self.size == 0:
            return self.reduce(MAX, x, np.dtype(np.float32) if x.dtype.itemsize < 4 else None)
        return lax.slice(jnp.broadcast_to(x, self.shape), (0,) * len(self.shape), self.reduced_shape)

    def exp(self, x: jax.Array) -> jax.Array:
        """For x <= 0, where `exp2` errs by under 1e-7 and takes one instruction in place of ten."""
        return jnp.exp2(x * math.log2(math.e)) if x.dtype == np.float32 else jnp.exp(x)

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

    def fold(self, combine: Combine, identity: Arrays, states: Arrays) -> Arrays:
        """Combines one state for each element, in order."""
        states = tuple(self.masked(x, fill) for x, fill in zip(states, identity, strict=True))
        for axis in reversed(self.axes):
            states = self.fold_axis(combine, identity, states, axis)
        return states

    def fold_axis(self, combine: Combine, identity: Arrays, states: Arrays, axis: int) -> Arrays:
        return pairwise(combine, states, axis)


def pairwise(combine: Combine, states: Arrays, axis: int) -> Arrays:
    """Folds `axis` to length 1 by a balanced tree that only ever joins neighbours."""
    leftovers = []
    while (n := states[0].shape[axis]) > 1:
        if n % 2:
            leftovers.append(sliced(states, axis, n - 1, n))
        states = combine(sliced(states, axis, 0, n - 1, 2), sliced(states, axis, 1, n, 2))
    return functools.reduce(combine, reversed(leftovers), states)


def sliced(arrays: Arrays, axis: int, start: int, stop: int, step: int = 1) -> Arrays:
    return tuple(lax.slice_in_dim(x, start, stop, step, axis) for x in arrays)


def broadcast(arrays: Arrays, shape: Shape) -> Arrays:
    return tuple(jnp.broadcast_to(x, shape) for x in arrays)


def select(condition: jax.Array, chosen: Arrays, otherwise: Arrays) -> Arrays:
    return tuple(jnp.where(condition, a, b) for a, b in zip(chosen, otherwise, strict=True))


def concatenate(parts: Sequence[Arrays], axis: int) -> Arrays:
    return tuple(lax.concatenate(leaves, axis) for leaves in zip(*parts, strict=True))


@dataclasses.dataclass(frozen=True)
class Staged:
    """`inner` as one stage of several, which takes or gives states in place of plain values."""

    inner: Algebra
    state_elements: bool = False
    state_initial: bool = False
    state_results: bool = False

    @property
    def commutative(self) -> bool:
        return self.inner.commutative

    @property
    def costly(self) -> bool:
        return self.inner.costly

    @property
    def monoid(self) -> Monoid | None:
        return self.inner.monoid

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return self.inner.state_dtypes

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return self.inner.state_dtypes if self.state_results else self.inner.output_dtypes

    def bind(self, captured: Arrays) -> "Staged":
        return dataclasses.replace(self, inner=self.inner.bind(captured))

    def identity(self) -> Arrays:
        return self.inner.identity()

    def lift(self, values: Arrays, group: Group) -> Arrays:
        if self.state_elements:
            return group.fold(self.combine, self.identity(), values)
        return self.inner.lift(values, group)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return self.inner.combine(left, right)

    def seed(self, initial: Arrays) -> Arrays:
        return initial if self.state_initial else self.inner.seed(initial)

    def finalize(self, state: Arrays) -> Arrays:
        return state if self.state_results else self.inner.finalize(state)

    def relocate(self, state: Arrays, move: Callable[[jax.Array], jax.Array]) -> Arrays:
        return self.inner.relocate(state, move)
