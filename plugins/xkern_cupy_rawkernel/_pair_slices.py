"""Writes K for few points with many features, whose tiles alone would leave the device idle.

Equal slices of the features run as a batch, which leaves a matrix of squared distances or of dot
products for each. `pair_join` adds them and applies the profile. The error of each part is small
beside that part, so their sum keeps the bound.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_plan
from xkern_cupy_rawkernel._pair_methods import (
    GAMMA,
    SIGMA,
    TILE_ROWS,
    C,
    Method,
    Sweep,
    busiest,
    has_offsets,
    methods,
    profile_of,
)
from xkern_cupy_rawkernel._pair_problem import Window, lay_out
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu, Kernel, Launch, gpu_for

_THREADS = 256
_SHORTEST = 128
# Slices of a multiple of so many features stay aligned.
_UNIT = 4
_WAVES = 4
# What storing a tile costs, and what `pair_join` does, in features of a tile on tensor cores.
_STORING, _JOINING = 150, 300
_PLAIN_DOTS = _pair_plan.as_bits(0, 1, 0)


class Cut(NamedTuple):
    """A few features may be left over."""

    slices: int
    length: int


def plan(spec: Spec) -> Plan | Decline:
    """The plan of `pair_matrix`, in slices if they pay and fit."""
    if refused := _pair_plan.refusal(spec):
        return refused
    found = cut(spec, gpu_for(spec.device))
    return _in_slices(spec, found) if found else _pair_plan.plan(spec)


def cut(spec: Spec, gpu: Gpu) -> Cut | None:
    """The fastest way to slice the features of a matrix, unless it gains little."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    tiles = ceil_div(n, TILE_ROWS) * ceil_div(m, TILE_ROWS)
    limit = d // _SHORTEST
    if spec.max_memory is not None:
        # The other half is for the packed points.
        limit = min(limit, spec.max_memory // 2 // _part_bytes(spec))
    counts = {min(w * gpu.multiprocessors // tiles, limit) for w in range(1, _WAVES + 1)}
    cuts = [_even_cut(d, most) for most in sorted(counts) if most > 1]
    if not cuts or has_offsets(spec):
        return None
    # Problems take turns, each with launches of its own.
    launching = (2 * g - 1) * _JOINING
    time, best = min((g * _time(_parts(spec, x), gpu) + launching, x) for x in cuts)
    return best if time < 0.85 * _time(spec, gpu) else None


def _part_bytes(spec: Spec) -> int:
    return round_up(spec.sizes["i"] * spec.sizes["j"] * ITEMSIZE[spec.working], 256)


def _even_cut(features: int, most: int) -> Cut:
    """Nearly `most` slices, such that one of them and the rest are shortest."""
    lengths = (features // count // _UNIT * _UNIT for count in range(most - most // 8, most + 1))
    cuts = (Cut(min(features // length, most), length) for length in lengths)
    return min(cuts, key=lambda x: features - (x.slices - 1) * x.length)


def _time(spec: Spec, gpu: Gpu) -> float:
    """In features of a tile on tensor cores. Latency keeps a narrow tile from gaining much."""
    method = next(methods(spec, gpu))
    sweep = method.sweeps[0]
    fast = method.expansion or (spec.working, spec.params["form"]) == ("float64", "dot")
    tiles = busiest(spec, gpu, sweep.rows, sweep.columns) / TILE_ROWS**2
    return max(tiles if fast else 2 * tiles, 0.5) * (spec.sizes["k"] + _STORING)


def _parts(spec: Spec, found: Cut) -> Spec:
    """The matrices of one problem's slices."""
    n, m = spec.sizes["i"], spec.sizes["j"]

    def sliced(layout: Layout) -> Layout:
        batch, *row, feature = layout.strides
        shape = found.slices, *layout.shape[1:-1], found.length
        alignment = math.gcd(layout.alignment, batch * ITEMSIZE[layout.dtype])
        return Layout(shape, (found.length * feature, *row, feature), layout.dtype, alignment)

    dot = spec.params["form"] == "dot"
    number = Layout((found.slices,), (0,), spec.working, 16) if dot else None
    return dataclasses.replace(
        spec,
        sizes=FrozenMap(g=found.slices, i=n, j=m, k=found.length),
        operands=(*(z and sliced(z) for z in spec.operands[:GAMMA]), number, number, None, None),
        results=(Layout((found.slices, n, m), (n * m, m, 1), spec.working, 16),),
        params=FrozenMap(spec.params, profile="polynomial" if dot else "squares", degree=int(dot)),
    )


def _join(spec: Spec, gpu: Gpu, found: Cut) -> Launch:
    n, m = spec.sizes["i"], spec.sizes["j"]
    lanes = next((x for x in (32, 8) if x * n * m <= 4096 * gpu.multiprocessors), 1)
    kernel = Kernel("pair_join.cu", f"pair_join<{profile_of(spec)}, {lanes}>")
    sweep = Sweep(kernel, _THREADS, 0, 1, _THREADS // lanes)
    problem = lay_out(spec, Method("", (sweep,), sweep.columns, 1), Window(1, n, m), None).problem
    return _pair_plan.bind_to(gpu, problem, kernel, problem.blocks(sweep), _THREADS, *found)


def _in_slices(spec: Spec, found: Cut) -> Plan | Decline:
    used, budget = found.slices * _part_bytes(spec), spec.max_memory
    inner = dataclasses.replace(_parts(spec, found), max_memory=budget and budget - used)
    if isinstance(parts := _pair_plan.plan(inner), Decline):
        return parts
    join, dot = _join(spec, gpu_for(spec.device), found), spec.params["form"] == "dot"
    steps = [z.strides[0] * ITEMSIZE[z.dtype] if z else 0 for z in spec.operands[:GAMMA]]
    write_parts: Any = parts.run

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        *operands, result = addresses
        for batch in range(spec.sizes["g"]):
            moved = [at + batch * step for at, step in zip(operands, steps, strict=False)]
            numbers = _PLAIN_DOTS if dot else (moved[SIGMA], 0, 0)
            given = *moved[:SIGMA], *numbers, 0, 0, scratch
            write_parts(given, scratch + used, stream, int(dot or by_value))
            join(stream, *operands[:C], 0, 0, 0, 0, 0, result, 0, scratch, by_value, batch, 0, 0)

    description = f"{parts.description}, in {found.slices} slices of the features"
    return Plan(_pair_plan.taking_numbers(run), used + parts.scratch_bytes, description)
