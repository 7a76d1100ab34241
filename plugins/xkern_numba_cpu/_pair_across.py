"""A matrix of dot products or their powers, in vectors that run across the points of Y.

X is broadcast from where it lies, or if it is transposed and meets many points, from a *stage* that
holds a few rows. Y is taken as *panels* of `VECTORS` vectors: in place if it is transposed and
meets few points, and otherwise packed. An *item* is a tile of the rows of X against a range of the
rows of Y, over a *segment* of the features. A few rows and a panel sum a *run* of features in
registers, and add it straight to the result if there is one segment and its layout allows. Every
pair takes its terms in order, so only the runs and the segments decide the bits, and the matrix of
a set with itself is exactly symmetric.

It is bound by the multiply-add units, or by memory where there are few features or X is thin.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import read
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import BETA, GAMMA, RESULT, X, Y
from xkern_numba_cpu._pair_items import item_call, own_items
from xkern_numba_cpu._pair_profiles import whole_power
from xkern_numba_cpu._panels import Matrix, matrix_of
from xkern_numba_cpu._pool import Task, task
from xkern_numba_cpu._rounding import ceil_div
from xkern_numba_cpu._simd import (
    AVX512,
    BUNDLE,
    REGISTERS,
    VECTOR_BYTES,
    bundles,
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
    select,
    splat,
    store,
    vectors,
)
from xkern_numba_cpu._trace import (
    Variable,
    cast,
    either,
    outlined,
    span,
    traced,
    when,
)
from xkern_numba_cpu._transposes import copy_transposed, gathered

HEIGHT = 3 * REGISTERS // 4 // VECTORS
"""The rows of X whose sums with a panel fit the registers."""
FEW_SUMS = 4
"""So few vectors of sums would each wait for their last term."""
STACK_BYTES = 32 << 10
_PREFETCHED = 32
"""The fewest features in a run that repay prefetching the result."""
_MOST_PANELS = 2 if AVX512 else 4
"""Of one register tile. Memory brings longer pieces of a few streams more slowly."""
_GATHERED = 4
"""The most features for which gathering beats transposing."""
_FLAT = 12
"""The most features for which points that adjoin are transposed as a whole, and not in panels."""

Call = item_call(
    **dict.fromkeys(("packed", "staged", "direct", "degree", "interleaved"), int),
    offsets=(int, 3),  # as in `Sides`
    ahead=int,  # the elements from a vector of Y to the one that is prefetched
    buffers=(int, 3),  # a worker's panels, staged rows and sums, as offsets in bytes
)


class Points(NamedTuple):
    """A run of some points. `step` leads to the next point, or to the next panel of them."""

    start: Any
    step: Any
    stride: Any
    count: Any
    ahead: Any = 0


class Sums(NamedTuple):
    """Where a run goes. The last one is also scaled, unless that would change nothing."""

    start: Any
    pitch: Any
    adding: Any
    scaling: Any
    gamma: Any
    beta: Any


@functools.cache
def worker(dtype: Any) -> Task:
    """The task that runs items."""

    @traced
    def take(p: Any, index: Any, thread: Any, like: Any) -> None:
        for item, memory in own_items(p, index, thread, STACK_BYTES):
            _run_item(p, item, *(pointer(memory + p.buffers[n], like) for n in range(3)))

    @task(Call)
    def pair_across(p: Any, index: int, thread: int) -> None:
        take(p, index, thread, dtype)

    return pair_across


def _run_item(p: Any, index: Any, panels: Any, stage: Any, own_sums: Any) -> None:
    merging, rest, width = p.merging != 0, index // p.ranges // p.tiles, VECTORS * lanes(panels)
    segment, g = select(merging, 0, rest % p.segments), select(merging, rest, rest // p.segments)
    row, point = index % p.tiles * p.rows, index // p.tiles % p.ranges * p.columns
    rows, count = minimum(p.i - row, p.rows), minimum(p.j - point, p.columns)
    x, y, result = parts_of(p, g)
    corner = pointer(result.address, panels) + row * result.line_stride + point * result.stride
    direct, packed, partial = p.direct != 0, p.packed != 0, (p.segments > 1) & ~merging
    stored = pointer(p.scratch + p.stored_at, panels) + point
    stored += ((g * p.segments + segment) * p.i + row) * p.sums_pitch
    target = select(partial, stored, select(direct, corner, own_sums))
    pitch = select(partial, p.sums_pitch, select(direct, result.line_stride, p.columns))
    gamma, beta = (read(*matrix_of(p, which, g)[:2], 0, panels) for which in (GAMMA, BETA))
    scaled = ~partial & ((gamma != 1) | (beta != 0))
    start = segment * p.segment
    stop = select(merging, 0, minimum(start + p.segment, p.k))
    for k in span(start, stop, p.run):
        length = minimum(stop - k, p.run)
        left = pointer(x.address, panels) + row * x.line_stride + k * x.stride
        right = pointer(y.address, panels) + point * y.line_stride + k * y.stride
        # Panels of few features would each take a copy that is too short to repay its start.
        flat = packed & (y.stride == 1) & (y.line_stride == length) & (length <= _FLAT)
        with when(flat):
            copy_transposed(right, y.line_stride, count, length, panels, p.columns)
        with when(packed & ~flat):
            _pack(Points(right, y.line_stride, y.stride, count), length, panels)
        stride = select(flat, p.columns, select(packed, width, y.stride))
        steps = select(packed & ~flat, width * length, width), stride
        others = Points(select(packed, panels, right), *steps, count, p.ahead)
        sums = Sums(target, pitch, k > start, scaled & (k + length == stop), gamma, beta)
        own = Points(left, x.line_stride, x.stride, rows)
        whole = select(p.interleaved != 0, count - count % width, count)
        with when(whole > 0):
            _add_run(own, others._replace(count=whole), length, sums, p.staged != 0, stage)
        with when(whole < count):
            _add_interleaved(own, others, length, sums)
    for line in span(0, select(merging, rows, 0)):
        for j, some in vectors(count, panels):
            parts = stored + line * p.sums_pitch
            total = Variable(load(parts, j, some))
            for other in span(1, p.segments):
                total.value += load(parts + other * p.i * p.sums_pitch, j, some)
            total.value = select(scaled, fma(total.value, gamma, beta), total.value)
            store(target + line * pitch, j, total.value, some)
    with when(~partial & (p.degree > 1)):
        raise_in_place(target, pitch, rows, count, p.degree)
    with when(~direct & ~partial):
        _write(own_sums, p.columns, rows, count, corner, result)


def parts_of(p: Any, g: Any) -> Iterator[Matrix]:
    """X, Y and the result, from their `offsets` on."""
    for n, matrix in enumerate(matrix_of(p, which, g) for which in (X, Y, RESULT)):
        yield matrix._replace(address=matrix.address + p.offsets[n])


def raise_in_place(sums: Any, pitch: Any, rows: Any, count: Any, degree: Any) -> None:
    """Raise the sums to a power in place. Rows that adjoin count as one, which fills vectors."""
    adjoining = pitch == count
    for line in span(0, select(adjoining, 1, rows)):
        start, length = sums + line * pitch, select(adjoining, rows * count, count)
        bundled = length & -(BUNDLE * lanes(sums))
        for j, like in bundles(bundled, sums):
            store(start, j, whole_power(load_like(like, start, j), degree))
        for j, some in vectors(length - bundled, sums):
            store(start, bundled + j, whole_power(load(start, bundled + j, some), degree), some)


def _write(sums: Any, pitch: Any, rows: Any, count: Any, corner: Any, result: Any) -> None:
    with either(result.line_stride == 1) as (transposed, scattered):
        with transposed:
            copy_transposed(sums, pitch, rows, count, corner, result.stride)
        with scattered:
            for line in span(0, rows):
                target, source = corner + line * result.line_stride, sums + line * pitch
                for j in span(0, count):
                    target[j * result.stride] = source[j]


@outlined
def _pack(points: Points, length: Any, panels: Any) -> None:
    """The lanes beyond the last point hold anything."""
    (y, step, stride, count, _), width = points, VECTORS * lanes(panels)
    whole = count - count % width
    with either(step == 1) as (transposed, other):
        with transposed:
            for k in span(0, length):
                source, target = y + k * stride, panels + k * width
                for j in span(0, whole, width):
                    prefetch(source, 8 * stride + j)
                    for at in range(0, width, lanes(y)):
                        store(target, j * length + at, load(source, j + at))
                for j in span(whole, count, lanes(y)):
                    store(target, whole * (length - 1) + j, load(source, j, count - j))
        with other, either((stride == 1) & (length > _GATHERED)) as (rows, scattered):
            with rows:
                for j in span(0, count, width):
                    some = minimum(count - j, width)
                    copy_transposed(y + j * step, step, some, length, panels + j * length, width)
            with scattered:
                for j in span(0, whole, width):
                    for k in span(0, length):
                        for at in range(0, width, lanes(y)):
                            vector = gathered(pinned(y + (j + at) * step + k * stride), step)
                            store(panels, j * length + k * width + at, vector)
                for k in span(0, length):
                    for j in span(whole, count):
                        panels[whole * (length - 1) + k * width + j] = y[j * step + k * stride]


@outlined
def _add_run(x: Points, y: Points, length: Any, sums: Sums, staged: Any, stage: Any) -> None:
    width = VECTORS * lanes(y.start)
    whole, rest = y.count // width, y.count % width
    # With less than a panel, a tile has so little to do that its preparation counts.
    done = select((whole == 0) & ~staged, maximum(x.count // HEIGHT - 1, 0) * HEIGHT, 0)
    for counts in _last_panel(select(done > 0, rest, 0), y.start):
        for first in span(0, done, HEIGHT):
            rows = [*walk(x.start + first * x.step, x.step, HEIGHT, HEIGHT)]
            _add_tile(rows, x.stride, y, length, sums, first, HEIGHT, 0, counts)
    for later, height, present in _register_tiles(x.count - done):
        first = done + later
        start = x.start + first * x.step
        with when(staged):
            _stage(Points(start, 1, x.stride, present), length, stage)
        start, stride = select(staged, stage, start), select(staged, HEIGHT, x.stride)
        rows = [*walk(start, x.step, height, present)]
        tile = functools.partial(_add_tile, rows, stride, y, length, sums, first, present)
        # Few rows take several panels, so that there are enough sums to hide the latency.
        together = min(max((HEIGHT if AVX512 else 4) // height, 1), _MOST_PANELS)
        wide = whole - whole % together
        for panel in span(0, wide, together):
            tile(panel, [None] * (together * VECTORS))
        for panel in span(wide, whole) if together > 1 else ():
            tile(panel, [None] * VECTORS)
        for counts in _last_panel(rest, y.start):
            tile(whole, counts)


@outlined
def _add_interleaved(x: Points, y: Points, length: Any, sums: Sums) -> None:
    """The partial panel, with at most `FEW_SUMS` sums. Sets of them take the features in turn."""
    width = VECTORS * lanes(y.start)
    for height in (1, 2, FEW_SUMS):
        with when((x.count > height // 2) & (x.count <= height)):
            rows = [*walk(x.start, x.step, height, x.count)]
            for counts in _last_panel(y.count % width, y.start, FEW_SUMS // height):
                ways = 4 if height * len(counts) <= 2 else 2
                _add_tile(
                    rows, x.stride, y, length, sums, 0, x.count, y.count // width, counts, ways
                )


def walk(start: Any, step: Any, height: int, present: Any) -> Iterator[Any]:
    """The rows of a register tile, each computed when it is needed. An absent last one repeats."""
    for n in range(height):
        if n:
            start += (
                step if n < height - 1 else select(cast(present, types.int64) == height, step, 0)
            )
        start = pinned(start, here=True)
        yield start


def _last_panel(rest: Any, like: Any, most: int = VECTORS) -> Iterator[list[Any]]:
    """Trace the loop's body for each number of vectors, given their `counts`. One of them runs."""
    for full in range(min(most, VECTORS)):
        last = rest - full * lanes(like)
        with when((last > 0) & (last <= lanes(like))):
            yield [*[None] * full, last]


@outlined
def _stage(x: Points, length: Any, stage: Any) -> None:
    """Copy a few transposed rows, with their features `HEIGHT` apart. It overruns by a vector."""
    for k in span(0, length):
        for at in range(0, HEIGHT, lanes(stage)):
            store(stage, k * HEIGHT + at, load(x.start, k * x.stride + at, x.count - at))


def _register_tiles(rows: Any) -> Iterator[tuple[Any, int, Any]]:
    """A run-time loop over (first row, height, rows present). Under 4 rows wait for their sums."""
    left = rows % HEIGHT
    shared = (rows > HEIGHT) & ((left == 2) | (left == 1) & (HEIGHT == 6))
    tall = select(left > min(HEIGHT - 2, 6), rows, rows - left - select(shared, HEIGHT, 0))
    for first in span(0, tall, HEIGHT):
        yield first, HEIGHT, minimum(rows - first, HEIGHT)
    if HEIGHT > 6:
        with when(rows - tall > 4):
            yield tall, 6, minimum(rows - tall, 6)
        tall = select(rows - tall > 4, minimum(tall + 6, rows), tall)
    for first in span(tall, select(rows - tall > 2, rows, 0), 4):
        yield first, 4, minimum(rows - first, 4)
    for height in (2, 1):
        with when(rows - tall == height):
            yield tall, height, height


def _add_tile(
    rows: list[Any],
    stride: Any,
    y: Points,
    length: Any,
    sums: Sums,
    first: Any,
    present: Any,
    panel: Any,
    counts: list[Any],
    ways: int = 1,
) -> None:
    """Some rows against a panel, whose vectors have these `counts` of lanes, or None for all."""
    width = lanes(y.start)
    sets = [[[Variable(splat(0, y.start)) for _ in counts] for _ in rows] for _ in range(ways)]
    points, index = Variable(y.start + panel * y.step), Variable(cast(0, types.int64))
    corner = sums.start + first * sums.pitch + panel * (VECTORS * width)
    targets = functools.partial(walk, corner, sums.pitch, len(rows), present)
    with when(length >= _PREFETCHED):
        for target in targets():
            for n in range(len(counts)):
                prefetch(target, n * width)

    def add(totals: list[list[Variable]]) -> None:
        panels = [points.value + n * y.step for n in range(ceil_div(len(counts), VECTORS))]
        for n in range(0, len(counts), max(64 // VECTOR_BYTES, 1)):
            prefetch(panels[n // VECTORS] + n % VECTORS * width, y.ahead)
        right = [
            load(panels[n // VECTORS], n % VECTORS * width, count) for n, count in enumerate(counts)
        ]
        for row, line in zip(rows, totals, strict=True):
            left = splat(row[index.value], row)
            for vector, total in zip(right, line, strict=True):
                total.value = fma(left, vector, total.value)
        points.value += y.stride
        index.value += stride

    totals, *others = sets
    for _ in span(0, length // ways) if others else ():
        for each in sets:
            add(each)
    for _ in span(0, length % ways if others else maximum(length, 1)):
        add(totals)
    for total, *parts in zip(*(itertools.chain(*each) for each in sets), strict=True):
        total.value = sum((part.value for part in parts), total.value)
    with when(sums.adding):
        for target, line in zip(targets(), totals, strict=True):
            for n, (total, count) in enumerate(zip(line, counts, strict=True)):
                total.value += load(target, n * width, count)
    with when(sums.scaling):
        for total in itertools.chain(*totals):
            total.value = fma(total.value, sums.gamma, sums.beta)
    parts = []
    for target, line in zip(targets(), totals, strict=True):
        for n, (total, count) in enumerate(zip(line, counts, strict=True)):
            if count is None or AVX512:
                store(target, n * width, total.value, count)
            else:
                parts.append((total.value, target + n * width))
    if parts:
        _store_first(parts, counts[-1])


def _store_first(places: list[tuple[Any, Any]], count: Any) -> None:
    """Store `count` lanes of each vector. Before AVX-512, halves are faster than a masked store."""
    width = lanes(places[0][0])
    with either(count == width) as (whole, part):
        with whole:
            for vector, target in places:
                store(target, 0, vector)
        with part:
            rests = [vector for vector, _ in places]
            while width := width // 2:
                pieces = [halves(vector) for vector in rests]
                kept = [Variable(low) for low, _ in pieces]
                with when(count & width != 0):
                    for (low, high), rest, (_, target) in zip(pieces, kept, places, strict=True):
                        store(target, count & -2 * width, low)
                        rest.value = high
                rests = [rest.value for rest in kept]
