// The float64 source of a tile for many features: s = ‖x‖² + ‖y‖² − 2⟨x, y⟩ on tensor cores.
//
// `pair_pack_doubles` has centred and scaled the points. A chunk holds 8 · Steps features of 128
// points, in groups of 16 points. A group has two pieces for every 8 features, and a piece has 16
// bytes for each lane, which are that lane's operands of `mma_f64`. Tensor cores bound it.
//
// These sums round to nearest. Those of a distance start afresh in every chunk, since the errors of
// one long sum may all go the same way. Pairs that break the rule of `pair_prepare.cuh` are redone
// from the original coordinates. The dot form is a plain matrix product.
#pragma once

#include "pair_prepare.cuh"
#include "pair_tensor.cuh"

// X and Y are the dtypes of the clouds.
template <class Profile, int Columns, int Steps, class X, class Y>
struct DoubleExpansion {
  using P = Profile;
  using Values = Fragment<double, Columns>;
  static constexpr int kColumns = Columns, kStages = 2;
  static constexpr bool kExpands = true, kMayDefer = false, kGivesExponents = false;
  // With offsets, a Gaussian's error may grow with the diameter of the clouds.
  static constexpr bool kExact = !(P::kIsGaussian && P::kOffsets);
  static constexpr int kChunk = 8 * Steps, kGroup = 16 * kChunk;

  struct Stage {
    double x[kTileRows * kChunk], y[Columns * kChunk], norms[Columns];
  };

  const Task& task;
  Stage* const stages;
  double row_norm[2] = {};
  int columns;

  DEVICE DoubleExpansion(const Task& task, const P&, u8* shared)
      : task(task), stages(reinterpret_cast<Stage*>(shared)) {
    if constexpr (!P::kDot) {
#pragma unroll
      for (int r = 0; r < 2; ++r) row_norm[r] = norms(kX, task.row)[own_row(r)];
    }
  }

  DEVICE int shared_bytes() const { return 2 * sizeof(Stage); }
  DEVICE int chunks() const { return int(task.p.padded_features) / kChunk; }

  DEVICE void fetch(const Tile<double>& tile, int chunk, int slot, bool) const {
    if (!makes_bulk_copies()) return;
    Stage& stage = stages[slot];
    copy_bulk(stage.y, points(kY, tile.first, chunk), sizeof(stage.y));
    // With a single chunk, both stages keep their rows.
    if (chunks() > 1 || tile.number < 2) {
      copy_bulk(stage.x, points(kX, task.row, chunk), sizeof(stage.x));
    }
    if (!P::kDot && chunk == 0) {
      copy_bulk(stages[tile.buffer].norms, norms(kY, tile.first), sizeof(stage.norms));
    }
  }

  DEVICE void begin(const Tile<double>& tile) { columns = tile.count; }

  DEVICE void add(Values& s, int chunk, int slot) const {
    if (chunk == 0) s = {};
    if (warp_row() >= task.rows) return;
    multiply(s, stages[slot]);
  }

  // Turns the products into s.
  DEVICE void complete(Values& s, const Tile<double>& tile) const {
    if constexpr (!P::kDot) {
      if (warp_row() >= task.rows) return;
      bool sound = true;
      Values::each_with(stages[tile.buffer].norms, [&](int r, int n, double norm) {
        s(r, n) = fma(s(r, n), -2.0, row_norm[r] + norm);
        sound &= is_sound(s(r, n), r, norm);
      });
      if (!__all_sync(kAllLanes, sound)) repair(s, tile);
      if constexpr (!P::kIsGaussian && P::kSlack > 0) {
        Values::each([&](int r, int n) { s(r, n) = s(r, n) < 0 ? 0 : s(r, n); });
      }
    }
  }

 private:
  // A point's place among the packed ones of the window.
  DEVICE i64 place(Slot cloud, i64 point) const {
    const i64 first = cloud == kX ? task.w.row : task.w.column;
    return task.local_batch * task.p.packed[cloud].points + point - first;
  }

  DEVICE const double* norms(Slot cloud, i64 point) const {
    return in_scratch<double>(task.w, task.p.packed[cloud].norms) + place(cloud, point);
  }

  DEVICE const double* points(Slot cloud, i64 point, int chunk) const {
    const i64 at = place(cloud, point), within = at & (kTileRows - 1);
    return in_scratch<double>(task.w, task.p.packed[cloud].factors) +
           ((at - within) * chunks() + i64(chunk) * kTileRows + within) * kChunk;
  }

  // Adds a chunk's products, 16 columns at a time.
  DEVICE void multiply(Values& s, const Stage& stage) const {
    const int lane = threadIdx.x % kWarp;
    const double *x = stage.x + warp_row() * kChunk + 2 * lane, *y = stage.y + 2 * lane;
    double a[Steps][4];
#pragma unroll
    for (int n = 0; n < 2 * Steps; ++n) {
      double two[2];
      load_vector(two, x + n * kPiece);
      a[n / 2][n % 2 * 2] = two[0], a[n / 2][n % 2 * 2 + 1] = two[1];
    }
#pragma unroll
    for (int first = 0; first < Columns / 8; first += 2) {
      // This also keeps the compiler from putting off the additions, which would spill registers.
      if (!P::kDot && first > 0 && 8 * first >= columns) break;
      double sums[2][4];
#pragma unroll
      for (int e = 0; e < 8; ++e) sums[e / 4][e % 4] = P::kDot ? s.at[4 * first + e] : 0;
#pragma unroll
      for (int n = 0; n < 2 * Steps; ++n) {
        double b[2];
        load_vector(b, y + first / 2 * kGroup + n * kPiece);
        mma_f64(sums[n % 2], a[n / 2], b[0], b[1]);
      }
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        double& total = s.at[4 * first + e];
        total = P::kDot ? sums[e / 4][e % 4] : total + sums[e / 4][e % 4];
      }
    }
  }

  // False also for NaN, which is how a point out of range shows.
  DEVICE bool is_sound(double s, int r, double column_norm) const {
    return kExact ? expansion_holds<P>(s, row_norm[r], column_norm, 1.0) : s == s;
  }

  // Each quad redoes its pairs that are not sound, one after another. Latency bounds it.
  DEVICE void repair(Values& s, const Tile<double>& tile) const {
    __syncwarp();  // The norms are read again, where keeping them would spill registers.
    u64 marked = 0;
    Values::each_with(stages[tile.buffer].norms, [&](int r, int n, double norm) {
      const bool exists = own_row(r) < task.rows && Values::column(n) < tile.count;
      if (exists && !is_sound(s(r, n), r, norm) &&
          !surely_vanishes<P>(s(r, n), row_norm[r] + norm)) {
        marked |= u64(1) << (2 * n + r);
      }
    });
    const u32 quad = 0xfu << (threadIdx.x % kWarp & ~3);
    while (const u32 waiting = __ballot_sync(kAllLanes, marked != 0)) {
      const int owner = (__ffs(waiting & quad) - 1) & 3;
      const int lowest = u32(marked) || !marked ? __ffs(u32(marked)) : 32 + __ffs(marked >> 32);
      const int pair = __shfl_sync(kAllLanes, lowest - 1, owner, 4);
      const int column = pair / 8 * 16 + 4 * owner + pair / 2 % 4;
      const double exact = warp_sum<4>(
          pair < 0 ? 0 : squared_differences(task.row + own_row(pair % 2), tile.first + column));
      const int own = owner == quad_lane() ? pair : -1;
      if (own >= 0) marked &= marked - 1;
      Values::each([&](int r, int n) { s(r, n) = 2 * n + r == own ? exact : s(r, n); });
    }
  }

  // This lane's quarter of a pair's s, summed in runs.
  DEVICE double squared_differences(i64 i, i64 j) const {
    const Array x = task[kX], y = task[kY];
    const double* weights =
        in_scratch<double>(task.w, task.p.weights) + i64(task.local_batch) * task.p.padded_features;
    const int features = task.p.features;
    double total = 0, part = 0;
#pragma unroll 1
    for (int first = quad_lane(); first < features; first += 32) {
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int k = min(first + 4 * n, features - 1);
        const double delta =
            (element<double, X>(x, i, k) - element<double, Y>(y, j, k)) * weights[k];
        if (first + 4 * n < features) part = fma(delta, delta, part);
      }
      carry(total, part);
    }
    return total;
  }
};
