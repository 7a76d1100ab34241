"""What the `exp_dot` kernels share: their parameters, reading factors, and finishing an output.

An operand is (address, type code, three strides), with address 0 if it is omitted. A side is an
exponent, its weight, the exponent's sign, and whether a weight of 0 is a mask. The left side has
axes (g, i, k), the right side (g, j, k), and the outer side and the result (g, i, j).
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xkern_numba_cuda._kernel import Kernel
from xkern_numba_cuda._memory import DTYPE_CODE, load, store, store_vector
from xkern_numba_cuda._numba import device
from xkern_numba_cuda._scaled import scaled_arithmetic

THREADS = 256
TILE = 64
FLAG = DTYPE_CODE["int32"]


class Side(NamedTuple):
    exponent: Any
    weight: Any
    sign: Any
    zero_masks: Any


class Areas(NamedTuple):
    """The addresses of the matrix product's scratch; 0 if there is no product."""

    flags: Any
    """For each tile, whether the product has left it to the fused kernel."""
    tops: Any
    factors: Any


class Problem(NamedTuple):
    left: Any
    right: Any
    outer: Any
    result: Any
    sign: Any
    log: Any
    g: Any
    i: Any
    j: Any
    k: Any
    segments: Any
    """Into how many ranges k is cut. With several, their sums go to scratch to be merged."""
    segment_length: Any
    scratch: Any
    areas: Any


@device
def is_pending(problem: Any, g: int, i: int, j: int) -> bool:
    """Whether an output still has to be computed."""
    if problem.areas.flags == 0:
        return True
    down, across = (problem.i + TILE - 1) // TILE, (problem.j + TILE - 1) // TILE
    tile = (g * down + i // TILE) * across + j // TILE
    return load(np.int32, problem.areas.flags, tile, FLAG) != 0


def exp_dot_kernel(work: Callable[..., None], working: str, min_blocks: int = 1) -> Kernel:
    """A kernel that calls the device function `work(problem, tuning)`.

    Its values are the operands A, U, B, V, C, W and the result; the signs of A, B, C and the sum;
    `zero_masks`; the fields of `Problem` from `log` to `segment_length`; two integers of tuning;
    the addresses of the segments' scratch and of the `Areas`.
    """
    real = np.dtype(working).type

    def body(
        a: Any,
        u: Any,
        b: Any,
        v: Any,
        c: Any,
        w: Any,
        out: Any,
        signs: Any,
        sizes: Any,
        tuning: Any,
        scratch: Any,
    ) -> None:
        zero_masks, log, g, i, j, k, segments, length = sizes
        left = Side(a, u, real(signs[0]), zero_masks != 0)
        right = Side(b, v, real(signs[1]), zero_masks != 0)
        outer = Side(c, w, real(signs[2]), True)
        sign = real(signs[3])
        parts, areas = scratch[0], Areas(scratch[1], scratch[2], scratch[3])
        work(
            Problem(left, right, outer, out, sign, log, g, i, j, k, segments, length, parts, areas),
            tuning,
        )

    return Kernel(
        body,
        "5q 5q 5q 5q 5q 5q 5q 4f 8q 2q 4q",
        threads=THREADS,
        float64=working == "float64",
        min_blocks=min_blocks,
    )


@functools.cache
def operand_access(working: str) -> SimpleNamespace:
    """The device functions for one working type."""
    real = np.dtype(working).type
    native = DTYPE_CODE[working]
    zero, one, inf = real(0), real(1), real(np.inf)
    scaled = scaled_arithmetic(working)
    from_exponent, weighted, product = scaled.from_exponent, scaled.weighted, scaled.product
    to_float, to_logarithm, vanished = scaled.to_float, scaled.to_logarithm, scaled.vanished

    @device
    def weigh(side: Any, pair: Any, weight: Any) -> Any:
        if (weight == zero) & (pair[1] != zero) & (not side.zero_masks):
            return vanished, pair[1]
        return weighted(pair, weight)

    @device
    def read(operand: Any, g: int, row: int, column: int, omitted: Any) -> Any:
        if operand[0] == 0:
            return omitted
        index = g * operand[2] + row * operand[3] + column * operand[4]
        return load(real, operand[0], index, operand[1])

    @device
    def factor(side: Any, g: int, row: int, column: int) -> Any:
        """One element of a side, as a pair."""
        pair = from_exponent(side.sign * read(side.exponent, g, row, column, zero))
        return weigh(side, pair, read(side.weight, g, row, column, one))

    @device
    def read_four(operand: Any, g: int, row: int, column: int, step: Any, count: int) -> Any:
        """Four elements, `step` = (rows, columns) apart. Those past `count` repeat the first."""
        address, code = operand[0], operand[1]
        first = g * operand[2] + row * operand[3] + column * operand[4]
        stride = step[0] * operand[3] + step[1] * operand[4]
        second = first + stride if count > 1 else first
        third = first + 2 * stride if count > 2 else first
        fourth = first + 3 * stride if count > 3 else first
        # One test of the type for all four lets their loads be in flight together.
        if code == native:
            return (
                load(real, address, first, native),
                load(real, address, second, native),
                load(real, address, third, native),
                load(real, address, fourth, native),
            )
        return (
            load(real, address, first, code),
            load(real, address, second, code),
            load(real, address, third, code),
            load(real, address, fourth, code),
        )

    @device
    def fetch_four(side: Any, g: int, row: int, column: int, step: Any, count: int) -> Any:
        """Four exponents and four weights, which `four_factors` turns into pairs."""
        exponents, weights = (zero, zero, zero, zero), (one, one, one, one)
        if side.exponent[0] != 0:
            exponents = read_four(side.exponent, g, row, column, step, count)
        if side.weight[0] != 0:
            weights = read_four(side.weight, g, row, column, step, count)
        return exponents, weights

    @device
    def four_factors(side: Any, fetched: Any) -> Any:
        x, w = fetched
        p, q = from_exponent(side.sign * x[0]), from_exponent(side.sign * x[1])
        r, s = from_exponent(side.sign * x[2]), from_exponent(side.sign * x[3])
        if side.weight[0] == 0:
            return p, q, r, s
        p, q = weigh(side, p, w[0]), weigh(side, q, w[1])
        return p, q, weigh(side, r, w[2]), weigh(side, s, w[3])

    @device
    def write(problem: Any, g: int, i: int, j: int, value: Any) -> None:
        out = problem.result
        store(out[0], g * out[2] + i * out[3] + j * out[4], out[1], value)

    @device
    def finish(problem: Any, g: int, i: int, j: int, power: Any, mantissa: Any) -> None:
        """Multiply a sum over k by the outer side and store it."""
        outer = problem.outer
        if problem.log:
            offset = outer.sign * read(outer.exponent, g, i, j, zero)
            value = to_logarithm(power, mantissa, offset)
        else:
            last = factor(outer, g, i, j)
            if abs(last[1]) < inf and (problem.left.zero_masks or abs(mantissa) != inf):
                power, mantissa = product((power, mantissa), last)
                value = to_float(power, mantissa)
            else:
                # The sum is infinite or NaN, as the signs and zeros of its terms decide.
                value, k = zero, 0
                while k < problem.k and value == value:
                    left, right = factor(problem.left, g, i, k), factor(problem.right, g, j, k)
                    term = product(product(left, right), last)[1]
                    value += term * zero if min(left[0], right[0]) == vanished else term
                    k += 1
            value *= problem.sign
        write(problem, g, i, j, value)

    @device
    def deliver(problem: Any, segment: int, g: int, i: int, j: int, pair: Any) -> None:
        """Hand over one segment's sum for one output."""
        if problem.segments == 1:
            finish(problem, g, i, j, pair[0], pair[1])
        else:
            index = ((segment * problem.g + g) * problem.i + i) * problem.j + j
            store_vector(problem.scratch, 2 * index, pair)

    return SimpleNamespace(
        factor=factor,
        fetch_four=fetch_four,
        four_factors=four_factors,
        write=write,
        finish=finish,
        deliver=deliver,
    )
