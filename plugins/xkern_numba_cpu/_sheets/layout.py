"""Cuts a call into sheets, and places their buffers. Threads have no part in it."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from xkern.plugin import ITEMSIZE, FrozenMap, Layout, Spec
from xkern_numba_cpu._pair_blocks import RUN, VECTORS
from xkern_numba_cpu._pair_call import (
    BLOCKS_PER_FLUSH,
    FOURTH_RESULT,
    RESULT,
    SECOND_RESULT,
    THIRD_RESULT,
    G,
    V,
    X,
    Y,
)
from xkern_numba_cpu._pair_given import raw_params
from xkern_numba_cpu._pair_items import even
from xkern_numba_cpu._pair_problem import odd_lines
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._sheets import call
from xkern_numba_cpu._sheets.call import GROUP, ROWS, TERMS, WORD
from xkern_numba_cpu._simd import VECTOR_BYTES

TILE = 192
"""The most points of an item that multiplies."""
_RANGE_BYTES, _LINE = 1024, 64
_WIDE = 16
"""So many SIMD vectors in a row of G repay packing it."""
_LONGEST = BLOCKS_PER_FLUSH * RUN
"""The most points on a side of a sheet, whose runs are added plainly."""
_BATCH_BYTES = 2 << 20
"""Of the weights and points of the problems that are taken together."""


class Shape(NamedTuple):
    """What sets a sheet's jobs apart from another's."""

    problems: int
    counts: tuple[int, int]
    opening: bool
    """Whether it is its problems' first."""
    diagonal: bool
    """Whether it is its own mirror image, and so holds each pair twice."""

    @property
    def sides(self) -> range:
        return range(1 if self.diagonal else 2)

    @property
    def share(self) -> float:
        """Of a pair in Q."""
        return 0.5 if self.diagonal else 1.0


@dataclass(frozen=True)
class Sheets:
    """A call, cut into sheets with at most `most` squared pairs."""

    spec: Spec
    most: int
    given: Layout | None = None
    """That of s, if the call has it as an operand. It is not among the spec's."""
    scaled: bool = False
    """Whether the moments are multiplied by 2 / sigma, or by gamma."""

    @functools.cached_property
    def wholes(self) -> tuple[int, int]:
        return self.spec.sizes["i"], self.spec.sizes["j"]

    @functools.cached_property
    def counts(self) -> tuple[int, ...]:
        longest = min(self.most**2 // min(*self.wholes, self.most), _LONGEST)
        return tuple(min(even(n, longest, 16), n) for n in self.wholes)

    @property
    def itemsize(self) -> int:
        return ITEMSIZE[self.spec.working]

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def k(self) -> int:
        return self.spec.sizes["k"]

    @property
    def t(self) -> int:
        return self.spec.sizes["t"] if self.spec.operands[V] else 0

    @property
    def mirrored(self) -> bool:
        """Whether only sheets with j ≤ i are taken, with `W + Wᵀ`. Both sides go to one result."""
        return bool(self.spec.hints.get("same_points"))

    @property
    def multiplies(self) -> bool:
        return len(self.spec.results) == 4

    @property
    def wide(self) -> bool:
        """Whether `KᵀG` has so many columns that vectors run along them."""
        return self.t >= _WIDE * self.lanes

    @property
    def dot(self) -> bool:
        return bool(self.spec.params["form"] == "dot")

    @property
    def read(self) -> tuple[bool, ...]:
        """Whether each side's moment is read, and Q."""
        return tuple(at not in self.spec.hints.get("unread", ()) for at in range(3))

    @property
    def per_feature(self) -> bool:
        return self.read[2] and self.spec.params["per_feature"] and not self.dot

    @property
    def centred(self) -> bool:
        return not self.dot and (any(self.read[:2]) or self.per_feature)

    @property
    def run(self) -> int:
        """The bound grows as √d, and so has room for the rounding of longer runs."""
        return RUN * min(max(math.isqrt(self.k) // 8, 1), 4)

    @property
    def across(self) -> int:
        """The columns of an item of `WEIGH`."""
        return call.VECTORS_ACROSS * self.lanes

    @property
    def outer(self) -> int:
        """The side whose sums are finished before the next of its points are taken."""
        return int(self.wholes[1] > self.wholes[0])

    @property
    def line_pitch(self) -> int:
        return self.pitch(max(self.counts))

    def pitch(self, length: int) -> int:
        return odd_lines(length, self.itemsize)

    @functools.cached_property
    def sums(self) -> dict[int, dict[str, Any]]:
        """For each result that is computed, the fields that say what it is a sum of."""

        def of(side: int, length: int) -> dict[str, Any]:
            whole = self.mirrored or side != self.outer
            return {"side": side, "length": length, "summed": (side, 1 - side), "kept_whole": whole}

        totals = {"side": 0, "length": self.k if self.per_feature else 1, "summed": (1, 1)}
        wanted = {
            RESULT: self.read[0] and of(0, self.k),
            SECOND_RESULT: self.read[1] and not self.mirrored and of(1, self.k),
            THIRD_RESULT: self.read[2] and {**totals, "kept_whole": False},
            FOURTH_RESULT: self.multiplies and of(1, self.t),
        }
        return {which: fields for which, fields in wanted.items() if fields}

    def _kept_elements(self, fields: dict[str, Any]) -> int:
        sides = zip(fields["summed"], self.counts, self.wholes, strict=True)
        if not any(summed and count < whole for summed, count, whole in sides):
            return 0
        points = (self.wholes if fields["kept_whole"] else self.counts)[fields["side"]]
        return 2 * round_up(fields["length"], self.lanes) * (1 if all(fields["summed"]) else points)

    @functools.cached_property
    def copied(self) -> dict[int, tuple[int, int]]:
        """The side and the length of each operand that is multiplied, and not where it lies."""
        points = any(self.read[:2]) or self.per_feature
        wanted = {X: (0, self.k), Y: (1, self.k)} if points else {}
        if self.multiplies:
            wanted[G] = 0, self.t

        def stays(which: int, length: int) -> bool:
            layout = self.spec.operands[which]
            whole = length % self.lanes == 0 or (which == G and not self.wide)
            assert layout
            adjoins = layout.strides[2] == 1 or length == 1
            return layout.dtype == self.spec.working and adjoins and whole

        return {which: x for which, x in wanted.items() if not stays(which, x[1])}

    @functools.cached_property
    def offsets(self) -> dict[Any, int]:
        """Of a problem's buffers, its operands' copies and its results' sums; and the "end"."""
        (rows, columns), line = self.counts, self.line_pitch
        area, ranges = rows * self.pitch(columns), ceil_div(columns, self.across)
        tiles, word, features = ceil_div(rows, ROWS), 8 // self.itemsize, self.pitch(self.k)
        groups = ceil_div(rows, GROUP) + ceil_div(columns, GROUP)
        expanded = {
            "any_near": word,
            **dict.fromkeys(("centre", "inverse"), features),
            **dict.fromkeys(("limits", "limits_y"), line),
            "near_bits": ceil_div(columns, WORD) * line * word,
            "near_bits_y": tiles * line * word,
            "masses": ranges * line,
            "masses_y": tiles * line,
        }
        lengths: dict[Any, int] = {
            "weights": area,
            "values": area * self.multiplies,
            "near_weights": area * (self.centred or self.t > 1),
            "squares": groups * features if self.per_feature else tiles * ranges,
            **{name: length * self.centred for name, length in expanded.items()},
            **{at: self.counts[side] * self.pitch(n) for at, (side, n) in self.copied.items()},
            **{at: self._kept_elements(fields) for at, fields in self.sums.items()},
        }
        ends = itertools.accumulate(round_up(n * self.itemsize, _LINE) for n in lengths.values())
        return dict(zip((*lengths, "end"), (0, *ends), strict=True))

    @property
    def widest(self) -> int:
        """The range of any job but `WEIGH` and `MEASURE`."""
        most = _RANGE_BYTES // self.itemsize
        return min(most, round_up(max(self.k, self.t), VECTORS * self.lanes))

    def range_pitch(self, length: int) -> int:
        return self.pitch(round_up(length, VECTORS * self.lanes))

    @functools.cached_property
    def own(self) -> list[int]:
        """The offset of each of a worker's buffers, and their end."""
        across, most = self.range_pitch(min(self.across, self.counts[1])), max(self.counts)
        tile, terms = min(TILE, round_up(most, 2 * GROUP)), min(self.t, TERMS)
        panels = (min(self.run, most) | 1) * round_up(self.widest, VECTORS * self.lanes)
        sums = max(tile * self.range_pitch(self.widest), ROWS * across)
        of_v = (
            across,
            terms * (self.range_pitch(self.widest) + tile),
            min(self.t, self.widest) * tile,
        )
        packed = max(panels, ROWS * across * self.mirrored, *of_v)
        line = max(across, tile, self.widest)
        sizes = (round_up(n * self.itemsize, _LINE) for n in (sums, packed, line, line))
        return [0, *itertools.accumulate(sizes)]

    def together(self, room: float) -> int:
        """The problems of a sheet."""
        each = self.offsets["end"]
        touched = (math.prod(self.counts) + sum(self.counts) * self.k) * self.itemsize
        most = min(_BATCH_BYTES / touched, room / each) if self.counts == self.wholes else 1
        return even(self.spec.sizes["g"], most, 1)

    def walk(self, together: int, few: bool = False) -> Iterator[tuple[Shape, tuple[int, ...]]]:
        """Each sheet and its `first`; or a `few`, among which is one of each shape."""
        wholes, steps = (*self.wholes, self.spec.sizes["g"]), (*self.counts, together)
        starts: list[Sequence[int]] = [range(0, *z) for z in zip(wholes, steps, strict=True)]
        if few:
            starts = [sorted({*z[:2], z[-1]}) for z in starts]
        for g, a, b in itertools.product(starts[2], starts[self.outer], starts[1 - self.outer]):
            i, j, _ = first = (b, a, g) if self.outer else (a, b, g)
            if j <= i or not self.mirrored:
                rows, columns, problems = map(min, steps, map(operator.sub, wholes, first))
                diagonal = self.mirrored and i == j
                yield Shape(problems, (rows, columns), i == j == 0, diagonal), first

    def scores(self, shape: Shape, budget: int | None) -> Spec:
        """The call that writes a sheet's s."""
        spec, (rows, columns), g = self.spec, shape.counts, shape.problems

        def cut(layout: Layout, *lengths: int) -> Layout:
            sizes = *lengths, *layout.shape[len(lengths) :]
            strides = tuple(z * (n > 1) for z, n in zip(layout.strides, sizes, strict=True))
            return Layout(sizes, strides, layout.dtype, ITEMSIZE[layout.dtype])

        lengths = (g, rows), (g, columns), (g,), (g,), (g,)
        operands = (z and cut(z, *n) for z, n in zip(spec.operands, lengths, strict=False))
        strides = self.offsets["end"] // self.itemsize, self.pitch(self.counts[1]), 1
        return dataclasses.replace(
            spec,
            primitive="pair_matrix",
            sizes=FrozenMap(spec.sizes, g=g, i=rows, j=columns),
            operands=(*operands, None, None),
            results=(cut(Layout((), strides, spec.working, 16), g, rows, columns),),
            params=FrozenMap(raw_params(spec), symmetric=shape.diagonal),
            max_memory=budget,
        )
