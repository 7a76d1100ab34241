"""What the planners of `_pair_dots` and `_pair_across` share."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from xkern_numba_cpu._brief import Brief
from xkern_numba_cpu._pool import Task
from xkern_numba_cpu._rounding import ceil_div, equal_part


def even(length: int, most: float, unit: int) -> int:
    """The length of equal pieces, in whole units and within `most` if one unit is."""
    return equal_part(length, ceil_div(length, max(int(most // unit), 1) * unit), unit)


def duration(items: int, item_cost: int, threads: int, slack: float = 0.3) -> float:
    """The longest thread's work. `slack` items stand for starting late or running slowly."""
    return (ceil_div(items, threads) + slack) * item_cost


class BriefRun:
    """A `Brief` that is compiled at need, so that `explain` compiles nothing."""

    def __init__(self, task: Task, tasks: int, record: bytes) -> None:
        self._brief = functools.cache(lambda: Brief.of(task, tasks, record, 2, False))

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        self._brief()(addresses, scratch, stream)

    def for_numpy(self, *arguments: Any) -> Callable[[Any], Any]:
        return self._brief().for_numpy(*arguments)
