"""Reads and writes a few steps of a few channels, with strides that are known when compiling.

In registers, a block is one vector of channels for each step. Arrays that lie along time are
transposed on the way.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from xkern_numba_cpu._simd import joined, load_like, pinned, shuffle, splat, store
from xkern_numba_cpu._trace import Vector, cast, element
from xkern_numba_cpu._transposes import transposed_squares


class Form(NamedTuple):
    """The strides that code is compiled for, in elements. None stands for any.

    Either `lane` is 0 or 1, or `step` is ±1. If both are given, a block is one run of memory.
    If neither is, its values are moved one by one.
    """

    lane: int | None
    step: int | None


class Block(NamedTuple):
    """For traced code: the first step of the first channel, and the strides from it."""

    at: Any
    lane: Any
    step: Any
    form: Form

    def moved(self, lanes: Any = 0, steps: Any = 0) -> Block:
        return self._replace(at=self.at + (self.lane * lanes + self.step * steps))

    def pinned(self) -> Block:
        return self._replace(at=pinned(self.at))

    def read(self, width: int, depth: int) -> list[Any]:
        """`depth` vectors of `width` channels."""
        if self.form.lane == 0:
            return [splat(self.at[self.step * t], self._zeros(width)) for t in range(depth)]
        if self.form.lane == 1 or width == 1:
            return [load_like(self._zeros(width), self.at, self.step * t) for t in range(depth)]
        if self.form.lane:
            run = load_like(self._zeros(width * depth), self._lowest(depth))
            rows = [shuffle(run, run, range(t, width * depth, depth)) for t in range(depth)]
            return rows[:: self.step]
        rows = []
        for t, side in self._squares(width, depth):
            zeros = self._zeros(side)
            parts = [load_like(zeros, self.moved(n, t)._lowest(side)) for n in range(width)]
            square = transposed_squares([joined(parts[n::side]) for n in range(side)])
            rows += square[:: self.form.step]
        return rows

    def write(self, rows: Sequence[Any]) -> None:
        width, depth = rows[0].type.lanes, len(rows)
        if self.form.lane == 1 or width == 1:
            for t, row in enumerate(rows):
                store(self.at, self.step * t, row)
        elif self.form.lane:
            run = joined(rows[:: self.step])
            order = (t * width + n for n in range(width) for t in range(depth))
            store(self._lowest(depth), 0, shuffle(run, run, order))
        else:
            squares = {
                (t, side): transposed_squares(list(rows[t : t + side][:: self.form.step]))
                for t, side in self._squares(width, depth)
            }
            for n in range(width):
                for (t, side), square in squares.items():
                    x, first = square[n % side], n - n % side
                    part = shuffle(x, x, range(first, first + side))
                    store(self.moved(n, t)._lowest(side), 0, part)

    def _zeros(self, count: int) -> Any:
        return cast(0, Vector(element(self.at), count))

    def _lowest(self, depth: int) -> Any:
        return self.at + (1 - depth if self.form.step == -1 else 0)

    def _squares(self, width: int, depth: int) -> list[tuple[int, int]]:
        """The first step and the side of each. Shuffles across 16 bytes would be slow."""
        side = min(width, 128 // element(self.at).bitwidth) if self.form.step else 1
        whole = depth - depth % side
        return [(t, side) for t in range(0, whole, side)] + [(t, 1) for t in range(whole, depth)]
