"""A call of `_pair_across` with either set of points in vectors, and what an item of it costs."""

from __future__ import annotations

from xkern.plugin import Spec
from xkern_numba_cpu._pair_across_tiles import FEW_SUMS, HEIGHT
from xkern_numba_cpu._pair_blocks import VECTORS
from xkern_numba_cpu._pair_call import RESULT, X, Y
from xkern_numba_cpu._pair_sides import DISTANT_BYTES, READING_COST, Sides
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import AVX512, INTEL_AVX512
from xkern_numba_cpu._transposes import MOST_ZIPPED

LINE = 64
RUN = 256
# The most rows that meet a transposed Y where it lies. Unless the features are enough for
# segments, it is these in float32 and in float64.
_ROWS_IN_PLACE, _ROWS_IF_SHORT = 96 if AVX512 else 64, {4: 48, 8: 32}
# What stays in the first-level cache, and in the second.
NEAR_BYTES, FAR_BYTES = 16 << 10, (512 if AVX512 else 192) << 10
# Features a multiple of this far apart fall into at most four sets of the first-level cache, each
# of so many lines.
_CROWDING_BYTES, _WAYS = 1024, 8
# Of jumping to the next feature in a range of a transposed Y. It keeps the threads' ranges long.
_STREAM_COST = 200
# Of starting a row of the result afresh in each range.
_ROW_COST = 200
# Of packing a vector that need not be transposed.
_PACKING_COST = 5
# With Intel's AVX-512, tiles of so many rows read a transposed Y in place, if the caches hold it.
_ROWS_UNPACKED = 256 if INTEL_AVX512 else 0
# Up to so many bytes of points, many cores mostly find them in their own caches.
_CACHED_BYTES = 12 << 20
# The fewest features that repay storing a segment's sums, for each row up to `SEGMENT_ROWS`.
SEGMENT, SEGMENT_ROWS = 128, 4


class Across(Sides):
    @property
    def width(self) -> int:
        return VECTORS * self.lanes

    @property
    def units(self) -> tuple[int, int]:
        """The rows and the columns of items are multiples of these."""
        return HEIGHT, self.width

    def near_features(self, which: int) -> int:
        """How many features of transposed points lie within the first-level cache."""
        return NEAR_BYTES // max(abs(self.strides(which)[1]) * self.itemsize, 1)

    def is_spread(self, which: int) -> bool:
        """Whether a short run of transposed points reaches beyond that."""
        return self.near_features(which) < min(self.k, RUN // 4)

    def is_crowded(self, which: int) -> bool:
        return self.strides(which)[1] * self.itemsize % _CROWDING_BYTES == 0

    def is_light(self, which: int) -> bool:
        """Whether the second-level cache serves transposed points as fast as a copy of them."""
        crowded = self.is_crowded(which) and self.k > _WAYS
        return self.size <= 2 * FAR_BYTES and not crowded

    def repays_a_copy(self, which: int) -> bool:
        return self.is_spread(which) and not self.is_light(which)

    @property
    def interleaved(self) -> bool:
        sums = (1 << (self.i - 1).bit_length()) * ceil_div(self.j % self.width, self.lanes)
        return 0 < sums <= FEW_SUMS

    @property
    def rows_in_place(self) -> int:
        short = self.k < 2 * SEGMENT * SEGMENT_ROWS
        return _ROWS_IF_SHORT[self.itemsize] if short else _ROWS_IN_PLACE

    @property
    def packed(self) -> bool:
        transposed = self.strides(Y)[0] == 1 or self.j == 1
        return not transposed or (self.repays_a_copy(Y) and self.i > self.rows_in_place)

    @property
    def cached(self) -> bool:
        return self.size <= _CACHED_BYTES

    @property
    def rows_unpacked(self) -> int:
        """The most rows of a tile that would not repay the packing of Y, though all rows would."""
        readable = self.packed and self.strides(Y)[0] == 1 and not self.is_crowded(Y)
        return _ROWS_UNPACKED * (self.cached and readable)

    @property
    def direct(self) -> bool:
        return self.strides(RESULT)[1] == 1 or self.j == 1

    @property
    def distant(self) -> bool:
        return not self.packed and self.g * self.j * self.k * self.itemsize > DISTANT_BYTES

    @property
    def pitch(self) -> int:
        """Of the stored sums of a segment."""
        return round_up(self.j, LINE // self.itemsize)

    @property
    def segment_bytes(self) -> int:
        return self.g * self.i * self.pitch * self.itemsize

    @property
    def whole_cost(self) -> int:
        return self.g * self.cost(self.i, self.j, self.k)

    def cost(self, rows: int, columns: int, k: int) -> int:
        vectors, (step, stride) = ceil_div(columns, self.lanes), self.strides(Y)
        # A lone vector waits for its sums.
        per_vector = max(rows + 1, READING_COST * self.distant, 3)
        total = per_vector * (vectors + 0.4 * (vectors % VECTORS == 1)) * (k + 6)
        if self.packed:
            moving = 0 if step == 1 else 1 if stride == 1 else self.lanes
            total += vectors * k * (_PACKING_COST + moving)
        elif columns < self.j:
            total += _STREAM_COST * k
        if columns < self.j:
            total += rows * _ROW_COST
        if not self.direct:
            total += (1 if rows <= MOST_ZIPPED and columns >= self.lanes else 2) * rows * columns
        size = self.i * self.k * self.itemsize
        if self.is_spread(X) and size > 2 * DISTANT_BYTES:
            # Each feature is a cache line of its own, which memory is slow to bring.
            total += rows * k * (2 if INTEL_AVX512 and self.cached else self.itemsize)
        elif size > DISTANT_BYTES and self.strides(X)[0] == 1:
            total += rows * k * READING_COST / self.lanes
        elif self.is_spread(X):
            total += rows * k / 4
        return 200 + int(total)


def cheaper_sides(spec: Spec) -> Across:
    return min(Across.both(spec), key=lambda z: z.whole_cost)
