"""Offers `pair_moment`."""

from xkern_numba_cpu._pair_plan import plan

__all__ = ["plan"]
