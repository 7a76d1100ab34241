"""Chooses among the three ways to compute `exp_dot`, by a rough model of their times."""

from __future__ import annotations

import math

from xkern.plugin import Plan, Spec
from xkern_cupy_rawkernel import _exp_dot_fused as fused
from xkern_cupy_rawkernel import _exp_dot_product as product
from xkern_cupy_rawkernel import _tensor_product as tensor
from xkern_cupy_rawkernel._exp_dot_problem import Problem
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import Gpu, gpu_for

KERNELS = [
    fused.streams_kernel("float32", 4, 4, "kBare", "kPacked"),
    fused.streams_kernel("float64", 4, 1, "kAny", "kAny"),
    fused.merge_kernel("float32"),
    fused.tiles_kernel("float32", "kPacked"),
    product.factors_kernel("float32", "kBare"),
    product.factors_kernel("float64", "kAny"),
    tensor.Core("SplitByWarpgroups", 4).kernel("exp_dot", "float32"),
    tensor.Core("SplitByWarps", 3).kernel("exp_dot", "float32"),
    tensor.Core("DoubleByWarps", 2).kernel("exp_dot", "float64"),
]

# Cycles of one multiprocessor: for a term in each kernel, for splitting and storing a factor, for
# a result, and for the host to make a launch. Only their ratios matter.
_STREAM_TERM = {"float32": 0.22, "float64": 1.0}
_TILE_TERM = {"float32": 0.07, "float64": 0.12}
_PRODUCT_TERM = {"float32": 0.005, "float64": 0.012}
_FACTOR = 1.0
_RESULT = 1.5
_LAUNCH = 8000


def plan(spec: Spec) -> Plan:
    gpu, problem = gpu_for(spec.device), Problem.of(spec)
    budget = tensor.factor_budget(spec.max_memory)
    tiled = problem.transposed() if problem.result.rows_are_adjacent else problem
    panel = product.largest_panel(tiled, budget) if gpu.capability >= tensor.SINCE else None
    streams, tiles = _streams_cycles(gpu, problem), _tiles_cycles(gpu, tiled)
    if panel and _product_cycles(gpu, tiled, panel) < min(streams, tiles):
        return product.product_plan(gpu, tiled, panel)
    if tiles < streams:
        return fused.tiles_plan(gpu, tiled)
    return fused.streams_plan(gpu, problem, budget)


def _streams_cycles(gpu: Gpu, p: Problem) -> float:
    return p.results * (p.depth * _STREAM_TERM[p.working] + _RESULT) / gpu.multiprocessors


def _tiles_cycles(gpu: Gpu, p: Problem) -> float:
    tiles = p.groups * ceil_div(p.rows, fused.TILE) * ceil_div(p.columns, fused.TILE)
    each = fused.TILE**2 * (max(p.depth, 32) * _TILE_TERM[p.working] + _RESULT)
    return ceil_div(tiles, gpu.multiprocessors) * each


def _product_cycles(gpu: Gpu, p: Problem, panel: product.Panel) -> float:
    area = tensor.TILE_ROWS * tensor.TILE_COLUMNS[p.working]
    waves = ceil_div(math.prod(panel) // area, gpu.multiprocessors)
    multiplying = waves * area * (max(p.depth, 32) * _PRODUCT_TERM[p.working] + _RESULT)
    factors = panel.groups * (min(panel.rows, p.rows) + min(panel.columns, p.columns)) * p.depth
    panels = math.prod(map(ceil_div, (p.groups, p.rows, p.columns), panel))
    return panels * (multiplying + factors * _FACTOR / gpu.multiprocessors + 3 * _LAUNCH)
