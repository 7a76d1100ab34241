// Takes the sums of float16 points back from the scale that `pair_lift.cu` gave them.
#pragma once

#include "half_stages.cuh"

// The factors of a warp's 16 rows and of its tile's columns. The lanes share out the latter.
template <int Columns>
class Factors {
  const u16 *const x_, *const y_;
  u32 rows_[2], columns_[Columns / 64];

 public:
  // It starts to read them, so that they are there when the sums are.
  DEVICE Factors(const Task& task, const Course& course, int warp)
      : x_(find(task, course, kX) + task.row), y_(find(task, course, kY) + task.column) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int n = 0; n < 2; ++n) {
      const int i = 16 * warp + 8 * n + lane / 4;
      rows_[n] = i < task.rows ? x_[i] : 0;
    }
#pragma unroll
    for (int n = 0; n < Columns / 64; ++n) {
      const int j = 64 * n + 2 * lane;
      columns_[n] = j < task.columns ? *reinterpret_cast<const u32*>(y_ + j) : 0;
    }
  }

  // It is exact.
  DEVICE void lower(float (&sums)[Columns / 2]) const {
#pragma unroll
    for (int block = 0; block < Columns / 8; ++block) {
      const u32 two = __shfl_sync(kAllLanes, columns_[block / 8], block % 8 * 4 + threadIdx.x % 4);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        sums[4 * block + n] *= size_of(rows_[n / 2]) * size_of(n % 2 ? two >> 16 : two);
      }
    }
  }

  // Whether any of the points has kept a subnormal value.
  DEVICE bool has_subnormal() const {
    u32 all = rows_[0] | rows_[1];
#pragma unroll
    for (const u32 two : columns_) all |= two;
    return __any_sync(kAllLanes, all & 0x80008000);
  }

  // As `settled` in `pair_subnormals.cuh`. That value counts as 2^-14, and meets less than 2^16.
  DEVICE float settled(float sum, const Task& task, int i, int j) const {
    const float limit = size_of(x_[i]) * size_of(y_[j]) * (4.0f * task.p.features);
    const bool doubtful = (x_[i] | y_[j]) & 0x8000 && fabs(sum) < limit;
    return doubtful ? sum_again<Half>(task, i, j, [](float, float) {}) : sum;
  }

 private:
  static DEVICE const u16* find(const Task& task, const Course& course, Slot slot) {
    const auto& factors = course.factors[slot];
    return in_scratch<u16>(task.w, factors.offset) + batch_in(task, slot) * factors.pitch;
  }

  static DEVICE float size_of(u32 factor) { return fabs(__uint_as_float(factor << 16)); }
};
