"""Packs a kernel's arguments once, so that a launch has only to fill in addresses."""

from __future__ import annotations

import ctypes
import operator
import struct
from collections.abc import Callable, Sequence
from ctypes import byref, c_uint64, c_void_p
from typing import Any, TypeAlias

from xkern_cupy_rawkernel import _driver
from xkern_cupy_rawkernel._boxes import Boxes, new_map
from xkern_cupy_rawkernel._compiler import Kernel

Launch: TypeAlias = Callable[..., None]
"""`launch(stream, *pointers)` enqueues a kernel. It may be called from any thread."""


def pack(value: Any) -> bytes:
    """A kernel argument's bytes.

    An int is an `i64`, a float a `double`, and a tuple a struct or array of such 8-byte fields.
    ctypes values and NumPy scalars keep their own size.
    """
    if isinstance(value, int):
        return struct.pack("q", value)
    if isinstance(value, float):
        return struct.pack("d", value)
    if isinstance(value, tuple):
        return b"".join(map(pack, value))
    return bytes(memoryview(value))


def launcher(
    kernel: Kernel,
    function: c_void_p,
    context: c_void_p,
    template: _driver.LaunchConfig,
    pointers: int,
    constants: Sequence[Any],
    record: bool,
) -> Launch:
    """What `Gpu.bind` gives. Its attribute `taking` is for `Gpu.taking`."""
    fixed = [x if isinstance(x, Boxes) else ctypes.create_string_buffer(pack(x)) for x in constants]
    get_context = _driver.context_getter()
    plain = _driver.library().cuLaunchKernelEx
    own_context = context.value

    def new_slot() -> tuple[Any, ...]:
        values = (c_uint64 * pointers)()
        places = [ctypes.addressof(values) + 8 * n for n in range(1 if record else pointers)]
        maps = {x: new_map(x) for x in fixed if isinstance(x, Boxes)}
        places += (maps[x][0] if isinstance(x, Boxes) else ctypes.addressof(x) for x in fixed)
        arguments = (c_void_p * len(places))(*places)
        config, found = _driver.LaunchConfig.from_buffer_copy(template), c_void_p()
        moves = [(x.pointer, point_at) for x, (_, point_at) in maps.items()]
        mapped, pointed = operator.itemgetter(*[x.pointer for x in maps] or [0]), None

        def with_maps(config: Any, function: Any, arguments: Any, extra: None) -> Any:
            nonlocal pointed
            if (addresses := mapped(values)) != pointed:
                for pointer, point_at in moves:
                    point_at(values[pointer])
                pointed = addresses
            return plain(config, function, arguments, extra)

        enqueue = with_maps if maps else plain
        return values, arguments, config, byref(config), found, byref(found), enqueue

    # The driver copies the arguments during the call, so a slot is free again on return. Each
    # thread that is inside `launch` holds a slot of its own.
    slots = [new_slot()]

    def taking(fields: str) -> Launch:
        fill = struct.Struct(fields).pack_into

        def launch(stream: int, *addresses: int) -> None:
            try:
                slot = slots.pop()
            except IndexError:
                slot = new_slot()
            values, arguments, config, config_ref, found, found_ref, enqueue = slot
            fill(values, 0, *addresses)
            config.stream = stream
            get_context(found_ref)
            if found.value == own_context:
                status = enqueue(config_ref, function, arguments, None)
            else:
                with _driver.current(context):
                    status = enqueue(config_ref, function, arguments, None)
            slots.append(slot)
            if status:
                raise _driver.DriverError(f"launching {kernel.entry}", status)

        return launch

    launch = taking(f"{pointers}Q")
    vars(launch)["taking"] = taking
    return launch
