"""`pair_gradient_given`: by kept weights, which read s where it lies."""

from __future__ import annotations

import dataclasses

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _gradient_choice
from xkern_cupy_rawkernel._runtime import gpu_for


def plan(spec: Spec) -> Plan | Decline:
    spec = dataclasses.replace(spec, primitive="pair_gradient")
    found = _gradient_choice.kept_plan(spec, gpu_for(spec.device))
    return found or Decline("passes that work out s again are faster")
