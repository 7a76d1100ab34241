"""What a planner needs of a GPU: its properties, and launches with their arguments packed.

    gpu = gpu_for(spec.device)
    kernel = Kernel("scale.cu", f"scale<{CTYPE[dtype]}>")
    launch = gpu.bind(kernel, grid=blocks, block=256, pointers=2, constants=(n, 0.5))
    return Plan(lambda addresses, scratch, stream: launch(stream, *addresses))

Each planner module lists in `KERNELS` instantiations that cover its templates' branches. The
tests compile them for every supported architecture.
"""

from __future__ import annotations

import ctypes
import struct
import threading
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint64, c_void_p
from dataclasses import dataclass
from typing import Any, TypeAlias

from xkern.plugin import Device
from xkern_cupy_rawkernel import _compiler, _driver
from xkern_cupy_rawkernel._compiler import Kernel
from xkern_cupy_rawkernel._launching import Launch, launcher

__all__ = ["CTYPE", "DTYPE_CODE", "Gpu", "Kernel", "Launch", "gpu_for"]

CTYPE = {
    "float32": "float",
    "float64": "double",
    "float16": "Half",
    "bfloat16": "BFloat16",
    "bool": "Bool",
    "int8": "i8",
    "int16": "i16",
    "int32": "i32",
    "int64": "i64",
    "uint8": "u8",
    "uint16": "u16",
    "uint32": "u32",
    "uint64": "u64",
}
"""The name in `common.cuh` of each dtype."""

DTYPE_CODE = {name: code for code, name in enumerate(CTYPE)}
"""The values of `DType` in `common.cuh`, for kernels that learn a dtype at run time."""

Dim: TypeAlias = int | tuple[int, ...]

_MAX_DYNAMIC_SHARED = 8
_STATIC_SHARED = 1


def dim3(size: Dim) -> tuple[int, ...]:
    """A grid's or block's size along x, y and z."""
    return (size, 1, 1) if isinstance(size, int) else (*size, 1, 1)[:3]


@dataclass(frozen=True, kw_only=True, eq=False)
class Gpu:
    """One device."""

    capability: int
    """The compute capability times ten: 90 for an H100."""
    multiprocessors: int
    max_shared: int
    """The most shared memory that one block may have, in bytes."""
    fast_float64: bool
    """Whether float64 runs at half the rate of float32, rather than a 32nd or 64th."""
    cooperative: bool = False
    """Whether it has `bind_together`."""

    def bind(
        self,
        kernel: Kernel,
        *,
        grid: Dim,
        block: Dim,
        pointers: int,
        constants: Sequence[Any] = (),
        shared: int = 0,
        record: bool = False,
        early: bool = False,
        cluster: int = 1,
    ) -> Launch:
        """Compile and load a kernel, and fix all of its launch but the stream and the addresses.

        The kernel's first `pointers` parameters are addresses, or other unsigned 64-bit values,
        given at each launch. The others are `constants`, which are `Boxes` or go to `pack`.
        `shared` is the size of the dynamic shared memory. With `record`, the kernel takes the
        addresses as one struct. With `early`, it begins with `await_earlier`, and so may be started
        while the kernel before it is still running. Blocks run in clusters of up to 8 along x.
        """
        raise NotImplementedError

    def bind_together(
        self,
        kernel: Kernel,
        *,
        grid: int,
        block: Dim,
        pointers: int,
        constants: Sequence[Any] = (),
        shared: int = 0,
    ) -> Launch:
        """As `bind`, for blocks that wait for one another: at most `resident_blocks` of them.

        The driver starts such a launch only when all of its blocks can run at once.
        """
        raise NotImplementedError

    def taking(self, launch: Launch, fields: str) -> Launch:
        """That launch, given the values that this `struct` format packs into its addresses."""
        given = struct.Struct(fields)
        as_addresses = struct.Struct(f"{given.size // 8}Q").unpack
        return lambda stream, *values: launch(stream, *as_addresses(given.pack(*values)))

    def resident_blocks(self, kernel: Kernel, block: int, shared: int = 0, cluster: int = 1) -> int:
        """How many blocks of a kernel the whole device runs at once."""
        raise NotImplementedError

    def read(self, address: int, size: int, stream: int) -> bytearray:
        """That many bytes of the device's memory, once the work on `stream` is done."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, eq=False)
class _CudaGpu(Gpu):
    context: c_void_p
    functions: dict[Kernel, c_void_p]
    starts_early: bool

    def bind(
        self,
        kernel: Kernel,
        *,
        grid: Dim,
        block: Dim,
        pointers: int,
        constants: Sequence[Any] = (),
        shared: int = 0,
        record: bool = False,
        early: bool = False,
        cluster: int = 1,
    ) -> Launch:
        early = early and self.starts_early
        config = _driver.configure(dim3(grid), dim3(block), shared, early, cluster)
        function = self._function(kernel)
        return launcher(kernel, function, self.context, config, pointers, constants, record)

    def bind_together(
        self,
        kernel: Kernel,
        *,
        grid: int,
        block: Dim,
        pointers: int,
        constants: Sequence[Any] = (),
        shared: int = 0,
    ) -> Launch:
        attribute = ctypes.addressof(_driver.COOPERATIVE)
        config = _driver.LaunchConfig(dim3(grid), dim3(block), shared, None, attribute, 1)
        function = self._function(kernel)
        return launcher(kernel, function, self.context, config, pointers, constants, False)

    def taking(self, launch: Launch, fields: str) -> Launch:
        return vars(launch)["taking"](fields)

    def resident_blocks(self, kernel: Kernel, block: int, shared: int = 0, cluster: int = 1) -> int:
        function = self._function(kernel)
        with _driver.current(self.context):
            if cluster > 1:
                config = byref(
                    _driver.configure(dim3(cluster), dim3(block), shared, False, cluster)
                )
                return cluster * _driver.query("cuOccupancyMaxActiveClusters", function, config)
            arguments = function, block, c_size_t(shared)
            each = _driver.query("cuOccupancyMaxActiveBlocksPerMultiprocessor", *arguments)
        return each * self.multiprocessors

    def read(self, address: int, size: int, stream: int) -> bytearray:
        found, handle = bytearray(size), c_void_p(stream)
        target = byref(ctypes.c_char.from_buffer(found))
        with _driver.current(self.context):
            _driver.call("cuMemcpyDtoHAsync_v2", target, c_uint64(address), c_size_t(size), handle)
            _driver.call("cuStreamSynchronize", handle)
        return found

    def _function(self, kernel: Kernel) -> c_void_p:
        if kernel not in self.functions:
            symbol, image = _compiler.binary(kernel, self.capability)
            with _driver.current(self.context):
                module = _driver.handle("cuModuleLoadData", image)
                function = _driver.handle("cuModuleGetFunction", module, symbol.encode())
                free = self.max_shared - _driver.query(
                    "cuFuncGetAttribute", _STATIC_SHARED, function
                )
                _driver.call("cuFuncSetAttribute", function, _MAX_DYNAMIC_SHARED, free)
            self.functions.setdefault(kernel, function)
        return self.functions[kernel]


GPUS: dict[Device, Gpu] = {}
"""The devices opened so far."""

_opening = threading.Lock()


def gpu_for(device: Device) -> Gpu:
    """The GPU behind a spec's device."""
    with _opening:
        if device not in GPUS:
            GPUS[device] = _open(device.ordinal)
        return GPUS[device]


def _can_start_early() -> bool:
    """An older driver cannot capture such a launch, and an older NVRTC would leave out the wait."""
    return _driver.version() >= (12, 3) and _compiler.nvrtc_version() >= (12, 0)


def _open(ordinal: int) -> Gpu:
    _driver.call("cuInit", 0)
    device = _driver.query("cuDeviceGet", ordinal)
    major, minor, multiprocessors, max_shared, float64_ratio, cooperative = (
        _driver.query("cuDeviceGetAttribute", attribute, device)
        for attribute in (75, 76, 16, 97, 87, 95)  # Values of `CUdevice_attribute`.
    )
    return _CudaGpu(
        capability=10 * major + minor,
        multiprocessors=multiprocessors,
        max_shared=max_shared,
        fast_float64=float64_ratio <= 4,
        cooperative=bool(cooperative),
        # The primary context is the one that CuPy, torch, JAX and Numba all use.
        context=_driver.handle("cuDevicePrimaryCtxRetain", device),
        functions={},
        starts_early=major >= 9 and _can_start_early(),
    )
