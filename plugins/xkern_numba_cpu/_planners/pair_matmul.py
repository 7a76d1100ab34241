"""Offers `pair_matmul`."""

from xkern_numba_cpu._pair_slices import plan

__all__ = ["plan"]
