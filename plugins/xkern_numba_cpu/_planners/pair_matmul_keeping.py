"""Offers `pair_matmul_keeping`."""

from xkern_numba_cpu._pair_keeping import plan

__all__ = ["plan"]
