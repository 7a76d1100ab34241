"""How half-precision products find the points: where they lie, or in aligned copies."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import Layout, Spec
from xkern_cupy_rawkernel import _pair_plan
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._pair_problem import Problem
from xkern_cupy_rawkernel._pair_specs import SCRATCH, X, Y
from xkern_cupy_rawkernel._pair_times import LAUNCH, moving
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import Gpu, Kernel, Launch

ALIGN = Kernel("pair_align.cu", "pair_align")
_THREADS, _EACH = 256, 8
_SWIZZLED_LINES = 8


class Copy(NamedTuple):
    """`Copy` in `pair_align.cu`."""

    slot: int = 0
    offset: int = 0
    """In scratch."""
    sizes: tuple[int, ...] = (0, 0, 0)
    strides: tuple[int, ...] = (0, 0, 0)
    """Of matrices, lines and values."""
    pitch: int = 0
    blocks: int = 0

    @property
    def nbytes(self) -> int:
        return round_up(2 * self.sizes[0] * self.sizes[1] * self.pitch, 256)


class Cloud(NamedTuple):
    boxes: Boxes
    across: bool
    """Whether a line has one feature of all points, rather than one point."""
    copy: Copy

    @property
    def nbytes(self) -> int:
        return self.copy.nbytes if self.copy.blocks else 0

    def in_tiles(self, points: int, blocks: int) -> Boxes:
        """For tiles with that many of its points, whose copying so many blocks share."""
        return self.boxes._replace(lines=(LINE if self.across else points) // blocks)

    def copied(self, points: int, blocks: int) -> int:
        """So many of a tile's points are copied. Lines of zeros would take as long as others."""
        if self.across or blocks > 1:
            return points
        return min(points, round_up(self.boxes.sizes[1], _SWIZZLED_LINES))


class Clouds(NamedTuple):
    x: Cloud
    y: Cloud

    @classmethod
    def of(cls, spec: Spec, offset: int = 0) -> Clouds:
        """Any copies lie in scratch from that offset on."""
        x = _cloud(spec, X, offset)
        if spec.params["symmetric"] and spec.operands[X] == spec.operands[Y] and x.nbytes:
            return cls(x, x._replace(copy=x.copy._replace(blocks=0)))
        return cls(x, _cloud(spec, Y, offset + x.nbytes))

    @property
    def are_boxed(self) -> bool:
        """Whether the copy engine reads both where they lie."""
        return not self.scratch_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.x.nbytes + self.y.nbytes

    def copying_time(self, gpu: Gpu) -> float:
        return LAUNCH + moving(2 * self.scratch_bytes, gpu) if self.scratch_bytes else 0

    def launches(self, gpu: Gpu, problem: Problem) -> list[Launch]:
        x, y = (cloud.copy for cloud in self)
        blocks = x.blocks + y.blocks
        return [_pair_plan.bind_to(gpu, problem, ALIGN, blocks, _THREADS, x, y)] if blocks else []


def _cloud(spec: Spec, slot: int, offset: int) -> Cloud:
    operand = Operand(spec.operands[slot])
    across = operand.rows_are_adjacent and spec.sizes["ij"[slot]] >= _EACH
    layout = (operand.transposed() if across else operand).layout
    assert layout
    if in_place := Boxes.of(slot, layout, LINE):
        return Cloud(in_place, across, Copy())
    g, lines, values = layout.shape
    pitch = round_up(values, min(LINE, power_of_two_above(max(values, _EACH))))
    sizes = g if layout.strides[0] else 1, lines, values
    blocks = ceil_div(sizes[0] * lines * pitch, _THREADS * _EACH)
    boxes = Boxes.of(SCRATCH, Layout(sizes, (lines * pitch, pitch, 1), layout.dtype, 16), LINE)
    assert boxes
    copy = Copy(slot, offset, sizes, layout.strides, pitch, blocks)
    return Cloud(boxes._replace(offset=offset), across, copy)
