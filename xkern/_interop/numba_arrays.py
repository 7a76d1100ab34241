"""The adapter for Numba's device arrays, which have memory and a stream but no arithmetic."""

from __future__ import annotations

import importlib.util
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numba import cuda

from xkern._contract import Array, Device
from xkern._interop import streams
from xkern._interop.library import Library, numpy_dtype, strided_view
from xkern._options import parse_stream
from xkern._wiring import View

if TYPE_CHECKING:
    from xkern._call import Shape


class Numba(Library):
    name = "numba"
    title = "Numba device"
    has_namespace = False

    def device(self, x: Array) -> Device:
        if x.size == 0:
            return Device("cuda", int(cuda.get_current_device().id))
        return streams.device_of(self.address(x))

    def view(self, x: Array) -> View:
        return strided_view(tuple(x.shape), x.strides, x.dtype, self.address(x))

    def address(self, x: Array) -> int:
        return int(x.__cuda_array_interface__["data"][0] or 0)

    def stream(self, like: Array) -> int:
        return parse_stream(like.stream).handle if like.stream else 0

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        with cuda.gpus[self.device(like).ordinal]:
            return cuda.device_array(shape, numpy_dtype(dtype), stream=like.stream)

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        return self.from_host(np.full(shape, value, numpy_dtype(dtype)), like)

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        copy = self.empty(value.shape, value.dtype.name, like)
        if value.size:
            copy.copy_to_device(np.asarray(value, order="C"), stream=like.stream)
        return copy

    def compact(self, x: Array) -> Array:
        raise TypeError("a Numba device array is unaligned or byte-swapped; pass a plain copy")

    def assign(self, target: Array, value: Array) -> None:
        if target.size == 0:
            return
        if target.is_c_contiguous():
            device, writer, reader = self.device(target), self.stream(value), self.stream(target)
            streams.wait(device, writer, reader)
            target.copy_to_device(value, stream=value.stream)
            streams.wait(device, reader, writer)
            return
        if importlib.util.find_spec("cupy") is None:
            raise ValueError("out is strided and overlaps an input; pass a contiguous array")
        import cupy

        from xkern._interop.cupy_arrays import from_interface

        into, source = (from_interface(x.__cuda_array_interface__, x) for x in (target, value))
        with into.device, cupy.cuda.ExternalStream(self.stream(value)):
            into[...] = source


def from_interface(interface: Mapping[str, Any], owner: object) -> Array:
    """A view of a `__cuda_array_interface__`, on its stream, made without waiting."""
    return cuda.from_cuda_array_interface(dict(interface), owner, sync=False)


LIBRARY = Numba()
