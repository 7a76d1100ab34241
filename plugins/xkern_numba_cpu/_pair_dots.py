"""Scores of few points with many features, in vectors that run along the features.

Nothing is transposed, and points are read where they lie unless a copy pays. An *item* is a tile
of the rows of X against a range of the rows of Y, over a segment of the features. A *chunk* of the
tile's features stays in the second-level cache. `GROUP` points of Y at a time meet all of it, a
*run* of their features staying in the first-level cache. Each pair has one vector for a run, whose
lanes are then added to a sum in float64. So only the runs and the segments decide the bits. If X is
one point, a product with a point beyond the last whole group has `GROUP` vectors instead.

It is bound by the multiply-add units, or by memory where X has under about 8 points.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._access import read, read_row, write_row
from xkern_numba_cpu._pair_call import BETA, GAMMA, RESULT, SIGMA, X, Y
from xkern_numba_cpu._pair_items import item_call, item_task
from xkern_numba_cpu._pair_packing import is_moderate
from xkern_numba_cpu._pair_reading import read_rows
from xkern_numba_cpu._panels import matrix_of
from xkern_numba_cpu._simd import (
    AVX512,
    REGISTERS,
    address_of,
    convert,
    fma,
    halves,
    lanes,
    load,
    load_like,
    maximum,
    minimum,
    pinned,
    pointer,
    prefetch,
    reduce_sum,
    select,
    splat,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Task
from xkern_numba_cpu._trace import (
    Variable,
    Vector,
    cast,
    either,
    element,
    outlined,
    span,
    when,
)
from xkern_numba_cpu._transposes import lane_sums

GROUP = 4
STACK_BYTES = 16 << 10
_AHEAD = 3
"""The rows of the next chunk that are prefetched beside one group."""
_SHORT_BYTES = 1024
_SCATTERED = 32
"""The cache lines of a result that are written side by side."""

Call = item_call(
    itemsizes=(int, 2),  # of X and Y
    copied=(int, 2),
    buffers=(int, 4),  # a worker's sums, X, Y and 1 / sigma, as offsets in bytes
    **dict.fromkeys(("symmetric", "sharp", "chunk", "chunk_pitch"), int),
)


def height(dot: bool) -> int:
    """The rows of X whose sums with a group fit the registers."""
    return (3 if REGISTERS == 16 else 5) - (not dot)


@functools.cache
def worker(dtype: Any, dot: bool) -> Task:
    """The task that runs items."""
    return item_task(Call, STACK_BYTES, _run_item, dtype, dot)


def _run_item(p: Any, index: Any, memory: Any, like: Any, dot: bool) -> None:
    _Item(p, index, memory, like, dot).trace()


class _Item:
    """Traces one item. A symmetric matrix is computed where j ≤ i."""

    def __init__(self, p: Any, index: Any, memory: Any, dtype: Any, dot: bool) -> None:
        self.p, self.dtype, self.dot = p, dtype, dot
        segments = select(p.merging != 0, 1, p.segments)
        rest = index // p.tiles // p.ranges
        self.segment, self.g = rest % segments, rest // segments
        self.row, self.point = index % p.tiles * p.rows, index // p.tiles % p.ranges * p.columns
        self.rows, self.triangle = minimum(p.i - self.row, p.rows), p.symmetric != 0
        end = select(self.triangle, self.row + self.rows, p.j)
        self.count, self.pitch = minimum(end - self.point, p.columns), p.sums_pitch
        own, *self.copies, self.inverse = (pointer(memory + p.buffers[n], dtype) for n in range(4))
        line = (self.g * p.segments + self.segment) * p.i + self.row
        stored = pointer(p.scratch + p.stored_at, types.float64) + line * self.pitch + self.point
        self.sums = select(p.segments > 1, stored, pointer(own, types.float64))

    def trace(self) -> None:
        p = self.p
        with when(self.count > 0):
            with either(p.merging != 0) as (merge, compute):
                with merge:
                    self._merge()
                with compute:
                    self._compute()
            with when((p.merging != 0) | (p.segments == 1)):
                self._write()

    def _groups_of_sums(self) -> Iterator[tuple[Any, Any]]:
        """A run-time loop over where they are, and zeros of their shape."""
        for line in span(0, self.rows * self.pitch, self.pitch):
            for j in span(0, self.count, GROUP):
                yield self.sums + line + j, cast(0, Vector(types.float64, GROUP))

    def _compute(self) -> None:
        p = self.p
        for sums, zeros in self._groups_of_sums():
            store(sums, 0, zeros)
        start = self.segment * p.segment
        stop = minimum(start + p.segment, p.k)
        for chunk in span(start, stop, p.chunk):
            length = minimum(stop - chunk, p.chunk)
            factor = None if self.dot else self._invert_sigma(chunk, length)
            x, x_pitch = self._points(X, self.row, self.rows, chunk, length)
            done = self._add_whole_groups(x, chunk, length) if self.dot else 0
            for j in span(done, self.count, GROUP):
                some = minimum(self.count - j, GROUP)
                y, y_pitch = self._points(Y, self.point + j, some, chunk, length)
                skipped = select(self.triangle, maximum(self.point + j - self.row, 0), 0)
                sums = self.sums + skipped * self.pitch + j, self.pitch
                ahead = self._ahead(j, chunk, address_of(y))
                lone = (p.i == 1) & (some < GROUP) & self.dot
                for n in span(0, select(lone, some, 0)) if self.dot else ():
                    self.sums[j + n] += _lone_product(x, y + n * y_pitch, length, p.run)
                for k in span(0, select(lone, 0, length), p.run):
                    tile = x + skipped * x_pitch, x_pitch, self.rows - skipped
                    run = k, minimum(length - k, p.run)
                    add = functools.partial(_add_run, tile, (y, y_pitch, some), run, sums, ahead)
                    if factor is None:
                        add(0, term="product")
                        continue
                    with either(factor != 0) as (uniform, general):
                        with uniform:
                            add(factor, term="square")
                        with general:
                            add(self.inverse + k, term="scaled square")

    def _add_whole_groups(self, x: Any, k: Any, length: Any) -> Any:
        """One row meets the whole groups, if they lie in place. Gives their points.

        The bits are those of `_add_run`, whose preparation and prefetching one row does not repay.
        """
        p = self.p
        count = select((self.rows == 1) & (p.copied[Y] == 0), self.count & -GROUP, 0)
        y, pitch = pointer(self._address(Y, self.point, k), x), matrix_of(p, Y, self.g)[2]

        def add(j: Any, first: Any, some: Any, ahead: Any) -> None:
            points = [pinned(y + (j + n) * pitch + first) for n in range(GROUP)]
            totals = [Variable(splat(0, x)) for _ in points]
            for at, rest in vectors(some, x):
                left = load(x + first, at, rest)
                for point, total in zip(points, totals, strict=True):
                    if ahead is not None:
                        prefetch(point + ahead, at)
                    total.value = fma(left, load(point, at, rest), total.value)
            total = convert(lane_sums([part.value for part in totals]), types.float64)
            store(self.sums, j, load_like(total, self.sums, j) + total)

        short = (length * p.itemsizes[Y] <= _SHORT_BYTES) & (length <= p.run)
        for j in span(0, select(short, count, 0), GROUP):
            add(j, 0, length, 2 * GROUP * pitch)
        # Processors without AVX-512 prefetch long points better by themselves.
        for j in span(0, select(short, 0, count), GROUP):
            for first in span(0, length, p.run):
                add(j, first, minimum(length - first, p.run), 16 * lanes(x) if AVX512 else None)
        return count

    def _address(self, which: int, point: Any, k: Any) -> Any:
        address, _, line_stride, stride = matrix_of(self.p, which, self.g)
        return address + (point * line_stride + k * stride) * self.p.itemsizes[which]

    def _points(self, which: int, first: Any, count: Any, k: Any, length: Any) -> tuple[Any, Any]:
        """A chunk of some points of X or Y, and their pitch."""
        source = matrix_of(self.p, which, self.g)._replace(address=self._address(which, first, k))
        copied, copy, pitch = self.p.copied[which] != 0, self.copies[which], self.p.chunk_pitch
        with when(copied):
            read_rows(source, 0, count, length, copy, pitch)
        start = select(copied, copy, pointer(source.address, copy))
        return start, select(copied, pitch, source.line_stride)

    def _ahead(self, j: Any, chunk: Any, idle: Any) -> Any:
        """What to prefetch in each turn: the next group, rows of the next chunk, and then `idle`.

        The rows come as late as they can, so that they take the least room in the cache.
        """
        table, later = stack(GROUP + _AHEAD + 1, types.int64), (self.count - 1 - j) // GROUP
        for n in range(GROUP):
            table[n] = select(later > 0, self._address(Y, self.point + j + GROUP + n, chunk), idle)
        for n in range(_AHEAD):
            line = later * _AHEAD + n
            coming = self._address(X, self.row + line, chunk + self.p.chunk)
            table[GROUP + n] = select(line < self.rows, coming, idle)
        table[GROUP + _AHEAD] = idle
        return table

    def _invert_sigma(self, k: Any, length: Any) -> Any:
        """The factor of a run's sum, or 0 if each difference is to be scaled by `inverse`."""
        address, code, _, stride = matrix_of(self.p, SIGMA, self.g)
        inverse = 1 / read(address, code, 0, self.dtype)
        uniform = (stride == 0) & is_moderate(inverse) & (self.p.sharp == 0)
        with when(~uniform):
            read_row(address, code, k * stride, stride, length, self.inverse)
            for at, rest in vectors(length, self.dtype):
                store(self.inverse, at, 1 / load(self.inverse, at, rest, 1))
        return select(uniform, inverse * inverse, 0)

    def _merge(self) -> None:
        for segment in span(1, self.p.segments):
            offset = segment * self.p.i * self.pitch
            for sums, zeros in self._groups_of_sums():
                store(sums, 0, load_like(zeros, sums) + load_like(zeros, sums, offset))

    def _write(self) -> None:
        gamma, beta, result = (matrix_of(self.p, n, self.g) for n in (GAMMA, BETA, RESULT))
        if self.dot:
            with when(gamma.address != 0):
                gamma, beta = (read(*z[:2], 0, self.dtype) for z in (gamma, beta))
                with when((gamma != 1) | (beta != 0)):
                    for sums, zeros in self._groups_of_sums():
                        store(sums, 0, fma(load_like(zeros, sums), gamma, beta))
        strides = result.line_stride, result.stride
        piece = select((result.stride == 1) & ~self.triangle, self.count, _SCATTERED)
        for j in span(0, self.count, piece):
            point, whole = self.point + j, minimum(self.count - j, piece)
            for line in span(0, self.rows):
                row, sums = self.row + line, self.sums + line * self.pitch + j
                below = minimum(maximum(row + 1 - point, 0), whole)
                counts = select(self.triangle, below, whole), select(self.triangle, below, 0)
                for count, (down, along) in zip(counts, (strides, strides[::-1]), strict=True):
                    with when(count > 0):
                        write_row(*result[:2], row * down + point * along, along, count, sums)


@outlined
def _add_run(x: Any, y: Any, run: Any, sums: Any, ahead: Any, scale: Any, *, term: str) -> None:
    """Add a run (start, length) to the sums of a tile and a group.

    `x` and `y` are (start, pitch, points). The last point repeats to fill the group.
    """
    (x, x_pitch, rows), (y, y_pitch, count), (sums, pitch), (first, length) = x, y, sums, run
    x, y = x + first, y + first
    points = [pinned(y + minimum(n, count - 1) * y_pitch) for n in range(GROUP)]
    turn = Variable(cast(0, types.int64))
    for lines in _register_tiles(rows, height(term == "product")):
        own = [pinned(x + line * x_pitch) for line in lines]
        totals = [[Variable(splat(0, x)) for _ in points] for _ in lines]
        coming = pinned(pointer(ahead[minimum(turn.value, GROUP + _AHEAD)], x) + first)
        turn.value += 1
        for k, rest in vectors(length, x):
            prefetch(coming, k)
            left = [load(start, k, rest) for start in own]
            for n, point in enumerate(points):
                right = load(point, k, rest)
                for a, line in zip(left, totals, strict=True):
                    b = right
                    if term != "product":
                        a = b = a - b if term == "square" else (a - b) * load(scale, k, rest)
                    line[n].value = fma(a, b, line[n].value)
        for line, parts in zip(lines, totals, strict=True):
            total = lane_sums([part.value for part in parts])
            total = convert(total * scale if term == "square" else total, types.float64)
            store(sums, line * pitch, load_like(total, sums, line * pitch) + total)


def _lone_product(x: Any, y: Any, length: Any, run: Any) -> Any:
    """One pair in float64. Its vectors take `GROUP` sums in turn, so that none is waited for."""
    wide = cast(0, Vector(element(x), GROUP * lanes(x)))
    total = Variable(cast(0, Vector(types.float64, GROUP)))
    for first in span(0, length, GROUP * run):
        part = Variable(wide)
        for at, rest in vectors(minimum(length - first, GROUP * run), wide):
            left, right = (load_like(wide, z + first, at, rest) for z in (x, y))
            part.value = fma(left, right, part.value)
        quarters = [quarter for half in halves(part.value) for quarter in halves(half)]
        total.value += convert(lane_sums(quarters), types.float64)
    return reduce_sum(total.value)


def _register_tiles(rows: Any, tall: int) -> Iterator[list[Any]]:
    """A run-time loop over a few rows at a time. One alone waits for its sums, so it is avoided."""
    done = 0
    for size in sorted({tall, 2, 1}, reverse=True):
        left = rows - done
        stop = rows - left % size
        if size == 3:
            stop -= select((left > size) & (left % size == 1), size, 0)
        for first in span(done, stop, size):
            yield [first + n for n in range(size)]
        done = stop
