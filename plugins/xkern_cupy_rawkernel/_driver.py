"""The few calls of the CUDA driver that the backend makes.

CuPy launches only on its own current stream and device, and packs arguments at every launch.
Calling the driver takes any stream handle, from any thread, in a fraction of the time.
"""

from __future__ import annotations

import ctypes
import functools
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p
from typing import Any

_NAME = "nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1"
_NO_DEVICE = 100


class DriverError(RuntimeError):
    """A call of the CUDA driver failed."""

    def __init__(self, function: str, status: int) -> None:
        text = c_char_p()
        library().cuGetErrorString(status, byref(text))
        super().__init__(f"{function}: {(text.value or b'unknown error').decode()} ({status})")
        self.status = status


class LaunchConfig(ctypes.Structure):
    """`CUlaunchConfig`."""

    _fields_ = (
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared", c_uint),
        ("stream", c_void_p),
        ("attributes", c_void_p),
        ("attribute_count", c_uint),
    )


COOPERATIVE = (c_uint * 18)(2, 0, 1)
"""The `CUlaunchAttribute` of a cooperative launch."""


def _attributes(early: bool, cluster: int) -> ctypes.Array[Any]:
    wanted: list[Any] = [(6, 0, 1)] * early + [(4, 0, cluster, 1, 1)] * (cluster > 1)
    return (c_uint * 18 * len(wanted))(*wanted)


_ATTRIBUTES = {(early, n): _attributes(early, n) for early in (False, True) for n in range(1, 9)}


def configure(
    grid: tuple[int, ...], block: tuple[int, ...], shared: int, early: bool, cluster: int
) -> LaunchConfig:
    """For clusters of so many blocks. If `early`, it is a programmatic dependent launch."""
    attributes = _ATTRIBUTES[early, cluster]
    return LaunchConfig(grid, block, shared, None, ctypes.addressof(attributes), len(attributes))


@functools.cache
def library() -> Any:
    """The driver's library; OSError if there is none."""
    return ctypes.CDLL(_NAME)


@functools.cache
def context_getter() -> Any:
    """`cuCtxGetCurrent`. It takes less time than giving up the interpreter's lock would."""
    return ctypes.PyDLL(_NAME).cuCtxGetCurrent


def call(function: str, *arguments: object) -> None:
    """Call a driver function, and raise unless it succeeds."""
    if status := getattr(library(), function)(*arguments):
        raise DriverError(function, status)


def query(function: str, *arguments: object) -> int:
    """Call a driver function whose first parameter receives an integer."""
    value = c_int()
    call(function, byref(value), *arguments)
    return value.value


def handle(function: str, *arguments: object) -> c_void_p:
    """Call a driver function whose first parameter receives a handle."""
    value = c_void_p()
    call(function, byref(value), *arguments)
    return value


def device_count() -> int:
    """Start the driver and count the visible GPUs."""
    try:
        call("cuInit", 0)
    except DriverError as error:
        if error.status == _NO_DEVICE:
            return 0
        raise
    return query("cuDeviceGetCount")


def version() -> tuple[int, int]:
    """The latest version of CUDA that the driver supports."""
    major, rest = divmod(query("cuDriverGetVersion"), 1000)
    return major, rest // 10


@contextmanager
def current(context: c_void_p) -> Iterator[None]:
    """Make `context` this thread's, and afterwards restore whichever it had, or none."""
    call("cuCtxPushCurrent_v2", context)
    try:
        yield
    finally:
        handle("cuCtxPopCurrent_v2")
