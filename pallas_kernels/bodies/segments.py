"""The kernels for segments, in which a team visits one piece, whose ends it finds from the offsets."""

import copy
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from pallas_kernels.bodies.access import Access
from pallas_kernels.bodies.reduce import results, tile_state
from pallas_kernels.bodies.scan import scan_from
from pallas_kernels.bodies.schedule import UNROLL, Carry, Packets, Schedule, unless
from pallas_kernels.core import segments
from pallas_kernels.core.arrays import Arrays, all_of, broadcast, choose
from pallas_kernels.core.operation import Operation
from pallas_kernels.plans.layout import Layout
from pallas_kernels.simt import Buffer, Thread


def reduce(layout: Layout, thread: Thread, block: jax.Array, operation: Operation, outputs: Sequence[Buffer]) -> None:
    """Writes the results of the segments that are one piece, and for each cut the states on its two sides.

    The outputs are the segment at each cut and the tails' states, then the states of the last pieces that
    follow cuts, then the results. A launch has those of the kinds of pieces that it has.
    """
    schedule, (elements, initial, captured, _) = _Pieces(thread, block, layout, operation), operation.operands
    access = Access(schedule)
    algebra = operation.algebra.bind(access.read_tiles(captured))
    state, remaining = tile_state(algebra, access, elements, complete=False), iter(outputs)

    def write(where: jax.Array | None, access: Access, values: Arrays) -> None:
        access.write_tiles([next(remaining) for _ in values], values, where)

    if layout.tails:
        strides = schedule.geometry.tile_strides(outputs[0].shape).kept
        features = (i for i, stride in enumerate(strides) if not stride and i != schedule.geometry.ragged)
        first_of_features = (schedule.kept[i] == 0 for i in features)
        write(all_of(schedule.is_tail, *first_of_features), schedule.at(schedule.number), (schedule.segment,))
        write(schedule.is_tail, schedule.at(schedule.number), state)
    if layout.tails and layout.lasts:
        write(~schedule.is_tail & schedule.piece.continues, schedule.at(schedule.cut), state)
    if layout.lasts:
        write(~schedule.is_tail, access, results(algebra, access, initial, state))


def scan(layout: Layout, thread: Thread, block: jax.Array, operation: Operation, outputs: Sequence[Buffer]) -> None:
    """The carries follow the offsets in `bounds`."""
    schedule, (_, *carries) = _Pieces(thread, block, layout, operation), operation.operands.bounds

    def carry(identity: Arrays) -> Arrays:
        return choose(schedule.piece.continues, schedule.at(schedule.cut).read_tiles(carries), identity)

    scan_from(carry if carries else None, Access(schedule), operation, outputs)


def apply(layout: Layout, thread: Thread, block: jax.Array, operation: Operation, outputs: Sequence[Buffer]) -> None:
    """The second pass of a normalize. The segments' results come as `initial`."""
    access, (elements, totals, captured, _) = Access(_Pieces(thread, block, layout, operation)), operation.operands
    totals, captured = access.read_tiles(totals), access.read_tiles(captured)

    def step(packets: Packets, _: None) -> None:
        values = access.values(elements, packets)[0]
        access.write(outputs, broadcast(operation.finish.apply(captured, totals, values), values[0].shape), packets)

    access.schedule.loop(step, None)


class _Pieces(Schedule):
    """The tails come first, being the longest. `kept` holds the piece's segment."""

    def __init__(self, thread: Thread, block: jax.Array, layout: Layout, operation: Operation) -> None:
        super().__init__(thread, block, layout, operation.finish.reverse)
        geometry, offsets = layout.geometry, operation.operands.bounds[0]
        assert geometry.ragged is not None
        self._dim, self._length = geometry.ragged, geometry.tile_size

        def offset(index: jax.Array) -> jax.Array:
            return segments.within(self.at(index).read_tiles([offsets])[0], self._length).astype(self.dtype)

        self.number = self.kept[self._dim]
        self.is_tail, self.segment = self.number < layout.tails, self.number - layout.tails
        row, count = (self.number + 1) * layout.packets, geometry.counts[geometry.kept[self._dim].axis]
        if layout.tails:

            def with_those_of_tails() -> jax.Array:
                at_cut = segments.bisect(lambda index: offset(index) <= row, count - 1, jnp.zeros_like(row))
                return jnp.where(self.is_tail, at_cut, self.segment)

            self.segment = unless(thread.vote(~self.is_tail.any()), with_those_of_tails, self.segment)
        begin, end = offset(self.segment), offset(self.segment + 1)
        stop = jnp.where(self.is_tail, segments.tail_stop(begin, end, row), jnp.maximum(begin, end))
        stop = stop if self.active is None else jnp.where(self.active, stop, begin)
        self.piece = segments.Piece.of(begin, stop, layout.packets)
        self.cut = jnp.where(self.piece.continues, lax.div(self.piece.start, self.dtype.type(layout.packets)) - 1, 0)
        """The one before the piece, if it continues a segment."""
        self.kept[self._dim] = self.segment

    def at(self, index: jax.Array) -> Access:
        """For buffers that have an entry for each offset or for each cut."""
        moved = copy.copy(self)
        moved.kept = [index if i == self._dim else x for i, x in enumerate(self.kept)]
        return Access(moved)

    def first(self) -> Packets:
        return self._packets(self.piece.start)

    def loop(self, body: Callable[[Packets, Carry], Carry], carry: Carry, start: int = 0) -> Carry:
        """A whole warp goes on until its longest piece is done, because `body` may exchange values."""
        per_step = self.layout.team * self.layout.unroll
        return lax.while_loop(
            lambda state: ~self.thread.vote((state[0] >= self.piece.stop).all()),
            lambda state: (state[0] + per_step, body(self._packets(state[0]), state[1])),
            (self.piece.start + start * per_step, carry),
        )[1]

    def fringe(self) -> None:
        return None

    def _packets(self, first: jax.Array) -> Packets:
        turn = first + self.team.rank.astype(self.dtype) + self.range(self.layout.unroll, UNROLL, self.layout.team)
        # Counted down from what is left, each packet takes one comparison with a constant.
        left = (self.piece.stop - turn[:, :1]).astype(f"i{self.dtype.itemsize}")
        valid = self.range(self.layout.unroll, UNROLL, self.layout.team).astype(left.dtype) < left
        return Packets([self._length - 1 - turn if self.reverse else turn], 1, valid, turn, self.spacing, True)
