"""Estimates the time of a tiling in `pair_halves.cu`, as `_pair_times` does for other ways.

The figures are fitted to 5,000 tilings of 270 shapes on an H100.
"""

from __future__ import annotations

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._half_tiles import (
    WATCHERS,
    Result,
    Tiling,
    guard_of,
    is_late,
    resident,
    run_of,
)
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_times import CACHED, LAUNCH, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu

# In a nanosecond, a multiprocessor multiplies a feature of so many pairs. Fewer columns take as
# long as so many, since reading the rows then bounds it.
_MULTIPLIED, _NARROWEST = 3520, 94
# The same pairs in TF32, for each count of rows.
_WIDENED = {64: 380, 128: 530, 192: 570, 256: 600}
# It copies a feature of so many points, and L2 gives so many for each multiprocessor.
_COPIED, _FETCHED = 55, 43
# It rounds so many sums, half as many with one warpgroup, or ends the runs of so many.
_ROUNDED, _SET_ASIDE = 43, 45
# It writes so many values by the copy engine, in float32, or one by one.
_WRITTEN, _WIDE, _UNBOXED = 17, 15, 6
# Copying takes so much longer if lines start in the middle of L2's, and of its sectors. Writing
# does so in the second case.
_OFF_LINE, _OFF_SECTOR, _WRITING_OFF_SECTOR = 1.3, 1.75, 1.75
# A census and a watch take so many nanoseconds for a chunk, and one more for a feature of so many
# points.
_CENSUS, _WATCH = (100, 100), (60, 23)
# A watch takes so much longer beside three warpgroups. One that keeps up still delays the product,
# by a nanosecond for a feature of so many points.
_CROWDED, _HINDERING = 1.25, 560
# The nanoseconds of starting a tile, and from freeing a stage until it is full again.
_STARTING, _REFILLING = 400, 700
# What a cluster adds to the start, and to each chunk.
_CLUSTERING, _IN_STEP = 250, 44
# Over several tiles, clusters with the same points drift apart. They then lose this share of the
# time of reading those from memory again: with one warpgroup, and with more.
_DRIFTING = 0.07, 0.02


def _skew(boxes: Boxes) -> float:
    return _OFF_SECTOR if boxes.strides[0] % 32 else _OFF_LINE if boxes.strides[0] % 128 else 1


def copied_points(tiling: Tiling, clouds: Clouds) -> float:
    """Copying a block's share of its points takes as long as so many in aligned lines would."""
    rows, columns = tiling.copied(clouds)
    x, y = _skew(clouds.x.boxes), _skew(clouds.y.boxes)
    return rows * x / tiling.across + columns * y / tiling.down


def _feature_time(spec: Spec, tiling: Tiling, clouds: Clouds, copied: float) -> float:
    copying, in_step = copied / _COPIED, _IN_STEP / LINE * (tiling.cluster > 1)
    if tiling.widened:
        rows = min(tiling.rows, round_up(spec.sizes["i"], LINE))
        pairs = rows * min(tiling.columns, round_up(spec.sizes["j"], 32))
        return overlapping(pairs / _WIDENED[rows], copying)
    multiplying = tiling.rows * max(tiling.columns, _NARROWEST) / _MULTIPLIED
    if guard_of(spec, tiling) == "kCounted":
        watching = _CENSUS[0] / LINE + WATCHERS * sum(tiling.shares(spec, clouds)) / _CENSUS[1]
    else:
        read = min(tiling[:2])
        watching = (_WATCH[0] / LINE + read / _WATCH[1]) * (_CROWDED if tiling.groups > 2 else 1)
        multiplying += read / _HINDERING
    return max(multiplying, copying, watching, _REFILLING / LINE / (tiling.stages - 1)) + in_step


def _writing_time(spec: Spec, tiling: Tiling, cut: Cut, result: Result | None) -> float:
    if cut.slices > 1 or spec.results[0].dtype == "float32":
        return tiling.rows * tiling.columns / _WIDE
    values = tiling.rows * round_up(tiling.columns, LINE)
    if result is None:
        return values / _UNBOXED
    return values / _WRITTEN * (_WRITING_OFF_SECTOR if result.boxes.strides[0] % 32 else 1)


def _drifting_time(spec: Spec, gpu: Gpu, tiling: Tiling) -> float:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    if (nbytes := 2 * max(n, m) * d) <= CACHED:
        return 0
    span = tiling.across * tiling.columns if n > m else tiling.down * tiling.rows
    return _DRIFTING[tiling.groups > 1] * moving(g * nbytes * (ceil_div(min(n, m), span) - 1), gpu)


def time(
    spec: Spec,
    gpu: Gpu,
    tiling: Tiling,
    cut: Cut,
    clouds: Clouds,
    result: Result | None,
    share: float,
) -> float:
    """That of the product alone, if it copied only that share of its points."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    pairs, tiles = tiling.rows * tiling.columns, tiling.count(spec) * cut.slices
    runs = 1 if tiling.widened else ceil_div(cut.length, run_of(spec) * LINE)
    copied = share * copied_points(tiling, clouds)
    tile = cut.length * _feature_time(spec, tiling, clouds, copied)
    tile += _STARTING + pairs / _ROUNDED * (2 if tiling.groups == 1 else 1)
    tile += (runs - 1) * pairs / _SET_ASIDE
    writing = _writing_time(spec, tiling, cut, result)
    late = cut.slices == 1 and is_late(spec, gpu, tiling, result)
    later = overlapping(tile, writing) if late else tile + writing
    waves = ceil_div(tiles, resident(gpu, tiling.cluster))
    products = tile + writing + (waves - 1) * later
    fetching = tiles * cut.length * copied / gpu.multiprocessors / _FETCHED
    pair_bytes = ITEMSIZE[spec.results[0].dtype] + 4 * cut.slices * (cut.slices > 1)
    memory = moving(g * (2 * (n + m) * d + n * m * pair_bytes), gpu)
    starting = LAUNCH + _CLUSTERING * (tiling.cluster > 1)
    drifting = _drifting_time(spec, gpu, tiling) if waves > 1 else 0
    return starting + overlapping(products, fetching, memory) + drifting
