"""Runs work of a few microseconds, for which Python's share of a call matters.

The plan's `run` is a native function, which fills in a record and runs the tasks.
For NumPy, a second one is the whole of a known call: it also compares the operands' headers with
those that were planned for, and allocates the results.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import struct
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, box, models, register_model, unbox

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._pool import Task, invoke
from xkern_numba_cpu._simd import address_of, minimum, pointer, stack
from xkern_numba_cpu._trace import Value, Variable, builder, call, cast, either, span, traced, when

_WORD = 8
_MOST_WORDS = 256
"""Of a record."""

# Words of an object. Its type ends Python's header, and NumPy's ABI fixes the rest for an array.
_TYPE, _DATA, _RANK, _SHAPE, _STRIDES, _, _DTYPE = (
    object.__basicsize__ // _WORD + n for n in range(-1, 6)
)
_SIZE, _ITEMS = _TYPE + 1, tuple.__basicsize__ // _WORD
"""Of a tuple."""
_PY_EQ = 2
_PYARRAY_EMPTY = 184
"""Its place in NumPy's C API."""
_LOW_BITS = 15
"""The bits of an address that decide its alignment in a `Layout`."""

# A table has these words, and then the record.
_FUNCTION, _TASKS, _WORDS, _FIRST_ADDRESS, _KEEPS_GIL, _RECORD = range(6)
# For NumPy there follow the address of `PyArray_Empty`, the `_expected` words of each operand, and
# the rank and shape of each result. These objects come in a tuple.
_TUPLE, _NDARRAY, _OPERAND_DTYPES, _RESULT_DTYPES = range(4)


class _Object(types.Type):
    """A Python object as its address. An argument is borrowed, and a result is handed over."""

    bitwidth = 64


_OBJECT = _Object("xkern_object")
register_model(_Object)(models.IntegerModel)


@unbox(_Object)
def _unbox(kind: Any, x: Any, c: Any) -> Any:
    return NativeValue(c.builder.ptrtoint(x, ir.IntType(64)))


@box(_Object)
def _box(kind: Any, x: Any, c: Any) -> Any:
    return c.builder.inttoptr(x, c.pyapi.pyobj)


class Brief(functools.partial[None]):
    """A `Plan.run` that takes its tasks in turn, on the calling thread."""

    @classmethod
    def of(cls, work: Task, tasks: int, record: bytes, first: int, keeps_gil: bool) -> Brief:
        """Each call fills in a copy of `record`.

        Its first two words get the scratch and the stream, and those from `first` the addresses.
        """
        words = len(record) // _WORD
        assert words <= _MOST_WORDS
        head = _packed([work.address, tasks, words, first, keeps_gil])
        return cls(_compiled(_run, 4), head + record)

    def for_numpy(
        self, operands: Sequence[np.ndarray | None], results: tuple[tuple[Any, np.dtype], ...]
    ) -> Callable[[Any], Any]:
        """The whole call, for a tuple of arrays laid out like `operands`. For others it gives None.

        `results` has the shape and type of each. The plan must need no scratch.
        """
        words = [_numpy_api()[_PYARRAY_EMPTY]]
        words += [n for x in operands for n in _expected(x)]
        words += [n for shape, _ in results for n in (len(shape), *shape)]
        table, dtypes = self.args[0] + _packed(words), (getattr(x, "dtype", None) for x in operands)
        objects = tuple, np.ndarray, tuple(dtypes), tuple(dtype for _, dtype in results)
        return functools.partial(_compiled(_run_on_arrays, 3), table, objects)


@functools.cache
def _numpy_api() -> Any:
    """The addresses of NumPy's C functions."""
    addresses = ctypes.POINTER(ctypes.c_int64)
    prototype = ctypes.PYFUNCTYPE(addresses, ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _packed(words: Sequence[int]) -> bytes:
    return struct.pack(f"{len(words)}q", *words)


def _expected(x: np.ndarray | None) -> list[int]:
    """The rank, or -1 for None; the low bits of the address; the shape; and the strides."""
    return [-1, 0] if x is None else [x.ndim, x.ctypes.data & _LOW_BITS, *x.shape, *x.strides]


def _python(name: str, *arguments: Any, result: Any = types.int64) -> Any:
    """Call Python's C API, with objects as integers."""
    return call(name, result, *(cast(x, types.int64) for x in arguments))


def _item(items: Any, index: Any) -> Any:
    return _words(items)[_ITEMS + index]


def _size(items: Any) -> Any:
    return _words(items)[_SIZE]


def _none() -> Any:
    """A borrowed reference."""
    module, name = builder().module, "_Py_NoneStruct"
    found = module.globals.get(name) or cgutils.add_global_variable(module, ir.IntType(8), name)
    return Value(types.int64, builder().ptrtoint(found, ir.IntType(64)))


def _words(address: Any) -> Any:
    return pointer(address, types.int64)


def _is_like(x: Any, expected: Any, dtype: Any, ndarray: Any) -> Any:
    """Whether the object `x` is what an operand must be."""
    header, rank = _words(x), expected[0]
    alike = Variable((rank < 0) & (x == _none()))
    with when(header[_TYPE] == ndarray), when(rank == pointer(header + _RANK, types.int32)[0]):
        comparison = header[_DTYPE], dtype, _PY_EQ
        equal = _python("PyObject_RichCompareBool", *comparison, result=types.int32) == 1
        alike.value = equal & (header[_DATA] & _LOW_BITS == expected[1])
        for axis in span(0, rank):
            alike.value &= _words(header[_SHAPE])[axis] == expected[2 + axis]
            alike.value &= _words(header[_STRIDES])[axis] == expected[2 + rank + axis]
    return alike.value


def _read_operands(expected: Variable, objects: Any, operands: Any, addresses: Any) -> Any:
    """Fill in their addresses, and tell whether all are as `expected`, which moves past them."""
    dtypes, ndarray = _item(objects, _OPERAND_DTYPES), _item(objects, _NDARRAY)
    alike = Variable(_words(operands)[_TYPE] == _item(objects, _TUPLE))
    with when(alike.value):
        alike.value = _size(operands) == _size(dtypes)
    for index in span(0, _size(dtypes)):
        with when(alike.value):
            x, rank = _item(operands, index), expected.value[0]
            alike.value = _is_like(x, expected.value, _item(dtypes, index), ndarray)
            expected.value += 2
            with when(alike.value & (rank >= 0)):
                addresses[index] = _words(x)[_DATA]
                expected.value += 2 * rank
    return alike.value


def _allocate(empty: Any, shapes: Variable, dtypes: Any, addresses: Any) -> Any:
    """A tuple of new results, whose addresses are filled in; or 0, with an exception set."""
    results = Variable(_python("PyTuple_New", _size(dtypes)))
    for index in span(0, _size(dtypes)):
        with when(results.value != 0):
            rank, dtype = shapes.value[0], _item(dtypes, index)
            made = _new_array(empty, rank, shapes.value + 1, dtype)
            shapes.value += 1 + rank
            with either(made != 0) as (done, failed):
                with done:
                    _words(results.value)[_ITEMS + index] = made
                    addresses[index] = _words(made)[_DATA]
                with failed:
                    _python("Py_DecRef", results.value, result=None)
                    results.value = 0
    return results.value


def _new_array(empty: Any, rank: Any, shape: Any, dtype: Any) -> Any:
    """Call `PyArray_Empty`, which takes over a reference to the type, for C order."""
    _python("Py_IncRef", dtype, result=None)
    arguments = [x.ir for x in (cast(rank, types.int32), shape, dtype, cast(0, types.int32))]
    prototype, b = ir.FunctionType(ir.IntType(64), [x.type for x in arguments]), builder()
    return Value(types.int64, b.call(b.inttoptr(empty.ir, prototype.as_pointer()), arguments))


def _open(table: Any) -> tuple[Any, Any]:
    """The words of the bytes `table`, and a copy of its record."""
    table, record = _words(_python("PyBytes_AsString", table)), stack(_MOST_WORDS, types.int64)
    cgutils.raw_memcpy(builder(), record.ir, (table + _RECORD).ir, table[_WORDS].ir, _WORD)
    return table, record


def _take_tasks(table: Any, record: Any) -> None:
    thread = Variable(cast(0, types.int64))
    with when(table[_KEEPS_GIL] == 0):
        thread.value = _python("PyEval_SaveThread")
    for index in span(0, table[_TASKS]):
        invoke(table[_FUNCTION], address_of(record), index, 0)
    with when(thread.value != 0):
        _python("PyEval_RestoreThread", thread.value, result=None)


def _give_none(result: Variable) -> None:
    result.value = _none()
    _python("Py_IncRef", result.value, result=None)


@traced
def _trace_run(*arguments: Any) -> Any:
    table, given, *numbers = (Value(types.int64, x.ir) for x in arguments)
    table, record = _open(table)
    addresses, result = _python("PySequence_Tuple", given), Variable(cast(0, types.int64))
    with when(addresses != 0):
        for index, number in enumerate(numbers):
            record[index] = _python("PyLong_AsLongLong", number)
        first = table[_FIRST_ADDRESS]
        for index in span(0, minimum(_size(addresses), table[_WORDS] - first)):
            record[first + index] = _python("PyLong_AsLongLong", _item(addresses, index))
        _python("Py_DecRef", addresses, result=None)
        with when(_python("PyErr_Occurred") == 0):
            _take_tasks(table, record)
            _give_none(result)
    return Value(_OBJECT, result.value.ir)


@traced
def _trace_run_on_arrays(*arguments: Any) -> Any:
    table, objects, operands = (Value(types.int64, x.ir) for x in arguments)
    table, record = _open(table)
    addresses, results = record + table[_FIRST_ADDRESS], Variable(cast(0, types.int64))
    rest = table + _RECORD + table[_WORDS]
    empty, layouts = rest[0], Variable(rest + 1)
    with either(_read_operands(layouts, objects, operands, addresses)) as (alike, different):
        with alike:
            dtypes = _item(objects, _RESULT_DTYPES)
            results.value = _allocate(empty, layouts, dtypes, addresses + _size(operands))
            with when(results.value != 0):
                _take_tasks(table, record)
        with different:
            _give_none(results)
    return Value(_OBJECT, results.value.ir)


@kernel(nogil=False)
def _run(table: Any, addresses: Any, scratch: Any, stream: Any) -> Any:
    return _trace_run(table, addresses, scratch, stream)


@kernel(nogil=False)
def _run_on_arrays(table: Any, objects: Any, operands: Any) -> Any:
    return _trace_run_on_arrays(table, objects, operands)


@functools.cache
def _compiled(function: Any, arguments: int) -> Callable[..., Any]:
    return function.compile((_OBJECT,) * arguments)
