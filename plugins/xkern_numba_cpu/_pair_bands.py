"""The tasks of `pair_gradient`, which sums over both sides in one pass.

The tiles of X are dealt into *bands*. A *step* takes a few problems and one segment of Y. In it,
each band adds its tiles to column sums of its own, which a second run then joins. The sums of a
tile's rows are carried from step to step in scratch. No order depends on the threads.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import write_row
from xkern_numba_cpu._pair_blocks import add_exactly, fill, settled
from xkern_numba_cpu._pair_call import (
    BLOCK,
    EXPANSION,
    FOURTH_RESULT,
    RESULT,
    SECOND_RESULT,
    THIRD_RESULT,
    Area,
    Call,
)
from xkern_numba_cpu._pair_columns import close_block, open_block
from xkern_numba_cpu._pair_tiles import blocks, carry, open_tile, run_stages, settle, write_rows
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    first_lanes,
    fma,
    lanes,
    load,
    minimum,
    pointer,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._tasks import Task, data_address, task
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when


class Band(NamedTuple):
    """A band's sums in scratch, as `_pair_columns.close_block` takes them, block by block."""

    squares: Any
    moments: Any
    errors: Any


def band_length(k: Any, column_outputs: Any, segment: Any, width: int) -> Any:
    """The elements of a `Band`, for a segment of whole blocks."""
    return 2 * (k * width + column_outputs * segment)


@functools.cache
def band_worker(dtype: Any) -> Task:
    """The task that runs bands, or with `merging` joins a block of them.

    It returns whether a user's function raised.
    """

    @task(Call)
    def pair_bands(p: Any, index: int, thread: int) -> bool:
        return _run_items(p, data_address(p), index, thread, dtype)

    return pair_bands


@traced
def _run_items(p: Any, record: Any, index: Any, thread: Any, like: Any) -> Any:
    a = Area(p, p.scratch + thread * p.worker_bytes, like)
    failures = Variable(cast(0, types.int64))
    first_problem, problems, start = (p.step[n] for n in range(3))
    stop = minimum(start + a.segment, a.j)
    each = select(a.merging != 0, (stop - start + BLOCK - 1) // BLOCK, a.bands)
    last = minimum((index + 1) * a.items_per_task, problems * each)
    for item in span(index * a.items_per_task, last):
        own, number = item // each, item % each
        with either(a.merging != 0) as (merge, compute):
            with merge:
                _join_bands(a, first_problem + own, own, start, number * BLOCK, stop)
            with compute:
                failures.value |= _run_band(
                    a, record, first_problem + own, own, number, start, stop
                )
    return failures.value != 0


def _band(a: Area, own: Any, number: Any) -> Band:
    """`own` counts the problems of this step."""
    width = lanes(a.dtype)
    start = (own * a.bands + number) * band_length(a.k, a.column_outputs, a.segment, width)
    squares = pointer(a.p.scratch + a.stored_at, a.dtype) + start
    moments = squares + 2 * a.k * width
    return Band(squares, moments, moments + a.column_outputs * a.segment)


def _has_errors(a: Area, number: Any) -> Any:
    """Whether anything is added to the band's first tile: its other tiles, or the other bands."""
    return (number == 0) | (number + a.bands < a.tiles)


def _run_band(a: Area, record: Any, g: Any, own: Any, number: Any, start: Any, stop: Any) -> Any:
    failures, band = Variable(cast(0, types.int64)), _band(a, own, number)
    expansion, width = a.method == EXPANSION, lanes(a.dtype)
    with when(start == 0):
        fill(band.squares, 2 * a.k * width, 0)
    with when(_has_errors(a, number)):
        fill(band.errors, a.column_outputs * a.segment, 0)
    for tile in span(number, a.tiles, a.bands):
        slot = own * a.tiles + tile
        padded = open_tile(a, tile, slot, start > 0)
        for point in blocks(a, g, start, stop, padded):
            open_block(a)
            failures.value |= run_stages(a, record, g, 0, padded)
            at = (point - start) * a.column_outputs
            close_block(a, tile != number, band.moments + at, band.errors + at, band.squares)
        with either(stop == a.j) as (closing, earlier):
            with closing:
                settle(a, padded)
                write_rows(a, matrix_of(a.p, RESULT, g), 0, a.k)
                write_rows(a, matrix_of(a.p, FOURTH_RESULT, g), a.k + 2, a.outputs - a.k - 2)
                with when(expansion):
                    _add_squares_of_rows(a, band.squares)
            with earlier:
                carry(a, slot, padded)
    return failures.value


def _add_squares_of_rows(a: Area, squares: Any) -> None:
    """`Σ_i x̃²·Σ_j w`, over the pairs that were expanded."""
    width, row_count = lanes(a.dtype), a.row_count
    for k in span(0, a.k):
        total = Variable(splat(0, squares))
        for first in span(0, row_count, a.pitch):
            for at in span(0, a.pitch, width):
                x = load(a.x_centred, first * a.k + k * a.pitch + at)
                weight = load(a.total, first * a.outputs + a.k * a.pitch + at)
                weight = select(first_lanes(row_count - first - at, x), weight, 0)
                total.value = fma(x * weight, x, total.value)
        add_exactly(squares + 2 * k * width, squares + (2 * k + 1) * width, total.value)


def _join_bands(a: Area, g: Any, own: Any, start: Any, offset: Any, stop: Any) -> None:
    """Write the moments of the block at `offset` in the segment, and at the end the squares."""
    width, count = lanes(a.dtype), minimum(stop - start - offset, BLOCK)
    joined, first = _band(a, own, 0), offset * a.column_outputs

    def indices() -> Iterator[Any]:
        for line in span(first, first + BLOCK * a.column_outputs, BLOCK):
            yield from span(line, line + count, width)

    for number in span(1, a.bands):
        band = _band(a, own, number)
        for at in indices():
            add_exactly(joined.moments + at, joined.errors + at, load(band.moments, at))
        with when(_has_errors(a, number)):
            for at in indices():
                store(joined.errors, at, load(joined.errors, at) + load(band.errors, at))
    for at in indices():
        store(joined.moments, at, settled(load(joined.moments, at), load(joined.errors, at)))
    for which, low, high in ((SECOND_RESULT, 0, a.k), (FOURTH_RESULT, a.k, a.column_outputs)):
        result = matrix_of(a.p, which, g)
        for k in span(low, high):
            index = (start + offset) * result.line_stride + (k - low) * result.stride
            line = joined.moments + first + k * BLOCK
            write_row(*result[:2], index, result.line_stride, count, line)
    with when((stop == a.j) & (offset == 0)):
        _join_squares(a, g, own)


def _join_squares(a: Area, g: Any, own: Any) -> None:
    width, result = lanes(a.dtype), matrix_of(a.p, THIRD_RESULT, g)
    for k in span(0, a.k):
        total = _band(a, own, 0).squares + 2 * k * width
        for number in span(1, a.bands):
            other = _band(a, own, number).squares + 2 * k * width
            add_exactly(total, total + width, settled(load(other), load(other, width)))
        a.squares[k] = reduce_sum(settled(load(total), load(total, width)))
    write_row(*result[:2], 0, result.line_stride, a.k, a.squares)
