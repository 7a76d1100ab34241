"""Plans `_pair_across`. The length of a run never depends on the number of threads."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_numba_cpu._pair_across import HEIGHT, STACK_BYTES, Call, worker
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import ARRAYS, RESULT, X, Y
from xkern_numba_cpu._pair_items import BRIEF_COST, BriefRun, duration, even, workers
from xkern_numba_cpu._pair_plan import STEP_COST, TASK_COST, keeps_scores
from xkern_numba_cpu._pair_problem import exchange, matrices_of
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import VECTOR_BYTES

_LINE = 64
_RUN = 256
# The most rows that meet a transposed Y where it lies.
_ROWS_IN_PLACE = 96
# What stays in the first-level cache, and in the second.
_NEAR_BYTES, _FAR_BYTES = 16 << 10, 192 << 10
# So few rows would not repay panels that have left the first-level cache.
_THIN = 32
# The rows of a tile whose sums are read again by each run.
_ROWS = 768
# Features a multiple of this far apart fall into at most four sets of the first-level cache.
_CROWDING_BYTES = 1024
# The multiply-adds for each feature of a register tile that repay staging it, and if so crowded.
_STAGE_COST, _CROWDED_STAGE_COST = 156, 96
# Of jumping to the next feature in a range of a transposed Y. It keeps the threads' ranges long.
_STREAM_COST = 200
# Of starting a row of the result afresh in each range.
_ROW_COST = 200
# Of packing a vector that need not be transposed.
_PACKING_COST = 5
# It is small because each further tile packs Y again.
_SLACK = 0.1


def suits(spec: Spec) -> bool:
    """Whether it is a matrix of dot products, with points and result in the working type.

    A symmetric one must be so light that its second triangle costs less than mirroring the first.
    """
    if spec.primitive != "pair_matrix" or spec.params["form"] != "dot" or not keeps_scores(spec):
        return False
    n, vectors = spec.sizes["i"], spec.sizes["k"] * ITEMSIZE[spec.working] / VECTOR_BYTES
    if spec.params.get("symmetric") and n > 48 and vectors > max(4, 2**18 / n**2):
        return False
    return all(z and z.dtype == spec.working for z in (*spec.operands[:2], *spec.results))


@dataclass(frozen=True)
class _Sides:
    """A call, with either of its sets of points as Y."""

    g: int
    i: int
    j: int
    k: int
    itemsize: int
    matrices: tuple[tuple[int, ...], ...]

    def strides(self, which: int) -> tuple[int, ...]:
        return self.matrices[which][3:]

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    def near_features(self, which: int) -> int:
        """How many features of transposed points lie within the first-level cache."""
        return _NEAR_BYTES // max(abs(self.strides(which)[1]) * self.itemsize, 1)

    def is_spread(self, which: int) -> bool:
        """Whether a short run of transposed points reaches beyond that."""
        return self.near_features(which) < min(self.k, _RUN // 4)

    @property
    def packed(self) -> bool:
        transposed = self.strides(Y)[0] == 1 or self.j == 1
        return not transposed or (self.is_spread(Y) and self.i > _ROWS_IN_PLACE)

    @property
    def direct(self) -> bool:
        return self.strides(RESULT)[1] == 1 or self.j == 1

    @property
    def brief(self) -> bool:
        return self.g * self.cost(self.i, self.j) < BRIEF_COST

    def cost(self, rows: int, columns: int) -> int:
        vectors, (step, stride) = ceil_div(columns, self.lanes), self.strides(Y)
        # A lone vector waits for its sums.
        total = (rows + 1) * (vectors + 0.4 * (vectors % VECTORS == 1)) * (self.k + 6)
        if self.packed:
            total += (
                vectors
                * self.k
                * (_PACKING_COST + (0 if step == 1 else 1 if stride == 1 else self.lanes))
            )
        elif columns < self.j:
            total += _STREAM_COST * self.k
        if columns < self.j:
            total += rows * _ROW_COST
        if not self.direct:
            total += 2.5 * rows * columns
        if self.is_spread(X):
            # Each feature is a cache line of its own, which memory is slow to bring.
            distant = self.i * self.k * self.itemsize > 4 * _FAR_BYTES
            total += rows * self.k * (self.itemsize if distant else 0.25)
        return 200 + int(total)


def is_brief(spec: Spec) -> bool:
    """Whether the call `suits`, and is too short to share between threads."""
    return suits(spec) and _cheaper_sides(spec).brief


def _cheaper_sides(spec: Spec) -> _Sides:
    g, i, j, k = (spec.sizes[axis] for axis in "gijk")
    matrices, size = matrices_of(spec), ITEMSIZE[spec.working]
    given = _Sides(g, i, j, k, size, tuple(matrices))
    exchange(matrices, (RESULT,))
    return min(given, _Sides(g, j, i, k, size, tuple(matrices)), key=lambda z: z.cost(z.i, z.j))


@dataclass(frozen=True)
class _Tiling:
    sides: _Sides
    rows: int
    columns: int
    run: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.sides.i, self.rows)

    @property
    def ranges(self) -> int:
        return ceil_div(self.sides.j, self.columns)

    @property
    def items(self) -> int:
        return self.sides.g * self.tiles * self.ranges

    @property
    def item_cost(self) -> int:
        return self.sides.cost(self.rows, min(self.columns, self.sides.j))

    @property
    def staged(self) -> bool:
        """Whether the rows of a transposed X meet enough panels to repay copying them together."""
        sides, (step, stride) = self.sides, self.sides.strides(X)
        crowded = stride * sides.itemsize % _CROWDING_BYTES == 0
        work = HEIGHT * self.columns // sides.lanes
        repaid = work >= (_CROWDED_STAGE_COST if crowded else _STAGE_COST)
        return step == 1 and sides.is_spread(X) and repaid

    @property
    def buffers(self) -> list[int]:
        """The offset of each of a worker's buffers, and their end."""
        sides, line = self.sides, self.columns * self.sides.itemsize
        sizes = (
            self.run * line * sides.packed,
            (self.run * HEIGHT + sides.lanes) * sides.itemsize * self.staged,
            self.rows * line * (not sides.direct),
        )
        return [0, *itertools.accumulate(round_up(size, _LINE) for size in sizes)]

    def cut(self, tiles: int, ranges: int) -> _Tiling:
        rows = min(equal_part(self.sides.i, tiles, HEIGHT), self.rows)
        columns = min(equal_part(self.sides.j, ranges, self.sides.width), self.columns)
        return dataclasses.replace(self, rows=rows, columns=columns)


def _largest(sides: _Sides, budget: float) -> _Tiling:
    """The largest items that suit the caches and the budget."""
    i, j, k, width = sides.i, sides.j, sides.k, sides.width
    cache = _NEAR_BYTES if sides.brief or i <= _THIN else _FAR_BYTES
    room = min(cache, budget / 4) / sides.itemsize
    if sides.packed:
        length = min(even(k, min(_RUN, room / width), 4), k)
        columns = even(j, room / length, width)
    else:
        # Memory serves few streams best, but arithmetic needs longer runs.
        streams = 8 if i <= 2 else 16 if i <= 2 * HEIGHT else 32
        length = even(k, min(max(sides.near_features(Y), streams, math.isqrt(k) // 8), _RUN), 1)
        # The first-level cache holds the sums between runs, or else all of a short Y.
        columns = even(j, _NEAR_BYTES / sides.itemsize / min(i, k, 4), width)
    rows = i if k == length else min(even(i, _ROWS, HEIGHT), i)
    if not sides.direct:
        columns = min(even(j, max(room / i, 2 * width), width), columns)
        rows = min(even(i, room / columns, 2 * HEIGHT), rows)
    tiling = _Tiling(sides, rows, columns, length)
    # Ctrl-C is heard between items.
    tiling = tiling.cut(tiling.tiles * ceil_div(tiling.item_cost, STEP_COST), tiling.ranges)
    return tiling.cut(tiling.tiles, tiling.ranges * ceil_div(tiling.item_cost, STEP_COST))


def _shared(tiling: _Tiling, threads: int) -> _Tiling:
    """Cut further where that shortens the longest thread's work."""
    if threads == 1 or tiling.items >= 16 * threads:
        return tiling
    factors = [1 << n for n in range(threads.bit_length() + 3)]
    finer = (tiling.cut(tiling.tiles * a, tiling.ranges * b) for a in factors for b in factors)
    return min(finer, key=lambda z: duration(z.items, z.item_cost, threads, _SLACK))


def plan(spec: Spec) -> Plan | None:
    """None unless the call `suits`, fits the budget and keeps the error bound."""
    if not suits(spec):
        return None
    budget, sides = math.inf if spec.max_memory is None else spec.max_memory, _cheaper_sides(spec)
    brief, tiling = sides.brief, _largest(sides, budget)
    # A term is rounded within its run and then with each later run. The bound allows 16√k times.
    roundings = tiling.run + ceil_div(sides.k, tiling.run) - 1
    if tiling.buffers[-1] > budget or roundings > 16 * math.sqrt(sides.k):
        return None
    tiling = tiling if brief else _shared(tiling, spec.threads)
    items, per_task, own = tiling.items, ceil_div(TASK_COST, tiling.item_cost), tiling.buffers[-1]
    threads, own = workers(spec, 1 if brief else items // per_task, own, budget, STACK_BYTES)
    task, tasks = worker(getattr(np, spec.working)), ceil_div(items, per_task)
    record = Call.bind(
        **{x: getattr(sides, x) for x in ("matrices", "i", "j", "k", "packed", "direct")},
        **{x: getattr(tiling, x) for x in ("run", "rows", "tiles", "columns", "ranges", "staged")},
        items=items,
        items_per_task=per_task,
        buffers=tiling.buffers[:-1],
        worker_bytes=own,
    )
    zeros = (0,) * (ARRAYS - len(spec.operands))

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        run(task, record(scratch, stream, *addresses, *zeros), tasks, threads)

    description = (
        f"products across {'packed points' if sides.packed else 'points in place'} in "
        f"{spec.working}{', with staged rows' * tiling.staged}, "
        f"{items} tiles of up to {tiling.rows} × {min(tiling.columns, sides.j)} "
        f"on {threads} thread{'s' * (threads > 1)}"
    )
    blank = record(*[0] * (ARRAYS + 3))
    return Plan(BriefRun(task, tasks, blank) if brief else launch, threads * own, description)
