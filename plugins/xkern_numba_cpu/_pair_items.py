"""How `_pair_dots`, `_pair_across`, `_pair_thin` and `_pair_half` share out items among threads."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from numba.core import types

from xkern.plugin import Plan, Spec
from xkern_numba_cpu._brief import SharedBrief
from xkern_numba_cpu._jobs import Job, packed
from xkern_numba_cpu._pair_call import ARRAYS
from xkern_numba_cpu._queue import is_queue, submit
from xkern_numba_cpu._rounding import ceil_div, equal_part
from xkern_numba_cpu._simd import AVX512, minimum, pointer, prefetch, select, stack
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import span, traced

SHARE_COST = 60_000
"""The least work of each of the first two threads."""
PAIRED_COST = 2 * SHARE_COST if AVX512 else 72_000
"""The least that two threads share: with AVX2, about 12 µs. Calls that follow each other gain
from there on, and the others lose a few microseconds to waking a thread."""
NATIVE_COST = 25_000_000
"""For each thread: a few milliseconds, which need no look for Ctrl-C."""
GIL_COST = 20_000
"""A few microseconds, for which it is not worth handing the GIL over."""


def item_call(**more: Any) -> Parameters:
    """The record of a call that is cut into items, with `more` fields.

    If the features are cut into segments, a second job with `merging` set joins their sums.
    """
    return Parameters(
        scratch=int,
        stream=int,
        addresses=(int, ARRAYS + 1),  # this and `matrices` are as in `_pair_call`
        matrices=(int, (ARRAYS, 5)),
        **dict.fromkeys(("i", "j", "k", "run", "rows", "tiles", "columns", "ranges"), int),
        **dict.fromkeys(("segment", "segments", "merging", "sums_pitch"), int),
        stored_at=int,  # where in scratch the sums of segments wait
        items=int,
        items_per_task=int,
        worker_bytes=int,  # 0 for the stack
        **more,
    )


def item_task(
    call: Parameters, stack_bytes: int, run_item: Any, dtype: Any, *settings: Any
) -> Task:
    """The task that traces `run_item(p, item, memory, like, *settings)` for each of its items.

    `memory` is its worker's bytes, and `like` stands for `dtype`.
    """
    words = call.dtype.itemsize // 8

    @traced
    def take(p: Any, index: Any, thread: Any, like: Any) -> None:
        # The caller has just written the record, and so each of its lines is far away.
        for at in range(0, words, 8):
            prefetch(p.addresses, at)
        own = pointer(p.scratch + thread * p.worker_bytes, types.uint8)
        memory = select(p.worker_bytes == 0, stack(stack_bytes, types.uint8), own)
        first = index * p.items_per_task
        for item in span(first, minimum(first + p.items_per_task, p.items)):
            run_item(p, item, memory, like, *settings)

    @task(call)
    def pair_items(p: Any, index: int, thread: int) -> None:
        take(p, index, thread, dtype)

    return pair_items


def even(length: int, most: float, unit: int) -> int:
    """The length of equal pieces, in whole units and within `most` if one unit is."""
    return equal_part(length, ceil_div(length, max(int(most // unit), 1) * unit), unit)


def duration(items: int, item_cost: int, threads: int, slack: float = 0.3) -> float:
    """The longest thread's work. `slack` items stand for starting late or running slowly."""
    return (ceil_div(items, threads) + slack) * item_cost


def threads_for(spec: Spec, cost: int) -> int:
    """Further threads cost less than the second, and least in torch's team: it meets whole."""
    if cost < min(PAIRED_COST, 2 * SHARE_COST):
        return 1
    wanted = 4 * cost // SHARE_COST if spec.namespace == "torch" else 2 * cost // SHARE_COST - 2
    return min(spec.threads, max(wanted, 2))


def workers(spec: Spec, wanted: int, own: int, room: float, stack_bytes: int) -> tuple[int, int]:
    """How many of the `wanted` threads to take, and the scratch of each.

    Each needs `own` bytes of the `room`. Without a budget, up to `stack_bytes` lie on its stack.
    """
    threads = max(1, int(min(wanted, room / own if own else wanted)))
    return threads, own if own > stack_bytes or spec.max_memory is not None else 0


def _launcher(jobs: Sequence[Job], cost: int, threads: int) -> Callable[..., None]:
    """The `Plan.run` of jobs on records of `item_call`, which take that `cost` between them."""
    jobs = [job._replace(threads=threads) for job in jobs]
    brief = SharedBrief(jobs, 2, cost <= GIL_COST) if cost <= NATIVE_COST * threads else None

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        if brief and not is_queue(stream):
            return brief(addresses, scratch, stream)
        head = packed((scratch, stream, *addresses))
        for job in jobs:
            submit(stream, job._replace(record=head + job.record[len(head) :]))

    if brief:
        vars(launch)["for_arrays"] = brief.for_arrays
    return launch


class Work(NamedTuple):
    """What makes a `Plan`."""

    jobs: Sequence[Job]
    cost: int
    threads: int
    scratch_bytes: int
    description: str

    def plan(self) -> Plan:
        run = _launcher(self.jobs, self.cost, self.threads)
        return Plan(run, self.scratch_bytes, self.description)


def per_task(item_cost: int) -> int:
    return ceil_div(SHARE_COST // 2, item_cost)


def per_shared_task(item_cost: int, items: int, threads: int) -> int:
    """As `per_task`. A job that calls for helpers at all has smaller tasks, if some would idle."""
    each = per_task(item_cost)
    if items <= each:
        return each
    return min(each, max(ceil_div(items, threads), per_task(4 * item_cost)))


def job(
    work: Task, call: Parameters, fields: dict[str, Any], items: int, each: int, merging: bool
) -> Job:
    """Its tasks have `each` items."""
    pack = call.bind(**fields, merging=merging, items=items, items_per_task=each)
    return Job(work, ceil_div(items, each), pack(*[0] * (ARRAYS + 3)))


def merging_jobs(
    work: Task, call: Parameters, fields: dict[str, Any], items: int, pairs: int
) -> list[Job]:
    """The job that joins the segments of these items, if there are several. Each has `pairs`."""
    if (segments := fields["segments"]) == 1:
        return []
    return [job(work, call, fields, items // segments, per_task(100 + segments * pairs), True)]
