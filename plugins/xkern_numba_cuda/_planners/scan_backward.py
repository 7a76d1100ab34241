"""`scan_backward` shares the kernel and the planner of `scan`."""

from xkern_numba_cuda._planners.scan import kernels, plan

__all__ = ["kernels", "plan"]
