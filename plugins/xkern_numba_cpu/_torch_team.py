"""Lends torch's OpenMP threads to the calls on its tensors.

After each parallel operation of torch's they spin for milliseconds, on the cores that other workers
would need. GNU OpenMP hangs in a child whose parent had a team, so two rules keep forks safe: a
forked process borrows nothing, and one that may have borrowed ends its team before it forks.
"""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import os
import sys
import threading
from collections.abc import Callable
from typing import Any, NamedTuple

from xkern.plugin import Plan, Spec
from xkern_numba_cpu._simd import X86

_FORKED_WITHOUT_EXEC = 0x40
_SOFT_PAUSE = 1
_FUNCTIONS = "GOMP_parallel_start", "GOMP_parallel_end", "omp_get_wtime", "omp_get_thread_num"
# With these, a team may have fewer threads than torch reports, or stacks too small for a kernel.
_RESTRICTIONS = (
    "OMP_DYNAMIC",
    "OMP_THREAD_LIMIT",
    "OMP_MAX_ACTIVE_LEVELS",
    "OMP_STACKSIZE",
    "GOMP_STACKSIZE",
)


class Team(ctypes.Structure):
    """For `_mailboxes`: a size that counts the caller, addresses of functions, and seconds."""

    _fields_ = [
        ("size", ctypes.c_int64),
        *((name, ctypes.c_int64) for name in ("open_region", "close_region", "clock", "who")),
        *((name, ctypes.c_double) for name in ("ended", "debt", "rest", "rests_until")),
    ]


# It keeps them alive.
_team = functools.cache(Team)


class _Runtime(NamedTuple):
    process: int
    thread: int | None
    team_size: Callable[[], int]
    functions: tuple[int, ...]


class _Loan(threading.local):
    threads = 0
    """The `threads` of the call on tensors that this thread is in, if any."""


_loan = _Loan()


def _flags() -> int:
    """Those that the kernel keeps for the process."""
    with open("/proc/self/stat", "rb") as stat:
        return int(stat.read().rpartition(b")")[2].split()[6])


@functools.cache
def _runtime() -> _Runtime | None:
    """None unless torch runs on GNU OpenMP 5, in a Linux process that is known not to be a fork."""
    torch: Any = sys.modules.get("torch")
    if sys.platform != "linux" or not X86 or not torch or not torch.backends.openmp.is_available():
        return None
    linked = ctypes.CDLL(None)
    try:
        flags, pause = _flags(), linked.omp_pause_resource_all
        functions = [getattr(linked, name) for name in _FUNCTIONS]
    except (OSError, AttributeError):
        return None
    # A sandbox's kernel may report no flags at all. Other runtimes imitate GNU's functions.
    if not flags or flags & _FORKED_WITHOUT_EXEC or hasattr(linked, "kmp_set_blocktime"):
        return None
    if any(name.startswith(_RESTRICTIONS) for name in os.environ):
        return None
    process = os.getpid()
    os.register_at_fork(before=lambda: os.getpid() == process and pause(_SOFT_PAUSE))
    addresses = tuple(ctypes.cast(each, ctypes.c_void_p).value or 0 for each in functions)
    return _Runtime(process, threading.main_thread().ident, torch.get_num_threads, addresses)


def lent(cores: int) -> Team | None:
    """The team for the current call, all of whose members spin, and so must be allowed.

    Only the main thread borrows, since OpenMP would start a team for each caller.
    """
    runtime = _runtime() if _loan.threads else None
    if not runtime or (os.getpid(), threading.get_ident()) != runtime[:2]:
        return None
    size = runtime.team_size()
    return _team(size, *runtime.functions) if 1 < size <= min(_loan.threads, cores) else None


def probes() -> tuple[tuple[Callable[[], object], object], ...]:
    """Built-in functions, each with the value that it returns while `lent` gives the same."""
    if not (runtime := _loan.threads and _runtime()):
        return ()
    return tuple((f, f()) for f in (os.getpid, threading.get_ident, runtime.team_size))


def lending(function: Callable[..., Any], spec: Spec) -> Callable[..., Any]:
    """The same function, within which `lent` may give a team if the call is on tensors."""
    if spec.namespace != "torch" or (threads := spec.threads) == 1:
        return function

    def call(*arguments: Any) -> Any:
        before, _loan.threads = _loan.threads, threads
        try:
            return function(*arguments)
        finally:
            _loan.threads = before

    return call


def borrowing(plan: Plan, spec: Spec) -> Plan:
    """The same plan with `lending` functions, unless its `run` says that it `lends` already."""
    if hasattr(plan.run, "lends"):
        return plan
    run = lending(plan.run, spec)
    if for_arrays := getattr(plan.run, "for_arrays", None):
        vars(run)["for_arrays"] = lending(for_arrays, spec)
    return dataclasses.replace(plan, run=run)
