"""A float16 or bfloat16 matrix of dot products or their powers, summed in float32.

Items, runs and segments are those of `_pair_across`. X is copied into words, a *strip* of rows at
a time. Each strip's sums are rounded into the result after their last run, while they are near.

The register tiles are those of `_pair_across`, on panels of words, or those of `_pair_thin`, which
go *along* the features of Y where it lies. Pairs of bfloat16 are multiplied at twice the rate of
float32, or in the blocks of `_amx`. Those that may meet a subnormal number take slower tiles, which
give all others the same bits. So threads change no bit, and the matrix of a set with itself is
exactly symmetric.
"""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
from numba.core import types

from xkern_numba_cpu import _pair_half_blocks, _pair_thin
from xkern_numba_cpu._access import read
from xkern_numba_cpu._halves import may_flush, narrowed
from xkern_numba_cpu._pair_across_tiles import add_run, add_run_slowly
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import BETA, GAMMA, RESULT, X, Y
from xkern_numba_cpu._pair_half_words import (
    copy_columns,
    copy_rows,
    pack,
    row_pitch,
    scan,
    words_of,
)
from xkern_numba_cpu._pair_items import item_call, item_task
from xkern_numba_cpu._pair_marks import marked
from xkern_numba_cpu._pair_parts import Points, Sums, joined_segments
from xkern_numba_cpu._pair_profiles import whole_power
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    AMX,
    BFLOAT16_PAIRS,
    fma,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    pointer,
    reduce_min,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import Variable, Vector, cast, either, outlined, span, when
from xkern_numba_cpu._transposes import copy_transposed

STACK_BYTES = 32 << 10
_PANEL_AHEAD = 8
ACROSS, ALONG, BLOCKS = "across packed points", "along the features", "in blocks of AMX"

Call = item_call(
    **dict.fromkeys(("degree", "strip", "pitch"), int),  # the last is that of a worker's sums
    **dict.fromkeys(("block", "height"), int),  # the points of Y and X that go along together
    marks=int,
    # A worker's panels, stage, sums, transposed sums and least rank of Y, as offsets in bytes.
    buffers=(int, 5),
)


def goes_in_pairs(name: str) -> bool:
    return name == "bfloat16" and BFLOAT16_PAIRS


@functools.cache
def worker(name: str, way: str) -> Task:
    """The task that runs items of the type `name`."""
    return item_task(Call, STACK_BYTES, _run_item, np.float32, name, way)


def _run_item(p: Any, index: Any, memory: Any, like: Any, name: str, way: str) -> None:
    for held in marked(p, index, memory) if way == BLOCKS else [cast(False, types.boolean)]:
        _Item(p, index, memory, name, way).trace(held)


class _Item:
    """Traces one item."""

    def __init__(self, p: Any, index: Any, memory: Any, name: str, way: str) -> None:
        self.p, self.name, self.way, self.merging = p, name, way, p.merging != 0
        self.paired = goes_in_pairs(name) or way == BLOCKS
        word = types.uint32 if self.paired else types.float32
        self.panels, self.stage = (pointer(memory + p.buffers[n], word) for n in (0, 1))
        own, self.turned = (pointer(memory + p.buffers[n], types.float32) for n in (2, 3))
        rest, segments = index // p.ranges // p.tiles, select(self.merging, 1, p.segments)
        self.segment, self.g = rest % segments, rest // segments
        self.row, self.point = index % p.tiles * p.rows, index // p.tiles % p.ranges * p.columns
        self.rows = minimum(p.i - self.row, p.rows)
        self.count = minimum(p.j - self.point, p.columns)
        line = (self.g * p.segments + self.segment) * p.i + self.row
        stored = pointer(p.scratch + p.stored_at, own) + (line * p.sums_pitch + self.point)
        self.sums = select(p.segments > 1, stored, own)
        self.pitch = select(p.segments > 1, p.sums_pitch, p.pitch)
        self.least = [stack(lanes(types.uint16), types.uint16) for _ in (X, Y)]
        if way == BLOCKS:
            self.least[Y] = pointer(memory + p.buffers[4], types.uint16)
        self.gamma, self.beta = (read(*matrix_of(p, n, self.g)[:2], 0, own) for n in (GAMMA, BETA))
        # Whether tiles of pairs write the result themselves. No sum may be subnormal then.
        plain = (
            (self.gamma == 1) & (self.beta == 0) & (p.degree == 1) & (self.paired and way != ALONG)
        )
        self.direct = Variable(plain & (matrix_of(p, RESULT, self.g).stride == 1) & ~self.merging)

    def trace(self, held: Any) -> None:
        p, start = self.p, self.segment * self.p.segment
        stop = select(self.merging, 1, minimum(start + p.segment, p.k))
        for k in span(start, stop, p.run):
            length, y = minimum(stop - k, p.run), self._points(Y, self.point, self.count, k)
            last = self.merging | (p.segments == 1) & (k + length == stop)
            with when(~self.merging & ~held):
                self._pack(y, length)
            for first in span(0, self.rows, p.strip):
                rows = minimum(self.rows - first, p.strip)
                x = self._points(X, self.row + first, rows, k)
                result = self._points(RESULT, self.row + first, rows, self.point)
                # With a single run, every strip has the same place.
                own = self.sums + select(p.k > p.run, first * self.pitch, 0)
                sums = Sums(own, self.pitch, k > start, False, self.gamma, self.beta)
                with either(self.merging) as (merge, compute):
                    with merge:
                        self._merge(own, rows)
                    with compute:
                        if self.way == ALONG:
                            self._along(x, y, length, sums)
                        elif self.way == BLOCKS:
                            self._in_blocks(x, length, sums, last, result)
                        else:
                            self._across(x, length, sums, last, result)
                with when(last & ~self.direct.value):
                    self._finish(own, result)

    def _points(self, which: int, first: Any, count: Any, k: Any) -> Points:
        address, _, step, stride = matrix_of(self.p, which, self.g)
        start = pointer(address, types.uint16) + (first * step + k * stride)
        return Points(start, step, stride, count)

    def _fresh(self, which: int) -> Any:
        """The least rank of a side, before it has any numbers."""
        store(self.least[which], 0, splat(0xFFFF, types.uint16))
        return self.least[which]

    def _pack(self, y: Points, length: Any) -> None:
        if self.way == BLOCKS:
            _pair_half_blocks.pack_padded(y, length, self.panels, self.stage, self._fresh(Y))
        elif self.way == ACROSS:
            words = words_of(length, self.panels)
            pack(y, length, self.panels, self.stage, self._fresh(Y), self.name, words)

    def _copy(self, x: Points, length: Any, columns: Any) -> Points:
        """A strip in words: as rows in the stage, or if transposed as a panel at `columns`."""
        words, least = words_of(length, columns), self._fresh(X)
        pitch = row_pitch(words, columns)
        with either(x.step == 1) as (transposed, rows):
            with transposed:
                copy_columns(x, length, columns, words, least, name=self.name)
            with rows:
                copy_rows(x, length, self.stage, pitch, least, name=self.name)
        stride = select(x.step == 1, VECTORS * lanes(columns), 1)
        return Points(self.stage, select(x.step == 1, 1, pitch), stride, x.count)

    def _across(self, x: Points, length: Any, sums: Sums, last: Any, result: Points) -> None:
        x, words = self._copy(x, length, self.stage), words_of(length, self.stage)
        width = VECTORS * lanes(self.stage)
        y = Points(self.panels, width * words, width, self.count, _PANEL_AHEAD * width)
        if not self.paired:
            add_run(x, y, words, sums, False, self.stage)
            return
        with either(self._may_flush()) as (slowly, quickly):
            with slowly:
                add_run_slowly(x, y, words, sums)
                self.direct.value = False
            with quickly:
                rounded = last & self.direct.value, result.start, result.step
                add_run(x, y, words, sums._replace(rounded=rounded), False, self.stage)

    def _in_blocks(self, x: Points, length: Any, sums: Sums, last: Any, result: Points) -> None:
        x = _pair_half_blocks.copy_padded(x, length, self.stage, self._fresh(X))
        depth = _pair_half_blocks.depth_of(length)
        add = functools.partial(_pair_half_blocks.add_run, x, self.panels, self.count, depth)
        with either(self._may_flush() | (not AMX)) as (slowly, quickly):
            with slowly:
                add(sums, slowly=True)
                self.direct.value = False
            with quickly:
                if AMX:
                    rounded = last & self.direct.value, result.start, result.step
                    add(sums._replace(rounded=rounded), slowly=False)

    def _along(self, x: Points, y: Points, length: Any, sums: Sums) -> None:
        stride, words = self._copy(x, length, self.panels).stride, words_of(length, self.stage)
        pitch = row_pitch(words, self.stage)
        with when(stride > 1):
            # Four rows are transposed in vectors, and fewer would not be.
            copy_transposed(self.panels, stride, words, maximum(x.count, 4), self.stage, pitch)

        def add(j: Any, points: Points, height: Any, slowly: bool = False) -> None:
            for row in span(0, x.count, height):
                rows = Points(self.stage + row * pitch, pitch, 1, minimum(x.count - row, height))
                if self.paired:
                    rows = rows._replace(start=pointer(rows.start, y.start), step=2 * pitch)
                part = sums._replace(start=sums.start + (row * sums.pitch + j))
                _pair_thin.add_run(rows, points, length, part, 1, self.name, slowly)

        for j, some in _pair_thin.blocks(y.count, self.p.block):
            points = Points(y.start + j * y.step, y.step, 1, some, self.p.block * y.step)
            if not self.paired:
                add(j, points, self.p.height)
                continue
            scan(points, length, self._fresh(Y))
            with either(self._may_flush()) as (slowly, quickly):
                with slowly:
                    add(j, points, 1, slowly=True)
                with quickly:
                    add(j, points, self.p.height)

    def _may_flush(self) -> Any:
        return may_flush(*(cast(reduce_min(load(least)), types.int64) for least in self.least))

    def _merge(self, sums: Any, rows: Any) -> None:
        for line in span(0, rows * self.pitch, self.pitch):
            for j, some in vectors(self.count, sums):
                store(sums + line, j, joined_segments(self.p, sums + line, j, some), some)

    def _finish(self, sums: Any, result: Points) -> None:
        turn, rows = result.stride != 1, result.count
        with when(turn):
            copy_transposed(sums, self.pitch, rows, self.count, self.turned, rows)
        lines, length = select(turn, self.count, rows), select(turn, rows, self.count)
        source = Points(select(turn, self.turned, sums), select(turn, rows, self.pitch), 1, lines)
        target = Points(result.start, select(turn, result.stride, result.step), 1, lines)
        _round(source, target, length, self.gamma, self.beta, self.p.degree, name=self.name)


@outlined
def _round(
    sums: Points, target: Points, length: Any, gamma: Any, beta: Any, degree: Any, *, name: str
) -> None:
    """Scale rows of sums, raise them and write them. Rows that adjoin count as one."""
    flat = (sums.step == length) & (target.step == length)
    like = cast(0, Vector(types.float32, 2 * lanes(sums.start)))
    for line in span(0, select(flat, 1, sums.count)):
        source, row = sums.start + line * sums.step, target.start + line * target.step
        for j, some in vectors(select(flat, sums.count * length, length), like):
            value = Variable(fma(load_like(like, source, j, some), gamma, beta))
            with when(degree > 1, likely=False):
                value.value = whole_power(value.value, degree)
            store(row, j, narrowed(value.value, name), some)
