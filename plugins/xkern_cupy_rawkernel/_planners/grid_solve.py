"""Plans `grid_solve`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _lattice
from xkern_cupy_rawkernel._scaling_plans import attempt
from xkern_cupy_rawkernel._scaling_sums import product_kernel

KERNELS = [
    _lattice.lattice_kernel("sinkhorn", "float32"),
    product_kernel("float32", "float32", "kAxis", 8),
]


def plan(spec: Spec) -> Plan | Decline:
    return attempt(spec, _lattice.cycles(spec)) or _lattice.plan_sinkhorn(spec)
