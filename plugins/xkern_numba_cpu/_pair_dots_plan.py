"""Plans `_pair_dots`. The runs and segments never depend on the number of threads."""

from __future__ import annotations

import dataclasses
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_numba_cpu._pair_call import RESULT
from xkern_numba_cpu._pair_dots import GROUP, STACK_BYTES, Call, height, worker
from xkern_numba_cpu._pair_items import (
    PAIRED_COST,
    Work,
    duration,
    even,
    job,
    merging_jobs,
    per_shared_task,
    threads_for,
    workers,
)
from xkern_numba_cpu._pair_plan import STEP_COST, TASK_COST, is_sharp
from xkern_numba_cpu._pair_problem import exchange, matrices_of
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import VECTOR_BYTES

_LINE = 64
# The terms that a lane takes in a row. The bound of a distance has less room for their rounding.
_PRODUCTS, _SQUARES = 96, 64
# Where runs are float64 themselves, their sum rounds too. A segment of distances has this many.
_MOST_RUNS = 1024
_CHUNK_BYTES = 224 << 10
_STORED_BYTES = 4 << 20
# Of so many bytes, a core's own cache keeps a good part.
_CACHED = 2 << 20
_COLUMNS = 512
_ITEMS_WANTED = 32
# A segment has this many for each row of a tile, so that storing its sums costs little.
_FEATURES_PER_ROW = 64
# Fewer do if both sides are copied, because any other cut would copy one of them again.
_COPIED_PER_ROW = 8
# A copy of X is aligned, and falls evenly into the caches. An item this large repays it.
_ROWS_FOR_A_COPY, _COLUMNS_FOR_A_COPY = 24, 64
# Of gathering or converting a vector.
_COPY_COST = 12
# Of a vector that meets one point. Reading bounds it.
_READING_COST = 3 * VECTOR_BYTES // 16


@dataclass(frozen=True)
class _Tiling:
    """X is the side with fewer points."""

    g: int
    i: int
    j: int
    k: int
    itemsize: int
    dot: bool
    in_place: tuple[bool, ...]
    rows: int
    columns: int
    run: int
    chunk: int
    segment: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.i, self.rows)

    @property
    def ranges(self) -> int:
        return ceil_div(self.j, self.columns)

    @property
    def segments(self) -> int:
        return ceil_div(self.k, self.segment)

    @property
    def items(self) -> int:
        return self.g * self.tiles * self.ranges * self.segments

    @property
    def item_cost(self) -> int:
        vectors = min(self.segment, self.k) * self.itemsize // VECTOR_BYTES + 4
        read = min(self.columns, self.j + 1) if self.dot and self.i == 1 else self.columns
        per_vector = min((self.rows + 3) * (self.columns + 4), _READING_COST * self.rows * read)
        return 500 + per_vector * vectors

    @property
    def copying_cost(self) -> int:
        """Of an item's points that cannot be read in place."""
        points = self.rows * (not self.in_place[0]) + self.columns * (not self.in_place[1])
        return _COPY_COST * points * min(self.segment, self.k) * self.itemsize // VECTOR_BYTES

    @property
    def copied(self) -> tuple[bool, bool]:
        repaid = self.rows >= _ROWS_FOR_A_COPY and self.columns >= _COLUMNS_FOR_A_COPY
        return not self.in_place[0] or repaid, not self.in_place[1]

    @property
    def chunk_pitch(self) -> int:
        return (ceil_div(self.chunk * self.itemsize, _LINE) | 1) * _LINE // self.itemsize

    @property
    def buffers(self) -> list[int]:
        """The offset of each of a worker's buffers, and their end."""
        lines = self.rows * self.copied[0], GROUP * self.copied[1], not self.dot
        sums = round_up(8 * self.rows * self.columns, _LINE) * (self.segments == 1)
        sizes = (n * self.chunk_pitch * self.itemsize for n in lines)
        return [0, *itertools.accumulate((sums, *sizes))]

    @property
    def segment_bytes(self) -> int:
        return 8 * self.g * self.i * round_up(self.j, GROUP)

    @property
    def stored_bytes(self) -> int:
        return self.segments * self.segment_bytes * (self.segments > 1)

    def cut(self, tiles: int, ranges: int) -> _Tiling:
        rows = min(equal_part(self.i, tiles, height(self.dot)), self.rows)
        return dataclasses.replace(self, rows=rows, columns=equal_part(self.j, ranges, GROUP))


def _largest(spec: Spec, exchanged: bool, budget: float) -> _Tiling:
    """The largest items that suit the caches and the budget. Few of them are cut into segments."""
    (g, k), (i, j) = (spec.sizes[x] for x in "gk"), sorted(spec.sizes[x] for x in "ij")
    size, dot = ITEMSIZE[spec.working], spec.params["form"] == "dot"
    sides = spec.operands[1::-1] if exchanged else spec.operands[:2]
    in_place = tuple(bool(z and z.dtype == spec.working and z.strides[-1] == 1) for z in sides)
    # The rounding of 4√k squares would take up the whole bound.
    terms = _PRODUCTS if dot else min(_SQUARES, 3 * math.isqrt(k))
    length = even(k, terms * VECTOR_BYTES // size, _LINE // size)
    room = min(_CHUNK_BYTES, budget / 4)
    rows = min(even(i, room / (length * size), height(dot)), i)
    chunk = min(max(int(room / ((rows + GROUP) * length * size)), 1) * length, round_up(k, length))
    columns = even(j, min(_COLUMNS, room / (8 * rows)), GROUP)
    whole = _Tiling(g, i, j, k, size, dot, in_place, rows, columns, length, chunk, k)
    # Narrower ranges share the work at no cost while they are much wider than a tile.
    shares = whole.items * max(columns // (3 * max(rows, GROUP)), 1)
    segments = min(
        _ITEMS_WANTED // shares,
        2 * (whole.item_cost // (3 * TASK_COST)),
        k // (_FEATURES_PER_ROW * rows) if any(in_place) else k // (_COPIED_PER_ROW * rows) & -2,
        int(min(_STORED_BYTES, budget / 4)) // whole.segment_bytes,
    )
    fewest = 1 if dot or size < 8 else ceil_div(k, _MOST_RUNS * length)
    tiling = dataclasses.replace(whole, segment=equal_part(k, max(segments, fewest), length))
    # Ctrl-C is heard between items.
    return tiling.cut(tiling.tiles, tiling.ranges * ceil_div(tiling.item_cost, STEP_COST))


def _shared(tiling: _Tiling, threads: int) -> _Tiling:
    """Cut further where that shortens the longest thread's work."""
    if threads == 1 or tiling.items >= 16 * threads:
        return tiling
    tiles = tiling.tiles, round_up(tiling.tiles, 2), 2 * tiling.tiles, 4 * tiling.tiles
    ranges = (tiling.ranges << n for n in range(threads.bit_length() + 2))
    finer = itertools.starmap(tiling.cut, itertools.product(tiles, ranges))
    return min(finer, key=lambda z: duration(z.items, z.item_cost + z.copying_cost, threads))


def _for_the_stack(tiling: _Tiling) -> _Tiling:
    """Narrower items, if they then need no scratch."""
    most = min(STACK_BYTES / (8 * tiling.rows + _LINE), _COLUMNS_FOR_A_COPY - 1, tiling.columns)
    narrow = dataclasses.replace(tiling, columns=even(tiling.j, most, GROUP))
    return narrow if narrow.buffers[-1] <= STACK_BYTES else tiling


def _fields(spec: Spec, tiling: _Tiling, exchanged: bool) -> dict[str, Any]:
    matrices, itemsizes = matrices_of(spec), [z and ITEMSIZE[z.dtype] for z in spec.operands[:2]]
    if exchanged:
        exchange(matrices, (RESULT,))
        itemsizes.reverse()
    names = "i", "j", "k", "rows", "tiles", "columns", "ranges", "segment", "segments", "run"
    return {
        **{name: getattr(tiling, name) for name in (*names, "chunk", "chunk_pitch", "copied")},
        "matrices": matrices,
        "itemsizes": itemsizes,
        "buffers": tiling.buffers[:-1],
        "symmetric": spec.params.get("symmetric", False),
        "sharp": is_sharp(spec),
        "sums_pitch": round_up(tiling.j, GROUP) if tiling.stored_bytes else tiling.columns,
    }


def plan(spec: Spec) -> Plan | None:
    """Plan a `pair_matrix` that keeps its scores. None if it does not fit the budget."""
    budget = math.inf if spec.max_memory is None else spec.max_memory
    exchanged = spec.sizes["i"] > spec.sizes["j"]
    tiling = _largest(spec, exchanged, budget)
    if tiling.buffers[-1] + tiling.stored_bytes > budget:
        return None
    cost = tiling.items * tiling.item_cost
    threads = threads_for(spec, cost)
    brief = cost < PAIRED_COST and tiling.segments == 1
    tiling = _for_the_stack(tiling) if brief else _shared(tiling, threads)
    items, room = tiling.items, budget - tiling.stored_bytes
    threads, own = workers(spec, min(threads, items), tiling.buffers[-1], room, STACK_BYTES)
    fields = _fields(spec, tiling, exchanged) | {"worker_bytes": own, "stored_at": threads * own}
    task = worker(getattr(np, spec.working), tiling.dot)
    # With one task each, threads mostly find their points where they left them in the last call.
    cached = tiling.i == 1 and tiling.g * tiling.j * tiling.k * tiling.itemsize <= threads * _CACHED
    each = ceil_div(items, threads) if cached else per_shared_task(tiling.item_cost, items, threads)
    jobs = [job(task, Call, fields, items, each, False)]
    jobs += merging_jobs(task, Call, fields, items, tiling.rows * tiling.columns)
    description = (
        f"{'products' if tiling.dot else 'differences'} along the features in {spec.working}, "
        f"{items} tiles of up to {tiling.rows} × {min(tiling.columns, tiling.j)} × "
        f"{min(tiling.segment, tiling.k)} on {threads} thread{'s' * (threads > 1)}"
    )
    return Work(jobs, cost, threads, threads * own + tiling.stored_bytes, description).plan()
