"""The `numba-cuda` backend: tiled CUDA kernels written in Python."""

from xkern import plugin as _plugin
from xkern_numba_cuda import _probe

_offered = _plugin.planners_in("xkern_numba_cuda._planners")

# Numba's simulator runs kernels as Python on host memory, so under it the backend serves host
# arrays instead, and only when it is asked for by name.
backend = _plugin.Backend(
    name="numba-cuda",
    contract=1,
    priority=40,
    devices=frozenset({"cpu" if _probe.SIMULATED else "cuda"}),
    first_for=frozenset({"numba", "cuda-array-interface"}),
    planners=dict.fromkeys(_offered, _probe.only_by_name) if _probe.SIMULATED else _offered,
    probe=_probe.probe,
)
