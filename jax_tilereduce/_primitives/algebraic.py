"""What the primitives that run an operator share, above all derivatives part by part."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self, TypeVar

import jax

from jax_tilereduce._operators.base import Part, is_inexact
from jax_tilereduce._operators.joint import Joint, trial
from jax_tilereduce._primitives import mesh
from jax_tilereduce._primitives.call import Call
from jax_tilereduce._primitives.settle import settle
from jax_tilereduce._primitives.spread import groups_of
from jax_tilereduce._primitives.tangents import Tangents, pull_back
from jax_tilereduce._tracing.function import kernel_obstacle
from jax_tilereduce._tracing.unroll import MOST_ENTRIES
from pallas_kernels.core.algebra import Algebra
from pallas_kernels.core.arrays import Arrays
from pallas_kernels.core.elements import Elements, Operands
from pallas_kernels.core.finish import Totals
from pallas_kernels.core.operation import Operation
from pallas_kernels.core.stages import ToStates
from pallas_kernels.gpu import dtype_obstacle

Other = TypeVar("Other")


@dataclasses.dataclass(frozen=True, kw_only=True)
class AlgebraicCall(Call):
    operator: Joint
    finish: Any
    states: bool = False
    """Whether to stop short of `finalize`."""
    across: mesh.Across = ()

    @property
    def algebra(self) -> Algebra:
        return ToStates(self.operator) if self.states else self.operator

    @property
    def reduced_outputs(self) -> tuple[bool, ...]:
        """For each output, whether it belongs to the groups, or else to the elements."""
        return (isinstance(self.finish, Totals),) * len(self.algebra.output_dtypes)

    def operation(self, operands: Operands) -> Operation:
        return Operation(operands, self.grouping, self.algebra, self.finish)

    def groups(self, operands: Operands) -> Any:
        return groups_of(self.shape(operands), self.grouping, operands.bounds, self.backend)

    def outputs(self, operands: Operands) -> Sequence[Any]:
        elements = dataclasses.replace(operands.elements, extent=self.shape(operands))
        return self.operation(operands._replace(elements=elements)).outputs

    @property
    def plain(self) -> Self:
        return self.with_parts([part.plain for part in self.operator.parts]) if self.operator.reproducible else self

    @property
    def last_batch_axis(self) -> int:
        return self.grouping.rank - bool(self.operator.traits.lanes)

    def with_batch_axis(self, axis: int) -> Self:
        across = tuple((old + (old >= axis), names) for old, names in self.across)
        return dataclasses.replace(super().with_batch_axis(axis), across=across)

    def with_parts(self, parts: Sequence[Part], has_initial: Sequence[bool] | None = None, **changes: Any) -> Self:
        operator = Joint(tuple(parts), self.operator.has_initial if has_initial is None else tuple(has_initial))
        return dataclasses.replace(self, operator=operator, **changes)

    def as_a(self, cls: type[Other], **changes: Any) -> Other:
        return cls(**{field.name: getattr(self, field.name) for field in dataclasses.fields(AlgebraicCall)} | changes)

    @property
    def needs_trial(self) -> bool:
        """Whether it may use an operation that the kernels lack."""
        return bool(self.operator.functions) or any(dtype.kind == "c" for dtype in self.operator.state_dtypes)

    def trial(self, captured: Arrays, values: Arrays) -> Arrays:
        """What `compute` does, for single numbers."""
        return trial(self.algebra, captured, values)

    def obstacle(self, operands: Operands) -> str | None:
        if self.operator.traits.lanes:
            return f"registers hold a state of up to {MOST_ENTRIES} numbers, and an element of up to {2 * MOST_ENTRIES}"
        if obstacle := next(filter(None, map(dtype_obstacle, self.operator.state_dtypes)), None):
            return obstacle
        captured = [jax.ShapeDtypeStruct(x.shape[self.grouping.rank :], x.dtype) for x in operands.captured]
        return kernel_obstacle(self.trial, captured, operands.elements.dtypes) if self.needs_trial else None

    def settled(self, operands: Operands) -> Operands:
        """For a derivative, which reads the elements again. Only their last bits matter to an exact operator."""
        traits = self.operator.traits

        def matters(x: Any) -> bool:
            return is_inexact(x.dtype) and not traits.linear and (traits.exact or x.dtype.itemsize < 4)

        arrays = jax.tree.map(lambda x: settle(x) if matters(x) else x, operands.elements.arrays)
        return operands._replace(elements=Elements(arrays, operands.elements.where))

    def jvp(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        operands = self.settled(operands)
        outputs: dict[int, tuple[Any, ...]] = {}
        derivatives: dict[int, tuple[Any, ...]] = {}
        for indices in self.differentiated_together():
            call, some = self._restricted(indices, operands)
            if any(map(is_inexact, call.algebra.output_dtypes)):
                results = call.jvp_together(some, self._restricted(indices, tangents)[1])
            else:
                results = call(some), (None,) * len(call.algebra.output_dtypes)
            shared_out = call.operator.states if self.states else call.operator.results
            for found, leaves in zip((outputs, derivatives), results, strict=True):
                found.update(zip(indices, (of_part for _, of_part in shared_out(leaves)), strict=True))
        order = sorted(outputs)
        return tuple(y for i in order for y in outputs[i]), tuple(t for i in order for t in derivatives[i])

    def differentiated_together(self) -> list[list[int]]:
        """The operator's parts, in sets that one rule serves."""
        return [[i] for i in range(len(self.operator.parts))]

    def jvp_together(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        """For one such set."""
        raise NotImplementedError

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        """A linear function is its own derivative. A user's function is taken at its word."""
        if not all(part.traits.linear or part.functions for part in self.operator.parts):
            return super().transpose(operands, cotangents, linear)
        return pull_back(self, operands, cotangents, linear)

    def _restricted(self, indices: list[int], operands: Operands) -> tuple[Self, Operands]:
        parts, initials = zip(*(self.operator.initials(operands.initial)[i] for i in indices), strict=True)
        return self.with_parts(parts, list(map(bool, initials))), operands._replace(initial=sum(initials, ()))
