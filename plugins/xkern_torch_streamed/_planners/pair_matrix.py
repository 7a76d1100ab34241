"""Offers `pair_matrix`."""

from xkern_torch_streamed._pairs import plan

__all__ = ["plan"]
