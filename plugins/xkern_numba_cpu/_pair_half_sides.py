"""A call of `_pair_half` in one of its ways, and what an item of it costs."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from typing import Self

from xkern_numba_cpu import _amx, _pair_thin
from xkern_numba_cpu._pair_across_sides import Across
from xkern_numba_cpu._pair_across_tiles import HEIGHT
from xkern_numba_cpu._pair_call import RESULT, X, Y
from xkern_numba_cpu._pair_half import (
    ACROSS,
    ALONG,
    BLOCKS,
)
from xkern_numba_cpu._pair_sides import DISTANT_BYTES
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import AMX
from xkern_numba_cpu._transposes import MOST_ZIPPED

HALF_BYTES = 2
# The most rows that go along the features.
_ROWS_ALONG = 48
# Of a vector that comes from beyond the second-level cache, and of starting a piece of a row there.
_READING_COST, _PIECE_COST = 10, 60
# With AMX: of starting the unit, a strip and a tile of sums, of a step of that tile, and of turning
# a vector of X.
_UNIT_COST, _STRIP_COST, _TILE_COST, _STEP_COST, _TURNING_COST = 3000, 500, 100, 60, 8
# Of a row's ends, beside which other threads write.
_EDGE_COST = 100
# Processors with AMX are so much slower at pairs without it.
_PAIRS_SLOWDOWN = 3 if AMX else 1


@dataclass(frozen=True)
class Half(Across):
    way: str = ACROSS
    each: int = 1
    """The features in a word."""

    @property
    def along(self) -> bool:
        return self.way == ALONG

    @property
    def units(self) -> tuple[int, int]:
        return (_amx.BLOCK, _amx.BLOCK) if self.way == BLOCKS else (HEIGHT, self.width)

    def tidied(self) -> Self:
        """With strides that tell the order of each array, even where an axis has one element."""
        matrices = [*self.matrices]
        shapes = {X: (self.i, self.k), Y: (self.j, self.k), RESULT: (self.i, self.j)}
        for which, (lines, length) in shapes.items():
            *rest, step, stride = matrices[which]
            if length == 1:
                stride = 1 if step != 1 or which == RESULT or lines == 1 else 0
            if lines == 1:
                step = 0 if stride == 1 else 1
            matrices[which] = (*rest, step, stride)
        return dataclasses.replace(self, matrices=tuple(matrices))

    @property
    def possible(self) -> bool:
        # A transposed X passes through one panel.
        most = self.width if self.is_transposed(X) else _ROWS_ALONG
        if self.along and (self.strides(Y)[1] != 1 or self.i > most):
            return False
        return all(1 in self.strides(which) for which in (X, Y, RESULT))

    @property
    def packed(self) -> bool:
        return True

    def is_transposed(self, which: int) -> bool:
        return self.strides(which)[0] == 1

    def _copying(self, which: int, points: int, words: int) -> float:
        everything = self.i if which == X else self.j
        distant = self.g * everything * self.k * HALF_BYTES > DISTANT_BYTES
        per_vector = 3 + _READING_COST * distant
        if self.is_transposed(which):
            # Memory is slow to bring short pieces.
            per_piece = 4 + _PIECE_COST * (distant and points < everything)
            return words * (per_vector * ceil_div(points, self.lanes) + per_piece)
        if words < self.lanes and self.strides(which)[0] == words * self.each:
            return per_vector * points * words / self.lanes
        return points * (per_vector * ceil_div(words, self.lanes) + 5)

    def _multiplying(self, rows: int, columns: int, words: int) -> float:
        """With packed points."""
        if self.way == BLOCKS:
            down, across, deep = (ceil_div(n, _amx.TILE) for n in (rows, columns, words))
            turning = _TURNING_COST * self.is_transposed(X) * down * words
            tiles = down * across * (_STEP_COST * deep + _TILE_COST)
            edges = _EDGE_COST * rows * (columns < self.j)
            return _UNIT_COST + _STRIP_COST * ceil_div(down, 2) + turning + tiles + edges
        vectors = ceil_div(columns, self.lanes)
        # Few sums wait for each other.
        waiting = (8 + 4 * (self.each - 1)) * ceil_div(rows, HEIGHT) * (vectors / 6 + 0.8)
        return max((rows + 1) * vectors, waiting) * (words + 4) * _PAIRS_SLOWDOWN ** (self.each - 1)

    def cost(self, rows: int, columns: int, k: int) -> int:
        words, vectors = ceil_div(k, self.each), ceil_div(columns, self.lanes)
        total = 300 + self._copying(X, rows, words) + 5 * rows * columns / self.lanes
        if self.along:
            tiles, points = ceil_div(rows, _pair_thin.HEIGHT), round_up(columns, 2)
            total += points * (1.15 * rows + 2.5 * tiles) * ceil_div(words, self.lanes)
            total += self._copying(Y, columns, ceil_div(k, 2)) / 2
            total += points * (3 * rows + 4 * tiles) + 2 * rows * words * self.is_transposed(X)
        else:
            total += self._multiplying(rows, columns, words)
            total += self._copying(Y, columns, words) + 4 * rows
            total += (8 * words + 20) * vectors * (not self.is_transposed(Y))
        if not self.direct:
            total += rows * columns * (0.5 if rows <= MOST_ZIPPED else 1)
        if columns < self.j:
            total += 30 * rows
        return int(total)
