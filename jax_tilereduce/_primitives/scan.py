"""The scan primitive. Its tile is 1 along every axis but one."""

import dataclasses
import functools
from typing import Self

from jax_tilereduce._primitives import mesh, scan_derivatives
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.backends import Launch
from jax_tilereduce._primitives.tangents import Tangents
from jax_tilereduce._xla import scan as xla
from jax_tilereduce._xla.tiling import Target, settled
from pallas_kernels.algebra import Algebra, Arrays, Operands, Shape
from pallas_kernels.gpu import Gpu


@dataclasses.dataclass(frozen=True, kw_only=True)
class Scan(AlgebraicCall, primitive="tile_scan"):
    axis: int
    reverse: bool
    exclusive: bool

    scans = True

    @property
    def name(self) -> str:
        return "scan of " + ", ".join(part.name for part in self.operator.parts)

    def output_shape(self, shape: Shape) -> Shape:
        return shape

    def with_batch_axis(self, axis: int) -> Self:
        return dataclasses.replace(super().with_batch_axis(axis), axis=self.axis + (self.axis >= axis))

    def on_xla(self, operands: Operands, target: Target) -> Arrays:
        operands = operands if self.operator.monoid else settled(operands)
        locally = functools.partial(xla.scan, tile=self.tile, target=target, reverse=self.reverse)
        return mesh.scan_across(locally, self.algebra, operands, self.across, self.reverse, self.exclusive)

    def on_gpu(self, operands: Operands, gpu: Gpu, launch: Launch) -> Arrays:
        from pallas_kernels.scan import scan

        def locally(algebra: Algebra, operands: Operands, exclusive: bool) -> Arrays:
            kernels = functools.partial(scan, algebra, tile=self.tile, gpu=gpu, name=f"tile_scan_{self.operator.name}")
            return launch(functools.partial(kernels, reverse=self.reverse, exclusive=exclusive), operands)

        return mesh.scan_across(locally, self.algebra, operands, self.across, self.reverse, self.exclusive)

    def differentiated_together(self) -> list[list[int]]:
        return [[i] for i in range(len(self.operator.parts))]

    def jvp_together(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        return scan_derivatives.jvp(self, operands, tangents)

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        results = scan_derivatives.transpose(self, operands, cotangents)
        return super().transpose(operands, cotangents, linear) if results is None else results
