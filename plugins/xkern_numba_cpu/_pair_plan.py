"""Plans the pair primitives: the method, and tiles that fit the threads and the budget.

The method and the segments decide the order of the arithmetic. They depend on the layouts and the
budget, never on the number of threads.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, Layout, Plan, Spec
from xkern_numba_cpu import _pair_call as pair
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import BLOCK, BLOCKS_PER_FLUSH, Call
from xkern_numba_cpu._pair_consumers import consumer
from xkern_numba_cpu._pair_profiles import log_sums, profile, user_profile, weighted_sums
from xkern_numba_cpu._pair_scores import scores
from xkern_numba_cpu._pair_tiles import worker
from xkern_numba_cpu._pool import Task, run
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import SEPARATE_ADDERS, VECTOR_BYTES

_S0 = {"gaussian": 8.0, "matern32": 2.0, "matern52": 2.0}
_MOST_FEATURES_BY_DIFFERENCES = 16
_TILE_ROWS = 768
_WORKER_BYTES = 8 << 20
_STORED_BYTES = 4 << 20
_ITEMS_WANTED = 64
# Costs are in operations on one vector, about half a cycle each.
_TASK_COST = 100_000
_ABSENT = 12
_LINE = 64


@dataclass(frozen=True)
class _Problem:
    """The call as the kernels see it. A matrix may have i and j exchanged."""

    kind: int
    method: int
    g: int
    i: int
    j: int
    k: int
    t: int
    matrices: tuple[tuple[int, ...], ...]
    itemsize: int

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def pitch(self) -> int:
        return self.lanes * (1 if self.i <= (VECTORS - 1) * self.lanes else VECTORS)

    @property
    def outputs(self) -> int:
        return {pair.MATRIX: 0, pair.MATMUL: self.t, pair.LOG: 1}.get(self.kind, self.k + 2)

    @property
    def k_pitch(self) -> int:
        # The expansion stores whole vectors, and a column of ones.
        return self.padded(self.k + 1, 0) if self.method == pair.EXPANSION else self.padded(self.k)

    @property
    def paired(self) -> int:
        pairs = SEPARATE_ADDERS and self.method == pair.EXPANSION and self.pitch == 2 * self.lanes
        return self.k & -4 if pairs else 0

    def padded(self, length: int, short: int = 32) -> int:
        """A pitch at which the rows of a block fall into different sets of the cache."""
        if length <= short:
            return length
        return (ceil_div(length * self.itemsize, _LINE) | 1) * _LINE // self.itemsize

    def row_cost(self, points: int) -> int:
        """The cost of one row of X against this many points of Y."""
        per_pair = 14 + self.k + self.t + self.k * (self.kind == pair.MOMENT)
        return per_pair * points // self.lanes + 8 * (self.k + self.outputs)

    def buffers(self, rows: int) -> list[int]:
        """The offset of each of a worker's buffers, and their end."""
        k, t, k_pitch, block = self.k, self.t, self.k_pitch, min(BLOCK, self.j)
        moment, matrix = self.kind == pair.MOMENT, self.kind == pair.MATRIX
        expansion = self.method == pair.EXPANSION
        dense = moment and t == 0
        lengths = {
            "state": len(pair.STATE),
            "flags": BLOCK,
            "skipping": rows // self.pitch,
            "numbers": 2,
            "staging": self.pitch * max(k_pitch, t * moment, BLOCK * (dense or matrix)),
            "x_rows": rows * k_pitch * expansion,
            "x_panels": rows * k,
            "x_centred": rows * k * expansion,
            "g_panels": rows * t * moment,
            "w_panels": rows * block * dense,
            "y_rows": block * k_pitch,
            "y_centred": block * k_pitch * expansion,
            "v_rows": round_up(block, 4) * self.padded(t),
            "finished": block * rows * matrix,
            **dict.fromkeys(("inverse", "centre"), k),
            **dict.fromkeys(("x_norms", "x_limits", "d_offsets", "tops"), rows),
            "y_norms": 2 * BLOCK,
            "y_slack": BLOCK + 1,
            "c_offsets": BLOCK,
            **dict.fromkeys(("scores", "values"), round_up(block, 4) * self.pitch),
            "weights": block * self.pitch * moment,
            **dict.fromkeys(("partial", "total", "error"), rows * self.outputs),
        }
        sizes = (
            lengths[name] * (8 if name in pair.INTEGER_BUFFERS else self.itemsize)
            for name in pair.BUFFERS
        )
        return [0, *itertools.accumulate(round_up(size, _LINE) for size in sizes)]


def _describe(spec: Spec) -> _Problem:
    itemsize, params = ITEMSIZE[spec.working], spec.params
    g, i, j, k = (spec.sizes[axis] for axis in "gijk")
    count = len(spec.operands)
    layouts: dict[int, tuple[int, Layout | None]] = dict(enumerate(enumerate(spec.operands)))
    layouts.update({pair.RESULT + n: (count + n, x) for n, x in enumerate(spec.results)})
    matrices = [_matrix(which, *layouts.get(which, (_ABSENT, None))) for which in range(12)]
    if spec.primitive == "pair_matrix":
        kind, (_, i_stride, j_stride) = pair.MATRIX, spec.results[0].strides
        # Vectors run along i, which should be the result's contiguous axis unless that is short.
        short = min(i, j) < VECTOR_BYTES // itemsize
        if j > i if short else abs(j_stride) < abs(i_stride):
            i, j = j, i
            for one, other in ((pair.X, pair.Y), (pair.C, pair.D)):
                matrices[one], matrices[other] = matrices[other], matrices[one]
            matrices[pair.RESULT] = (*matrices[pair.RESULT][:3], j_stride, i_stride)
    else:
        kind = pair.MOMENT if "power" in params else pair.LOG if params["log"] else pair.MATMUL
    t = 0 if matrices[pair.V][0] == _ABSENT else spec.sizes["t"]
    if params["form"] == "dot":
        method = pair.DOT
    else:
        expand = k > _MOST_FEATURES_BY_DIFFERENCES and min(i, j) > 16
        method = pair.EXPANSION if expand else pair.DIFFERENCES
    return _Problem(kind, method, g, i, j, k, t, tuple(matrices), itemsize)


def _matrix(which: int, slot: int, layout: Layout | None) -> tuple[int, ...]:
    if layout is None:
        return _ABSENT, 0, 0, 0, 0
    problem_stride, *strides = layout.strides
    strides = [0, *strides] if which == pair.SIGMA else [*strides, 0, 0]
    return slot, CODES[layout.dtype], problem_stride * ITEMSIZE[layout.dtype], *strides[:2]


@dataclass(frozen=True)
class _Tiling:
    problem: _Problem
    rows: int
    segment: int

    @property
    def tiles(self) -> int:
        return ceil_div(self.problem.i, self.rows)

    @property
    def segments(self) -> int:
        return ceil_div(self.problem.j, self.segment)

    @property
    def items(self) -> int:
        return self.problem.g * self.tiles * self.segments

    @property
    def item_cost(self) -> int:
        points = min(self.segment, self.problem.j)
        return 1000 + self.rows * self.problem.row_cost(points) + points * self.problem.k

    @functools.cached_property
    def worker_bytes(self) -> int:
        return self.problem.buffers(self.rows)[-1]

    @property
    def stored_bytes(self) -> int:
        problem = self.problem
        if self.segments == 1 or problem.kind == pair.MATRIX:
            return 0
        return self.items * self.rows * (problem.outputs + 1) * problem.itemsize

    def with_tiles(self, tiles: int) -> _Tiling:
        rows = round_up(ceil_div(self.problem.i, tiles), self.problem.pitch)
        return dataclasses.replace(self, rows=rows)


def _segment(problem: _Problem, budget: float) -> int:
    """A length along j that gives enough items where X has few points."""
    unit = BLOCK * BLOCKS_PER_FLUSH
    if problem.kind == pair.MATRIX:
        return 4 * unit
    wanted = ceil_div(_ITEMS_WANTED, problem.g * ceil_div(problem.i, _TILE_ROWS))
    rows = 2 * round_up(problem.i, problem.pitch)
    each = problem.g * rows * (problem.outputs + 1) * problem.itemsize
    segments = min(wanted, problem.j // (2 * unit), int(min(_STORED_BYTES, budget / 4)) // each)
    return round_up(ceil_div(problem.j, max(segments, 1)), unit)


def _tiling(problem: _Problem, threads: int, budget: float) -> _Tiling:
    """The largest tiles that fit, cut further where that shortens the longest thread's work."""
    tiling = _Tiling(problem, 0, _segment(problem, budget))
    tiling = tiling.with_tiles(ceil_div(problem.i, _TILE_ROWS))
    while tiling.rows > problem.pitch and tiling.worker_bytes > min(
        _WORKER_BYTES, (budget - tiling.stored_bytes) / threads
    ):
        tiling = tiling.with_tiles(2 * tiling.tiles)
    if tiling.worker_bytes + tiling.stored_bytes > budget:
        tiling = dataclasses.replace(tiling, segment=problem.j)
    small = tiling.items * tiling.item_cost < 2 * _TASK_COST
    if threads == 1 or small or tiling.items >= 16 * threads:
        return tiling

    def duration(candidate: _Tiling) -> float:
        # The fraction of an item stands for threads that start late or run slowly.
        return (ceil_div(candidate.items, threads) + 0.15) * candidate.item_cost

    even = round_up(tiling.tiles, threads)
    finer = (tiling.with_tiles(even * factor) for factor in (1, 2, 4, 8))
    fitting = (x for x in finer if x.worker_bytes + x.stored_bytes <= budget)
    return min([tiling, *fitting], key=duration)


def _stages(spec: Spec, problem: _Problem, dtype: Any) -> list[Task]:
    params, first = spec.params, scores(problem.method, dtype, SEPARATE_ADDERS)
    if problem.kind == pair.LOG:
        return [first, log_sums(params["profile"], dtype)]
    moment = problem.kind == pair.MOMENT
    if params["profile"] == "user":
        second = user_profile(params["function"], dtype)
    elif problem.kind == pair.MATMUL and problem.t == 1 and not _has_offsets(spec):
        return [first, weighted_sums(params["profile"], dtype)]
    else:
        second = profile(params["profile"], moment, _has_offsets(spec), dtype)
    settings = (problem.method == pair.DOT, params["power"]) if moment else ()
    return [first, second, consumer(problem.kind, dtype, *settings)]


def _has_offsets(spec: Spec) -> bool:
    return spec.operands[pair.C] is not None or spec.operands[pair.D] is not None


def plan(spec: Spec) -> Plan | Decline:
    """Plan `pair_matrix`, `pair_matmul` or `pair_moment`."""
    problem, dtype, name = _describe(spec), getattr(np, spec.working), spec.params["profile"]
    budget = math.inf if spec.max_memory is None else spec.max_memory
    if problem.method == pair.EXPANSION and problem.buffers(problem.pitch)[-1] > budget:
        problem = dataclasses.replace(problem, method=pair.DIFFERENCES)
    if (least := problem.buffers(problem.pitch)[-1]) > budget:
        return Decline(f"its smallest tile needs {least} bytes", min_memory=least)
    tiling = _tiling(problem, spec.threads, budget)
    per_task = ceil_div(_TASK_COST, tiling.item_cost)
    affordable = (budget - tiling.stored_bytes) / tiling.worker_bytes
    threads = max(1, int(min(spec.threads, tiling.items // per_task, affordable)))
    stages, items = _stages(spec, problem, dtype), worker(dtype)
    lenient = name == "gaussian" and (problem.kind == pair.LOG or _has_offsets(spec))
    smooth = name in _S0 or (name == "laplacian" and problem.kind != pair.MOMENT)

    @functools.cache
    def packer(merging: bool) -> Any:
        return Call.bind(
            matrices=problem.matrices,
            stages=[*(stage.address for stage in stages), 0][:3],
            buffers=problem.buffers(tiling.rows)[:-1],
            s0=math.inf if lenient else _S0.get(name, 0.0),
            kind=problem.kind,
            method=problem.method,
            symmetric=spec.params.get("symmetric", False),
            degree=spec.params["degree"],
            paired=problem.paired,
            sharp=not smooth,
            i=problem.i,
            j=problem.j,
            k=problem.k,
            t=problem.t,
            merging=merging,
            items=tiling.items // tiling.segments if merging else tiling.items,
            items_per_task=1 if merging else per_task,
            tiles=tiling.tiles,
            rows=tiling.rows,
            pitch=problem.pitch,
            segments=tiling.segments,
            segment=tiling.segment,
            k_pitch=problem.k_pitch,
            t_pitch=problem.padded(problem.t),
            outputs=problem.outputs,
            worker_bytes=tiling.worker_bytes,
            stored_at=threads * tiling.worker_bytes,
        )

    zeros = (0,) * (_ABSENT + 1 - len(spec.operands) - len(spec.results))
    tasks, merges = (
        ceil_div(tiling.items, per_task),
        problem.g * tiling.tiles * bool(tiling.stored_bytes),
    )

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        if run(items, packer(False)(*addresses, *zeros, scratch), tasks, threads):
            raise RuntimeError("the kernel's function raised an exception; it must return a number")
        if merges:
            run(items, packer(True)(*addresses, *zeros, scratch), merges, threads)

    method = ("differences", "repaired expansion", "products")[problem.method]
    description = (
        f"{method} in {spec.working}, {tiling.items} tiles of up to {tiling.rows} × "
        f"{min(tiling.segment, problem.j)} on {threads} thread{'s' * (threads > 1)}"
    )
    return Plan(launch, threads * tiling.worker_bytes + tiling.stored_bytes, description)
