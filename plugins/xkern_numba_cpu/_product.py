"""Products of packed factors, added to running `Sums`.

`multiply` is the certified product. A block of `ROWS` × `VECTORS` accumulators stays in registers
while plain factors stream past, bound by the multiply-add units. A result is kept if whatever was
flushed in packing is negligible beside it. The others are redone by `sum_terms`, which aligns
every term with the running largest, so is right at any range, and costs about four times as much.

To multiply by one matrix many times, `pack` it once, in chunks of at most `MAX_CHUNK` along k.

Rounding: no accumulator takes more than `_RUN` terms in a row, and chunks are added with
compensation, which keeps the error of any sum below 60ε times its terms' magnitudes.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from xkern_numba_cpu._extended import (
    MASKED,
    Sums,
    add,
    exponent_so_far,
    negligible,
    scaled,
)
from xkern_numba_cpu._math import format_of, frexp
from xkern_numba_cpu._panels import Strip, plain_range, strip_at
from xkern_numba_cpu._simd import (
    REGISTERS,
    all_lanes,
    any_lane,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_sum,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._trace import Variable, cast, either, element, outlined, span, traced, when

ROWS = REGISTERS // 4
VECTORS = 3
MAX_CHUNK = 512
_RUN = 96
_SKIPPABLE = 32
_CHAINS = 4


def _interleaved(start: Any, stop: Any, step: int = 1) -> Iterator[tuple[Any, int]]:
    """A loop by (index, chain), unrolled so that neighbouring steps use different accumulators."""
    whole = start + ((stop - start) & -(_CHAINS * step))
    for index in span(start, whole, _CHAINS * step):
        for chain in range(_CHAINS):
            yield index + chain * step, chain
    for index in span(whole, stop, step):
        yield index, 0


def interleaved_max(exponent: Any, start: Any, stop: Any, step: int, like: Any) -> Any:
    """For traced code: the lanewise largest of the vectors `exponent(k)`, and of `MASKED`."""
    chains = [Variable(splat(MASKED, like)) for _ in range(_CHAINS)]
    for k, chain in _interleaved(start, stop, step):
        chains[chain].value = maximum(chains[chain].value, exponent(k))
    return functools.reduce(maximum, [chain.value for chain in chains])


def _total(term: Any, start: Any, stop: Any, step: int, like: Any) -> Any:
    chains = [Variable(splat(0, like)) for _ in range(_CHAINS)]
    for k, chain in _interleaved(start, stop, step):
        chains[chain].value = fma(*term(k), chains[chain].value)
    return (chains[0].value + chains[1].value) + (chains[2].value + chains[3].value)


def sum_terms(x: tuple[Any, Any], step: int, y: Strip, count: Any, floor: Any) -> tuple[Any, Any]:
    """One line times a strip, as vectors (mantissa, exponent) with an exponent of at least `floor`.

    `x` points to the line's mantissas and exponents, which are `step` apart. Runs of terms that
    are negligible in every lane are skipped.
    """
    width, total, top = lanes(floor), Variable(splat(0, floor)), Variable(floor)

    def exponent(k: Any) -> Any:
        return load(y.exponents, k * width) + x[1][k * step]

    def term(k: Any) -> tuple[Any, Any]:
        return scaled(load(y.mantissas, k * width), exponent(k) - top.value), x[0][k * step]

    for start in span(0, count, _SKIPPABLE):
        stop = minimum(start + _SKIPPABLE, count)
        largest, before = interleaved_max(exponent, start, stop, 1, floor), top.value
        with when(any_lane((largest - before >= negligible(floor)) & (largest > MASKED / 2))):
            top.value = maximum(before, largest)
            total.value = scaled(total.value, before - top.value) + _total(
                term, start, stop, 1, floor
            )
    return total.value, top.value


def dot(x: tuple[Any, Any], y: tuple[Any, Any], count: Any) -> tuple[Any, Any]:
    """Two lines from `split_row`, of at most 64 vectors, as scalars (mantissa, exponent)."""
    width = lanes(x[0])
    stop = (count + (width - 1)) & -width

    def exponent(k: Any) -> Any:
        return load(x[1], k) + load(y[1], k)

    def term(k: Any) -> tuple[Any, Any]:
        return scaled(load(y[0], k), exponent(k) - top), load(x[0], k)

    top = reduce_max(interleaved_max(exponent, 0, stop, width, x[0]))
    return reduce_sum(_total(term, 0, stop, width, x[0])), top


def register_block(rows: Any, columns: Any, count: Any, block: Any) -> None:
    """For traced code: `block[r, c] = Σ_k rows[r][k·lanes] · columns[c][k·lanes : (k+1)·lanes]`.

    `rows` and `columns` are lists of pointers. A row of `block` is `VECTORS` vectors long.
    """
    width = lanes(block)
    places = [(r * VECTORS + c) * width for r in range(len(rows)) for c in range(len(columns))]
    for start in span(0, count * width, _RUN * width):
        totals = [Variable(splat(0, block)) for _ in places]
        for k in span(start, minimum(start + _RUN * width, count * width), width):
            ys, remaining = [load(column, k) for column in columns], iter(totals)
            for row in rows:
                x = splat(row[k], block)
                for y, total in zip(ys, remaining, strict=False):
                    total.value = fma(x, y, total.value)
        with when(start > 0):
            for place, total in zip(places, totals, strict=True):
                total.value += load(block, place)
        for place, total in zip(places, totals, strict=True):
            store(block, place, total.value)


@outlined
def _plain_product(x: Any, row: Any, y: Any, strips: Any, count: Any, block: Any) -> None:
    width = lanes(block)
    starts = [
        strip_at(x, count, row // width + s).plain + row % width for s in range(-(-ROWS // width))
    ]
    rows = [starts[r // width] + r % width for r in range(ROWS)]
    with either(strips == VECTORS) as (full, narrow):
        with full:
            register_block(
                rows, [strip_at(y, count, s).plain for s in range(VECTORS)], count, block
            )
        with narrow:
            for s in span(0, strips):
                register_block(rows, [strip_at(y, count, s).plain], count, block + s * width)


@outlined
def _repair(x: tuple[Any, Any], y: Strip, count: Any, result: Any) -> None:
    mantissa, exponent = sum_terms(x, lanes(result), y, count, load(result))
    store(result, 0, mantissa)
    store(result, lanes(result), exponent)


def _certified_depth(like: Any) -> int:
    """How far a sum's exponent may lie below the two shifts, for flushing to cost under ε/8."""
    top, bottom = plain_range(like)
    flushed = -(top + bottom) + 2 + MAX_CHUNK.bit_length() - 1
    return -(flushed + format_of(like).fraction_bits + 4)


@traced
@outlined
def multiply(
    x: Any, rows: Any, y: Any, columns: Any, count: Any, sums: Sums, first: Any, last: Any
) -> None:
    """Add the product of two packed matrices to `sums`; `first` and `last` are as for `add`.

    `y` has at most `VECTORS` strips. The memory of `x` must extend to a multiple of `ROWS` lines.
    """
    width, (top, _) = lanes(x), plain_range(x)
    strips = (columns + (width - 1)) // width
    block, repaired = stack(ROWS * VECTORS * width, x), stack(2 * width, x)
    survivors = Variable(strip_at(y, count, 0).survivors[0])
    for s in span(1, strips):
        survivors.value = maximum(survivors.value, strip_at(y, count, s).survivors[0])
    for row in span(0, rows, ROWS):
        # The sums are too large for the nearer caches, and arrive while the product runs.
        for i in span(row, row + ROWS):
            for plane in (sums.mantissas, sums.exponents, sums.errors):
                for s in range(VECTORS):
                    prefetch(plane, i * sums.pitch + s * width)
        # Where the factors that survived are too few to be likely to meet, all is left to repair.
        hopeful = strip_at(x, count, row // width).survivors[0] * survivors.value >= count
        with when(hopeful):
            _plain_product(x, row, y, strips, count, block)
        # Without the product, only a sum so far that dwarfs the whole chunk is certain.
        depth = select(hopeful, cast(_certified_depth(x), element(x)), negligible(x))
        for s in span(0, strips):
            column = strip_at(y, count, s)
            for i in span(row, minimum(row + ROWS, rows)):
                line, lane, index = (
                    strip_at(x, count, i // width),
                    i % width,
                    i * sums.pitch + s * width,
                )
                plain = select(hopeful, load(block, ((i - row) * VECTORS + s) * width), 0)
                shift, (m, n) = load(column.shift) + line.shift[lane], frexp(plain)
                mantissa = Variable(select(plain != 0, m, 0))
                exponent = Variable(select(plain != 0, shift + (n - 2 * top), MASKED))
                before = exponent_so_far(sums, index, first, plain)
                certain = maximum(before, exponent.value) >= shift - depth
                with when(~all_lanes(certain), likely=False):
                    store(repaired, 0, select(certain, math.inf, before))
                    _repair((line.mantissas + lane, line.exponents + lane), column, count, repaired)
                    mantissa.value = select(certain, mantissa.value, load(repaired))
                    exponent.value = select(certain, exponent.value, load(repaired, width))
                add(sums, index, mantissa.value, exponent.value, first, last)
