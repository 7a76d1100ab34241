"""`scan_backward` shares the kernel and the planner of `scan`."""

from xkern_cupy_rawkernel._planners.scan import plan

__all__ = ["plan"]
