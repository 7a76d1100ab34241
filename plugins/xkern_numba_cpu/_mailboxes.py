"""How a caller hands a job to other threads, in native code.

Workers never take the GIL. Each watches a mailbox, spinning for about 0.1 ms after a job and then
sleeping on a lock, so consecutive jobs are handed over in about a microsecond.

An OpenMP team may take their place at the start of a job, in a parallel region. Python must never
run inside one, as torch then gives wrong results. So the region ends before `lead` returns, and
`drive` does what is left. Each helper takes one of the `_seats`, with any paused task that was left
there.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from llvmlite import ir
from numba.core import types

from xkern_numba_cpu._jit import helper, kernel
from xkern_numba_cpu._seats import (
    FUNCTION,
    HELD,
    IN_ORDER,
    INSIDE,
    MEMBER_NUMBER,
    MEMBERS,
    MODE,
    NEXT,
    OUTCOME,
    PARAMETERS,
    PARKED,
    REACH,
    RESUME,
    SEAT,
    SEATS,
    STOP,
    TASKS,
    claim,
    free_seats,
    job_words,
    park,
    take_seat,
    unpark,
)
from xkern_numba_cpu._simd import (
    X86,
    address_of,
    maximum,
    minimum,
    pointer,
    prefetch,
    prefetch_to_write,
    select,
    stack,
)
from xkern_numba_cpu._tasks import (
    FLAGGED,
    RAISED,
    Parameters,
    atomic_add,
    atomic_exchange,
    atomic_load,
    data_address,
    invoke,
    task,
)
from xkern_numba_cpu._trace import (
    Pointer,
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

# A mailbox is an array of int64.
# `MAIL` is 0, or a job's address, to which the worker adds 1 once it has joined.
# Mailbox 0 has no worker: its `MAIL` counts the others, and its lock is never released.
MAIL, _ASLEEP, LOCK, NUMBER, MAILBOX_SIZE = 0, 1, 2, 3, 16
# The fields of a `_torch_team.Team`.
_TEAM_SIZE, _OPEN_REGION, _CLOSE_REGION, _CLOCK, _WHO, _ENDED, _DEBT, _REST, _RESTS_UNTIL = range(9)
# In seconds: the most that one job adds to the debt, the most debt, and the rests that clear it.
_LONGEST_WAIT, _MOST_DEBT, _FIRST_REST, _LONGEST_REST = 0.008, 0.02, 0.1, 2.0
UNFINISHED, _CANCELLED = 4, 8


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
    with when(atomic_exchange(mailbox, _ASLEEP, 0) == 1):
        call("PyThread_release_lock", None, mailbox[LOCK])


@traced
def _report(job: Any, outcome: Any) -> None:
    builder().atomic_rmw("or", (job + OUTCOME).ir, cast(outcome, types.int64).ir, "seq_cst")


@traced
def _run_task(job: Any, index: Any, worker: Any) -> Any:
    """Returns the negative index with which to resume it, or 0."""
    outcome = invoke(job[FUNCTION], job[PARAMETERS], index, worker)
    paused = (outcome == FLAGGED) & (job[RESUME] != 0)
    with when((outcome != 0) & ~paused):
        _report(job, outcome)
    with when(outcome == RAISED):
        atomic_exchange(job, NEXT, job[TASKS])
    wanted = paused & ((atomic_load(job, OUTCOME) & (RAISED | _CANCELLED)) == 0)
    return select(wanted, minimum(index, -1 - index), 0)


@traced
def _mode() -> Any:
    """How this thread rounds, and whether it flushes subnormal numbers to zero."""
    word = stack(1, types.int32)
    word[0] = 0
    if X86:
        # Numba 0.61 has typed pointers, and these two take one to bytes.
        call("llvm.x86.sse.stmxcsr", None, pointer(word, types.uint8))
    return word[0]


def _set_mode(mode: Any) -> None:
    word = stack(1, types.int32)
    word[0] = mode
    if X86:
        call("llvm.x86.sse.ldmxcsr", None, pointer(word, types.uint8))


def _count_in(job: Any, change: int) -> None:
    with when(job[RESUME] != 0):
        atomic_add(job, INSIDE, change)


@traced
def _help(job: Any, wish: Any) -> None:
    """Run tasks, in the caller's mode, until none is left or the helpers must go."""
    prefetch(job, NEXT)
    own, seat = _mode(), take_seat(job, wish)
    with when(seat != 0):
        _count_in(job, 1)
        _set_mode(job[MODE])
        index, rounds = Variable(unpark(job, seat)), Variable(cast(_FOR_EVER, types.int64))
        for _ in span(0, rounds):
            with when(index.value == 0):
                index.value = claim(job, seat)
            found = index.value < job[TASKS]
            with when(found):
                index.value = _run_task(job, index.value, seat)
            rounds.value = select(found & (atomic_load(job, STOP) == 0), _FOR_EVER, 0)
        with when(index.value < 0):
            park(job, seat, index.value)
        _set_mode(own)
        _count_in(job, -1)


def _as_member(job: Any) -> None:
    prefetch(job)
    number = cast(call_at(job[MEMBER_NUMBER], types.int32), types.int64)
    with when(number <= job[MEMBERS]):
        _help(job, number)


@traced
def _open_region(team: Any, job: Any) -> None:
    """It asks for the team's usual size, since OpenMP ends the threads that a region leaves out."""
    member = builder().ptrtoint(procedure(_as_member, job), ir.IntType(64))
    call_at(team[_OPEN_REGION], types.int32, Value(types.int64, member), job, cast(0, types.int32))


@traced
def _close_region(team: Any) -> None:
    call_at(team[_CLOSE_REGION], types.int32)


@traced
def _seconds(team: Any) -> Any:
    return call_at(team[_CLOCK], types.float64)


@traced
def _account(team: Any, waited: Any) -> None:
    """A region waits for every member: for milliseconds, if other processes have the cores.

    The team gets a rest if that keeps taking more than half of the caller's time. That is twice
    as long as the last, unless the team has worked well for as long as the longest.
    """
    times, now = pointer(team, types.float64), _seconds(team)
    others = now - times[_ENDED] - waited
    debt = maximum(times[_DEBT] + minimum(waited - others, _LONGEST_WAIT), 0)
    times[_ENDED], times[_DEBT] = now, debt
    with when(debt > _MOST_DEBT):
        again = now - times[_RESTS_UNTIL] < _LONGEST_REST
        rest = minimum(maximum(select(again, 2 * times[_REST], 0.0), _FIRST_REST), _LONGEST_REST)
        times[_REST], times[_RESTS_UNTIL] = rest, now + rest


@traced
def _describe(job: Any, function: Any, record: Any, tasks: Any, helpers: Any) -> None:
    job[FUNCTION], job[PARAMETERS], job[TASKS], job[MODE] = function, record, tasks, _mode()
    job[SEATS] = helpers + 1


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
            job = pointer(mail, np.int64)
            _help(job, job[MEMBERS] + mailbox[NUMBER])
            atomic_exchange(mailbox, MAIL, 0)
            spins = 0
        elif spins < _SPINS:
            _pause()
            spins += 1
        else:
            # Whoever clears the flag owes the lock a release, so mail is never slept through.
            atomic_exchange(mailbox, _ASLEEP, 1)
            if atomic_load(mailbox, MAIL) != 0:
                _wake(mailbox)
            _acquire(mailbox[LOCK], -1)
            spins = 0


@helper
def _post(board: int, mail: int, helpers: int) -> None:
    mailboxes, job = pointer(board, np.int64), pointer(mail, np.int64)
    while helpers > 0 and job[REACH] < atomic_load(mailboxes, MAIL):
        job[REACH] += 1
        mailbox = mailboxes + job[REACH] * MAILBOX_SIZE
        if _replace(mailbox, MAIL, 0, mail):
            _wake(mailbox)
            helpers -= 1


@helper
def _await_workers(board: int, mail: int, most_naps: int) -> bool:
    """Whether they are all out of the job."""
    mailboxes, job = pointer(board, np.int64), pointer(mail, np.int64)
    naps = spins = 0
    while job[REACH] > 0:
        if _is_done(mailboxes + job[REACH] * MAILBOX_SIZE, mail):
            job[REACH] -= 1
            spins = 0
        elif spins < _SPINS:
            _pause()
            spins += 1
        elif naps == most_naps:
            return False
        else:
            _acquire(mailboxes[LOCK], _NAP_MICROSECONDS)
            naps += 1
    return True


@kernel
def lead(
    board: int,
    state: Any,
    function: int,
    record: Any,
    tasks: int,
    helpers: int,
    members: int,
    seconds: float,
) -> int:
    """Run a job for about so many seconds with a team, unless that rests. `drive` posts it anew."""
    job, team = pointer(data_address(state), np.int64), pointer(members, np.int64)
    asked = _seconds(team)
    if asked < pointer(members, np.float64)[_RESTS_UNTIL]:
        return UNFINISHED
    _describe(job, function, data_address(record), tasks, helpers)
    job[MEMBERS], job[MEMBER_NUMBER] = minimum(helpers, team[_TEAM_SIZE] - 1), team[_WHO]
    _post(board, address_of(job), helpers - job[MEMBERS])
    _open_region(team, job)
    opened = _seconds(team)
    deadline, held = opened + seconds, 0
    while True:
        index = held if held != 0 else claim(job, 0)
        held = _run_task(job, index, 0) if index < tasks else 0
        if index >= tasks or _seconds(team) > deadline:
            break
    while job[RESUME] != 0 and atomic_load(job, INSIDE) > 0 and _seconds(team) <= deadline:
        _pause()
    if job[RESUME] != 0 or index < tasks:
        atomic_exchange(job, STOP, 1)
    _await_workers(board, address_of(job), -1)
    done = _seconds(team)
    _close_region(team)
    _account(team, opened - asked + _seconds(team) - done)
    if held == 0 and job[PARKED] == 0 and job[NEXT] >= tasks:
        return job[OUTCOME]
    job[HELD], job[MEMBERS], job[STOP] = held, 0, 0
    free_seats(job)
    return UNFINISHED


@kernel
def drive(
    board: int, state: Any, function: int, record: Any, tasks: int, helpers: int, quota: int
) -> int:
    """Post the job if `function` is given, and run `quota` tasks. A quota of -1 cancels the job."""
    job = pointer(data_address(state), np.int64)
    if function != 0:
        _describe(job, function, data_address(record), tasks, helpers)
        _post(board, address_of(job), helpers)
    while quota > 0:
        index = job[HELD] if job[HELD] != 0 else claim(job, 0)
        if index >= job[TASKS]:
            # The seats that no worker has taken are the caller's to clear.
            seat = take_seat(job, 1) if job[PARKED] != 0 else 0
            if seat == 0:
                break
            job[SEAT], job[HELD] = seat, unpark(job, seat)
            continue
        held = _run_task(job, index, job[SEAT])
        if held != job[HELD]:
            job[HELD] = held
        quota -= 1
        if held != 0 or (quota == 0 and (atomic_load(job, NEXT) < job[TASKS] or job[PARKED] != 0)):
            return UNFINISHED
    if quota < 0:
        _report(job, _CANCELLED)
    atomic_exchange(job, NEXT, job[TASKS])
    most_naps = _NAPS_BETWEEN_SIGNALS if quota >= 0 and job[RESUME] != 0 else -1
    return job[OUTCOME] if _await_workers(board, address_of(job), most_naps) else UNFINISHED


@traced
def _new_job(helpers: Any) -> Any:
    """On the stack, until the function that asks for it returns."""
    count = job_words(helpers)
    room = builder().alloca(ir.IntType(64), count.ir)
    room.align = 64
    job = Value(Pointer(types.int64), room)
    # Other cores have had these lines, and stores would ask for them one after the other.
    for index in span(0, count, 8):
        prefetch_to_write(job + index)
    for index in span(0, count):
        job[index] = 0
    return address_of(job)


@task(Parameters(function=int, tasks=int, board=int, helpers=int, team=int, in_order=int))
def share(p: Any, record: int, worker: int) -> None:
    """Lets native code `run` a task with a `Crew`. It does not look for Ctrl-C."""
    job, status = _new_job(p.helpers), UNFINISHED
    pointer(job, np.int64)[IN_ORDER] = p.in_order
    if p.team != 0:
        status = lead(p.board, job, p.function, record, p.tasks, p.helpers, p.team, math.inf)
    if status == UNFINISHED:
        drive(p.board, job, p.function, record, p.tasks, p.helpers, p.tasks + 1)
