"""The record that describes a pair primitive to its kernels, and a worker's memory.

An *item* is a tile of the rows of X against a segment of the rows of Y. The tile is packed once,
as *panels* of `pitch` points that lie along the lanes of vectors. Y streams past in *blocks* of up
to `BLOCK` points, whose coordinates are broadcast. For each panel and block, three stages fill and
consume buffers that stay in the first-level cache:

    scores     s for each pair
    profile    φ or φ′ of it
    consumer   sums over the block, or a copy on its way to the result

Stages are compiled apart and called by address, so their variants add up and do not multiply.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from numba.core import types

from xkern_numba_cpu._simd import pointer
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import traced

BLOCK = 64
BLOCKS_PER_FLUSH = 16
"""Sums take `BLOCK` terms in registers, this many blocks in `partial`, and the rest compensated."""

X, Y, SIGMA, GAMMA, BETA, C, D, V, G, W, RESULT, SECOND_RESULT, THIRD_RESULT = range(13)
FOURTH_RESULT, ARRAYS = 13, 14
MATRIX, MATMUL, LOG, NORMAL, MOMENT, GRADIENT = range(6)
DIFFERENCES, EXPANSION, DOT = range(3)
STAGES = 5
DENSE = -1
UNPACKED, WANTED, PACKED = range(3)

BUFFERS = (
    "state",  # the fields of `STATE`
    "flags",  # for each point of the block, a bit for each lane whose pair was repaired
    "skipping",  # for each panel, whether it has given up the expansion until the next flush
    "numbers",  # gamma and beta
    "inverse",  # 1 / sigma
    "centre",
    "staging",
    "x_rows",
    "x_panels",
    "x_centred",
    "x_norms",  # `_pair_scores` defines these, and the limits and the slack
    "x_limits",
    "d_offsets",
    "g_panels",
    "w_panels",
    "y_rows",
    "y_centred",  # negated, and followed by a column of ones
    "y_norms",  # two for each point, one for each turn of `_pair_winograd`
    "y_slack",  # and at `BLOCK`, the least
    "c_offsets",
    "v_rows",
    "scores",
    "values",
    "weights",
    "y_strips",  # `_pair_columns` describes these five
    "y_expanded",
    "y_direct",
    "y_products",
    "squares",
    "finished",  # a block's rows of the matrix, or all that a normal product keeps
    "partial",
    "total",
    "error",
    "tops",  # the power of two that the log form's sums are relative to
)
INTEGER_BUFFERS = BUFFERS[:3]
STATE = (
    "problem",
    "direct_rows",  # those of the tile that a stage writes to the matrix
    "first_row",
    "row_count",
    "first_point",
    "count",
    "originals",  # whether the expansion has packed the original coordinates too, or wants to
    "moderate",  # whether every sigma is so near 1 that scaling can wait until after a sum
    "uniform",  # whether, moreover, they are equal
    "bounded",  # whether no s of the panel and the block is huge, so no difference is infinite
    "repaired",  # the lanes with repaired pairs, or `DENSE` if all pairs took differences
)

_SIZES = (
    "kind",
    "method",
    "symmetric",
    "degree",
    "paired",  # the features that the expansion takes in fours, two of them paired; or 0
    "squared",  # whether it is a second moment, which always takes differences
    "sharp",  # whether the profile can tell a tiny or huge s from 0 or infinity
    "y_in_place",  # whether dot products read Y where it lies
    "i",
    "j",
    "k",
    "t",  # 0 where there is no V
    "merging",
    "items",
    "bands",
    "items_per_task",
    "tiles",
    "rows",  # the most in a tile, a multiple of `pitch`
    "pitch",
    "block",  # the most points in one
    "group",  # the points from one flush to the next
    "segments",
    "segment",  # its length
    "k_pitch",
    "t_pitch",
    "outputs",  # the sums kept for each row
    "column_outputs",  # and for each point of Y, in a gradient
    "worker_bytes",
    "stored_at",  # where in scratch the sums of segments or bands wait
    "carried_at",  # and those of rows, between steps
)

Call = Parameters(
    addresses=(int, ARRAYS + 1),  # the operands and results, then zeros
    scratch=int,
    step=(int, 3),  # the part of the work that this run does; each task says how
    matrices=(int, (ARRAYS, 5)),  # as `matrix_of` reads them; the lines are points
    stages=(int, STAGES),
    buffers=(int, len(BUFFERS)),  # offsets in bytes
    s0=float,
    **dict.fromkeys(_SIZES, int),
)


class Area:
    """For traced code: the record's sizes, and pointers to one worker's `BUFFERS`, by name."""

    def __init__(self, p: Any, address: Any, dtype: Any) -> None:
        self.p, self.address, self.dtype = p, address, dtype
        # Read now, as the compiler cannot know that later stores leave the record alone.
        self._fields = {name: getattr(p, name) for name in _SIZES}
        for at, name in enumerate(BUFFERS):
            kind = types.int64 if name in INTEGER_BUFFERS else dtype
            self._fields[name] = pointer(address + p.buffers[at], kind)

    def __getattr__(self, name: str) -> Any:
        return self.state[STATE.index(name)] if name in STATE else self._fields[name]

    def set(self, **state: Any) -> None:
        for name, value in state.items():
            self.state[STATE.index(name)] = value


def stage(body: Callable[..., None], dtype: Any, *constants: Any) -> Task:
    """Compile the traced `body(area, first, *constants)`; `first` is the panel's first row."""

    @traced
    def traced_stage(p: Any, address: Any, first: Any, like: Any) -> None:
        body(Area(p, address, like), first, *constants)

    @task(Call)
    def pair_stage(p: Any, address: int, first: int) -> None:
        traced_stage(p, address, first, dtype)

    return pair_stage
