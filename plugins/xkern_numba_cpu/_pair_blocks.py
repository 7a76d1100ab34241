"""Sums over a panel in a block of registers, and the other loops that the pair kernels share."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._simd import REGISTERS, fma, lanes, load, minimum, splat, store, transpose
from xkern_numba_cpu._trace import Variable, call, cast, either, outlined, span, when

VECTORS = 3
"""The vectors across a panel, unless X has so few points that one holds them."""
_RUN = 64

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
    lines: Any,
    count: Any,
    target: Any,
    across: range,
    *,
    adding: Any = False,
    spare: bool = False,
    scale: Callable[[Any], Any] | None = None,
) -> None:
    """`target[line, at] = scale(line) · Σ_k a·b`, where `a, b = term(line, k, at)`.

    With `adding`, the sums are added to `target`. With `spare`, half of the registers are left
    to `term`. No register takes more than `_RUN` terms in a row.
    """
    rows = 8 if len(across) == 1 else REGISTERS // 8 if spare else REGISTERS // 4
    whole = lines & -rows
    for start in span(0, count, _RUN):
        stop, onto = minimum(start + _RUN, count), (start > 0) | adding
        for low, high, height in ((0, whole, rows), (whole, lines, 1)):
            for first in span(low, high, height):
                places = [(first + r, at) for r in range(height) for at in across]
                sums = _sums(term, places, start, stop, splat(0, target))
                if scale:
                    sums = [x * scale(line) for x, (line, _) in zip(sums, places, strict=True)]
                _put(target + first * across.stop, sums, onto)


def _sums(term: Term, places: list[tuple[Any, int]], start: Any, stop: Any, zero: Any) -> list[Any]:
    # A single line has too few accumulators to hide the latency, so it gets two sets.
    chains = [[Variable(zero) for _ in places] for _ in range(2 if len(places) <= VECTORS else 1)]

    def add(totals: list[Variable], k: Any) -> None:
        for total, (line, at) in zip(totals, places, strict=True):
            total.value = fma(*term(line, k, at), total.value)

    if len(chains) == 1:
        for k in span(start, stop):
            add(chains[0], k)
        return [total.value for total in chains[0]]
    for k in span(start, stop - 1, 2):
        add(chains[0], k)
        add(chains[1], k + 1)
    with when((stop - start) & 1 != 0):
        add(chains[0], stop - 1)
    return [even.value + odd.value for even, odd in zip(*chains, strict=True)]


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
    a: Any, strides: Any, lines: Any, count: Any, b: Any, pitch: Any, target: Any, adding: Any
) -> None:
    """`target[line] = Σ_k a[line, k] · b[k]`, where rows of `b` and `target` are a panel wide."""
    for across in panel_lanes(pitch, b):

        def term(line: Any, k: Any, at: int, width: int = across.stop) -> tuple[Any, Any]:
            return load(b, k * width + at), (a + line * strides[0])[k * strides[1]]

        accumulate(term, lines, count, target, across, adding=adding)


@outlined
def copy_transposed(
    source: Any, source_pitch: Any, lines: Any, count: Any, target: Any, target_pitch: Any
) -> None:
    """`target[k, line] = source[line, k]` for k below `count`."""
    width = lanes(source)
    whole_lines, whole = lines & -width, count & -width
    for line in span(0, whole_lines, width):
        for k in span(0, whole, width):
            square = tuple(load(source, (line + r) * source_pitch + k) for r in range(width))
            for r, column in enumerate(transpose(square)):
                store(target, (k + r) * target_pitch + line, column)
    for k in span(0, count):
        for line in span(whole_lines * cast(k < whole, types.int64), lines):
            target[k * target_pitch + line] = source[line * source_pitch + k]


def fill(target: Any, count: Any, value: float) -> None:
    """Set `count` elements, rounded up to whole vectors."""
    for at in span(0, count, lanes(target)):
        store(target, at, splat(value, target))


def count_bits(bits: Any) -> Any:
    return call("llvm.ctpop.i64", types.int64, bits)


def set_bits(bits: Any) -> Iterator[Any]:
    """A run-time loop over the positions of the bits that are set."""
    left = Variable(bits)
    for _ in span(0, count_bits(bits)):
        yield call("llvm.cttz.i64", types.int64, left.value, cast(1, types.boolean))
        left.value &= left.value - 1
