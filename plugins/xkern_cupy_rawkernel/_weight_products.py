"""Multiplies a block's kept weights by vectors, on float64 tensor cores.

`pair_product.cu` has large tiles and packs nothing. Where those would leave the device idle, or
its runs would be too short, the product of `_pair_panels` serves.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from xkern.plugin import FrozenMap, Layout, Spec
from xkern_cupy_rawkernel import _pair_panels, _panel_methods
from xkern_cupy_rawkernel._double_tiles import Reading, Tiling
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS
from xkern_cupy_rawkernel._pair_problem import Window, strides_of
from xkern_cupy_rawkernel._pair_specs import X, Y
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel

TILINGS = [Tiling(128, 128, 64, 32, 128, 4, 1), Tiling(64, 64, 32, 16, 128, 4, 2)]
# Nanoseconds for a tile of 128 by 128 and a step of the depth: with each tiling, and by panels.
_TIMES, _PANEL_TIME = [78, 95], 114
# What a run's end takes, in steps.
_ENDING = 16
_AXES = "g", "i", "k"


class Product(NamedTuple):
    run: Callable[[int, int, int, int], None]
    """Takes the addresses of the weights, the vectors and the dense result, and the stream."""
    scratch_bytes: int
    """Those that it uses, from the weights on."""


def _run_length(spec: Spec, depth: int) -> int | None:
    """The bound allows √d times as many roundings in a row. Float32 has digits to spare."""
    if spec.working == "float32":
        return power_of_two_above(max(depth, 16))
    run = 1 << int(8 * math.sqrt(spec.sizes["k"])).bit_length() - 1
    return run if run >= 16 and 4 * depth <= run * run else None


def _tiling(spec: Spec, gpu: Gpu, side: int, width: int) -> Tiling | None:
    """That of `pair_product.cu`, if it is the faster."""
    g, rows, depth = (spec.sizes[axis] for axis in ("gij" if side == X else "gji"))
    run = _run_length(spec, depth)

    def time(tiling: Tiling, each: float) -> float:
        tiles = g * ceil_div(rows, tiling.rows) * ceil_div(width, tiling.columns)
        waves = ceil_div(tiles, tiling.blocks * gpu.multiprocessors) * tiling.blocks
        return waves * each * tiling.rows * tiling.columns * (1 + _ENDING / min(run or 1, depth))

    best, tiling = min((time(*each), each[0]) for each in zip(TILINGS, _TIMES, strict=True))
    by_panels = _PANEL_TIME * g * ceil_div(rows, TILE_ROWS) * TILE_ROWS * width
    return tiling if run and best < by_panels / gpu.multiprocessors else None


def bind(spec: Spec, gpu: Gpu, side: int, vectors: Layout, start: int) -> Product:
    """One side's sums over the other's vectors. Its scratch is `start` bytes after the weights."""
    window, width = Window(*(spec.sizes[axis] for axis in "gij")), vectors.shape[2]
    doubles = dataclasses.replace(
        spec,
        primitive="pair_matmul",
        sizes=FrozenMap(spec.sizes, t=width),
        params=FrozenMap(),
        working="float64",
    )
    if tiling := _tiling(spec, gpu, side, width):
        weights = Operand(_pair_panels.layout_of(doubles, window))
        left, right = weights.transposed() if side == Y else weights, Operand(vectors).transposed()
        assert left.layout and right.layout
        return _in_place(spec, gpu, tiling, left.layout, right.layout)

    count, transposed = window[1 + side], side == Y
    method = _panel_methods.on_double_cores(doubles, CTYPE[vectors.dtype], transposed=transposed)
    result = Layout((window.batches, count, width), (count * width, width, 1), "float64", 16)
    layouts = vectors, None, result
    found = _pair_panels.product(
        doubles, gpu, window, method, layouts, start, transposed=transposed
    )

    def run(weights: int, vectors: int, result: int, stream: int) -> None:
        found.run((vectors, 0, result), weights, stream, 0, 0)

    return Product(run, found.end)


def _in_place(spec: Spec, gpu: Gpu, tiling: Tiling, weights: Layout, vectors: Layout) -> Product:
    (g, rows, depth), columns = weights.shape, vectors.shape[1]
    tile, shared = tiling.tile(Reading.of(weights), Reading.of(vectors))
    strides = strides_of(weights, _AXES), strides_of(vectors, _AXES)
    launch = gpu.bind(
        Kernel("pair_product.cu", f"pair_product<{tile}, {tiling.blocks}>", since=80),
        grid=(ceil_div(columns, tiling.columns), ceil_div(rows, tiling.rows), g),
        block=tiling.threads,
        pointers=3,
        constants=((*strides, rows, columns, depth, _run_length(spec, depth)),),
        shared=shared,
    )
    return Product(lambda w, v, out, stream: launch(stream, w, v, out), 0)
