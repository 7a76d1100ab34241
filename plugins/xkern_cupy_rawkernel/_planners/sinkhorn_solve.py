"""Solves transport problems whole: by a first attempt, or in one launch."""

from __future__ import annotations

import math

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _sinkhorn_blocks as blocks
from xkern_cupy_rawkernel._crews import RESET
from xkern_cupy_rawkernel._runtime import gpu_for
from xkern_cupy_rawkernel._scaling_plans import attempt
from xkern_cupy_rawkernel._scaling_sums import product_kernel, survey_kernel, tiles_kernel
from xkern_cupy_rawkernel._scalings import scalings_kernel
from xkern_cupy_rawkernel._sinkhorn_problem import Transport
from xkern_cupy_rawkernel._sinkhorn_times import best_crew, block_cycles, steps_ways

KERNELS = [
    blocks.block_kernel("solve", "float32", "kCost"),
    blocks.block_kernel("solve", "float32", "kCost", blocks.WARP),
    RESET,
    product_kernel("float32", "float16", "kAlongRows", 8),
    product_kernel("float64", "float64", "kAlongColumns", 8),
    tiles_kernel(
        "float32",
        "DoubleTile<Reading<float, false, true>, Reading<double, true, false>, "
        "64, 32, 16, 32, 32, 3>",
        2,
    ),
    survey_kernel("float32"),
    *(
        scalings_kernel(f"scalings_{name}", "float32")
        for name in ("weigh", "start", "update", "shift", "deliver")
    ),
]

# The core's schedule looks at the error after this many steps, and the look takes as long as this
# many cycles for each of their half-steps.
_STEPS = 10
_LOOK = 200_000


def plan(spec: Spec) -> Plan | Decline:
    return attempt(spec, cycles(spec)) or annealing_plan(spec)


def cycles(spec: Spec) -> float:
    """Those of a half-step in `annealing_plan`."""
    gpu, p = gpu_for(spec.device), Transport(spec)
    crew = best_crew(gpu, p)
    return block_cycles(gpu, p, crew) if crew > 1 or blocks.fits(gpu, p) else math.inf


def annealing_plan(spec: Spec) -> Plan | Decline:
    if spec.progress:
        return Decline("it shows no progress")
    gpu, p = gpu_for(spec.device), Transport(spec)
    crew = best_crew(gpu, p)
    if crew == 1 and not blocks.fits(gpu, p):
        return Decline("a problem's potentials do not fit in one block")
    looped = min(way[0] for way in steps_ways(gpu, p, _STEPS))
    # Here each problem stops by itself, so a batch takes far fewer iterations than its slowest.
    if block_cycles(gpu, p, crew) > 2 * looped + _LOOK:
        return Decline("a loop over sinkhorn_steps is faster on this shape")
    return blocks.solve_plan(gpu, p, crew)
