"""The cores on which the calling thread may run."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from numba.core import types

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._objects import OBJECT, compiled, python
from xkern_numba_cpu._simd import address_of, select, stack
from xkern_numba_cpu._trace import Value, call, cast, traced

_MASK_BYTES = 128


def allowed_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


def probes() -> tuple[tuple[Callable[[], object], object], ...]:
    """Built-in functions, each with the value that it returns while the cores are the same."""
    if not hasattr(os, "sched_getaffinity"):
        return ()
    # Python's set of many cores would take a twentieth of a short call to make and compare.
    read = compiled(_mask, 0)
    if mask := read():
        return ((read, mask),)
    return ((functools.partial(os.sched_getaffinity, 0), allowed_cores()),)


@traced
def _trace_mask() -> Any:
    mask, size = address_of(stack(_MASK_BYTES, types.uint8)), cast(_MASK_BYTES, types.int64)
    failed = call("sched_getaffinity", types.int32, cast(0, types.int32), size, mask) != 0
    return Value(OBJECT, python("PyBytes_FromStringAndSize", mask, select(failed, 0, size)).ir)


@kernel(nogil=False)
def _mask() -> Any:
    """As bytes, which are empty if the system has too many cores for them."""
    return _trace_mask()
