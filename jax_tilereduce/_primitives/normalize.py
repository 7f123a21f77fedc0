"""The normalize primitive: each element beside its group's result.

With state S, results R = finalize(S) and outputs y = apply(R, x), both derivatives have this very shape:

    forward:  S' = sum of (backward transposed) x'      y' = apply'(finalize'(S'), x')
    reverse:  R* = sum of (apply pulled back) y*        x* = apply* y* + backward(finalize* R*)

So each is one more normalize, whose operator is a sum, and the two are each other's transposes.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any, Self

import jax

from jax_tilereduce._operators.joint import Joint
from jax_tilereduce._primitives import mesh
from jax_tilereduce._primitives.algebraic import AlgebraicCall
from jax_tilereduce._primitives.choice import Backend, Rival
from jax_tilereduce._primitives.normalize_derivatives import Linearized, PullBack, PushForward
from jax_tilereduce._primitives.reduce import Reduce
from jax_tilereduce._primitives.tangents import Tangents, pull_back, push_forward, sum_to
from jax_tilereduce._tracing.replay import guard
from jax_tilereduce._tracing.varying import vary, varying_axes
from jax_tilereduce._xla import blocks
from jax_tilereduce._xla.algebraic import apply
from jax_tilereduce._xla.segments import Segmenting
from jax_tilereduce._xla.target import Target
from jax_tilereduce._xla.tiling import Tiling
from pallas_kernels.core.arrays import Arrays, Shape, broadcast
from pallas_kernels.core.elements import Elements, Operands
from pallas_kernels.core.finish import Applied, Output, Pick, Totals
from pallas_kernels.core.grouping import Ragged
from pallas_kernels.plans import normalize as planner
from pallas_kernels.plans import tuning


@dataclasses.dataclass(frozen=True, kw_only=True)
class Normalize(AlgebraicCall, primitive="tile_normalize"):
    finish: Applied

    @property
    def name(self) -> str:
        return "normalize by " + ", ".join(part.name for part in self.operator.parts)

    @property
    def reduced_outputs(self) -> tuple[bool, ...]:
        results = len(self.algebra.output_dtypes) * self.finish.with_results
        return (False,) * len(self.finish.outputs) + (True,) * results

    def agreed_axes(self, output: int) -> tuple[Any, ...]:
        return mesh.names(self.across) if self.reduced_outputs[output] else ()

    def with_batch_axis(self, axis: int) -> Self:
        outputs = tuple(y._replace(summed=tuple(a + (a >= axis) for a in y.summed)) for y in self.finish.outputs)
        return dataclasses.replace(
            super().with_batch_axis(axis), finish=dataclasses.replace(self.finish, outputs=outputs)
        )

    def rival(self, shape: Shape) -> Rival:
        reduction, traits = self._reduction.rival(shape), self.operator.traits
        if reduction.with_consumers and not self.finish.with_results and len(self.finish.outputs) == 1:
            return reduction._replace(with_consumers=False)
        fits = self.grouping.size(shape) <= planner.capacity(1)
        passes = max(traits.passes, reduction.passes) + 1
        rival = Rival(passes, tuning.TUNING.min_elements, traits.exact, fixed_order=traits.fixed_order)
        return rival._replace(kernel_passes=1 if fits else 2)

    def compute(self, operands: Operands, backend: Backend) -> Arrays:
        operation = self.operation(operands)
        ragged = isinstance(self.grouping, Ragged)
        if backend.gpu is not None and not (self.across or ragged) and planner.lay_out(operation, backend.gpu):
            return backend.run(operation)
        if blocks.are_needed(operation, backend.target) and not self.across:
            in_block = Backend(None, Target("cpu", in_chunk=True))
            return blocks.in_blocks(
                lambda rows: dataclasses.replace(self, grouping=rows.grouping).compute(rows.operands, in_block),
                operation,
                backend.target,
            )
        reduced = self._reduced(operands.elements, backend)
        results = self._reduction.compute(operands._replace(elements=reduced), backend)
        if not ragged:  # XLA can fuse this pass with what uses it.
            outputs = apply(
                operation, results, Tiling(operation.shape, self.grouping, backend.target._replace(devices=1))
            )
        elif backend.gpu is None or any(output.summed for output in self.finish.outputs):
            outputs = apply(operation, results, Segmenting.of(operation, backend.target))
        else:
            finish = dataclasses.replace(self.finish, with_results=False)
            outputs = backend.run(operation.replace(operands=operands._replace(initial=results), finish=finish))
        return *outputs, *(results if self.finish.with_results else ())

    def jvp(self, operands: Operands, tangents: Operands) -> tuple[Arrays, Tangents]:
        parts = [part.recording() for part in self.operator.parts]
        if not all(parts) or self.finish.with_results or any(t is not None for t in tangents.captured):
            return push_forward(self._in_two_steps, operands, tangents)
        operands = self.settled(operands)
        elements, given = operands.elements, tangents.elements.arrays
        linearized = Linearized.of(Joint(tuple(parts), self.operator.has_initial), self.finish, operands, given)  # type: ignore[arg-type]
        finish = dataclasses.replace(self.finish, apply=linearized.apply_to_states, with_results=True)
        recorded = dataclasses.replace(self, operator=linearized.operator, states=True, finish=finish)(operands)
        outputs, state = recorded[: len(finish.outputs)], recorded[len(finish.outputs) :]
        if not (linearized.float_outputs and any(linearized.moving)):
            return outputs, (None,) * len(outputs)

        values = Elements((*elements.sources, *(t for t in given if t is not None)))
        call = _derivative(
            self, Tangent, PushForward(linearized), tuple(finish.outputs[i] for i in linearized.float_outputs), values
        )
        derivatives = dict(
            zip(
                linearized.float_outputs,
                call(Operands(values, (), (*operands.captured, *state), operands.bounds)),
                strict=True,
            )
        )
        return outputs, tuple(map(derivatives.get, range(len(outputs))))

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        """`apply` is a user's function, and is taken at its word."""
        return pull_back(self, operands, cotangents, linear)

    def trial(self, captured: Arrays, values: Arrays) -> Arrays:
        return self.finish.apply(captured, super().trial(captured, self.finish.reduced(values)), values)

    @property
    def needs_trial(self) -> bool:
        return True

    @property
    def _reduction(self) -> Reduce:
        return self.as_a(Reduce, finish=Totals())

    def _reduced(self, elements: Elements, backend: Backend) -> Elements:
        """For XLA, stored arrays stay so. Behind a formula it would have to round them, which on a CPU makes a copy."""
        if backend.gpu is None and elements.formula is None and isinstance(self.finish.reduced, Pick):
            return Elements(self.finish.reduced(elements.written_out().arrays), elements.where, extent=elements.shape)
        return elements.then(self.finish.reduced)

    def _in_two_steps(self, operands: Operands) -> Arrays:
        """For derivatives that have no rule here: of closed-over values, of users' operators, and of higher order."""
        elements = operands.elements
        first, *others = self.finish.reduced(guard(elements.where, elements.arrays))
        reduced = Elements((*broadcast((first,), elements.shape), *others), elements.where)
        results = self._reduction(operands._replace(elements=reduced))
        outputs = apply(self.operation(operands), results, self.groups(operands))
        return *outputs, *(results if self.finish.with_results else ())


@dataclasses.dataclass(frozen=True, kw_only=True)
class Tangent(Normalize):
    """The forward derivative, which is linear in the last of its values."""

    def transpose(self, operands: Operands, cotangents: Arrays, linear: Operands) -> Operands:
        linearized, shape = self.operator.parts[0].of, self.shape(operands)  # type: ignore[attr-defined]
        arrays, count = operands.elements.arrays, sum(linearized.moving)
        primals, tangents = arrays[: len(arrays) - count], arrays[len(arrays) - count :]
        # A device cannot sum along an axis that `vmap` has spread over the mesh.
        spread = {axis for axis, names in enumerate(jax.typeof(cotangents[0]).sharding.spec) if names}
        summed = [tuple(a for a, n in enumerate(t.shape) if n != shape[a] and a not in spread) for t in tangents]
        part = PullBack(linearized, tuple(map(self._is_constant_in_groups, summed, linearized.only_applied)))

        values = Elements((*primals, *cotangents))
        outputs = tuple(
            Output(t.dtype, axes) for t, axes, early in zip(tangents, summed, part.early, strict=True) if not early
        )
        results = _derivative(self, Normalize, part, outputs, values, any(part.early))(
            operands._replace(elements=values)
        )
        late, early = iter(results), iter(results[len(results) - sum(part.early) :])
        of_tangents = (
            mesh.counted_once(next(early), self.across) if is_early else next(late) for is_early in part.early
        )
        varied = vary(tuple(map(sum_to, of_tangents, tangents)), varying_axes(operands))
        return Operands(Elements((None,) * len(primals) + varied), (), (None,) * len(operands.captured))

    def _is_constant_in_groups(self, axes: Sequence[int], only_applied: bool) -> bool:
        """Whether a value's cotangent is a sum over whole groups that needs no result, and so fits the first pass."""
        lengths = self.grouping.lengths
        return only_applied and bool(axes) and all(n == 1 or axis in axes for axis, n in enumerate(lengths))


def _derivative(
    call: Normalize,
    cls: type[Normalize],
    part: Any,
    outputs: tuple[Output, ...],
    values: Elements,
    with_results: bool = False,
) -> Normalize:
    finish = Applied(part.apply, Pick(tuple(range(len(values.arrays)))), outputs, with_results)
    return call.as_a(cls, operator=Joint((part,), (False,)), states=False, finish=finish)
