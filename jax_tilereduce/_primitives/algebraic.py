"""What the reduce and scan primitives share: an operator, tiles, and derivatives part by part."""

import abc
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np

from jax_tilereduce._operators.arithmetic import Mean
from jax_tilereduce._operators.base import Builtin, Part, Plain, is_inexact
from jax_tilereduce._operators.fused import Fused
from jax_tilereduce._operators.guarded import guard
from jax_tilereduce._primitives.call import Call
from jax_tilereduce._primitives.mesh import Across
from jax_tilereduce._primitives.tangents import Tangents, pull_back, push_forward
from jax_tilereduce._xla.tiling import settled
from pallas_kernels import plan
from pallas_kernels.algebra import Algebra, Arrays, Operands, Staged, Tile
from pallas_kernels.geometry import Geometry
from pallas_kernels.gpu import Gpu


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgebraicCall(Call):
    operator: Fused
    tile: Tile
    states: bool = False
    """Whether to stop short of `finalize`."""
    across: Across = ()

    scans: ClassVar[bool]

    @property
    def algebra(self) -> Algebra:
        return Staged(self.operator, state_results=self.states)

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return self.algebra.output_dtypes

    def with_batch_axis(self, axis: int) -> Self:
        across = tuple((old + (old >= axis), names) for old, names in self.across)
        return dataclasses.replace(self, tile=(*self.tile[:axis], 1, *self.tile[axis:]), across=across)

    def obstacle(self, operands: Operands) -> str | None:
        return self.operator.obstacle(x.shape[len(self.tile) :] for x in operands.captured)

    def xla_advantage(self, operands: Operands) -> str | None:
        first, *others = self.operator.parts
        plain = not (self.scans or others) and isinstance(first, Plain | Mean)
        least = plan.TUNING.min_plain_elements if plain else plan.TUNING.min_elements
        if (size := math.prod(operands.shape)) < least:
            return f"{size} elements are too few to pay for a launch that XLA cannot fuse"
        return None

    def plan(self, operands: Operands, gpu: Gpu) -> str:
        return str(plan.make_plan(Geometry.of(operands, self.tile), operands, self.algebra, gpu, scan=self.scans))

    def jvp(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        if not all(isinstance(part, Builtin) and part.linear for part in self.operator.parts):
            operands = settled(operands)
        outputs: dict[int, tuple[Any, ...]] = {}
        derivatives: dict[int, tuple[Any, ...]] = {}
        for indices in self.differentiated_together():
            call, some = self._restricted(indices, operands)
            if any(map(is_inexact, call.output_dtypes)):
                results = call.jvp_together(some, self._restricted(indices, tangents)[1])
            else:
                results = call(some), (None,) * len(call.output_dtypes)
            shared_out = call.operator.states if self.states else call.operator.results
            for found, leaves in zip((outputs, derivatives), results, strict=True):
                found.update(zip(indices, (of_part for _, of_part in shared_out(leaves)), strict=True))
        order = sorted(outputs)
        return tuple(y for i in order for y in outputs[i]), tuple(t for i in order for t in derivatives[i])

    @abc.abstractmethod
    def differentiated_together(self) -> list[list[int]]:
        """The operator's parts, in sets that one rule serves."""

    @abc.abstractmethod
    def jvp_together(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]: ...

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        """A linear function is its own derivative."""
        if any(isinstance(part, Builtin) and not part.linear for part in self.operator.parts):
            return super().transpose(operands, cotangents, linear)
        return pull_back(self, operands, cotangents, linear)

    def with_parts(self, parts: Sequence[Part], **changes: Any) -> Self:
        return dataclasses.replace(self, operator=dataclasses.replace(self.operator, parts=tuple(parts), **changes))

    def elements(self, operands: Operands, tangents: Operands) -> tuple[jax.Array, jax.Array | None]:
        """What a built-in operator sees after `map`, and its tangent, which is unmasked."""
        if self.operator.map is None:
            return operands.arrays[0], tangents.arrays[0]

        def mapped(operands: Operands) -> jax.Array:
            bound = self.operator.bind(guard(operands.where, operands.captured))
            return jnp.broadcast_to(bound.elements(guard(operands.where, operands.arrays))[0], operands.shape)

        return push_forward(mapped, operands, tangents)

    def _restricted(self, indices: list[int], operands: Operands) -> tuple[Self, Operands]:
        parts, initials = zip(*(self.operator.initials(operands.initial)[i] for i in indices), strict=True)
        call = self.with_parts(parts, seeded=tuple(map(bool, initials)))
        return call, operands._replace(initial=sum(initials, ()))
