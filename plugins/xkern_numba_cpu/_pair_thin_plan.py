"""Plans `_pair_thin`. The runs never depend on the number of threads."""

from __future__ import annotations

import math

import numpy as np

from xkern.plugin import Plan, Spec
from xkern_numba_cpu._pair_across_sides import cheaper_sides
from xkern_numba_cpu._pair_call import RESULT, X, Y
from xkern_numba_cpu._pair_items import (
    PAIRED_COST,
    Work,
    even,
    job,
    per_shared_task,
    threads_for,
    workers,
)
from xkern_numba_cpu._pair_sides import DISTANT_BYTES, READING_COST, Sides, suits
from xkern_numba_cpu._pair_thin import GROUP, HEIGHT, STACK_BYTES, Call, worker
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import AVX512, VECTOR_BYTES

_LINE = 64
# Points that take more than this repay the prefetching of `_pair_dots`.
_MOST_BYTES = 8 << 20
# Work that threads may share has at most so many rows, and groups for up to so many threads.
_SHARED_ROWS, _SHARES = 24, 16
# Points of more than so many vectors repay computing one triangle only, if they fill several tiles.
_LONG = 12
# The terms that a lane takes in a row.
_TERMS = 1024
# Of the copied rows that are in registers together, and of a range of Y that meets several tiles.
_NEAR_BYTES, _FAR_BYTES = 24 << 10, 192 << 10
# A copy of X is aligned. It has at most so many rows, and so many columns repay it.
_COPIED_ROWS, _COLUMNS_FOR_A_COPY = 64, 32
# Of reading a vector that is not aligned, of copying one, and of adding up a group's lanes.
_LOAD_COST, _COPY_COST, _END_COST = (2, 8, 7) if AVX512 else (1.5, 5, 8)


class Thin(Sides):
    @property
    def possible(self) -> bool:
        readable = self.strides(X)[1] == 1 or (self.strides(X)[0] == 1 and self.i <= _COPIED_ROWS)
        return readable and self.strides(Y)[1] == 1 and 1 in self.strides(RESULT)

    @property
    def small_or_thin(self) -> bool:
        shares = min(self.load // PAIRED_COST + 1, _SHARES)
        thin = self.i <= _SHARED_ROWS and self.g * ceil_div(self.j, GROUP) >= shares
        return self.size <= _MOST_BYTES and (thin or shares == 1)

    @property
    def rows(self) -> int:
        """Of a register tile."""
        return even(self.i, HEIGHT, 1)

    @property
    def copied(self) -> bool:
        repaid = self.j >= _COLUMNS_FOR_A_COPY and self.k > 4 * self.lanes
        return self.strides(X)[1] != 1 or (repaid and self.i <= _COPIED_ROWS)

    @property
    def run(self) -> int:
        # The bound allows 16√k roundings of a term.
        most = min(_TERMS, 8 * math.sqrt(self.k)) * self.lanes
        if self.copied:
            room = min(_NEAR_BYTES / self.rows, STACK_BYTES / self.i - 2 * _LINE)
            most = min(most, room / self.itemsize)
        return even(self.k, most, self.lanes)

    @property
    def block(self) -> int:
        """Stays in a cache while it meets all rows: in the first level, if they fit it too."""
        if self.i <= HEIGHT:
            return round_up(self.j, GROUP)
        line = self.run * self.itemsize
        return even(
            self.j, (_NEAR_BYTES / 2 if self.i * line <= _NEAR_BYTES else _FAR_BYTES) / line, GROUP
        )

    @property
    def copy_pitch(self) -> int:
        """An odd number of cache lines, or 0."""
        lines = ceil_div(self.run * self.itemsize, _LINE) | 1
        return lines * _LINE // self.itemsize * self.copied

    @property
    def copy_bytes(self) -> int:
        return self.i * self.copy_pitch * self.itemsize

    @property
    def cost(self) -> int:
        tiles, groups = ceil_div(self.i, self.rows), ceil_div(self.j, GROUP)
        points, apart = round_up(self.j, GROUP // 2), self.strides(RESULT)[1] != 1
        loads = points * tiles + self.i * groups * (0.5 if self.copied else 1)
        per_vector = max(self.i * points, _LOAD_COST * loads) + loads / 2
        per_vector += _COPY_COST * self.i * (self.copied + (self.strides(X)[1] != 1) / 2)
        per_run = self.i * (_END_COST * groups + points * apart) + tiles * (4 * groups + 50)
        vectors, runs = ceil_div(self.k, self.lanes), ceil_div(self.k, self.run)
        halved = AVX512 and self.i == 1 and self.lanes // 4 < self.k <= self.lanes // 2
        return self.g * int(150 + (vectors * per_vector + runs * per_run) / (1 + halved))

    @property
    def load(self) -> int:
        """What threads share: the arithmetic or the reading, whichever takes longer."""
        reading = READING_COST * self.size / VECTOR_BYTES * (self.size > DISTANT_BYTES)
        return max(self.cost, int(reading))


def _fitting(spec: Spec) -> list[Thin]:
    if not suits(spec):
        return []
    both = Thin.both(spec)
    if spec.params["symmetric"] and both[0].i > HEIGHT and both[0].k > _LONG * both[0].lanes:
        return []
    budget = math.inf if spec.max_memory is None else spec.max_memory
    return [z for z in both if z.possible and z.small_or_thin and z.copy_bytes <= budget]


def applies(spec: Spec) -> bool:
    """Whether the choice lies between this method and `_pair_across`."""
    return bool(_fitting(spec))


def _cheaper_sides(spec: Spec) -> Thin | None:
    sides = min(_fitting(spec), key=lambda z: z.cost, default=None)
    if sides is None:
        return None
    across = cheaper_sides(spec)
    # Both have to read the points, though only the other cost counts that.
    reading = READING_COST * across.g * across.j * across.k / across.lanes * across.distant
    return sides if sides.cost + reading < across.whole_cost else None


def plan(spec: Spec) -> Plan | None:
    """None unless this method `applies`, beats `_pair_across`, and fits the budget."""
    sides = _cheaper_sides(spec)
    return work(sides, spec).plan() if sides else None


def work(sides: Thin, spec: Spec) -> Work:
    """The copy must fit the budget."""
    budget = math.inf if spec.max_memory is None else spec.max_memory
    own, cost = sides.copy_bytes, sides.load
    threads = threads_for(spec, cost)
    columns = equal_part(sides.j, ceil_div(threads, sides.g), GROUP)
    ranges = ceil_div(sides.j, columns)
    items = sides.g * ranges
    threads, own = workers(spec, min(threads, items), own, budget, STACK_BYTES)
    fields = {
        **{
            x: getattr(sides, x)
            for x in ("matrices", "i", "j", "k", "run", "rows", "copy_pitch", "block")
        },
        **dict.fromkeys(("tiles", "segment", "segments", "sums_pitch", "stored_at"), 0),
        "offsets": sides.offsets,
        "columns": columns,
        "ranges": ranges,
        "worker_bytes": own,
        "degree": spec.params["degree"],
    }
    task = worker(getattr(np, spec.working))
    each = per_shared_task(ceil_div(cost, items), items, threads)
    jobs = [job(task, Call, fields, items, each, False)]
    description = (
        f"thin products in {spec.working}{', with copied rows' * sides.copied}, "
        f"{items} tiles of up to {sides.i} × {min(columns, sides.j)} × {sides.k} "
        f"on {threads} thread{'s' * (threads > 1)}"
    )
    return Work(jobs, cost, threads, threads * own, description)
