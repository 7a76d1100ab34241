"""The `numba-cpu` backend: threaded SIMD kernels for host arrays of any library."""

from xkern.plugin import Backend, planners_in

backend = Backend(
    name="numba-cpu",
    contract=1,
    priority=50,
    devices=frozenset({"cpu"}),
    planners=planners_in("xkern_numba_cpu._planners"),
)
