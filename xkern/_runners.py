"""Runs a plan on a call's arrays: allocates, loops over leftover axes and orders streams."""

from __future__ import annotations

import abc
import dataclasses
import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from xkern._contract import Array, ArrayPlan, Plan, Spec
from xkern._dtypes import ITEMSIZE
from xkern._interop import streams
from xkern._interop.library import Library, numpy_dtype
from xkern._interop.numpy_arrays import LIBRARY as NUMPY
from xkern._interop.numpy_arrays import address_of
from xkern._options import Stream
from xkern._progress import with_progress
from xkern._wiring import View, Wired, Wiring

SCRATCH_ALIGNMENT = 256
PARAMETERS = slice(2, 5)
"""The operands that `on_numbers` takes by value."""

Operands = Sequence[Array | None]
NativeCall = Callable[[Operands], Sequence[Array] | None]
"""Gives new results if the operands have the layouts that it was made for, and otherwise None."""


class Runner(abc.ABC):
    """A call that is ready to run on arrays laid out like those that it was prepared for."""

    backend = ""
    """The name of the backend whose plan it runs directly."""

    @abc.abstractmethod
    def __call__(
        self, operands: Operands, addresses: list[int], like: Array, out: Sequence[Array] | None
    ) -> Sequence[Array]:
        """The results, in `out` if given. `like` is an operand, and tells the device."""

    def native_maker(self) -> Callable[..., NativeCall] | None:
        """What makes the whole call one function for some host operands, if its backend can.

        It may also be given the `finish` of an `Access`.
        """
        return None


class PointerRunner(Runner):
    """Runs a `Plan`."""

    def __init__(
        self, plan: Plan, spec: Spec, wiring: Wiring, library: Library, stream: Stream | None
    ) -> None:
        # A scheduler's scratch is on its targets, where it allocates for itself.
        self.scratch_bytes = 0 if spec.targets else plan.scratch_bytes
        self._plan, self._spec, self._wiring = plan, spec, wiring
        self._library, self._stream = library, stream
        self._allocators = [self._allocator(array.view) for array in wiring.results]
        self._on_host = spec.device.kind == "cpu"
        self._scratch = self._scratch_allocator()
        self._bar = spec.progress and not spec.targets
        # `launch(addresses, scratch, stream)` runs the whole call on memory that is allocated.
        self.launch = self._launch_loops if wiring.loops or self._bar else plan.run

    def __call__(
        self, operands: Operands, addresses: list[int], like: Array, out: Sequence[Array] | None
    ) -> Sequence[Array]:
        library = self._library
        if out is None:
            out = []
            for make, at in self._allocators:
                result = make(like if at is None else operands[at])
                out.append(result)
                addresses.append(library.address(result))
        else:
            addresses.extend(map(library.address, out))
        start = 0
        if self._on_host:
            if self.scratch_bytes:
                scratch = np.empty(self.scratch_bytes + SCRATCH_ALIGNMENT, np.uint8)
                start = -(-address_of(scratch) // SCRATCH_ALIGNMENT) * SCRATCH_ALIGNMENT
            self.launch(addresses, start, 0)
            return out
        if self.scratch_bytes:
            make, at = self._scratch
            scratch = make(like if at is None else operands[at])
            start = library.address(scratch)
        current = library.stream(like)
        if self._stream is None or self._stream.handle == current:
            self.launch(addresses, start, current)
            return out
        # The library's allocator knows only its current stream, so that stream brackets the work.
        streams.wait(self._spec.device, self._stream.handle, current)
        try:
            self.launch(addresses, start, self._stream.handle)
        finally:
            streams.wait(self._spec.device, current, self._stream.handle)
        return out

    def native_maker(self) -> Callable[..., NativeCall] | None:
        make = getattr(self.launch, "for_arrays", None)
        if make is None:
            return None
        views = [array.view for array in self._wiring.results]
        accessor = self._library.accessor(views)
        if accessor is None and self._library is not NUMPY:
            return None

        def make_native(operands: Operands, finish: Any = None) -> NativeCall:
            # Another library makes its own results, perhaps of a type that NumPy lacks.
            results = tuple((z.shape, None if accessor else numpy_dtype(z.dtype)) for z in views)
            access = accessor and accessor(operands, finish)
            return make(operands, results, self.scratch_bytes, access)

        return make_native

    def on_numbers(self) -> Callable[..., Sequence[Array]] | None:
        """Its call with `run.on_numbers`, if there is one, for the first operand and no `out`."""
        run = getattr(self.launch, "on_numbers", None)
        if run is None or any(at for _, at in self._allocators):
            return None
        plan = dataclasses.replace(self._plan, run=run)
        runner = PointerRunner(plan, self._spec, self._wiring, self._library, self._stream)
        (result, *others), device = self._wiring.results, self._spec.device
        if others or self._stream:
            return runner.__call__
        return self._library.direct_run(
            result.view, device, self.scratch_bytes, run, runner.__call__
        )

    def _allocator(self, result: View) -> tuple[Callable[[Array], Array], int | None]:
        """What makes `result`, and the operand to give it, where `like` will not do."""
        if make := self._library.allocator(result, self._spec.device):
            if self._spec.device.kind == "cpu":
                return make, None
            for at, array in enumerate(self._wiring.operands):
                if array and array.view.dtype == result.dtype:
                    return make, at
        return functools.partial(self._library.empty, result.shape, result.dtype), None

    def _scratch_allocator(self) -> tuple[Callable[[Array], Array], int | None]:
        """As `_allocator`, for scratch on a device. A fast one needs an operand's type."""
        first = next(iter(self._wiring.operands), None)
        if first and not self._on_host:
            dtype = first.view.dtype
            view = View.contiguous([-(-self.scratch_bytes // ITEMSIZE[dtype])], dtype)
            if make := self._library.allocator(view, self._spec.device):
                return make, 0
        return functools.partial(self._library.empty, (self.scratch_bytes,), "uint8"), None

    def _launch_loops(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        wiring = self._wiring
        steps = [
            [array.strides.get(label, 0) * ITEMSIZE[array.view.dtype] for label in wiring.loops]
            if array
            else []
            for array in (*wiring.operands, *wiring.results)
        ]
        count = wiring.length(wiring.loops)
        spec = self._spec
        for at in with_progress(wiring.positions(), count, spec.primitive, self._bar):
            pairs = zip(addresses, steps, strict=True)
            moved = [address + sum(map(operator.mul, at, step)) for address, step in pairs]
            self._plan.run(moved, scratch, stream)


class ArrayRunner(Runner):
    """Runs an `ArrayPlan`, on the library's current stream."""

    def __init__(self, plan: ArrayPlan, wiring: Wiring, library: Library, in_place: bool) -> None:
        self._plan, self._wiring, self._library = plan, wiring, library
        self._in_place = in_place and library.mutable

    def __call__(
        self, operands: Operands, addresses: list[int], like: Array, out: Sequence[Array] | None
    ) -> Sequence[Array]:
        library, wiring = self._library, self._wiring
        with np.errstate(all="ignore"), library.computing(like):
            if not self._in_place:
                results = self.compute(operands)
                if out is None:
                    return results
                for target, result in zip(out, results, strict=True):
                    library.assign(target, result)
                return out
            if out is None:
                out = [library.empty(r.view.shape, r.view.dtype, like) for r in wiring.results]
            for at in wiring.positions():
                self._plan.run(
                    self._views(operands, wiring.operands, at),
                    self._views(out, wiring.results, at),
                )
            return out

    def compute(self, operands: Operands) -> list[Array]:
        """The results as new arrays, with no array written in place."""
        xp, wiring = self._library.xp, self._wiring
        parts = [
            self._plan.run(self._views(operands, wiring.operands, at), None)
            for at in wiring.positions()
        ]
        results = []
        for array, pieces in zip(wiring.results, zip(*parts, strict=True), strict=True):
            labels = [*wiring.loops, *(x for axis in array.axes for x in wiring.groups[axis])]
            whole = xp.stack(pieces) if wiring.loops else pieces[0]
            whole = xp.reshape(whole, tuple(wiring.sizes[label] for label in labels))
            order = tuple(labels.index(label) for label in array.labels if label in labels)
            results.append(xp.reshape(xp.permute_dims(whole, order), array.view.shape))
        return results

    def _views(
        self, values: Operands, arrays: Iterable[Wired | None], at: tuple[int, ...]
    ) -> list[Any]:
        xp, wiring = self._library.xp, self._wiring
        position = dict(zip(wiring.loops, at, strict=True))
        views = []
        for value, array in zip(values, arrays, strict=True):
            if array is not None and value is not None:
                index = [
                    position.get(label, slice(None)) if label in array.strides else 0
                    for label in array.labels
                ]
                left = [x for x in array.labels if x in array.strides and x not in position]
                groups = [tuple(x for x in wiring.groups[a] if x in left) for a in array.axes]
                order = tuple(left.index(label) for group in groups for label in group)
                value = xp.permute_dims(value[(*index, ...)], order)
                value = xp.reshape(value, tuple(map(wiring.length, groups)))
            views.append(value)
        return views


class CopyingRunner(Runner):
    """Runs another runner on plain copies of the operands that kernels cannot read in place."""

    def __init__(self, inner: Runner, library: Library, copied: Sequence[bool]) -> None:
        self._inner, self._library, self._copied = inner, library, copied

    def __call__(
        self, operands: Operands, addresses: list[int], like: Array, out: Sequence[Array] | None
    ) -> Sequence[Array]:
        library = self._library
        pairs = zip(operands, self._copied, strict=True)
        operands = [library.compact(x) if copied else x for x, copied in pairs]
        return self._inner(operands, library.scan(operands)[1], like, out)


class FillingRunner(Runner):
    """Gives the results of a call in which some axis has length 0."""

    def __init__(self, results: Sequence[View], value: float, library: Library) -> None:
        self._results, self._value, self._library = results, value, library

    def __call__(
        self, operands: Operands, addresses: list[int], like: Array, out: Sequence[Array] | None
    ) -> Sequence[Array]:
        library = self._library
        results = [library.full(r.shape, self._value, r.dtype, like) for r in self._results]
        for target, result in zip(out or (), results, strict=False):
            library.assign(target, result)
        return out or results
