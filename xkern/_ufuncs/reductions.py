"""`reduce` and `accumulate` of a binary ufunc."""

from __future__ import annotations

import contextlib
import functools
import math
import numbers
import operator
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from xkern._call import Call, Label, Shape
from xkern._contract import Array, FrozenMap
from xkern._dtypes import working_type
from xkern._ops.shapes import cached_by_shape
from xkern._options import Options
from xkern._primitives.user_functions import fold_primitive, folded_axes
from xkern._ufuncs.definition import Types
from xkern._ufuncs.operands import Operands, Out, split_outputs, stored_type
from xkern._ufuncs.promotion import COMPLEX, INTEGER, WEAK, can_cast, computed_as, dtype_name, kind
from xkern._ufuncs.signatures import choose

if TYPE_CHECKING:
    from xkern._ufuncs.ufunc import Ufunc


def require_binary(ufunc: Ufunc, method: str) -> None:
    if ufunc.nin != 2:
        raise ValueError(f"{method} needs a function of 2 inputs; {ufunc.__name__} has {ufunc.nin}")


def reduce(
    options: Options,
    ufunc: Ufunc,
    x: Any,
    axis: Any,
    keepdims: Any,
    initial: Any,
    dtype: Any,
    out: Any,
) -> Array:
    operands, types = _prepare(options, ufunc, "reduce", x, dtype, out)
    (shape,), name = operands.shapes, ufunc.__name__
    if not isinstance(keepdims, int | np.bool_):
        raise TypeError(f"keepdims is {keepdims!r}; expected True or False: give dtype by keyword")
    if axis is None or (not shape and axis in (0, -1)):
        axis = tuple(range(len(shape)))
    axes = normalised_axes(name, axis if isinstance(axis, tuple | list) else (axis,), len(shape))
    if len(axes) > 1 and not ufunc._reorderable:
        raise ValueError(
            f"{name} is not reorderable, so it reduces at most one axis; declare it with "
            'identity= (a number, or "reorderable")'
        )
    (seen,) = types.outputs
    start = _identity(ufunc, seen) if initial is ... else _start(ufunc, initial, seen)
    if start is None and any(shape[at] == 0 for at in axes):
        raise ValueError(
            f"{name} cannot reduce an empty axis, because it has no identity; give initial="
        )
    call = _fold_call(ufunc, types, len(shape), axes, bool(keepdims), start, operands.outs[0])
    return operands.deliver(call, types.inputs)[0]


def accumulate(options: Options, ufunc: Ufunc, x: Any, axis: Any, dtype: Any, out: Any) -> Array:
    operands, types = _prepare(options, ufunc, "accumulate", x, dtype, out)
    rank = len(operands.shapes[0])
    axes = normalised_axes(ufunc.__name__, (0 if axis is None and rank == 1 else axis,), rank)
    call = _fold_call(ufunc, types, rank, axes, None, None, operands.outs[0])
    return operands.deliver(call, types.inputs)[0]


def normalised_axes(name: str, axes: Sequence[Any], rank: int) -> Shape:
    """`axes` as positions from 0, in the order given."""
    try:
        found = [operator.index(axis) for axis in axes]
    except TypeError:
        given = axes[0] if len(axes) == 1 else axes
        raise TypeError(f"{name} got the axis {given!r}; expected an integer") from None
    for axis in found:
        if not -rank <= axis < rank:
            raise np.exceptions.AxisError(axis, rank, name)
    positions = tuple(axis % rank for axis in found)
    if len(set(positions)) < len(positions):
        raise ValueError(f"{name} got the axes {tuple(found)}, which repeat one; name each once")
    return positions


def _prepare(
    options: Options, ufunc: Ufunc, method: str, x: Any, dtype: Any, out: Any
) -> tuple[Operands, Types]:
    require_binary(ufunc, method)
    operands = Operands(("x",), *split_outputs(ufunc._function, (x,), out, 1, 1), options)
    (given,), compute = operands.dtypes, options.compute_dtype
    given, dtype = WEAK.get(given, given), None if dtype is None else dtype_name(dtype)
    stored = operands.outs[0].dtype if operands.outs[0] else given
    key = "fold", given, stored, dtype, compute
    if key not in ufunc._types:
        result = _folded_type(ufunc, given, dtype, compute)
        if dtype is None and stored != given and can_cast(given, stored, "safe"):
            # As in NumPy, a wider `out` widens the partial results, if the function allows.
            with contextlib.suppress(TypeError):
                wider = _folded_type(ufunc, stored, None, compute)
                result = wider if can_cast(wider, stored, "same_kind") else result
        seen = (computed_as(result, compute),)
        ufunc._types[key] = Types(seen, seen, (result,))
    return operands, ufunc._types[key]


def _folded_type(ufunc: Ufunc, given: str, dtype: str | None, compute: str | None) -> str:
    """The one type of the elements, the partial results and the result."""
    name = ufunc.__name__
    if dtype and kind(dtype) < kind(given) == COMPLEX:
        raise TypeError(f"dtype is {dtype}, which would drop the imaginary parts that {name} gets")
    if ufunc._signatures:
        closed = [x for x in ufunc._signatures if len({*x.inputs, *x.outputs}) == 1]
        if not closed:
            raise TypeError(f"{name} cannot reduce: no signature has one type throughout")
        closed = [x._replace(outputs=x.inputs[:1]) for x in closed]
        return choose(name, closed, (dtype or given,) * 2, dtype).inputs[0]
    if dtype:
        return dtype
    from xkern._ufuncs.inference import result_type

    while (result := result_type(ufunc._function, (given,) * 2, compute, reducing=True)) != given:
        if not can_cast(given, result, "safe"):
            raise TypeError(
                f"{name} turns {given} into {result}, so it cannot take its own results; give "
                "dtype= to convert the elements first"
            )
        given = result
    return given


@functools.lru_cache(maxsize=256)
def _identity(ufunc: Ufunc, dtype: str) -> bytes | None:
    return _start(ufunc, ..., dtype)


def _start(ufunc: Ufunc, initial: Any, dtype: str) -> bytes | None:
    """The first value of a reduction, as bytes: as keys, 0.0 equals -0.0 and NaN nothing."""
    value = ufunc.identity if initial is ... else initial
    if value is None:
        return None
    if isinstance(value, np.generic | np.ndarray) and not value.shape:
        value = value.item()
    if not isinstance(value, numbers.Number):
        raise TypeError(f"initial is a {type(value).__name__}; {ufunc.__name__} expected a number")
    number: Any = value
    fits = kind(dtype) == COMPLEX or not number.imag
    if fits and kind(dtype) == INTEGER:
        limits, number = np.iinfo(dtype), number.real
        if abs(number) == math.inf:
            number = limits.max if number > 0 else limits.min
        elif initial is ... and number == -1:
            number = limits.max if limits.min == 0 else -1  # All bits set.
        fits = limits.min <= number <= limits.max and number == int(number)
    if fits:
        with np.errstate(over="ignore"):
            return np.asarray(number if kind(dtype) == COMPLEX else number.real, dtype).tobytes()
    if initial is ...:
        return None
    raise ValueError(
        f"initial is {initial!r}, which the {dtype} reduction by {ufunc.__name__} cannot hold; "
        "give a dtype= that can"
    )


@cached_by_shape
def _fold_call(
    ufunc: Ufunc,
    types: Types,
    rank: int,
    axes: Shape,
    keepdims: bool | None,
    start: bytes | None,
    out: Out | None,
) -> Call:
    """With `keepdims` None, the call is `accumulate`."""
    folded = dict(zip(sorted(axes), folded_axes(len(axes)), strict=True))
    labels: tuple[Label, ...] = tuple(folded.get(at, at) for at in range(rank))
    result = labels
    if keepdims is not None:
        result = tuple(
            -1 - axes.index(at) if at in folded else at
            for at in range(rank)
            if keepdims or at not in folded
        )
    function, (dtype,) = ufunc._function, types.outputs
    return Call(
        fold_primitive(len(axes), rank - len(axes), keepdims is None),
        (labels,),
        (result,),
        (stored_type(function, types.results[0], out),),
        working_type(dtype, None),
        FrozenMap[Any](
            function=function, dtype=dtype, initial=start, reorderable=ufunc._reorderable
        ),
        tuple((label, 1) for label in result if label not in labels),
    )
