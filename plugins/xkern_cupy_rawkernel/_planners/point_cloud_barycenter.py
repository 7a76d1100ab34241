"""Plans `point_cloud_barycenter`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._planners.sinkhorn_barycenter import annealing_plan, cycles
from xkern_cupy_rawkernel._scaling_plans import attempt
from xkern_cupy_rawkernel._sinkhorn_clouds import array_cycles, on_cloud


def plan(spec: Spec) -> Plan | Decline:
    if spec.params["debias"]:
        return Decline("it forms no second cost to debias with")
    return attempt(spec, array_cycles(cycles, spec)) or on_cloud(annealing_plan, spec)
