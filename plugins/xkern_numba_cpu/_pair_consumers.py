"""The third stage: what each primitive does with the values of a panel and a block.

A moment keeps k + 2 sums for each row: M, then `Σ w` over the pairs that were expanded, then R.
Those pairs add `−Σ w·ỹ` to M through a product, and the flush adds `x̃·Σ w`. Repaired pairs would
cancel there as they did in s, so they take differences.
"""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._pair_blocks import (
    PLAIN_SUM,
    accumulate,
    fill,
    move_exactly,
    panel_lanes,
    product,
    set_bits,
)
from xkern_numba_cpu._pair_call import DENSE, MATMUL, RESULT, Area, stage
from xkern_numba_cpu._pair_profiles import evaluate, largest_s
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    all_lanes,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    pointer,
    prefetch,
    select,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import Variable, either, span, when


@functools.cache
def consumer(kind: int, dtype: Any, dot: bool = False, power: int = 1) -> Task:
    return stage(multiply, dtype) if kind == MATMUL else stage(_moment, dtype, dot, power)


@functools.cache
def keeper(dtype: Any, linear: bool, name: str | None = None) -> Task:
    """The consumer of a matrix. With `linear` it takes the scores, and so needs no profile.

    Nor does it with the `name` of one, which it then evaluates while it waits for memory.
    """
    return stage(_keep, dtype, linear, name)


def _keep(a: Area, first: Any, linear: bool, name: str | None) -> None:
    """Whole panels go straight to a result that takes them as they are, and others wait."""
    result, count = matrix_of(a.p, RESULT, a.problem), a.count
    values, direct = a.scores if linear or name else a.values, first + a.pitch <= a.direct_rows
    start = pointer(result.address, a.dtype) + a.first_point * result.stride + a.first_row
    target = select(direct, start, a.finished) + first
    pitch = select(direct, result.stride, a.rows)
    for across in panel_lanes(a.pitch, a.dtype):
        for j in span(0, count):
            for at in across:
                value = load(values, j * across.stop + at)
                value = evaluate(a, name, False, value, None) if name else value
                store(target, j * pitch + at, value)
            for at in range(0, across.stop, 512 // a.dtype.bitwidth):
                prefetch(target, j * pitch + 3 * across.stop - 1 - at)


def multiply(a: Area, first: Any) -> None:
    sums = a.partial + first * a.outputs
    product(a.v_rows, (1, a.t_pitch), a.t, a.count, a.values, a.pitch, sums, True)


def _moment(a: Area, first: Any, dot: bool, power: int) -> None:
    sums = a.partial + first * a.outputs
    weigh(a, first, sums + (a.k + 1) * a.pitch, dot)
    if dot:
        product(a.y_rows, (1, a.k_pitch), a.k, a.count, a.values, a.pitch, sums, True)
    elif power == 2:
        by_differences(a, first, sums, power)
    else:
        with either(a.repaired == DENSE) as (dense, expanded):
            with dense:
                by_differences(a, first, sums, power)
            with expanded:
                take_out_repaired(a, first, sums)
                strides = 1, a.k_pitch
                product(a.y_centred, strides, a.k + 1, a.count, a.values, a.pitch, sums, True)


def weigh(a: Area, first: Any, r_sums: Any, dot: bool) -> None:
    """Turn φ′ into w, and add to R unless `r_sums` is None."""
    count, given, g = a.count, a.t == 0, a.g_panels + first * a.t
    for t in span(0, select(a.t > 1, a.t, 0), PLAIN_SUM):
        length, sums = minimum(a.t - t, PLAIN_SUM), select(t > 0, a.staging, a.weights)
        v, adding = a.v_rows + t, t > PLAIN_SUM
        product(v, (a.t_pitch, 1), count, length, g + t * a.pitch, a.pitch, sums, adding)
        move_exactly(a.weights, a.staging, select(t > 0, count * a.pitch, 0))
    weights = select(given, a.w_panels + first * count, a.weights)
    tiny, largest = format_of(a.dtype).tiny, largest_s(a.dtype)

    def run(across: range, weight: Any) -> None:
        totals = [Variable(splat(0, a.dtype)) for _ in across]
        reach = Variable(splat(0, a.dtype))
        for j in span(0, count):
            line = [minimum(largest, load(a.scores, j * across.stop + at)) for at in across]
            for at, s, total in zip(across, line, totals, strict=True):
                index = j * across.stop + at
                w = weight(j, at, index) * load(a.values, index)
                w = w if dot else select(s < tiny, 0, w)
                total.value = total.value + w if dot else fma(w, s, total.value)
                store(a.values, index, w)
            reach.value += functools.reduce(operator.add, line)
        if not dot:
            a.set(bounded=all_lanes(reach.value < largest))
        if r_sums is not None:
            for at, total in zip(across, totals, strict=True):
                store(r_sums, at, load(r_sums, at) + total.value)

    for across in panel_lanes(a.pitch, a.dtype):
        with either(a.t == 1) as (outer, stored):
            with outer:
                run(across, lambda j, at, index: load(g, at) * a.v_rows[j])
            with stored:
                run(across, lambda j, at, index: load(weights, index))


def bounded(delta: Any) -> Any:
    """Without infinities, which a weight of 0 would turn into NaN."""
    limit = math.sqrt(largest_s(delta))
    return maximum(-limit, minimum(limit, delta))


def by_differences(a: Area, first: Any, sums: Any, power: int) -> None:
    x, count = a.x_panels + first * a.k, a.count

    def scale(k: Any) -> Any:
        return -a.inverse[k] if power == 1 else a.inverse[k] * a.inverse[k]

    for across in panel_lanes(a.pitch, x):

        def term(k: Any, j: Any, at: int, scaled: bool = False, width: int = across.stop) -> Any:
            w, delta = load(a.values, j * width + at), (a.y_rows + k)[j * a.k_pitch]
            delta -= load(x, k * width + at)
            if scaled:
                delta = bounded(delta * -a.inverse[k])
            return w if power == 1 else w * delta, delta

        add = functools.partial(
            accumulate,
            locate=lambda k: k,
            lines=a.k,
            count=count,
            target=sums,
            across=across,
            adding=True,
            spare=True,
        )
        with either((a.moderate != 0) & (a.bounded != 0)) as (moderate, extreme):
            with moderate:
                add(term, scale=scale)
            with extreme:
                add(functools.partial(term, scaled=True))


def take_out_repaired(a: Area, first: Any, sums: Any) -> None:
    """Add the repaired pairs to M by differences, and set their w to 0."""
    touched = a.repaired
    with when(touched != 0):
        for lane in set_bits(touched):
            fill(a.staging + lane * a.k_pitch, a.k, 0)
        for j in span(0, a.count):
            y = a.y_rows + j * a.k_pitch
            for lane in set_bits(a.flags[j]):
                x, own = a.x_rows + (first + lane) * a.k_pitch, a.staging + lane * a.k_pitch
                w = a.values[j * a.pitch + lane]
                a.values[j * a.pitch + lane] = 0
                for k, rest in vectors(a.k, x):
                    delta = (load(x, k, rest) - load(y, k, rest)) * load(a.inverse, k, rest)
                    store(own, k, fma(bounded(delta), w, load(own, k)))
        for lane in set_bits(touched):
            for k in span(0, a.k):
                sums[k * a.pitch + lane] += a.staging[lane * a.k_pitch + k]


def add_expanded_part(a: Area) -> None:
    """Complete the `partial` moments of a tile with `x̃·Σ w`."""
    for first in span(0, a.row_count, a.pitch):
        sums, x = a.partial + first * a.outputs, a.x_centred + first * a.k
        for at in span(0, a.pitch, lanes(x)):
            weight = load(sums, a.k * a.pitch + at)
            for index in span(at, a.k * a.pitch, a.pitch):
                store(sums, index, fma(load(x, index), weight, load(sums, index)))
