"""Cuts a matrix of `_pair_across` for more than two threads, whose tiles are small.

A tile may end after any pair of rows and any vector, since whole register tiles would leave some
threads a third more work than others. The costs are in multiply-adds of a vector, and fitted to 16
cores of a Xeon.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterator

from xkern_numba_cpu._pair_across_tiles import HEIGHT
from xkern_numba_cpu._pair_across_tiling import JOINED_ALONE, Tiling
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import Y
from xkern_numba_cpu._pair_items import duration
from xkern_numba_cpu._rounding import ceil_div, equal_part
from xkern_numba_cpu._simd import INTEL_AVX512, VECTOR_BYTES

USUAL_THREADS = 16 if INTEL_AVX512 else 1
"""For which sides and segments are chosen, since the call's own number may change no bit."""

# Of a vector of Y that is read in place, and that is packed, and of one of X.
_PLACE_COST, _PACKING_COST, _X_COST = 2, 14, 3
# Of a vector of either, if a thread's points exceed its own cache, and of a piece of Y in place.
_FAR_COST, _OWN_BYTES, _PIECE_COST = 4, 1 << 20, 5
# The same two, if the points exceed the caches of all threads.
_UNCACHED_COSTS = 40, 100
# What a last panel of one vector costs besides, in vectors, and one of two.
_NARROW = 0, 0.6, 0.13
# So many rows at least take as long as their sums wait for each other, or for Y.
_LOW = 6
# Of starting an item, of a register tile in each run, and of a vector of private sums.
_ITEM_COST, _TILE_COST, _PRIVATE_COST = 2000, 135, 35
# Of a row of the result that other threads have parts of: once, and for each later run.
_ROW_COST, _REWRITING_COST = 250, 130
# Of an element of a transposed result, and of a row of it that other threads have parts of.
_ELEMENT_COST, _COLUMN_COST = 2.8, 360
# Of sharing the job that joins segments, and of each vector of theirs: then, and for one thread.
_JOB_COST, _MERGING_COST, _LONE_MERGING_COST = 50_000, 75, 36
_FEW_ROWS = 16
_PRIVATE_BYTES = 256 << 10


def is_cut_finely(largest: Tiling, threads: int) -> bool:
    # Memory bounds a few rows against distant points, and serves long ranges best.
    bound_by_memory = largest.sides.distant and largest.sides.i <= _FEW_ROWS
    return threads > 2 and largest.items < 16 * threads and not bound_by_memory


def best_cut(largest: Tiling, threads: int, room: float) -> tuple[float, Tiling]:
    """How long it takes, and the cut of the `largest` items. Workers have that `room` in all."""
    sides, problems = largest.sides, largest.sides.g * largest.segments
    costs, choices = _Costs(largest), []
    for rows, columns in set(_cuts(largest, threads)):
        items = problems * ceil_div(sides.i, rows) * ceil_div(sides.j, columns)
        fits = _has_private_room(largest, rows, columns, room / threads)
        cost, private, unpacked = costs.of(rows, min(columns, sides.j), fits)
        choices.append((duration(items, cost, threads), rows, columns, private, unpacked))
    time, rows, columns, private, unpacked = min(choices)
    cut = dataclasses.replace(
        largest, rows=rows, columns=columns, private=private, unpacked=unpacked
    )
    return time + merging_cost(largest, threads), cut


def _has_private_room(largest: Tiling, rows: int, columns: int, room: float) -> bool:
    """Whether a worker with that `room` may keep the sums of such a tile to itself."""
    if rows * columns * largest.sides.itemsize > _PRIVATE_BYTES:
        return False
    if room == math.inf:
        return True
    unpacked = rows <= largest.sides.rows_unpacked
    cut = dataclasses.replace(largest, rows=rows, columns=columns, private=True, unpacked=unpacked)
    return cut.buffers[-1] <= room


def merging_cost(tiling: Tiling, threads: int) -> float:
    vectors = tiling.stored_bytes / VECTOR_BYTES
    if tiling.stored_bytes <= JOINED_ALONE:
        return _LONE_MERGING_COST * vectors
    return _JOB_COST + _MERGING_COST * vectors / threads


def _cuts(largest: Tiling, threads: int) -> Iterator[tuple[int, int]]:
    """The rows and columns of each fill whole waves of threads, or leave a few idle."""
    sides, problems = largest.sides, largest.sides.g * largest.segments
    # Sums that take the features in turn must be those of the last panel alone.
    unit = sides.width if sides.interleaved else sides.lanes
    counts = range(largest.ranges, largest.ranges + 2 * threads + 1)
    for columns in {equal_part(sides.j, count, unit) for count in counts}:
        shares = problems * ceil_div(sides.j, columns)
        fewest = ceil_div(shares * largest.tiles, threads)
        for waves in fewest, fewest + 1, 2 * fewest:
            rows = max(equal_part(sides.i, waves * threads // shares, 2), 4)
            yield min(rows, largest.rows), columns


class _Costs:
    """Of the items into which the `largest` may be cut."""

    def __init__(self, largest: Tiling) -> None:
        sides = largest.sides
        self.i, self.j, self.lanes, self.k = sides.i, sides.j, sides.lanes, largest.segment
        self.runs = ceil_div(self.k, largest.run)
        self.transposes = not sides.direct and largest.segments == 1
        self.unpacked_rows = sides.rows_unpacked
        self.packed = sides.packed
        self.far_cost, self.piece_cost = (
            (_FAR_COST, _PIECE_COST) if sides.cached else _UNCACHED_COSTS
        )
        self.own_bytes = _OWN_BYTES * sides.cached
        self.packing_cost = _PACKING_COST + self.lanes * (1 not in sides.strides(Y))

    def of(self, rows: int, columns: int, may_be_private: bool) -> tuple[int, bool, bool]:
        """The cost, and whether the item is `private` and `unpacked`."""
        vectors, unpacked = ceil_div(columns, self.lanes), rows <= self.unpacked_rows
        each = max(rows + rows % 2, _LOW) * (vectors + _NARROW[vectors % VECTORS])
        each += _X_COST * rows / self.lanes
        if self.packed and not unpacked:
            each += self.packing_cost * vectors
        else:
            each += _PLACE_COST * vectors + self.piece_cost * (columns < self.j)
        if (points := rows / self.lanes + vectors) * self.k * VECTOR_BYTES > self.own_bytes:
            each += self.far_cost * points
        tiles = ceil_div(rows, HEIGHT) * ceil_div(vectors, VECTORS)
        cost, private = _ITEM_COST + each * self.k + _TILE_COST * tiles * self.runs, False
        if self.transposes:
            cost += columns * (_ELEMENT_COST * rows + _COLUMN_COST * (rows < self.i))
        elif columns < self.j:
            again, copying = _REWRITING_COST * (self.runs - 1), _PRIVATE_COST * vectors
            private = may_be_private and copying < again
            cost += rows * (_ROW_COST + (copying if private else again))
        return int(cost), private, unpacked
