"""`pair_matmul_given`, which has the transpose of the s that a product has kept."""

from __future__ import annotations

import dataclasses

from xkern.plugin import Decline, FrozenMap, Plan, Spec
from xkern_cupy_rawkernel import _pair_keeping, _pair_sides
from xkern_cupy_rawkernel._pair_specs import Y
from xkern_cupy_rawkernel._patches import Operand


def plan(spec: Spec) -> Plan | Decline:
    (x, y, *rest, scores), (g, n, m) = spec.operands, (spec.sizes[axis] for axis in "gji")
    if Operand(scores).transposed().layout != _pair_sides.dense(spec, g, n, m):
        return Decline("its s is not dense")
    sizes = FrozenMap(spec.sizes, i=n, j=m)
    forward = dataclasses.replace(spec, sizes=sizes, operands=(y, x, *rest))
    return _pair_keeping.product(forward, Y, *spec.results)
