"""Plans `pair_normal` where keeping a tile of K costs less than computing it again.

The tiles and bands depend on the layouts alone.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu._pair_call import BLOCK
from xkern_numba_cpu._pair_native import shortened
from xkern_numba_cpu._pair_normal import JOINED, normal_worker
from xkern_numba_cpu._pair_plan import STEP_COST, TASK_COST, WORKER_BYTES, Launcher, Tiling
from xkern_numba_cpu._pair_problem import describe
from xkern_numba_cpu._rounding import ceil_div, round_up

_FEWEST_ROWS = 96
_FEWEST_BANDS, _MOST_BANDS = 16, 64
_KEPT_BYTES = 2 << 20
_STEP_BYTES = 32 << 20


def _pays(tiling: Tiling) -> bool:
    """Compares the cycles saved and spent on a vector of pairs."""
    problem = tiling.problem
    uncached = tiling.rows * problem.j * problem.itemsize > 1.5 * _KEPT_BYTES
    sums_of_lanes = 40 * problem.t * problem.lanes / tiling.rows
    return 5 + problem.k / 2 > sums_of_lanes + (14 + problem.k / 8) * uncached


def plan(spec: Spec) -> Plan | Decline:
    return shortened(_plan(spec), spec, products=2)


def _plan(spec: Spec) -> Plan | Decline:
    problem = describe(spec)
    # No lane of a sum over the tile takes more than `BLOCK` terms.
    rows = max(
        min(_KEPT_BYTES // (problem.j * problem.itemsize), BLOCK * problem.lanes), _FEWEST_ROWS
    )
    wanted = min(ceil_div(_FEWEST_BANDS, problem.g), problem.i // _FEWEST_ROWS)
    tiling = Tiling(problem, 0, round_up(problem.j, problem.lanes))
    tiling = tiling.with_tiles(max(ceil_div(problem.i, rows), wanted))
    band_bytes = 2 * problem.t * tiling.segment * problem.itemsize
    bands = ceil_div(tiling.tiles, ceil_div(tiling.tiles, _MOST_BANDS))
    if tiling.worker_bytes > WORKER_BYTES or bands * band_bytes > _STEP_BYTES:
        return Decline("y has too many points to keep a tile of K")
    if not _pays(tiling):
        return Decline("computing K again costs less than keeping it")
    if tiling.items < _FEWEST_BANDS // 2 and tiling.item_cost > 20 * TASK_COST:
        return Decline("x has too few points to share among threads")

    together = min(_STEP_BYTES // (bands * band_bytes), problem.g)
    per_task = ceil_div(TASK_COST, tiling.item_cost * ceil_div(tiling.tiles, bands))
    per_merge = ceil_div(TASK_COST, bands * problem.t * min(problem.j, JOINED) + 100)
    threads = max(1, min(spec.threads, together * bands // per_task))
    tiles_per_step = bands * ceil_div(STEP_COST, tiling.item_cost)
    launcher = Launcher(spec, tiling, normal_worker(getattr(np, spec.working)), threads)
    compute = launcher.bind(per_task, merging=False, bands=bands, items=tiles_per_step)
    merge = launcher.bind(per_merge, merging=True, bands=bands)

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for first in range(0, problem.g, together):
            count = min(problem.g - first, together)
            for tile in range(0, tiling.tiles, tiles_per_step):
                compute(addresses, scratch, stream, count * bands, (first, count, tile))
            merge(
                addresses, scratch, stream, count * ceil_div(problem.j, JOINED), (first, count, 0)
            )

    scratch_bytes = threads * tiling.worker_bytes + together * bands * band_bytes
    return Plan(launch, scratch_bytes, f"{launcher}, for both products at once")
