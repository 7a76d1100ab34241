"""The `numba-cpu` backend: threaded SIMD kernels for host arrays of any library."""

import functools as _functools
import pkgutil as _pkgutil

from xkern import plugin as _plugin


def _plan(planner: str, spec: _plugin.Spec) -> _plugin.Plan | _plugin.Decline:
    found: _plugin.Plan | _plugin.Decline = _pkgutil.resolve_name(planner)(spec)
    if spec.namespace != "torch" or spec.threads == 1 or not isinstance(found, _plugin.Plan):
        return found
    from xkern_numba_cpu._torch_team import borrowing

    return borrowing(found, spec)


backend = _plugin.Backend(
    name="numba-cpu",
    contract=1,
    priority=50,
    devices=frozenset({"cpu"}),
    planners={
        primitive: _functools.partial(_plan, planner)
        for primitive, planner in _plugin.planners_in("xkern_numba_cpu._planners").items()
    },
)
