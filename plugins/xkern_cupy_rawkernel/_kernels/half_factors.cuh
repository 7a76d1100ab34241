// Takes the sums of float16 points back from the scale that `pair_lift.cu` gave them.
#pragma once

#include "half_stages.cuh"

// Those of a tile's rows, or of its columns.
DEVICE const u16* factors_of(const Task& task, const Course& course, Slot slot) {
  const auto& factors = course.factors[slot];
  return in_scratch<u16>(task.w, factors.offset) + batch_in(task, slot) * factors.pitch +
         (slot == kX ? task.row : task.column);
}

// The factors of a warp's rows and of its tile's columns. The lanes share out the latter.
template <class Tile>
class Factors {
  static constexpr int kColumns = Tile::kColumns, kWords = (kColumns + 63) / 64;
  u32 rows_[2 * Tile::kBands], columns_[kWords];

  static DEVICE float size_of(u32 factor) { return fabs(__uint_as_float(factor << 16)); }

 public:
  // It starts to read them, so that they are there when the sums are.
  DEVICE Factors(const Task& task, const Course& course, int warp) {
    const u16 *const x = factors_of(task, course, kX), *const y = factors_of(task, course, kY);
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < 2 * Tile::kBands; ++n) {
      const int i = Tile::row(warp, n / 2) + n % 2 * 8 + lane / 4;
      rows_[n] = i < task.rows ? x[i] : 0;
    }
#pragma unroll
    for (int n = 0; n < kWords; ++n) {
      const int j = 64 * n + 2 * lane;
      columns_[n] = j < task.columns ? *reinterpret_cast<const u32*>(y + j) : 0;
    }
  }

  // It is exact.
  DEVICE void lower(float (&sums)[kColumns / 2], int band) const {
#pragma unroll
    for (int block = 0; block < kColumns / 8; ++block) {
      const u32 two = __shfl_sync(kAllLanes, columns_[block / 8], block % 8 * 4 + threadIdx.x % 4);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        sums[4 * block + n] *= size_of(rows_[2 * band + n / 2]) * size_of(n % 2 ? two >> 16 : two);
      }
    }
  }
};

// Whether any point of a tile has kept a subnormal value, of those that a watcher's lane looks at.
DEVICE bool has_kept_subnormal(const Task& task, const Course& course, int watcher) {
  const u16 *const x = factors_of(task, course, kX), *const y = factors_of(task, course, kY);
  u32 all = 0;
#pragma unroll
  for (int first = 0; first < 256; first += kWarp * kWatchers) {
    const int n = first + kWarp * watcher + threadIdx.x % kWarp;
    all |= (n < task.rows ? x[n] : 0) | (n < task.columns ? y[n] : 0);
  }
  return all & 0x8000;
}
