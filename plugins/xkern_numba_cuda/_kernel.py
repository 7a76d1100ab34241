"""Kernels: how they are declared, compiled and launched.

A kernel is a plain function of integers and floats, made by a factory whose arguments are all
that it is specialised on::

    @kernel_factory
    def negate(working: str) -> Kernel:
        real = np.dtype(working).type

        def body(x, out, n):
            i = cuda.blockIdx.x * 256 + cuda.threadIdx.x
            while i < n:
                store(out[0], i, out[1], -load(real, x[0], i, x[1]))
                i += cuda.gridDim.x * 256

        return Kernel(body, "2q 2q q", threads=256, float64=working == "float64")

    launch = negate("float32").launcher(spec.device)
    launch(stream, grid(n, 256), x, DTYPE_CODE["float16"], out, DTYPE_CODE["float32"], n)

Each planner module has a function `kernels()`, which yields instances that between them cover
its code. The tests compile those for several architectures.
"""

from __future__ import annotations

import functools
import re
import struct
import threading
from collections.abc import Callable
from typing import Any, ParamSpec, cast

import numpy as np

from xkern.plugin import Device
from xkern_numba_cuda import _cache, _driver, _numba
from xkern_numba_cuda._driver import Launch
from xkern_numba_cuda._probe import SIMULATED

_P = ParamSpec("_P")

MAX_BLOCKS = 2**31 - 1

_SCALARS = {"q": "int64", "d": "float64", "f": "float32"}
_SIMULATED_MULTIPROCESSORS = 1


def grid(items: int, per_block: int = 1) -> int:
    """Blocks that cover `items`, up to the limit of a launch: kernels stride over any others."""
    return min(-(-items // per_block), MAX_BLOCKS)


def multiprocessors(device: Device) -> int:
    """How many multiprocessors `device` has."""
    return _SIMULATED_MULTIPROCESSORS if SIMULATED else _driver.multiprocessors(device.ordinal)


class Kernel:
    """A function that runs on a one-dimensional grid of blocks of `threads` threads.

    `parameters` has a word for each parameter: "q" (int64), "d" (float64) or "f" (float32), with
    a count in front for a tuple. `float64` says whether the kernel means to compute in float64.
    `min_blocks` caps the registers, so that this many blocks fit on a multiprocessor.
    `shared_bytes` is dynamic shared memory.
    """

    def __init__(
        self,
        body: Callable[..., None],
        parameters: str,
        *,
        threads: int,
        float64: bool,
        min_blocks: int = 1,
        shared_bytes: int = 0,
    ) -> None:
        self.body = body
        self.threads = threads
        self.float64 = float64
        self.min_blocks = min_blocks
        self.shared_bytes = shared_bytes
        self.name = body.__qualname__
        self.cacheable = False
        self._parameters = [
            (word[-1], int(word[:-1]) if word[:-1] else None) for word in parameters.split()
        ]
        slots = "".join(kind * (1 if count is None else count) for kind, count in self._parameters)
        self._layout = struct.Struct("=" + slots.replace("f", "f4x"))
        self._launchers: dict[int, Launch] = {}
        self._lock = threading.Lock()

    def __repr__(self) -> str:
        return self.name

    def ptx(self, capability: tuple[int, int]) -> str:
        """Compile for a compute capability. This needs no GPU."""
        types = []
        for kind, count in self._parameters:
            scalar = getattr(_numba.types, _SCALARS[kind])
            types.append(scalar if count is None else _numba.types.UniTuple(scalar, count))
        return _numba.compile_ptx(self.body, types, capability, (self.threads, self.min_blocks))

    def binary(self, capability: tuple[int, int]) -> tuple[str, bytes]:
        """The entry point's name and the machine code."""

        def build() -> bytes:
            ptx = self.ptx(capability)
            (entry,) = re.findall(r"\.entry\s+([\w$]+)", ptx)
            return entry.encode() + b"\0" + _numba.assemble(ptx, capability)

        built = _cache.cached(f"{self.name} {capability}", build) if self.cacheable else build()
        entry, _, cubin = built.partition(b"\0")
        return entry.decode(), cubin

    def launcher(self, device: Device) -> Launch:
        """Compile and load the kernel, and return `launch(stream, blocks, *values)`.

        The values are flat: a tuple parameter takes as many as it has entries. A launch only
        enqueues. It works from any thread and under graph capture.
        """
        if SIMULATED:
            return self._simulate
        with self._lock:
            if device.ordinal not in self._launchers:
                entry, cubin = self.binary(_driver.capability(device.ordinal))
                self._launchers[device.ordinal] = _driver.load(
                    cubin, entry, device.ordinal, self._layout, self.threads, self.shared_bytes
                )
            return self._launchers[device.ordinal]

    def _simulate(self, stream: int, blocks: int, *values: float) -> None:
        remaining = iter(self._layout.unpack(self._layout.pack(*values)))
        grouped: list[Any] = []
        for kind, count in self._parameters:
            scalar: Any = int if kind == "q" else np.dtype(_SCALARS[kind]).type
            if count is None:
                grouped.append(scalar(next(remaining)))
            else:
                grouped.append(tuple(scalar(next(remaining)) for _ in range(count)))
        _numba.simulate(self.body, blocks, self.threads, self.shared_bytes, grouped)


def _is_plain(value: object) -> bool:
    """Whether the value's `repr` says all there is to know about it."""
    if isinstance(value, tuple):
        return all(map(_is_plain, value))
    return value is None or type(value) in (bool, int, float, str)


def kernel_factory(factory: Callable[_P, Kernel]) -> Callable[_P, Kernel]:
    """Make each specialisation once. Those on numbers, strings and tuples are kept on disk too.

    One that takes anything else, such as a user's function, is compiled in each process, because
    no key could tell when that function's meaning has changed.
    """

    @functools.lru_cache(maxsize=256)
    def specialise(*args: Any, **kwargs: Any) -> Kernel:
        kernel = factory(*args, **kwargs)
        words = [*map(repr, args), *(f"{name}={value!r}" for name, value in kwargs.items())]
        module = factory.__module__
        kernel.name = f"{module}.{factory.__qualname__}({', '.join(words)})"
        ours = module.partition(".")[0] == __package__
        kernel.cacheable = ours and _is_plain((args, tuple(kwargs.values())))
        return kernel

    return cast("Callable[_P, Kernel]", functools.wraps(factory)(specialise))
