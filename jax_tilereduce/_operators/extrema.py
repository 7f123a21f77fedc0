"""Maxima and minima, their ties and their positions."""

import dataclasses
import functools
from collections.abc import Callable
from typing import ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.base import Builtin, Cotangents, Plain, is_inexact, rounded, wide
from pallas_kernels.algebra import ADD, MAX, MIN, Arrays, Group, Monoid, select


def _beats(monoid: Monoid, a: jax.Array, b: jax.Array) -> jax.Array:
    """Whether `a` is strictly the more extreme. NaN beats every number."""
    return ~(a <= b if monoid.combine is lax.max else a >= b) & (b == b)


def _attains(x: jax.Array, extreme: jax.Array) -> jax.Array:
    return (x == extreme) | (x != x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _first_extreme(monoid: Monoid, left: jax.Array, right: jax.Array) -> jax.Array:
    """Scans differentiate `combine`, and there the first of equals takes all."""
    return monoid.combine(left, right)


@_first_extreme.defjvp
def _(monoid: Monoid, primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    left, right = primals
    return _first_extreme(monoid, left, right), jnp.where(_beats(monoid, right, left), tangents[1], tangents[0])


@dataclasses.dataclass(frozen=True)
class Extremum(Plain):
    counter: np.dtype

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return (_first_extreme(self.monoid, left[0], right[0]),)

    def finalize(self, state: Arrays) -> Arrays:
        [nothing], narrow = self.identity(), self.monoid.identity(self.dtype)
        if self.dtype == self.accumulator or not np.isfinite(narrow):
            return super().finalize(state)
        return (rounded(jnp.where(state[0] == nothing, narrow.astype(self.accumulator), state[0]), self.dtype),)

    def recording(self) -> Builtin:
        return Ties(self.dtype, self.accumulator, self) if is_inexact(self.dtype) else self

    def slope(self, x: jax.Array) -> jax.Array | int:
        """The derivative of `element`."""
        return 1


class Max(Extremum):
    name, monoid = "max", MAX


class Min(Extremum):
    name, monoid = "min", MIN


class MaxAbs(Extremum):
    name, monoid = "maxabs", MAX._replace(identity=ADD.identity)

    def element(self, x: jax.Array) -> jax.Array:
        size = jnp.abs(x.astype(wide(x.dtype)) if x.dtype.itemsize == 1 else x)
        # The lowest integer is its own absolute value, and right once it is unsigned.
        return super().element(size.astype(f"u{size.dtype.itemsize}") if size.dtype.kind == "i" else size)

    def widened(self, x: jax.Array) -> jax.Array:
        return x if jnp.iscomplexobj(x) else super().widened(x)

    def slope(self, x: jax.Array) -> jax.Array:
        if jnp.iscomplexobj(x):
            return x.conj() / jnp.where(x == 0, 1, jnp.abs(x)).astype(x.dtype)
        return jnp.where(x == 0, 0, jnp.where(x < 0, -1, 1)).astype(x.dtype)


@dataclasses.dataclass(frozen=True)
class Ties(Builtin):
    """The state is (extreme, how many elements attain it)."""

    of: Extremum

    compares_elements = True

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.of.name

    def identity(self) -> Arrays:
        return *self.of.identity(), jnp.zeros((), self.of.counter)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        [extreme] = self.of.lift(values, group)
        x = self.of.element(values[0]).astype(self.accumulator)
        return extreme, group.reduce(ADD, _attains(x, extreme), self.of.counter)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        [extreme] = self.of.combine(left, right)
        ties = (jnp.where(_attains(x, extreme), count, 0) for x, count in (left, right))
        return extreme, next(ties) + next(ties)

    def finalize(self, state: Arrays) -> Arrays:
        return self.of.finalize(state)

    def widened(self, x: jax.Array) -> jax.Array:
        return self.of.widened(x)

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        extreme, ties = state
        share = (cotangents[0] / jnp.maximum(ties, 1).astype(extreme.dtype)).astype(x.dtype)
        return jnp.where(_attains(self.of.element(x).astype(extreme.dtype), extreme), share * self.of.slope(x), 0)


@dataclasses.dataclass(frozen=True)
class ArgExtremum(Builtin):
    """The state is (extreme, position). The highest unsigned `position` stands for none."""

    position: np.dtype
    mirror: int | None = None
    """The last position of a tile that is walked backwards."""

    order: ClassVar[Monoid]

    def identity(self) -> Arrays:
        return jnp.asarray(self.order.identity(self.accumulator)), jnp.asarray(MIN.identity(self.position))

    def lift(self, values: Arrays, group: Group) -> Arrays:
        return group.locate(self.order, lax.stop_gradient(values[0]), self.accumulator, self.position)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        earlier = (right[1] < left[1]) & ~_beats(self.order, left[0], right[0])
        return select(_beats(self.order, right[0], left[0]) | earlier, right, left)

    def finalize(self, state: Arrays) -> Arrays:
        index = state[1].astype(f"i{self.position.itemsize}")
        if self.mirror is not None:
            index = jnp.where(index < 0, index, self.mirror - index)
        return (index.astype(self.dtype),)

    def relocate(self, state: Arrays, move: Callable[[jax.Array], jax.Array]) -> Arrays:
        extreme, position = state
        return extreme, jnp.where(position == MIN.identity(self.position), position, move(position))


class ArgMax(ArgExtremum):
    name, order = "argmax", MAX


class ArgMin(ArgExtremum):
    name, order = "argmin", MIN
