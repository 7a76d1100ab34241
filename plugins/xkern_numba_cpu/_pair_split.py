"""A float32 matrix of dot products or their powers, as six products of bfloat16 parts on AMX.

Items, runs and segments are those of `_pair_across`. X is split a *strip* of 32 rows at a time, and
meets each block of 32 points of Y. If a worker has room for all the runs of its range of Y, it
keeps them under one of the `_pair_marks`, and each item is a single strip.

Two blocks whose parts the unit would flush or overflow take plain multiply-adds for that run.
Blocks start at multiples of 32, so threads change no bit.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba.core import types

from xkern_numba_cpu import _amx
from xkern_numba_cpu._access import read
from xkern_numba_cpu._amx import BLOCK, SQUARE, TILE
from xkern_numba_cpu._pair_call import BETA, GAMMA
from xkern_numba_cpu._pair_items import item_call, item_task
from xkern_numba_cpu._pair_marks import KEEPING, marked
from xkern_numba_cpu._pair_parts import Points, joined_segments, parts_of, raise_in_place
from xkern_numba_cpu._pair_split_squares import BOUNDS, are_safe, split, squares_of
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    REGISTERS,
    fma,
    lanes,
    load,
    minimum,
    pointer,
    prefetch_to_write,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import Variable, either, outlined, span, when
from xkern_numba_cpu._transposes import copy_transposed

_AHEAD = 2 * BLOCK
"""The columns by which the result is prefetched ahead."""

Call = item_call(
    degree=int,
    marks=int,
    offsets=(int, 3),  # as in `Sides`
    # A worker's bounds of Y, squares of Y and of X, sums, and block of Y as it is.
    buffers=(int, 5),
)


@functools.cache
def worker() -> Task:
    """The task that runs items."""
    return item_task(Call, 8, _run_item, np.float32)


def _run_item(p: Any, index: Any, memory: Any, like: Any) -> None:
    for held in marked(p, index, memory):
        item = _Item(p, index, memory)
        with either(p.merging != 0) as (merge, compute):
            with merge:
                item.merge()
            with compute, _amx.configured():
                item.compute(held)


class _Item:
    """Traces one item."""

    def __init__(self, p: Any, index: Any, memory: Any) -> None:
        kinds = *[types.uint32] * 3, types.float32, types.float32
        self.bounds, self.y_squares, self.x_squares, self.sums, self.plain = (
            pointer(memory + p.buffers[n], kind) for n, kind in enumerate(kinds)
        )
        self.p, part = p, index // p.tiles
        rest, segments = part // p.ranges, select(p.merging != 0, 1, p.segments)
        self.segment, g = rest % segments, rest // segments
        row, point = index % p.tiles * p.rows, part % p.ranges * p.columns
        rows, count = minimum(p.i - row, p.rows), minimum(p.j - point, p.columns)
        self.x, self.y, self.result = (
            Points(
                pointer(z.address, self.sums) + first * z.line_stride, z.line_stride, z.stride, n
            )
            for z, first, n in zip(
                parts_of(p, g), (row, point, row), (rows, count, rows), strict=True
            )
        )
        self.corner = self.result.start + point
        line = (g * p.segments + self.segment) * p.i + row
        self.stored = pointer(p.scratch + p.stored_at, self.sums) + (line * p.sums_pitch + point)
        self.gamma, self.beta = (read(*matrix_of(p, n, g)[:2], 0, self.sums) for n in (GAMMA, BETA))

    def compute(self, held: Any) -> None:
        p, start = self.p, self.segment * self.p.segment
        stop, blocks = minimum(start + p.segment, p.k), squares_of(self.y.count)
        own_bounds = stack(BOUNDS, types.uint32)
        for k in span(start, stop, p.run):
            length = minimum(stop - k, p.run)
            earlier = select(p.marks == KEEPING, (k - start) // p.run * blocks, 0)
            y = self.y._replace(start=self.y.start + k * self.y.stride)
            squares = self.y_squares + earlier * squares_of(p.run) * SQUARE
            bounds = self.bounds + earlier * BOUNDS
            with when(~held):
                split(y, length, squares, bounds, across=True)
            for row in span(0, self.x.count, BLOCK):
                x = _block(self.x._replace(start=self.x.start + k * self.x.stride), row)
                split(x, length, self.x_squares, own_bounds, across=False)
                for n in span(0, blocks):
                    others, block = _block(y, n * BLOCK), stack(BLOCK * BLOCK, types.float32)
                    with either(are_safe(own_bounds, bounds + n * BOUNDS), likely=True) as ways:
                        with ways[0]:
                            deep = squares_of(length)
                            sides = self.x_squares, squares + n * deep * SQUARE
                            _amx.multiply_parts(*sides, x.count, others.count, deep, block)
                        with ways[1]:
                            _multiply_plainly(x, others, length, self.plain, block)
                    self._deliver(block, row, n * BLOCK, k > start, k + length == stop)
                with when((k + length == stop) & (p.segments == 1)):
                    self._raise(row, x.count)

    def _deliver(self, block: Any, row: Any, j: Any, adding: Any, last: Any) -> None:
        """Add a block to the worker's sums. After the last run, the total goes elsewhere."""
        p, whole = self.p, self.p.segments == 1
        rows, count = minimum(self.x.count - row, BLOCK), self.y.count - j
        own = self.sums + (row * p.columns + j * BLOCK)
        pitch = select(whole, self.result.step, p.sums_pitch)
        target = select(whole, self.corner, self.stored) + (row * pitch + j)
        for at in span(0, select(adding | ~last, rows * BLOCK, 0), BLOCK):
            for n in range(0, BLOCK, lanes(block)):
                total = load(block, at + n)
                store(own, at + n, select(adding, total + load(own, at + n), total))
        source, scaled = select(adding, own, block), whole & ((self.gamma != 1) | (self.beta != 0))
        # What lies beyond these points may be another thread's.
        ahead = [minimum(_AHEAD + n, count - 1) for n in (0, TILE)]
        for line in span(0, select(last, rows, 0)):
            for n in ahead:
                prefetch_to_write(target + (line * pitch + n))
            for n in range(0, BLOCK, lanes(block)):
                total = load(source, line * BLOCK + n)
                total = select(scaled, fma(total, self.gamma, self.beta), total)
                store(target + line * pitch, n, total, count - n)

    def merge(self) -> None:
        scaled = (self.gamma != 1) | (self.beta != 0)
        for line in span(0, self.x.count):
            for j, some in vectors(self.y.count, self.sums):
                total = joined_segments(self.p, self.stored + line * self.p.sums_pitch, j, some)
                total = select(scaled, fma(total, self.gamma, self.beta), total)
                store(self.corner + line * self.result.step, j, total, some)
        self._raise(0, self.x.count)

    def _raise(self, row: Any, rows: Any) -> None:
        pitch = self.result.step
        with when(self.p.degree > 1):
            raise_in_place(self.corner + row * pitch, pitch, rows, self.y.count, self.p.degree)


def _block(points: Points, first: Any) -> Points:
    start, count = points.start + first * points.step, minimum(points.count - first, BLOCK)
    return points._replace(start=start, count=count)


@outlined
def _multiply_plainly(x: Points, y: Points, length: Any, stage: Any, block: Any) -> None:
    """The block from the points as they are. The stage has room for those of Y."""
    across = range(0, BLOCK, lanes(block))
    height, transposed = REGISTERS // 2 // len(across), y.stride != 1
    with when(~transposed):
        copy_transposed(y.start, y.step, y.count, length, stage, BLOCK)
    right, stride = select(transposed, y.start, stage), select(transposed, y.stride, BLOCK)
    for first in span(0, x.count, height):
        rows = [x.start + minimum(first + n, x.count - 1) * x.step for n in range(height)]
        totals = [[Variable(splat(0, block)) for _ in across] for _ in rows]
        for k in span(0, length):
            others = [load(right + k * stride, at, y.count - at) for at in across]
            for row, line in zip(rows, totals, strict=True):
                for other, total in zip(others, line, strict=True):
                    total.value = fma(other, row[k * x.stride], total.value)
        for n, line in enumerate(totals):
            for at, total in zip(across, line, strict=True):
                store(block, (first + n) * BLOCK + at, total.value)
