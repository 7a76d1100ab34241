"""The arguments and outputs of one call of a user's function."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._arguments import gather
from xkern._call import Call, Shape
from xkern._contract import Array
from xkern._dispatch import run
from xkern._dtypes import ITEMSIZE
from xkern._interop import BY_TYPE
from xkern._interop.adoption import adopt, is_loose
from xkern._interop.library import Library
from xkern._ops.shapes import broadcast_batches
from xkern._options import Options
from xkern._output import Output
from xkern._ufuncs.function import UserFunction
from xkern._ufuncs.promotion import INTEGER, REAL, can_cast, kind

_DTYPES = frozenset(ITEMSIZE)
_PYTHON_NUMBERS = (int, float, complex)

_names: dict[tuple[Library, Any], str] = {}


class Out(NamedTuple):
    """What a call needs to know of an array that is to receive a result."""

    shape: Shape
    dtype: str


class Operands:
    """The arguments of one call. Numbers and sequences join the arrays once types are known."""

    def __init__(
        self, names: Sequence[str], values: Sequence[Any], outs: Sequence[Any], options: Options
    ) -> None:
        self._names, self._outs = names, outs
        self._loose: dict[int, Any] = {}
        firm = list(values)
        for at, x in enumerate(values):
            if type(x) in BY_TYPE:
                continue
            if x is None:
                raise TypeError(f"{names[at]} is None; expected an array or a number")
            if is_loose(x):
                firm[at] = None
                self._loose[at] = x if type(x) in _PYTHON_NUMBERS else _on_host(names[at], x)
        if len(self._loose) == len(values):
            names, firm = ["out"], [next((x for x in outs if x is not None), np.empty(0))]
        self._args = args = gather(names, firm, options, dtypes=_DTYPES)
        self._arrays = [
            self._loose[at] if at in self._loose else args.arrays[at] for at in range(len(values))
        ]
        self.shapes: tuple[Shape, ...] = tuple([getattr(x, "shape", ()) for x in self._arrays])
        self.dtypes = tuple(
            [
                _loose_type(x) if at in self._loose else _dtype(args.library, x)
                for at, x in enumerate(self._arrays)
            ]
        )
        """Those of Python numbers are weak."""
        for at, x in self._loose.items():
            if type(x) is int and abs(x) >= 2**63 and max(map(kind, self.dtypes)) >= REAL:
                self.dtypes = (*self.dtypes[:at], "float", *self.dtypes[at + 1 :])
        self.outs = tuple([None if x is None else _describe(x) for x in outs])

    def widened(self, seen: Sequence[str]) -> tuple[str, ...] | None:
        """`dtypes` with 64 bits for each Python integer that `seen` cannot hold; None if none."""
        wide = {
            at: "int64" if x < 2**63 else "uint64"
            for at, x in self._loose.items()
            if _overflows(x, seen[at])
        }
        return tuple(wide.get(at, x) for at, x in enumerate(self.dtypes)) if wide else None

    def deliver(self, call: Call, seen: Sequence[str]) -> list[Any]:
        """Run `call`, with Python numbers in the types `seen`, and hand back its results."""
        args, arrays = self._args, self._arrays
        for at, x in self._loose.items():
            if _overflows(x, seen[at]):
                raise OverflowError(
                    f"{self._names[at]} is {x}, which {call.params['function']} would get as "
                    f"{seen[at]}; convert the arguments to a type that holds it"
                )
            with np.errstate(over="ignore"):
                host = x if isinstance(x, np.ndarray) else np.asarray(x, seen[at])
            arrays[at] = args.library.from_host(host, args.like)
        if not any(self.outs):
            return [_unboxed(args.restore(x)) for x in run(call, arrays, args.options)]
        shapes = call.result_shapes(self.shapes)
        triples = zip(self._outs, shapes, call.result_dtypes, strict=True)
        outputs = [None if x is None else Output(args, x, s, t) for x, s, t in triples]
        results = Output.fill_all(args, call, arrays, outputs)
        return [x if output else _unboxed(x) for x, output in zip(results, outputs, strict=True)]


def split_outputs(
    function: UserFunction, values: Sequence[Any], out: Any, inputs: int, outputs: int
) -> tuple[Sequence[Any], Sequence[Any]]:
    """The inputs, and an array or None for each output, which may follow them by position."""
    if not inputs <= len(values) <= inputs + outputs:
        raise TypeError(
            f"{function} takes {inputs} inputs and up to {outputs} outputs, but got "
            f"{len(values)} arguments"
        )
    if out is None:
        return values[:inputs], (*values[inputs:], *[None] * (inputs + outputs - len(values)))
    if len(values) > inputs:
        raise TypeError(f"{function} got its outputs both by position and as out; give them once")
    outs = out if isinstance(out, tuple) else (out,)
    if len(outs) != outputs:
        raise ValueError(f"out has {len(outs)} arrays; {function} needs a tuple of {outputs}")
    return values, outs


def stored_type(function: UserFunction, dtype: str, out: Out | None) -> str:
    """The type in which a result of type `dtype` is stored."""
    if out is None:
        return dtype
    if not can_cast(dtype, out.dtype, "same_kind"):
        raise TypeError(
            f"out has dtype {out.dtype}, which cannot hold the {dtype} results of {function}; "
            f"pass an array of {dtype}"
        )
    return out.dtype


def broadcast(function: UserFunction, batches: dict[str, Shape], what: str = "shapes") -> Shape:
    try:
        return broadcast_batches(batches)
    except ValueError:
        listed = ", ".join(f"{name} {tuple(shape)}" for name, shape in batches.items())
        raise ValueError(
            f"{function} got {what} that do not broadcast: {listed}; counted from the last, "
            "their lengths must be equal or 1"
        ) from None


def _overflows(x: Any, dtype: str) -> bool:
    if type(x) is not int or kind(dtype) != INTEGER:
        return False
    span = 1 << 8 * ITEMSIZE[dtype]
    least = 0 if dtype.startswith("u") else -span // 2
    return not least <= x < least + span


def _on_host(name: str, x: Any) -> np.ndarray:
    array = adopt(name, x, own_namespace=False, arithmetic=False).array
    if array.dtype.name not in _DTYPES:
        raise TypeError(f"{name} has dtype {array.dtype}; expected numbers or booleans")
    return array


def _dtype(library: Library, x: Array) -> str:
    """`library.dtype`, remembered: NumPy takes microseconds to spell a type's name."""
    if not library.addressable:
        return library.dtype(x)
    key = library, x.dtype
    if key not in _names:
        _names[key] = library.dtype(x)
    return _names[key]


def _loose_type(x: Any) -> str:
    return x.dtype.name if isinstance(x, np.ndarray) else type(x).__name__


def _describe(out: Any) -> Out:
    item = adopt("out", out, own_namespace=False, arithmetic=False)
    dtype = item.library.dtype(item.array)
    if item.loose or dtype not in _DTYPES:
        raise TypeError(f"out is a {type(out).__name__} of {dtype}; expected an array of numbers")
    return Out(tuple(item.array.shape), dtype)


def _unboxed(x: Array) -> Any:
    """NumPy's ufuncs give a scalar in place of a 0-d array."""
    return x[()] if type(x) is np.ndarray and not x.shape else x
