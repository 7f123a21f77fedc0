"""A tiled reduction in jnp."""

import math

from jax_tilereduce._xla.cpu import Windows
from jax_tilereduce._xla.group import XlaGroup
from jax_tilereduce._xla.tiling import ANYWHERE, Target, Tiling
from pallas_kernels.algebra import Algebra, Arrays, Operands, Tile, broadcast, tile_lengths


def reduce(algebra: Algebra, operands: Operands, tile: Tile, target: Target = ANYWHERE) -> Arrays:
    tiling = Tiling(operands.shape, tile, target)
    if target == Target(cpu=True) and algebra.monoid is not None and _suits_windows(tiling):
        axes = tuple(axis for axis, length in enumerate(tile) if length != 1)
        group = Windows(tiling.shape, axes, operands.where, window=tile_lengths(tiling.shape, tile))
        return _reduce(algebra, operands, group)
    return tuple(map(tiling.from_tiles, _reduce(algebra, *tiling.view(operands))))


def _suits_windows(tiling: Tiling) -> bool:
    """Ragged, with tiles short enough that a sum in sequence stays accurate."""
    if not all(isinstance(n, int) for n in tiling.shape):
        return False
    padded = math.prod(tiling.view_shape) > math.prod(tiling.shape)
    return padded and math.prod(tile_lengths(tiling.shape, tiling.tile)) <= 256


def _reduce(algebra: Algebra, operands: Operands, group: XlaGroup) -> Arrays:
    algebra = algebra.bind(operands.captured)
    state = broadcast(group.lift(algebra, operands.arrays), group.reduced_shape)
    if operands.initial:
        state = algebra.combine(broadcast(algebra.seed(operands.initial), group.reduced_shape), state)
    return broadcast(algebra.finalize(state), group.reduced_shape)
