"""Derivatives of a reduction: by the operator's backward rule, through a tree of its `combine`, or through its scan."""

import dataclasses
import functools
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_tilereduce import _xla
from jax_tilereduce._operators import arithmetic
from jax_tilereduce._operators.base import Cotangents, is_inexact
from jax_tilereduce._operators.guarded import Guarded, GuardedLift
from jax_tilereduce._primitives import mesh
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.chunks import reduce_in_chunks
from jax_tilereduce._primitives.scan import Scan
from jax_tilereduce._primitives.tangents import Tangents, push_forward, restricted, sum_to
from jax_tilereduce._tracing.inline import any_tracer
from jax_tilereduce._tracing.varying import vary, varying_axes
from jax_tilereduce._xla.segments import Segmenting
from jax_tilereduce._xla.target import AS_WRITTEN
from jax_tilereduce._xla.tiling import Tiling
from pallas_kernels.core import stages
from pallas_kernels.core.arrays import Arrays, all_of, broadcast, is_static
from pallas_kernels.core.elements import Elements, Operands
from pallas_kernels.core.finish import Running
from pallas_kernels.core.grouping import Tiles
from pallas_kernels.core.operation import Operation


def closed_form(call: AlgebraicCall, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
    """The tangent of the state is the transpose of the `custom_vjp`'s pullback, applied to the elements' tangents.

    Reverse mode transposes it back, so `grad` runs exactly the backward rules.
    """
    recording = call.with_parts([part.recording() for part in call.operator.parts], states=True)  # type: ignore[misc]
    given = [*tangents.elements.arrays, *tangents.initial]
    inputs, moving = [*operands.elements.arrays, *operands.initial], [t is not None for t in given]
    states, primals = restricted(functools.partial(_states, recording, operands), inputs, moving)
    floats, pullback, state = jax.vjp(states, *primals, has_aux=True)
    state_dot: Tangents = (None,) * len(state)
    if primals:
        [floats_dot] = jax.linear_transpose(pullback, floats)(tuple(t for t in given if t is not None))
        state_dot = tuple(mesh.total(floats_dot, call.across))
    return (state, state_dot) if call.states else push_forward(recording.operator.finalize, state, state_dot)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _states(call: AlgebraicCall, operands: Operands, inputs: list[jax.Array]) -> tuple[Cotangents, Arrays]:
    """The float leaves of the state, and all of it. `inputs` are the elements' values and `initial`."""
    return _forward(call, operands, inputs)[0]


def _forward(call: AlgebraicCall, operands: Operands, inputs: list[jax.Array]) -> Any:
    state = call(operands)
    varying, inputs = vary((state, inputs), varying_axes(operands))
    floats = tuple(leaf if is_inexact(leaf.dtype) else None for leaf in varying)
    count = len(operands.elements.arrays)
    elements = Elements(tuple(inputs[:count]), operands.elements.where)
    return (floats, state), (varying, Operands(elements, tuple(inputs[count:]), (), operands.bounds))


def _backward(call: AlgebraicCall, residuals: Any, cotangents: Any) -> Any:
    (state, operands), of_state = residuals, cotangents[0]
    operator, elements, initial = call.operator, operands.elements, operands.initial
    parts = zip(operator.states(state), operator.states(of_state), operator.initials(initial), strict=True)
    of_values: list[Cotangents] = []
    of_initial: list[Any] = []
    for (part, leaves), (_, of_leaves), (_, first) in parts:
        differentiable = is_inexact(part.dtype)
        if differentiable:
            of_values.append(_pulled_back(part, call.groups(operands), elements, leaves, of_leaves))
        if first:
            of_initial += part.backward_initial(first, leaves, of_leaves) if differentiable else [None]

    def of_value(x: jax.Array, *terms: jax.Array | None) -> jax.Array | None:
        present = [term for term in terms if term is not None]
        return sum_to(functools.reduce(jnp.add, present), x) if present and is_inexact(x.dtype) else None

    def of_first(x: jax.Array, cotangent: jax.Array | None) -> jax.Array | None:
        if cotangent is None:
            return None
        return sum_to(mesh.counted_once(jnp.broadcast_to(cotangent, state[0].shape), call.across), x)

    return None, [*map(of_value, elements.arrays, *of_values), *map(of_first, initial, of_initial)]


_states.defvjp(_forward, _backward)


def _pulled_back(part: Any, groups: Any, elements: Elements, state: Arrays, of_state: Cotangents) -> Cotangents:
    """The part's backward rule, with each element beside the state of its group."""
    values, group, (state, of_state), restore = groups.beside(elements, (state, of_state))
    return jax.tree.map(lambda x: restore(group.masked(x, 0)), part.backward(values, group, state, of_state))


def as_written(call: AlgebraicCall, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
    rules = tuple(rule for fn in call.operator.functions for rule in fn.custom_rules())
    # Equal calls may differ in their users' derivative rules. `rules` tells the first derivatives apart,
    # and no further one is taken of concrete operands.
    tangents_of = _tangents if rules and any_tracer(operands) else _compiled_tangents
    if call.states or not call.operator.traits.additive or (call.across and operands.captured):
        return call(operands), tangents_of(call, rules, operands, tangents)

    def finalize(inputs: tuple[Arrays, Arrays]) -> Arrays:
        return broadcast(call.operator.bind(inputs[1]).finalize(inputs[0]), inputs[0][0].shape)

    # The slope of a sum needs none of its partial sums, so the elements are added up once, on any back end.
    sums = dataclasses.replace(call, states=True)
    given = tangents_of(sums, rules, operands, tangents), tangents.captured
    return push_forward(finalize, (sums(operands), operands.captured), given)


def _tangents(call: AlgebraicCall, _: Hashable, operands: Operands, tangents: Operands) -> Tangents:
    shape, operator, run = operands.elements.shape, call.operator, reduce_in_chunks
    hides = Tiling(shape, call.grouping).is_padded or operands.elements.where is not None or not is_static(shape)
    hides = hides or bool(operands.bounds)
    if operator.traits.additive:  # A sum has no tree that holds memory.
        run = functools.partial(_xla.run, target=AS_WRITTEN)
    elif operands.bounds:
        run = functools.partial(_from_a_scan, call)
    guarded: Any = (GuardedLift if operator.traits.additive else Guarded)(operator) if hides else operator

    def reduce(operands: Operands) -> Arrays:
        operation = Operation(operands, call.grouping, stages.ToStates(guarded) if call.states else guarded)
        results = mesh.reduce_across(run, operation, call.across, operation.counts, AS_WRITTEN)
        return results[len(results) - len(call.algebra.output_dtypes) :]

    derivatives = push_forward(reduce, operands, tangents)[1]
    return tuple(mesh.total(jax.tree.map(lambda t: mesh.counted_once(t, call.across), derivatives), call.across))


def _from_a_scan(call: AlgebraicCall, operation: Operation) -> Arrays:
    """Runs an operation on segments, whose algebra is `Guarded`, by taking each one's state from the end of its scan.

    A scan's derivative is one more scan. That of a reduction would hold `combine` many times, for each kind of piece.
    """
    if 0 in operation.shape or 0 in operation.counts:
        return _xla.run(operation, AS_WRITTEN)
    groups, (elements, _, captured, [offsets]) = Segmenting.of(operation), operation.operands
    where = all_of(elements.where, groups.inside())
    # In a scan every element lies in a segment, so the first and the last take in those that are hidden outside them.
    number = groups.along(jnp.arange(offsets.shape[groups.axis]))
    offsets = jnp.where(number == 0, 0, jnp.where(number == number.size - 1, operation.shape[groups.axis], offsets))
    operands = Operands(Elements(elements.arrays, where), (), captured, (offsets,))

    alone = call.with_parts(call.operator.parts, [False], states=True, across=())
    running = alone.as_a(Scan, finish=Running(groups.axis))
    totals = groups.totals(running(operands), call.operator.bind(captured).identity(), reverse=False)
    anything = alone.with_parts([arithmetic.Any(np.dtype(bool), np.dtype(bool))])
    states = broadcast((*anything(operands.over(Elements((where,)))), *totals), operation.counts)
    return _xla.run(stages.merge(operation, states, Tiles.along([], call.grouping.rank)), AS_WRITTEN)


_compiled_tangents = jax.jit(_tangents, static_argnums=(0, 1))
