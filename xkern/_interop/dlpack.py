"""Reads DLPack capsules, for objects that have nothing else and for native code."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_int32, c_int64, c_uint8, c_uint16, c_uint64, c_void_p
from typing import Any

from xkern._contract import Device

# Pinned host memory (3) is host memory, and managed memory (13) belongs to its GPU.
_DEVICE_KINDS = {1: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}
_TYPE_KINDS = {0: "i", 1: "u", 2: "f", 5: "c", 6: "b"}
_LEGACY_STREAM = 1


class _Tensor(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p),
        ("device", c_int32 * 2),
        ("ndim", c_int32),
        ("code", c_uint8),
        ("bits", c_uint8),
        ("lanes", c_uint16),
        ("shape", POINTER(c_int64)),
        ("strides", POINTER(c_int64)),
        ("byte_offset", c_uint64),
    )


class _Exchange(ctypes.Structure):
    """The start of `DLPackExchangeAPI`."""

    _fields_ = (("version", c_int32 * 2), ("others", c_void_p * 4), ("reader", c_void_p))


_capsule_pointer = ctypes.PYFUNCTYPE(c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def device_of(x: Any) -> Device | None:
    """Where DLPack says that `x` lives; None if it does not say, or not on the host or CUDA."""
    try:
        code, ordinal = x.__dlpack_device__()
    except (AttributeError, BufferError, NotImplementedError, TypeError, ValueError):
        return None
    kind = _DEVICE_KINDS.get(int(code))
    return None if kind is None else Device(kind, int(ordinal) if kind == "cuda" else 0)


def address_in(capsule: object) -> int:
    """The address of the first element of the array that `capsule` describes."""
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    return int((tensor.data or 0) + tensor.byte_offset)


def reader_of(kind: type) -> int:
    """The address of the C function that fills a `DLTensor` for such an array; or 0."""
    capsule = getattr(kind, "__dlpack_c_exchange_api__", None)
    if capsule is None:
        return 0
    table = _Exchange.from_address(_capsule_pointer(capsule, b"dlpack_exchange_api"))
    return (table.reader or 0) if table.version[0] == 1 else 0


def as_cuda_interface(name: str, x: Any) -> tuple[dict[str, Any], object]:
    """A `__cuda_array_interface__` for `x`, and the capsule that keeps its memory alive."""
    capsule = x.__dlpack__(stream=_LEGACY_STREAM)
    tensor = _Tensor.from_address(_capsule_pointer(capsule, b"dltensor"))
    if tensor.code not in _TYPE_KINDS or tensor.lanes != 1:
        raise TypeError(f"{name} has a type that only its own library can hold; pass float32")
    size = tensor.bits // 8
    strides = None
    if tensor.strides:
        # CuPy 14.2 divides a negative stride as an unsigned number. Wrapping around undoes that.
        strides = tuple(c_int64(s * size).value for s in tensor.strides[: tensor.ndim])
    interface = {
        "shape": tuple(tensor.shape[: tensor.ndim]) if tensor.ndim else (),
        "strides": strides,
        "typestr": f"={_TYPE_KINDS[tensor.code]}{size}",
        "data": ((tensor.data or 0) + tensor.byte_offset, False),
        "stream": _LEGACY_STREAM,
        "version": 3,
    }
    return interface, capsule
