"""The adapter for NumPy."""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import empty, ndarray  # Python cannot cache the lookup of `np.empty`.

from xkern._contract import Array, Device
from xkern._interop.library import Library, numpy_dtype, strided_view
from xkern._wiring import View

if TYPE_CHECKING:
    from xkern._call import Shape

HOST = Device("cpu")

if sys.implementation.name == "cpython":
    # NumPy's ABI puts the data pointer right after the object header. Reading it there takes
    # a tenth of the time of `x.ctypes.data`, which shows in tiny calls.
    _AFTER_HEADERS = ctypes.cast(object.__basicsize__, ctypes.POINTER(ctypes.c_size_t))
    _WORD_BYTES = ctypes.sizeof(ctypes.c_size_t)

    def address_of(x: np.ndarray) -> int:
        if not isinstance(x, ndarray):
            raise TypeError(f"expected a NumPy array, got a {type(x).__name__}")
        return _AFTER_HEADERS[id(x) // _WORD_BYTES]

else:

    def address_of(x: np.ndarray) -> int:
        return int(x.ctypes.data)


@functools.lru_cache(maxsize=128)
def _name_of(dtype: np.dtype) -> str:
    """NumPy works a name out in Python each time, which takes 3 µs."""
    return dtype.name


class NumPy(Library):
    name = "numpy"
    title = "NumPy"

    @property
    def xp(self) -> Any:
        import array_api_compat.numpy

        return array_api_compat.numpy

    def kind(self, x: Array) -> Hashable:
        return x.dtype

    def dtype(self, x: Array) -> str:
        return _name_of(x.dtype)

    def device(self, x: Array) -> Device:
        return HOST

    def view(self, x: Array) -> View:
        return strided_view(x.shape, x.strides, x.dtype, self.address(x))

    address = staticmethod(address_of)

    def scan(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int]]:
        key: list[Hashable] = []
        addresses = []
        for x in arrays:
            if x is None:
                key.append(None)
                addresses.append(0)
            else:
                address = address_of(x)
                key.append((x.shape, x.strides, x.dtype, address & 15))
                addresses.append(address)
        return tuple(key), addresses

    def glance(self, arrays: Sequence[Array | None]) -> tuple[Hashable, list[int], bool] | None:
        key: list[Hashable] = []
        addresses = []
        for x in arrays:
            if x is None:
                key.append(None)
                addresses.append(0)
            elif type(x) is ndarray:
                address = address_of(x)
                key += x.shape, x.strides, x.dtype, address & 15
                addresses.append(address)
            else:
                return None
        return tuple(key), addresses, False

    def is_plain_on_host(self, x: Array) -> bool:
        return True

    def extremes(self, x: Array) -> tuple[float, float]:
        return float(x.min()), float(x.max())

    def native_dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return empty(shape, dtype)

    def allocator(self, view: View, device: Device) -> Callable[[Array], Array] | None:
        shape, dtype = view.shape, numpy_dtype(view.dtype)
        return lambda like: empty(shape, dtype)

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        return np.full(shape, value, numpy_dtype(dtype))

    def number(self, value: float, like: Array, dtype: str | None = None) -> Array:
        return np.array(value, dtype or like.dtype)

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        return value

    def compact(self, x: Array) -> Array:
        distinct = x[(*(slice(None if stride else 1) for stride in x.strides), ...)]
        return np.broadcast_to(distinct.astype(x.dtype.newbyteorder("="), order="C"), x.shape)

    def writable(self, x: Array) -> bool:
        return bool(x.flags.writeable)


LIBRARY = NumPy()
