"""Element types by name, and how they promote."""

from __future__ import annotations

from collections.abc import Iterable

ITEMSIZE = {
    "bool": 1,
    "int8": 1,
    "uint8": 1,
    "int16": 2,
    "uint16": 2,
    "int32": 4,
    "uint32": 4,
    "int64": 8,
    "uint64": 8,
    "float16": 2,
    "bfloat16": 2,
    "float32": 4,
    "float64": 8,
    "complex64": 8,
    "complex128": 16,
}
FLOATS = frozenset({"float16", "bfloat16", "float32", "float64"})
REALS = frozenset(name for name in ITEMSIZE if not name.startswith("complex"))


def promote_floats(dtypes: Iterable[str]) -> str | None:
    """The narrowest type that holds every floating type given; None if there is none."""
    floats = FLOATS.intersection(dtypes)
    if len(floats) <= 1:
        return next(iter(floats), None)
    return "float64" if "float64" in floats else "float32"


def working_type(result: str, compute_dtype: str | None) -> str:
    """The type in which a result of type `result` is accumulated."""
    return compute_dtype or ("float64" if result == "float64" else "float32")
