"""Moves numbers between the lanes of vectors and places that lie apart, in traced code."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from xkern_numba_cpu._simd import (
    columns_of,
    joined,
    lanes,
    load,
    load_like,
    minimum,
    shuffle,
    store,
    transposed_squares,
)
from xkern_numba_cpu._trace import Vector, cast, either, element, outlined, span, when

MOST_ZIPPED = 4
"""Rows of up to this many numbers that adjoin are moved as whole vectors."""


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
                flat = _side_by_side([load(source, line * n + at * width) for at in range(n)])
                for k in range(n):
                    column = shuffle(flat, flat, range(k, n * width, n))
                    store(target, k * target_pitch + line, column)
        with when(zipping & (lines == n)):
            for k in _overlapping(count, width):
                flat = _side_by_side([load(source, line * source_pitch + k) for line in range(n)])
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


def _side_by_side(parts: list[Any]) -> Any:
    """One long vector. The last part repeats up to a power of two."""
    return joined(parts + parts[-1:] * ((1 << (len(parts) - 1).bit_length()) - len(parts)))
