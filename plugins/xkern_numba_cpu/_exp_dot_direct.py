"""One line times unweighted exponentials: the matrix-vector case of `exp_dot`.

Few other lines share the right factors, so they are not split and stored. Each exponential
is taken relative to about the largest term of its chunk, which a first pass finds, or which `sweep`
raises as it goes. All are bound by the multiply-add units, or by memory. A chunk that holds a NaN
or an enormous exponent, or is wholly masked, is not `done`, and takes the general path.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._extended import MASKED, limit, rescaled
from xkern_numba_cpu._math import LOG2E, exp2_factors
from xkern_numba_cpu._panels import Factors, Matrix, fetch, gather_steps
from xkern_numba_cpu._product import interleaved_max
from xkern_numba_cpu._simd import (
    BUNDLE,
    all_lanes,
    any_lane,
    bundles,
    fma,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    padded,
    pointer,
    prefetch,
    prefetch_bundle,
    reduce_max,
    reduce_sum,
    rint,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, cast, element, outlined, span, when
from xkern_numba_cpu._transposes import columns_of

Line = tuple[Any, Any]
_RUN = 64
SWEEP_STEPS = 8
"""Steps along k that `sweep` reads at once: the ways of a cache, as all may fall in one set."""
_HEADROOM = 16
_STACK_AHEAD = 1024
MAX_ACROSS = _RUN
"""The most steps along k that `across_lines` takes."""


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
def _sum_across(
    x: Line, a: Any, pitch: Any, lines: Any, count: Any, sign: Any, later: Any, found: Line
) -> None:
    """Step k of the lines is at `a + k * pitch`. The next lines to gather are at `later`."""
    for j, zeros in bundles(lines, a):
        scale, top, total = splat(sign * LOG2E, zeros), Variable(zeros + MASKED), Variable(zeros)
        for k in span(0, count):
            power = fma(load_like(zeros, a, k * pitch + j), scale, x[1][k])
            top.value = maximum(top.value, power)
        top.value = rint(top.value)
        for k in span(0, count):
            prefetch_bundle(later, j * count + k * lanes(zeros), zeros)
            term = _term(load_like(zeros, a, k * pitch + j), scale, x[0][k], x[1][k] - top.value)
            total.value = fma(*term, total.value)
        store(found[0], j, total.value)
        store(found[1], j, top.value)


def along_line(x: Line, right: Factors, line: Any, start: Any, count: Any, buffer: Any) -> Attempt:
    """`x` times one line of `right`, with vectors along k, as scalars."""
    a, result = fetch(right.exponent, line, start, count, buffer), stack(2, buffer)
    _sum_along(x, a, count, right.sign, right.exponent.line_stride, result)
    return Attempt(result[0] == result[0], result[0], result[1])


def across_lines(
    x: Line, right: Factors, first: Any, lines: Any, start: Any, count: Any, found: Line
) -> None:
    """`x` times many lines of `right`, gathered into lanes. `count` is at most `MAX_ACROSS`."""
    a, bundle = right.exponent, BUNDLE * lanes(x[0])
    gathered, spare = (stack(MAX_ACROSS * bundle, x[0]) for _ in range(2))
    pitch = cast(MAX_ACROSS, count.type) // maximum(count, 4) * bundle
    for done in span(0, lines, pitch):
        some = minimum(lines - done, pitch)
        gather_steps(a, first + done, some, start, count, gathered, pitch, spare)
        later = pointer(a.address, gathered) + ((first + done + some) * a.line_stride + start)
        sums = found[0] + done, found[1] + done
        _sum_across(x, gathered, pitch, some, count, right.sign, later, sums)


@outlined
def across_stack(
    x: Line, right: Factors, problems: Any, lines: Any, count: Any, found: Line
) -> None:
    """`across_lines` for several problems, whose `x`, lines and sums each lie end to end.

    `right` has the working type, and `count` is at least 4. Whole vectors are read and written.
    """
    width, at_once = lanes(x[0]), 128 // element(x[0]).bitwidth
    a, gathered = pointer(right.exponent.address, x[0]), stack(MAX_ACROSS * width, x[0])
    scale = splat(right.sign * LOG2E, a)
    for problem in span(0, problems):
        mantissas, exponents = (part + problem * count for part in x)

        def power(k: Any, exponents: Any = exponents) -> Any:
            return fma(load(gathered, k * width), scale, exponents[k])

        for j in span(problem * lines, (problem + 1) * lines, width):
            corner = a + j * count
            for done in span(0, count, at_once):
                k = minimum(done, count - at_once)
                for n, column in enumerate(columns_of(corner + k, count)):
                    store(gathered, (k + n) * width, column)
            top, total = rint(interleaved_max(power, 0, count, 1, a)), Variable(splat(0, a))
            for k in span(0, count):
                prefetch(corner, _STACK_AHEAD + k * width)
                term = _term(load(gathered, k * width), scale, mantissas[k], exponents[k] - top)
                total.value = fma(*term, total.value)
            store(found[0], j, total.value)
            store(found[1], j, top)


@outlined
def _sweep_steps(x: Line, rows: tuple[Any, ...], lines: Any, sign: Any, found: Line) -> None:
    """Add the terms of one step for each of `rows` to the sums `found`."""
    scale = splat(sign * LOG2E, found[0])
    mantissas, exponents = ([splat(part[k], scale) for k in range(len(rows))] for part in x)
    for j, rest in vectors(lines, scale):
        top, total = Variable(load(found[1], j)), Variable(load(found[0], j))

        def powers(below: Any, j: Any = j, rest: Any = rest) -> list[Any]:
            return [
                fma(load(row, j, rest), scale, n - below)
                for row, n in zip(rows, exponents, strict=True)
            ]

        held = [Variable(power) for power in powers(top.value)]
        highest = functools.reduce(maximum, [power.value for power in held])
        with when(any_lane(~(highest <= _HEADROOM)), likely=False):
            raised = maximum(rint(functools.reduce(maximum, powers(0))), top.value)
            total.value, top.value = rescaled(total.value, top.value - raised), raised
            store(found[1], j, raised)
            for power, value in zip(held, powers(raised), strict=True):
                power.value = value
        part = splat(0, scale)
        for power, mantissa in zip(held, mantissas, strict=True):
            fraction, whole = exp2_factors(power.value)
            part = fma(fraction * mantissa, whole, part)
        store(found[0], j, total.value + part)


def sweep(
    x: Line,
    right: Factors,
    first: Any,
    lines: Any,
    start: Any,
    count: Any,
    found: Line,
    memory: Any,
) -> None:
    """`x` times many lines of `right` that are neighbours in memory.

    `memory` holds `SWEEP_STEPS` rows of `lines` elements, rounded up to whole vectors.
    """
    width, a = lanes(memory), right.exponent
    steps, pitch = min(SWEEP_STEPS, width), padded(lines, memory)
    turned = Matrix(a.address, a.code, a.stride, a.line_stride)
    for j in span(0, lines, width):
        store(found[0], j, splat(0, memory))
        store(found[1], j, splat(MASKED, memory))
    for k in span(0, count, steps):
        # `x` is padded with zeros, beside which the last step is read again.
        rows = tuple(
            fetch(turned, start + minimum(k + n, count - 1), first, lines, memory + n * pitch)
            for n in range(steps)
        )
        _sweep_steps((x[0] + k, x[1] + k), rows, lines, right.sign, found)


def are_done(found: Line, start: Any, stop: Any) -> Any:
    """Whether a range of the sums that `across_lines` or `sweep` found mean anything."""
    done = Variable(cast(True, types.boolean))
    for j, rest in vectors(stop - start, found[0]):
        mantissa, top = (load(plane, start + j, rest) for plane in found)
        done.value &= all_lanes((mantissa == mantissa) & _in_range(top))
    return done.value
