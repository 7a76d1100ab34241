"""Both products of an iteration of `scalings` on a large cloud, in one pass over its kernel.

The rows are cut into bands, which threads claim, and those into strips that stay in a cache. A
strip is a lifted kernel of `blocks`. It gives its rows' sums, hence their next scalings, and hence
its share of the columns' sums. Each band adds those up apart, so the threads change no bit, and
the columns' product only adds the bands. `scalings` makes the same update again, and checks it.

A band keeps its first rows, and forms the others anew in each pass. The first pass finds the lifts.
"""

from __future__ import annotations

import functools
import math
from typing import Any, ClassVar, NamedTuple

from xkern_numba_cpu._pool import Task, task
from xkern_numba_cpu._simd import (
    BUNDLE,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    pointer,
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
from xkern_numba_cpu._sinkhorn.scalings import Scalings
from xkern_numba_cpu._sinkhorn.state import Call
from xkern_numba_cpu._sinkhorn.turns import machine_at, share
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

TALLEST = 64
"""The most rows in a strip."""
HEADER_BYTES = 128


class Bands(NamedTuple):
    """A band has a header, the columns' sums in float64, and its kept rows. A thread has a strip,
    and then the ranges of its blocks."""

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
    numbers: ClassVar = dict.fromkeys(("is_new", "done"), INT)


class _Pass(Scalings):
    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        words, count = self.operator.words(1), len(Bands._fields)
        self.bands = Bands(*(words[at] for at in range(count)))
        self.cloud = clouds.Cloud(self.operator.cost(0).start, words + count, self.dtype)
        self.rows, self.columns = self.cloud.shape[:2]
        self.pitch, self.at = self.cloud.count - self.rows, self.operator.long_side

    def band(self, index: Any) -> _Band:
        return _Band(self.workspace + self.bands.start + index * self.bands.size, self.dtype)

    def sums(self, index: Any) -> Any:
        return pointer(self.band(index).address + HEADER_BYTES, FLOAT)

    def take_turn(self, index: Any) -> Any:
        """Do some of a band's part of the job, and return whether any is left."""
        operator, band = self.operator, self.band(index)
        unfinished = Variable(index < 0)
        with either(operator.is_building) as (building, applying):
            with building:
                band.is_new, band.done = 1, 0
                with when(index == 0):
                    store(operator.lift_array, self.rows, splat(0, self.dtype))
            with applying, either(operator.job.side == self.at) as (rows, columns):
                with rows:
                    unfinished.value = self._sweep(index)
                with columns:
                    self._add_bands(index)
        return unfinished.value

    def _add_bands(self, index: Any) -> None:
        size, target = lanes(self.dtype), self.operator.job.target
        first, stop = share(self.pitch // size, index, self.p.parts)
        start, count = first * size, minimum(stop * size, self.columns) - first * size
        total = self.sums(0) + start
        for band in span(1, self.p.parts):
            for k in span(0, count, lanes(total)):
                store(total, k, load(total, k) + load(self.sums(band) + start, k))
        for k, rest in vectors(maximum(count, 0), target):
            store(target + start, k, load_like(self.wide, total, k), rest)

    def _sweep(self, index: Any) -> Any:
        bands, band, sums = self.bands, self.band(index), self.sums(index)
        first, stop = share(self.rows, index, self.p.parts)
        count, strips = stop - first, Variable(bands.strips_per_turn)
        kept = pointer(band.address + bands.kept_at, self.dtype)
        ranges = pointer(self.spare + (bands.height + 1) * self.pitch, INT)
        for _ in span(0, strips):
            done, is_kept = band.done, band.done < bands.kept
            height = self._height(select(is_kept, minimum(bands.kept, count), count) - done)
            entries = select(is_kept, kept + done * self.pitch, self.spare)
            lifts = self.operator.lift_array + (first + done)
            strip = Blocks(self.columns, height, entries, lifts, ranges, True)
            for block in span(0, strip.blocks()):
                ranges[2 * block], ranges[2 * block + 1] = 0, height
            with when(~is_kept | (band.is_new != 0)):
                self._form(strip, first + done, band.is_new != 0)
            part = self._multiply(strip, first + done)
            for k in span(0, self.columns, lanes(part)):
                before = select(done > 0, load_like(self.wide, sums, k), 0)
                store(sums, k, before + load(part, k))
            band.done = done + height
            strips.value = select(band.done < count, strips.value, 0)
        unfinished = band.done < count
        with when(~unfinished):
            band.is_new = band.done = 0
        return unfinished

    def _height(self, left: Any) -> Any:
        """That of the first of some nearly equal strips."""
        most, lines = self.bands.height, self.bands.lines
        strips = (left + most - 1) // most
        return minimum((left + strips * lines - 1) // (strips * lines) * lines, left)

    def _form(self, strip: Blocks, first: Any, is_new: Any) -> None:
        """Once the lifts are known, each block is finished while it is in the first-level cache."""
        size, slope = lanes(self.dtype), cast(1 / self.group.eps, self.dtype)
        form = self.cloud.former(first, strip.short, self.group.eps)
        together = select(is_new, strip.blocks(), 1)
        for start in span(0, strip.blocks(), together):
            for at in span(start * strip.width, (start + together) * strip.width, 2 * size):
                form(at, strip.row(at // strip.width, 0) + (at & (strip.width - 1)))
            with when(is_new):
                self._find_lifts(strip)
            for block in span(start, start + together):
                for row in span(0, strip.short):
                    entries = strip.row(block, row)
                    exponent = (-load_like(strip.zeros, entries) + strip.lifts[row]) * slope
                    store(entries, 0, raised_exp(exponent, 0))

    def _find_lifts(self, strip: Blocks) -> None:
        """One that would take too many digits from the potentials is NaN, and so fails."""
        size = lanes(self.dtype)
        lows = stack(TALLEST * size, self.dtype)
        for row in span(0, strip.short):
            store(lows, row * size, splat(math.inf, lows))
        for block in span(0, strip.blocks()):
            for row in span(0, strip.short):
                costs = (load(strip.row(block, row), at * size) for at in range(BUNDLE))
                low = functools.reduce(minimum, costs)
                store(lows, row * size, minimum(low, load(lows, row * size)))
        for row in span(0, strip.short):
            lift = reduce_min(load(lows, row * size))
            reach = lift / self.group.eps + 16
            strip.lifts[row] = select(self.resolves(reach), lift, math.nan)

    def _multiply(self, strip: Blocks, first: Any) -> Any:
        """Write the rows' sums, and return their share of the columns'."""
        job, slot, whole = self.operator.job, self.slot(0), (cast(0, INT), cast(1, INT))
        inputs, part = stack(TALLEST, self.dtype), self.spare + self.bands.height * self.pitch
        blocks.sum_into_short(strip, job.source, job.target + first, *whole)
        step = self.rule(slot, self.at)
        with either(self.side(slot, self.at).rho < math.inf) as cases:
            for case, penalised in zip(cases, (True, False), strict=True):
                with case:
                    for k in span(0, strip.short, lanes(inputs)):
                        found = step(first + k, penalised, True)
                        store_input(inputs, k, found.weight * found.new)
        blocks.sum_into_long(strip, inputs, part, *whole)
        return part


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
