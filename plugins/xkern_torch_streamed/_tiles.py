"""Runs torch arithmetic on the tiles of torch or NumPy arrays."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from xkern.plugin import ArrayPlan, Decline, Spec, TileKernel, tiled_plan


def plan_tiles(spec: Spec, build: Callable[[Spec], TileKernel]) -> ArrayPlan | Decline:
    """A tiled plan from a kernel that takes tensors and gives tensors of the results' types."""
    if spec.device.kind == "meta":
        return Decline("meta tensors hold no values")
    if spec.device.kind == "mps" and spec.working == "float64":
        return Decline("the device has no float64")
    kernel = build(spec)
    if spec.namespace == "torch":
        return tiled_plan(spec, kernel)
    if not spec.requested:
        return Decline("it takes NumPy arrays only when it is named")

    def compute(operands: Sequence[Any]) -> Any:
        return kernel.compute([None if x is None else _to_tensor(x) for x in operands])

    def finish(partial: Any) -> list[np.ndarray]:
        return [_to_numpy(x) for x in kernel.finish(partial)]

    def tile_bytes(tile: Mapping[str, int]) -> int:
        copies = sum(math.prod(tile[axis] for axis in axes) for axes in spec.operand_axes)
        return kernel.tile_bytes(tile) + 8 * copies

    adapted = dataclasses.replace(kernel, compute=compute, finish=finish, tile_bytes=tile_bytes)
    return tiled_plan(spec, adapted)


def _to_tensor(x: np.ndarray) -> torch.Tensor:
    # A copy, since torch takes neither negative strides nor read-only memory.
    copy = np.array(x, order="C")
    if copy.dtype.name == "bfloat16":
        return torch.from_numpy(copy.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(copy)


def _to_numpy(x: torch.Tensor) -> np.ndarray:
    return (x.float() if x.dtype == torch.bfloat16 else x).numpy()
