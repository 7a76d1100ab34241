"""Plans `pair_halves.cu`: a matrix of a dot form from half-precision points, on Hopper."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_cupy_rawkernel import _pair_join, _pair_plan
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_problem import MOST, Window, lay_out
from xkern_cupy_rawkernel._pair_specs import RESULT, X, Y, profile_of, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way, moving
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

_STRIP_LINES = 16
_BAND_COLUMNS = 2048
# A sum keeps its bound in runs of up to so many times the root of all its features. What is left of
# the earlier runs adds to its error, so one block takes no more than so many features.
_RUN, _LONGEST = 24, 2**18
# The second warpgroup ends its runs so many chunks earlier, while the first keeps the cores busy.
_LEAD = 2


class Tiling(NamedTuple):
    """The sizes of a `HalfTile`."""

    rows: int
    columns: int
    stages: int
    strips: int

    @property
    def shared_bytes(self) -> int:
        stage = 2 * LINE * (self.rows + self.columns) + 16
        return self.stages * stage + 2 * LINE * self.rows * self.strips


_TILINGS = [
    Tiling(128, 256, 4, 2),
    Tiling(128, 256, 3, 4),
    Tiling(128, 192, 4, 3),
    Tiling(128, 128, 6, 2),
    Tiling(128, 64, 8, 2),
    Tiling(64, 256, 4, 4),
    Tiling(64, 128, 8, 2),
    Tiling(64, 64, 8, 2),
]


class Course(NamedTuple):
    """`Course` in `pair_halves.cu`."""

    tiles: int
    """With each slice as one."""
    run: int
    lead: int
    """In chunks: the length of a run, and how much shorter the second warpgroup's first one is."""
    boxed: int
    """Whether the result has a map."""


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    if not _applies(spec, gpu):
        return
    g, d = spec.sizes["g"], spec.sizes["k"]
    copied = Clouds.of(spec).scratch_bytes
    fewest, most = ceil_div(d, _LONGEST), max(_pair_join.most_slices(spec, g, 1), 1)
    for tiling in _TILINGS if fewest <= most else ():
        tiles = _count_tiles(spec, tiling)
        filling = (halves * gpu.multiprocessors // (2 * tiles) for halves in (1, 2))
        for count in {min(max(x, fewest), most) for x in (1, *filling)}:
            length = round_up(ceil_div(d, count), LINE)
            cut = Cut(ceil_div(d, length), length)
            fits = copied + _part_bytes(spec, cut) <= _pair_join.room(spec, 1)
            if fits and tiles * count <= MOST and tiling.shared_bytes <= gpu.max_shared:
                choice = spec, gpu, tiling, cut
                yield Way(_time(*choice, copied), functools.partial(plan, *choice))


def _applies(spec: Spec, gpu: Gpu) -> bool:
    if gpu.capability != 90 or spec.params["form"] != "dot" or spec.working != "float32":
        return False
    dtype = type_of(spec, X)
    if dtype not in ("Half", "BFloat16") or type_of(spec, Y) != dtype:
        return False
    return CTYPE[spec.results[0].dtype] in (dtype, "float") and max(spec.sizes.values()) <= MOST


def _count_tiles(spec: Spec, tiling: Tiling) -> int:
    g, n, m = (spec.sizes[axis] for axis in "gij")
    return g * ceil_div(n, tiling.rows) * ceil_div(m, tiling.columns)


def _part_bytes(spec: Spec, cut: Cut) -> int:
    parts = spec.sizes["g"] * cut.slices * (cut.slices > 1)
    return round_up(parts * _pair_join.part_bytes(spec), 256)


def _time(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut, copied: int) -> float:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    waves = ceil_div(_count_tiles(spec, tiling) * cut.slices, gpu.multiprocessors)
    pairs = tiling.rows * tiling.columns
    feature = max(pairs / 2900, 2 * (tiling.rows + tiling.columns) / 71)
    time = waves * (cut.length * feature + 300 + pairs / 50)
    memory = moving(g * (2 * (n + m) * d + n * m * ITEMSIZE[spec.results[0].dtype]), gpu)
    joining = (cut.slices > 1) * _pair_join.time(spec, gpu, cut, g)
    copying = copied and 2 * LAUNCH + moving(2 * copied, gpu)
    return float(LAUNCH + (time**4 + memory**4) ** 0.25 + joining + copying)


def _run(spec: Spec) -> int:
    """In chunks."""
    return max(int(_RUN * spec.sizes["k"] ** 0.5) // LINE, _LEAD + 1)


def _kernel(spec: Spec, tiling: Tiling, cut: Cut) -> Kernel:
    across = ", ".join(str(cloud.across).lower() for cloud in Clouds.of(spec))
    sizes = ", ".join(map(str, (tiling.rows // 64, *tiling[1:])))
    tile, sliced = f"HalfTile<{type_of(spec, X)}, {across}, {sizes}>", cut.slices > 1
    out = CTYPE["float32" if sliced else spec.results[0].dtype]
    flags = f"{sliced}, {cut.length > _run(spec) * LINE}".lower()
    entry = f"pair_halves<{profile_of(spec)}, {tile}, {out}, {flags}>"
    return Kernel("pair_halves.cu", entry, since=90, until=90)


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    sliced, window = cut.slices > 1, Window(*(spec.sizes[axis] for axis in "gij"))
    kernel, threads, shared = _kernel(spec, tiling, cut), 2 * tiling.rows + 128, tiling.shared_bytes
    sweep = Sweep(kernel, threads, shared, *tiling[:2])
    name, band = "one product of half-precision points", _BAND_COLUMNS // tiling.columns
    problem = lay_out(spec, Method(name, (sweep,), sweep.columns, 1, band=band), window, None)[0]
    problem = problem._replace(passes=cut.slices, pass_width=cut.length)

    clouds, out = Clouds.of(spec, _part_bytes(spec, cut)), spec.results[0]
    x, y = clouds.x.in_tiles(tiling.rows), clouds.y.in_tiles(tiling.columns)
    narrow = not sliced and out.dtype != "float32" and window.columns % 8 == 0
    result = Boxes.of(RESULT, out, _STRIP_LINES) if narrow else None
    # Both halves of a symmetric matrix must round at the same features.
    lead = 0 if spec.params["symmetric"] else _LEAD
    course = Course(problem.blocks(sweep), _run(spec), lead, int(result is not None))
    grid, constants = min(course.tiles, gpu.multiprocessors), (course, x, y, result or x)
    launches = clouds.launches(gpu, problem)
    launches += [_pair_plan.bind_to(gpu, problem, kernel, grid, threads, *constants, shared=shared)]
    if clouds.scratch_bytes:
        name += ", from aligned copies"
    if sliced:
        launches.append(_pair_join.bind(spec, gpu, cut, window.batches))
        name += f", in {cut.slices} slices of the features"
    run = _pair_plan.running(spec, problem, ([], [], launches))
    return Plan(run, _part_bytes(spec, cut) + clouds.scratch_bytes, name)
