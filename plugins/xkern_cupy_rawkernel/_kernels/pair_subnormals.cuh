// Finds the dot products of bfloat16 points whose sums a subnormal factor may have spoilt.
//
// Tensor cores cut the terms of a sum below the exponent of its greatest product, and count a
// subnormal factor as 2^-126 there. That costs a sum up to ε · 2^-126 times the other factor for
// each feature, which matters only if that factor is huge and the sum is not.
#pragma once

#include "pair_problem.cuh"

constexpr int kWatchers = 3;

// What one of kWatchers warps has seen of the factors that could meet a subnormal one.
class Partners {
  // Two magnitudes, each plus one binade, which makes an infinity or a NaN negative.
  u32 greatest_ = 0;

 public:
  // They are all of x and, if x has a subnormal value, all of y. The warp takes a share of x.
  DEVICE void look(int watcher, const u8* x, int x_bytes, const u8* y, int y_bytes) {
    const int own = 16 * (threadIdx.x % kWarp);
    u32 least = ~0u;
#pragma unroll 4
    for (int n = own + 16 * kWarp * watcher; n < x_bytes; n += 16 * kWarp * kWatchers) {
      read(x + n, least);
    }
    if (!__any_sync(kAllLanes, min(least >> 16, least & 0xffff) < 0x7f)) return;
#pragma unroll 2
    for (int n = own; n < y_bytes; n += 16 * kWarp) read(y + n, least);
  }

  // At least the size of every finite one.
  DEVICE float greatest() const {
    const int bits = max(max(i16(greatest_ >> 16), i16(greatest_)) - 0x80, 0);
    return __int_as_float(__reduce_max_sync(kAllLanes, bits) << 16);
  }

 private:
  // `least` has two magnitudes less one, so that 0 counts as the greatest.
  DEVICE void read(const u8* place, u32& least) {
    const auto words = *reinterpret_cast<const Vector<u32, 4>*>(place);
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32 sizes = words.at[n] & 0x7fff7fff;
      least = least_unsigned_pair(least, add_pairs(sizes, ~0u));
      greatest_ = greatest_signed_pair(greatest_, add_pairs(sizes, 0x00800080));
    }
  }
};

// Sums of a smaller size are in doubt. It is 0 if `gamma` leaves their errors under 2^-115.
DEVICE float doubtful_below(float partner, const Task& task, float gamma) {
  const float features = task.p.features;
  return partner * fabs(gamma) * features > 0x1p33f ? partner * 0x1p-126f * features : 0;
}

// A pair's sum over the task's slice of the features, taken again if its own factors leave it in
// doubt. That does not depend on the tile, so a symmetric matrix stays so.
DEVICE float settled(float sum, const Task& task, float gamma, int i, int j) {
  const Array xs = task[kX], ys = task[kY];
  const i64 first = task.pass * task.p.pass_width;
  double exact = 0;
  float partner = 0;
#pragma unroll 1
  for (i64 k = first; k < min(first + task.p.pass_width, task.p.features); ++k) {
    const float x = load<float>(static_cast<const BFloat16*>(xs.data) + xs.index(task.row + i, k));
    const float y =
        load<float>(static_cast<const BFloat16*>(ys.data) + ys.index(task.column + j, k));
    const float smaller = min(fabs(x), fabs(y));
    if (smaller > 0 && smaller < 0x1p-126f) partner = max(partner, max(fabs(x), fabs(y)));
    exact += double(x) * y;
  }
  return fabs(sum) < doubtful_below(partner, task, gamma) ? exact : sum;
}
