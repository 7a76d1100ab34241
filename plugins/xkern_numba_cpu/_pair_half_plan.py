"""Plans `_pair_half`. The way, the runs and the segments never depend on the number of threads."""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from xkern.plugin import Plan, Spec
from xkern_numba_cpu import _amx, _pair_thin
from xkern_numba_cpu._halves import HALVES
from xkern_numba_cpu._pair_across_plan import count_segments
from xkern_numba_cpu._pair_across_tiles import HEIGHT
from xkern_numba_cpu._pair_across_tiling import Tiling, shared
from xkern_numba_cpu._pair_call import X, Y
from xkern_numba_cpu._pair_half import (
    ACROSS,
    ALONG,
    BLOCKS,
    STACK_BYTES,
    Call,
    goes_in_pairs,
    worker,
)
from xkern_numba_cpu._pair_half_blocks import depth_of, pitch_of
from xkern_numba_cpu._pair_half_sides import HALF_BYTES, Half
from xkern_numba_cpu._pair_half_words import SHORT
from xkern_numba_cpu._pair_items import even, threads_for, workers
from xkern_numba_cpu._pair_marks import KEEPING, MARK_BYTES
from xkern_numba_cpu._pair_plan import STEP_COST
from xkern_numba_cpu._pair_sides import is_polynomial, repays_one_triangle
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import AMX, AVX512

_LINE = 64
# With AMX, some threads take much longer over an item than others.
_UNIT_SLACK = 0.5
# The most words of a run, across the points and along the features.
_RUN, _LONG_RUN = 256, 2048
# What stays in the first-level cache, and in the second.
_NEAR_BYTES, _FAR_BYTES = 16 << 10, (528 if AVX512 else 160) << 10
# Up to so much, whole rows are faster all the same, as no two threads then write to one.
_WHOLE_BYTES = 320 << 10
# So few rows would not repay panels that have left the first-level cache.
_THIN, _FEW_COLUMNS = 32, 192
# The rows of a tile whose sums are read again by each run, and the most columns of any.
_ROWS, _COLUMNS = 512, 2048
# The bytes of Y that meet all rows in turn, along the features.
_BLOCK_BYTES = 8 << 10
# The points on each side, the features and the products that repay the widening in `_pair_dots`.
_DOTS_POINTS, _DOTS_FEATURES, _DOTS_PRODUCTS = 12, 2048 if AVX512 else 512, 1 << 20


@dataclass(frozen=True)
class _Tiling(Tiling):
    sides: Half

    @property
    def words(self) -> int:
        return ceil_div(self.run, self.sides.each)

    @property
    def pitch(self) -> int:
        """Of a worker's sums. Short rows adjoin, so that they may be rounded as one."""
        sides = self.sides
        if sides.j <= min(self.columns, 2 * sides.width):
            return sides.j
        return pitch_of(self.columns) if sides.way == BLOCKS else self.columns

    @property
    def strip(self) -> int:
        sides = self.sides
        if sides.along:
            return self.rows
        if sides.way == BLOCKS:
            return min(_amx.BLOCK, sides.width if sides.is_transposed(X) else self.rows, self.rows)
        if not sides.direct or (sides.is_transposed(X) and self.words > sides.lanes):
            return min(sides.width, self.rows)
        most = _NEAR_BYTES // sides.itemsize // max(self.words, self.pitch)
        most = min(most, sides.width) if sides.is_transposed(X) else most
        return min(max(most // HEIGHT, 1) * HEIGHT, self.rows)

    @property
    def height(self) -> int:
        return even(self.rows, _pair_thin.HEIGHT, 1)

    @property
    def block(self) -> int:
        return even(self.columns, _BLOCK_BYTES / HALF_BYTES / self.run, _pair_thin.GROUP)

    @property
    def buffers(self) -> list[int]:
        sides, strip = self.sides, self.strip
        line = self.words if self.words < sides.lanes else round_up(self.words, sides.lanes)
        if sides.along:
            panels = sides.width * line * sides.is_transposed(X)
            stage = max(strip, 4) * line
        elif sides.way == BLOCKS:
            panels = round_up(self.columns, sides.width) * depth_of(self.run)
            stage = _amx.BLOCK * pitch_of(depth_of(self.run))
            stage += sides.width * self.words * sides.is_transposed(X)
        else:
            panels = self.columns * self.words
            stage = (sides.width if sides.is_transposed(X) else strip) * line
        if not sides.along and not sides.is_transposed(Y):
            stage = max(stage, sides.lanes * line, sides.width * min(line, SHORT))
        rows = 0 if self.segments > 1 else self.rows if sides.k > self.run else strip
        sizes = panels, stage, rows * self.pitch, strip * self.pitch * (not sides.direct)
        rounded = (round_up((n + sides.lanes) * sides.itemsize, _LINE) for n in sizes)
        mark, least = (MARK_BYTES, _LINE) if sides.way == BLOCKS else (0, 0)
        return [*itertools.accumulate((*rounded, least), initial=mark)]


def _run(sides: Half, length: int, budget: float) -> int:
    """The features of equal runs over this `length`. The bound allows 16√k roundings of a term."""
    root, lanes, room = math.sqrt(sides.k), sides.lanes, budget / 4 / sides.itemsize
    if sides.along:
        near = _NEAR_BYTES / sides.itemsize / min(sides.i, _pair_thin.HEIGHT)
        words = min(_RUN if sides.is_transposed(X) else _LONG_RUN, near, room / max(sides.i, 4))
        most = min(words * sides.each, 8 * root * lanes)
        return min(even(length, most, sides.each * lanes), length)
    words = min(_RUN, room / sides.width)
    if sides.way == BLOCKS:
        return min(even(length, words * sides.each, sides.each * _amx.TILE), length)
    if sides.i <= _THIN and sides.is_transposed(Y):
        # Long pieces of a few features are read fastest.
        near = _NEAR_BYTES / sides.itemsize / min(sides.j, _COLUMNS)
        words = min(words, max(near, 8, sides.i, root / 8))
    most = min(words * sides.each, (16 if sides.k <= _RUN else 15) * root)
    if length <= most:
        return length
    return min(even(length, most, 2 * lanes if most >= 4 * lanes else 2), length)


def _columns(sides: Half, run: int, budget: float) -> int:
    """Of a range whose points stay in the second-level cache, or whose sums stay in the first."""
    line = ceil_div(run, sides.each) * sides.itemsize
    whole = round_up(sides.j, sides.width) * line
    far = max(_FAR_BYTES, whole * (whole <= _WHOLE_BYTES))
    most = min(min(far, budget / 4) / line, _COLUMNS, budget / 16 / HEIGHT)
    if sides.i <= _THIN and not sides.is_transposed(Y):
        most = min(most, max(_NEAR_BYTES / line, _FEW_COLUMNS))
    if sides.along or not sides.direct:
        # Over a long run, it matters little where the sums are.
        near = _NEAR_BYTES / sides.itemsize / min(sides.i, sides.width)
        most = min(most, max(near, min(run, budget / 32 / sides.width)))
    return even(sides.j, most, sides.units[1])


def _largest(sides: Half, budget: float) -> _Tiling:
    """The largest items that suit the caches and the budget."""
    i, k = sides.i, sides.k
    segment = min(equal_part(k, count_segments(sides, budget), 2 * sides.lanes), k)
    run = _run(sides, segment, budget)
    columns = _columns(sides, run, budget)
    rows = min(even(i, min(_ROWS, budget / 16 / columns), sides.units[0]), i) if run < k else i
    tiling = _Tiling(sides, rows, columns, run, segment)
    # Ctrl-C is heard between items.
    tiling = tiling.cut(tiling.tiles * ceil_div(tiling.item_cost, STEP_COST), tiling.ranges)
    return tiling.cut(tiling.tiles, tiling.ranges * ceil_div(tiling.item_cost, STEP_COST))


def yields_to_dots(spec: Spec) -> bool:
    """Whether `_pair_dots` is faster where it pays. With AVX-512, only for a triangle."""
    if goes_in_pairs(spec.results[0].dtype) or (AVX512 and not spec.params.get("symmetric")):
        return False
    g, n, m, k = (spec.sizes[axis] for axis in "gijk")
    return min(n, m) >= _DOTS_POINTS and k >= _DOTS_FEATURES and g * n * m * k >= _DOTS_PRODUCTS


def _cheapest(spec: Spec, ways: Sequence[str]) -> Half | None:
    each = 1 + goes_in_pairs(spec.results[0].dtype)
    both = [sides.tidied() for sides in Half.both(spec)]
    # Both triangles in pairs take as long as one in float32.
    if each == 1 and repays_one_triangle(spec):
        return None
    choices = (dataclasses.replace(z, way=way, each=each) for z in both for way in ways)
    return min((z for z in choices if z.possible), key=lambda z: z.whole_cost, default=None)


def plan(spec: Spec) -> Plan | None:
    """None unless it is such a matrix, in rows or columns, within the budget and the bound."""
    name = spec.results[0].dtype
    if not (name in HALVES and spec.working == "float32" and is_polynomial(spec, name)):
        return None
    plain = ACROSS, ALONG
    sides = _cheapest(spec, (*plain, BLOCKS) if name == "bfloat16" and AMX else plain)
    if sides and sides.way == BLOCKS:
        if _amx.is_granted() and (found := _planned(spec, sides)):
            return found
        sides = _cheapest(spec, plain)
    return _planned(spec, sides) if sides else None


def _for_the_unit(largest: _Tiling, threads: int) -> _Tiling:
    """Where a range has one run, workers keep it, and take single blocks of rows."""
    tiling = shared(largest, threads, _UNIT_SLACK)
    if threads == 1 or tiling.run < tiling.segment or tiling.rows <= _amx.BLOCK:
        return tiling
    return dataclasses.replace(tiling, rows=_amx.BLOCK, keeping=True)


def _planned(spec: Spec, sides: Half) -> Plan | None:
    name = spec.results[0].dtype
    budget = math.inf if spec.max_memory is None else spec.max_memory
    tiling = _largest(sides, budget)
    in_a_run = {
        ACROSS: tiling.run,
        ALONG: ceil_div(tiling.run, sides.lanes) + 4,
        BLOCKS: min(tiling.words, _amx.TILE) + 1 + depth_of(tiling.run) // _amx.TILE,
    }[sides.way]
    roundings = in_a_run + tiling.later_roundings
    room = budget - tiling.stored_bytes
    if tiling.buffers[-1] > room or roundings > 16 * math.sqrt(sides.k):
        return None
    threads = threads_for(spec, sides.whole_cost)
    finer = _for_the_unit(tiling, threads) if sides.way == BLOCKS else shared(tiling, threads)
    if finer.buffers[-1] <= room:
        tiling = finer
    on_stack = 0 if tiling.keeping else STACK_BYTES
    threads, own = workers(spec, min(threads, tiling.items), tiling.buffers[-1], room, on_stack)
    fields = {x: getattr(tiling, x) for x in ("strip", "pitch", "block", "height")}
    fields |= {"degree": spec.params["degree"], "marks": KEEPING * tiling.keeping}
    title = f"products of {name}{' pairs' * (sides.each > 1)} {sides.way} in float32"
    return tiling.work(title, worker(name, sides.way), Call, fields, threads, own).plan()
