"""Plans `sinkhorn_steps`."""

from xkern_numba_cpu._sinkhorn.plan import plan

__all__ = ["plan"]
