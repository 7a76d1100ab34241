"""One copy of a plain kernel, which serves both products of a single problem.

The points of one side, called long, lie in blocks of a few vectors, and a block has a row for each
point of the short side. So the short side is not padded, and there is half as much to build and to
read as in `panels`, whose rules for dropping and for the start of a sum hold here too. Both
products are bound by reading the blocks.

A *lifted* kernel is `exp((least + lift − C) / eps)`, with a lift for each long point that makes its
largest entry 1. Without it, a point that is far from all of a few others would lose its whole sum.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

from xkern_numba_cpu._access import read_row, row
from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._simd import (
    BUNDLE,
    any_lane,
    convert,
    fma,
    halves,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    prefetch_bundle,
    reduce_sum,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT
from xkern_numba_cpu._sinkhorn.panels import BUILD_COLUMNS, RUN, raised_exp
from xkern_numba_cpu._sinkhorn.turns import share
from xkern_numba_cpu._trace import Variable, Vector, cast, either, element, outlined, span, when

_ROWS = 64
"""The short points whose sums are taken in one pass."""
_ROWS_PER_SHARE = 8
_AHEAD = 16
"""The rows by which prefetching leads."""


class Blocks(NamedTuple):
    long: Any
    short: Any
    entries: Any
    lifts: Any
    ranges: Any
    """For each block, the first row that has an entry above 0, and one past the last."""
    is_lifted: Any

    @property
    def width(self) -> int:
        return BUNDLE * lanes(self.entries)

    @property
    def zeros(self) -> Any:
        """A vector as wide as a block."""
        return cast(0, Vector(element(self.entries), self.width))

    def blocks(self) -> Any:
        return (self.long + (self.width - 1)) // self.width

    def row(self, block: Any, at: Any) -> Any:
        return self.entries + (block * self.short + at) * self.width

    def counts(self, block: Any) -> Iterator[Any]:
        """Trace the body for a whole block and for the last, with a count for `load` or `store`."""
        left = self.long - block * self.width
        with either(left >= self.width, likely=True) as cases:
            for case, count in zip(cases, (None, left), strict=True):
                with case:
                    yield count


def _find_lifts(kernel: Blocks, least: Any, start: Any, count: Any, costs: Any) -> None:
    for at in span(0, count, kernel.width):
        low = Variable(splat(math.inf, kernel.zeros))
        for line in span(0, kernel.short):
            low.value = minimum(load_like(low.value, costs, line * BUILD_COLUMNS + at), low.value)
        lift = low.value - least
        store(kernel.lifts, start + at, select(lift < math.inf, lift, 0))


def trim(kernel: Blocks, block: Any) -> None:
    """Set its range."""
    zeros: list[Any] = []
    for backwards in (False, True):
        stop = Variable(kernel.short - (zeros[0] if backwards else 0))
        for k in span(0, stop):
            entries = kernel.row(block, kernel.short - 1 - k if backwards else k)
            total = sum(load(entries, at) for at in range(0, kernel.width, lanes(entries)))
            stop.value = select(any_lane(total != 0), k, stop.value)
        zeros.append(stop.value)
    kernel.ranges[2 * block], kernel.ranges[2 * block + 1] = zeros[0], kernel.short - zeros[1]


@outlined
def build(kernel: Blocks, cost: Any, shift: Any, part: Any, parts: Any, spare: Any) -> None:
    """Fill that part of the blocks. Points beyond the last get entries of 1.

    `cost` is its address, its type's code, and its strides along the long and the short side.
    `shift` is the least cost and `1 / eps`. `spare` has `BUILD_COLUMNS` for each row, if lifted.
    """
    (address, code, step, stride), (least, slope), width = cost, shift, kernel.width
    first, stop = share(kernel.blocks(), part, parts)
    end = minimum(stop * width, kernel.long)
    for start in span(first * width, end, BUILD_COLUMNS):
        count = minimum(end - start, BUILD_COLUMNS)
        with when(kernel.is_lifted):
            for line in span(0, kernel.short):
                copy = spare + line * BUILD_COLUMNS
                read_row(address, code, line * stride + start * step, step, count, copy)
                for at in span(count, (count + (width - 1)) & -width):
                    copy[at] = least
            _find_lifts(kernel, least, start, count, spare)
        for line in span(0, kernel.short):
            costs = Variable(spare + line * BUILD_COLUMNS)
            with when(~kernel.is_lifted):
                costs.value = row(address, code, line * stride + start * step, step, count, spare)
            for at in span(0, count, width):
                block, exponent = (start + at) // width, Variable(kernel.zeros)
                prefetch_bundle(costs.value, at + 2 * stride, kernel.zeros)
                prefetch_bundle(kernel.row(block, line + 2), 0, kernel.zeros)
                for left in kernel.counts(block):
                    exponent.value = least - load_like(kernel.zeros, costs.value, at, left, least)
                with when(kernel.is_lifted):
                    exponent.value += load_like(kernel.zeros, kernel.lifts, start + at)
                store(kernel.row(block, line), 0, raised_exp(exponent.value * slope, 0))
    for block in span(first, stop):
        trim(kernel, block)


@outlined
def sum_into_long(kernel: Blocks, source: Any, target: Any, part: Any, parts: Any) -> None:
    """That part of the long side's sums. Runs of inputs are added in float64."""
    seed = splat(format_of(source).tiny, kernel.zeros)
    for block in span(*share(kernel.blocks(), part, parts)):
        low, high, sums = kernel.ranges[2 * block], kernel.ranges[2 * block + 1], Variable(seed)

        def run(start: Any, stop: Any, block: Any = block) -> Any:
            total = Variable(seed)
            for k in span(start, stop):
                prefetch_bundle(kernel.row(block, k + _AHEAD), 0, seed)
                total.value = fma(load_like(seed, kernel.row(block, k)), source[k], total.value)
            return total.value

        with either(high - low <= RUN) as (one, several):
            with one:
                sums.value = run(low, high)
            with several:
                total = Variable(convert(kernel.zeros, FLOAT))
                for start in span(low, high, RUN):
                    total.value += run(start, minimum(start + RUN, high))
                sums.value = total.value
        for count in kernel.counts(block):
            store(target, block * kernel.width, sums.value, count)


@outlined
def sum_into_short(kernel: Blocks, source: Any, target: Any, part: Any, parts: Any) -> None:
    """That part of the short side's sums. Each lane takes a run, and runs are added in float64."""
    size, seed, blocks = lanes(source), splat(format_of(source).tiny, source), kernel.blocks()
    runs, totals = stack(_ROWS * size, source), stack(_ROWS, FLOAT)
    shares = share((kernel.short + (_ROWS_PER_SHARE - 1)) // _ROWS_PER_SHARE, part, parts)
    first, stop = (minimum(x * _ROWS_PER_SHARE, kernel.short) for x in shares)
    for top in span(first, stop, _ROWS):
        rows = minimum(stop - top, cast(_ROWS, INT))
        ahead = maximum(kernel.short, _AHEAD) * kernel.width
        for k in span(0, rows):
            totals[k] = 0
            store(runs, k * size, seed)
        for start in span(0, blocks, RUN // BUNDLE):
            for block in span(start, minimum(start + RUN // BUNDLE, blocks)):
                loaded = Variable(kernel.zeros)
                for count in kernel.counts(block):
                    loaded.value = load_like(kernel.zeros, source, block * kernel.width, count)
                inputs = [loaded.value]
                while len(inputs) < BUNDLE:
                    inputs = [half for x in inputs for half in halves(x)]
                low, high = (kernel.ranges[2 * block + at] - top for at in range(2))
                for k in span(maximum(low, 0), minimum(high, rows)):
                    total, entries = load(runs, k * size), kernel.row(block, top + k)
                    prefetch_bundle(entries, ahead, kernel.zeros)
                    for at, x in enumerate(inputs):
                        total = fma(load(entries, at * size), x, total)
                    store(runs, k * size, total)
            for k in span(0, rows):
                totals[k] += reduce_sum(convert(load(runs, k * size), FLOAT))
                store(runs, k * size, seed)
        for k in span(0, rows):
            target[top + k] = totals[k]
