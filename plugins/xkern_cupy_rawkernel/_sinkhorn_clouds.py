"""Plans the transport primitives of small point clouds, as those of their array of costs."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel._patches import THREADS, Operand
from xkern_cupy_rawkernel._rounding import ceil_div, even_share, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Kernel, Launch, gpu_for
from xkern_cupy_rawkernel._sinkhorn_problem import padded

_METRICS = ("sqeuclidean", "euclidean", "cosine")
_POINTS = 64  # `kTile`.
_TILE_BYTES = 64 << 20
"""The most costs that are held at a time."""
_MOST_TILES = 8
"""Reading more in every half-step takes longer than the pair primitives do."""


def costs_kernel(working: str) -> Kernel:
    return Kernel("point_cloud_costs.cu", f"point_cloud_costs<{CTYPE[working]}>")


def sphere_kernel(working: str) -> Kernel:
    return Kernel("point_cloud_costs.cu", f"point_cloud_on_sphere<{CTYPE[working]}>")


def tile_room(spec: Spec) -> int:
    """The most bytes of costs that may be kept."""
    return _TILE_BYTES if spec.max_memory is None else min(_TILE_BYTES, spec.max_memory // 2)


def tile_bytes(spec: Spec, count: int) -> int:
    """Those of the costs of so many problems."""
    return _cost_bytes(spec) * _costs(spec, count)


def tile_layout(spec: Spec, count: int) -> Layout:
    n, m = spec.sizes["n"], spec.sizes["m"]
    strides = n * padded(m) * (_costs(spec, count) > 1), padded(m) * (n > 1), int(m > 1)
    return Layout((count, n, m), strides, spec.working, 16)


def bind_costs(spec: Spec, count: int) -> Launch:
    """What fills such a tile, given the addresses of x, y, eps and the tile."""
    n, m, features = (spec.sizes[axis] for axis in "nmk")
    sets = (Operand(x).struct() for x in spec.operands[:2])
    return gpu_for(spec.device).bind(
        costs_kernel(spec.working),
        grid=_costs(spec, count) * ceil_div(n, _POINTS) * ceil_div(m, _POINTS),
        block=THREADS,
        pointers=4,
        constants=((*sets, n, m, features, _METRICS.index(spec.params["settings"]), padded(m)),),
    )


def _first_kept(spec: Spec) -> int:
    """In a barycenter, which must not be debiased, one omitted operand is the second cost."""
    return 3 if "h" in spec.sizes else 2


def keeps_costs(spec: Spec) -> bool:
    """Whether `on_cloud` has room for the costs."""
    batch, each = spec.sizes["g"], _cost_bytes(spec)
    return each <= tile_room(spec) and batch <= _problems_to_a_tile(spec) * _MOST_TILES


def share_a_cost(spec: Spec) -> bool:
    return not any(Operand(x).strides[0] for x in spec.operands[:2])


def _costs(spec: Spec, count: int) -> int:
    return 1 if share_a_cost(spec) else count


def _cost_bytes(spec: Spec) -> int:
    return spec.sizes["n"] * padded(spec.sizes["m"]) * ITEMSIZE[spec.working]


def _problems_to_a_tile(spec: Spec) -> int:
    batch = spec.sizes["g"]
    return batch if share_a_cost(spec) else even_share(batch, tile_room(spec) // _cost_bytes(spec))


def as_array(spec: Spec, count: int) -> Spec:
    """The same primitive for so many problems, on a tile of their costs."""
    others = spec.operands[_first_kept(spec) :]
    return dataclasses.replace(
        spec,
        primitive=spec.primitive.replace("point_cloud", "sinkhorn"),
        sizes=FrozenMap(spec.sizes, g=count),
        operands=(tile_layout(spec, count), *others),
    )


def forming_cycles(spec: Spec) -> float:
    """A half-step's share of forming the costs, in a solve of some ten."""
    work = tile_bytes(spec, spec.sizes["g"]) * (spec.sizes["k"] + 16) / 800
    return work / gpu_for(spec.device).multiprocessors


def array_cycles(cycles: Callable[[Spec], float], spec: Spec) -> float:
    """Those of a half-step in `on_cloud`'s plan, given those of its planner's."""
    if not keeps_costs(spec):
        return math.inf
    size = _problems_to_a_tile(spec)
    return ceil_div(spec.sizes["g"], size) * cycles(as_array(spec, size)) + forming_cycles(spec)


def on_cloud(planner: Callable[[Spec], Plan | Decline], spec: Spec) -> Plan | Decline:
    """Forms the costs of some problems at a time, and hands them to `planner`'s plan."""
    if not keeps_costs(spec):
        return Decline("the costs between so many points are too large to keep")
    batch, size = spec.sizes["g"], _problems_to_a_tile(spec)
    taken = round_up(tile_bytes(spec, size), 256)

    parts: dict[int, tuple[Launch, Plan]] = {}
    for count in {size, batch % size or size}:
        left = None if spec.max_memory is None else spec.max_memory - taken
        inner = dataclasses.replace(as_array(spec, count), max_memory=left)
        if isinstance(plan := planner(inner), Decline):
            return Decline(plan.reason)
        parts[count] = bind_costs(spec, count), plan
    eps, kept = spec.operand_axes.index(()), _first_kept(spec)
    steps = [
        size * x.strides[0] * ITEMSIZE[x.dtype] if x and x.strides else 0
        for x in (*spec.operands, *spec.results)
    ]

    def run(at: Sequence[int], scratch: int, stream: int) -> None:
        for first in range(0, batch, size):
            measure, plan = parts[min(size, batch - first)]
            if first:
                at = [address + step for address, step in zip(at, steps, strict=True)]
            measure(stream, at[0], at[1], at[eps], scratch)
            plan.run([scratch, *at[kept:]], scratch + taken, stream)

    scratch_bytes = taken + max(plan.scratch_bytes for _, plan in parts.values())
    return Plan(run, scratch_bytes, f"one tile of costs, then {parts[size][1].description}")
