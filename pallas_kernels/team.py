"""Steps across the threads that share a result. Each keeps the order of their ranks."""

import dataclasses

import jax
import numpy as np
from jax import lax

from pallas_kernels.algebra import Arrays, Combine, select
from pallas_kernels.gpu import WARP
from pallas_kernels.simt import Thread


@dataclasses.dataclass(frozen=True)
class Team:
    """`size` threads that lie `span` apart. Both are powers of two."""

    thread: Thread
    size: int
    span: int = 1

    @property
    def rank(self) -> jax.Array:
        return lax.div(self.thread.index, np.uint32(self.span)) & (self.size - 1)

    @property
    def number(self) -> jax.Array:
        """Which of the block's teams this is."""
        index = self.thread.index
        return lax.div(index, np.uint32(self.span * self.size)) * self.span + (index & (self.span - 1))

    @property
    def distances(self) -> list[int]:
        return [1 << level for level in range(self.size.bit_length() - 1)]

    def swap(self, values: Arrays, bits: int) -> Arrays:
        """The values of the member whose rank differs in `bits`."""
        distance = bits * self.span
        return self.thread.read_from(self.thread.index ^ distance, values, same_warp=distance < WARP)

    def fold(self, combine: Combine, state: Arrays) -> Arrays:
        """The team's total. Only rank 0 has combined it in order."""
        for distance in self.distances:
            state = combine(state, self.swap(state, distance))
        return state

    def scan(self, combine: Combine, identity: Arrays, state: Arrays) -> tuple[Arrays, Arrays]:
        """The total of the lower ranks, and the total of all. The team must lie in one warp."""
        rank = self.rank

        def below(values: Arrays, distance: int | jax.Array) -> Arrays:
            return self.thread.read_from(self.thread.index - distance * self.span, values, same_warp=True)

        for distance in self.distances:
            state = select(rank >= distance, combine(below(state, distance), state), state)
        if self.size == 1:
            return identity, state
        return select(rank > 0, below(state, 1), identity), below(state, rank - (self.size - 1))
