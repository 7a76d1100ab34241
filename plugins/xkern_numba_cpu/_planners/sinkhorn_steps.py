"""Plans `sinkhorn_steps`."""

from xkern_numba_cpu._sinkhorn_plan import plan

__all__ = ["plan"]
