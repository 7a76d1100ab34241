"""Reading and writing any real type through an integer address, with the type as a run-time code.

One compilation therefore serves every layout. `index` and `stride` count elements and may be
negative. Values are float32 or float64, and each conversion rounds once, to nearest even (towards
zero into an integer type). `read` and `write` cost a jump for each element, so hot loops should
move rows through a buffer.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._halves import HALVES, narrowed, widened
from xkern_numba_cpu._simd import (
    convert,
    lanes,
    load_like,
    pointer,
    select,
    splat,
    store,
)
from xkern_numba_cpu._trace import (
    Variable,
    builder,
    cast,
    element,
    outlined,
    span,
    traced,
    when,
)

_FLOATS = ("float32", "float64", "float16", "bfloat16")
_INTEGERS = tuple(f"{sign}int{bits}" for bits in (8, 16, 32, 64) for sign in ("", "u"))
CODES = {name: code for code, name in enumerate((*_FLOATS, "bool", *_INTEGERS))}
"""The code of each type, by the name that a `Layout` gives it."""

_STORAGE = {"float16": types.uint16, "bfloat16": types.uint16, "bool": types.uint8}


def _typed(address: Any, name: str) -> Any:
    return pointer(address, _STORAGE.get(name) or getattr(types, name))


def _decode(x: Any, name: str, like: Any) -> Any:
    return convert(x != 0 if name == "bool" else widened(x, name) if name in HALVES else x, like)


def _encode(x: Any, name: str) -> Any:
    return x != 0 if name == "bool" else narrowed(x, name) if name in HALVES else x


def _cases(code: Any, names: Any) -> Iterator[str]:
    """Trace the body of the loop once for each type, as the branches of a switch."""
    b = builder()
    end = b.append_basic_block()
    switch = b.switch(cast(code, types.int64).ir, end)
    for name in names:
        block = b.append_basic_block()
        switch.add_case(CODES[name], block)
        b.position_at_end(block)
        yield name
        b.branch(end)
    b.position_at_end(end)


@traced
def read(address: Any, code: Any, index: Any, like: Any) -> Any:
    """Element `index`, in the type of `like`."""
    result = Variable(cast(0, element(like)))
    for name in _cases(code, CODES):
        result.value = _decode(_typed(address, name)[index], name, like)
    return result.value


@traced
def write(address: Any, code: Any, index: Any, x: Any) -> None:
    """Set element `index`."""
    for name in _cases(code, CODES):
        _typed(address, name)[index] = _encode(x, name)


@traced
@outlined
def read_row(address: Any, code: Any, index: Any, stride: Any, count: Any, target: Any) -> None:
    """Copy `count` elements, from `index` on and `stride` apart, to the pointer `target`."""
    done, width = Variable(cast(0, types.int64)), lanes(target)
    for name in _cases(code, _FLOATS):
        source = _typed(address, name) + index
        with when(stride == 1):
            shape = convert(splat(0, target), source)
            done.value = count & -width
            for k in span(0, done.value, width):
                store(target, k, _decode(load_like(shape, source, k), name, target))
        if name not in HALVES:
            for k in span(done.value, count):
                target[k] = source[k * stride]
            done.value = count
    for k in span(done.value, count):
        target[k] = read(address, code, index + k * stride, target)


@traced
@outlined
def write_row(address: Any, code: Any, index: Any, stride: Any, count: Any, source: Any) -> None:
    """Copy `count` values from the pointer `source` to the elements `index`, `index + stride`, …"""
    done, width = Variable(cast(0, types.int64)), lanes(source)
    for name in _cases(code, _FLOATS):
        target = _typed(address, name) + index
        with when(stride == 1):
            done.value = count & -width
            for k in span(0, done.value, width):
                store(target, k, _encode(load_like(source, source, k), name))
        if name not in HALVES:
            for k in span(done.value, count):
                target[k * stride] = source[k]
            done.value = count
    for k in span(done.value, count):
        write(address, code, index + k * stride, source[k])


@traced
def row(address: Any, code: Any, index: Any, stride: Any, count: Any, buffer: Any) -> Any:
    """A pointer to a contiguous row: to the operand itself if possible, else a copy in `buffer`."""
    in_place = (code == CODES[element(buffer).name]) & ((stride == 1) | (count == 1))
    with when(~in_place):
        read_row(address, code, index, stride, count, buffer)
    return select(in_place, pointer(address, buffer) + index, buffer)
