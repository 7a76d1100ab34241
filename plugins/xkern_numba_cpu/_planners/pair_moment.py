"""Plans `pair_moment`."""

from __future__ import annotations

from xkern.plugin import Decline, Plan, Spec
from xkern_numba_cpu import _pair_plan
from xkern_numba_cpu._sheets.plan import plan as in_sheets


def plan(spec: Spec) -> Plan | Decline:
    return in_sheets(spec) or _pair_plan.plan(spec)
