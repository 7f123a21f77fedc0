"""A tiled scan in jnp."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_tilereduce._xla.tiling import ANYWHERE, Target, Tiling
from pallas_kernels.algebra import Algebra, Arrays, Operands, Tile, broadcast


def scan(
    algebra: Algebra, operands: Operands, tile: Tile, target: Target = ANYWHERE, *, reverse: bool, exclusive: bool
) -> Arrays:
    tiling = Tiling(operands.shape, tile, target)
    operands, group = tiling.view(operands)
    algebra = algebra.bind(operands.captured)
    identity = algebra.identity()

    def running(states: Arrays, axes: tuple[int, ...], exclusive: bool) -> Arrays:
        *outer, axis = axes
        states = group.accumulate(algebra.monoid, algebra.combine, identity, states, axis, reverse)
        totals = final(states, axis, reverse)
        if exclusive:
            states = delayed(states, identity, axis, reverse)
        if outer:
            states = algebra.combine(broadcast(running(totals, tuple(outer), True), group.shape), states)
        return states

    if 0 in group.shape:
        return tuple(jnp.zeros(tiling.shape, dtype) for dtype in algebra.output_dtypes)
    position = group.offsets(jax.dtypes.canonicalize_dtype(np.uint64))
    origin = jnp.asarray(group.size - 1, position.dtype) - position if reverse else position
    states = broadcast(
        algebra.lift(operands.arrays, dataclasses.replace(group, axes=(), strides=(), origin=origin)), group.shape
    )
    if group.axes:
        states = running(states, group.axes, exclusive)
    elif exclusive:
        states = broadcast(identity, group.shape)
    if operands.initial:
        states = algebra.combine(broadcast(algebra.seed(operands.initial), group.shape), states)
    return tuple(map(tiling.from_elements, algebra.finalize(states)))


def final(states: Arrays, axis: int, reverse: bool) -> Arrays:
    """Where an inclusive scan ends."""
    return tuple(lax.index_in_dim(x, 0 if reverse else x.shape[axis] - 1, axis) for x in states)


def delayed(states: Arrays, identity: Arrays, axis: int, reverse: bool) -> Arrays:
    """An inclusive scan made exclusive."""

    def delay(x: jax.Array, fill: jax.Array) -> jax.Array:
        n = x.shape[axis]
        first = jnp.broadcast_to(fill, (*x.shape[:axis], 1, *x.shape[axis + 1 :]))
        if reverse:
            return lax.concatenate([lax.slice_in_dim(x, 1, n, axis=axis), first], axis)
        return lax.concatenate([first, lax.slice_in_dim(x, 0, n - 1, axis=axis)], axis)

    return tuple(map(delay, states, identity))
