"""How `_pair_dots` and `_pair_across` share out their items among tasks and threads."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numba.core import types

from xkern.plugin import Spec
from xkern_numba_cpu._brief import Brief
from xkern_numba_cpu._pair_call import ARRAYS
from xkern_numba_cpu._pair_plan import TASK_COST
from xkern_numba_cpu._pool import Parameters, Task
from xkern_numba_cpu._rounding import ceil_div, equal_part
from xkern_numba_cpu._simd import minimum, pointer, select, stack
from xkern_numba_cpu._trace import span

BRIEF_COST = 3 * TASK_COST
"""Less work than this stays on the calling thread."""


def item_call(**more: Any) -> Parameters:
    """The record of a call that is cut into items, with `more` fields."""
    return Parameters(
        scratch=int,
        stream=int,
        addresses=(int, ARRAYS + 1),  # this and `matrices` are as in `_pair_call`
        matrices=(int, (ARRAYS, 5)),
        **dict.fromkeys(("i", "j", "k", "run", "rows", "tiles", "columns", "ranges"), int),
        items=int,
        items_per_task=int,
        worker_bytes=int,  # 0 for the stack
        **more,
    )


def own_items(p: Any, index: Any, thread: Any, stack_bytes: int) -> Iterator[tuple[Any, Any]]:
    """A run-time loop over the items of a task, each with its worker's memory."""
    own = pointer(p.scratch + thread * p.worker_bytes, types.uint8)
    memory = select(p.worker_bytes == 0, stack(stack_bytes, types.uint8), own)
    first = index * p.items_per_task
    for item in span(first, minimum(first + p.items_per_task, p.items)):
        yield item, memory


def even(length: int, most: float, unit: int) -> int:
    """The length of equal pieces, in whole units and within `most` if one unit is."""
    return equal_part(length, ceil_div(length, max(int(most // unit), 1) * unit), unit)


def duration(items: int, item_cost: int, threads: int, slack: float = 0.3) -> float:
    """The longest thread's work. `slack` items stand for starting late or running slowly."""
    return (ceil_div(items, threads) + slack) * item_cost


def workers(spec: Spec, tasks: int, own: int, room: float, stack_bytes: int) -> tuple[int, int]:
    """How many threads to take, and the scratch of each.

    Each needs `own` bytes of the `room`. Without a budget, up to `stack_bytes` lie on its stack.
    """
    threads = max(1, int(min(spec.threads, tasks, room / own if own else tasks)))
    return threads, own if own > stack_bytes or spec.max_memory is not None else 0


class BriefRun:
    """A `Brief` that is compiled at need, so that `explain` compiles nothing."""

    def __init__(self, task: Task, tasks: int, record: bytes) -> None:
        self._brief = functools.cache(lambda: Brief.of(task, tasks, record, 2, False))

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        self._brief()(addresses, scratch, stream)

    def for_numpy(self, *arguments: Any) -> Callable[[Any], Any]:
        return self._brief().for_numpy(*arguments)
