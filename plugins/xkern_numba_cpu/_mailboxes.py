"""How a caller hands a job to other threads, in native code.

Workers never take the GIL. Each watches a mailbox, spinning for about 0.1 ms after a job and then
sleeping on a lock, so consecutive jobs are handed over in about a microsecond. A board of mailboxes
may also name an OpenMP team, whose members join a job in a parallel region of its own.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._simd import X86, address_of, minimum, pointer, select, stack
from xkern_numba_cpu._tasks import (
    FLAGGED,
    RAISED,
    Parameters,
    atomic_add,
    atomic_load,
    data_address,
    invoke,
    task,
)
from xkern_numba_cpu._trace import (
    Value,
    Variable,
    builder,
    call,
    call_at,
    cast,
    procedure,
    span,
    traced,
    when,
)

_SPINS = 5000 if X86 else 100_000
_FOR_EVER = 2**62
_NAP_MICROSECONDS, _NAPS_BETWEEN_SIGNALS = 30, 300

# A job and a mailbox are arrays of int64. The counter has a cache line to itself.
_FUNCTION, _PARAMETERS, _TASKS, RESUME, _JOINED, _OUTCOME, _REACH, _HELD = range(8)
# Whether the job has a parallel region, how many more members may join, and how many have not left.
_REGION, _SEATS, _INSIDE = range(8, 11)
_NEXT, JOB_SIZE = 16, 24
# `MAIL` is 0, or a job's address, to which the worker adds 1 once it has joined.
# Mailbox 0 has no worker: its `MAIL` counts the others, and its lock is never released.
MAIL, _ASLEEP, LOCK, MAILBOX_SIZE = 0, 1, 2, 16
TEAM = slice(3, 6)
"""Where mailbox 0 has a `_torch_team.Team`, or zeros."""
_TEAM_SIZE, _OPEN_REGION, _CLOSE_REGION = range(TEAM.start, TEAM.stop)
UNFINISHED, _CANCELLED = 4, 8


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
        call("PyThread_release_lock", None, mailbox[LOCK])


@traced
def _report(job: Any, outcome: Any) -> None:
    builder().atomic_rmw("or", (job + _OUTCOME).ir, cast(outcome, types.int64).ir, "seq_cst")


@traced
def _run_task(job: Any, index: Any, worker: Any) -> Any:
    """Returns the negative index with which to resume it, or 0."""
    outcome = invoke(job[_FUNCTION], job[_PARAMETERS], index, worker)
    paused = (outcome == FLAGGED) & (job[RESUME] != 0)
    with when((outcome != 0) & ~paused):
        _report(job, outcome)
    with when(outcome == RAISED):
        _exchange(job, _NEXT, job[_TASKS])
    wanted = paused & ((atomic_load(job, _OUTCOME) & (RAISED | _CANCELLED)) == 0)
    return select(wanted, minimum(index, -1 - index), 0)


@traced
def _help(job: Any) -> None:
    """Run tasks until none is left."""
    worker, index = atomic_add(job, _JOINED, 1) + 1, Variable(atomic_add(job, _NEXT, 1))
    rounds = Variable(select(index.value < job[_TASKS], _FOR_EVER, 0))
    for _ in span(0, rounds):
        index.value = _run_task(job, index.value, worker)
        with when(index.value == 0):
            index.value = atomic_add(job, _NEXT, 1)
        rounds.value = select(index.value < job[_TASKS], _FOR_EVER, 0)


def _as_member(job: Any) -> None:
    with when(atomic_add(job, _SEATS, -1) > 0):
        atomic_add(job, _INSIDE, 1)
        _help(job)
        atomic_add(job, _INSIDE, -1)


@traced
def _open_region(board: Any, job: Any, seats: Any) -> None:
    """It asks for the team's usual size, since OpenMP ends the threads that a region leaves out."""
    job[_REGION], job[_SEATS] = 1, seats
    member = builder().ptrtoint(procedure(_as_member, job), ir.IntType(64))
    call_at(board[_OPEN_REGION], types.int32, Value(types.int64, member), job, cast(0, types.int32))


@traced
def _close_region(board: Any, job: Any) -> None:
    job[_REGION] = 0
    call_at(board[_CLOSE_REGION], types.int32)


@traced
def _is_done(mailbox: Any, mail: Any) -> Any:
    """Whether a worker is out of the job. If it has not joined yet, its mail is taken back."""
    with when(atomic_load(mailbox, MAIL) == mail):
        _replace(mailbox, MAIL, mail, 0)
    return atomic_load(mailbox, MAIL) != mail + 1


@kernel
def serve(address: int) -> None:
    mailbox = pointer(address, np.int64)
    spins = 0
    while True:
        mail = atomic_load(mailbox, MAIL)
        if mail != 0 and _replace(mailbox, MAIL, mail, mail + 1):
            _help(pointer(mail, np.int64))
            _exchange(mailbox, MAIL, 0)
            spins = 0
        elif spins < _SPINS:
            _pause()
            spins += 1
        else:
            # Whoever clears the flag owes the lock a release, so mail is never slept through.
            _exchange(mailbox, _ASLEEP, 1)
            if atomic_load(mailbox, MAIL) != 0:
                _wake(mailbox)
            _acquire(mailbox[LOCK], -1)
            spins = 0


@kernel
def drive(
    board: int, state: Any, function: int, record: Any, tasks: int, helpers: int, quota: int
) -> int:
    """Post the job if `function` is given, and run `quota` tasks. A quota of -1 cancels the job."""
    mailboxes = pointer(board, np.int64)
    job = pointer(data_address(state), np.int64)
    mail = address_of(job)
    if function != 0:
        job[_FUNCTION], job[_PARAMETERS], job[_TASKS] = function, data_address(record), tasks
        if helpers > 0 and mailboxes[_TEAM_SIZE] > 1:
            seats = min(helpers, mailboxes[_TEAM_SIZE] - 1)
            _open_region(mailboxes, job, seats)
            helpers -= seats
        while helpers > 0 and job[_REACH] < atomic_load(mailboxes, MAIL):
            job[_REACH] += 1
            mailbox = mailboxes + job[_REACH] * MAILBOX_SIZE
            if _replace(mailbox, MAIL, 0, mail):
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
            return UNFINISHED
    if quota < 0:
        _report(job, _CANCELLED)
    _exchange(job, _NEXT, job[_TASKS])
    naps = spins = 0
    while job[_REACH] > 0 or atomic_load(job, _INSIDE) > 0:
        if job[_REACH] > 0 and _is_done(mailboxes + job[_REACH] * MAILBOX_SIZE, mail):
            job[_REACH] -= 1
            spins = 0
        elif spins < _SPINS:
            _pause()
            spins += 1
        elif naps == _NAPS_BETWEEN_SIGNALS and quota >= 0 and job[RESUME] != 0:
            return UNFINISHED
        else:
            _acquire(mailboxes[LOCK], _NAP_MICROSECONDS)
            naps += 1
    if job[_REGION] != 0:
        _close_region(mailboxes, job)
    return job[_OUTCOME]


@traced
def _new_job() -> Any:
    job = stack(JOB_SIZE, types.int64)
    for index in range(JOB_SIZE):
        job[index] = 0
    return address_of(job)


@task(Parameters(function=int, tasks=int, board=int, helpers=int))
def share(p: Any, record: int, worker: int) -> None:
    """Lets native code `run` a task with a `Crew`. It does not look for Ctrl-C."""
    drive(p.board, _new_job(), p.function, record, p.tasks, p.helpers, p.tasks + 1)
