"""Calls from compiled code to a ufunc that has signatures."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numba
import numpy as np
from numba.core import cgutils, types
from numba.extending import intrinsic

from xkern._dtypes import ITEMSIZE
from xkern._ufuncs.promotion import computed_as
from xkern._ufuncs.signatures import Signature, choose

if TYPE_CHECKING:
    from xkern._ufuncs.function import UserFunction

_AS_NUMBERS = {"int64": "int", "float64": "float", "complex128": "complex"}


def with_casts(function: UserFunction, jit: Callable[..., Any]) -> Any:
    """A function that converts its arguments and result as the best signature says."""
    body = function.linked(jit)
    if not hasattr(body, "py_func"):  # Nothing is compiled in Numba's simulator.
        return body

    @intrinsic(target="generic")
    def converted(typing: Any, args: Any) -> Any:
        kinds = types.Tuple(list(map(_numba_type, _signature(function, args).inputs)))

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            triples = zip(cgutils.unpack_tuple(builder, values[0]), args, kinds, strict=True)
            return context.make_tuple(builder, kinds, [context.cast(builder, *x) for x in triples])

        return kinds(args), generate

    @intrinsic(target="generic")
    def returned(typing: Any, args: Any, value: Any) -> Any:
        outputs = _signature(function, args).outputs
        kind = _numba_type(outputs[0]) if outputs else value

        def generate(context: Any, builder: Any, _: Any, values: Any) -> Any:
            return context.cast(builder, values[1], value, kind)

        return kind(args, value), generate

    return jit(lambda *args: returned(args, body(*converted(args))))


def _signature(function: UserFunction, args: Any) -> Signature:
    given = [str(types.unliteral(x)) for x in args]
    count = len(function.signatures[0].inputs)
    if len(given) != count or not set(given) <= ITEMSIZE.keys():
        raise function.refusal(given, f"compiled code must call it with {count} numbers")
    try:
        return choose(function.name, function.signatures, given, None)
    except TypeError:
        # Constants and intermediate values have Numba's widest types.
        weak = [_AS_NUMBERS.get(x, x) for x in given]
        return choose(function.name, function.signatures, weak, None)


def _numba_type(dtype: str) -> Any:
    return numba.from_dtype(np.dtype(computed_as(dtype)))
