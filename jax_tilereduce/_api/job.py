"""Brings a call's operands to its primitive: shard by shard, in the order of the segments, mapped, and in lanes."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_tilereduce._api import arguments, sharding
from jax_tilereduce._api import segments as segmenting
from jax_tilereduce._operators.leaves import in_lanes
from jax_tilereduce._primitives import mesh
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.mesh import Across
from jax_tilereduce._tracing.function import Function
from jax_tilereduce._tracing.inline import any_tracer, inline_jit
from jax_tilereduce._tracing.replay import guard
from jax_tilereduce._tracing.varying import vary
from pallas_kernels.core.arrays import Arrays
from pallas_kernels.core.elements import Elements, Operands, broadcast_source, width_of
from pallas_kernels.core.finish import Applied
from pallas_kernels.core.grouping import Ragged


class Job(NamedTuple):
    """A request whose functions are traced. Equal jobs can share compiled code."""

    call: AlgebraicCall
    map: Function | None
    """To be written out. What it closes over follows the call's own in `Operands.captured`."""
    axis_names: tuple[Any, ...]
    dropped: tuple[int, ...] = ()

    def run(self, operands: Operands) -> Arrays:
        # Equal jobs may differ in their users' derivative rules, so only those under no transformation share a trace.
        return (_run if any_tracer(operands) else _run_eagerly)(self, operands)


def _run(job: Job, operands: Operands) -> Arrays:
    call, names = job.call, job.axis_names

    def mapped(operands: Operands) -> Operands:
        return operands if job.map is None else _mapped(job.map, operands, keep_arrays=isinstance(call.finish, Applied))

    def in_segments(operands: Operands, across: Across) -> Arrays:
        if of_axis := (*names, *mesh.names(across)):
            across, operands = ((call.grouping.axis, of_axis),), vary(operands, frozenset(names))  # type: ignore[attr-defined]

        def run(operands: Operands, grouping: Ragged) -> Arrays:
            return _bind(dataclasses.replace(call, grouping=grouping, across=across), mapped(operands))

        # Of a map's gradient, only a mask keeps out what is hidden.
        return segmenting.in_order(run, operands, call.grouping, not call.reduced_outputs[0], job.map is not None)  # type: ignore[arg-type]

    def in_tiles(operands: Operands, across: Across) -> Arrays:
        operands = mapped(operands)
        if not names:
            return _bind(dataclasses.replace(call, across=across), operands)
        # The devices act as one more reduced axis, ahead of the others.
        across = ((0, names), *((axis + 1, of_axis) for axis, of_axis in across))
        operands = jax.tree.map(lambda x: x[None], vary(operands, frozenset(names)))
        grouping = call.grouping.with_axis(0, None)
        return tuple(y[0] for y in _bind(dataclasses.replace(call, grouping=grouping, across=across), operands))

    captured = tuple(jnp.expand_dims(x, range(call.grouping.rank)) for x in operands.captured)
    on_shard = in_segments if operands.bounds else in_tiles
    results = sharding.per_shard(on_shard, operands._replace(captured=captured), call.grouping, call.reduced_outputs)
    return tuple(jnp.squeeze(y, job.dropped) for y in results)


_run_eagerly = inline_jit(_run, static_argnums=(0,))


def _bind(call: AlgebraicCall, operands: Operands) -> Arrays:
    """Gives the call its last axis of lanes, if the operator has them. `initial` has it already."""
    if not (lanes := call.operator.traits.lanes):
        return call(operands)
    rank, (elements, initial, *of_groups) = call.grouping.rank, operands
    arrays = tuple(in_lanes(x.array if width_of(x) else x[..., None], lanes) for x in elements.arrays)
    where, captured, bounds = jax.tree.map(lambda x: jnp.expand_dims(x, rank), (elements.where, *of_groups))
    call = dataclasses.replace(call, grouping=call.grouping.with_axis(rank, 1))
    return call(Operands(Elements(arrays, where), initial, captured, bounds))


def _mapped(function: Function, operands: Operands, keep_arrays: bool) -> Operands:
    """Writes a `map` out. A kernel absorbs it again, as it would any expression."""
    elements, count, rank = (
        operands.elements,
        len(operands.captured) - len(function.slots),
        len(operands.elements.shape),
    )
    pairs = zip(jax.tree.leaves(elements.arrays), function.argument_shapes, strict=True)
    arrays = guard(elements.where, (x.reshape((*x.shape[:rank], *own)) for x, own in pairs))
    results = function(operands.captured[count:], *arrays, live=elements.where)
    first, *others = (arguments.as_source(y, y.shape[rank:]) for y in results)
    values = *(elements.arrays if keep_arrays else ()), broadcast_source(first, elements.shape), *others
    return operands._replace(elements=Elements(values, elements.where), captured=operands.captured[:count])
