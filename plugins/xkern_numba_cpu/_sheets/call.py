"""The record of a job, and the memory that its items see."""

from __future__ import annotations

from typing import Any

from numba.core import types

from xkern_numba_cpu._pair_call import ARRAYS
from xkern_numba_cpu._pair_parts import Points
from xkern_numba_cpu._panels import Matrix, matrix_of
from xkern_numba_cpu._simd import minimum, pointer, select
from xkern_numba_cpu._tasks import Parameters

CENTRE, MEASURE, PAIR, WEIGH, MULTIPLY, PRODUCT, FOLD = range(7)
WORD = 64
"""The points of Y in a word of `near_bits`. One of X holds the rows of an item of `WEIGH`."""
ROWS, VECTORS_ACROSS = 32, 64
"""The size of an item of `WEIGH`."""
GROUP = 24
"""The points that share a line of `squares`."""
TERMS = 64
"""The most columns of V in a run."""

SHARED = (
    "weights",  # s, and then w of the pairs that are not near
    "values",  # φ
    "near_weights",  # `G Vᵀ`, and then w of the pairs that are near
    "any_near",
    "centre",
    "inverse",
    "squares",  # lines that add up to Q
    # These have a part for each side, and the last two a line for each word or item across.
    *("limits", "limits_y"),  # a pair is near unless s exceeds the sum of its two
    *("near_bits", "near_bits_y"),
    *("masses", "masses_y"),  # Σ w
)
OWN = "sums", "packed", "line", "other_line"
"""A worker's buffers."""

_SIZES = (
    "phase",
    "side",
    "operand",  # that `MEASURE` reads, or that `MULTIPLY` multiplies by
    "result",  # or 0
    "points",  # the items cut so many points into tiles, and `length` features into ranges
    "tile",
    "length",
    "range",
    "range_pitch",
    "run",  # the terms that a register takes in a row
    "terms",  # of each sum of `MULTIPLY`, `PRODUCT` or `FOLD`
    "source_at",  # where `FOLD` finds them, or where `MULTIPLY` leaves its squares, if not 0
    "source_pitch",
    "kept_at",  # where the result's sums wait for the next sheet
    "kept_pitch",
    "kept_whole",  # whether all points have a place there, and not only those of the sheet
    "centred",
    "scaled",  # whether the result is multiplied by 2 / sigma, or by gamma
    "dot",
    "degree",
    "mirrored",  # whether a weight is that of a pair and its mirror image
    "multiplies",  # whether φ is kept too
    "scores_step",  # from one problem to the next
    "scores_pitch",
    "profile",  # the address of its task
    "t",
    "k_pitch",
    "pitch",  # of a sheet
    "line_pitch",  # of the buffers that have an element for each point
    "problem_bytes",
    "workers_at",
    "worker_bytes",
    "items",
    "items_per_task",
)

Call = Parameters(
    scratch=int,
    stream=int,
    addresses=(int, ARRAYS + 1),  # this and `matrices` are as in `_pair_call`
    first=(int, 3),  # the sheet's first point on each side, and its first problem
    scores=int,  # the address of s if that is given, or 0
    matrices=(int, (ARRAYS, 5)),
    itemsizes=(int, ARRAYS),
    copies=(int, (ARRAYS, 2)),  # where an operand's copy lies and its pitch, or zeros
    shared=(int, len(SHARED)),  # offsets in bytes
    own=(int, len(OWN)),
    counts=(int, 2),  # the points of the sheet
    wholes=(int, 2),  # and of the problem
    summed=(int, 2),  # whether the result is a sum over that side
    s0=float,
    share=float,  # of the squares of single pairs that this job adds to Q
    cross_share=float,  # of the terms `x̃·ỹ`
    **dict.fromkeys(_SIZES, int),
)
OPTIONAL = *_SIZES, "summed", "share", "cross_share"
"""The fields that are 0 unless a job sets them."""


class Item:
    """For traced code: a tile of points and a range of features, with the record's sizes."""

    def __init__(self, p: Any, index: Any, memory: Any, dtype: Any) -> None:
        self.p, self.dtype = p, dtype
        # Read now, as the compiler cannot know that later stores leave the record alone.
        self._fields = {name: getattr(p, name) for name in _SIZES}
        for at, name in enumerate(OWN):
            self._fields[name] = pointer(memory + p.workers_at + p.own[at], dtype)
        tiles, ranges = (p.points + p.tile - 1) // p.tile, (p.length + p.range - 1) // p.range
        problem, self.number = index // (tiles * ranges), index % (tiles * ranges)
        self.g, self.address = p.first[2] + problem, p.scratch + problem * p.problem_bytes
        self.point, self.start = self.number // ranges * p.tile, self.number % ranges * p.range
        self.count = minimum(p.points - self.point, p.tile)
        self.width = minimum(p.length - self.start, p.range)

    def __getattr__(self, name: str) -> Any:
        return self._fields[name]

    def buffer(self, name: str, side: Any = 0) -> Any:
        """One of the problem's `SHARED` buffers."""
        kind = types.int64 if name in ("any_near", "near_bits") else self.dtype
        return pointer(self.address + self.p.shared[SHARED.index(name) + side], kind)

    def matrix(self, which: Any, line: Any, column: Any) -> Matrix:
        """An operand from this element on."""
        whole = matrix_of(self.p, which, self.g)
        skipped = line * whole.line_stride + column * whole.stride
        return whole._replace(address=whole.address + skipped * self.p.itemsizes[which])

    def rows_of(self, which: Any, side: Any) -> Points:
        """The sheet's points, or its rows of G, in the working type and from the range on."""
        source, at = self.matrix(which, self.p.first[side], 0), self.p.copies[2 * which]
        start = pointer(select(at != 0, self.address + at, source.address), self.dtype)
        step = select(at != 0, self.p.copies[2 * which + 1], source.line_stride)
        return Points(start + self.start, step, 1, self.p.counts[side])
