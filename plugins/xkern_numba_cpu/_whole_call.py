"""A known call as one native function: it checks the operands, allocates, and runs the jobs.

It reads the headers of NumPy arrays itself. For another library it calls the native functions of
an `Access`, which the core makes. `_whole_find` finds such a call by the user's own arguments.
"""

from __future__ import annotations

import ctypes
import functools
import importlib
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numba.core import types

from xkern_numba_cpu._dlpack import READERS, Tensor, read_tensors
from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._jobs import MOST_WORDS, beyond, opened, packed, take_jobs
from xkern_numba_cpu._objects import (
    DATA,
    DTYPE,
    ITEMS,
    OBJECT,
    SHAPE,
    STRIDES,
    TYPE,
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
from xkern_numba_cpu._simd import address_of, maximum, pointer, select, stack
from xkern_numba_cpu._trace import Value, Variable, call_at, cast, either, span, traced, when

LOW_BITS = 15
"""The bits of an address that decide its alignment in a `Layout`."""
MOST_NUMBERS = 8
"""Only so many of the first operands can be numbers."""

_PYARRAY_EMPTY = 184
"""Its place in NumPy's C API."""
_SCRATCH_ALIGNMENT = 256

# After the jobs, a table has these words, the `_expected` words of each operand, and the rank and
# shape of each result.
_EMPTY, _SCRATCH_BYTES, _LAYOUTS = range(3)
# These objects come in a tuple. For NumPy, `_ADDRESS` and `_FINISH` are None and the last two hold
# types. For another library they hold the checks and the makers of its `Access`.
_TUPLE, _NDARRAY, _READERS, _PROBES, _ADDRESS, _FINISH, _OPERANDS, _RESULTS = range(8)


def whole_call(
    jobs: bytes,
    probes: tuple[tuple[Callable[[], object], object], ...],
    operands: Sequence[Any],
    results: Sequence[tuple[Any, np.dtype]],
    scratch_bytes: int,
    access: Any,
) -> functools.partial[Any]:
    """New results for a tuple of arrays laid out like `operands`. For others it gives None.

    So it does unless each of the `probes` returns its value. `results` has shapes and types.
    """
    assert len(operands) + len(results) <= MOST_WORDS
    rest = [_numpy_api()[_PYARRAY_EMPTY], scratch_bytes]
    rest += [n for x in operands for n in _expected(x, access)]
    rest += [n for shape, _ in results for n in (len(shape), *shape)]
    objects: tuple[Any, ...]
    if access is None:
        dtypes = tuple(getattr(x, "dtype", None) for x in operands)
        objects = probes, None, None, dtypes, tuple(dtype for _, dtype in results)
    else:
        READERS.update({type(x): access.reader for x in operands if x is not None})
        objects = (
            (*probes, *access.probes),
            access.address,
            access.finish,
            access.checks,
            access.makers,
        )
    objects = tuple, np.ndarray, READERS, *objects
    return functools.partial(compiled(_run, 3), jobs + packed(rest), objects)


@functools.cache
def _numpy_api() -> Any:
    """The addresses of NumPy's C functions."""
    addresses = ctypes.POINTER(ctypes.c_int64)
    prototype = ctypes.PYFUNCTYPE(addresses, ctypes.py_object, ctypes.c_char_p)
    capsule = importlib.import_module("numpy._core._multiarray_umath")._ARRAY_API
    return prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, None)


def _expected(x: Any, access: Any) -> list[int]:
    """The rank, or -1 for None; the low bits of the address; the shape; and the strides.

    An array that `access` checks counts as having no axes.
    """
    if x is None:
        return [-1, 0]
    if access is not None:
        return [0, access.address(x) & LOW_BITS]
    return [x.ndim, x.ctypes.data & LOW_BITS, *x.shape, *x.strides]


def _gives(value: Any, function: Any, *argument: Any) -> Any:
    """Whether the function returns that value. If it raises, the exception stays set."""
    name = "PyObject_CallOneArg" if argument else "PyObject_CallNoArgs"
    found = python(name, function, *argument)
    equal = Variable(found != 0)
    with when(equal.value):
        equal.value = are_equal(found, value)
    release(found)
    return equal.value


def check_probes(probes: Any, alike: Variable) -> None:
    """Clear `alike` unless each function returns its value. An exception stays set."""
    for probe in (item(probes, index) for index in span(0, size(probes))):
        with when(alike.value):
            alike.value = _gives(item(probe, 1), item(probe, 0))


def _read_array(
    x: Any, tensor: Tensor, expected: Any, kind: Any, objects: Any, address: Any
) -> Any:
    """Write the address of the object `x`, and tell whether it is what this operand must be."""
    header, rank, address_of_array = words(x), expected[0], item(objects, _ADDRESS)
    alike, address[0] = Variable((rank < 0) & (x == none())), 0
    with when(rank >= 0), either(address_of_array == none()) as (numpy, other):
        with numpy, when(header[TYPE] == item(objects, _NDARRAY)), when(rank == rank_of(x)):
            alike.value, address[0] = are_equal(header[DTYPE], kind), header[DATA]
            for axis in span(0, rank):
                alike.value &= words(header[SHAPE])[axis] == expected[2 + axis]
                alike.value &= words(header[STRIDES])[axis] == expected[2 + rank + axis]
        with other, when(tensor.found):
            alike.value, address[0] = _gives(static("_Py_TrueStruct"), kind, x), tensor.address
    return alike.value & (address[0] & LOW_BITS == expected[1])


def _read_address(function: Any, x: Any, address: Any) -> Any:
    """Write `function(x)`, and tell whether that went without an exception."""
    found = python("PyObject_CallOneArg", function, x)
    with when(found != 0):
        address[0] = python("PyLong_AsSsize_t", found)
        release(found)
    return python("PyErr_Occurred") == 0


def place_number(value: Any, index: Any, single: Any) -> Any:
    """The address of an operand that is a number: a float32 if the object `single` is True."""
    # Each is aligned as well as an array can be known to be.
    place = stack(2 * MOST_NUMBERS, types.float64) + 2 * index
    place[0] = value
    with when(single == static("_Py_TrueStruct")):
        pointer(place, types.float32)[0] = value
    return address_of(place)


def _read_number(x: Any, expected: Any, addresses: Any, index: Any) -> Any:
    """Give `x` its address as a float, and tell whether it is a number that float64 surely holds.

    `expected` has its type, and whether the float is a float32.
    """
    value = Variable(cast(math.nan, types.float64))
    with when(words(x)[TYPE] == item(expected, 0)):
        value.value = python("PyFloat_AsDouble", x, result=types.float64)
        with when(value.value == -1), when(python("PyErr_Occurred") != 0):
            python("PyErr_Clear", result=None)
            value.value = math.nan
    addresses[index] = place_number(value.value, index, item(expected, 1))
    return abs(value.value) < 2**53


def _read_operands(
    expected: Variable, objects: Any, operands: Any, tensors: Any, addresses: Any, numbers: Any
) -> Any:
    """Fill in their addresses, and tell whether all are as `expected`, which moves past them."""
    kinds, probes = item(objects, _OPERANDS), item(objects, _PROBES)
    alike = Variable(size(operands) == size(kinds))
    check_probes(probes, alike)
    for index in span(0, size(kinds)):
        number = none() if numbers is None else item(numbers, index)
        with when(alike.value), either(number == none()) as (array, scalar):
            with array:
                x = item(operands, index), Tensor(tensors, index)
                kind, address = item(kinds, index), addresses + index
                alike.value = _read_array(*x, expected.value, kind, objects, address)
            with scalar:
                alike.value = _read_number(item(operands, index), number, addresses, index)
        expected.value += 2 + 2 * maximum(expected.value[0], 0)
    return alike.value


def _allocate(empty: Any, shapes: Variable, objects: Any, addresses: Any) -> Any:
    """A tuple of new results, whose addresses are filled in; or 0, with an exception set."""
    kinds, address_of_array = item(objects, _RESULTS), item(objects, _ADDRESS)
    results = Variable(python("PyTuple_New", size(kinds)))
    for index in span(0, size(kinds)):
        with when(results.value != 0):
            rank, kind, made = shapes.value[0], item(kinds, index), words(results.value) + ITEMS
            done = Variable(cast(False, types.boolean))
            with either(address_of_array == none()) as (numpy, other):
                with numpy:
                    made[index] = _new_array(empty, rank, shapes.value + 1, kind)
                    with when(made[index] != 0):
                        done.value, addresses[index] = True, words(made[index])[DATA]
                with other:
                    made[index] = python("PyObject_CallNoArgs", kind)
                    with when(made[index] != 0):
                        done.value = _read_address(address_of_array, made[index], addresses + index)
            shapes.value += 1 + rank
            with when(~done.value):
                release(results.value)
                results.value = 0
    return results.value


def _new_array(empty: Any, rank: Any, shape: Any, dtype: Any) -> Any:
    """Call `PyArray_Empty`, which takes over a reference to the type, for C order."""
    order = cast(0, types.int32)
    return call_at(empty, types.int64, cast(rank, types.int32), shape, owned(dtype), order)


def _take_with_scratch(table: Any, addresses: Any, count: Any, scratch_bytes: Any) -> Any:
    """Whether there was memory for the scratch."""
    memory = Variable(cast(0, types.int64))
    with when(scratch_bytes > 0):
        memory.value = python("PyMem_RawMalloc", scratch_bytes + _SCRATCH_ALIGNMENT)
    enough = (memory.value != 0) | (scratch_bytes == 0)
    with when(enough):
        scratch = (memory.value + _SCRATCH_ALIGNMENT - 1) & -_SCRATCH_ALIGNMENT
        take_jobs(table, addresses, count, scratch, 0)
    with when(memory.value != 0):
        python("PyMem_RawFree", memory.value, result=None)
    return enough


def _finish(function: Any, results: Variable, operands: Any) -> None:
    """Replace the results with `function(results, operands)`, unless either is missing."""
    with when((function != none()) & (results.value != 0)):
        arguments = stack(2, types.int64)
        arguments[0], arguments[1] = results.value, operands
        results.value = python("PyObject_Vectorcall", function, address_of(arguments), 2, 0)
        release(arguments[0])


def call(table: Any, objects: Any, operands: Any, tensors: Any, numbers: Any = None) -> Any:
    """A tuple of new results; None for another tuple of operands; or 0, with an exception set.

    `tensors` is what `read_tensors` gave for them.
    """
    table, addresses = opened(table), stack(MOST_WORDS, types.int64)
    rest, results = beyond(table), Variable(cast(0, types.int64))
    layouts = Variable(rest + _LAYOUTS)
    fitting = _read_operands(layouts, objects, operands, tensors, addresses, numbers)
    with either(fitting) as (alike, different):
        with alike:
            results.value = _allocate(rest[_EMPTY], layouts, objects, addresses + size(operands))
            with when(results.value != 0):
                count = size(operands) + size(results.value)
                with when(~_take_with_scratch(table, addresses, count, rest[_SCRATCH_BYTES])):
                    release(results.value)
                    results.value = python("PyErr_NoMemory")
            _finish(item(objects, _FINISH), results, operands)
        with different:
            results.value = owned(select(python("PyErr_Occurred") == 0, none(), 0))
    return results.value


@traced
def _trace_run(*arguments: Any) -> Any:
    table, objects, operands = (Value(types.int64, x.ir) for x in arguments)
    result = Variable(cast(0, types.int64))
    with either(words(operands)[TYPE] == item(objects, _TUPLE)) as (usable, other):
        with usable:
            tensors = read_tensors(item(objects, _READERS), item(objects, _NDARRAY), operands)
            result.value = call(table, objects, operands, tensors)
        with other:
            result.value = owned(none())
    return Value(OBJECT, result.value.ir)


@kernel(nogil=False)
def _run(table: Any, objects: Any, operands: Any) -> Any:
    return _trace_run(table, objects, operands)
