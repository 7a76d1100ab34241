"""The register tiles of `_pair_across`: a few rows of X against a panel of Y, over a run.

Points are floats, or words that each hold a pair of bfloat16 features.
"""

from __future__ import annotations

import functools
import itertools
from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._halves import multiply_add, narrowed_normal
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_parts import Points, Sums, walk
from xkern_numba_cpu._rounding import ceil_div
from xkern_numba_cpu._simd import (
    AVX512,
    REGISTERS,
    VECTOR_BYTES,
    fma,
    halves,
    lanes,
    load,
    maximum,
    minimum,
    prefetch,
    prefetch_to_write,
    select,
    splat,
    store,
)
from xkern_numba_cpu._trace import Variable, cast, either, outlined, span, when

HEIGHT = 3 * REGISTERS // 4 // VECTORS
"""The rows of X whose sums with a panel fit the registers."""
FEW_SUMS = 4
"""So few vectors of sums would each wait for their last term."""
_PREFETCHED = 32
"""The fewest features in a run that repay prefetching the result."""
_RESULTS_AHEAD = 6
"""The vectors by which a result of bfloat16 is prefetched ahead."""
_MOST_PANELS = 2 if AVX512 else 4
"""Of one register tile. Memory brings longer pieces of a few streams more slowly."""


@outlined
def add_run(
    x: Points,
    y: Points,
    length: Any,
    sums: Sums,
    staged: Any,
    stage: Any,
    coming: Any = (),
    *,
    masks: bool = True,
) -> None:
    """Without `masks`, Y and the sums must be padded to whole vectors. `coming` is a `Coming`."""
    width, fetched = VECTORS * lanes(y.start), Variable(cast(0, types.int64))
    whole, rest = y.count // width, y.count % width
    # With less than a panel, a tile has so little to do that its preparation counts.
    done = select((whole == 0) & ~staged, maximum(x.count // HEIGHT - 1, 0) * HEIGHT, 0)
    for counts in _last_panel(select(done > 0, rest, 0), y.start, masks=masks):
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
            if coming and height == HEIGHT:
                coming.prefetch(fetched)
            tile(panel, [None] * (together * VECTORS))
        for panel in span(wide, whole) if together > 1 else ():
            tile(panel, [None] * VECTORS)
        for counts in _last_panel(rest, y.start, masks=masks):
            tile(whole, counts)


@outlined
def add_interleaved(x: Points, y: Points, length: Any, sums: Sums) -> None:
    """The partial panel, with at most `FEW_SUMS` sums. Sets of them take the features in turn."""
    width = VECTORS * lanes(y.start)
    panel = y.count // width
    for height in (1, 2, FEW_SUMS):
        with when((x.count > height // 2) & (x.count <= height)):
            rows = [*walk(x.start, x.step, height, x.count)]
            for counts in _last_panel(y.count % width, y.start, FEW_SUMS // height):
                ways = 4 if height * len(counts) <= 2 else 2
                _add_tile(rows, x.stride, y, length, sums, 0, x.count, panel, counts, ways)


@outlined
def add_run_slowly(x: Points, y: Points, length: Any, sums: Sums) -> None:
    """As `add_run` for pairs of bfloat16, without flushing subnormal numbers to zero."""
    width, whole = VECTORS * lanes(y.start), x.count & -4
    for start, stop, height in (0, whole, 4), (whole, x.count, 1):
        for first in span(start, stop, height):
            rows = [*walk(x.start + first * x.step, x.step, height, height)]
            tile = functools.partial(_add_tile, rows, x.stride, y, length, sums, first, height)
            for panel in span(0, (y.count + (width - 1)) // width):
                left = y.count - panel * width
                tile(panel, [left - at for at in range(0, width, lanes(y.start))], slowly=True)


def _last_panel(
    rest: Any, like: Any, most: int = VECTORS, masks: bool = True
) -> Iterator[list[Any]]:
    """Trace the loop's body for each number of vectors, given their `counts`. One of them runs."""
    for full in range(min(most, VECTORS)):
        last = rest - full * lanes(like)
        with when((last > 0) & (last <= lanes(like))):
            yield [*[None] * full, last if masks else None]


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
    slowly: bool = False,
) -> None:
    """Some rows against a panel, whose vectors have these `counts` of lanes, or None for all."""
    width = lanes(y.start)
    sets = [[[Variable(splat(0, sums.start)) for _ in counts] for _ in rows] for _ in range(ways)]
    points, index = Variable(y.start + panel * y.step), Variable(cast(0, types.int64))
    corner = sums.start + first * sums.pitch + panel * (VECTORS * width)
    targets = functools.partial(walk, corner, sums.pitch, len(rows), present)
    rounding, results = cast(False, types.boolean), None
    if sums.rounded:
        rounding, start, pitch = sums.rounded
        start += first * pitch + panel * (VECTORS * width)
        results = functools.partial(walk, start, pitch, len(rows), present)
        with when(rounding):
            for target in results():
                for n in range(0, len(counts), 2):
                    prefetch(target, (n + _RESULTS_AHEAD) * width)
    with when((length >= _PREFETCHED) & (sums.adding | ~rounding if results else True)):
        for target in targets():
            for n in range(len(counts)):
                prefetch_to_write(target + n * width)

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
                total.value = multiply_add(left, vector, total.value, slowly)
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
    if results is None:
        _store(targets(), totals, counts)
        return
    with either(rounding) as (to_result, to_sums):
        with to_result:
            _store_rounded(results(), totals, counts)
        with to_sums:
            _store(targets(), totals, counts)


def _store_rounded(targets: Iterator[Any], totals: list[list[Variable]], counts: list[Any]) -> None:
    width = lanes(totals[0][0].value)
    for target, line in zip(targets, totals, strict=True):
        for n in range(0, len(counts), 2):
            parts, last = [total.value for total in line[n : n + 2]], counts[n : n + 2][-1]
            count = None if last is None else last + (len(parts) - 1) * width
            store(target, n * width, narrowed_normal(*parts), count)


def _store(targets: Iterator[Any], totals: list[list[Variable]], counts: list[Any]) -> None:
    width, parts = lanes(totals[0][0].value), []
    for target, line in zip(targets, totals, strict=True):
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
