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
def sum_into_long(kernel: Blocks, sources: Any, targets: Any, part: Any, parts: Any) -> None:
    """That part of the long side's sums, for each of a tuple of arrays. Runs of inputs are added in
    float64."""
    seed = splat(format_of(kernel.entries).tiny, kernel.zeros)
    for block in span(*share(kernel.blocks(), part, parts)):
        low, high = kernel.ranges[2 * block], kernel.ranges[2 * block + 1]
        sums = [Variable(seed) for _ in sources]

        def run(start: Any, stop: Any, block: Any = block) -> list[Any]:
            totals = [Variable(seed) for _ in sources]
            for k in span(start, stop):
                prefetch_bundle(kernel.row(block, k + _AHEAD), 0, seed)
                entries = load_like(seed, kernel.row(block, k))
                for source, total in zip(sources, totals, strict=True):
                    total.value = fma(entries, source[k], total.value)
            return [total.value for total in totals]

        with either(high - low <= RUN) as (one, several):
            with one:
                for found, x in zip(sums, run(low, high), strict=True):
                    found.value = x
            with several:
                totals = [Variable(convert(kernel.zeros, FLOAT)) for _ in sources]
                for start in span(low, high, RUN):
                    for total, x in zip(
                        totals, run(start, minimum(start + RUN, high)), strict=True
                    ):
                        total.value += x
                for found, total in zip(sums, totals, strict=True):
                    found.value = total.value
        for count in kernel.counts(block):
            for target, found in zip(targets, sums, strict=True):
                store(target, block * kernel.width, found.value, count)


def _vectors_of(kernel: Blocks, source: Any, block: Any) -> list[Any]:
    loaded = Variable(kernel.zeros)
    for count in kernel.counts(block):
        loaded.value = load_like(kernel.zeros, source, block * kernel.width, count)
    found = [loaded.value]
    while len(found) < BUNDLE:
        found = [half for x in found for half in halves(x)]
    return found


@outlined
def sum_into_short(kernel: Blocks, sources: Any, targets: Any, part: Any, parts: Any) -> None:
    """That part of the short side's sums, likewise. Each lane takes a run."""
    like, many, blocks = kernel.entries, len(sources), kernel.blocks()
    size, seed = lanes(like), splat(format_of(like).tiny, like)
    runs, totals = stack(_ROWS * many * size, like), stack(_ROWS * many, FLOAT)
    shares = share((kernel.short + (_ROWS_PER_SHARE - 1)) // _ROWS_PER_SHARE, part, parts)
    first, stop = (minimum(x * _ROWS_PER_SHARE, kernel.short) for x in shares)
    for top in span(first, stop, _ROWS):
        rows = minimum(stop - top, cast(_ROWS, INT))
        ahead = maximum(kernel.short, _AHEAD) * kernel.width
        for k in span(0, rows * many):
            totals[k] = 0
            store(runs, k * size, seed)
        for start in span(0, blocks, RUN // BUNDLE):
            for block in span(start, minimum(start + RUN // BUNDLE, blocks)):
                inputs = [_vectors_of(kernel, source, block) for source in sources]
                low, high = (kernel.ranges[2 * block + at] - top for at in range(2))
                for k in span(maximum(low, 0), minimum(high, rows)):
                    line = kernel.row(block, top + k)
                    prefetch_bundle(line, ahead, kernel.zeros)
                    entries = [load(line, at * size) for at in range(BUNDLE)]
                    for at, own in enumerate(inputs):
                        # The run comes last, or a few rows would wait for each other's products.
                        total, place = seed, (k * many + at) * size
                        for entry, x in zip(entries, own, strict=True):
                            total = fma(entry, x, total)
                        store(runs, place, load(runs, place) + total)
            for k in span(0, rows * many):
                totals[k] += reduce_sum(convert(load(runs, k * size), FLOAT))
                store(runs, k * size, seed)
        for k in span(0, rows):
            for at, target in enumerate(targets):
                target[top + k] = totals[k * many + at]
