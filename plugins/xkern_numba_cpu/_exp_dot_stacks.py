"""`exp_dot` for many small problems of one row, whose operands each lie end to end in memory.

An item is a *stack* of `rows` problems. Their left factors are split as one line, and their results
are finished as one, so that nothing is set up for each problem. The exponential bounds it.
"""

from __future__ import annotations

import functools
from typing import Any

from numba.core import types

from xkern_numba_cpu._exp_dot_call import LEFT, RIGHT, Call, factors_of, finish_row
from xkern_numba_cpu._exp_dot_direct import Line, across_stack, are_done, is_tame
from xkern_numba_cpu._extended import MASKED
from xkern_numba_cpu._panels import split_row, split_strip, strip_at
from xkern_numba_cpu._product import sum_terms
from xkern_numba_cpu._simd import lanes, maximum, minimum, padded, pointer, select, splat, store
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, cast, span, traced, when


def _sum_generally(p: Any, g: Any, x: Line, memory: Any, sums: Line) -> None:
    strip = strip_at(memory, p.k, 0)
    for j in span(0, p.j, lanes(memory)):
        lines = minimum(p.j - j, lanes(memory))
        split_strip(factors_of(p, RIGHT, g), j, lines, 0, p.k, strip)
        found = sum_terms(x, 1, strip, p.k, splat(MASKED, memory))
        for plane, value in zip(sums, found, strict=True):
            store(plane, j, value, lines)


@traced
def _compute(p: Any, index: Any, thread: Any, like: Any) -> Any:
    own = pointer(p.scratch, like) + thread * p.worker_size
    sums, x = (own, own + p.pitch), (own + p.left_at, own + p.left_at + padded(p.rows * p.k, own))
    # A ragged vector reads on into so many later problems.
    following = select(p.j % lanes(own) == 0, 0, (lanes(own) + p.j - 1) // p.j)
    flagged, start = Variable(cast(False, types.boolean)), index * p.items_per_task
    for item in span(start, minimum(start + p.items_per_task, p.last_item)):
        first = item * p.rows
        count = minimum(p.g - first, p.rows)
        split_row(factors_of(p, LEFT, first), 0, 0, count * p.k, *x)
        tried = maximum(minimum(p.g - following - first, count), 0)
        tried = select(is_tame(x, count * p.k), tried, 0)
        across_stack(x, factors_of(p, RIGHT, first), tried, p.j, p.k, sums)
        for n in span(select(are_done(sums, 0, tried * p.j), tried, 0), count):
            with when((n >= tried) | ~are_done(sums, n * p.j, (n + 1) * p.j)):
                line, found = (x[0] + n * p.k, x[1] + n * p.k), (own + n * p.j, sums[1] + n * p.j)
                _sum_generally(p, first + n, line, own + p.right_at, found)
        flagged.value |= finish_row(p, first, 0, 0, count * p.j, sums)
    return flagged.value


@functools.cache
def stack_worker(dtype: Any) -> Task:
    """The task that computes items. It returns whether any result needs the exact kernel."""

    @task(Call)
    def exp_dot_stacks(p: Any, index: int, thread: int) -> bool:
        return _compute(p, index, thread, dtype)

    return exp_dot_stacks
