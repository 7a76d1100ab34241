"""Offers `pair_matmul`."""

from xkern_numba_cpu._planners.pair_matrix import plan

__all__ = ["plan"]
