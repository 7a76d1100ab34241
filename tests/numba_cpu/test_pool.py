"""The thread pool: every task once, under threads, errors and interruption."""

import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba.core import types

from xkern_numba_cpu import _affinity, _pool
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._simd import pointer
from xkern_numba_cpu._tasks import Parameters, atomic_add, atomic_load, task
from xkern_numba_cpu._trace import call, traced

Count = Parameters(counts=int, workers=int, fail_at=int, steps=(float, 2))
Meet = Parameters(state=int, wanted=int)


@pytest.fixture(autouse=True)
def _eight_cores(monkeypatch):
    monkeypatch.setattr(_affinity, "allowed_cores", lambda: frozenset(range(-8, 0)))


@task(Count)
def _count(p, index, worker):
    if index == p.fail_at:
        raise ValueError
    pointer(p.counts, np.float64)[index] += p.steps[1]
    pointer(p.workers, np.int64)[index] = worker


@task(Meet)
def _meet(p, index, worker):
    state = pointer(p.state, np.int64)
    atomic_add(state, 0, 1)
    while atomic_load(state, 0) < p.wanted:
        pass
    for _ in range(100_000):
        atomic_add(state, 2, 1)
    atomic_add(state, 1, 1)


@task(Meet)
def _linger(p, index, worker):
    """Task 1 pauses until it has been called `wanted` times. Task 0 ends once that has begun."""
    state = pointer(p.state, np.int64)
    if index in (0, -1):
        return atomic_load(state, 0) == 0
    state[1] += index == 1
    state[2] |= 1 << worker
    return atomic_add(state, 0, 1) + 1 < p.wanted


@task(Meet)
def _in_step(p, index, worker):
    """Each waits for one of the other thread's, and notes its index in the round's place."""
    state = pointer(p.state, np.int64)
    turn = atomic_add(state, 0, 1) // 2
    state[1 + 2 * turn + worker] = index
    while atomic_load(state, 0) < 2 * turn + 2:
        pass


@task(Meet)
def _in_turn(p, index, worker):
    state = pointer(p.state, np.int64)
    state[1 + atomic_add(state, 0, 1)] = index


@traced
def _thread():
    return call("pthread_self", types.int64)


@task(Meet)
def _seated(p, index, worker):
    state = pointer(p.state, np.int64)
    state[1 + worker] = _thread()
    atomic_add(state, 0, 1)
    while atomic_load(state, 0) < p.wanted:
        pass


def _check_counts(tasks, threads, fail_at=-1):
    counts, workers = np.zeros(tasks + 1), np.zeros(tasks + 1, np.int64)
    pack = Count.bind(fail_at=fail_at, steps=(0, 0.5))
    run(_count, pack(counts.ctypes.data, workers.ctypes.data), tasks, threads)
    assert counts.tolist() == [0.5] * tasks + [0]
    assert workers.max() < threads


@pytest.mark.parametrize("threads", [1, 2, 5])
@pytest.mark.parametrize("tasks", [0, 1, 2, 16, 17, 10_000])
def test_each_task_runs_once(tasks, threads):
    _check_counts(tasks, threads)


def test_workers_really_take_part():
    state = np.zeros(3, np.int64)
    run(_meet, Meet.bind(wanted=3)(state.ctypes.data), 3, 3)
    assert state[1] == 3


@pytest.mark.parametrize("in_order", [False, True])
def test_each_thread_starts_with_its_own_range_unless_order_matters(in_order):
    state = np.zeros(7, np.int64)
    run(_in_step, Meet.bind(wanted=0)(state.ctypes.data), 6, 2, in_order=in_order)
    rounds = state[1:].reshape(3, 2)
    if in_order:
        assert np.sort(rounds).tolist() == [[0, 1], [2, 3], [4, 5]]
    else:
        assert rounds.tolist() == [[0, 3], [1, 4], [2, 5]]


@pytest.mark.parametrize(
    ("tasks", "threads", "order"),
    [(2, 2, [0, 1]), (3, 2, [0, 2, 1]), (4, 2, [0, 1, 3, 2]), (8, 3, [0, 1, 4, 3, 2, 7, 6, 5])],
)
def test_a_caller_without_helpers_takes_their_ranges_from_the_back(
    monkeypatch, tasks, threads, order
):
    """It returns to Python after its second task, which may be the last in order."""
    no_workers = _pool._Pool()
    monkeypatch.setattr(_pool, "recruit", lambda n: _pool.Crew(no_workers.address, n - 1))
    state = np.zeros(1 + tasks, np.int64)
    run(_in_turn, Meet.bind(wanted=0)(state.ctypes.data), tasks, threads)
    assert state.tolist() == [tasks, *order]


@pytest.mark.skipif(sys.platform != "linux", reason="it asks the C library for the thread")
def test_a_thread_has_the_same_seat_in_every_job():
    seen = set()
    for _ in range(30):
        state = np.zeros(5, np.int64)
        run(_seated, Meet.bind(wanted=4)(state.ctypes.data), 4, 4)
        seen.add(tuple(state[1:]))
    (threads,) = seen
    assert len(set(threads)) == 4


@pytest.mark.parametrize("threads", [2, 3])
def test_eight_callers_at_once(threads):
    with ThreadPoolExecutor(8) as callers:
        list(callers.map(lambda n: _check_counts(n, threads), range(400)))


def test_a_failing_task_is_reported():
    with pytest.raises(RuntimeError, match="_count"):
        _check_counts(100, 2, fail_at=50)
    _check_counts(100, 2)


def test_a_paused_task_is_resumed_by_its_own_thread():
    state = np.zeros(3, np.int64)
    assert not run(_linger, Meet.bind(wanted=1000)(state.ctypes.data), 2, 2, resume=True)
    assert state.tolist() in ([1000, 1, 1], [1000, 1, 2])


def test_an_interrupt_ends_the_wait_for_a_task_that_keeps_resuming():
    state = np.zeros(3, np.int64)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        run(_linger, Meet.bind(wanted=0)(state.ctypes.data), 2, 2, resume=True)
        state[:] = 0
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        with pytest.raises(KeyboardInterrupt):
            run(_linger, Meet.bind(wanted=2**62)(state.ctypes.data), 2, 2, resume=True)
        calls = state[0]
    finally:
        signal.signal(signal.SIGINT, previous)
    _check_counts(100, 3)
    assert state[0] == calls


@pytest.mark.parametrize("threads", [1, 3])
def test_an_interrupt_stops_every_worker_before_it_is_raised(threads):
    state = np.zeros(3, np.int64)

    def interrupt():
        while state[1] < 5:
            threading.Event().wait(0.001)
        signal.raise_signal(signal.SIGINT)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        threading.Thread(target=interrupt, daemon=True).start()
        with pytest.raises(KeyboardInterrupt):
            run(_meet, Meet.bind(wanted=0)(state.ctypes.data), 10**9, threads)
        started, finished, _ = state.tolist()
    finally:
        signal.signal(signal.SIGINT, previous)
    _check_counts(100, 3)
    assert started == finished == state[0]
