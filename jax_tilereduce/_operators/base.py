"""What operators share."""

import abc
import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from pallas_kernels.algebra import Algebra, Arrays, Group, Monoid


def is_inexact(dtype: Any) -> bool:
    return bool(jnp.issubdtype(dtype, jnp.inexact))


def wide(dtype: np.dtype) -> np.dtype:
    """The type that values of `dtype` are combined in."""
    if dtype.itemsize >= 4 or dtype == np.bool_:
        return dtype
    if is_inexact(dtype):
        return np.dtype(np.float32)
    return np.dtype(np.int32 if jnp.issubdtype(dtype, jnp.signedinteger) else np.uint32)


def emitted(dtype: np.dtype) -> np.dtype:
    """The type in which a result of `dtype` leaves a primitive. GPUs round to float8 unlike XLA."""
    return wide(dtype) if is_inexact(dtype) and dtype.itemsize == 1 else dtype


def rounded(x: jax.Array, dtype: np.dtype) -> jax.Array:
    return x.astype(emitted(dtype))


def exceeds(size: Any, limit: int) -> bool:
    """A symbolic size is taken to be moderate."""
    return isinstance(size, int) and size > limit


def count_dtype(size: Any) -> np.dtype:
    if not exceeds(size, 2**31 - 1):
        return np.dtype(np.int32)
    return np.dtype(np.int64 if jax.config.jax_enable_x64 else np.float32)


class Specializable:
    """Makes an operator a `pallas_kernels.blocks.TileOperator`."""

    def specialize(
        self, dtypes: Sequence[np.dtype], size: int, backwards: bool, seeded: bool
    ) -> tuple[Algebra, Arrays]:
        from jax_tilereduce._operators.fitting import fit_for_kernel

        return fit_for_kernel(self, dtypes, size, backwards, seeded)


Cotangents = tuple[Any, ...]
"""One for each leaf of a state, with None for the integer ones."""


class Part(abc.ABC):
    """An operator fitted to its elements: hashable, and one member of a `Fused` algebra."""

    name: ClassVar[str]
    costly: ClassVar[bool] = False

    @property
    def commutative(self) -> bool:
        return True

    @property
    def monoid(self) -> Monoid | None:
        """The reduction that `combine` amounts to, if XLA knows it by name."""
        return None

    @property
    def has_backward(self) -> bool:
        """Whether this is a `Builtin` whose `backward` holds. Others are differentiated as written."""
        return False

    @property
    @abc.abstractmethod
    def initial_dtypes(self) -> tuple[np.dtype, ...]:
        """Of the arrays that `seed` takes."""

    @property
    @abc.abstractmethod
    def result_dtypes(self) -> tuple[np.dtype, ...]: ...

    @functools.cached_property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(x.dtype for x in jax.eval_shape(lambda: self.identity()))

    def bind(self, captured: Arrays) -> Self:
        return self

    @abc.abstractmethod
    def identity(self) -> Arrays: ...

    @abc.abstractmethod
    def lift(self, values: Arrays, group: Group) -> Arrays: ...

    @abc.abstractmethod
    def combine(self, left: Arrays, right: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def seed(self, initial: Arrays) -> Arrays: ...

    @abc.abstractmethod
    def finalize(self, state: Arrays) -> Arrays: ...


@dataclasses.dataclass(frozen=True)
class Builtin(Part):
    """An operator of single numbers.

    Its derivative is written for the state, and `finalize` is differentiated like any jnp code.
    Since `backward` reads only that state, derivatives of higher order follow from the same rule.
    """

    dtype: np.dtype
    """Of the result."""
    accumulator: np.dtype

    linear: ClassVar[bool] = False
    compares_elements: ClassVar[bool] = False
    """Whether `backward` needs its elements bit for bit as the forward pass saw them."""

    @property
    def has_backward(self) -> bool:
        return self.accumulator.kind != "c"

    @property
    def initial_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.accumulator if is_inexact(self.dtype) else self.dtype,)

    @property
    def result_dtypes(self) -> tuple[np.dtype, ...]:
        return (self.dtype,)

    def seed(self, initial: Arrays) -> Arrays:
        return self.lift(initial, Group(initial[0].shape))

    def finalize(self, state: Arrays) -> Arrays:
        return (rounded(state[0], self.dtype),)

    def recording(self) -> "Builtin":
        """The same operator, with a state that also holds what `backward` needs."""
        return self

    def widened(self, x: jax.Array) -> jax.Array:
        return x.astype(self.accumulator)

    def backward(self, x: jax.Array, group: Group, state: Arrays, cotangents: Cotangents) -> jax.Array | None:
        """The cotangent of elements `x`, which are `widened`. None stands for zero.

        What it gives for masked elements is dropped, but must be finite.
        """
        return None

    def backward_initial(self, initial: Arrays, state: Arrays, cotangents: Cotangents) -> Cotangents:
        [x] = initial
        return (self.backward(x, Group(state[0].shape), state, cotangents),)


@dataclasses.dataclass(frozen=True)
class Plain(Builtin):
    """An operator whose state is a single number under one of XLA's own reductions."""

    @property
    @abc.abstractmethod
    def monoid(self) -> Monoid: ...

    def element(self, x: jax.Array) -> jax.Array:
        """As NumPy does, an integer result casts its elements first."""
        return x if is_inexact(self.dtype) or not is_inexact(x.dtype) else x.astype(self.dtype)

    def identity(self) -> Arrays:
        return (jnp.asarray(self.monoid.identity(self.accumulator)),)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        return (group.reduce(self.monoid, self.element(values[0]), self.accumulator),)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return (self.monoid.combine(left[0], right[0]),)
