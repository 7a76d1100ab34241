"""The state of a job, and how threads take its seats and claim its tasks.

Each seat has an equal range of the tasks, and a piece of scratch. A thread asks for the same seat
in job after job, and so finds its data in its own core's caches. It takes its range from the front,
and then what is left of the others from the back, so two threads seldom write to the same page.
"""

from __future__ import annotations

from typing import Any

from numba.core import types

from xkern_numba_cpu._simd import prefetch, select
from xkern_numba_cpu._tasks import atomic_add, atomic_exchange, atomic_load
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

# A job is an array of int64. The caller has seat 0, and there is one more for each helper.
FUNCTION, PARAMETERS, TASKS, SEATS, RESUME, IN_ORDER, OUTCOME, STOP = range(8)
# The caller's floating-point mode, how many of a team may join, and how they learn their numbers.
MODE, MEMBERS, MEMBER_NUMBER = range(8, 11)
# The last mailbox that has the job, the caller's paused task and seat, and whether a seat has one.
REACH, HELD, SEAT, PARKED = range(11, 15)
# The next task in order, or any number beyond them once none is left; and how many helpers are in a
# job whose tasks may pause.
NEXT, INSIDE = 16, 17
_HEAD = 24
# Then each seat has a cache line. Its claims count in the low half from the front, and in the high
# half from the back.
_TAKEN, _CLAIMS, _PAUSED, _SEAT_SIZE = 0, 1, 2, 8
_HALF = 2**32
_MOST_IN_RANGES = 2**30


def job_words(helpers: Any) -> Any:
    """They start as zeros."""
    return _HEAD + (helpers + 1) * _SEAT_SIZE


def _place(job: Any, seat: Any) -> Any:
    return job + _HEAD + seat * _SEAT_SIZE


@traced
def take_seat(job: Any, wish: Any) -> Any:
    """The first free one from `wish` on, in a circle. It is 0 if none is free."""
    helpers = job[SEATS] - 1
    found, tries = Variable(cast(0, types.int64)), Variable(helpers)
    for step in span(0, tries):
        seat = (wish - 1 + step) % helpers + 1
        with when(atomic_exchange(_place(job, seat), _TAKEN, 1) == 0):
            found.value, tries.value = seat, cast(0, types.int64)
    return found.value


@traced
def free_seats(job: Any) -> None:
    for seat in span(0, job[SEATS]):
        _place(job, seat)[_TAKEN] = 0


@traced
def park(job: Any, seat: Any, index: Any) -> None:
    """Leaves a paused task to the next thread in that seat."""
    _place(job, seat)[_PAUSED] = index
    atomic_exchange(job, PARKED, 1)


@traced
def unpark(job: Any, seat: Any) -> Any:
    """Takes the paused task of a seat, or 0."""
    return atomic_exchange(_place(job, seat), _PAUSED, 0)


@traced
def claim(job: Any, own: Any) -> Any:
    """A task's index, or one beyond them all.

    Within its own range a thread writes to no shared line, for which many would wait microseconds.
    """
    tasks, seats = job[TASKS], job[SEATS]
    index, tries = Variable(tasks), Variable(cast(0, types.int64))
    with either((job[IN_ORDER] == 0) & (tasks <= _MOST_IN_RANGES)) as (in_ranges, in_order):
        with in_ranges:
            tries.value = select(atomic_load(job, NEXT) < tasks, seats, 0)
        with in_order:
            index.value = atomic_add(job, NEXT, 1)
    for step in span(0, tries):
        for other in span(0, select(step == 1, seats, 0)):
            prefetch(_place(job, other))
        seat = (own + step) % seats
        first, end = seat * tasks // seats, (seat + 1) * tasks // seats

        def has_room(claims: Any, length: Any = end - first) -> Any:
            return claims % _HALF + claims // _HALF < length

        with when(has_room(atomic_load(_place(job, seat), _CLAIMS))):
            claims = atomic_add(_place(job, seat), _CLAIMS, select(step == 0, 1, _HALF))
            with when(has_room(claims)):
                index.value = select(step == 0, first + claims % _HALF, end - 1 - claims // _HALF)
                tries.value = cast(0, types.int64)
    with when(tries.value != 0), when(atomic_load(job, NEXT) < tasks):
        atomic_exchange(job, NEXT, tasks)
    return index.value
