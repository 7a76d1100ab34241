"""Brings a tile of X and a block of Y, of any type and strides, into a worker's buffers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._pair_blocks import SHORT_RUN, LongSum, fill, panel_lanes, sum_along
from xkern_numba_cpu._pair_call import (
    BETA,
    BLOCK,
    DOT,
    EXPANSION,
    GAMMA,
    GRADIENT,
    PACKED,
    SIGMA,
    UNPACKED,
    WANTED,
    Area,
    C,
    D,
    G,
    V,
    W,
    X,
    Y,
)
from xkern_numba_cpu._pair_profiles import largest_s
from xkern_numba_cpu._pair_reading import read_panels, read_rows
from xkern_numba_cpu._pair_winograd import surplus_of_point, surplus_of_rows
from xkern_numba_cpu._panels import Matrix, matrix_of
from xkern_numba_cpu._simd import (
    all_lanes,
    fma,
    lanes,
    load,
    minimum,
    pointer,
    reduce_sum,
    select,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, cast, either, element, span, when

_CENTRE_SAMPLE = 16
_MODERATE = 2.0**16


def _pack_rows(a: Area, source: Matrix, column: Any, count: Any, target: Any) -> None:
    read_panels(source, (column, count), (a.first_row, a.row_count), a.pitch, a.staging, target)


def pack_tile(a: Area, g: Any) -> None:
    """The parameters of problem `g`, and all that belongs to the tile's rows."""
    p = a.p
    x, weights = matrix_of(p, X, g), matrix_of(p, G, g)
    expansion = a.method == EXPANSION
    a.set(originals=select(expansion, select(a.squared != 0, WANTED, UNPACKED), PACKED))
    _pack_rows(a, x, 0, a.k, select(expansion, a.x_centred, a.x_panels))
    pack_row_offsets(a, g)
    with when(weights.address != 0):
        _pack_rows(a, weights, 0, a.t, a.g_panels)
    fill(a.c_offsets, BLOCK, 0)
    with either(a.method == DOT) as (dot, distance):
        with dot:
            for at, which in enumerate((GAMMA, BETA)):
                read_rows(matrix_of(p, which, g), 0, 1, 1, a.numbers + at, 1)
        with distance:
            _invert_sigma(a, g)
    with when(expansion):
        choose_centre([(x, a.i), (matrix_of(p, Y, g), a.j)], a.k, a.y_rows, a.centre)
        _centre_tile(a)


def pack_originals(a: Area, g: Any) -> None:
    """What repairs need of the tile and the block. From now on, every block brings its own."""
    x, y = matrix_of(a.p, X, g), matrix_of(a.p, Y, g)
    _pack_rows(a, x, 0, a.k, a.x_panels)
    read_rows(x, a.first_row, a.row_count, a.k, a.x_rows, a.k_pitch)
    read_rows(y, a.first_point, a.count, a.k, a.y_rows, a.k_pitch)
    a.set(originals=PACKED)


def pack_row_offsets(a: Area, g: Any) -> None:
    d = matrix_of(a.p, D, g)
    with either(d.address != 0) as (given, omitted):
        with given:
            _pack_rows(a, d, 0, 1, a.d_offsets)
        with omitted:
            fill(a.d_offsets, a.rows, 0)


def is_moderate(inverse: Any) -> Any:
    """Whether 1 / sigma is so near 1 that scaling can wait until after a sum."""
    return (inverse >= 1 / _MODERATE) & (inverse <= _MODERATE)


def _invert_sigma(a: Area, g: Any) -> None:
    read_rows(matrix_of(a.p, SIGMA, g), 0, 1, a.k, a.inverse, a.k)
    moderate, equal = (Variable(cast(True, types.boolean)) for _ in range(2))
    first = a.inverse[0]
    for k, rest in vectors(a.k, a.dtype):
        inverse = 1 / load(a.inverse, k, rest, first)
        store(a.inverse, k, inverse, rest)
        moderate.value &= all_lanes(is_moderate(inverse))
        equal.value &= all_lanes(inverse == 1 / first)
    a.set(moderate=moderate.value, uniform=moderate.value & equal.value)


def choose_centre(sides: Sequence[tuple[Matrix, Any]], count: Any, row: Any, centre: Any) -> None:
    """About the mean of the finite coordinates of a few points. It is the same for every tile.

    Each of the `sides` has so many points, with `count` features. `row` has room for one.
    """
    taken = Variable(cast(0, element(centre)))
    fill(centre, count, math.nan)
    for points, length in sides:
        sample = minimum(length, _CENTRE_SAMPLE)
        for n in span(0, sample):
            read_rows(points, (2 * n + 1) * length // (2 * sample), 1, count, row, count)
            taken.value += 1
            share = 1 / taken.value
            for k in span(0, count, lanes(centre)):
                point, mean = load(row, k), load(centre, k)
                moved = select(mean == mean, fma(point - mean, share, mean), point)
                store(centre, k, select(abs(point) < math.inf, moved, mean))
    for k in span(0, count, lanes(centre)):
        mean = load(centre, k)
        store(centre, k, select(mean == mean, mean, 0))


# A point too far out to be expanded gets a limit or slack that flags its pairs, and coordinates
# of 0, which keep it out of a moment's product.


def _centre_tile(a: Area) -> None:
    for across in panel_lanes(a.pitch, a.dtype):
        for first in span(0, a.row_count, across.stop):
            _centre_panel(a, first, across)


def _centre_panel(a: Area, first: Any, across: range) -> None:
    panel, pitch, tiny = a.x_centred + first * a.k, across.stop, format_of(a.dtype).tiny
    centre, inverse = a.centre, a.inverse
    norms, surpluses = ({at: LongSum(panel) for at in across} for _ in range(2))
    for run in span(0, a.k, SHORT_RUN):
        parts = {at: Variable(splat(0, panel)) for at in across}
        for k in span(run, minimum(run + SHORT_RUN, a.k)):
            middle, scale = centre[k], inverse[k]
            for at, part in parts.items():
                x = (load(panel, k * pitch + at) - middle) * scale
                store(panel, k * pitch + at, x)
                part.value = fma(x, x, part.value)
        for at, part in parts.items():
            norms[at].add(part.value)
        if len(across) == 2:
            stop = minimum(run + SHORT_RUN, a.paired)
            for turn, at in enumerate(across):
                surpluses[at].add(surplus_of_rows(panel + at, pitch, turn, run, stop))
    for at in across:
        norm = norms[at].value
        usable = norm < largest_s(panel)
        store(a.x_norms, first + at, select(usable, norm - surpluses[at].value, 0))
        store(a.x_limits, first + at, select(usable, fma(norm, 0.5, 2 * tiny), math.inf))
        with when(~all_lanes(usable), likely=False):
            for k in span(at, a.k * pitch, pitch):
                store(panel, k, select(usable, load(panel, k), 0))


def pack_block(a: Area, g: Any) -> None:
    """All that belongs to the block's points."""
    first, count = a.first_point, a.count
    y, c, v, w = (matrix_of(a.p, which, g) for which in (Y, C, V, W))
    with when(c.address != 0):
        read_rows(c, first, count, 1, a.c_offsets, 1)
    with when(v.address != 0):
        read_rows(v, first, count, a.t, a.v_rows, a.t_pitch)
    with when(w.address != 0):
        _pack_rows(a, w, first, count, a.w_panels)
    # The gradient transposes the originals of every block.
    kept = (a.originals == PACKED) | (a.kind == GRADIENT)
    in_place = ~kept & (y.code == CODES[a.dtype.name]) & (y.stride == 1)
    copy = select(kept, a.y_rows, a.y_centred)
    with when(~in_place & (a.y_in_place == 0)):
        read_rows(y, first, count, a.k, copy, a.k_pitch)
    with when(a.method == EXPANSION):
        source = select(in_place, pointer(y.address, copy) + first * y.line_stride, copy)
        pitch = select(in_place, y.line_stride, a.k_pitch)
        a.y_slack[BLOCK] = math.inf
        for j in span(0, count):
            _centre_point(a, j, source + j * pitch)
            a.y_slack[BLOCK] = minimum(a.y_slack[j], a.y_slack[BLOCK])


def _centre_point(a: Area, j: Any, source: Any) -> None:
    target = a.y_centred + j * a.k_pitch

    def factors(k: Any, rest: Any) -> tuple[Any, Any]:
        y = (load(a.centre, k, rest) - load(source, k, rest)) * load(a.inverse, k, rest)
        store(target, k, y)
        return y, y

    norm, norms = reduce_sum(sum_along(a.k, source, factors)), a.y_norms + 2 * j
    norms[0], a.y_slack[j] = norm, (cast(a.p.s0, a.dtype) - norm) * 0.5
    if lanes(source) >= 4:
        with when(a.paired != 0):
            for turn, surplus in enumerate(surplus_of_point(target, a.paired)):
                norms[turn] = norm - surplus
    with when(~(norm < largest_s(source)), likely=False):
        norms[0], norms[1], a.y_slack[j] = 0, 0, -math.inf
        fill(target, a.k, 0)
    target[a.k] = 1
