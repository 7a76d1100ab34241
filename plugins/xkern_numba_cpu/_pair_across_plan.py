"""Plans `_pair_across`. The runs and segments never depend on the number of threads."""

from __future__ import annotations

import math

import numpy as np

from xkern.plugin import Plan, Spec
from xkern_numba_cpu._pair_across import STACK_BYTES, Call, worker
from xkern_numba_cpu._pair_across_sharing import USUAL_THREADS, best_cut, is_cut_finely
from xkern_numba_cpu._pair_across_sides import (
    FAR_BYTES,
    NEAR_BYTES,
    RUN,
    SEGMENT,
    SEGMENT_ROWS,
    Across,
    cheaper_sides,
)
from xkern_numba_cpu._pair_across_tiles import HEIGHT
from xkern_numba_cpu._pair_across_tiling import SHORT_BYTES, THIN, Tiling, shared
from xkern_numba_cpu._pair_call import Y
from xkern_numba_cpu._pair_items import PAIRED_COST, SHARE_COST, Work, even, threads_for, workers
from xkern_numba_cpu._pair_plan import STEP_COST
from xkern_numba_cpu._pair_sides import suits
from xkern_numba_cpu._rounding import ceil_div, equal_part, round_up
from xkern_numba_cpu._simd import AMX, AVX512, INTEL_AVX512

# The features of light points in place that are read side by side.
_LIGHT_RUN = 128 if INTEL_AVX512 else 64
# Processors with AMX have 2 MiB of second-level cache, and so room for more panels.
_PANELS_BYTES = 768 << 10 if AMX else FAR_BYTES
# The rows of a tile whose sums are read again by each run.
_ROWS = 768
# Points are shared out at little cost in tiles and in ranges this large, or in long ranges.
_SHARED_ROWS, _SHARED_COLUMNS, _ITEMS_WANTED = 96, 64, 32
# With more than so many points on each side, a call may be planned for the `USUAL_THREADS`.
_FEW = 16
# Beside so many that costs next to nothing, while tiles and ranges would read points again.
_LONG_SEGMENT = 2048
_STORED_BYTES = 4 << 20


def _storable_segments(sides: Across, budget: float) -> int:
    return int(min(_STORED_BYTES, budget / 4)) // sides.segment_bytes


def segment_counts(sides: Across, budget: float) -> list[int]:
    """Those among which a plan for the `USUAL_THREADS` chooses."""
    most = min(sides.k // SEGMENT, _storable_segments(sides, budget), USUAL_THREADS)
    return [1 << n for n in range(max(most, 1).bit_length())]


def count_segments(sides: Across, budget: float) -> int:
    """Threads share the features of few points, and each then reads only its own part of them."""
    columns = _SHARED_COLUMNS if sides.packed else SHORT_BYTES // sides.itemsize
    shares = sides.g * ceil_div(sides.i, _SHARED_ROWS) * ceil_div(sides.j, columns)
    most = min(
        max(_ITEMS_WANTED // shares, min(sides.k // _LONG_SEGMENT, _ITEMS_WANTED)),
        sides.whole_cost // SHARE_COST,
        sides.k // (SEGMENT * min(sides.i, SEGMENT_ROWS)),
        _storable_segments(sides, budget),
    )
    return 1 << max(most.bit_length() - 1, 0)


def _largest(sides: Across, budget: float, longest: int, segments: int = 0) -> Tiling:
    """The largest items that suit the caches and the budget, with runs up to the `longest`.

    If a number of `segments` is given, they are equal, and each has equal runs.
    """
    i, j, width = sides.i, sides.j, sides.width
    k = min(equal_part(sides.k, max(segments, 1), sides.lanes), sides.k)
    cache = NEAR_BYTES if sides.whole_cost < PAIRED_COST or i <= THIN else _PANELS_BYTES
    room = min(cache, budget / 4) / sides.itemsize
    if sides.packed:
        length = min(even(k, min(longest, room / width), 4), k)
        columns = even(j, room / length, width)
    else:
        # Memory serves few streams best, but arithmetic needs longer runs.
        streams = 8 if i <= 2 else 16 if i <= 2 * HEIGHT else 32
        if sides.is_light(Y):
            streams = _LIGHT_RUN
        elif AVX512 and not sides.is_crowded(Y):
            streams = 32
        length = even(k, min(max(sides.near_features(Y), streams, math.isqrt(k) // 8), longest), 1)
        # The first-level cache holds the sums between runs, or else all of a short Y.
        columns = even(j, NEAR_BYTES / sides.itemsize / min(i, k, 4), width)
        if length == k and sides.is_light(Y):
            columns = round_up(j, width)
    rows = i if k == length else min(even(i, _ROWS, HEIGHT), i)
    if not sides.direct:
        columns = min(even(j, max(room / i, 2 * width), width), columns)
        rows = min(even(i, room / columns, 2 * HEIGHT), rows)
    segment = k if segments else min(equal_part(k, count_segments(sides, budget), length), k)
    tiling = Tiling(sides, rows, columns, min(length, segment), segment)
    # Ctrl-C is heard between items.
    tiling = tiling.cut(tiling.tiles * ceil_div(tiling.item_cost, STEP_COST), tiling.ranges)
    return tiling.cut(tiling.tiles, tiling.ranges * ceil_div(tiling.item_cost, STEP_COST))


def _for_usual_threads(spec: Spec, budget: float) -> Tiling:
    """Of the largest items with either side in vectors and any segments, those that share best."""
    both = Across.both(spec)
    choices = (_largest(z, budget, RUN, n) for z in both for n in segment_counts(z, budget))
    return min(choices, key=lambda z: best_cut(z, USUAL_THREADS, math.inf)[0])


def plan(spec: Spec) -> Plan | None:
    """None unless the call `suits`, fits the budget and keeps the error bound."""
    if not suits(spec):
        return None
    sides, budget = cheaper_sides(spec), _budget(spec)
    largest = _largest(sides, budget, RUN)
    enough = min(sides.i, sides.j) > _FEW and 4 * sides.whole_cost >= USUAL_THREADS * SHARE_COST
    if enough and sides.cached and is_cut_finely(largest, USUAL_THREADS):
        largest = _for_usual_threads(spec, budget)
    found = _work(largest, spec, 16 * math.sqrt(sides.k))
    return found.plan() if found else None


def _budget(spec: Spec) -> float:
    return math.inf if spec.max_memory is None else spec.max_memory


def work(sides: Across, spec: Spec, most_roundings: int = 0) -> Work | None:
    """A term is rounded at most so often, or else as often as a matrix's bound allows."""
    longest = min(2 * most_roundings // 3 or RUN, RUN)
    largest = _largest(sides, _budget(spec), longest)
    return _work(largest, spec, most_roundings or 16 * math.sqrt(sides.k))


def _work(tiling: Tiling, spec: Spec, most_roundings: float) -> Work | None:
    sides, room = tiling.sides, _budget(spec) - tiling.stored_bytes
    if tiling.buffers[-1] > room or tiling.run + tiling.later_roundings > most_roundings:
        return None
    threads = threads_for(spec, sides.whole_cost)
    if is_cut_finely(tiling, threads):
        _, tiling = best_cut(tiling, threads, room)
    else:
        tiling = shared(tiling, threads)
    threads, own = workers(spec, min(threads, tiling.items), tiling.buffers[-1], room, STACK_BYTES)
    layout = "offsets", "direct", "interleaved"
    fields = {x: getattr(sides, x) for x in layout}
    fields |= {x: getattr(tiling, x) for x in ("packed", "staged", "private", "fetching", "ahead")}
    fields["degree"] = spec.params["degree"]
    name = (
        f"products across {'packed points' if tiling.packed else 'points in place'} in "
        f"{spec.working}{', with staged rows' * tiling.staged}"
    )
    return tiling.work(name, worker(getattr(np, spec.working)), Call, fields, threads, own)
