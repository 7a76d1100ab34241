"""The tasks of `exp_dot`. Each packs what it needs for one tile, so none waits for another.

    method     for                        vectors along  bound by
    "product"  many rows and columns      j              multiply-adds
    "strips"   few rows                   j              reading and splitting the right matrix
    "sweeps"   one row, j contiguous      j              the exponential, or memory
    "dots"     few rows and a long k      k              reading and splitting the right matrix
    "outer"    k = 1                      j              reading the outer matrix, and writing

With a single row, or a few very short ones, the middle three first try the shorter way of
`_exp_dot_direct`. Many small problems go to `_exp_dot_batches` or `_exp_dot_stacks` instead.

A long k is cut into segments, which are tasks of their own. Their sums are stored, and `merger`
adds them in order. The arithmetic of an output does not depend on the tile that it falls in.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._exp_dot_call import LEFT, RIGHT, Call, factors_of, finish_row
from xkern_numba_cpu._exp_dot_direct import across_lines, along_line, are_done, is_tame, sweep
from xkern_numba_cpu._extended import Sums, add, exponent_so_far, from_column, sums_at
from xkern_numba_cpu._panels import (
    Factors,
    Matrix,
    pack,
    split_row,
    split_strip,
    strip_at,
    strip_elements,
)
from xkern_numba_cpu._product import VECTORS, dot, multiply, sum_terms
from xkern_numba_cpu._simd import lanes, load, minimum, padded, pointer, select, splat, stack
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, cast, span, traced, when

STACK_BYTES = 16384
"""Scratch up to this size can be left to the thread's stack."""


class _Tile(NamedTuple):
    g: Any
    row: Any
    rows: Any
    column: Any
    columns: Any


def _divide(n: Any, by: Any) -> tuple[Any, Any]:
    """`divmod`, without the slow instruction where the divisor is 1, as it is in small problems."""
    quotient = Variable(n)
    with when(by > 1):
        quotient.value = n // by
    return quotient.value, n - quotient.value * by


def _share(index: Any, parts: Any, length: Any, unit: Any) -> tuple[Any, Any]:
    """(start, size) of one of `parts` nearly equal ranges of whole units."""
    start, stop = Variable(cast(0, types.int64)), Variable(length)
    with when(parts > 1):
        each, extra = _divide((length + unit - 1) // unit, parts)
        # The longer ranges come last, with the unit that may be incomplete.
        bounds = [(n * each + n - minimum(n, parts - extra)) * unit for n in (index, index + 1)]
        start.value, stop.value = bounds[0], minimum(bounds[1], length)
    return start.value, stop.value - start.value


def _locate(p: Any, item: Any) -> tuple[_Tile, Any]:
    tile, segment = _divide(item, p.segments)
    tile, column = _divide(tile, p.column_tiles)
    g, row = _divide(tile, p.row_tiles)
    rows = _share(row, p.row_tiles, p.i, p.row_unit)
    return _Tile(g, *rows, *_share(column, p.column_tiles, p.j, p.column_unit)), segment


def _chunks(p: Any, segment: Any) -> Iterator[tuple[Any, Any, Any, Any]]:
    """Loop over a segment by (start, count, whether first, whether last)."""
    begin, chunk = segment * p.segment, p.chunk
    end = minimum(begin + p.segment, p.k)
    for start in span(begin, end, chunk):
        yield start, minimum(end - start, chunk), start == begin, start + chunk >= end


def _line(memory: Any, count: Any, index: Any = 0) -> tuple[Any, Any]:
    """Where the mantissas and exponents of a line go, among several of `count` elements."""
    pitch = padded(count, memory)
    return memory + 2 * index * pitch, memory + (2 * index + 1) * pitch


def _product(p: Any, tile: _Tile, segment: Any, sums: Sums, x: Any, y: Any) -> None:
    left, right, panel = (
        factors_of(p, LEFT, tile.g),
        factors_of(p, RIGHT, tile.g),
        VECTORS * lanes(x),
    )
    for start, count, first, last in _chunks(p, segment):
        pack(left, tile.row, tile.rows, start, count, x)
        for j in span(0, tile.columns, panel):
            columns = minimum(tile.columns - j, panel)
            pack(right, tile.column + j, columns, start, count, y)
            multiply(x, tile.rows, y, columns, count, from_column(sums, j), first, last)


def _split_rows(p: Any, tile: _Tile, start: Any, count: Any, x: Any) -> None:
    for i in span(0, tile.rows):
        split_row(factors_of(p, LEFT, tile.g), tile.row + i, start, count, *_line(x, count, i))


def _may_go_direct(p: Any, right: Factors, x: Any, count: Any) -> Any:
    return (p.row_by_row != 0) & (right.weight.address == 0) & is_tame(_line(x, count), count)


def _strips(
    p: Any, tile: _Tile, segment: Any, sums: Sums, x: Any, y: Any, sweeping: bool = False
) -> None:
    right, width = factors_of(p, RIGHT, tile.g), lanes(x)
    spare = _line(y + strip_elements(p.chunk, width), tile.columns)
    for start, count, first, last in _chunks(p, segment):
        _split_rows(p, tile, start, count, x)
        strip, direct = strip_at(y, count, 0), _may_go_direct(p, right, x, count)
        # The sums of an only chunk need no adding.
        found = tuple(select(first & last, *planes) for planes in zip(sums, spare, strict=False))
        left = Variable(tile.columns)
        with when(direct):
            whole = _line(x, count), right, tile.column, tile.columns, start, count, found
            if sweeping:
                sweep(*whole, spare[1] + padded(tile.columns, x))
            else:
                across_lines(*whole)
            with when(first & last):
                left.value = select(are_done(found, 0, tile.columns), 0, tile.columns)
        for j in span(0, left.value, width):
            lines = minimum(tile.columns - j, width)
            part, done = (right, tile.column + j, lines, start, count), Variable(direct)
            with when(direct):
                done.value = are_done(found, j, j + lines)
                with when(done.value):
                    add(sums, j, load(found[0], j), load(found[1], j), first, last)
            with when(~done.value):
                split_strip(*part, strip)
                for i in span(0, tile.rows):
                    index = i * sums.pitch + j
                    floor = exponent_so_far(sums, index, first, splat(0, x))
                    mantissa, exponent = sum_terms(_line(x, count, i), 1, strip, count, floor)
                    add(sums, index, mantissa, exponent, first, last)


def _dots(p: Any, tile: _Tile, segment: Any, sums: Sums, x: Any, y: Any) -> None:
    right = factors_of(p, RIGHT, tile.g)
    for start, count, first, last in _chunks(p, segment):
        _split_rows(p, tile, start, count, x)
        direct = _may_go_direct(p, right, x, count)
        for j in span(0, tile.columns):
            part = right, tile.column + j, start, count
            done = Variable(direct)
            with when(direct):
                done.value, mantissa, exponent = along_line(_line(x, count), *part, y)
                with when(done.value):
                    add(sums, j, mantissa, exponent, first, last)
            with when(~done.value):
                split_row(*part, *_line(y, count))
                for i in span(0, tile.rows):
                    mantissa, exponent = dot(_line(x, count, i), _line(y, count), count)
                    add(sums, i * sums.pitch + j, mantissa, exponent, first, last)


_ACCUMULATORS: dict[str, Any] = {
    "product": _product,
    "strips": _strips,
    "sweeps": functools.partial(_strips, sweeping=True),
    "dots": _dots,
}


def _finish(p: Any, tile: _Tile, sums: Sums, flagged: Variable) -> None:
    for i in span(0, tile.rows):
        row = sums.mantissas + i * sums.pitch, sums.exponents + i * sums.pitch
        flagged.value |= finish_row(p, tile.g, tile.row + i, tile.column, tile.columns, row)


def _outer(p: Any, tile: _Tile, x: Any, y: Any, flagged: Variable) -> None:
    def along_lines(which: int) -> Factors:
        *matrices, sign, zero = factors_of(p, which, tile.g)
        exponent, weight = (Matrix(m.address, m.code, 0, m.line_stride) for m in matrices)
        return Factors(exponent, weight, sign, zero)

    left, right = _line(x, tile.rows), _line(y, tile.columns)
    split_row(along_lines(LEFT), 0, tile.row, tile.rows, *left)
    split_row(along_lines(RIGHT), 0, tile.column, tile.columns, *right)
    for i in span(0, tile.rows):
        common = left[0][i], left[1][i]
        flagged.value |= finish_row(
            p, tile.g, tile.row + i, tile.column, tile.columns, right, common
        )


def _stored(p: Any, slot: Any, like: Any) -> Sums:
    """Slot 0 holds the sums being merged, and the others those of the items in progress."""
    return sums_at(pointer(p.scratch, like) + slot * 3 * p.rows * p.pitch, p.rows, p.pitch)


@functools.cache
def worker(method: str, dtype: Any) -> Task:
    """The task that computes items. It returns whether any result needs the exact kernel."""

    @traced
    def compute(p: Any, index: Any, thread: Any, like: Any) -> Any:
        own = pointer(p.scratch, like) + (p.workers_at + thread * p.worker_size)
        own = select(p.scratch == 0, stack(STACK_BYTES * 8 // like.bitwidth, like), own)
        x, y, flagged = own + p.left_at, own + p.right_at, Variable(cast(False, types.boolean))
        start = p.first_item + index * p.items_per_task
        for item in span(start, minimum(start + p.items_per_task, p.last_item)):
            tile, segment = _locate(p, item)
            if method == "outer":
                _outer(p, tile, x, y, flagged)
                continue
            stored = _stored(p, 1 + item - p.first_item, like)
            sums = sums_at(select(p.segments == 1, own, stored.mantissas), p.rows, p.pitch)
            _ACCUMULATORS[method](p, tile, segment, sums, x, y)
            with when(p.segments == 1):
                _finish(p, tile, sums, flagged)
        return flagged.value

    @task(Call)
    def exp_dot(p: Any, index: int, thread: int) -> bool:
        return compute(p, index, thread, dtype)

    return exp_dot


@traced
def _merge(p: Any, like: Any) -> Any:
    total, flagged = _stored(p, 0, like), Variable(cast(False, types.boolean))
    for item in span(p.first_item, p.last_item):
        (tile, segment), part = _locate(p, item), _stored(p, 1 + item - p.first_item, like)
        last = segment == p.segments - 1
        for row in span(0, tile.rows * part.pitch, part.pitch):
            for index in span(row, row + tile.columns, lanes(like)):
                value = load(part.mantissas, index), load(part.exponents, index)
                add(total, index, *value, segment == 0, last)
        with when(last):
            _finish(p, tile, total, flagged)
    return flagged.value


@functools.cache
def merger(dtype: Any) -> Task:
    """The single task that adds stored segments in order, and finishes the tiles they complete."""

    @task(Call)
    def merge_segments(p: Any, index: int, thread: int) -> bool:
        return _merge(p, dtype)

    return merge_segments
