"""The tilings of half-precision products, and estimates of their times in `pair_halves.cu`."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Spec
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._half_points import ALIGN, Clouds
from xkern_cupy_rawkernel._pair_join import Cut
from xkern_cupy_rawkernel._pair_problem import MOST
from xkern_cupy_rawkernel._pair_specs import RESULT, X, Y, type_of
from xkern_cupy_rawkernel._pair_times import LAUNCH, moving, overlapping
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu

LONGEST = 2**16
"""The most features of one block, as what is left of the earlier runs adds to the error."""

MOST_BLOCKS = 144
"""The multiprocessors of a whole Hopper chip."""

_CLUSTERS = (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)
_STRIP_LINES = 16
# For the gates and the watchers' reports.
_GATE_BYTES = 512
# For each count of rows, the most columns whose sums fit in the registers.
_WIDEST = {64: 256, 128: 256, 192: 192, 256: 144}
_STEP = 16
_WATCHERS = 3
_FEW_STAGES, _MOST_STAGES = 4, 8

# A sum keeps its bound in runs of up to so many times the root of all its features. A power of 3 or
# more multiplies its error, and not all of the bound.
_RUN, _STEEP_RUN = 24, 11

# In a nanosecond, a multiprocessor multiplies a feature of so many pairs. Fewer columns take as
# long as so many, since reading the rows then bounds it.
_MULTIPLIED, _NARROWEST = 3500, 100
# The same pairs in TF32, for each count of rows.
_WIDENED = {64: 380, 128: 530, 192: 570, 256: 600}
# It copies a feature of so many points, watches one of so many, writes so many values, or ends the
# runs of so many sums.
_COPIED, _WATCHED, _WRITTEN, _SET_ASIDE = 38, 21, 17, 56
# Watchers that keep up still delay the product, by a nanosecond for a feature of so many points.
_HINDERING = 260
# Copying takes so much longer if lines start in the middle of sectors, and so much of the time for
# points that another block copies.
_ASKEW, _HEARD = 1.35, 0.12
# Writing takes so much longer without the copy engine, and into a transpose.
_UNBOXED, _TURNED = 3, 1.5
# A census takes so many nanoseconds for a chunk, and one more for a feature of so many points.
_HEARING, _COUNTED = 100, 67
# The nanoseconds from freeing a stage until it is full again, and those of starting clusters.
_REFILLING, _CLUSTERING = 750, 1500


class Tiling(NamedTuple):
    """The sizes of a `HalfTile`."""

    rows: int
    columns: int
    stages: int
    strips: int
    down: int = 1
    across: int = 1
    """The blocks of a cluster along the rows and the columns."""
    widened: bool = False
    """Whether float16 points are multiplied in TF32."""
    counted: bool = False
    """Whether bfloat16 points have a census, as other float16 points do, rather than a watch."""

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
        """The blocks' tiles, of which some of a cluster may be empty."""
        g, n, m = (spec.sizes[axis] for axis in "gij")
        down, across = ceil_div(n, self.down * self.rows), ceil_div(m, self.across * self.columns)
        return g * down * across * self.cluster

    def clustered(self) -> Iterator[Tiling]:
        """In each kind of cluster. A box's lines are a multiple of 16, and so share out evenly."""
        return (self._replace(down=down, across=across) for down, across in _CLUSTERS)

    def copied(self, clouds: Clouds) -> tuple[int, int]:
        """How many of its rows and columns are copied."""
        return clouds.x.copied(self.rows, self.across), clouds.y.copied(self.columns, self.down)

    def shares(self, spec: Spec, clouds: Clouds) -> tuple[int, int]:
        """How many of its rows and columns each watcher reads for a census."""
        n, m = spec.sizes["i"], spec.sizes["j"]
        return (
            _share(min(self.rows, n), ceil_div(m, self.columns), clouds.x.across),
            _share(min(self.columns, m), ceil_div(n, self.rows), clouds.y.across),
        )

    def tile(self, spec: Spec, guard: str, clouds: Clouds, shares: Sequence[int] = ()) -> str:
        across = ", ".join(str(cloud.across).lower() for cloud in clouds)
        sizes = *self[:6], *shares
        return f"HalfTile<{type_of(spec, X)}, {guard}, {across}, {', '.join(map(str, sizes))}>"


def _share(points: int, tiles: int, across: bool) -> int:
    """Larger ones come in larger steps, which leaves few units and few kernels."""
    least = ceil_div(points, _WATCHERS * tiles)
    return round_up(least, 16 if least > 24 else 8 if least > 4 or across else 4)


def applies(spec: Spec, gpu: Gpu) -> bool:
    if gpu.capability != 90 or spec.params["form"] != "dot" or spec.working != "float32":
        return False
    points = type_of(spec, X)
    if points not in ("Half", "BFloat16") or type_of(spec, Y) != points:
        return False
    return CTYPE[spec.results[0].dtype] in (points, "float") and max(spec.sizes.values()) <= MOST


@functools.cache
def resident(gpu: Gpu, cluster: int) -> int:
    """The multiprocessors that clusters of so many blocks can have, which differ between cards."""
    if cluster <= 2:
        return max(gpu.multiprocessors // cluster, 1) * cluster
    return max(gpu.resident_blocks(ALIGN, 128, gpu.max_shared, cluster), cluster)


def guard_of(spec: Spec, tiling: Tiling) -> str:
    """The `Guard` of a first product."""
    if type_of(spec, X) == "Half":
        return "kWidened" if tiling.widened else "kCounted"
    return "kCounted" if tiling.counted else "kWatched"


def describe(spec: Spec, tiling: Tiling) -> str:
    points = "float16" if type_of(spec, X) == "Half" else "bfloat16"
    return f"one product of {points} points" + " in TF32" * tiling.widened


def run_of(spec: Spec) -> int:
    """The chunks that tensor cores may sum in one run."""
    roots = _STEEP_RUN if spec.params["degree"] > 2 else _RUN
    return max(int(roots * spec.sizes["k"] ** 0.5) // LINE, 1)


def _filled(rows: int, columns: int, deep: bool, gpu: Gpu) -> Tiling:
    """Shared memory goes first to the stages of a deep product, and else to the strips."""
    least = Tiling(rows, columns, _FEW_STAGES, 1)
    stage, strip = 2 * LINE * (rows + columns), 2 * LINE * 64 * least.groups
    room = gpu.max_shared - least.shared_bytes
    kept = min(room // stage, 2) * stage * deep
    strips = min((room - kept) // strip, 1 if deep else 2)
    stages = min(_FEW_STAGES + (room - strips * strip) // stage, _MOST_STAGES)
    return Tiling(rows, columns, stages, 1 + strips)


def tilings(spec: Spec, gpu: Gpu, clouds: Clouds) -> Iterator[Tiling]:
    """Each is the narrowest that needs no more tiles, or has whole strips."""
    m, deep = spec.sizes["j"], spec.sizes["k"] > run_of(spec) * LINE
    for rows, widest in _WIDEST.items():
        for columns in range(LINE, widest + 1, LINE if clouds.y.across else _STEP):
            needless = columns % LINE and ceil_div(m, columns) == ceil_div(m, columns - _STEP)
            if not needless:
                yield _filled(rows, columns, deep, gpu)


class Result(NamedTuple):
    """How the copy engine writes the result."""

    boxes: Boxes
    turned: bool
    """Whether they are those of its transpose."""

    @classmethod
    def of(cls, spec: Spec) -> Result | None:
        """None if it cannot."""
        out = Operand(spec.results[0])
        for turned, layout in (False, out.layout), (True, out.transposed().layout):
            assert layout
            # Stores are not trusted to stop within 16 bytes.
            narrow = layout.dtype != "float32" and layout.shape[2] % 8 == 0
            if narrow and (boxes := Boxes.of(RESULT, layout, _STRIP_LINES)):
                return cls(boxes, turned)
        return None


def is_late(spec: Spec, gpu: Gpu, tiling: Tiling, result: Result | None) -> bool:
    """Whether a first product writes a tile while it multiplies the next."""
    several = tiling.count(spec) > resident(gpu, tiling.cluster)
    return several and result is not None and not tiling.widened


def copied_points(tiling: Tiling, clouds: Clouds) -> float:
    """Copying a tile's points takes as long as so many in aligned lines would."""
    return sum(
        points * (_ASKEW if cloud.boxes.strides[0] % 32 else 1) * (_HEARD + (1 - _HEARD) / blocks)
        for cloud, points, blocks in zip(
            clouds, tiling.copied(clouds), (tiling.across, tiling.down), strict=True
        )
    )


def _feature_time(spec: Spec, tiling: Tiling, clouds: Clouds, share: float) -> float:
    copying = share * copied_points(tiling, clouds) / _COPIED
    if tiling.widened:
        rows = min(tiling.rows, round_up(spec.sizes["i"], LINE))
        pairs = rows * min(tiling.columns, round_up(spec.sizes["j"], 32))
        return overlapping(pairs / _WIDENED[rows], copying)
    multiplying = tiling.rows * max(tiling.columns, _NARROWEST) / _MULTIPLIED
    if guard_of(spec, tiling) == "kCounted":
        read = _WATCHERS * sum(tiling.shares(spec, clouds))
        watching = _HEARING / LINE + read / _COUNTED
    else:
        read = min(tiling[:2])
        watching = read / _WATCHED
    waiting = _REFILLING / LINE / (tiling.stages - 1)
    return overlapping(multiplying, copying, watching, waiting) + read / _HINDERING


def time(
    spec: Spec,
    gpu: Gpu,
    tiling: Tiling,
    cut: Cut,
    clouds: Clouds,
    result: Result | None,
    share: float,
) -> float:
    """That of the product alone, if it copied only that share of its points."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    size = ITEMSIZE[spec.results[0].dtype]
    writing = tiling.rows * round_up(tiling.columns, LINE) / _WRITTEN
    if cut.slices == 1 and size == 2:
        writing *= _UNBOXED if result is None else _TURNED if result.turned else 1
    runs = 1 if tiling.widened else ceil_div(cut.length, run_of(spec) * LINE)
    tile = cut.length * _feature_time(spec, tiling, clouds, share)
    tile += writing
    tile += (runs - 1) * tiling.rows * tiling.columns / _SET_ASIDE
    products = ceil_div(tiling.count(spec) * cut.slices, resident(gpu, tiling.cluster)) * tile
    memory = moving(g * (2 * (n + m) * d + n * m * size), gpu)
    return LAUNCH + overlapping(products, memory) + _CLUSTERING * (tiling.cluster > 1)
