"""Products, and a gradient that survives zeros, infinities and underflow."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.base import Builtin, Cotangents, Plain, is_inexact
from pallas_kernels.algebra import ADD, MIN, MUL, Arrays, Group

_LONGEST_RUN = 64
"""This many mantissas in [1, 2) cannot overflow."""


class Prod(Plain):
    name, monoid = "prod", MUL

    def recording(self) -> Builtin:
        return ScaledProd(self.dtype, self.accumulator) if is_inexact(self.dtype) else self


class _State(NamedTuple):
    product: jax.Array
    mantissa: jax.Array
    """Times `2**exponent`, the product of the ordinary elements and the signs of the infinite ones."""
    exponent: jax.Array
    """A float, so that it saturates where an integer would wrap."""
    zeros: jax.Array
    """A NaN counts as both a zero and an infinity, whose product it is."""
    infinities: jax.Array
    least: jax.Array
    """The smallest size of an ordinary element."""
    ties: jax.Array
    """How many have that size."""
    zero_sum: jax.Array
    least_growth: jax.Array
    other_growth: jax.Array


@dataclasses.dataclass(frozen=True)
class ScaledProd(Builtin):
    """A product whose `_State` gives the product of all elements but any one.

    The last three leaves are there for their tangents, which make higher derivatives right: the sum
    of the zeros, and the products of the least and of the other elements over their present values.
    The least are kept apart because their relative change would swamp that of the others.
    """

    name, costly = "prod", True

    def identity(self) -> Arrays:
        one, none = jnp.ones((), self.accumulator), jnp.zeros((), np.int32)
        return one, one, 0 * one, none, none, np.inf * one, none, 0 * one, one, one

    def lift(self, values: Arrays, group: Group) -> Arrays:
        x = group.masked(values[0].astype(self.accumulator), 1)
        unmasked = dataclasses.replace(group, valid=None)
        product = unmasked.reduce(MUL, x)
        one, none = jnp.ones_like(product), jnp.zeros_like(product, np.int32)

        def least_of(sizes: jax.Array) -> Arrays:
            least = group.reduce(MIN, sizes)
            return least, group.reduce(ADD, jnp.abs(x) == least, none.dtype)

        def in_range() -> Arrays:
            mantissa, exponent = _split(product)
            return mantissa, exponent.astype(x.dtype), none, none, *least_of(jnp.abs(x))

        def factor_by_factor() -> Arrays:
            mantissa, exponent, zero, infinite = _factors(x)
            mantissa, carried = _scaled_product(mantissa, unmasked)
            exponent = unmasked.reduce(ADD, exponent, None if _is_short(group) else x.dtype).astype(x.dtype)
            counts = (unmasked.reduce(ADD, flags, none.dtype) for flags in (zero, infinite))
            return mantissa, exponent + carried.astype(x.dtype), *counts, *least_of(jnp.where(zero, np.inf, jnp.abs(x)))

        # These two bound every partial product, in whatever order it was formed.
        lowest, highest = (unmasked.reduce(MUL, bound(jnp.abs(x), 1)) for bound in (jnp.minimum, jnp.maximum))
        limits = jnp.finfo(x.dtype)
        safe = (lowest > 2 * limits.tiny) & (highest < limits.max / 2)
        return product, *lax.cond(safe.all(), in_range, factor_by_factor), 0 * one, one, one

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        a, b = _State(*left), _State(*right)
        mantissa, carried = _split(a.mantissa * b.mantissa)
        exponent = a.exponent + b.exponent + carried.astype(a.exponent.dtype)
        least = jnp.minimum(a.least, b.least)
        ties = jnp.where(a.least == least, a.ties, 0) + jnp.where(b.least == least, b.ties, 0)
        counts = a.zeros + b.zeros, a.infinities + b.infinities
        one = jnp.ones_like(mantissa)
        return a.product * b.product, mantissa, exponent, *counts, least, ties, jnp.zeros_like(one), one, one

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        total, fixed, of = _State(*state), _State(*lax.stop_gradient(state)), _State(*cotangents)
        x = group.masked(x, 1)
        own_mantissa, own_exponent, zero, infinite = _factors(lax.stop_gradient(x))
        ordinary = ~(zero | infinite)
        least, factor = ordinary & (jnp.abs(x) == fixed.least), jnp.where(ordinary, x, 1)
        growth = jnp.where(least & (fixed.ties == 1), 1, total.least_growth * _shrinkage(factor)) * total.other_growth
        quotient = fixed.mantissa / own_mantissa * growth

        limit = 4 * jnp.finfo(x.dtype).maxexp
        exponent = jnp.clip(fixed.exponent, -limit, limit).astype(np.int32) - own_exponent
        zeros, infinities = fixed.zeros - zero.astype(np.int32), fixed.infinities - infinite.astype(np.int32)
        lone_zero = total.zero_sum - jnp.where(x == 0, x, 0)
        others = _scale(quotient * jnp.where(zeros == 0, 1, jnp.where(zeros == 1, lone_zero, 0)), exponent)
        others = jnp.where(infinities > 0, jnp.where(zeros > 0, np.nan, jnp.copysign(np.inf, quotient)), others)
        of_growth = jnp.where(least, of.least_growth * total.least_growth, of.other_growth * total.other_growth)
        return (
            of.product * group.masked(others, 0)
            + jnp.where(ordinary, of_growth / factor, 0)
            + jnp.where(x == 0, of.zero_sum, 0)
        )


@jax.custom_jvp
def _shrinkage(x: jax.Array) -> jax.Array:
    """The present value of `x` over `x`, at no cost until it is differentiated."""
    return jnp.ones_like(x)


_shrinkage.defjvps(lambda tangent, one, x: -one * tangent / x)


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
