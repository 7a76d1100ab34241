"""The host's side of `double_tiles.cuh`."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Layout
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._runtime import CTYPE

DTYPES = ("float32", "float64")


class Reading(NamedTuple):
    """`Reading`."""

    dtype: str
    along_depth: bool
    packed: bool

    @classmethod
    def of(cls, layout: Layout) -> Reading:
        """`layout` has the axes group, line and depth."""
        operand = Operand(layout)
        along_depth = not operand.rows_are_adjacent
        whole = layout.shape[2 if along_depth else 1] * ITEMSIZE[layout.dtype] % 16 == 0
        packed = (operand if along_depth else operand.transposed()).packed
        return cls(layout.dtype, along_depth, whole and packed)

    def slab_bytes(self, lines: int, depth: int) -> int:
        return (lines * ITEMSIZE[self.dtype] + 32 * (not self.along_depth)) * depth

    def __str__(self) -> str:
        flags = f"{self.along_depth}, {self.packed}".lower()
        return f"Reading<{CTYPE[self.dtype]}, {flags}>"


class Tiling(NamedTuple):
    """The sums of a block and of a warp, its stages, and the blocks to a multiprocessor."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    stages: int
    blocks: int
    late: int = 0
    depth: int = 16
    scalar: int = 1

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    def tile(self, a: Reading, b: Reading) -> tuple[str, int]:
        """The `DoubleTile`, and its bytes of shared memory."""
        depth = max(self.depth, 128 // min(ITEMSIZE[a.dtype], ITEMSIZE[b.dtype]))
        stage = a.slab_bytes(self.rows, depth) + b.slab_bytes(self.columns, depth)
        sizes = ", ".join(
            map(str, (*self[:4], depth, self.stages, self.late, "true" if self.scalar else "false"))
        )
        return f"DoubleTile<{a}, {b}, {sizes}>", self.stages * stage
