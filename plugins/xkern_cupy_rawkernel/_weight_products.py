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

_SMALL = Tiling(64, 64, 32, 32, 128, 4, 2)
_LARGE = {
    "float32": Tiling(128, 128, 64, 32, 128, 3, 1),
    "float64": Tiling(128, 128, 32, 64, 128, 3, 1),
}
_SHARES = {"float32": 0.66, "float64": 0.75}
"""The time of small tiles for a pair and a vector, as a share of that by panels."""
_ALONE = 1.5
"""A multiprocessor takes as long over one of them as it would over so many."""
_LARGE_SHARES, _LARGE_START = {"float32": 0.93, "float64": 0.9}, 50
"""The same for large tiles, as a share of that of small ones. Each takes as long as so many terms
to start and end, since it has its multiprocessor to itself."""
_LARGE_RUN, _LARGE_SHARED = 64, 227 << 10
"""`SharedTotals::kRun`, and the most shared memory that such a tile takes."""
_AXES = "g", "i", "k"
_ROUNDINGS = 96
"""Those that a term may pass through up to 64 features, as in the sums by panels. That is three
quarters of the bound, which then grows as √d."""
# Whatever d is, the bound has room for W to be one float64 sum of so many terms; of so many more in
# float32; and of so many in runs of 64, which round a term as often as that one sum does.
PLAIN_VECTORS, _MOST_VECTORS, _VECTORS_IN_RUNS = 128, 1024, 4096
_VECTOR_BYTES = 256 << 10
"""Of a block's room, for each vector beyond `_MOST_VECTORS`. Less would leave it few points."""


class Product(NamedTuple):
    run: Callable[..., None]
    """Takes the addresses of the weights, the vectors and the dense result, and the stream."""
    scratch_bytes: int
    """Those that it uses, from the weights on."""
    adds: bool = False
    """Whether `run` may also be told to add to the result, which rounds each value once."""


class _Way(NamedTuple):
    tiling: Tiling
    run: int
    segment: int
    """The terms of a run, and those of a segment of runs, which is one launch."""
    area: float
    """A multiprocessor's time for a term, in that for a pair by panels."""


def _way(spec: Spec, gpu: Gpu, shape: Sequence[int], of_w: bool = False) -> _Way | None:
    """The fastest that keeps the bound, for problems, rows, columns and terms of these numbers."""
    (g, rows, columns, depth), working = shape, spec.working
    roundings = PLAIN_VECTORS if of_w else int(_ROUNDINGS * max(math.sqrt(spec.sizes["k"]) / 8, 1))

    def with_tiles(tiling: Tiling, length: int) -> _Way | None:
        # Float32 has digits to spare.
        segment = depth if working == "float32" else _segment(depth, length, roundings)
        if not segment or rows > MOST_ALONG_Y * tiling.rows:
            return None
        tiles = g * ceil_div(rows, tiling.rows) * ceil_div(columns, tiling.columns)
        waves: float = ceil_div(tiles, gpu.multiprocessors)
        if tiling is _SMALL:
            waves = max(waves, _ALONE)
        else:
            terms = round_up(depth, length) + _LARGE_START * ceil_div(depth, segment)
            waves *= _LARGE_SHARES[working] * terms / depth
        return _Way(
            tiling, length, segment, _SHARES[working] * waves * tiling.rows * tiling.columns
        )

    ways = [with_tiles(_SMALL, 1 << (2 * roundings // 3).bit_length() - 1)]
    if gpu.max_shared >= _LARGE_SHARED:
        ways.append(with_tiles(_LARGE[working], _LARGE_RUN))
    return min(filter(None, ways), key=lambda way: way.area, default=None)


def _segment(depth: int, run: int, roundings: int) -> int | None:
    """The longest with which a term is rounded so many times at most."""
    for segments in range(1, roundings - run):
        runs = ceil_div(depth, run * segments)
        if run + runs + segments - 1 <= roundings:
            return run * runs
    return None


def time_share(spec: Spec, gpu: Gpu, sizes: Mapping[str, int], side: int, width: int) -> float:
    """The time of one side's product in a block of these sizes, as a share of that by panels."""
    g, rows, depth = (sizes[axis] for axis in ("gij" if side == X else "gji"))
    way = _way(spec, gpu, (g, rows, width, depth))
    by_panels = g * round_up(rows, TILE_ROWS) * width / gpu.multiprocessors
    return min(way.area / by_panels, 1) if way else 1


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
        return _in_place(spec, gpu, left.layout, right.layout)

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
    runs = {}
    for size in _pair_panels.sizes_of_panels(spec, panel):
        part = _pair_panels.part_of(spec, dict(zip("gij", size, strict=True)))
        right = Operand(part.operands[V]).transposed().layout
        assert right
        runs[size] = _in_place(spec, gpu, _pair_panels.layout_of(spec, size), right).run
    assert vectors
    step = vectors.strides[0] * ITEMSIZE[vectors.dtype]

    def run(addresses: Sequence[int], scratch: int, stream: int, batch: int, row: int) -> None:
        v, result = addresses[V:]
        size = Window(min(panel.batches, g - batch), min(panel.rows, n - row), m)
        runs[size](scratch, v + batch * step, result + 8 * t * (batch * n + row), stream)

    return _pair_panels.Product(run, _pair_panels.panel_bytes(spec, panel))


def most_vectors(spec: Spec, room: int) -> int:
    """Those that a block's W may sum, if the block may take so many bytes."""
    cotangent = spec.operands[G]
    if spec.working == "float32":
        return _MOST_VECTORS
    if cotangent and cotangent.dtype == "float64":
        return min(max(room // _VECTOR_BYTES, _MOST_VECTORS), _VECTORS_IN_RUNS)
    return PLAIN_VECTORS


def bind_w(spec: Spec, gpu: Gpu) -> Product:
    """A float64 W in runs. G takes the place of the weights."""
    cotangent, vectors = spec.operands[G], spec.operands[V]
    assert cotangent and vectors
    return _in_place(spec, gpu, cotangent, vectors, of_w=True)


def _in_place(
    spec: Spec, gpu: Gpu, weights: Layout, vectors: Layout, of_w: bool = False
) -> Product:
    (g, rows, depth), columns = weights.shape, vectors.shape[1]
    way = _way(spec, gpu, (g, rows, columns, depth), of_w)
    assert way
    tiling, totals = way.tiling, "kNoRuns"
    tile, shared = tiling.tile(Reading.of(weights), Reading.of(vectors))
    if spec.working == "float64":
        totals = "kInRegisters" if tiling is _SMALL else "kInShared"
        shared += 8 * tiling.rows * tiling.columns * (tiling is not _SMALL)
    strides = strides_of(weights, _AXES), strides_of(vectors, _AXES)
    entry = f"pair_product<{tile}, {tiling.blocks}, {totals}>"
    steps = [z.strides[2] * ITEMSIZE[z.dtype] for z in (weights, vectors)]

    def launch_from(start: int) -> Launch:
        length = min(way.segment, depth - start)
        return gpu.bind(
            Kernel("pair_product.cu", entry, since=80),
            grid=(ceil_div(columns, tiling.columns), ceil_div(rows, tiling.rows), g),
            block=tiling.threads,
            pointers=4,
            constants=((*strides, rows, columns, length, way.run),),
            shared=shared,
        )

    segments = [(start, launch_from(start)) for start in range(0, depth, way.segment)]

    def multiply(
        weights: int, vectors: int, result: int, stream: int, adding: bool = False
    ) -> None:
        for start, launch in segments:
            factors = weights + start * steps[0], vectors + start * steps[1]
            launch(stream, *factors, result, adding or start > 0)

    return Product(multiply, 0, spec.working == "float64" and len(segments) == 1)
