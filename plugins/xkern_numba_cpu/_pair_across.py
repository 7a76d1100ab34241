"""A matrix of dot products or their powers, in vectors that run across the points of Y.

X is broadcast from where it lies, or if it is large and transposed and meets many points, from a
*stage* that holds a few rows. Y is taken as *panels* of `VECTORS` vectors: in place if it is
transposed and small or meets few points, and otherwise packed. An *item* is a tile of the rows of X
against a range of the rows of Y, over a *segment* of the features. A few rows and a panel sum a
*run* of features in registers, and add it straight to the result if there is one segment and its
layout allows. Every pair takes its terms in order, or in a fixed turn where X has very few points.
So threads change no bit, and the matrix of a set with itself is exactly symmetric.

It is bound by the multiply-add units, or by memory where there are few features or X is thin.
"""

from __future__ import annotations

import functools
from typing import Any

from xkern_numba_cpu._access import read
from xkern_numba_cpu._pair_across_tiles import add_interleaved, add_run
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import BETA, GAMMA
from xkern_numba_cpu._pair_items import item_call, item_task
from xkern_numba_cpu._pair_parts import (
    Coming,
    Points,
    Sums,
    joined_segments,
    parts_of,
    raise_in_place,
)
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    fma,
    lanes,
    load,
    minimum,
    pinned,
    pointer,
    prefetch,
    select,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import either, outlined, span, when
from xkern_numba_cpu._transposes import copy_transposed, gathered

STACK_BYTES = 32 << 10
_GATHERED = 4
"""The most features for which gathering beats transposing."""
_FLAT = 12
"""The most features for which points that adjoin are transposed as a whole, and not in panels."""

Call = item_call(
    **dict.fromkeys(
        ("packed", "staged", "direct", "private", "fetching", "degree", "interleaved"), int
    ),
    offsets=(int, 3),  # as in `Sides`
    ahead=int,  # the elements from a vector of Y to the one that is prefetched
    buffers=(int, 3),  # a worker's panels, staged rows and sums, as offsets in bytes
)


@functools.cache
def worker(dtype: Any) -> Task:
    """The task that runs items."""
    return item_task(Call, STACK_BYTES, _run_item, dtype)


def _run_item(p: Any, index: Any, memory: Any, like: Any) -> None:
    panels, stage, own_sums = (pointer(memory + p.buffers[n], like) for n in range(3))
    merging, rest, width = p.merging != 0, index // p.ranges // p.tiles, VECTORS * lanes(panels)
    segment, g = select(merging, 0, rest % p.segments), select(merging, rest, rest // p.segments)
    row, point = index % p.tiles * p.rows, index // p.tiles % p.ranges * p.columns
    rows, count = minimum(p.i - row, p.rows), minimum(p.j - point, p.columns)
    x, y, result = parts_of(p, g)
    corner = pointer(result.address, panels) + row * result.line_stride + point * result.stride
    direct, packed, partial = p.direct != 0, p.packed != 0, (p.segments > 1) & ~merging
    stored = pointer(p.scratch + p.stored_at, panels) + point
    stored += ((g * p.segments + segment) * p.i + row) * p.sums_pitch
    goal = select(partial, stored, select(direct, corner, own_sums))
    goal_pitch = select(partial, p.sums_pitch, select(direct, result.line_stride, p.columns))
    private = (p.private != 0) & (partial | direct) & ~merging
    target, pitch = select(private, own_sums, goal), select(private, p.columns, goal_pitch)
    gamma, beta = (read(*matrix_of(p, which, g)[:2], 0, panels) for which in (GAMMA, BETA))
    scaled = ~partial & ((gamma != 1) | (beta != 0))
    start = segment * p.segment
    stop = select(merging, 0, minimum(start + p.segment, p.k))
    for k in span(start, stop, p.run):
        length = minimum(stop - k, p.run)
        left = pointer(x.address, panels) + row * x.line_stride + k * x.stride
        right = pointer(y.address, panels) + point * y.line_stride + k * y.stride
        # Panels of few features would each take a copy that is too short to repay its start.
        flat = packed & (y.stride == 1) & (y.line_stride == length) & (length <= _FLAT)
        with when(flat):
            copy_transposed(right, y.line_stride, count, length, panels, p.columns)
        with when(packed & ~flat):
            _pack(Points(right, y.line_stride, y.stride, count), length, panels)
        stride = select(flat, p.columns, select(packed, width, y.stride))
        steps = select(packed & ~flat, width * length, width), stride
        others = Points(select(packed, panels, right), *steps, count, p.ahead)
        sums = Sums(target, pitch, k > start, scaled & (k + length == stop), gamma, beta)
        own = Points(left, x.line_stride, x.stride, rows)
        later = select(p.fetching != 0, minimum(stop - k - length, p.run), 0)
        coming = _coming(
            Points(right + length * y.stride, y.line_stride, y.stride, count), later, p
        )
        whole = select(p.interleaved != 0, count - count % width, count)
        with when(whole > 0):
            add_run(own, others._replace(count=whole), length, sums, p.staged != 0, stage, coming)
        with when(whole < count):
            add_interleaved(own, others, length, sums)
    for line in span(0, select(merging, rows, 0)):
        for j, some in vectors(count, panels):
            total = joined_segments(p, stored + line * p.sums_pitch, j, some)
            store(target + line * pitch, j, select(scaled, fma(total, gamma, beta), total), some)
    with when(~partial & (p.degree > 1)):
        raise_in_place(target, pitch, rows, count, p.degree)
    for line in span(0, select(private, rows, 0)):
        for j, some in vectors(count, panels):
            prefetch(goal + (line + 2) * goal_pitch, j)
            store(goal + line * goal_pitch, j, load(target + line * pitch, j), some)
    with when(~direct & ~partial):
        _write(own_sums, p.columns, rows, count, corner, result)


def _coming(points: Points, length: Any, p: Any) -> Coming:
    """The next run's points, which would otherwise come from a farther cache as they are packed."""
    start, step, stride, count, _ = points
    transposed = step == 1
    lines = select(transposed, length, select(length > 0, count, 0))
    return Coming(
        start,
        select(transposed, stride, step),
        select(transposed, count, length),
        lines,
        p.fetching,
    )


def _write(sums: Any, pitch: Any, rows: Any, count: Any, corner: Any, result: Any) -> None:
    with either(result.line_stride == 1) as (transposed, scattered):
        with transposed:
            copy_transposed(sums, pitch, rows, count, corner, result.stride)
        with scattered:
            for line in span(0, rows):
                target, source = corner + line * result.line_stride, sums + line * pitch
                for j in span(0, count):
                    target[j * result.stride] = source[j]


@outlined
def _pack(points: Points, length: Any, panels: Any) -> None:
    """The lanes beyond the last point hold anything."""
    (y, step, stride, count, _), width = points, VECTORS * lanes(panels)
    whole = count - count % width
    with either(step == 1) as (transposed, other):
        with transposed:
            for k in span(0, length):
                source, target = y + k * stride, panels + k * width
                for j in span(0, whole, width):
                    prefetch(source, 8 * stride + j)
                    for at in range(0, width, lanes(y)):
                        store(target, j * length + at, load(source, j + at))
                for j in span(whole, count, lanes(y)):
                    store(target, whole * (length - 1) + j, load(source, j, count - j))
        with other, either((stride == 1) & (length > _GATHERED)) as (rows, scattered):
            with rows:
                for j in span(0, count, width):
                    some = minimum(count - j, width)
                    copy_transposed(y + j * step, step, some, length, panels + j * length, width)
            with scattered:
                for j in span(0, whole, width):
                    for k in span(0, length):
                        for at in range(0, width, lanes(y)):
                            vector = gathered(pinned(y + (j + at) * step + k * stride), step)
                            store(panels, j * length + k * width + at, vector)
                for k in span(0, length):
                    for j in span(whole, count):
                        panels[whole * (length - 1) + k * width + j] = y[j * step + k * stride]
