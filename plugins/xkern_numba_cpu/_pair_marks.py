"""Lets a worker keep a packed range of Y from one item to the next, so that items can be small.

On a shared host, AMX is at times two or three times slower on some cores, and other workers must
then take over. A *mark* at the start of a worker's scratch tells which range it holds.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._jobs import Job
from xkern_numba_cpu._pair_items import job
from xkern_numba_cpu._simd import pointer
from xkern_numba_cpu._tasks import Parameters, Task
from xkern_numba_cpu._trace import Variable, cast, either, when

MARK_BYTES = 64
KEEPING, CLEARING = 1, 2
"""A record's `marks`, unless that is 0. A job that is clearing has an item for each worker."""


def marked(p: Any, index: Any, memory: Any) -> Iterator[Any]:
    """Trace the loop's body for a true item, given whether its worker holds its range already."""
    with either(p.marks == CLEARING) as (clearing, other):
        with clearing:
            pointer(p.scratch + index * p.worker_bytes, types.int64)[0] = -1
        with other:
            mark, held = pointer(memory, types.int64), Variable(cast(False, types.boolean))
            with when(p.marks == KEEPING):
                held.value, mark[0] = mark[0] == index // p.tiles, index // p.tiles
            yield held.value


def clearing_job(task: Task, call: Parameters, fields: dict[str, Any], threads: int) -> Job:
    """It goes first, since an earlier call may have left marks in the same memory."""
    assert fields["marks"] == KEEPING and fields["worker_bytes"] >= MARK_BYTES
    return job(task, call, {**fields, "marks": CLEARING}, threads, threads, False)
