"""The backend's threads, which run numbered tasks of serial kernels.

    Scale = Parameters(x=int, out=int, n=int, factor=float)

    @task(Scale)
    def scale(p, index, worker):
        ...  # Reads p.x and p.n. `worker` is below `threads`, and picks a piece of scratch.

    pack = Scale.bind(n=n, factor=2.0)                  # when planning
    run(scale, pack(x, out), tasks, spec.threads)       # when running

Tasks are claimed one at a time, by the caller and by whichever workers are free, so a result must
not depend on which thread runs which, and no task may wait for one that has not begun. Keep each
under about 10 ms: the caller looks for Ctrl-C only between its own. Longer work can `resume`.

Each thread starts with its own range of the tasks, so neighbouring tasks should share their data.

Numba's `parallel=True` is not used: its pools abort under threads or fork, and reset torch's thread
count. `_torch_team` says when torch's threads stand in for the workers.
"""

from __future__ import annotations

import ctypes
import functools
import os
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import numba
import numpy as np
from numba.core import types

from xkern_numba_cpu import _affinity, _mailboxes, _torch_team
from xkern_numba_cpu._mailboxes import LOCK, MAIL, MAILBOX_SIZE, NUMBER, UNFINISHED, serve
from xkern_numba_cpu._seats import IN_ORDER, RESUME, job_words
from xkern_numba_cpu._tasks import FLAGGED, RAISED, Task

MAX_THREADS = 1024
# The caller returns to Python, where signals are handled, after a quota of tasks. It grows while
# they are quick, because each return may have to wait for the GIL.
_FIRST_QUOTA, _LAST_QUOTA, _SECONDS_BETWEEN_SIGNALS = 2, 512, 0.05
# Torch's threads keep a job for so long, during which no signal is handled.
_SECONDS_WITH_A_TEAM = 0.2
_STATE, _RECORD = numba.typeof(bytearray(1)), numba.typeof(b"")
_JOB_TYPES = types.int64, _STATE, types.int64, _RECORD, types.int64, types.int64


def _held_lock() -> int:
    allocate = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
    prototype = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)
    lock = allocate()
    if not lock:
        raise MemoryError("cannot allocate a lock")
    prototype(("PyThread_acquire_lock", ctypes.pythonapi))(lock, 0)
    return lock


def _keep_for_ever(thing: object) -> None:
    ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))(thing)


class _Pool:
    """Workers, shared by all callers with one CPU affinity, which the workers inherit."""

    def __init__(self) -> None:
        self.mailboxes = np.zeros((MAX_THREADS, MAILBOX_SIZE), np.int64)
        self.mailboxes[0, LOCK] = _held_lock()
        self.address = self.mailboxes.ctypes.data
        self.size = 0
        self._growing = threading.Lock()

    def grow(self, size: int) -> None:
        serve.compile((types.int64,))
        # Workers outlive the interpreter, so their code and mailboxes must too.
        _keep_for_ever((self.mailboxes, serve, serve.overloads[types.int64,].library))
        with self._growing:
            while self.size < size:
                # Counting a worker first is harmless if it never starts: its mail is taken back.
                self.size += 1
                mailbox = self.mailboxes[self.size]
                mailbox[LOCK], mailbox[NUMBER] = _held_lock(), self.size
                self.mailboxes[0, MAIL] = self.size
                name, arguments = f"xkern-{self.size}", (mailbox.ctypes.data,)
                try:
                    threading.Thread(target=serve, name=name, args=arguments, daemon=True).start()
                except RuntimeError:  # No more threads are allowed.
                    return


_pools: dict[frozenset[int], _Pool] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)


@functools.cache
def _driver() -> Callable[..., int]:
    return _mailboxes.drive.compile((*_JOB_TYPES, types.int64))


@functools.cache
def _leader() -> Callable[..., int]:
    return _mailboxes.lead.compile((*_JOB_TYPES, types.int64, types.float64))


class Crew(NamedTuple):
    """The address of some workers' mailboxes, and how many of them may help a caller."""

    board: int
    helpers: int
    team: int = 0
    """The address of a `Team` whose members may take the place of as many workers."""


ALONE = Crew(0, 0)


def recruit(threads: int) -> Crew:
    """Workers that make up so many threads with the caller, as far as its cores allow."""
    if threads <= 1:
        return ALONE
    cores = _affinity.allowed_cores()
    helpers = min(threads, len(cores), MAX_THREADS) - 1
    if helpers <= 0:
        return ALONE
    pool = _pools.get(cores) or _pools.setdefault(cores, _Pool())
    if helpers > pool.size:
        pool.grow(helpers)
    team = _torch_team.lent(len(cores))
    return Crew(pool.address, helpers, ctypes.addressof(team) if team else 0)


def crew_probes(threads: int) -> tuple[tuple[Callable[[], object], object], ...]:
    """Built-in functions, each with the value that it returns while `recruit` gives the same."""
    return (*_affinity.probes(), *_torch_team.probes()) if threads > 1 else ()


def run(
    work: Task,
    record: bytes,
    tasks: int,
    threads: int,
    resume: bool = False,
    in_order: bool = False,
) -> bool:
    """Run tasks 0 to `tasks - 1` on at most `threads` threads, of which the caller is one.

    No more run than the caller's CPU affinity has cores, and all workers on those cores.
    Returns whether any task returned true. However this ends, no thread is still inside a task.

    With `resume`, a task that returns true has only paused. Its thread calls it again, with
    `~index`, and so keeps its memory in that core's caches and waits for no other thread.
    Tasks that go from long to short need `in_order` for the threads to finish together.
    """
    board, helpers, team = recruit(min(threads, tasks))
    drive, state = _driver(), bytearray(8 * job_words(helpers))
    if resume or in_order:
        words = memoryview(state).cast("q")
        words[RESUME], words[IN_ORDER] = resume, in_order
    job = state, work.address, record, tasks
    status, quota = UNFINISHED, _FIRST_QUOTA
    try:
        if team:
            status = _leader()(board, *job, helpers, team, _SECONDS_WITH_A_TEAM)
        if status == UNFINISHED:
            status = drive(board, *job, helpers, quota)
        while status == UNFINISHED:
            start = time.perf_counter()
            status = drive(board, state, 0, record, 0, 0, quota)
            quick = time.perf_counter() - start < _SECONDS_BETWEEN_SIGNALS
            quota = min(4 * quota, _LAST_QUOTA) if quick else max(quota // 4, 1)
    finally:
        if status == UNFINISHED:
            drive(board, state, 0, record, 0, 0, -1)
    if status & RAISED:
        raise RuntimeError(f"the kernel {work.dispatcher.__name__} raised an exception")
    return status == FLAGGED
