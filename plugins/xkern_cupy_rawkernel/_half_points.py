"""How `pair_halves.cu` finds the points: where they lie, or in copies.

`pair_align.cu` copies points whose lines are not aligned. `pair_lift.cu` copies and scales all
float16 points, unless they are to be widened.
"""

from __future__ import annotations

import math
from typing import NamedTuple

from xkern.plugin import Layout, Spec
from xkern_cupy_rawkernel import _pair_plan
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._pair_problem import Problem
from xkern_cupy_rawkernel._pair_specs import SCRATCH, X, Y
from xkern_cupy_rawkernel._pair_times import LAUNCH, moving, overlapping
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import Gpu, Kernel, Launch

ALIGN = Kernel("pair_align.cu", "pair_align")
_THREADS, _EACH = 256, 8
# A thread of `pair_lift` reads so many pieces at once, and twice; that takes so many nanoseconds.
_PIECES, _ROUND = 4, 1200
# From so many transposed points on, a block takes 64 bytes of a line rather than 32.
_MANY = 8192
# Lifting them costs so many readings, as it goes in short pieces.
_ACROSS = 3.5
_SWIZZLED_LINES = 8


class Copy(NamedTuple):
    """`Copy` in `half_copies.cuh`."""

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


class Lift(NamedTuple):
    """What follows the copy in `Lift` of `pair_lift.cu`."""

    factors: int = 0
    """Their offset in scratch."""
    points: int = 0
    """The factors of a matrix, in whole pieces."""
    width: int = 0
    """The threads of a block that lie along a line."""


class Cloud(NamedTuple):
    boxes: Boxes
    across: bool
    """Whether a line has one feature of all points, rather than one point."""
    copy: Copy
    lift: Lift = Lift()
    whole: bool = False
    """Whether it is lifted from aligned lines of whole pieces."""

    @property
    def nbytes(self) -> int:
        factors = round_up(2 * self.copy.sizes[0] * self.lift.points, 256)
        return self.copy.nbytes + factors if self.copy.blocks else 0

    @property
    def passes(self) -> float:
        """What copying it costs, in readings."""
        return _ACROSS if self.across and self.lift.points else 2

    @property
    def rounds(self) -> int:
        """Those of a thread that lifts it."""
        _, lines, values = self.copy.sizes
        pieces = (
            lines * self.lift.width / _THREADS if self.across else values / _EACH / self.lift.width
        )
        return math.ceil(pieces / _PIECES)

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
    def of(cls, spec: Spec, lifted: bool, offset: int = 0) -> Clouds:
        """Any copies lie in scratch from that offset on."""
        x = _cloud(spec, X, lifted, offset)
        if spec.params["symmetric"] and spec.operands[X] == spec.operands[Y] and x.nbytes:
            return cls(x, x._replace(copy=x.copy._replace(blocks=0)))
        return cls(x, _cloud(spec, Y, lifted, offset + x.nbytes))

    @property
    def lifted(self) -> bool:
        return self.x.lift.points > 0

    @property
    def are_boxed(self) -> bool:
        """Whether the copy engine reads both where they lie."""
        return not self.scratch_bytes

    @property
    def scratch_bytes(self) -> int:
        return self.x.nbytes + self.y.nbytes

    def copying_time(self, gpu: Gpu) -> float:
        waiting = _ROUND * max(cloud.rounds for cloud in self) if self.lifted else 0
        moved = moving(sum(cloud.passes * cloud.nbytes for cloud in self), gpu)
        return LAUNCH + overlapping(moved, waiting) if self.scratch_bytes else 0

    def launches(self, gpu: Gpu, problem: Problem) -> list[Launch]:
        x, y = (cloud.copy for cloud in self)
        if not (blocks := x.blocks + y.blocks):
            return []
        if not self.lifted:
            return [_pair_plan.bind_to(gpu, problem, ALIGN, blocks, _THREADS, x, y)]
        flags = ", ".join(f"{cloud.across}, {cloud.whole}" for cloud in self).lower()
        kernel = Kernel("pair_lift.cu", f"pair_lift<{flags}>", since=90, until=90)
        lifts, shared = ((cloud.copy, cloud.lift) for cloud in self), 4 * _EACH * _THREADS
        return [_pair_plan.bind_to(gpu, problem, kernel, blocks, _THREADS, *lifts, shared=shared)]


def _cloud(spec: Spec, slot: int, lifted: bool, offset: int) -> Cloud:
    operand = Operand(spec.operands[slot])
    across = operand.rows_are_adjacent and spec.sizes["ij"[slot]] >= _EACH
    layout = (operand.transposed() if across else operand).layout
    assert layout
    in_place = Boxes.of(slot, layout, LINE)
    if in_place and not lifted:
        return Cloud(in_place, across, Copy())
    g, lines, values = layout.shape
    pitch = round_up(values, min(LINE, power_of_two_above(max(values, _EACH))))
    sizes = g if layout.strides[0] else 1, lines, values
    blocks = ceil_div(sizes[0] * lines * pitch, _THREADS * _EACH)
    boxes = Boxes.of(SCRATCH, Layout(sizes, (lines * pitch, pitch, 1), layout.dtype, 16), LINE)
    assert boxes
    copy = Copy(slot, offset, sizes, layout.strides, pitch, blocks)
    cloud = Cloud(boxes._replace(offset=offset), across, copy)
    if not lifted:
        return cloud
    return _lifted(cloud)._replace(whole=in_place is not None and values % _EACH == 0)


def _lifted(cloud: Cloud) -> Cloud:
    """A block has whole points. Its threads take a round each, if its rows can be wide enough."""
    g, lines, values = cloud.copy.sizes
    points = round_up(values if cloud.across else lines, _EACH)
    pieces = power_of_two_above(ceil_div(values, _EACH))
    if cloud.across:
        least = 4 if g * points >= _MANY else 2
        width = min(max(_THREADS * _PIECES // power_of_two_above(lines), least), 32, pieces)
    else:
        width = min(max(pieces // _PIECES, 8), _THREADS, pieces)
    blocks = g * ceil_div(points, width * _EACH if cloud.across else _THREADS // width)
    lift = Lift(cloud.copy.offset + cloud.copy.nbytes, points, width)
    return cloud._replace(copy=cloud.copy._replace(blocks=blocks), lift=lift)
