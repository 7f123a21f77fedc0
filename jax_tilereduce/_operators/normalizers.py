"""Built-in operators with the results that an `apply` needs, in place of their usual one."""

import dataclasses
from collections.abc import Callable, Iterator
from typing import Self

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.extrema import MaxAbs
from jax_tilereduce._operators.logsumexp import LogSumExp
from jax_tilereduce._operators.norm import MeanSquare
from jax_tilereduce._operators.variance import ShiftedSums, Spread, Var, level_step
from pallas_kernels.core import floats
from pallas_kernels.core.algebra import Estimate, Estimator, Traits
from pallas_kernels.core.arrays import Arrays
from pallas_kernels.core.group import Group


class SoftmaxTerms(LogSumExp):
    name, takes_logarithm = "softmax", False

    @property
    def traits(self) -> Traits:
        return Traits(passes=2)

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.accumulator,) * 2

    def finalize(self, state: Arrays) -> Arrays:
        """The peak, and the inverse of the total, which is 0 if all elements are -inf."""
        peak, excess = lax.stop_gradient(state[0]), state[1]
        return peak, jnp.where(peak == -np.inf, 0, 1 / (1 + jnp.where(peak == -np.inf, 0, excess)))


class LogSoftmaxTerms(SoftmaxTerms):
    name, takes_logarithm = "log_softmax", True

    def finalize(self, state: Arrays) -> Arrays:
        """Two terms of `logsumexp`. Added up, a large peak would swallow the other."""
        peak, excess = lax.stop_gradient(state[0]), state[1]
        return peak, jnp.log1p(jnp.where(peak == -np.inf, 0, excess))


class CrossEntropyTerms(LogSoftmaxTerms):
    name = "cross_entropy"

    @property
    def traits(self) -> Traits:
        """Nothing is applied to the elements, so XLA gains nothing by holding them."""
        return Traits(passes=2, native=False)


class LayerNormTerms(Var):
    name = "layer_norm"

    @property
    def levels(self) -> range:
        return range(1 + 2 * self.ranged)

    def lean(self, states: bool) -> Self:
        """`apply` would give the pivot a second use."""
        return self

    def estimator(self) -> Estimator:
        return _AboutTheMean(self)

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.accumulator,) * 4

    def finalize(self, state: Arrays) -> Arrays:
        """A factor that keeps the squares in range, and with it applied: the mean in two parts, and the variance."""
        total = Spread(*state)
        factor = jnp.broadcast_to(self.unit(total.level, -1), total.level.shape)
        variance = total.squares / jnp.maximum(total.count, 1).astype(self.accumulator)
        return factor, lax.stop_gradient(total.pivot) * factor, total.offset * factor, variance


class _AboutTheMean(ShiftedSums):
    """A norm uses the mean's rounding error too, which takes one more sum. Near zero it can do without."""

    def anchored(self, values: Arrays, group: Group) -> Self:
        return super().anchored((group.unshared(values[0]),), group)

    def estimates(self, totals: Callable[[], Arrays], complete: bool) -> Iterator[Estimate]:
        state, _ = self._state(totals())
        is_near_zero = self._weight(state.count) * (state.pivot / 4) ** 2 <= state.squares
        in_range = state.squares < level_step(state.squares.dtype) ** 2
        yield state._replace(offset=jnp.zeros_like(state.offset)), is_near_zero & in_range
        yield from super().estimates(totals, complete)


class RmsNormTerms(MeanSquare):
    name = "rms_norm"

    @property
    def factor(self) -> float:
        return 2.0 ** (jnp.finfo(self.accumulator).maxexp * 19 // 32)

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.accumulator,) * 2

    def finalize(self, state: Arrays) -> Arrays:
        """A factor that keeps the squares in range, and their mean with it applied."""
        total, unit = self.picked(state)
        return jnp.broadcast_to(1 / unit, total.shape), total / jnp.maximum(state[-1], 1).astype(self.accumulator)


@dataclasses.dataclass(frozen=True)
class QuantizationScale(MaxAbs):
    """The largest magnitude over `largest`, as `dtype`. A uint8 stands for the bits of a float8_e8m0fnu."""

    largest: float

    name = "quantize"

    @property
    def traits(self) -> Traits:
        return Traits(monoid=self.monoid)

    def element(self, x: jax.Array) -> jax.Array:
        return jnp.abs(x.astype(self.accumulator))

    def finalize(self, state: Arrays) -> Arrays:
        [size] = state
        if self.dtype == np.uint8:
            # The least power of two that is at least the quotient, without rounding that.
            (mantissa, exponent), (limit, shift) = floats.split(size), np.frexp(self.largest)
            exponent = exponent - (int(shift) - 1) + (mantissa > 2 * float(limit))
            exponent = jnp.where(floats.is_normal(size), jnp.clip(exponent, -126, 127), jnp.where(size == 0, 0, -126))
            return (jnp.where(floats.is_finite(size), exponent + 127, 255).astype(np.uint8),)
        # XLA would multiply by a constant's reciprocal, which is not exact.
        scale = size / lax.optimization_barrier(jnp.asarray(self.largest, size.dtype))
        limits, own = jnp.finfo(self.dtype), jnp.finfo(size.dtype)
        least, most = max(float(limits.smallest_subnormal), float(own.tiny)), min(float(limits.max), float(own.max))
        scale = jnp.where(floats.is_finite(size), jnp.clip(scale, least, most), scale)
        scale = jnp.where(size == 0, 1, scale).astype(self.dtype)
        # Elements must be divided by the scale as it is stored, and XLA would skip its rounding.
        return (lax.optimization_barrier(scale) if limits.bits < own.bits else scale,)
