"""`pair_gradient_given`: kept weights read s where it lies, and passes do without it."""

from __future__ import annotations

import dataclasses

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._planners import pair_gradient


def plan(spec: Spec) -> Plan | Decline:
    return pair_gradient.plan(dataclasses.replace(spec, primitive="pair_gradient"))
