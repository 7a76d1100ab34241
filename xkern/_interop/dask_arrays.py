"""The adapter for Dask. Every call on its arrays goes to a backend that builds graphs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import TYPE_CHECKING, Any

import dask.array
import numpy as np

from xkern._contract import Array, Device
from xkern._interop import find_library
from xkern._interop.library import Library, numpy_dtype

if TYPE_CHECKING:
    from xkern._call import Call, Shape
    from xkern._options import Options


class Dask(Library):
    name = "dask"
    title = "Dask"
    addressable = False
    mutable = False
    lazy = True

    @property
    def xp(self) -> Any:
        import array_api_compat.dask.array

        return array_api_compat.dask.array

    def kind(self, x: Array) -> Hashable:
        return x.dtype, id(type(x._meta)), math.isnan(x.size)

    def device(self, x: Array) -> Device:
        blocks = find_library(x._meta)
        return Device("cuda" if blocks and blocks.name == "cupy" else "cpu")

    def refusal(self, x: Array) -> str | None:
        if math.isnan(x.size):
            return "has chunks of unknown size; call compute_chunk_sizes() on it"
        if isinstance(x._meta, np.ma.MaskedArray):
            return "has masked chunks, whose mask would be lost; fill it with dask.array.ma.filled"
        if find_library(x._meta) is None:
            return f"has {type(x._meta).__name__} chunks; convert them to NumPy or CuPy arrays"
        return None

    def native_dtype(self, name: str) -> Any:
        return numpy_dtype(name)

    def empty(self, shape: Shape, dtype: str, like: Array) -> Array:
        return self.full(shape, 0, dtype, like)

    def full(self, shape: Shape, value: float, dtype: str, like: Array) -> Array:
        return dask.array.full(shape, value, dtype=numpy_dtype(dtype), meta=like._meta)

    def from_host(self, value: np.ndarray, like: Array) -> Array:
        if self.device(like).kind == "cuda":
            import cupy

            value = cupy.asarray(value)
        return dask.array.from_array(value, chunks=-1, asarray=False)

    def concrete(self, x: Array) -> bool:
        return False

    def intercepts(self, arrays: Sequence[Array | None]) -> bool:
        return True

    def run_intercepted(
        self, call: Call, operands: Sequence[Array | None], options: Options
    ) -> Sequence[Array]:
        from xkern._blocks import defer

        return defer(self, call, operands, options)


LIBRARY = Dask()
