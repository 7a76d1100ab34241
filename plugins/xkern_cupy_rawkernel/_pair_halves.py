"""Plans `pair_halves.cu`: a matrix of a dot form from half-precision points, on Hopper."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_cupy_rawkernel import _pair_join, _pair_plan
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_problem import MOST, Problem, Window, lay_out
from xkern_cupy_rawkernel._pair_specs import RESULT, X, Y, profile_of, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

_STRIP_LINES = 16
# For the gates and the watchers' reports.
_GATE_BYTES = 512
_COMMON = {(1, 1): "kNeither", (1, 2): "kRowsInCommon", (2, 1): "kColumnsInCommon"}
_BAND_COLUMNS = 2048
# A sum keeps its bound in runs of up to so many times the root of all its features. A power of 3 or
# more multiplies its error, and not all of the bound.
_RUN, _STEEP_RUN = 24, 11
# What is left of the earlier runs adds to the error, so one block takes at most so many features.
_LONGEST = 2**16
# A warpgroup ends its runs so many chunks before the one above it, which keeps the cores busy.
_LEAD = 2


class Tiling(NamedTuple):
    """The sizes of a `HalfTile`."""

    rows: int
    columns: int
    stages: int
    strips: int
    down: int = 1
    across: int = 1
    """The blocks of a cluster along the rows and the columns: two at most."""

    @property
    def cluster(self) -> int:
        return self.down * self.across

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (self.rows + self.columns) + self.strips * self.rows
        return 2 * LINE * lines + _GATE_BYTES


_TILINGS = [
    Tiling(128, 256, 4, 2),
    Tiling(128, 256, 4, 2, down=2),
    Tiling(192, 192, 4, 1),
    Tiling(192, 192, 4, 1, across=2),
    Tiling(192, 128, 4, 2),
    Tiling(192, 128, 4, 2, across=2),
    Tiling(128, 192, 4, 3),
    Tiling(128, 192, 4, 3, down=2),
    Tiling(128, 128, 6, 2),
    Tiling(128, 128, 6, 2, across=2),
    Tiling(128, 64, 8, 2),
    Tiling(64, 128, 8, 2),
    Tiling(64, 128, 8, 2, across=2),
    Tiling(64, 64, 8, 2),
]
# In a nanosecond, a multiprocessor multiplies a feature of so many pairs, or copies one of so many
# points, or watches one of so many, or writes so many values.
_MULTIPLIED, _COPIED, _WATCHED, _WRITTEN = 3200, 43, 22, 31
# Copying takes so much longer if lines start at multiples of only so many bytes.
_ASKEW = {16: 1.47, 32: 1.11, 64: 1.11, 128: 1}
# The nanoseconds that it takes to start a tile, and once for clusters.
_STARTING, _CLUSTERING = 500, 1000


class Course(NamedTuple):
    """`Course` in `half_stages.cuh`."""

    tiles: int
    """Those of clusters, with each slice as one."""
    run: int
    lead: int
    """In chunks: the length of a run, and how much shorter each warpgroup's first one is."""
    boxed: int
    """Whether the result has a map."""
    x_bytes: int
    y_bytes: int
    """What is copied to a stage."""
    factors: tuple[tuple[int, int], ...]
    """For each float16 cloud, where its factors are in scratch, and how many a matrix has."""
    divisors: tuple[tuple[int, int, int], ...]
    """The tiles of a problem, of a band, across a band, across the last one, and down."""


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    if not _applies(spec, gpu):
        return
    g, d = spec.sizes["g"], spec.sizes["k"]
    clouds = Clouds.of(spec)
    fewest, most = ceil_div(d, _LONGEST), max(_pair_join.most_slices(spec, g, 1), 1)
    # A tile of float16 may be widened as a whole, and its mirror image must then be so too.
    square = clouds.lifted and spec.params["symmetric"]
    tilings = [z for z in _TILINGS if z.rows == z.columns or not square]
    for tiling in tilings if fewest <= most else ():
        tiles = _count_tiles(spec, tiling)
        filling = (halves * gpu.multiprocessors // (2 * tiles) for halves in (1, 2))
        for count in {min(max(x, fewest), most) for x in (1, *filling)}:
            length = round_up(ceil_div(d, count), LINE)
            cut = Cut(ceil_div(d, length), length)
            fits = clouds.scratch_bytes + _part_bytes(spec, cut) <= _pair_join.room(spec, 1)
            if fits and tiles * count <= MOST and tiling.shared_bytes <= gpu.max_shared:
                choice = spec, gpu, tiling, cut
                yield Way(_time(*choice, clouds), functools.partial(plan, *choice))


def _applies(spec: Spec, gpu: Gpu) -> bool:
    if gpu.capability != 90 or spec.params["form"] != "dot" or spec.working != "float32":
        return False
    points = type_of(spec, X)
    if points not in ("Half", "BFloat16") or type_of(spec, Y) != points:
        return False
    return CTYPE[spec.results[0].dtype] in (points, "float") and max(spec.sizes.values()) <= MOST


def _count_tiles(spec: Spec, tiling: Tiling) -> int:
    g, n, m = (spec.sizes[axis] for axis in "gij")
    clusters = ceil_div(n, tiling.down * tiling.rows) * ceil_div(m, tiling.across * tiling.columns)
    return g * clusters * tiling.cluster


def _part_bytes(spec: Spec, cut: Cut) -> int:
    parts = spec.sizes["g"] * cut.slices * (cut.slices > 1)
    return round_up(parts * _pair_join.part_bytes(spec), 256)


def _copied(tiling: Tiling, clouds: Clouds) -> tuple[int, int]:
    return clouds.x.copied(tiling.rows, tiling.across), clouds.y.copied(tiling.columns, tiling.down)


def _time(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut, clouds: Clouds) -> float:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    waves = ceil_div(_count_tiles(spec, tiling) * cut.slices, gpu.multiprocessors)
    x, y = (_ASKEW[math.gcd(cloud.boxes.strides[0], 128)] for cloud in clouds)
    pairs, (rows, columns) = tiling.rows * tiling.columns, _copied(tiling, clouds)
    points = x * rows / tiling.across + y * columns / tiling.down
    watching = 0 if clouds.lifted else tiling.rows / _WATCHED
    feature = overlapping(pairs / _MULTIPLIED, points / _COPIED, watching)
    products = waves * (cut.length * feature + _STARTING + pairs / _WRITTEN)
    memory = moving(g * (2 * (n + m) * d + n * m * ITEMSIZE[spec.results[0].dtype]), gpu)
    time = LAUNCH + overlapping(products, memory) + _CLUSTERING * (tiling.cluster > 1)
    time += clouds.copying_time(gpu)
    return time + (cut.slices > 1) * (_pair_join.time(spec, gpu, cut, g) - LAUNCH / 2)


def _run(spec: Spec) -> int:
    """In chunks."""
    roots = _STEEP_RUN if spec.params["degree"] > 2 else _RUN
    return max(int(roots * spec.sizes["k"] ** 0.5) // LINE, 1)


def _kernel(spec: Spec, tiling: Tiling, cut: Cut) -> Kernel:
    across = ", ".join(str(cloud.across).lower() for cloud in Clouds.of(spec))
    sizes = ", ".join(map(str, (tiling.rows // 64, *tiling[1:4])))
    sizes += ", " + _COMMON[tiling.down, tiling.across]
    tile, sliced = f"HalfTile<{type_of(spec, X)}, {across}, {sizes}>", cut.slices > 1
    out = CTYPE["float32" if sliced else spec.results[0].dtype]
    flags = f"{sliced}, {cut.length > _run(spec) * LINE}".lower()
    entry = f"pair_halves<{profile_of(spec)}, {tile}, {out}, {flags}>"
    return Kernel("pair_halves.cu", entry, since=90, until=90)


def _divisors(problem: Problem, down: int) -> tuple[tuple[int, int, int], ...]:
    """Each is a `Divisor`: a number, and the multiplier and the shift that divide by it."""
    segments, band, per_segment = problem.segments, problem.band, down * problem.passes
    counts = segments * per_segment, band * per_segment, band, segments % band or band, down
    shifts = (31 + (count - 1).bit_length() for count in counts)
    return tuple(
        (n, ceil_div(1 << shift, n), shift) for n, shift in zip(counts, shifts, strict=True)
    )


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    sliced, window = cut.slices > 1, Window(*(spec.sizes[axis] for axis in "gij"))
    kernel, threads, shared = _kernel(spec, tiling, cut), 2 * tiling.rows + 128, tiling.shared_bytes
    sweep = Sweep(
        kernel, threads, shared, tiling.down * tiling.rows, tiling.across * tiling.columns
    )
    clouds, out = Clouds.of(spec, _part_bytes(spec, cut)), spec.results[0]
    name = f"one product of {'float16' if clouds.lifted else 'bfloat16'} points"
    band = _BAND_COLUMNS // sweep.columns
    problem = lay_out(spec, Method(name, (sweep,), sweep.columns, 1, band=band), window, None)[0]
    problem = problem._replace(passes=cut.slices, pass_width=cut.length)

    rows, columns = _copied(tiling, clouds)
    x, y = clouds.x.in_tiles(rows, tiling.across), clouds.y.in_tiles(columns, tiling.down)
    # Stores are not trusted to stop within 16 bytes.
    narrow = not sliced and out.dtype != "float32" and window.columns % 8 == 0
    result = Boxes.of(RESULT, out, _STRIP_LINES) if narrow else None
    # Both halves of a symmetric matrix must round at the same features.
    lead = 0 if spec.params["symmetric"] else min(_LEAD, (_run(spec) - 1) // 2)
    course = Course(
        problem.blocks(sweep),
        _run(spec),
        lead,
        int(result is not None),
        2 * LINE * rows,
        2 * LINE * columns,
        tuple((cloud.lift.factors, cloud.lift.points) for cloud in clouds),
        _divisors(problem, ceil_div(window.rows, sweep.rows)),
    )
    cluster, constants = tiling.cluster, (course, x, y, result or x)
    grid = min(course.tiles, max(gpu.multiprocessors // cluster, 1)) * cluster
    bind = functools.partial(_pair_plan.bind_to, gpu, problem, shared=shared, cluster=cluster)
    launches = [*clouds.launches(gpu, problem), bind(kernel, grid, threads, *constants)]
    if clouds.scratch_bytes:
        name += f", from {'scaled' if clouds.lifted else 'aligned'} copies"
    if sliced:
        launches.append(_pair_join.bind(spec, gpu, cut, window.batches))
        name += f", in {cut.slices} slices of the features"
    run = _pair_plan.running(spec, problem, ([], [], launches))
    return Plan(run, _part_bytes(spec, cut) + clouds.scratch_bytes, name)
