"""Array-API arithmetic that the references share."""

from __future__ import annotations

from typing import Any

from xkern._contract import Array
from xkern._interop.library import numpy_dtype


def native_dtype(xp: Any, name: str) -> Any:
    """The namespace's dtype of that name. NumPy and CuPy take bfloat16 from `ml_dtypes`."""
    return getattr(xp, name) if hasattr(xp, name) else numpy_dtype(name)


def pairwise_sum(xp: Any, x: Array, axis: int, last: int = 8) -> Array:
    """A sum whose rounding grows with the logarithm of its length, whatever the library does.

    The library adds the `last` terms, in an order that may differ from one output to the next.
    """

    def cut(start: int, stop: int) -> Array:
        return x[(*[slice(None)] * axis, slice(start, stop), ...)]

    odd = None
    while (length := x.shape[axis]) > last:
        half = length // 2
        if length % 2:
            odd = cut(length - 1, length) if odd is None else odd + cut(length - 1, length)
        x = cut(0, half) + cut(half, 2 * half)
    total = xp.sum(x, axis=axis)
    return total if odd is None else total + xp.squeeze(odd, axis=axis)
