"""Picks the fastest way to write a kernel matrix."""

from __future__ import annotations

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import (
    _pair_dots,
    _pair_halves,
    _pair_plan,
    _pair_shares,
    _pair_slices,
    _pair_waves,
)
from xkern_cupy_rawkernel._pair_methods import FEW_FEATURES
from xkern_cupy_rawkernel._pair_specs import has_offsets
from xkern_cupy_rawkernel._pair_times import Way, by_tiles
from xkern_cupy_rawkernel._runtime import Gpu, gpu_for


def plan(spec: Spec) -> Plan | Decline:
    if refused := _pair_plan.refusal(spec):
        return refused
    gpu = gpu_for(spec.device)
    found = shortcut(spec, gpu, by_tiles(spec, gpu))
    if found and isinstance(short := found.plan(), Plan):
        return short
    return _pair_plan.plan(spec)


def shortcut(spec: Spec, gpu: Gpu, limit: float) -> Way | None:
    """The fastest way but `_pair_plan.plan`, if it takes less than `limit`."""
    if spec.sizes["k"] <= FEW_FEATURES or has_offsets(spec):
        return None
    planners = _pair_dots, _pair_halves, _pair_shares, _pair_slices, _pair_waves
    ways = (way for each in planners for way in each.ways(spec, gpu))
    return min((way for way in ways if way.time < limit), key=lambda way: way.time, default=None)
