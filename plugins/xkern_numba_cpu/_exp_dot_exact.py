"""The last resort of `exp_dot`: outputs with a NaN, an infinity or an enormous exponent.

The fast kernels leave such outputs as NaN. This one finds them and recomputes each in float64,
with vectors along k and one exponential per term. A task is a range of outputs. Exponents are
added as quarters, so that their sum cannot overflow.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import read, write
from xkern_numba_cpu._exp_dot_call import LEFT, OUTER, RESULT, RIGHT, Call, factors_of
from xkern_numba_cpu._extended import MASKED, add, sums_at
from xkern_numba_cpu._math import exp_split, frexp, ldexp, log
from xkern_numba_cpu._panels import fetch, fetch_weights, matrix_of
from xkern_numba_cpu._simd import (
    any_lane,
    first_lanes,
    lanes,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    select,
    splat,
    stack,
)
from xkern_numba_cpu._tasks import task
from xkern_numba_cpu._trace import Variable, cast, span, traced, when

_F64 = types.float64
_CHUNK = 128
# No three weights bring the exponential of a larger number back into range.
_SATURATED = 2.0**30


def _terms(p: Any, g: Any, i: Any, j: Any, spoilt: Variable) -> Iterator[tuple[Any, Any, Any]]:
    """Loop over vectors of (quarter of the exponent, the weights, whether unmasked)."""
    sides = [factors_of(p, which, g) for which in (LEFT, RIGHT, OUTER)]
    buffers = [(stack(_CHUNK, _F64), stack(_CHUNK, _F64)) for _ in sides]

    def fetched(which: int, line: Any, start: Any, count: Any) -> tuple[Any, Any]:
        x = fetch(sides[which].exponent, line, start, count, buffers[which][0])
        return x, fetch_weights(sides[which], line, start, count, buffers[which][1])

    outer = [splat(source[0], _F64) for source in fetched(OUTER, i, j, cast(1, types.int64))]
    end = Variable(p.k)
    for start in span(0, end, _CHUNK):
        count = minimum(p.k - start, _CHUNK)
        lines = fetched(LEFT, i, start, count), fetched(RIGHT, j, start, count)
        for k in span(0, count, lanes(_F64)):
            parts = [*([load(source, k, count - k) for source in line] for line in lines), outer]
            xs = [x * (side.sign / 4) for (x, _), side in zip(parts, sides, strict=True)]
            ws = [
                select(s.weight.address != 0, w, 1) for (_, w), s in zip(parts, sides, strict=True)
            ]
            live = first_lanes(count - k, _F64)
            for x, w, side in zip(xs, ws, sides, strict=True):
                live &= (x != -math.inf) & ((w != 0) | (splat(side.zero, w) != MASKED))
            yield (xs[0] + xs[1]) + xs[2], ws, live
        with when(any_lane(spoilt.value != spoilt.value)):
            end.value = 0


def _output(p: Any, g: Any, i: Any, j: Any) -> Any:
    width, special = lanes(_F64), Variable(splat(0, _F64))
    largest = Variable(splat(-math.inf, _F64))
    with when(p.log != 0):
        for quarter, _, live in _terms(p, g, i, j, special):
            special.value += select(live & (quarter != quarter), quarter, 0)
            largest.value = maximum(select(live, quarter, -math.inf), largest.value)
    shift = reduce_max(largest.value)
    shift = select(abs(shift) < math.inf, shift, 0)

    sums, no = sums_at(stack(3 * width, _F64), 1, width), cast(False, types.boolean)
    add(sums, 0, splat(0, _F64), splat(MASKED, _F64), ~no, no)
    for quarter, weights, live in _terms(p, g, i, j, special):
        mantissa, exponent = exp_split(
            minimum(maximum((quarter - shift) * 4, -_SATURATED), _SATURATED)
        )
        finite, ieee = quarter < math.inf, select(quarter < math.inf, 1, quarter)
        for weight in weights:
            (m, n), usual = frexp(weight), abs(weight) < math.inf
            m, n = select(weight == 0, 0, m), select(weight == 0, MASKED, n)
            mantissa, exponent = mantissa * m, exponent + n
            finite, ieee = finite & usual, ieee * select(usual, m, weight)
        special.value += select(live & ~finite, ieee, 0)
        counted = live & finite
        add(sums, 0, select(counted, mantissa, 0), select(counted, exponent, MASKED), no, no)

    top = reduce_max(load(sums.exponents))
    total = reduce_sum(ldexp(load(sums.mantissas), load(sums.exponents) - top))
    irregular = reduce_sum(special.value)
    total = select(irregular != 0, irregular, ldexp(total, top))
    return select(p.log != 0, shift * 4 + log(total), total * p.signs[3] + 0)


@traced
def _recompute(p: Any, index: Any) -> None:
    start = index * p.items_per_task
    for output in span(start, minimum(start + p.items_per_task, p.last_item)):
        row, j = output // p.j, output % p.j
        g, i = row // p.i, row % p.i
        result = matrix_of(p, RESULT, g)
        place = result.address, result.code, i * result.line_stride + j * result.stride
        written = read(*place, _F64)
        with when(written != written):
            write(*place, _output(p, g, i, j))


@task(Call)
def exact(p: Any, index: int, thread: int) -> None:
    """Recompute the outputs that are NaN. An item is one output."""
    _recompute(p, index)
