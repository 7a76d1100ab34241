"""A backend together with a kind of array, driven through NumPy arrays."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds
from numpy.lib.stride_tricks import as_strided

from xkern._contract import Array
from xkern._interop import library_of, streams
from xkern._interop.library import numpy_dtype

KINDS = (
    ("numpy", "cpu"),
    ("torch", "cpu"),
    ("jax", "cpu"),
    ("array_api_strict", "cpu"),
    ("dask", "cpu"),
    ("torch", "cuda"),
    ("cupy", "cuda"),
    ("jax", "cuda"),
    ("numba", "cuda"),
)


@dataclass(frozen=True)
class Target:
    """A backend's name, an array library and a device; `examples` is the effort per property."""

    backend: str
    library: str = "numpy"
    device: str = "cpu"
    examples: int = 50

    def __str__(self) -> str:
        return f"{self.backend}-{self.library}-{self.device}"

    def missing(self) -> str | None:
        """Why such arrays cannot be made here; None if they can."""
        if self.device == "cuda" and not streams.device_names():
            return "there is no GPU"
        if importlib.util.find_spec(self.library) is None:
            return f"{self.library} is not installed"
        if self.device == "cpu" or self.library == "cupy":
            return None
        if self.library == "jax":
            usable = importlib.import_module("jax").default_backend() == "gpu"
        else:
            usable = importlib.import_module(f"{self.library}.cuda").is_available()
        return None if usable else f"{self.library} cannot use the GPU"

    @property
    def floats(self) -> tuple[str, ...]:
        """The floating types that its arrays can have."""
        if self.library == "array_api_strict":
            return ("float32", "float64")
        if self.library == "numba" or importlib.util.find_spec("ml_dtypes") is None:
            return ("float32", "float64", "float16")
        return ("float32", "float64", "float16", "bfloat16")

    def precision(self) -> contextlib.AbstractContextManager[Any]:
        """The setting in which the library keeps float64, which JAX otherwise does not."""
        if self.library != "jax":
            return contextlib.nullcontext()
        return importlib.import_module("jax").enable_x64(True)

    def array(self, x: Any) -> Array:
        """A NumPy array as this kind of array, with its strides if the library can have them."""
        if not isinstance(x, np.ndarray) or self.library == "numpy":
            return x
        if self.library == "dask":
            halves = tuple(max(-(-n // 2), 1) for n in x.shape)
            return importlib.import_module("dask.array").from_array(x, halves)
        module = importlib.import_module(self.library)
        if self.library == "array_api_strict":
            return module.asarray(x)
        if self.library == "jax":
            with self.precision():
                return module.device_put(x, module.devices(self.device)[0])
        if x.size == 0 or (self.library != "cupy" and min(x.strides, default=0) < 0):
            x = x.copy()
        span, offset = _span(x)
        if self.library == "torch":
            if span.dtype.name == "bfloat16":
                flat = module.from_numpy(span.view(np.int16)).view(module.bfloat16)
            else:
                flat = module.from_numpy(span)
            if x.size == 0:
                return flat.to(self.device).reshape(x.shape)
            return flat.to(self.device).as_strided(x.shape, [s // x.itemsize for s in x.strides])
        if self.library == "cupy":
            raw = module.asarray(span.view(np.uint8))
            if x.size == 0:
                return module.empty(x.shape, x.dtype)
            return module.ndarray(x.shape, x.dtype, raw.data + offset, x.strides)
        cuda = importlib.import_module("numba.cuda")
        if x.size == 0:
            return cuda.device_array(x.shape, x.dtype)
        memory = cuda.to_device(span).gpu_data
        return cuda.devicearray.DeviceNDArray(x.shape, x.strides, x.dtype, gpu_data=memory)

    def numpy(self, x: Array) -> np.ndarray:
        """A result as a NumPy array, once it is seen to be of this kind and on this device."""
        library = library_of(x)
        assert library.name == self.library, f"got a {library.name} array for {self.library}"
        assert library.device(x).kind == self.device, f"got an array on {library.device(x)}"
        if self.library == "torch":
            dtype = library.dtype(x)
            x = x.detach().cpu()
            return (
                x.float().numpy().astype(numpy_dtype(dtype)) if dtype == "bfloat16" else x.numpy()
            )
        if self.library == "cupy":
            return x.get()
        if self.library == "numba":
            return x.copy_to_host().reshape(x.shape)
        return np.from_dlpack(x) if self.library == "array_api_strict" else np.asarray(x)

    def call(self, operation: Callable[..., Any], *args: Any, **keywords: Any) -> Any:
        """`operation` on this backend, from NumPy arrays to a NumPy array or a tuple of them."""
        with self.precision():
            converted = {name: self.array(value) for name, value in keywords.items()}
            result = operation(*map(self.array, args), backend=self.backend, **converted)
        return tuple(map(self.numpy, result)) if isinstance(result, tuple) else self.numpy(result)


Check = Callable[[Target], None]


def every_library(check: Check) -> Check:
    """Mark a check as worth repeating for each array library, even in a quick run."""
    check.every_library = True  # type: ignore[attr-defined]
    return check


def needs(*primitives: str) -> Callable[[Check], Check]:
    """Mark a check as applying to any backend with these primitives, whatever its module needs."""

    def mark(check: Check) -> Check:
        check.primitives = primitives  # type: ignore[attr-defined]
        return check

    return mark


def with_arithmetic(*, through_cupy: bool) -> Callable[[Check], Check]:
    """Skip a check of what may be composed on Numba's device arrays, which have no namespace.

    A check that converts its arguments as operations do can take them `through_cupy`.
    """

    def guard(check: Check) -> Check:
        @functools.wraps(check)
        def guarded(target: Target) -> None:
            if target.library != "numba" or (through_cupy and importlib.util.find_spec("cupy")):
                check(target)

        return guarded

    return guard


def _span(x: np.ndarray) -> tuple[np.ndarray, int]:
    """A copy of all the memory that `x` spans, and the first element's offset in bytes."""
    if x.size == 0:
        return np.empty(0, x.dtype), 0
    low, high = byte_bounds(x)
    forwards: Any = (*(slice(None, None, -1 if s < 0 else 1) for s in x.strides), ...)
    lowest = x[forwards]
    bits = lowest.view(f"u{x.itemsize}")
    span = as_strided(bits, ((high - low) // x.itemsize,), (x.itemsize,))
    return span.copy().view(x.dtype), x.ctypes.data - low
