"""Keeps masked elements and padding out of an operator that is differentiated as written.

Autodiff multiplies their zero cotangents by whatever slope the operator has there, NaN included.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators.base import is_inexact
from jax_tilereduce._operators.fused import Fused
from pallas_kernels.algebra import Arrays, Group, broadcast, select


def guard(valid: jax.Array | None, arrays: Arrays) -> Arrays:
    """The same values, through which no derivative passes where `valid` is false."""
    if valid is None:
        return arrays

    def guarded(x: jax.Array) -> jax.Array:
        return jnp.where(jnp.expand_dims(valid, range(valid.ndim, x.ndim)), x, lax.stop_gradient(x))

    return tuple(guarded(x) if is_inexact(x.dtype) else x for x in arrays)


@dataclasses.dataclass(frozen=True)
class Guarded:
    """`inner`, with a state that starts with whether it holds any element."""

    inner: Fused

    commutative = property(lambda self: self.inner.commutative)
    costly, monoid = False, None

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return np.dtype(bool), *self.inner.state_dtypes

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return self.inner.output_dtypes

    def bind(self, captured: Arrays) -> "Guarded":
        return Guarded(self.inner.bind(captured))

    def identity(self) -> Arrays:
        return jnp.asarray(False), *self.inner.identity()

    def lift(self, values: Arrays, group: Group) -> Arrays:
        valid = jnp.broadcast_to(True if group.valid is None else group.valid, group.shape)
        states = self._only(valid).lift(guard(valid, values), Group(group.shape))
        return group.fold(self.combine, self.identity(), (valid, *states))

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        both = left[0] & right[0]
        combined = self._only(both).combine(guard(both, left[1:]), guard(both, right[1:]))
        return left[0] | right[0], *select(both, combined, select(right[0], right[1:], left[1:]))

    def seed(self, initial: Arrays) -> Arrays:
        return broadcast((jnp.asarray(True),), initial[0].shape) + self.inner.seed(initial)

    def finalize(self, state: Arrays) -> Arrays:
        return self.inner.finalize(state[1:])

    def relocate(self, state: Arrays, move: Callable[[jax.Array], jax.Array]) -> Arrays:
        return state[0], *self.inner.relocate(state[1:], move)

    def _only(self, valid: jax.Array) -> Fused:
        return self.inner.bind(guard(valid, self.inner.captured))
