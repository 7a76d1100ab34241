"""The object that `vectorize` returns."""

from __future__ import annotations

import numbers
from collections.abc import Mapping, Sequence
from typing import Any, Unpack

import numpy as np

from xkern._call import Call, Shape, batch_labels
from xkern._contract import Array, FrozenMap
from xkern._dtypes import working_type
from xkern._entry import enter
from xkern._ops.shapes import cached_by_shape
from xkern._options import OptionKeywords, Options
from xkern._primitives.user_functions import map_primitive
from xkern._ufuncs import reductions
from xkern._ufuncs.definition import Definition, Types
from xkern._ufuncs.function import UserFunction
from xkern._ufuncs.operands import Operands, Out, broadcast, split_outputs, stored_type
from xkern._ufuncs.promotion import WEAK, can_cast, computed_as, dtype_name, kind, settled
from xkern._ufuncs.signatures import choose, parse_scalar_signatures


class Ufunc(Definition):
    """A scalar function, applied to each element of broadcast arrays."""

    nout = 1
    signature = None

    def __init__(
        self, python: Any, signatures: Any, identity: Any, keywords: Mapping[str, Any]
    ) -> None:
        super().__init__(python, keywords)
        self.nin = len(self._names)
        self._declare(parse_scalar_signatures(self.__name__, signatures, self.nin))
        self._given = signatures, identity
        self._reorderable = identity is not None
        self.identity = (
            None if isinstance(identity, str) and identity == "reorderable" else identity
        )
        if self.identity is not None and not isinstance(identity, numbers.Number | np.bool_):
            raise ValueError(
                f'the identity of {self.__name__} is {identity!r}; expected a number, "reorderable"'
                " or None"
            )

    def __repr__(self) -> str:
        return f"<xkern ufunc {self.__name__!r}>"

    def __call__(
        self, *args: Any, out: Any = None, dtype: Any = None, **options: Unpack[OptionKeywords]
    ) -> Array:
        """The function of each element, in `out` if that is given, by keyword or after the inputs.

        `dtype` is the result's type. `xkern.options` describes the other keywords.
        """
        return enter(_apply, options, self, args, out, dtype, False)

    def outer(
        self,
        x: Array,
        y: Array,
        /,
        *,
        out: Any = None,
        dtype: Any = None,
        **options: Unpack[OptionKeywords],
    ) -> Array:
        """The function of every pair of elements, with the shape `x.shape + y.shape`."""
        return enter(_apply, options, self, (x, y), out, dtype, True)

    def reduce(
        self,
        x: Array,
        axis: int | Sequence[int] | None = 0,
        keepdims: bool = False,
        initial: Any = ...,
        *,
        dtype: Any = None,
        out: Any = None,
        **options: Unpack[OptionKeywords],
    ) -> Array:
        """Fold `x` along an axis, several, or all of them with `axis=None`.

        It starts from `initial`, else from the identity, else from the first element. Without
        `identity=` the fold runs from left to right, and along one axis only.
        """
        return enter(reductions.reduce, options, self, x, axis, keepdims, initial, dtype, out)

    def accumulate(
        self,
        x: Array,
        axis: int = 0,
        dtype: Any = None,
        out: Any = None,
        **options: Unpack[OptionKeywords],
    ) -> Array:
        """Every partial result of the fold along `axis`, starting from the first element."""
        return enter(reductions.accumulate, options, self, x, axis, dtype, out)

    @property
    def _numba_type_(self) -> Any:
        """Lets code that Numba compiles call the function on numbers."""
        from xkern._ufuncs.inference import dispatcher_type

        return dispatcher_type(self._function)

    def _recipe(self) -> tuple[Any, ...]:
        return self.py_func, *self._given, self._function.options

    def _resolve(self, dtypes: tuple[str, ...], dtype: str | None, compute: str | None) -> Types:
        key = dtypes, dtype, compute
        if key not in self._types:
            inputs, result = self._loop(dtypes, dtype, compute)
            seen = tuple(computed_as(WEAK.get(x, x), compute) for x in inputs)
            self._types[key] = Types(seen, (computed_as(result, compute),), (result,))
        return self._types[key]

    def _loop(
        self, dtypes: tuple[str, ...], dtype: str | None, compute: str | None
    ) -> tuple[Sequence[str], str]:
        if self._signatures:
            signature = choose(self.__name__, self._signatures, dtypes, dtype)
            if signature.outputs:
                return signature.inputs, signature.outputs[0]
        from xkern._ufuncs.inference import result_type

        inputs = signature.inputs if self._signatures else settled(dtypes)
        natural = result_type(self._function, inputs, compute)
        if dtype is None:
            return inputs, natural
        if not can_cast(natural, dtype, "same_kind"):
            raise TypeError(
                f"dtype is {dtype}, which cannot hold the {natural} results of {self.__name__}; "
                "convert the result instead"
            )
        if self._signatures or natural == "bool":
            return inputs, dtype
        # Arguments of a lower kind may be counts or flags, so they stay what they are.
        top = max(map(kind, inputs))
        fits = [kind(x) == top and can_cast(x, dtype, "same_kind") for x in inputs]
        return [dtype if fit else x for x, fit in zip(inputs, fits, strict=True)], dtype


def _apply(
    options: Options, ufunc: Ufunc, values: Sequence[Any], out: Any, dtype: Any, outer: bool
) -> Array:
    function = ufunc._function
    if outer:
        reductions.require_binary(ufunc, "outer")
    values, outs = split_outputs(function, values, out, ufunc.nin, 1)
    operands = Operands(ufunc._names, values, outs, options)
    dtype = None if dtype is None else dtype_name(dtype)
    types = ufunc._resolve(operands.dtypes, dtype, options.compute_dtype)
    if dtypes := operands.widened(types.inputs):
        # As in NumPy, `x < 300` and `x / 300` work for bytes, and `x + 300` does not.
        wider = ufunc._resolve(dtypes, dtype, options.compute_dtype)
        if ufunc._signatures or wider.results == types.results:
            types = wider
    call = _map_call(function, ufunc._names, types, operands.shapes, operands.outs[0], outer)
    if outs[0] is None and not outer and (model := _transposed(values)) is not None:
        (shape,) = call.result_shapes(operands.shapes)
        if model.shape == tuple(shape) and types.results[0] != "bfloat16" and not options.device:
            out = np.empty_like(model, types.results[0])
            return _apply(options, ufunc, values, out, dtype, False)
    return operands.deliver(call, types.inputs)[0]


def _transposed(values: Sequence[Any]) -> np.ndarray | None:
    """The largest NumPy input, if none of that size is in C order.

    A result that is laid out like it, as NumPy's would be, is written without transposing.
    """
    arrays = [x for x in values if type(x) is np.ndarray]
    if all(x.flags.c_contiguous for x in arrays):
        return None
    size = max(x.size for x in arrays)
    largest = [x for x in arrays if x.size == size]
    for x in largest:
        strides = [abs(stride) for stride, n in zip(x.strides, x.shape, strict=True) if n > 1]
        if 0 in strides or strides == sorted(strides, reverse=True):
            return None
    plain = all(type(x) is np.ndarray or isinstance(x, numbers.Number) for x in values)
    return largest[0] if plain else None


@cached_by_shape
def _map_call(
    function: UserFunction,
    names: Sequence[str],
    types: Types,
    shapes: Sequence[Shape],
    out: Out | None,
    outer: bool,
) -> Call:
    labels = [batch_labels(len(shape)) for shape in shapes]
    batches = dict(zip(names, shapes, strict=True))
    if outer:
        labels[0] = batch_labels(len(shapes[0]) + len(shapes[1]))[: len(shapes[0])]
        batches = {"the result": (*shapes[0], *shapes[1])}
    shape = broadcast(function, batches)
    if out is not None:
        shape = broadcast(function, {"the result": shape, "out": out.shape})
    result, rank = batch_labels(len(shape)), len(shape)
    return Call(
        map_primitive(len(shapes), rank),
        tuple(labels),
        (result,),
        (stored_type(function, types.results[0], out),),
        working_type(types.outputs[0], None),
        FrozenMap[Any](function=function, inputs=types.inputs, outputs=types.outputs, rank=rank),
        () if out is None else tuple(zip(result, shape, strict=True)),
    )
