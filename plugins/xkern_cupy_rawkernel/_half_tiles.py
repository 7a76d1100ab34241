"""The tilings of half-precision products."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from xkern.plugin import Spec
from xkern_cupy_rawkernel._boxes import LINE, Boxes
from xkern_cupy_rawkernel._half_points import ALIGN, Clouds
from xkern_cupy_rawkernel._pair_problem import MOST
from xkern_cupy_rawkernel._pair_specs import RESULT, X, Y, type_of
from xkern_cupy_rawkernel._patches import Operand
from xkern_cupy_rawkernel._rounding import ceil_div, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu

LONGEST = 2**16
"""The most features of one block, as what is left of the earlier runs adds to the error."""

MOST_BLOCKS = 144
"""`kMostBlocks` in `half_stages.cuh`: the multiprocessors of a whole Hopper chip."""

_CLUSTERS = (2, 1), (1, 2), (2, 2), (4, 1), (1, 4), (4, 2), (2, 4)
_STRIP_LINES = 16
# For the gates and the watchers' reports.
_GATE_BYTES = 512
# For each count of rows, the most columns whose sums fit in the registers.
_WIDEST = {64: 256, 128: 256, 192: 192, 256: 144}
_STEP = 16
WATCHERS = 3
_FEW_STAGES, _MOST_STAGES = 4, 8

# A sum keeps its bound in runs of up to so many times the root of all its features. A power of 3 or
# more multiplies its error, and not all of the bound.
_RUN, _STEEP_RUN = 24, 11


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
    least = ceil_div(points, WATCHERS * tiles)
    return round_up(least, 16 if least > 24 else 8 if least > 4 or across else 4)


def applies(spec: Spec, gpu: Gpu) -> bool:
    is_hopper = gpu.capability == 90 and gpu.multiprocessors <= MOST_BLOCKS
    if not is_hopper or spec.params["form"] != "dot" or spec.working != "float32":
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
