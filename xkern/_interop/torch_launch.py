"""Runs a known call on tensors in the fewest steps, as each of them delays the kernel."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch

from xkern._contract import Array
from xkern._wiring import View

_MOST_SCRATCH = 4 << 20
"""Ctrl-C while scratch is allocated loses it, as nothing owns it yet. So it may only be small."""


def on_host(
    make: Callable[[], Array], launch: Callable[[Sequence[Any], int, int], object]
) -> Callable[..., Sequence[Array]]:
    """As `Library.direct_run`, without scratch."""
    address = torch.Tensor.data_ptr

    def run(operands: Any, addresses: list[Any], like: Array, out: None) -> Sequence[Array]:
        addresses.append(address(made := make()))
        launch(addresses, 0, 0)
        return (made,)

    return run


def direct_run(
    result: View,
    ordinal: int,
    scratch_bytes: int,
    launch: Callable[[Sequence[Any], int, int], object],
    otherwise: Callable[..., Sequence[Array]],
) -> Callable[..., Sequence[Array]]:
    """As `Library.direct_run`. Scratch comes from torch's allocator too, but is no tensor."""
    if scratch_bytes > _MOST_SCRATCH:
        return otherwise
    native: Any = torch._C
    current_device, current_stream = native._cuda_getDevice, native._cuda_getCurrentRawStream
    allocate = native._cuda_cudaCachingAllocator_raw_alloc
    free = native._cuda_cudaCachingAllocator_raw_delete
    empty, address = native._dynamo.guards._empty_strided_cuda, torch.Tensor.data_ptr
    shape, strides, dtype = tuple(result.shape), tuple(result.strides), getattr(torch, result.dtype)
    several = native._cuda_getDeviceCount() > 1

    def run(operands: Any, addresses: list[Any], like: Array, out: None) -> Sequence[Array]:
        if several and current_device() != ordinal:
            return otherwise(operands, addresses, like, out)
        made, stream = empty(shape, strides, dtype), current_stream(ordinal)
        addresses.append(address(made))
        if not scratch_bytes:
            launch(addresses, 0, stream)
            return (made,)
        scratch = allocate(scratch_bytes, stream)
        try:
            launch(addresses, scratch, stream)
        finally:
            free(scratch)
        return (made,)

    return run
