"""The path that every reduction and scan takes from its arguments to its primitive."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_tilereduce._api import arguments, sharding
from jax_tilereduce._operators.custom import Operator
from jax_tilereduce._operators.fitting import fit, flatten_operators
from jax_tilereduce._operators.named import Extent, Named
from jax_tilereduce._operators.varying import vary, varying_axes
from jax_tilereduce._primitives.mesh import Across
from jax_tilereduce._primitives.reduce import Reduce
from jax_tilereduce._primitives.scan import Scan
from pallas_kernels.algebra import Operands


class Direction(NamedTuple):
    reverse: bool
    exclusive: bool


class _Request(NamedTuple):
    ops: tuple[Named | Operator, ...]
    tree: Any
    map: Callable[..., Any] | None
    axis: Any
    tile: Any
    keepdims: bool
    axis_names: tuple[Any, ...]
    scan: Direction | None
    backend: str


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
    axis_name: Any = None,
    scan: Direction | None = None,
) -> Any:
    ops, tree = flatten_operators(op)
    name = op.name if isinstance(op, Named) else "scan" if scan else "reduce"
    arrays = [arguments.checked_array(name, x) for x in arrays]
    where = None if where is None else arguments.checked_array("`where`", where)
    axis, tile = arguments.integers("axis", axis), arguments.integers("tile", tile)
    backend = arguments.checked_backend(backend)
    request = _Request(
        tuple(ops), tree, map, axis, tile, bool(keepdims), sharding.manual_axes(axis_name), scan, backend
    )
    # A user's function may close over anything, and a Python int's value must be seen to be checked.
    seeds = [arguments.checked_array("`initial`", x) for x in jax.tree.leaves(initial)]
    cacheable = map is None and all(isinstance(one, Named) for one in ops) and not any(type(x) is int for x in seeds)
    return (_cached if cacheable else _run)(request, arrays, where, initial)


def _run(request: _Request, arrays: Sequence[Any], where: Any, initial: Any) -> Any:
    operands = arguments.aligned(arrays, where)
    if request.scan and request.axis is None:
        operands, request = _flattened(operands), request._replace(axis=0)
    indexed = any(isinstance(op, Named) and op.is_index for op in request.ops)
    layout = arguments.Layout.of(operands.shape, request.axis, request.tile, indexed)
    extent = Extent(
        layout.tile_size * sharding.device_count(request.axis_names),
        masked=where is not None or bool(request.scan and request.scan.exclusive),
        backwards=bool(request.scan and request.scan.reverse),
        scans=request.scan is not None,
    )
    local = functools.partial(_on_shard, request, layout, extent, varying_axes(operands))
    operands = operands._replace(initial=jax.tree.map(layout.per_tile, initial))
    results = sharding.per_shard(local, operands, layout.tile, reduces=request.scan is None)
    if request.scan or request.keepdims:
        return results
    return jax.tree.map(lambda x: jnp.squeeze(x, layout.dropped), results)


_cached = jax.jit(_run, static_argnums=0, inline=True)


def _flattened(operands: Operands) -> Operands:
    shape = operands.shape
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape).reshape(-1), operands)


def _on_shard(
    request: _Request,
    layout: arguments.Layout,
    extent: Extent,
    seen: frozenset[Any],
    operands: Operands,
    across: Across,
) -> Any:
    """User functions are traced with the varying axes that the caller has `seen`, and none of our own."""
    tile, op = layout.tile, request.tree.unflatten(request.ops)
    fitted = fit(op, [x.dtype for x in operands.arrays], extent, request.map, operands.initial, seen)
    initial = tuple(arguments.with_rank(x, len(tile)) for x in fitted.initial)
    captured = tuple(jnp.expand_dims(x, range(len(tile))) for x in fitted.captured)
    operands = Operands(vary(operands.arrays, frozenset(request.axis_names)), operands.where, initial, captured)
    common: dict[str, Any] = {"operator": fitted.operator, "backend": request.backend}
    if request.scan:
        axis = request.axis % len(tile)
        return fitted.assemble(Scan(tile=tile, across=across, axis=axis, **request.scan._asdict(), **common)(operands))
    if not request.axis_names:
        return fitted.assemble(Reduce(tile=tile, across=across, **common)(operands))
    # The devices act as one more reduced axis, ahead of the others.
    across = ((0, request.axis_names), *((axis + 1, names) for axis, names in across))
    outputs = Reduce(tile=(None, *tile), across=across, **common)(jax.tree.map(lambda x: x[None], operands))
    return fitted.assemble([y[0] for y in outputs])
