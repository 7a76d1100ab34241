"""Checks of what a kernel holds: its scale, and the user's functions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np

from xkern._dtypes import REALS
from xkern._interop import find_library
from xkern._interop.adoption import adopt

Scalar = Callable[[float], float]


def check_sigma(sigma: Any, working: str = "float64") -> bool:
    """Raise unless `sigma` is positive. Returns False if its values cannot be read now."""
    least = sigma if type(sigma) in (float, int) else _least(sigma)
    if least is None:
        return False
    if not least > 0:
        found = f"is {least}" if np.ndim(sigma) == 0 else f"has the entry {least}"
        raise ValueError(f"sigma {found}; expected a positive number, or one for each feature")
    if least < (2.0**-126 if working == "float32" else 2.0**-1022):
        raise ValueError(
            f"sigma is as small as {least}, below the range of {working}; rescale the points"
            + ', or pass compute_dtype="float64"' * (working == "float32")
        )
    return True


def _least(sigma: Any) -> float | None:
    if isinstance(sigma, list | tuple):
        if any(getattr(find_library(z), "name", "numpy") != "numpy" for z in sigma):
            raise TypeError("sigma is a sequence of arrays; stack them into one array first")
        sigma = adopt("sigma", sigma, own_namespace=False, arithmetic=False).array
    library = find_library(sigma)
    if library is None or library.name == "numpy":
        if hasattr(sigma, "__cuda_array_interface__") or hasattr(sigma, "__array_namespace__"):
            if library is None and not _on_host(sigma):
                return None
            sigma = sigma if library else np.from_dlpack(sigma)
        values = np.asarray(sigma)
        if values.dtype.kind in "OSUcmM":
            raise TypeError(
                f"sigma is {sigma!r}; expected a positive number, or one for each feature"
            )
        return float(values.min()) if values.size else 1.0
    if refusal := library.refusal(sigma):
        raise TypeError(f"sigma {refusal}")
    if (dtype := library.dtype(sigma)) not in REALS:
        raise TypeError(
            f"sigma has dtype {dtype}; expected a positive number, or one for each feature"
        )
    if not library.concrete(sigma) or library.device(sigma).kind != "cpu":
        return None
    if 0 in sigma.shape:
        return 1.0
    # Inside `jax.jit`, even a concrete array's minimum would be traced.
    return float((np.asarray(sigma) if library.name == "jax" else library.detach(sigma)).min())


def _on_host(x: Any) -> bool:
    return hasattr(x, "__dlpack_device__") and x.__dlpack_device__()[0] == 1


def plain_functions(fn: Any, derivative: Any) -> tuple[Scalar, Scalar | None]:
    """The user's functions as plain Python functions, the same objects at every call."""
    return _plain("fn", fn), None if derivative is None else _plain("derivative", derivative)


def _plain(name: str, function: Any) -> Scalar:
    function = getattr(function, "py_func", function)
    if isinstance(function, FunctionType):
        return function
    if not callable(function):
        raise TypeError(
            f"{name} is {function!r}; expected a function of one float, such as "
            "lambda s: 1 / (1 + s)"
        )
    return _wrapped(function)


@functools.lru_cache(maxsize=256)
def _wrapped(function: Scalar) -> Scalar:
    """For built-in functions, such as `math.exp`, which Numba can call but not compile."""
    return lambda s: function(s)
