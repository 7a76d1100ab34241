"""Chooses how a pass is cut into tasks and tiles, and how its steps reach their channels."""

from __future__ import annotations

import math
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, ScanArray
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._scan_call import AXES, PARTS, STREAMS
from xkern_numba_cpu._scan_lanes import STRIDED_LANES
from xkern_numba_cpu._scan_pass import Pass
from xkern_numba_cpu._simd import VECTOR_BYTES

LINE_BYTES = 64
_TILE_BYTES = 16384
_ROW_BYTES = 4096
_VALUES_PER_THREAD = 2**15
_MAX_GROUP = 1024
PAGE_BYTES = 4096
HALF_A_PAGE = PAGE_BYTES // 2
# Fewer channels than this do not fill a vector.
_NARROW = 8
_SHORT_STEPS = 6
_LONG_STEPS = 32
# A scan of fewer values is over before vectors repay their gathering.
_FEW_VALUES = 300
# For transpositions: the size of a tile's buffers, and of an array that stays in the caches.
_BLOCK_BYTES = 2**18
CACHED_BYTES = 2**21
_DEEPEST = 256
_FEW = 32
# The runs of memory that the processor follows at once.
FOLLOWED_STREAMS = 22


class Tiling(NamedTuple):
    """A task takes `group` channels through time, `run` steps for each of them in turn."""

    work: Pass
    """The pass, perhaps with its channels in another order."""
    lanes: str
    """A key of `LANES`."""
    group: int
    run: int
    buffered: int = 0
    """The steps of a tile, if an array that varies in time passes through a buffer."""
    by_lane: bool = False
    rows: int = 1
    """A task has a group in each of this many places of the last axis but one."""

    @property
    def tasks(self) -> int:
        *planes, outer, inner = self.work.batch
        if self.by_lane:
            return ceil_div(math.prod(self.work.batch), self.group)
        return math.prod(planes) * ceil_div(outer, self.rows) * ceil_div(inner, self.group)

    @property
    def in_rows(self) -> bool:
        """Whether the steps want neighbouring channels side by side."""
        return self.lanes in ("row", "prefetching")

    def pitch(self, working: str) -> int:
        """The room for a group in the scratch."""
        lanes = VECTOR_BYTES // ITEMSIZE[working]
        whole = round_up(self.group, lanes if self.in_rows else max(lanes, STRIDED_LANES))
        return self._spread(whole, working)

    def width(self, working: str) -> int:
        """The length of a row of the scratch."""
        return self._spread(self.rows * self.pitch(working), working)

    def parts(self, working: str) -> list[int]:
        """The elements in each of `PARTS`."""
        work, lanes = self.work, VECTOR_BYTES // ITEMSIZE[working]
        lines = _carried(work)
        for name in STREAMS:
            x = work.arrays.get(name)
            steps = 0 if x is None or self._reaches(x, working) else self.buffered if x.step else 1
            # Going backward, `initial` stands in for the states of one step.
            lines[name] = work.levels(name) * max(steps, name == "states" and work.backward)
        sizes = {name: count * self.width(working) for name, count in lines.items()}
        # Room for every level of a row, or for a vector of channels along their steps or rows.
        length = 2 * work.order * max(self.buffered, self.rows)
        sizes["spare"] = max(2 * work.order * self.pitch(working), (length + lanes) * lanes)
        return [sizes[name] for name in PARTS]

    def worker_bytes(self, working: str) -> int:
        return ITEMSIZE[working] * sum(self.parts(working))

    def _reaches(self, x: ScanArray, working: str) -> bool:
        """Whether the steps are sure to use an array in place."""
        return x.dtype == working and not self.by_lane and (x.batch[-1] == 1 or not self.in_rows)

    def _spread(self, length: int, working: str) -> int:
        """A column of a buffer must not fall into a few of a cache's sets."""
        line = LINE_BYTES // ITEMSIZE[working]
        return length + line if self.buffered and length % (4 * line) == 0 else length


def tile(work: Pass, working: str, threads: int, budget: int | None) -> tuple[Tiling, int]:
    """The tiling, and its threads. Neither threads nor budget change a bit of the results."""
    threads = useful_threads(threads, work.values)
    work = _closest_inside(work)
    tiling = (
        _crossed(work, working, threads)
        or _transposed(work, working, threads)
        or _in_place(work, working, threads)
        or _in_rows(work, working, threads)
    )
    if budget is not None:
        least = VECTOR_BYTES // ITEMSIZE[working]
        while tiling.worker_bytes(working) > budget and tiling.buffered > 1:
            tiling = tiling._replace(buffered=tiling.buffered // 2)
        while tiling.worker_bytes(working) > budget and tiling.rows > 1:
            tiling = tiling._replace(rows=tiling.rows // 2)
        while tiling.worker_bytes(working) > budget and tiling.group > least:
            tiling = tiling._replace(group=ceil_div(tiling.group, 2 * least) * least)
        threads = max(1, min(threads, budget // tiling.worker_bytes(working)))
    return tiling, min(threads, tiling.tasks)


def useful_threads(threads: int, values: int) -> int:
    """How many of them repay their start, in a pass through that many `values`."""
    return max(1, min(threads, values // _VALUES_PER_THREAD))


def _carried(work: Pass) -> dict[str, int]:
    """The elements of scratch that a channel keeps from tile to tile. Its sums are float64."""
    sums = max(work.levels("total"), work.levels("epsilon") if work.backward else 0)
    return {"sums": 2 * sums, "state": work.order, "epsilon": work.levels("epsilon")}


def _closest_inside(work: Pass) -> Pass:
    """With that axis of channels last which leaves the fewest arrays scattered over the cache."""
    axes = [axis for axis, length in enumerate(work.batch[:-1]) if length >= _NARROW]
    return work.inside(min([AXES - 1, *axes], key=lambda axis: len(work.scattered(axis))))


def _crossed(work: Pass, working: str, threads: int) -> Tiling | None:
    """Where some array lies along another axis of channels. A task takes a block of both axes."""
    size, near = ITEMSIZE[working], range(1, 2 * work.order + 1)
    found = (axis for x in work.scattered(-1) for axis in range(AXES) if x.batch[axis] in near)
    axis = next((axis for axis in found if work.batch[axis] >= _NARROW // 2), None)
    if axis is None or work.batch[-1] < _NARROW:
        return None
    work = work.inside(axis).inside(AXES - 2)
    *planes, outer, inner = work.batch
    lanes, carried = VECTOR_BYTES // size, sum(_carried(work).values())
    values = _block_values(work, working, threads, 4 * _BLOCK_BYTES, carried)
    most = min(max(values // min(outer, _DEEPEST), lanes), _MAX_GROUP)
    group = equal_part(inner, ceil_div(inner, most), lanes)
    bands = ceil_div(threads, math.prod(planes) * ceil_div(inner, group))
    rows = max(ceil_div(outer, max(bands, ceil_div(outer, _DEEPEST))), _NARROW // 2)
    depth = min(work.steps, max(1, values // (4 * rows * group)))
    return Tiling(work, _rows_for(work, working), group, 4, depth, rows=rows)


def _transposed(work: Pass, working: str, threads: int) -> Tiling | None:
    """Where some arrays lie along time and others across it, if that calls for tiles of its own.

    A tile is then a block of a transposition. Each array should give it long runs of memory, and
    each cache line should be finished while it is in the cache.
    """
    along, size, inner = work.along_time(), ITEMSIZE[working], work.batch[-1]
    if all(along) or not any(along) or work.steps < _SHORT_STEPS or inner < _NARROW:
        return None
    across = 2 * sum(along) <= len(along)
    if all(x.dtype == working for x in work.moving()):
        if work.semiring == "log":
            return None
        if work.order == 1:
            if inner < _FEW and (found := _few_transposed(work, size)):
                return found
            cached = size * work.values <= CACHED_BYTES * (1 if across else 4)
            # Steps wait for the lines that they read, but not for those that they write.
            read = not all(work.having(states=None).along_time()) or work.backward
            hidden = not read and not across and inner > _DEEPEST
            if cached or hidden or along.count(False) * work.steps <= FOLLOWED_STREAMS:
                return None
    values, lanes = _block_values(work, working, threads, _BLOCK_BYTES), VECTOR_BYTES // size
    depth = min(work.steps, _LONG_STEPS if across else _DEEPEST)
    most = min(max(values // depth, 2 * lanes), 2 * _MAX_GROUP)
    group = round_up(_share(work, threads, most), 2 * lanes)
    depth = min(work.steps, max(depth, min(values // group // _LONG_STEPS * _LONG_STEPS, _DEEPEST)))
    return Tiling(work, _rows_for(work, working), group, 2 if group > _DEEPEST else 4, depth)


def _few_transposed(work: Pass, size: int) -> Tiling | None:
    """Few channels share the cache lines of some array, so one task takes them all."""
    inner, along = work.batch[-1], sum(work.along_time())
    # A second vector would be mostly idle, and in float64 a vector gains little.
    idle = _NARROW < inner < 3 * _NARROW // 2 or (size == 8 and inner <= 2 * _NARROW)
    if idle and along * inner <= FOLLOWED_STREAMS:
        return Tiling(work, "scalar", inner, _NARROW if inner < 3 * _NARROW // 2 else _NARROW // 2)
    return Tiling(work, "strided", inner, _DEEPEST) if size == 4 or along > 1 else None


def _block_values(work: Pass, working: str, threads: int, most: int, carried: int = 0) -> int:
    """The channels times steps of a transposed tile, each with `carried` values besides buffers.

    Its scratch stays small beside the arrays, and within about `most` bytes.
    """
    size = ITEMSIZE[working]
    share = min(max(size * work.values // (32 * threads), _BLOCK_BYTES // 4), most)
    streams = ((name, x) for name, x in work.arrays.items() if name in STREAMS)
    levels = sum(work.levels(name) for name, x in streams if x.dtype != working or x.batch[-1] != 1)
    return share // (size * (carried + levels))


def _rows_for(work: Pass, working: str) -> str:
    return "prefetching" if work.values * ITEMSIZE[working] > CACHED_BYTES else "row"


def _in_place(work: Pass, working: str, threads: int) -> Tiling | None:
    """Steps that follow the arrays' strides, unless whole rows or transposed tiles are faster."""
    if any(x.dtype != working for x in work.moving()):
        return None
    inner, cheap = work.batch[-1], work.semiring != "log"
    # The two kinds of logarithm round differently, so this choice looks only at the shape.
    if not cheap and math.prod(work.batch) <= 2:
        return Tiling(work, "scalar", inner, 1 if inner > 1 else work.steps)
    idle = not cheap or inner * work.steps < _MAX_GROUP or all(work.along_time())
    # A summary writes nothing, and its arithmetic is worth gathering the segments into vectors.
    if inner < _NARROW and (idle or work.summarised >= 0):
        work = work.longest_inside()
    found = (_along_time if any(work.along_time()) else _across)(work, working, threads, cheap)
    return found._replace(lanes="wide") if found and not cheap else found


def _across(work: Pass, working: str, threads: int, cheap: bool) -> Tiling | None:
    """Where channels lie closer together than steps."""
    inner = work.batch[-1]
    if inner >= (_NARROW if work.order == 1 else 2 * _NARROW):
        # From order 3 on, gathering costs less than taking rows apart.
        group = round_up(_share(work, threads, _MAX_GROUP // 2), 2 * _NARROW)
        return Tiling(work, "strided", group, 2) if work.order > 2 else None
    if cheap and (work.order == 1 or 2 * inner < _NARROW):
        return Tiling(work, "scalar", inner, _NARROW)
    return Tiling(work, "strided", inner, _MAX_GROUP // 2)


def _along_time(work: Pass, working: str, threads: int, cheap: bool) -> Tiling | None:
    """Where, in some array, steps lie closer together than channels."""
    steps, everywhere = work.steps, all(work.along_time())
    if work.order > 1 and steps >= _LONG_STEPS and 2 * work.batch[-1] >= _NARROW:
        return None
    # Channels that share a cache line in some array stay together.
    least = _NARROW if everywhere else 2 * _NARROW
    group = _share(work, threads, min(max(least, _VALUES_PER_THREAD // steps), _MAX_GROUP))
    few = work.values < _FEW_VALUES and work.order == 1 and not work.backward
    if cheap and (few or 2 * group < _NARROW or steps < _SHORT_STEPS):
        return Tiling(work, "scalar", group, steps if group == 1 else 2 * _NARROW)
    if group < _NARROW:
        return Tiling(work, "strided", group, steps)
    if working == "float32" and everywhere and _crowds_the_cache(work, ITEMSIZE[working]):
        return None
    return Tiling(work, "strided", round_up(group, _NARROW), steps)


def _share(work: Pass, threads: int, most: int) -> int:
    """How much of the last axis a task takes, so that each thread has one."""
    inner = work.batch[-1]
    pieces = max(ceil_div(inner, most), ceil_div(threads * inner, math.prod(work.batch)))
    return ceil_div(inner, pieces)


def _crowds_the_cache(work: Pass, size: int) -> bool:
    """Whether the channels of several arrays all fall into one or two of a cache's sets."""
    strides = (size * x.batch[-1] for x in work.moving() if x.batch[-1])
    return work.steps >= _LONG_STEPS and sum(stride % HALF_A_PAGE == 0 for stride in strides) > 1


def _worth_parting(work: Pass, size: int, threads: int) -> bool:
    """From main memory, parts of a row within a page are read at a third of the whole's speed."""
    inner, light = work.batch[-1], work.semiring != "log" and work.order == 1 and not work.backward
    slowed = light and size * work.values > CACHED_BYTES and size * inner <= PAGE_BYTES
    return not slowed or threads * inner > 3 * math.prod(work.batch)


def _in_rows(work: Pass, working: str, threads: int) -> Tiling:
    size, channels, inner = ITEMSIZE[working], math.prod(work.batch), work.batch[-1]
    lanes, along = VECTOR_BYTES // size, work.along_time()
    # Short rows leave lanes idle, which costs less than gathering only in a long sweep.
    short = inner < (lanes if work.steps < 4 * lanes else lanes // 4)
    along_time = 2 * sum(along) > len(along) and channels > 1
    by_lane = (short and channels > inner) or (along_time and work.steps >= lanes)
    staged = by_lane or any(x.dtype != working or x.batch[-1] != 1 for x in work.moving())
    most = max(1, (_ROW_BYTES if staged else _TILE_BYTES) // (size * work.order))
    sharing = threads if staged or _worth_parting(work, size, threads) else 1
    group = lanes if by_lane else round_up(_share(work, sharing, most), lanes)
    depth = min(work.steps, max(1, _TILE_BYTES // (size * group * work.order)))
    # Wide rows hide the latency by themselves, and one at a time they are read in order.
    # From the caches, order matters less than carrying the state in registers.
    wide = _NARROW // 2 if size * work.values <= _BLOCK_BYTES else 1
    run = work.steps if group == lanes else _NARROW if group <= 2 * _NARROW else wide
    # Short rows with gaps between them, in most arrays, defeat the processor's own prefetching.
    gaps = [abs(x.step) > 2 * group for x in work.moving()]
    apart = 2 * sum(gaps) > len(gaps) and 2 * _NARROW < group < HALF_A_PAGE // size
    if apart and not staged and _rows_for(work, working) != "row":
        return Tiling(work, "prefetching", group, 2)
    return Tiling(work, "row", group, run, depth if staged else 0, by_lane)
