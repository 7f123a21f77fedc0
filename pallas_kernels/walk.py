"""Which elements a thread visits under a plan, and how it reads and writes them.

All edge handling of the reduce and scan kernels is here. Arrays of elements have the shape
(repeat, unroll, run, group); what belongs to a tile has 1 in place of `unroll` and `run`.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from pallas_kernels.algebra import Arrays, Group, Shape
from pallas_kernels.geometry import Geometry, Strides
from pallas_kernels.gpu import THREADS
from pallas_kernels.plan import VECTOR_BYTES, Plan, max_head
from pallas_kernels.simt import Buffer, Thread
from pallas_kernels.team import Team

UNROLL, RUN = 1, 2
Carry = TypeVar("Carry")


def offset_dtype(extent: int) -> np.dtype:
    """Masked threads count a little past `extent`, so leave them room."""
    return np.dtype(np.uint32 if extent < 2**31 else np.uint64)


def unravel(index: jax.Array, sizes: Sequence[int]) -> list[jax.Array]:
    """Row-major coordinates. The first is not wrapped, so it shows an index past the end."""
    coordinates = []
    for size in reversed(sizes[1:]):
        divisor = np.array(size, index.dtype)
        coordinates.append(lax.rem(index, divisor))
        index = lax.div(index, divisor)
    return [index, *reversed(coordinates)]


def both(*masks: jax.Array | None) -> jax.Array | None:
    present = [mask for mask in masks if mask is not None]
    return functools.reduce(operator.and_, present) if present else None


def repeat_while(start: Any, stop: Any, body: Callable[[jax.Array, Carry], Carry], carry: Carry) -> Carry:
    """`lax.fori_loop` that stays a while loop, the one kind that `simt` lowers."""
    stop = jnp.asarray(stop, jnp.uint32)
    step = jnp.asarray(start, jnp.uint32)
    return lax.while_loop(lambda c: c[0] < stop, lambda c: (c[0] + 1, body(*c)), (step, carry))[1]


class Packets(NamedTuple):
    """Where some packets start, and which of their elements exist."""

    coordinates: Sequence[jax.Array]
    run: int
    valid: jax.Array | None = None
    position: jax.Array | int = 0
    """In the tile, counted in walking order."""


class Walk:
    def __init__(self, thread: Thread, block: jax.Array, geometry: Geometry, plan: Plan, reverse: bool = False) -> None:
        self._thread, self._geometry, self._plan, self._reverse = thread, geometry, plan, reverse
        self._dtype = offset_dtype(max(geometry.tiles * geometry.tile_size, plan.blocks * plan.teams_per_block))
        self.team = Team(thread, plan.team, plan.span)
        self.tile_shape: Shape = (plan.repeat, 1, 1, plan.group)

        self._first_team = block.astype(self._dtype) * plan.teams_per_block
        team = (
            self._first_team + self.team.number.astype(self._dtype) + self._range(plan.repeat, 0, THREADS // plan.team)
        )
        *outer, last = (dim.size for dim in geometry.kept)
        self._split, *kept, column = unravel(team, (plan.splits, *outer, plan.columns))
        self._kept = [*kept, column * plan.group]
        self._active = both(
            self._split < plan.splits if plan.splits * plan.teams % plan.teams_per_block else None,
            column < last // plan.group if plan.columns * plan.group > last else None,
        )
        self._dense = geometry.element_strides(geometry.shape)
        self._peeled = max_head(geometry, plan.run) > 0
        self._head = -_dot(self._kept, self._dense.kept) & (plan.run - 1) if self._peeled else 0

    def loop(self, body: Callable[[Packets, Carry], Carry], carry: Carry) -> Carry:
        """Calls `body` for each step. Only steps that can pass the tile's end pay for a mask."""
        plan = self._plan
        per_step = plan.team * plan.unroll
        last_packets = plan.packets - (plan.splits - 1) * plan.steps * per_step
        even = last_packets == plan.steps * per_step
        if plan.steps == 1:
            return body(self._step(0, masked=not even), carry)

        def steps(start: Any, stop: Any, masked: bool, carry: Carry) -> Carry:
            return repeat_while(start, stop, lambda step, carry: body(self._step(step, masked), carry), carry)

        if even:
            return steps(0, plan.steps, False, carry)
        # Bounds are the same for the whole block, because `body` may exchange values.
        last_split = (plan.splits - 1) * plan.teams
        whole = jnp.where(self._first_team + plan.teams_per_block > last_split, last_packets // per_step, plan.steps)
        stop = jnp.where(self._first_team >= last_split, -(-last_packets // per_step), plan.steps)
        return steps(whole, stop, True, steps(0, whole, False, carry))

    def fringe(self) -> Packets | None:
        """The elements of an odd row before its first aligned vector and after its last."""
        plan = self._plan
        body = plan.packets * plan.run
        if not (count := self._geometry.tile_size - body):
            return None
        turn = self.team.rank.astype(self._dtype) + self._range(-(-count // plan.team), UNROLL, plan.team)
        position = jnp.where(turn < self._head, turn, turn + body)
        return Packets([position], 1, (turn < count) & (self._split == 0), position)

    def read(self, operands: Any, packets: Packets, axes: tuple[int, ...]) -> tuple[Arrays, Group]:
        """The elements of the buffers in `operands`, in walking order and grouped along `axes`."""
        plan = self._plan
        shape = (plan.repeat, packets.coordinates[0].shape[UNROLL], packets.run, plan.group)

        def load(buffer: Buffer) -> jax.Array:
            strides = self._geometry.element_strides(buffer.shape)
            return self._ordered(jnp.broadcast_to(self._load(buffer, strides, packets), shape))

        values = tuple(map(load, operands.arrays))
        valid = both(
            None if packets.valid is None else self._ordered(packets.valid),
            None if operands.where is None else load(operands.where),
        )
        origin, steps = packets.position, {UNROLL: plan.team * plan.run, RUN: 1}
        if UNROLL in axes:
            origin = lax.slice_in_dim(jnp.asarray(origin), 0, 1, axis=UNROLL)
        if RUN not in axes:
            origin = origin + self._range(packets.run, RUN)
        return values, Group(shape, axes, valid, origin, tuple(steps[axis] for axis in axes))

    def write(self, buffers: Sequence[Buffer], values: Arrays, packets: Packets) -> None:
        for buffer, x in zip(buffers, values, strict=True):
            self._store(buffer, self._dense, packets, self._ordered(x))

    def read_tiles(self, buffers: Sequence[Buffer]) -> Arrays:
        """This thread's entries of buffers that hold one for each tile, or each split and tile.

        Scalars stand for themselves.
        """
        return tuple(self._load(x, *self._tile_access(x, None)) if isinstance(x, Buffer) else x for x in buffers)

    def write_tiles(self, buffers: Sequence[Buffer], values: Arrays) -> None:
        leader = self.team.rank == 0 if self._plan.team > 1 else None
        for buffer, x in zip(buffers, values, strict=True):
            self._store(buffer, *self._tile_access(buffer, leader), jnp.broadcast_to(x, self.tile_shape))

    def _tile_access(self, buffer: Buffer, mask: jax.Array | None) -> tuple[Strides, Packets]:
        rank = len(self._geometry.shape)
        kept = self._geometry.tile_strides(buffer.shape[len(buffer.shape) - rank :]).kept
        split_stride = self._geometry.tiles if len(buffer.shape) > rank else 0
        return Strides(kept, (split_stride,)), Packets([self._split], 1, mask)

    def _range(self, length: int, axis: int, step: int = 1) -> jax.Array:
        shape = tuple(length if i == axis else 1 for i in range(4))
        return lax.broadcasted_iota(self._dtype, shape, axis) * np.array(step, self._dtype)

    def _ordered(self, x: jax.Array) -> jax.Array:
        return lax.rev(x, (RUN,)) if self._reverse else x

    def _step(self, step: jax.Array | int, masked: bool) -> Packets:
        plan, geometry = self._plan, self._geometry
        first = (self._split * plan.steps + jnp.asarray(step, self._dtype)) * (plan.team * plan.unroll)
        turn = first + self.team.rank.astype(self._dtype) + self._range(plan.unroll, UNROLL, plan.team)
        packet = plan.packets - 1 - turn if self._reverse else turn
        *outer, last = (dim.size for dim in geometry.reduced)
        *rows, column = unravel(packet, (*outer, last // plan.run))
        coordinates = [*rows, column * plan.run + self._head]
        inside = [turn < plan.packets] if masked else []
        for axis in geometry.ragged:
            strides = geometry.coordinate_strides(axis)
            within = self._range(plan.run, RUN, strides.reduced[-1]) + self._range(plan.group, 3, strides.kept[-1])
            start = _dot([*self._kept, *coordinates], (*strides.kept, *strides.reduced))
            inside.append(start + within < geometry.shape[axis])
        return Packets(coordinates, plan.run, both(*inside), turn * plan.run + self._head)

    def _load(self, buffer: Buffer, strides: Strides, packets: Packets) -> jax.Array:
        vectors = self._vectors(buffer, strides, packets)
        loaded = self._thread.load(buffer, vectors.starts, vectors.width, vectors.mask)
        return vectors.layout.from_memory_order(loaded)

    def _store(self, buffer: Buffer, strides: Strides, packets: Packets, x: jax.Array) -> None:
        vectors, x = self._vectors(buffer, strides, packets), x.astype(buffer.dtype)
        self._thread.store(buffer, vectors.starts, vectors.layout.to_memory_order(x, vectors.width), vectors.mask)

    def _vectors(self, buffer: Buffer, strides: Strides, packets: Packets) -> "_Vectors":
        """Covers the packets with the widest vectors that are provably aligned."""
        plan, geometry = self._plan, self._geometry
        layout = _Layout.of(packets.run, strides.reduced[-1], plan.group, strides.kept[-1])
        moves = [*strides.kept[:-1], *strides.reduced[:-1]]
        moves.append(plan.group * strides.kept[-1] if plan.columns > 1 else 0)
        moves.append(
            packets.run * strides.reduced[-1] if packets.run == 1 or geometry.reduced[-1].size > plan.run else 0
        )
        if geometry.ragged:
            moves.append(buffer.size)  # So that no vector is partly past the end.
        if self._peeled and packets.run > 1:
            moves = [plan.run if strides == self._dense else 1]
        width = layout.widest(math.gcd(VECTOR_BYTES // buffer.dtype.itemsize, *moves) if buffer.aligned else 1)

        base = _dot([*self._kept, *packets.coordinates], (*strides.kept, *strides.reduced))
        starts = lax.concatenate([base[..., 0] + self._dtype.type(offset) for offset in layout.offsets[::width]], RUN)
        if (mask := both(self._active, packets.valid)) is not None:
            # A vector's elements all exist or all do not, so its first speaks for it.
            mask = jnp.broadcast_to(mask, (*base.shape[:RUN], packets.run, plan.group))
            mask = layout.to_memory_order(mask[:, :, : layout.run, : layout.group], width)[..., 0]
        return _Vectors(starts, width, mask, layout)


class _Layout(NamedTuple):
    """The distinct elements of a packet, which are fewer where an operand broadcasts."""

    run: int
    group: int
    run_is_minor: bool
    offsets: np.ndarray

    @classmethod
    def of(cls, run: int, run_stride: int, group: int, group_stride: int) -> "_Layout":
        run, group = run if run_stride else 1, group if group_stride else 1
        offsets = np.add.outer(np.arange(run) * run_stride, np.arange(group) * group_stride)
        run_is_minor = run_stride < group_stride
        return cls(run, group, run_is_minor, (offsets.T if run_is_minor else offsets).ravel())

    def widest(self, alignment: int) -> int:
        width = math.gcd(alignment, self.offsets.size)
        while np.any(self.offsets != np.add.outer(self.offsets[::width] // width * width, np.arange(width)).ravel()):
            width //= 2
        return width

    def to_memory_order(self, x: jax.Array, width: int) -> jax.Array:
        x = x.swapaxes(RUN, 3) if self.run_is_minor else x
        return x.reshape(*x.shape[:RUN], -1, width)

    def from_memory_order(self, x: jax.Array) -> jax.Array:
        if self.run_is_minor:
            return x.reshape(*x.shape[:RUN], self.group, self.run).swapaxes(RUN, 3)
        return x.reshape(*x.shape[:RUN], self.run, self.group)


class _Vectors(NamedTuple):
    starts: jax.Array
    width: int
    mask: jax.Array | None
    layout: _Layout


def _dot(coordinates: Sequence[jax.Array], strides: Sequence[int]) -> jax.Array:
    terms = (x * np.array(stride, x.dtype) for x, stride in zip(coordinates, strides, strict=True))
    return functools.reduce(lax.add, terms)
