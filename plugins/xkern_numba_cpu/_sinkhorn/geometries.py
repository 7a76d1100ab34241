"""Plans the transport primitives of grids and point clouds, as those of arrays."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import VECTOR_BYTES
from xkern_numba_cpu._sinkhorn import distances
from xkern_numba_cpu._sinkhorn.operator import MAX_COSTS, Matrix
from xkern_numba_cpu._sinkhorn.plan import strides_of

Planner = Callable[..., Plan | Decline]
"""Takes a spec whose first operands are arrays of costs, and perhaps the axes of a grid."""

_AXES_BYTES = 32 << 20
_CHUNK_BYTES = 8 << 20
"""The costs of a batch of clouds that are held at a time, unless one problem has more."""
_TILE_BYTES = 64 << 20
# The time that an entry takes in one pass of the pair primitives besides its features, and to be
# formed with its kernel, in that of one feature.
_FEATURES_PER_EXP, _FEATURES_PER_FORMING = 15, 192
_DIFFERENCES_WORTH_SHARING = 1 << 18


def on_grid(planner: Planner, spec: Spec) -> Plan | Decline:
    """An axis has its costs in one row, which each point reads from another place."""
    axes = [axis for axis in spec.params["settings"] if axis[0] > 1] or [(1, 1.0)]
    itemsize, code = ITEMSIZE[spec.working], CODES[spec.working]
    if len(axes) > MAX_COSTS or sum(n * n for n, _ in axes) * itemsize > _AXES_BYTES:
        return Decline("the grid's axes are too many or too long to keep their kernels")
    rows = [(np.arange(1 - n, n) * spacing) ** 2 for n, spacing in axes]
    with np.errstate(over="ignore"):
        table = np.concatenate(rows).astype(spec.working)
    starts = itertools.accumulate(map(len, rows), initial=0)
    places = [(start + n - 1) * itemsize for start, (n, _) in zip(starts, axes, strict=False)]
    matrices = [
        Matrix(0, place - places[0], 0, code, (-1, 1), (n, n))
        for place, (n, _) in zip(places, axes, strict=True)
    ]
    shape = spec.sizes["g"], spec.sizes["n"], spec.sizes["m"]
    cost = Layout(shape, (0, -1, 1), spec.working, itemsize)
    costs = [cost, cost if spec.params["debias"] else None] if "debias" in spec.params else [cost]
    inner = dataclasses.replace(spec, operands=(*costs, *spec.operands))
    plan = planner(inner, matrices if len(axes) > 1 else ())
    if isinstance(plan, Decline):
        return plan
    run_inner, first = plan.run, [table.ctypes.data + places[0]] * len(costs)

    # The default argument keeps the table alive.
    def run_all(addresses: Sequence[int], scratch: int, stream: int, _: object = table) -> None:
        run_inner([*first, *addresses], scratch, stream)

    return dataclasses.replace(plan, run=run_all)


def fields_of(sides: Sequence[Layout], metric: str) -> dict[str, Any]:
    """Those of `distances.Call` that describe two sets of points."""
    return {
        "batch_strides": strides_of(sides)["batch_strides"],
        "point_strides": [x.strides[1] for x in sides],
        "feature_strides": [x.strides[2] for x in sides],
        "codes": [CODES[x.dtype] for x in sides],
        "lengths": [x.shape[1] for x in sides],
        "features": sides[0].shape[2],
        "metric": distances.METRICS.index(metric),
    }


def tile_bytes(spec: Spec) -> int:
    """The most costs of one problem that are held. The rest of a budget is for the kernels."""
    return _TILE_BYTES if spec.max_memory is None else spec.max_memory // 4


class _Cloud:
    """Computes the costs between two operands for some problems at a time."""

    def __init__(self, spec: Spec, at: int) -> None:
        x, y = spec.operands[at : at + 2]
        assert x is not None and y is not None
        self.spec, self.itemsize = spec, ITEMSIZE[spec.working]
        self.panel = 2 * VECTOR_BYTES // self.itemsize
        # Rows are padded, so a few points are better as the rows' own.
        self.order = -1 if y.shape[1] <= 32 and x.shape[1] >= 4 * y.shape[1] else 1
        self.slots, self.sides = (at, at + 1)[:: self.order], (x, y)[:: self.order]
        self.lengths, self.width = tuple(z.shape[1] for z in self.sides), x.shape[2] + 1
        self.pitch = round_up(self.lengths[1], self.panel)
        self.is_shared = x.strides[0] == y.strides[0] == 0
        self.cost_bytes = self.lengths[0] * self.pitch * self.itemsize
        self.point_bytes = round_up(sum(self.lengths) * self.width * self.itemsize, 256)
        self.spare = round_up(self.panel * self.width * self.itemsize, 256)

    def layout(self, count: int) -> Layout:
        stride = 0 if self.is_shared or count == 1 else self.lengths[0] * self.pitch
        steps = [x * (n > 1) for x, n in zip((self.pitch, 1), self.lengths, strict=True)]
        shape, strides = (count, *self.lengths[:: self.order]), (stride, *steps[:: self.order])
        return Layout(shape, strides, self.spec.working, self.itemsize)

    def bytes(self, count: int) -> int:
        each = round_up(self.cost_bytes, 256) + self.point_bytes
        return (1 if self.is_shared else count) * each + self.spec.threads * self.spare

    def runner(self, count: int, eps: int) -> Callable[[Sequence[int], int], None]:
        """From the call's addresses, it writes the costs at the start of its scratch."""
        count, (first, second) = 1 if self.is_shared else count, self.slots
        points_at = count * round_up(self.cost_bytes, 256)
        pack = distances.Call.bind(
            **fields_of(self.sides, self.spec.params["settings"]),
            pitch=self.pitch,
            points_at=points_at,
            spares_at=points_at + count * self.point_bytes,
            spare=self.spare,
        )
        copy, measure = distances.tasks(getattr(np, self.spec.working))
        copies = count * ceil_div(sum(self.lengths), distances.POINTS_PER_TASK)
        panels, work = count * self.pitch // self.panel, count * self.cost_bytes * self.width // 4
        threads = self.spec.threads if work >= _DIFFERENCES_WORTH_SHARING else 1

        def run_both(addresses: Sequence[int], scratch: int) -> None:
            record = pack(addresses[first], addresses[second], addresses[eps], scratch)
            run(copy, record, copies, threads)
            run(measure, record, panels, threads)

        return run_both


def on_cloud(planner: Planner, spec: Spec) -> Plan | Decline:
    """For sets whose costs are one tile."""
    costs, batch = 2 if "debias" in spec.params else 1, spec.sizes["g"]
    clouds = [_Cloud(spec, 2 * at) for at in range(costs) if spec.operands[2 * at]]
    share, largest = tile_bytes(spec), max(cloud.cost_bytes for cloud in clouds)
    if largest > max(share, _CHUNK_BYTES):
        return Decline("the costs between so many points are more than one tile")
    if largest > _CHUNK_BYTES and costs == 1 and "steps" in spec.params:
        passes = (2 * spec.params["steps"] + 1) * (batch if clouds[0].is_shared else 1)
        if passes * (clouds[0].width + _FEATURES_PER_EXP) < _FEATURES_PER_FORMING:
            return Decline("so few steps take less time than forming the costs")
    room = min(share, _CHUNK_BYTES)
    each = sum(x.cost_bytes + x.point_bytes for x in clouds if not x.is_shared)
    size = min(batch, max(1, room // each)) if each else batch
    starts = list(itertools.accumulate((cloud.bytes(size) for cloud in clouds), initial=0))
    taken, eps = starts[-1], spec.operand_axes.index(())
    budget = None if spec.max_memory is None else max(0, spec.max_memory - taken)

    chunks = {}
    for count in {size, batch % size or size}:
        layouts = [cloud.layout(count) for cloud in clouds] + [None] * (costs - len(clouds))
        inner = dataclasses.replace(
            spec,
            sizes=FrozenMap(spec.sizes, g=count),
            operands=(*layouts, *spec.operands[2 * costs :]),
            max_memory=budget,
        )
        if isinstance(plan := planner(inner), Decline):
            return Decline(plan.reason, plan.min_memory and plan.min_memory + taken)
        chunks[count] = plan, [cloud.runner(count, eps) for cloud in clouds]
    strides = strides_of([*spec.operands, *spec.results])["batch_strides"]

    def run_all(addresses: Sequence[int], scratch: int, stream: int) -> None:
        places = [scratch + start for start in starts]
        for first in range(0, batch, size):
            plan, measurers = chunks[min(size, batch - first)]
            if first:
                addresses = [x + size * step for x, step in zip(addresses, strides, strict=True)]
            for measure, place in zip(measurers, places, strict=False):
                measure(addresses, place)
            plan.run([*places[:costs], *addresses[2 * costs :]], places[-1], stream)

    scratch_bytes = taken + max(plan.scratch_bytes for plan, _ in chunks.values())
    return Plan(run_all, scratch_bytes, f"one tile of costs, then {chunks[size][0].description}")
