"""Transposes vectors in registers, and matrices in memory."""

from __future__ import annotations

import operator
from collections.abc import Iterator
from typing import Any

from xkern_numba_cpu._simd import (
    halves,
    joined,
    lanes,
    load,
    load_like,
    minimum,
    shuffle,
    store,
)
from xkern_numba_cpu._trace import Vector, cast, either, element, outlined, span, traced, when

MOST_ZIPPED = 4
"""Rows of up to this many numbers that adjoin are moved as whole vectors."""


@traced
def transpose(rows: Any) -> Any:
    """Transpose a tuple of as many vectors as each has lanes."""
    rows, n = list(rows), len(rows)
    for bit in (1 << level for level in range(n.bit_length() - 1)):
        low = [n + lane - bit if lane & bit else lane for lane in range(n)]
        high = [n + lane if lane & bit else lane + bit for lane in range(n)]
        for i in (i for i in range(n) if not i & bit):
            x, y = rows[i], rows[i + bit]
            rows[i], rows[i + bit] = shuffle(x, y, low), shuffle(x, y, high)
    return tuple(rows)


def columns_of(p: Any, pitch: Any) -> list[Any]:
    """For traced code: the first 16 bytes of a vector's worth of rows, as one vector per column.

    Loads do the part of the transposition that crosses 16 bytes, where shuffles are slow.
    """
    width, n = lanes(p), 128 // element(p).bitwidth
    piece, rows = cast(0, Vector(element(p), n)), []
    for first in range(n):
        rows.append(joined([load_like(piece, p, row * pitch) for row in range(first, width, n)]))
    return transposed_squares(rows)


def transposed_squares(rows: list[Any]) -> list[Any]:
    """For traced code: transpose each run of `len(rows)` lanes as a square of its own."""
    n = len(rows)
    for _ in range(n.bit_length() - 1):
        rows = [z for i in range(n // 2) for z in _interleaved(rows[i], rows[i + n // 2], n)]
    return rows


def _interleaved(x: Any, y: Any, n: int) -> tuple[Any, Any]:
    """The lower halves of each run of `n` lanes of `x` and `y` in turn, and the upper halves."""
    low = [lane - lane % n + lane % n // 2 + lane % 2 * lanes(x) for lane in range(lanes(x))]
    return shuffle(x, y, low), shuffle(x, y, [lane + n // 2 for lane in low])


def lane_sums(parts: list[Any]) -> Any:
    """For traced code: the sum of each of two or four vectors' lanes, by the same tree for all."""
    n, pieces = 128 // element(parts[0]).bitwidth, []
    if len(parts) < n:
        return halves(lane_sums(parts * 2))[0]
    for at in range(0, len(parts), n):
        rows = parts[at : at + n]
        while half := len(rows) // 2:
            rows = [operator.add(*_interleaved(rows[i], rows[i + half], n)) for i in range(half)]
        pieces += rows
    if len(pieces) == 2 and lanes(pieces[0]) > n:
        # Each pair of lanes of the one comes to lie beside that of the other.
        width = lanes(pieces[0])
        low = [lane // 4 * 2 + lane % 2 + lane // 2 % 2 * width for lane in range(width)]
        x, y = pieces
        pieces = [shuffle(x, y, low) + shuffle(x, y, [lane + width // 2 for lane in low])]
    total = joined(pieces)
    while lanes(total) > len(parts):
        total = operator.add(*halves(total))
    return total


def gathered(source: Any, stride: Any) -> Any:
    """The vector of elements that lie `stride` apart."""
    one = cast(0, Vector(element(source), 1))
    return joined([load_like(one, source, n * stride) for n in range(lanes(source))])


@outlined
def copy_transposed(
    source: Any, source_pitch: Any, lines: Any, count: Any, target: Any, target_pitch: Any
) -> None:
    """`target[k, line] = source[line, k]` for k below `count`."""
    width, square = lanes(source), 128 // element(source).bitwidth

    def move(line: Any, k: Any) -> None:
        for r, column in enumerate(columns_of(source + line * source_pitch + k, source_pitch)):
            store(target, (k + r) * target_pitch + line, column)

    by_vectors = (lines >= width) & (count >= square) & ~_is_zipped(count, source_pitch)
    with either(by_vectors) as (large, thin):
        with large:
            for line in _overlapping(lines, width):
                for k in span(0, count & -square, square):
                    move(line, k)
                with when(count & (square - 1) != 0):
                    move(line, count - square)
        with thin:
            _copy_thin(source, source_pitch, lines, count, target, target_pitch)


def _is_zipped(count: Any, pitch: Any) -> Any:
    return (count == pitch) & (count > 1) & (count <= MOST_ZIPPED)


def _overlapping(count: Any, width: int) -> Iterator[Any]:
    """A run-time loop over the starts of whole pieces. The last may overlap the one before."""
    for first in span(0, count, width):
        yield minimum(first, count - width)


def _copy_thin(
    source: Any, source_pitch: Any, lines: Any, count: Any, target: Any, target_pitch: Any
) -> None:
    width, square = lanes(source), 128 // element(source).bitwidth
    unzipping = _is_zipped(count, source_pitch) & (lines >= width)
    zipping = _is_zipped(lines, target_pitch) & (count >= width) & ~unzipping
    by_squares = (lines >= square) & (count >= width) & ~zipping & ~unzipping
    for n in range(2, MOST_ZIPPED + 1):
        with when(unzipping & (count == n)):
            for line in _overlapping(lines, width):
                flat = joined([load(source, line * n + at * width) for at in range(n)])
                for k in range(n):
                    column = shuffle(flat, flat, range(k, n * width, n))
                    store(target, k * target_pitch + line, column)
        with when(zipping & (lines == n)):
            for k in _overlapping(count, width):
                flat = joined([load(source, line * source_pitch + k) for line in range(n)])
                for at in range(0, n * width, width):
                    order = (i % n * width + i // n for i in range(at, at + width))
                    store(target, k * n + at, shuffle(flat, flat, order))
    with when(by_squares):
        for k in _overlapping(count, width):
            for line in _overlapping(lines, square):
                rows = [load(source, (line + r) * source_pitch + k) for r in range(square)]
                columns = transposed_squares(rows)
                for at in range(width):
                    column, first = columns[at % square], at - at % square
                    piece = shuffle(column, column, range(first, first + square))
                    store(target, (k + at) * target_pitch + line, piece)
    with when(~(unzipping | zipping | by_squares)):
        for k in span(0, count):
            for line in span(0, lines):
                target[k * target_pitch + line] = source[line * source_pitch + k]
