"""The `cupy-rawkernel` backend: CUDA C++ kernels for CuPy, torch and JAX arrays on a GPU."""

from xkern import plugin as _plugin


def _why_unavailable() -> str | None:
    from xkern_cupy_rawkernel._probe import why_unavailable

    return why_unavailable()


backend = _plugin.Backend(
    name="cupy-rawkernel",
    contract=1,
    priority=50,
    devices=frozenset({"cuda"}),
    planners=_plugin.planners_in("xkern_cupy_rawkernel._planners"),
    probe=_why_unavailable,
)
