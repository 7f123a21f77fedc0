"""Quantisation with one scale for each tile."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jax_tilereduce._api import arguments
from jax_tilereduce._api.arguments import Axes, Backend, TileLengths
from jax_tilereduce._api.request import submit
from jax_tilereduce._operators.base import wide
from jax_tilereduce._operators.named import Named, inexact
from jax_tilereduce._tracing.inline import inline_jit
from jax_tilereduce._xla.tiling import Tiling
from pallas_kernels.core import floats
from pallas_kernels.core.promotion import standard_promotion

_POWERS = np.dtype(jnp.float8_e8m0fnu)


def quantize(
    x: ArrayLike, dtype: DTypeLike, *, tile: TileLengths, axis: Axes = None, scale_dtype: DTypeLike = jnp.float32,
    backend: Backend = "auto",
) -> tuple[Array, Array]:  # fmt: skip
    """Rounds each tile of `x` to `dtype`, after dividing it by a scale that makes it fill that format's range.

    Values round to nearest and saturate. A NaN or an infinity makes its tile's scale one too, so it
    shows after `dequantize`. The derivative is zero, as `round`'s is.

    Args:
      x: Real numbers.
      dtype: A float8 format, or int8, which takes -127 to 127.
      tile: As in `reduce`.
      axis: As in `reduce`.
      scale_dtype: A float type. Scales round to nearest, but up to a power of two for `float8_e8m0fnu`.
      backend: As in `reduce`.

    Returns:
      The values, with the shape of `x`, and the scales, one for each tile. A scale is the tile's
      `maxabs` over the format's largest value, and 1 for a tile of zeros.
    """
    x, dtype, scale_dtype = arguments.checked_array("quantize", x), jnp.dtype(dtype), jnp.dtype(scale_dtype)
    if jnp.iscomplexobj(x):
        raise TypeError(f"quantize needs real numbers, got {jnp.result_type(x)}")
    if dtype != np.int8 and (not dtype.name.startswith("float8") or dtype == _POWERS):
        raise TypeError(f"`dtype` must be int8 or a signed float8 format, got {dtype}")
    if not jnp.issubdtype(scale_dtype, jnp.floating):
        raise TypeError(f"`scale_dtype` must be a float type, got {scale_dtype}")
    return _quantize(
        x, dtype, jax.dtypes.canonicalize_dtype(scale_dtype), *_grouping(axis, tile), arguments.checked_backend(backend)
    )


def dequantize(
    values: ArrayLike, scales: ArrayLike, *, tile: TileLengths, axis: Axes = None, dtype: DTypeLike = jnp.float32,
    backend: Backend = "auto",
) -> Array:  # fmt: skip
    """Each value times the scale of its tile, as `dtype`. `tile` and `axis` are those given to `quantize`."""
    values, scales = arguments.checked_array("dequantize", values), arguments.checked_array("`scales`", scales)
    if not jnp.issubdtype(dtype, jnp.floating):
        raise TypeError(f"`dtype` must be a float type, got {jnp.dtype(dtype)}")
    return _dequantize(values, scales, jnp.dtype(dtype), *_grouping(axis, tile), arguments.checked_backend(backend))


def _grouping(axis: Any, tile: Any) -> tuple[Any, Any]:
    return arguments.integers("axis", axis), arguments.integers("tile", tile)


@functools.partial(inline_jit, static_argnums=(1, 2, 3, 4, 5))
@standard_promotion()
def _quantize(
    x: Array, dtype: np.dtype, scale_dtype: np.dtype, axis: Any, tile: Any, backend: Any
) -> tuple[Array, Array]:
    work, largest = wide(inexact(x.dtype)), 127.0 if dtype == np.int8 else float(jnp.finfo(dtype).max)

    def apply(scale: Array, value: Array) -> Array:
        if scale_dtype == _POWERS:
            scale = jnp.where(scale == 255, np.nan, floats.power_of_two(scale.astype(np.int32) - 127, work))
        quotient = value.astype(work) / scale.astype(work)
        if scale_dtype != work:  # A rounded scale may be too small.
            quotient = jnp.clip(quotient, -largest, largest)
        return (jnp.rint(quotient) if dtype == np.int8 else quotient).astype(dtype)

    op = Named("maxabs", np.dtype(np.uint8) if scale_dtype == _POWERS else scale_dtype, variant="scale", limit=largest)
    options = {"axis": axis, "tile": tile, "where": None, "keepdims": True, "backend": backend}
    values, scales = submit(op, [lax.stop_gradient(x)], apply=apply, with_results=True, **options)
    # XLA would skip the rounding for a consumer that widens the values again.
    return lax.optimization_barrier(values), scales.view(scale_dtype)


@functools.partial(inline_jit, static_argnums=(2, 3, 4, 5))
@standard_promotion()
def _dequantize(values: Array, scales: Array, dtype: np.dtype, axis: Any, tile: Any, backend: Any) -> Array:
    grouping = arguments.Groups.of(values.shape, axis, tile).grouping
    if scales.shape != (counts := grouping.counts(values.shape)):
        raise ValueError(f"`scales` must have shape {counts}, one for each tile of {values.shape}, got {scales.shape}")
    work = jnp.promote_types(wide(inexact(scales.dtype)), wide(jax.dtypes.canonicalize_dtype(dtype)))
    values, scales = values.astype(work), Tiling(values.shape, grouping).spread(scales.astype(work))
    # Rounding may have lifted the largest floats by up to an eighth, and they must come back finite.
    product, largest = values * scales, float(jnp.finfo(jax.dtypes.canonicalize_dtype(dtype)).max)
    is_near = jnp.abs(values * (scales / 2)) <= largest / 2 * 1.125
    product = jnp.where(is_near, jnp.clip(product, -largest, largest), product).astype(dtype)
    if backend in ("auto", "xla"):  # Nothing is reduced, so XLA fuses it into its consumer.
        return product
    return submit("max", [product], axis=(), tile=None, where=None, backend=backend)
