"""Plans `point_cloud_steps`, on a tile of costs or through kernel products."""

import math

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._planners import sinkhorn_steps
from xkern_cupy_rawkernel._runtime import gpu_for
from xkern_cupy_rawkernel._scaling_clouds import CloudSums
from xkern_cupy_rawkernel._scaling_plans import steps_plan
from xkern_cupy_rawkernel._sinkhorn_clouds import array_cycles, costs_kernel, on_cloud
from xkern_cupy_rawkernel._sinkhorn_problem import Transport
from xkern_cupy_rawkernel._sinkhorn_times import steps_ways

KERNELS = [costs_kernel("float64")]


def plan(spec: Spec) -> Plan | Decline:
    if not spec.progress and CloudSums.serves(spec):
        sums = CloudSums(gpu_for(spec.device), spec)
        # A tile is read from memory, at about half the rate that its estimate supposes.
        if sums.cycles < 2 * array_cycles(_cycles, spec):
            return steps_plan(sums)
    return on_cloud(sinkhorn_steps.plan, spec)


def _cycles(spec: Spec) -> float:
    ways = steps_ways(gpu_for(spec.device), Transport(spec), spec.params["steps"])
    return min((cycles for cycles, _ in ways), default=math.inf)
