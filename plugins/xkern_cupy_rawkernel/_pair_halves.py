"""Plans `pair_halves.cu`: a matrix of a dot form from half-precision points, on Hopper."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from xkern.plugin import FrozenMap, Plan, Spec
from xkern_cupy_rawkernel import _half_tiles, _pair_join, _pair_plan
from xkern_cupy_rawkernel._boxes import LINE
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._half_tiles import LONGEST, Result, Tiling, guard_of, run_of
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_problem import MOST, Problem, Window, lay_out
from xkern_cupy_rawkernel._pair_specs import X, profile_of, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, divisor, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

_BAND_COLUMNS = 2048
# A warpgroup ends its runs so many chunks before the one above it, which keeps the cores busy.
_LEAD = 2
# So many of the best tilings are also timed in clusters.
_CLUSTERED = 8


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
    """For each lifted cloud, where its factors are in scratch, and how many a matrix has."""
    divisors: tuple[tuple[int, int, int], ...]
    """The tiles of a problem, of a band, across a band, across the last one, and down."""


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    if not _half_tiles.applies(spec, gpu):
        return
    slices = _pair_join.most_slices(spec, spec.sizes["g"], 1)
    # Without the copy engine, a transpose would be written value by value.
    writable = spec.results[0].dtype == "float32" or Result.of(spec)
    orders = [(spec, slices, plan)]
    if writable and not spec.params["symmetric"]:
        orders.append((_exchanged(spec), 1, plan_exchanged))
    for widened in (False, True) if type_of(spec, X) == "Half" else (False,):
        for ordered, most_slices, planner in orders:
            if choices := _choices(ordered, gpu, most_slices, widened):
                time, tiling, cut = min(choices)
                yield Way(time, functools.partial(planner, spec, gpu, tiling, cut))


def _clouds(spec: Spec, widened: bool, offset: int = 0) -> Clouds:
    return Clouds.of(spec, guard_of(spec, widened) == "kLifted", offset)


def _choices(
    spec: Spec, gpu: Gpu, most_slices: int, widened: bool
) -> list[tuple[float, Tiling, Cut]]:
    g, d = spec.sizes["g"], spec.sizes["k"]
    clouds, result = _clouds(spec, widened), Result.of(spec)
    fewest, most = ceil_div(d, LONGEST), max(most_slices, 1)
    room = _pair_join.room(spec, 1) - clouds.scratch_bytes
    copying = clouds.copying_time(gpu)
    if fewest > most or room < 0:
        return []

    def timed(tiling: Tiling) -> Iterator[tuple[float, Tiling, Cut]]:
        tiles = tiling.count(spec)
        filling = (halves * gpu.multiprocessors // (2 * tiles) for halves in (1, 2))
        for count in {min(max(x, fewest), most) for x in (1, *filling)}:
            length = round_up(ceil_div(d, count), LINE)
            cut = Cut(ceil_div(d, length), length)
            if _part_bytes(spec, cut) <= room and tiles * count <= MOST:
                time = copying + _half_tiles.time(spec, gpu, tiling, cut, clouds, result)
                if cut.slices > 1:
                    time += _pair_join.time(spec, gpu, cut, g) - LAUNCH / 2
                yield time, tiling, cut

    tilings = _half_tiles.tilings(spec, gpu, clouds, widened)
    found = sorted(choice for tiling in tilings for choice in timed(tiling))
    for tiling in {tiling for _, tiling, _ in found[:_CLUSTERED] if not widened}:
        found += *timed(tiling._replace(down=2)), *timed(tiling._replace(across=2))
    return found


def _part_bytes(spec: Spec, cut: Cut) -> int:
    parts = spec.sizes["g"] * cut.slices * (cut.slices > 1)
    return round_up(parts * _pair_join.part_bytes(spec), 256)


def _kernel(spec: Spec, tiling: Tiling, cut: Cut, clouds: Clouds, turned: bool) -> Kernel:
    tile, sliced = tiling.tile(guard_of(spec, tiling.widened), clouds), cut.slices > 1
    out = CTYPE["float32" if sliced else spec.results[0].dtype]
    long = cut.length > run_of(spec) * LINE and not tiling.widened
    flags = f"{long}, {sliced}, {turned}".lower()
    entry = f"pair_halves<{profile_of(spec)}, {tile}, {out}, {flags}>"
    return Kernel("pair_halves.cu", entry, since=90, until=90)


def _divisors(problem: Problem, down: int) -> tuple[tuple[int, int, int], ...]:
    segments, band, per_segment = problem.segments, problem.band, down * problem.passes
    counts = segments * per_segment, band * per_segment, band, segments % band or band, down
    return tuple(map(divisor, counts))


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    sliced, window = cut.slices > 1, Window(*(spec.sizes[axis] for axis in "gij"))
    parts, shared = _part_bytes(spec, cut), tiling.shared_bytes
    clouds = _clouds(spec, tiling.widened, parts)
    result, threads = None if sliced else Result.of(spec), 128 * (tiling.groups + 1)
    kernel = _kernel(spec, tiling, cut, clouds, bool(result and result.turned))
    sweep = Sweep(
        kernel, threads, shared, tiling.down * tiling.rows, tiling.across * tiling.columns
    )
    name = _half_tiles.describe(spec, tiling)
    band = _BAND_COLUMNS // sweep.columns
    problem = lay_out(spec, Method(name, (sweep,), sweep.columns, 1, band=band), window, None)[0]
    problem = problem._replace(passes=cut.slices, pass_width=cut.length)

    rows, columns = tiling.copied(clouds)
    x, y = clouds.x.in_tiles(rows, tiling.across), clouds.y.in_tiles(columns, tiling.down)
    # Both halves of a symmetric matrix must round at the same features.
    lead = 0 if spec.params["symmetric"] else min(_LEAD, (run_of(spec) - 1) // 2)
    course = Course(
        problem.blocks(sweep),
        run_of(spec),
        lead,
        int(result is not None),
        2 * LINE * rows,
        2 * LINE * columns,
        tuple((cloud.lift.factors, cloud.lift.points) for cloud in clouds),
        _divisors(problem, ceil_div(window.rows, sweep.rows)),
    )
    cluster, constants = tiling.cluster, (course, x, y, result.boxes if result else x)
    grid = min(course.tiles, max(gpu.multiprocessors // cluster, 1)) * cluster
    bind = functools.partial(_pair_plan.bind_to, gpu, problem, shared=shared, cluster=cluster)
    launches = [*clouds.launches(gpu, problem), bind(kernel, grid, threads, *constants)]
    if clouds.scratch_bytes:
        name += f", from {'scaled' if clouds.lifted else 'aligned'} copies"
    if sliced:
        launches.append(_pair_join.bind(spec, gpu, cut, window.batches))
        name += f", in {cut.slices} slices of the features"
    run = _pair_plan.running(spec, problem, ([], [], launches))
    return Plan(run, parts + clouds.scratch_bytes, name)


def _exchanged(spec: Spec) -> Spec:
    """That of the transposed matrix, in the same memory."""
    x, y, *rest = spec.operands
    out = Operand(spec.results[0]).transposed().layout
    assert out
    sizes = FrozenMap(spec.sizes, i=spec.sizes["j"], j=spec.sizes["i"])
    return dataclasses.replace(spec, sizes=sizes, operands=(y, x, *rest), results=(out,))


def plan_exchanged(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    """With the points of x along a tile's columns, whose count has finer steps."""
    found = plan(_exchanged(spec), gpu, tiling, cut)
    inner: Any = found.run

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        x, y, *rest = addresses
        inner((y, x, *rest), scratch, stream, by_value)

    def on_numbers(given: Sequence[Any], scratch: int, stream: int) -> None:
        x, y, *rest = given
        inner.on_numbers((y, x, *rest), scratch, stream)

    vars(run)["on_numbers"] = on_numbers
    return Plan(run, found.scratch_bytes, f"{found.description}, transposed")
