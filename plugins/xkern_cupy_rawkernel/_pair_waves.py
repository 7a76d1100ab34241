"""Plans `pair_waves.cu`: a float64 matrix of distances in many features, in whole waves."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import Plan, Spec
from xkern_cupy_rawkernel import _pair_join, _pair_plan
from xkern_cupy_rawkernel._pair_methods import (
    TILE_ROWS,
    Method,
    has_double_cores,
    longest_sum,
    on_double_cores,
)
from xkern_cupy_rawkernel._pair_problem import Arrangement, arrange
from xkern_cupy_rawkernel._pair_sinks import TILE_THREADS, plain_sink
from xkern_cupy_rawkernel._pair_specs import X, Y, profile_of, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way, moving, preparing_time
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

_PART_BYTES = 8 * TILE_ROWS**2
_CHUNK = 64
# With fewer features, a distance's sums over a whole chunk could miss the bound.
_FEWEST = 1024
# So many counts of slices are offered, each of which nearly fills one more wave.
_CHOICES = 4
_BAND = 12
# The columns of a tile.
_WIDTHS = TILE_ROWS, 112, 96, 80, 64
# The nanoseconds that a block takes for a feature, for a feature of a column, and once.
_FEATURE, _COLUMN, _ENDING = 16, 0.5, 8000


class Waves(NamedTuple):
    """`Waves` in `pair_waves.cu`: how the tiles of a window are shared out."""

    whole: int
    """So many have one block each."""
    rest: int
    slices: int
    length: int
    """Each of the rest has `slices` blocks, with so many features."""
    parts: int
    """The offset in scratch of their products."""

    @property
    def part_bytes(self) -> int:
        return self.rest * self.slices * _PART_BYTES


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    if spec.working != "float64" or spec.params["form"] == "dot" or spec.params["symmetric"]:
        return
    for width in _WIDTHS if spec.sizes["k"] >= _FEWEST else ():
        method = _method(spec, gpu, width)
        if has_double_cores(gpu) and method.sweeps[0].shared <= gpu.max_shared:
            yield from _ways(spec, gpu, method)


def _ways(spec: Spec, gpu: Gpu, method: Method) -> Iterator[Way]:
    # The other half of a budget is for the slices.
    halved = dataclasses.replace(spec, max_memory=spec.max_memory and spec.max_memory // 2)
    found = arrange(halved, method, gpu.multiprocessors)
    tiles, used = found.problem.blocks(method.sweeps[0]), round_up(found.scratch_bytes, 256)
    if spec.max_memory is not None and used > spec.max_memory // 2:
        return
    for waves in _sharings(spec, gpu, tiles, used):
        if waves.part_bytes <= _pair_join.room(spec, 0.5):
            plan = functools.partial(_plan, spec, gpu, method, found, waves)
            yield Way(_time(spec, gpu, found, waves), plan)


def _method(spec: Spec, gpu: Gpu, width: int) -> Method:
    """The usual one, with this module's kernel as its first sweep."""
    usual = on_double_cores(spec, plain_sink(spec, gpu), TILE_ROWS, _CHUNK)
    entry = f"pair_waves<{_clouds(spec)}, {CTYPE[spec.results[0].dtype]}>"
    (sweep, *others), kernel = usual.sweeps, Kernel("pair_waves.cu", entry, since=80)
    return usual._replace(
        name="whole waves of float64 products on tensor cores",
        sweeps=(sweep._replace(kernel=kernel, columns=width), *others),
        longest_segment=width,
        band=_BAND,
    )


def _clouds(spec: Spec) -> str:
    return f"{profile_of(spec)}, {type_of(spec, X)}, {type_of(spec, Y)}"


def _sharings(spec: Spec, gpu: Gpu, tiles: int, parts: int) -> Iterator[Waves]:
    d, wave = spec.sizes["k"], gpu.multiprocessors
    fewest = ceil_div(d, longest_sum(_CHUNK))
    if fewest == 1:
        yield Waves(tiles, 0, 1, d, parts)
    if rest := tiles % wave if fewest == 1 else tiles:
        least = ceil_div(rest * max(fewest, 2), wave)
        for count in {n * wave // rest for n in range(least, least + _CHOICES)}:
            length = round_up(ceil_div(d, count), _CHUNK)
            yield Waves(tiles - rest, rest, ceil_div(d, length), length, parts)


def _time(spec: Spec, gpu: Gpu, found: Arrangement, waves: Waves) -> float:
    d, feature = spec.sizes["k"], _FEATURE + _COLUMN * found.problem.segment_length
    time: float = LAUNCH + sum(
        ceil_div(blocks, gpu.multiprocessors) * (features * feature + _ENDING)
        for blocks, features in ((waves.whole, d), (waves.rest * waves.slices, waves.length))
    )
    if waves.rest:
        time += 2 * LAUNCH + moving(waves.part_bytes, gpu)
    time += preparing_time(spec, gpu, *found.problem.window)
    return time * _pair_plan.count_windows(found.problem)


def _plan(spec: Spec, gpu: Gpu, method: Method, found: Arrangement, waves: Waves) -> Plan:
    (sweep, *others), problem = method.sweeps, found.problem
    launches = _pair_plan.launches(spec, gpu, method._replace(sweeps=tuple(others)), problem)
    bind = functools.partial(_pair_plan.bind_to, gpu, problem)
    grid = waves.whole + waves.rest * waves.slices
    own = [bind(sweep.kernel, grid, sweep.threads, waves, shared=sweep.shared)]
    description = _pair_plan.describe(method, problem)
    if waves.rest:
        join = Kernel("pair_waves.cu", f"pair_waves_join<{_clouds(spec)}>", since=80)
        own.append(bind(join, waves.rest * TILE_ROWS * 32 // TILE_THREADS, TILE_THREADS, waves))
        description += f", with {waves.rest} tiles in {waves.slices} slices"
    # The survey's verdict picks one of the sweeps, so their order does not matter.
    launches[-1].extend(own)
    run = _pair_plan.running(spec, problem, launches)
    return Plan(run, waves.parts + waves.part_bytes, description)
