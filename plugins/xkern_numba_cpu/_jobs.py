"""A table of jobs, which native code runs one after the other without returning to Python."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.core import cgutils, types

from xkern_numba_cpu._mailboxes import share
from xkern_numba_cpu._objects import WORD, python, words
from xkern_numba_cpu._pool import Crew
from xkern_numba_cpu._simd import address_of, minimum, stack
from xkern_numba_cpu._tasks import Task, invoke
from xkern_numba_cpu._trace import Variable, builder, cast, either, span, when

MOST_WORDS = 256
"""Of a record."""

# A table has these words, and then each job: the fields that `share` takes, and a record.
_JOBS, _WORDS, _FIRST_ADDRESS, _KEEPS_GIL, _SHARE, _HEAD = range(6)
_FUNCTION, _TASKS, _, _HELPERS, _, _RECORD = range(6)


class Job(NamedTuple):
    """Each call fills in a copy of `record`, whose first two words get the scratch and stream."""

    work: Task
    tasks: int
    record: bytes


def packed(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def table_of(jobs: Sequence[Job], crew: Crew, first: int, keeps_gil: bool) -> bytes:
    """The records get the addresses from their word `first` on."""
    count = max(len(job.record) for job in jobs) // WORD
    assert count <= MOST_WORDS
    table = packed([len(jobs), count, first, keeps_gil, crew.helpers and share.address])
    for work, tasks, record in jobs:
        table += packed([work.address, tasks, crew.board, min(crew.helpers, tasks - 1), crew.team])
        table += record.ljust(count * WORD, b"\0")
    return table


def opened(table: Any) -> Any:
    """The words of the bytes `table`."""
    return words(python("PyBytes_AsString", table))


def _job(table: Any, index: Any) -> Any:
    return table + _HEAD + index * (_RECORD + table[_WORDS])


def beyond(table: Any) -> Any:
    """What follows the last job."""
    return _job(table, table[_JOBS])


def take_jobs(table: Any, addresses: Any, count: Any, scratch: Any, stream: Any) -> None:
    thread, record = Variable(cast(0, types.int64)), stack(MOST_WORDS, types.int64)
    with when(table[_KEEPS_GIL] == 0):
        thread.value = python("PyEval_SaveThread")
    for job in (_job(table, index) for index in span(0, table[_JOBS])):
        cgutils.raw_memcpy(builder(), record.ir, (job + _RECORD).ir, table[_WORDS].ir, WORD)
        record[0], record[1], first = scratch, stream, table[_FIRST_ADDRESS]
        for index in span(0, minimum(count, table[_WORDS] - first)):
            record[first + index] = addresses[index]
        with either(job[_HELPERS] > 0) as (shared, alone):
            with shared:
                invoke(table[_SHARE], address_of(job), address_of(record), 0)
            with alone:
                for index in span(0, job[_TASKS]):
                    invoke(job[_FUNCTION], address_of(record), index, 0)
    with when(thread.value != 0):
        python("PyEval_RestoreThread", thread.value, result=None)
