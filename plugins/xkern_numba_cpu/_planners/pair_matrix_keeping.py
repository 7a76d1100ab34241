"""Offers `pair_matrix_keeping`."""

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu import _pair_keeping
from xkern_numba_cpu._pair_native import shortened


def plan(spec: Spec) -> Plan | Decline:
    return shortened(_pair_keeping.plan(spec), spec)
