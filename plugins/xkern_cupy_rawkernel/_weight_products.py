"""Multiplies kept weights or K by vectors, and G by many vectors, on float64 tensor cores.

`pair_product.cu` packs nothing. Where its tiles would leave the device idle, or the sums are too
long for its runs, the product of `_pair_panels` serves.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, FrozenMap, Layout, Spec
from xkern_cupy_rawkernel import _pair_panels, _panel_methods
from xkern_cupy_rawkernel._double_tiles import Reading, Tiling
from xkern_cupy_rawkernel._pair_methods import TILE_ROWS
from xkern_cupy_rawkernel._pair_problem import Window, strides_of
from xkern_cupy_rawkernel._pair_sides import dense
from xkern_cupy_rawkernel._pair_specs import G, V, X, Y
from xkern_cupy_rawkernel._pair_totals import MOST_ALONG_Y
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, Launch

_TILING = Tiling(64, 64, 32, 32, 128, 4, 2)
_SHARES = {"float32": 0.66, "float64": 0.75}
"""Its time for a pair and a vector, as a share of that by panels."""
_ALONE = 1.5
"""A multiprocessor takes as long over one tile as it would over so many."""
_AXES = "g", "i", "k"
_ROUNDINGS = 96
"""Those that a term may pass through up to 64 features, as in the sums by panels. That is three
quarters of the bound, which then grows as √d."""
# Whatever d is, the bound has room for W to be one float64 sum of so many terms; or of so many
# more in runs, or in float32.
PLAIN_VECTORS, _MOST_VECTORS, _RUN_OF_VECTORS = 128, 1024, 64


class Product(NamedTuple):
    run: Callable[[int, int, int, int], None]
    """Takes the addresses of the weights, the vectors and the dense result, and the stream."""
    scratch_bytes: int
    """Those that it uses, from the weights on."""


class _Sums(NamedTuple):
    """The terms of a run, and those of a segment of runs, which is one launch."""

    run: int
    segment: int


def _sums(spec: Spec, depth: int) -> _Sums | None:
    """With the fewest segments that keep the bound. Float32 has digits to spare."""
    if spec.working == "float32":
        return _Sums(depth, depth)
    roundings = int(_ROUNDINGS * max(math.sqrt(spec.sizes["k"]) / 8, 1))
    run = 1 << (2 * roundings // 3).bit_length() - 1
    for segments in range(1, roundings - run):
        runs = ceil_div(depth, run * segments)
        if run + runs + segments - 1 <= roundings:
            return _Sums(run, run * runs)
    return None


def time_share(spec: Spec, gpu: Gpu, sizes: Mapping[str, int], side: int, width: int) -> float:
    """The time of one side's product in a block of these sizes, as a share of that by panels."""
    g, rows, depth = (sizes[axis] for axis in ("gij" if side == X else "gji"))
    if not _sums(spec, depth) or rows > MOST_ALONG_Y * _TILING.rows:
        return 1
    tiles = g * ceil_div(rows, _TILING.rows) * ceil_div(width, _TILING.columns)
    area = max(ceil_div(tiles, gpu.multiprocessors), _ALONE) * _TILING.rows * _TILING.columns
    by_panels = g * round_up(rows, TILE_ROWS) * width / gpu.multiprocessors
    return min(_SHARES[spec.working] * area / by_panels, 1)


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
    if time_share(spec, gpu, spec.sizes, side, width) < 1:
        weights = Operand(_pair_panels.layout_of(doubles, window))
        left, right = weights.transposed() if side == Y else weights, Operand(vectors).transposed()
        assert left.layout and right.layout
        sums = _sums(spec, left.layout.shape[2])
        assert sums
        return _in_place(spec, gpu, left.layout, right.layout, sums)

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


def suits_panels(spec: Spec, gpu: Gpu, panel: Window) -> bool:
    """Whether a float64 `pair_matmul`'s products with such panels are faster in place."""
    g, n, t = (spec.sizes[axis] for axis in "git")
    if spec.results[0] != dense(spec, g, n, t) or panel.batches > MOST_ALONG_Y:
        return False
    return time_share(spec, gpu, dict(zip("gij", panel, strict=True)), X, t) < 1


def bind_panels(spec: Spec, gpu: Gpu, panel: Window) -> _pair_panels.Product:
    """Those products, for a call that `suits_panels`."""
    (g, n, m, t), vectors = (spec.sizes[axis] for axis in "gijt"), spec.operands[V]
    sums = _sums(spec, m)
    assert sums
    runs = {}
    for size in _pair_panels.sizes_of_panels(spec, panel):
        part = _pair_panels.part_of(spec, dict(zip("gij", size, strict=True)))
        right = Operand(part.operands[V]).transposed().layout
        assert right
        runs[size] = _in_place(spec, gpu, _pair_panels.layout_of(spec, size), right, sums).run
    assert vectors
    step = vectors.strides[0] * ITEMSIZE[vectors.dtype]

    def run(addresses: Sequence[int], scratch: int, stream: int, batch: int, row: int) -> None:
        v, result = addresses[V:]
        size = Window(min(panel.batches, g - batch), min(panel.rows, n - row), m)
        runs[size](scratch, v + batch * step, result + 8 * t * (batch * n + row), stream)

    return _pair_panels.Product(run, _pair_panels.panel_bytes(spec, panel))


def most_vectors(spec: Spec) -> int:
    """Those that a block's W may sum."""
    cotangent = spec.operands[G]
    in_runs = cotangent and cotangent.dtype == "float64"
    return _MOST_VECTORS if in_runs or spec.working == "float32" else PLAIN_VECTORS


def bind_w(spec: Spec, gpu: Gpu) -> Product:
    """A float64 W in runs. G takes the place of the weights."""
    cotangent, vectors = spec.operands[G], spec.operands[V]
    assert cotangent and vectors
    return _in_place(spec, gpu, cotangent, vectors, _Sums(_RUN_OF_VECTORS, _MOST_VECTORS))


def _in_place(spec: Spec, gpu: Gpu, weights: Layout, vectors: Layout, sums: _Sums) -> Product:
    (g, rows, depth), columns = weights.shape, vectors.shape[1]
    tile, shared = _TILING.tile(Reading.of(weights), Reading.of(vectors))
    strides = strides_of(weights, _AXES), strides_of(vectors, _AXES)
    entry = f"pair_product<{tile}, {_TILING.blocks}, {str(spec.working == 'float64').lower()}>"
    assert spec.working == "float64" or depth <= sums.segment, "only a kernel with runs resumes"
    steps = [z.strides[2] * ITEMSIZE[z.dtype] for z in (weights, vectors)]

    def launch_from(start: int) -> Launch:
        length = min(sums.segment, depth - start)
        return gpu.bind(
            Kernel("pair_product.cu", entry, since=80),
            grid=(ceil_div(columns, _TILING.columns), ceil_div(rows, _TILING.rows), g),
            block=_TILING.threads,
            pointers=3,
            constants=((*strides, rows, columns, length, sums.run, int(start > 0)),),
            shared=shared,
        )

    segments = [(start, launch_from(start)) for start in range(0, depth, sums.segment)]

    def run(weights: int, vectors: int, result: int, stream: int) -> None:
        for start, launch in segments:
            launch(stream, weights + start * steps[0], vectors + start * steps[1], result)

    return Product(run, 0)
