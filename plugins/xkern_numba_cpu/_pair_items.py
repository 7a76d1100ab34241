"""What the planners of `_pair_dots` and `_pair_across` share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xkern.plugin import Spec
from xkern_numba_cpu._brief import Brief
from xkern_numba_cpu._pair_plan import TASK_COST
from xkern_numba_cpu._pool import Task
from xkern_numba_cpu._rounding import ceil_div, equal_part

BRIEF_COST = 3 * TASK_COST
"""Less work than this stays on the calling thread."""


def even(length: int, most: float, unit: int) -> int:
    """The length of equal pieces, in whole units and within `most` if one unit is."""
    return equal_part(length, ceil_div(length, max(int(most // unit), 1) * unit), unit)


def duration(items: int, item_cost: int, threads: int, slack: float = 0.3) -> float:
    """The longest thread's work. `slack` items stand for starting late or running slowly."""
    return (ceil_div(items, threads) + slack) * item_cost


def workers(spec: Spec, tasks: int, own: int, room: float, stack: int) -> tuple[int, int]:
    """How many threads to take, and the scratch of each.

    Each needs `own` bytes of the `room`. Without a budget, up to `stack` bytes lie on its stack.
    """
    threads = max(1, int(min(spec.threads, tasks, room / own if own else tasks)))
    return threads, own if own > stack or spec.max_memory is not None else 0


class BriefRun:
    """A `Brief` that is compiled at need, so that `explain` compiles nothing."""

    def __init__(self, task: Task, tasks: int, record: bytes) -> None:
        self._brief = functools.cache(lambda: Brief.of(task, tasks, record, 2, False))

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        self._brief()(addresses, scratch, stream)

    def for_numpy(self, *arguments: Any) -> Callable[[Any], Any]:
        return self._brief().for_numpy(*arguments)
