// An `Expansion` for a moment, whose weights are split too and multiplied by the same points.
//
// A distance's bound is the same for all features of a pair, but each feature of a dot form has its
// own. So there an output must be large beside what the small weights and coordinates have lost, or
// it is taken again from the plain points.
#pragma once

#include "pair_blocked_sums.cuh"
#include "pair_expansion.cuh"

template <class Profile, int Steps, bool Single, bool Exact, int Stages = 2>
struct ExpandedMoment : Expansion<Profile, Steps, Single, Exact, Stages> {
  using P = Profile;
  using Base = Expansion<P, Steps, Single, Exact, Stages>;
  using Outputs = Fragment<float, 16 * Steps>;
  using Base::any_marked;
  using Base::chunks;
  using Base::columns;
  using Base::kChunk;
  using Base::lines;
  using Base::marked;
  using Base::task;
  using typename Base::Values;

  // The split weights of the tile, the scale of each row, and the running sums.
  // With several chunks `moments` has those of the next, fetched early from `outputs`.
  u32 high[8][4], low[8][4];
  float weight_scale[2], weight_sums[2] = {};
  Outputs moments = {};
  const BlockedSums<Steps> outputs;
  // In the dot form, a row's outputs are sound from this size on, before `weight_scale`.
  float least[2];

  DEVICE ExpandedMoment(const Task& task, const P& profile, u8* shared)
      : Base(task, profile, shared), outputs(task) {}

  // Takes the repaired pairs out of w, and splits the rest for the product with Y.
  DEVICE void begin_moment(Values& w, const Tile<float>& tile) {
    for (int chunk = 0; !Single && tile.number == 0 && chunk < chunks(); ++chunk) keep({}, chunk);
    if (any_marked) {
      float taken[2][Values::kWidth];
      Values::each([&](int r, int n) {
        if (marked[r] >> n & 1) taken[r][n] = w(r, n), w(r, n) = 0;
      });
      this->sum_moments(taken, tile, [&](int row, int chunk, const float* sums) {
        Outputs totals = running(chunk);
        Outputs::each([&](int r, int k) { totals(r, k) += r == row ? sums[k] : 0; });
        keep(totals, chunk);
      });
    }
    moments = running(0);
    // Two sums for each row halve the chains of dependent additions.
    float peak[2] = {}, sums[2][2] = {};
    Values scaled;
    Values::each_with(lines(tile).scales, [&](int r, int n, float scale) {
      sums[r][n % 2] += w(r, n);
      scaled(r, n) = w(r, n) * scale;
      peak[r] = max(peak[r], fabs(scaled(r, n)));
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weight_sums[r] += sums[r][0] + sums[r][1];
      peak[r] = warp_max<4>(peak[r]), weight_scale[r] = half_scale(peak[r]);
    }
    const float factor[2] = {inverse_power(weight_scale[0]), inverse_power(weight_scale[1])};
    if constexpr (P::kDot) find_least(scaled, peak, factor, tile);
#pragma unroll
    for (int n = 0; n < Values::kSize / 2; ++n) {
      const float a = scaled.at[2 * n] * factor[n % 2], b = scaled.at[2 * n + 1] * factor[n % 2];
      high[n / 4][n % 4] = half_pair(leading_part(a), leading_part(b));
      low[n / 4][n % 4] = half_pair(a - leading_part(a), b - leading_part(b));
    }
  }

  DEVICE void add_moment(Values& w, const Tile<float>& tile, int chunk, int slot, const float*) {
    Outputs products, totals;
    multiply_weights<Steps>(products.at, high, low, columns(slot));
    Outputs::each([&](int r, int k) {
      totals(r, k) =
          fma(products(r, k), P::kDot ? weight_scale[r] : -weight_scale[r], moments(r, k));
    });
    if constexpr (P::kDot) check(totals, products, w, tile, chunk);
    if (chunk + 1 < chunks()) moments = running(chunk + 1);
    keep(totals, chunk);
  }

  // M = x̃ Σ w − Σ w ỹ over the expanded pairs, plus what the repaired ones have added.
  DEVICE void finish_moment(const float* factors) const {
    const float sums[2] = {warp_sum<4>(weight_sums[0]), warp_sum<4>(weight_sums[1])};
    for (int chunk = 0; chunk < chunks(); ++chunk) {
      Outputs totals = running(chunk);
      if constexpr (!P::kDot) {
        using Share = typename Base::Share;
        const int first = Base::first_feature(chunk);
        const Share centre(this->per_feature(task.p.centres) + first);
        const Share weights(this->per_feature(task.p.weights) + first);
        const Share x[2] = {Share(this->plain(kX, this->first_row() + own_row(0)) + first),
                            Share(this->plain(kX, this->first_row() + own_row(1)) + first)};
        Outputs::each([&](int r, int k) {
          const float centred = (x[r].at[k] - centre.at[k]) * weights.at[k];
          if (sums[r] != 0) totals(r, k) = fma(centred, sums[r], totals(r, k));
        });
      }
      Outputs::each([&](int r, int k) { totals(r, k) *= factors[r]; });
      outputs.write(totals, chunk, chunks());
    }
  }

 private:
  // Each term with a factor under 1/4 may be off by 2^-10, which is then at most 4ε of the output.
  DEVICE void find_least(const Values& scaled, const float (&peak)[2], const float (&factor)[2],
                         const Tile<float>& tile) {
    float norms[4];
    load_vector(norms, lines(tile).norms + threadIdx.x % kWarp * 4);
    int lossy_columns = 0, lossy[2] = {};
#pragma unroll
    for (float norm : norms) lossy_columns += __popc(__ballot_sync(kAllLanes, norm > 0));
    Values::each([&](int r, int n) {
      lossy[r] += scaled(r, n) != 0 && fabs(scaled(r, n) * factor[r]) < 0.25f;
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      least[r] = 0x1p11f * (warp_sum<4>(lossy[r]) + (peak[r] > 0) * lossy_columns);
      // A weight that overflows when it is scaled has spoilt all the outputs.
      if (!is_finite(peak[r])) least[r] = not_a_number<float>();
    }
  }

  // Redoes each 16 features that have an unsound output. The running sums can vouch for it too, if
  // they are large enough for all the 32 tiles of a segment.
  DEVICE void check(Outputs& totals, const Outputs& products, Values& w, const Tile<float>& tile,
                    int chunk) const {
    float smallest[2] = {infinity<float>(), infinity<float>()};
    Outputs::each([&](int r, int k) { smallest[r] = min(smallest[r], fabs(products(r, k))); });
    if (__all_sync(kAllLanes, smallest[0] >= least[0] && smallest[1] >= least[1])) return;
    const int first = Base::first_feature(chunk), features = task.p.features;
    u32 unsound = 0;
    Outputs::each([&](int r, int k) {
      const bool sound = fabs(products(r, k)) >= least[r] ||
                         fabs(moments(r, k)) >= 32 * least[r] * weight_scale[r];
      if (!sound && first + k / 4 * 16 + k % 4 < features) unsound |= 1 << k / 4;
    });
    if (!__any_sync(kAllLanes, unsound)) return;
    // In local memory, so that their registers are free meanwhile.
    volatile float weights[2][Values::kWidth];
    Values::each([&](int r, int n) { weights[r][n] = w(r, n); });
    const float* const y = this->plain(kY, this->first_column(tile) + 4 * quad_lane()) +
                           chunk * kChunk + threadIdx.x % kWarp / 4 * 2;
#pragma unroll 1
    for (int step = 0; step < Steps; ++step) {
      if (!__any_sync(kAllLanes, unsound >> step & 1)) continue;
      auto place = [&](int group, int e, int) {
        return y + i64(16 * group + e) * chunks() * kChunk + 16 * step;
      };
      const auto found =
          wide_range_moments<1, 4>([&](int r, int n) { return weights[r][n]; }, place);
      // A point out of range has no weight here, but may make a NaN.
      Outputs::each([&](int r, int k) {
        const float again = found(r, k % 4);
        if (k / 4 == step && is_finite(again)) totals(r, k) = moments(r, k) + again;
      });
    }
    Values::each([&](int r, int n) { w(r, n) = weights[r][n]; });
  }

  // The running sums of M are in registers if there is one chunk, and otherwise in scratch.
  DEVICE Outputs running(int chunk) const {
    return Single ? moments : outputs.read(chunk, chunks());
  }

  DEVICE void keep(const Outputs& totals, int chunk) {
    if constexpr (Single) {
      moments = totals;
    } else {
      outputs.write(totals, chunk, chunks());
    }
  }
};
