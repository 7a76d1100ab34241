"""Offers `pair_matrix`."""

from xkern_numba_cpu._pair_slices import plan

__all__ = ["plan"]
