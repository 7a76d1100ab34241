"""The first stage: s for every pair of a panel and a block. It is bound by the arithmetic units.

Few features take differences. Many take `s = S − 2⟨x̃, ỹ⟩` from a product of centred and scaled
points, with `S = ‖x̃‖² + ‖ỹ‖²`. That cancels unless `S < 2s + s₀`, so the other pairs are
repaired from the original coordinates: one by one, or all at once where they are many. The
test is `s + slack > limit`, with `slack = (s₀ − ‖ỹ‖²)/2` and `limit = ‖x̃‖²/2`.
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import Any

from numba.core import types

from xkern_numba_cpu import _pair_winograd
from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._pair_blocks import (
    RUN,
    SHORT_RUN,
    accumulate,
    add_exactly,
    count_bits,
    panel_lanes,
    product,
    register_tiles,
    run_sums,
    set_bits,
    sum_along,
)
from xkern_numba_cpu._pair_call import BLOCK, DENSE, DOT, EXPANSION, PACKED, WANTED, Area, Y, stage
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    all_lanes,
    fma,
    lanes,
    load,
    mask_bits,
    maximum,
    minimum,
    pinned,
    pointer,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import Variable, cast, either, span, when

# Repairing one pair costs about as much as this many pairs of a whole block.
_REPAIR_COST = 6
_LONG_RUN = 512
"""The features whose short runs are added up plainly. More could round beyond the bound."""
_DOT_RUN = 256
"""A product's bound grows as √d, and so has room for the rounding of this many terms."""


@functools.cache
def scores(method: int, dtype: Any, paired: bool = False) -> Task:
    if method == EXPANSION:
        return stage(_expansion, dtype, paired)
    return stage(_dot if method == DOT else _differences, dtype)


@functools.cache
def given_scores(dtype: Any) -> Task:
    """The stage that takes squared distances or dot products from W."""
    return stage(_given, dtype)


def _given(a: Area, first: Any) -> None:
    source = a.w_panels + first * a.count
    for at in span(0, a.count * a.pitch, lanes(source)):
        store(a.scores, at, load(source, at))
    with when(a.method == DOT):
        _scale_products(a)


def _dot(a: Area, first: Any) -> None:
    x = a.x_panels + first * a.k
    y, in_place = matrix_of(a.p, Y, a.problem), a.y_in_place != 0
    own = pointer(y.address, a.dtype) + a.first_point * y.line_stride
    rows, pitch = select(in_place, own, a.y_rows), select(in_place, y.line_stride, a.k_pitch)
    product(rows, (pitch, 1), a.count, a.k, x, a.pitch, a.scores, False, run=_DOT_RUN)
    _scale_products(a)


def _scale_products(a: Area) -> None:
    gamma, beta = a.numbers[0], a.numbers[1]
    with when((gamma != 1) | (beta != 0)):
        for at in span(0, a.count * a.pitch, lanes(a.dtype)):
            store(a.scores, at, fma(load(a.scores, at), gamma, beta))


def _differences(a: Area, first: Any) -> None:
    a.set(repaired=DENSE)
    for start in span(0, a.k, _LONG_RUN):
        _set_aside(a, start)
        _add_differences(a, first, start, minimum(a.k - start, _LONG_RUN))
    _take_back(a)


def _set_aside(a: Area, features: Any) -> None:
    """After each long run, move the scores into a total in `values`, but for its rounding error."""
    zero = splat(0, a.dtype)
    with when((features > 0) & (features % _LONG_RUN == 0), likely=False):
        for at in span(0, a.count * a.pitch, lanes(a.dtype)):
            part = load(a.scores, at)
            store(a.scores, at, zero)
            with when(features == _LONG_RUN):
                store(a.values, at, zero)
            add_exactly(a.values + at, a.scores + at, part)
            finite = abs(load(a.values, at)) < math.inf
            store(a.scores, at, select(finite, load(a.scores, at), zero))


def _take_back(a: Area) -> None:
    """Add what was set aside to the scores."""
    with when(a.k > _LONG_RUN):
        for at in span(0, a.count * a.pitch, lanes(a.dtype)):
            store(a.scores, at, load(a.values, at) + load(a.scores, at))


def _add_differences(a: Area, first: Any, start: Any, length: Any) -> None:
    x, inverse = a.x_panels + first * a.k + start * a.pitch, a.inverse + start
    factor = a.inverse[0] * a.inverse[0]
    for across in panel_lanes(a.pitch, x):

        def plain(y: Any, k: Any, at: int, width: int = across.stop) -> tuple[Any, Any]:
            difference = load(x, k * width + at) - y[k]
            return difference, difference

        def scaled(y: Any, k: Any, at: int, plain: Any = plain) -> tuple[Any, Any]:
            delta = plain(y, k, at)[0] * inverse[k]
            return delta, delta

        def point(j: Any) -> Any:
            return pinned(a.y_rows + j * a.k_pitch + start)

        sizes = point, a.count, length, a.scores, across
        add = functools.partial(accumulate, adding=start > 0, spare=True, run=SHORT_RUN)
        with either((a.uniform != 0) & (a.sharp == 0)) as (uniform, general):
            with uniform:
                add(plain, *sizes, scale=lambda _: factor)
            with general:
                add(scaled, *sizes)


def _expansion(a: Area, first: Any, paired: bool) -> None:
    count, panel = a.count, first // a.pitch
    dense = Variable(a.skipping[panel] != 0)
    a.set(repaired=0)
    with when(~dense.value):
        passed = Variable(cast(False, types.boolean))
        width = lanes(a.dtype)
        # Paired sums have both vectors in their norms.
        needed = a.pitch if paired else select(a.row_count - first <= width, width, a.pitch)
        for across in panel_lanes(needed, a.dtype):
            passed.value = _expand(a, first, across, paired and len(across) == 2)
        for line in span(0, select(needed < a.pitch, count * a.pitch, 0), a.pitch):
            for at in span(width, a.pitch, width):
                store(a.scores, line + at, splat(a.scores[line + width - 1], a.dtype))
        with when(~passed.value):
            # A point's distance from itself needs repair only if the point is out of range.
            _set_diagonal(a, first, math.inf)
            dense.value = _flag(a, first) * _REPAIR_COST > count * a.pitch
            a.skipping[panel] = dense.value
        _set_diagonal(a, first, 0)
        with when(~passed.value & ~dense.value & (a.originals == PACKED)):
            for j in span(0, count):
                for lane in set_bits(a.flags[j]):
                    a.scores[j * a.pitch + lane] = _pair(a, first + lane, j)
    with when((a.originals != PACKED) & (dense.value | (a.repaired != 0))):
        # The caller packs them, and calls again.
        a.set(originals=WANTED)
    with when(dense.value & (a.originals == PACKED)):
        _differences(a, first)


def _set_diagonal(a: Area, first: Any, s: float) -> None:
    row, point = a.first_row + first, a.first_point
    with when(a.symmetric != 0):
        for at in span(maximum(row, point), minimum(row + a.pitch, point + a.count)):
            a.scores[(at - point) * a.pitch + at - row] = s


def _expand(a: Area, first: Any, across: range, paired: bool) -> Any:
    """Fill the scores from the product. Returns whether every pair passes the test.

    A single vector may be the first of a wide panel.
    """
    x, count, margins = a.x_centred + first * a.k, a.count, a.staging
    width = across.stop if len(across) > 1 else a.pitch
    tiny, zero = format_of(x).tiny, splat(0, x)

    def passes(margin: Any) -> Any:
        tests = (margin(at) > load(a.x_limits, first + at) for at in across)
        return all_lanes(functools.reduce(operator.and_, tests))

    def term(y: Any, k: Any, at: int) -> tuple[Any, Any]:
        return load(x, k * width + at), y[k]

    # Near the centre, pairs pass whatever their s.
    testing = ~passes(lambda _: splat(a.y_slack[BLOCK], x))
    # Only below S = s₀/2 does the bound leave room for the rounding of a long run.
    roomy = passes(lambda _: splat(a.y_slack[BLOCK] - cast(a.p.s0 / 4, a.dtype), x))
    run = select(roomy, cast(_pair_winograd.RUN if paired else RUN, types.int64), SHORT_RUN)
    if not paired:
        # The bound grows as √d. A run and the additions of runs round no more than it does.
        run = run * select(a.k >= 2 * _LONG_RUN, 4, select(a.k >= _LONG_RUN, 2, 1))
    for at in across:
        store(margins, at, splat(math.inf, x))
    for start in span(0, a.k, run):
        stop = minimum(start + run, a.k)
        _set_aside(a, start)
        with when(stop == a.k):
            _take_back(a)
        for lines in register_tiles(count, across, _pair_winograd.LINES if paired else None):
            places = list(itertools.product(range(len(lines)), across))
            y, line = a.y_centred + lines[0] * a.k_pitch, a.scores + lines[0] * width
            norms, slack = a.y_norms + 2 * lines[0], a.y_slack + lines[0]
            sums, rest = [zero] * len(places), start
            if paired:
                rest = stop & -4
                sizes = a.k_pitch, len(lines), rest - start
                sums = _pair_winograd.paired_sums(x + start * width, y + start, *sizes)
            scores = list(map(Variable, sums))
            with when(rest < stop):
                rows = [pinned(y + r * a.k_pitch) for r in range(len(lines))]
                sums = run_sums(term, list(itertools.product(rows, across)), rest, stop, sums)
                for s, total in zip(scores, sums, strict=True):
                    s.value = total
            with either(start == 0) as (opening, later):
                with opening:
                    for s, (r, at) in zip(scores, places, strict=True):
                        both = load(a.x_norms + first, at) + norms[2 * r + (paired and at > 0)]
                        s.value = fma(s.value, 2, both)
                with later:
                    for s, (r, at) in zip(scores, places, strict=True):
                        s.value = fma(s.value, 2, load(line, r * width + at))
            with when(testing & (stop == a.k)):
                least = {at: load(margins, at) for at in across}
                for s, (r, at) in zip(scores, places, strict=True):
                    least[at] = minimum(s.value + slack[r], least[at])
                for at in across:
                    store(margins, at, least[at])
            # A moment takes s = 0 to mean that the points coincide.
            floor = select(stop == a.k, cast(tiny, a.dtype), -math.inf)
            for s, (r, at) in zip(scores, places, strict=True):
                store(line, r * width + at, maximum(s.value, floor))
    return passes(lambda at: load(margins, at)) | ~testing


def _flag(a: Area, first: Any) -> Any:
    """Flag the pairs that need repair. Returns their number."""
    present = (cast(1, types.int64) << minimum(a.row_count - first, a.pitch)) - 1
    failed, touched = (Variable(cast(0, types.int64)) for _ in range(2))
    for across in panel_lanes(a.pitch, a.dtype):
        limits = [load(a.x_limits, first + at) for at in across]
        for j in span(0, a.count):
            line, slack, kept = a.scores + j * across.stop, a.y_slack[j], 0
            for at, limit in zip(across, limits, strict=True):
                kept |= mask_bits(load(line, at) + slack > limit) << at
            a.flags[j] = flags = ~kept & present
            failed.value += count_bits(flags)
            touched.value |= flags
    a.set(repaired=touched.value)
    return failed.value


def _pair(a: Area, row: Any, j: Any) -> Any:
    x, y = a.x_rows + row * a.k_pitch, a.y_rows + j * a.k_pitch

    def factors(k: Any, rest: Any) -> tuple[Any, Any]:
        delta = (load(x, k, rest) - load(y, k, rest)) * load(a.inverse, k, rest)
        return delta, delta

    return reduce_sum(sum_along(a.k, x, factors))
