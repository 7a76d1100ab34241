"""The `numba-cpu` backend: threaded SIMD kernels for host arrays of any library."""

from xkern import plugin as _plugin

backend = _plugin.Backend(
    name="numba-cpu",
    contract=1,
    priority=50,
    devices=frozenset({"cpu"}),
    planners=_plugin.planners_in("xkern_numba_cpu._planners"),
)
