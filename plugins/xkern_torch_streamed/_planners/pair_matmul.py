"""Offers `pair_matmul`."""

from xkern_torch_streamed._pairs import plan

__all__ = ["plan"]
