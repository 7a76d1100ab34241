"""One line times unweighted exponentials: the matrix-vector case of `exp_dot`.

No other line shares the right factors, so they are not split and stored. A first pass over a chunk
finds its largest term, and a second takes each exponential relative to that. Both are bound by
the multiply-add units, or by memory. A chunk that holds a NaN or an enormous exponent, or is wholly
masked, is not `done`, and takes the general path.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from xkern_numba_cpu._extended import MASKED, limit
from xkern_numba_cpu._math import LOG2E, exp2_factors
from xkern_numba_cpu._panels import Factors, block_of, fetch, next_block
from xkern_numba_cpu._product import interleaved_max
from xkern_numba_cpu._simd import (
    all_lanes,
    first_lanes,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    prefetch,
    reduce_max,
    reduce_sum,
    rint,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._trace import Variable, outlined, span, when

Line = tuple[Any, Any]
_RUN = 64


class Attempt(NamedTuple):
    """A chunk's sum, `mantissa * 2**exponent`, which means nothing unless `done`."""

    done: Any
    mantissa: Any
    exponent: Any


def is_tame(x: Line, count: Any) -> Any:
    """Whether every factor of a line from `split_row` is masked or was split as it is."""
    largest = Variable(splat(0, x[1]))
    for k in span(0, count, lanes(x[1])):
        exponent = load(x[1], k)
        largest.value = maximum(select(exponent > MASKED / 2, abs(exponent), 0), largest.value)
    return all_lanes(largest.value < 2 * LOG2E * limit(x[1]))


def _in_range(top: Any) -> Any:
    return abs(top) < 2 * LOG2E * limit(top)


def _term(a: Any, scale: Any, mantissa: Any, below: Any) -> tuple[Any, Any]:
    """Two factors of `mantissa * 2**(a * scale + below)`. The integer `below` is exact."""
    fraction, power = exp2_factors(fma(a, scale, below))
    return fraction * mantissa, power


def _total(term: Callable[[Any], tuple[Any, Any]], stop: Any, step: int, like: Any) -> Any:
    """Not unrolled, as the constants would leave the registers. Short runs bound the rounding."""
    total = Variable(splat(0, like))
    for start in span(0, stop, _RUN * step):
        run = Variable(splat(0, like))
        for k in span(start, minimum(start + _RUN * step, stop), step):
            run.value = fma(*term(k), run.value)
        total.value += run.value
    return total.value


# The two loops are procedures of their own, which lets their constants stay in registers.
@outlined
def _sum_along(x: Line, a: Any, count: Any, sign: Any, ahead: Any, result: Any) -> None:
    width, scale = lanes(a), splat(sign * LOG2E, a)
    whole = count & -width
    largest = interleaved_max(lambda k: fma(load(a, k), scale, load(x[1], k)), 0, whole, width, a)
    rest = count - whole
    tail = load(a, whole, rest), load(x[0], whole, rest), load(x[1], whole, rest, MASKED)
    top = rint(reduce_max(maximum(largest, fma(tail[0], scale, tail[2]))))

    def term(k: Any) -> tuple[Any, Any]:
        prefetch(a, k + ahead)
        return _term(load(a, k), scale, load(x[0], k), load(x[1], k) - top)

    result[0], result[1] = math.nan, top
    with when(_in_range(top)):
        last = _term(tail[0], scale, tail[1], tail[2] - top)
        result[0] = reduce_sum(fma(*last, _total(term, whole, width, a)))


@outlined
def _sum_across(x: Line, a: Any, count: Any, sign: Any, result: Any) -> None:
    width, scale = lanes(a), splat(sign * LOG2E, a)
    top = rint(interleaved_max(lambda k: fma(load(a, k * width), scale, x[1][k]), 0, count, 1, a))

    def term(k: Any) -> tuple[Any, Any]:
        return _term(load(a, k * width), scale, x[0][k], x[1][k] - top)

    store(result, 0, splat(math.nan, a))
    store(result, width, top)
    with when(all_lanes(_in_range(top))):
        store(result, 0, _total(term, count, 1, a))


def along_line(x: Line, right: Factors, line: Any, start: Any, count: Any, buffer: Any) -> Attempt:
    """`x` times one line of `right`, with vectors along k, as scalars."""
    a, result = fetch(right.exponent, line, start, count, buffer), stack(2, buffer)
    _sum_along(x, a, count, right.sign, right.exponent.line_stride, result)
    return Attempt(result[0] == result[0], result[0], result[1])


def across_lines(
    x: Line, right: Factors, first: Any, lines: Any, start: Any, count: Any, buffer: Any
) -> Attempt:
    """`x` times up to a vector of lines of `right`. `buffer` holds `count` vectors."""
    width, present = lanes(buffer), first_lanes(lines, buffer)
    block, result = stack(width * width, buffer), stack(2 * width, buffer)
    for done in span(0, count, width):
        steps = minimum(count - done, width)
        a, step = block_of(right.exponent, first, lines, start + done, steps, block)
        later, later_step = next_block(right.exponent, first, start + done, buffer)
        for k in span(0, steps):
            prefetch(later, k * later_step)
            store(buffer, (done + k) * width, select(present, load(a, k * step), 0))
    _sum_across(x, buffer, count, right.sign, result)
    mantissa = load(result)
    return Attempt(all_lanes(mantissa == mantissa), mantissa, load(result, width))
