"""Offers `pair_matrix`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu import _pair_choice
from xkern_numba_cpu._pair_native import shortened


def plan(spec: Spec) -> Plan | Decline:
    return shortened(_pair_choice.plan(spec), spec)
