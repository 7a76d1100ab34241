"""Splits float32 points into the squares of `_amx`, and tells whether the unit may take them.

A number is exactly the sum of its three parts. The first is rounded to nearest, so the products
that are left out come to at most ε·|x·y|, and have either sign. A word pairs a feature with the one
that is a tile further on. Each block of 32 points also gets its *bounds*: the exponents of its
smallest coordinate other than zero, or one less, and of its largest.
"""

from __future__ import annotations

from typing import Any

from numba.core import types

from xkern_numba_cpu._amx import BLOCK, PART, PARTS, SQUARE, TILE
from xkern_numba_cpu._pair_parts import Points
from xkern_numba_cpu._simd import (
    lanes,
    load,
    maximum,
    minimum,
    prefetch_to,
    reduce_max,
    reduce_min,
    reinterpret,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._trace import Variable, either, outlined, span, when
from xkern_numba_cpu._transposes import columns_of

BOUNDS = 2
"""The words of a block's bounds."""
_UPPER, _HALF = 0xFFFF0000, 0x8000
_BIAS, _DIGITS = 127, 23
# Between these powers of two, what is flushed from a product is negligible, and no sum overflows.
_LEAST_PRODUCT, _GREATEST_PRODUCT = -96, 112
_AHEAD = 2
"""The squares by which the source is prefetched ahead."""


def squares_of(length: Any) -> Any:
    return (length + (BLOCK - 1)) // BLOCK


def are_safe(x: Any, y: Any) -> Any:
    """Whether blocks with these bounds have finite, normal parts, and moderate products."""
    normal = (minimum(x[0], y[0]) > _DIGITS) & (x[0] + y[0] >= 2 * _BIAS + _LEAST_PRODUCT)
    finite = (maximum(x[1], y[1]) < 2 * _BIAS) & (x[1] + y[1] <= 2 * _BIAS + _GREATEST_PRODUCT)
    return normal & finite


@outlined
def split(points: Points, length: Any, target: Any, bounds: Any, *, across: bool) -> None:
    """Block after block, padded with zeros. A tile's rows run `across` points or along features.

    One of the two axes of the points must be contiguous.
    """
    squares, stage = squares_of(length), stack(BLOCK * BLOCK, types.float32)
    transposed = points.stride != 1
    pitch, turned = select(transposed, points.stride, points.step), transposed != across

    def corner(block: Any, square: Any) -> Any:
        return points.start + (block * points.step + square * points.stride) * BLOCK

    for block in span(0, squares_of(points.count)):
        least, greatest = (Variable(splat(n, types.uint32)) for n in (0xFFFFFFFF, 0))
        some = minimum(points.count - block * BLOCK, BLOCK)
        for square in span(0, squares):
            deep, later = minimum(length - square * BLOCK, BLOCK), square + _AHEAD
            source, coming = (
                corner(block, square),
                corner(block + later // squares, later % squares),
            )
            lines, count = select(transposed, deep, some), select(transposed, some, deep)
            staged = turned | (some < BLOCK) | (deep < BLOCK)
            with when(staged):
                _stage(source, pitch, lines, count, stage, coming)
            writer = _Writer(target + (block * squares + square) * SQUARE, least, greatest, across)
            with either(turned) as (by_columns, by_rows):
                with by_columns:
                    writer.from_columns(stage)
                with by_rows:
                    rows = select(staged, stage, source), select(staged, BLOCK, pitch)
                    writer.from_rows(*rows, coming, pitch)
        bounds[BOUNDS * block] = reduce_min(least.value) >> 24
        bounds[BOUNDS * block + 1] = reduce_max(greatest.value) >> 24


def _fetch(line: Any) -> None:
    for at in 0, TILE:
        prefetch_to(2, line + at)


def _stage(source: Any, pitch: Any, lines: Any, count: Any, stage: Any, coming: Any) -> None:
    for line in span(0, lines):
        _fetch(coming + line * pitch)
        for at in range(0, BLOCK, lanes(stage)):
            store(stage, line * BLOCK + at, load(source + line * pitch, at, count - at))
    for at in span(lines * BLOCK, BLOCK * BLOCK, lanes(stage)):
        store(stage, at, splat(0, stage))


class _Writer:
    """Writes one square, from 32 rows of 32 numbers that run as its tiles' rows do."""

    def __init__(self, target: Any, least: Variable, greatest: Variable, across: bool) -> None:
        self.target, self.least, self.greatest, self.across = target, least, greatest, across

    def from_rows(self, source: Any, pitch: Any, coming: Any, coming_pitch: Any) -> None:
        for row in span(0, TILE):
            for other in row, row + TILE:
                _fetch(coming + other * coming_pitch)
            for at in range(0, TILE, lanes(source)):
                found = [
                    [load(source + (row + i) * pitch, at + j) for j in (0, TILE)] for i in (0, TILE)
                ]
                pairs = zip(*found, strict=True) if self.across else found
                for tile, (low, high) in enumerate(pairs):
                    self._put(low, high, (tile * TILE + row) * TILE + at)

    def from_columns(self, stage: Any) -> None:
        """The stage has those rows as its columns."""
        partner, next_tile = (TILE, TILE * BLOCK) if self.across else (TILE * BLOCK, TILE)
        for tile in span(0, 2):
            for row in span(0, TILE, 4):
                for at in range(0, TILE, lanes(stage)):
                    start = stage + (tile * next_tile + row + at * BLOCK)
                    both = columns_of(start, BLOCK), columns_of(start + partner, BLOCK)
                    for n, (low, high) in enumerate(zip(*both, strict=True)):
                        self._put(low, high, (tile * TILE + row + n) * TILE + at)

    def _put(self, low: Any, high: Any, at: Any) -> None:
        for x in low, high:
            size = reinterpret(x, types.uint32) << 1
            self.least.value = minimum(self.least.value, size - 1)
            self.greatest.value = maximum(self.greatest.value, size)
        for n, (first, second) in enumerate(zip(_parts(low), _parts(high), strict=True)):
            store(self.target, n * PART + at, first >> 16 | second)


def _parts(x: Any) -> list[Any]:
    """Each is the upper half of a word."""
    parts = [reinterpret(x, types.uint32) + _HALF & _UPPER]
    while len(parts) < PARTS:
        x -= reinterpret(parts[-1], x)
        parts.append(reinterpret(x, types.uint32) & _UPPER)
    return parts
