"""Variance and standard deviation from one read of the input, accurate far from zero and at the ends of the range."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.arithmetic import lean_mean
from jax_tilereduce._operators.base import Builtin, Cotangents, Tally, is_inexact, ratio, real, root, squared
from pallas_kernels.core import floats
from pallas_kernels.core.algebra import Estimate, Estimator, Traits
from pallas_kernels.core.arrays import Arrays, choose
from pallas_kernels.core.group import Group
from pallas_kernels.core.monoids import ADD, MAX, MIN


class Spread(NamedTuple):
    count: jax.Array  # type: ignore[assignment]
    pivot: jax.Array
    """A finite float near the mean, and a constant to derivatives."""
    offset: jax.Array
    """The mean less `pivot`. A single float would lose the spread of data far from zero."""
    level: jax.Array
    squares: jax.Array
    """The sum of squared deviations from the mean, each measured in units of `level_step ** level`."""


def level_step(dtype: np.dtype) -> float:
    """2^44 for float32. Within a step of 1 no square leaves the range, and two steps reach its ends."""
    return 2.0 ** (jnp.finfo(dtype).maxexp * 11 // 32)


@dataclasses.dataclass(frozen=True)
class Var(Builtin):
    """The state is a `Spread`."""

    counter: np.dtype
    ddof: float = 0
    ranged: bool = True
    """False if no element's square can leave the accumulator's range. The level is then always 0."""
    is_lean: bool = dataclasses.field(default=False, kw_only=True)

    name = "var"

    @property
    def traits(self) -> Traits:
        return Traits(passes=2, extra_reductions=True)

    @property
    def levels(self) -> range:
        """A variance that fits needs its sum shrunk by no more than the count. One that underflows is the answer."""
        return range(1 + self.ranged)

    def identity(self) -> Arrays:
        zero = jnp.zeros((), self.accumulator)
        return Spread(jnp.zeros((), self.counter), zero, zero, jnp.zeros((), np.int32), zero.real)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        x = self.element(values[0])
        if not self.would_round(x.dtype):
            return tuple(self._lift_floats(x.astype(self.accumulator), group))
        # Wide integers would be rounded as floats, but their distances from the least are exact where it matters.
        least = group.reduce(MIN, x)
        state = self._lift_floats((x - least).astype(f"u{x.dtype.itemsize}").astype(self.accumulator), group)
        low_bits = least & 0xFFF
        offset = low_bits.astype(self.accumulator) + state.pivot + state.offset
        return tuple(_recentred(state._replace(pivot=(least - low_bits).astype(self.accumulator), offset=offset)))

    def lean(self, states: bool) -> Self:
        return dataclasses.replace(self, is_lean=self.accumulator.kind == "f")

    def estimator(self) -> Estimator:
        return ShiftedSums(self)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        state, gained = self.merged(Spread(*left), Spread(*right))
        return tuple(state._replace(squares=state.squares + gained))

    def merged(self, a: Spread, b: Spread) -> tuple[Spread, jax.Array]:
        """The merged state with only the larger side's squares, and what is still to be added to them.

        After Chan et al. (1979), with `gap` the smaller side's mean less the larger's:

            mean = larger.mean + gap * share,   where share = smaller.count / count
            squares = larger.squares + smaller.squares + gap**2 * share * larger.count

        Starting from the larger side keeps the step short, and with it the step's rounding error.
        """
        larger, smaller = (Spread(*choose(a.count >= b.count, *pair)) for pair in ((a, b), (b, a)))
        count, dtype = a.count + b.count, a.squares.dtype
        share = smaller.count.astype(dtype) / jnp.maximum(count, 1).astype(dtype)
        # Halved, because the gap between two floats need not be one.
        of_pivots = lax.stop_gradient(floats.times(smaller.pivot, 0.5) - floats.times(larger.pivot, 0.5))
        half_gap = jnp.where(smaller.count > 0, of_pivots + floats.times(smaller.offset - larger.offset, 0.5), 0)

        level = self._common_level(larger, smaller, floats.magnitude(half_gap))
        gap = floats.times(half_gap, 2 * self.unit(level, -1))
        gained = self.in_units(smaller.squares, level - smaller.level)
        gained += squared(gap) * (share * larger.count.astype(dtype))
        offset = larger.offset + floats.times(half_gap, 2 * share)
        squares = self.in_units(larger.squares, level - larger.level)
        return _recentred(Spread(count, larger.pivot, offset, level, squares)), gained

    def unit(self, level: jax.Array, power: int = 1) -> jax.Array:
        """`level_step ** (level * power)`. XLA keeps a row on a GPU's chip for selections, but not for bit casts."""
        unit = jnp.ones((), real(self.accumulator))
        for one in filter(None, self.levels):
            unit = jnp.where(level == one, level_step(self.accumulator) ** (one * power), unit)
        return unit

    def in_units(self, squares: jax.Array, rise: jax.Array) -> jax.Array:
        """`squares` at a level that is higher by `rise`. Two up they are negligible, and only zeros go down."""
        if not self.ranged:
            return squares
        return squares * jnp.where(
            rise <= 0, 1, jnp.where(rise == 1, level_step(squares.dtype) ** -2, jnp.zeros_like(squares))
        )

    def finalize(self, state: Arrays) -> Arrays:
        total = Spread(*state)
        unit = self.unit(total.level)
        return ((ratio(total.squares, total.count, self.ddof) * unit * unit).astype(self.dtype),)

    def backward(self, values: Arrays, group: Group, state: Arrays, cotangents: Cotangents) -> Cotangents:
        """An element moves the mean by `1 / count`, and the squares by twice its deviation: the others' cancel."""
        total, of = Spread(*state), Spread(*cotangents)
        deviation = group.masked(self.deviation(values[0], total), 0)
        of_squares = 2 * of.squares * self.unit(total.level, -1)
        return (of.offset / jnp.maximum(total.count, 1).astype(self.accumulator) + of_squares * deviation,)

    def deviation(self, x: jax.Array, state: Spread) -> jax.Array:
        """Of `x` from the mean, in the state's units."""
        x = x.astype(self.accumulator)
        if self._covers_range:
            distance = self._distance(x, state.pivot, state.level)
        else:  # As in `_lift_leanly`, so that XLA computes the difference once.
            distance = floats.times(x - state.pivot, self.unit(state.level, -1))
        return distance - floats.times(state.offset, self.unit(state.level, -1))

    def element(self, x: jax.Array) -> jax.Array:
        """As NumPy does, an integer result casts its elements first."""
        return x.astype(self.dtype) if is_inexact(x.dtype) and jnp.issubdtype(self.dtype, jnp.integer) else x

    def would_round(self, dtype: np.dtype) -> bool:
        return not is_inexact(dtype) and 8 * dtype.itemsize > jnp.finfo(self.accumulator).nmant

    @property
    def _covers_range(self) -> bool:
        """Whether results can be finite although the variance is not."""
        return len(self.levels) > 2

    def _lift_leanly(self, x: jax.Array, group: Group) -> Spread:
        """XLA keeps a row on the chip if it finds `x - pivot`, and the pivot is one reduction with no other use."""
        half = 0.5 if self._covers_range else 1.0
        pivot = lean_mean(x * half, group)
        distance = x * half - pivot
        # Constant elements are all a few last places from the pivot, and rounding their mean gives just that distance.
        offset = floats.finite_or_zero(floats.shortened(group.reduce(ADD, distance) * (1 / group.size)))
        distance -= offset
        if self._covers_range:
            level = self._level(group.reduce(MAX, jnp.abs(distance)))
            squares = group.reduce(ADD, squared(distance * (self.unit(level, -1) / half)))
        else:
            shrink = 2.0 ** -((group.size.bit_length() + 1) // 2)
            squares = group.reduce(ADD, squared(distance * shrink))
            level = self._level(squares / level_step(x.dtype))
            squares *= squared(self.unit(level, -1) / shrink)
        return Spread(group.count(self.counter), pivot / half, offset / half, level, squares)

    def _lift_floats(self, x: jax.Array, group: Group) -> Spread:
        if self.is_lean:
            return self._lift_leanly(x, group)
        x, count = group.held(x), group.count(self.counter)
        n, fixed = jnp.maximum(count, 1).astype(real(x.dtype)), lax.stop_gradient(x)
        if not group.axes:
            pivot, zero = group.masked(floats.finite_or_zero(fixed), 0), jnp.zeros_like(n)
            squares = group.masked(jnp.where(floats.is_finite(x), zero, np.nan), 0)
            return Spread(count, pivot, group.masked(x - pivot, 0), zero.astype(np.int32), squares)

        # The first pass finds a rough mean. Clipped to the elements' range, it is exact for constant input.
        pivots, half_ranges, shrink = [], [], 2.0**-32 if self.ranged else 1.0
        for component in floats.components(fixed):
            low, high = group.reduce(MIN, component), group.reduce(MAX, component)
            pivots.append(jnp.clip(group.reduce(ADD, component * shrink) / (n * shrink), low, high))
            half_ranges.append(jnp.maximum(high / 2 - low / 2, 0))
        pivot = floats.finite_or_zero(lax.complex(*pivots) if jnp.iscomplexobj(x) else pivots[0])
        level = self._level(functools.reduce(jnp.maximum, half_ranges))

        # The second corrects for it: sum((d - mean(d))**2) = sum(d**2) - n * mean(d)**2.
        distance = self._distance(x, pivot, level)
        shift, squares = floats.times(group.reduce(ADD, distance), 1 / n), group.reduce(ADD, squared(distance))
        overflowed = (squares == np.inf) & floats.is_finite(shift)
        squares = squares - jnp.where(overflowed, 0, n * squared(shift))
        offset = floats.times(shift, self.unit(level))
        return Spread(count, pivot, offset, level, jnp.where(squares < 0, 0, squares))

    def _distance(self, x: jax.Array, pivot: jax.Array, level: jax.Array) -> jax.Array:
        """`(x - pivot) / unit`. Shrinking comes before the subtraction and enlarging after, lest they overflow."""
        scale = self.unit(level, -1)
        distance = floats.times(x, jnp.minimum(scale, 1)) - floats.times(pivot, jnp.minimum(scale, 1))
        return floats.times(distance, jnp.maximum(scale, 1)) if self.levels[0] else distance

    def _level(self, size: jax.Array) -> jax.Array:
        """The furthest from 0 whose unit deviations of `size` reach."""
        level = jnp.zeros(size.shape, np.int32)
        for one in sorted(filter(None, self.levels), key=abs):
            unit = level_step(size.dtype) ** one
            level = jnp.where(size >= unit if one > 0 else (size > 0) & (size <= unit), one, level)
        return level

    def _common_level(self, a: Spread, b: Spread, gap: jax.Array) -> jax.Array:
        """The highest of those that measure anything, or 0."""
        levels, lowest = (a.level, b.level, self._level(gap)), self.levels[0]
        if lowest == 0:
            return functools.reduce(jnp.maximum, (one.astype(np.uint32) for one in levels)).astype(np.int32)
        pairs = zip(levels, (a.squares, b.squares, gap), strict=True)
        ranks = (jnp.where(size > 0, one - lowest + 1, 0).astype(np.uint32) for one, size in pairs)
        highest = functools.reduce(jnp.maximum, ranks).astype(np.int32)
        return jnp.where(highest == 0, 0, highest + lowest - 1)


class Std(Var):
    name = "std"

    @property
    def levels(self) -> range:
        return range(-2, 3) if self.ranged else range(1)

    def lean(self, states: bool) -> Self:
        """A derivative would give the pivot a second use."""
        return self if states else super().lean(states)

    def finalize(self, state: Arrays) -> Arrays:
        total = Spread(*state)
        return ((root(ratio(total.squares, total.count, self.ddof)) * self.unit(total.level)).astype(self.dtype),)


@dataclasses.dataclass(frozen=True)
class ShiftedSums(Tally):
    """The sums of the distances from the anchor, which is the mean of what it saw, and of their squares."""

    rounds: bool = False
    """Whether the elements lose bits on becoming floats."""

    monoids = ADD, ADD, ADD, MAX

    def anchored(self, values: Arrays, group: Group) -> Self:
        x, n = self.part.element(values[0]), self._weight(group.count(self.part.counter))
        mean = group.rounded(floats.times(group.reduce(ADD, x, self.part.accumulator), 1 / n))
        return dataclasses.replace(self, anchor=(mean, group.near(mean)), rounds=self.part.would_round(x.dtype))

    def lift(self, values: Arrays, group: Group) -> Arrays:
        distance = self.part.element(values[0]).astype(self.part.accumulator) - self.anchor[0]
        totals = group.count(self.part.counter), group.reduce(ADD, distance), group.reduce(ADD, squared(distance))
        # Where underflow matters, the largest distance tells constant input from it.
        return (*totals, group.reduce(MAX, floats.magnitude(distance))) if self.part.levels[0] else totals

    def estimates(self, totals: Callable[[], Arrays], complete: bool) -> Iterator[Estimate]:
        (mean, near_mean), limit = self.anchor, level_step(self.part.accumulator) ** 2

        def far_from_zero(state: Spread) -> jax.Array:
            return self._weight(state.count) * squared(near_mean / 512) > state.squares

        # The squares feel the rounding error of a true mean only squared.
        state, _ = self._state(totals())
        accurate = ~far_from_zero(state) & (state.squares < limit)
        if self.part.levels[0]:
            yield state, accurate & (state.squares > 1 / limit)
            accurate &= (state.squares > 1 / limit) | (totals()[3] <= 0)
        yield state, accurate

        # sum((d - mean(d))**2) = sum(d**2) - n * mean(d)**2, which loses up to three bits here.
        state, largest = self._state(totals())
        excess = self._weight(state.count) * squared(state.offset)
        state = state._replace(squares=state.squares - excess)
        accurate = (excess <= 8 * state.squares) & (state.squares < limit)
        if self.rounds:
            accurate &= ~far_from_zero(state) | (jnp.abs(mean) < 1 / jnp.finfo(mean.dtype).eps / 2)
        yield state, accurate & ((state.squares > 1 / limit) | (largest[0] <= 0)) if largest else accurate

    def _state(self, totals: Arrays) -> tuple[Spread, list[jax.Array]]:
        count, total, squares, *largest = totals
        offset = floats.times(total, 1 / self._weight(count))
        return Spread(count, self.anchor[0], offset, jnp.zeros(offset.shape, np.int32), squares), largest

    def _weight(self, count: jax.Array) -> jax.Array:
        return jnp.maximum(count, 1).astype(real(self.part.accumulator))


def _recentred(state: Spread) -> Spread:
    """Moves all that fits of the offset into the pivot, so that later small steps of the mean still count."""
    pivot = lax.stop_gradient(state.pivot + state.offset)
    pivot = jnp.where(floats.is_finite(pivot), pivot, lax.stop_gradient(state.pivot))
    return state._replace(pivot=pivot, offset=state.offset + (lax.stop_gradient(state.pivot) - pivot))
