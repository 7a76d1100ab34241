"""The points of a large cloud, packed so that any strip of its costs can be formed.

The points of one side are the *rows*, whose features are broadcast. Those of the other are the
*columns*, which lie in panels of two vectors, and repeat the last to fill a block of `blocks`.

Few features take differences. Many take `s = S − 2⟨x̃, ỹ⟩` from centred points, with
`S = ‖x̃‖² + ‖ỹ‖²`, as `_pair_scores` does. That cancels unless `S < 2s + s₀`, so the other pairs
are repaired by differences: one by one, or a whole panel where they are many.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xkern_numba_cpu import _pair_winograd
from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._pair_blocks import RUN, count_bits, register_tiles, run_sums, set_bits
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import (
    BUNDLE,
    SEPARATE_ADDERS,
    VECTOR_BYTES,
    all_lanes,
    any_lane,
    fma,
    lanes,
    load,
    mask_bits,
    maximum,
    minimum,
    pinned,
    pointer,
    reduce_max,
    reduce_sum,
    select,
    splat,
    sqrt,
    store,
    vectors,
)
from xkern_numba_cpu._sinkhorn import distances
from xkern_numba_cpu._sinkhorn.distances import EUCLIDEAN
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

POINTS_PER_TASK = 128
CENTRING, PACKING, BOUNDING = range(3)
_MOST_FEATURES_BY_DIFFERENCES = 16
_SAMPLE = 64
"""The points of each side whose mean is the centre."""
_LEEWAY = 4
"""s₀ over eps. The error that it lets pass is a few ε·eps."""
_REPAIR_COST = 6
"""Repairing one pair costs about as much as this many pairs of a whole panel."""
_DENSE_PANELS = 8
"""So many panels take differences once one has needed them."""


class Shape(NamedTuple):
    """The sizes of a packed cloud, and the places of its arrays in bytes.

    It starts with the least and the greatest that a cost may be, and the unit of the points.
    """

    rows: Any
    columns: Any
    width: Any
    metric: Any
    expands: Any
    centre_at: Any
    points_at: Any
    """The rows and then the columns, as `distances` copies them."""
    norms_at: Any
    """For the rows and then the padded columns: `‖x̃‖²`, and what starts each vector's sums."""
    panels_at: Any
    centred_panels_at: Any
    centred_at: Any
    """`−x̃` for each row, and room for one point for each packing task."""
    size: Any

    @property
    def lines(self) -> int:
        """For Python: the rows whose costs are best formed together."""
        return (_pair_winograd.LINES if SEPARATE_ADDERS else 6) if self.expands else distances.ROWS


def lay_out(rows: int, columns: int, width: int, metric: int, itemsize: int) -> Shape:
    expands = width > _MOST_FEATURES_BY_DIFFERENCES
    padded = round_up(columns, BUNDLE * VECTOR_BYTES // itemsize)
    centred = (rows * expands + (rows + padded) // POINTS_PER_TASK + 1) * width
    panels = padded * width
    counts = 3, width, (rows + columns) * width, 3 * (rows + padded), panels, panels * expands
    places = itertools.accumulate(round_up(x * itemsize, 256) for x in (*counts, centred))
    return Shape(rows, columns, width, metric, int(expands), *places)


Call = Parameters(address=int, eps=int, phase=int, shape=(int, len(Shape._fields)))


class Cloud:
    """A view of a packed cloud, for traced code."""

    def __init__(self, address: Any, words: Any, dtype: Any) -> None:
        self.shape = shape = Shape(*(words[at] for at in range(len(Shape._fields))))
        self.numbers, self.size, self.width = pointer(address, dtype), lanes(dtype), shape.width
        self.centre, self.points, norms, self.panels, self.centred_panels, self.centred = (
            pointer(address + place, dtype) for place in shape[5:-1]
        )
        self.count = shape.rows + ((shape.columns + (BUNDLE * self.size - 1)) & -BUNDLE * self.size)
        self.norms, *self.starts = (norms + at * self.count for at in range(3))
        self.across = range(0, 2 * self.size, self.size)

    def point(self, at: Any) -> Any:
        return self.points + minimum(at, self.shape.rows + self.shape.columns - 1) * self.width

    def find_centre(self) -> None:
        centre, (rows, columns) = self.centre, self.shape[:2]
        for k, count in vectors(self.width, centre):
            total = Variable(splat(0, centre))
            for at in span(0, _SAMPLE):
                for point in (at * rows // _SAMPLE, rows + at * columns // _SAMPLE):
                    total.value = fma(load(self.point(point), k, count), 0.5 / _SAMPLE, total.value)
            store(centre, k, total.value, count)

    def pack(self, index: Any) -> None:
        rows, width, expands = self.shape.rows, self.width, self.shape.expands != 0
        room = self.centred + (select(expands, rows, 0) + index) * width
        for at in span(index * POINTS_PER_TASK, minimum((index + 1) * POINTS_PER_TASK, self.count)):
            point, total = self.point(at), Variable(splat(0, room))
            centred = select(expands & (at < rows), self.centred + at * width, room)
            sign = select(at < rows, splat(-1, room), 1)
            for k, count in vectors(width, room):
                x = (load(point, k, count) - load(self.centre, k, count)) * sign
                total.value = fma(x, x, total.value)
                store(centred, k, x, count)
            self.norms[at] = norm = reduce_sum(total.value)
            with when(expands):
                paired = SEPARATE_ADDERS
                surplus = _pair_winograd.surplus_of_point(centred, width & -4) if paired else [0, 0]
                for starts, x in zip(self.starts, surplus, strict=True):
                    starts[at] = norm - x
            with when(at >= rows):
                lane = (at - rows) & (2 * self.size - 1)
                place = (at - rows - lane) * width + lane
                for k in span(0, width):
                    self.panels[place + k * (2 * self.size)] = point[k]
                for k in span(0, select(expands, width, 0)):
                    self.centred_panels[place + k * (2 * self.size)] = centred[k]

    def find_bounds(self, unit: Any) -> None:
        """From a ball around the centre for each side. They are NaN if a point is not finite."""
        numbers, rows, metric = self.numbers, self.shape.rows, self.shape.metric
        reach, invalid = Variable(cast(0, FLOAT)), Variable(splat(0, numbers) != 0)
        for side in span(0, 2):
            largest = Variable(splat(0, numbers))
            for k, count in vectors(select(side == 0, rows, self.shape.columns), numbers):
                norms = load(self.norms + side * rows, k, count)
                largest.value = maximum(norms, largest.value)
                invalid.value |= norms != norms
            reach.value += sqrt(reduce_max(largest.value))
        greatest = select(metric == EUCLIDEAN, reach.value, reach.value * reach.value)
        greatest *= distances.factor_of(metric, unit)
        greatest = minimum(greatest, 2.0 ** format_of(numbers).bias)
        numbers[0], numbers[2] = 0, unit
        numbers[1] = select(any_lane(invalid.value), math.nan, greatest)

    def former(self, first: Any, count: Any, eps: Any) -> Callable[[Any, Any], None]:
        """What writes the costs from `count` rows to the panel that starts at a column. Its target
        has rows that are a block wide."""
        metric, width, pitch = self.shape.metric, self.width, BUNDLE * self.size
        factor = distances.factor_of(metric, self.numbers[2])
        leeway = select(metric == EUCLIDEAN, 0, cast(eps * _LEEWAY, factor.type))
        dense = Variable(cast(0, INT))

        def form(column: Any, target: Any) -> None:
            with when((self.shape.expands != 0) & (dense.value <= 0)):
                self._expand(first, count, column, target)
                repaired = self._repair(first, count, column, target, leeway)
                dense.value = select(repaired, dense.value, _DENSE_PANELS)
            with when((self.shape.expands == 0) | (dense.value > 0)):
                dense.value -= 1
                x, panel = self.points + first * width, self.panels + column * width
                for rows, totals in distances.squares(x, count, width, panel):
                    for at, total in enumerate(totals):
                        store(target, rows[at // 2] * pitch + at % 2 * self.size, total.value)
            with when(metric != 0):
                for row in span(0, count * pitch, pitch):
                    for at in self.across:
                        x = Variable(load(target, row + at))
                        with when(metric == EUCLIDEAN):
                            x.value = sqrt(x.value)
                        store(target, row + at, x.value * factor)

        return form

    def _expand(self, first: Any, count: Any, column: Any, target: Any) -> None:
        width, across, pitch = self.width, self.across, BUNDLE * self.size
        panel, paired = self.centred_panels + column * width, SEPARATE_ADDERS
        run = _pair_winograd.RUN if paired else RUN

        def term(x: Any, k: Any, at: int) -> tuple[Any, Any]:
            return load(panel, k * across.stop + at), x[k]

        for start in span(0, width, run):
            stop = minimum(start + run, width)
            for lines in register_tiles(count, across, _pair_winograd.LINES if paired else None):
                places = list(itertools.product(range(len(lines)), range(2)))
                x, line = self.centred + (first + lines[0]) * width, target + lines[0] * pitch
                sums, rest = [splat(0, x)] * len(places), start
                if paired:
                    rest = stop & -4
                    sizes = width, len(lines), rest - start
                    sums = _pair_winograd.paired_sums(
                        panel + start * across.stop, x + start, *sizes
                    )
                totals = list(map(Variable, sums))
                with when(rest < stop):
                    rows = [pinned(x + r * width) for r in range(len(lines))]
                    sums = run_sums(term, list(itertools.product(rows, across)), rest, stop, sums)
                    for total, found in zip(totals, sums, strict=True):
                        total.value = found
                with either(start == 0) as cases:
                    for case, opening in zip(cases, (True, False), strict=True):
                        with case:
                            for total, (r, part) in zip(totals, places, strict=True):
                                at, starts = r * pitch + across[part], self.starts[part]
                                if opening:
                                    before = load(starts, self.shape.rows + column + across[part])
                                    before += starts[first + lines[r]]
                                else:
                                    before = load(line, at)
                                store(line, at, fma(total.value, 2, before))

    def _repair(self, first: Any, count: Any, column: Any, target: Any, leeway: Any) -> Any:
        """Redo the pairs that cancel, unless they are too many. Returns whether it has."""
        pitch, column = BUNDLE * self.size, self.shape.rows + column
        limits = [load(self.norms, column + at) - leeway for at in self.across]

        def passes(row: Any) -> list[Any]:
            # Where the norms overflow, so does this or the limit.
            margins = (
                fma(load(target, row * pitch + at), 2, -self.norms[first + row])
                for at in self.across
            )
            return [(x > limit) & (x < math.inf) for x, limit in zip(margins, limits, strict=True)]

        def failures(row: Any) -> Any:
            low, high = passes(row)
            return mask_bits(~low) | mask_bits(~high) << self.size

        fine, failed = Variable(splat(0, target) == 0), Variable(cast(0, INT))
        for row in span(0, count):
            low, high = passes(row)
            fine.value &= low & high
        for row in span(0, select(all_lanes(fine.value), 0, count)):
            failed.value += count_bits(failures(row))
        few = failed.value * _REPAIR_COST <= count * (2 * self.size)
        for row in span(0, select(few & (failed.value > 0), count, 0)):
            for lane in set_bits(failures(row)):
                x, y = self.point(first + row), self.point(column + lane)
                total = Variable(splat(0, x))
                for k, rest in vectors(self.width, x):
                    gap = load(x, k, rest) - load(y, k, rest)
                    total.value = fma(gap, gap, total.value)
                target[row * pitch + lane] = reduce_sum(total.value)
        return few


@traced
def _prepare(p: Any, index: Any, dtype: Any) -> None:
    cloud = Cloud(p.address, p.shape, dtype)
    with when(p.phase == CENTRING):
        cloud.find_centre()
    with when(p.phase == PACKING):
        cloud.pack(index)
    with when(p.phase == BOUNDING):
        cloud.find_bounds(distances.unit_of(cloud.shape.metric, p.eps, dtype))


@functools.cache
def preparation(dtype: Any) -> Task:
    """Its phases follow the copy of the points in order, and only packing has several tasks."""

    @task(Call)
    def sinkhorn_packing(p: Any, index: int, worker: int) -> None:
        _prepare(p, index, dtype)

    return sinkhorn_packing
