"""What the tasks that call a user's function share: its compilation, and access to its elements."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir
from numba.core import types
from numba.extending import intrinsic

from xkern.plugin import UserFunction, emitter
from xkern_numba_cpu._halves import HALVES, narrowed, widened
from xkern_numba_cpu._jit import inline
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import Value, _writing_to, cast

_BYTE = ir.IntType(8)


def _numba_type(name: str) -> Any:
    return types.boolean if name == "bool" else getattr(types, name)


def _from_memory(context: Any, builder: Any, raw: Any, name: str, kind: Any) -> Any:
    if name in HALVES:
        with _writing_to(builder):
            raw, name = widened(Value(types.uint16, raw), name).ir, "float32"
    elif name == "bool":
        raw = builder.icmp_unsigned("!=", raw, _BYTE(0))
    return context.cast(builder, raw, _numba_type(name), kind)


def _to_memory(context: Any, builder: Any, value: Any, kind: Any, name: str) -> Any:
    if name in HALVES:
        wide = Value(types.float64, context.cast(builder, value, kind, types.float64))
        with _writing_to(builder):
            return cast(narrowed(wide, name), types.uint16).ir
    value = context.cast(builder, value, kind, _numba_type(name))
    return builder.zext(value, _BYTE) if name == "bool" else value


EMIT = emitter(_from_memory, _to_memory)

locate = intrinsic(EMIT.locate())


@intrinsic
def as_tuple(typing: Any, field: Any) -> Any:
    """A record's field of integers, in registers."""
    result = types.UniTuple(types.int64, field.shape[0])

    def generate(context: Any, builder: Any, _: Any, args: Any) -> Any:
        data = context.make_array(field)(context, builder, args[0]).data
        return builder.load(builder.bitcast(data, context.get_value_type(result).as_pointer()))

    return result(field), generate


@functools.cache
def reader(stored: tuple[str, ...], seen: tuple[str, ...], steps: tuple[int | None, ...]) -> Any:
    return intrinsic(EMIT.reader(stored, seen, steps, 1))


@functools.cache
def writer(stored: str) -> Any:
    return intrinsic(EMIT.writer(stored, 1))


def callable_form(function: UserFunction) -> Any:
    return function.linked(inline)


def compiled(work: Task, function: UserFunction, dtypes: Sequence[str]) -> Task:
    """`work`, compiled now so that planning reports what is wrong with the function."""
    with function.compiling(dtypes):
        work.address  # noqa: B018
    return work
