"""Sums, means and the bitwise operators."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np

from jax_tilereduce._operators.base import Builtin, Cotangents, Plain, rounded
from pallas_kernels.algebra import ADD, AND, OR, XOR, Arrays, Group


class Sum(Plain):
    name, monoid, linear = "sum", ADD, True
    has_backward = True

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        return cotangents[0]


@dataclasses.dataclass(frozen=True)
class Mean(Builtin):
    """The state is (sum, count)."""

    counter: np.dtype

    name, linear = "mean", True
    has_backward = True

    def identity(self) -> Arrays:
        return jnp.zeros((), self.accumulator), jnp.zeros((), self.counter)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        return group.reduce(ADD, values[0], self.accumulator), group.count(self.counter)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return left[0] + right[0], left[1] + right[1]

    def finalize(self, state: Arrays) -> Arrays:
        total, count = state
        mean = total / jnp.maximum(count, 1).astype(total.dtype)
        return (rounded(jnp.where(count > 0, mean, np.nan), self.dtype),)

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array:
        return cotangents[0]


class And(Plain):
    name, monoid = "reduce_and", AND


class Or(Plain):
    name, monoid = "reduce_or", OR


class Xor(Plain):
    name, monoid = "reduce_xor", XOR


class All(And):
    name = "all"


class Any(Or):
    name = "any"
