"""Shares 0-d tensors among calls, since making one takes as long as a small kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch._C import _autograd

from xkern._contract import Array

_MOST = 64

_made: dict[Hashable, Array] = {}


def _sharing_stream(like: Array) -> int | None:
    """The current stream of an ordinary tensor's device, or None if nothing may be shared now."""
    # Hooks may free what is saved, and a graph fills its tensors only when it is replayed.
    if _autograd._top_saved_tensors_default_hooks(True) or torch.is_inference_mode_enabled():
        return None
    if not like.is_cuda:
        return 0 if like.is_cpu else None
    ordinal = like.get_device()
    if ordinal != torch._C._cuda_getDevice() or torch._C._cuda_isCurrentStreamCapturing():
        return None
    return torch._C._cuda_getCurrentRawStream(ordinal)


def shared(value: float, dtype: torch.dtype, like: Array) -> Array:
    """`like` is an ordinary tensor. Each stream has its own, so that none waits for another."""
    if (stream := _sharing_stream(like)) is None:
        return like.new_full((), value, dtype=dtype)
    key = value, math.copysign(1, value), dtype, like.get_device(), stream
    if (found := _made.get(key)) is None:
        if len(_made) >= _MOST:
            _made.clear()
        found = _made[key] = like.new_full((), value, dtype=dtype)
    return found
