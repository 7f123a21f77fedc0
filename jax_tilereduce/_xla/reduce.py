"""A tiled reduction in jnp."""

from jax_tilereduce._xla.tiling import ANYWHERE, Target, Tiling
from pallas_kernels.algebra import Algebra, Arrays, Operands, Tile, broadcast


def reduce(algebra: Algebra, operands: Operands, tile: Tile, target: Target = ANYWHERE) -> Arrays:
    tiling = Tiling(operands.shape, tile, target)
    operands, group = tiling.view(operands)
    algebra = algebra.bind(operands.captured)
    state = broadcast(algebra.lift(operands.arrays, group), group.reduced_shape)
    if operands.initial:
        state = algebra.combine(broadcast(algebra.seed(operands.initial), group.reduced_shape), state)
    return tuple(map(tiling.from_tiles, algebra.finalize(state)))
