// Finds the dot products of bfloat16 points whose sums a subnormal factor may have spoilt.
//
// Tensor cores cut the terms of a sum below the exponent of its greatest product, and count a
// subnormal factor as 2^-126 there. That costs a sum up to ε · 2^-126 times the other factor for
// each feature, which matters only if that factor is huge and the sum is not.
#pragma once

#include "half_stages.cuh"

// An error under ε · 2^-126 times this is far below what any bound allows for underflow.
constexpr float kHarmless = 0x1p33f;

// What a thread has seen of some bfloat16 values.
class Sizes {
  u32 flushed_ = 0, greatest_ = 0;

 public:
  // Reads a piece from each of `place(0)` to `place(Count - 1)`.
  template <int Count, class F>
  DEVICE void read(F place) {
    auto fetch = [&](int n, Piece& piece) { load_in_order(piece.at, place(n)); };
    read_ahead<Count, false>(nullptr, fetch, [&](int, const Piece& piece) {
#pragma unroll
      for (const u32 pair : piece.at) {
        flushed_ |= pair ^ normal_sizes(pair);
        greatest_ = greater_bfloats(greatest_, pair);
      }
    });
  }

  // A NaN may count as one, and so may a value within a factor of 128 of either end of the range.
  DEVICE bool has_subnormal() const { return flushed_ & 0x7fff7fff; }

  // It is never NaN.
  DEVICE float greatest() const {
    return __uint_as_float(max(greatest_ & 0x7fff0000, greatest_ << 16 & 0x7fff0000));
  }
};

// The lanes' greatest result is at least the size of each factor that meets a subnormal one, in a
// warp's share of a stage's shorter side and all of the other. Where that share is small and has
// none, the other side is not read.
template <int Warps, class Stage>
DEVICE float partner_in(const Stage& stage, int x_bytes, int y_bytes, int warp, float features) {
  constexpr bool kRows = sizeof(stage.x) <= sizeof(stage.y);
  constexpr int kStep = 16 * kWarp, kBytes = kRows ? sizeof(stage.x) : sizeof(stage.y);
  // Shares may overlap. With a fixed length, their loads do not wait for each other.
  constexpr int kShare = (kBytes / kStep + Warps - 1) / Warps * kStep;
  const int own = 16 * (threadIdx.x % kWarp), first = min(warp * kShare, kBytes - kShare);
  const u8* const side = kRows ? stage.x : stage.y;
  Sizes near, far;
  near.read<kShare / kStep>([&](int n) { return side + first + own + n * kStep; });
  const bool subnormal = near.has_subnormal(), large = near.greatest() * features > kHarmless;
  if (!__any_sync(kAllLanes, subnormal | large)) return near.greatest();
#pragma unroll 1
  for (int n = own; n < (kRows ? y_bytes : x_bytes); n += 2 * kStep) {
    far.read<2>([&](int e) { return (kRows ? stage.y : stage.x) + n + e * kStep; });
  }
  return max(__any_sync(kAllLanes, subnormal) ? far.greatest() : 0.0f,
             __any_sync(kAllLanes, far.has_subnormal()) ? near.greatest() : 0.0f);
}

// Clears the lines of that side which a thin cloud leaves unfilled. The whole block calls it first.
template <class Tile>
DEVICE void clear_unfilled(int x_bytes, int y_bytes) {
  constexpr bool kRows = Tile::kRows <= Tile::kColumns;
  const int end = kLineBytes * min(Tile::kRows, Tile::kColumns);
  for (int n = (kRows ? x_bytes : y_bytes) + 16 * threadIdx.x; n < end; n += 16 * blockDim.x) {
    for (auto& stage : Tile::shared().stages) {
      *reinterpret_cast<Vector<u32, 4>*>((kRows ? stage.x : stage.y) + n) = {};
    }
  }
}

// Sums of a smaller size are in doubt. It is 0 if `gamma` leaves their errors under 2^-115.
DEVICE float doubtful_below(float partner, float features, float gamma) {
  return partner * fabs(gamma) * features > kHarmless ? partner * 0x1p-126f * features : 0;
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
  return fabs(sum) < doubtful_below(partner, task.p.features, gamma) ? exact : sum;
}

// Settles a warp's sums of the 16 rows from `row` on.
template <int Count>
DEVICE void settle(float (&sums)[Count], int row, const Task& task, float gamma, float partner) {
  const float limit = doubtful_below(partner, task.p.features, gamma);
  if (limit == 0) return;
  volatile float own[Count];  // Indexed at run time, so that the code is not repeated.
#pragma unroll
  for (int n = 0; n < Count; ++n) own[n] = sums[n];
#pragma unroll 1
  for (int n = 0; n < Count; ++n) {
    if (const Spot at(row, n); at.is_in(task) && fabs(own[n]) < limit) {
      own[n] = settled(own[n], task, gamma, at.i, at.j);
    }
  }
#pragma unroll
  for (int n = 0; n < Count; ++n) sums[n] = own[n];
}
