"""The stages of `pair_gradient`, which add a panel and a block to the sums of both sides.

The rows' sums are those of `pair_moment`. For the columns, w is transposed into *strips* of two
vectors of points of Y, and summed over the tile in `y_expanded` and `y_direct`. With `c = Σ_i w`
and `E = Σ_i w·x̃` over the pairs that were expanded, a column's moment is `ỹ·c − E`, and

    Σ w·δ² = Σ_j ỹ·(ỹ·c − 2E) + Σ_i x̃²·Σ_j w

so the squares cost nothing for each pair. They cancel no more than s does.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from xkern_numba_cpu._pair_blocks import (
    accumulate,
    add_exactly,
    fill,
    panel_lanes,
    product,
    set_bits,
)
from xkern_numba_cpu._pair_call import BLOCK, DENSE, DOT, EXPANSION, Area, stage
from xkern_numba_cpu._pair_consumers import bounded, by_differences, take_out_repaired, weigh
from xkern_numba_cpu._simd import fma, lanes, load, minimum, select, splat, store, vectors
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import Variable, either, span, when
from xkern_numba_cpu._transposes import copy_transposed, transpose

STRIP_VECTORS = 2


@functools.cache
def both_moments(dtype: Any, dot: bool) -> Task:
    return stage(_both_of_products if dot else _both_moments, dtype)


@functools.cache
def side_product(dtype: Any, columns: bool) -> Task:
    """The stage that adds `Σ_i φ·G` to the columns' sums, or else `Σ_j φ·V` to the rows'."""
    return stage(_multiply_columns if columns else _multiply_rows, dtype)


def _strip(a: Area) -> int:
    return STRIP_VECTORS * lanes(a.dtype)


def _padded_count(a: Area) -> Any:
    """The block's points, and those with a weight of 0 that fill an even number of strips."""
    return a.count + (-a.count & 2 * _strip(a) - 1)


def _columns(a: Area) -> Iterator[tuple[Any, Any, Any]]:
    """A run-time loop over the vectors of the block's points: first point, strip and offset."""
    for j in span(0, a.count, lanes(a.dtype)):
        yield j, j & -_strip(a), j & _strip(a) - 1


def open_block(a: Area) -> None:
    """Transpose the block's points, and clear its sums."""
    padded, strip = _padded_count(a), _strip(a)
    fill(a.y_direct, padded * a.k, 0)
    fill(a.y_expanded, padded * (a.k + 1), 0)
    fill(a.y_products, padded * (a.column_outputs - a.k), 0)
    fill(a.squares, a.k * lanes(a.dtype), 0)
    with when(a.count < padded):
        fill(a.y_strips, padded * a.k, 0)
    for j in span(0, select(a.method == DOT, 0, a.count), strip):
        source, lines = a.y_rows + j * a.k_pitch, minimum(a.count - j, strip)
        copy_transposed(source, a.k_pitch, lines, a.k, a.y_strips + j * a.k, strip)


def close_block(a: Area, adding: Any, moments: Any, errors: Any, squares: Any) -> None:
    """Put or add the block's sums into `moments[k, j]`, and add to `squares[k, total/error]`."""
    strip, width, expansion = _strip(a), lanes(a.dtype), a.method == EXPANSION
    for j in span(a.count, _padded_count(a)):
        a.y_slack[j] = -math.inf

    def deliver(line: Any, j: Any, value: Any) -> None:
        with either(adding) as (add, put):
            with add:
                add_exactly(moments + line * BLOCK + j, errors + line * BLOCK + j, value)
            with put:
                store(moments, line * BLOCK + j, value)

    for t in span(0, a.column_outputs - a.k):
        for j, start, at in _columns(a):
            deliver(a.k + t, j, load(a.y_products, start * a.t + t * strip + at))
    for k in span(0, a.k):
        square = Variable(load(a.squares, k * width))
        for j, start, at in _columns(a):
            index = start * a.k + k * strip + at
            moment = Variable(load(a.y_direct, index))
            sums = a.y_expanded + start * (a.k + 1) + at
            with when(a.method == DOT):
                moment.value = load(sums, k * strip)
                square.value += select(k == 0, load(sums, a.k * strip), 0)
            with when(expansion):
                y = (load(a.y_strips, index) - a.centre[k]) * a.inverse[k]
                y = select(load(a.y_slack, j) > -math.inf, y, 0)
                expanded = fma(y, load(sums, a.k * strip), -load(sums, k * strip))
                moment.value += expanded
                square.value = fma(y, expanded - load(sums, k * strip), square.value)
            deliver(k, j, moment.value)
        add_exactly(squares + 2 * k * width, squares + (2 * k + 1) * width, square.value)


def _both_moments(a: Area, first: Any) -> None:
    sums, lines = a.partial + first * a.outputs, minimum(a.row_count - first, a.pitch)
    weigh(a, first, None, dot=False)
    with either(a.repaired == DENSE) as (dense, expanded):
        with dense:
            by_differences(a, first, sums, 1)
            _transpose_weights(a)
            with either((a.moderate != 0) & (a.bounded != 0)) as (moderate, extreme):
                with moderate:
                    _columns_by_differences(a, first, lines, scaled=False)
                with extreme:
                    _columns_by_differences(a, first, lines, scaled=True)
        with expanded:
            with when(a.repaired != 0):
                _repair_columns(a, first)
            take_out_repaired(a, first, sums)
            product(a.y_centred, (1, a.k_pitch), a.k + 1, a.count, a.values, a.pitch, sums, True)
            _transpose_weights(a)
            _expand_columns(a, a.x_centred + first * a.k, lines)


def _both_of_products(a: Area, first: Any) -> None:
    weigh(a, first, None, dot=True)
    sums = a.partial + first * a.outputs
    product(a.y_rows, (1, a.k_pitch), a.k, a.count, a.values, a.pitch, sums, True)
    _transpose_weights(a)
    _expand_columns(a, a.x_panels + first * a.k, minimum(a.row_count - first, a.pitch))


def _multiply_rows(a: Area, first: Any) -> None:
    sums = a.partial + first * a.outputs + (a.k + 2) * a.pitch
    product(a.v_rows, (1, a.t_pitch), a.t, a.count, a.values, a.pitch, sums, True)


def _multiply_columns(a: Area, first: Any) -> None:
    _transpose_weights(a)
    lines = minimum(a.row_count - first, a.pitch)
    for j in span(0, a.count, _strip(a)):
        _add_to_strip(a, j, a.g_panels + first * a.t, a.t, lines, a.y_products + j * a.t)


def _transpose_weights(a: Area) -> None:
    """From `values[j, i]` to the strips `weights[i, j]`."""
    strip, width, padded = _strip(a), lanes(a.dtype), _padded_count(a)
    fill(a.values + a.count * a.pitch, (padded - a.count) * a.pitch, 0)
    for across in panel_lanes(a.pitch, a.dtype):
        for j in span(0, padded, width):
            source = a.values + j * across.stop
            target = a.weights + (j & -strip) * across.stop + (j & strip - 1)
            for at in across:
                square = tuple(load(source, r * across.stop + at) for r in range(width))
                for r, column in enumerate(transpose(square)):
                    store(target, (at + r) * strip, column)


def _add_to_strip(a: Area, j: Any, panel: Any, count: Any, lines: Any, sums: Any) -> None:
    """`sums[k] += Σ_i panel[k, i]·weights[i]` for k below `count`, in the strip at `j`."""
    strip, w = _strip(a), a.weights + j * a.pitch

    def term(line: Any, i: Any, at: int) -> tuple[Any, Any]:
        return load(w, i * strip + at), line[i]

    for across in panel_lanes(a.pitch, w):

        def locate(k: Any, width: int = across.stop) -> Any:
            return panel + k * width

        accumulate(term, locate, count, lines, sums, range(0, strip, lanes(w)), adding=True)


def _expand_columns(a: Area, x: Any, lines: Any) -> None:
    strip = _strip(a)
    across = range(0, strip, lanes(x))
    for j in span(0, a.count, strip):
        w, sums = a.weights + j * a.pitch, a.y_expanded + j * (a.k + 1)
        _add_to_strip(a, j, x, a.k, lines, sums)
        totals = [Variable(splat(0, x)) for _ in across]
        for i in span(0, lines):
            for at, total in zip(across, totals, strict=True):
                total.value += load(w, i * strip + at)
        for at, total in zip(across, totals, strict=True):
            store(sums, a.k * strip + at, load(sums, a.k * strip + at) + total.value)


def _columns_by_differences(a: Area, first: Any, lines: Any, scaled: bool) -> None:
    strip, width, count = _strip(a), lanes(a.dtype), a.count
    places = [(start, at) for start in (0, strip) for at in range(0, strip, width)]
    for k in span(0, a.k):
        x, inverse = a.x_panels + first * a.k + k * a.pitch, a.inverse[k]
        for j in span(0, count, 2 * strip):
            indices = [(j + start) * a.k + k * strip + at for start, at in places]
            weights = [a.weights + (j + start) * a.pitch + at for start, at in places]
            points = [load(a.y_strips, index) for index in indices]
            moments, squares = ([Variable(splat(0, x)) for _ in places] for _ in range(2))
            for i in span(0, lines):
                for y, w, moment, square in zip(points, weights, moments, squares, strict=True):
                    delta = bounded((y - x[i]) * inverse) if scaled else y - x[i]
                    term = load(w, i * strip) * delta
                    moment.value += term
                    square.value = fma(term, delta, square.value)
            factor = 1 if scaled else inverse
            for index, moment in zip(indices, moments, strict=True):
                store(a.y_direct, index, fma(moment.value, factor, load(a.y_direct, index)))
            total = (squares[0].value + squares[1].value) + (squares[2].value + squares[3].value)
            store(a.squares, k * width, fma(total * factor, factor, load(a.squares, k * width)))


def _repair_columns(a: Area, first: Any) -> None:
    """Add the repaired pairs to the columns' sums by differences."""
    strip, width = _strip(a), lanes(a.dtype)
    moment, square = a.staging, a.staging + a.k_pitch
    for j in span(0, a.count):
        with when(a.flags[j] != 0):
            fill(a.staging, 2 * a.k_pitch, 0)
            y = a.y_rows + j * a.k_pitch
            for lane in set_bits(a.flags[j]):
                x, w = a.x_rows + (first + lane) * a.k_pitch, a.values[j * a.pitch + lane]
                for k, rest in vectors(a.k, x):
                    delta = (load(y, k, rest) - load(x, k, rest)) * load(a.inverse, k, rest)
                    term = bounded(delta) * w
                    store(moment, k, load(moment, k) + term)
                    store(square, k, fma(term, bounded(delta), load(square, k)))
            column = a.y_direct + (j & -strip) * a.k + (j & strip - 1)
            for k in span(0, a.k):
                column[k * strip] += moment[k]
                a.squares[k * width + (j & width - 1)] += square[k]
