"""Plans `_pair_split`. The way, the runs and the segments never depend on the number of threads."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from xkern.plugin import Plan, Spec
from xkern_numba_cpu import _amx
from xkern_numba_cpu._amx import BLOCK, SQUARE, TILE
from xkern_numba_cpu._pair_across_plan import segment_counts
from xkern_numba_cpu._pair_across_sharing import USUAL_THREADS, merging_cost
from xkern_numba_cpu._pair_across_sides import LINE, Across
from xkern_numba_cpu._pair_across_tiling import Tiling
from xkern_numba_cpu._pair_call import X, Y
from xkern_numba_cpu._pair_items import even, threads_for, workers
from xkern_numba_cpu._pair_marks import KEEPING, MARK_BYTES
from xkern_numba_cpu._pair_plan import STEP_COST
from xkern_numba_cpu._pair_sides import suits
from xkern_numba_cpu._pair_split import Call, worker
from xkern_numba_cpu._pair_split_squares import BOUNDS, squares_of
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import AMX

_WORD = 4
_RUN = 256
# A worker's squares of Y and its sums, which stay in the second-level cache.
_WORKER_BYTES = 1 << 20
# In multiply-adds of a vector: of a tile of sums for each square and for each run, of splitting a
# square as it lies and if it must be turned, of a row's ends, and of starting an item.
_STEP_COST, _TILE_COST, _SQUARE_COST, _TURNED_COST = 220, 200, 1100, 1600
_EDGE_COST, _ITEM_COST = 60, 1000
# The items by which a thread with a slow unit ends later.
_SLACK = 1
# With fewer features or products, plain multiply-adds are as fast or faster on 16 cores of a busy
# host. Each costs so much, with its share of the packing.
_FEATURES, _PRODUCTS, _PLAIN_COST = 80, 1 << 26, 1.2


class Split(Across):
    @property
    def units(self) -> tuple[int, int]:
        return BLOCK, BLOCK

    @property
    def possible(self) -> bool:
        return self.direct and all(1 in self.strides(which) for which in (X, Y))

    def splitting_cost(self, which: int, points: int, k: int) -> int:
        turned = (self.strides(which)[1] == 1) == (which == Y)
        return squares_of(points) * squares_of(k) * (_TURNED_COST if turned else _SQUARE_COST)

    def cost(self, rows: int, columns: int, k: int) -> int:
        """Without splitting Y."""
        tiles = ceil_div(rows, TILE) * ceil_div(columns, TILE)
        total = tiles * (_STEP_COST * squares_of(k) + _TILE_COST * ceil_div(k, _RUN))
        total += _EDGE_COST * rows * (columns < self.j)
        return _ITEM_COST + total + self.splitting_cost(X, rows, k)

    @property
    def whole_cost(self) -> int:
        return super().whole_cost + self.g * self.splitting_cost(Y, self.j, self.k)


@dataclass(frozen=True)
class _Tiling(Tiling):
    sides: Split

    @property
    def buffers(self) -> list[int]:
        blocks, squares = squares_of(self.columns), squares_of(self.run)
        runs = ceil_div(self.segment, self.run)
        kept = blocks * (runs if self.keeping else 1)
        sums = round_up(self.rows, BLOCK) * self.columns * (runs > 1)
        words = kept * BOUNDS, kept * squares * SQUARE, squares * SQUARE, sums, self.run * BLOCK
        sizes = (round_up(n * _WORD, LINE) for n in words)
        return [*itertools.accumulate(sizes, initial=MARK_BYTES)]

    def duration(self, threads: int) -> float:
        """The longest thread's work."""
        each = ceil_div(self.items, threads)
        splits: float = each + _SLACK
        if self.keeping:
            # A thread whose items start in the middle of a range may split one more.
            splits = ceil_div(each, self.tiles) + (threads % (self.items // self.tiles) > 0)
        splitting = self.sides.splitting_cost(Y, min(self.columns, self.sides.j), self.segment)
        return (each + _SLACK) * self.item_cost + splits * splitting


def _cuts(whole: _Tiling, threads: int, room: float) -> Iterator[_Tiling]:
    """Ranges of each width that fits the `room` of a worker, in strips or in waves of tiles."""
    sides = whole.sides
    most = min(squares_of(sides.j), int(room) // (squares_of(whole.run) * SQUARE * _WORD))
    for columns in {even(sides.j, blocks * BLOCK, BLOCK) for blocks in range(1, most + 1)}:
        wide = dataclasses.replace(whole, columns=columns)
        yield dataclasses.replace(wide, rows=min(BLOCK, sides.i), keeping=True)
        if whole.run < whole.segment:
            spare = room - dataclasses.replace(wide, rows=0).buffers[-1]
            fewest = ceil_div(sides.i, even(sides.i, spare / _WORD / columns, BLOCK))
            for waves in 1, 2, 3, 4:
                yield wide.cut(max(waves * threads // wide.items, fewest), 1)


def _best(whole: _Tiling, threads: int, room: float) -> _Tiling | None:
    cuts = (z for z in _cuts(whole, threads, room) if z.buffers[-1] <= room)
    # Ctrl-C is heard between items.
    brief = (z for z in cuts if z.item_cost <= STEP_COST)
    return min(brief, key=lambda z: z.duration(threads), default=None)


def _whole(sides: Split, segments: int) -> _Tiling:
    segment = equal_part(sides.k, segments, BLOCK)
    return _Tiling(sides, sides.i, round_up(sides.j, BLOCK), even(segment, _RUN, BLOCK), segment)


def _worker_room(whole: _Tiling, budget: float) -> float:
    """A budget must leave room for all the usual threads."""
    return min(_WORKER_BYTES, (budget - whole.stored_bytes) / USUAL_THREADS)


def _usual_duration(whole: _Tiling, budget: float) -> float:
    cut = _best(whole, USUAL_THREADS, _worker_room(whole, budget))
    return cut.duration(USUAL_THREADS) + merging_cost(cut, USUAL_THREADS) if cut else math.inf


def _in_segments(sides: Split, budget: float) -> _Tiling | None:
    """The whole call in the best segments, or None if multiply-adds are as fast.

    Shorter segments let workers keep wider ranges, and give few points enough items.
    """
    products = sides.g * sides.i * sides.j * sides.k
    if products < _PRODUCTS or sides.k < _FEATURES:
        return None
    wholes = (_whole(sides, n) for n in segment_counts(sides, budget))
    time, best = min(((_usual_duration(z, budget), z) for z in wholes), key=lambda pair: pair[0])
    plainly = _PLAIN_COST * products / sides.lanes / USUAL_THREADS
    return best if time < plainly else None


def plan(spec: Spec) -> Plan | None:
    """None unless that is faster than multiply-adds, within the budget and the error bound."""
    if not (AMX and spec.working == "float32" and suits(spec)) or spec.params["symmetric"]:
        return None
    sides = next((z for z in Split.both(spec) if z.possible), None)
    budget = math.inf if spec.max_memory is None else spec.max_memory
    if not (sides and (whole := _in_segments(sides, budget)) and _amx.is_granted()):
        return None
    in_a_run = TILE + 3 + 6 * squares_of(whole.run)
    if in_a_run + whole.later_roundings > 16 * math.sqrt(sides.k):
        return None
    threads, each = threads_for(spec, sides.whole_cost), _worker_room(whole, budget)
    # Few threads may have no tiles that are brief enough, and must not go another way for that.
    tiling = _best(whole, threads, each) or _best(whole, USUAL_THREADS, each)
    assert tiling
    room = budget - whole.stored_bytes
    threads, own = workers(spec, min(threads, tiling.items), tiling.buffers[-1], room, 0)
    fields = {"offsets": sides.offsets, "degree": spec.params["degree"]}
    fields["marks"] = KEEPING * tiling.keeping
    title = "products of bfloat16 parts on AMX in float32"
    return tiling.work(title, worker(), Call, fields, threads, own).plan()
