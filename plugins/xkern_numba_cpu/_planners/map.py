"""Plans `map`, with the result's densest axis as the inner loop."""

from __future__ import annotations

from xkern.plugin import ITEMSIZE, Plan, Spec, nest
from xkern_numba_cpu._user_walk import RANK, map_task, walking_plan

_STRIP = 16


def plan(spec: Spec) -> Plan:
    loops = nest.loops(spec, "parallel")
    return nest.in_strips(loops, _STRIP, lambda part: _plan(spec, nest.padded(part, RANK)))


def _plan(spec: Spec, loops: list[nest.Loop]) -> Plan:
    stored = tuple(x.dtype for x in nest.arrays_of(spec))
    steps = [x // ITEMSIZE[name] for x, name in zip(loops[-1].strides, stored, strict=True)]
    if loops[-1].length == 1:
        steps = [1] * len(steps)
    dense = set(steps) <= {0, 1}
    constant = tuple(step if dense else None for step in steps)
    seen = (*spec.params["inputs"], *spec.params["outputs"])
    work = map_task(spec.params["function"], stored, seen, constant, len(loops))
    return walking_plan(spec, work, loops, steps)
