// The source of a tile for many features: s = ‖x‖² + ‖y‖² − 2⟨x, y⟩ from split float16 products.
//
// `pair_pack` has centred, scaled and split the points. A pair for which the expansion cancels too
// far, or which has a point out of range, is repaired from the original coordinates. Tensor cores
// bound it, at three products for each pair and feature.
#pragma once

#include "pair_prepare.cuh"
#include "pair_repairs.cuh"
#include "pair_tensor.cuh"

// Chunks have 16 · Steps features, and Single says that there is only one. Exact is false where
// the rounding of the expansion is acceptable for every pair.
template <class Profile, int Steps, bool Single, bool Exact, int Stages = 2>
struct Expansion : Repairs<Profile, Steps, Single> {
  using P = Profile;
  using T = float;
  using Values = Fragment<float, 128>;
  using Outputs = Fragment<float, 16 * Steps>;
  using Base = Repairs<P, Steps, Single>;
  using Base::chunks;
  using Base::kChunk;
  using Base::marked;
  using Base::task;
  static constexpr int kColumns = 128, kStages = Stages;
  static constexpr bool kExpands = true, kMayDefer = false;
  static constexpr int kChunkBytes = 2 * kPlane<Steps>;

  struct Lines {
    float norms[kColumns], scales[kColumns];
  };

  u8* const shared;
  const float trust;
  float row_norm[2], row_scale[2];
  // Columns whose norm is at most this need no check against any of the warp's rows.
  float safe_norm;
  bool any_marked;
  // For a moment: the split weights of the tile, the scale of each row, and the running sums.
  u32 high[8][4], low[8][4];
  float weight_scale[2], weight_sums[2] = {};
  Outputs moments = {};

  DEVICE Expansion(const Task& task, const P&, u8* shared)
      : Base(task), shared(shared), trust(Single ? 1 : leeway(task.p.features)) {
    float room = infinity<float>();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const i64 point = this->first_row() + own_row(r);
      row_norm[r] = in_scratch<float>(task.w, task.p.packed[kX].norms)[point];
      row_scale[r] = in_scratch<float>(task.w, task.p.packed[kX].scales)[point];
      const float slack = Exact ? P::kSlack * trust : infinity<float>();
      room = row_norm[r] == row_norm[r] ? min(room, slack - row_norm[r]) : -1;
    }
    safe_norm = -warp_max(-room);
    if (resident()) {
      copy_bulk(rows(0, 0), halves(kX, this->first_row(), 0), chunks() * kChunkBytes);
    }
  }

  DEVICE int shared_bytes() const {
    return Stages * sizeof(Lines) + (Stages + (resident() ? chunks() : Stages)) * kChunkBytes;
  }

  // `measuring` is false when the chunk is fetched again for a moment.
  DEVICE void fetch(const Tile<float>& tile, int chunk, int slot, bool measuring) const {
    const i64 column = this->first_column(tile);
    copy_bulk(columns(slot), halves(kY, column, chunk), kChunkBytes);
    if (measuring && !resident()) {
      copy_bulk(rows(chunk, slot), halves(kX, this->first_row(), chunk), kChunkBytes);
    }
    if (measuring && chunk == 0) {
      const Packed& y = task.p.packed[kY];
      copy_bulk(lines(tile).norms, in_scratch<float>(task.w, y.norms) + column, 4 * kColumns);
      copy_bulk(lines(tile).scales, in_scratch<float>(task.w, y.scales) + column, 4 * kColumns);
    }
  }

  DEVICE void add(Values& s, int chunk, int slot) const {
    if (chunk == 0) return multiply_points<Steps>(s.at, rows(0, slot), columns(slot));
    Values part;
    multiply_points<Steps>(part.at, rows(chunk, slot), columns(slot));
    Values::each([&](int r, int n) { s(r, n) += part(r, n); });
  }

  // Turns the products into s.
  DEVICE void complete(Values& s, const Tile<float>& tile) {
    any_marked = false;
    if (is_safe(tile)) {
      expand<false>(s, tile);
    } else if (__any_sync(kAllLanes, !expand<true>(s, tile))) {
      repair(s, tile);
    }
    if constexpr (!P::kDot && !P::kIsGaussian && P::kSlack > 0) {
      Values::each([&](int r, int n) { s(r, n) = s(r, n) < 0 ? 0 : s(r, n); });
    }
  }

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
    // Two sums for each row halve the chains of dependent additions.
    float peak[2] = {}, sums[2][2] = {};
    Values::each_with(lines(tile).scales, [&](int r, int n, float scale) {
      sums[r][n % 2] += w(r, n);
      w(r, n) *= scale;
      peak[r] = max(peak[r], fabs(w(r, n)));
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weight_sums[r] += sums[r][0] + sums[r][1];
      weight_scale[r] = half_scale(warp_max<4>(peak[r]));
    }
    const float factor[2] = {inverse_power(weight_scale[0]), inverse_power(weight_scale[1])};
#pragma unroll
    for (int n = 0; n < Values::kSize / 2; ++n) {
      const float a = w.at[2 * n] * factor[n % 2], b = w.at[2 * n + 1] * factor[n % 2];
      high[n / 4][n % 4] = half_pair(leading_part(a), leading_part(b));
      low[n / 4][n % 4] = half_pair(a - leading_part(a), b - leading_part(b));
    }
  }

  DEVICE void add_moment(const Values&, const Tile<float>&, int chunk, int slot, const float*) {
    Outputs totals = running(chunk), part;
    multiply_weights<Steps>(part.at, high, low, columns(slot));
    Outputs::each([&](int r, int k) {
      totals(r, k) = fma(part(r, k), P::kDot ? weight_scale[r] : -weight_scale[r], totals(r, k));
    });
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
      write(totals, chunk);
    }
  }

 private:
  DEVICE bool resident() const { return Single || task.p.resident; }
  DEVICE Lines& lines(const Tile<float>& tile) const {
    return reinterpret_cast<Lines*>(shared)[tile.buffer];
  }
  DEVICE u8* columns(int slot) const {
    return shared + Stages * sizeof(Lines) + slot * kChunkBytes;
  }
  DEVICE u8* rows(int chunk, int slot) const {
    return columns(Stages + (resident() ? chunk : slot));
  }

  DEVICE const u8* halves(Slot cloud, i64 point, int chunk) const {
    const i64 offset = point * chunks() * (4 * kChunk) + i64(chunk) * kChunkBytes;
    return task.w.scratch + task.p.packed[cloud].halves + offset;
  }

  // Whether the norms alone show that none of the warp's pairs needs repair.
  DEVICE bool is_safe(const Tile<float>& tile) const {
    if (Exact && P::kSlack == 0) return false;
    float norms[4];
    load_vector(norms, lines(tile).norms + threadIdx.x % kWarp * 4);
    bool safe = true;
#pragma unroll
    for (float norm : norms) safe &= norm <= safe_norm;
    return __all_sync(kAllLanes, safe);
  }

  // False also for NaN, which is how a point out of range shows.
  DEVICE bool is_sound(float s, float both) const {
    return Exact && !P::kDot ? expansion_holds<P>(s, both, trust) : s == s;
  }

  // Returns whether all of this thread's pairs are sound.
  template <bool Checked>
  DEVICE bool expand(Values& s, const Tile<float>& tile) const {
    bool sound = true;
#pragma unroll
    for (int first = 0; first < Values::kWidth; first += 4) {
      float norms[4], scales[4];
      load_vector(norms, lines(tile).norms + Values::column(first));
      load_vector(scales, lines(tile).scales + Values::column(first));
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const int r = e % 2;
        float& value = s(r, first + e / 2);
        const float both = row_norm[r] + norms[e / 2];
        if constexpr (P::kDot) {
          const bool kept = fabs(value) >= both;
          value = kept ? value * scales[e / 2] * row_scale[r] : not_a_number<float>();
          sound &= kept;
        } else {
          value = fma(value * scales[e / 2], -2 * row_scale[r], both);
          if (Checked) sound &= is_sound(value, both);
        }
      }
    }
    return sound;
  }

  DEVICE void repair(Values& s, const Tile<float>& tile) {
    marked[0] = marked[1] = 0;
    Values::each_with(lines(tile).norms, [&](int r, int n, float norm) {
      const float both = row_norm[r] + norm;
      if (!is_sound(s(r, n), both) && !surely_vanishes<P>(s(r, n), both)) marked[r] |= 1u << n;
    });
    any_marked = __any_sync(kAllLanes, (marked[0] | marked[1]) != 0);
    if (!any_marked) return;
    // Indexed at run time, so it lies in local memory and costs no registers.
    float exact[2][Values::kWidth];
    this->measure(exact, tile);
    Values::each([&](int r, int n) {
      if (marked[r] >> n & 1) s(r, n) = P::kDot ? exact[r][n] : at_most(exact[r][n], P::far());
    });
  }

  // Calls f(r, k, place) for every fourth of this thread's outputs in a chunk, with its place
  // among the blocked partial sums.
  template <class F>
  DEVICE void each_output(int chunk, F f) const {
    const Array out = task.template destination<float>(kResult);
    float* const first = in_scratch<float>(task.w, task.p.partials[0].parts) +
                         out.index(task.row + warp_row(), 8 * chunk * kChunk) +
                         threadIdx.x % kWarp * 4;
#pragma unroll
    for (int n = 0; n < 2 * Steps; ++n) {
      const int r = n / Steps, step = n % Steps;
      f(r, 4 * step, reinterpret_cast<float4*>(first + 8 * r * out.row + 128 * step));
    }
  }

  DEVICE void write(const Outputs& totals, int chunk) const {
    each_output(chunk, [&](int r, int k, float4* place) {
      __stcg(place,
             make_float4(totals(r, k), totals(r, k + 1), totals(r, k + 2), totals(r, k + 3)));
    });
  }

  // The running sums of M are in registers if there is one chunk, and otherwise in scratch.
  DEVICE Outputs running(int chunk) const {
    if constexpr (Single) return moments;
    Outputs totals;
    each_output(chunk, [&](int r, int k, const float4* place) {
      const float4 four = __ldcg(place);
      totals(r, k) = four.x, totals(r, k + 1) = four.y;
      totals(r, k + 2) = four.z, totals(r, k + 3) = four.w;
    });
    return totals;
  }

  DEVICE void keep(const Outputs& totals, int chunk) {
    if constexpr (Single) {
      moments = totals;
    } else {
      write(totals, chunk);
    }
  }
};
