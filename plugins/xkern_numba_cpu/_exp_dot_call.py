"""The record that describes one `exp_dot` to its kernels, and the writing of its results.

Kernels see the product of a left matrix (i, k) and a right one (j, k), times an outer one (i, j).
The planner may have exchanged i and j, so each matrix names the address that it starts from.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import write_row
from xkern_numba_cpu._extended import MASKED, UNKNOWN, limit, split
from xkern_numba_cpu._math import LOG2E, exp_split, format_of, ldexp, ldexp_moderate, log
from xkern_numba_cpu._panels import Factors, Matrix, fetch, fetch_weights, is_native, matrix_of
from xkern_numba_cpu._simd import (
    all_lanes,
    any_lane,
    bundles,
    first_lanes,
    fma,
    lanes,
    load,
    load_like,
    minimum,
    pointer,
    prefetch,
    prefetch_bundle,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Parameters
from xkern_numba_cpu._trace import Variable, cast, either, element, outlined, span, when

LEFT, RIGHT, OUTER, RESULT = 0, 1, 2, 6
_PIECE = 256

Call = Parameters(
    addresses=(int, 7),
    scratch=int,  # 0 to use the stack
    first_item=int,
    last_item=int,  # exclusive; an item is one segment along k of one tile
    # For the three exponents, the three weights and the result: the index in `addresses`, the
    # type's code, the stride along g in bytes, and the strides of `Matrix`.
    matrices=(int, (7, 5)),
    problem_strides=(int, 7),  # those along g again, in elements
    signs=(float, 4),  # of the three exponents and the result
    log=int,
    zero=float,  # the exponent of a weight of 0 on the left or right
    row_by_row=int,  # whether tiles have one row, and try `_exp_dot_direct`
    g=int,
    i=int,
    j=int,
    k=int,
    items_per_task=int,
    segments=int,
    segment=int,  # its length
    chunk=int,  # the length along k that is packed at once
    row_tiles=int,
    column_tiles=int,
    row_unit=int,  # tiles start at multiples of these
    column_unit=int,
    rows=int,  # the most in a tile, rounded up to the unit
    pitch=int,  # likewise for columns
    # Offsets in elements. Scratch is the stored partial sums, then an area for each worker, which
    # holds its sums, its left factors and its right factors.
    workers_at=int,
    worker_size=int,
    left_at=int,
    right_at=int,
)


def along_problems(p: Any, which: int, line: Any, step: Any) -> Matrix:
    """One element of an operand, or of the result, in every problem: line 1 of this matrix."""
    own = matrix_of(p, which, 0)
    offset = line * own.line_stride + step * own.stride
    return Matrix(own.address, own.code, offset, p.problem_strides[which])


def factors_of(p: Any, which: int, g: Any) -> Factors:
    """The `LEFT`, `RIGHT` or `OUTER` factors of problem `g`."""
    zero = cast(MASKED, types.float64) if which == OUTER else p.zero
    return Factors(matrix_of(p, which, g), matrix_of(p, which + 3, g), p.signs[which], zero)


def _logarithm(mantissa: Any, exponent: Any, x: Any) -> tuple[Any, Any]:
    head, tail = format_of(x).ln2
    value = fma(exponent, head, x) + fma(exponent, tail, log(mantissa))
    zero = (exponent < MASKED / 2) | (x == -math.inf)
    inexact = (exponent > UNKNOWN / 2) | (exponent < -2.5 * LOG2E * limit(x))
    return select(zero, -math.inf, value), inexact & ~zero


class _Piece(NamedTuple):
    """Neighbouring results: pointers to their sums, their outer exponents, and where they go."""

    mantissas: Any
    exponents: Any
    xs: Any
    out: Any
    length: Any


@outlined
def _finish_usual(piece: _Piece, sign: Any, common: Any, ahead: Any, done: Any) -> None:
    """The plain form without outer weights. It may not be `done`."""
    sign, factor, shift = (cast(x, element(piece.out)) for x in (sign, *common))

    def finish(j: Any, like: Any, rest: Any = None) -> None:
        x = load_like(like, piece.xs, j, rest) * sign
        m, n = exp_split(x)
        n += load_like(like, piece.exponents, j, rest) + shift
        with when(~all_lanes((abs(x) <= limit(x)) & (n <= format_of(x).bias)), likely=False):
            done[0] = 0
        mantissa = load_like(like, piece.mantissas, j) * factor * m
        store(piece.out, j, ldexp_moderate(mantissa, n) + 0, rest)

    whole, done[0] = piece.length & -lanes(piece.out), 1
    for j, zeros in bundles(whole, piece.out):
        prefetch_bundle(piece.xs, j + ahead, zeros)
        finish(j, zeros)
    with when(whole < piece.length):
        finish(whole, piece.out, piece.length - whole)


def _finish_any(p: Any, piece: _Piece, outer: Factors, ws: Any, common: Any) -> Any:
    sign, factor = (splat(x, piece.out) for x in (outer.sign, common[0]))
    flagged = Variable(cast(False, types.boolean))
    for j, rest in vectors(piece.length, piece.out):
        prefetch(piece.xs, j + outer.exponent.line_stride)
        mantissa, exponent = load(piece.mantissas, j) * factor, load(piece.exponents, j) + common[1]
        x = load(piece.xs, j, rest) * sign
        value, unknown = Variable(x), Variable(x != x)
        with either(p.log != 0) as (logarithm, plain):
            with logarithm:
                value.value, unknown.value = _logarithm(mantissa, exponent, x)
            with plain:
                m, n = split(x, outer.weight.address != 0, functools.partial(load, ws, j, rest))
                # Adding 0 makes a masked result +0, whatever the sign of its mantissa.
                value.value = ldexp(mantissa * m, exponent + n) + 0
                unknown.value = exponent + n > UNKNOWN / 2
        store(piece.out, j, select(unknown.value, math.nan, value.value), rest)
        wanted = unknown.value if rest is None else unknown.value & first_lanes(rest, x)
        flagged.value |= any_lane(wanted)
    return flagged.value


def finish_line(
    p: Any,
    outer: Factors,
    result: Matrix,
    line: Any,
    first: Any,
    count: Any,
    sums: tuple[Any, Any],
    common: Any = (1, 0),
) -> Any:
    """Write `count` results of a line from `first` on, given their mantissas and exponents.

    `common` is a split factor of them all. Results that need the exact kernel are written as NaN.
    Returns whether there are any.
    """
    like, finished = sums[0], stack(1, types.int64)
    x_buffer, w_buffer, out_buffer = (stack(_PIECE, like) for _ in range(3))
    common = tuple(cast(x, element(like)) for x in (p.signs[3] * common[0], common[1]))
    in_place = is_native(result, like) & ((result.stride == 1) | (count == 1))
    flagged = Variable(cast(False, types.boolean))
    for done in span(0, count, _PIECE):
        length = minimum(count - done, _PIECE)
        index = line * result.line_stride + (first + done) * result.stride
        xs = fetch(outer.exponent, line, first + done, length, x_buffer)
        out = select(in_place, pointer(result.address, like) + index, out_buffer)
        piece, finished[0] = _Piece(sums[0] + done, sums[1] + done, xs, out, length), 0
        with when((p.log == 0) & (outer.weight.address == 0) & (length > lanes(like))):
            ahead = select(p.i > 1, outer.exponent.line_stride, _PIECE)
            _finish_usual(piece, outer.sign, common, ahead, finished)
        with when(finished[0] == 0):
            ws = fetch_weights(outer, line, first + done, length, w_buffer)
            flagged.value |= _finish_any(p, piece, outer, ws, common)
        with when(~in_place):
            write_row(result.address, result.code, index, result.stride, length, out_buffer)
    return flagged.value


def finish_row(p: Any, g: Any, i: Any, *rest: Any) -> Any:
    """`finish_line` for row `i` of problem `g`."""
    return finish_line(p, factors_of(p, OUTER, g), matrix_of(p, RESULT, g), i, *rest)
