"""Offers `pair_matrix`."""

from xkern_numba_cpu._pair_choice import plan

__all__ = ["plan"]
