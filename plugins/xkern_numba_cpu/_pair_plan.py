"""Plans the pair primitives: stages, and tiles that fit the threads and the budget.

The method, the groups and the segments of a sum decide the order of the arithmetic. They depend on
the layouts and the budget, never on the number of threads.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu import _pair_call as pair
from xkern_numba_cpu._jobs import Job
from xkern_numba_cpu._pair_call import BLOCK, BLOCKS_PER_FLUSH, Call
from xkern_numba_cpu._pair_columns import both_moments, side_product
from xkern_numba_cpu._pair_consumers import consumer, keeper
from xkern_numba_cpu._pair_normal import keep_and_multiply
from xkern_numba_cpu._pair_problem import Problem, describe
from xkern_numba_cpu._pair_profiles import (
    SIDE_BY_SIDE,
    log_sums,
    profile,
    user_profile,
    weighted_sums,
)
from xkern_numba_cpu._pair_scores import given_scores, scores
from xkern_numba_cpu._pair_tiles import worker
from xkern_numba_cpu._queue import submit
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._tasks import Task

_S0 = {"gaussian": 8.0, "matern32": 2.0, "matern52": 2.0}
_TILE_ROWS = 768
_GROUP = BLOCK * BLOCKS_PER_FLUSH
WORKER_BYTES = 16 << 20
_STORED_BYTES = 4 << 20
_ITEMS_WANTED, _FEW_ITEMS = 64, 8
# With so many panels for each thread, tiles alone share out a matrix evenly enough.
_PANELS_EACH = 4
# Each segment packs its tile and samples a centre. So many points for each of those rows repay it.
_POINTS_PER_ROW, _CENTRE_ROWS = 6, 32
# Costs are in operations on one vector, about half a cycle each.
TASK_COST = 100_000
# Of starting a line of a matrix afresh in each tile, before the processor has learnt to follow it.
_LINE_COST = 200
STEP_COST = 500_000_000


@dataclass(frozen=True)
class Tiling:
    problem: Problem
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
        each = self.problem.k + _LINE_COST * (self.problem.kind == pair.MATRIX)
        return 1000 + self.rows * self.problem.row_cost(points) + points * each

    @functools.cached_property
    def worker_bytes(self) -> int:
        return self.problem.buffers(self.rows)[-1]

    @property
    def stored_bytes(self) -> int:
        problem = self.problem
        if self.segments == 1 or problem.kind == pair.MATRIX:
            return 0
        return self.items * self.rows * (problem.outputs + 1) * problem.itemsize

    @property
    def carried_bytes(self) -> int:
        return self.rows * (2 * self.problem.outputs + 1) * self.problem.itemsize

    def with_tiles(self, tiles: int) -> Tiling:
        rows = equal_part(self.problem.i, tiles, self.problem.pitch)
        return dataclasses.replace(self, rows=rows)


def _fewest_tiles(problem: Problem) -> int:
    """Rows with many sums, which are kept three times over, make tiles half as tall."""
    return ceil_div(problem.i, _TILE_ROWS if problem.outputs <= 32 else _TILE_ROWS // 2)


def _segment(problem: Problem, budget: float) -> int:
    """A length along j that gives enough items where X has few points."""
    rows = round_up(problem.i, problem.pitch)
    shortest = _POINTS_PER_ROW * (rows + _CENTRE_ROWS)
    if problem.kind == pair.MATRIX:
        return round_up(min(round_up(shortest, _GROUP), 4 * _GROUP), problem.group)
    tiles = problem.g * _fewest_tiles(problem)
    each = 2 * problem.g * rows * (problem.outputs + 1) * problem.itemsize
    most = min(ceil_div(_ITEMS_WANTED, tiles), int(min(_STORED_BYTES, budget / 4)) // each)
    long = problem.j // (2 * _GROUP)
    # Threads can share a few tiles only by segments, or else each would pack all of Y.
    repaid = Tiling(problem, rows, problem.j).item_cost // (2 * TASK_COST)
    short = min(math.isqrt(2 * problem.j // shortest), repaid, _FEW_ITEMS // tiles) & -2
    segments = max(min(max(long, short), most), 1)
    return equal_part(problem.j, segments, BLOCK if short >= long else _GROUP)


def _tiling(problem: Problem, threads: int, budget: float, symmetric: bool) -> Tiling:
    """The largest tiles that fit, cut further where that shortens the longest thread's work."""
    tiling = Tiling(problem, 0, _segment(problem, budget))
    tiling = tiling.with_tiles(_fewest_tiles(problem))
    while tiling.rows > problem.pitch and tiling.worker_bytes > min(
        WORKER_BYTES, (budget - tiling.stored_bytes) / threads
    ):
        tiling = tiling.with_tiles(2 * tiling.tiles)
    if tiling.worker_bytes + tiling.stored_bytes > budget:
        tiling = dataclasses.replace(tiling, segment=problem.j)
    small = tiling.items * tiling.item_cost < 2 * TASK_COST
    if threads == 1 or small or tiling.items >= 16 * threads:
        return tiling

    # Of a triangle's tiles, a long and a short one make a whole, if each is a task of its own.
    long = tiling.items * tiling.item_cost >= 2 * threads * TASK_COST
    paired = symmetric and problem.g == 1 and long

    def duration(candidate: Tiling) -> float:
        # The fraction of an item stands for threads that start late or run slowly.
        turns = ceil_div(candidate.items, threads * (1 + paired))
        centring = problem.centring_cost(min(candidate.segment, problem.j) + _CENTRE_ROWS)
        return (turns + 0.15) * (candidate.item_cost + centring)

    even = round_up(tiling.tiles, threads)
    finer = [tiling.with_tiles(even * factor) for factor in (1, 2, 4, 8)]
    if problem.kind == pair.MATRIX and problem.panels < _PANELS_EACH * threads:
        finer += _with_more_segments(tiling, threads)
    fitting = (x for x in finer if x.worker_bytes + x.stored_bytes <= budget)
    return min([tiling, *fitting], key=duration)


def _with_more_segments(tiling: Tiling, threads: int) -> Iterator[Tiling]:
    """Of a matrix. Each has as many tiles as give every thread one item, or two."""
    problem = tiling.problem
    for count in range(tiling.segments + 1, min(ceil_div(problem.j, problem.group), threads) + 1):
        cut = dataclasses.replace(tiling, segment=equal_part(problem.j, count, problem.group))
        for items in threads, 2 * threads:
            yield cut.with_tiles(max(items // (problem.g * cut.segments), tiling.tiles))


def _stages(spec: Spec, problem: Problem, dtype: Any) -> list[Task]:
    params, first = spec.params, scores(problem.method, dtype, problem.paired > 0)
    if problem.given:
        first = given_scores(dtype)
    if problem.kind == pair.LOG:
        return [first, log_sums(params["profile"], dtype)]
    if problem.kind == pair.MATRIX and keeps_scores(spec):
        return [first, keeper(dtype, True)]
    moment = problem.kind >= pair.MOMENT
    if params["profile"] == "user":
        second = user_profile(params["function"], dtype)
    elif problem.kind == pair.MATMUL and problem.t == 1 and not has_offsets(spec):
        return [first, weighted_sums(params["profile"], dtype)]
    elif problem.kind == pair.MATRIX and SIDE_BY_SIDE == 1 and not has_offsets(spec):
        return [first, keeper(dtype, False, params["profile"])]
    else:
        second = profile(params["profile"], moment, has_offsets(spec), dtype)
    if problem.kind == pair.MATRIX:
        return [first, second, keeper(dtype, False)]
    if problem.kind == pair.NORMAL:
        return [first, second, keep_and_multiply(dtype)]
    if problem.kind == pair.GRADIENT:
        stages = [first, second, both_moments(dtype, problem.method == pair.DOT)]
        if problem.row_product or problem.column_product:
            values = profile(params["profile"], False, has_offsets(spec), dtype)
            stages[1:1] = values, side_product(dtype, problem.column_product)
        return stages
    settings = (problem.method == pair.DOT, params["power"]) if moment else ()
    return [first, second, consumer(problem.kind, dtype, *settings)]


def has_offsets(spec: Spec) -> bool:
    return spec.operands[pair.C] is not None or spec.operands[pair.D] is not None


def keeps_scores(spec: Spec) -> bool:
    """Whether φ(s) is s. The profile "squares" is this backend's own, for distances.

    Its parameters `s0` and `sharp` stand for the profile that will be applied to the result.
    """
    return bool(spec.params["profile"] == "squares" or spec.params["degree"] == 1)


def is_sharp(spec: Spec) -> bool:
    """Whether the profile can tell a tiny or huge s from 0 or infinity."""
    params = spec.params
    if params["profile"] == "squares":
        return bool(params["sharp"])
    slope = spec.primitive in ("pair_moment", "pair_gradient")
    return not (params["profile"] in _S0 or (params["profile"] == "laplacian" and not slope))


def slack(spec: Spec) -> float:
    """s₀."""
    params = spec.params
    if params["profile"] == "squares":
        return float(params["s0"])
    lenient = params["profile"] == "gaussian" and (params.get("log") or has_offsets(spec))
    return math.inf if lenient else _S0.get(params["profile"], 0.0)


class Launcher:
    """Fills the record of a call, and runs a task on it."""

    def __init__(self, spec: Spec, tiling: Tiling, task: Task, threads: int) -> None:
        self.spec, self.tiling, self.task, self.threads = spec, tiling, task, threads
        self.stages = _stages(spec, tiling.problem, getattr(np, spec.working))

    def __str__(self) -> str:
        tiling, threads = self.tiling, self.threads
        method = ("differences", "repaired expansion", "products")[tiling.problem.method]
        return (
            f"{method} in {self.spec.working}, {tiling.items} tiles of up to {tiling.rows} × "
            f"{min(tiling.segment, tiling.problem.j)} on {threads} thread{'s' * (threads > 1)}"
        )

    def bind(self, items_per_task: int, **sizes: int) -> Callable[..., None]:
        """A function of the arguments of `Plan.run`, the number of items and the step."""
        spec, task, threads = self.spec, self.task, self.threads
        triangle = spec.params.get("symmetric", False)
        zeros = (0,) * (pair.ARRAYS + 1 - len(spec.operands) - len(spec.results))
        sizes = {"items": 0, "bands": 0, "carried_at": 0, "items_per_task": items_per_task, **sizes}
        # Compiling waits for the first run, so that `explain` compiles nothing.
        packer = functools.cache(lambda: Call.bind(**self._fields(), **sizes))

        def launch(
            addresses: Sequence[int], scratch: int, stream: int, items: int, step: Sequence[int]
        ) -> None:
            record = packer()(*addresses, *zeros, scratch, *step)
            if submit(
                stream, Job(task, ceil_div(items, items_per_task), record, threads, triangle)
            ):
                raise RuntimeError(
                    "the kernel's function raised an exception; it must return a number"
                )

        return launch

    def _fields(self) -> dict[str, Any]:
        spec, tiling, problem = self.spec, self.tiling, self.tiling.problem
        own = "matrices", "kind", "method", "paired", "i", "j", "k", "t", "pitch", "k_pitch"
        shared = "tiles", "rows", "segments", "segment", "worker_bytes"
        return {
            **{
                field: getattr(problem, field)
                for field in (*own, "block", "group", "y_in_place", "outputs", "column_outputs")
            },
            **{field: getattr(tiling, field) for field in shared},
            "stages": [*(stage.address for stage in self.stages), 0, 0, 0][: pair.STAGES],
            "buffers": problem.buffers(tiling.rows)[:-1],
            "s0": slack(spec),
            "symmetric": spec.params.get("symmetric", False),
            "degree": spec.params["degree"],
            "squared": spec.params.get("power") == 2,
            "sharp": is_sharp(spec),
            "t_pitch": problem.padded(problem.t),
            "stored_at": self.threads * tiling.worker_bytes,
        }


def plan(spec: Spec) -> Plan | Decline:
    """Plan `pair_matrix`, `pair_matmul` or `pair_moment`."""
    problem = describe(spec)
    budget = math.inf if spec.max_memory is None else spec.max_memory
    if problem.method == pair.EXPANSION and problem.buffers(problem.pitch)[-1] > budget:
        problem = dataclasses.replace(problem, method=pair.DIFFERENCES)
    if (least := problem.buffers(problem.pitch)[-1]) > budget:
        return Decline(f"its smallest tile needs {least} bytes", min_memory=least)
    tiling = _tiling(problem, spec.threads, budget, spec.params.get("symmetric", False))
    per_task, items = ceil_div(TASK_COST, tiling.item_cost), tiling.items
    affordable = (budget - tiling.stored_bytes) / tiling.worker_bytes
    threads = max(1, int(min(spec.threads, items // per_task, affordable)))
    merges = problem.g * tiling.tiles * bool(tiling.stored_bytes)
    launcher = Launcher(spec, tiling, worker(getattr(np, spec.working)), threads)
    scratch_bytes, segment = threads * tiling.worker_bytes + tiling.stored_bytes, tiling.segment
    compute = launcher.bind(per_task, merging=False, items=items, carried_at=scratch_bytes)
    merge = launcher.bind(1, merging=True, items=merges)
    length = equal_part(segment, ceil_div(tiling.item_cost, STEP_COST), problem.group)
    together = min(2 * threads, items)
    if length < segment and scratch_bytes + together * tiling.carried_bytes <= budget:
        scratch_bytes += together * tiling.carried_bytes
    else:
        length, together = segment, items

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for first in range(0, items, together):
            for low in range(0, segment, length):
                step = first, low, min(low + length, segment)
                compute(addresses, scratch, stream, min(items - first, together), step)
        if merges:
            merge(addresses, scratch, stream, merges, (0, 0, segment))

    return Plan(launch, scratch_bytes, str(launcher))
