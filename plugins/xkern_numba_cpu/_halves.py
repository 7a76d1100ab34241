"""Traced conversions and products of float16 and bfloat16 numbers, which are held as uint16."""

from __future__ import annotations

from typing import Any

from llvmlite import ir
from numba.core import types

from xkern_numba_cpu._simd import (
    F16C,
    convert,
    fma,
    halves,
    lanes,
    maximum,
    minimum,
    reinterpret,
    select,
)
from xkern_numba_cpu._trace import Value, Vector, builder, call, element, llvm_type, reshaped

HALVES = {"float16": (10, 15), "bfloat16": (7, 127)}
"""The stored digits of each type, and the bias of its exponent."""


def _as_float16(x: Any) -> Any:
    """LLVM's type with the lanes of `x`. Without F16C, converting it would call a library."""
    return (
        ir.VectorType(ir.HalfType(), x.type.lanes) if isinstance(x.type, Vector) else ir.HalfType()
    )


def widened(x: Any, name: str) -> Any:
    """The float32 with the value of the bits `x`."""
    if name == "bfloat16":
        return reinterpret(convert(x, types.uint32) << 16, types.float32)
    if F16C:
        b, kind = builder(), reshaped(x.type, types.float32)
        return Value(kind, b.fpext(b.bitcast(x.ir, _as_float16(x)), llvm_type(kind)))
    bits = convert(x, types.int32)
    size = bits & 0x7FFF
    normal = (size << 13) + (112 << 23)
    normal = select(size >= 0x7C00, normal | 0xFF << 23, normal)
    subnormal = reinterpret(convert(size, types.float32) * 2.0**-24, types.int32)
    return reinterpret(select(size < 0x400, subnormal, normal) | bits >> 15 << 31, types.float32)


def narrowed(x: Any, name: str) -> Any:
    """The bits of the half nearest to `x`, ties to even, in an integer of 16 bits or more."""
    if element(x) == types.float32 and name == "bfloat16":
        bits = reinterpret(x, types.uint32)
        return select(x != x, bits | 1 << 22, bits + 0x7FFF + (bits >> 16 & 1)) >> 16
    if element(x) == types.float32 and F16C:
        b, kind = builder(), reshaped(x.type, types.uint16)
        return Value(kind, b.bitcast(b.fptrunc(x.ir, _as_float16(x)), llvm_type(kind)))
    # Adding a power of two whose last place is the result's rounds, and leaves the digits low.
    digits, bias = HALVES[name]
    x = convert(x, types.float64)
    size = reinterpret(abs(x), types.int64)
    exponent = minimum(maximum(size >> 52, 1024 - bias), 1024 + bias)
    rounder = (exponent + (52 - digits)) << 52
    significand = reinterpret(abs(x) + reinterpret(rounder, x), types.int64) - rounder
    infinity = (2 * bias + 1) << digits
    bits = minimum(((exponent - (1024 - bias)) << digits) + significand, infinity)
    bits = select(x != x, infinity | 1 << (digits - 1), bits)
    return bits | reinterpret(x, types.int64) >> 48 & 0x8000


def add_pairs(x: Any, y: Any, total: Any, slowly: bool = False) -> Any:
    """Add the products of the upper and then of the lower bfloat16 in each 32 bits of the vectors.

    It needs `BFLOAT16_PAIRS`, and takes subnormal numbers for zero, among the sums too. `slowly`,
    they count, and all others give the same bits.
    """
    words = Vector(types.uint32, lanes(total))
    x, y = (Value(words, builder().bitcast(z.ir, llvm_type(words))) for z in (x, y))
    if not slowly:
        return call("llvm.x86.avx512bf16.dpbf16ps.512", total.type, total, x, y)
    for left, right in (x & 0xFFFF0000, y & 0xFFFF0000), (x << 16, y << 16):
        total = fma(reinterpret(left, total), reinterpret(right, total), total)
    return total


def multiply_add(x: Any, y: Any, total: Any, slowly: bool) -> Any:
    """`fma` for floats, and `add_pairs` for others."""
    return fma(x, y, total) if x.type == total.type else add_pairs(x, y, total, slowly)


def narrowed_normal(*parts: Any) -> Any:
    """`narrowed` to bfloat16 for one or two vectors. It needs `BFLOAT16_PAIRS`, and flushes."""
    kind = Vector(types.uint16, 2 * lanes(parts[0]))
    both = call("llvm.x86.avx512bf16.cvtne2ps2bf16.512", kind, parts[-1], parts[0])
    return both if len(parts) == 2 else halves(both)[0]


def rank(x: Any) -> Any:
    """Orders bfloat16 numbers by size, with zero last. The upper byte is at most the exponent."""
    return x + x - 1


def may_flush(x_rank: Any, y_rank: Any) -> Any:
    """Whether `add_pairs` may meet a subnormal number, given the least `rank` of each side.

    If not, each product is a multiple of the smallest normal number, and so is each sum.
    """
    x, y, (digits, bias) = x_rank >> 8, y_rank >> 8, HALVES["bfloat16"]
    return (minimum(x, y) == 0) | (x + y < 2 * (bias + digits) + 1 - bias)
