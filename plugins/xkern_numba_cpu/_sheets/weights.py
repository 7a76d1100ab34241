"""Turns a sheet's s into w, row by row. It is bound by the exponential."""

from __future__ import annotations

import functools
import math
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import CODES, read, read_row
from xkern_numba_cpu._math import format_of
from xkern_numba_cpu._pair_blocks import PLAIN_SUM, VECTORS, fill, move_exactly
from xkern_numba_cpu._pair_call import C, D, G, V, W
from xkern_numba_cpu._pair_parts import Points
from xkern_numba_cpu._pair_profiles import evaluate, largest_s
from xkern_numba_cpu._pair_reading import read_rows
from xkern_numba_cpu._panels import Matrix, matrix_of
from xkern_numba_cpu._sheets.call import ROWS, TERMS, WORD, Item
from xkern_numba_cpu._sheets.sums import add_product
from xkern_numba_cpu._simd import (
    address_of,
    any_lane,
    bundles,
    first_lanes,
    fma,
    lanes,
    load,
    load_like,
    mask_bits,
    minimum,
    pointer,
    prefetch,
    reduce_sum,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Parameters, Task, invoke, task
from xkern_numba_cpu._trace import Variable, Vector, cast, either, element, span, traced, when

_Row = Parameters(scores=int, slopes=int, values=int, count=int, degree=int)


@functools.cache
def slopes_of_row(name: str, offsets: bool, values: bool, dtype: Any) -> Task:
    """The task that gives φ′, and φ with `values`. Any offsets wait in the place of φ′."""

    @traced
    def trace(p: Any, like: Any) -> None:
        scores, slopes, kept = (pointer(at, like) for at in (p.scores, p.slopes, p.values))
        for at, wide in bundles(p.count, scores):
            s = load_like(wide, scores, at)
            offset = load_like(wide, slopes, at) if offsets else None
            store(slopes, at, evaluate(p, name, True, s, offset))
            if values:
                store(kept, at, evaluate(p, name, False, s, offset))

    @task(_Row)
    def pair_slopes(p: Any, index: int, thread: int) -> None:
        trace(p, dtype)

    return pair_slopes


def pair_vectors(a: Item) -> None:
    """As in `weigh`, the item's points are rows of the sheet, and its range is of columns."""
    w = _line(a, "near_weights", a.point)
    for start in span(0, a.t, PLAIN_SUM):
        sums, pitch = select(start > 0, a.sums, w), select(start > 0, a.range_pitch, a.pitch)
        for t in span(start, minimum(start + PLAIN_SUM, a.t), TERMS):
            _add_run_of_vectors(a, t, sums, pitch, (t > start) | (start > PLAIN_SUM))
        for n in span(0, select(start > 0, a.count, 0)):
            move_exactly(w + n * a.pitch, sums + n * pitch, a.width)


def _add_run_of_vectors(a: Item, t: Any, sums: Any, pitch: Any, adding: Any) -> None:
    row, column = a.p.first[0] + a.point, a.p.first[1] + a.start
    length, width = minimum(a.t - t, TERMS), VECTORS * lanes(a.dtype)
    for at in span(0, a.width, width):
        source, count = _transposed(a.matrix(V, column + at, t)), minimum(a.width - at, width)
        read_rows(source, 0, length, count, a.packed + at * length, width)
    g = a.packed + length * a.range_pitch
    read_rows(a.matrix(G, row, t), 0, a.count, length, g, length)
    v = Points(a.packed, length * width, width, a.width, 8 * width)
    add_product(Points(g, length, 1, a.count), v, length, sums, pitch, adding)


def weigh(a: Item) -> None:
    row, column = a.p.first[0] + a.point, a.p.first[1] + a.start
    given, step = _given_weights(a, row, column)
    kept = pointer(a.p.scores, a.dtype) + a.g * a.scores_step + row * a.scores_pitch + column
    g, c, d = (matrix_of(a.p, which, a.g) for which in (G, C, D))
    slopes, offsets, record = a.line, a.other_line, stack(_Row.dtype.itemsize // 8, types.int64)
    fill(offsets, a.width, 0)
    with when(c.address != 0):
        read_row(*c[:2], column * c.line_stride, c.line_stride, a.width, offsets)
    with when(a.centred != 0):
        _clear_columns(a)
    total = Variable(cast(0, a.dtype))
    for n in span(0, a.count):
        with when((c.address != 0) | (d.address != 0)):
            offset = _element(d, row + n, d.address != 0, 0, slopes)
            for j in span(0, a.width, lanes(slopes)):
                store(slopes, j, load(offsets, j) + offset)
        scores, values = (_line(a, name, a.point + n) for name in ("weights", "values"))
        for j, rest in vectors(select(a.p.scores != 0, a.width, 0), scores):
            prefetch(kept + (n + 1) * a.scores_pitch, j)
            store(scores, j, load(kept, n * a.scores_pitch + j, rest))
        for at, word in enumerate((*map(address_of, (scores, slopes, values)), a.width, a.degree)):
            record[at] = word
        invoke(a.profile, record, 0, 0)
        factor = _element(g, row + n, a.t == 1, 1, slopes)
        with either(a.centred != 0) as (centred, plain):
            for branch, testing in (centred, True), (plain, False):
                with branch:
                    total.value += _weigh_row(a, n, given + n * step, step, factor, testing)
    with when(a.p.share != 0):
        a.buffer("squares")[a.number] = total.value * cast(a.p.share, a.dtype)


def _line(a: Item, name: str, row: Any) -> Any:
    return a.buffer(name) + row * a.pitch + a.start


def _element(source: Matrix, line: Any, present: Any, default: float, like: Any) -> Any:
    value = Variable(cast(default, element(like)))
    with when(present):
        value.value = read(*source[:2], line * source.line_stride, like)
    return value.value


def _transposed(source: Matrix) -> Matrix:
    return source._replace(line_stride=source.stride, stride=source.line_stride)


def _given_weights(a: Item, row: Any, column: Any) -> tuple[Any, Any]:
    """Where the item's W starts, and its pitch. With one column of V it lacks the factor G."""
    w, pitch = a.matrix(W, row, column), a.range_pitch
    native = (a.t == 0) & (w.code == CODES[a.dtype.name]) & (w.stride == 1)
    with when((a.t == 0) & ~native):
        read_rows(w, 0, a.count, a.width, a.sums, pitch)
    start, step = select(native, pointer(w.address, a.sums), a.sums), w.line_stride
    step = select(native, step, pitch)
    with when(a.mirrored != 0):
        read_rows(_transposed(a.matrix(W, column, row)), 0, a.count, a.width, a.packed, pitch)
        for n in span(0, a.count):
            for j, rest in vectors(a.width, start):
                prefetch(start, (n + 1) * step + j)
                both = load(start, n * step + j, rest) + load(a.packed, n * pitch + j)
                store(a.sums, n * pitch + j, both)
    with when(a.t == 1):
        read_rows(_transposed(a.matrix(V, column, 0)), 0, 1, a.width, a.packed, pitch)
    start, step = select(a.mirrored != 0, a.sums, start), select(a.mirrored != 0, pitch, step)
    start = select(a.t > 1, _line(a, "near_weights", a.point), select(a.t == 1, a.packed, start))
    return start, select(a.t > 1, a.pitch, select(a.t == 1, 0, step))


def _of_columns(a: Item, name: str) -> Any:
    return a.buffer(name, 1) + a.point // ROWS * a.line_pitch + a.start


def _clear_columns(a: Item) -> None:
    for name in "masses", "near_bits":
        fill(_of_columns(a, name), a.width, 0)
    for word in span(a.start // WORD, (a.start + a.width + WORD - 1) // WORD):
        fill(a.buffer("near_bits") + word * a.line_pitch + a.point, a.count, 0)


def _weigh_row(a: Item, n: Any, given: Any, step: Any, factor: Any, testing: bool) -> Any:
    """Gives the row's part of R."""
    row, dot = a.point + n, a.dot != 0
    weights, limits = _line(a, "weights", row), a.buffer("limits", 1) + a.start
    limit = a.buffer("limits")[row] if testing else None
    masses, floor = _of_columns(a, "masses"), cast(format_of(a.dtype).tiny, a.dtype)
    mass, rho = (Variable(splat(0, weights)) for _ in range(2))
    for j, rest in vectors(a.width, weights):
        prefetch(given + step, j)
        prefetch(weights + a.pitch, j)
        s, w = load(weights, j), load(given, j, rest) * factor * load(a.line, j)
        if rest is not None:
            s, w = (select(first_lanes(rest, s), z, 0) for z in (s, w))
        w = select(s < select(dot, -math.inf, floor), 0, w)
        s = minimum(largest_s(s), s)
        rho.value = fma(w, s if testing else select(dot, 1, s), rho.value)
        if testing:
            near, far = ~(s > load(limits, j) + limit) & (w != 0), Variable(w)
            with when(any_lane(near), likely=False):
                _note_near(a, n, j, near, w)
                far.value = select(near, 0, w)
            w = far.value
            mass.value += w
            store(masses, j, load(masses, j) + w)
        store(weights, j, w)
    if testing:
        a.buffer("masses")[a.start // a.range * a.line_pitch + row] = reduce_sum(mass.value)
    return reduce_sum(rho.value)


def _note_near(a: Item, n: Any, j: Any, near: Any, w: Any) -> None:
    row, column, any_near = a.point + n, a.start + j, a.buffer("any_near")
    store(_line(a, "near_weights", row), j, w)
    word = a.buffer("near_bits") + (column >> WORD.bit_length() - 1) * a.line_pitch + row
    word[0] |= mask_bits(near) << (column & WORD - 1)
    words, bit = _of_columns(a, "near_bits"), cast(1, Vector(types.int64, lanes(w))) << n
    store(words, j, load_like(bit, words, j) | select(near, bit, 0))
    # Threads may all set it, but do not fight for its cache line.
    with when(any_near[0] == 0):
        any_near[0] = 1
