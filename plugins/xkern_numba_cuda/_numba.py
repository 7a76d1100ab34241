"""The one module that imports numba-cuda. Kernels take `cuda` and `device` from here."""

from __future__ import annotations

import contextlib
import sys
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import numpy as np
from numba import cuda as _cuda
from numba.core.compiler_lock import global_compiler_lock
from numba.cuda import types

from xkern_numba_cuda._probe import SIMULATED

__all__ = ["assemble", "compile_ptx", "cuda", "device", "intrinsic", "simulate", "types"]

_F = TypeVar("_F", bound=Callable[..., Any])


@contextlib.contextmanager
def _row_stack_restored() -> Iterator[None]:
    """Lend NumPy 2.5 the name `row_stack`, which numba-cuda reads while it loads its registries."""
    if "row_stack" in vars(np):
        yield
        return
    vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
    try:
        yield
    finally:
        del vars(np)["row_stack"]


class _SimulatedMemory:
    """Shared or local arrays that accept an alignment, and start as NaN to expose stale reads."""

    def __init__(self, shared: bool) -> None:
        self._shared = shared

    def array(self, shape: Any, dtype: Any, alignment: int | None = None) -> np.ndarray:
        block = threading.current_thread()._manager  # type: ignore[attr-defined]
        caller = sys._getframe(1)
        arrays = vars(block).setdefault("arrays", {}) if self._shared else {}
        site = caller.f_code, caller.f_lasti
        if site not in arrays:
            dtype = np.dtype(str(dtype) if isinstance(dtype, types.Type) else dtype)
            if shape == 0:
                return cuda.dynamic_shared.view(dtype)
            arrays.setdefault(site, np.full(shape, np.nan if dtype.kind == "f" else 85, dtype))
        return arrays[site]


class _SimulatedCuda:
    """`cuda` as the running kernel sees it. The simulator's own swap of globals is not atomic."""

    shared = _SimulatedMemory(shared=True)
    local = _SimulatedMemory(shared=False)

    def __getattr__(self, name: str) -> Any:
        from numba.cuda.simulator.kernel import _get_kernel_context

        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(_get_kernel_context(), name)


cuda: Any = _SimulatedCuda() if SIMULATED else _cuda

if not SIMULATED:
    with global_compiler_lock, _row_stack_restored(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        from numba.cuda.descriptor import cuda_target

        cuda_target.target_context.refresh()


def device(function: _F, fastmath: Any = False, locals: Any = None, boundscheck: Any = None) -> _F:
    """Make `function` callable from kernels. It is always inlined, and never checks bounds."""
    if SIMULATED:
        return function
    dispatcher = _cuda.jit(device=True, forceinline=True, fastmath=fastmath)(function)
    dispatcher.locals = dict(locals or {})
    return dispatcher


def intrinsic(simulated: Callable[..., Any]) -> Callable[[Callable[..., Any]], Any]:
    """Define a function that emits LLVM, given the Python that stands for it in the simulator."""
    if SIMULATED:
        return lambda _: simulated
    from numba.cuda.extending import intrinsic as define

    return define


@contextlib.contextmanager
def _compiling_for(capability: tuple[int, int]) -> Iterator[None]:
    """Tell this thread's device functions their target, which they would ask a context for."""
    from numba.cuda import dispatcher

    thread = threading.get_ident()
    target = SimpleNamespace(compute_capability=capability)
    with global_compiler_lock:
        original = dispatcher.get_current_device
        dispatcher.get_current_device = lambda: (
            target if threading.get_ident() == thread else original()
        )
        try:
            yield
        finally:
            dispatcher.get_current_device = original


def compile_ptx(
    function: Callable[..., None],
    parameters: Sequence[Any],
    capability: tuple[int, int],
    launch_bounds: tuple[int, ...],
) -> str:
    """Compile a kernel. This needs no GPU and creates no context."""
    with _compiling_for(capability):
        ptx, _ = _cuda.compile_ptx(
            function, tuple(parameters), cc=capability, launch_bounds=launch_bounds
        )
    return ptx


def assemble(ptx: str, capability: tuple[int, int]) -> bytes:
    """Turn PTX into machine code here, since the driver may be too old to read it."""
    from cuda.bindings import nvjitlink

    linker = nvjitlink.create(1, ["-arch=sm_{}{}".format(*capability)])
    try:
        source = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, source, len(source), "kernel")
        nvjitlink.complete(linker)
        cubin = bytearray(nvjitlink.get_linked_cubin_size(linker))
        nvjitlink.get_linked_cubin(linker, cubin)
    finally:
        nvjitlink.destroy(linker)
    return bytes(cubin)


_simulating = threading.Lock()


def simulate(
    function: Callable[..., None], blocks: int, threads: int, shared_bytes: int, values: list[Any]
) -> None:
    """Run a kernel in the simulator, which holds one kernel at a time."""

    def quietly() -> None:
        with np.errstate(all="ignore"):
            function(*values)

    with _simulating:
        cuda.dynamic_shared = np.full(shared_bytes, 0xFF, np.uint8)
        _cuda.jit(quietly)[blocks, threads]()
