"""The type that a scalar function returns, by NumPy's rules rather than Numba's.

Numba widens as it goes: int8 + int8 is int64, and float32 * 0.5 is float64. The function runs with
those types, and its result is rounded once to the type that NumPy would give. That type comes from
a second pass over the code that Numba has typed. Where the pass cannot tell, Numba's type stands.
"""

from __future__ import annotations

import operator
from collections.abc import Sequence
from inspect import CO_VARARGS
from typing import Any, TypeAlias

import numba
import numpy as np
from numba.core import ir, types

from xkern._dtypes import ITEMSIZE
from xkern._ufuncs.function import UserFunction
from xkern._ufuncs.promotion import (
    BOOLEAN,
    COMPLEX,
    INTEGER,
    REAL,
    WEAK,
    computed_as,
    kind,
    promote,
    real_part,
)

# Where a value may come from: a type's name, a Python integer, or None for any Python number.
Origins: TypeAlias = frozenset[str | int | None]

_PYTHON: Origins = frozenset({None})
_GROWING = (operator.add, operator.mul, operator.iadd, operator.imul)
# What is stored in these later is no assignment, so the pass cannot follow it.
_MUTABLE = (types.Array, types.List, types.ListType, types.Set)
_MAKE_PYTHON_NUMBERS = (int, float, complex, range, len)


def _jit(function: Any, **options: Any) -> Any:
    return numba.njit(function, error_model="numpy", no_cpython_wrapper=True, **options)


def dispatcher_type(function: UserFunction) -> Any:
    return types.Dispatcher(function._as_callee(_jit))


def result_type(
    function: UserFunction,
    dtypes: Sequence[str],
    compute_dtype: str | None = None,
    *,
    reducing: bool = False,
) -> str:
    """The result's type for arguments of `dtypes`, of which only "int" may be weak.

    When `reducing`, sums and products of integers have 64 bits, as in NumPy's reductions.
    """
    seen = [computed_as(WEAK.get(dtype, dtype), compute_dtype) for dtype in dtypes]
    arguments = tuple(numba.from_dtype(np.dtype(dtype)) for dtype in seen)
    with function.compiling(seen):
        dispatcher = function.linked(_jit)
        dispatcher.compile(arguments)
    compiled = dispatcher.overloads[arguments]
    numbas = _name(compiled.signature.return_type)
    if numbas is None:
        raise function.refusal(seen, not_a_number(compiled.signature.return_type))
    given = [_PYTHON if dtype in WEAK else frozenset({dtype}) for dtype in dtypes]
    flow = _Flow(compiled.type_annotation, given, reducing, capped=compute_dtype is None)
    (dtype,) = flow.combined(flow.returned(), numbas)
    if isinstance(dtype, str):
        return dtype
    inputs = promote(dtypes)
    if kind(numbas) < REAL or kind(inputs) < REAL:
        return numbas
    return promote([inputs, "complex"]) if kind(numbas) == COMPLEX else real_part(inputs)


def not_a_number(returned: Any) -> str:
    """The cause to report for a function that returns this Numba type."""
    if isinstance(returned, types.Optional | types.NoneType):
        return "it can end without returning a number"
    return f"it returns {returned}; expected one number (use guvectorize for several results)"


def _name(numba_type: Any) -> str | None:
    name = str(types.unliteral(numba_type))
    return name if name in ITEMSIZE else None


def _of_constant(value: Any) -> Origins:
    if isinstance(value, np.generic | np.ndarray):
        return frozenset({value.dtype.name}) if value.dtype.name in ITEMSIZE else frozenset()
    if isinstance(value, tuple):
        return frozenset().union(*map(_of_constant, value))
    return frozenset({value}) if type(value) is int else _PYTHON


class _Flow:
    """The origins of each variable of a typed function, found by iterating to a fixed point."""

    def __init__(
        self, typed: Any, arguments: Sequence[Origins], reducing: bool, capped: bool
    ) -> None:
        self._types, self._calls = typed.typemap, typed.calltypes
        self._statements = [x for _, block in sorted(typed.blocks.items()) for x in block.body]
        self._arguments, self._reducing, self._capped = arguments, reducing, capped
        self._origins: dict[str, Origins] = {}

    def returned(self) -> Origins:
        before = None
        while before != self._origins:
            before = dict(self._origins)
            for statement in self._statements:
                if isinstance(statement, ir.Assign):
                    name = statement.target.name
                    found = self._of(statement.value, self._types[name])
                    if found is not None:
                        self._origins[name] = found | self._origins.get(name, found)
        returns = (x.value.name for x in self._statements if isinstance(x, ir.Return))
        return frozenset().union(*(self._origins.get(name, _PYTHON) for name in returns))

    def combined(self, origins: Origins, numbas: str) -> Origins:
        """The origin of a number that is computed from `origins`, and to Numba is `numbas`."""
        firm = [x for x in origins if isinstance(x, str)]
        wanted = kind(numbas)
        if wanted == BOOLEAN:
            return frozenset({numbas})
        if not firm:
            return _PYTHON
        dtype = promote(firm)
        if kind(dtype) == BOOLEAN or wanted == INTEGER < kind(dtype):
            return _PYTHON
        if wanted == INTEGER:
            limits = np.iinfo(dtype)
            loose = origins.difference(firm)
            fits = all(isinstance(x, int) and limits.min <= x <= limits.max for x in loose)
            return frozenset({dtype if fits else numbas})
        if kind(dtype) == INTEGER:
            return frozenset({numbas})
        dtype = promote([dtype, "complex"]) if wanted == COMPLEX else real_part(dtype)
        return frozenset({numbas if self._capped and ITEMSIZE[numbas] < ITEMSIZE[dtype] else dtype})

    def _of(self, value: Any, numba_type: Any) -> Origins | None:
        """The origins of an assigned value; None until those of its operands are known."""
        if isinstance(value, ir.Arg):
            return self._arguments[value.index] if value.index < len(self._arguments) else _PYTHON
        if isinstance(value, ir.Const | ir.Global | ir.FreeVar):
            return _of_constant(value.value)
        if isinstance(value, ir.Var):
            return self._origins.get(value.name)
        if isinstance(numba_type, types.DictType):
            return frozenset(filter(None, map(_name, numba_type.keyvalue_type)))
        if isinstance(numba_type, _MUTABLE):
            return frozenset(filter(None, [_name(numba_type.dtype)]))
        numbas, operands = _name(numba_type), value.list_vars()
        if value.op == "call":
            operands = [x for x in operands if x.name != value.func.name]
        elif value.op in ("getitem", "static_getitem"):
            operands = [value.value]
        if not all(x.name in self._origins for x in operands):
            return None
        origins = frozenset().union(*(self._origins[x.name] for x in operands))
        if value.op == "call" and (called := self._of_call(value, numba_type)) is not None:
            return called
        if numbas is None or value.op == "cast":
            return origins
        grows = value.op in ("binop", "inplace_binop") and value.fn in _GROWING
        if self._reducing and kind(numbas) == INTEGER and grows:
            return frozenset({numbas})
        return self.combined(origins, numbas)

    def _of_call(self, call: Any, numba_type: Any) -> Origins | None:
        """None where the callee is one that promotes its arguments."""
        callee = self._types[call.func.name]
        if isinstance(callee, types.Function):
            return _PYTHON if callee.typing_key in _MAKE_PYTHON_NUMBERS else None
        if isinstance(numba_type, types.Generator):
            numba_type, callee = numba_type.yield_type, None
        # A dispatcher that cannot compile has signatures, and one read from disk has no code.
        if isinstance(callee, types.Dispatcher) and callee.dispatcher._can_compile:
            compiled = callee.dispatcher.overloads.get(tuple(self._calls[call].args))
            typed = compiled and compiled.type_annotation
            plain = not (
                call.kws or call.vararg or callee.dispatcher.py_func.__code__.co_flags & CO_VARARGS
            )
            if plain and hasattr(typed, "typemap"):
                given = [self._origins[x.name] for x in call.args]
                return _Flow(typed, given, self._reducing, self._capped).returned()
        parts = numba_type if isinstance(numba_type, types.BaseTuple) else [numba_type]
        return frozenset(filter(None, map(_name, parts)))
