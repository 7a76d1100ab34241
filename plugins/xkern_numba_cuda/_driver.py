"""The few calls of the CUDA driver that load and launch a kernel.

Numba's own launcher types every argument, needs a context of its own bookkeeping and warns about
small grids. Calling the driver directly costs a few microseconds and does none of that.
"""

from __future__ import annotations

import ctypes
import functools
import struct
import sys
import threading
from collections.abc import Callable
from ctypes import byref, c_char_p, c_int, c_uint, c_void_p

_OLDEST_DRIVER = 12000
_NO_DEVICE = 100
_MULTIPROCESSOR_COUNT = 16
_CAPABILITY_MAJOR = 75
_CAPABILITY_MINOR = 76
_MAX_DYNAMIC_SHARED = 8
_CAPTURE_MODE_RELAXED = 2
_MAX_PARAMETERS = 512

Launch = Callable[..., None]


@functools.cache
def _library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def _describe(status: int) -> str:
    name = c_char_p()
    _library().cuGetErrorName(status, byref(name))
    return name.value.decode() if name.value else f"error {status}"


def _call(name: str, *arguments: object) -> None:
    status = getattr(_library(), name)(*arguments)
    if status:
        raise RuntimeError(f"the CUDA driver's {name} failed with {_describe(status)}")


def why_unusable() -> str | None:
    """What is wrong with the driver or the GPU, with the fix; None if nothing is."""
    try:
        library = _library()
    except OSError:
        return "no NVIDIA driver was found: install one that supports CUDA 12 or later"
    version, count = c_int(), c_int()
    library.cuDriverGetVersion(byref(version))
    if version.value < _OLDEST_DRIVER:
        return "the NVIDIA driver is too old: install one that supports CUDA 12 or later"
    status = library.cuInit(0) or library.cuDeviceGetCount(byref(count))
    if status not in (0, _NO_DEVICE):
        return f"the NVIDIA driver did not start ({_describe(status)}): check it with nvidia-smi"
    if count.value == 0:
        return "no CUDA GPU is visible: check nvidia-smi and CUDA_VISIBLE_DEVICES"
    return None


@functools.cache
def _device(ordinal: int) -> c_int:
    device = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGet", byref(device), ordinal)
    return device


@functools.cache
def _attribute(ordinal: int, attribute: int) -> int:
    value = c_int()
    _call("cuDeviceGetAttribute", byref(value), attribute, _device(ordinal))
    return value.value


def capability(ordinal: int) -> tuple[int, int]:
    """The device's compute capability."""
    return _attribute(ordinal, _CAPABILITY_MAJOR), _attribute(ordinal, _CAPABILITY_MINOR)


def multiprocessors(ordinal: int) -> int:
    """How many multiprocessors the device has."""
    return _attribute(ordinal, _MULTIPROCESSOR_COUNT)


@functools.cache
def _primary_context(ordinal: int) -> c_void_p:
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), _device(ordinal))
    return context


class _Workspace(threading.local):
    """Each thread's room for one launch: the driver copies it before the launch returns."""

    def __init__(self) -> None:
        values = (ctypes.c_uint64 * _MAX_PARAMETERS)()
        first = ctypes.addressof(values)
        pointers = (c_void_p * _MAX_PARAMETERS)(*range(first, first + 8 * _MAX_PARAMETERS, 8))
        current = c_void_p()
        self.parts = values, pointers, current, byref(current)


_workspace = _Workspace()


def load(
    cubin: bytes, entry: str, ordinal: int, layout: struct.Struct, threads: int, shared_bytes: int
) -> Launch:
    """Load a kernel, and return `launch(stream, blocks, *values)`.

    `layout` packs the values into one 8-byte slot for each of the kernel's parameters.
    """
    context = _primary_context(ordinal)
    module, function = c_void_p(), c_void_p()
    # Loading may allocate, which the strict modes forbid while any stream is being captured.
    mode = c_int(_CAPTURE_MODE_RELAXED)
    _call("cuCtxPushCurrent_v2", context)
    _call("cuThreadExchangeStreamCaptureMode", byref(mode))
    try:
        _call("cuModuleLoadData", byref(module), cubin)
        _call("cuModuleGetFunction", byref(function), module, entry.encode())
        if shared_bytes:
            _call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, shared_bytes)
    finally:
        _call("cuThreadExchangeStreamCaptureMode", byref(mode))
        _call("cuCtxPopCurrent_v2", byref(c_void_p()))

    get_current = _library().cuCtxGetCurrent
    enqueue = _library().cuLaunchKernel
    enqueue.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, c_void_p, c_void_p]
    pack, wanted = layout.pack_into, context.value

    def launch(stream: int, blocks: int, *arguments: float) -> None:
        values, pointers, current, current_pointer = _workspace.parts
        pack(values, 0, *arguments)
        get_current(current_pointer)
        foreign = current.value != wanted
        if foreign:
            _call("cuCtxPushCurrent_v2", context)
        try:
            status = enqueue(
                function, blocks, 1, 1, threads, 1, 1, shared_bytes, stream, pointers, None
            )
        finally:
            if foreign:
                _call("cuCtxPopCurrent_v2", current_pointer)
        if status:
            raise RuntimeError(f"a numba-cuda kernel failed to launch with {_describe(status)}")

    return launch
