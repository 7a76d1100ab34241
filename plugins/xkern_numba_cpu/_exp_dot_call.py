"""The record that describes one `exp_dot` to its kernels, and the writing of its results.

Kernels see the product of a left matrix (i, k) and a right one (j, k), times an outer one (i, j).
The planner may have exchanged i and j, so each matrix names the address that it starts from.
"""

from __future__ import annotations

import math
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import write_row
from xkern_numba_cpu._extended import MASKED, UNKNOWN, limit, split
from xkern_numba_cpu._math import LOG2E, format_of, ldexp, log
from xkern_numba_cpu._panels import Factors, Matrix, fetch, fetch_weights, is_native
from xkern_numba_cpu._pool import Parameters
from xkern_numba_cpu._simd import (
    any_lane,
    first_lanes,
    fma,
    load,
    minimum,
    pointer,
    prefetch,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._trace import Variable, cast, either, span, when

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
    signs=(float, 4),  # of the three exponents and the result
    log=int,
    zero=float,  # the exponent of a weight of 0 on the left or right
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


def matrix_of(p: Any, which: int, g: Any) -> Matrix:
    """One operand, or the result, of problem `g`."""
    slot, code, problem_stride, line_stride, stride = (p.matrices[5 * which + n] for n in range(5))
    return Matrix(p.addresses[slot] + g * problem_stride, code, line_stride, stride)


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


def finish_row(
    p: Any, g: Any, i: Any, first: Any, count: Any, sums: tuple[Any, Any], common: Any = (1, 0)
) -> Any:
    """Write `count` results of row `i` from column `first`, given their mantissas and exponents.

    `common` is a split factor of them all. Results that need the exact kernel are written as NaN.
    Returns whether there are any.
    """
    outer, result, like = factors_of(p, OUTER, g), matrix_of(p, RESULT, g), sums[0]
    x_buffer, w_buffer, out_buffer = (stack(_PIECE, like) for _ in range(3))
    sign, factor = splat(outer.sign, like), splat(p.signs[3], like) * common[0]
    in_place = is_native(result, like) & ((result.stride == 1) | (count == 1))
    flagged = Variable(cast(False, types.boolean))
    for done in span(0, count, _PIECE):
        length = minimum(count - done, _PIECE)
        index = i * result.line_stride + (first + done) * result.stride
        xs = fetch(outer.exponent, i, first + done, length, x_buffer)
        ws = fetch_weights(outer, i, first + done, length, w_buffer)
        out = select(in_place, pointer(result.address, like) + index, out_buffer)
        for j, rest in vectors(length, like):
            prefetch(xs, j + outer.exponent.line_stride)
            mantissa, exponent = (
                load(sums[0], done + j) * factor,
                load(sums[1], done + j) + common[1],
            )
            x = load(xs, j, rest) * sign
            value, unknown = Variable(x), Variable(x != x)
            with either(p.log != 0) as (logarithm, plain):
                with logarithm:
                    value.value, unknown.value = _logarithm(mantissa, exponent, x)
                with plain:
                    weight = lambda ws=ws, j=j, rest=rest: load(ws, j, rest)  # noqa: E731
                    m, n = split(x, outer.weight.address != 0, weight)
                    # Adding 0 makes a masked result +0, whatever the sign of its mantissa.
                    value.value = ldexp(mantissa * m, exponent + n) + 0
                    unknown.value = exponent + n > UNKNOWN / 2
            store(out, j, select(unknown.value, math.nan, value.value), rest)
            wanted = unknown.value if rest is None else unknown.value & first_lanes(rest, x)
            flagged.value |= any_lane(wanted)
        with when(~in_place):
            write_row(result.address, result.code, index, result.stride, length, out_buffer)
    return flagged.value
