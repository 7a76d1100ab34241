"""Plans `sinkhorn_solve`."""

from xkern_numba_cpu._sinkhorn.plan import plan

__all__ = ["plan"]
