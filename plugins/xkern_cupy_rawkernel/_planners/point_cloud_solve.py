"""Plans `point_cloud_solve`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._planners.sinkhorn_solve import annealing_plan, cycles
from xkern_cupy_rawkernel._scaling_plans import attempt
from xkern_cupy_rawkernel._sinkhorn_clouds import (
    array_cycles,
    costs_kernel,
    on_cloud,
    sphere_kernel,
)

KERNELS = [costs_kernel("float32"), sphere_kernel("float32")]


def plan(spec: Spec) -> Plan | Decline:
    return attempt(spec, array_cycles(cycles, spec)) or on_cloud(annealing_plan, spec)
