"""Offers `pair_moment`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu import _pair_plan
from xkern_numba_cpu._pair_native import shortened


def plan(spec: Spec) -> Plan | Decline:
    return shortened(_pair_plan.plan(spec), spec, products=2)
