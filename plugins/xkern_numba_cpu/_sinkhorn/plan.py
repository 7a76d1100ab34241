"""Plans Sinkhorn's primitives on an array or a grid: the room for kernels, groups and threads."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, Layout, Plan, Spec
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import VECTOR_BYTES
from xkern_numba_cpu._sinkhorn import operator
from xkern_numba_cpu._sinkhorn.grid import GridAnnealing, grid_workspace
from xkern_numba_cpu._sinkhorn.lanes import LONGEST, Lanes, lanes_bytes
from xkern_numba_cpu._sinkhorn.operator import Matrix
from xkern_numba_cpu._sinkhorn.scalings import Scalings
from xkern_numba_cpu._sinkhorn.slots import group_bytes
from xkern_numba_cpu._sinkhorn.solver import Annealing
from xkern_numba_cpu._sinkhorn.state import (
    COST,
    OMEGA,
    RHO,
    STRIP_BYTES,
    Call,
    spare_bytes,
    workspace,
)
from xkern_numba_cpu._sinkhorn.turns import Machine, Sharing, Work, tasks

DEFAULT_BUDGET = 512 << 20
_PARAMS = ("max_iter", "floor", "symmetric", "tol", "slack")
_ROW_BYTES = STRIP_BYTES + 4
_POINT_BYTES = 128 + _ROW_BYTES
"""What the default budget grows by for each point, so that it holds a problem's vectors."""
_BATCH_FOR_LANES, _KERNELS_IN_LANES = 16, 64 << 10
_LONG = 1024
"""The points on a side from which a problem's fixed work is slight beside theirs."""
# Sizes in entries of one cost.
_TOO_LARGE_TO_KEEP_TWICE = 1 << 16
_TOO_LARGE_FOR_EACH_THREAD = 1 << 20
_ENTRIES_PER_PART = 1 << 16
_MOST_ENTRIES = 1 << 31
_PRODUCTS_WIN = ((32, 1 << 19), (8, 1 << 21))
"""The least batches and sizes at which a shared cost is better left to `exp_dot` than to strips."""


def matrix_of(layout: Layout, slot: int) -> Matrix:
    batch_stride = layout.strides[0] * ITEMSIZE[layout.dtype]
    return Matrix(slot, 0, batch_stride, CODES[layout.dtype], layout.strides[1:], layout.shape[1:])


def strides_of(arrays: Sequence[Layout | None]) -> dict[str, list[int]]:
    """The fields of a record that describe its operands and results."""
    return {
        "batch_strides": [
            x.strides[0] * ITEMSIZE[x.dtype] if x and x.strides else 0 for x in arrays
        ],
        "strides": [x.strides[-1] if x and x.strides else 0 for x in arrays],
    }


def entries_of(matrices: Sequence[Matrix], grid: bool) -> int:
    """The multiply-adds of one product."""
    lengths = [matrix.lengths[0] for matrix in matrices] if grid else matrices[0].lengths
    return math.prod(lengths) * (sum(lengths) if grid else 1)


def _parts(spec: Spec, group: int, entries: int, rows: int) -> int:
    """The pieces of each product, or 0 if threads are better given whole groups.

    Sharing costs a wait for every product, so it must put twice as many threads to work.
    """
    size, groups = entries * ceil_div(rows, 4), ceil_div(spec.sizes["g"], group)
    parts = min(size // _ENTRIES_PER_PART, max(4 * spec.threads, size >> 24))
    pays = entries >= _TOO_LARGE_FOR_EACH_THREAD or 2 * groups <= min(parts, spec.threads)
    return parts if pays else 0


def shared_out(
    spec: Spec,
    group: int,
    entries: int,
    rows: int,
    sizes: tuple[int, int],
    budget: int,
    whole: bool = False,
) -> Sharing:
    """For groups that multiply `rows` arrays by so many entries. `sizes` are the bytes of a
    workspace and of each thread's own room. With `whole`, threads share no product."""
    problems, points = spec.sizes["g"], spec.sizes["n"] + spec.sizes["m"]
    parts = 0 if whole else _parts(spec, group, entries, rows)
    work = entries * rows + 32 * points * rows + 2000
    threads = min(spec.threads, parts or ceil_div(problems, group))
    return Sharing(problems, group, threads, parts, *sizes, work).within(budget)


def in_slots(items: Sequence[Any], stepping: bool, absent: Any) -> list[Any]:
    """One item for each slot, from those of the operands and results."""
    return [*items, absent, absent] if stepping else [*items[:OMEGA], absent, *items[OMEGA:]]


class Attempt(NamedTuple):
    """One solver's turn at the problems that those before it have left over."""

    kind: type[Machine]
    dtype: str
    sharing: Sharing
    constants: dict[str, Any]

    def __str__(self) -> str:
        return (
            f"{self.kind.__name__} in {self.dtype}, {self.sharing.group} at a time, {self.sharing}"
        )


class Planner:
    def __init__(self, spec: Spec, axes: Sequence[Matrix]) -> None:
        self.spec, self.cost, self.grid = spec, spec.operands[COST], bool(axes)
        assert self.cost is not None
        self.matrices = axes or [matrix_of(self.cost, COST)]
        self.entries = entries_of(self.matrices, self.grid)
        self.lengths, self.itemsize = (spec.sizes["n"], spec.sizes["m"]), ITEMSIZE[spec.working]
        vectors = 0 if axes else min(_POINT_BYTES * sum(self.lengths), 3 * DEFAULT_BUDGET)
        self.budget = DEFAULT_BUDGET + vectors if spec.max_memory is None else spec.max_memory
        self.stepping, self.is_shared = "steps" in spec.params, self.cost.strides[0] == 0
        self.in_groups = self.is_shared and spec.sizes["g"] > 1
        short, long = sorted(self.lengths)
        in_groups = 8, _LONG if short > 3 else _LONG // 4
        most, least = in_groups if self.in_groups else (32, 4 * short)
        self.is_skinny = not self.grid and short <= most and long >= least

    def runner(self, attempt: Attempt, is_first: bool, work: Work | None = None) -> Any:
        spec = self.spec
        assert self.cost is not None
        defaults = {
            **strides_of(in_slots([*spec.operands, *spec.results], self.stepping, None)),
            "cost_strides": self.cost.strides[1:],
            "lengths": self.lengths,
            "code": CODES[self.cost.dtype],
            "steps": spec.params.get("steps", -1),
            **{name: spec.params.get(name, 0) for name in _PARAMS},
            **dict.fromkeys(("rows", "offsets", "operator", "operator_bytes", "lone"), 0),
            "working_code": CODES[spec.working],
            "only_left_over": not is_first,
        }
        compiled = tasks(attempt.kind, Call, getattr(np, attempt.dtype))
        return attempt.sharing.runner(compiled, Call, work, **(defaults | attempt.constants))

    def in_lanes(self) -> Attempt | None:
        """For a batch of tiny balanced problems, if it fits."""
        spec, batch, group = self.spec, self.spec.sizes["g"], VECTOR_BYTES // self.itemsize
        tiny = self.entries * VECTOR_BYTES <= _KERNELS_IN_LANES and max(self.lengths) <= LONGEST
        if self.grid or not tiny or batch < _BATCH_FOR_LANES or any(spec.operands[RHO : RHO + 2]):
            return None
        threads = min(spec.threads, ceil_div(batch, group))
        work = group * (self.entries + 32 * sum(self.lengths))
        sharing = Sharing(batch, group, threads, 0, *lanes_bytes(self.lengths), work)
        sharing = sharing.within(self.budget)
        fits = sharing.scratch_bytes <= self.budget
        return Attempt(Lanes, spec.working, sharing, {}) if fits else None

    def in_blocks(self, itemsize: int) -> operator.Layout | None:
        """One copy of the kernel for each problem in turn, where that is faster than panels."""
        matrix, longer = self.matrices[0], self.lengths.index(max(self.lengths))
        if self.is_skinny:
            return operator.lay_out_blocks(matrix, itemsize, longer, lifted=True)
        if self.grid or self.in_groups or self.entries < _TOO_LARGE_TO_KEEP_TWICE:
            return None
        inner = int(abs(matrix.strides[1]) <= abs(matrix.strides[0]))
        # Along the cost's own rows it is built faster, but few blocks leave threads idle.
        side = inner if self.lengths[inner] >= min(_LONG, self.lengths[longer] // 4) else longer
        return operator.lay_out_blocks(matrix, itemsize, side, lifted=False)

    def scalings(self, dtype: str) -> Attempt | None:
        """With scalings of that type, if they fit."""
        spec, batch, itemsize = self.spec, self.spec.sizes["g"], ITEMSIZE[dtype]
        single = self.in_blocks(itemsize)
        lone = self.grid or not self.in_groups or single is not None
        if self.entries >= _TOO_LARGE_FOR_EACH_THREAD:
            group = min(batch, 48)
        else:
            # Equal groups, and as many for each thread.
            most = 12 if self.entries < 1 << 16 else 24
            groups = round_up(ceil_div(batch, most), spec.threads)
            group = min(batch, max(4, round_up(ceil_div(batch, groups), 2)))
        for slots in (1,) if lone else (group, min(group, 6), 1):
            common = not lone and not _parts(spec, slots, self.entries, slots)
            layout = single or operator.lay_out(self.matrices, itemsize, self.grid, False, common)
            own = operator.HEAD_BYTES if common else layout.size
            sizes = own + group_bytes(self.lengths, slots, itemsize, self.grid), layout.spare_bytes
            in_common = layout.size if common else 0
            # A skinny problem's time goes to its updates, which threads cannot share.
            whole = self.is_skinny and (batch >= spec.threads or min(self.lengths) < 16)
            room = self.budget - in_common
            sharing = shared_out(spec, slots, self.entries, slots, sizes, room, whole)
            sharing = sharing._replace(common_bytes=in_common)
            if sharing.scratch_bytes <= self.budget:
                constants = {"operator": layout.table, "operator_bytes": own, "lone": lone}
                return Attempt(Scalings, dtype, sharing, constants)
        return None

    def first_attempts(self) -> list[Attempt]:
        spec = self.spec
        if self.stepping and (spec.params["steps"] == 0 or spec.operands[OMEGA]):
            return []
        # The range of float64 is worth its time where the last solver is slow: a grid's kernel
        # cannot absorb potentials, and strips pad a short side.
        widens = self.grid or (self.is_skinny and max(self.lengths) >= _LONG)
        dtypes = sorted({spec.working, "float64"}) if widens else [spec.working]
        return list(filter(None, [self.in_lanes(), *map(self.scalings, dtypes)]))

    def on_grid(self) -> Attempt:
        layout = operator.lay_out(self.matrices, self.itemsize, True, logarithms=True)
        state = grid_workspace(self.lengths, self.itemsize)
        sizes = layout.size + state.size, layout.spare_bytes
        constants = {"operator": layout.table, "operator_bytes": layout.size}
        sharing = shared_out(self.spec, 1, self.entries, 1, sizes, self.budget)
        return Attempt(
            GridAnnealing, self.spec.working, sharing, constants | {"offsets": state.offsets}
        )

    def on_strips(self) -> Attempt:
        """With as much of the kernels kept as fits."""
        (n, m), spare = self.lengths, spare_bytes(self.lengths)
        width = STRIP_BYTES // self.itemsize
        rows = [ceil_div(n, width) * m, ceil_div(m, width) * n]
        state = workspace(self.lengths, rows, self.itemsize)
        sharing = shared_out(self.spec, 1, n * m, 1, (state.size, spare), self.budget)
        if sharing.scratch_bytes > self.budget:
            bare = workspace(self.lengths, [0, 0], self.itemsize).size
            parts = max(1, n * m // _ENTRIES_PER_PART)
            parts = min(parts, ceil_div(max(n, m), width))
            sharing = sharing._replace(
                threads=min(self.spec.threads, parts), parts=parts, workspace_bytes=bare
            ).within((self.budget + bare) // 2)
            room = max(0, self.budget - sharing.scratch_bytes - 2 * STRIP_BYTES) // _ROW_BYTES
            rows = [min(x, room // 2) for x in rows]
            state = workspace(self.lengths, rows, self.itemsize)
        constants = {"rows": rows, "offsets": state.offsets}
        sharing = sharing._replace(workspace_bytes=state.size)
        return Attempt(Annealing, self.spec.working, sharing, constants)


def plan(spec: Spec, axes: Sequence[Matrix] = (), left_over: bool = False) -> Plan | Decline:
    """Plan `sinkhorn_steps` or `sinkhorn_solve`. With `axes`, the cost is their sum on a grid.
    With `left_over`, it takes only the problems that an earlier attempt has marked so."""
    if spec.progress:
        return Decline("it cannot show progress")
    if not axes and spec.sizes["n"] * spec.sizes["m"] >= _MOST_ENTRIES:
        return Decline("it could not be interrupted while it surveys so large a cost")
    planner = Planner(spec, axes)
    last = planner.on_grid() if axes else planner.on_strips()
    if (least := last.sharing.scratch_bytes) > planner.budget:
        return Decline(f"it needs {least} bytes", min_memory=least)
    attempts = [*planner.first_attempts(), last]
    large = any(spec.sizes["g"] >= x and planner.entries >= y for x, y in _PRODUCTS_WIN)
    if len(attempts) == 1 and not axes and planner.is_shared and large:
        return Decline("matrix products over the batch read so large a cost less often")
    runners = [planner.runner(x, x is attempts[0] and not left_over) for x in attempts]
    stepping = planner.stepping

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        slots = in_slots(addresses, stepping, 0)
        for leaves_some in runners:
            if not leaves_some(slots, scratch):
                break

    description = "; or else ".join(map(str, attempts))
    return Plan(run, max(x.sharing.scratch_bytes for x in attempts), description)
