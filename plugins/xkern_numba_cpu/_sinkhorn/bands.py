"""Both products of an iteration of `scalings` on a large cloud, in one pass over its kernel.

The rows are cut into bands, which threads claim, and those into strips that stay in a cache. A
strip is a lifted kernel of `blocks`. It gives its rows' sums, hence their next scalings, and hence
its share of the columns' sums. Each band adds those up apart, so the threads change no bit, and
the columns' product only adds the bands. `scalings` makes the same update again, and checks it.
A strip serves the problems of a group two at a time.

A band keeps its first rows, and forms the others anew in each pass. The rows' lifts are found
in the first pass, and again whenever `has_absorbed` has given the columns new ones.
"""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar, NamedTuple

from xkern_numba_cpu._math import exp, format_of, log
from xkern_numba_cpu._pair_blocks import fill
from xkern_numba_cpu._simd import (
    BUNDLE,
    any_lane,
    fma,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    pointer,
    reduce_max,
    reduce_min,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._sinkhorn import blocks, clouds
from xkern_numba_cpu._sinkhorn.blocks import Blocks
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT, Header
from xkern_numba_cpu._sinkhorn.panels import raised_exp, store_input
from xkern_numba_cpu._sinkhorn.schedule import FIRST_PATIENCE
from xkern_numba_cpu._sinkhorn.slots import Slots
from xkern_numba_cpu._sinkhorn.state import Call
from xkern_numba_cpu._sinkhorn.turns import machine_at, share
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

TALLEST = 64
"""The most rows in a strip."""
HEADER_BYTES = 128


class Bands(NamedTuple):
    """A band has a header, each problem's sums of the columns in float64, its kept strips, and
    their ranges. A thread has a strip, two rows for its sums, and its ranges."""

    start: Any
    """In bytes from the start of the workspace, as are `size` and `kept_at` from a band's."""
    size: Any
    kept_at: Any
    kept: Any
    height: Any
    lines: Any
    """Strips are multiples of so many rows, if they can be."""
    strips_per_turn: Any


class _Band(Header):
    numbers: ClassVar = dict.fromkeys(("version", "done", "strips"), INT)


class _Pass(Slots):
    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        words, count = self.operator.words(1), len(Bands._fields)
        self.bands = Bands(*(words[at] for at in range(count)))
        self.cloud = clouds.Cloud(self.operator.cost(0).start, words + count, self.dtype)
        self.rows, self.columns = self.cloud.shape[:2]
        self.pitch, self.at = self.cloud.count - self.rows, self.operator.long_side

    def band(self, index: Any) -> _Band:
        return _Band(self.workspace + self.bands.start + index * self.bands.size, self.dtype)

    def sums(self, index: Any, slot: Any) -> Any:
        """They go by the problem, which may change its slot between the two products."""
        start = pointer(self.band(index).address + HEADER_BYTES, FLOAT)
        return start + (self.slot(slot).problem - self.group.first) * self.pitch

    def take_turn(self, index: Any) -> Any:
        """Do some of a band's part of the job, and return whether any is left."""
        operator, band = self.operator, self.band(index)
        unfinished = Variable(index < 0)
        with either(operator.is_building) as (building, applying):
            with building:
                band.version, band.done, band.strips = -1, 0, 0
                with when(index == 0):
                    operator.job.version = 0
                    store(operator.lift_array(self.at), self.rows, splat(0, self.dtype))
                    fill(operator.lift_array(1 - self.at), self.columns, 0)
            with applying, either(operator.job.side == self.at) as (rows, columns):
                with rows:
                    unfinished.value = self._sweep(index)
                with columns:
                    for slot in span(0, self.group.live):
                        self._add_bands(index, slot)
        return unfinished.value

    def _add_bands(self, index: Any, slot: Any) -> None:
        size, target = lanes(self.dtype), self.operator.job.target + slot * self.stride
        first, stop = share(self.pitch // size, index, self.p.parts)
        start, count = first * size, minimum(stop * size, self.columns) - first * size
        total = self.sums(0, slot) + start
        for band in span(1, self.p.parts):
            part = self.sums(band, slot) + start
            for k in span(0, count, lanes(total)):
                store(total, k, load(total, k) + load(part, k))
        for k, rest in vectors(maximum(count, 0), target):
            store(target + start, k, load_like(self.wide, total, k), rest)

    def _sweep(self, index: Any) -> Any:
        bands, band = self.bands, self.band(index)
        first, stop = share(self.rows, index, self.p.parts)
        count, strips = stop - first, Variable(bands.strips_per_turn)
        version = self.operator.job.version
        kept = pointer(band.address + bands.kept_at, self.dtype)
        kept_ranges = pointer(kept + bands.kept * self.pitch, INT)
        own_ranges = pointer(self.spare + (bands.height + 2) * self.pitch, INT)
        words = 2 * self.pitch // (BUNDLE * lanes(kept))
        for _ in span(0, strips):
            done, is_kept = band.done, band.done < bands.kept
            height = self._height(select(is_kept, minimum(bands.kept, count), count) - done)
            entries = select(is_kept, kept + done * self.pitch, self.spare)
            lifts = self.operator.lift_array(self.at) + (first + done)
            ranges = select(is_kept, kept_ranges + band.strips * words, own_ranges)
            strip = Blocks(self.columns, height, entries, lifts, ranges, True)
            with when(~is_kept | (band.version != version)):
                self._form(strip, first + done, band.version)
            for slot in span(0, self.group.live, 2):
                with either(slot + 1 < self.group.live) as cases:
                    for case, many in zip(cases, (2, 1), strict=True):
                        with case:
                            self._multiply(index, strip, first + done, slot, many)
            band.done, band.strips = done + height, band.strips + 1
            strips.value = select(band.done < count, strips.value, 0)
        unfinished = band.done < count
        with when(~unfinished):
            band.version, band.done, band.strips = version, 0, 0
        return unfinished

    def _height(self, left: Any) -> Any:
        """That of the first of some nearly equal strips."""
        most, lines = self.bands.height, self.bands.lines
        strips = (left + most - 1) // most
        return minimum((left + strips * lines - 1) // (strips * lines) * lines, left)

    def _form(self, strip: Blocks, first: Any, version: Any) -> None:
        """Once the lifts are known, each block is finished while it is in the first-level cache."""
        size, slope = lanes(self.dtype), cast(1 / self.group.eps, self.dtype)
        form = self.cloud.former(first, strip.short, self.group.eps)
        is_new = version != self.operator.job.version
        together = select(is_new, strip.blocks(), 1)
        for start in span(0, strip.blocks(), together):
            for at in span(start * strip.width, (start + together) * strip.width, 2 * size):
                form(at, strip.row(at // strip.width, 0) + (at & (strip.width - 1)))
            with when(is_new):
                self._find_lifts(strip, first, version >= 0)
            for block in span(start, start + together):
                lifts = self._column_lifts(strip, block)
                for row in span(0, strip.short):
                    entries = strip.row(block, row)
                    exponent = (lifts - load_like(lifts, entries) + strip.lifts[row]) * slope
                    store(entries, 0, raised_exp(exponent, 0))
                blocks.trim(strip, block)

    def _column_lifts(self, strip: Blocks, block: Any) -> Any:
        """Beyond the last column they make entries of 0."""
        lifts, found = self.operator.lift_array(1 - self.at), Variable(strip.zeros)
        for count in strip.counts(block):
            found.value = load_like(strip.zeros, lifts, block * strip.width, count, -math.inf)
        return found.value

    def _find_lifts(self, strip: Blocks, first: Any, has_lifts: Any) -> None:
        """The scalings make up for a change. A lift that would take too many digits from the
        potentials is NaN, and so fails."""
        lows, eps = stack(TALLEST * strip.width, self.dtype), self.group.eps
        largest = Variable(strip.zeros)
        for row in span(0, strip.short):
            store(lows, row * strip.width, strip.zeros + math.inf)
        for block in span(0, strip.blocks()):
            lifts = self._column_lifts(strip, block)
            largest.value = maximum(select(lifts == -math.inf, 0, abs(lifts)), largest.value)
            for row in span(0, strip.short):
                low = load_like(lifts, lows, row * strip.width)
                low = minimum(load_like(lifts, strip.row(block, row)) - lifts, low)
                store(lows, row * strip.width, low)
        (scaling,) = self.arrays(self.slot(0), self.at, "scaling")
        most = -format_of(lows).lowest / 2
        for row in span(0, strip.short):
            lift = reduce_min(load_like(strip.zeros, lows, row * strip.width))
            with when(has_lifts):
                change = log(scaling[first + row]) + (strip.lifts[row] - lift) / eps
                scaling[first + row] = exp(cast(minimum(maximum(change, -most), most), self.dtype))
            reach = 16 + maximum(abs(lift), reduce_max(largest.value)) / eps
            strip.lifts[row] = select(self.resolves(reach), lift, math.nan)

    def _multiply(self, index: Any, strip: Blocks, first: Any, start: Any, many: int) -> None:
        """For so many slots, write the rows' sums and add their share to the band's."""
        job, whole = self.operator.job, (cast(0, INT), cast(1, INT))
        inputs, parts = (
            stack(many * TALLEST, self.dtype),
            self.spare + self.bands.height * self.pitch,
        )

        def each(array: Any, stride: Any, origin: Any = 0) -> tuple[Any, ...]:
            return tuple(array + (origin + at) * stride for at in range(many))

        ends = (each(x, self.stride, start) for x in (job.source, job.target + first))
        blocks.sum_into_short(strip, *ends, *whole)
        for at in span(0, many):
            slot = self.slot(start + at)
            step = self.rule(slot, self.at)
            with either(self.side(slot, self.at).rho < math.inf) as cases:
                for case, penalised in zip(cases, (True, False), strict=True):
                    with case:
                        for k in span(0, strip.short, lanes(inputs)):
                            found = step(first + k, penalised, True)
                            store_input(inputs, at * TALLEST + k, found.weight * found.new)
        blocks.sum_into_long(strip, each(inputs, TALLEST), each(parts, self.pitch), *whole)
        is_first = self.band(index).done == 0
        for at in span(0, many):
            sums, part = self.sums(index, start + at), parts + at * self.pitch
            for k in span(0, self.columns, lanes(part)):
                store(sums, k, select(is_first, 0, load_like(self.wide, sums, k)) + load(part, k))


def has_absorbed(slots: Slots, at: Any) -> Any:
    """Move the lifts of a cloud's columns in place of an update, if their sums are far from 1.

    A sum that may have lost terms moves its lift less than it should. Only a solve can allow
    that, since it vouches for its last iteration alone. The kernel then serves no other
    problem.
    """
    p, group, slot, length = slots.p, slots.group, slots.slot(0), slots.p.lengths[at]
    weight, scaling, inputs, sums = slots.arrays(slot, at, "weight", "scaling", "input", "sums")
    may = slots.operator.is_cloud & (at != slots.operator.long_side) & (p.group == 1)
    may &= slots.solving & slots.balanced
    may &= group.count + 2 < minimum(p.max_iter, FIRST_PATIENCE)
    far, limit = Variable(splat(0, sums) != 0), 2.0 ** (format_of(sums).bias // 3)
    for k in span(0, select(may, length, 0), lanes(sums)):
        far.value |= (load(sums, k) < 1 / limit) | (load(sums, k) > limit)
    with when(any_lane(far.value), likely=False):
        lifts, least = slots.operator.lift_array(at), slots.least_sum(slot, at)
        for k in slots.vectors(at):
            lift = fma(log(maximum(least, load(sums, k))), -group.eps, load(lifts, k))
            store(lifts, k, lift)
            store(scaling, k, splat(1, sums))
            store_input(inputs, k, load(weight, k))
        side = slots.side(slot, at)
        side.mean_input = side.mass / cast(length, FLOAT)
        slot.plain, slot.due, slot.marked = 0, group.count + 1, math.inf
        slots.operator.outdate()
    return any_lane(far.value)


@traced
def _take_turn(p: Any, index: Any, worker: Any, dtype: Any) -> Any:
    return machine_at(_Pass, p, 0, worker, dtype).take_turn(maximum(index, -1 - index))


@functools.cache
def passes(dtype: Any) -> Task:
    """It stands in for the parts of `Scalings`, with one resumable task for each band."""

    @task(Call)
    def sinkhorn_band(p: Any, index: int, worker: int) -> bool:
        return _take_turn(p, index, worker, dtype)

    return sinkhorn_band
