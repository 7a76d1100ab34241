"""Single instructions that Numba does not offer, or that its simulator lacks.

Each keeps the type of its arguments, so float32 stays float32.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from fractions import Fraction
from typing import Any

import numpy as np
from llvmlite import ir

from xkern_numba_cuda._memory import ptx
from xkern_numba_cuda._numba import intrinsic, types

WARP = 32

_I32 = ir.IntType(32)
_SIMULATED_PATIENCE = 60.0


def _call(builder: Any, name: str, result: Any, *operands: Any) -> Any:
    function = builder.module.globals.get(name) or ir.Function(
        builder.module, ir.FunctionType(result, [operand.type for operand in operands]), name
    )
    return builder.call(function, operands)


def _libdevice(name: str, kind: Any, arity: int) -> Any:
    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        suffix = "f" if kind == types.float32 else ""
        return _call(builder, f"__nv_{name}{suffix}", args[0].type, *args)

    return (kind(*[kind] * arity), generate) if isinstance(kind, types.Float) else None


def _host_exp2(x: Any) -> Any:
    value = np.exp2(x)
    return np.float32(0) if isinstance(x, np.float32) and x < -126 else value


@intrinsic(_host_exp2)
def exp2(typing: Any, x: Any) -> Any:
    """2^x. In float32 it is one instruction, good to 2 ulp, and flushes subnormal results."""
    if x != types.float32:
        return _libdevice("exp2", x, 1)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return ptx(builder, args[0].type, "ex2.approx.ftz.f32 $0, $1;", "=f,f", *args)

    return x(x), generate


def _host_fma(x: Any, y: Any, z: Any) -> Any:
    if isinstance(x, np.float32):
        return np.float32(float(x) * float(y) + float(z))
    if not np.isfinite(x * y + z):
        return x * y + z
    return np.float64(Fraction(x) * Fraction(y) + Fraction(z))


@intrinsic(_host_fma)
def fma(typing: Any, x: Any, y: Any, z: Any) -> Any:
    """x·y + z, rounded once."""
    return _libdevice("fma", x, 3) if x == y == z else None


@intrinsic(np.fmax)
def fmax(typing: Any, x: Any, y: Any) -> Any:
    """The larger value, ignoring a NaN."""
    return _libdevice("fmax", x, 2) if x == y else None


@intrinsic(np.fmin)
def fmin(typing: Any, x: Any, y: Any) -> Any:
    """The smaller value, ignoring a NaN."""
    return _libdevice("fmin", x, 2) if x == y else None


@intrinsic(np.rint)
def rint(typing: Any, x: Any) -> Any:
    """The nearest whole number, as a float."""
    return _libdevice("rint", x, 1)


@intrinsic(np.log)
def log(typing: Any, x: Any) -> Any:
    """The natural logarithm. Unlike `math.log`, it does not raise in the simulator."""
    return _libdevice("log", x, 1)


@intrinsic(np.log1p)
def log1p(typing: Any, x: Any) -> Any:
    """log(1 + x), accurate for small x."""
    return _libdevice("log1p", x, 1)


@intrinsic(np.multiply)
def rounded_product(typing: Any, x: Any, y: Any) -> Any:
    """x·y, never fused with a sum that follows."""
    text, registers = ("f32", "=f,f,f") if x == types.float32 else ("f64", "=d,d,d")

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        return ptx(builder, args[0].type, f"mul.rn.{text} $0, $1, $2;", registers, *args)

    return (x(x, x), generate) if x == y else None


@intrinsic(lambda x, n: np.ldexp(x, int(n)))
def ldexp(typing: Any, x: Any, n: Any) -> Any:
    """x·2^n. Unlike `math.ldexp`, it does not raise in the simulator."""
    return x(x, types.int32), _libdevice("ldexp", x, 2)[1]


def _host_shuffle(source: Callable[[int, int], int]) -> Callable[[Any, int], Any]:
    def exchange(value: Any, operand: int) -> Any:
        thread: Any = threading.current_thread()
        warp, lane = divmod(thread.thread_id, WARP)
        warps = vars(thread._manager).setdefault("warps", {})
        barrier, values = warps.setdefault(warp, (threading.Barrier(WARP), [None] * WARP))
        values[lane] = value
        barrier.wait(_SIMULATED_PATIENCE)
        other = source(lane, operand)
        result = values[other] if 0 <= other < WARP else value
        barrier.wait(_SIMULATED_PATIENCE)
        return result

    return exchange


def _shuffle(mode: str, source: Callable[[int, int], int]) -> Any:
    """`f(value, n)` for a number of any type. All 32 lanes of the warp must call it."""
    text = f"shfl.sync.{mode}.b32 $0, $1, $2, {0 if mode == 'up' else WARP - 1}, 0xffffffff;"

    def shuffle(typing: Any, value: Any, operand: Any) -> Any:
        kind = types.unliteral(value)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            instruction = ir.InlineAsm(ir.FunctionType(_I32, [_I32, _I32]), text, "=r,r,r", True)

            def move(part: Any) -> Any:
                if isinstance(part.type, ir.LiteralStructType):
                    for field in range(len(part.type)):
                        moved = move(builder.extract_value(part, field))
                        part = builder.insert_value(part, moved, field)
                    return part
                width = {"float": 32, "double": 64}.get(str(part.type)) or part.type.width
                bits = builder.bitcast(part, ir.IntType(width))
                if width <= 32:
                    word = builder.zext(bits, _I32)
                    word = builder.call(instruction, [word, args[1]], attrs=("convergent",))
                    return builder.bitcast(builder.trunc(word, bits.type), part.type)
                low = move(builder.trunc(bits, _I32))
                high = move(builder.trunc(builder.lshr(bits, bits.type(32)), _I32))
                high = builder.shl(builder.zext(high, bits.type), bits.type(32))
                return builder.bitcast(builder.or_(high, builder.zext(low, bits.type)), part.type)

            return move(args[0])

        return kind(kind, types.int32), generate

    return intrinsic(_host_shuffle(source))(shuffle)


shuffle = _shuffle("idx", lambda lane, source: source % WARP)
shuffle_xor = _shuffle("bfly", lambda lane, mask: lane ^ mask)
shuffle_up = _shuffle("up", lambda lane, delta: lane - delta)
