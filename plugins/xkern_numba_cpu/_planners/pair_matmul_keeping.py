"""Offers `pair_matmul_keeping`."""

from xkern_numba_cpu._planners.pair_matrix_keeping import plan

__all__ = ["plan"]
