"""NumPy's rules for types, by name and extended to bfloat16.

A Python number has the *weak* type "int", "float" or "complex", which yields to the arrays' type.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any, Literal

import numpy as np

from xkern._dtypes import FLOATS, ITEMSIZE

BOOLEAN, INTEGER, REAL, COMPLEX = range(4)

WEAK = {"int": "int64", "float": "float64", "complex": "complex128"}
"""Each weak type, and what it is where it has nothing to yield to."""

_HALVES = ("float16", "bfloat16")


def kind(dtype: str) -> int:
    if dtype == "bool":
        return BOOLEAN
    return INTEGER if "int" in dtype else REAL if "float" in dtype else COMPLEX


def computed_as(dtype: str, compute_dtype: str | None = None) -> str:
    """The type in which a function sees values of `dtype`."""
    if compute_dtype and kind(dtype) == COMPLEX:
        return "complex64" if compute_dtype == "float32" else "complex128"
    if compute_dtype and dtype in FLOATS:
        return compute_dtype
    return "float32" if dtype in _HALVES else dtype


def promote(dtypes: Iterable[str]) -> str:
    """`numpy.result_type`."""
    given = set(dtypes)
    top = max(map(kind, given))
    if firm := given - WEAK.keys():
        dtype = functools.reduce(_promote_pair, sorted(firm, key=lambda x: (-kind(x), x)))
        if kind(dtype) >= top:
            return dtype
        if kind(dtype) == REAL:
            return _promote_pair(dtype, "complex64")
    return WEAK[max(given, key=kind)]


def _promote_pair(first: str, second: str) -> str:
    if "bfloat16" in (first, second):
        if first == second or ITEMSIZE[first] + ITEMSIZE[second] == 3:
            return "bfloat16"
        first, second = computed_as(first), computed_as(second)
    return np.promote_types(first, second).name


def can_cast(source: str, target: str, rule: Literal["safe", "same_kind"]) -> bool:
    """`numpy.can_cast`. A weak type can become any type of its kind or above."""
    if source in WEAK:
        return kind(source) <= kind(target)
    if rule == "safe":
        return _promote_pair(source, target) == target
    return np.can_cast(computed_as(source), computed_as(target), rule)


def settled(dtypes: Sequence[str]) -> tuple[str, ...]:
    """The types of a call's arguments once the Python numbers have yielded.

    An `int` among floating arrays stays weak, because the function may count or index with it.
    """
    common = promote(dtypes)
    counts = kind(common) > INTEGER

    def settle(dtype: str) -> str:
        if dtype not in WEAK or (dtype == "int" and counts):
            return dtype
        return real_part(common) if dtype == "float" else common

    return tuple(map(settle, dtypes))


def real_part(dtype: str) -> str:
    return {"complex64": "float32", "complex128": "float64"}.get(dtype, dtype)


def dtype_name(dtype: Any) -> str:
    """The name of a `dtype=` argument, which may be any library's or Numba's."""
    name = str(dtype).rpartition(".")[2]
    if name not in ITEMSIZE:
        try:
            name = np.dtype(dtype).name
        except (TypeError, ValueError):
            name = ""
    if name not in ITEMSIZE:
        raise TypeError(f"dtype is {dtype!r}; expected a boolean, integer, float or complex type")
    return name
