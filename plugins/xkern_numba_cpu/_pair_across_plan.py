"""Plans `_pair_across`. The runs and segments never depend on the number of threads."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import numpy as np

from xkern.plugin import Plan, Spec
from xkern_numba_cpu._pair_across import STACK_BYTES, Call, worker
from xkern_numba_cpu._pair_across_sharing import (
    JOINED_ALONE,
    USUAL_THREADS,
    best_cut,
    is_cut_finely,
)
from xkern_numba_cpu._pair_across_tiles import FEW_SUMS, HEIGHT
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import RESULT, X, Y
from xkern_numba_cpu._pair_items import (
    PAIRED_COST,
    SHARE_COST,
    Work,
    duration,
    even,
    job,
    per_shared_task,
    threads_for,
    workers,
)
from xkern_numba_cpu._pair_marks import clearing_job
from xkern_numba_cpu._pair_plan import STEP_COST
from xkern_numba_cpu._pair_sides import DISTANT_BYTES, READING_COST, Sides, suits
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import AMX, AVX512, INTEL_AVX512
from xkern_numba_cpu._tasks import Parameters, Task
from xkern_numba_cpu._transposes import MOST_ZIPPED

_LINE = 64
_RUN = 256
# The features of light points in place that are read side by side.
_LIGHT_RUN = 128 if INTEL_AVX512 else 64
# The most rows that meet a transposed Y where it lies. Unless the features are enough for
# segments, it is these in float32 and in float64.
_ROWS_IN_PLACE, _ROWS_IF_SHORT = 96 if AVX512 else 64, {4: 48, 8: 32}
# What stays in the first-level cache, and in the second.
_NEAR_BYTES, _FAR_BYTES = 16 << 10, (512 if AVX512 else 192) << 10
# Processors with AMX have 2 MiB of it, and so room for more panels.
_PANELS_BYTES = 768 << 10 if AMX else _FAR_BYTES
# So few rows would not repay panels that have left the first-level cache.
_THIN = 32
# The rows of a tile whose sums are read again by each run.
_ROWS = 768
# Features a multiple of this far apart fall into at most four sets of the first-level cache, each
# of so many lines.
_CROWDING_BYTES, _WAYS = 1024, 8
# The multiply-adds for each feature of a register tile that repay staging it, and if so crowded.
_STAGE_COST, _CROWDED_STAGE_COST = (192, 192) if INTEL_AVX512 else (48, 24) if AVX512 else (120, 96)
# Of jumping to the next feature in a range of a transposed Y. It keeps the threads' ranges long.
_STREAM_COST = 200
# Of starting a row of the result afresh in each range.
_ROW_COST = 200
# Of packing a vector that need not be transposed.
_PACKING_COST = 5
# It is small because each further tile packs Y again.
_SLACK = 0.1
# The elements that are prefetched ahead. A range of Y in place that is shorter than so many bytes
# ends before the processor has learnt to follow it, so there it is the next run that is prefetched.
_AHEAD, _SHORT_BYTES = 64, 8 << 10
# With AVX-512 that is slower, but panels repay being prefetched so many features ahead.
_PANEL_AHEAD = 8
# Whether the points of the next run are prefetched for packing. Zen 3 gains nothing by it.
_FETCHES = INTEL_AVX512
# Points are shared out at little cost in tiles and in ranges this large, or in long ranges.
_SHARED_ROWS, _SHARED_COLUMNS, _ITEMS_WANTED = 96, 64, 32
# With more than so many points on each side, a call may be planned for the `USUAL_THREADS`.
_FEW = 16
# With Intel's AVX-512, tiles of so many rows read a transposed Y in place, if the caches hold it.
_ROWS_UNPACKED = 256 if INTEL_AVX512 else 0
# Up to so many bytes of points, many cores mostly find them in their own caches.
_CACHED_BYTES = 12 << 20
# The fewest features that repay storing a segment's sums, for each row up to `_SEGMENT_ROWS`.
_SEGMENT, _SEGMENT_ROWS = 128, 4
# Beside so many that costs next to nothing, while tiles and ranges would read points again.
_LONG_SEGMENT = 2048
_STORED_BYTES = 4 << 20


class Across(Sides):
    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def units(self) -> tuple[int, int]:
        """The rows and the columns of items are multiples of these."""
        return HEIGHT, self.width

    def near_features(self, which: int) -> int:
        """How many features of transposed points lie within the first-level cache."""
        return _NEAR_BYTES // max(abs(self.strides(which)[1]) * self.itemsize, 1)

    def is_spread(self, which: int) -> bool:
        """Whether a short run of transposed points reaches beyond that."""
        return self.near_features(which) < min(self.k, _RUN // 4)

    def is_crowded(self, which: int) -> bool:
        return self.strides(which)[1] * self.itemsize % _CROWDING_BYTES == 0

    def is_light(self, which: int) -> bool:
        """Whether the second-level cache serves transposed points as fast as a copy of them."""
        crowded = self.is_crowded(which) and self.k > _WAYS
        return self.size <= 2 * _FAR_BYTES and not crowded

    def repays_a_copy(self, which: int) -> bool:
        return self.is_spread(which) and not self.is_light(which)

    @property
    def interleaved(self) -> bool:
        sums = (1 << (self.i - 1).bit_length()) * ceil_div(self.j % self.width, self.lanes)
        return 0 < sums <= FEW_SUMS

    @property
    def rows_in_place(self) -> int:
        short = self.k < 2 * _SEGMENT * _SEGMENT_ROWS
        return _ROWS_IF_SHORT[self.itemsize] if short else _ROWS_IN_PLACE

    @property
    def packed(self) -> bool:
        transposed = self.strides(Y)[0] == 1 or self.j == 1
        return not transposed or (self.repays_a_copy(Y) and self.i > self.rows_in_place)

    @property
    def cached(self) -> bool:
        return self.size <= _CACHED_BYTES

    @property
    def rows_unpacked(self) -> int:
        """The most rows of a tile that would not repay the packing of Y, though all rows would."""
        readable = self.packed and self.strides(Y)[0] == 1 and not self.is_crowded(Y)
        return _ROWS_UNPACKED * (self.cached and readable)

    @property
    def direct(self) -> bool:
        return self.strides(RESULT)[1] == 1 or self.j == 1

    @property
    def distant(self) -> bool:
        return not self.packed and self.g * self.j * self.k * self.itemsize > DISTANT_BYTES

    @property
    def pitch(self) -> int:
        """Of the stored sums of a segment."""
        return round_up(self.j, _LINE // self.itemsize)

    @property
    def segment_bytes(self) -> int:
        return self.g * self.i * self.pitch * self.itemsize

    @property
    def whole_cost(self) -> int:
        return self.g * self.cost(self.i, self.j, self.k)

    def cost(self, rows: int, columns: int, k: int) -> int:
        vectors, (step, stride) = ceil_div(columns, self.lanes), self.strides(Y)
        # A lone vector waits for its sums.
        per_vector = max(rows + 1, READING_COST * self.distant, 3)
        total = per_vector * (vectors + 0.4 * (vectors % VECTORS == 1)) * (k + 6)
        if self.packed:
            moving = 0 if step == 1 else 1 if stride == 1 else self.lanes
            total += vectors * k * (_PACKING_COST + moving)
        elif columns < self.j:
            total += _STREAM_COST * k
        if columns < self.j:
            total += rows * _ROW_COST
        if not self.direct:
            total += (1 if rows <= MOST_ZIPPED and columns >= self.lanes else 2) * rows * columns
        size = self.i * self.k * self.itemsize
        if self.is_spread(X) and size > 2 * DISTANT_BYTES:
            # Each feature is a cache line of its own, which memory is slow to bring.
            total += rows * k * (2 if INTEL_AVX512 and self.cached else self.itemsize)
        elif size > DISTANT_BYTES and self.strides(X)[0] == 1:
            total += rows * k * READING_COST / self.lanes
        elif self.is_spread(X):
            total += rows * k / 4
        return 200 + int(total)


def cheaper_sides(spec: Spec) -> Across:
    return min(Across.both(spec), key=lambda z: z.whole_cost)


@dataclass(frozen=True)
class Tiling:
    sides: Across
    rows: int
    columns: int
    run: int
    segment: int
    private: bool = False
    """Whether an item's sums lie in its worker's buffer until their last run."""
    unpacked: bool = False
    """Whether Y is read in place, in the runs that were meant for packing it."""
    keeping: bool = False
    """Whether workers keep their ranges of Y, with a task that heeds `_pair_marks`."""

    @property
    def packed(self) -> bool:
        return self.sides.packed and not self.unpacked

    @property
    def segments(self) -> int:
        return ceil_div(self.sides.k, self.segment)

    @property
    def stored_bytes(self) -> int:
        return self.segments * self.sides.segment_bytes * (self.segments > 1)

    @property
    def ahead(self) -> int:
        sides = self.sides
        if self.unpacked:
            return _PANEL_AHEAD * sides.strides(Y)[1]
        if not sides.packed and sides.is_light(Y):
            return 0
        if AVX512:
            return _PANEL_AHEAD * sides.width if sides.packed else _AHEAD
        short = min(self.columns, sides.j) * sides.itemsize <= _SHORT_BYTES
        return self.run * sides.strides(Y)[1] if sides.distant and short else _AHEAD

    @property
    def fetching(self) -> int:
        """How many lines of the next run's points each register tile prefetches."""
        sides, columns = self.sides, min(self.columns, self.sides.j)
        tiles = self.rows // HEIGHT * (columns // sides.width)
        if not (_FETCHES and self.packed and tiles and 1 in sides.strides(Y)) or sides.i <= _THIN:
            return 0
        return ceil_div(self.run if sides.strides(Y)[0] == 1 else columns, tiles)

    @property
    def tiles(self) -> int:
        return ceil_div(self.sides.i, self.rows)

    @property
    def ranges(self) -> int:
        return ceil_div(self.sides.j, self.columns)

    @property
    def items(self) -> int:
        return self.sides.g * self.tiles * self.ranges * self.segments

    @property
    def item_cost(self) -> int:
        return self.sides.cost(self.rows, min(self.columns, self.sides.j), self.segment)

    @property
    def staged(self) -> bool:
        """Whether the rows of a transposed X meet enough panels to repay copying them together."""
        sides = self.sides
        work = HEIGHT * self.columns // sides.lanes
        repaid = work >= (_CROWDED_STAGE_COST if sides.is_crowded(X) else _STAGE_COST)
        return sides.strides(X)[0] == 1 and sides.repays_a_copy(X) and repaid

    @property
    def buffers(self) -> list[int]:
        """The offset of each of a worker's buffers, and their end."""
        sides, line = self.sides, self.columns * self.sides.itemsize
        sizes = (
            self.run * round_up(self.columns, sides.width) * sides.itemsize * self.packed,
            (self.run * HEIGHT + sides.lanes) * sides.itemsize * self.staged,
            self.rows * line * (self.private or not sides.direct),
        )
        return [0, *itertools.accumulate(round_up(size, _LINE) for size in sizes)]

    def cut(self, tiles: int, ranges: int) -> Self:
        down, across = self.sides.units
        rows = min(equal_part(self.sides.i, tiles, down), self.rows)
        columns = min(equal_part(self.sides.j, ranges, across), self.columns)
        return dataclasses.replace(self, rows=rows, columns=columns)

    def work(
        self, name: str, task: Task, call: Parameters, more: dict[str, Any], threads: int, own: int
    ) -> Work:
        """`more` has the fields of `call` that only this task has, and `own` is from `workers`."""
        sides, columns = self.sides, min(self.columns, self.sides.j)
        names = "run", "rows", "tiles", "columns", "ranges", "segment", "segments"
        fields = {
            **{x: getattr(sides, x) for x in ("matrices", "i", "j", "k")},
            **{x: getattr(self, x) for x in names},
            "buffers": self.buffers[:-1],
            "worker_bytes": own,
            "stored_at": threads * own,
            "sums_pitch": sides.pitch,
            **more,
        }
        each = per_shared_task(self.item_cost, self.items, threads)
        jobs = [clearing_job(task, call, fields, threads)] if self.keeping else []
        jobs.append(job(task, call, fields, self.items, each, False))
        if self.segments > 1:
            # Joining segments reads no points, so it may have as many tiles as the threads need.
            fine = self.cut(ceil_div(threads, sides.g * self.ranges), self.ranges)
            items = fine.items // self.segments
            each = items if self.stored_bytes <= JOINED_ALONE else ceil_div(items, 2 * threads)
            fields |= {"rows": fine.rows, "tiles": fine.tiles}
            jobs.append(job(task, call, fields, items, each, True))
        description = (
            f"{name}, {self.items} tiles of up to {self.rows} × {columns} × {self.segment} "
            f"on {threads} thread{'s' * (threads > 1)}"
        )
        return Work(jobs, sides.whole_cost, threads, threads * own + self.stored_bytes, description)


_T = TypeVar("_T", bound=Tiling)


def _storable_segments(sides: Across, budget: float) -> int:
    return int(min(_STORED_BYTES, budget / 4)) // sides.segment_bytes


def segment_counts(sides: Across, budget: float) -> list[int]:
    """Those among which a plan for the `USUAL_THREADS` chooses."""
    most = min(sides.k // _SEGMENT, _storable_segments(sides, budget), USUAL_THREADS)
    return [1 << n for n in range(max(most, 1).bit_length())]


def count_segments(sides: Across, budget: float) -> int:
    """Threads share the features of few points, and each then reads only its own part of them."""
    columns = _SHARED_COLUMNS if sides.packed else _SHORT_BYTES // sides.itemsize
    shares = sides.g * ceil_div(sides.i, _SHARED_ROWS) * ceil_div(sides.j, columns)
    most = min(
        max(_ITEMS_WANTED // shares, min(sides.k // _LONG_SEGMENT, _ITEMS_WANTED)),
        sides.whole_cost // SHARE_COST,
        sides.k // (_SEGMENT * min(sides.i, _SEGMENT_ROWS)),
        _storable_segments(sides, budget),
    )
    return 1 << max(most.bit_length() - 1, 0)


def _largest(sides: Across, budget: float, longest: int, segments: int = 0) -> Tiling:
    """The largest items that suit the caches and the budget, with runs up to the `longest`.

    If a number of `segments` is given, they are equal, and each has equal runs.
    """
    i, j, width = sides.i, sides.j, sides.width
    k = min(equal_part(sides.k, max(segments, 1), sides.lanes), sides.k)
    cache = _NEAR_BYTES if sides.whole_cost < PAIRED_COST or i <= _THIN else _PANELS_BYTES
    room = min(cache, budget / 4) / sides.itemsize
    if sides.packed:
        length = min(even(k, min(longest, room / width), 4), k)
        columns = even(j, room / length, width)
    else:
        # Memory serves few streams best, but arithmetic needs longer runs.
        streams = 8 if i <= 2 else 16 if i <= 2 * HEIGHT else 32
        if sides.is_light(Y):
            streams = _LIGHT_RUN
        elif AVX512 and not sides.is_crowded(Y):
            streams = 32
        length = even(k, min(max(sides.near_features(Y), streams, math.isqrt(k) // 8), longest), 1)
        # The first-level cache holds the sums between runs, or else all of a short Y.
        columns = even(j, _NEAR_BYTES / sides.itemsize / min(i, k, 4), width)
        if length == k and sides.is_light(Y):
            columns = round_up(j, width)
    rows = i if k == length else min(even(i, _ROWS, HEIGHT), i)
    if not sides.direct:
        columns = min(even(j, max(room / i, 2 * width), width), columns)
        rows = min(even(i, room / columns, 2 * HEIGHT), rows)
    segment = k if segments else min(equal_part(k, count_segments(sides, budget), length), k)
    tiling = Tiling(sides, rows, columns, min(length, segment), segment)
    # Ctrl-C is heard between items.
    tiling = tiling.cut(tiling.tiles * ceil_div(tiling.item_cost, STEP_COST), tiling.ranges)
    return tiling.cut(tiling.tiles, tiling.ranges * ceil_div(tiling.item_cost, STEP_COST))


def shared(tiling: _T, threads: int, slack: float = _SLACK) -> _T:
    """Cut further where that shortens the longest thread's work."""
    if threads == 1 or tiling.items >= 16 * threads:
        return tiling
    factors = [1 << n for n in range(threads.bit_length() + 3)]
    finer = (tiling.cut(tiling.tiles * a, tiling.ranges * b) for a in factors for b in factors)
    return min(finer, key=lambda z: duration(z.items, z.item_cost, threads, slack))


def _for_usual_threads(spec: Spec, budget: float) -> Tiling:
    """Of the largest items with either side in vectors and any segments, those that share best."""
    both = Across.both(spec)
    choices = (_largest(z, budget, _RUN, n) for z in both for n in segment_counts(z, budget))
    return min(choices, key=lambda z: best_cut(z, USUAL_THREADS, math.inf)[0])


def plan(spec: Spec) -> Plan | None:
    """None unless the call `suits`, fits the budget and keeps the error bound."""
    if not suits(spec):
        return None
    sides, budget = cheaper_sides(spec), _budget(spec)
    largest = _largest(sides, budget, _RUN)
    enough = min(sides.i, sides.j) > _FEW and 4 * sides.whole_cost >= USUAL_THREADS * SHARE_COST
    if enough and sides.cached and is_cut_finely(largest, USUAL_THREADS):
        largest = _for_usual_threads(spec, budget)
    found = _work(largest, spec, 16 * math.sqrt(sides.k))
    return found.plan() if found else None


def _budget(spec: Spec) -> float:
    return math.inf if spec.max_memory is None else spec.max_memory


def work(sides: Across, spec: Spec, most_roundings: int = 0) -> Work | None:
    """A term is rounded at most so often, or else as often as a matrix's bound allows."""
    longest = min(2 * most_roundings // 3 or _RUN, _RUN)
    largest = _largest(sides, _budget(spec), longest)
    return _work(largest, spec, most_roundings or 16 * math.sqrt(sides.k))


def _work(tiling: Tiling, spec: Spec, most_roundings: float) -> Work | None:
    # A term is rounded within its run, with each later run of its segment, and with each later
    # segment.
    roundings = tiling.run + ceil_div(tiling.segment, tiling.run) + tiling.segments - 2
    sides, room = tiling.sides, _budget(spec) - tiling.stored_bytes
    if tiling.buffers[-1] > room or roundings > most_roundings:
        return None
    threads = threads_for(spec, sides.whole_cost)
    if is_cut_finely(tiling, threads):
        _, tiling = best_cut(tiling, threads, room)
    else:
        tiling = shared(tiling, threads)
    threads, own = workers(spec, min(threads, tiling.items), tiling.buffers[-1], room, STACK_BYTES)
    layout = "offsets", "direct", "interleaved"
    fields = {x: getattr(sides, x) for x in layout}
    fields |= {x: getattr(tiling, x) for x in ("packed", "staged", "private", "fetching", "ahead")}
    fields["degree"] = spec.params["degree"]
    name = (
        f"products across {'packed points' if tiling.packed else 'points in place'} in "
        f"{spec.working}{', with staged rows' * tiling.staged}"
    )
    return tiling.work(name, worker(getattr(np, spec.working)), Call, fields, threads, own)
