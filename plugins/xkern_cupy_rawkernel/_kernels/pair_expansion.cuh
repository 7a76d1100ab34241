// The source of a tile for many features: s = ‖x‖² + ‖y‖² − 2⟨x, y⟩ from split float16 products.
//
// `pair_pack` has centred, scaled and split the points. A pair for which the expansion cancels too
// far, or which has a point out of range, is repaired from the original coordinates. Tensor cores
// bound it, at three products for each pair and feature. `pair_prepare.cuh` has the error budget.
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
  using Base = Repairs<P, Steps, Single>;
  using Base::chunks;
  using Base::kChunk;
  using Base::marked;
  using Base::task;
  static constexpr int kColumns = 128, kStages = Stages;
  static constexpr bool kExpands = true, kMayDefer = false, kGivesExponents = !Exact;
  static constexpr int kChunkBytes = 2 * kPlane<Steps>;
  // Whether tiles with large norms take careful products.
  static constexpr bool kMayTakeCare = Exact && P::kIsSteep;

  struct Lines {
    float norms[kColumns], scales[kColumns];
  };

  u8* const shared;
  const float trust;
  float row_norm[2], row_scale[2];
  // Columns whose norm is at most this need no care and no check against any of the block's rows.
  float safe_norm;
  bool careful, any_marked;

  DEVICE Expansion(const Task& task, const P&, u8* shared)
      : Base(task), shared(shared), trust(Single ? 1 : leeway(task.p.features)) {
    const float* norms = in_scratch<float>(task.w, task.p.packed[kX].norms) + this->first_row();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const i64 point = this->first_row() + own_row(r);
      row_norm[r] = norms[own_row(r)];
      row_scale[r] = in_scratch<float>(task.w, task.p.packed[kX].scales)[point];
    }
    // Every warp looks at all the rows, because a warpgroup must agree on its products.
    const float slack = Exact ? min(P::kSlack, kSmallNorms) * trust : infinity<float>();
    float room = infinity<float>(), four[4];
    load_vector(four, norms + threadIdx.x % kWarp * 4);
#pragma unroll
    for (float norm : four) room = norm == norm ? min(room, slack - norm) : -1;
    safe_norm = -warp_max(-room);
    if (resident()) {
      copy_bulk(rows(0, 0), halves(kX, this->first_row(), 0), chunks() * kChunkBytes);
    }
  }

  DEVICE int shared_bytes() const {
    return Stages * sizeof(Lines) + (Stages + (resident() ? chunks() : Stages)) * kChunkBytes;
  }

  // `measuring` is false when the chunk is fetched for a moment, and not for s.
  DEVICE void fetch(const Tile<float>& tile, int chunk, int slot, bool measuring) const {
    const i64 column = this->first_column(tile);
    copy_bulk(columns(slot), halves(kY, column, chunk), kChunkBytes);
    if (measuring && !resident()) {
      copy_bulk(rows(chunk, slot), halves(kX, this->first_row(), chunk), kChunkBytes);
    }
    if ((measuring || P::kIsLinear) && chunk == 0) {
      const Packed& y = task.p.packed[kY];
      copy_bulk(lines(tile).norms, in_scratch<float>(task.w, y.norms) + column, 4 * kColumns);
      copy_bulk(lines(tile).scales, in_scratch<float>(task.w, y.scales) + column, 4 * kColumns);
    }
  }

  DEVICE void begin(const Tile<float>& tile) { careful = kMayTakeCare && !is_safe(tile); }

  DEVICE void add(Values& s, int chunk, int slot) const {
    if (chunk == 0) return multiply(s, 0, slot);
    Values part;
    multiply(part, chunk, slot);
    Values::each([&](int r, int n) { s(r, n) += part(r, n); });
  }

  // Turns the products into s.
  DEVICE void complete(Values& s, const Tile<float>& tile) {
    any_marked = false;
    each_pair(tile, [&](int r, int n, float norm, float scale) {
      const float product = s(r, n) * scale, both = row_norm[r] + norm;
      if constexpr (P::kDot) {
        s(r, n) = fabs(s(r, n)) >= both ? product * row_scale[r] : not_a_number<float>();
      } else {
        s(r, n) = fma(product, -2 * row_scale[r], both);
      }
    });
    if (kMayTakeCare ? careful : !is_safe(tile)) repair(s, tile);
    if constexpr (!P::kDot && !P::kIsGaussian && P::kSlack > 0) {
      Values::each([&](int r, int n) { s(r, n) = s(r, n) < 0 ? 0 : s(r, n); });
    }
  }

  // What the exponents of a row lack.
  DEVICE float row_exponent(int r) const {
    return row_norm[r] == row_norm[r] ? -0.5f * row_norm[r] : 0;
  }

  // In place of `complete`, turns the products into C − s/2 − `row_exponent`. Here and in
  // `sum_exponentials` the columns have levels in place of norms, as `pair_pack` describes.
  DEVICE void complete_exponents(Values& s, const Tile<float>& tile) {
    each_pair(tile, [&](int r, int n, float level, float scale) {
      s(r, n) = fma(s(r, n) * scale, row_scale[r], level * float(kLn2));
    });
    float scales[4];
    load_vector(scales, lines(tile).scales + threadIdx.x % kWarp * 4);
    const float least = min(min(scales[0], scales[1]), min(scales[2], scales[3]));
    if (__all_sync(kAllLanes, min(least, min(row_scale[0], row_scale[1])) > 0)) return;
    Values::each(
        [&](int r, int n) { s(r, n) = row_norm[r] == row_norm[r] ? s(r, n) : row_norm[r]; });
    any_marked = false;
    repair(s, tile, infinity<float>());
    if (!any_marked) return;
    float offsets[Values::kWidth];
#pragma unroll 1
    for (int n = 0; n < Values::kWidth; ++n) {
      offsets[n] =
          task.template offset<float>(kC, tile.first + min(Values::column(n), tile.count - 1));
    }
    Values::each([&](int r, int n) {
      if (marked[r] >> n & 1) s(r, n) = fma(s(r, n), -0.5f, -row_exponent(r)) + offsets[n];
    });
  }

  // Σ e^(exponent − top) over this thread's pairs of each row, straight from the products, for
  // tops within kGreatestKeptTop. A point out of range makes it NaN.
  DEVICE void sum_exponentials(float (&sums)[2], const Values& s, const Tile<float>& tile,
                               const float (&top)[2]) const {
    float shift[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      shift[r] = row_scale[r] > 0 ? -top[r] * inverse_power(row_scale[r]) : not_a_number<float>();
      sums[r] = 0;
    }
    each_pair(tile, [&](int r, int n, float level, float scale) {
      sums[r] += fast_exp2(fma(fma(s(r, n), scale, shift[r]), row_scale[r] * float(kLog2E), level));
    });
  }

 protected:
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
    return task.w.scratch + task.p.packed[cloud].factors + offset;
  }

  DEVICE void multiply(Values& products, int chunk, int slot) const {
    if (kMayTakeCare && careful) {
      multiply_carefully<Steps>(products.at, rows(chunk, slot), columns(slot));
    } else {
      multiply_points<Steps>(products.at, rows(chunk, slot), columns(slot));
    }
  }

  // Whether the norms alone show that none of the tile's pairs needs care or repair.
  DEVICE bool is_safe(const Tile<float>& tile) const {
    if (Exact && P::kSlack == 0) return false;
    float norms[4];
    load_vector(norms, lines(tile).norms + threadIdx.x % kWarp * 4);
    bool safe = true;
#pragma unroll
    for (float norm : norms) safe &= norm <= safe_norm;
    return __all_sync(kAllLanes, safe);
  }

  // Calls f(r, n, norm, scale) for each pair, with its column's norm and scale.
  template <class F>
  DEVICE void each_pair(const Tile<float>& tile, F f) const {
#pragma unroll
    for (int first = 0; first < Values::kWidth; first += 4) {
      float norms[4], scales[4];
      load_vector(norms, lines(tile).norms + Values::column(first));
      load_vector(scales, lines(tile).scales + Values::column(first));
#pragma unroll
      for (int e = 0; e < 8; ++e) f(e % 2, first + e / 2, norms[e / 2], scales[e / 2]);
    }
  }

  // False also for NaN, which is how a point out of range shows.
  DEVICE bool is_sound(float s, int r, float column_norm) const {
    return Exact && !P::kDot ? expansion_holds<P>(s, row_norm[r], column_norm, trust) : s == s;
  }

  // Replaces each pair that is not sound by its exact s, or by `most` if a distance exceeds that.
  DEVICE void repair(Values& s, const Tile<float>& tile, float most = P::far()) {
    // The barriers have the norms read again, where keeping them would spill registers.
    __syncwarp();
    bool sound = true;
    Values::each_with(lines(tile).norms,
                      [&](int r, int n, float norm) { sound &= is_sound(s(r, n), r, norm); });
    if (__all_sync(kAllLanes, sound)) return;
    __syncwarp();
    marked[0] = marked[1] = 0;
    Values::each_with(lines(tile).norms, [&](int r, int n, float norm) {
      if (!is_sound(s(r, n), r, norm) && !surely_vanishes<P>(s(r, n), row_norm[r] + norm)) {
        marked[r] |= 1u << n;
      }
    });
    if (!__any_sync(kAllLanes, (marked[0] | marked[1]) != 0)) return;
    // Indexed at run time, so it lies in local memory and frees the registers of s meanwhile.
    float exact[2][Values::kWidth];
    Values::each([&](int r, int n) { exact[r][n] = s(r, n); });
    if constexpr (P::kDot) this->multiply_crowded(exact, tile, row_scale, lines(tile).scales);
    any_marked = __any_sync(kAllLanes, (marked[0] | marked[1]) != 0);
    if (any_marked) this->measure(exact, tile);
    Values::each([&](int r, int n) {
      s(r, n) = exact[r][n];
      if (marked[r] >> n & 1) s(r, n) = P::kDot ? exact[r][n] : at_most(exact[r][n], most);
    });
  }
};
