"""Plans `gufunc`: threads share out the positions, and the function gets views of the rows."""

from __future__ import annotations

from xkern.plugin import Plan, Spec, nest
from xkern_numba_cpu._user_walk import RANK, gufunc_task, walking_plan


def plan(spec: Spec) -> Plan:
    loops = nest.loops(spec, "parallel", rank=RANK)
    rows, geometry, scratch, elements = nest.gufunc_rows(spec, loops)
    work = gufunc_task(spec.params["function"], rows, len(loops), len(geometry))
    return walking_plan(spec, work, loops, geometry, elements=elements, scratch_bytes=scratch)
