"""`exp_dot` for many tiny problems, with one problem in each lane.

The other methods spend longer on setting up such a problem than on its terms. An item is a range
of `pitch` problems, whose factors are gathered and split line by line. The gathering bounds it.
"""

from __future__ import annotations

import functools
from typing import Any

from numba.core import types

from xkern_numba_cpu._exp_dot_call import (
    LEFT,
    OUTER,
    RESULT,
    RIGHT,
    Call,
    along_problems,
    factors_of,
    finish_line,
)
from xkern_numba_cpu._extended import MASKED, scaled
from xkern_numba_cpu._panels import Factors, split_row
from xkern_numba_cpu._simd import fma, lanes, load, maximum, minimum, pointer, splat, store
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, cast, span, traced


def _factors(p: Any, which: int, line: Any, step: Any) -> Factors:
    exponent, weight = (along_problems(p, at, line, step) for at in (which, which + 3))
    return factors_of(p, which, 0)._replace(exponent=exponent, weight=weight)


def _split(p: Any, which: int, line: Any, first: Any, count: Any, memory: Any) -> None:
    """For each k, `pitch` mantissas and then as many exponents."""
    for k in span(0, p.k):
        mantissas = memory + 2 * k * p.pitch
        split_row(_factors(p, which, line, k), 1, first, count, mantissas, mantissas + p.pitch)


def _sum(x: Any, y: Any, length: Any, pitch: Any, count: Any, sums: tuple[Any, Any]) -> None:
    for lane in span(0, count, lanes(x)):
        top, total = Variable(splat(MASKED, x)), Variable(splat(0, x))
        steps = lane, 2 * length * pitch, 2 * pitch
        for at in span(*steps):
            top.value = maximum(top.value, load(x, at + pitch) + load(y, at + pitch))
        for at in span(*steps):
            below = (load(x, at + pitch) + load(y, at + pitch)) - top.value
            total.value = fma(scaled(load(y, at), below), load(x, at), total.value)
        store(sums[0], lane, total.value)
        store(sums[1], lane, top.value)


@traced
def _compute(p: Any, index: Any, thread: Any, like: Any) -> Any:
    own = pointer(p.scratch, like) + thread * p.worker_size
    x, y, sums, line = own + p.left_at, own + p.right_at, (own, own + p.pitch), 2 * p.k * p.pitch
    flagged, start = Variable(cast(False, types.boolean)), index * p.items_per_task
    for item in span(start, minimum(start + p.items_per_task, p.last_item)):
        first = item * p.pitch
        count = minimum(p.g - first, p.pitch)
        for i in span(0, p.i):
            _split(p, LEFT, i, first, count, x + i * line)
        for j in span(0, p.j):
            _split(p, RIGHT, j, first, count, y)
            for i in span(0, p.i):
                _sum(x + i * line, y, p.k, p.pitch, count, sums)
                outer, result = _factors(p, OUTER, i, j), along_problems(p, RESULT, i, j)
                flagged.value |= finish_line(p, outer, result, 1, first, count, sums)
    return flagged.value


@functools.cache
def batch_worker(dtype: Any) -> Task:
    """The task that computes items. It returns whether any result needs the exact kernel."""

    @task(Call)
    def exp_dot_batches(p: Any, index: int, thread: int) -> bool:
        return _compute(p, index, thread, dtype)

    return exp_dot_batches
