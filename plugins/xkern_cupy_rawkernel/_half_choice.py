"""Picks the tiling, the slices and the guard of a product in `_pair_halves`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Mapping
from typing import Any

from xkern.plugin import Spec
from xkern_cupy_rawkernel import _half_tiles, _half_times, _pair_halves, _pair_join
from xkern_cupy_rawkernel._boxes import LINE
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._half_tiles import LONGEST, Result, Tiling, guard_of
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_problem import MOST
from xkern_cupy_rawkernel._pair_specs import X, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu

# So many tilings are timed in full: those that would be best if clusters left this share to copy.
_TIMED, _SPARED = 10, 0.5
# The nanoseconds that a second launch adds if the census is sound.
_CHECKING = 1400
# Those that the host needs to allocate scratch, and for each launch after the first.
_ALLOCATING, _ENQUEUING = 800, 6000


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    if not _half_tiles.applies(spec, gpu):
        return
    slices = _pair_join.most_slices(spec, spec.sizes["g"], 1)
    # Without the copy engine, a transpose would be written value by value.
    writable = spec.results[0].dtype == "float32" or Result.of(spec)
    orders = [(spec, slices, _pair_halves.plan)]
    if writable and not spec.params["symmetric"]:
        orders.append((_pair_halves.exchanged(spec), 1, _pair_halves.plan_exchanged))
    other = "widened" if type_of(spec, X) == "Half" else "counted"
    for guard in {}, {other: True}:
        for ordered, most_slices, planner in orders:
            if choices := _choices(ordered, gpu, most_slices, guard):
                time, tiling, cut = min(choices)
                yield Way(time, functools.partial(planner, spec, gpu, tiling, cut))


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
    census = _pair_halves.census_bytes(spec, gpu, tilings[0])
    room = _pair_join.room(spec, 1) - clouds.scratch_bytes - census
    if fewest > most or room < 0:
        return []

    def timed(tiling: Tiling, share: float = 1) -> Iterator[tuple[float, Tiling, Cut]]:
        tiles, resident = tiling.count(spec), _half_tiles.resident(gpu, tiling.cluster)
        filling = (halves * resident // (2 * tiles) for halves in (1, 2))
        for count in {min(max(x, fewest), most) for x in (1, *filling)}:
            cut = _cut(d, count)
            if _pair_halves.part_bytes(spec, cut) <= room and tiles * count <= MOST:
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
    time = _half_times.time(spec, gpu, tiling, cut, clouds, result, share)
    time += clouds.copying_time(gpu)
    counted, sliced = guard_of(spec, tiling) == "kCounted", cut.slices > 1
    time += _pair_join.time(spec, gpu, cut, spec.sizes["g"]) if sliced else _ALLOCATING * counted
    return max(time + _CHECKING * counted, LAUNCH + _ENQUEUING * (counted + sliced))
