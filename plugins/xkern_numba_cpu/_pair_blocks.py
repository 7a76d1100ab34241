"""Sums over a panel in a block of registers, and the other loops that the pair kernels share."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._simd import (
    REGISTERS,
    fma,
    lanes,
    load,
    minimum,
    pinned,
    select,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._trace import (
    Variable,
    call,
    cast,
    either,
    outlined,
    span,
)

VECTORS = 2 if REGISTERS == 16 else 3
"""The vectors across a panel, unless X has so few points that one holds them."""
RUN = 64
"""The most terms of a sum that a register takes in a row, unless a caller sets its own."""
PLAIN_SUM = 16 * RUN
"""The most terms of `G·V` whose runs are added without compensation."""
SHORT_RUN = 16
"""Equal small terms after a large one all round the same way: by up to 8ε·s in this many."""

Term = Callable[[Any, Any, int], tuple[Any, Any]]


def panel_lanes(pitch: Any, like: Any) -> Iterator[range]:
    """Trace the loop's body for both widths of a panel, given the offset of each vector."""
    width = lanes(like)
    with either(pitch == width) as (narrow, wide):
        with narrow:
            yield range(0, width, width)
        with wide:
            yield range(0, VECTORS * width, width)


def accumulate(
    term: Term,
    locate: Callable[[Any], Any],
    lines: Any,
    count: Any,
    target: Any,
    across: range,
    *,
    adding: Any = False,
    spare: bool = False,
    run: int = RUN,
    scale: Callable[[Any], Any] | None = None,
) -> None:
    """`target[line, at] = scale(line) · Σ_k a·b`, where `a, b = term(locate(line), k, at)`.

    With `adding`, the sums are added to `target`. With `spare`, half of the registers are left
    to `term`.
    """
    for start in span(0, count, run):
        stop, onto = minimum(start + run, count), (start > 0) | adding
        for group in register_tiles(lines, across, 4 if spare else None):
            places = list(itertools.product(map(locate, group), across))
            sums = run_sums(term, places, start, stop, [splat(0, target)] * len(places))
            if scale:
                factors = [scale(line) for line in group for _ in across]
                sums = [x * factor for x, factor in zip(sums, factors, strict=True)]
            _put(target + group[0] * across.stop, sums, onto)


def register_tiles(lines: Any, across: range, most: int | None) -> Iterator[list[Any]]:
    """A run-time loop over groups of lines whose sums fit the registers."""
    tall = 8 if len(across) == 1 else most or 3 * REGISTERS // 4 // len(across)
    done = 0
    for height in sorted({tall, 4, 1}, reverse=True):
        left = lines - done
        stop = lines - left % height
        if height == 6:
            # Two groups of 4 are faster than one of 6 and two of 1.
            stop -= select((left >= 8) & (left % 6 // 2 == 1), 6, 0)
        for first in span(done, stop, height):
            yield [first + r for r in range(height)]
        done = stop


def run_sums(term: Term, places: list[Any], start: Any, stop: Any, initial: list[Any]) -> list[Any]:
    """`initial` plus the terms from `start` to `stop`, for each place."""
    # A single line has too few accumulators to hide the latency, so it gets several sets.
    ways = 1 if len(places) > VECTORS else 4 if len(places) < 3 else 2
    chains = [[Variable(splat(0, x) if way else x) for x in initial] for way in range(ways)]

    def add(totals: list[Variable], k: Any) -> None:
        for total, (line, at) in zip(totals, places, strict=True):
            total.value = fma(*term(line, k, at), total.value)

    whole = stop - (stop - start & ways - 1)
    for k in span(start, whole, ways):
        for way, totals in enumerate(chains):
            add(totals, k + way)
    if ways > 1:
        for k in span(whole, stop):
            add(chains[0], k)
    return [sum((x.value for x in rest), x.value) for x, *rest in zip(*chains, strict=True)]


def _put(target: Any, sums: list[Any], onto: Any) -> None:
    width = lanes(target)
    with either(onto) as (add, overwrite):
        with add:
            for n, x in enumerate(sums):
                store(target, n * width, load(target, n * width) + x)
        with overwrite:
            for n, x in enumerate(sums):
                store(target, n * width, x)


@outlined
def product(
    a: Any,
    strides: Any,
    lines: Any,
    count: Any,
    b: Any,
    pitch: Any,
    target: Any,
    adding: Any,
    *,
    run: int = RUN,
) -> None:
    """`target[line] = Σ_k a[line, k] · b[k]`, where rows of `b` and `target` are a panel wide."""
    for across in panel_lanes(pitch, b):

        def term(line: Any, k: Any, at: int, width: int = across.stop) -> tuple[Any, Any]:
            return load(b, k * width + at), line[k * strides[1]]

        accumulate(
            term,
            lambda line: pinned(a + line * strides[0]),
            lines,
            count,
            target,
            across,
            adding=adding,
            run=run,
        )


def fill(target: Any, count: Any, value: float) -> None:
    """Set `count` elements, rounded up to whole vectors."""
    for at in span(0, count, lanes(target)):
        store(target, at, splat(value, target))


def add_exactly(total: Any, error: Any, part: Any) -> None:
    """Add a vector to the one at `total`, and the rounding error to the one at `error`."""
    after, lost = _sum_and_error(load(total), part)
    store(error, 0, load(error) + lost)
    store(total, 0, after)


def move_exactly(total: Any, part: Any, count: Any) -> None:
    """Add `count` elements of `part`, in whole vectors, and leave the rounding errors there."""
    for at in span(0, count, lanes(total)):
        after, lost = _sum_and_error(load(total, at), load(part, at))
        store(total, at, after)
        store(part, at, select(abs(after) < math.inf, lost, 0))


def _sum_and_error(before: Any, part: Any) -> tuple[Any, Any]:
    after = before + part
    taken = after - before
    return after, (before - (after - taken)) + (part - taken)


def settled(total: Any, error: Any) -> Any:
    """The value of a compensated sum, whose error is NaN if it is infinite."""
    return select(abs(total) < math.inf, total + error, total)


class LongSum:
    """A compensated sum of vectors, in registers."""

    def __init__(self, like: Any) -> None:
        self._total, self._error = (Variable(splat(0, like)) for _ in range(2))

    def add(self, part: Any) -> None:
        self._total.value, lost = _sum_and_error(self._total.value, part)
        self._error.value += lost

    @property
    def value(self) -> Any:
        return settled(self._total.value, self._error.value)


def sum_along(count: Any, like: Any, factors: Callable[[Any, Any], tuple[Any, Any]]) -> Any:
    """Each lane's `Σ a·b` over `count` features, where `a, b = factors(index, count)` of `load`."""
    total, run = LongSum(like), SHORT_RUN * lanes(like)
    for start in span(0, count, run):
        part = Variable(splat(0, like))
        for k, rest in vectors(minimum(count - start, run), like):
            part.value = fma(*factors(start + k, rest), part.value)
        total.add(part.value)
    return total.value


def count_bits(bits: Any) -> Any:
    return call("llvm.ctpop.i64", types.int64, bits)


def set_bits(bits: Any) -> Iterator[Any]:
    """A run-time loop over the positions of the bits that are set."""
    left = Variable(bits)
    for _ in span(0, count_bits(bits)):
        yield call("llvm.cttz.i64", types.int64, left.value, cast(1, types.boolean))
        left.value &= left.value - 1
