"""The path that every reduction and scan takes from its arguments to its primitive."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_tilereduce._api import arguments, sharding
from jax_tilereduce._operators.custom import Operator
from jax_tilereduce._operators.fitting import fit, flatten_operators
from jax_tilereduce._operators.named import Extent, Named
from jax_tilereduce._operators.varying import vary, varying_axes
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.mesh import Across
from jax_tilereduce._primitives.reduce import Reduce
from jax_tilereduce._primitives.scan import Scan
from pallas_kernels.algebra import Arrays, Operands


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
    # A user's function may close over anything, and a list or a Python int must be seen to be checked.
    seeds = [arguments.checked_array("`initial`", x) for x in jax.tree.leaves(initial)]
    quotable = isinstance(initial, list) or any(type(x) is int for x in seeds)
    cacheable = map is None and all(isinstance(one, Named) for one in ops) and not quotable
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
    op, dtypes, rank = request.tree.unflatten(request.ops), [x.dtype for x in operands.arrays], len(layout.tile)
    fitted = fit(op, dtypes, extent, request.map, jax.tree.map(layout.per_tile, initial), varying_axes(operands))
    operands = operands._replace(
        initial=tuple(arguments.with_rank(x, rank) for x in fitted.initial),
        captured=tuple(jnp.expand_dims(x, range(rank)) for x in fitted.captured),
    )
    common: dict[str, Any] = {"operator": fitted.operator, "tile": layout.tile, "backend": request.backend}
    call = Scan(axis=request.axis % rank, **request.scan._asdict(), **common) if request.scan else Reduce(**common)
    # Equal calls may differ in their users' derivative rules, so only those that meet no transformation share a trace.
    traced = any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(operands))
    results = fitted.assemble((_on_shards if traced else _on_shards_eagerly)(call, request.axis_names, operands))
    if request.scan or request.keepdims:
        return results
    return jax.tree.map(lambda x: jnp.squeeze(x, layout.dropped), results)


_cached = jax.jit(_run, static_argnums=0, inline=True)


def _flattened(operands: Operands) -> Operands:
    shape = operands.shape
    return jax.tree.map(lambda x: jnp.broadcast_to(x, shape).reshape(-1), operands)


def _on_shards(call: AlgebraicCall, axis_names: tuple[Any, ...], operands: Operands) -> Arrays:
    def on_shard(operands: Operands, across: Across) -> Arrays:
        if not axis_names:
            return dataclasses.replace(call, across=across)(operands)
        # The devices act as one more reduced axis, ahead of the others.
        across = ((0, axis_names), *((axis + 1, names) for axis, names in across))
        operands = jax.tree.map(lambda x: x[None], vary(operands, frozenset(axis_names)))
        return tuple(y[0] for y in dataclasses.replace(call, tile=(None, *call.tile), across=across)(operands))

    return sharding.per_shard(on_shard, operands, call.tile, reduces=not call.scans)


_on_shards_eagerly = jax.jit(_on_shards, static_argnums=(0, 1), inline=True)
