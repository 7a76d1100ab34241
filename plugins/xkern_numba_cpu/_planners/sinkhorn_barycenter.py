"""Plans `sinkhorn_barycenter`."""

from xkern_numba_cpu._sinkhorn.barycenter_plan import plan

__all__ = ["plan"]
