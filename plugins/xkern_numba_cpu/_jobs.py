"""A table of jobs, which native code runs one after the other without returning to Python."""

from __future__ import annotations

import struct
from collections.abc import Sequence
from typing import Any, NamedTuple

from numba.core import cgutils, types

from xkern_numba_cpu._mailboxes import share
from xkern_numba_cpu._objects import WORD, python, words
from xkern_numba_cpu._pool import Crew
from xkern_numba_cpu._simd import address_of, maximum, minimum, prefetch_to_write, select, stack
from xkern_numba_cpu._tasks import Task, invoke
from xkern_numba_cpu._trace import Variable, builder, cast, either, span, when

MOST_WORDS = 256
"""Of a record."""

# A table has these words, and then each job: the fields that `share` takes, the number of its
# links, its record, and those links.
_JOBS, _WORDS, _STEP, _FIRST_ADDRESS, _KEEPS_GIL, _SHARE, _HEAD = range(7)
_FUNCTION, _TASKS, _, _HELPERS, _, _, _LINKS, _RECORD = range(8)


class Job(NamedTuple):
    """As `_pool.run` takes it. In a table, each call fills in a copy of `record`."""

    work: Task
    tasks: int
    record: bytes
    threads: int = 1
    in_order: bool = False
    links: tuple[tuple[int, int], ...] = ()
    """Words of the record, each with the place of the address that is added: −1 for the scratch."""


def packed(values: Sequence[int]) -> bytes:
    return struct.pack(f"{len(values)}q", *values)


def table_of(jobs: Sequence[Job], crew: Crew, first: int | None, keeps_gil: bool) -> bytes:
    """With `first`, records start with the scratch and stream, and have the addresses there."""
    count = max(len(job.record) for job in jobs) // WORD
    assert count <= MOST_WORDS
    step = _RECORD + count + 2 * max(len(job.links) for job in jobs)
    table = packed([len(jobs), count, step, first or 0, keeps_gil, crew.helpers and share.address])
    for work, tasks, record, threads, in_order, links in jobs:
        helpers = min(crew.helpers, tasks - 1, threads - 1)
        head = packed([work.address, tasks, crew.board, helpers, crew.team, in_order, len(links)])
        tail = packed([word for link in links for word in link])
        table += (head + record.ljust(count * WORD, b"\0") + tail).ljust(step * WORD, b"\0")
    return table


def opened(table: Any) -> Any:
    """The words of the bytes `table`."""
    return words(python("PyBytes_AsString", table))


def _job(table: Any, index: Any) -> Any:
    return table + _HEAD + index * table[_STEP]


def beyond(table: Any) -> Any:
    """What follows the last job."""
    return _job(table, table[_JOBS])


def take_jobs(table: Any, addresses: Any, count: Any, scratch: Any, stream: Any) -> None:
    thread, record = Variable(cast(0, types.int64)), stack(MOST_WORDS, types.int64)
    with when(table[_KEEPS_GIL] == 0):
        thread.value = python("PyEval_SaveThread")
    for job in (_job(table, index) for index in span(0, table[_JOBS])):
        for index in span(0, select(job[_HELPERS] > 0, table[_WORDS], 0), 8):
            prefetch_to_write(record + index)
        cgutils.raw_memcpy(builder(), record.ir, (job + _RECORD).ir, table[_WORDS].ir, WORD)
        first, links = table[_FIRST_ADDRESS], job + _RECORD + table[_WORDS]
        with when(first != 0):
            record[0], record[1] = scratch, stream
            for index in span(0, minimum(count, table[_WORDS] - first)):
                record[first + index] = addresses[index]
        for index in span(0, 2 * job[_LINKS], 2):
            place = links[index + 1]
            record[links[index]] += select(place < 0, scratch, addresses[maximum(place, 0)])
        with either(job[_HELPERS] > 0) as (shared, alone):
            with shared:
                invoke(table[_SHARE], address_of(job), address_of(record), 0)
            with alone:
                for index in span(0, job[_TASKS]):
                    invoke(job[_FUNCTION], address_of(record), index, 0)
    with when(thread.value != 0):
        python("PyEval_RestoreThread", thread.value, result=None)
