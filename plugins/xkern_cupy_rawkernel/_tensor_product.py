"""The host's side of `factors.cuh` and `tensor_product.cuh`. A format is named by its type."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

SINCE = 80
"""The first compute capability whose tensor cores take bfloat16 and float64."""

TILE_ROWS = 128
TILE_COLUMNS = {"float32": 128, "float64": 64}
FORMAT_NAMES = {"float32": "split bfloat16", "float64": "float64"}
CHUNK = 32

_WARPGROUPS = "SplitByWarpgroups"
_STAGE_BYTES = 48 * 1024
_CHUNK_BYTES = {"float32": 192, "float64": 256}
_MOST_SCRATCH = 256 * 2**20


def factor_budget(max_memory: int | None) -> int:
    """The bytes that factors may take. There is a limit also without a budget."""
    return _MOST_SCRATCH if max_memory is None else min(max_memory, _MOST_SCRATCH)


def row_bytes(format_: str, depth: int) -> int:
    """The size of one row of factors."""
    return ceil_div(depth, CHUNK) * _CHUNK_BYTES[format_]


class Core(NamedTuple):
    """The struct that multiplies a chunk, and how many chunks a block holds in shared memory."""

    name: str
    stages: int

    @classmethod
    def best(cls, gpu: Gpu, format_: str) -> Core:
        split = _WARPGROUPS if gpu.capability == 90 else "SplitByWarps"
        stages = min(gpu.max_shared // _STAGE_BYTES, 4)
        return cls("DoubleByWarps" if format_ == "float64" else split, stages)

    @property
    def shared_bytes(self) -> int:
        return self.stages * _STAGE_BYTES

    def kernel(self, primitive: str, working: str) -> Kernel:
        """The kernel `{primitive}_product` on this core."""
        entry = f"{primitive}_product<{CTYPE[working]}, {self.name}, {self.stages}>"
        kernel = Kernel(f"{primitive}_product.cu", entry, since=SINCE)
        return kernel._replace(since=90, until=90) if self.name == _WARPGROUPS else kernel


def certificate(format_: str, depth: int) -> tuple[int, float]:
    """The power `top` to which rows are scaled, and the least sum that can be trusted.

    Factors stay under 2^(top + 1), so that no sum overflows. Underflow changes each of a term's
    two factors by at most 2·tiny, and so a sum of that least size by at most 4ε of itself.
    """
    info = np.finfo(format_)
    top = (info.maxexp - 4 - depth.bit_length()) // 2
    return top, depth * 2.0 ** (top + 1) * float(info.tiny) / float(info.eps)


def factor_teams(rows_are_adjacent: bool, depth: int) -> tuple[int, int]:
    """The `Teams` that write a matrix of factors."""
    inner = 8 if rows_are_adjacent else 1
    return inner, min(max(power_of_two_above(depth // 16), 8), THREADS // inner)
