"""The plain kernels of a problem's costs, and the jobs that build and apply them.

A solver asks for one job at a time, and is resumed when it is done. A grid has a kernel for each
axis, and its jobs have as many steps: each sums over the first axis and leaves the result last.

Workspaces that all need the same kernel keep it in common. Those that ask for it claim pieces to
build until none are left, and then wait for the pieces in progress.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, ClassVar, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import row
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import (
    BUNDLE,
    VECTOR_BYTES,
    address_of,
    any_lane,
    lanes,
    load,
    maximum,
    minimum,
    pointer,
    reduce_max,
    reduce_min,
    select,
    splat,
    vectors,
)
from xkern_numba_cpu._sinkhorn import blocks, panels
from xkern_numba_cpu._sinkhorn.blocks import Blocks
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT, Header
from xkern_numba_cpu._sinkhorn.panels import BUILD_COLUMNS, CHUNK_VECTORS, Factor, Lines
from xkern_numba_cpu._sinkhorn.turns import share
from xkern_numba_cpu._tasks import atomic_add, atomic_load
from xkern_numba_cpu._trace import Variable, cast, either, outlined, span, when

MAX_COSTS = 5
_COST_WORDS, _TABLE_HEAD = 16, 6
TABLE_WORDS = _TABLE_HEAD + MAX_COSTS * _COST_WORDS
_JOB_BYTES, _STATE_BYTES = 128, 32
HEAD_BYTES = round_up(_JOB_BYTES + MAX_COSTS * _STATE_BYTES, 128)
"""What a workspace needs if its kernel is kept in common."""
_IDLE, _BUILDING, _APPLYING = range(3)
# The words before a common kernel. `_SIDES` is 0 until it is built, and 1 if it is symmetric.
_CLAIMED, _FINISHED, _SIDES = range(3)
_ENTRIES_PER_PIECE = 1 << 13
# The bytes of a grid up to which its lines are read where they lie.
_CACHED = 16 << 10


class Matrix(NamedTuple):
    """One cost in memory."""

    slot: int
    """Its place among the call's addresses."""
    offset: int
    """In bytes from there, as is `batch_stride`."""
    batch_stride: int
    code: int
    strides: Sequence[int]
    lengths: Sequence[int]


class Layout(NamedTuple):
    table: list[int]
    """What `Operator` reads, and a record holds as `operator`."""
    size: int
    """The bytes that it takes at the start of a workspace, or else in common."""
    spare_bytes: int


def lay_out(
    matrices: Sequence[Matrix], itemsize: int, grid: bool, logarithms: bool, common: bool = False
) -> Layout:
    """With `grid` the matrices are the axes of one cost. `logarithms` need twice the room.

    `common` is for a single array without logarithms.
    """
    size, at = VECTOR_BYTES // itemsize, HEAD_BYTES
    points = math.prod(matrix.lengths[0] for matrix in matrices) if grid else 0
    pieces = 1 + math.prod(matrices[0].lengths) // _ENTRIES_PER_PIECE if common else 0
    table = [len(matrices), points, pieces, -1, -1, 0]
    for matrix in matrices:
        table += [*matrix[:4], *matrix.strides, *matrix.lengths]
        area = math.prod(round_up(length, size) for length in matrix.lengths) * itemsize
        for length in matrix.lengths:
            ranges_at = at + round_up(area, 128) * (1 + logarithms)
            table += [at, at + round_up(area, 128) * logarithms, ranges_at, 0]
            at = ranges_at + round_up(16 * (length // size + 1), 128)
    longest = max(sum(round_up(x, size) for x in matrix.lengths) for matrix in matrices)
    spare = max(BUILD_COLUMNS, CHUNK_VECTORS * size * longest * (grid or logarithms)) * itemsize
    return Layout(table + [0] * (TABLE_WORDS - len(table)), at, round_up(spare, 128))


def lay_out_blocks(matrix: Matrix, itemsize: int, side: int, lifted: bool) -> Layout:
    """One kernel in `blocks` along that side, for one problem at a time and without logarithms."""
    width, short = BUNDLE * VECTOR_BYTES // itemsize, matrix.lengths[1 - side]
    long = round_up(matrix.lengths[side], width)
    lifts_at = HEAD_BYTES + round_up(long * short * itemsize, 128)
    ranges_at = lifts_at + round_up(long * itemsize, 128) * lifted
    table = [1, 0, 0, side, side if lifted else -1, 0]
    table += [*matrix[:4], *matrix.strides, *matrix.lengths, HEAD_BYTES, lifts_at, ranges_at]
    size = ranges_at + round_up(16 * long // width, 128)
    spare = BUILD_COLUMNS * (short if lifted else 1) * itemsize
    return Layout(table + [0] * (TABLE_WORDS - len(table)), size, spare)


def lay_out_cloud(bounds: Matrix, side: int, lifts: Sequence[int], words: Sequence[int]) -> Layout:
    """For a cloud, whose jobs the planner has others do. Its least and greatest cost stand in for
    the matrix, and that side's points are its rows. `lifts` are the bytes of the columns' and the
    rows', and `words` are those of `Operator.words(1)`."""
    sizes = (round_up(x + VECTOR_BYTES, 128) for x in lifts)
    *places, size = itertools.accumulate(sizes, initial=HEAD_BYTES)
    table = [1, 0, 0, side, side, 1, *bounds[:4], *bounds.strides, *bounds.lengths, *places]
    table += [0] * (_TABLE_HEAD + _COST_WORDS - len(table)) + [*words]
    return Layout(table + [0] * (TABLE_WORDS - len(table)), size, 0)


class _Job(Header):
    numbers: ClassVar = {
        **dict.fromkeys(("kind", "step", "cost", "side", "rows", "stride", "lone"), INT),
        **dict.fromkeys(("kernels_at", "symmetric", "version"), INT),
        "eps": FLOAT,
    }
    arrays: ClassVar = dict.fromkeys(("source", "target", "between"))


def read_job(workspace: int) -> SimpleNamespace | None:
    """For Python: the product that a workspace waits for, or None if it waits for a kernel."""
    job = _Job.read(workspace)
    return job if job.kind == _APPLYING else None


class _Cost(Header):
    numbers: ClassVar = {"least": FLOAT, "greatest": FLOAT, "start": INT}


class Operator:
    """A view of the start of a workspace."""

    def __init__(self, address: Any, table: Any, dtype: Any) -> None:
        self.address, self.table, self.dtype = address, table, dtype
        self.job = _Job(address, dtype)

    def cost(self, at: Any) -> _Cost:
        return _Cost(self.address + _JOB_BYTES + at * _STATE_BYTES, self.dtype)

    def words(self, at: Any) -> Any:
        return self.table + (_TABLE_HEAD + at * _COST_WORDS)

    def factor(self, at: Any, side: Any) -> Factor:
        """The one whose outputs are that side of the cost."""
        words = self.words(at)
        entries, exponents, ranges = (
            self.job.kernels_at + words[8 + 4 * side + k] for k in range(3)
        )
        arrays = pointer(entries, self.dtype), pointer(exponents, self.dtype), pointer(ranges, INT)
        return Factor(words[6 + side], words[7 - side], *arrays)

    @property
    def long_side(self) -> Any:
        """The side along which the kernel lies in blocks, or −1 if it lies in panels."""
        return self.table[3]

    def blocks(self) -> Blocks:
        words, side = self.words(0), self.long_side
        entries, lifts, ranges = (self.address + words[8 + k] for k in range(3))
        arrays = pointer(entries, self.dtype), pointer(lifts, self.dtype), pointer(ranges, INT)
        return Blocks(words[6 + side], words[7 - side], *arrays, self.is_lifted)

    @property
    def is_lifted(self) -> Any:
        return self.table[4] >= 0

    def has_lifts(self, side: Any) -> Any:
        """Whether the points of that side have lifts."""
        return (self.table[4] == side) | self.is_cloud

    def lift_array(self, side: Any) -> Any:
        place = self.words(0)[8 + cast(self.table[4] == side, INT)]
        return pointer(self.address + place, self.dtype)

    def lifts(self, side: Any) -> Callable[[Any], Any]:
        """What loads a vector of that side's lifts, or else of zeros."""
        has, start = self.has_lifts(side), self.lift_array(side)

        def lift(at: Any) -> Any:
            found = Variable(splat(0, self.dtype))
            with when(has):
                found.value = load(start, at)
            return found.value

        return lift

    @property
    def is_grid(self) -> Any:
        return self.table[1] > 0

    @property
    def is_cloud(self) -> Any:
        return self.table[5] != 0

    @property
    def has_matrix(self) -> Any:
        """Whether each cost can be read where it lies."""
        return ~(self.is_grid | self.is_cloud)

    @property
    def pieces(self) -> Any:
        """Those in which a common kernel is built, or 0 if the kernels are the workspace's own."""
        return self.table[2]

    def begin(
        self, addresses: Any, problem: Any, is_first: Any, spare: Any, common: Any = 0
    ) -> None:
        """Turn to that problem's costs. The kernels are kept if they are the last problem's."""
        same, self.job.kind = Variable(~is_first), _IDLE
        for at in span(0, self.table[0]):
            words, cost = self.words(at), self.cost(at)
            start = addresses[words[0]] + words[1] + problem * words[2]
            same.value &= start == cost.start
            cost.start = start
        with when(~same.value):
            self.job.eps, self.job.symmetric = math.nan, 0
            self.job.kernels_at = select(self.pieces > 0, cast(common, INT), self.address)
            for at in span(0, self.table[0]):
                words, cost = self.words(at), self.cost(at)
                bounds = pointer(cost.address, FLOAT)
                find_range(cost.start, words[3], words + 4, words + 6, spare, bounds)

    def bounds(self) -> tuple[Any, Any]:
        """The least and greatest finite entry of the first cost; NaN if one is NaN or −inf."""
        greatest = Variable(self.cost(0).greatest)
        for at in span(1, select(self.is_grid, self.table[0], 0)):
            greatest.value += self.cost(at).greatest
        return self.cost(0).least, greatest.value

    def ask_to_build(self, eps: Any) -> None:
        """Asks for nothing if the kernels are at hand."""
        with when(self.job.eps != eps):
            self.job.kind, self.job.eps = _BUILDING, eps

    def outdate(self) -> None:
        """A cloud's columns have new lifts, which serve only the present problem."""
        self.job.version, self.job.eps = self.job.version + 1, math.nan

    def ask_to_apply(self, side: Any, arrays: Any, rows: Any, stride: Any, lone: Any) -> None:
        """Sum `rows` arrays into that side: 0 or 1 of the first cost, or 2 for the second cost's
        rows. `arrays` are the first source and target, and room of their size for a grid."""
        job, side = self.job, cast(side, INT)
        job.kind, job.step, job.cost, job.side = _APPLYING, 0, side >> 1, side & 1
        job.source, job.target, job.between = map(address_of, arrays)
        job.rows, job.stride, job.lone = rows, stride, lone

    @property
    def is_asked(self) -> Any:
        return self.job.kind != _IDLE

    @property
    def is_building(self) -> Any:
        return self.job.kind == _BUILDING

    def work(self, part: Any, parts: Any, spare: Any, logarithms: bool) -> None:
        """That part of the job's next step."""
        arguments = self.address, self.table, part, parts, spare
        if logarithms:
            _work(*arguments, logarithms=True)
            return
        with either(self.long_side < 0) as (in_panels, in_blocks):
            with in_panels:
                _work(*arguments, logarithms=False)
            with in_blocks:
                self._work_on_blocks(part, parts, spare)

    def _work_on_blocks(self, part: Any, parts: Any, spare: Any) -> None:
        job, kernel, side, words = self.job, self.blocks(), self.long_side, self.words(0)
        with either(job.kind == _BUILDING) as (building, applying):
            with building:
                source = self.cost(0).start, words[3], words[4 + side], words[5 - side]
                shift = cast(self.cost(0).least, self.dtype), cast(1 / job.eps, self.dtype)
                blocks.build(kernel, source, shift, part, parts, spare)
            with applying, either(job.side == side) as (long, short):
                with long:
                    blocks.sum_into_long(kernel, (job.source,), (job.target,), part, parts)
                with short:
                    blocks.sum_into_short(kernel, (job.source,), (job.target,), part, parts)

    def resume(self, advance: Callable[[], None]) -> Any:
        """Take the job's step to be done, and call `advance` if it was the last one. Returns
        whether there is then a step to work on."""
        job = self.job
        job.step += 1
        done = Variable((job.kind != _APPLYING) | ~self.is_grid | (job.step >= self.table[0]))
        with when(job.kind == _BUILDING, likely=False), either(self.pieces > 0) as (common, own):
            with common:
                sides = atomic_load(pointer(job.kernels_at, INT), _SIDES)
                done.value, job.symmetric = sides > 0, sides == 1
            with own:
                for at in span(0, select(self.long_side < 0, 2 * self.table[0], 0)):
                    panels.trim(self.factor(at >> 1, at & 1))
        with when(done.value):
            job.kind = _IDLE
            advance()
        return self.is_asked


def _inner_side(strides: Any, lengths: Any) -> Any:
    """The side along which a cost is best read."""
    near = (abs(strides[1]) <= abs(strides[0])) & (lengths[1] > 1)
    return cast(near | (lengths[0] == 1), INT)


@outlined
def find_range(origin: Any, code: Any, strides: Any, lengths: Any, spare: Any, bounds: Any) -> None:
    """Write a cost's least and greatest finite entry, or zeros; NaN if one is NaN or −inf."""
    inner = _inner_side(strides, lengths)
    step, stride, length, lines = (x[at] for x in (strides, lengths) for at in (inner, 1 - inner))
    joined = stride == step * length
    length, lines = select(joined, length * lines, length), select(joined, 1, lines)
    low, high = Variable(splat(math.inf, spare)), Variable(splat(-math.inf, spare))
    bad = Variable(low.value == 0)
    for line in span(0, lines):
        for start in span(0, length, BUILD_COLUMNS):
            size = minimum(length - start, BUILD_COLUMNS)
            costs = row(origin, code, line * stride + start * step, step, size, spare)
            for at, count in vectors(size, spare):
                x = load(costs, at, count, math.inf)
                low.value = minimum(x, low.value)
                high.value = maximum(select(x < math.inf, x, -math.inf), high.value)
                bad.value |= ~(x > -math.inf)
    bounds[0], bounds[1] = (
        select(any_lane(bad.value), math.nan, select(abs(x) < math.inf, x, 0))
        for x in (reduce_min(low.value), reduce_max(high.value))
    )


def _build(operator: Operator, part: Any, parts: Any, spare: Any) -> None:
    for at in span(0, operator.table[0]):
        words, cost = operator.words(at), operator.cost(at)
        inner = _inner_side(words + 4, words + 6)
        along, across = operator.factor(at, inner), operator.factor(at, 1 - inner)
        source = cost.start, words[3], words[4 + inner], words[5 - inner]
        shift = cast(cost.least, operator.dtype), cast(1 / operator.job.eps, operator.dtype)
        panels.build(along, across, source, shift, *share(across.panels(), part, parts), spare)


def _claim_and_build(operator: Operator, part: Any, parts: Any, spare: Any) -> None:
    """That part of a workspace's own kernels, or the next piece of a common one."""
    words, pieces = pointer(operator.job.kernels_at, INT), operator.pieces
    piece, count = Variable(part), select(pieces > 0, pieces, parts)
    with when(pieces > 0):
        piece.value = atomic_load(words, _CLAIMED)
        with when(piece.value < pieces):
            piece.value = atomic_add(words, _CLAIMED, 1)
    with when(piece.value < count):
        _build(operator, piece.value, count, spare)
        with when(pieces > 0), when(atomic_add(words, _FINISHED, 1) == pieces - 1):
            # One factor for both sides takes half as much of each core's cache.
            zero = cast(0, INT)
            same = panels.are_equal(operator.factor(zero, zero), operator.factor(zero, zero + 1))
            sides = 2 - cast(same, INT)
            for side in span(0, sides):
                panels.trim(operator.factor(zero, side))
            atomic_add(words, _SIDES, sides)


@outlined
def _work(address: Any, table: Any, part: Any, parts: Any, spare: Any, *, logarithms: bool) -> None:
    operator = Operator(address, table, spare.type.dtype)
    job, one, chunk = operator.job, cast(1, INT), CHUNK_VECTORS * lanes(spare)

    def multiply(factor: Factor, lines: Lines, target: Lines, *rest: Any) -> None:
        if logarithms:
            panels.log_multiply(factor, lines, target, *rest, spare)
        else:
            panels.multiply(factor, lines, target, *rest)

    def dense() -> None:
        factor = operator.factor(job.cost, select(job.symmetric != 0, 0, job.side))
        first, stop = share(factor.panels(), part, parts)
        size = chunk if logarithms else job.rows
        for at in span(0, select(first < stop, job.rows, 0), size):
            count = minimum(job.rows - at, size)
            ends = (
                Lines(x + at * job.stride, job.stride, one, count) for x in (job.source, job.target)
            )
            multiply(factor, *ends, first, stop, job.lone != 0)

    def grid() -> None:
        factor, last = operator.factor(job.step, one), ((table[0] - job.step) & 1) == 1
        source = select(job.step == 0, job.source, select(last, job.between, job.target))
        target, length = select(last, job.target, job.between), factor.inputs
        count = table[1] // length
        first, stop = share((count + (chunk - 1)) // chunk, part, parts)
        for offset in span(0, job.rows * job.stride, job.stride):
            for at in span(first * chunk, stop * chunk, chunk):
                lines = Lines(source + (offset + at), one, count, minimum(count - at, chunk))
                if not logarithms:
                    start, step = Variable(lines.start), Variable(count)
                    with when(table[1] > _CACHED * lanes(spare) // VECTOR_BYTES):
                        start.value, _, step.value, _ = panels.pack(lines, length, spare)
                    lines = lines._replace(start=start.value, step=step.value)
                ends = lines, Lines(target + (offset + at * length), length, one, lines.count)
                multiply(factor, *ends, one - 1, factor.panels(), cast(False, types.boolean))

    with either(job.kind == _BUILDING) as (building, applying):
        with building:
            _claim_and_build(operator, part, parts, spare)
        with applying, either(operator.is_grid) as (separable, plain):
            with separable:
                grid()
            with plain:
                dense()
