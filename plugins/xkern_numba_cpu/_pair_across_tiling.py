"""A cut of a matrix into the items of `_pair_across` or a task like it, and their jobs."""

from __future__ import annotations

import dataclasses
import itertools
from dataclasses import dataclass
from typing import Any, Self, TypeVar

from xkern_numba_cpu._pair_across_sides import LINE, Across
from xkern_numba_cpu._pair_across_tiles import HEIGHT
from xkern_numba_cpu._pair_call import X, Y
from xkern_numba_cpu._pair_items import Work, duration, job, per_shared_task
from xkern_numba_cpu._pair_marks import clearing_job
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import AVX512, INTEL_AVX512
from xkern_numba_cpu._tasks import Parameters, Task

# So few rows would not repay panels that have left the first-level cache.
THIN = 32
# The multiply-adds for each feature of a register tile that repay staging it, and if so crowded.
_STAGE_COST, _CROWDED_STAGE_COST = (192, 192) if INTEL_AVX512 else (48, 24) if AVX512 else (120, 96)
# It is small because each further tile packs Y again.
_SLACK = 0.1
# The elements that are prefetched ahead. A range of Y in place that is shorter than so many bytes
# ends before the processor has learnt to follow it, so there it is the next run that is prefetched.
_AHEAD, SHORT_BYTES = 64, 8 << 10
# With AVX-512 that is slower, but panels repay being prefetched so many features ahead.
_PANEL_AHEAD = 8
# Whether the points of the next run are prefetched for packing. Zen 3 gains nothing by it.
_FETCHES = INTEL_AVX512
JOINED_ALONE = 96 << 10
"""The most bytes of segments that the caller joins without other threads."""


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
    def later_roundings(self) -> int:
        """After its run, a term is rounded with each later run, and with each later segment."""
        return ceil_div(self.segment, self.run) + self.segments - 2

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
        short = min(self.columns, sides.j) * sides.itemsize <= SHORT_BYTES
        return self.run * sides.strides(Y)[1] if sides.distant and short else _AHEAD

    @property
    def fetching(self) -> int:
        """How many lines of the next run's points each register tile prefetches."""
        sides, columns = self.sides, min(self.columns, self.sides.j)
        tiles = self.rows // HEIGHT * (columns // sides.width)
        if not (_FETCHES and self.packed and tiles and 1 in sides.strides(Y)) or sides.i <= THIN:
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
        return [0, *itertools.accumulate(round_up(size, LINE) for size in sizes)]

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


def shared(tiling: _T, threads: int, slack: float = _SLACK) -> _T:
    """Cut further where that shortens the longest thread's work."""
    if threads == 1 or tiling.items >= 16 * threads:
        return tiling
    factors = [1 << n for n in range(threads.bit_length() + 3)]
    finer = (tiling.cut(tiling.tiles * a, tiling.ranges * b) for a in factors for b in factors)
    return min(finer, key=lambda z: duration(z.items, z.item_cost, threads, slack))
