// Where a block finds its packed points, and how it redoes pairs from their original coordinates.
//
// A quad repairs the pairs of its two rows one after another, each lane taking a quarter of the
// features. The L2 cache bounds it, since every pair reads a whole point.
#pragma once

#include "pair_wide_range.cuh"

template <class P, int Steps, bool Single>
struct Repairs {
  static constexpr int kChunk = 16 * Steps;
  static constexpr int kWidth = Fragment<float, 128>::kWidth;

  // A sum of more chunks than these is compensated.
  static constexpr int kPlainChunks = 32;
  // Repairing so many pairs of a quad takes as long as multiplying all those of its warp again.
  static constexpr int kCrowd = 12;

  const Task& task;
  // A bit for each of this thread's pairs in the tile that needs repair, by row.
  u32 marked[2];

  DEVICE explicit Repairs(const Task& task) : task(task) {}

  DEVICE int chunks() const { return Single ? 1 : int(task.p.padded_features) / kChunk; }

  // Places among the packed points of the window.
  DEVICE i64 first_row() const { return packed_place(task, kX, task.row); }
  DEVICE i64 first_column(const Tile<float>& tile) const {
    return packed_place(task, kY, tile.first);
  }

  DEVICE const float* plain(Slot cloud, i64 point) const {
    return in_scratch<float>(task.w, task.p.packed[cloud].plain) + point * chunks() * kChunk;
  }
  DEVICE const float* per_feature(i64 offset) const {
    return in_scratch<float>(task.w, offset) + i64(task.local_batch) * chunks() * kChunk;
  }

  // A lane has four features out of every 16, from this one.
  static DEVICE int first_feature(int chunk) { return chunk * kChunk + 4 * quad_lane(); }

  // Sets exact[r][n] to the s of each marked pair.
  DEVICE void measure(float (&exact)[2][kWidth], const Tile<float>& tile) const {
    float lost[2][kWidth];
#pragma unroll 1
    for (int pass = 0; pass < 2 * chunks(); ++pass) {
      const int r = pass % 2;
      each_marked(r, pass / 2, tile, [&](const Pair& pair, const Share& x) {
        float part = 0;
        if (pair.n >= 0) {
          each_delta(pair, x, [&](int k, float d) { part = fma(d, P::kDot ? x.at[k] : d, part); });
        }
        part = warp_sum<4>(part);
        if (!pair.own) return;
        float total = pass < 2 ? 0 : exact[r][pair.n];
        if (pass > 2 * kPlainChunks + 1) part += lost[r][pair.n];
        carry(total, part);
        exact[r][pair.n] = total;
        if (pass >= 2 * kPlainChunks) lost[r][pair.n] = part;
      });
    }
  }

  // If many dot products are marked, it sets them from a second product and unmarks them. By their
  // scales, it leaves out the points that are out of range or beyond 2^36.
  DEVICE void multiply_crowded(float (&exact)[2][kWidth], const Tile<float>& tile,
                               const float (&row_scales)[2], const float* scales) {
    if (!__any_sync(kAllLanes, warp_sum<4>(__popc(marked[0]) + __popc(marked[1])) > kCrowd)) return;
    // A kernel with a single chunk may have half the registers.
    constexpr int kColumns = Single ? 32 : 64, kSteps = Single || Steps == 1 ? 1 : 2;
    const float *const x = plain(kX, first_row()), *const y = plain(kY, first_column(tile));
    const int features = chunks() * kChunk;
    auto suits = [](float scale) { return scale > 0 && scale <= kGreatestLiftedScale; };
#pragma unroll 1
    for (int first = 0; first < tile.count; first += kColumns) {
      const auto dots = wide_range_dots<kColumns, kSteps>(x, y + i64(first) * features, features);
      dots.each_with(scales + first, [&](int r, int n, float scale) {
        const int place = first / 4 + n;
        if (marked[r] >> place & 1 && suits(row_scales[r]) && suits(scale) &&
            is_finite(dots(r, n))) {
          exact[r][place] = dots(r, n), marked[r] ^= 1u << place;
        }
      });
    }
  }

  // Calls add(r, chunk, sums) with this lane's share of Σ w δ over the marked pairs.
  template <class F>
  DEVICE void sum_moments(const float (&w)[2][kWidth], const Tile<float>& tile, F add) const {
#pragma unroll 1
    for (int pass = 0; pass < 2 * chunks(); ++pass) {
      const int r = pass % 2;
      float sums[4 * Steps] = {};
      bool changed = false;
      each_marked(r, pass / 2, tile, [&](const Pair& pair, const Share& x) {
        const float weight = warp_sum<4>(pair.own ? w[r][pair.n] : 0);
        if (weight == 0) return;
        changed = true;
        each_delta(pair, x, [&](int k, float d) { sums[k] = fma(weight, d, sums[k]); });
      });
      if (changed) add(r, pass / 2, sums);
    }
  }

  // A lane's share of a chunk of one point.
  struct Share {
    float at[4 * Steps];

    DEVICE explicit Share(const float* first) {
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        float four[4];
        load_vector(four, first + 16 * step);
#pragma unroll
        for (int e = 0; e < 4; ++e) at[4 * step + e] = four[e];
      }
    }
  };

 private:
  // `n` is the pair's place in the row of the lane that owns it, or -1 if the quad has none left.
  struct Pair {
    int n;
    bool own;
    const float *y, *weights;
  };

  // Calls f(pair, x) in all lanes, until no quad has a marked pair left in its row r.
  template <class F>
  DEVICE void each_marked(int r, int chunk, const Tile<float>& tile, F f) const {
    const u32 quad = 0xfu << (threadIdx.x % kWarp & ~3);
    const int first = first_feature(chunk);
    const Share x(plain(kX, first_row() + own_row(r)) + first);
    const float* columns = plain(kY, first_column(tile)) + first;
    u32 left = r ? marked[1] : marked[0];
    while (const u32 waiting = __ballot_sync(kAllLanes, left != 0)) {
      const int owner = (__ffs(waiting & quad) - 1) & 3;
      const int n = __shfl_sync(kAllLanes, __ffs(left) - 1, owner, 4);
      const bool own = n >= 0 && owner == quad_lane();
      if (own) left &= left - 1;
      const i64 column = n / 4 * 16 + 4 * owner + n % 4;
      f(Pair{n, own, columns + column * chunks() * kChunk, per_feature(task.p.weights) + first}, x);
    }
  }

  // Calls f(k, δ) for this lane's share of a pair.
  template <class F>
  static DEVICE void each_delta(const Pair& pair, const Share& x, F f) {
    const Share y(pair.y);
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      float weights[4];
      if constexpr (!P::kDot) load_vector(weights, pair.weights + 16 * step);
#pragma unroll
      for (int k = 4 * step; k < 4 * step + 4; ++k) {
        f(k, P::kDot ? y.at[k] : (x.at[k] - y.at[k]) * weights[k % 4]);
      }
    }
  }
};
