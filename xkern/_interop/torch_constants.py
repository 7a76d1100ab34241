"""Shares 0-d tensors among calls, since making one takes as long as a small kernel."""

from __future__ import annotations

import math
from collections.abc import Hashable

import torch
from torch._C import _autograd

from xkern._contract import Array

_MOST = 64

_made: dict[Hashable, Array] = {}


def shared(value: float, dtype: torch.dtype, like: Array) -> Array:
    """`like` is an ordinary tensor. Each stream has its own, so that none waits for another."""
    # Hooks may free what is saved, and a graph fills its tensors only when it is replayed.
    private = _autograd._top_saved_tensors_default_hooks(True) or torch.is_inference_mode_enabled()
    device, stream = like.device, 0
    if like.is_cuda and device.index == torch._C._cuda_getDevice():
        private = private or torch._C._cuda_isCurrentStreamCapturing()
        stream = torch._C._cuda_getCurrentRawStream(device.index)
    elif not like.is_cpu:
        private = True
    if private:
        return like.new_full((), value, dtype=dtype)
    key = value, math.copysign(1, value), dtype, device, stream
    if (found := _made.get(key)) is None:
        if len(_made) >= _MOST:
            _made.clear()
        found = _made[key] = like.new_full((), value, dtype=dtype)
    return found
