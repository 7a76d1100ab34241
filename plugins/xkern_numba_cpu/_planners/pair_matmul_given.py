"""Offers `pair_matmul_given`."""

from xkern_numba_cpu._pair_keeping import product as plan

__all__ = ["plan"]
