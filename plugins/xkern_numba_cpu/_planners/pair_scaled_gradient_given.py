"""Offers `pair_scaled_gradient_given`."""

from xkern_numba_cpu._planners.pair_gradient_given import plan

__all__ = ["plan"]
