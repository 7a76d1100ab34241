"""Writes a matrix in two bands of rows, where the last wave of its tiles would be nearly empty.

The first band has whole waves. `_pair_dots` spreads the few other rows over the device.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _pair_dots, _pair_plan
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS
from xkern_cupy_rawkernel._pair_times import Way, by_tiles, count_tiles
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import Gpu

# Two bands must promise to be so much faster than one.
_MARGIN = 1.04


def ways(spec: Spec, gpu: Gpu) -> Iterator[Way]:
    g, n, m = (spec.sizes[axis] for axis in "gij")
    tiles = count_tiles(spec, TILE_ROWS, TILE_ROWS)
    rows = (tiles - tiles % gpu.multiprocessors) // ceil_div(m, TILE_ROWS) * TILE_ROWS
    if g > 1 or spec.params["symmetric"] or not 0 < rows < n:
        return
    if rests := list(_pair_dots.ways(_band(spec, n - rows), gpu)):
        band = _band(spec, rows)
        plain = Way(by_tiles(band, gpu), functools.partial(_pair_plan.plan, band))
        first, rest = Way.fastest([plain, *_pair_dots.ways(band, gpu)]), Way.fastest(rests)
        time = _MARGIN * (first.time + rest.time)
        yield Way(time, functools.partial(_plan, spec, rows, first, rest))


def _band(spec: Spec, rows: int) -> Spec:
    def cut(layout: Layout | None) -> Layout:
        assert layout
        return layout._replace(shape=(1, rows, layout.shape[2]))

    return dataclasses.replace(
        spec,
        sizes=FrozenMap(spec.sizes, i=rows),
        operands=(cut(spec.operands[0]), *spec.operands[1:]),
        results=(cut(spec.results[0]),),
    )


def _plan(spec: Spec, rows: int, *bands: Way) -> Plan | Decline:
    first, rest = (band.plan() for band in bands)
    if isinstance(first, Decline):
        return first
    if isinstance(rest, Decline):
        return rest
    layouts = spec.operands[0], spec.results[0]
    to_points, to_result = (rows * z.strides[1] * ITEMSIZE[z.dtype] for z in layouts if z)
    write_first: Any = first.run
    write_rest: Any = rest.run

    def run(addresses: Sequence[int], scratch: int, stream: int, by_value: int = 0) -> None:
        x, *others, result = addresses
        write_first(addresses, scratch, stream, by_value)
        write_rest((x + to_points, *others, result + to_result), scratch, stream, by_value)

    description = f"{first.description}, and after {rows} rows {rest.description}"
    scratch_bytes = max(first.scratch_bytes, rest.scratch_bytes)
    return Plan(_pair_plan.taking_numbers(run), scratch_bytes, description)
