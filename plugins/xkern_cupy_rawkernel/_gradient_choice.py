"""Whether a gradient takes less time by kept weights than by passes of fused tiles.

Times are nanoseconds, as in `_pair_times`.
"""

from __future__ import annotations

import dataclasses
import math
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, FrozenMap, Plan, Spec
from xkern_cupy_rawkernel import _pair_blocks, _pair_sides
from xkern_cupy_rawkernel._pair_blocks import Sizes
from xkern_cupy_rawkernel._pair_methods import FEW_VECTORS, TILE_ROWS, double_passes, methods
from xkern_cupy_rawkernel._pair_specs import (
    PRODUCT,
    TOTALS,
    V,
    given_scores,
    power_of,
    vector_count,
    without_scores,
)
from xkern_cupy_rawkernel._pair_times import LAUNCH, by_tiles, count_tiles, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu
from xkern_cupy_rawkernel._weight_products import time_share
from xkern_cupy_rawkernel._weight_scratch import Work


class _Moment(NamedTuple):
    """For one feature: a tile of 128 by 128, and the least for any tile."""

    whole: float
    least: float
    ending: float
    """What a tile takes beside its features, in features."""
    launches: float
    points: float = 0
    """The bytes that are moved for a coordinate."""


# By whether it expands.
_MOMENTS = {
    ("float32", True): _Moment(72, 119, 44, 8, 39),
    ("float32", False): _Moment(930, 260, 1, 4),
    ("float64", False): _Moment(1380, 390, 4, 4),
}
# An expanded moment of dot products takes so much longer than that of distances.
_DOTS = 1.2


class _Kept(NamedTuple):
    """For one feature of a tile of 128 by 128: its s, and a product with its weights."""

    scores: float
    product: float
    pairs: float
    points: float
    each_side: float
    """The bytes that are moved for a pair; and for a coordinate, to write s and for a product."""
    launches: float


_KEPT = {"float32": _Kept(40, 105, 31, 42, 39, 22), "float64": _Kept(82, 110, 42, 56, 30, 17)}
# What each product adds: the bytes for a pair, and launches.
_PANEL_BYTES, _PRODUCT_LAUNCHES = 8, 7
# Those that write s, and what keeping it from the forward pass takes on the host.
_SCORE_LAUNCHES, _KEEPING_LAUNCHES = 5, 5


def kept_plan(spec: Spec, gpu: Gpu) -> Plan | None:
    """The plan by kept weights, if it fits and is faster than passes."""
    block = _pair_blocks.cut(spec, gpu)
    if block is None or not _pays(spec, gpu, block):
        return None
    found = _pair_blocks.plan(spec, gpu, block)
    return found if isinstance(found, Plan) else None


def repays_keeping_scores(spec: Spec, gpu: Gpu) -> bool:
    """Whether the gradients of both sides gain more from s than keeping it takes."""
    (g, n, m, d), scores = (spec.sizes[axis] for axis in "gijk"), spec.results[1]
    shapes = (g, n, d), (g, m, d), (g, d)
    pairs, vectors = spec.result_axes[1], (("g", "j", "t"), ("g", "i", "t"))
    given = dataclasses.replace(
        spec,
        primitive="pair_gradient",
        sizes=FrozenMap(spec.sizes, t=1),
        operands=(*spec.operands[:V], None, None, scores, scores),
        operand_axes=(*spec.operand_axes[:V], *vectors, pairs, pairs),
        results=tuple(_pair_sides.dense(spec, *shape) for shape in shapes),
        params=FrozenMap(spec.params, per_feature=False, symmetric=False),
        hints=FrozenMap(unread=(TOTALS,), same_points=spec.params.get("symmetric", False)),
    )
    block, plain = _pair_blocks.cut(given, gpu), without_scores(given)
    if block is None:
        return False
    # It writes s and reads it. A product with many vectors would do as much with K.
    transfers = 1 if double_passes(spec, gpu) > 1 else 2
    nbytes = transfers * g * n * m * ITEMSIZE[spec.working]
    keeping = LAUNCH * _KEEPING_LAUNCHES + moving(nbytes, gpu)
    otherwise = min(_kept_time(plain, gpu, block), _passes_time(plain, gpu))
    return keeping + _kept_time(given, gpu, block) < otherwise


def _pays(spec: Spec, gpu: Gpu, block: Sizes) -> bool:
    return _kept_time(spec, gpu, block) < _passes_time(spec, gpu)


def _passes_time(spec: Spec, gpu: Gpu) -> float:
    if spec.primitive == "pair_moment":
        return _pass_time(spec, gpu)
    return sum(_pass_time(each.spec, gpu) for each in _pair_sides.passes(spec))


def _pass_time(spec: Spec, gpu: Gpu) -> float:
    method = next(methods(spec, gpu))
    sweep, turns = method.sweeps[0], ceil_div(vector_count(spec), method.pass_width)
    if not power_of(spec):
        return turns * by_tiles(spec, gpu)
    costs = _MOMENTS[spec.working, bool(method.expansion)]
    waves = ceil_div(turns * count_tiles(spec, sweep.rows, sweep.columns), gpu.multiprocessors)
    feature = max(waves * costs.whole * sweep.rows * sweep.columns / TILE_ROWS**2, costs.least)
    feature *= _DOTS if method.expansion and spec.params["form"] == "dot" else 1
    depth = spec.sizes["k"] + min(vector_count(spec), method.pass_width) + costs.ending
    coordinates = spec.sizes["g"] * (spec.sizes["i"] + spec.sizes["j"]) * spec.sizes["k"]
    return LAUNCH * costs.launches + depth * feature + moving(costs.points * coordinates, gpu)


def _kept_time(spec: Spec, gpu: Gpu, block: Sizes) -> float:
    work, sizes = _pair_blocks.work_of(spec), _pair_blocks.sizes_of(spec)
    count = math.prod(sizes[axis] / block[axis] for axis in "gijt")
    if not work.both_ways:
        return count * _block_time(spec, gpu, block, work)
    diagonal = count * block["i"] / sizes["i"]
    time = diagonal * _block_time(spec, gpu, block, work._replace(diagonal=True))
    return time + (count - diagonal) / 2 * _block_time(spec, gpu, block, work)


def _block_time(spec: Spec, gpu: Gpu, block: Sizes, work: Work) -> float:
    (g, n, m, t), d, costs = (block[axis] for axis in "gijt"), spec.sizes["k"], _KEPT[spec.working]
    many, multiplies, sides = t > FEW_VECTORS, len(spec.results) > PRODUCT, len(work.multiplied)
    tiles = g * round_up(n, TILE_ROWS) * round_up(m, 32) / TILE_ROWS**2 / gpu.multiprocessors
    scored = not given_scores(spec)
    arithmetic = costs.scores * (scored * d / (1 + work.diagonal) + t * many)
    shares = sum(time_share(spec, gpu, block, side, d) for side in work.multiplied)
    arithmetic += costs.product * (shares * d + multiplies * t)
    matrices = costs.pairs * (1 + many / 2) + _PANEL_BYTES * (sides + multiplies)
    nbytes = g * (
        n * m * matrices + (costs.points * scored + costs.each_side * sides) * (n + m) * d
    )
    launches = costs.launches + _PRODUCT_LAUNCHES * (sides + multiplies + many / 2)
    launches -= _SCORE_LAUNCHES * (not scored)
    return overlapping(LAUNCH * launches, tiles * arithmetic + moving(nbytes, gpu))
