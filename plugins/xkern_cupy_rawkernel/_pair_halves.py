"""Plans `pair_halves.cu`: a matrix of a dot form from half-precision points, on Hopper."""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from xkern.plugin import FrozenMap, Plan, Spec
from xkern_cupy_rawkernel import _half_tiles, _pair_join, _pair_plan
from xkern_cupy_rawkernel._boxes import LINE
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._half_tiles import MOST_BLOCKS, Result, Tiling, guard_of, run_of
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import Method, Sweep
from xkern_cupy_rawkernel._pair_problem import Problem, Window, lay_out
from xkern_cupy_rawkernel._pair_specs import profile_of
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, divisor, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

_BAND_COLUMNS = 2048
# A warpgroup ends its runs so many chunks before the one above it, which keeps the cores busy.
_LEAD = 2
_CENSUS_BYTES = 64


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
    firsts: bytes
    """The places of the first tiles."""


def census_bytes(spec: Spec, gpu: Gpu, tiling: Tiling) -> int:
    blocks = _half_tiles.resident(gpu, tiling.cluster) * (guard_of(spec, tiling) == "kCounted")
    return round_up(_CENSUS_BYTES * blocks, 256)


def part_bytes(spec: Spec, cut: Cut) -> int:
    parts = spec.sizes["g"] * cut.slices * (cut.slices > 1)
    return round_up(parts * _pair_join.part_bytes(spec), 256)


def _kernel(spec: Spec, tiling: Tiling, cut: Cut, tile: str, turned: bool, late: bool) -> Kernel:
    sliced = cut.slices > 1
    out = CTYPE["float32" if sliced else spec.results[0].dtype]
    long = cut.length > run_of(spec) * LINE and not tiling.widened
    flags = f"{long}, {sliced}, {turned}, {late}".lower()
    entry = f"pair_halves<{profile_of(spec)}, {tile}, {out}, {flags}>"
    return Kernel("pair_halves.cu", entry, since=90, until=90)


def _divisors(problem: Problem, down: int) -> tuple[tuple[int, int, int], ...]:
    segments, band, per_segment = problem.segments, problem.band, down * problem.passes
    counts = segments * per_segment, band * per_segment, band, segments % band or band, down
    return tuple(map(divisor, counts))


def _firsts(problem: Problem, down: int) -> bytes:
    """Each has the numbers of its problem, column, row and slice, as `Course::place` gives them."""
    segments, band = problem.segments, problem.band
    places = (
        (batch, column, row, part)
        for batch in range(problem.window.batches)
        for first in range(0, segments, band)
        for part in range(problem.passes)
        for row in range(down)
        for column in range(first, min(first + band, segments))
    )
    firsts = itertools.islice(places, MOST_BLOCKS)
    return bytes(itertools.chain.from_iterable(firsts)).ljust(4 * MOST_BLOCKS, b"\0")


class _Scratch(NamedTuple):
    """What follows the parts of any slices."""

    clouds: Clouds
    censuses: int
    nbytes: int

    @classmethod
    def of(cls, spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> _Scratch:
        parts = part_bytes(spec, cut)
        clouds = Clouds.of(spec, parts)
        censuses = parts + clouds.scratch_bytes
        return cls(clouds, censuses, censuses + census_bytes(spec, gpu, tiling))


def _product(
    spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut, scratch: _Scratch, counters: int = 0
) -> tuple[Launch, Problem, int]:
    """With its count of blocks. It is the second product, if so many have left a census."""
    window, clouds = Window(*(spec.sizes[axis] for axis in "gij")), scratch.clouds
    result, threads = None if cut.slices > 1 else Result.of(spec), 128 * (tiling.groups + 1)
    guard = "kRetaken" if counters else guard_of(spec, tiling)
    shares = tiling.shares(spec, clouds) if guard == "kCounted" else ()
    tile = tiling.tile(spec, guard, clouds, shares)
    late = not counters and _half_tiles.is_late(spec, gpu, tiling, result)
    kernel = _kernel(spec, tiling, cut, tile, bool(result and result.turned), late)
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
    down = ceil_div(window.rows, sweep.rows)
    course = Course(
        problem.blocks(sweep),
        run_of(spec),
        lead,
        int(result is not None),
        2 * LINE * rows,
        2 * LINE * columns,
        scratch.censuses,
        counters,
        _divisors(problem, down),
        _firsts(problem, down),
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


def exchanged(spec: Spec) -> Spec:
    """That of the transposed matrix, in the same memory."""
    x, y, *rest = spec.operands
    out = Operand(spec.results[0]).transposed().layout
    assert out
    sizes = FrozenMap(spec.sizes, i=spec.sizes["j"], j=spec.sizes["i"])
    return dataclasses.replace(spec, sizes=sizes, operands=(y, x, *rest), results=(out,))


def plan_exchanged(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    """With the points of x along a tile's columns, whose count has finer steps."""
    found = plan(exchanged(spec), gpu, tiling, cut)
    inner: Any = found.run

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        x, y, *rest = addresses
        inner((y, x, *rest), scratch, stream, by_value)

    def on_numbers(given: Sequence[Any], scratch: int, stream: int) -> None:
        x, y, *rest = given
        inner.on_numbers((y, x, *rest), scratch, stream)

    vars(run)["on_numbers"] = on_numbers
    return Plan(run, found.scratch_bytes, f"{found.description}, transposed")
