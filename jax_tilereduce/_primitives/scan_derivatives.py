"""Derivatives of a scan, which are scans themselves.

If `state = combine(previous, element)`, then `state' = A previous' + b`, where A is the Jacobian in
`previous` and b is the push of the element's tangent. That recurrence is the `Affine` operator,
and its transpose runs the other way.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._operators import arithmetic
from jax_tilereduce._operators.affine import Affine
from jax_tilereduce._operators.base import Part, is_inexact
from jax_tilereduce._operators.function import dependents
from jax_tilereduce._operators.fused import Fused
from jax_tilereduce._operators.guarded import Guarded
from jax_tilereduce._primitives import mesh
from jax_tilereduce._primitives.tangents import Tangents, push_forward, restricted, sum_to
from jax_tilereduce._xla.tiling import ANYWHERE, Tiling
from pallas_kernels.algebra import Arrays, Group, Operands, broadcast

if TYPE_CHECKING:
    from jax_tilereduce._primitives.scan import Scan


def jvp(call: "Scan", operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
    [part] = call.operator.parts
    if isinstance(part, arithmetic.Sum):
        return call(operands), _sum_tangent(call, operands, tangents)
    if any(dtype.kind == "c" for dtype in part.state_dtypes):
        # A complex Jacobian is a matrix only for holomorphic functions.
        return call(operands), push_forward(functools.partial(call.on_xla, target=ANYWHERE), operands, tangents)[1]
    state, state_dot = _recurrence(call, operands, tangents)
    if call.states:
        return state, state_dot

    def finalize(inputs: tuple[Arrays, Arrays]) -> Arrays:
        return broadcast(call.operator.bind(inputs[1]).finalize(inputs[0]), operands.shape)

    return push_forward(finalize, (state, operands.captured), (state_dot, tangents.captured))


def transpose(call: "Scan", operands: Operands, cotangents: Arrays) -> Operands | None:
    """For the two scans that `jvp` makes, and None for any other."""
    part, *others = call.operator.parts
    if others or call.operator.map is not None:
        return None
    backwards = dataclasses.replace(call, reverse=not call.reverse)
    if isinstance(part, arithmetic.Sum):
        return _sum_transpose(backwards, part, operands, cotangents[0])
    if not isinstance(part, Affine):
        return None
    entries = part.order**2
    matrix = part.transposed(operands.arrays[:entries])
    later = _with(backwards, dataclasses.replace(part, adds_first=not call.exclusive), exclusive=True)
    results = later(Operands((*matrix, *cotangents)))
    if not call.exclusive:
        results = tuple(map(jnp.add, results, cotangents))
    if part.adds_first:
        results = part.times(matrix, results)
    return Operands((None,) * entries + results)  # type: ignore[arg-type]


def _with(call: "Scan", part: Part, **changes: Any) -> "Scan":
    return dataclasses.replace(call, operator=Fused((part,), (False,)), states=False, **changes)


def _sum_tangent(call: "Scan", operands: Operands, tangents: Operands) -> Tangents:
    x, x_dot = call.elements(operands, tangents)
    initial = tuple(t for t in tangents.initial if t is not None)
    linear = call.with_parts(call.operator.parts, map=None, seeded=(bool(initial),))
    return linear(Operands((jnp.zeros_like(x) if x_dot is None else x_dot,), operands.where, initial))


def _sum_transpose(backwards: "Scan", part: arithmetic.Sum, operands: Operands, cotangent: jax.Array) -> Operands:
    [x] = operands.arrays
    rounds_once = x.shape == operands.shape and x.dtype == part.dtype
    [of_x] = _with(backwards, part if rounds_once else arithmetic.Sum(part.accumulator, part.accumulator))(
        Operands((cotangent,))
    )
    of_x = of_x if operands.where is None else jnp.where(operands.where, of_x, 0)
    tiling = Tiling(operands.shape, backwards.tile)
    totals = tiling.from_tiles(tiling.group(None).reduce(part.monoid, tiling.elements(cotangent), part.accumulator))
    return Operands((sum_to(of_x, x),), None, tuple(sum_to(totals, seed) for seed in operands.initial))


def _recurrence(call: "Scan", operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
    shape, operator = operands.shape, call.operator
    previous = dataclasses.replace(call, states=True, exclusive=True)(operands)
    first = _is_first(call, shape)
    if operands.initial or operands.where is None:
        started = jnp.broadcast_to(bool(operands.initial) | ~first, shape)
    else:
        anything = arithmetic.Any(np.dtype(bool), np.dtype(bool))
        [started] = _with(call, anything, exclusive=True)(Operands((jnp.broadcast_to(operands.where, shape),)))

    def start(inputs: tuple[Arrays, Arrays]) -> Arrays:
        bound, tiling = operator.bind(inputs[1]), Tiling(shape, call.tile)
        seed = (tiling.from_elements(tiling.tiles(x)) for x in inputs[0])
        return tuple(jnp.where(first, x, 0) for x in broadcast(bound.seed(tuple(seed)), shape))

    def step(inputs: tuple[Arrays, Operands]) -> Arrays:
        previous, operands = inputs
        guarded = Guarded(operator).bind(operands.captured)
        element = guarded.lift(operands.arrays, Group(shape, valid=operands.where))
        return broadcast(guarded.combine((started, *previous), element)[1:], shape)

    _, start_dot = push_forward(start, (operands.initial, operands.captured), (tangents.initial, tangents.captured))
    start_dot = tuple(t if is_inexact(x.dtype) else None for t, x in zip(start_dot, previous, strict=True))
    state, pushed = push_forward(step, (previous, operands), (start_dot, tangents))
    state_dot = list(pushed)
    for leaves, matrix in _jacobian_blocks(lambda previous: step((previous, operands)), previous):
        dtype = jnp.result_type(*(previous[i] for i in leaves))
        pushes = (jnp.zeros_like(previous[i]) if pushed[i] is None else pushed[i] for i in leaves)
        solved = _with(call, Affine(len(leaves), dtype))(Operands(tuple(x.astype(dtype) for x in (*matrix, *pushes))))
        for i, t in zip(leaves, solved, strict=True):
            t = t.astype(previous[i].dtype)
            state_dot[i] = t + start_dot[i] if call.exclusive and start_dot[i] is not None else t
    return previous if call.exclusive else state, tuple(state_dot)


def _is_first(call: "Scan", shape: tuple[Any, ...]) -> jax.Array:
    """Where the scan starts or starts again."""
    n, length = shape[call.axis], call.tile[call.axis]
    position = jnp.expand_dims(jnp.arange(n), [axis for axis in range(len(shape)) if axis != call.axis])
    if call.across:
        names = mesh.names(call.across)
        position, n = position + n * lax.axis_index(names), n * lax.axis_size(names)
    boundary = position + 1 if call.reverse else position
    return (boundary == n) | ((boundary if length is None else boundary % length) == 0)


def _jacobian_blocks(step: Callable[[Arrays], Arrays], state: Arrays) -> list[tuple[list[int], list[jax.Array]]]:
    """The sets of float leaves that affect one another, each with its Jacobian, row by row.

    A block of n leaves takes n * n arrays, and the transpose skips those whose results go unused.
    """
    floats = [i for i, x in enumerate(state) if is_inexact(x.dtype)]

    def row(i: int, cotangent: jax.Array) -> list[jax.Array]:
        """In reverse mode, which a user's `custom_vjp` allows too."""
        of_floats, primals = restricted(lambda state: step(state)[i], state, [j in floats for j in range(len(state))])
        return list(jax.vjp(of_floats, *primals)[1](cotangent))

    ones = {i: jnp.ones_like(x) for i, x in enumerate(step(state)) if i in floats}
    blocks = {i: {i} for i in floats}
    for i in floats:
        jaxpr = jax.make_jaxpr(functools.partial(row, i))(ones[i]).jaxpr
        reached = dependents(jaxpr, jaxpr.invars)
        for j, output in zip(floats, jaxpr.outvars, strict=True):
            if isinstance(output, jax.extend.core.Var) and output in reached:
                merged = blocks[i] | blocks[j]
                blocks.update(dict.fromkeys(merged, merged))
    rows = {i: dict(zip(floats, row(i, ones[i]), strict=True)) for i in floats}
    distinct = [sorted(block) for i, block in blocks.items() if i == min(block)]
    return [(leaves, [rows[i][j] for i in leaves for j in leaves]) for leaves in distinct]
