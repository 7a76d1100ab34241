"""Plans `accumulate`."""

from __future__ import annotations

from xkern.plugin import Plan, Spec
from xkern_numba_cpu._user_fold import plan_fold


def plan(spec: Spec) -> Plan:
    return plan_fold(spec, running=True)
