"""Offers `pair_gradient_given`."""

from xkern_numba_cpu._sheets.plan import plan_given as plan

__all__ = ["plan"]
