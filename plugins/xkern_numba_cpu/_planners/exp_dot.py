"""Plans `exp_dot`: which method, which way round, and the tiles that fit the threads and budget.

The method, the chunks and the segments decide the order of the arithmetic. They depend on the
layouts and the budget, never on the number of threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, Layout, Plan, Spec
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._exp_dot_batches import batch_worker
from xkern_numba_cpu._exp_dot_call import LEFT, OUTER, RESULT, RIGHT, Call
from xkern_numba_cpu._exp_dot_direct import MAX_ACROSS, SWEEP_STEPS
from xkern_numba_cpu._exp_dot_exact import exact
from xkern_numba_cpu._exp_dot_stacks import stack_worker
from xkern_numba_cpu._exp_dot_tiles import STACK_BYTES, merger, worker
from xkern_numba_cpu._extended import MASKED, VANISHED
from xkern_numba_cpu._panels import strip_elements
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._product import MAX_CHUNK, ROWS, VECTORS
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import VECTOR_BYTES

# Costs are in multiply-adds of one vector, about a cycle each.
_PACK_COST = 25
_ITEM_COST = 400
_TASK_COST = 40_000
_EXACT_TERMS_PER_TASK = 2**18
# glibc reuses blocks below 32 MiB. A larger scratch is mapped and faulted in anew by every call.
_REUSED_BYTES = 31 << 20
_FAULT_COST = 200
# The most lines of a problem in a stack.
_STACK_LINES = 128
_WHOLE_PROBLEMS = {"batches": batch_worker, "stacks": stack_worker}


@dataclass(frozen=True)
class _Problem:
    """The call as the kernels see it, perhaps with i and j exchanged."""

    g: int
    i: int
    j: int
    k: int
    matrices: tuple[tuple[int, ...], ...]
    signs: tuple[int, ...]
    itemsize: int
    right_weights: bool

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def weighted(self) -> bool:
        """Whether the right matrix has weights that vary."""
        return any(self.matrices[RIGHT + 3][2:])

    @property
    def row_by_row(self) -> bool:
        """Whether to take the right exponentials anew for each row, rather than pack them."""
        short = self.i * self.k <= 24 and self.i <= 4 and self.k < 2 * self.lanes and self.j >= 256
        return self.i == 1 or (short and not self.weighted)

    @property
    def along_k(self) -> bool:
        """Whether the right matrix is best read along k."""
        line_stride, stride = max((m[3:5] for m in self.matrices[RIGHT::3][:2]), key=any)
        return line_stride == 0 or 0 < abs(stride) <= abs(line_stride)


def _orient(spec: Spec, itemsize: int) -> _Problem:
    """Put j, along which vectors run, on the result's contiguous axis unless that is too short."""
    g, i, j, k = (spec.sizes[axis] for axis in "gijk")
    layouts: list[Layout | None] = [*spec.operands, *spec.results]
    _, i_stride, j_stride = spec.results[0].strides
    short = min(i, j) < VECTOR_BYTES // itemsize
    swap = i > j if short else abs(i_stride) < abs(j_stride)
    order = (1, 0, 2, 4, 3, 5, RESULT) if swap else range(7)
    matrices: list[tuple[int, ...]] = []
    for slot in order:
        layout = layouts[slot]
        if layout is None:
            matrices.append((slot, 0, 0, 0, 0, 0))
            continue
        problem_stride, *strides = layout.strides
        if slot in (1, 4) or (swap and slot not in (0, 3)):
            strides.reverse()
        in_bytes = problem_stride * ITEMSIZE[layout.dtype]
        matrices.append((slot, CODES[layout.dtype], in_bytes, *strides, problem_stride))
    signs = (*(spec.params["signs"][slot] for slot in order[:3]), spec.params["sign"])
    sizes, weights = (j, i) if swap else (i, j), layouts[order[RIGHT + 3]]
    return _Problem(g, *sizes, k, tuple(matrices), signs, itemsize, weights is not None)


class _Tiling:
    """A method, with the number of tiles along i and j and the length of a chunk along k."""

    def __init__(
        self, problem: _Problem, method: str, chunk: int, row_tiles: int, column_tiles: int
    ) -> None:
        self.problem, self.method, self.chunk = problem, method, chunk
        self.row_tiles, self.column_tiles = row_tiles, column_tiles
        self.units = _units(method, problem.lanes)
        rows = equal_part(problem.i, row_tiles, self.units[0])
        columns = equal_part(problem.j, column_tiles, self.units[1])
        # The most rows and columns in a tile.
        self.shape = rows, round_up(min(columns, problem.j), problem.lanes)
        # A length along k that keeps a task short, and gives tasks where outputs are few.
        longest = 2**13 if problem.i * problem.j > 64 else 2**15
        self.segment = equal_part(problem.k, ceil_div(problem.k, longest), chunk)
        self.segments = ceil_div(problem.k, self.segment)
        self.items = problem.g * row_tiles * column_tiles * self.segments
        self.areas = self._areas()

    def _areas(self) -> tuple[int, int, int]:
        """The elements of a tile's sums, left factors and right factors."""
        (rows, pitch), lanes = self.shape, self.problem.lanes
        strip, line = strip_elements(self.chunk, lanes), 2 * round_up(self.chunk, lanes)
        if self.method == "outer":
            return 0, 2 * round_up(rows, lanes), 2 * pitch
        if self.method == "product":
            return 3 * rows * pitch, rows // lanes * strip, min(VECTORS, pitch // lanes) * strip
        if self.method == "sweeps":
            return 3 * pitch, line, strip + (2 + SWEEP_STEPS) * pitch
        return 3 * rows * pitch, rows * line, strip + 2 * pitch if self.method == "strips" else line

    def scratch_bytes(self, threads: int, stored: int) -> int:
        """The scratch for `threads` workers, with `stored` segments in progress if k is cut."""
        sums = self.areas[0] * (threads if self.segments == 1 else stored + 1)
        return (sums + threads * sum(self.areas[1:])) * self.problem.itemsize

    @property
    def item_cost(self) -> int:
        (rows, pitch), lanes = self.shape, self.problem.lanes
        steps, per_term = min(self.segment, self.problem.k), 1 if self.method == "product" else 4
        columns = min(pitch, self.problem.j) if self.method == "dots" else pitch
        work = (
            rows * columns * (per_term * steps + _PACK_COST) + _PACK_COST * (rows + columns) * steps
        )
        return _ITEM_COST + work // lanes


class _Batches(_Tiling):
    """Items of `count` whole problems."""

    def __init__(self, problem: _Problem, count: int) -> None:
        super().__init__(problem, "batches", problem.k, 1, 1)
        self.shape, self.items = (problem.i, count), ceil_div(problem.g, count)
        self.areas = 2 * count, 2 * problem.i * problem.k * count, 2 * problem.k * count

    @property
    def item_cost(self) -> int:
        problem = self.problem
        return _PACK_COST * problem.i * problem.j * (problem.k + 1) * self.shape[1] // problem.lanes


class _Stacks(_Tiling):
    """Items of `count` whole problems, whose sums make one line."""

    def __init__(self, problem: _Problem, count: int) -> None:
        super().__init__(problem, "stacks", problem.k, 1, 1)
        lanes = problem.lanes
        pitch = round_up(count * problem.j, lanes) + lanes
        self.shape, self.items = (count, pitch), ceil_div(problem.g, count)
        left = 2 * round_up(count * problem.k, lanes)
        self.areas = 2 * pitch, left, strip_elements(problem.k, lanes)

    @property
    def item_cost(self) -> int:
        problem = self.problem
        return _PACK_COST * self.shape[0] * ceil_div(problem.j, problem.lanes) * problem.k


def _units(method: str, lanes: int) -> tuple[int, int]:
    if method == "product":
        return max(ROWS, lanes), VECTORS * lanes
    return 1, 1 if method == "dots" else lanes


def _is_tiny(problem: _Problem) -> bool:
    """Whether a problem's elements take less time to gather than its own tile takes to set up."""
    i, j, k = problem.i, problem.j, problem.k
    return k <= 32 and (i + j) * k + 2 * i * j <= 48 + 16 * i


def _stacks_up(problem: _Problem) -> bool:
    """Whether each of its problems is small, and starts in every array where the last one ends."""
    j, k, matrices = problem.j, problem.k, problem.matrices
    small = problem.i == 1 and 4 <= k <= MAX_ACROSS and problem.lanes <= 4 * j <= 4 * _STACK_LINES
    _, code, _, *strides = matrices[RIGHT]
    native = code == CODES[f"float{8 * problem.itemsize}"] and strides == [k, 1, j * k]
    lengths = {LEFT: k, LEFT + 3: k, OUTER: j, OUTER + 3: j, RESULT: j}
    flat = all(matrices[which][5] == n * matrices[which][4] for which, n in lengths.items())
    return small and native and flat and not problem.right_weights


def _method(problem: _Problem) -> str:
    i, j, k, lanes = problem.i, problem.j, problem.k, problem.lanes
    if k == 1:
        return "outer"
    if (problem.along_k and i <= 4 and k >= 12 * lanes) or (2 * j <= lanes and k >= 2 * lanes):
        return "dots"
    if i == 1 and j >= 4 * lanes and k >= SWEEP_STEPS and not (problem.along_k or problem.weighted):
        return "sweeps"
    return "strips" if i <= 3 or problem.row_by_row else "product"


def _tilings(problem: _Problem) -> Iterator[_Tiling]:
    """The largest tiles that suit the caches, and then ever smaller ones."""
    method, lanes = _method(problem), problem.lanes
    if problem.g >= 2 * lanes and _is_tiny(problem):
        yield from (_Batches(problem, count) for count in (128, lanes))
    elif problem.g >= 8 and _stacks_up(problem):
        yield _Stacks(problem, _STACK_LINES * 4 // max(problem.j, problem.k))
    while True:
        rows, columns, chunk = {
            # A long k gets narrower tiles, as Ctrl-C waits for the tiles in progress.
            "product": (256, 1152 if problem.k * problem.itemsize <= 2**14 else 576, MAX_CHUNK),
            "strips": (
                1 if problem.row_by_row else 8,
                2048,
                min(8 * lanes, MAX_ACROSS) if problem.along_k else 32,
            ),
            "sweeps": (1, 2048, 256),
            "dots": (8, 256, 8192 // problem.itemsize if problem.i == 1 else 64 * lanes),
            "outer": (256, 2048, 1),
        }[method]
        least = (*_units(method, lanes), min(chunk, 4 * lanes if method == "product" else 8))
        sizes = [min(rows, problem.i), min(columns, problem.j), min(chunk, problem.k)]
        while True:
            even = equal_part(problem.k, ceil_div(problem.k, sizes[2]), min(lanes, sizes[2]))
            tiles = (
                ceil_div(ceil_div(length, unit), ceil_div(size, unit))
                for length, size, unit in zip((problem.i, problem.j), sizes, least, strict=False)
            )
            yield _Tiling(problem, method, min(even, problem.k), *tiles)
            reducible = [axis for axis in (2, 1, 0) if sizes[axis] > least[axis]]
            if not reducible:
                break
            axis = max(reducible, key=sizes.__getitem__)
            sizes[axis] = max(least[axis], 1 << ((sizes[axis] - 1).bit_length() - 1))
        if method not in ("product", "sweeps"):
            return
        method = "strips"


def _spread(tiling: _Tiling, threads: int) -> _Tiling:
    """Cut tiles further where that shortens the longest thread's work."""
    if (
        threads == 1
        or tiling.method in _WHOLE_PROBLEMS
        or tiling.items >= 16 * threads
        or tiling.items * tiling.item_cost < 2 * _TASK_COST
    ):
        return tiling

    def counts(least: int, length: int, unit: int) -> list[int]:
        more = {least * 2**n for n in range(8)} | {round_up(least, threads) * n for n in (1, 2, 4)}
        return sorted({min(count, ceil_div(length, unit)) for count in more})

    def duration(candidate: _Tiling) -> float:
        # The fraction of a task stands for threads that start late or run slowly.
        work = (ceil_div(candidate.items, threads) + 0.15) * candidate.item_cost
        if candidate.scratch_bytes(threads, threads) <= _REUSED_BYTES:
            return work
        return work + _FAULT_COST * sum(candidate.areas) / candidate.problem.lanes

    candidates = (
        _Tiling(tiling.problem, tiling.method, tiling.chunk, row_tiles, column_tiles)
        for row_tiles in counts(tiling.row_tiles, tiling.problem.i, tiling.units[0])
        for column_tiles in counts(tiling.column_tiles, tiling.problem.j, tiling.units[1])
    )
    return min(candidates, key=duration)


def plan(spec: Spec) -> Plan | Decline:
    """Plan one `exp_dot`."""
    # Narrowing a float64 operand or result would lose its range, not just its precision.
    types = {spec.working, *(x.dtype for x in (*spec.operands, *spec.results) if x is not None)}
    dtype = np.float64 if "float64" in types else np.float32
    problem = _orient(spec, np.dtype(dtype).itemsize)
    budget = float("inf") if spec.max_memory is None else spec.max_memory

    fitting = next((t for t in _tilings(problem) if t.scratch_bytes(1, 1) <= budget), None)
    if fitting is None:
        least = min(t.scratch_bytes(1, 1) for t in _tilings(problem))
        return Decline(f"its smallest tile needs {least} bytes", min_memory=least)
    tiling = _spread(fitting, spec.threads)
    per_task = ceil_div(_TASK_COST, tiling.item_cost)
    threads = max(1, min(spec.threads, tiling.items // per_task))
    while tiling.scratch_bytes(threads, threads) > budget:
        threads -= 1
    stored = threads
    while stored < 32 * threads and tiling.scratch_bytes(threads, 2 * stored) <= min(
        budget, 2 * tiling.scratch_bytes(threads, threads) + 2**20
    ):
        stored *= 2
    return _assemble(spec, tiling, dtype, threads, stored, per_task)


def _assemble(
    spec: Spec, tiling: _Tiling, dtype: Any, threads: int, stored: int, per_task: int
) -> Plan:
    problem, items, cut = tiling.problem, tiling.items, tiling.segments > 1
    sums, left, right = tiling.areas
    own_sums = 0 if cut else sums
    own_worker = _WHOLE_PROBLEMS.get(tiling.method)
    on_stack = not (cut or own_worker) and tiling.scratch_bytes(1, 1) <= STACK_BYTES
    bind = functools.partial(
        Call.bind,
        matrices=[matrix[:5] for matrix in problem.matrices],
        problem_strides=[matrix[5] for matrix in problem.matrices],
        signs=problem.signs,
        log=spec.params["log"],
        zero=MASKED if spec.params["zero_masks"] else VANISHED,
        row_by_row=problem.row_by_row,
        g=problem.g,
        i=problem.i,
        j=problem.j,
        k=problem.k,
        segments=tiling.segments,
        segment=tiling.segment,
        chunk=tiling.chunk,
        row_tiles=tiling.row_tiles,
        column_tiles=tiling.column_tiles,
        row_unit=tiling.units[0],
        column_unit=tiling.units[1],
        rows=tiling.shape[0],
        pitch=tiling.shape[1],
        workers_at=(stored + 1) * sums if cut else 0,
        worker_size=own_sums + left + right,
        left_at=own_sums,
        right_at=own_sums + left,
    )
    compute = own_worker(dtype) if own_worker else worker(tiling.method, dtype)
    pack, tasks = bind(items_per_task=per_task), ceil_div(items, per_task)

    def recompute(addresses: Sequence[int]) -> None:
        outputs, each = (
            problem.g * problem.i * problem.j,
            ceil_div(_EXACT_TERMS_PER_TASK, problem.k + 32),
        )
        record = bind(items_per_task=each)(*addresses, 0, 0, outputs)
        run(exact, record, ceil_div(outputs, each), spec.threads)

    def run_whole(addresses: Sequence[int], scratch: int, stream: int) -> None:
        if run(compute, pack(*addresses, 0 if on_stack else scratch, 0, items), tasks, threads):
            recompute(addresses)

    def run_segments(addresses: Sequence[int], scratch: int, stream: int) -> None:
        flagged = False
        for first in range(0, items, stored):
            count = min(stored, items - first)
            record = pack(*addresses, scratch, first, first + count)
            run(compute, record, ceil_div(count, per_task), threads)
            flagged |= run(merger(dtype), record, 1, 1)
        if flagged:
            recompute(addresses)

    names = {"product": "certified product", "outer": "outer product"}
    description = (
        f"{names.get(tiling.method, 'fused ' + tiling.method)} in {np.dtype(dtype)}, {items} tiles "
        f"of up to {tiling.shape[0]} × {tiling.shape[1]} × {min(tiling.segment, problem.k)} "
        f"on {threads} thread{'s' * (threads > 1)}"
    )
    scratch_bytes = 0 if on_stack else tiling.scratch_bytes(threads, stored)
    return Plan(run_segments if cut else run_whole, scratch_bytes, description)
