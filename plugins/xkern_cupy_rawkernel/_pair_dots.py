"""Plans `pair_dots.cu`: K from products on the float64 tensor cores, with nothing packed.

It offers each tiling with several counts of slices of the features, and estimates their times.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan, Spec
from xkern_cupy_rawkernel import _pair_join, _pair_plan
from xkern_cupy_rawkernel._double_tiles import Reading, Tiling
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import Method, Sweep, has_double_cores
from xkern_cupy_rawkernel._pair_problem import MOST, Window, lay_out
from xkern_cupy_rawkernel._pair_specs import SIGMA, profile_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, Way, count_tiles, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

_BAND = 16
# Slices of a multiple of so many features stay aligned, and have whole chunks.
_UNIT = 32
# A float64 distance keeps its bound in slices of up to so many times the root of all its features.
_LONGEST = 40
# With up to so many features, a distance often takes its second pass.
_REPAIRED = {"float32": 32, "float64": 128}

_DOTS = [
    Tiling(64, 128, 64, 32, 128, 3, 2),
    Tiling(64, 64, 32, 16, 128, 4, 2),
    Tiling(32, 32, 16, 16, 128, 3, 4),
    Tiling(32, 32, 32, 32, 128, 2, 8),
    Tiling(16, 128, 16, 32, 128, 3, 3),
    Tiling(128, 16, 32, 16, 128, 3, 3),
    Tiling(16, 64, 16, 16, 256, 3, 3),
    Tiling(64, 16, 16, 16, 256, 3, 3),
    Tiling(16, 16, 16, 16, 128, 3, 12),
]
_LARGEST = Tiling(128, 128, 64, 32, 128, 4, 1)
_SINGLE_DOTS = [Tiling(64, 64, 32, 32, 128, 3, 3), *_DOTS]
_DOUBLE_DOTS = [
    _LARGEST,
    Tiling(96, 128, 48, 32, 128, 4, 1),
    Tiling(96, 96, 48, 24, 128, 4, 1),
    Tiling(64, 96, 32, 48, 128, 4, 2),
    *_DOTS,
]
# These take more registers.
_DISTANCES = [
    Tiling(64, 64, 32, 32, 128, 3, 2),
    Tiling(32, 32, 16, 16, 128, 3, 3),
    Tiling(16, 128, 16, 32, 128, 4, 2),
    Tiling(128, 16, 32, 16, 128, 3, 3),
    Tiling(16, 16, 16, 16, 128, 3, 12),
]


class _Kind(NamedTuple):
    """Nanoseconds for a feature of a pair, and of a point in a warp or in a block."""

    tilings: list[Tiling]
    pair: float
    in_warp: float
    in_block: float
    ending: float
    """What starting and storing a tile takes, in features."""
    fetched: float = 0
    """For a feature of a point that a multiprocessor reads from L2; 0 if it is not known."""


_KINDS = {
    ("dot", "float32"): _Kind(_SINGLE_DOTS, 0.0039, 0, 0.032, 45, 0.08),
    ("dot", "float64"): _Kind(_DOUBLE_DOTS, 0.0035, 0, 0.045, 25, 0.16),
    ("distance", "float32"): _Kind(_DISTANCES, 0.0035, 0.030, 0.024, 100),
    ("distance", "float64"): _Kind(_DISTANCES, 0.0043, 0.027, 0.038, 60),
}
# A warp that has a quarter of a multiprocessor to itself is so much slower than that could be, and
# waits so long for each byte of a point.
_ALONE, _WAIT = 1.2, 2
# In float64, a sigma for each feature raises the time of a point in a warp so much.
_PER_FEATURE = 2
# A block that is alone and under the largest takes so much longer over transposed points.
_TRANSPOSED = 1.05
# It takes so much longer over half-precision points that are read one value at a time.
_SINGLY = 2
# Longer chunks are read in so much of the time, if a block has enough of them.
_LONG_LINES = 0.96
# With so many points on each side, small tiles read each of them so often that L2 sets the pace.
_MANY = 256


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    distance = spec.params["form"] != "dot"
    if not has_double_cores(gpu) or max(n, m) > MOST:
        return
    fewest = (
        ceil_div(d, round_up(int(_LONGEST * d**0.5), _UNIT))
        if distance and spec.working == "float64"
        else 1
    )
    most = max(_pair_join.most_slices(spec, g, 1), 1)
    for tiling in _kind(spec).tilings:
        tiles, slots = count_tiles(spec, *tiling[:2]), tiling.blocks * gpu.multiprocessors
        filling = (quarters * slots // (4 * tiles) for quarters in (1, 2, 4, 8))
        for count in {min(max(x, fewest), most) for x in (1, 2, 3, 4, *filling)}:
            length = round_up(ceil_div(d, count), _UNIT)
            cut = Cut(ceil_div(d, length), length)
            if count >= fewest and tiles * count * 2 <= MOST:
                choice = spec, gpu, tiling, cut
                yield Way(_time(*choice), functools.partial(plan, *choice))


def _kind(spec: Spec) -> _Kind:
    return _KINDS[spec.params["form"], spec.working]


def _is_per_feature(spec: Spec) -> bool:
    sigma = spec.operands[SIGMA]
    return bool(sigma and sigma.strides[-1])


def is_transposed(spec: Spec) -> bool:
    return not all(Reading.of(z).along_depth for z in spec.operands[:SIGMA] if z)


def _time(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> float:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    kind, warps, size = _kind(spec), tiling.threads // 32, ITEMSIZE[spec.working]
    warp = kind.pair * tiling.warp_rows * tiling.warp_columns
    repaired = spec.params["form"] == "distance" and d <= _REPAIRED[spec.working]
    weighed = spec.working == "float64" and _is_per_feature(spec) and not repaired
    in_warp = kind.in_warp * (_PER_FEATURE if weighed else 1)
    warp += in_warp * (tiling.warp_rows + tiling.warp_columns)
    block = warps * warp + kind.in_block * (tiling.rows + tiling.columns)

    def together(blocks: int) -> float:
        return max(block * round_up(blocks * warps, 4) / warps, 4 * _ALONE * warp + _WAIT * size)

    tiles = count_tiles(spec, *tiling[:2])
    blocks = ceil_div(tiles * cut.slices, gpu.multiprocessors)
    points = n / ceil_div(n, tiling.rows) + m / ceil_div(m, tiling.columns)
    fetching = kind.fetched * tiles * points * d / gpu.multiprocessors * (min(n, m) >= _MANY)
    waves, rest = divmod(blocks, tiling.blocks)
    feature = waves * together(tiling.blocks) + (rest and together(rest))
    memory = moving(g * ((n + m) * d + n * m) * size, gpu)
    if tiling.chunk_bytes > 128:
        memory *= _LONG_LINES if cut.length * size >= 8 * tiling.chunk_bytes else 2
    # A block that is alone has no other to hide its barriers and its ending.
    barriers, endings = (1.04, 3) if tiling.blocks == 1 else (1, 1)
    if tiling.blocks == 1 and tiling != _LARGEST and is_transposed(spec):
        barriers *= _TRANSPOSED
    if any(ITEMSIZE[z.dtype] == 2 and not Reading.of(z).packed for z in spec.operands[:SIGMA] if z):
        barriers *= _SINGLY
    length = cut.length * (4 if repaired else barriers) + kind.ending * endings
    time = overlapping(length * feature, memory, fetching)
    return LAUNCH + time + (cut.slices > 1) * _pair_join.time(spec, gpu, cut, g)


def depth_of(spec: Spec, tiling: Tiling) -> int:
    """A chunk's features: no more than it would have in the working type."""
    x = spec.operands[0]
    assert x
    return tiling.chunk_bytes // max(ITEMSIZE[x.dtype], ITEMSIZE[spec.working])


def tile_of(spec: Spec, tiling: Tiling) -> tuple[str, int]:
    """The `DoubleTile`, and its bytes of shared memory."""
    x, y = (Reading.of(z) for z in spec.operands[:SIGMA] if z)
    return tiling._replace(chunk_bytes=depth_of(spec, tiling) * ITEMSIZE[x.dtype]).tile(x, y)


def method(spec: Spec, tiling: Tiling, sliced: bool) -> Method:
    tile, shared = tile_of(spec, tiling)
    out = CTYPE[spec.working if sliced else spec.results[0].dtype]
    flags = f"{sliced}, {_is_per_feature(spec)}".lower()
    entry = f"pair_dots<{profile_of(spec)}, {tile}, {out}, {tiling.blocks}, {flags}>"
    shared = max(shared, 8 * tiling.rows * (tiling.columns + 1))
    sweep = Sweep(Kernel("pair_dots.cu", entry, since=80), tiling.threads, shared, *tiling[:2])
    return Method("one product on float64 tensor cores", (sweep,), sweep.columns, 1, band=_BAND)


def plan(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut) -> Plan:
    sliced, window = cut.slices > 1, Window(*(spec.sizes[axis] for axis in "gij"))
    way = method(spec, tiling, sliced)
    problem = lay_out(spec, way, window, None).problem
    problem = problem._replace(passes=cut.slices, pass_width=cut.length)
    launches = _pair_plan.launches(spec, gpu, way, problem)
    if not sliced:
        return Plan(_pair_plan.running(spec, problem, launches), 0, way.name)
    launches[-1].append(_pair_join.bind(spec, gpu, cut, window.batches))
    return Plan(
        _pair_plan.running(spec, problem, launches),
        window.batches * cut.slices * _pair_join.part_bytes(spec),
        f"{way.name}, in {cut.slices} slices of the features",
    )
