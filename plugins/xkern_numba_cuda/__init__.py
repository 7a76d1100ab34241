"""The `numba-cuda` backend: tiled CUDA kernels written in Python."""

from xkern.plugin import Backend, planners_in
from xkern_numba_cuda._probe import SIMULATED, only_by_name, probe

_planners = planners_in("xkern_numba_cuda._planners")

# Numba's simulator runs kernels as Python on host memory, so under it the backend serves host
# arrays instead, and only when it is asked for by name.
backend = Backend(
    name="numba-cuda",
    contract=1,
    priority=40,
    devices=frozenset({"cpu" if SIMULATED else "cuda"}),
    first_for=frozenset({"numba", "cuda-array-interface"}),
    planners=dict.fromkeys(_planners, only_by_name) if SIMULATED else _planners,
    probe=probe,
)
