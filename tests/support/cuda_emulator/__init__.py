"""Runs the `cupy-rawkernel` backend's planners and kernels on the CPU, on NumPy arrays.

The `.cu` files are built with g++, and each CUDA thread is a fiber. Deadlocks, misaligned
accesses, wrong argument sizes and launches beyond the device's limits raise `EmulationError`.
Dynamic shared memory and unfinished asynchronous copies read as NaN. The blocks of a launch
run one after another, in order; those of a cooperative one or of clusters take turns whenever one
waits.
"""

from __future__ import annotations

import contextlib
import ctypes
import dataclasses
import functools
import hashlib
import itertools
import math
import os
import pkgutil
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import pytest

import xkern_cupy_rawkernel
from xkern._registry import registry
from xkern.plugin import Backend, Device, Spec
from xkern_cupy_rawkernel import _compiler, _runtime
from xkern_cupy_rawkernel._boxes import Boxes
from xkern_cupy_rawkernel._launching import pack
from xkern_cupy_rawkernel._runtime import Dim, Gpu, Kernel, Launch

_HERE = Path(__file__).parent
_FLAGS = "-std=c++17 -Og -fPIC -march=native -ffp-contract=off -fno-strict-aliasing -w".split()  # noqa: SIM905
_KERNEL_FLAGS = [*_FLAGS, "-fsanitize=alignment", "-fvisibility-inlines-hidden", "-fno-gnu-unique"]

needs_emulator = pytest.mark.skipif(
    not (sys.platform == "linux" and platform.machine() == "x86_64" and shutil.which("g++")),
    reason="the CUDA emulator needs g++ on x86-64 Linux",
)


class EmulationError(RuntimeError):
    """A kernel or its launch did what a GPU would not allow."""


@functools.cache
def _own_text() -> str:
    files = sorted([*_HERE.glob("*.h"), *_HERE.glob("*.cpp")])
    return platform.node() + "".join(path.read_text() for path in files)


def _cached(*key: object) -> Path:
    digest = hashlib.sha256(repr((*key, _own_text())).encode()).hexdigest()
    return _compiler.cache_folder().with_name("cuda-emulator") / digest[:32]


@contextlib.contextmanager
def _drafting(path: Path) -> Iterator[Path]:
    """Where to write a file that other processes see at `path` only once it is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        draft = Path(folder) / path.name
        yield draft
        draft.replace(path)


def _precompiled(flags: Sequence[str]) -> Path:
    """A folder in which g++ finds `ptx.h` already parsed."""
    path = _cached(flags) / "ptx.h.gch"
    if not path.exists():
        with _drafting(path) as draft:
            command = ["g++", *flags, "-x", "c++-header", str(_HERE / "ptx.h"), "-o", str(draft)]
            subprocess.run(command, check=True)
    return path.parent


def _build(text: str, flags: Sequence[str], headers: Mapping[str, str]) -> Path:
    """It compiles the texts that name the binary, even if their files have changed since."""
    path = _cached(text, flags, headers).with_suffix(".so")
    if not path.exists():
        with _drafting(path) as draft:
            for name, header in headers.items():
                draft.with_name(Path(name).name).write_text(header, encoding="utf-8")
            includes = ["-iquote", str(_HERE), "-iquote", str(draft.parent)]
            command = ["g++", "-c", *flags, *includes, "-x", "c++", "-", "-o", f"{draft}.o"]
            done = subprocess.run(command, input=text, text=True, capture_output=True, check=False)
            if done.returncode:
                raise EmulationError(done.stderr[:6000])
            # Linking apart leaves out the sanitizer's library: the scheduler has its handler.
            subprocess.run(["g++", "-shared", f"{draft}.o", "-o", str(draft)], check=True)
    return path


@functools.cache
def _run_grid() -> Any:
    text = '#include "scheduler.cpp"\n#include "tensor_cores.cpp"'
    path = _build(text, [*_FLAGS, "-O3", "-fopenmp-simd", "-fno-trapping-math"], {})
    run = ctypes.CDLL(str(path), mode=os.RTLD_GLOBAL).run_grid
    run.restype = ctypes.c_char_p
    return run


@functools.cache
def _load(kernel: Kernel, capability: int) -> Any:
    _run_grid()
    text = f"""
        #include "ptx.h"
        #include "{Path(kernel.source).name}"
        extern "C" void emulated_entry(void** arguments) {{ enter(&{kernel.entry}, arguments); }}
        extern "C" int emulated_size(int n) {{ return parameter_size(&{kernel.entry}, n); }}
    """
    flags = [*_KERNEL_FLAGS, f"-D__CUDA_ARCH__={capability}0"]
    flags += ["-iquote", str(_precompiled(flags))]
    return ctypes.CDLL(str(_build(text, flags, _compiler.sources(kernel.source))))


def _box_map(boxes: Boxes, addresses: Sequence[int]) -> tuple[Any, ...]:
    """`BoxMap` in `boxes.h`."""
    start = addresses[boxes.pointer] + boxes.offset
    return start, boxes.sizes, boxes.strides, boxes.lines, (0,) * 9


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False)
class EmulatedGpu(Gpu):
    """A small GPU of any generation. `launched` lists the kernels that it has run."""

    capability: int = 90
    multiprocessors: int = 4
    max_shared: int = 227 * 1024
    fast_float64: bool = True
    cooperative: bool = True
    launched: list[Kernel] = dataclasses.field(default_factory=list)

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
        together: bool = False,
    ) -> Launch:
        blocks, threads = _runtime.dim3(grid), _runtime.dim3(block)

        def packed(addresses: Sequence[int]) -> list[bytes]:
            return [pack(_box_map(x, addresses) if type(x) is Boxes else x) for x in constants]

        fixed = packed([0] * pointers)
        library = _load(kernel, self.capability)
        wanted = list(itertools.takewhile(bool, map(library.emulated_size, itertools.count())))
        given = ([8 * pointers] if record else [8] * pointers) + [len(value) for value in fixed]
        faults = {
            f"takes arguments of {wanted} bytes, not {given}": wanted != given,
            f"is not for sm_{self.capability}": not kernel.since <= self.capability <= kernel.until,
            f"has a grid of {blocks}": min(blocks) < 1
            or blocks[0] >= 2**31
            or max(blocks[1:]) > 65_535,
            f"has no whole clusters of {cluster}": blocks[0] % cluster,
            f"has blocks of {threads}": not 1 <= math.prod(threads) <= 1024,
            f"has {shared} bytes of shared memory": shared > self.max_shared,
            "has more blocks than can run at once": together
            and math.prod(blocks) > self.resident_blocks(kernel, math.prod(threads), shared),
        }
        for fault, found in faults.items():
            if found:
                raise EmulationError(f"{kernel.entry} {fault}")
        sizes, in_turns = (ctypes.c_uint * 7)(*blocks, *threads, cluster), together or cluster > 1

        def launch(stream: int, *addresses: int) -> None:
            if len(addresses) != pointers:
                raise EmulationError(f"{kernel.entry} takes {pointers} addresses")
            values = [bytes(ctypes.c_uint64(address)) for address in addresses]
            values = ([b"".join(values)] if record else values) + packed(addresses)
            arguments = (ctypes.c_char_p * len(values))(*values)
            self.launched.append(kernel)
            entry = library.emulated_entry
            if error := _run_grid()(entry, arguments, sizes, ctypes.c_size_t(shared), in_turns):
                raise EmulationError(f"{kernel.entry}: {error.decode()}")

        return launch

    def bind_together(self, kernel: Kernel, **launch: Any) -> Launch:
        return self.bind(kernel, together=True, **launch)

    def resident_blocks(self, kernel: Kernel, block: int, shared: int = 0, cluster: int = 1) -> int:
        blocks = self.multiprocessors * (1 if 2 * shared > self.max_shared else 2)
        return blocks - blocks % cluster

    def read(self, address: int, size: int, stream: int) -> bytearray:
        return bytearray(ctypes.string_at(address, size))


HOPPER = EmulatedGpu()
AMPERE = EmulatedGpu(capability=80, max_shared=163 * 1024)
TURING = EmulatedGpu(capability=75, max_shared=64 * 1024, fast_float64=False)


def device_of(gpu: Gpu) -> Device:
    """A device that planners, given it in a spec, resolve to `gpu`."""
    device = Device("emulated", id(gpu))
    _runtime.GPUS[device] = gpu
    return device


@functools.cache
def emulated_backend(gpu: Gpu = HOPPER) -> Backend:
    """All of `cupy-rawkernel`'s planners as a backend for host arrays."""
    device = device_of(gpu)

    def planner(target: Any) -> Any:
        def plan(spec: Spec) -> Any:
            return pkgutil.resolve_name(target)(dataclasses.replace(spec, device=device))

        return plan

    real = xkern_cupy_rawkernel.backend
    return dataclasses.replace(
        real,
        name=f"emulated-sm{gpu.capability}-{id(gpu):x}",
        devices=frozenset({"cpu"}),
        planners={primitive: planner(target) for primitive, target in real.planners.items()},
        probe=None,
    )


@contextlib.contextmanager
def emulating(gpu: Gpu = HOPPER) -> Iterator[str]:
    """Register `emulated_backend(gpu)` for a while, and give the name to pass as `backend=`."""
    backend = emulated_backend(gpu)
    registry().backends[backend.name] = backend
    try:
        yield backend.name
    finally:
        del registry().backends[backend.name]
