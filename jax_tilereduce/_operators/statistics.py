"""Variance and log-sum-exp from one read of the input, with merges that stay accurate."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import DTypeLike

from jax_tilereduce._operators.base import Builtin, Cotangents, rounded, wide
from pallas_kernels.algebra import ADD, MAX, Arrays, Group

_LAP = 2**30


def _square(x: jax.Array) -> jax.Array:
    return x.real**2 + x.imag**2 if jnp.iscomplexobj(x) else x * x


def _finite_or_zero(x: jax.Array) -> jax.Array:
    return jnp.where(jnp.isfinite(x), x, 0)


def _variance(squares: jax.Array, count: jax.Array, ddof: float) -> jax.Array:
    degrees = count.astype(squares.dtype) - ddof
    return jnp.where(degrees > 0, squares / jnp.where(degrees > 0, degrees, 1), np.nan)


def _root(variance: jax.Array) -> jax.Array:
    """The square root with a slope of 0 at 0, where constant input puts it."""
    return jnp.where(variance == 0, 0, jnp.sqrt(jnp.where(variance == 0, 1, variance)))


@dataclasses.dataclass(frozen=True)
class Var(Builtin):
    """The state is (count, pivot, offset, sum of squared deviations), merged as by Chan et al.

    The mean is `pivot + offset`. A single float would lose the spread of data far from zero.
    """

    counter: np.dtype
    ddof: float = 0

    name = "var"

    def identity(self) -> Arrays:
        zero = jnp.zeros((), self.accumulator)
        return jnp.zeros((), self.counter), zero, zero, zero.real

    def lift(self, values: Arrays, group: Group) -> Arrays:
        x, count = values[0].astype(self.accumulator), group.count(self.counter)
        n = jnp.maximum(count, 1).astype(x.real.dtype)

        def quick() -> tuple[Arrays, jax.Array]:
            """Good while the mean is within 512 deviations of zero: the variance feels its rounding only squared."""
            mean = group.reduce(ADD, values[0], x.dtype) / n.astype(x.dtype)
            squares = group.reduce(ADD, _square(x - mean))
            # In a short group any element is near the mean, and XLA fuses the two passes if the mean goes unused.
            level = mean if group.valid is not None or group.size > 2**14 else group.sample(values[0]).astype(x.dtype)
            [offset] = group.shortcut(
                lambda: ((jnp.zeros_like(mean),), n * _square(mean) <= 16**2 * squares),
                lambda: (group.reduce(ADD, x - mean) / n.astype(x.dtype),),
            )
            return (count, mean, offset, squares), (n * _square(level / 512) <= squares) & (squares < np.inf)

        def careful() -> Arrays:
            # Deviations from an element are exact for constant input, where sum / count is not.
            sample = lax.stop_gradient(_finite_or_zero(group.sample(values[0]).astype(x.dtype)))
            shift = group.reduce(ADD, x - sample) / n.astype(x.dtype)
            if not group.axes:
                return count, sample, shift, jnp.where(jnp.isfinite(shift), jnp.zeros_like(n), np.nan)
            pivot = lax.stop_gradient(sample + _finite_or_zero(shift))
            offset = sample - pivot + shift
            squares = group.reduce(ADD, _square(x - pivot)) - n * _square(offset)
            return count, pivot, offset, jnp.where(squares < 0, 0, squares)

        return group.shortcut(quick, careful)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        (m, pivot, offset, squares), (n, other_pivot, other_offset, other_squares) = left, right
        real = squares.dtype
        weight = n.astype(real) / jnp.maximum(m + n, 1).astype(real)
        gap = jnp.where((m > 0) & (n > 0), lax.stop_gradient(other_pivot - pivot) + (other_offset - offset), 0)
        return (
            m + n,
            jnp.where(m > 0, pivot, other_pivot),
            jnp.where(m > 0, offset + gap * weight.astype(gap.dtype), other_offset),
            squares + other_squares + _square(gap) * (weight * m.astype(real)),
        )

    def finalize(self, state: Arrays) -> Arrays:
        return (rounded(_variance(state[3], state[0], self.ddof), self.dtype),)

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        count, pivot, offset, _ = state
        deviation = group.masked(x - pivot - offset, 0)
        return cotangents[2] / jnp.maximum(count, 1).astype(x.dtype) + 2 * cotangents[3] * deviation


class Std(Var):
    name = "std"

    def finalize(self, state: Arrays) -> Arrays:
        return (rounded(_root(_variance(state[3], state[0], self.ddof)), self.dtype),)


class Moments(NamedTuple):
    """The running state of a mean and a variance: what `tr.reduce("moments", ...)` returns.

    Pass it as `initial` to fold in the next chunk of a stream. Read it through `count`, `mean`,
    `var` and `std`; the fields are how it keeps them accurate.
    """

    laps: jax.Array
    rest: jax.Array
    pivot: jax.Array
    offset: jax.Array
    squares: jax.Array

    @classmethod
    def empty(cls, shape: int | tuple[int, ...] = (), dtype: DTypeLike = jnp.float32) -> "Moments":
        """The state before any element, for results of `shape` and elements of `dtype`."""
        none, zero = jnp.zeros(shape, np.int32), jnp.zeros(shape, wide(jnp.result_type(dtype, float)))
        return cls(none, none, zero, zero, zero.real)

    @property
    def count(self) -> jax.Array:  # type: ignore[override]
        """How many elements there were. Without `jax_enable_x64` this alone stops at 2**31 - 1."""
        laps = self.laps.astype(int)
        highest = jnp.iinfo(laps.dtype).max
        return jnp.where(laps > highest // _LAP, highest, laps * _LAP + self.rest)

    @property
    def _weight(self) -> jax.Array:
        return self.laps.astype(self.squares.dtype) * _LAP + self.rest.astype(self.squares.dtype)

    @property
    def mean(self) -> jax.Array:
        """The mean, or NaN without elements."""
        return jnp.where(self._weight > 0, self.pivot + self.offset, np.nan)

    def var(self, ddof: float = 0) -> jax.Array:
        """The variance, with `count - ddof` degrees of freedom."""
        return _variance(self.squares, self._weight, ddof)

    def std(self, ddof: float = 0) -> jax.Array:
        """The square root of `var(ddof)`."""
        return _root(self.var(ddof))


@dataclasses.dataclass(frozen=True)
class Streamed(Builtin):
    """`Var` without its `finalize`, and with a count that no stream overflows: a `Moments`."""

    of: Var

    name = "moments"

    @property
    def result_dtypes(self) -> tuple[np.dtype, ...]:
        return np.dtype(np.int32), np.dtype(np.int32), self.accumulator, self.accumulator, self.of.dtype

    @property
    def initial_dtypes(self) -> tuple[np.dtype, ...]:
        return self.result_dtypes

    def identity(self) -> Arrays:
        return tuple(Moments.empty((), self.accumulator))

    def lift(self, values: Arrays, group: Group) -> Arrays:
        count, *rest = self.of.lift(values, group)
        return (count // _LAP).astype(np.int32), (count % _LAP).astype(np.int32), *rest

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        _, pivot, offset, squares = self.of.combine(_counted(left), _counted(right))
        rest, offsets = left[1] + right[1], left[3] + right[3]
        offset = jnp.where(jnp.isfinite(offsets), offset, offsets)  # An infinite mean stays so.
        return left[0] + right[0] + rest // _LAP, rest % _LAP, pivot, offset, squares

    def seed(self, initial: Arrays) -> Arrays:
        return initial

    def finalize(self, state: Arrays) -> Arrays:
        return state

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        return self.of.backward(x, group, _counted(state), cotangents[1:])

    def backward_initial(self, initial: Arrays, state: Arrays, cotangents: Cotangents) -> Cotangents:
        earlier, later = Moments(*initial), Moments(*state)
        deviation = jnp.where(earlier._weight > 0, earlier.pivot - later.pivot + (earlier.offset - later.offset), 0)
        of_mean = earlier._weight * (cotangents[3] / jnp.maximum(later._weight, 1) + 2 * cotangents[4] * deviation)
        return None, None, of_mean, of_mean, cotangents[4]


def _counted(state: Arrays) -> Arrays:
    return Moments(*state)._weight, *state[2:]


class LogSumExp(Builtin):
    """The state is (peak, sum of exp(x - peak)). An infinite peak shifts nothing."""

    name, costly = "logsumexp", True

    def identity(self) -> Arrays:
        zero = jnp.zeros((), self.accumulator)
        return jnp.full((), -np.inf, zero.real.dtype), zero

    def lift(self, values: Arrays, group: Group) -> Arrays:
        x = values[0].astype(self.accumulator)
        peak = group.reduce(MAX, lax.stop_gradient(values[0].real), x.real.dtype)
        return peak, group.reduce(ADD, group.exp(x - _finite_or_zero(peak).astype(x.dtype)))

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        (a, a_sum), (b, b_sum) = left, right
        decay = lax.stop_gradient(jnp.exp(jnp.where(a == b, 0, -jnp.abs(a - b)))).astype(a_sum.dtype)
        return jnp.maximum(a, b), jnp.where(a < b, b_sum, a_sum) + jnp.where(a < b, a_sum, b_sum) * decay

    def finalize(self, state: Arrays) -> Arrays:
        peak, total = state
        logarithm = jnp.where(total == 0, -np.inf, jnp.log(jnp.where(total == 0, 1, total)))
        return (rounded(_finite_or_zero(peak).astype(total.dtype) + logarithm, self.dtype),)

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        return cotangents[1] * jnp.exp(group.masked(x - _finite_or_zero(state[0]), -np.inf))
