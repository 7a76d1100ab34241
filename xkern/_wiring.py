"""Maps the labelled axes of a call onto its primitive's axes, without moving any data.

Labels that are contiguous in every array merge into one axis. A label left over, because the
primitive has no free axis that suits it, becomes a loop around the primitive.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern._call import Call, Label, Labels, Shape
from xkern._contract import Layout
from xkern._dtypes import ITEMSIZE

MAX_ALIGNMENT = 16


class View(NamedTuple):
    """An array as its library lays it out."""

    shape: Shape
    strides: tuple[int, ...]
    """In elements if `direct`, and otherwise in any unit."""
    dtype: str
    alignment: int = MAX_ALIGNMENT
    direct: bool = True
    """Whether its memory holds its values as aligned numbers in native byte order."""

    @classmethod
    def contiguous(cls, shape: Sequence[int], dtype: str) -> View:
        strides = tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))
        return cls(tuple(shape), strides, dtype)

    def distinct_shape(self) -> Shape:
        """The shape with broadcast axes cut to length 1."""
        return tuple(n if s else min(n, 1) for n, s in zip(self.shape, self.strides, strict=True))


class Wired(NamedTuple):
    """An array of a call: its labels, its primitive's axes, and its stride where it varies."""

    view: View
    labels: Labels
    axes: tuple[str, ...]
    strides: dict[Label, int]


class Wiring:
    """Which labels make up each of a primitive's axes, outermost first, and which are looped."""

    def __init__(
        self, call: Call, operands: Sequence[View | None], results: Sequence[View]
    ) -> None:
        primitive = call.primitive
        self.sizes = call.label_sizes(view and view.shape for view in operands)
        self.operands = [
            None if view is None or labels is None else _wired(view, labels, axes)
            for view, labels, axes in zip(
                operands, call.operands, primitive.operand_axes, strict=True
            )
        ]
        self.results = list(map(_wired, results, call.results, primitive.result_axes))
        self._keep_broadcast_labels()
        self._arrays = [array for array in (*self.operands, *self.results) if array]

        long = [label for label, length in self.sizes.items() if length != 1]
        self.groups: dict[str, Labels] = {a: (a,) if a in long else () for a in primitive.roles}
        free = [label for label in long if label not in primitive.roles]
        kept = {label for labels in call.results for label in labels}
        if summed := tuple(label for label in free if label not in kept):
            (axis,) = (a for a, role in primitive.roles.items() if role == "reduced")
            if len(summed) > 1 or self.groups[axis] or not self._fits(summed, axis):
                raise AssertionError(f"{primitive} cannot reduce {summed} in {call}")
            self.groups[axis] = summed
        open_axes = [
            a for a, role in primitive.roles.items() if role == "parallel" and a not in self.sizes
        ]
        # The axis that fewest arrays have comes first, since backends exploit what is shared.
        open_axes.sort(key=lambda axis: sum(axis in axes for axes in primitive.operand_axes))
        open_axes.sort(key=lambda axis: sum(axis in array.axes for array in self._arrays))
        self.loops = self._place(self._merge([x for x in free if x in kept]), open_axes)

    def length(self, labels: Labels) -> int:
        return math.prod(self.sizes[label] for label in labels)

    def layout(self, array: Wired) -> Layout:
        """`array` with its primitive's axes, at any position of the loops."""
        groups = [self.groups[axis] for axis in array.axes]
        itemsize = ITEMSIZE[array.view.dtype]
        steps = [array.strides.get(label, 0) * itemsize for label in self.loops]
        return Layout(
            tuple(map(self.length, groups)),
            tuple(array.strides.get(group[-1], 0) if group else 0 for group in groups),
            array.view.dtype,
            math.gcd(array.view.alignment, *steps),
        )

    def positions(self) -> Iterator[tuple[int, ...]]:
        """Every position of the loops, in C order."""
        return itertools.product(*(range(self.sizes[label]) for label in self.loops))

    def _keep_broadcast_labels(self) -> None:
        """Where every operand repeats along a label, let one count as varying, at stride 0."""
        present = [array for array in self.operands if array]
        for array in present:
            for label, length in zip(array.labels, array.view.shape, strict=True):
                if length != 1 and not any(label in other.strides for other in present):
                    array.strides[label] = 0

    def _fits(self, group: Labels, axis: str) -> bool:
        return all(axis in array.axes for array in self._arrays if group[0] in array.strides)

    def _merge(self, labels: list[Label]) -> list[Labels]:
        groups: list[Labels] = [(label,) for label in labels]
        while pair := next(filter(self._adjacent, itertools.permutations(groups, 2)), None):
            groups = [group for group in groups if group not in pair] + [pair[0] + pair[1]]
        return groups

    def _adjacent(self, pair: tuple[Labels, ...]) -> bool:
        outer, inner = pair[0][-1], pair[1][0]
        return all(
            array.strides.get(outer) == array.strides[inner] * self.sizes[inner]
            if inner in array.strides
            else outer not in array.strides
            for array in self._arrays
        )

    def _place(self, groups: list[Labels], axes: list[str]) -> Labels:
        """Give the longest groups an axis each, by bipartite matching; return the other labels."""

        def place(group: Labels, visited: set[str]) -> bool:
            suitable = [axis for axis in axes if axis not in visited and self._fits(group, axis)]
            for axis in sorted(suitable, key=lambda axis: bool(self.groups[axis])):
                visited.add(axis)
                if not self.groups[axis] or place(self.groups[axis], visited):
                    self.groups[axis] = group
                    return True
            return False

        longest_first = sorted(groups, key=self.length, reverse=True)
        return tuple(x for group in longest_first if not place(group, set()) for x in group)


def _wired(view: View, labels: Labels, axes: tuple[str, ...]) -> Wired:
    triples = zip(labels, view.shape, view.strides, strict=True)
    return Wired(view, labels, axes, {x: stride for x, n, stride in triples if n != 1 and stride})
