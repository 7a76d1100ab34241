"""The costs between two sets of points, by differences."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from xkern_numba_cpu._access import read_row
from xkern_numba_cpu._math import frexp, ldexp
from xkern_numba_cpu._simd import (
    fma,
    lanes,
    load,
    maximum,
    minimum,
    pointer,
    select,
    splat,
    sqrt,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

METRICS = ("sqeuclidean", "euclidean", "cosine")
EUCLIDEAN, COSINE = 1, 2
POINTS_PER_TASK = 1024
ROWS = 4

Call = Parameters(
    sources=(int, 2),
    eps=int,
    scratch=int,
    batch_strides=(int, 2),
    point_strides=(int, 2),
    feature_strides=(int, 2),
    codes=(int, 2),
    lengths=(int, 2),
    features=int,
    metric=int,
    pitch=int,
    points_at=int,
    spares_at=int,
    spare=int,
)
"""Each problem's points are copied to `points_at`, with one more feature for the cosine, along
which zero vectors point. Its costs start the scratch, in rows of `pitch` elements."""


def _width(p: Any) -> Any:
    return p.features + (p.metric == COSINE)


def _points(p: Any, problem: Any, dtype: Any) -> Any:
    start = pointer(p.scratch + p.points_at, dtype)
    return start + problem * (p.lengths[0] + p.lengths[1]) * _width(p)


def unit_of(metric: Any, eps_at: Any, dtype: Any) -> Any:
    """A power of two, in whose multiples the squares of distances that matter are within range."""
    eps = pointer(eps_at, dtype)[0]
    scales = (metric == EUCLIDEAN) & (eps > 0) & (eps < math.inf)
    return select(scales, ldexp(cast(1, dtype), frexp(eps)[1]), 1)


def _scaled(x: Any, scale: Any) -> Any:
    return select(abs(x) < math.inf, x * scale, math.nan)


@traced
def _copy(p: Any, index: Any, dtype: Any) -> None:
    count, features = p.lengths[0] + p.lengths[1], p.features
    blocks = (count + (POINTS_PER_TASK - 1)) // POINTS_PER_TASK
    scale = 1 / unit_of(p.metric, p.eps, dtype)
    problem, first = index // blocks, index % blocks * POINTS_PER_TASK
    for at in span(first, minimum(first + POINTS_PER_TASK, count)):
        side, point = cast(at >= p.lengths[0], at.type), _points(p, problem, dtype) + at * _width(p)
        source = p.sources[side] + problem * p.batch_strides[side]
        place = (at - side * p.lengths[0]) * p.point_strides[side]
        read_row(source, p.codes[side], place, p.feature_strides[side], features, point)
        with either(_width(p) > features) as (cosine, other):
            with other:
                whole = features & -lanes(dtype)
                for k in span(0, whole, lanes(dtype)):
                    store(point, k, _scaled(load(point, k), scale))
                for k in span(whole, features):
                    point[k] = _scaled(point[k], scale)
            with cosine:
                largest, total = Variable(cast(0, FLOAT)), Variable(cast(0, FLOAT))
                for k in span(0, features):
                    largest.value = select(
                        point[k] != point[k],
                        math.nan,
                        maximum(abs(cast(point[k], FLOAT)), largest.value),
                    )
                point[features] = largest.value == 0
                with when(largest.value != 0):
                    for k in span(0, features):
                        x = cast(point[k], FLOAT) / largest.value
                        total.value = fma(x, x, total.value)
                    factor = 1 / sqrt(total.value)
                    for k in span(0, features):
                        point[k] = cast(point[k], FLOAT) / largest.value * factor


def squares(x: Any, count: Any, width: Any, panel: Any) -> Iterator[tuple[Any, list[Variable]]]:
    """A loop over `count` points, a few at a time: their indices, which repeat the last, and their
    squared distances to each of a panel's two vectors of points."""
    size = lanes(x)
    for i in span(0, count, ROWS):
        rows = [minimum(i + r, count - 1) for r in range(ROWS)]
        sums = [[Variable(splat(0, x)) for _ in range(2)] for _ in rows]
        for k in span(0, width):
            columns = [load(panel, k * (2 * size) + part * size) for part in range(2)]
            for row, totals in zip(rows, sums, strict=True):
                for column, total in zip(columns, totals, strict=True):
                    gap = column - x[row * width + k]
                    total.value = fma(gap, gap, total.value)
        yield rows, [total for totals in sums for total in totals]


def factor_of(metric: Any, unit: Any) -> Any:
    """What turns a squared distance between copied points, or else its root, into a cost."""
    return select(metric == COSINE, 0.5, unit)


@traced
def _measure(p: Any, index: Any, worker: Any, dtype: Any) -> None:
    """Two vectors of columns of one problem's costs."""
    size, (n, m), width = lanes(dtype), (p.lengths[0], p.lengths[1]), _width(p)
    panels, factor = p.pitch // (2 * size), factor_of(p.metric, unit_of(p.metric, p.eps, dtype))
    problem, first = index // panels, index % panels * (2 * size)
    x, panel = (
        _points(p, problem, dtype),
        pointer(p.scratch + p.spares_at + worker * p.spare, dtype),
    )
    for lane in span(0, 2 * size):
        y = x + (n + minimum(first + lane, m - 1)) * width
        for k in span(0, width):
            panel[k * (2 * size) + lane] = y[k]
    costs = pointer(p.scratch, dtype) + (problem * n * p.pitch + first)
    for rows, totals in squares(x, n, width, panel):
        with when(p.metric == EUCLIDEAN):
            for total in totals:
                total.value = sqrt(total.value)
        for at, total in enumerate(totals):
            store(costs, rows[at // 2] * p.pitch + at % 2 * size, total.value * factor)


class Tasks(NamedTuple):
    copy: Task
    measure: Task


@functools.cache
def tasks(dtype: Any) -> Tasks:
    """Those for a working type, given as NumPy's."""

    @task(Call)
    def sinkhorn_points(p: Any, index: int, worker: int) -> None:
        _copy(p, index, dtype)

    @task(Call)
    def sinkhorn_distances(p: Any, index: int, worker: int) -> None:
        _measure(p, index, worker, dtype)

    return Tasks(sinkhorn_points, sinkhorn_distances)
