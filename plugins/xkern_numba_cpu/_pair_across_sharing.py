"""Cuts a matrix of `_pair_across` for more than two threads, which contend for cache lines.

The costs are in operations on a vector, and fitted to 16 cores of a Xeon.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING

from xkern_numba_cpu._pair_items import duration
from xkern_numba_cpu._rounding import ceil_div

if TYPE_CHECKING:
    from xkern_numba_cpu._pair_across_plan import Tiling

# Of fetching a vector of Y and of X from the shared cache, and of copying one of private sums.
_Y_COST, _X_COST, _COPYING_COST = 40, 4, 235
# Of a row of the result that other threads have parts of: once, and for each later run.
_ROW_COST, _REWRITING_COST = 1300, 1500
_SLACK = 0.25
_FEW_ROWS = 16
_PRIVATE_BYTES = 256 << 10
_WAVES = 1, 2, 3, 4, 6, 8, 12


def for_many(largest: Tiling, usual: Tiling, threads: int, room: float) -> Tiling:
    """The `usual` cut of the `largest` items or a better one. Workers have that `room` in all."""
    # Memory bounds a few rows against distant points, and serves long ranges best.
    if largest.items >= 16 * threads or (largest.sides.distant and largest.sides.i <= _FEW_ROWS):
        return usual
    cuts = list(dict.fromkeys([usual, *_cuts(largest, threads)]))
    private = (dataclasses.replace(z, private=True) for z in cuts if _is_rewritten(z))
    cuts += [
        z for z in private if _sums_bytes(z) <= _PRIVATE_BYTES and threads * z.buffers[-1] <= room
    ]
    return min(cuts, key=lambda z: duration(z.items, _cost(z), threads, _SLACK))


def _cuts(largest: Tiling, threads: int) -> Iterator[Tiling]:
    """Each fills whole waves of threads, or leaves a few idle."""
    sides = largest.sides
    problems, panels = sides.g * largest.segments, ceil_div(sides.j, sides.width)
    counts = range(largest.ranges, min(panels, largest.ranges + 2 * threads) + 1)
    for ranges in sorted({largest.cut(1, count).ranges for count in counts}):
        for waves in _WAVES:
            yield largest.cut(max(waves * threads // (problems * ranges), largest.tiles), ranges)


def _is_rewritten(z: Tiling) -> bool:
    """Whether its runs write again and again next to what other threads are writing."""
    return z.ranges > 1 and z.run < z.segment and (z.sides.direct or z.segments > 1)


def _sums_bytes(z: Tiling) -> int:
    return z.rows * z.columns * z.sides.itemsize


def _cost(z: Tiling) -> int:
    columns, lanes = min(z.columns, z.sides.j), z.sides.lanes
    cost = z.item_cost + (_Y_COST * columns + _X_COST * z.rows) * z.segment // lanes
    cost += _ROW_COST * z.rows * (z.ranges > 1)
    if z.private:
        return cost + _COPYING_COST * z.rows * columns // lanes
    return cost + _REWRITING_COST * z.rows * (ceil_div(z.segment, z.run) - 1) * _is_rewritten(z)
