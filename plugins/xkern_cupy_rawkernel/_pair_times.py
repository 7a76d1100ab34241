"""Estimates, by which the ways to write a kernel matrix are compared.

Times are nanoseconds on an H100, fitted to measurements on it and on an H200. A card with fewer
multiprocessors is taken to have memory that is as much slower.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS, methods
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import Gpu

LAUNCH = 4000
CACHED = 32 << 20
"""L2 keeps a cloud of so many bytes."""
_BYTES = 21
"""What a multiprocessor moves in a nanosecond."""


class Way(NamedTuple):
    time: float
    plan: Callable[[], Plan | Decline]


class _Tiles(NamedTuple):
    """For one feature: a tile of 128 by 128, the least for any tile, and the least for packing."""

    whole: float
    least: float
    packing: float


_DIFFERENCES = {"float32": _Tiles(140, 50, 0), "float64": _Tiles(280, 80, 0)}
_EXPANSION = {"float32": _Tiles(26, 0, 40), "float64": _Tiles(86, 0, 14)}
_ENDING = {"pair_matrix": 3500, "pair_matmul": 1500}
"""What a tile of 128 by 128 takes beside its features."""


def moving(nbytes: float, gpu: Gpu) -> float:
    return nbytes / (_BYTES * gpu.multiprocessors)


def overlapping(*times: float) -> float:
    """That of work which overlaps, but not fully where its parts take about as long."""
    return float(sum(time**4 for time in times) ** 0.25)


def count_tiles(spec: Spec, rows: int, columns: int) -> int:
    """About half of a symmetric matrix's are skipped."""
    g, n, m = (spec.sizes[axis] for axis in "gij")
    tiles = ceil_div(n, rows) * ceil_div(m, columns)
    if spec.params.get("symmetric"):
        tiles = ceil_div(tiles + ceil_div(n, min(rows, columns)), 2)
    return g * tiles


def by_tiles(spec: Spec, gpu: Gpu) -> float:
    """That of `_pair_plan.plan`, with few vectors."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    method = next(methods(spec, gpu))
    sweep, expansion = method.sweeps[0], method.expansion
    costs = (_EXPANSION if expansion else _DIFFERENCES)[spec.working]
    waves = ceil_div(count_tiles(spec, sweep.rows, sweep.columns), gpu.multiprocessors)
    tiles = waves * sweep.rows * sweep.columns / TILE_ROWS**2
    time = (
        LAUNCH
        + d * max(tiles * costs.whole, waves * costs.least)
        + max(tiles, waves / 2) * _ENDING[spec.primitive]
    )
    return time + (preparing_time(spec, gpu, g, n, m) if expansion else 0)


def preparing_time(spec: Spec, gpu: Gpu, g: int, n: int, m: int) -> float:
    """That of the survey and the packing for an expansion, of so many problems and points."""
    points = g * (ceil_div(n, TILE_ROWS) + ceil_div(m, TILE_ROWS)) * TILE_ROWS
    feature = max(_EXPANSION[spec.working].packing, moving(points * 20, gpu))
    return spec.sizes["k"] * feature + LAUNCH * (1 + (spec.params["form"] != "dot") * (5 + g / 8))
