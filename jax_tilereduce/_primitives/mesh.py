"""Work that spans the devices of a `shard_map`. Only partial states cross between them."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jax_tilereduce._xla import reduce as xla_reduce
from jax_tilereduce._xla import scan as xla_scan
from pallas_kernels.algebra import Algebra, Arrays, Operands, Staged, Tile, broadcast, tile_lengths

Tree = TypeVar("Tree")

Across = tuple[tuple[int, tuple[Any, ...]], ...]
"""The array axes, all reduced whole, that go on across devices, each with its mesh axes."""


def names(across: Across) -> tuple[Any, ...]:
    return tuple(name for _, of_axis in across for name in of_axis)


def total(tree: Tree, across: Across) -> Tree:
    return lax.psum(tree, names(across)) if across else tree


def counted_once(x: jax.Array, across: Across) -> jax.Array:
    """A value that every device holds, made ready for `total`."""
    return jnp.where(lax.axis_index(names(across)) == 0, x, 0) if across else x


def reduce_across(
    locally: Callable[[Algebra, Operands, Tile], Arrays],
    algebra: Algebra,
    operands: Operands,
    tile: Tile,
    across: Across,
) -> Arrays:
    if not across:
        return locally(algebra, operands, tile)
    sharded = dict(across)
    # In row-major order, the pieces of one row come before anything of the next.
    deferred = 0 if algebra.commutative else max(sharded)
    local_tile = (1,) * deferred + tile[deferred:]
    states = locally(Staged(algebra, state_results=True), operands._replace(initial=()), local_tile)

    def globally(position: jax.Array) -> jax.Array:
        result, stride = jnp.zeros_like(position), 1
        for axis, length in reversed(list(enumerate(tile_lengths(operands.shape, tile)))):
            if axis < deferred:
                coordinate = lax.broadcasted_iota(position.dtype, position.shape, axis) % length
            else:
                position, coordinate = divmod(position, length)
            if axis in sharded:
                coordinate += lax.axis_index(sharded[axis]).astype(position.dtype) * length
                length *= lax.axis_size(sharded[axis])
            result, stride = result + coordinate * stride, stride * length
        return result

    states = algebra.relocate(states, globally)
    for axis, of_axis in across:
        states = lax.all_gather(states, of_axis, axis=axis, tiled=True)
    merge = tuple(length if axis < deferred or axis in sharded else 1 for axis, length in enumerate(tile))
    return xla_reduce.reduce(Staged(algebra, state_elements=True), operands._replace(arrays=states, where=None), merge)


def scan_across(
    locally: Callable[..., Arrays], algebra: Algebra, operands: Operands, across: Across, reverse: bool, exclusive: bool
) -> Arrays:
    if not across:
        return locally(algebra, operands, exclusive=exclusive)
    [(axis, of_axis)] = across
    shape, device = operands.shape, lax.axis_index(of_axis)
    turn = lax.axis_size(of_axis) - 1 - device if reverse else device
    states = locally(Staged(algebra, state_results=True), operands._replace(initial=()), exclusive=False)
    states = algebra.relocate(states, lambda position: position + turn.astype(position.dtype) * shape[axis])

    totals = lax.all_gather(xla_scan.final(states, axis, reverse), of_axis, axis=axis, tiled=True)
    carries = xla_scan.scan(
        Staged(algebra, state_elements=True, state_results=True),
        operands._replace(arrays=totals, where=None),
        tuple(None if i == axis else 1 for i in range(len(shape))),
        reverse=reverse,
        exclusive=True,
    )
    carry = tuple(lax.dynamic_index_in_dim(x, device, axis) for x in carries)
    algebra = algebra.bind(operands.captured)
    if exclusive:
        states = xla_scan.delayed(states, algebra.identity(), axis, reverse)
    return broadcast(algebra.finalize(algebra.combine(broadcast(carry, shape), states)), shape)
