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

  // The rows need only one stage, since `hold_rows` takes them before the next are fetched.
  struct Shared {
    double x[kTileRows * kChunk], y[kStages][Columns * kChunk], norms[kStages][Columns];
  };

  const Task& task;
  Shared& staged;
  double row_norm[2] = {}, held[Steps][4];
  int columns;

  DEVICE DoubleExpansion(const Task& task, const P&, u8* shared)
      : task(task), staged(*reinterpret_cast<Shared*>(shared)) {
    if constexpr (!P::kDot) {
#pragma unroll
      for (int r = 0; r < 2; ++r) row_norm[r] = packed_norms(task, kX, task.row)[own_row(r)];
    }
  }

  DEVICE int shared_bytes() const { return sizeof(Shared); }
  DEVICE int chunks() const { return int(task.p.padded_features) / kChunk; }

  DEVICE void fetch(const Tile<double>& tile, int chunk, int slot, bool) const {
    if (!makes_bulk_copies()) return;
    copy_bulk(staged.y[slot], points(kY, tile.first, chunk), sizeof(staged.y[slot]));
    if (chunks() > 1 || tile.number == 0) {
      copy_bulk(staged.x, points(kX, task.row, chunk), sizeof(staged.x));
    }
    if (!P::kDot && chunk == 0) {
      copy_bulk(staged.norms[tile.buffer], packed_norms(task, kY, tile.first), 8 * Columns);
    }
  }

  // The same for a block's only tile, which may start at any group and so lie in two packed ones.
  DEVICE void fetch_groups(const Tile<double>& tile, int chunk, int slot) const {
    if (!makes_bulk_copies()) return;
    const int count = (tile.count + 15) & -16;
    const int near = min(count, kTileRows - int(packed_place(task, kY, tile.first) % kTileRows));
    copy_bulk(staged.y[slot], points(kY, tile.first, chunk), 8 * kChunk * near);
    if (near < count) {
      copy_bulk(staged.y[slot] + kChunk * near, points(kY, tile.first + near, chunk),
                8 * kChunk * (count - near));
    }
    copy_bulk(staged.x, points(kX, task.row, chunk), sizeof(staged.x));
    if (chunk == 0) copy_bulk(staged.norms[0], packed_norms(task, kY, tile.first), 8 * count);
  }

  // Comes once this thread has awaited a chunk, and before the barrier that frees its place.
  DEVICE void hold_rows() {
    publish_bulk();
    const double* const x = staged.x + warp_row() * kChunk + 2 * (threadIdx.x % kWarp);
#pragma unroll
    for (int n = 0; n < 2 * Steps; ++n) {
      double two[2];
      load_vector(two, x + n * kPiece);
      held[n / 2][n % 2 * 2] = two[0], held[n / 2][n % 2 * 2 + 1] = two[1];
    }
  }

  DEVICE void begin(const Tile<double>& tile) { columns = tile.count; }

  DEVICE void add(Values& s, int chunk, int slot) const {
    if (chunk == 0) s = {};
    add_more(s, slot);
  }

  DEVICE void add_more(Values& s, int slot) const {
    if (warp_row() < task.rows) multiply(s, staged.y[slot] + 2 * (threadIdx.x % kWarp));
  }

  // Turns the products into s.
  DEVICE void complete(Values& s, const Tile<double>& tile) const {
    if constexpr (!P::kDot) {
      if (warp_row() >= task.rows) return;
      bool sound = true;
      Values::each_with(staged.norms[tile.buffer], [&](int r, int n, double norm) {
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
  DEVICE const double* points(Slot cloud, i64 point, int chunk) const {
    const i64 at = packed_place(task, cloud, point), within = at & (kTileRows - 1);
    return in_scratch<double>(task.w, task.p.packed[cloud].factors) +
           ((at - within) * chunks() + i64(chunk) * kTileRows + within) * kChunk;
  }

  // Adds a chunk's products, 16 columns at a time.
  DEVICE void multiply(Values& s, const double* y) const {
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
        mma_f64(sums[n % 2], held[n / 2], b[0], b[1]);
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
    Values::each_with(staged.norms[tile.buffer], [&](int r, int n, double norm) {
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
      const i64 i = task.row + own_row(pair % 2), j = tile.first + column;
      const double exact = warp_sum<4>(pair < 0 ? 0 : squared_differences<X, Y, 4>(task, i, j));
      const int own = owner == quad_lane() ? pair : -1;
      if (own >= 0) marked &= marked - 1;
      Values::each([&](int r, int n) { s(r, n) = 2 * n + r == own ? exact : s(r, n); });
    }
  }
};

template <class Source>
constexpr bool kHoldsRows = false;
template <class P, int Columns, int Steps, class X, class Y>
constexpr bool kHoldsRows<DoubleExpansion<P, Columns, Steps, X, Y>> = true;
