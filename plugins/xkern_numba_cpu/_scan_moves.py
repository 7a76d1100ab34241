"""Copies a tile between an array and `buffer[step, level, lane]`, whose rows are `width` long."""

from __future__ import annotations

from typing import Any

from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES, read, read_row, write_row
from xkern_numba_cpu._simd import (
    lanes,
    load,
    maximum,
    minimum,
    padded,
    pointer,
    prefetch,
    select,
    shuffle,
    splat,
    store,
)
from xkern_numba_cpu._trace import Variable, element, outlined, span, when
from xkern_numba_cpu._transposes import columns_of, transposed_squares

_PIECE_BYTES = 16
_INTERLEAVED = (2, 4, 8)
_PREFETCHED = 4


def piece_of(like: Any) -> int:
    """How many elements a transposition takes from each channel at once."""
    return 8 * _PIECE_BYTES // element(like).bitwidth


def offset(array: call.Array, places: Any, lane: Any) -> Any:
    """Where a channel starts. `places` has the indices of each lane, or of the first in a row."""
    terms = (places[lane * call.AXES + axis] * array.batch[axis] for axis in range(call.AXES))
    return sum(terms, array.offset)


def _unzipped(rows: list[Any]) -> list[Any]:
    """Vectors of one value each, from vectors in which as many values alternate."""
    if len(rows) == 1:
        return rows
    pairs, width = list(zip(rows[::2], rows[1::2], strict=True)), 2 * lanes(rows[0])
    even, odd = (_unzipped([shuffle(*xy, range(n, width, 2)) for xy in pairs]) for n in (0, 1))
    return [row for pair in zip(even, odd, strict=True) for row in pair]


def _zipped(rows: list[Any]) -> list[Any]:
    if len(rows) == 1:
        return rows
    n = lanes(rows[0])
    order = [lane + side for lane in range(n) for side in (0, n)]
    pairs = zip(_zipped(rows[::2]), _zipped(rows[1::2]), strict=True)
    return [shuffle(*xy, half) for xy in pairs for half in (order[:n], order[n:])]


@outlined
def move_rows(
    array: Any,
    start: Any,
    steps: Any,
    count: Any,
    width: Any,
    buffer: Any,
    spare: Any,
    *,
    out: bool,
) -> None:
    """A row of channels at a time."""
    move, stride = write_row if out else read_row, array.batch[call.AXES - 1]
    dense = (array.level == 1) & (stride == array.levels)
    for t in span(0, steps):
        first, rows = start + t * array.step, buffer + t * array.levels * width
        left = Variable(array.levels)
        for levels in _INTERLEAVED:
            with when(dense & (array.levels == levels)):
                left.value = 0
                if not out:
                    move(array.address, array.code, first, 1, count * levels, spare)
                for lane in span(0, count, lanes(buffer)):
                    mixed = [spare + lane * levels + j * lanes(buffer) for j in range(levels)]
                    apart = [rows + j * width + lane for j in range(levels)]
                    sources, targets = (apart, mixed) if out else (mixed, apart)
                    values = (_zipped if out else _unzipped)([load(p) for p in sources])
                    for target, value in zip(targets, values, strict=True):
                        store(target, 0, value)
                if out:
                    move(array.address, array.code, first, 1, count * levels, spare)
        if not out:
            with when(stride == 0):
                left.value = 0
                for j in span(0, array.levels):
                    value = read(array.address, array.code, first + j * array.level, buffer)
                    for lane in span(0, count, lanes(buffer)):
                        store(rows, j * width + lane, splat(value, buffer))
        for j in span(0, left.value):
            move(
                array.address, array.code, first + j * array.level, stride, count, rows + j * width
            )


@outlined
def _transpose(
    channels: Any,
    stride: Any,
    count: Any,
    length: Any,
    rows: Any,
    gap: Any,
    later: Any,
    *,
    out: bool,
) -> None:
    """Between `count` channels, `stride` apart, and `length` rows, `gap` apart.

    The channels fill a vector, and each has room for a piece. The last vector and the last piece
    overlap those before them. Channels two vectors on are prefetched, and after the last ones the
    first again, `later` elements on.
    """
    vector, piece = lanes(rows), piece_of(rows)
    lines, last = max(1, vector * _PIECE_BYTES // 64), maximum(length - piece, 0)
    # Rows past the end all fall on the last. They are stored first, and so overwritten.
    gaps = [minimum(length - 1, n) * gap for n in range(piece)]
    turn, lead = Variable(length * 0), minimum(count, 2 * vector)
    for wanted in span(0, count, vector):
        column = minimum(wanted, count - vector)
        ahead = lead * stride + select(column + lead < count, 0, later - count * stride)
        for start in span(0, length, piece):
            t = minimum(start, last)
            along, across = channels + (column * stride + t), rows + (column + t * gap)
            for n in range(lines):
                prefetch(along + ahead, (turn.value + n) * stride)
            turn.value = turn.value + lines & vector - 1
            if out:
                squares = transposed_squares([load(across, at) for at in gaps])
                for lane in range(vector):
                    x, first = squares[lane % piece], lane - lane % piece
                    store(along, lane * stride, shuffle(x, x, range(first, first + piece)))
            else:
                for at, x in zip(gaps[::-1], columns_of(along, stride)[::-1], strict=True):
                    store(across, at, x)


@outlined
def move_lanes(
    array: Any,
    places: Any,
    scattered: Any,
    first: Any,
    steps: Any,
    count: Any,
    width: Any,
    buffer: Any,
    spare: Any,
    *,
    out: bool,
) -> None:
    """A vector of channels at a time, along their steps, and transposed.

    Steps are taken in the order of their addresses, from step `first`. If `scattered`, there is
    one vector, whose channels do not lie in one row. Whatever cannot be transposed where it lies
    passes through `spare`.
    """
    vector, step, stride = lanes(buffer), abs(array.step), array.batch[call.AXES - 1]
    dense = ((array.level == 1) | (array.levels == 1)) & (step == array.levels)
    length, gap = select(dense, steps * array.levels, steps), select(dense, 1, array.levels) * width
    step, pitch = select(dense, 1, step), padded(length, buffer)
    native = array.code == CODES[element(buffer).name]
    direct = native & ~scattered & (step == 1) & (length >= piece_of(buffer)) & (count >= vector)
    later = select(array.step < 0, -length, select(count > vector, length, _PREFETCHED * vector))
    origin = offset(array, places, 0) + first * array.step

    def copy(j: Any, column: Any) -> None:
        for lane in span(0, minimum(count - column, vector)):
            start = offset(array, places, select(scattered, lane, 0)) + first * array.step
            start += select(scattered, 0, (column + lane) * stride) + j * array.level
            arguments = start, step, length, spare + lane * pitch
            (write_row if out else read_row)(array.address, array.code, *arguments)

    for j in span(0, select(dense, 1, array.levels)):
        rows = buffer + j * width
        with when(direct):
            own = pointer(array.address, buffer) + (origin + j * array.level)
            _transpose(own, stride, count, length, rows, gap, later, out=out)
        for column in span(0, select(direct, 0, count), vector):
            if not out:
                copy(j, column)
            _transpose(spare, pitch, vector, length, rows + column, gap, 0, out=out)
            if out:
                copy(j, column)
