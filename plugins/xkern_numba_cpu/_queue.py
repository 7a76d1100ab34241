"""Turns a plan's `run` into a table of jobs, by running it on made-up addresses.

Such a `run` only adds offsets to its addresses, and gives each job to `submit` with its stream.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from xkern_numba_cpu import _pool
from xkern_numba_cpu._jobs import Job

_MOST_JOBS = 128
_ORIGIN, _APART = 1 << 62, 1 << 12


class _Queue(int):
    """A stream that lists its jobs, and runs none."""

    jobs: list[Job]


class _TooLong(Exception):
    pass


def is_queue(stream: int) -> bool:
    return type(stream) is _Queue


def submit(stream: int, job: Job) -> bool:
    """Whether the job has run, and one of its tasks has returned true."""
    if type(stream) is not _Queue:
        return _pool.run(job.work, job.record, job.tasks, job.threads, in_order=job.in_order)
    if len(stream.jobs) == _MOST_JOBS:
        raise _TooLong
    stream.jobs.append(job)
    return False


def listed(
    run: Callable[[Sequence[int], int, int], object], present: Sequence[bool]
) -> list[Job] | None:
    """The jobs of `run` with their `links`, or None if they are too many.

    `present` tells which of its addresses are not 0. It runs twice, and the second time each
    address has moved by a distance of its own. So a word that has moved tells where it comes from.
    """

    def jobs(apart: int) -> list[Job]:
        scratch, *addresses = (
            (_ORIGIN + place * apart) * there for place, there in enumerate((True, *present), 1)
        )
        queue = _Queue()
        queue.jobs = []
        run(addresses, scratch, queue)
        return queue.jobs

    try:
        return list(map(_linked, jobs(0), jobs(_APART)))
    except _TooLong:
        return None


def _linked(job: Job, moved: Job) -> Job:
    words = np.frombuffer(job.record, np.int64).copy()
    places, rests = np.divmod(np.frombuffer(moved.record, np.int64) - words, _APART)
    assert not rests.any()
    linked = np.flatnonzero(places)
    words[linked] -= _ORIGIN
    links = tuple((int(word), int(places[word]) - 2) for word in linked)
    return job._replace(record=words.tobytes(), links=links)
