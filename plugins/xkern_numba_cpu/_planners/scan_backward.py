"""`scan_backward` shares the kernels and the planner of `scan`."""

from xkern_numba_cpu._planners.scan import plan

__all__ = ["plan"]
