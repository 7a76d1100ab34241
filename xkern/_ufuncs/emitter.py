"""The LLVM that every Numba backend needs around a user's function.

A kernel cannot loop over arguments of different types, so the code that reads them is emitted
here. Each public method returns a typing function for the backend's `intrinsic` decorator.
Addresses are integers, strides count bytes, and indices count elements.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types

from xkern._dtypes import ITEMSIZE
from xkern._ufuncs.function import UserFunction
from xkern._ufuncs.inference import not_a_number
from xkern._ufuncs.nest import Row

Typing = Callable[..., Any]

_I16, _I32, _I64 = (ir.IntType(bits) for bits in (16, 32, 64))
_STACK_ALIGNMENT = 16


def numba_type(name: str) -> Any:
    return types.boolean if name == "bool" else getattr(types, name)


@dataclass(frozen=True)
class Emitter:
    """`decode(context, builder, raw, name, kind)` turns an element of the type `name`, as it is
    stored, into a value of the Numba type `kind`. `encode(context, builder, value, kind, name)`
    does the reverse. Half floats are stored as 16-bit integers.
    """

    decode: Callable[..., Any]
    encode: Callable[..., Any]
    address_space: int = 0

    def locate(self) -> Typing:
        """`(addresses, index, nest)`: the addresses at a position of `flattened` loops."""

        def typing(_: Any, addresses: Any, index: Any, nest: Any) -> Any:
            count = len(addresses)
            rank = len(nest) // (count + 1)

            def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
                moved, rest, words = _items(builder, args[0]), args[1], _items(builder, args[2])
                for axis in reversed(range(rank)):
                    at, rest = rest, builder.udiv(rest, words[axis]) if axis else _I64(0)
                    at = builder.sub(at, builder.mul(rest, words[axis]))
                    steps = (builder.mul(at, x) for x in words[rank + axis * count :])
                    moved = list(map(builder.add, moved, steps))
                return context.make_tuple(builder, addresses, moved)

            return addresses(addresses, types.int64, nest), generate

        return typing

    def reader(
        self, stored: Sequence[str], seen: Sequence[str], steps: Sequence[int | None], width: int
    ) -> Typing:
        """`(addresses, index, steps)`: the arguments of `width` calls, from element `index` on.

        A step that is None here is taken from the run-time `steps`. Where it is 1, all `width`
        elements come in one aligned access.
        """
        kinds = list(map(numba_type, seen))
        arguments = types.Tuple(kinds)
        result = types.UniTuple(arguments, width)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            addresses, index, given = _items(builder, args[0]), args[1], _items(builder, args[2])
            columns = []
            for at, (name, kind, step) in enumerate(zip(stored, kinds, steps, strict=True)):
                first = self._pointer(context, builder, addresses[at], name)
                if step == 1:
                    raws = _load(builder, builder.gep(first, [index]), name, width)
                else:
                    stride = given[at] if step is None else _I64(step)
                    places = (builder.add(index, _I64(lane)) for lane in range(width))
                    pointers = (builder.gep(first, [builder.mul(x, stride)]) for x in places)
                    raws = list(map(builder.load, pointers))
                columns.append([self.decode(context, builder, raw, name, kind) for raw in raws])
            calls = [context.make_tuple(builder, arguments, x) for x in zip(*columns, strict=True)]
            return context.make_tuple(builder, result, calls)

        return lambda _, addresses, index, steps: (result(addresses, types.int64, steps), generate)

    def writer(self, stored: str, width: int) -> Typing:
        """`(address, index, values)`: store a number, or an array of `width` in one access."""

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            kind, values = signature.args[2], [args[2]]
            if isinstance(kind, types.Array):
                data, kind = context.make_array(kind)(context, builder, args[2]).data, kind.dtype
                places = (builder.gep(data, [_I64(lane)]) for lane in range(width))
                values = [context.unpack_value(builder, kind, place) for place in places]
            target = builder.gep(self._pointer(context, builder, args[0], stored), [args[1]])
            raws = [self.encode(context, builder, value, kind, stored) for value in values]
            _store(builder, target, stored, raws)
            return context.get_dummy_value()

        return lambda _, address, index, values: (
            types.none(types.int64, types.int64, values),
            generate,
        )

    def converter(self, function: UserFunction, inputs: Sequence[str], output: str) -> Typing:
        """`(value)`: what `function` returned, in the type `output`."""
        kind = numba_type(output)

        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            return context.cast(builder, args[0], signature.args[0], kind)

        def typing(_: Any, value: Any) -> Any:
            if str(types.unliteral(value)) not in ITEMSIZE:
                raise function.refusal(inputs, not_a_number(value))
            if isinstance(value, types.Complex) and not isinstance(kind, types.Complex):
                raise function.refusal(inputs, f"it returns {value}; expected {output}")
            return kind(types.unliteral(value)), generate

        return typing

    def unpacker(self, dtype: str) -> Typing:
        """`(words)`: the number whose bytes begin a pair of 64-bit words."""
        kind = numba_type(dtype)

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            memory = cgutils.alloca_once_value(builder, args[0])
            pointer = builder.bitcast(memory, context.get_data_type(kind).as_pointer())
            return context.unpack_value(builder, kind, pointer)

        return lambda _, words: (kind(words), generate)

    def row_opener(self, rows: Sequence[Row]) -> Typing:
        """`(addresses, geometry, scratch)`: the arguments of one call of a gufunc.

        Outputs that are copied are read first, so that they behave like those that are not.
        """
        result = types.Tuple(list(map(_argument_type, rows)))

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            places = self._places(context, builder, rows, *args[:2])
            return context.make_tuple(builder, result, [place.open(args[2]) for place in places])

        return lambda _, addresses, geometry, scratch: (
            result(addresses, geometry, types.int64),
            generate,
        )

    def row_closer(self, rows: Sequence[Row]) -> Typing:
        """`(addresses, geometry, arguments)`: write back the outputs that were copied."""

        def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
            places = self._places(context, builder, rows, *args[:2])
            for place, argument in zip(places, _items(builder, args[2]), strict=True):
                place.close(argument)
            return context.get_dummy_value()

        return lambda _, addresses, geometry, arguments: (
            types.none(addresses, geometry, arguments),
            generate,
        )

    def _places(
        self, context: Any, builder: Any, rows: Sequence[Row], addresses: Any, geometry: Any
    ) -> Iterator[_Place]:
        words = iter(_items(builder, geometry))
        for row, address in zip(rows, _items(builder, addresses), strict=True):
            given = zip(row.shape, words, strict=False)
            shape = [word if length is None else _I64(length) for length, word in given]
            strides = [next(words) for _ in row.shape]
            yield _Place(self, context, builder, row, address, shape, strides, next(words))

    def _pointer(self, context: Any, builder: Any, address: Any, name: str) -> Any:
        half = name in ("float16", "bfloat16")
        element = _I16 if half else context.get_data_type(numba_type(name))
        return builder.inttoptr(address, element.as_pointer(self.address_space))


@dataclass
class _Place:
    """One argument of one call of a gufunc, in memory."""

    emitter: Emitter
    context: Any
    builder: Any
    row: Row
    address: Any
    shape: list[Any]
    strides: list[Any]
    scratch_offset: Any

    def open(self, scratch: Any) -> Any:
        context, builder, row = self.context, self.builder, self.row
        kind = numba_type(row.seen)
        element = context.get_data_type(kind)
        if row.width:
            count = math.prod(length or 1 for length in row.shape)
            room = cgutils.alloca_once(builder, ir.ArrayType(element, count))
            room.align = _STACK_ALIGNMENT
            data = builder.bitcast(room, element.as_pointer())
        else:
            start = builder.add(scratch, self.scratch_offset) if row.in_scratch else self.address
            data = self.emitter._pointer(context, builder, start, row.seen)
            if self.emitter.address_space:
                data = builder.addrspacecast(data, element.as_pointer())
        for source, index in self._copies():
            for lane, raw in enumerate(_load(builder, source, row.stored, row.width or 1)):
                value = self.emitter.decode(context, builder, raw, row.stored, kind)
                context.pack_value(builder, kind, value, self._element(data, index, lane))
        return context.unpack_value(builder, kind, data) if row.scalar else self._array(data)

    def close(self, argument: Any) -> None:
        context, builder, row = self.context, self.builder, self.row
        if not row.output:
            return
        kind = numba_type(row.seen)
        data = context.make_array(_argument_type(row))(context, builder, argument).data
        for target, index in self._copies():
            places = [self._element(data, index, lane) for lane in range(row.width or 1)]
            values = [context.unpack_value(builder, kind, place) for place in places]
            raws = [self.emitter.encode(context, builder, x, kind, row.stored) for x in values]
            _store(builder, target, row.stored, raws)

    def _element(self, data: Any, index: Any, lane: int) -> Any:
        return self.builder.gep(data, [self.builder.add(index, _I64(lane))])

    def _copies(self) -> Iterator[tuple[Any, Any]]:
        """For each access of a copied row: its pointer, and its index in the copy."""
        builder, row = self.builder, self.row
        if row.width:
            for index in range(0, math.prod(length or 1 for length in row.shape), row.width):
                rest, at = index, list[Any]()
                for length in reversed(row.shape):
                    rest, last = divmod(rest, length or 1)
                    at.insert(0, _I64(last))
                yield self._stored(at), _I64(index)
        elif row.in_scratch:
            with contextlib.ExitStack() as stack:
                at = [stack.enter_context(cgutils.for_range(builder, n)).index for n in self.shape]
                yield self._stored(at), self._dot(at, self._dense_strides(1))

    def _stored(self, at: Sequence[Any]) -> Any:
        row = self.row
        strides = self._dense_strides(ITEMSIZE[row.stored]) if row.contiguous else self.strides
        address = self.builder.add(self.address, self._dot(at, strides))
        return self.emitter._pointer(self.context, self.builder, address, row.stored)

    def _dot(self, at: Sequence[Any], strides: Sequence[Any]) -> Any:
        total = _I64(0)
        for index, stride in zip(at, strides, strict=True):
            total = self.builder.add(total, self.builder.mul(index, stride))
        return total

    def _dense_strides(self, itemsize: int) -> list[Any]:
        strides = [_I64(itemsize)]
        for length in reversed(self.shape):
            strides.insert(0, self.builder.mul(strides[0], length))
        return strides[1:]

    def _array(self, data: Any) -> Any:
        kind, size = _argument_type(self.row), ITEMSIZE[self.row.seen]
        strides = self._dense_strides(size) if kind.layout == "C" else self.strides
        array = self.context.make_array(kind)(self.context, self.builder)
        self.context.populate_array(
            array,
            data=data,
            shape=self.shape or [_I64(1)],
            strides=strides or [_I64(size)],
            itemsize=_I64(size),
            meminfo=None,
        )
        return array._getvalue()


def _argument_type(row: Row) -> Any:
    if row.scalar:
        return numba_type(row.seen)
    layout = "C" if row.contiguous or row.width or row.in_scratch else "A"
    return types.Array(numba_type(row.seen), len(row.shape) or 1, layout, readonly=not row.output)


def _items(builder: Any, values: Any) -> list[Any]:
    return [builder.extract_value(values, at) for at in range(len(values.type.elements))]


def _vector_pointer(builder: Any, pointer: Any, width: int) -> Any:
    vector = ir.VectorType(pointer.type.pointee, width)
    return builder.bitcast(pointer, vector.as_pointer(pointer.type.addrspace))


def _load(builder: Any, pointer: Any, name: str, width: int) -> list[Any]:
    if width == 1:
        return [builder.load(pointer)]
    vector = builder.load(_vector_pointer(builder, pointer, width), align=width * ITEMSIZE[name])
    return [builder.extract_element(vector, _I32(lane)) for lane in range(width)]


def _store(builder: Any, pointer: Any, name: str, raws: Sequence[Any]) -> None:
    if len(raws) == 1:
        builder.store(raws[0], pointer)
        return
    vector = ir.Constant(ir.VectorType(raws[0].type, len(raws)), None)
    for lane, raw in enumerate(raws):
        vector = builder.insert_element(vector, raw, _I32(lane))
    target = _vector_pointer(builder, pointer, len(raws))
    builder.store(vector, target, align=len(raws) * ITEMSIZE[name])
