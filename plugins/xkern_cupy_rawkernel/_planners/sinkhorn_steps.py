"""Takes the fastest way to run `sinkhorn_steps`."""

from __future__ import annotations

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _sinkhorn_blocks as blocks
from xkern_cupy_rawkernel import _sinkhorn_grid as grid
from xkern_cupy_rawkernel import _tensor_product as tensor
from xkern_cupy_rawkernel._runtime import gpu_for
from xkern_cupy_rawkernel._sinkhorn_problem import Transport
from xkern_cupy_rawkernel._sinkhorn_times import composed_cycles, steps_ways

KERNELS = [
    blocks.block_kernel("steps", "float64", "kState"),
    blocks.block_kernel("steps", "float32", "kCost", blocks.WARP),
    grid.grid_kernel("ends", "float32"),
    grid.grid_kernel("half_step", "float32"),
    grid.product_kernel("factors", "float32", "float64"),
    tensor.Core("DoubleByWarps", 4).kernel("sinkhorn", "float32"),
    grid.product_kernel("update", "float32", "float64"),
]


def plan(spec: Spec) -> Plan | Decline:
    if spec.progress:
        return Decline("it shows no progress")
    gpu, p = gpu_for(spec.device), Transport(spec)
    ways = steps_ways(gpu, p, spec.params["steps"])
    if not ways:
        return Decline("the potentials do not fit in the budget")
    cycles, best = min(ways, key=lambda way: way[0])
    if cycles > 2 * composed_cycles(gpu, p):
        return Decline("exp_dot is faster on this shape")
    return best()
