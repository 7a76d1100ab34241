"""Orders CUDA streams of any library, through the driver alone."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import sys
from collections.abc import Iterator
from ctypes import byref, c_int, c_uint64, c_void_p
from typing import Any

from xkern._contract import Device

_EVENT_DISABLE_TIMING = 2
_POINTER_DEVICE_ORDINAL = 9
_LEGACY_HANDLES = {0, 1}


def wait(device: Device, waiter: int, other: int) -> None:
    """Make later work on the stream `waiter` follow what is now queued on `other`."""
    if waiter == other or {waiter, other} <= _LEGACY_HANDLES:
        return
    event = c_void_p()
    with _current(device.ordinal):
        _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
        try:
            _call("cuEventRecord", event, c_void_p(other))
            _call("cuStreamWaitEvent", c_void_p(waiter), event, 0)
        finally:
            _call("cuEventDestroy_v2", event)


def device_of(address: int) -> Device:
    """The GPU that holds the memory at `address`."""
    ordinal = c_int()
    _call("cuPointerGetAttribute", byref(ordinal), _POINTER_DEVICE_ORDINAL, c_uint64(address))
    return Device("cuda", ordinal.value)


def device_names() -> list[str]:
    """The name of each visible GPU; none without a driver. No context is created."""
    count = c_int()
    try:
        _call("cuDeviceGetCount", byref(count))
    except (OSError, RuntimeError):
        return []
    names = []
    for ordinal in range(count.value):
        name = ctypes.create_string_buffer(256)
        _call("cuDeviceGetName", name, len(name), _handle(ordinal))
        names.append(name.value.decode())
    return names


@functools.cache
def _driver() -> ctypes.CDLL:
    driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    if status := driver.cuInit(0):
        raise RuntimeError(f"the CUDA driver did not start (error {status})")
    return driver


def _call(name: str, *args: Any) -> None:
    if status := getattr(_driver(), name)(*args):
        text = ctypes.c_char_p()
        _driver().cuGetErrorString(status, byref(text))
        raise RuntimeError(f"{name} failed: {(text.value or b'unknown error').decode()}")


def _handle(ordinal: int) -> c_int:
    handle = c_int()
    _call("cuDeviceGet", byref(handle), ordinal)
    return handle


@functools.cache
def _primary_context(ordinal: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _handle(ordinal))
    return context


@contextlib.contextmanager
def _current(ordinal: int) -> Iterator[None]:
    _call("cuCtxPushCurrent_v2", _primary_context(ordinal))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))
