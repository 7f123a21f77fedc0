"""How a geometry is shared out among threads. Pure functions of shapes, dtypes and the GPU."""

import dataclasses
import math

from pallas_kernels.algebra import Algebra, Operands
from pallas_kernels.geometry import Geometry
from pallas_kernels.gpu import THREADS, WARP, Gpu

VECTOR_BYTES = 16
_LIST_REGISTERS = 8
MAX_K = _LIST_REGISTERS * THREADS


@dataclasses.dataclass(frozen=True)
class Tuning:
    """Every threshold that a plan depends on. `python -m benchmarks --tune` sweeps them."""

    min_elements: int = 2**10
    """Below this any launch takes about a microsecond, so "auto" uses XLA, which compiles sooner."""
    min_plain_elements: int = 2**20
    """The same for a lone sum, mean or extreme, which XLA runs as fast and can fuse with its neighbours."""
    bytes_in_flight: int = 64
    """What a thread asks for before it waits. Memory latency times bandwidth, shared out."""
    scan_bytes_in_flight: int = 128
    """Scans cannot add threads without reading their input twice, so each thread asks for more."""
    max_loads: int = 16
    """Narrow loads stop here: each holds a register, whatever its width."""
    max_elements: int = 64
    """A thread's elements in one step. More would spill, and slow the compiler."""
    max_state_words: int = 32
    """Accumulator registers of one thread."""
    min_blocks_per_core: int = 4
    """Below this, memory waits for requests, and tiles are split among blocks."""
    split_blocks_per_core: int = 16
    """What splitting aims for: enough that uneven blocks leave no long tail."""
    min_split_steps: int = 4
    """A second launch takes about as long as this many steps, so shorter loops are not split."""
    max_steps: int = 64
    """Bounds each thread's chain of additions, and with it the rounding error of a sum."""
    team_steps: int = 64
    """A team grows until it takes its row in this many steps, so that a block reads one stretch of memory."""
    block_steps: int = 64
    """Longer loops are split while partial states stay cheap: short blocks leave a short tail."""
    row_bytes: int = 32
    """The least of a row that one load of a team covers. Memory moves in sectors of 32 and lines of 128."""
    row_steps: int = 1
    """A row may take this many steps, if that spares a level of shuffles."""
    row_team: int = 32
    """Threads for a long row while rows are plenty. Up to a warp needs no barrier."""
    column_span: int = 32
    """Threads side by side across columns."""
    scan_column_span: int = 8
    """The same for scans short of threads, which spend the rest of the warp along the axis."""
    min_scan_warps_per_core: int = 4
    """With fewer, reading the input twice to split the lines is the faster way."""
    max_short_row: int = 8
    """Rows up to this long that fill no whole vectors go several to a thread."""
    max_direct_selection: int = 512
    """Top-k of a longer axis starts from tile extremes, which cost a tenth as much for each element."""
    max_candidates: int = 4096
    """Bounds the tiles of a top-k, whose elements a single block selects from."""
    selection_steps: int = 8
    """Of a thread while rows are plenty. Fewer mean more lists to merge at the end."""


TUNING = Tuning()


@dataclasses.dataclass(frozen=True)
class Plan:
    """In each step a thread holds (repeat, unroll, run, group) elements.

    A packet of `run` x `group` elements comes from neighbouring memory. A `team` of threads shares
    the same results and takes turns along their tiles, packet by packet.
    """

    run: int
    """Neighbouring elements of one tile in a packet."""
    group: int
    """Neighbouring tiles in a packet."""
    team: int
    span: int
    """The distance in threads between members of a team. Those between take the next tiles."""
    unroll: int
    """Packets of the same tiles in a step."""
    repeat: int
    """Separate groups of tiles for each thread, when tiles are too short to keep it busy."""
    steps: int
    splits: int
    """Teams for each tile. Several leave partial states for another launch."""
    packets: int
    """Whole packets in a tile."""
    columns: int
    """Groups along the last kept dim, padded so that no `span` straddles its end."""
    teams: int
    """In each split."""

    @property
    def teams_per_block(self) -> int:
        return self.repeat * THREADS // self.team

    @property
    def blocks(self) -> int:
        return _ceil_div(self.splits * self.teams, self.teams_per_block)

    @property
    def tier(self) -> str:
        if self.splits > 1:
            return "several blocks"
        if self.team == 1:
            return "a thread"
        return "a warp" if self.team * self.span <= WARP else "a block"

    def __str__(self) -> str:
        fields = ("run", "group", "team", "span", "unroll", "repeat", "steps", "splits")
        details = ", ".join(f"{name} {getattr(self, name)}" for name in fields)
        return f"{self.tier} for each tile, {self.blocks} block{'s' * (self.blocks > 1)} in all ({details})"


def make_plan(geometry: Geometry, operands: Operands, algebra: Algebra, gpu: Gpu | None, *, scan: bool = False) -> Plan:
    """Without a `gpu`, a single block will do all the work."""
    tuning = TUNING
    largest = max(x.size for x in operands.arrays)
    sizes = [x.dtype.itemsize for x in operands.elementwise if x.size >= largest]
    itemsize = max(sizes + [dtype.itemsize for dtype in algebra.output_dtypes if scan])
    state_words = sum(_ceil_div(dtype.itemsize, 4) for dtype in algebra.state_dtypes)
    max_groups = max(1, tuning.max_state_words // state_words)
    # Across warps a team could keep its order only with a barrier in every step.
    ordered = scan or not algebra.commutative
    width = WARP if ordered else THREADS

    along_rows = geometry.element_strides(geometry.shape).reduced[-1] == 1
    run, group = _packet(geometry, along_rows, itemsize, max_groups, may_peel=not ordered)
    packets = (geometry.tile_size - max_head(geometry, run)) // run
    columns = geometry.kept[-1].size // group
    in_flight = tuning.scan_bytes_in_flight if scan else tuning.bytes_in_flight
    max_elements = tuning.max_elements // (state_words if scan else 1)
    loads = min(in_flight // (run * group * max(itemsize, sum(sizes))), max_elements // (run * group))
    loads = max(1, min(loads, tuning.max_loads))

    per_core = tuning.min_scan_warps_per_core * WARP if scan else tuning.min_blocks_per_core * THREADS
    enough = THREADS // 2 if gpu is None else gpu.cores * per_core
    groups = geometry.tiles // group
    if along_rows:
        span, team = 1, _row_team(geometry, run, itemsize, loads)
    else:
        span, team = _span(columns, tuning.scan_column_span if scan and groups < 2 * enough else tuning.column_span), 1
    team_steps = tuning.team_steps if along_rows and not ordered else tuning.max_steps
    while team * span < width and packets > team * loads * (1 if groups * team < 2 * enough else team_steps):
        team *= 2
    if team == 1:
        span = 1
    padded = _ceil_div(columns, span) * span
    teams = groups // columns * padded

    steps, splits = _ceil_div(packets, team * loads), 1
    # A partial state is written and read again, which must stay small beside its elements.
    affordable = max(1, geometry.tile_size * itemsize // (512 * state_words))
    if gpu and teams * team < enough and steps > tuning.min_split_steps * (4 if scan else 1):
        wanted = _ceil_div(gpu.cores * tuning.split_blocks_per_core * THREADS, teams * team)
        splits = min(wanted, steps, affordable)
    if gpu and not scan:
        splits = max(splits, _ceil_div(steps, tuning.max_steps), min(affordable, _ceil_div(steps, tuning.block_steps)))
    steps = _ceil_div(steps, splits)
    unroll = _ceil_div(packets, team * steps) if splits == 1 else loads
    splits = _ceil_div(packets, team * unroll * steps)
    repeat = max(1, min(loads // unroll, max_groups // group, teams * team // (4 * enough)))
    return Plan(run, group, team, span, unroll, repeat, steps, splits, packets, padded, teams)


def pruning_tile(n: int, k: int) -> int | None:
    """The tile length that leaves a top-k the least to select from, or None to select from all."""
    if n <= max(TUNING.max_direct_selection, 16 * k):
        return None
    return max(4, min(_ceil_power(math.isqrt(n // k)), _floor_power(max(1, TUNING.max_candidates // k)), 128))


def make_selection_plan(geometry: Geometry, operands: Operands, k: int, gpu: Gpu) -> tuple[Plan, int]:
    """The plan, and how many threads share one sorted list."""
    size = max(4, _ceil_power(k))
    registers = min(size, _LIST_REGISTERS)
    lanes, n, rows = size // registers, geometry.tile_size, geometry.tiles
    along_rows = geometry.element_strides(geometry.shape).reduced[-1] == 1
    run = math.gcd(n, registers, VECTOR_BYTES // operands.arrays[0].dtype.itemsize) if along_rows else 1
    team, enough = lanes, gpu.cores * TUNING.min_blocks_per_core * THREADS
    while team < THREADS and n > team * registers * (1 if rows * team < enough else TUNING.selection_steps):
        team *= 2
    columns, steps = geometry.kept[-1].size, _ceil_div(n, team * registers)
    return Plan(run, 1, team, 1, registers // run, 1, steps, 1, n // run, columns, rows), lanes


def max_head(geometry: Geometry, run: int) -> int:
    """The most elements that can lie between the start of a row and its first aligned vector."""
    if geometry.reduced[-1].size % run == 0:
        return 0
    return run - math.gcd(run, *geometry.element_strides(geometry.shape).kept)


def _packet(geometry: Geometry, along_rows: bool, itemsize: int, max_groups: int, may_peel: bool) -> tuple[int, int]:
    """The (run, group) that gives the widest aligned loads."""
    vector = VECTOR_BYTES // itemsize
    length, columns = geometry.reduced[-1].size, geometry.kept[-1].size
    strides = geometry.element_strides(geometry.shape)
    if along_rows:
        if length % vector and length <= TUNING.max_short_row and strides.kept[-1] == length:
            most = min(max_groups, TUNING.max_elements // length)
            return length, math.gcd(columns, vector // math.gcd(vector, length), _floor_power(most))
        one_row = len(geometry.reduced) == 1 and not geometry.ragged
        if may_peel and one_row and length >= 16 * vector:
            return vector, 1
        row_ends = geometry.shape[geometry.reduced[-1].axis] if geometry.reduced[-1].axis in geometry.ragged else 0
        return math.gcd(vector, length, row_ends), 1
    group = math.gcd(vector, columns, _floor_power(max_groups))
    few_columns = columns <= min(TUNING.max_short_row, max_groups) and strides.reduced[-1] == columns
    if few_columns and group * itemsize < 4:
        run = math.gcd(length, vector // math.gcd(vector, columns), _floor_power(TUNING.max_elements // columns))
        return run, columns
    return 1, group


def _row_team(geometry: Geometry, run: int, itemsize: int, loads: int) -> int:
    """As few threads as cover `row_bytes` and take a row in `row_steps`: each doubling is a shuffle."""
    row_packets = _ceil_div(geometry.reduced[-1].size, run)
    if len(geometry.reduced) > 1:
        return min(_ceil_power(row_packets), TUNING.row_team, WARP)
    least = _ceil_div(TUNING.row_bytes, run * itemsize)
    if run * itemsize < VECTOR_BYTES and geometry.element_strides(geometry.shape).kept[-1] == geometry.tile_size:
        # Odd rows that follow one another share their sectors, and a thread should load more often than it shuffles.
        least = min(least, row_packets // 4)
    team = max(min(least, row_packets), _ceil_div(row_packets, loads * TUNING.row_steps))
    return min(_ceil_power(team), TUNING.row_team, WARP)


def _span(columns: int, widest: int) -> int:
    """The widest span that leaves few threads without a column."""
    span = min(widest, _ceil_power(columns))
    while span > 8 and -columns % span > columns // 8:
        span //= 2
    return span


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def _ceil_power(n: int) -> int:
    return 1 << (n - 1).bit_length()


def _floor_power(n: int) -> int:
    return 1 << (n.bit_length() - 1)
