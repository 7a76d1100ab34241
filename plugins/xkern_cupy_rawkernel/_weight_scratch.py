"""What is wanted of a block of kept weights, and where its arrays lie in scratch."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

from xkern.plugin import Spec
from xkern_cupy_rawkernel import _pair_panels
from xkern_cupy_rawkernel._pair_methods import FEW_VECTORS
from xkern_cupy_rawkernel._pair_problem import Window
from xkern_cupy_rawkernel._pair_specs import PRODUCT, W, X, Y, vector_count
from xkern_cupy_rawkernel._rounding import ceil_div, round_up

# Of `pair_kept_weights.cuh`, and the patches of a block of `pair_weights.cu`.
_PATCH, PATCHES = 32, 2


class Work(NamedTuple):
    """What is wanted of a block."""

    sides: tuple[int, ...]
    """X, Y or both, if their moments are read."""
    per_feature: bool
    totals: bool
    """Whether R or Q is read."""
    both_ways: bool = False
    """Whether each pair also stands for the one in the other order, whose W is elsewhere."""
    diagonal: bool = False
    """Whether those other pairs are in this block too, which then serves only X."""

    @property
    def multiplied(self) -> tuple[int, ...]:
        """The sides that need a product with the weights."""
        return (self.sides or (X,) * self.per_feature)[: 1 if self.diagonal else 2]


class Scratch:
    """Offsets in bytes, or -1 for an array that is not needed; and the counts that shape them."""

    def __init__(self, spec: Spec, work: Work) -> None:
        g, n, m, d = (spec.sizes[axis] for axis in "gijk")
        t, multiplies = vector_count(spec), len(spec.results) > PRODUCT
        self.centres = bool(work.multiplied) and spec.params["form"] != "dot"
        self.many_vectors = spec.operands[W] is None and t > FEW_VECTORS
        # The centred points of both sides, and where each side's start.
        self.points = n if work.diagonal else n + m
        self.first = 0, self.points - m
        # For each side, the parts of a point's sum of weights, and the patches.
        self.parts = ceil_div(m, PATCHES * _PATCH), ceil_div(n, _PATCH)
        self.patches = ceil_div(n, _PATCH), 0 if work.diagonal else ceil_div(m, _PATCH)
        self.end = 0

        specs = spec, dataclasses.replace(spec, working="float64")
        self.layouts = [_pair_panels.layout_of(z, Window(g, n, m)) for z in specs]
        narrow, wide = (_pair_panels.panel_bytes(z, Window(g, n, m)) for z in specs)
        self.scores, self.w = self._take(narrow), self._take(narrow * self.many_vectors)
        self.far = self._take(wide * bool(work.multiplied))
        self.values = self._take(wide * multiplies)
        self.terms = self._take(8 * g * n * self.parts[X])
        doubles = 8 * g * self.centres
        self.frames, self.norms = self._take(doubles * 2 * d), self._take(doubles * self.points)
        centred = self._take(doubles * self.points * d)
        self.centred = [centred + 8 * first * d for first in self.first]
        self.sums = [self._take(doubles * x * z) for x, z in zip((n, m), self.parts, strict=True)]
        self.flags = self._take(g * self.centres * self.parts[Y] * PATCHES * self.parts[X])
        self.squares = self._take(doubles * work.per_feature * sum(self.patches) * d)
        sizes = [(n, m)[side] * d for side in work.multiplied]
        self.product = self._take(8 * g * max([m * t * multiplies, *sizes]))

    def _take(self, nbytes: int) -> int:
        start, self.end = self.end, round_up(self.end + nbytes, 256)
        return start if nbytes else -1
