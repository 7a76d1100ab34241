"""The host's side of `boxes.cuh`: how Hopper's copy engine is told about an array."""

from __future__ import annotations

import ctypes
from collections.abc import Callable
from ctypes import c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from xkern.plugin import Layout
from xkern_cupy_rawkernel import _driver

LINE = 64
"""The elements in a line of a box."""

# Values of the driver's enumerations: 16-bit elements, the swizzle and L2's unit of 128 bytes.
_UINT16, _SWIZZLE, _PROMOTION = 1, 3, 2
_MAP_BYTES, _MAP_ALIGNMENT = 128, 64


class Boxes(NamedTuple):
    """A stack of matrices of 16-bit values, which a kernel copies in boxes of `lines` lines."""

    pointer: int
    """Which of a launch's addresses is the array's."""
    sizes: tuple[int, ...]
    """From the innermost axis on."""
    strides: tuple[int, ...]
    """Of the other two, in bytes."""
    lines: int
    offset: int = 0
    """The bytes from that address to the array."""

    @classmethod
    def of(cls, pointer: int, layout: Layout, lines: int) -> Boxes | None:
        """None unless its rows are contiguous and aligned. A stack that repeats has one matrix."""
        (g, rows, columns), (batch, row, column) = layout.shape, layout.strides
        sizes = columns, rows, g if batch else 1
        pairs = zip(sizes[1:], (row, batch), strict=True)
        strides = tuple(2 * stride if size > 1 else 16 for size, stride in pairs)
        if (
            layout.alignment < 16
            or column != 1
            or any(n % 16 or not 0 < n < 2**40 for n in strides)
        ):
            return None
        return cls(pointer, sizes, strides, lines)


def new_map(boxes: Boxes) -> tuple[int, Callable[[int], None]]:
    """The address of a `BoxMap`, and what points it at an array, in the device's context.

    The map lives as long as that function does.
    """
    memory = ctypes.create_string_buffer(_MAP_BYTES + _MAP_ALIGNMENT)
    skipped = -ctypes.addressof(memory) % _MAP_ALIGNMENT
    place, last = ctypes.byref(memory, skipped), 0

    def point_at(address: int) -> None:
        nonlocal last
        if address == last:
            return
        start = c_void_p(address + boxes.offset)
        if not last:
            shape = (c_uint64 * 3)(*boxes.sizes), (c_uint64 * 2)(*boxes.strides)
            box = (c_uint32 * 3)(LINE, boxes.lines, 1), (c_uint32 * 3)(1, 1, 1)
            arguments = _UINT16, 3, start, *shape, *box, 0, _SWIZZLE, _PROMOTION, 0
            _driver.call("cuTensorMapEncodeTiled", place, *arguments)
        else:
            _driver.call("cuTensorMapReplaceAddress", place, start)
        last = address

    return ctypes.addressof(memory) + skipped, point_at
