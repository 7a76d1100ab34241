"""The second stage: φ or φ′ of every score. It is bound by the multiply-add units."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable
from typing import Any

from xkern.plugin import UserFunction
from xkern_numba_cpu._math import LOG2E, exp2, exp2_factors, format_of, polynomial, power_of_two
from xkern_numba_cpu._pair_blocks import fill, panel_lanes
from xkern_numba_cpu._pair_call import Area, Call, stage
from xkern_numba_cpu._simd import (
    AVX512,
    copysign,
    fma,
    halves,
    join,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    rint,
    select,
    splat,
    sqrt,
    store,
)
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, Vector, cast, element, span, traced
from xkern_numba_cpu._user_code import callable_form, compiled

# An exponential is one long chain, so several vectors go through it side by side.
SIDE_BY_SIDE = 1 if AVX512 else 4
_RATES = {"laplacian": 1.0, "laplacian_cost": 1.0, "matern32": 3**0.5, "matern52": 5**0.5}


def largest_s(like: Any) -> float:
    """Where s is clamped, so that a polynomial in it times an exponential of 0 is 0."""
    return 2.0**120 if element(like).bitwidth == 32 else 2.0**1000


@functools.cache
def profile(name: str, slope: bool, offsets: bool, dtype: Any) -> Task:
    """The stage for φ, or with `slope` for φ′."""
    return stage(_built_in, dtype, name, slope, offsets)


@functools.cache
def weighted_sums(name: str, dtype: Any) -> Task:
    """The stage that multiplies φ by a V of one column, and so needs no consumer."""
    return stage(_weighted_sums, dtype, name)


@functools.cache
def log_sums(name: str, dtype: Any) -> Task:
    """The stage that adds a block to the log form's sums, and so needs no consumer."""
    return stage(_log_sums, dtype, name)


@functools.lru_cache(maxsize=256)
def user_profile(function: Callable[[float], float], dtype: Any) -> Task:
    """The stage for a function of the user's. Raises `TypeError` if Numba cannot compile it."""
    user = UserFunction(function, {})
    linked = callable_form(user)

    @task(Call)
    def apply_function(p: Any, address: int, first: int) -> None:
        scores, values, count = _flat(p, address, dtype)
        for at in range(count):
            values[at] = float(linked(scores[at]))

    return compiled(apply_function, user, [dtype.__name__])


@traced
def _flat(p: Any, address: Any, like: Any) -> Any:
    a = Area(p, address, like)
    return a.scores, a.values, a.count * a.pitch


def _built_in(a: Area, first: Any, name: str, slope: bool, offsets: bool) -> None:
    count, wide = a.count, cast(0, Vector(a.dtype, SIDE_BY_SIDE * lanes(a.dtype)))
    if offsets:
        for j in span(0, count):
            for at in span(0, a.pitch, lanes(a.dtype)):
                store(a.values, j * a.pitch + at, load(a.d_offsets, first + at) + a.c_offsets[j])
    for at in span(0, count * a.pitch, lanes(wide)):
        offset = load_like(wide, a.values, at) if offsets else None
        store(a.values, at, evaluate(a, name, slope, load_like(wide, a.scores, at), offset))


def _weighted_sums(a: Area, first: Any, name: str) -> None:
    count, width = a.count, lanes(a.dtype)
    side = min(SIDE_BY_SIDE, 2)  # Registers are left for the sums.
    wide = cast(0, Vector(a.dtype, side * width))
    for across in panel_lanes(a.pitch, a.dtype):
        points = side // math.gcd(side, len(across))
        places = list(itertools.product(range(points), across))
        for j in span(count, count + (-count & points - 1)):
            a.v_rows[j] = 0
            fill(a.scores + j * across.stop, across.stop, 0)
        totals = {n: Variable(wide) for n in range(0, len(places), side)}
        for j in span(0, count, points):
            for n, total in totals.items():
                s = load_like(wide, a.scores, j * across.stop + n * width)
                v = [splat(a.v_rows[j + r], a.dtype) for r, _ in places[n : n + side]]
                while len(v) > 1:
                    v = list(map(join, v[::2], v[1::2]))
                total.value = fma(evaluate(a, name, False, s, None), v[0], total.value)
        sums = [total.value for total in totals.values()]
        while len(sums) < len(places):
            sums = [half for x in sums for half in halves(x)]
        for n, at in enumerate(across):
            total = functools.reduce(operator.add, sums[n :: len(across)])
            store(a.partial, first + at, load(a.partial, first + at) + total)


def evaluate(a: Area, name: str, slope: bool, s: Any, offset: Any) -> Any:
    if name == "polynomial":
        return whole_power(s, a.degree - 1) * a.degree if slope else whole_power(s, a.degree)
    return _tanh(s, slope) if name == "tanh" else _of_distance(name, slope, s, offset)


def _of_distance(name: str, slope: bool, s: Any, offset: Any) -> Any:
    if name not in ("gaussian", "laplacian"):
        s = minimum(largest_s(s), s)
    r, rate = (sqrt(s), _RATES[name]) if name in _RATES else (s, 0.5)
    if name == "matern52" and not slope and element(s).bitwidth == 64:
        # The polynomial lifts an exponential that would underflow well into the normal range.
        mantissa, power = exp2_factors(fma(r, -rate * LOG2E, 8))
        return mantissa * power * (fma(s, 5 / 3, fma(r, rate, 1)) * 2.0**-8)
    if offset is None:
        mantissa, power = exp2_factors(r * (-rate * LOG2E))
        exponential = mantissa * power
    else:
        exponential = exp2(fma(r, -rate, offset) * LOG2E)
    u = r * rate
    if name == "matern32":
        return exponential * (-1.5 if slope else u + 1)
    if name == "matern52":
        return exponential * ((u + 1) * (-5 / 6) if slope else fma(s, 5 / 3, u + 1))
    if not slope:
        return exponential * u if name.endswith("_cost") else exponential
    of_decay = exponential * (fma(u, -0.5, 0.5) if name.endswith("_cost") else -0.5)
    return of_decay / r if name in _RATES else of_decay


def whole_power(s: Any, degree: Any) -> Any:
    result, base = Variable(splat(1, s)), Variable(s)
    left, rounds = Variable(degree), Variable(degree)
    for _ in span(0, rounds):
        result.value = select(left.value & 1 != 0, result.value * base.value, result.value)
        base.value *= base.value
        left.value >>= 1
        rounds.value = select(left.value == 0, 0, rounds.value)
    return result.value


def _tanh(s: Any, slope: bool) -> Any:
    form = format_of(s)
    x = maximum(form.lowest, abs(s) * -2)
    n = rint(x * LOG2E)
    reduced = fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    power, series = power_of_two(n), reduced * polynomial(reduced, form.exp_series[1:])
    minus_one = fma(series, power, power - 1)
    if slope:
        return fma(series, power, power) * 4 / ((minus_one + 2) * (minus_one + 2))
    return copysign(minus_one / (minus_one + 2), s)


def _log_sums(a: Area, first: Any, name: str) -> None:
    """Exponents are in base 2 and shifts are integers, so a change of shift rounds nothing."""
    count = a.count
    for across in panel_lanes(a.pitch, a.dtype):
        peaks = [Variable(splat(-math.inf, a.dtype)) for _ in across]
        for j in span(0, count):
            offset = a.c_offsets[j] * LOG2E
            for at, peak in zip(across, peaks, strict=True):
                s = minimum(largest_s(a.dtype), load(a.scores, j * across.stop + at))
                decay, rate = (s, 0.5) if name == "gaussian" else (sqrt(s), 1)
                exponent = fma(decay, -rate * LOG2E, offset)
                store(a.values, j * across.stop + at, exponent)
                peak.value = maximum(exponent, peak.value)
        tops = [
            raise_top(a, first + at, rint(peak.value))
            for at, peak in zip(across, peaks, strict=True)
        ]
        sums = [Variable(splat(0, a.dtype)) for _ in across]
        for j in span(0, count):
            for at, top, total in zip(across, tops, sums, strict=True):
                exponent = load(a.values, j * across.stop + at) - top
                total.value = fma(*exp2_factors(exponent), total.value)
        for at, total in zip(across, sums, strict=True):
            store(a.partial, first + at, load(a.partial, first + at) + total.value)


def raise_top(a: Area, row: Any, least: Any) -> Any:
    """Make the sums of a vector of rows relative to at least `2^least`. Returns the exponent."""
    before = load(a.tops, row)
    top = maximum(least, before)
    factor = exp2_factors(before - top)[1]
    for sums in (a.partial, a.total, a.error):
        store(sums, row, load(sums, row) * factor)
    store(a.tops, row, top)
    return top
