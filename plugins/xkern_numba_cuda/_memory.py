"""Reading and writing device memory by address, index and type code.

`load(kind, address, index, code)` reads element `index` of an array whose type has that code,
as the NumPy scalar type `kind`. `store(address, index, code, value)` rounds once and writes.
A code that is a constant of the kernel costs nothing. One that is an argument may name any real
type, and costs a uniform branch. `load_vector(kind, count, address, index)` and
`store_vector(address, index, values)` move a tuple of elements, unconverted, in one access of at
most 16 bytes, which must be aligned to its size.
"""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir

from xkern.plugin import ITEMSIZE
from xkern_numba_cuda._numba import intrinsic, types

_NAMES = tuple(ITEMSIZE)
DTYPE_CODE = {name: code for code, name in enumerate(_NAMES)}

_REALS = tuple(name for name in _NAMES if not name.startswith("complex"))
_HALVES = ("float16", "bfloat16")
GLOBAL = 1
_I8, _I16, _I32, _I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
_F32, _F64 = ir.FloatType(), ir.DoubleType()


def _host_view(address: int, index: int, dtype: Any, count: int = 1) -> np.ndarray:
    size = np.dtype(dtype).itemsize
    start = int(address) + int(index) * size
    if count > 1 and start % (size * count):
        raise ValueError("misaligned vector access")
    return np.frombuffer((ctypes.c_char * (size * count)).from_address(start), dtype)


def host_load(kind: Any, address: int, index: int, code: int) -> Any:
    if _NAMES[code] == "bfloat16":
        bits = _host_view(address, index, np.uint16).astype(np.uint32) << 16
        return bits.view(np.float32).astype(kind)[0]
    return _host_view(address, index, _NAMES[code]).astype(kind)[0]


def host_store(address: int, index: int, code: int, value: Any) -> None:
    if _NAMES[code] == "bfloat16":
        spacing = np.ldexp(1.0, max(np.frexp(np.float64(value))[1], -125) - 8)
        rounded = np.float32(np.rint(np.float64(value) / spacing) * spacing)
        _host_view(address, index, np.uint16)[0] = rounded.view(np.uint32) >> 16
    else:
        _host_view(address, index, _NAMES[code])[:] = np.asarray(value).astype(_NAMES[code])


def _host_load_vector(kind: Any, count: int, address: int, index: int) -> tuple[Any, ...]:
    return tuple(_host_view(address, index, kind, count))


def _host_store_vector(address: int, index: int, values: tuple[Any, ...]) -> None:
    _host_view(address, index, type(values[0]), len(values))[:] = values


def ptx(builder: Any, result: Any, text: str, constraints: str, *operands: Any) -> Any:
    """Emit PTX that has no side effects."""
    signature = ir.FunctionType(result, [operand.type for operand in operands])
    return builder.call(ir.InlineAsm(signature, text, constraints), operands)


def _numba_type(name: str) -> Any:
    return types.boolean if name == "bool" else getattr(types, name)


def _pointer(builder: Any, element: Any, address: Any, index: Any) -> Any:
    return builder.gep(builder.inttoptr(address, element.as_pointer(GLOBAL)), [index])


def _stored_type(context: Any, name: str) -> Any:
    return _I16 if name in _HALVES else context.get_data_type(_numba_type(name))


def decode(context: Any, builder: Any, raw: Any, name: str, kind: Any) -> Any:
    """Emit the conversion of an element as it is stored to the Numba type `kind`."""
    if name == "float16":
        value, source = ptx(builder, _F32, "cvt.f32.f16 $0, $1;", "=f,h", raw), types.float32
    elif name == "bfloat16":
        bits = builder.shl(builder.zext(raw, _I32), _I32(16))
        value, source = builder.bitcast(bits, _F32), types.float32
    elif name == "bool":
        value, source = builder.icmp_unsigned("!=", raw, _I8(0)), types.boolean
    else:
        value, source = raw, _numba_type(name)
    return context.cast(builder, value, source, kind)


def _bfloat16_bits(builder: Any, value: Any) -> Any:
    if value.type == _F64:
        # Rounding to odd first keeps the second rounding from being a double one.
        single = ptx(builder, _F32, "cvt.rz.f32.f64 $0, $1;", "=f,d", value)
        exact = builder.bitcast(ptx(builder, _F64, "cvt.f64.f32 $0, $1;", "=d,f", single), _I64)
        inexact = builder.icmp_unsigned("!=", exact, builder.bitcast(value, _I64))
        bits = builder.or_(builder.bitcast(single, _I32), builder.zext(inexact, _I32))
    else:
        single, bits = value, builder.bitcast(value, _I32)
    odd = builder.and_(builder.lshr(bits, _I32(16)), _I32(1))
    rounded = builder.lshr(builder.add(bits, builder.add(odd, _I32(0x7FFF))), _I32(16))
    is_nan = builder.fcmp_unordered("uno", single, single)
    return builder.select(is_nan, _I16(0x7FC0), builder.trunc(rounded, _I16))


def encode(context: Any, builder: Any, value: Any, kind: Any, name: str) -> Any:
    """Emit the conversion of a value of the Numba type `kind` to an element as it is stored."""
    if name not in _HALVES:
        value = context.cast(builder, value, kind, _numba_type(name))
        return builder.zext(value, _I8) if name == "bool" else value
    if kind != types.float32:
        value = context.cast(builder, value, kind, types.float64)
    if name == "bfloat16":
        return _bfloat16_bits(builder, value)
    if kind == types.float32:
        return ptx(builder, _I16, "cvt.rn.f16.f32 $0, $1;", "=h,f", value)
    return ptx(builder, _I16, "cvt.rn.f16.f64 $0, $1;", "=h,d", value)


def _by_code(
    builder: Any, code_type: Any, kind: Any, signature: Any, operands: Any, emit: Callable[..., Any]
) -> Any:
    """Emit `emit(builder, name, *operands)` for the type whose code is the first operand.

    For a code known only at run time, `kind` itself is handled in line, and all other types by
    one shared function, which keeps unrolled loops small.
    """
    code, *rest = operands
    if isinstance(code_type, types.IntegerLiteral):
        return emit(builder, _NAMES[code_type.literal_value], *rest)
    native = str(kind)
    label = f"xkern_{emit.__name__}_{native}"
    shared = builder.module.globals.get(label)
    if shared is None:
        shared = ir.Function(builder.module, signature, label)
        shared.linkage = "linkonce_odr"
        shared.attributes.add("noinline")
        entry = ir.IRBuilder(shared.append_basic_block())
        cases = [shared.append_basic_block() for _ in _REALS]
        switch = entry.switch(shared.args[0], cases[0])
        for name, case in zip(_REALS, cases, strict=True):
            switch.add_case(_I64(DTYPE_CODE[name]), case)
            inner = ir.IRBuilder(case)
            inner.ret(emit(inner, name, *shared.args[1:]))
    with builder.if_else(builder.icmp_signed("==", code, _I64(DTYPE_CODE[native]))) as (
        same,
        other,
    ):
        with same:
            direct = emit(builder, native, *rest), builder.block
        with other:
            converted = builder.call(shared, operands), builder.block
    result = builder.phi(signature.return_type)
    result.add_incoming(*direct)
    result.add_incoming(*converted)
    return result


def _code_type(code: Any) -> Any:
    return code if isinstance(code, types.IntegerLiteral) else types.int64


@intrinsic(host_load)
def load(typing: Any, kind: Any, address: Any, index: Any, code: Any) -> Any:
    scalar = kind.instance_type

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def read(builder: Any, name: str, address: Any, index: Any) -> Any:
            raw = builder.load(_pointer(builder, _stored_type(context, name), address, index))
            return decode(context, builder, raw, name, scalar)

        signature = ir.FunctionType(context.get_value_type(scalar), [_I64] * 3)
        return _by_code(builder, code, scalar, signature, (args[3], args[1], args[2]), read)

    return scalar(kind, types.int64, types.int64, _code_type(code)), generate


@intrinsic(host_store)
def store(typing: Any, address: Any, index: Any, code: Any, value: Any) -> Any:
    scalar = types.unliteral(value)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        def write(builder: Any, name: str, address: Any, index: Any, value: Any) -> Any:
            raw = encode(context, builder, value, scalar, name)
            builder.store(raw, _pointer(builder, raw.type, address, index))
            return _I32(0)

        signature = ir.FunctionType(_I32, [_I64, _I64, _I64, args[3].type])
        _by_code(builder, code, scalar, signature, (args[2], args[0], args[1], args[3]), write)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, _code_type(code), scalar), generate


def _to_vector(builder: Any, values: Any) -> Any:
    vector = ir.Constant(ir.VectorType(values.type.element, values.type.count), None)
    for lane in range(values.type.count):
        vector = builder.insert_element(vector, builder.extract_value(values, lane), _I32(lane))
    return vector


def _vector_pointer(builder: Any, element: Any, count: int, address: Any, index: Any) -> Any:
    first = _pointer(builder, element, address, index)
    return builder.bitcast(first, ir.VectorType(element, count).as_pointer(GLOBAL))


@intrinsic(_host_load_vector)
def load_vector(typing: Any, kind: Any, count: Any, address: Any, index: Any) -> Any:
    if not isinstance(count, types.IntegerLiteral):
        return None
    scalar, length = kind.instance_type, count.literal_value
    result = types.UniTuple(scalar, length)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = _vector_pointer(builder, context.get_data_type(scalar), length, *args[2:])
        vector = builder.load(pointer, align=length * scalar.bitwidth // 8)
        lanes = [builder.extract_element(vector, _I32(lane)) for lane in range(length)]
        return context.make_tuple(builder, result, lanes)

    return result(kind, count, types.int64, types.int64), generate


@intrinsic(_host_store_vector)
def store_vector(typing: Any, address: Any, index: Any, values: Any) -> Any:
    if not isinstance(values, types.UniTuple):
        return None

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        element = context.get_data_type(values.dtype)
        vector = _to_vector(builder, args[2])
        pointer = _vector_pointer(builder, element, values.count, *args[:2])
        builder.store(vector, pointer, align=values.count * values.dtype.bitwidth // 8)
        return context.get_dummy_value()

    return types.none(types.int64, types.int64, values), generate


def _four_pointer(context: Any, builder: Any, array_type: Any, array: Any, index: Any) -> Any:
    data = context.make_array(array_type)(context, builder, array).data
    four = ir.VectorType(context.get_data_type(array_type.dtype), 4)
    return builder.bitcast(builder.gep(data, [index]), four.as_pointer())


@intrinsic(lambda array, index: tuple(array[index + lane] for lane in range(4)))
def get_four(typing: Any, array: Any, index: Any) -> Any:
    """`array[index : index + 4]` of a shared array, as a tuple. It must be aligned to 16 bytes."""
    result = types.UniTuple(array.dtype, 4)

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        vector = builder.load(_four_pointer(context, builder, array, *args), align=16)
        lanes = [builder.extract_element(vector, _I32(lane)) for lane in range(4)]
        return context.make_tuple(builder, result, lanes)

    return result(array, types.int64), generate


@intrinsic(lambda array, index, values: np.put(array, range(index, index + 4), values))
def set_four(typing: Any, array: Any, index: Any, values: Any) -> Any:
    """The store that matches `get_four`."""

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        pointer = _four_pointer(context, builder, array, *args[:2])
        builder.store(_to_vector(builder, args[2]), pointer, align=16)
        return context.get_dummy_value()

    return types.none(array, types.int64, types.UniTuple(array.dtype, 4)), generate
