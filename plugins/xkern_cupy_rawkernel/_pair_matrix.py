"""Picks the fastest way to write a kernel matrix."""

from __future__ import annotations

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import (
    _half_choice,
    _half_clusters,
    _pair_dots,
    _pair_plan,
    _pair_shares,
    _pair_slices,
    _pair_waves,
)
from xkern_cupy_rawkernel._pair_methods import FEW_FEATURES, TILE_ROWS
from xkern_cupy_rawkernel._pair_specs import has_offsets
from xkern_cupy_rawkernel._pair_times import Way, by_tiles, count_tiles
from xkern_cupy_rawkernel._runtime import Gpu, gpu_for

# Nanoseconds for a tile of 128 by 128.
_STAGING = {"float32": 1500, "float64": 2200}


def plan(spec: Spec) -> Plan | Decline:
    if refused := _pair_plan.refusal(spec):
        return refused
    gpu = gpu_for(spec.device)
    found = shortcut(spec, gpu, by_tiles(spec, gpu) + _staging_time(spec, gpu))
    if found and isinstance(short := found.plan(), Plan):
        return short
    return _pair_plan.plan(spec)


def _staging_time(spec: Spec, gpu: Gpu) -> float:
    """What `_pair_plan.plan` loses where the other ways store pairs of values from registers."""
    if spec.params["profile"] != "polynomial" or spec.params["symmetric"] or spec.sizes["j"] % 2:
        return 0
    return _STAGING[spec.working] * count_tiles(spec, TILE_ROWS, TILE_ROWS) / gpu.multiprocessors


def shortcut(spec: Spec, gpu: Gpu, limit: float) -> Way | None:
    """The fastest way but `_pair_plan.plan`, if it takes less than `limit`."""
    if spec.sizes["k"] <= FEW_FEATURES or has_offsets(spec):
        return None
    planners = _half_choice, _half_clusters, _pair_dots, _pair_shares, _pair_slices, _pair_waves
    ways = (way for each in planners for way in each.ways(spec, gpu))
    return min((way for way in ways if way.time < limit), key=lambda way: way.time, default=None)
