"""Offers `pair_gradient_given`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu._pair_native import shortened
from xkern_numba_cpu._sheets.plan import plan_given


def plan(spec: Spec) -> Plan | Decline:
    return shortened(plan_given(spec), spec, products=2)
