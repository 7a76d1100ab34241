"""Plans `pair_halves.cu`: a matrix of a dot form from half-precision points, on Hopper."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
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
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

_BAND_COLUMNS = 2048
# A warpgroup ends its runs so many chunks before the one above it, which keeps the cores busy.
_LEAD = 2
# So many tilings are timed in full: those that would be best if clusters left this share to copy.
_TIMED, _SPARED = 10, 0.7
_CENSUS_BYTES = 64
# The nanoseconds that a second launch adds if the census is sound, and the least that the host
# needs for both.
_CHECKING, _TWO_LAUNCHES = 3700, 13_500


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
    censuses: int
    counters: int
    """Where the censuses are in scratch, and how many blocks have left one."""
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
    other = "widened" if type_of(spec, X) == "Half" else "counted"
    for guard in {}, {other: True}:
        for ordered, most_slices, planner in orders:
            if choices := _choices(ordered, gpu, most_slices, guard):
                time, tiling, cut = min(choices)
                yield Way(time, functools.partial(planner, spec, gpu, tiling, cut))


def _census_bytes(spec: Spec, gpu: Gpu, tiling: Tiling) -> int:
    blocks = _half_tiles.resident(gpu, tiling.cluster) * (guard_of(spec, tiling) == "kCounted")
    return round_up(_CENSUS_BYTES * blocks, 256)


def _cut(d: int, most: int) -> Cut:
    """The last slice has a whole chunk if it can, as a census of a few features proves little."""
    length = round_up(ceil_div(d, most), LINE)
    while 0 < d % length < LINE and length < min(d, LONGEST):
        length += LINE
    return Cut(ceil_div(d, length), length)


def _choices(
    spec: Spec, gpu: Gpu, most_slices: int, guard: Mapping[str, Any]
) -> list[tuple[float, Tiling, Cut]]:
    """`guard` has fields of their tilings."""
    d, clouds, result = spec.sizes["k"], Clouds.of(spec), Result.of(spec)
    tilings = [tiling._replace(**guard) for tiling in _half_tiles.tilings(spec, gpu, clouds)]
    fewest, most = ceil_div(d, LONGEST), max(most_slices, 1)
    census = _census_bytes(spec, gpu, tilings[0])
    room = _pair_join.room(spec, 1) - clouds.scratch_bytes - census
    if fewest > most or room < 0:
        return []

    def timed(tiling: Tiling, share: float = 1) -> Iterator[tuple[float, Tiling, Cut]]:
        tiles, resident = tiling.count(spec), _half_tiles.resident(gpu, tiling.cluster)
        filling = (halves * resident // (2 * tiles) for halves in (1, 2))
        for count in {min(max(x, fewest), most) for x in (1, *filling)}:
            cut = _cut(d, count)
            if _part_bytes(spec, cut) <= room and tiles * count <= MOST:
                yield _time(spec, gpu, tiling, cut, clouds, result, share), tiling, cut

    if tilings[0].widened:
        return [choice for tiling in tilings for choice in timed(tiling)]
    ranked = sorted(choice for tiling in tilings for choice in timed(tiling, _SPARED))
    best = list(dict.fromkeys(tiling for _, tiling, _ in ranked))[:_TIMED]
    return [x for tiling in best for each in (tiling, *tiling.clustered()) for x in timed(each)]


def _time(
    spec: Spec,
    gpu: Gpu,
    tiling: Tiling,
    cut: Cut,
    clouds: Clouds,
    result: Result | None,
    share: float = 1,
) -> float:
    time = _half_tiles.time(spec, gpu, tiling, cut, clouds, result, share)
    time += clouds.copying_time(gpu)
    if cut.slices > 1:
        time += _pair_join.time(spec, gpu, cut, spec.sizes["g"]) - LAUNCH / 2
    if guard_of(spec, tiling) == "kCounted":
        time = max(time + _CHECKING, _TWO_LAUNCHES + LAUNCH * (cut.slices > 1))
    return time


def _part_bytes(spec: Spec, cut: Cut) -> int:
    parts = spec.sizes["g"] * cut.slices * (cut.slices > 1)
    return round_up(parts * _pair_join.part_bytes(spec), 256)


def _kernel(spec: Spec, tiling: Tiling, cut: Cut, tile: str, turned: bool) -> Kernel:
    sliced = cut.slices > 1
    out = CTYPE["float32" if sliced else spec.results[0].dtype]
    long = cut.length > run_of(spec) * LINE and not tiling.widened
    flags = f"{long}, {sliced}, {turned}".lower()
    entry = f"pair_halves<{profile_of(spec)}, {tile}, {out}, {flags}>"
    return Kernel("pair_halves.cu", entry, since=90, until=90)


def _divisors(problem: Problem, down: int) -> tuple[tuple[int, int, int], ...]:
    segments, band, per_segment = problem.segments, problem.band, down * problem.passes
    counts = segments * per_segment, band * per_segment, band, segments % band or band, down
    return tuple(map(divisor, counts))


class _Scratch(NamedTuple):
    """What follows the parts of any slices."""

    clouds: Clouds
    censuses: int
    nbytes: int

    @classmethod
    def of(cls, spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> _Scratch:
        parts = _part_bytes(spec, cut)
        clouds = Clouds.of(spec, parts)
        censuses = parts + clouds.scratch_bytes
        return cls(clouds, censuses, censuses + _census_bytes(spec, gpu, tiling))


def _product(
    spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut, scratch: _Scratch, counters: int = 0
) -> tuple[Launch, Problem, int]:
    """With its count of blocks. It is the second product, if so many have left a census."""
    window, clouds = Window(*(spec.sizes[axis] for axis in "gij")), scratch.clouds
    result, threads = None if cut.slices > 1 else Result.of(spec), 128 * (tiling.groups + 1)
    guard = "kRetaken" if counters else guard_of(spec, tiling)
    tile = tiling.tile(
        spec, guard, clouds, tiling.shares(spec, clouds) if guard == "kCounted" else ()
    )
    kernel = _kernel(spec, tiling, cut, tile, bool(result and result.turned))
    shared, cluster = tiling.shared_bytes, tiling.cluster
    sweep = Sweep(
        kernel, threads, shared, tiling.down * tiling.rows, tiling.across * tiling.columns
    )
    band = _BAND_COLUMNS // sweep.columns
    problem = lay_out(spec, Method("", (sweep,), sweep.columns, 1, band=band), window, None)[0]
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
        scratch.censuses,
        counters,
        _divisors(problem, ceil_div(window.rows, sweep.rows)),
    )
    constants = course, x, y, result.boxes if result else x
    grid = min(course.tiles * cluster, _half_tiles.resident(gpu, cluster))
    bind = functools.partial(_pair_plan.bind_to, gpu, problem, shared=shared, cluster=cluster)
    return bind(kernel, grid, threads, *constants), problem, grid


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    scratch, name = _Scratch.of(spec, gpu, tiling, cut), _half_tiles.describe(spec, tiling)
    first, problem, blocks = _product(spec, gpu, tiling, cut, scratch)
    launches = [*scratch.clouds.launches(gpu, problem), first]
    if guard_of(spec, tiling) == "kCounted":
        single = tiling._replace(down=1, across=1)
        launches.append(_product(spec, gpu, single, cut, scratch, blocks)[0])
        name += ", with a census"
    if not scratch.clouds.are_boxed:
        name += ", from aligned copies"
    if cut.slices > 1:
        launches.append(_pair_join.bind(spec, gpu, cut, spec.sizes["g"]))
        name += f", in {cut.slices} slices of the features"
    return Plan(_pair_plan.running(spec, problem, ([], [], launches)), scratch.nbytes, name)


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
