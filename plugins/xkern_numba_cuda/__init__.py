"""The `numba-cuda` backend: tiled CUDA kernels written in Python."""

from xkern.plugin import Backend, planners_in

backend = Backend(
    name="numba-cuda",
    contract=1,
    priority=40,
    devices=frozenset({"cuda"}),
    first_for=frozenset({"numba", "cuda-array-interface"}),
    planners=planners_in("xkern_numba_cuda._planners"),
)
