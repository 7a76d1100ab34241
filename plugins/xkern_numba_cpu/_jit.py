"""Numba's `njit` as this backend uses it: no GIL, IEEE arithmetic, and a safe disk cache.

`kernel` is for functions that Python calls; `helper` and `inline` are for their callees. Each
takes Numba's options, as in `@kernel(fastmath={"contract"})`. To specialise code, define it in a
factory under `functools.cache`. A closure is cached on disk if it holds only numbers, strings,
types, tuples and functions of this package. One that holds a user's function is not.

Every `helper` or `inline` function costs a compilation of its own. Straight-line code compiles
much faster under `_trace.traced`.
"""

from __future__ import annotations

import enum
import hashlib
import os
from collections.abc import Callable
from types import FunctionType
from typing import Any

import numpy as np
from numba.core import types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher

from xkern_numba_cpu._cache import DiskCache

_OPTIONS = {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_PLAIN = (type(None), int, float, complex, str, bytes, enum.Enum, np.generic, np.dtype)
_PLAIN_TYPES = (types.Number, types.Boolean, types.Record)

if hasattr(os, "register_at_fork"):
    # A child forked while another thread compiles would wait for that thread for ever.
    os.register_at_fork(
        before=global_compiler_lock._lock.acquire,
        after_in_parent=global_compiler_lock._lock.release,
        after_in_child=global_compiler_lock._lock.release,
    )


class _Foreign(Exception):
    """A value that this package's sources do not determine."""


def _describe(value: Any, inside: tuple[Any, ...] = ()) -> str:
    """Text that is equal in two processes only if `value` compiles to the same code in both."""
    if isinstance(value, _PLAIN + _PLAIN_TYPES):
        return repr(value)
    if isinstance(value, type) and value.__module__ in ("numpy", "builtins"):
        return repr(value)
    if isinstance(value, tuple):
        return f"{type(value).__name__}({','.join(_describe(item, inside) for item in value)})"
    if isinstance(value, CPUDispatcher):
        value = value.py_func
    if not isinstance(value, FunctionType) or not str(value.__module__).startswith(__package__):
        raise _Foreign
    name = f"{value.__module__}.{value.__qualname__}:{value.__code__.co_firstlineno}"
    if value in inside:
        return name
    try:
        held = tuple(cell.cell_contents for cell in value.__closure__ or ())
    except ValueError:  # The closure names something that is defined after it.
        raise _Foreign from None
    return name + _describe((held, value.__defaults__), (*inside, value))


def _dispatcher(function: Any, options: dict[str, Any], cached: bool) -> Any:
    options = {**_OPTIONS, **options}
    local_types = options.pop("locals", {})
    settings = {key: sorted(v) if isinstance(v, set) else v for key, v in options.items()}
    try:
        identity = _describe(function) + repr(settings)
    except _Foreign:
        return CPUDispatcher(function, locals=local_types, targetoptions=options)
    if function.__closure__:
        # Symbols are named after the function and a per-process counter, so closures that were
        # cached by different processes could otherwise be linked in place of each other.
        function.__qualname__ += "_" + hashlib.sha256(identity.encode()).hexdigest()[:16]
    dispatcher = CPUDispatcher(function, locals=local_types, targetoptions=options)
    if cached:
        dispatcher._cache = DiskCache(function.__name__.strip("<>"), identity)
    return dispatcher


def _decorator(cached: bool, **fixed: Any) -> Callable[..., Any]:
    def decorate(function: Any = None, /, **options: Any) -> Any:
        if function is None:
            return lambda function: decorate(function, **options)
        return _dispatcher(function, {**fixed, **options}, cached)

    return decorate


kernel = _decorator(cached=True)
"""Compile a function that Python calls, at its first call, and keep it on disk."""

helper = _decorator(cached=False, no_cpython_wrapper=True)
"""Compile a function that only compiled code calls. Calling it from Python is a crash."""

inline = _decorator(cached=False, no_cpython_wrapper=True, forceinline=True)
"""A `helper` that is always inlined."""
