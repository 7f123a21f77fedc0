"""Derivatives of a reduction: by the operator's backward rule, or through a tree of its `combine`."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_tilereduce._operators.base import Builtin, Cotangents, is_inexact
from jax_tilereduce._operators.guarded import Guarded
from jax_tilereduce._operators.varying import vary, varying_axes
from jax_tilereduce._primitives import mesh
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.chunks import reduce_in_chunks
from jax_tilereduce._primitives.tangents import Tangents, push_forward, restricted, sum_to
from jax_tilereduce._xla.tiling import Tiling
from pallas_kernels.algebra import Arrays, Operands


def closed_form(call: AlgebraicCall, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
    """The transpose of the `custom_vjp`'s pullback, so that `grad` runs exactly the backward rules."""
    parts: list[Builtin] = [part.recording() for part in call.operator.parts]  # type: ignore[attr-defined]
    x, x_dot = call.elements(operands, tangents)
    recording = dataclasses.replace(call.with_parts(parts), states=True)
    if any(part.compares_elements for part in parts):
        # Computed twice, an element may be rounded in two ways, so both passes must read one result.
        x = lax.optimization_barrier(x)
        recording, operands = recording.with_parts(parts, map=None), operands._replace(arrays=(x,), captured=())

    given = [x_dot, *tangents.initial]
    moving = [t is not None for t in given]
    states, primals = restricted(functools.partial(_states, recording, operands), [x, *operands.initial], moving)
    floats, pullback, state = jax.vjp(states, *primals, has_aux=True)
    state_dot: Tangents = (None,) * len(state)
    if primals:
        [floats_dot] = jax.linear_transpose(pullback, floats)(tuple(t for t in given if t is not None))
        state_dot = tuple(mesh.total(floats_dot, call.across))
    return (state, state_dot) if call.states else push_forward(recording.operator.finalize, state, state_dot)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _states(call: AlgebraicCall, operands: Operands, inputs: list[jax.Array]) -> tuple[Cotangents, Arrays]:
    """The float leaves of the state, and all of it. `inputs` are the elements and `initial`."""
    return _forward(call, operands, inputs)[0]


def _forward(call: AlgebraicCall, operands: Operands, inputs: list[jax.Array]) -> Any:
    state = call(operands)
    varying, inputs = vary((state, inputs), varying_axes(operands))
    floats = tuple(leaf if is_inexact(leaf.dtype) else None for leaf in varying)
    return (floats, state), (varying, operands.where, inputs)


def _backward(call: AlgebraicCall, residuals: Any, cotangents: Any) -> Any:
    state, where, (x, *initial) = residuals
    tiling = Tiling(Operands((x,), where).shape, call.tile)
    group, elements = tiling.group(where), tiling.elements(x)
    state, of_state, seeds = jax.tree.map(tiling.tiles, (state, cotangents[0], initial))
    of_elements: list[jax.Array] = []
    of_initial: list[jax.Array | None] = []
    operator: Any = call.operator
    for (part, leaves), (_, of_leaves), (_, seed) in zip(
        operator.states(state), operator.states(of_state), operator.initials(seeds), strict=True
    ):
        differentiable = is_inexact(part.dtype)
        if differentiable and is_inexact(x.dtype):
            of_elements.append(part.backward(part.widened(elements), group, leaves, of_leaves))
        if seed:
            of_initial += part.backward_initial(seed, leaves, of_leaves) if differentiable else [None]

    def finished(cotangent: jax.Array | None, seed: jax.Array) -> jax.Array | None:
        return None if cotangent is None else sum_to(mesh.counted_once(tiling.from_tiles(cotangent), call.across), seed)

    of_x = None
    if of_elements:
        of_x = sum_to(tiling.from_elements(group.masked(functools.reduce(jnp.add, of_elements), 0)), x)
    return None, [of_x, *map(finished, of_initial, initial)]


_states.defvjp(_forward, _backward)


def as_written(call: AlgebraicCall, operands: Operands, tangents: Operands) -> Tangents:
    exact = Tiling(operands.shape, call.tile).group(None).valid is None and operands.where is None
    static = all(isinstance(n, int) for n in operands.shape)
    algebra = call.operator if exact and static else Guarded(call.operator)
    reduce = functools.partial(mesh.reduce_across, reduce_in_chunks, algebra, tile=call.tile, across=call.across)
    derivatives = push_forward(reduce, operands, tangents)[1]
    return tuple(mesh.total(jax.tree.map(lambda t: mesh.counted_once(t, call.across), derivatives), call.across))
