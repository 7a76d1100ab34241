"""Chooses among the three ways to run `sinkhorn_steps`, by a rough model of their times."""

from __future__ import annotations

from collections.abc import Callable

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _sinkhorn_blocks as blocks
from xkern_cupy_rawkernel import _sinkhorn_grid as grid
from xkern_cupy_rawkernel import _tensor_product as tensor
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._runtime import Gpu, ceil_div, gpu_for
from xkern_cupy_rawkernel._sinkhorn_problem import Transport

KERNELS = [
    blocks.block_kernel("steps", "float32", cached=True),
    blocks.block_kernel("steps", "float64", cached=False),
    grid.grid_kernel("ends", "float32"),
    grid.grid_kernel("half_step", "float32"),
    grid.product_kernel("factors", "float32", "float64"),
    tensor.Core("DoubleByWarps", 4).kernel("sinkhorn", "float32"),
    grid.product_kernel("update", "float32", "float64"),
]

# Cycles of one multiprocessor, for the parts of a half-step. Only their ratios matter.
_TERM = {"float32": 0.2, "float64": 0.8}
_PRODUCT_TERM = {"float32": 0.005, "float64": 0.011}
_FACTOR = 1.0
_LAUNCH = 8000
# A block that is alone on its multiprocessor waits for each of its loads from global memory.
_ALONE = 3
# A half-step composed from `exp_dot` takes about this many launches.
_COMPOSED_LAUNCHES = 50


def plan(spec: Spec) -> Plan | Decline:
    if spec.progress:
        return Decline("it shows no progress")
    gpu, p = gpu_for(spec.device), Transport(spec)
    budget = float("inf") if spec.max_memory is None else spec.max_memory
    ways: list[tuple[float, Callable[[], Plan]]] = []
    if blocks.fits(gpu, p):
        ways.append((_block_cycles(gpu, p), lambda: blocks.steps_plan(gpu, p)))
    if p.groups * p.state_bytes <= budget:
        ways.append((_grid_cycles(gpu, p), lambda: grid.log_domain_plan(gpu, p)))
    if p.shares_cost and gpu.capability >= tensor.SINCE:
        products = grid.Products(gpu, p)
        if products.scratch_bytes <= budget and products.kernel_bytes <= tensor.factor_budget(None):
            ways.append((_product_cycles(gpu, p, products), products.plan))
    if not ways:
        return Decline("the potentials do not fit in the budget")
    cycles, best = min(ways, key=lambda way: way[0])
    if cycles > 2 * _composed_cycles(gpu, p):
        return Decline("exp_dot is faster on this shape")
    return best()


def _block_cycles(gpu: Gpu, p: Transport) -> float:
    waves = ceil_div(p.groups, gpu.multiprocessors)
    return max(waves, 1 if blocks.is_cached(gpu, p) else _ALONE) * p.terms * _TERM[p.spec.working]


def _grid_cycles(gpu: Gpu, p: Transport) -> float:
    threads = min(p.sizes[side] * grid.grid_teams(gpu, p, side)[1] for side in (0, 1))
    busy = min(gpu.multiprocessors, ceil_div(threads, THREADS) * p.groups / _ALONE)
    return _LAUNCH + p.groups * p.terms * _TERM[p.spec.working] / busy


def _product_cycles(gpu: Gpu, p: Transport, products: grid.Products) -> float:
    factors = p.terms * _FACTOR / (p.spec.params["steps"] + 1)
    work = products.terms * _PRODUCT_TERM[products.format] + factors
    return 3 * _LAUNCH + work / min(gpu.multiprocessors, min(p.sizes) / 4)


def _composed_cycles(gpu: Gpu, p: Transport) -> float:
    work = p.groups * _TERM[p.spec.working]
    if p.shares_cost:
        work = min(work, _FACTOR + max(p.groups, tensor.TILE_ROWS) * _PRODUCT_TERM[p.spec.working])
    return _COMPOSED_LAUNCHES * _LAUNCH + p.terms * work / gpu.multiprocessors
