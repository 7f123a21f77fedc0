"""The path that every reduction and scan takes from its arguments to a `Job`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_tilereduce._api import arguments, sharding
from jax_tilereduce._api import segments as segmenting
from jax_tilereduce._api.job import Job
from jax_tilereduce._api.segments import Segments
from jax_tilereduce._operators.base import Usage
from jax_tilereduce._operators.fitting import Fitted, Operators
from jax_tilereduce._operators.joint import element_of
from jax_tilereduce._operators.leaves import needs_lanes
from jax_tilereduce._operators.named import Named
from jax_tilereduce._primitives.normalize import Normalize
from jax_tilereduce._primitives.reduce import Reduce
from jax_tilereduce._primitives.scan import Scan
from jax_tilereduce._tracing import analysis
from jax_tilereduce._tracing.function import Apply, Closures, Function, Map, trace_elementwise
from jax_tilereduce._tracing.inline import any_tracer, inline_jit
from jax_tilereduce._tracing.unroll import MOST_ENTRIES
from jax_tilereduce._tracing.varying import varying_axes
from pallas_kernels.core.arrays import Arrays, Shape
from pallas_kernels.core.elements import Elements, Operands, broadcast_source
from pallas_kernels.core.finish import Applied, Finish, Output, Pick, Running, Totals
from pallas_kernels.core.promotion import standard_promotion


class _Request(NamedTuple):
    """The arguments that are not arrays."""

    operators: Operators
    map: Callable[..., Any] | None
    apply: Callable[..., Any] | None
    with_results: bool
    axis: Any
    tile: Any
    keepdims: bool
    axis_names: tuple[Any, ...]
    finish: Finish
    backend: str
    element_shapes: tuple[Shape, ...]
    reproducible: bool


def submit(
    op: Any,
    arrays: Sequence[Any],
    *,
    axis: Any,
    tile: Any,
    where: Any,
    backend: str,
    map: Callable[..., Any] | None = None,
    initial: Any = None,
    keepdims: bool = False,
    dtype: Any = None,
    axis_name: Any = None,
    finish: Finish = Totals(),  # noqa: B008
    apply: Callable[..., Any] | None = None,
    with_results: bool = False,
    segments: Segments | None = None,
    element_ndim: Any = None,
    reproducible: bool = False,
) -> Any:
    """An `apply` replaces the `finish`. `with_results` then returns the groups' results beside what it gives."""
    extras = where, map, initial, dtype, axis_name, apply, segments, element_ndim
    if type(op) is Named and len(arrays) == 1 and isinstance(arrays[0], jax.Array) and all(x is None for x in extras):
        axis, tile = arguments.integers("axis", axis), arguments.integers("tile", tile)
        options = bool(keepdims), finish, arguments.checked_backend(backend), bool(reproducible)
        return _of_one_array(op, axis, tile, *options)(arrays[0])
    operators = Operators.of(op, dtype)
    name = operators.label("normalize" if apply else "scan" if isinstance(finish, Running) else "reduce")
    arrays = arguments.checked_arrays(name, arrays, mapped=map is not None or not operators.take_single_numbers)
    where = None if where is None else arguments.checked_array("`where`", where)
    axis, tile = arguments.integers("axis", axis), arguments.integers("tile", tile)
    if (ranks := arguments.integers("element_ndim", element_ndim)) is None:
        ranks = operators.element_ranks(len(arrays)) if map is None and apply is None else 0
    own_shapes = arguments.element_shapes(arrays, ranks)
    if segments is not None:
        axis = segmenting.check(segments, arguments.outer_shape(arrays, own_shapes), axis, tile)
    axis_names, backend = sharding.manual_axes(axis_name), arguments.checked_backend(backend)
    request = _Request(
        operators,
        map,
        apply,
        with_results,
        axis,
        tile,
        bool(keepdims),
        axis_names,
        finish,
        backend,
        own_shapes,
        bool(reproducible),
    )
    # A user's function may close over anything, and a list or a Python int must be seen to be checked.
    initials = [arguments.checked_array("`initial`", x) for x in jax.tree.leaves(initial)]
    quotable = isinstance(initial, list) or any(type(x) is int for x in initials)
    cacheable = map is None and apply is None and operators.all_named and not quotable
    try:
        return (_cached if cacheable else _serve)(request, arrays, where, initial, segments)
    except ValueError as error:
        if any(own_shapes):
            error.add_note(f"The elements have the shapes {own_shapes}, and only the axes before those count here.")
        raise


@standard_promotion()
def _serve(request: _Request, arrays: Sequence[Any], where: Any, initial: Any, segments: Segments | None) -> Any:
    elements, axis, finish = arguments.aligned(arrays, where, request.element_shapes), request.axis, request.finish
    members = request.operators.members
    if isinstance(finish, Running):
        if axis is None:
            elements = _flattened(elements)
        axis = arguments.canonical_axis(finish.axis, len(elements.shape))
        finish = dataclasses.replace(finish, axis=axis)
    bounds: Arrays
    if segments is None:
        groups, bounds, order = arguments.Groups.of(elements.shape, axis, request.tile, request.keepdims), (), None
    else:
        groups = arguments.Groups.of_segments(elements.shape, axis, segments.count)
        bounds, order = segmenting.by_device(segments, elements.shape[axis], sharding.devices_along(elements, axis))
        bounds = tuple(jnp.expand_dims(x, [i for i in range(len(elements.shape)) if i != axis]) for x in bounds)
    size = groups.grouping.size(elements.shape) * sharding.device_count(request.axis_names)
    masked = where is not None or bool(bounds) or getattr(finish, "exclusive", False)
    usage = Usage(1 if bounds and size == 0 else size, finish, masked, groups.tile_shapes, request.reproducible)

    of_map, of_call = (
        Closures(varying_axes(elements), eager=not any_tracer((elements, initial, bounds))) for _ in range(2)
    )
    pairs = zip(jax.tree.leaves(elements.arrays), request.element_shapes, strict=True)
    types = [of_call.type(x.dtype, x.weak_type, own) for x, own in pairs]
    if request.map is None:
        function, element = None, element_of([of_call.type(x.dtype, shape=x.shape) for x in types])
    else:
        own_shapes = (*request.element_shapes, *(shape for one in members for shape in one.state_shapes))
        function, element = trace_elementwise("`map`", request.map, types, of_map, gives_arrays=any(own_shapes))
    if len(members) > 1 and any(needs_lanes(one.state_shapes, element) for one in members):
        # Lanes are an axis of the whole call.
        alone = (request._replace(operators=Operators.of(member)) for member in members)
        pairs = zip(alone, request.operators.initials(initial), strict=True)
        return request.operators.tree.unflatten([_serve(one, arrays, where, first, segments) for one, first in pairs])
    fitted = request.operators.fit(element, usage, initial, groups.per_group, of_call)
    if fitted.operator.traits.fixed_order and (segments is not None or isinstance(finish, Running)):
        raise ValueError(
            "in a scan or with `segments`, reproducible=True serves only sums, means, extremes and integers, "
            f"and not {fitted.operator.name}"
        )

    restored = _true_positions(fitted, order, request.axis_names)
    options: dict[str, Any] = {"operator": fitted.operator, "grouping": groups.grouping, "backend": request.backend}
    if request.apply is not None:
        finish, function, tree = _applied(request, fitted, restored, function, types, of_call)
        job = Job(Normalize(finish=finish, **options), function, request.axis_names)
    elif isinstance(finish, Running):
        finish = dataclasses.replace(finish, widths=fitted.results.widths * any(fitted.results.widths))
        job = Job(Scan(finish=finish, **options), function, request.axis_names)
    else:
        job = Job(
            Reduce(finish=finish, keepdims=request.keepdims, **options), function, request.axis_names, groups.dropped
        )
    initial = tuple(arguments.with_rank(x, len(elements.shape) + bool(fitted.results.lanes)) for x in fitted.initial)
    operands = Operands(elements, initial, (*of_call.captured, *of_map.captured), bounds)
    outputs = job.run(operands)
    if request.apply is not None:
        return tree.unflatten(outputs)
    return restored((fitted.results.reshaped if isinstance(finish, Running) else fitted.results.arrays)(outputs))


_cached = inline_jit(_serve, static_argnums=(0,))


@functools.lru_cache(maxsize=1024)
def _of_one_array(
    op: Named, axis: Any, tile: Any, keepdims: bool, finish: Finish, backend: str, reproducible: bool
) -> Callable[[jax.Array], Any]:
    """The commonest call. Made eagerly on a small array, it would spend most of its time on its arguments."""
    request = _Request(
        Operators.of(op), None, None, False, axis, tile, keepdims, (), finish, backend, ((),), reproducible
    )

    def serve(x: jax.Array) -> Any:
        return _serve(request, [x], None, None, None)

    return inline_jit(serve)


def _true_positions(fitted: Fitted, order: jax.Array | None, axis_names: tuple[Any, ...]) -> Callable[[Any], Any]:
    """Gives the results from their arrays, in which an operator may have counted the places of sorted elements."""
    if order is None or not fitted.operator.traits.positional or order.size == 0:
        return fitted.structured
    if axis_names:
        device, table = (
            lax.axis_index(axis_names),
            jnp.zeros_like(order, shape=(sharding.device_count(axis_names), order.size)),
        )
        order = lax.psum(table.at[device].set(order + device * order.size), axis_names).reshape(-1)

    def restored(part: Any, y: jax.Array) -> jax.Array:
        if not part.traits.positional:
            return y
        return jnp.where(y < 0, y, order.at[y].get(out_sharding=jax.typeof(y).sharding).astype(y.dtype))

    return lambda arrays: jax.tree.map(restored, fitted.parts, fitted.structured(arrays))


def _flattened(elements: Elements) -> Elements:
    shape = elements.shape
    return jax.tree.map(
        lambda x: x.reshape(math.prod(shape), *x.shape[len(shape) :]), broadcast_source(elements, shape)
    )


def _applied(
    request: _Request,
    fitted: Fitted,
    restored: Callable[[Any], Any],
    function: Function | None,
    types: Sequence[Any],
    closures: Closures,
) -> tuple[Applied, Function | None, Any]:
    """The finish of a normalize, the `map` if that is still to be written out, and the structure of the outputs."""
    if fitted.results.lanes or (function and any(var.aval.shape for var in function.jaxpr.outvars)):  # type: ignore[attr-defined]
        raise ValueError(f"normalize takes elements that are scalars, and states of up to {MOST_ENTRIES} numbers")

    def of_leaves(results: Arrays, *values: jax.Array) -> Any:
        return request.apply(restored(fitted.results.arrays(results)), *values)  # type: ignore[misc]

    results = list(map(closures.type, fitted.operator.output_dtypes))
    apply, outputs = trace_elementwise("`apply`", of_leaves, [results, *types], closures)
    reduced: Any = Pick(tuple(range(len(types))))
    if function is not None and (function.slots or fitted.operator.traits.exact):
        # Written out, its values follow the arrays, and `apply` ignores them.
        reduced = Pick(tuple(range(len(types), len(types) + len(function.jaxpr.outvars))))
    elif function is not None:
        # Inside the call, its gradient and that of `apply` are added up before either is stored.
        picks = analysis.picked_arguments(function.jaxpr)
        reduced, function = Map(function) if picks is None else Pick(picks), None
    kinds = tuple(Output(x.dtype) for x in jax.tree.leaves(outputs))
    finish = Applied(Apply(apply, len(fitted.operator.output_dtypes), len(types)), reduced, kinds, request.with_results)
    return finish, function, jax.tree.structure((outputs, fitted.parts) if request.with_results else outputs)
