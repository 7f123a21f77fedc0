"""Products, and a gradient that survives zeros, infinities and underflow."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.base import Builtin, Cotangents, Plain, is_inexact
from pallas_kernels.algebra import ADD, MUL, Arrays, Group

_LONGEST_RUN = 64
"""This many mantissas in [1, 2) cannot overflow."""


class Prod(Plain):
    name, monoid = "prod", MUL

    def recording(self) -> Builtin:
        return ScaledProd(self.dtype, self.accumulator) if is_inexact(self.dtype) else self


@dataclasses.dataclass(frozen=True)
class ScaledProd(Builtin):
    """The state is (product, mantissa, exponent, zeros, infinities, sum of the zeros).

    `mantissa * 2**exponent` is the product of the ordinary elements and the signs of the infinite
    ones. A NaN counts as both a zero and an infinity, whose product it is. The sum of the zeros is
    there for its tangent, which makes second derivatives right at zeros.
    """

    name, costly = "prod", True

    def identity(self) -> Arrays:
        one, none = jnp.ones((), self.accumulator), jnp.zeros((), np.int32)
        # The exponent is a float so that it saturates where an integer would wrap.
        return one, one, jnp.zeros_like(one), none, none, jnp.zeros_like(one)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        x = group.masked(values[0].astype(self.accumulator), 1)
        group = dataclasses.replace(group, valid=None)
        product = group.reduce(MUL, x)
        nothing, none = jnp.zeros_like(product), jnp.zeros_like(product, np.int32)

        def in_range() -> Arrays:
            mantissa, exponent = _split(product)
            return mantissa, exponent.astype(x.dtype), none, none

        def factor_by_factor() -> Arrays:
            mantissa, exponent, zero, infinite = _factors(x)
            mantissa, carried = _scaled_product(mantissa, group)
            exponent = group.reduce(ADD, exponent, None if _is_short(group) else x.dtype).astype(x.dtype)
            counts = (group.reduce(ADD, flags, none.dtype) for flags in (zero, infinite))
            return mantissa, exponent + carried.astype(x.dtype), *counts

        # These two bound every partial product, in whatever order it was formed.
        lowest, highest = (group.reduce(MUL, bound(jnp.abs(x), 1)) for bound in (jnp.minimum, jnp.maximum))
        limits = jnp.finfo(x.dtype)
        safe = (lowest > 2 * limits.tiny) & (highest < limits.max / 2)
        return product, *lax.cond(safe.all(), in_range, factor_by_factor), nothing

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        mantissa, carried = _split(left[1] * right[1])
        exponent, *counts = map(jnp.add, left[2:], right[2:])
        return left[0] * right[0], mantissa, exponent + carried.astype(exponent.dtype), *counts

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        _, mantissa, exponent, zeros, infinities, zero_sum = state
        x = group.masked(x, 1)
        _, own_exponent, zero, infinite = _factors(lax.stop_gradient(x))
        ordinary = ~(zero | infinite)
        own_mantissa = _scale(jnp.where(ordinary, x, jnp.where(x < 0, -1, 1)), -own_exponent)
        quotient = mantissa / own_mantissa

        limit = 4 * jnp.finfo(x.dtype).maxexp
        exponent = jnp.clip(lax.stop_gradient(exponent), -limit, limit).astype(np.int32) - own_exponent
        zeros, infinities = zeros - zero.astype(np.int32), infinities - infinite.astype(np.int32)
        lone_zero = zero_sum - jnp.where(x == 0, x, 0)
        others = _scale(quotient * jnp.where(zeros == 0, 1, jnp.where(zeros == 1, lone_zero, 0)), exponent)
        others = jnp.where(infinities > 0, jnp.where(zeros > 0, np.nan, jnp.copysign(np.inf, quotient)), others)
        return (
            cotangents[0] * group.masked(others, 0)
            + cotangents[1] * jnp.where(ordinary, _scale(quotient, -own_exponent), 0)
            + jnp.where(x == 0, cotangents[5], 0)
        )


def _factors(x: jax.Array) -> Arrays:
    """(mantissa, exponent, is zero, is infinite). Zeros and infinities have the exponent 0."""
    size, limits = jnp.abs(x), jnp.finfo(x.dtype)
    zero, infinite = ~(size > 0), ~(size < np.inf)
    subnormal = size < limits.tiny
    normal = jnp.where(subnormal, x * 2.0**limits.nmant, x)
    mantissa, exponent = _split(jnp.where(zero, 1, normal))
    exponent = jnp.where(subnormal, exponent - limits.nmant, exponent)
    return mantissa, jnp.where(zero | infinite, 0, exponent), zero, infinite


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A normal number as a signed mantissa in [1, 2) and an exponent."""
    limits, integer = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    bits, bias = lax.bitcast_convert_type(x, integer), limits.maxexp - 1
    field = (2 * bias + 1) << limits.nmant
    mantissa = lax.bitcast_convert_type(bits & ~field | bias << limits.nmant, x.dtype)
    return mantissa, ((bits & field) >> limits.nmant).astype(np.int32) - bias


def _scale(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent`, in two steps because the power alone may be out of range."""
    limits, integer = jnp.finfo(x.dtype), np.dtype(f"i{x.dtype.itemsize}")
    for part in (exponent >> 1, exponent - (exponent >> 1)):
        biased = jnp.clip(part, limits.minexp, limits.maxexp - 1).astype(integer) + (limits.maxexp - 1)
        x = x * lax.bitcast_convert_type(biased << limits.nmant, x.dtype)
    return x


def _is_short(group: Group) -> bool:
    return isinstance(group.size, int) and group.size <= _LONGEST_RUN


def _scaled_product(mantissas: jax.Array, group: Group) -> Arrays:
    if _is_short(group):
        return _split(group.reduce(MUL, mantissas))

    def combine(left: Arrays, right: Arrays) -> Arrays:
        mantissa, carried = _split(left[0] * right[0])
        return mantissa, left[1] + right[1] + carried

    identity = jnp.ones((), mantissas.dtype), jnp.zeros((), np.int32)
    mantissas, group = group.shorten(MUL, mantissas, _LONGEST_RUN)
    return group.fold(combine, identity, _split(mantissas))
