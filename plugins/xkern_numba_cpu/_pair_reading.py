"""Copies points of any type and strides into rows or into panels."""

from __future__ import annotations

from typing import Any

from xkern_numba_cpu._access import CODES, read_row
from xkern_numba_cpu._pair_call import BLOCK
from xkern_numba_cpu._panels import Matrix
from xkern_numba_cpu._simd import (
    lanes,
    load,
    minimum,
    pinned,
    pointer,
    prefetch,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._trace import either, element, outlined, span, when
from xkern_numba_cpu._transposes import copy_transposed, gathered

_STAGED = 272
"""The columns of a panel that are transposed at once, within the first-level cache."""
_STREAMS = 16
"""The features of transposed points that are read side by side."""
_PANELS_AHEAD = 4


@outlined
def read_rows(source: Matrix, first: Any, lines: Any, count: Any, target: Any, pitch: Any) -> None:
    """`target[line, k] = source[first + line, k]` for k below `count`."""
    address, code, line_stride, stride = source
    stride = select(count == 1, line_stride, stride)
    joined = (pitch == count) & (line_stride == count * stride)
    width, in_place = lanes(target), _is_native(source, target) & (line_stride == 1)
    with either((abs(line_stride) < abs(stride)) & (minimum(lines, count) >= width)) as (
        down,
        along,
    ):
        with down:
            columns = stack(width * BLOCK, target)
            for k in span(0, count, width):
                for line in span(0, lines, BLOCK):
                    some, length = minimum(count - k, width), minimum(lines - line, BLOCK)
                    index = (first + line) * line_stride + k * stride
                    own = pointer(address, target) + index
                    for n in span(0, some):
                        with either(in_place) as (ahead, convert):
                            with ahead:
                                _prefetch_row(own + (n + 2 * _STREAMS) * stride, length)
                            with convert:
                                row = columns + n * BLOCK
                                read_row(
                                    address, code, index + n * stride, line_stride, length, row
                                )
                    square = select(in_place, own, columns), select(in_place, stride, BLOCK)
                    copy_transposed(*square, some, length, target + line * pitch + k, pitch)
        with along:
            for line in span(0, select(joined, 1, lines)):
                index, length = (first + line) * line_stride, select(joined, lines * count, count)
                own, row = pointer(address, target) + index, target + line * pitch
                done = select(_is_native(source, target) & (stride != 1), length & -width, 0)
                for k in span(0, done, width):
                    store(row, k, gathered(pinned(own + k * stride), stride))
                read_row(address, code, index + done * stride, stride, length - done, row + done)


@outlined
def read_panels(
    source: Matrix, columns: Any, rows: Any, pitch: Any, staging: Any, target: Any
) -> None:
    """Pack ranges (start, count) of rows and columns. The last row repeats to fill its panel."""
    address, code, line_stride, stride = source
    (column, count), (first_row, row_count) = columns, rows
    downwards = (count < lanes(target)) | (abs(line_stride) < abs(stride))
    in_place = _is_native(source, target) & (select(downwards, line_stride, stride) == 1)
    depth = select(downwards, _STREAMS, count)
    for start in span(0, count, depth):
        stop = minimum(start + depth, count)
        # After the last features come later rows.
        ahead = select(stop < count, _STREAMS * stride, _PANELS_AHEAD * pitch)
        for first in span(0, row_count, pitch):
            lines, panel = minimum(row_count - first, pitch), target + first * count
            index = (first_row + first) * line_stride + column * stride
            own = pointer(address, target) + index
            with either(downwards) as (down, along):
                with down:
                    for k in span(start, stop):
                        with either(in_place & (lines == pitch)) as (copy, convert):
                            with copy:
                                prefetch(own, k * stride + ahead)
                                for at in span(0, pitch, lanes(target)):
                                    store(panel, k * pitch + at, load(own, k * stride + at))
                            with convert:
                                row = panel + k * pitch
                                read_row(address, code, index + k * stride, line_stride, lines, row)
                with along:
                    for k in span(0, count, _STAGED):
                        length = minimum(count - k, _STAGED)
                        for line in span(0, select(in_place, 0, lines)):
                            at = index + line * line_stride + k * stride
                            read_row(address, code, at, stride, length, staging + line * length)
                        strip = select(in_place, own + k, staging)
                        strip_pitch = select(in_place, line_stride, length)
                        copy_transposed(strip, strip_pitch, lines, length, panel + k * pitch, pitch)
            with when(lines < pitch):
                for k in span(start * pitch, stop * pitch, pitch):
                    last = splat(panel[k + lines - 1], panel)
                    for at, rest in vectors(pitch - lines, panel):
                        store(panel + k + lines, at, last, rest)


def _is_native(source: Matrix, like: Any) -> Any:
    return source.code == CODES[element(like).name]


def _prefetch_row(row: Any, count: Any) -> None:
    line = 512 // element(row).bitwidth
    for at in span(0, count + line - 1, line):
        prefetch(row, at)
