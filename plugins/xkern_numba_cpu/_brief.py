"""Runs work of a few microseconds, for which Python's share of a call matters.

The plan's `run` is a native function, which fills in a record and runs the tasks.
For NumPy, a second one is the whole of a known call: it also compares the operands' headers with
those that were planned for, and allocates the results. A third finds such a call in a cache, by
the arguments that the user gave, and makes it.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
import struct
from collections.abc import Callable, Sequence
from numbers import Real
from types import MethodType
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import cgutils, types

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._objects import (
    DATA,
    DTYPE,
    ITEMS,
    OBJECT,
    SHAPE,
    STRIDES,
    TYPE,
    WORD,
    are_equal,
    compiled,
    item,
    none,
    owned,
    python,
    rank_of,
    release,
    size,
    static,
    words,
)
from xkern_numba_cpu._pool import Task, invoke
from xkern_numba_cpu._simd import address_of, maximum, minimum, pointer, select, stack
from xkern_numba_cpu._trace import Value, Variable, builder, cast, either, span, traced, when

_MOST_WORDS = 256
"""Of a record."""

_PYARRAY_EMPTY = 184
"""Its place in NumPy's C API."""
_LOW_BITS = 15
"""The bits of an address that decide its alignment in a `Layout`."""

# A table has these words, and then the record.
_FUNCTION, _TASKS, _WORDS, _FIRST_ADDRESS, _KEEPS_GIL, _RECORD = range(6)
# For NumPy there follow the address of `PyArray_Empty`, the `_expected` words of each operand, and
# the rank and shape of each result. These objects come in a tuple.
_TUPLE, _NDARRAY, _OPERAND_DTYPES, _RESULT_DTYPES = range(4)

# The items of an entry that `_find` looks for.
_TABLE, _OBJECTS, _NUMBERS, _VALUES, _WATCHED = range(5)
_MOST_VALUES = 32
_MOST_NUMBERS = 8
"""Only so many of the first operands can be numbers."""
_EXACT_INTEGERS = 2**53
_MIXER = 0x2545F4914F6CDD1D


class Brief(functools.partial[None]):
    """A `Plan.run` that takes its tasks in turn, on the calling thread."""

    @classmethod
    def of(cls, work: Task, tasks: int, record: bytes, first: int, keeps_gil: bool) -> Brief:
        """Each call fills in a copy of `record`.

        Its first two words get the scratch and the stream, and those from `first` the addresses.
        """
        count = len(record) // WORD
        assert count <= _MOST_WORDS
        head = _packed([work.address, tasks, count, first, keeps_gil])
        return cls(compiled(_run, 4), head + record)

    def for_numpy(
        self, operands: Sequence[np.ndarray | None], results: tuple[tuple[Any, np.dtype], ...]
    ) -> Callable[[Any], Any]:
        """The whole call, for a tuple of arrays laid out like `operands`. For others it gives None.

        `results` has the shape and type of each. The plan must need no scratch.
        """
        rest = [_numpy_api()[_PYARRAY_EMPTY]]
        rest += [n for x in operands for n in _expected(x)]
        rest += [n for shape, _ in results for n in (len(shape), *shape)]
        table, dtypes = self.args[0] + _packed(rest), (getattr(x, "dtype", None) for x in operands)
        objects = tuple, np.ndarray, tuple(dtypes), tuple(dtype for _, dtype in results)
        native = functools.partial(compiled(_run_on_arrays, 3), table, objects)
        vars(native).update(find=_finder(), entry=functools.partial(_entry, table, objects))
        return native


@functools.cache
def _finder() -> Callable[..., Any]:
    """`find(cache, operands, settings, context, keywords)`, for three tuples between two dicts.

    It gives the results, or the only one, if `cache` has an `_entry` that fits the rest.
    Otherwise it gives the integer under which such an entry belongs.
    """
    # A bound method passes its first argument on in less time than `partial` does.
    return MethodType(compiled(_find, 6), np.ndarray)


def _entry(
    table: bytes,
    objects: tuple[Any, ...],
    operands: Sequence[Any],
    settings: tuple[Any, ...],
    context: tuple[Any, ...],
    keywords: dict[str, Any],
    watched: tuple[tuple[dict[Any, Any], Any, Any], ...],
) -> tuple[Any, ...]:
    """Fits equal `settings`, `context` and `keywords` of the same types, while `watched` holds.

    That has dicts, each with a key and the very object that is its value, or None if it has none.
    A number in `operands` stands where a 0-d array of float32 or float64 was planned for.
    """
    pairs = zip(operands, objects[_OPERAND_DTYPES], strict=True)
    numbers = tuple(
        (type(x), dtype == np.float32) if isinstance(x, Real) else None for x, dtype in pairs
    )
    assert not any(numbers[_MOST_NUMBERS:])
    values = *settings, *context, *(x for pair in keywords.items() for x in pair)
    assert len(values) < _MOST_VALUES
    return table, objects, numbers, values, watched


@functools.cache
def _numpy_api() -> Any:
    """The addresses of NumPy's C functions."""
    addresses = ctypes.POINTER(ctypes.c_int64)
    prototype = ctypes.PYFUNCTYPE(addresses, ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _packed(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def _expected(x: np.ndarray | None) -> list[int]:
    """The rank, or -1 for None; the low bits of the address; the shape; and the strides."""
    return [-1, 0] if x is None else [x.ndim, x.ctypes.data & _LOW_BITS, *x.shape, *x.strides]


def _is_like(x: Any, expected: Any, dtype: Any, ndarray: Any) -> Any:
    """Whether the object `x` is what an operand must be."""
    header, rank = words(x), expected[0]
    alike = Variable((rank < 0) & (x == none()))
    with when(header[TYPE] == ndarray), when(rank == rank_of(x)):
        alike.value = are_equal(header[DTYPE], dtype) & (header[DATA] & _LOW_BITS == expected[1])
        for axis in span(0, rank):
            alike.value &= words(header[SHAPE])[axis] == expected[2 + axis]
            alike.value &= words(header[STRIDES])[axis] == expected[2 + rank + axis]
    return alike.value


def _read_number(x: Any, expected: Any, place: Any) -> Any:
    """Write `x` as a float, and tell whether it is a number that float64 is sure to hold.

    `expected` has its type, and whether the float is a float32.
    """
    value = Variable(cast(math.nan, types.float64))
    with when(words(x)[TYPE] == item(expected, 0)):
        value.value = python("PyFloat_AsDouble", x, result=types.float64)
        with when(value.value == -1), when(python("PyErr_Occurred") != 0):
            python("PyErr_Clear", result=None)
            value.value = math.nan
    pointer(place, types.float64)[0] = value.value
    with when(item(expected, 1) == static("_Py_TrueStruct")):
        pointer(place, types.float32)[0] = value.value
    return abs(value.value) < _EXACT_INTEGERS


def _read_operands(
    expected: Variable, objects: Any, operands: Any, addresses: Any, numbers: Any
) -> Any:
    """Fill in their addresses, and tell whether all are as `expected`, which moves past them."""
    dtypes, ndarray = item(objects, _OPERAND_DTYPES), item(objects, _NDARRAY)
    alike = Variable(words(operands)[TYPE] == item(objects, _TUPLE))
    with when(alike.value):
        alike.value = size(operands) == size(dtypes)
    for index in span(0, size(dtypes)):
        with when(alike.value):
            x, rank = item(operands, index), expected.value[0]
            alike.value = _is_like(x, expected.value, item(dtypes, index), ndarray)
            with when(alike.value & (rank >= 0)):
                addresses[index] = words(x)[DATA]
            if numbers is not None:
                with when(item(numbers, index) != none()):
                    # Each is aligned as well as an array can be known to be.
                    place = stack(2 * _MOST_NUMBERS, types.int64) + 2 * index
                    alike.value = _read_number(x, item(numbers, index), place)
                    addresses[index] = address_of(place)
            expected.value += 2 + 2 * maximum(rank, 0)
    return alike.value


def _allocate(empty: Any, shapes: Variable, dtypes: Any, addresses: Any) -> Any:
    """A tuple of new results, whose addresses are filled in; or 0, with an exception set."""
    results = Variable(python("PyTuple_New", size(dtypes)))
    for index in span(0, size(dtypes)):
        with when(results.value != 0):
            rank, dtype = shapes.value[0], item(dtypes, index)
            made = _new_array(empty, rank, shapes.value + 1, dtype)
            shapes.value += 1 + rank
            with either(made != 0) as (done, failed):
                with done:
                    words(results.value)[ITEMS + index] = made
                    addresses[index] = words(made)[DATA]
                with failed:
                    release(results.value)
                    results.value = 0
    return results.value


def _new_array(empty: Any, rank: Any, shape: Any, dtype: Any) -> Any:
    """Call `PyArray_Empty`, which takes over a reference to the type, for C order."""
    arguments = [x.ir for x in (cast(rank, types.int32), shape, owned(dtype), cast(0, types.int32))]
    prototype, b = ir.FunctionType(ir.IntType(64), [x.type for x in arguments]), builder()
    return Value(types.int64, b.call(b.inttoptr(empty.ir, prototype.as_pointer()), arguments))


def _open(table: Any) -> tuple[Any, Any]:
    """The words of the bytes `table`, and a copy of its record."""
    table, record = words(python("PyBytes_AsString", table)), stack(_MOST_WORDS, types.int64)
    cgutils.raw_memcpy(builder(), record.ir, (table + _RECORD).ir, table[_WORDS].ir, WORD)
    return table, record


def _take_tasks(table: Any, record: Any) -> None:
    thread = Variable(cast(0, types.int64))
    with when(table[_KEEPS_GIL] == 0):
        thread.value = python("PyEval_SaveThread")
    for index in span(0, table[_TASKS]):
        invoke(table[_FUNCTION], address_of(record), index, 0)
    with when(thread.value != 0):
        python("PyEval_RestoreThread", thread.value, result=None)


@traced
def _trace_run(*arguments: Any) -> Any:
    table, given, *numbers = (Value(types.int64, x.ir) for x in arguments)
    table, record = _open(table)
    addresses, result = python("PySequence_Tuple", given), Variable(cast(0, types.int64))
    with when(addresses != 0):
        for index, number in enumerate(numbers):
            record[index] = python("PyLong_AsLongLong", number)
        first = table[_FIRST_ADDRESS]
        for index in span(0, minimum(size(addresses), table[_WORDS] - first)):
            record[first + index] = python("PyLong_AsLongLong", item(addresses, index))
        release(addresses)
        with when(python("PyErr_Occurred") == 0):
            _take_tasks(table, record)
            result.value = owned(none())
    return Value(OBJECT, result.value.ir)


def _call(table: Any, objects: Any, operands: Any, numbers: Any = None) -> Any:
    """A tuple of new results; None for other operands; or 0, with an exception set."""
    table, record = _open(table)
    addresses, results = record + table[_FIRST_ADDRESS], Variable(cast(0, types.int64))
    rest = table + _RECORD + table[_WORDS]
    empty, layouts = rest[0], Variable(rest + 1)
    fitting = _read_operands(layouts, objects, operands, addresses, numbers)
    with either(fitting) as (alike, different):
        with alike:
            dtypes = item(objects, _RESULT_DTYPES)
            results.value = _allocate(empty, layouts, dtypes, addresses + size(operands))
            with when(results.value != 0):
                _take_tasks(table, record)
        with different:
            results.value = owned(none())
    return results.value


@traced
def _trace_run_on_arrays(*arguments: Any) -> Any:
    return Value(OBJECT, _call(*(Value(types.int64, x.ir) for x in arguments)).ir)


def _flatten(settings: Any, context: Any, keywords: Any) -> tuple[Any, Any]:
    """The values as `_entry` lists them, and their count. Too many count as `_MOST_VALUES`."""
    values, position = stack(_MOST_VALUES + 1, types.int64), stack(1, types.int64)
    count, position[0] = Variable(cast(0, types.int64)), 0
    for items in settings, context:
        for index in span(0, minimum(size(items), _MOST_VALUES - count.value)):
            values[count.value] = item(items, index)
            count.value += 1
    stop = minimum(count.value + 2 * python("PyDict_Size", keywords), _MOST_VALUES)
    for index in span(count.value, stop, 2):
        places = map(address_of, (position, values + index, values + index + 1))
        python("PyDict_Next", keywords, *places, result=types.int32)
    return values, stop


def _digest(ndarray: Any, operands: Any, values: Any, count: Any) -> Any:
    """A hash of what an entry compares, so that calls that take turns have an entry each."""
    digest = Variable(cast(0, types.int64))

    def mix(word: Any) -> None:
        digest.value = (digest.value ^ (digest.value >> 29) ^ word) * _MIXER

    for index in span(0, size(operands)):
        x = item(operands, index)
        header = words(x)
        mix(header[TYPE])
        with when(header[TYPE] == ndarray):
            mix(words(header[DTYPE])[TYPE] + (header[DATA] & _LOW_BITS))
            for axis in span(0, rank_of(x)):
                mix(words(header[SHAPE])[axis])
                mix(words(header[STRIDES])[axis])
    for index in span(0, count):
        hashed = python("PyObject_Hash", values[index])
        with when(hashed == -1):
            python("PyErr_Clear", result=None)
        mix(words(values[index])[TYPE] + hashed)
    return digest.value


def _holds(entry: Any, values: Any, count: Any) -> Any:
    """Whether all but the operands is as `entry` says."""
    known, watched = item(entry, _VALUES), item(entry, _WATCHED)
    holds = Variable(count == size(known))
    for index in span(0, select(holds.value, count, 0)):
        x, y = values[index], item(known, index)
        holds.value &= words(x)[TYPE] == words(y)[TYPE]
        with when(holds.value & (x != y)):
            holds.value = are_equal(x, y)
    for index in span(0, size(watched)):
        mapping, key, value = (item(item(watched, index), n) for n in range(3))
        found = python("PyDict_GetItemWithError", mapping, key)
        holds.value &= select(found == 0, none(), found) == value
    return holds.value


@traced
def _trace_find(*arguments: Any) -> Any:
    ndarray, cache, operands, *others = (Value(types.int64, x.ir) for x in arguments)
    values, count = _flatten(*others)
    key = python("PyLong_FromLongLong", _digest(ndarray, operands, values, count))
    result, entry = Variable(key), Variable(cast(0, types.int64))
    with when(key != 0):
        # Another thread may drop the entry from the cache while the tasks run.
        entry.value = owned(python("PyDict_GetItemWithError", cache, key))
    with when(entry.value != 0), when(_holds(entry.value, values, count)):
        table, objects, numbers = (item(entry.value, n) for n in (_TABLE, _OBJECTS, _NUMBERS))
        results = _call(table, objects, operands, numbers)
        with when(results != none()):
            release(key)
            result.value = results
            with when(results != 0):
                result.value = owned(select(size(results) == 1, item(results, 0), results))
        release(results)
    release(entry.value)
    return Value(OBJECT, result.value.ir)


@kernel(nogil=False)
def _run(table: Any, addresses: Any, scratch: Any, stream: Any) -> Any:
    return _trace_run(table, addresses, scratch, stream)


@kernel(nogil=False)
def _run_on_arrays(table: Any, objects: Any, operands: Any) -> Any:
    return _trace_run_on_arrays(table, objects, operands)


@kernel(nogil=False)
def _find(
    ndarray: Any, cache: Any, operands: Any, settings: Any, context: Any, keywords: Any
) -> Any:
    return _trace_find(ndarray, cache, operands, settings, context, keywords)
