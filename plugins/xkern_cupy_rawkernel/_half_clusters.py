"""Plans `pair_half_cluster.cu`: as `_pair_halves`, for a matrix with few tiles."""

from __future__ import annotations

import functools
from collections.abc import Iterator

from xkern.plugin import Plan, Spec
from xkern_cupy_rawkernel import _half_tiles, _half_times, _pair_plan
from xkern_cupy_rawkernel._boxes import LINE
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._half_tiles import LONGEST, Result, Tiling, guard_of, run_of
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_problem import Window, lay_out
from xkern_cupy_rawkernel._pair_specs import X, profile_of, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div, divisor, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

# Two blocks with 64 rows fit on a multiprocessor. Only the first tiling has the registers to read
# points without the copy engine.
TILINGS = [
    Tiling(64, 64, 6, 1),
    Tiling(64, 128, 4, 1),
    Tiling(128, 64, 4, 1),
    Tiling(128, 128, 6, 1),
]
_NO_MAP = (0,) * 16
_MOST_WAVES, _MOST_BLOCKS = 4, 8

# In a nanosecond, a block multiplies a feature of so many pairs, or looks at one of so many points.
# It leaves so many sums, and a warpgroup writes so many values.
_MULTIPLIED, _COUNTED, _LEFT, _WRITTEN = 3550, 63, 7.1, 11.5
# With the copy engine and without: a block reads a feature of so many points in a nanosecond, and
# L2 gives so many for each multiprocessor.
_COPIED, _READ = (70, 33), (10, 11)
# Two blocks on one multiprocessor take so much longer than one, and so does writing value by value.
_SHARING, _UNPACKED = 1.6, 2
# The nanoseconds of starting a block, and of meeting in a cluster.
_STARTING, _MEETING = 1300, 1000


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    if not _half_tiles.applies(spec, gpu):
        return
    clouds, d = Clouds.of(spec), spec.sizes["k"]
    for length in {round_up(ceil_div(d, count), LINE) for count in range(1, _MOST_BLOCKS + 1)}:
        cut = Cut(ceil_div(d, length), length)
        for tiling in TILINGS if clouds.are_boxed else TILINGS[:1]:
            blocks = tiling.count(spec) * cut.slices
            if length <= LONGEST and blocks <= _MOST_WAVES * gpu.multiprocessors:
                time = _time(spec, gpu, tiling, cut, clouds)
                yield Way(time, functools.partial(plan, spec, gpu, tiling, cut))


def _direct(spec: Spec, cut: Cut) -> Result | None:
    """How the copy engine writes the result, if it does."""
    result = Result.of(spec)
    plain = cut.slices == 1 and not spec.params["symmetric"]
    return result if plain and result and not result.turned else None


def _time(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut, clouds: Clouds) -> float:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    tiles, points = tiling.count(spec), tiling.rows + tiling.columns
    copied = _half_times.copied_points(tiling, clouds) if clouds.are_boxed else points
    alone, together = _COPIED if clouds.are_boxed else _READ
    values = min(tiling.rows, n) * tiling.columns / cut.slices / tiling.groups
    read = points if type_of(spec, X) == "Half" else min(tiling[:2])
    block = (
        _STARTING
        + cut.length
        * overlapping(tiling.rows * tiling.columns / _MULTIPLIED + read / _COUNTED, copied / alone)
        + (0 if _direct(spec, cut) else tiling.rows * tiling.columns / _LEFT)
        + _MEETING * (cut.slices > 1)
        + values / _WRITTEN * (_UNPACKED if m % 4 else 1)
    )
    waves = ceil_div(tiles * cut.slices, _half_tiles.resident(gpu, cut.slices))
    turns = waves // 2 * _SHARING + waves % 2 if tiling.groups == 1 else waves
    fetching = tiles * copied * d / gpu.multiprocessors / together
    memory = moving(2 * g * ((n + m) * d + n * m), gpu)
    return LAUNCH + overlapping(turns * block, fetching, memory)


def _kernel(spec: Spec, tiling: Tiling, cut: Cut, clouds: Clouds) -> Kernel:
    tile = tiling.tile(spec, guard_of(spec, tiling), clouds)
    tile = tile if clouds.are_boxed else f"Unboxed<{tile}>"
    out, long = CTYPE[spec.results[0].dtype], str(cut.length > run_of(spec) * LINE).lower()
    direct = str(_direct(spec, cut) is not None).lower()
    entry = f"pair_half_cluster<{profile_of(spec)}, {tile}, {out}, {long}, {cut.slices}, {direct}>"
    return Kernel("pair_half_cluster.cu", entry, since=90, until=90)


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    window, clouds = Window(*(spec.sizes[axis] for axis in "gij")), Clouds.of(spec)
    kernel, boxed = _kernel(spec, tiling, cut, clouds), clouds.are_boxed
    threads, shared = 128 * tiling.groups + (32 if boxed else 128), tiling.shared_bytes
    sweep = Sweep(kernel, threads, shared, tiling.rows, tiling.columns)
    problem = lay_out(spec, Method("", (sweep,), sweep.columns, 1), window, None).problem
    problem = problem._replace(passes=cut.slices, pass_width=cut.length)

    (rows, columns), down = tiling.copied(clouds), ceil_div(window.rows, tiling.rows)
    maps = (clouds.x.in_tiles(rows, 1), clouds.y.in_tiles(columns, 1)) if boxed else [_NO_MAP] * 2
    result = direct.boxes if (direct := _direct(spec, cut)) else _NO_MAP
    constants = *maps, result, 2 * LINE * rows, 2 * LINE * columns, run_of(spec), divisor(down)
    grid = cut.slices, problem.segments, window.batches * down
    launch = _pair_plan.bind_to(
        gpu, problem, kernel, grid, threads, *constants, shared=shared, cluster=cut.slices
    )
    name = _half_tiles.describe(spec, tiling) + ", with a cluster for each tile"
    return Plan(_pair_plan.running(spec, problem, ([], [], [launch])), 0, name)
