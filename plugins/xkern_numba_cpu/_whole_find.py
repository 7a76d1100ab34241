"""Finds a `_whole_call` in a cache by the arguments that the user gave, and makes it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from numbers import Real
from types import MethodType
from typing import Any

import numpy as np
from numba.core import types

from xkern_numba_cpu._dlpack import READERS, Tensor, read_tensors
from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._objects import (
    DATA,
    DTYPE,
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
    words,
)
from xkern_numba_cpu._simd import address_of, minimum, select, stack
from xkern_numba_cpu._trace import Value, Variable, cast, span, traced, when
from xkern_numba_cpu._whole_call import LOW_BITS, MOST_NUMBERS, call

# The items of an entry.
_TABLE, _OBJECTS, _NUMBERS, _VALUES, _WATCHED = range(5)
_MOST_VALUES = 32
_MIXER = 0x2545F4914F6CDD1D


def findable(native: functools.partial[Any], operands: Sequence[Any]) -> Callable[[Any], Any]:
    """Give the `whole_call` for these operands the attributes `find` and `entry`."""
    singles = [x is not None and x.dtype.itemsize == 4 for x in operands]
    table, objects = native.args
    vars(native).update(find=_finder(), entry=functools.partial(_entry, table, objects, singles))
    return native


@functools.cache
def _finder() -> Callable[..., Any]:
    """`find(cache, operands, settings, context, keywords)`, for three tuples between two dicts.

    It gives the results, or the only one, if `cache` has an `_entry` that fits the rest.
    Otherwise it gives the key of the tuple of entries in which such a one belongs, an integer.
    """
    # A bound method passes its first argument on in less time than `partial` does.
    return MethodType(compiled(_find, 6), (READERS, np.ndarray))


def _entry(
    table: bytes,
    objects: tuple[Any, ...],
    singles: Sequence[bool],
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
    pairs = zip(operands, singles, strict=True)
    numbers = tuple((type(x), single) if isinstance(x, Real) else None for x, single in pairs)
    assert not any(numbers[MOST_NUMBERS:])
    values = *settings, *context, *(x for pair in keywords.items() for x in pair)
    assert len(values) < _MOST_VALUES
    return table, objects, numbers, values, watched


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


def _digest(ndarray: Any, operands: Any, tensors: Any, values: Any, count: Any) -> Any:
    """A hash of what an entry compares."""
    digest = Variable(cast(0, types.int64))

    def mix(word: Any) -> None:
        digest.value = (digest.value ^ (digest.value >> 29) ^ word) * _MIXER

    def mix_layout(kind: Any, address: Any, rank: Any, shape: Any, strides: Any) -> None:
        mix(kind + (address & LOW_BITS))
        for axis in span(0, rank):
            mix(words(shape)[axis])
            mix(words(strides)[axis])

    for index in span(0, size(operands)):
        x, tensor = item(operands, index), Tensor(tensors, index)
        header = words(x)
        mix(header[TYPE])
        with when(header[TYPE] == ndarray):
            kind = words(header[DTYPE])[TYPE]
            mix_layout(kind, header[DATA], rank_of(x), header[SHAPE], header[STRIDES])
        with when(tensor.found):
            kind = tensor.rank_and_type
            mix_layout(kind, tensor.address, tensor.rank, tensor.shape, tensor.strides)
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
    own, cache, operands, *others = (Value(types.int64, x.ir) for x in arguments)
    readers, ndarray = item(own, 0), item(own, 1)
    tensors = read_tensors(readers, ndarray, operands)
    values, count = _flatten(*others)
    key = python("PyLong_FromLongLong", _digest(ndarray, operands, tensors, values, count))
    result, entries, left = Variable(key), *(Variable(cast(0, types.int64)) for _ in range(2))
    with when(key != 0):
        # Another thread may drop the entries from the cache while the tasks run.
        entries.value = owned(python("PyDict_GetItemWithError", cache, key))
    with when(entries.value != 0):
        left.value = size(entries.value)
    for entry in (item(entries.value, index) for index in span(0, left)):
        with when(_holds(entry, values, count)):
            table, objects, numbers = (item(entry, n) for n in (_TABLE, _OBJECTS, _NUMBERS))
            results = call(table, objects, operands, tensors, numbers)
            with when(results != none()):
                release(key)
                result.value, left.value = results, 0
                with when(results != 0):
                    result.value = owned(select(size(results) == 1, item(results, 0), results))
            release(results)
    release(entries.value)
    return Value(OBJECT, result.value.ir)


@kernel(nogil=False)
def _find(own: Any, cache: Any, operands: Any, settings: Any, context: Any, keywords: Any) -> Any:
    return _trace_find(own, cache, operands, settings, context, keywords)
