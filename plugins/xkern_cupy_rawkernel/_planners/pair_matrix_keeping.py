"""Offers `pair_matrix_keeping`."""

from xkern_cupy_rawkernel._pair_keeping import plan

__all__ = ["plan"]
