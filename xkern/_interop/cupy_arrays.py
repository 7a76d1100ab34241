"""The adapter for CuPy."""

from __future__ import annotations

import contextlib
from collections.abc import Hashable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import cupy
import numpy as np

from xkern._contract import Array, Device
from xkern._interop import streams
from xkern._interop.library import Library, numpy_dtype, strided_view
from xkern._wiring import View

if TYPE_CHECKING:
    from xkern._call import Shape


class CuPy(Library):
    name = "cupy"
    title = "CuPy"

    @property
    def xp(self) -> Any:
        import array_api_compat.cupy

        return array_api_compat.cupy

    def kind(self, x: Array) -> Hashable:
        return x.dtype, x.data.device_id

    def device(self, x: Array) -> Device:
        return Device("cuda", x.data.device_id)

    def view(self, x: Array) -> View:
        return strided_view(x.shape, x.strides, x.dtype, x.data.ptr)

    def address(self, x: Array) -> int:
        return x.data.ptr

    def scan(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int]]:
        key = tuple(
            [
                None
                if x is None
                else (x.shape, x.strides, x.dtype, x.data.device_id, x.data.ptr & 15)
                for x in arrays
            ]
        )
        return key, [0 if x is None else x.data.ptr for x in arrays]

    def stream(self, like: Array) -> int:
        return cupy.cuda.get_current_stream(like.data.device_id).ptr

    def native_dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        if cupy.cuda.runtime.getDevice() == like.data.device_id:
            return cupy.ndarray(shape, dtype)
        with like.device:
            return cupy.ndarray(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        with like.device:
            return cupy.full(shape, value, numpy_dtype(dtype))

    def positive_or_nan(self, x: Array) -> Array:
        with x.device:
            if x.dtype.char in "fd":
                return cupy.where(x > 0, x, x.dtype.type(np.nan))
            return super().positive_or_nan(x)

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        if value.ndim == 0:
            return self.full((), value.item(), value.dtype.name, like)
        with like.device:
            return cupy.asarray(value)

    def compact(self, x: Array) -> Array:
        # An unaligned element can be read only byte by byte.
        distinct = x[(*(slice(None if stride else 1) for stride in x.strides), ...)]
        with x.device:
            raw = cupy.ndarray((*distinct.shape, x.itemsize), np.uint8, x.data, (*x.strides, 1))
            raw = (raw if x.dtype.isnative else raw[..., ::-1]).copy(order="C")
            copy = cupy.ndarray(distinct.shape, x.dtype.newbyteorder("="), raw.data)
        return cupy.broadcast_to(copy, x.shape)

    def assign(self, target: Array, value: Array) -> None:
        with target.device:
            target[...] = value

    def computing(self, like: Array) -> contextlib.AbstractContextManager[Any]:
        return cupy.cuda.Device(like.data.device_id)


def from_interface(interface: Mapping[str, Any], owner: object) -> Array:
    """A view of a `__cuda_array_interface__`. Unlike `cupy.asarray`, it does not wait."""
    address, dtype = interface["data"][0], np.dtype(interface["typestr"])
    if 0 in interface["shape"]:
        return cupy.empty(interface["shape"], dtype)
    memory = cupy.cuda.UnownedMemory(address, 0, owner, streams.device_of(address).ordinal)
    pointer = cupy.cuda.MemoryPointer(memory, 0)
    return cupy.ndarray(interface["shape"], dtype, pointer, interface.get("strides"))


LIBRARY = CuPy()
