"""Writes K for few points with many features, whose tiles alone would leave the device idle.

Equal slices of one problem's features run as a batch of `_pair_plan`, which leaves a matrix of
squared distances or of dot products for each. `pair_join` adds them and applies the profile.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_join, _pair_plan
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS
from xkern_cupy_rawkernel._pair_specs import GAMMA, SIGMA, C
from xkern_cupy_rawkernel._pair_times import Way, by_tiles
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu

# Slices of a multiple of so many features stay aligned.
_UNIT = 4
_WAVES = 4
# `by_tiles` is so much too low for batches whose points are strided.
_HOPEFUL = 1.2


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    tiles = ceil_div(n, TILE_ROWS) * ceil_div(m, TILE_ROWS)
    # The other half of a budget is for the packed points.
    limit = _pair_join.most_slices(spec, 1, 0.5)
    for most in {min(w * gpu.multiprocessors // tiles, limit) for w in range(1, _WAVES + 1)}:
        if most > 1:
            cut = _even_cut(d, most)
            time = by_tiles(_parts(spec, cut), gpu) + _pair_join.time(spec, gpu, cut, 1)
            yield Way(g * time * _HOPEFUL, functools.partial(plan, spec, gpu, cut))


def _even_cut(features: int, most: int) -> Cut:
    """Nearly `most` slices, such that one of them and the rest are shortest."""
    lengths = (features // count // _UNIT * _UNIT for count in range(most - most // 8, most + 1))
    cuts = (Cut(min(features // length, most), length) for length in lengths)
    return min(cuts, key=lambda x: features - (x.slices - 1) * x.length)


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
        params=FrozenMap(
            spec.params, profile="polynomial" if dot else "squares", degree=int(dot), like=None
        ),
    )


def plan(spec: Spec, gpu: Gpu, found: Cut) -> Plan | Decline:
    used, budget = round_up(found.slices * _pair_join.part_bytes(spec), 256), spec.max_memory
    inner = dataclasses.replace(_parts(spec, found), max_memory=budget and budget - used)
    if isinstance(parts := _pair_plan.plan(inner), Decline):
        return parts
    join, dot = _pair_join.bind(spec, gpu, found, 1), spec.params["form"] == "dot"
    steps = [z.strides[0] * ITEMSIZE[z.dtype] if z else 0 for z in spec.operands[:GAMMA]]
    write_parts: Any = parts.run

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        *operands, result = addresses
        for batch in range(spec.sizes["g"]):
            moved = [at + batch * step for at, step in zip(operands, steps, strict=False)]
            numbers = _pair_plan.PLAIN_DOTS if dot else (moved[SIGMA], 0, 0)
            given = *moved[:SIGMA], *numbers, 0, 0, scratch
            write_parts(given, scratch + used, stream, int(dot or by_value))
            join(stream, *operands[:C], 0, 0, 0, 0, 0, result, 0, scratch, by_value, batch, 0, 0)

    description = f"{parts.description}, in {found.slices} slices of the features"
    return Plan(_pair_plan.taking_numbers(run), used + parts.scratch_bytes, description)
