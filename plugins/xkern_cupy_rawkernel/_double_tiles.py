"""The host's side of `double_tiles.cuh`."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Layout
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._runtime import CTYPE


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
        size = ITEMSIZE[self.dtype]
        if self.along_depth:
            permuted = size == 8 and depth % 16 == 0
            return lines * (depth * size + (0 if permuted else max(4 * size, 16)))
        return depth * (lines * size + 32)

    def __str__(self) -> str:
        flags = f"{self.along_depth}, {self.packed}".lower()
        return f"Reading<{CTYPE[self.dtype]}, {flags}>"


class Tiling(NamedTuple):
    """The sizes of a `DoubleTile`, and how many blocks share a multiprocessor."""

    rows: int
    columns: int
    warp_rows: int
    warp_columns: int
    chunk_bytes: int
    """Those of a line of A in one stage."""
    stages: int
    blocks: int

    @property
    def threads(self) -> int:
        return 32 * (self.rows // self.warp_rows) * (self.columns // self.warp_columns)

    def tile(self, a: Reading, b: Reading) -> tuple[str, int]:
        """The `DoubleTile`, and its bytes of shared memory."""
        depth = self.chunk_bytes // ITEMSIZE[a.dtype]
        stage = a.slab_bytes(self.rows, depth) + b.slab_bytes(self.columns, depth)
        sizes = ", ".join(map(str, (*self[:4], depth, self.stages)))
        return f"DoubleTile<{a}, {b}, {sizes}>", self.stages * stage
