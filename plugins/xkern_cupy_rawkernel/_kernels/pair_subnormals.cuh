// Finds the dot products of bfloat16 points whose sums a subnormal factor may have spoilt.
//
// Tensor cores cut the terms of a sum below the exponent of its greatest product, and count a
// subnormal factor as 2^-126 there. That costs a sum up to ε · 2^-126 times the other factor for
// each feature, which matters only if that factor is huge and the sum is not.
#pragma once

#include "pair_problem.cuh"

constexpr int kWatchers = 3;

// An error under ε · 2^-126 times this is far below what any bound allows for underflow.
constexpr float kHarmless = 0x1p33f;

// What a warp has seen of some values. Each field has two magnitudes.
class Sizes {
  u32 least_ = ~0u;   // Less one, so that 0 counts as the greatest.
  u32 greatest_ = 0;  // Plus one binade, which makes an infinity or a NaN negative.

 public:
  // It reads its share, where so many warps take turns.
  template <int Warps>
  DEVICE void read(const u8* values, int bytes, int warp) {
#pragma unroll(Warps + 1)
    for (int n = 16 * (kWarp * warp + threadIdx.x % kWarp); n < bytes; n += 16 * kWarp * Warps) {
      const auto words = *reinterpret_cast<const Vector<u32, 4>*>(values + n);
#pragma unroll
      for (int word = 0; word < 4; ++word) {
        const u32 sizes = words.at[word] & 0x7fff7fff;
        least_ = least_unsigned_pair(least_, add_pairs(sizes, ~0u));
        greatest_ = greatest_signed_pair(greatest_, add_pairs(sizes, 0x00800080));
      }
    }
  }

  DEVICE bool has_subnormal() const {
    return __any_sync(kAllLanes, min(least_ >> 16, least_ & 0xffff) < 0x7f);
  }

  // Of the finite ones.
  DEVICE float greatest() const {
    const int bits = max(max(i16(greatest_ >> 16), i16(greatest_)) - 0x80, 0);
    return __int_as_float(__reduce_max_sync(kAllLanes, bits) << 16);
  }
};

// At least the size of each factor that meets a subnormal one, in a warp's share of x and all of y.
// Where x is small and has none, y is not read.
DEVICE float greatest_partner(int watcher, const u8* x, int x_bytes, const u8* y, int y_bytes,
                              float features) {
  Sizes left, right;
  left.read<kWatchers>(x, x_bytes, watcher);
  const float greatest = left.greatest();
  const bool subnormal = left.has_subnormal();
  if (!subnormal && greatest * features <= kHarmless) return greatest;
  right.read<1>(y, y_bytes, 0);
  return max(subnormal ? right.greatest() : 0.0f, right.has_subnormal() ? greatest : 0.0f);
}

// Sums of a smaller size are in doubt. It is 0 if `gamma` leaves their errors under 2^-115.
DEVICE float doubtful_below(float partner, const Task& task, float gamma) {
  const float features = task.p.features;
  return partner * fabs(gamma) * features > kHarmless ? partner * 0x1p-126f * features : 0;
}

// A pair's sum over the task's slice of the features, in float64. `see` gets each term's factors.
template <class T, class F>
DEVICE float sum_again(const Task& task, int i, int j, F see) {
  const Array xs = task[kX], ys = task[kY];
  const i64 first = task.pass * task.p.pass_width;
  double sum = 0;
#pragma unroll 1
  for (i64 k = first; k < min(first + task.p.pass_width, task.p.features); ++k) {
    const float x = load<float>(static_cast<const T*>(xs.data) + xs.index(task.row + i, k));
    const float y = load<float>(static_cast<const T*>(ys.data) + ys.index(task.column + j, k));
    see(x, y);
    sum += double(x) * y;
  }
  return sum;
}

// A pair's sum, taken again if its own factors leave it in doubt. That does not depend on the tile,
// so a symmetric matrix stays so.
DEVICE float settled(float sum, const Task& task, float gamma, int i, int j) {
  float partner = 0;
  const float again = sum_again<BFloat16>(task, i, j, [&](float x, float y) {
    const float smaller = min(fabs(x), fabs(y));
    if (smaller > 0 && smaller < 0x1p-126f) partner = max(partner, max(fabs(x), fabs(y)));
  });
  return fabs(sum) < doubtful_below(partner, task, gamma) ? again : sum;
}
