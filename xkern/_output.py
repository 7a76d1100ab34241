"""Delivers an operation's one result, into `out` if the user gave one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xkern._arguments import Arguments
from xkern._call import Call, Shape
from xkern._contract import Array
from xkern._dispatch import execute, run
from xkern._dtypes import ITEMSIZE
from xkern._interop import find_library, streams
from xkern._interop.adoption import adopt
from xkern._interop.library import Library
from xkern._runners import Operands
from xkern._wiring import View


def deliver(args: Arguments, call: Call, operands: Operands, out: Any = None) -> Array:
    """The single result of `call`, as the user's kind of array."""
    if out is None:
        return args.restore(run(call, operands, args.options)[0])
    (shape,) = call.result_shapes(None if x is None else x.shape for x in operands)
    return Output(args, out, shape, call.result_dtypes[0]).fill(call, operands)


class Output:
    """A user's `out`, checked."""

    def __init__(self, args: Arguments, out: Any, shape: Shape, dtype: str) -> None:
        library = args.library
        viewed = library.has_namespace and find_library(out) is not library
        item = adopt("out", out, own_namespace=not library.addressable, arithmetic=viewed)
        own = item.origin or item.library
        if item.loose or item.library is not library:
            raise TypeError(
                f"out is a {type(out).__name__}; expected a {library.title} array, like the inputs"
            )
        if library.name in ("jax", "dask"):
            raise TypeError(
                f"out is given, but {library.title} arrays cannot be written; use the result"
            )
        if library.records([*args.arrays, item.array]):
            raise ValueError(
                "out is given while gradients are recorded; "
                "use the result, or call under torch.no_grad()"
            )
        if refusal := library.refusal(item.array):
            raise TypeError(f"out {refusal}")
        if (place := library.place(item.array)) != library.place(args.like):
            raise ValueError(
                f"out is on {place} but the inputs are on {library.place(args.like)}; "
                "allocate it there"
            )
        if library.intercepts([*args.arrays, item.array]):
            # A traced array has no memory to look at, and is written by the library's own copy.
            view = View.contiguous(item.array.shape, library.dtype(item.array))
            view = view._replace(direct=False)
        else:
            view = library.view(item.array)
        if view.shape != tuple(shape):
            raise ValueError(f"out has shape {view.shape}; the result has shape {tuple(shape)}")
        if view.dtype != dtype:
            raise TypeError(f"out has dtype {view.dtype}; the result has dtype {dtype}")
        # A view through DLPack may be read-only though the user's array is not.
        self._foreign = own.has_namespace and not own.addressable
        if item.read_only or not own.writable(out if self._foreign else item.array):
            raise ValueError("out is read-only; pass a writable array")
        if _may_overlap_itself(view):
            raise ValueError(
                "out is broadcast or a sliding window, so its elements share memory; pass a copy"
            )
        self._args, self._out, self._array, self._view = args, out, item.array, view
        self._stream = item.stream

    def fill(self, call: Call, operands: Operands) -> Any:
        """Write the result of `call`, and return the user's object."""
        return Output.fill_all(self._args, call, operands, [self])[0]

    @staticmethod
    def fill_all(
        args: Arguments, call: Call, operands: Operands, outputs: Sequence[Output | None]
    ) -> list[Any]:
        """The results of `call` for the user, each in its output where that is not None."""
        library = args.library
        given = [(at, output) for at, output in enumerate(outputs) if output]
        if not given or not all(x._takes(call, at, operands, outputs) for at, x in given):
            pairs = zip(outputs, run(call, operands, args.options), strict=True)
            return [output.assign(x) if output else args.restore(x) for output, x in pairs]
        arrays = [output and output._array for output in outputs]
        if len(given) < len(outputs):
            shapes = call.result_shapes(None if x is None else x.shape for x in operands)
            triples = zip(outputs, shapes, call.result_dtypes, strict=True)
            arrays = [x._array if x else library.empty(s, t, args.like) for x, s, t in triples]
        for _, output in given:
            output._order(before=True)
        execute(library, args.like, call, operands, args.options, arrays)
        for _, output in given:
            library.wrote(output._array)
        pairs = zip(outputs, arrays, strict=True)
        return [output._finish() if output else args.restore(x) for output, x in pairs]

    def _takes(
        self, call: Call, at: int, operands: Operands, outputs: Sequence[Output | None]
    ) -> bool:
        """Whether a kernel can write result `at` straight into this array."""
        if self._foreign or not self._view.direct:
            return False
        others = [x._array for x in outputs if x and x is not self]
        for x, labels in zip(operands, call.operands, strict=True):
            if not (call.primitive.in_place and labels == call.results[at] and self._is(x)):
                others.append(x)
        return not self._overlaps(others)

    def _is(self, x: Array) -> bool:
        library = self._args.library
        return library.address(x) == library.address(self._array) and library.view(x) == self._view

    def assign(self, result: Array) -> Any:
        """Copy `result` in, and return the user's object."""
        if self._foreign:
            self._out[...] = self._args.restore(result)
            return self._out
        self._order(before=True)
        self._args.library.assign(self._array, result)
        return self._finish()

    def _finish(self) -> Any:
        self._order(before=False)
        self._args.restore(self._array)
        return self._out

    def _order(self, before: bool) -> None:
        if self._stream is not None:
            library, like = self._args.library, self._args.like
            pair = (library.stream(like), self._stream)
            streams.wait(library.device(like), *(pair if before else pair[::-1]))

    def _overlaps(self, operands: Sequence[Array | None]) -> bool:
        library = self._args.library
        start, stop = _extent(library, self._array)
        extents = (_extent(library, x) for x in operands if x is not None)
        return any(low < stop and start < high for low, high in extents)


def _may_overlap_itself(view: View) -> bool:
    """Slices and transposes of a plain array step over all that their inner axes span."""
    span = 0
    for stride, n in sorted(zip(map(abs, view.strides), view.shape, strict=True)):
        if n > 1 and stride <= span:
            return 0 not in view.shape
        span += (n - 1) * stride
    return False


def _extent(library: Library, x: Array) -> tuple[int, int]:
    """Addresses between which all of `x` lies."""
    view: View = library.view(x)
    size = ITEMSIZE[view.dtype]
    # Strides of an indirect view count bytes or elements: taken as elements, they cover both.
    spans = [(n - 1) * stride * size for n, stride in zip(view.shape, view.strides, strict=True)]
    first = library.address(x)
    return first + sum(s for s in spans if s < 0), first + sum(s for s in spans if s > 0) + size
