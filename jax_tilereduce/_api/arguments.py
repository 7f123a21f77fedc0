"""Arguments in the forms that people pass, checked and brought to one form."""

import math
import operator
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_tilereduce._primitives.backends import BACKENDS
from pallas_kernels.algebra import Operands, Shape, Tile, tile_counts, tile_lengths

Axes = int | Sequence[int] | None
TileLengths = int | Sequence[int | None] | None
Backend = Literal["auto", "pallas", "xla", "interpret"]


def checked_array(name: str, x: Any) -> Any:
    if isinstance(x, np.ma.MaskedArray):
        raise TypeError(f"{name} does not take masked arrays; pass `x.data` with `where=~x.mask`")
    if isinstance(x, np.ndarray) and x.dtype.kind in "OSUMm":
        raise TypeError(f"{name} needs numbers or bools, got an array of {x.dtype}")
    if isinstance(x, np.ndarray) and not x.dtype.isnative:
        return x.astype(x.dtype.newbyteorder())
    if isinstance(x, jax.Array | np.ndarray | np.generic | bool | int | float | complex):
        return x
    if hasattr(x, "__jax_array__"):
        return jnp.asarray(x)
    raise TypeError(f"{name} requires ndarray or scalar arguments, got {type(x)}")


def checked_backend(backend: Any) -> str:
    if backend not in BACKENDS:
        raise ValueError(f"`backend` must be one of {BACKENDS}, got {backend!r}")
    return backend


def integer(name: str, value: Any) -> int:
    try:
        if not isinstance(value, bool):
            return operator.index(value)
    except TypeError:
        pass
    raise TypeError(f"`{name}` must be an integer that is known while tracing, got {value!r}")


def integers(name: str, value: Any) -> Any:
    """None, an int or a tuple, all of which hash. A tile's entries may be None."""
    if isinstance(value, tuple | list | range) or getattr(value, "ndim", 0) == 1:
        return tuple(None if item is None and name == "tile" else integer(name, item) for item in value)
    return None if value is None else integer(name, value)


def canonical_axis(axis: int, rank: int) -> int:
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of bounds for array of dimension {rank}")
    return axis % rank


def with_rank(x: Any, rank: int) -> jax.Array:
    return jnp.expand_dims(x, range(rank - jnp.ndim(x)))


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(n in (1, m) for n, m in zip(shape[::-1], target[::-1], strict=False))


def aligned(arrays: Sequence[Any], where: Any) -> Operands:
    """The arrays and the mask at one rank, none of them expanded."""
    if not arrays:
        raise TypeError("at least one array is needed")
    arrays = list(map(jnp.asarray, arrays))
    for x in arrays:
        if not jnp.issubdtype(x.dtype, jnp.number) and x.dtype != np.bool_:
            raise TypeError(f"the arrays must hold numbers or bools, got {x.dtype}")
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    if where is not None:
        where = jnp.asarray(where)
        if where.dtype != np.bool_:
            raise ValueError(f"`where` must be a boolean array, got {where.dtype}")
        if not broadcasts_to(where.shape, shape):
            raise ValueError(f"`where` has shape {where.shape}, which does not broadcast to {shape}")
        where = with_rank(where, len(shape))
    return Operands(tuple(with_rank(x, len(shape)) for x in arrays), where)


class Layout(NamedTuple):
    """Which elements share a result."""

    shape: Shape
    tile: Tile
    dropped: tuple[int, ...]
    """The axes that an untiled reduction removes."""

    @classmethod
    def of(cls, shape: Shape, axis: Any, tile: Any, indexed: bool) -> "Layout":
        """An `indexed` tile keeps the lengths beyond the array's that its indices count in."""
        given = range(len(shape)) if axis is None else axis if isinstance(axis, tuple) else (axis,)
        axes = [canonical_axis(one, len(shape)) for one in given]
        if len(set(axes)) < len(axes):
            raise ValueError(f"duplicate value in `axis`: {axis}")
        lengths = tile if isinstance(tile, tuple) else (tile,) * len(axes)
        if len(lengths) != len(axes):
            raise ValueError(f"`tile` needs one length for each of the {len(axes)} reduced axes, got {tile}")
        if any(length is not None and length < 1 for length in lengths):
            raise ValueError(f"`tile` lengths must be positive, got {tile}")
        result: list[int | None] = [1] * len(shape)
        for one, length in zip(axes, lengths, strict=True):
            n = shape[one]
            covers = length is not None and isinstance(n, int) and 0 < n <= length
            result[one] = None if covers and (n == length or not indexed or one == min(axes)) else length
        return cls(shape, tuple(result), tuple(sorted(axes)) if tile is None else ())

    @property
    def tile_size(self) -> Any:
        return math.prod(tile_lengths(self.shape, self.tile))

    def per_tile(self, initial: Any) -> Any:
        """One leaf of `initial`, given with or without the dropped axes, at the operands' rank."""
        if not (shape := getattr(checked_array("`initial`", initial), "shape", ())):
            return initial
        counts = tile_counts(self.shape, self.tile)
        squeezed = tuple(n for axis, n in enumerate(counts) if axis not in self.dropped)
        if broadcasts_to(shape, squeezed):
            return jnp.expand_dims(with_rank(initial, len(squeezed)), self.dropped)
        if len(shape) == len(counts) and broadcasts_to(shape, counts):
            return jnp.asarray(initial)
        raise ValueError(f"`initial` has shape {shape}, which does not broadcast to {squeezed}")
