"""The built-in operators by name, and the dtypes that each takes and gives."""

import dataclasses
import functools
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from jax_tilereduce._operators import arithmetic, extrema, product, statistics
from jax_tilereduce._operators.base import Builtin, Specializable, count_dtype, exceeds, is_inexact, wide


class Extent(NamedTuple):
    """What an operator must know of the tile that it will reduce."""

    size: Any
    masked: bool = False
    backwards: bool = False
    scans: bool = False


@dataclasses.dataclass(frozen=True)
class Named(Specializable):
    """A built-in operator with its options. See `named`."""

    name: str
    dtype: np.dtype | None = None
    ddof: float = 0

    @property
    def takes_initial(self) -> bool:
        return self.name not in ("mean", "var", "std", "argmax", "argmin")

    @property
    def is_index(self) -> bool:
        return self.name in ("argmax", "argmin")

    @property
    def needs_elements(self) -> bool:
        return self.is_index or self.name in ("max", "min", "maxabs")

    def fit(self, element: np.dtype, extent: Extent) -> Builtin:
        return _FITTERS[self.name](self, element, extent)


def named(name: str, *, dtype: DTypeLike | None = None, ddof: float = 0) -> Named:
    """A built-in operator with options, for use wherever `reduce` and `scan` take a name.

    Args:
      name: The name of one of the reductions, such as `"var"`, or `"moments"`.
      dtype: The dtype of the result.
      ddof: For `"var"` and `"std"`, what to subtract from the count before dividing by it.
    """
    if name not in _FITTERS:
        raise ValueError(f"unknown operator {name!r}; the names are {', '.join(_FITTERS)}")
    if not isinstance(ddof, numbers.Real):
        raise TypeError(f"`ddof` must be a Python number, got {ddof!r}")
    if ddof and name not in ("var", "std"):
        raise ValueError(f"{name} takes no `ddof`, got {ddof!r}")
    return Named(name, None if dtype is None else jnp.zeros(0, dtype).dtype, float(ddof))


def _or(dtype: np.dtype | None, default: Any) -> np.dtype:
    return jax.dtypes.canonicalize_dtype(default) if dtype is None else dtype


def _inexact(dtype: np.dtype) -> np.dtype:
    return dtype if is_inexact(dtype) else np.dtype(np.float64 if dtype.itemsize == 8 else np.float32)


def _real(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _float_accumulator(op: Named, element: np.dtype) -> np.dtype:
    wanted = element if op.dtype is None or not is_inexact(op.dtype) else op.dtype
    return jnp.promote_types(wide(_inexact(element)), wide(_inexact(wanted)))


def _total(cls: type[Builtin], of_bools: type[Builtin], op: Named, element: np.dtype, _: Extent) -> Builtin:
    unsigned = jnp.issubdtype(element, jnp.unsignedinteger)
    dtype = _or(op.dtype, element if is_inexact(element) else np.uint64 if unsigned else np.int64)
    return (of_bools if dtype == np.bool_ else cls)(dtype, wide(dtype))


def _logical(cls: type[Builtin], op: Named, element: np.dtype, _: Extent) -> Builtin:
    return cls(_or(op.dtype, bool), np.dtype(bool))


def _bitwise(cls: type[Builtin], op: Named, element: np.dtype, _: Extent) -> Builtin:
    dtype = _or(op.dtype, element)
    if is_inexact(element) or is_inexact(dtype):
        raise TypeError(f"{op.name} needs integers or bools, got {element if is_inexact(element) else dtype}")
    return cls(dtype, wide(dtype))


def _extremum(cls: type[extrema.Extremum], op: Named, element: np.dtype, extent: Extent) -> Builtin:
    if cls is extrema.MaxAbs:
        element = np.dtype(f"u{element.itemsize}") if jnp.issubdtype(element, jnp.signedinteger) else _real(element)
    dtype = _or(op.dtype, element)
    return cls(dtype, wide(dtype), count_dtype(extent.size))


def _index(cls: type[extrema.ArgExtremum], op: Named, element: np.dtype, extent: Extent) -> Builtin:
    dtype = _or(op.dtype, np.int64)
    if element.kind == "c":
        raise TypeError(f"{op.name} needs real numbers, got {element}")
    if not jnp.issubdtype(dtype, jnp.integer):
        raise TypeError(f"the `dtype` of {op.name} is that of its indices and must be an integer type, got {dtype}")
    if extent.masked and dtype.kind == "u":
        raise ValueError(f"{op.name} gives -1 where no element is left, which does not fit {dtype}")
    if exceeds(extent.size - 1, min(jnp.iinfo(dtype).max, jnp.iinfo(_or(None, np.int64)).max)):
        raise ValueError(
            f"an index into {extent.size} elements may not fit {dtype}; pass a wider `dtype`, "
            "which beyond 32 bits needs jax_enable_x64"
        )
    position = np.dtype(np.uint64 if exceeds(extent.size, 2**31) else np.uint32)
    return cls(dtype, wide(element), position, extent.size - 1 if extent.backwards else None)


def _mean(op: Named, element: np.dtype, extent: Extent) -> Builtin:
    return arithmetic.Mean(_or(op.dtype, _inexact(element)), _float_accumulator(op, element), count_dtype(extent.size))


def _spread(cls: type[statistics.Var], op: Named, element: np.dtype, extent: Extent) -> statistics.Var:
    dtype = _or(op.dtype, _real(_inexact(element)))
    return cls(dtype, _float_accumulator(op, element), count_dtype(extent.size), op.ddof)


def _moments(op: Named, element: np.dtype, extent: Extent) -> Builtin:
    dtype = _float_accumulator(op, element)
    return statistics.Streamed(dtype, dtype, statistics.Var(_real(dtype), dtype, count_dtype(extent.size)))


def _logsumexp(op: Named, element: np.dtype, _: Extent) -> Builtin:
    return statistics.LogSumExp(_or(op.dtype, _inexact(element)), _float_accumulator(op, element))


_FITTERS: dict[str, Callable[[Named, np.dtype, Extent], Builtin]] = {
    "sum": functools.partial(_total, arithmetic.Sum, arithmetic.Any),
    "prod": functools.partial(_total, product.Prod, arithmetic.All),
    "mean": _mean,
    "max": functools.partial(_extremum, extrema.Max),
    "min": functools.partial(_extremum, extrema.Min),
    "maxabs": functools.partial(_extremum, extrema.MaxAbs),
    "argmax": functools.partial(_index, extrema.ArgMax),
    "argmin": functools.partial(_index, extrema.ArgMin),
    "any": functools.partial(_logical, arithmetic.Any),
    "all": functools.partial(_logical, arithmetic.All),
    "reduce_and": functools.partial(_bitwise, arithmetic.And),
    "reduce_or": functools.partial(_bitwise, arithmetic.Or),
    "reduce_xor": functools.partial(_bitwise, arithmetic.Xor),
    "var": functools.partial(_spread, statistics.Var),
    "std": functools.partial(_spread, statistics.Std),
    "moments": _moments,
    "logsumexp": _logsumexp,
}
