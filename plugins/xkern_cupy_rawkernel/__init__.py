"""The `cupy-rawkernel` backend: CUDA C++ kernels for CuPy, torch and JAX arrays on a GPU."""

from xkern.plugin import Backend, planners_in

backend = Backend(
    name="cupy-rawkernel",
    contract=1,
    priority=50,
    devices=frozenset({"cuda"}),
    planners=planners_in("xkern_cupy_rawkernel._planners"),
)
