"""The first stage: s for every pair of a panel and a block. It is bound by the arithmetic units.

Few features take differences. Many take `s = S − 2⟨x̃, ỹ⟩` from a product of centred and scaled
points, with `S = ‖x̃‖² + ‖ỹ‖²`. That cancels unless `S < 2s + s₀`, so the other pairs are
repaired from the original coordinates: one by one, or all at once where they are many.
"""

from __future__ import annotations

import functools
from typing import Any

from numba.core import types

from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._pair_blocks import accumulate, count_bits, panel_lanes, product, set_bits
from xkern_numba_cpu._pair_call import DENSE, DIFFERENCES, DOT, EXPANSION, Area, stage
from xkern_numba_cpu._pool import Task
from xkern_numba_cpu._simd import (
    fma,
    lanes,
    load,
    mask_bits,
    maximum,
    minimum,
    reduce_sum,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, cast, either, span, when

# Repairing one pair costs about as much as this many pairs of a whole block.
_REPAIR_COST = 6


@functools.cache
def scores(method: int, dtype: Any) -> Task:
    return stage({DIFFERENCES: _differences, EXPANSION: _expansion, DOT: _dot}[method], dtype)


def _dot(a: Area, first: Any) -> None:
    x = a.x_panels + first * a.k
    product(a.y_rows, (a.k_pitch, 1), a.count, a.k, x, a.pitch, a.scores, False)
    gamma, beta = a.numbers[0], a.numbers[1]
    for at in span(0, a.count * a.pitch, lanes(x)):
        store(a.scores, at, fma(load(a.scores, at), gamma, beta))


def _differences(a: Area, first: Any) -> None:
    x, count, factor = a.x_panels + first * a.k, a.count, a.inverse[0] * a.inverse[0]
    a.set(repaired=DENSE)
    for across in panel_lanes(a.pitch, x):

        def plain(j: Any, k: Any, at: int, width: int = across.stop) -> tuple[Any, Any]:
            difference = load(x, k * width + at) - (a.y_rows + j * a.k_pitch)[k]
            return difference, difference

        def scaled(j: Any, k: Any, at: int, plain: Any = plain) -> tuple[Any, Any]:
            delta = plain(j, k, at)[0] * a.inverse[k]
            return delta, delta

        with either((a.uniform != 0) & (a.sharp == 0)) as (uniform, general):
            with uniform:
                accumulate(plain, count, a.k, a.scores, across, spare=True, scale=lambda _: factor)
            with general:
                accumulate(scaled, count, a.k, a.scores, across, spare=True)


def _expansion(a: Area, first: Any) -> None:
    row, point, count, panel = a.first_row + first, a.first_point, a.count, first // a.pitch
    on_diagonal = (a.symmetric != 0) & (point < row + a.pitch) & (row < point + count)
    dense = Variable(on_diagonal | (a.skipping[panel] != 0))
    with when(~dense.value):
        x = a.x_centred + first * a.k
        product(a.y_centred, (a.k_pitch, 1), count, a.k, x, a.pitch, a.scores, False)
        failed = _complete(a, first)
        dense.value = failed * _REPAIR_COST > count * a.pitch
        a.skipping[panel] = dense.value
        with when(~dense.value & (failed > 0)):
            for j in span(0, count):
                for lane in set_bits(a.flags[j]):
                    a.scores[j * a.pitch + lane] = _pair(a, first + lane, j)
    with when(dense.value):
        _differences(a, first)


def _complete(a: Area, first: Any) -> Any:
    """Turn products into s, and flag the pairs that need repair. Returns their number."""
    tiny, s0 = format_of(a.dtype).tiny, cast(a.p.s0, a.dtype)
    present = (cast(1, types.int64) << minimum(a.row_count - first, a.pitch)) - 1
    failed, touched = (Variable(cast(0, types.int64)) for _ in range(2))
    for across in panel_lanes(a.pitch, a.dtype):
        norms = [load(a.x_norms, first + at) for at in across]
        for j in span(0, a.count):
            line, other, kept = a.scores + j * across.stop, a.y_norms[j], 0
            for at, norm in zip(across, norms, strict=True):
                both = norm + other
                s = fma(load(line, at), 2, both)
                kept |= mask_bits(both < fma(s, 2, s0)) << at
                # A moment takes s = 0 to mean that the points coincide.
                store(line, at, maximum(s, tiny))
            a.flags[j] = flags = ~kept & present
            failed.value += count_bits(flags)
            touched.value |= flags
    a.set(repaired=touched.value)
    return failed.value


def _pair(a: Area, row: Any, j: Any) -> Any:
    x, y = a.x_rows + row * a.k_pitch, a.y_rows + j * a.k_pitch
    total = Variable(splat(0, x))
    for k, rest in vectors(a.k, x):
        delta = (load(x, k, rest) - load(y, k, rest)) * load(a.inverse, k, rest)
        total.value = fma(delta, delta, total.value)
    return reduce_sum(total.value)
