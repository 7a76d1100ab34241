"""Plans `pair_gradient`: in `_sheets`, or in the bands and steps that `_pair_bands` describes.

They depend on the layouts alone. Under a budget that they exceed, the core composes the result.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu._pair_bands import band_length, band_worker
from xkern_numba_cpu._pair_call import BLOCK, BLOCKS_PER_FLUSH
from xkern_numba_cpu._pair_native import shortened
from xkern_numba_cpu._pair_plan import TASK_COST, WORKER_BYTES, Launcher, Tiling
from xkern_numba_cpu._pair_problem import Problem, describe
from xkern_numba_cpu._rounding import ceil_div, equal_part
from xkern_numba_cpu._sheets.plan import leaves_a_side
from xkern_numba_cpu._sheets.plan import plan as in_sheets

_FEWEST_ROWS, _MOST_ROWS = 128, 768
_FEWEST_BANDS, _MOST_BANDS = 16, 64
_BAND_BYTES = 512 << 10
_STEP_BYTES = 32 << 20
# Below this, the side that nobody reads costs less than the core's composition of the rest.
_COMPOSED_COST = 15 * TASK_COST


def _segment(problem: Problem) -> int:
    unit = BLOCK * BLOCKS_PER_FLUSH
    units = min(max(_BAND_BYTES // (2 * unit * problem.column_outputs * problem.itemsize), 1), 4)
    return equal_part(problem.j, ceil_div(problem.j, units * unit), BLOCK)


def _tiling(problem: Problem, segment: int, most_bands: int) -> tuple[Tiling, int]:
    """Tiles, and bands that have about as many each."""
    wanted = min(ceil_div(_FEWEST_BANDS, problem.g), problem.i // _FEWEST_ROWS)
    tiling = Tiling(problem, 0, segment).with_tiles(max(ceil_div(problem.i, _MOST_ROWS), wanted))
    while tiling.rows > problem.pitch and tiling.worker_bytes > WORKER_BYTES:
        tiling = tiling.with_tiles(2 * tiling.tiles)
    return tiling, ceil_div(tiling.tiles, ceil_div(tiling.tiles, most_bands))


def plan(spec: Spec) -> Plan | Decline:
    return shortened(_plan(spec), spec, products=3)


def _plan(spec: Spec) -> Plan | Decline:
    if found := in_sheets(spec):
        return found
    problem = describe(spec)
    if leaves_a_side(spec) and problem.g * problem.i * problem.row_cost(problem.j) > _COMPOSED_COST:
        return Decline("a moment from one side takes less time")
    segment = _segment(problem)
    band_bytes = (
        band_length(problem.k, problem.column_outputs, segment, problem.lanes) * problem.itemsize
    )
    most_bands = min(max(_STEP_BYTES // band_bytes, _FEWEST_BANDS), _MOST_BANDS)
    tiling, bands = _tiling(problem, segment, most_bands)
    each = bands * band_bytes + tiling.tiles * tiling.carried_bytes * (tiling.segments > 1)
    together = min(max(_STEP_BYTES // each, ceil_div(_FEWEST_BANDS, bands)), problem.g)
    budget = math.inf if spec.max_memory is None else spec.max_memory
    if (least := together * each + tiling.worker_bytes) > budget:
        return Decline(f"its sums need {least} bytes", min_memory=least)

    per_task = ceil_div(TASK_COST, tiling.item_cost * ceil_div(tiling.tiles, bands))
    per_merge = ceil_div(TASK_COST, bands * problem.column_outputs * BLOCK)
    affordable = (budget - together * each) / tiling.worker_bytes
    threads = max(1, int(min(spec.threads, together * bands // per_task, affordable)))
    stored_at = threads * tiling.worker_bytes
    launcher = Launcher(spec, tiling, band_worker(getattr(np, spec.working)), threads)
    sizes = {"bands": bands, "carried_at": stored_at + together * bands * band_bytes}
    compute = launcher.bind(per_task, merging=False, **sizes)
    merge = launcher.bind(per_merge, merging=True, **sizes)

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for first in range(0, problem.g, together):
            count = min(problem.g - first, together)
            for start in range(0, problem.j, segment):
                blocks = ceil_div(min(problem.j - start, segment), BLOCK)
                compute(addresses, scratch, stream, count * bands, (first, count, start))
                merge(addresses, scratch, stream, count * blocks, (first, count, start))

    return Plan(launch, stored_at + together * each, f"{launcher}, for both sides at once")
