"""Multiplies a sheet by the points, and brings sums to the results.

Vectors run along the features, and weights are broadcast, so neither side transposes anything. It
is bound by the multiply-add units. With `c = Σ_j w` and `E = Σ_j w·ỹ` over the pairs that are not
near, a row's moment is `x̃·c − E`, and

    Σ w·δ² = Σ_i x̃·(x̃·c − 2E) + Σ_j ỹ²·Σ_i w

so one product gives the squares too. If both sides have one, each takes half of the terms `x̃·ỹ`.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import read, write_row
from xkern_numba_cpu._pair_across_tiles import add_run
from xkern_numba_cpu._pair_blocks import VECTORS, LongSum, add_exactly, fill, set_bits, settled
from xkern_numba_cpu._pair_call import GAMMA, G
from xkern_numba_cpu._pair_parts import Points, Sums
from xkern_numba_cpu._sheets.call import GROUP, ROWS, VECTORS_ACROSS, WORD, Item
from xkern_numba_cpu._simd import (
    fma,
    lanes,
    load,
    load_like,
    minimum,
    padded,
    pointer,
    prefetch,
    select,
    splat,
    store,
)
from xkern_numba_cpu._trace import Variable, Vector, cast, either, element, span, when
from xkern_numba_cpu._transposes import copy_transposed

_POINTS_AHEAD = 4


def centring(a: Item) -> Callable[[Any, Any], Any]:
    """A `load` that centres and scales, for points that start at the item's range."""
    centre, inverse = (a.buffer(name) + a.start for name in ("centre", "inverse"))
    return lambda x, k: (load(x, k) - load(centre, k)) * load(inverse, k)


def multiply(a: Item) -> None:
    others, (step, stride) = a.rows_of(a.operand, 1 - a.side), _steps(a)
    with when(a.terms == 0):
        fill(a.sums, a.count * a.range_pitch, 0)
    for first in span(0, a.terms, a.run):
        length = minimum(a.terms - first, a.run)
        own = Points(_sheet(a) + a.point * step + first * stride, step, stride, a.count)
        add_product(own, _pack(a, others, first, length), length, a.sums, a.range_pitch, first > 0)
    with when(a.centred != 0):
        _complete(a)
    with when(a.result != 0):
        _deliver(a)


def multiply_values(a: Item) -> None:
    """`KᵀG` for a G of few columns, so here vectors run across the points."""
    g, width = a.rows_of(G, 0), VECTORS * lanes(a.dtype)
    for first in span(0, a.terms, a.run):
        own = Points(g.start + first * g.step, 1, g.step, a.width)
        start, length = a.buffer("values") + first * a.pitch, minimum(a.terms - first, a.run)
        values = Points(start + a.point, width, a.pitch, a.count, _POINTS_AHEAD * a.pitch)
        add_product(own, values, length, a.packed, a.tile, first > 0)
    copy_transposed(a.packed, a.tile, a.width, a.count, a.sums, a.range_pitch)
    _deliver(a)


def add_product(x: Points, y: Points, length: Any, sums: Any, pitch: Any, adding: Any) -> None:
    """Put or add a run of products, in whole vectors."""
    no, zero = cast(False, types.boolean), cast(0, element(sums))
    add_run(x, y, length, Sums(sums, pitch, adding, no, zero, zero), no, sums, masks=False)


def _sheet(a: Item) -> Any:
    return select(a.operand == G, a.buffer("values"), a.buffer("weights"))


def _steps(a: Item) -> tuple[Any, Any]:
    """In a sheet, to the next point of this side, and of the other."""
    return select(a.side == 0, a.pitch, 1), select(a.side == 0, 1, a.pitch)


def _pack(a: Item, points: Points, first: Any, count: Any) -> Points:
    """A run of points as panels of features. Those too far out to be expanded become 0."""
    width, centred = VECTORS * lanes(a.dtype), centring(a)
    step, limits = (count | 1) * width, a.buffer("limits", 1 - a.side) + first
    whole = a.width - a.width % width

    def copy(n: Any, take: Callable[[Any, Any], Any]) -> None:
        source, target = points.start + (first + n) * points.step, Variable(a.packed + n * width)
        # The weights of Y's points lie in columns, which the processor does not foresee.
        for at in span(0, select(a.side == 1, a.count, 0), 512 // a.dtype.bitwidth):
            prefetch(_sheet(a), (first + n) * a.pitch + a.point + at)
        for k in span(0, whole, width):
            for at in range(0, width, lanes(source)):
                prefetch(source + _POINTS_AHEAD * points.step, k + at)
                store(target.value, at, take(source, k + at))
            target.value += step
        for k in span(whole, a.width, lanes(source)):
            store(target.value, k - whole, take(source, k))

    with either(a.centred != 0) as (distance, plain):
        with distance:
            for n in span(0, count):
                with either(limits[n] < math.inf, likely=True) as (usable, far):
                    with usable:
                        copy(n, centred)
                    with far:
                        copy(n, lambda *_: splat(0, a.dtype))
        with plain:
            for n in span(0, count):
                copy(n, load)
    return Points(a.packed, step, width, a.width, 8 * width)


def _complete(a: Item) -> None:
    """Turn E into moments, and leave the squares of each `GROUP` of points."""
    rows, centred, masses = a.rows_of(a.side, a.side), centring(a), a.line
    across = select(a.side == 0, VECTORS_ACROSS * lanes(masses), ROWS)
    lines = (a.p.counts[1 - a.side] + across - 1) // across
    _add_lines(a.buffer("masses", a.side) + a.point, a.line_pitch, lines, a.count, masses)
    limits, cross = a.buffer("limits", a.side), cast(-a.p.cross_share, a.dtype)
    any_near, squared = (a.buffer("any_near")[0] != 0) & (a.terms > 0), a.source_at != 0
    for n in span(0, a.count):
        point, sums = a.point + n, a.sums + n * a.range_pitch
        x, mass = rows.start + point * rows.step, masses[n]
        squares = pointer(a.address + a.source_at, sums) + point // GROUP * a.k_pitch + a.start
        with when(squared & (point % GROUP == 0)):
            fill(squares, a.width, 0)
        # A point that is too far out has no sums so far.
        for k in span(0, select(limits[point] < math.inf, a.width, 0), lanes(sums)):
            prefetch(x + _POINTS_AHEAD * rows.step, k)
            own, product = centred(x, k), load(sums, k)
            store(sums, k, fma(own, mass, -product))
            with when(squared):
                store(squares, k, fma(own, fma(own, mass, product * cross), load(squares, k)))
        with when(any_near):
            fill(a.other_line, a.width, 0)
            _add_near(a, point, x, sums, a.other_line)
            for k in span(0, select(squared & (a.p.share != 0), a.width, 0), lanes(sums)):
                store(squares, k, fma(load(a.other_line, k), a.p.share, load(squares, k)))


def _add_near(a: Item, point: Any, x: Any, sums: Any, squares: Any) -> None:
    """No difference is infinite, since a pair whose w is 0 is not near."""
    others, (step, stride) = a.rows_of(1 - a.side, 1 - a.side), _steps(a)
    words, each = Variable(a.buffer("near_bits", a.side) + point), select(a.side == 0, WORD, ROWS)
    inverse = a.buffer("inverse") + a.start
    for first in span(0, a.terms, each):
        bits, weights = words.value[0], a.buffer("near_weights") + point * step + first * stride
        words.value += a.line_pitch
        with when(bits != 0):
            for k, zero in _pieces(a.width, x):
                own, scale = (load_like(zero, z, k) for z in (x, inverse))
                moment, square = Variable(zero), Variable(zero)
                for n in set_bits(bits):
                    other = load_like(zero, others.start + (first + n) * others.step, k)
                    delta = (own - other) * scale
                    term = delta * weights[n * stride]
                    moment.value += term
                    square.value = fma(term, delta, square.value)
                for target, part in (sums, moment), (squares, square):
                    store(target, k, load_like(zero, target, k) + part.value)


def _pieces(count: Any, like: Any) -> Iterator[tuple[Any, Any]]:
    """As `bundles`, but two vectors that are left over go together too."""
    done = 0
    for width in (n * lanes(like) for n in (4, 2, 1)):
        stop = padded(count, like) & -width
        for k in span(done, stop, width):
            yield k, cast(0, Vector(element(like), width))
        done = stop


def _add_lines(source: Any, pitch: Any, lines: Any, count: Any, target: Any) -> None:
    for at in span(0, count, lanes(source)):
        total = LongSum(source)
        for line in span(0, lines):
            total.add(load(source, line * pitch + at))
        store(target, at, total.value)


def fold(a: Item) -> None:
    """Either the points or the features are one, or there are no terms and the sums are 0."""
    source = pointer(a.address + a.source_at, a.dtype) + a.point + a.start
    for n in span(0, a.count):
        _add_lines(source + n, a.source_pitch, a.terms, a.width, a.sums + n * a.range_pitch)
    _deliver(a)


def _write_scales(a: Item) -> None:
    """Those of the item's features, in its `line`."""
    with either(a.dot != 0) as (dot, distance):
        with dot:
            fill(a.line, a.width, read(*a.matrix(GAMMA, 0, 0)[:2], 0, a.line))
        with distance:
            for k in span(0, a.width, lanes(a.line)):
                store(a.line, k, 2 * load(a.buffer("inverse") + a.start, k))


def _deliver(a: Item) -> None:
    """Add the item's sums to those of earlier sheets, and write them after the last."""
    p, opening, closing = a.p, cast(True, types.boolean), cast(True, types.boolean)
    for side in range(2):
        opening &= (p.summed[side] == 0) | (p.first[side] == 0)
        closing &= (p.summed[side] == 0) | (p.first[side] + p.counts[side] == p.wholes[side])
    first = select(p.summed[a.side] != 0, 0, p.first[a.side])
    result = a.matrix(a.result, first + a.point, a.start)
    kept = pointer(a.address + a.kept_at, a.dtype) + a.start
    with when(a.scaled != 0):
        _write_scales(a)
    for n in span(0, a.count):
        sums = a.sums + n * a.range_pitch
        total = kept + (first * a.kept_whole + a.point + n) * 2 * a.kept_pitch
        error = total + a.kept_pitch
        for k in span(0, select(opening & closing, 0, a.width), lanes(sums)):
            with either(opening) as (put, add):
                with put:
                    store(total, k, load(sums, k))
                    store(error, k, splat(0, sums))
                with add:
                    add_exactly(total + k, error + k, load(sums, k))
                    store(sums, k, settled(load(total, k), load(error, k)))
        with when(closing):
            for k in span(0, select(a.scaled != 0, a.width, 0), lanes(sums)):
                store(sums, k, load(sums, k) * load(a.line, k))
            write_row(*result[:2], n * result.line_stride, result.stride, a.width, sums)
