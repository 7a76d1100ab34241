"""Turns whatever a user passed into an array that has an adapter, without copying arrays."""

from __future__ import annotations

import functools
import importlib
import importlib.util
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern._contract import Array
from xkern._interop import dlpack, find_library, namespace_arrays
from xkern._interop.library import Library
from xkern._interop.numpy_arrays import LIBRARY as NUMPY

BARE_CUDA = "cuda-array-interface"


class Adopted(NamedTuple):
    """An argument as an array of `library`."""

    array: Array
    library: Library
    origin: Library | None = None
    """The library that the user's array belongs to, if results must be converted back to it."""
    loose: bool = False
    """Whether it was numbers, which join the library and the type of the other arguments."""
    namespace: str | None = None
    """What to route by in place of the library's name."""
    stream: int | None = None
    """A stream, other than the library's current one, on which its values may still be made."""
    read_only: bool = False
    """Whether writing to `array` is forbidden, or would not change the argument."""


def adopt(name: str, x: Any, *, own_namespace: bool, arithmetic: bool) -> Adopted:
    """Adopt the argument `name`.

    With `own_namespace`, arrays of the array API standard stay what they are. With `arithmetic`,
    arrays that have no namespace are viewed as CuPy's.
    """
    refuse_by_type(name, x)
    if isinstance(x, np.ndarray):
        return Adopted(np.asarray(x), NUMPY)
    if is_loose(x):
        return Adopted(_numbers(name, x), NUMPY, loose=True)
    if library := find_library(x):
        if library.has_namespace:
            return Adopted(x, library)
        if not arithmetic:
            return Adopted(x, library, stream=library.stream(x))
        if not _has_cupy():
            raise TypeError(
                f"{name} is a Numba device array, for which this operation needs CuPy; "
                "install xkern's `cuda12` or `cuda13` extra"
            )
        viewed = _from_cuda_interface(name, x.__cuda_array_interface__, x)
        return viewed._replace(origin=library, namespace=library.name, stream=library.stream(x))
    if hasattr(x, "__array_namespace__"):
        own = namespace_arrays.library_for(x.__array_namespace__())
        shared = None if own_namespace else _try_dlpack(name, x)
        return Adopted(x, own) if shared is None else shared._replace(origin=own, namespace=None)
    if hasattr(x, "__cuda_array_interface__"):
        return _from_cuda_interface(name, x.__cuda_array_interface__, x)
    if hasattr(x, "__dlpack__") and (shared := _try_dlpack(name, x)):
        return shared
    if hasattr(x, "__array__") or hasattr(x, "__array_interface__") or _is_buffer(x):
        array = _as_numpy(x)
        # What a kernel wrote into a copy would not reach the user's object.
        copied = name == "out" and array.size > 0 and not np.may_share_memory(array, np.asarray(x))
        return Adopted(array, NUMPY, read_only=copied)
    raise TypeError(
        f"{name} is a {type(x).__name__}; expected an array, a number or a sequence of numbers"
    )


def is_loose(x: object) -> bool:
    """Whether `x` is a number or a sequence, rather than some kind of array."""
    if isinstance(x, numbers.Number | np.generic | list | tuple | range):
        return True
    return isinstance(x, Sequence) and not isinstance(x, str | bytes) and not _is_buffer(x)


def converter(origin: Library, sample: Array) -> Callable[[Array], Array]:
    """A function that hands a result back to `origin`, the library of the user's `sample`."""
    if not origin.has_namespace:
        from xkern._interop.numba_arrays import from_interface

        return lambda x: from_interface(x.__cuda_array_interface__, x)
    if origin.device(sample).kind == "cpu":
        return lambda x: origin.xp.asarray(x, device=sample.device)
    return origin.xp.from_dlpack


def refuse_by_type(name: str, x: object) -> None:
    for cls in type(x).__mro__:
        module = str(cls.__module__).split(".")
        if module[:2] in (["numpy", "ma"], ["torch", "masked"]):
            raise TypeError(
                f"{name} is a masked array, whose mask would be lost; fill it first, as in "
                f"{name}.filled(value)"
            )
        if module[0] in ("scipy", "cupyx", "jax", "sparse") and "sparse" in module:
            raise TypeError(
                f"{name} is a sparse array; make it dense first, as in {name}.todense()"
            )
        if module[0] == "dask" and find_library(x) is None:
            raise TypeError(
                f"{name} is a Dask collection but not an array; convert it, as in "
                f"{name}.to_dask_array(lengths=True)"
            )


def _numbers(name: str, x: Any) -> np.ndarray:
    leaf = x
    while isinstance(leaf, list | tuple) and leaf:
        leaf = leaf[0]
    if find_library(leaf) not in (None, NUMPY):
        raise TypeError(f"{name} is a sequence of arrays; stack them into one array first")
    refuse_by_type(name, leaf)
    try:
        values = np.asarray(x)
    except ValueError:
        raise ValueError(f"{name} has rows of different lengths; pad them to one length") from None
    # NumPy keeps fractions, and integers beyond 64 bits, as objects.
    if values.dtype == object and all(isinstance(z, numbers.Real) for z in values.flat):
        return values.astype(np.float64)
    return values


def _as_numpy(x: Any) -> np.ndarray:
    array = np.asarray(x)
    if array.dtype == object and array.ndim == 2 and hasattr(x, "columns") and hasattr(x, "items"):
        # pandas gives objects for nullable columns, and for booleans beside numbers.
        columns = [np.asarray(column) for _, column in x.items()]
        if columns and all(column.dtype.kind in "biufc" for column in columns):
            return np.stack(columns, axis=1)
    return array


def _is_buffer(x: Any) -> bool:
    try:
        memoryview(x)
    except TypeError:
        return False
    return not isinstance(x, bytes)


def _try_dlpack(name: str, x: Any) -> Adopted | None:
    device = dlpack.device_of(x)
    try:
        if device and device.kind == "cpu":
            return Adopted(np.from_dlpack(x), NUMPY)
        if device:
            return _from_cuda_interface(name, *dlpack.as_cuda_interface(name, x))
    except (BufferError, RuntimeError, ValueError):
        pass
    return None


@functools.cache
def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def _from_cuda_interface(name: str, interface: Mapping[str, Any], owner: object) -> Adopted:
    if interface.get("mask") is not None:
        raise TypeError(f"{name} has a mask, which would be lost; fill it first")
    adapter = "cupy_arrays" if _has_cupy() else "numba_arrays"
    module = importlib.import_module(f"xkern._interop.{adapter}")
    return Adopted(
        module.from_interface(interface, owner),
        module.LIBRARY,
        namespace=BARE_CUDA,
        stream=interface.get("stream"),
        read_only=bool(interface["data"][1]),
    )
