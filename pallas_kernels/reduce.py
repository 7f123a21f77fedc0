"""The reduce kernel. Its plan makes it a thread, a warp, a block or several blocks for each tile."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels import simt
from pallas_kernels.algebra import Algebra, Arrays, Operands, Staged, Tile, broadcast, pairwise
from pallas_kernels.geometry import Geometry
from pallas_kernels.gpu import Gpu
from pallas_kernels.plan import Plan, make_plan
from pallas_kernels.walk import RUN, UNROLL, Packets, Walk


def reduce(algebra: Algebra, operands: Operands, tile: Tile, gpu: Gpu, name: str) -> Arrays:
    """One result for each tile, in arrays of the operands' rank."""
    geometry = Geometry.of(operands, tile)
    plan = make_plan(geometry, operands, algebra, gpu)
    if plan.splits == 1:
        body = functools.partial(reduce_body, algebra, geometry, plan, False)
        outputs = [jax.ShapeDtypeStruct(geometry.counts, dtype) for dtype in algebra.output_dtypes]
        return simt.launch(body, operands, outputs, blocks=plan.blocks, name=name, interpret=gpu.interpret)
    partials, across_splits = partial_states(algebra, operands, geometry, plan, gpu, name)
    results = reduce(Staged(algebra, state_elements=True), partials, across_splits, gpu, f"{name}_merge")
    return tuple(x[0] for x in results)


def partial_states(
    algebra: Algebra, operands: Operands, geometry: Geometry, plan: Plan, gpu: Gpu, name: str, reverse: bool = False
) -> tuple[Operands, Tile]:
    """The state of each split, as the operands and tile of a pass along a new leading axis."""
    body = functools.partial(reduce_body, Staged(algebra, state_results=True), geometry, plan, reverse)
    outputs = [jax.ShapeDtypeStruct((plan.splits, *geometry.counts), t) for t in algebra.state_dtypes]
    states = simt.launch(
        body, operands._replace(initial=()), outputs, blocks=plan.blocks, name=name, interpret=gpu.interpret
    )
    initial, captured = jax.tree.map(lambda x: x[None], (operands.initial, operands.captured))
    return Operands(states, None, initial, captured), (None, *(1 for _ in geometry.counts))


def reduce_body(
    algebra: Algebra,
    geometry: Geometry,
    plan: Plan,
    reverse: bool,
    thread: simt.Thread,
    block: jax.Array,
    inputs: Any,
    outputs: Sequence[simt.Buffer],
) -> None:
    walk = Walk(thread, block, geometry, plan, reverse)
    algebra = algebra.bind(walk.read_tiles(inputs.captured))
    # Without an order to keep, threads meet once at the end and not in every step.
    meet_once = algebra.commutative or plan.team == 1

    def step_state(packets: Packets) -> Arrays:
        if meet_once:
            return algebra.lift(*walk.read(inputs, packets, (UNROLL, RUN)))
        states = walk.team.fold(algebra.combine, algebra.lift(*walk.read(inputs, packets, (RUN,))))
        return pairwise(algebra.combine, states, UNROLL)

    state: Arrays
    if plan.steps == 1:
        state = walk.loop(lambda packets, _: step_state(packets), ())
    else:
        identity = broadcast(algebra.identity(), walk.tile_shape)
        state = walk.loop(lambda packets, state: algebra.combine(state, step_state(packets)), identity)
    if (fringe := walk.fringe()) is not None:
        states = algebra.lift(*walk.read(inputs, fringe, (RUN,)))
        state = algebra.combine(state, pairwise(algebra.combine, states, UNROLL))
    if meet_once:
        state = walk.team.fold(algebra.combine, state)
    if inputs.initial:
        state = algebra.combine(initial_state(algebra, walk, inputs), state)
    walk.write_tiles(outputs, algebra.finalize(state))


def initial_state(algebra: Algebra, walk: Walk, inputs: Any) -> Arrays:
    state = algebra.seed(walk.read_tiles(inputs.initial)) if inputs.initial else algebra.identity()
    return broadcast(state, walk.tile_shape)
