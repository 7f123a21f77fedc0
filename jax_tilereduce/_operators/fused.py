"""A map and several operators as the one algebra that a primitive runs."""

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import jax
import numpy as np

from jax_tilereduce._operators.base import Part, emitted, wide
from jax_tilereduce._operators.custom import Custom
from jax_tilereduce._operators.extrema import ArgExtremum
from jax_tilereduce._operators.function import Function
from pallas_kernels.algebra import Arrays, Group, Monoid, Shape
from pallas_kernels.gpu import dtype_obstacle


@dataclasses.dataclass(frozen=True)
class Fused:
    """States, results and `initial` are those of the parts, one after another."""

    parts: tuple[Part, ...]
    seeded: tuple[bool, ...]
    """Which parts have an `initial`."""
    map: Function | None = None
    captured: Arrays = dataclasses.field(default=(), compare=False)

    @property
    def name(self) -> str:
        return "_".join(part.name for part in self.parts)

    @property
    def commutative(self) -> bool:
        return all(part.commutative for part in self.parts)

    @property
    def costly(self) -> bool:
        return any(part.costly for part in self.parts)

    @property
    def monoid(self) -> Monoid | None:
        return self.parts[0].monoid if len(self.parts) == 1 else None

    @property
    def state_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(dtype for part in self.parts for dtype in part.state_dtypes)

    @property
    def output_dtypes(self) -> tuple[np.dtype, ...]:
        return tuple(emitted(dtype) for part in self.parts for dtype in part.result_dtypes)

    def obstacle(self, captured: Iterable[Shape]) -> str | None:
        """Why the kernels cannot run this, given the shapes of what it closes over."""
        from pallas_kernels.simt import jaxpr_obstacle

        if shape := next(filter(None, captured), None):
            return f"a user function works on a closed-over array of shape {shape}"
        functions = [self.map, *(fn for part in self.parts if isinstance(part, Custom) for fn in part.functions)]
        obstacles = [*map(dtype_obstacle, self.state_dtypes), *(jaxpr_obstacle(fn.jaxpr) for fn in functions if fn)]
        return next(filter(None, obstacles), None)

    def bind(self, captured: Arrays) -> Self:
        return dataclasses.replace(self, parts=tuple(part.bind(captured) for part in self.parts), captured=captured)

    def elements(self, values: Arrays) -> Arrays:
        return values if self.map is None else self.map(self.captured, *(x.astype(wide(x.dtype)) for x in values))

    def identity(self) -> Arrays:
        return _joined(part.identity() for part in self.parts)

    def lift(self, values: Arrays, group: Group) -> Arrays:
        elements = self.elements(values)
        return _joined(part.lift(elements, group) for part in self.parts)

    def combine(self, left: Arrays, right: Arrays) -> Arrays:
        return _joined(
            part.combine(a, b) for (part, a), (_, b) in zip(self.states(left), self.states(right), strict=True)
        )

    def seed(self, initial: Arrays) -> Arrays:
        return _joined(part.seed(leaves) if leaves else part.identity() for part, leaves in self.initials(initial))

    def finalize(self, state: Arrays) -> Arrays:
        return _joined(part.finalize(leaves) for part, leaves in self.states(state))

    def relocate(self, state: Arrays, move: Callable[[jax.Array], jax.Array]) -> Arrays:
        return _joined(
            part.relocate(leaves, move) if isinstance(part, ArgExtremum) else leaves
            for part, leaves in self.states(state)
        )

    def states(self, leaves: Sequence[Any]) -> list[tuple[Part, tuple[Any, ...]]]:
        return self._shared_out(leaves, (len(part.state_dtypes) for part in self.parts))

    def initials(self, leaves: Sequence[Any]) -> list[tuple[Part, tuple[Any, ...]]]:
        counts = (len(part.initial_dtypes) * seeded for part, seeded in zip(self.parts, self.seeded, strict=True))
        return self._shared_out(leaves, counts)

    def results(self, leaves: Sequence[Any]) -> list[tuple[Part, tuple[Any, ...]]]:
        return self._shared_out(leaves, (len(part.result_dtypes) for part in self.parts))

    def _shared_out(self, leaves: Sequence[Any], counts: Iterable[int]) -> list[tuple[Part, tuple[Any, ...]]]:
        remaining = iter(leaves)
        return [(part, tuple(itertools.islice(remaining, n))) for part, n in zip(self.parts, counts, strict=True)]


def _joined(groups: Iterable[Arrays]) -> Arrays:
    return tuple(itertools.chain.from_iterable(groups))
