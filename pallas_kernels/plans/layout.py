"""How one launch shares a geometry out among threads, and the choices that its planners have in common."""

import dataclasses
import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from pallas_kernels.core.elements import Iota, width_of
from pallas_kernels.core.operation import Operation
from pallas_kernels.geometry import Geometry
from pallas_kernels.gpu import WARP, WARPGROUP
from pallas_kernels.plans import tuning

VECTOR_BYTES = 16
_LINE_BYTES = 128


class Packet(NamedTuple):
    """Elements that one thread takes from neighbouring memory."""

    run: int
    """Neighbouring elements of one tile."""
    abreast: int
    """Neighbouring tiles."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Layout:
    """In each step a thread holds (repeat, unroll, run, abreast) elements.

    A `team` of threads shares the same results and takes turns along their tiles, packet by packet.
    """

    geometry: Geometry
    """A launch that drops or adds operands might merge dims otherwise, so it must not work this out again."""
    run: int
    abreast: int = 1
    team: int
    span: int = 1
    """The distance in threads between members of a team. Those between take the next tiles."""
    unroll: int
    """Packets of the same tiles in a step."""
    repeat: int = 1
    """Separate tiles for each thread, when they are too short to keep it busy."""
    steps: int
    splits: int = 1
    """Teams for each tile. Several leave partial states for another launch."""
    threads: int = WARPGROUP
    """In a block."""
    resident: int | None = None
    """If given, only so many blocks are launched, and each does the work of several in turn."""
    staged: bool = False
    """Whether a block first copies its tiles, which follow one another in memory, to shared memory."""
    packets: int
    """Whole packets in a tile."""
    columns: int
    """Packets along the last kept dim, padded so that no `span` straddles its end."""
    teams: int
    """In each split."""
    tails: int = 0
    lasts: int = 0
    """For segments, how many pieces of each kind take the place of tiles. None has more than `packets`."""

    def __post_init__(self) -> None:
        """A planner that breaks one of these would silently leave results unwritten or elements unread."""
        assert self.geometry.kept[-1].size % self.abreast == 0, "packets must cover the last kept dim"
        assert self.splits * self.steps * self.team * self.unroll >= self.packets, "steps must cover a tile"
        assert self.threads % (self.team * self.span) == 0, "a team must lie in one block"

    @property
    def teams_per_block(self) -> int:
        return self.repeat * self.threads // self.team

    @property
    def blocks(self) -> int:
        return self.resident or self.visits

    @property
    def visits(self) -> int:
        """Of all blocks in all their rounds."""
        return ceil_div(self.splits * self.teams, self.teams_per_block)

    @property
    def rounds(self) -> int:
        return ceil_div(self.visits, self.blocks)

    @property
    def places(self) -> int:
        """For teams, in all blocks and rounds. Those beyond the last team stay idle."""
        return self.visits * self.teams_per_block

    @property
    def tier(self) -> str:
        if self.splits > 1:
            return "several blocks"
        if self.team == 1:
            return "a thread"
        return "a warp" if self.team * self.span <= WARP else "a block"

    def __str__(self) -> str:
        fields = ("run", "abreast", "team", "span", "unroll", "repeat", "steps", "splits", "rounds")
        details = ", ".join(f"{name} {getattr(self, name)}" for name in fields)
        blocks = f"{self.blocks} block{'s' * (self.blocks > 1)} of {self.threads} threads"
        unit = f"piece of up to {self.packets}" if self.tails or self.lasts else "tile"
        return f"{self.tier} for each {unit}{', through shared memory' * self.staged}, {blocks} ({details})"


@dataclasses.dataclass(frozen=True)
class Stream:
    """The tiles of an operation as a stream of packets."""

    geometry: Geometry
    packet: Packet
    itemsize: int
    """Of the widest array that is as large as any."""
    element_bytes: int
    """Of all such arrays together."""
    state_words: int

    @classmethod
    def of(cls, operation: Operation, *, written: Iterable[np.dtype] = (), may_peel: bool = False) -> "Stream":
        """`written` are the dtypes of outputs as large as the elements. To peel is to start at an aligned vector."""
        geometry, stored = Geometry.of(operation), [x for x in operation.elements.sources if not isinstance(x, Iota)]
        largest = [x for x in stored if math.prod(x.shape) == max(math.prod(y.shape) for y in stored)]
        sizes = [x.dtype.itemsize for x in largest for _ in range(width_of(x) or 1)]
        itemsize = max(sizes + [dtype.itemsize for dtype in written])
        state_words = sum(ceil_div(dtype.itemsize, 4) for dtype in operation.algebra.state_dtypes)
        room = max(1, tuning.TUNING.max_elements // max(geometry.width, sum(map(width_of, stored))))
        packet = _widest_packet(
            geometry, min(VECTOR_BYTES // itemsize, floor_power(room)), _max_states(state_words), may_peel
        )
        return cls(geometry, packet, itemsize, max(itemsize, sum(sizes)), state_words)

    @property
    def packets(self) -> int:
        """In a tile."""
        return (self.geometry.tile_size - self.geometry.max_head(self.packet.run)) // self.packet.run

    @property
    def columns(self) -> int:
        return self.geometry.kept[-1].size // self.packet.abreast

    @property
    def lines(self) -> int:
        """How many teams there is work for, before any tile is split."""
        return self.geometry.tiles // self.packet.abreast

    def loads(self, bytes_in_flight: int, max_elements: int) -> int:
        """Packets that a thread asks for at once."""
        size = math.prod(self.packet)
        return max(
            1, min(bytes_in_flight // (size * self.element_bytes), max_elements // size, tuning.TUNING.max_loads)
        )

    def least_team(self, loads: int, widest_span: int) -> tuple[int, int]:
        """The team and the span at which a warp's loads coalesce."""
        if self.geometry.along_rows:
            return self._row_team(loads), 1
        span = min(widest_span, ceil_power(self.columns))
        while span > 8 and -self.columns % span > self.columns // 8:  # Leave few threads without a column.
            span //= 2
        return 1, span

    def team(self, loads: int, widest_span: int, reach: int, enough: int) -> tuple[int, int]:
        """A team that lies within `reach` threads, and its span.

        It grows while the GPU has fewer than twice `enough` threads, or while its loop is too long.
        """
        team, span = self.least_team(loads, widest_span)
        while team * span < reach:
            if self.packets <= team * loads * (1 if self.lines * team < 2 * enough else tuning.TUNING.max_steps):
                break
            team *= 2
        return team, span if team > 1 else 1

    def teams(self, span: int) -> int:
        return self.lines // self.columns * ceil_div(self.columns, span) * span

    def splits_to_fill(self, cores: int, team: int, span: int, steps: int) -> int:
        table = tuning.TUNING
        least, wanted = (
            ceil_div(cores * blocks * WARPGROUP, self.teams(span) * team)
            for blocks in (table.min_blocks_per_core, table.split_blocks_per_core)
        )
        # A partial state is written and read again, which must stay small beside its elements.
        affordable = max(1, round(self.geometry.tile_size * self.element_bytes / (512 * self.state_words)))
        # A block of one step spends much of its time on starting.
        return min(wanted, steps if steps // 2 < least else steps // 2, affordable)

    def layout(self, team: int, span: int, loads: int, splits: int, enough: int) -> Layout:
        steps = ceil_div(ceil_div(self.packets, team * loads), splits)
        unroll = ceil_div(self.packets, team * steps) if splits == 1 else loads
        room = _max_states(self.state_words) // self.packet.abreast
        return Layout(
            geometry=self.geometry,
            **self.packet._asdict(),
            team=team,
            span=span,
            unroll=unroll,
            repeat=max(1, min(loads // unroll, room, self.teams(span) * team // (4 * enough))),
            steps=steps,
            splits=ceil_div(self.packets, team * unroll * steps),
            threads=max(WARPGROUP, team * span),
            packets=self.packets,
            columns=ceil_div(self.columns, span) * span,
            teams=self.teams(span),
        )

    def _row_team(self, loads: int) -> int:
        """As few threads as cover `row_bytes` and take a row in one step: each doubling is a shuffle."""
        geometry, packet_bytes = self.geometry, self.packet.run * self.itemsize
        row_packets = ceil_div(geometry.reduced[-1].size, self.packet.run)
        team = row_packets
        if len(geometry.reduced) == 1:
            covered, length = tuning.TUNING.row_bytes, row_packets * packet_bytes
            if length % _LINE_BYTES == 0:
                covered = min(tuning.TUNING.aligned_row_bytes, length // 2)
            least = ceil_div(covered, packet_bytes)
            if packet_bytes < VECTOR_BYTES and geometry.dense.kept[-1] == geometry.tile_size:
                # Odd rows that follow one another share their sectors, so load more often than shuffle.
                least = min(least, row_packets // 4)
            team = max(min(least, row_packets), ceil_div(row_packets, loads))
        return min(ceil_power(team), tuning.TUNING.row_team, WARP)


def _max_states(state_words: int) -> int:
    return max(1, tuning.TUNING.max_state_words // state_words)


def _widest_packet(geometry: Geometry, vector: int, max_states: int, may_peel: bool) -> Packet:
    """The packet that gives the widest aligned loads, of up to `vector` elements."""
    table, strides = tuning.TUNING, geometry.dense
    length, columns = geometry.reduced[-1].size, geometry.kept[-1].size
    if geometry.along_rows:
        if length % vector and length <= table.max_short_row and strides.kept[-1] == length:
            most = min(max_states, table.max_elements // length)
            return Packet(length, math.gcd(columns, vector // math.gcd(vector, length), floor_power(most)))
        if may_peel and len(geometry.reduced) == 1 and not geometry.overhanging and length >= 16 * vector:
            return Packet(vector, 1)
        axis = geometry.reduced[-1].axis
        return Packet(math.gcd(vector, length, geometry.shape[axis] if axis in geometry.overhanging else 0), 1)
    abreast = math.gcd(vector, columns, floor_power(max_states))
    few_columns = columns <= min(table.max_short_row, max_states) and strides.reduced[-1] == columns
    if few_columns and abreast * VECTOR_BYTES // vector < 4:
        run = math.gcd(length, vector // math.gcd(vector, columns), floor_power(table.max_elements // columns))
        return Packet(run, columns)
    return Packet(1, abreast)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


def floor_power(n: int) -> int:
    return 1 << (n.bit_length() - 1)
