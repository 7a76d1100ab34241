"""Plans `grid_barycenter`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _lattice
from xkern_cupy_rawkernel._scaling_plans import attempt

KERNELS = [_lattice.lattice_kernel("barycenter", "float32")]


def plan(spec: Spec) -> Plan | Decline:
    return attempt(spec, _lattice.cycles(spec)) or _lattice.plan_barycenter(spec)
