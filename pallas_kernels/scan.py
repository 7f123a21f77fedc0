"""The scan kernel. Lines too few to fill the GPU are reduced in pieces first, so no block waits."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from pallas_kernels import simt
from pallas_kernels.algebra import (
    Algebra,
    Arrays,
    Combine,
    Operands,
    Staged,
    Tile,
    broadcast,
    concatenate,
    sliced,
)
from pallas_kernels.geometry import Geometry
from pallas_kernels.gpu import Gpu
from pallas_kernels.plan import Plan, make_plan
from pallas_kernels.reduce import initial_state, partial_states
from pallas_kernels.walk import RUN, UNROLL, Packets, Walk


def scan(
    algebra: Algebra, operands: Operands, tile: Tile, gpu: Gpu, name: str, *, reverse: bool, exclusive: bool
) -> Arrays:
    """The running result within each tile."""
    geometry = Geometry.of(operands, tile)
    plan = make_plan(geometry, operands, algebra, gpu, scan=True)
    if plan.splits > 1:
        partials, across_splits = partial_states(algebra, operands, geometry, plan, gpu, f"{name}_totals", reverse)
        of_states = Staged(algebra, state_elements=True, state_results=True)
        carries = scan(of_states, partials, across_splits, gpu, f"{name}_carries", reverse=False, exclusive=True)
        algebra, operands = Staged(algebra, state_initial=True), operands._replace(initial=carries)
    body = functools.partial(scan_body, algebra, geometry, plan, reverse, exclusive)
    outputs = [jax.ShapeDtypeStruct(geometry.shape, dtype) for dtype in algebra.output_dtypes]
    return simt.launch(body, operands, outputs, blocks=plan.blocks, name=name, interpret=gpu.interpret)


def scan_body(
    algebra: Algebra,
    geometry: Geometry,
    plan: Plan,
    reverse: bool,
    exclusive: bool,
    thread: simt.Thread,
    block: jax.Array,
    inputs: Any,
    outputs: Sequence[simt.Buffer],
) -> None:
    walk = Walk(thread, block, geometry, plan, reverse)
    algebra = algebra.bind(walk.read_tiles(inputs.captured))
    combine = algebra.combine

    def step(packets: Packets, carry: Arrays) -> Arrays:
        values, group = walk.read(inputs, packets, ())
        in_packet = _running(combine, algebra.lift(values, group), RUN)
        packet_totals = sliced(in_packet, RUN, plan.run - 1, plan.run)
        identity = broadcast(algebra.identity(), packet_totals[0].shape)
        in_team, team_totals = walk.team.scan(combine, identity, packet_totals)
        carries = _running(combine, concatenate([carry, team_totals], UNROLL), UNROLL)
        before = sliced(carries, UNROLL, 0, plan.unroll)
        if plan.team > 1:
            before = combine(before, in_team)
        states = combine(broadcast(before, group.shape), in_packet)
        if exclusive:
            states = sliced(concatenate([before, states], RUN), RUN, 0, plan.run)
        walk.write(outputs, algebra.finalize(states), packets)
        return sliced(carries, UNROLL, plan.unroll, plan.unroll + 1)

    walk.loop(step, initial_state(algebra, walk, inputs))


def _running(combine: Combine, states: Arrays, axis: int) -> Arrays:
    totals = [sliced(states, axis, 0, 1)]
    for i in range(1, states[0].shape[axis]):
        totals.append(combine(totals[-1], sliced(states, axis, i, i + 1)))
    return concatenate(totals, axis)
