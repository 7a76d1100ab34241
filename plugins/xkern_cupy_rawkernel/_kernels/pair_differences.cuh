// The plain source of a tile: differences of the original coordinates, or their products.
//
// It needs no scratch and no tensor cores, and serves any dtype. The instruction rate bounds it,
// at two for each pair and feature.
#pragma once

#include "pair_fragment.cuh"

// Power is that of the moment to be taken, or 0.
template <class Profile, int Columns, int Power>
struct Differences {
  using P = Profile;
  using T = typename P::T;
  using Values = Fragment<T, Columns>;
  static constexpr int kColumns = Columns, kStages = 2;
  static constexpr bool kExpands = false, kGivesExponents = false;
  static constexpr bool kMayDefer = Power == 0 || (Power == 1 && !P::kSingular);
  static constexpr int kChunk = 128 / sizeof(T);

  struct Stage {
    T x[kChunk * kPitch<kTileRows>], y[kChunk * kPitch<Columns>], sigma[kChunk];
  };

  const Task& task;
  const P& profile;
  Stage* const stages;

  DEVICE Differences(const Task& task, const P& profile, u8* shared)
      : task(task), profile(profile), stages(reinterpret_cast<Stage*>(shared)) {}

  DEVICE int shared_bytes() const { return 2 * sizeof(Stage); }
  DEVICE int chunks() const { return (task.p.features + kChunk - 1) / kChunk; }
  DEVICE int length(int chunk) const { return min(task.p.features - chunk * kChunk, i64(kChunk)); }
  DEVICE bool scales() const { return !P::kDot && !profile.shared_weight; }

  DEVICE void fetch(const Tile<T>& tile, int chunk, int slot, bool) const {
    Stage& stage = stages[slot];
    const int first = chunk * kChunk, count = length(chunk);
    stage_panel<Columns>(stage.y, task[kY], tile.first, tile.count, first, count, count);
    // With a single chunk, both stages keep their rows.
    if (chunks() == 1 && tile.number > 1) return;
    // Warps without a row read nothing.
    const int end = (task.rows + 15) & ~15;
    stage_panel<kTileRows>(stage.x, task[kX], task.row, task.rows, first, count, count, end);
    if (scales() && threadIdx.x < count) {
      stage.sigma[threadIdx.x] = weight_of(task.parameter<T>(kSigma, first + threadIdx.x));
    }
  }

  // Runs of features are summed apart. Even if every addition rounds the same way, 16 of them lose
  // only half of what the bound allows. With more features it allows for whole chunks.
  DEVICE void add(Values& s, int chunk, int slot) const {
    if (chunk == 0) s = {};
    if (warp_row() >= task.rows) return;
    const int count = length(chunk), run = task.p.features > 256 ? kChunk : 16;
#pragma unroll 1
    for (int first = 0; first < count; first += run) {
      const int end = min(first + run, count);
      Values part = {};
      scales() ? sum_run<true>(part, slot, first, end) : sum_run<false>(part, slot, first, end);
      Values::each([&](int r, int n) { s(r, n) += part(r, n); });
    }
  }

  DEVICE void begin(const Tile<T>&) const {}
  DEVICE void complete(Values&, const Tile<T>&) const {}
  DEVICE void begin_moment(Values&, const Tile<T>&) const {}
  DEVICE void finish_moment(const T*) const {}

  // Adds the tile's part of M for one chunk of features. Each output has one thread, which keeps
  // the running sum in the destination. `factors` belong to the weights of its two rows.
  DEVICE void add_moment(const Values& w, const Tile<T>& tile, int chunk, int slot,
                         const T* factors) const {
    if (warp_row() >= task.rows) return;
    const Array out = task.destination<T>(kResult);
    const T factor = profile.shared_weight ? profile.shared_weight : 1;
    const int count = length(chunk);
    for (int first = 0; first < count; first += 4) {
      T* places[2];
      T totals[2];
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const i64 index = out.index(task.row + own_row(r), chunk * kChunk + first + quad_lane());
        const bool exists = own_row(r) < task.rows && first + quad_lane() < count;
        places[r] = exists ? static_cast<T*>(out.data) + index : nullptr;
        totals[r] = exists && tile.number ? *places[r] : 0;
      }
      T own[2] = {};
#pragma unroll 1
      for (int k = first; k < min(first + 4, count); ++k) {
        T sums[2] = {};
        scales() ? weigh<true>(sums, w, stages[slot], k) : weigh<false>(sums, w, stages[slot], k);
#pragma unroll
        for (int r = 0; r < 2; ++r) {
          const T sum = warp_sum<4>(sums[r]);
          if (k - first == quad_lane()) own[r] = sum;
        }
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        if (places[r]) *places[r] = fma(own[r] * factors[r], factor, totals[r]);
      }
    }
  }

 private:
  // Calls f(r, n, δ) for feature k of each pair.
  template <bool Scaled, class F>
  static DEVICE void each_delta(const Stage& stage, int k, F f) {
    const T* rows = stage.x + k * kPitch<kTileRows>;
    const T x[2] = {rows[own_row(0)], rows[own_row(1)]}, weight = Scaled ? stage.sigma[k] : 1;
    Values::each_with(stage.y + k * kPitch<Columns>, [&](int r, int n, T y) {
      f(r, n, P::kDot ? y : Scaled ? (x[r] - y) * weight : x[r] - y);
    });
  }

  template <bool Scaled>
  DEVICE void sum_run(Values& part, int slot, int first, int end) const {
    const Stage& stage = stages[slot];
#pragma unroll 2
    for (int k = first; k < end; ++k) {
      if constexpr (P::kDot) {
        part.add_product(stage.x + k * kPitch<kTileRows>, stage.y + k * kPitch<Columns>);
      } else {
        each_delta<Scaled>(stage, k,
                           [&](int r, int n, T d) { part(r, n) = fma(d, d, part(r, n)); });
      }
    }
  }

  template <bool Scaled>
  static DEVICE void weigh(T (&sums)[2], const Values& w, const Stage& stage, int k) {
    each_delta<Scaled>(stage, k, [&](int r, int n, T d) {
      // An infinite difference has the weight 0, which must not meet it.
      if (Scaled) d = clamped(d);
      if (!Scaled && !P::kDot && w(r, n) == 0) return;
      sums[r] = fma(Power == 2 ? w(r, n) * d : w(r, n), d, sums[r]);
    });
  }
};
