"""An elementwise expression in StableHLO's vocabulary, as a function that kernels and XLA can both run."""

import dataclasses
import enum
import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.core import floats
from pallas_kernels.core.arrays import Arrays


class Accuracy(enum.Enum):
    """How far two compilers may differ on an operation of floats."""

    EXACT = enum.auto()
    ROUNDED = enum.auto()
    """Not at all if it stands alone. Beside another, it may be contracted or reordered."""
    APPROXIMATE = enum.auto()


class Rule(NamedTuple):
    apply: Callable[..., jax.Array]
    accuracy: Accuracy
    kinds: str = "fib"
    """Which operands the kernels have it for: floats, integers or bools."""


def _rules(accuracy: Accuracy, kinds: str, **functions: Callable[..., jax.Array]) -> dict[str, Rule]:
    return {name: Rule(fn, accuracy, kinds) for name, fn in functions.items()}


_COMPARISONS = {"EQ": lax.eq, "NE": lax.ne, "LT": lax.lt, "LE": lax.le, "GT": lax.gt, "GE": lax.ge}
_SAME_NAME = (
    "log", "exp2", "logistic", "sqrt", "rsqrt", "cbrt", "tan", "tanh", "atan2", "erf", "erfc",
    "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh",
)  # fmt: skip

RULES = {
    **_rules(Accuracy.EXACT, "fib", maximum=lax.max, minimum=lax.min, select=lax.select, reduce_precision=lambda x: x),
    **_rules(Accuracy.EXACT, "fib", compare=lambda x, y, direction: _COMPARISONS[direction](x, y)),
    **_rules(Accuracy.EXACT, "fi", negate=lax.neg, abs=lax.abs, sign=lax.sign, clamp=lax.clamp),
    **_rules(Accuracy.EXACT, "fi", bitcast_convert=lax.bitcast_convert_type),
    **_rules(Accuracy.EXACT, "f", floor=lax.floor, ceil=lax.ceil, is_finite=lax.is_finite, round_nearest_afz=lax.round),
    **_rules(Accuracy.EXACT, "f", round_nearest_even=jnp.rint),
    **_rules(Accuracy.EXACT, "ib", **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")}),
    **_rules(Accuracy.EXACT, "i", remainder=lax.rem, popcnt=lax.population_count, count_leading_zeros=lax.clz),
    **_rules(Accuracy.EXACT, "i", shift_left=lax.shift_left, shift_right_logical=lax.shift_right_logical),
    **_rules(Accuracy.EXACT, "i", shift_right_arithmetic=lax.shift_right_arithmetic),
    **_rules(Accuracy.ROUNDED, "fi", add=lax.add, subtract=lax.sub, multiply=lax.mul, square=lax.square),
    **_rules(Accuracy.ROUNDED, "fib", convert=lax.convert_element_type),
    **_rules(Accuracy.APPROXIMATE, "fi", divide=lax.div),
    **_rules(Accuracy.APPROXIMATE, "f", log2=jnp.log2),
    **_rules(Accuracy.APPROXIMATE, "f", exponential=lax.exp, exponential_minus_one=lax.expm1, log_plus_one=lax.log1p),
    **_rules(Accuracy.APPROXIMATE, "f", sine=lax.sin, cosine=lax.cos, power=lax.pow),
    # Only a JAX that has `lax.fma` emits it.
    **_rules(Accuracy.APPROXIMATE, "f", fma=lambda a, b, c: lax.fma(a, b, c)),
    **_rules(Accuracy.APPROXIMATE, "f", **{name: getattr(lax, name) for name in _SAME_NAME}),
}


def kind_of(dtype: np.dtype) -> str:
    return dtype.kind if dtype.kind in "bc" else "f" if jnp.issubdtype(dtype, jnp.floating) else "i"


class Step(NamedTuple):
    name: str
    """A key of `RULES`, or "constant"."""
    operands: tuple[int, ...]
    """The numbers of earlier values. The arrays come first, and each step adds one."""
    attributes: tuple[Hashable, ...]
    """Further arguments of the rule. A constant has its bytes and its dtype."""


@dataclasses.dataclass(frozen=True)
class Expression:
    """A `pallas_kernels.core.elements.Formula`."""

    steps: tuple[Step, ...]
    values: tuple[int, ...]
    mask: int | None
    dtypes: tuple[np.dtype, ...]
    rounds: bool = False
    """Whether XLA must keep every rounding, as a kernel does, because both will compute it."""

    @property
    def has_mask(self) -> bool:
        return self.mask is not None

    def __call__(self, *arrays: jax.Array) -> tuple[Arrays, jax.Array | None]:
        known: list[Any] = list(arrays)
        for name, operands, attributes in self.steps:
            apply: Any = _constant if name == "constant" else RULES[name].apply
            result = apply(*jnp.broadcast_arrays(*(known[i] for i in operands)), *attributes)
            known.append(floats.as_rounded(result) if self.rounds and name != "constant" else result)
        of_full_rank = functools.partial(lax.broadcast_to_rank, rank=arrays[0].ndim)
        values = tuple(of_full_rank(known[i]) for i in self.values)
        return values, None if self.mask is None else of_full_rank(known[self.mask])


def _constant(data: bytes, dtype: np.dtype) -> jax.Array:
    return jnp.asarray(np.frombuffer(data, dtype)[0])
