"""The task that runs every job, and the two that prepare the points."""

from __future__ import annotations

import functools
import math
from typing import Any

from xkern_numba_cpu._pair_blocks import fill, sum_along
from xkern_numba_cpu._pair_call import SIGMA, X, Y
from xkern_numba_cpu._pair_items import item_task
from xkern_numba_cpu._pair_packing import choose_centre
from xkern_numba_cpu._pair_profiles import largest_s
from xkern_numba_cpu._pair_reading import read_rows
from xkern_numba_cpu._sheets.call import Call, Item
from xkern_numba_cpu._sheets.sums import centring, fold, multiply, multiply_values
from xkern_numba_cpu._sheets.weights import pair_vectors, weigh
from xkern_numba_cpu._simd import lanes, load, padded, reduce_sum, select, store, vectors
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import cast, span, when


@functools.cache
def worker(dtype: Any) -> Task:
    """The task that runs items."""
    return item_task(Call, 1, _run_item, dtype)


def _run_item(p: Any, index: Any, memory: Any, like: Any) -> None:
    item = Item(p, index, memory, like)
    phases = _centre, _measure, pair_vectors, weigh, multiply, multiply_values, fold
    for phase, run in enumerate(phases):
        with when(item.phase == phase):
            run(item)


def _centre(a: Item) -> None:
    sides = [(a.matrix(which, 0, a.start), a.p.wholes[which]) for which in (X, Y)]
    fill(a.line, a.width, 0)
    choose_centre(sides, a.width, a.line, a.buffer("centre") + a.start)
    inverse = a.buffer("inverse") + a.start
    read_rows(a.matrix(SIGMA, 0, a.start), 0, 1, a.width, inverse, a.width)
    for k, rest in vectors(a.width, inverse):
        store(inverse, k, 1 / load(inverse, k, rest, math.inf))


def _measure(a: Item) -> None:
    """A point too far out to be expanded gets a limit that makes all of its pairs near."""
    rows, centred = a.rows_of(a.operand, a.side), centring(a)
    with when(a.p.copies[2 * a.operand] != 0):
        source, target = a.matrix(a.operand, a.p.first[a.side], 0), rows.start + a.point * rows.step
        for n in span(0, a.count):
            fill(target + n * rows.step + ((a.length - 1) & -lanes(target)), 1, 0)
        read_rows(source, a.point, a.count, a.length, target, rows.step)
    limits, slack = a.buffer("limits", a.side), cast(a.p.s0 / 4, a.dtype)
    with when(a.centred != 0):
        with when(a.number == 0):
            a.buffer("any_near")[0] = 0
        for point in span(a.point, a.point + a.count):

            def factors(k: Any, rest: Any, row: Any = rows.start + point * rows.step) -> Any:
                return (centred(row, k),) * 2

            norm = reduce_sum(sum_along(padded(a.length, limits), limits, factors))
            limits[point] = select(norm < largest_s(limits), norm * 0.5 - slack, math.inf)
