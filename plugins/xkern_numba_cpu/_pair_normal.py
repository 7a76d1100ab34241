"""The tasks of `pair_normal`, which computes each entry of K once for both of its products.

A tile keeps its rows of K, for all of Y, while it sums `u = K v + w`. It then adds `Kᵀu` to the
sums of its band, as in `_pair_bands`. A step is a few problems, and a range of their tiles.
"""

from __future__ import annotations

import functools
import operator
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import write_row
from xkern_numba_cpu._pair_blocks import add_exactly, fill, panel_lanes, settled
from xkern_numba_cpu._pair_call import RESULT, Area, Call, G, stage
from xkern_numba_cpu._pair_consumers import multiply
from xkern_numba_cpu._pair_tiles import blocks, open_tile, run_stages, settle
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    first_lanes,
    fma,
    lanes,
    load,
    minimum,
    pointer,
    select,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task, data_address, task
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when
from xkern_numba_cpu._transposes import transpose

JOINED = 1024
"""The points of Y in one item of the run that joins the bands."""


@functools.cache
def keep_and_multiply(dtype: Any) -> Task:
    return stage(_keep_and_multiply, dtype)


def _keep_and_multiply(a: Area, first: Any) -> None:
    kept, count = a.finished + a.first_point * a.rows + first, a.count
    for across in panel_lanes(a.pitch, a.dtype):
        for j in span(0, count):
            for at in across:
                store(kept, j * a.rows + at, load(a.values, j * across.stop + at))
    multiply(a, first)


@functools.cache
def normal_worker(dtype: Any) -> Task:
    """The task that runs bands, or with `merging` joins them. It returns whether one raised."""

    @task(Call)
    def pair_normal(p: Any, index: int, thread: int) -> bool:
        return _run_items(p, data_address(p), index, thread, dtype)

    return pair_normal


@traced
def _run_items(p: Any, record: Any, index: Any, thread: Any, like: Any) -> Any:
    a = Area(p, p.scratch + thread * p.worker_bytes, like)
    failures = Variable(cast(0, types.int64))
    first_problem, problems, first_tile = (p.step[n] for n in range(3))
    each = select(a.merging != 0, (a.j + JOINED - 1) // JOINED, a.bands)
    last = minimum((index + 1) * a.items_per_task, problems * each)
    for item in span(index * a.items_per_task, last):
        own, number = item // each, item % each
        with either(a.merging != 0) as (merge, compute):
            with merge:
                _join_bands(a, first_problem + own, own, number * JOINED)
            with compute:
                sums = _band(a, own, number)
                with when(first_tile == 0):
                    fill(sums, 2 * a.t * a.segment, 0)
                stop = minimum(first_tile + a.items, a.tiles)
                for tile in span(first_tile + number, stop, a.bands):
                    failures.value |= _run_tile(a, record, first_problem + own, tile, sums)
    return failures.value != 0


def _band(a: Area, own: Any, number: Any) -> Any:
    """A band's `sums[t, j]`, followed by their errors. `own` counts the problems of this step."""
    start = (own * a.bands + number) * 2 * a.t * a.segment
    return pointer(a.p.scratch + a.stored_at, a.dtype) + start


def _run_tile(a: Area, record: Any, g: Any, tile: Any, sums: Any) -> Any:
    failures, width = Variable(cast(0, types.int64)), lanes(a.dtype)
    padded = open_tile(a, tile, 0, cast(False, types.boolean))
    for _ in blocks(a, g, 0, a.j, padded):
        failures.value |= run_stages(a, record, g, 0, padded)
    settle(a, padded)
    shifted, u = matrix_of(a.p, G, g).address != 0, a.partial
    for row in span(0, padded, width):
        start, present = row // a.pitch * a.pitch * a.t + row % a.pitch, a.row_count - row
        for t in span(0, a.t):
            total = Variable(load(a.total, start + t * a.pitch))
            with when(shifted):
                total.value += load(a.g_panels, start + t * a.pitch)
            store(u, t * a.rows + row, select(first_lanes(present, u), total.value, 0))
    fill(a.finished + a.j * a.rows, (-a.j & width - 1) * a.rows, 0)
    rows = a.row_count
    for j in span(0, a.j, width):
        lines = [a.finished + (j + r) * a.rows for r in range(width)]
        for t in span(0, a.t):
            totals = [Variable(splat(0, u)) for _ in lines]
            # The padding repeats a row of K, whose infinity must not meet a 0.
            for row, rest in vectors(rows, u):
                factor = load(u, t * a.rows + row)
                for line, total in zip(lines, totals, strict=True):
                    total.value = fma(load(line, row, rest), factor, total.value)
            part = functools.reduce(operator.add, transpose(tuple(x.value for x in totals)))
            add_exactly(sums + t * a.segment + j, sums + (a.t + t) * a.segment + j, part)
    return failures.value


def _join_bands(a: Area, g: Any, own: Any, start: Any) -> None:
    result, stop = matrix_of(a.p, RESULT, g), minimum(start + JOINED, a.j)
    for t in span(0, a.t):
        total, errors = _band(a, own, 0) + t * a.segment, a.t * a.segment
        for number in span(1, a.bands):
            other = _band(a, own, number) + t * a.segment
            for j in span(start, stop, lanes(total)):
                part = settled(load(other, j), load(other, errors + j))
                add_exactly(total + j, total + errors + j, part)
        for j in span(start, stop, lanes(total)):
            store(total, j, settled(load(total, j), load(total, errors + j)))
        index = start * result.line_stride + t * result.stride
        write_row(*result[:2], index, result.line_stride, stop - start, total + start)
