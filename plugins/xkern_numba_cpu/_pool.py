"""The backend's threads, which run numbered tasks of serial kernels.

    Scale = Parameters(x=int, out=int, n=int, factor=float)

    @task(Scale)
    def scale(p, index, worker):
        ...  # Reads p.x and p.n. `worker` is below `threads`, and picks a piece of scratch.

    pack = Scale.bind(n=n, factor=2.0)                  # when planning
    run(scale, pack(x, out), tasks, spec.threads)       # when running

Tasks are claimed in order from a counter, by the caller and by whichever workers are free, so a
result must not depend on which thread runs which, and no task may wait for a later one. Keep each
under about 10 ms: the caller looks for Ctrl-C only between its own. Longer work can `resume`.

Workers never take the GIL. Each watches a mailbox, spinning for about 0.1 ms after a job and then
sleeping on a lock, so consecutive jobs are handed over in about a microsecond. Numba's
`parallel=True` is not used: its pools abort under threads or fork, and reset torch's thread count.
"""

from __future__ import annotations

import ctypes
import functools
import os
import struct
import threading
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils, types
from numba.core.compiler_lock import global_compiler_lock
from numba.extending import intrinsic

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._simd import X86, address_of, minimum, pointer, select, stack
from xkern_numba_cpu._trace import Value, builder, call, cast, traced, when

MAX_THREADS = 1024
_SPINS = 5000 if X86 else 100_000
_NAP_MICROSECONDS, _NAPS_BETWEEN_SIGNALS = 30, 300
# The caller returns to Python, where signals are handled, after a quota of tasks. It grows while
# they are quick, because each return may have to wait for the GIL.
_FIRST_QUOTA, _LAST_QUOTA, _SECONDS_BETWEEN_SIGNALS = 2, 512, 0.05

# A job and a mailbox are arrays of int64. The counter has a cache line to itself.
_FUNCTION, _PARAMETERS, _TASKS, _RESUME, _JOINED, _OUTCOME, _REACH, _HELD = range(8)
_NEXT, _JOB_SIZE = 16, 24
# `_MAIL` is 0, or a job's address, to which the worker adds 1 once it has joined.
# Mailbox 0 has no worker: its `_MAIL` counts the others, and its lock is never released.
_MAIL, _ASLEEP, _LOCK, _MAILBOX_SIZE = 0, 1, 2, 16
_FLAGGED, _RAISED, _UNFINISHED, _CANCELLED = 1, 2, 4, 8


class Parameters:
    """The record that a task gets. A field is `int`, `float`, or an array such as `(int, 3)`."""

    def __init__(self, **fields: Any) -> None:
        self._fields = {
            name: kind if isinstance(kind, tuple) else (kind, ()) for name, kind in fields.items()
        }
        formats = {int: "i8", float: "f8"}
        layout = [(name, formats[kind], shape) for name, (kind, shape) in self._fields.items()]
        self.dtype = np.dtype(layout, align=True)

    def bind(self, **constants: Any) -> Callable[..., bytes]:
        """Fix the last fields by name. The result packs the first ones, given flat and in order."""
        names = list(self._fields)
        free = names[: len(names) - len(constants)]
        if set(names[len(free) :]) != set(constants):
            raise TypeError(f"expected the last fields of {names}, not {list(constants)}")
        record = np.zeros((), self.dtype)
        for name, value in constants.items():
            record[name] = value
        codes = {int: "q", float: "d"}
        head = struct.Struct("".join(f"{record[n].size}{codes[self._fields[n][0]]}" for n in free))
        pack, tail = head.pack, record.tobytes()[head.size :]
        return lambda *values: pack(*values) + tail


class Task:
    """A function `(record, index, worker)` that returns nothing or a bool, compiled at need."""

    def __init__(self, function: Any, parameters: Parameters, options: dict[str, Any]) -> None:
        self.dispatcher = kernel(function, no_cpython_wrapper=True, **options)
        self._parameters = parameters
        self._address = 0

    # Before Python 3.12, `cached_property` holds a lock that a fork could leave locked.
    @property
    def address(self) -> int:
        """The address of the machine code, which `invoke` can call."""
        if not self._address:
            with global_compiler_lock:
                arguments = numba.from_dtype(self._parameters.dtype), types.int64, types.int64
                self.dispatcher.compile(arguments)
                code = self.dispatcher.overloads[arguments]
                self._address = code.library.get_pointer_to_function(code.fndesc.llvm_func_name)
        return self._address


def task(parameters: Parameters, **options: Any) -> Callable[[Any], Task]:
    """Make a `Task`, cached like a `kernel` and with the same options. It must not raise."""
    return lambda function: Task(function, parameters, options)


@traced
def invoke(function: Any, record: Any, index: Any, worker: Any) -> Any:
    """Call a task by its address and its record's. Gives 1 if it returns true, 2 if it raises."""
    result, exception = stack(1, types.int64), stack(1, types.int64)
    result[0] = 0
    numbers = cast(index, types.int64), cast(worker, types.int64)
    arguments = [x.ir for x in (result, exception, pointer(record, types.uint8), *numbers)]
    prototype = ir.FunctionType(ir.IntType(32), [x.type for x in arguments])
    code = builder().call(builder().inttoptr(function.ir, prototype.as_pointer()), arguments)
    status = Value(types.int32, code)
    raised = (status != 0) & (status != -2)  # Numba's codes for returning a value, and None.
    return select(raised, _RAISED, cast(result[0] != 0, types.int64))


@intrinsic
def data_address(context: Any, holder: Any) -> Any:
    """The address of the contents of a record, an array, bytes or a bytearray; or an address."""

    def lower(context: Any, b: Any, signature: Any, arguments: Any) -> Any:
        data = arguments[0]
        if isinstance(holder, types.Integer):
            return data
        if not isinstance(holder, types.Record):
            data = cgutils.create_struct_proxy(holder)(context, b, value=data).data
        return b.ptrtoint(data, ir.IntType(64))

    return types.int64(holder), lower


@traced
def atomic_load(p: Any, index: Any) -> Any:
    """Read an int64 that other threads write."""
    b = builder()
    return Value(types.int64, b.load_atomic((p + index).ir, "seq_cst", 8))


@traced
def atomic_add(p: Any, index: Any, x: Any) -> Any:
    """Add to an int64, and return what it was."""
    x = cast(x, types.int64)
    return Value(types.int64, builder().atomic_rmw("add", (p + index).ir, x.ir, "seq_cst"))


@traced
def _exchange(p: Any, index: Any, x: Any) -> Any:
    x = cast(x, types.int64)
    return Value(types.int64, builder().atomic_rmw("xchg", (p + index).ir, x.ir, "seq_cst"))


@traced
def _replace(p: Any, index: Any, old: Any, new: Any) -> Any:
    old, new = cast(old, types.int64), cast(new, types.int64)
    outcome = builder().cmpxchg((p + index).ir, old.ir, new.ir, "seq_cst")
    return Value(types.boolean, builder().extract_value(outcome, 1))


@traced
def _pause() -> None:
    if X86:
        call("llvm.x86.sse2.pause", None)


# Python's own locks are portable, and need no GIL.
@traced
def _acquire(lock: Any, microseconds: Any) -> None:
    call("PyThread_acquire_lock_timed", types.int32, lock, microseconds, cast(0, types.int32))


@traced
def _wake(mailbox: Any) -> None:
    with when(_exchange(mailbox, _ASLEEP, 0) == 1):
        call("PyThread_release_lock", None, mailbox[_LOCK])


@traced
def _report(job: Any, outcome: Any) -> None:
    builder().atomic_rmw("or", (job + _OUTCOME).ir, cast(outcome, types.int64).ir, "seq_cst")


@traced
def _run_task(job: Any, index: Any, worker: Any) -> Any:
    """Returns the negative index with which to resume it, or 0."""
    outcome = invoke(job[_FUNCTION], job[_PARAMETERS], index, worker)
    paused = (outcome == _FLAGGED) & (job[_RESUME] != 0)
    with when((outcome != 0) & ~paused):
        _report(job, outcome)
    with when(outcome == _RAISED):
        _exchange(job, _NEXT, job[_TASKS])
    wanted = paused & ((atomic_load(job, _OUTCOME) & (_RAISED | _CANCELLED)) == 0)
    return select(wanted, minimum(index, -1 - index), 0)


@kernel
def _serve(address: int) -> None:
    mailbox = pointer(address, np.int64)
    spins = 0
    while True:
        mail = atomic_load(mailbox, _MAIL)
        if mail != 0 and _replace(mailbox, _MAIL, mail, mail + 1):
            job = pointer(mail, np.int64)
            worker = atomic_add(job, _JOINED, 1) + 1
            index = atomic_add(job, _NEXT, 1)
            while index < job[_TASKS]:
                index = _run_task(job, index, worker)
                if index == 0:
                    index = atomic_add(job, _NEXT, 1)
            _exchange(mailbox, _MAIL, 0)
            spins = 0
        elif spins < _SPINS:
            _pause()
            spins += 1
        else:
            # Whoever clears the flag owes the lock a release, so mail is never slept through.
            _exchange(mailbox, _ASLEEP, 1)
            if atomic_load(mailbox, _MAIL) != 0:
                _wake(mailbox)
            _acquire(mailbox[_LOCK], -1)
            spins = 0


@kernel
def _drive(
    board: int, state: Any, function: int, record: Any, tasks: int, helpers: int, quota: int
) -> int:
    """Post the job if `function` is given, and run `quota` tasks. A quota of -1 cancels the job."""
    mailboxes = pointer(board, np.int64)
    job = pointer(data_address(state), np.int64)
    mail = address_of(job)
    if function != 0:
        job[_FUNCTION], job[_PARAMETERS], job[_TASKS] = function, data_address(record), tasks
        while helpers > 0 and job[_REACH] < atomic_load(mailboxes, _MAIL):
            job[_REACH] += 1
            mailbox = mailboxes + job[_REACH] * _MAILBOX_SIZE
            if _replace(mailbox, _MAIL, 0, mail):
                _wake(mailbox)
                helpers -= 1
    while quota > 0:
        index = job[_HELD] if job[_HELD] != 0 else atomic_add(job, _NEXT, 1)
        if index >= job[_TASKS]:
            break
        held = _run_task(job, index, 0)
        if held != job[_HELD]:
            job[_HELD] = held
        quota -= 1
        if held != 0 or (quota == 0 and index + 1 < job[_TASKS]):
            return _UNFINISHED
    if quota < 0:
        _report(job, _CANCELLED)
    _exchange(job, _NEXT, job[_TASKS])
    naps = 0
    while job[_REACH] > 0:
        mailbox = mailboxes + job[_REACH] * _MAILBOX_SIZE
        _replace(mailbox, _MAIL, mail, 0)
        spins = 0
        while atomic_load(mailbox, _MAIL) == mail + 1:
            spins += 1
            if spins < _SPINS:
                _pause()
            elif naps == _NAPS_BETWEEN_SIGNALS and quota >= 0 and job[_RESUME] != 0:
                return _UNFINISHED
            else:
                _acquire(mailboxes[_LOCK], _NAP_MICROSECONDS)
                naps += 1
        job[_REACH] -= 1
    return job[_OUTCOME]


@traced
def _new_job() -> Any:
    job = stack(_JOB_SIZE, types.int64)
    for index in range(_JOB_SIZE):
        job[index] = 0
    return address_of(job)


@task(Parameters(function=int, tasks=int, board=int, helpers=int))
def share(p: Any, record: int, worker: int) -> None:
    """Lets native code `run` a task with a `Crew`. It does not look for Ctrl-C."""
    _drive(p.board, _new_job(), p.function, record, p.tasks, p.helpers, p.tasks + 1)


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
        self.mailboxes = np.zeros((MAX_THREADS, _MAILBOX_SIZE), np.int64)
        self.mailboxes[0, _LOCK] = _held_lock()
        self.address = self.mailboxes.ctypes.data
        self.size = 0
        self._growing = threading.Lock()

    def grow(self, size: int) -> None:
        _serve.compile((types.int64,))
        # Workers outlive the interpreter, so their code and mailboxes must too.
        _keep_for_ever((self.mailboxes, _serve, _serve.overloads[types.int64,].library))
        with self._growing:
            while self.size < size:
                # Counting a worker first is harmless if it never starts: its mail is taken back.
                self.size += 1
                mailbox = self.mailboxes[self.size]
                mailbox[_LOCK] = _held_lock()
                self.mailboxes[0, _MAIL] = self.size
                name, arguments = f"xkern-{self.size}", (mailbox.ctypes.data,)
                try:
                    threading.Thread(target=_serve, name=name, args=arguments, daemon=True).start()
                except RuntimeError:  # No more threads are allowed.
                    return


_pools: dict[frozenset[int], _Pool] = {}

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_pools.clear)


def _allowed_cores() -> frozenset[int]:
    if hasattr(os, "sched_getaffinity"):
        return frozenset(os.sched_getaffinity(0))
    return frozenset(range(os.cpu_count() or 1))


@functools.cache
def _driver() -> Callable[..., int]:
    state, record = numba.typeof(bytearray(1)), numba.typeof(b"")
    return _drive.compile((types.int64, state, types.int64, record, *[types.int64] * 3))


class Crew(NamedTuple):
    """The address of some workers' mailboxes, and how many of them may help a caller."""

    board: int
    helpers: int


ALONE = Crew(0, 0)


def recruit(threads: int) -> Crew:
    """Workers that make up so many threads with the caller, as far as its cores allow."""
    if threads <= 1:
        return ALONE
    cores = _allowed_cores()
    helpers = min(threads, len(cores), MAX_THREADS) - 1
    if helpers <= 0:
        return ALONE
    pool = _pools.get(cores) or _pools.setdefault(cores, _Pool())
    if helpers > pool.size:
        pool.grow(helpers)
    return Crew(pool.address, helpers)


def crew_probes(threads: int) -> tuple[tuple[Callable[[], object], object], ...]:
    """Built-in functions, each with the value that it returns while `recruit` gives the same."""
    if threads <= 1 or not hasattr(os, "sched_getaffinity"):
        return ()
    return ((functools.partial(os.sched_getaffinity, 0), _allowed_cores()),)


def run(work: Task, record: bytes, tasks: int, threads: int, resume: bool = False) -> bool:
    """Run tasks 0 to `tasks - 1` on at most `threads` threads, of which the caller is one.

    No more run than the caller's CPU affinity has cores, and all of them on those cores.
    Returns whether any task returned true. However this ends, no thread is still inside a task.

    With `resume`, a task that returns true has only paused. Its thread calls it again, with
    `~index`, and so keeps its memory in that core's caches and waits for no other thread.
    """
    drive, state = _driver(), bytearray(8 * _JOB_SIZE)
    if resume:
        state[8 * _RESUME] = 1
    board, helpers = recruit(min(threads, tasks))
    status, quota = _UNFINISHED, _FIRST_QUOTA
    try:
        status = drive(board, state, work.address, record, tasks, helpers, quota)
        while status == _UNFINISHED:
            start = time.perf_counter()
            status = drive(board, state, 0, record, 0, 0, quota)
            quick = time.perf_counter() - start < _SECONDS_BETWEEN_SIGNALS
            quota = min(4 * quota, _LAST_QUOTA) if quick else max(quota // 4, 1)
    finally:
        if status == _UNFINISHED:
            drive(board, state, 0, record, 0, 0, -1)
    if status & _RAISED:
        raise RuntimeError(f"the kernel {work.dispatcher.__name__} raised an exception")
    return status == _FLAGGED
