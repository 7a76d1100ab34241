"""A call of a pair primitive as the kernels see it: its method, and the buffers that it needs."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

from xkern.plugin import ITEMSIZE, Layout, Spec
from xkern_numba_cpu import _pair_call as pair
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import BLOCK, BLOCKS_PER_FLUSH
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import AVX512, SEPARATE_ADDERS, VECTOR_BYTES

_MOST_FEATURES_BY_DIFFERENCES = 10 if AVX512 else 16
# A moment takes each difference again, and a gradient twice more.
_MOST_FOR_MOMENTS = min(_MOST_FEATURES_BY_DIFFERENCES, 14)
_ABSENT = pair.ARRAYS
_LINE = 64
# The ratio of lanes computed that repays transposing a matrix as it is written.
_WASTE = 1.25
# Of bringing a vector of scores into a panel.
_GIVEN_COST = 40
_LONE_PANELS, _FEW_PANELS, _MANY_PANELS = 2, 8, 64
_BLOCK_BYTES = 128 << 10
# Processors with AVX-512 have a larger second-level cache. Blocks fill it within a large budget.
_LARGE_BLOCK_BYTES, _LARGE_BUDGET = 400 << 10, 64 << 20


@dataclass(frozen=True)
class Problem:
    """A matrix or a gradient may have i and j exchanged."""

    kind: int
    method: int
    g: int
    i: int
    j: int
    k: int
    t: int
    matrices: tuple[tuple[int, ...], ...]
    itemsize: int
    block_bytes: int
    row_product: bool = False
    column_product: bool = False
    """Whether a gradient also multiplies K by V, or Kᵀ by G."""

    @property
    def given(self) -> bool:
        """Whether W holds the scores, as `_pair_given` arranges."""
        return self.kind < pair.MOMENT and self.matrices[pair.W][0] != _ABSENT

    @property
    def lanes(self) -> int:
        return VECTOR_BYTES // self.itemsize

    @property
    def pitch(self) -> int:
        return _pitch(self.i, self.lanes)

    @property
    def panels(self) -> int:
        return self.g * ceil_div(self.i, self.pitch)

    @property
    def block(self) -> int:
        """Fewer points, where many features would push them out of the second-level cache."""
        if self.kind >= pair.MOMENT:
            return BLOCK
        unit = 20 if self.paired else 24
        return min(max(self.block_bytes // (unit * self.k * self.itemsize), 1) * unit, BLOCK)

    @property
    def group(self) -> int:
        """A matrix may be cut between any two. With few panels, threads need more such places."""
        if self.kind != pair.MATRIX or self.panels >= _MANY_PANELS:
            return BLOCK * BLOCKS_PER_FLUSH
        blocks = 2 if self.panels <= _LONE_PANELS else 4 if self.panels < _FEW_PANELS else 8
        return blocks * BLOCK // self.block * self.block

    @property
    def y_in_place(self) -> bool:
        _, code, *_, stride = self.matrices[pair.Y]
        native = code == CODES[f"float{8 * self.itemsize}"] and stride == 1
        return self.method == pair.DOT and self.kind < pair.NORMAL and native

    @property
    def outputs(self) -> int:
        if self.kind >= pair.MOMENT:
            return self.k + 2 + self.t * self.row_product
        return 1 if self.kind == pair.LOG else self.t

    @property
    def column_outputs(self) -> int:
        return self.k + self.t * self.column_product

    @property
    def k_pitch(self) -> int:
        # The expansion stores whole vectors, and a column of ones.
        return self.padded(self.k + 1, 0) if self.method == pair.EXPANSION else self.padded(self.k)

    @property
    def paired(self) -> int:
        pairs = SEPARATE_ADDERS and self.method == pair.EXPANSION and self.pitch == 2 * self.lanes
        return self.k & -4 if pairs else 0

    def padded(self, length: int, short: int = 32) -> int:
        """A pitch at which the rows of a block fall into different sets of the cache."""
        return length if length <= short else odd_lines(length, self.itemsize)

    def row_cost(self, points: int) -> int:
        """The cost of one row of X against this many points of Y."""
        per_pair = (
            14 + self.k + self.t + self.k * {pair.MOMENT: 1, pair.GRADIENT: 3}.get(self.kind, 0)
        )
        per_pair += _GIVEN_COST * self.given
        return per_pair * points // self.lanes + 8 * (self.k + self.outputs)

    def centring_cost(self, points: int) -> int:
        """What each tile of the expansion spends on this many points of Y before any pair."""
        contiguous = self.matrices[pair.Y][-1] == 1
        per_vector = (10 if contiguous else 24) * (self.method == pair.EXPANSION)
        return per_vector * points * self.k // self.lanes

    def buffers(self, rows: int) -> list[int]:
        """The offset of each of a worker's buffers, and their end."""
        k, t, k_pitch, block = self.k, self.t, self.k_pitch, min(self.block, self.j)
        moment, matrix = self.kind >= pair.MOMENT, self.kind == pair.MATRIX
        both, normal = self.kind == pair.GRADIENT, self.kind == pair.NORMAL
        columns = round_up(block, 4 * self.lanes if both else 4)
        expansion = self.method == pair.EXPANSION
        dense = (moment and t == 0) or self.given
        lengths = {
            "state": len(pair.STATE),
            "flags": BLOCK,
            "skipping": rows // self.pitch,
            "numbers": 2,
            "staging": self.pitch
            * max(
                k_pitch,
                t * (moment or normal),
                BLOCK * (dense or matrix or self.outputs >= self.lanes),
            ),
            "x_rows": rows * k_pitch * expansion,
            "x_panels": rows * k,
            "x_centred": rows * k * expansion,
            "g_panels": rows * t * (moment or normal),
            "w_panels": rows * block * dense,
            "y_rows": block * k_pitch * (not self.y_in_place),
            "y_centred": block * k_pitch * expansion,
            "v_rows": round_up(block, 4) * self.padded(t),
            "finished": rows * (round_up(self.j, self.lanes) if normal else block * matrix),
            **dict.fromkeys(("inverse", "centre"), k),
            **dict.fromkeys(("x_norms", "x_limits", "d_offsets", "tops"), rows),
            "y_norms": 2 * BLOCK,
            "y_slack": BLOCK + 1,
            "c_offsets": BLOCK,
            **dict.fromkeys(("scores", "values"), columns * self.pitch),
            "weights": columns * self.pitch * moment,
            **dict.fromkeys(("y_strips", "y_expanded", "y_direct"), columns * (k + 1) * both),
            "y_products": columns * t * self.column_product,
            "squares": k * self.lanes * both,
            **dict.fromkeys(("partial", "total", "error"), rows * self.outputs),
        }
        sizes = (
            lengths[name] * (8 if name in pair.INTEGER_BUFFERS else self.itemsize)
            for name in pair.BUFFERS
        )
        return [0, *itertools.accumulate(round_up(size, _LINE) for size in sizes)]


def odd_lines(length: int, itemsize: int) -> int:
    """The elements in the least odd number of cache lines that holds so many."""
    return (ceil_div(length * itemsize, _LINE) | 1) * _LINE // itemsize


def _pitch(rows: int, lanes: int) -> int:
    return lanes * (1 if rows <= (VECTORS - 1) * lanes else VECTORS)


def _vectors_suit_j(spec: Spec, given: bool) -> bool:
    """Vectors run along a matrix's contiguous axis, unless that leaves many lanes empty."""
    i, j, result = spec.sizes["i"], spec.sizes["j"], spec.results[0]
    lanes, (_, i_stride, j_stride) = VECTOR_BYTES // ITEMSIZE[spec.working], result.strides
    if min(i, j) < lanes:
        return j > i
    turns = result.dtype == spec.working and 1 in (i_stride, j_stride)
    if turns and not given and spec.params["form"] != "dot":
        along_i, along_j = (round_up(n, _pitch(n, lanes)) / n for n in (i, j))
        if max(along_i, along_j) > _WASTE * min(along_i, along_j):
            return along_j < along_i
    return abs(j_stride) < abs(i_stride)


def describe(spec: Spec) -> Problem:
    itemsize, params = ITEMSIZE[spec.working], spec.params
    g, i, j, k = (spec.sizes[axis] for axis in "gijk")
    matrices, products = matrices_of(spec), [False, len(spec.results) == 4]
    if spec.primitive == "pair_matrix":
        kind = pair.MATRIX
        if _vectors_suit_j(spec, matrices[pair.W][0] != _ABSENT):
            i, j = j, i
            exchange(matrices, (pair.RESULT, pair.W))
    elif spec.primitive == "pair_normal":
        kind = pair.NORMAL
    elif spec.primitive == "pair_gradient":
        # Only the rows are shared among threads.
        kind = pair.GRADIENT
        if j > i:
            i, j = j, i
            products.reverse()
            exchange(matrices, (pair.W,), (pair.V, pair.G), (pair.RESULT, pair.SECOND_RESULT))
    else:
        kind = pair.MOMENT if "power" in params else pair.LOG if params["log"] else pair.MATMUL
    t = 0 if matrices[pair.V][0] == _ABSENT else spec.sizes["t"]
    if params["form"] == "dot":
        method = pair.DOT
    else:
        again = kind >= pair.MOMENT and params.get("power") != 2
        expand = (
            k > (_MOST_FOR_MOMENTS if again else _MOST_FEATURES_BY_DIFFERENCES) and min(i, j) > 16
        )
        method = pair.EXPANSION if expand else pair.DIFFERENCES
    large = AVX512 and (spec.max_memory is None or spec.max_memory >= _LARGE_BUDGET)
    block_bytes = _LARGE_BLOCK_BYTES if large else _BLOCK_BYTES
    return Problem(kind, method, g, i, j, k, t, tuple(matrices), itemsize, block_bytes, *products)


def matrices_of(spec: Spec) -> list[tuple[int, ...]]:
    """The `matrices` of a record."""
    count = len(spec.operands)
    layouts: dict[int, tuple[int, Layout | None]] = dict(enumerate(enumerate(spec.operands)))
    layouts.update({pair.RESULT + n: (count + n, x) for n, x in enumerate(spec.results)})
    return [_matrix(which, *layouts.get(which, (_ABSENT, None))) for which in range(pair.ARRAYS)]


def exchange(
    matrices: list[tuple[int, ...]], transposed: tuple[int, ...], *sides: tuple[int, int]
) -> None:
    """Let i and j change places."""
    for one, other in ((pair.X, pair.Y), (pair.C, pair.D), *sides):
        matrices[one], matrices[other] = matrices[other], matrices[one]
    for which in transposed:
        *rest, i_stride, j_stride = matrices[which]
        matrices[which] = (*rest, j_stride, i_stride)


def _matrix(which: int, slot: int, layout: Layout | None) -> tuple[int, ...]:
    if layout is None:
        return _ABSENT, 0, 0, 0, 0
    problem_stride, *strides = layout.strides
    strides = [0, *strides] if which == pair.SIGMA else [*strides, 0, 0]
    return slot, CODES[layout.dtype], problem_stride * ITEMSIZE[layout.dtype], *strides[:2]
