"""Offers `pair_matrix_keeping`."""

from xkern_numba_cpu._pair_keeping import plan

__all__ = ["plan"]
