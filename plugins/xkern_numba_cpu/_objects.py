"""Python's objects in traced code, where each is its address."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba.core import cgutils, types
from numba.extending import NativeValue, box, models, register_model, unbox

from xkern_numba_cpu._simd import pointer
from xkern_numba_cpu._trace import Value, builder, call, cast

WORD = 8

# Words of an object. Its type ends Python's header, and NumPy's ABI fixes the rest for an array.
TYPE, DATA, _RANK, SHAPE, STRIDES, _, DTYPE = (
    object.__basicsize__ // WORD + n for n in range(-1, 6)
)
_SIZE, ITEMS = TYPE + 1, tuple.__basicsize__ // WORD
"""Of a tuple."""
_PY_EQ = 2


class _Object(types.Type):
    """A Python object as its address. An argument is borrowed, and a result is handed over."""

    bitwidth = 64


OBJECT = _Object("xkern_object")
register_model(_Object)(models.IntegerModel)


@unbox(_Object)
def _unbox(kind: Any, x: Any, c: Any) -> Any:
    return NativeValue(c.builder.ptrtoint(x, ir.IntType(64)))


@box(_Object)
def _box(kind: Any, x: Any, c: Any) -> Any:
    return c.builder.inttoptr(x, c.pyapi.pyobj)


@functools.cache
def compiled(function: Any, arguments: int) -> Callable[..., Any]:
    """A `kernel` of that many objects, as a built-in function."""
    return function.compile((OBJECT,) * arguments)


def python(name: str, *arguments: Any, result: Any = types.int64) -> Any:
    """Call Python's C API, with objects as integers."""
    return call(name, result, *(cast(x, types.int64) for x in arguments))


def static(name: str) -> Any:
    """An object that the C API has as a global variable."""
    module = builder().module
    found = module.globals.get(name) or cgutils.add_global_variable(module, ir.IntType(8), name)
    return Value(types.int64, builder().ptrtoint(found, ir.IntType(64)))


def none() -> Any:
    """A borrowed reference."""
    return static("_Py_NoneStruct")


def owned(x: Any) -> Any:
    """A new reference."""
    python("Py_IncRef", x, result=None)
    return x


def release(x: Any) -> None:
    """Give up a reference, unless it is 0."""
    python("Py_DecRef", x, result=None)


def words(address: Any) -> Any:
    return pointer(address, types.int64)


def item(items: Any, index: Any) -> Any:
    return words(items)[ITEMS + index]


def size(items: Any) -> Any:
    return words(items)[_SIZE]


def rank_of(array: Any) -> Any:
    return pointer(words(array) + _RANK, types.int32)[0]


def are_equal(x: Any, y: Any) -> Any:
    """For objects whose comparison cannot fail."""
    return python("PyObject_RichCompareBool", x, y, _PY_EQ, result=types.int32) == 1
