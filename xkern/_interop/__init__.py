"""One adapter for each array library. None is imported before the user has imported its library."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable

import numpy as np

from xkern._contract import Array
from xkern._interop import namespace_arrays, numpy_arrays
from xkern._interop.library import Library

# For each adapter, the module that defines the library's arrays, and their classes in it.
_ADAPTERS = {
    "torch_arrays": ("torch", ("Tensor",)),
    "cupy_arrays": ("cupy", ("ndarray",)),
    "jax_arrays": ("jax", ("Array",)),
    "dask_arrays": ("dask.array", ("Array",)),
    "numba_arrays": ("numba.cuda.cudadrv.devicearray", ("DeviceNDArrayBase",)),
}

BY_TYPE: dict[type, Library] = {np.ndarray: numpy_arrays.LIBRARY}
"""The types of array seen so far that need no conversion."""
PLAIN_TENSORS: dict[type, tuple[Callable[[], bool], Callable[[], bool]]] = {}
"""torch's own classes of tensor, once its adapter is loaded. With each: whether a transform is
active, and whether gradients are enabled."""


def find_library(x: object) -> Library | None:
    """The adapter made for the library of `x`, if there is one."""
    if library := BY_TYPE.get(type(x)):
        return library
    if isinstance(x, np.ndarray | np.generic):
        return numpy_arrays.LIBRARY
    for adapter, (module, classes) in _ADAPTERS.items():
        if any(isinstance(x, getattr(sys.modules.get(module), name, ())) for name in classes):
            found: Library = importlib.import_module(f"{__name__}.{adapter}").LIBRARY
            # Numba's arrays each have their own stream, which must be looked at in every call.
            if found.has_namespace:
                BY_TYPE[type(x)] = found
            return found
    return None


def library_of(x: Array) -> Library:
    """The adapter for an array that `gather` or a primitive returned."""
    return (
        BY_TYPE.get(type(x))
        or find_library(x)
        or namespace_arrays.library_for(x.__array_namespace__())
    )
