"""The reduce primitive. Its outputs keep the operands' rank, with one entry for each tile."""

import dataclasses
import functools
from typing import Any

from jax_tilereduce._primitives import mesh, reduce_derivatives
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.backends import Launch
from jax_tilereduce._primitives.tangents import Tangents
from jax_tilereduce._xla import reduce as xla
from jax_tilereduce._xla.tiling import Target, settled
from pallas_kernels.algebra import Algebra, Arrays, Operands, Shape, Tile, tile_counts
from pallas_kernels.gpu import Gpu


@dataclasses.dataclass(frozen=True, kw_only=True)
class Reduce(AlgebraicCall, primitive="tile_reduce"):
    scans = False

    @property
    def name(self) -> str:
        return ", ".join(part.name for part in self.operator.parts)

    @property
    def agreed_axes(self) -> tuple[Any, ...]:
        return mesh.names(self.across)

    def output_shape(self, shape: Shape) -> Shape:
        return tile_counts(shape, self.tile)

    def on_xla(self, operands: Operands, target: Target) -> Arrays:
        operands = operands if self.operator.monoid else settled(operands)
        locally = functools.partial(xla.reduce, target=target)
        return mesh.reduce_across(locally, self.algebra, operands, self.tile, self.across)

    def on_gpu(self, operands: Operands, gpu: Gpu, launch: Launch) -> Arrays:
        from pallas_kernels.reduce import reduce

        def locally(algebra: Algebra, operands: Operands, tile: Tile) -> Arrays:
            name = f"tile_reduce_{self.operator.name}"
            return launch(functools.partial(reduce, algebra, tile=tile, gpu=gpu, name=name), operands)

        return mesh.reduce_across(locally, self.algebra, operands, self.tile, self.across)

    def differentiated_together(self) -> list[list[int]]:
        closed_form = [i for i, part in enumerate(self.operator.parts) if part.has_backward]
        others = [[i] for i in range(len(self.operator.parts)) if i not in closed_form]
        return [closed_form, *others] if closed_form else others

    def jvp_together(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        if self.operator.parts[0].has_backward:
            return reduce_derivatives.closed_form(self, operands, tangents)
        return self(operands), reduce_derivatives.as_written(self, operands, tangents)
