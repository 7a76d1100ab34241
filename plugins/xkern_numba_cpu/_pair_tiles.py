"""The tasks of the pair primitives: they pack items, call the stages, and write the results."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import CODES, write_row
from xkern_numba_cpu._math import LN2, exp2_factors, format_of, log
from xkern_numba_cpu._pair_blocks import add_exactly, fill, settled
from xkern_numba_cpu._pair_call import (
    BLOCK,
    EXPANSION,
    LOG,
    MATRIX,
    MOMENT,
    RESULT,
    SECOND_RESULT,
    STAGES,
    WANTED,
    Area,
    Call,
)
from xkern_numba_cpu._pair_consumers import add_expanded_part
from xkern_numba_cpu._pair_packing import pack_block, pack_originals, pack_row_offsets, pack_tile
from xkern_numba_cpu._pair_profiles import raise_top
from xkern_numba_cpu._panels import Matrix, matrix_of
from xkern_numba_cpu._simd import (
    fma,
    lanes,
    load,
    maximum,
    minimum,
    pointer,
    select,
    splat,
    store,
)
from xkern_numba_cpu._tasks import Task, data_address, invoke, task
from xkern_numba_cpu._trace import Variable, cast, either, outlined, span, traced, when
from xkern_numba_cpu._transposes import copy_transposed


@functools.cache
def worker(dtype: Any) -> Task:
    """The task that runs items. It returns whether a user's function raised.

    Where Y is cut into segments, a second run with `merging` set joins them, a tile to an item.
    So that Ctrl-C is heard, long items run a few at a time and in *steps*: the first item, and a
    range of each one's segment. Steps change no bit.
    """

    @task(Call)
    def pair_items(p: Any, index: int, thread: int) -> bool:
        return _run_items(p, data_address(p), index, thread, dtype)

    return pair_items


@traced
def _run_items(p: Any, record: Any, index: Any, thread: Any, like: Any) -> Any:
    a = Area(p, p.scratch + thread * p.worker_bytes, like)
    failures = Variable(cast(0, types.int64))
    merging, cut = a.merging != 0, (a.kind != MATRIX) & (a.segments > 1)
    per_tile = select(merging, 1, a.segments)
    first_item, low, high = (p.step[n] for n in range(3))
    last = minimum((index + 1) * a.items_per_task, a.items - first_item)
    for own in span(index * a.items_per_task, last):
        item = first_item + own
        tile, segment = item // per_tile, item % per_tile
        # A triangle's longest tiles go first, so that threads finish together.
        place = select(a.symmetric != 0, a.tiles - 1 - tile % a.tiles, tile % a.tiles)
        padded = open_tile(a, place, own, low > 0)
        with either(merging) as (merge, compute):
            with merge:
                for stored in span(tile * a.segments, (tile + 1) * a.segments):
                    _take_segment(a, stored, padded)
            with compute:
                start = segment * a.segment
                g = tile // a.tiles
                failures.value |= _run_segment(a, record, g, start + low, start + high, padded)
        with either(high < a.segment) as (unfinished, finished):
            with unfinished:
                carry(a, own, padded)
            with finished:
                settle(a, padded)
                with either(cut & ~merging) as (wait, write):
                    with wait:
                        _store_segment(a, item, padded)
                    with write:
                        _write_sums(a, tile // a.tiles)
    return failures.value != 0


def open_tile(a: Area, tile: Any, slot: Any, resuming: Any) -> Any:
    """Clear a tile's sums, or take them from a slot of `carry`. Gives its rows, in whole panels."""
    row_count = minimum(a.i - tile * a.rows, a.rows)
    a.set(first_row=tile * a.rows, row_count=row_count)
    padded = (row_count + a.pitch - 1) // a.pitch * a.pitch
    for sums in (a.partial, a.total, a.error):
        fill(sums, padded * a.outputs, 0)
    fill(a.tops, padded, -(2.0 ** format_of(a.dtype).bias))
    with when(resuming):
        for sums, kept, count in _carried(a, slot, padded):
            _copy(kept, sums, count)
    return padded


def carry(a: Area, slot: Any, padded: Any) -> None:
    """Keep the tile's sums for the next step."""
    for sums, kept, count in _carried(a, slot, padded):
        _copy(sums, kept, count)


def _carried(a: Area, slot: Any, padded: Any) -> list[tuple[Any, Any, Any]]:
    length, count = a.rows * a.outputs, padded * a.outputs
    kept = pointer(a.p.scratch + a.carried_at, a.dtype) + slot * (2 * length + a.rows)
    return [
        (a.total, kept, count),
        (a.error, kept + length, count),
        (a.tops, kept + 2 * length, padded),
    ]


def _copy(source: Any, target: Any, count: Any) -> None:
    for at in span(0, count, lanes(source)):
        store(target, at, load(source, at))


def _run_segment(a: Area, record: Any, g: Any, start: Any, stop: Any, padded: Any) -> Any:
    failures = Variable(cast(0, types.int64))
    # A symmetric matrix is computed where j ≤ i.
    triangle, first_row = a.symmetric != 0, a.first_row
    # Blocks stay whole, because their size decides how they are repaired, and so the bits.
    edge = _end_of_block(a, first_row + a.row_count - 1)
    stop = minimum(minimum(stop, a.j), select(triangle, edge, a.j))
    result = matrix_of(a.p, RESULT, g)
    direct = ~triangle & (result.code == CODES[a.dtype.name]) & (result.line_stride == 1)
    a.set(problem=g, direct_rows=select(direct, a.row_count // a.pitch * a.pitch, 0))
    for point in blocks(a, g, start, stop, padded):
        skipped = select(triangle, maximum(point - first_row, 0) // a.pitch * a.pitch, 0)
        failures.value |= run_stages(a, record, g, skipped, padded)
        with when(a.kind == MATRIX):
            _write_block(a, g)
    return failures.value


def _end_of_block(a: Area, point: Any) -> Any:
    within = point % a.group
    return point - within + minimum((within // a.block + 1) * a.block, a.group)


def blocks(a: Area, g: Any, start: Any, stop: Any, padded: Any) -> Iterator[Any]:
    """A run-time loop over the blocks of a segment, by first point, which packs and flushes."""
    with when(start < stop):
        pack_tile(a, g)
    for group in span(start, stop, a.group):
        for panel in span(0, padded // a.pitch):
            a.skipping[panel] = 0
        end = minimum(group + a.group, stop)
        for point in span(group, end, a.block):
            a.set(first_point=point, count=minimum(end - point, a.block))
            pack_block(a, g)
            yield point
        with when((a.kind >= MOMENT) & (a.method == EXPANSION)):
            add_expanded_part(a)
        _flush(a, padded)


def run_stages(a: Area, record: Any, g: Any, start: Any, stop: Any) -> Any:
    """Put a range of the tile's rows through the stages. Gives 0 unless a function raised."""
    failures, stages = Variable(cast(0, types.int64)), [a.p.stages[n] for n in range(STAGES)]
    for first in span(start, stop, a.pitch):
        invoke(stages[0], record, a.address, first)
        with when(a.originals == WANTED, likely=False):
            pack_originals(a, g)
            invoke(stages[0], record, a.address, first)
        for function in stages[1:]:
            with when(function != 0):
                failures.value |= invoke(function, record, a.address, first)
    return failures.value


def _flush(a: Area, padded: Any) -> None:
    """Move `partial` into `total`, keeping the rounding error."""
    for at in span(0, padded * a.outputs, lanes(a.dtype)):
        add_exactly(a.total + at, a.error + at, load(a.partial, at))
        store(a.partial, at, splat(0, a.dtype))


def settle(a: Area, padded: Any) -> None:
    for at in span(0, padded * a.outputs, lanes(a.dtype)):
        store(a.total, at, settled(load(a.total, at), load(a.error, at)))


def _stored(a: Area, item: Any) -> tuple[Any, Any]:
    """Where an item's `tops` and sums wait to be merged."""
    tops = pointer(a.p.scratch + a.stored_at, a.dtype) + item * a.rows * (a.outputs + 1)
    return tops, tops + a.rows


def _store_segment(a: Area, item: Any, padded: Any) -> None:
    tops, sums = _stored(a, item)
    _copy(a.tops, tops, padded)
    _copy(a.total, sums, padded * a.outputs)


def _take_segment(a: Area, item: Any, padded: Any) -> None:
    tops, sums = _stored(a, item)
    for at in span(0, padded * a.outputs, lanes(sums)):
        part = Variable(load(sums, at))
        with when(a.kind == LOG):
            part.value *= exp2_factors(load(tops, at) - raise_top(a, at, load(tops, at)))[1]
        store(a.partial, at, part.value)
    _flush(a, padded)


def _write_sums(a: Area, g: Any) -> None:
    with when(a.kind == LOG):
        _add_logarithms(a, g)
    write_rows(a, matrix_of(a.p, RESULT, g), 0, select(a.kind == MOMENT, a.k, a.outputs))
    with when(a.kind == MOMENT):
        write_rows(a, matrix_of(a.p, SECOND_RESULT, g), a.k + 1, 1)


def write_rows(a: Area, result: Matrix, start: Any, columns: Any) -> None:
    """Write some of the tile's `total`, from output `start` on."""
    _write_panels(
        result,
        (a.first_row, a.row_count),
        columns,
        a.total + start * a.pitch,
        (a.pitch, a.outputs),
        a.staging,
    )


@outlined
def _write_panels(
    result: Matrix, rows: Any, columns: Any, source: Any, sizes: Any, staging: Any
) -> None:
    (first_row, row_count), (pitch, outputs), width = rows, sizes, lanes(source)
    address, code, line_stride, stride = result
    for first in span(0, row_count, pitch):
        lines, panel = minimum(row_count - first, pitch), source + first * outputs
        index = (first_row + first) * line_stride
        with either((columns < width) | (abs(line_stride) < abs(stride))) as (down, along):
            with down:
                for k in span(0, columns):
                    write_row(
                        address, code, index + k * stride, line_stride, lines, panel + k * pitch
                    )
            with along:
                for k in span(0, columns, BLOCK):
                    count = minimum(columns - k, BLOCK)
                    copy_transposed(panel + k * pitch, pitch, count, lines, staging, BLOCK)
                    for line in span(0, lines):
                        start = index + line * line_stride + k * stride
                        write_row(address, code, start, stride, count, staging + line * BLOCK)


def _add_logarithms(a: Area, g: Any) -> None:
    pack_row_offsets(a, g)
    for row in span(0, a.row_count, lanes(a.dtype)):
        shift = fma(load(a.tops, row), LN2, load(a.d_offsets, row))
        store(a.total, row, shift + log(load(a.total, row)))


def _write_block(a: Area, g: Any) -> None:
    result, width = matrix_of(a.p, RESULT, g), lanes(a.dtype)
    first_row, row_count, point, count = a.first_row, a.row_count, a.first_point, a.count
    triangle = a.symmetric != 0
    # A result whose contiguous axis is j takes the block by transposing it in registers.
    turned = ~triangle & (result.code == CODES[a.dtype.name]) & (result.stride == 1)
    turned &= (a.direct_rows == 0) & (count >= width)
    with when(turned):
        pitch = result.line_stride
        corner = pointer(result.address, a.dtype) + first_row * pitch + point
        for first in span(0, row_count, 2 * width):
            lines = minimum(row_count - first, 2 * width)
            copy_transposed(a.finished + first, a.rows, count, lines, corner + first * pitch, pitch)
    for j in span(0, select(~turned & (a.direct_rows < row_count), count, 0)):
        skipped = select(triangle, maximum(point + j - first_row, 0), a.direct_rows)
        index = (first_row + skipped) * result.line_stride + (point + j) * result.stride
        line = a.finished + j * a.rows + skipped
        write_row(*result[:2], index, result.line_stride, maximum(row_count - skipped, 0), line)
    start = maximum(point - first_row, 0) & -width
    for first in span(start, select(triangle, row_count, 0), width):
        copy_transposed(a.finished + first, a.rows, count, width, a.staging, BLOCK)
        for row in span(first, minimum(first + width, row_count)):
            index = point * result.line_stride + (first_row + row) * result.stride
            length = maximum(minimum(first_row + row - point, count), 0)
            line = a.staging + (row - first) * BLOCK
            write_row(*result[:2], index, result.line_stride, length, line)
