"""A spec of `exp_dot` as its kernels see it: the structs of `exp_dot.cuh`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from xkern.plugin import ITEMSIZE, Layout, Spec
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

    def struct(self) -> tuple[int, ...]:
        code = DTYPE_CODE[self.layout.dtype] if self.layout else 0
        return code, *self.strides, int(self.packed)


class Side(NamedTuple):
    """The factors `weight · exp(sign · exponent)`."""

    exponent: Operand
    weight: Operand
    sign: int

    def transposed(self) -> Side:
        return Side(self.exponent.transposed(), self.weight.transposed(), self.sign)

    @property
    def rows_are_adjacent(self) -> bool:
        """Whether neighbouring rows lie closer together in memory than neighbouring columns."""
        _, row, column = max(self.exponent.strides, self.weight.strides, key=lambda s: all(s[1:]))
        return row != 0 and (column == 0 or abs(row) < abs(column))

    def struct(self) -> tuple[Any, ...]:
        return self.exponent.struct(), self.weight.struct(), self.sign


@dataclass(frozen=True)
class Problem:
    """`left` is rows by depth, `right` columns by depth, and `outer` rows by columns."""

    groups: int
    rows: int
    columns: int
    depth: int
    left: Side
    right: Side
    outer: Side
    result: Operand
    sign: int
    log: bool
    working: str
    swapped: bool = False

    @classmethod
    def of(cls, spec: Spec) -> Problem:
        operands = [Operand(layout) for layout in spec.operands]
        left, right, outer = map(Side, operands[:3], operands[3:], spec.params["signs"])
        groups, rows, columns, depth = (spec.sizes[axis] for axis in "gijk")
        sides = left, right.transposed(), outer, Operand(spec.results[0])
        form = spec.params["sign"], spec.params["log"], spec.working
        return cls(groups, rows, columns, depth, *sides, *form)

    def transposed(self) -> Problem:
        """The same sums, with rows and columns exchanged."""
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            left=self.right,
            right=self.left,
            outer=self.outer.transposed(),
            result=self.result.transposed(),
            swapped=not self.swapped,
        )

    @property
    def results(self) -> int:
        return self.groups * self.rows * self.columns

    @property
    def result_is_column_major(self) -> bool:
        return Side(self.result, self.result, 1).rows_are_adjacent

    def access(self, *sides: Side) -> str:
        """The strongest `Access` that holds for all these sides."""
        given = [x for side in sides for x in (side.exponent, side.weight) if x.layout]
        native = all(x.packed and x.layout and x.layout.dtype == self.working for x in given)
        if self.depth % 4 or not native:
            return "kAny"
        return "kPacked" if any(side.weight.layout for side in sides) else "kBare"

    def address_order(self) -> Callable[[Sequence[int]], Sequence[int]]:
        """Puts a plan's addresses in the order of the kernels' parameters."""
        return operator.itemgetter(*((1, 0, 2, 4, 3, 5, 6) if self.swapped else range(7)))

    def struct(self) -> tuple[Any, ...]:
        sizes = self.groups, self.rows, self.columns, self.depth
        sides = (x.struct() for x in (self.left, self.right, self.outer, self.result))
        return *sizes, *sides, self.sign, int(self.log)


def power_of_two_above(n: int) -> int:
    """The least power of two that is at least `n`."""
    return 1 << max(n - 1, 0).bit_length()
