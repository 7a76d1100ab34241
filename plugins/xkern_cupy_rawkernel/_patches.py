"""The host's side of `patches.cuh`."""

from __future__ import annotations

import operator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Layout
from xkern_cupy_rawkernel._runtime import DTYPE_CODE

THREADS = 256


class Operand(NamedTuple):
    """A stack of matrices. `layout` has the axes group, row and column, or is None if omitted."""

    layout: Layout | None

    def transposed(self) -> Operand:
        if self.layout is None:
            return self
        shape, strides = (operator.itemgetter(0, 2, 1)(x) for x in self.layout[:2])
        return Operand(self.layout._replace(shape=shape, strides=strides))

    @property
    def strides(self) -> tuple[int, ...]:
        return self.layout.strides if self.layout else (0, 0, 0)

    @property
    def packed(self) -> bool:
        """Whether each row is contiguous and starts at a multiple of 16 bytes."""
        if self.layout is None or self.layout.alignment < 16 or self.strides[2] != 1:
            return False
        return not any(n * ITEMSIZE[self.layout.dtype] % 16 for n in self.strides[:2])

    @property
    def rows_are_adjacent(self) -> bool:
        """Whether neighbouring rows lie closer together in memory than neighbouring columns."""
        _, row, column = self.strides
        return row != 0 and (column == 0 or abs(row) < abs(column))

    def struct(self) -> tuple[int, ...]:
        code = DTYPE_CODE[self.layout.dtype] if self.layout else 0
        return code, *self.strides, int(self.packed)
