"""Plans `point_cloud_steps`."""

from xkern_numba_cpu._sinkhorn.cloud_plan import plan

__all__ = ["plan"]
