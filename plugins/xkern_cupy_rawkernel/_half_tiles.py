"""The tilings of `pair_halves.cu`, and estimates of their times."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._half_points import Clouds
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_specs import RESULT
from xkern_cupy_rawkernel._pair_times import LAUNCH, moving, overlapping
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import Gpu

_STRIP_LINES = 16
# For the gates and the watchers' reports.
_GATE_BYTES = 512
# For each count of rows, the most columns whose sums fit in the registers.
_WIDEST = {64: 256, 128: 256, 192: 192, 256: 144}
_STEP = 16
_FEW_STAGES, _MOST_STAGES = 4, 8

# In a nanosecond, a multiprocessor multiplies a feature of so many pairs, or copies one of so many
# points, or watches one of so many, or writes so many values.
_MULTIPLIED, _COPIED, _WATCHED, _WRITTEN = 3200, 43, 28, 31
# Copying takes so much longer if lines start at multiples of only so many bytes.
_ASKEW = {16: 1.47, 32: 1.11, 64: 1.11, 128: 1}
# The nanoseconds that it takes to start a tile, and once for clusters.
_STARTING, _CLUSTERING = 500, 1000
_UNBOXED = 2


class Tiling(NamedTuple):
    """The sizes of a `HalfTile`."""

    rows: int
    columns: int
    stages: int
    strips: int
    down: int = 1
    across: int = 1
    """The blocks of a cluster along the rows and the columns: two at most."""
    widened: bool = False
    """Whether float16 points are multiplied in TF32, and need no scaled copies."""

    @property
    def cluster(self) -> int:
        return self.down * self.across

    @property
    def groups(self) -> int:
        """The warpgroups that multiply."""
        return 2 if self.rows > 192 else self.rows // 64

    @property
    def shared_bytes(self) -> int:
        lines = self.stages * (self.rows + self.columns) + self.strips * 64 * self.groups
        return 2 * LINE * lines + _GATE_BYTES

    def count(self, spec: Spec) -> int:
        """The blocks' tiles, of which the second of a cluster may be empty."""
        g, n, m = (spec.sizes[axis] for axis in "gij")
        down, across = ceil_div(n, self.down * self.rows), ceil_div(m, self.across * self.columns)
        return g * down * across * self.cluster

    def copied(self, clouds: Clouds) -> tuple[int, int]:
        """How many of its rows and columns are copied."""
        return clouds.x.copied(self.rows, self.across), clouds.y.copied(self.columns, self.down)


def _filled(rows: int, columns: int, deep: bool, gpu: Gpu) -> Tiling:
    """Shared memory goes first to the stages of a deep product, and else to the strips."""
    least = Tiling(rows, columns, _FEW_STAGES, 1)
    stage, strip = 2 * LINE * (rows + columns), 2 * LINE * 64 * least.groups
    room = gpu.max_shared - least.shared_bytes
    kept = min(room // stage, 2) * stage * deep
    strips = min((room - kept) // strip, 1 if deep else 2)
    stages = min(_FEW_STAGES + (room - strips * strip) // stage, _MOST_STAGES)
    return Tiling(rows, columns, stages, 1 + strips)


def tilings(spec: Spec, gpu: Gpu, clouds: Clouds, deep: bool, widened: bool) -> Iterator[Tiling]:
    """Each is the narrowest that needs no more tiles, or has whole strips."""
    m = spec.sizes["j"]
    # A tile of float16 may be widened as a whole, and its mirror image must then be so too.
    square = clouds.lifted and spec.params["symmetric"]
    for rows, widest in _WIDEST.items():
        for columns in range(LINE, widest + 1, LINE if clouds.y.across else _STEP):
            needless = columns % LINE and ceil_div(m, columns) == ceil_div(m, columns - _STEP)
            if not needless and (rows == columns or not square):
                yield (alone := _filled(rows, columns, deep, gpu)._replace(widened=widened))
                if not widened:
                    yield from (alone._replace(down=2), alone._replace(across=2))


def result_boxes(spec: Spec) -> Boxes | None:
    """Those of the result, if the copy engine can write it."""
    out = spec.results[0]
    # Stores are not trusted to stop within 16 bytes.
    narrow = out.dtype != "float32" and spec.sizes["j"] % 8 == 0
    return Boxes.of(RESULT, out, _STRIP_LINES) if narrow else None


def time(spec: Spec, gpu: Gpu, tiling: Tiling, cut: Cut, clouds: Clouds) -> float:
    """That of the product alone."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    waves = ceil_div(tiling.count(spec) * cut.slices, gpu.multiprocessors)
    x, y = (_ASKEW[math.gcd(cloud.boxes.strides[0], 128)] for cloud in clouds)
    pairs, (rows, columns) = tiling.rows * tiling.columns, tiling.copied(clouds)
    points = x * rows / tiling.across + y * columns / tiling.down
    watching = 0 if clouds.lifted else min(rows, columns) / _WATCHED
    feature = overlapping(pairs / _MULTIPLIED, points / _COPIED, watching)
    if tiling.widened:
        pairs = min(tiling.rows, round_up(n, LINE)) * min(tiling.columns, round_up(m, 32))
        feature = overlapping(pairs / 800, points / _COPIED)
    written = tiling.rows * ceil_div(tiling.columns, LINE) * LINE
    written *= 1 if cut.slices > 1 or result_boxes(spec) else _UNBOXED
    products = waves * (cut.length * feature + _STARTING + written / _WRITTEN)
    memory = moving(g * (2 * (n + m) * d + n * m * ITEMSIZE[spec.results[0].dtype]), gpu)
    return LAUNCH + overlapping(products, memory) + _CLUSTERING * (tiling.cluster > 1)
