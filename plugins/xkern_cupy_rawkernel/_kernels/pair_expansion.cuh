// The source of a tile for many features: s = ‖x‖² + ‖y‖² − 2⟨x, y⟩ from split float16 products.
//
// `pair_pack` has centred, scaled and split the points. A pair for which the expansion cancels too
// far, or which has a point out of range, is repaired from the original coordinates by the quad
// that owns its row. Tensor cores bound it, at three products for each pair and feature.
#pragma once

#include "pair_prepare.cuh"
#include "pair_sinks.cuh"
#include "pair_tensor.cuh"

// Chunks have 16 · Steps features, and Single says that there is only one. Exact is false where
// the rounding of the expansion is acceptable for every pair.
template <class Profile, int Steps, bool Single, bool Exact>
struct Expansion {
  using P = Profile;
  using T = float;
  using Values = Fragment<float, 128>;
  static constexpr int kColumns = 128;
  static constexpr bool kExpands = true;
  static constexpr bool kMayDefer = false;
  static constexpr int kChunk = 16 * Steps;
  static constexpr int kChunkBytes = 2 * kPlane<Steps>;

  struct Lines {
    float norms[kColumns], scales[kColumns];
  };

  const Task& task;
  u8* const shared;
  float row_norm[2], row_scale[2];
  // A bit for each of this thread's pairs that was repaired, by row, and whether the warp has any.
  u32 repaired[2];
  bool any_repaired;
  // For a moment: the split weights of the tile, the scale of each row, and the running sums.
  u32 high[8][4], low[8][4];
  float weight_scale[2], weight_sums[2] = {}, moments[Single ? 8 * Steps : 1] = {};

  DEVICE Expansion(const Task& task, const P&, u8* shared) : task(task), shared(shared) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const i64 point = first_row() + own_row(r);
      row_norm[r] = in_scratch<float>(task.w, task.p.packed[kX].norms)[point];
      row_scale[r] = in_scratch<float>(task.w, task.p.packed[kX].scales)[point];
    }
    if (resident()) {
      for (int chunk = 0; chunk < chunks(); ++chunk)
        copy_chunk(rows(chunk, 0), kX, first_row(), chunk);
    }
  }

  DEVICE int chunks() const { return Single ? 1 : int(task.p.padded_features) / kChunk; }
  DEVICE int shared_bytes() const {
    return 2 * sizeof(Lines) + (2 + (resident() ? chunks() : 2)) * kChunkBytes;
  }

  // `measuring` is false when the chunk is fetched again for a moment.
  DEVICE void fetch(const Tile<float>& tile, int chunk, int slot, bool measuring) const {
    copy_chunk(columns(slot), kY, first_column(tile), chunk);
    if (measuring && !resident()) copy_chunk(rows(chunk, slot), kX, first_row(), chunk);
    if (measuring && chunk == 0 && threadIdx.x < 2 * kWarp) {
      const Packed& y = task.p.packed[kY];
      const float* from = in_scratch<float>(task.w, threadIdx.x < kWarp ? y.norms : y.scales);
      copy_async(reinterpret_cast<float*>(&lines(tile)) + 4 * threadIdx.x,
                 from + first_column(tile) + threadIdx.x % kWarp * 4);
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
    bool sound = true;
    const Lines& own = lines(tile);
#pragma unroll
    for (int first = 0; first < Values::kWidth; first += 4) {
      float norms[4], scales[4];
      load_vector(norms, own.norms + Values::column(first));
      load_vector(scales, own.scales + Values::column(first));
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
          sound &= is_sound(value, both);
        }
      }
    }
    repaired[0] = repaired[1] = 0;
    any_repaired = __any_sync(kAllLanes, !sound);
    if (any_repaired) repair(s, tile);
    if constexpr (!P::kDot && !P::kIsGaussian && P::kSlack > 0) {
      Values::each([&](int r, int n) { s(r, n) = s(r, n) < 0 ? 0 : s(r, n); });
    }
  }

  // Takes the repaired pairs out of w, and splits the rest for the product with Y.
  DEVICE void begin_moment(Values& w, const Tile<float>& tile) {
    if (tile.number == 0) clear_destination();
    if (any_repaired) add_repaired(w, tile);
    float peak[2] = {}, sums[2] = {};
    Values::each_with(lines(tile).scales, [&](int r, int n, float scale) {
      sums[r] += w(r, n);
      w(r, n) *= scale;
      peak[r] = max(peak[r], fabs(w(r, n)));
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      weight_sums[r] += sums[r];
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

  // Sums w ỹ: in registers if there is one chunk, and otherwise in the destination.
  DEVICE void add_moment(const Values&, const Tile<float>&, int chunk, int slot) {
    float part[8 * Steps], totals[8 * Steps];
    if constexpr (!Single)
      each_output(chunk, [&](int n, float2& at, int) { totals[n] = at.x, totals[n + 1] = at.y; });
    multiply_weights<Steps>(part, high, low, columns(slot));
#pragma unroll
    for (int n = 0; n < 8 * Steps; ++n) {
      float& total = Single ? moments[Single ? n : 0] : totals[n];
      total = fma(part[n], P::kDot ? weight_scale[n / 2 % 2] : -weight_scale[n / 2 % 2], total);
    }
    if constexpr (!Single)
      each_output(chunk,
                  [&](int n, float2& at, int) { at = make_float2(totals[n], totals[n + 1]); });
  }

  // M = x̃ Σ w − Σ w ỹ over the expanded pairs, plus what the repaired ones have left.
  DEVICE void finish_moment() const {
    const float sums[2] = {warp_sum<4>(weight_sums[0]), warp_sum<4>(weight_sums[1])};
    for (int chunk = 0; chunk < chunks(); ++chunk) {
      each_output(chunk, [&](int n, float2& at, int k) {
        const int r = n / 2 % 2;
        float total[2] = {at.x, at.y};
#pragma unroll
        for (int e = 0; e < 2; ++e) {
          if constexpr (Single) total[e] += moments[n + e];
          if (!P::kDot && sums[r] != 0) {
            const float x = plain(kX, first_row() + own_row(r))[k + e];
            const float centred = (x - per_feature(task.p.centres)[k + e]) * weights()[k + e];
            total[e] = fma(centred, sums[r], total[e]);
          }
        }
        at = make_float2(total[0], total[1]);
      });
    }
  }

 private:
  DEVICE bool resident() const { return Single || task.p.resident; }
  DEVICE Lines& lines(const Tile<float>& tile) const {
    return reinterpret_cast<Lines*>(shared)[tile.number % 2];
  }
  DEVICE u8* columns(int slot) const { return shared + 2 * sizeof(Lines) + slot * kChunkBytes; }
  DEVICE u8* rows(int chunk, int slot) const { return columns(2 + (resident() ? chunk : slot)); }

  // Places among the packed points of the window.
  DEVICE i64 first_row() const {
    return task.local_batch * task.p.packed[kX].points + task.row - task.w.row;
  }
  DEVICE i64 first_column(const Tile<float>& tile) const {
    return task.local_batch * task.p.packed[kY].points + tile.first - task.w.column;
  }

  DEVICE const float* plain(Slot cloud, i64 point) const {
    return in_scratch<float>(task.w, task.p.packed[cloud].plain) + point * chunks() * kChunk;
  }
  DEVICE const float* per_feature(i64 offset) const {
    return in_scratch<float>(task.w, offset) + i64(task.local_batch) * chunks() * kChunk;
  }
  DEVICE const float* weights() const { return per_feature(task.p.weights); }

  DEVICE void copy_chunk(u8* to, Slot cloud, i64 point, int chunk) const {
    const u8* from = task.w.scratch + task.p.packed[cloud].halves +
                     point * chunks() * (4 * kChunk) + i64(chunk) * kChunkBytes + 16 * threadIdx.x;
#pragma unroll
    for (int n = 0; n < kChunkBytes; n += 16 * kTileThreads) {
      copy_async(to + 16 * threadIdx.x + n, from + n);
    }
  }

  // False also for NaN, which is how a point out of range shows.
  static DEVICE bool is_sound(float s, float both) {
    return Exact && !P::kDot ? expansion_holds<P>(s, both) : s == s;
  }

  // Calls f(r, column, slot) for each of the quad's repaired pairs in row r, in all of its lanes.
  // `slot` is the pair's place in the fragment of `owner`, the lane that has it.
  template <class F>
  DEVICE void each_repaired(u32 mine, F f) const {
    const u32 quad = 0xfu << (threadIdx.x % kWarp & ~3);
    u32 left = mine;
    while (const u32 waiting = __ballot_sync(kAllLanes, left != 0)) {
      const int owner = (__ffs(waiting & quad) - 1) & 3;
      const int n = __shfl_sync(kAllLanes, __ffs(left) - 1, owner, 4);
      if (owner == quad_lane()) left &= left - 1;
      f(n >= 0, n, owner, n / 4 * 16 + 4 * owner + n % 4);
    }
  }

  // δ for four features of a pair.
  DEVICE void four_deltas(float (&delta)[4], const float* x, const float* y, int k) const {
    load_vector(delta, y + k);
    if constexpr (!P::kDot) {
      float own[4], weight[4];
      load_vector(own, x + k);
      load_vector(weight, weights() + k);
#pragma unroll
      for (int e = 0; e < 4; ++e) delta[e] = (own[e] - delta[e]) * weight[e];
    }
  }

  // This lane's quarter of a pair's s, from the original coordinates.
  DEVICE float measure(const float* x, const float* y) const {
    float total = 0;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks(); ++chunk) {
      float part = 0;
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        const int k = chunk * kChunk + 16 * step + 4 * quad_lane();
        float delta[4], own[4];
        four_deltas(delta, x, y, k);
        if constexpr (P::kDot) load_vector(own, x + k);
#pragma unroll
        for (int e = 0; e < 4; ++e) part = fma(delta[e], P::kDot ? own[e] : delta[e], part);
      }
      total += part;
    }
    return total;
  }

  DEVICE void repair(Values& s, const Tile<float>& tile) {
    Values::each_with(lines(tile).norms, [&](int r, int n, float norm) {
      const float both = row_norm[r] + norm;
      if (!is_sound(s(r, n), both) && !surely_vanishes<P>(s(r, n), both)) repaired[r] |= 1u << n;
    });
    // Indexed at run time, so it lies in local memory and costs no registers.
    float exact[2][Values::kWidth];
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const float* x = plain(kX, first_row() + own_row(r));
      each_repaired(r ? repaired[1] : repaired[0], [&](bool active, int n, int owner, int column) {
        const float part = active ? measure(x, plain(kY, first_column(tile) + column)) : 0;
        const float sum = warp_sum<4>(part);
        if (active && owner == quad_lane()) exact[r][n] = sum;
      });
    }
    Values::each([&](int r, int n) {
      if (repaired[r] >> n & 1) s(r, n) = exact[r][n];
    });
  }

  DEVICE float* destination_row(int r) const {
    const Array out = task.destination<float>(kResult);
    return static_cast<float*>(out.data) + out.index(task.row + own_row(r), 0);
  }

  // Calls f(n, pair, k) for this thread's outputs in a chunk: features k and k + 1, which are the
  // entries n and n + 1 of a product.
  template <class F>
  DEVICE void each_output(int chunk, F f) const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (own_row(r) >= task.rows) continue;
      float* const row = destination_row(r);
#pragma unroll
      for (int group = 0; group < 2 * Steps; ++group) {
        const int k = chunk * kChunk + 8 * group + 2 * quad_lane();
        f(4 * group + 2 * r, *reinterpret_cast<float2*>(row + k), k);
      }
    }
  }

  DEVICE void clear_destination() const {
    for (int chunk = 0; chunk < chunks(); ++chunk) {
      each_output(chunk, [](int, float2& at, int) { at = make_float2(0, 0); });
    }
  }

  // Adds w δ of the repaired pairs to the destination, and sets their w to 0.
  DEVICE void add_repaired(Values& w, const Tile<float>& tile) const {
    float taken[2][Values::kWidth];
    Values::each([&](int r, int n) {
      if (repaired[r] >> n & 1) taken[r][n] = w(r, n), w(r, n) = 0;
    });
    __syncwarp();  // The quad divides a row differently here, so its earlier sums must be written.
#pragma unroll 1
    for (int pass = 0; pass < 2 * chunks(); ++pass) {
      const int r = pass % 2, first = pass / 2 * kChunk + 4 * quad_lane();
      const float* x = plain(kX, first_row() + own_row(r));
      float sums[Steps][4] = {};
      bool changed = false;
      each_repaired(r ? repaired[1] : repaired[0], [&](bool active, int n, int owner, int column) {
        const bool own = active && owner == quad_lane();
        const float weight = __shfl_sync(kAllLanes, own ? taken[r][n] : 0, owner, 4);
        if (!active || weight == 0) return;
        changed = true;
#pragma unroll
        for (int step = 0; step < Steps; ++step) {
          float delta[4];
          four_deltas(delta, x, plain(kY, first_column(tile) + column), first + 16 * step);
#pragma unroll
          for (int e = 0; e < 4; ++e) sums[step][e] = fma(weight, delta[e], sums[step][e]);
        }
      });
      if (!changed || own_row(r) >= task.rows) continue;
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        float* const at = destination_row(r) + first + 16 * step;
        float totals[4];
        load_vector(totals, at);
#pragma unroll
        for (int e = 0; e < 4; ++e) totals[e] += sums[step][e];
        store_vector(at, totals);
      }
    }
    __syncwarp();  // And likewise these, for the sums that follow.
  }
};
