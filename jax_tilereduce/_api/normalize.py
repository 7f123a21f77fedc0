"""`normalize`, and the layers that are made of it."""

import functools
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax_tilereduce._api import arguments
from jax_tilereduce._api.arguments import Axes, Backend, TileLengths
from jax_tilereduce._api.request import submit
from jax_tilereduce._api.segments import Segments, check
from jax_tilereduce._operators.base import wide, with_tangent
from jax_tilereduce._operators.logsumexp import below
from jax_tilereduce._operators.named import Named, inexact
from jax_tilereduce._tracing.inline import inline_jit
from pallas_kernels.core import floats
from pallas_kernels.core.promotion import standard_promotion


def normalize(
    op: Any,
    *arrays: ArrayLike,
    apply: Callable[..., Any],
    map: Callable[..., Any] | None = None,
    axis: Axes = None,
    tile: TileLengths = None,
    segments: Segments | None = None,
    where: ArrayLike | None = None,
    axis_name: Hashable = None,
    reproducible: bool = False,
    backend: Backend = "auto",
) -> Any:
    """Reduces each group, and gives `apply(result, *values)` for each of its elements.

    A kernel keeps the group on the chip meanwhile, so it reads the arrays once.

    Args:
      op: As in `reduce`.
      *arrays: As in `reduce`.
      apply: A function of the group's result, as `reduce` would give it, and of one scalar from each
        array. It returns a scalar or a pytree of scalars.
      map: As in `reduce`. It gives the elements that are reduced, and `apply` still sees the arrays' own.
      axis: As in `reduce`.
      tile: As in `reduce`.
      segments: As in `reduce`. An element in none of them gets the result of no elements.
      where: Hides elements from the reduction. `apply` is called for them all the same, so pass the
        mask as one more array if it should know.
      axis_name: As in `reduce`.
      reproducible: As in `reduce`.
      backend: As in `reduce`.

    Returns:
      Arrays of the inputs' shape, in the structure that `apply` returns.
    """
    if not callable(apply):
        raise TypeError(f"`apply` must be a function, got {apply!r}")
    return submit(
        op, arrays, apply=apply, map=map, axis=axis, tile=tile, segments=segments, where=where,
        axis_name=axis_name, reproducible=reproducible, backend=backend,
    )  # fmt: skip


def softmax(
    x: ArrayLike, axis: Axes = -1, *, where: ArrayLike | None = None, segments: Segments | None = None,
    reproducible: bool = False, backend: Backend = "auto",
) -> Array:  # fmt: skip
    """`exp(x)` over its sum along `axis`.

    A hidden element gets 0. So does all of a row that has nothing but -inf or hidden elements, and
    its gradient is 0. Elements at +inf share 1 equally.
    """
    return _softmax(
        *_checked("softmax", x, where=where), _along(segments, x, axis), False, _Options.of(axis, reproducible, backend)
    )


def log_softmax(
    x: ArrayLike, axis: Axes = -1, *, where: ArrayLike | None = None, segments: Segments | None = None,
    reproducible: bool = False, backend: Backend = "auto",
) -> Array:  # fmt: skip
    """The logarithm of `softmax`, accurate for large `x` and for results near zero."""
    return _softmax(
        *_checked("log_softmax", x, where=where),
        _along(segments, x, axis),
        True,
        _Options.of(axis, reproducible, backend),
    )


def layer_norm(
    x: ArrayLike, scale: ArrayLike | None = None, bias: ArrayLike | None = None, *, axis: Axes = -1,
    epsilon: ArrayLike = 1e-5, reproducible: bool = False, backend: Backend = "auto",
) -> Array:  # fmt: skip
    """`(x - mean) / sqrt(var + epsilon) * scale + bias`, with the mean and the variance taken along `axis`.

    `scale` and `bias` broadcast to `x`. Over other axes than the last, this is batch, instance or group norm.
    """
    return _norm(
        *_checked("layer_norm", x, scale=scale, bias=bias, epsilon=epsilon),
        True,
        _Options.of(axis, reproducible, backend),
    )


def rms_norm(
    x: ArrayLike, scale: ArrayLike | None = None, *, axis: Axes = -1, epsilon: ArrayLike = 1e-5,
    reproducible: bool = False, backend: Backend = "auto",
) -> Array:  # fmt: skip
    """`x / sqrt(mean(x**2) + epsilon) * scale`, with the mean taken along `axis`. `scale` broadcasts to `x`."""
    return _norm(
        *_checked("rms_norm", x, scale=scale, bias=None, epsilon=epsilon),
        False,
        _Options.of(axis, reproducible, backend),
    )


def cross_entropy(
    logits: ArrayLike, labels: ArrayLike, *, axis: int = -1, label_smoothing: ArrayLike = 0.0,
    reproducible: bool = False, backend: Backend = "auto",
) -> Array:  # fmt: skip
    """`-log_softmax(logits)` at each row's label, in float32 or wider.

    Args:
      logits: The scores, with the classes along `axis`.
      labels: Integers, with the shape of `logits` less that axis. A negative label gives loss 0 and
        gradient 0, whatever its row holds. A label past the end gives NaN.
      axis: The axis of the classes.
      label_smoothing: The share of the target that is spread evenly over all classes.
      reproducible: As in `reduce`.
      backend: As in `reduce`.
    """
    logits, labels, smoothing = _checked("cross_entropy", logits, labels=labels, label_smoothing=label_smoothing)
    if np.ndim(smoothing):
        raise ValueError(f"`label_smoothing` must be a scalar, got shape {np.shape(smoothing)}")
    if smoothing is not None and not isinstance(smoothing, jax.core.Tracer):
        if not 0 <= (share := float(jax.device_get(smoothing))) <= 1:
            raise ValueError(f"`label_smoothing` must be between 0 and 1, got {share}")
        smoothing = smoothing if share else None
    options = _Options.of(arguments.integer("axis", axis), reproducible, backend)
    return _cross_entropy(logits, labels, smoothing, options)


def _checked(name: str, x: Any, **optional: Any) -> list[Any]:
    x = arguments.checked_array(name, x)
    others = [None if y is None else arguments.checked_array(f"`{key}`", y) for key, y in optional.items()]
    for y in (x, *others):
        if y is not None and jnp.iscomplexobj(y):
            raise TypeError(f"{name} needs real numbers, got {jnp.result_type(y)}")
    return [x, *others]


class _Options(NamedTuple):
    axis: Any
    reproducible: bool
    backend: Any

    @classmethod
    def of(cls, axis: Any, reproducible: Any, backend: Any) -> "_Options":
        return cls(arguments.integers("axis", axis), bool(reproducible), arguments.checked_backend(backend))


def _along(segments: Any, x: Any, axis: Any) -> Segments | None:
    if segments is not None:
        check(segments, jnp.shape(x), arguments.integers("axis", axis), None)
    return segments


@functools.partial(inline_jit, static_argnums=(3, 4))
@standard_promotion()
def _softmax(x: Array, where: Array | None, segments: Segments | None, logarithm: bool, options: _Options) -> Array:
    elements = arguments.aligned([x], where)
    dtype = inexact(elements.dtypes[0])
    x = elements.arrays[0].astype(dtype)
    if where is not None:
        x = jnp.where(
            elements.where, x if np.isinf(np.float32(np.inf).astype(dtype)) else x.astype(wide(dtype)), -np.inf
        )
    # The faster exponential errs by far less than a narrow result is rounded.
    exp = floats.rough_exp if dtype.itemsize < 4 else jnp.exp

    def widened(x: Array, peak: Array) -> Array:
        """An element in no segment finds a peak of -inf, and counts as hidden."""
        x = x.astype(wide(dtype))
        return x if segments is None else jnp.where(peak == -np.inf, -np.inf, x)

    def share(terms: Any, x: Array) -> Array:
        (peak, inverse_total), x = terms, widened(x, terms[0])
        return (exp(below(x, peak)) * inverse_total).astype(dtype)

    def log_share(terms: Any, x: Array) -> Array:
        (peak, log_total), x = terms, widened(x, terms[0])
        return jnp.where(x == -np.inf, -np.inf, below(x, peak) - log_total).astype(dtype)

    op, apply = (
        (Named("logsumexp", variant="log_softmax"), log_share)
        if logarithm
        else (Named("logsumexp", variant="softmax"), share)
    )
    return normalize(op, x, apply=apply, segments=segments, **options._asdict())


@functools.partial(inline_jit, static_argnums=(4, 5))
@standard_promotion()
def _norm(x: Array, scale: Any, bias: Any, epsilon: Array, centres: bool, options: _Options) -> Array:
    x = x.astype(inexact(x.dtype))
    given = {name: y for name, y in (("scale", scale), ("bias", bias)) if y is not None}
    for name, y in given.items():
        if not arguments.broadcasts_to(y.shape, x.shape):
            raise ValueError(f"`{name}` has shape {y.shape}, which does not broadcast to {x.shape}")
    if epsilon.ndim:
        raise ValueError(f"`epsilon` must be a scalar, got shape {epsilon.shape}")
    work = wide(x.dtype)

    def apply(terms: Any, value: Array, *parameters: Array) -> Array:
        factor, *mean, variance = terms
        y = value.astype(work) * factor
        for part in mean:
            y -= part
        y *= lax.rsqrt(variance + epsilon.astype(work) * factor * factor)
        for name, parameter in zip(given, parameters, strict=True):
            y = y * parameter.astype(work) if name == "scale" else y + parameter.astype(work)
        return y.astype(x.dtype)

    op = Named("var", variant="layer_norm" if centres else "rms_norm")
    return normalize(op, x, *given.values(), apply=apply, map=lambda value, *_: value, **options._asdict())


@functools.partial(inline_jit, static_argnums=(3,))
@standard_promotion()
def _cross_entropy(logits: Array, labels: Array, smoothing: Array | None, options: _Options) -> Array:
    axis = arguments.canonical_axis(options.axis, logits.ndim)
    classes, rows = logits.shape[axis], (*logits.shape[:axis], *logits.shape[axis + 1 :])
    if not jnp.issubdtype(labels.dtype, jnp.integer):
        raise TypeError(f"`labels` must be integers, one class for each row, got {labels.dtype}")
    if labels.shape != rows:
        raise ValueError(f"`labels` must have shape {rows}, that of the logits without axis {axis}, got {labels.shape}")
    x, labels = logits.astype(wide(inexact(logits.dtype))), jnp.expand_dims(labels.astype(wide(labels.dtype)), axis)
    counts = labels >= 0

    ops = Named("logsumexp", variant="cross_entropy"), *[Named("mean")] * (smoothing is not None)
    (peak, log_total), *mean = submit(ops, [x], where=counts, tile=None, keepdims=True, **options._asdict())
    # As a masked sum, the label's logit has a gradient that fuses with the rest. As a gather, it is read alone.
    is_label = (
        jnp.expand_dims(jnp.arange(classes, dtype=labels.dtype), [i for i in range(x.ndim) if i != axis]) == labels
    )
    chosen = jnp.where(is_label, x, 0).sum(axis, keepdims=True)
    if not jax.typeof(x).sharding.spec[axis] and classes != 0:
        gathered = jnp.take_along_axis(
            lax.stop_gradient(logits), jnp.clip(labels, 0, classes - 1), axis, mode="promise_in_bounds"
        )
        chosen = with_tangent(gathered.astype(x.dtype), chosen)

    def loss_at(logit: Array) -> Array:
        return jnp.where(counts, jnp.where(logit == -np.inf, np.inf, 0) + log_total - below(logit, peak), 0)

    loss = loss_at(chosen)
    if smoothing is not None:
        share = smoothing.astype(x.dtype)
        loss = jnp.where(share == 1, 0, loss) * (1 - share) + jnp.where(share == 0, 0, loss_at(mean[0])) * share
    return (loss + jnp.where(labels >= classes, np.nan, 0)).squeeze(axis)
