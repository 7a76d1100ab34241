// How warps take the census of `half_census.cuh` from a tile's stages.
//
// While tensor cores work, a warp reads and counts about one register in 15 cycles, however few of
// its lanes ask. So all lanes of all the warps have equal parts.
#pragma once

#include "half_stages.cuh"

// A lane's part in so many points, which are a power of two up to 32: some features of one point.
template <bool IsFloat16, bool Across, int Points>
class Unit {
  // The lanes of a point differ in the bits from kApart up to kEnd.
  static constexpr int kApart = Across ? Points / 8 : Points, kEnd = Across ? 4 : kWarp;
  static_assert(Points >= (Across ? 8 : 4));
  // The greatest sizes, the signs and subnormal values, and the sum of the normal sizes' bits.
  u32 greatest_ = 0, lost_ = 0, logs_ = 0;

  DEVICE void add(u32 pair) {
    const u32 sizes = normal_sizes(pair);
    lost_ |= pair ^ sizes;
    if constexpr (IsFloat16) {
      greatest_ = greatest_unsigned_pair(greatest_, sizes);
      logs_ = __dp2a_lo(sizes, 0x101u, logs_);
    } else {
      greatest_ = greater_bfloats(greatest_, pair);
    }
  }

 public:
  static constexpr int kPieces = Points / 4;

  // Its points are those from `first` on. The last of the stage's `count` stands in for any beyond,
  // or if Across the last eight do, which end with zeros.
  static DEVICE void fetch(Piece& found, const u8* points, int first, int count, int piece) {
    const u32 lane = threadIdx.x % kWarp;
    // With the stage's place in them, the compiler does not keep all the addresses in registers.
    const u8* const all = dynamic_shared<u8>();
    if constexpr (Across) {
      // A lane names a feature of eight points. Two neighbours name the same points, which lanes
      // with that remainder by 4 get, and the eight lines of a matrix lie in different banks.
      const u32 point = min(first + lane / 2 % kApart * 8, count - 1u), matrix = lane / 8;
      const u32 feature =
          (lane % 8 / 2 / kApart * 2 + lane % 2) * kApart + matrix % kApart + matrix / kApart * 8;
      const u32 own =
          u32(points - all) + point / 64 * kSquareBytes + swizzled(feature, point % 64 / 8 * 16);
      load_transposed(found.at, all + own + piece * (kChunk / kPieces) * kLineBytes);
    } else {
      const u32 point = min(first + lane % Points, count - 1u);
      // Eight neighbouring lanes read from different banks.
      const u32 part = Points > 4 ? lane / Points : (lane & 4) + lane / 8;
      const u32 own = u32(points - all) + swizzled(point, 16 * kPieces * part);
      load_in_order(found.at, all + (own ^ 16 * piece));
    }
  }

  DEVICE void add(const Piece& piece) {
#pragma unroll
    for (const u32 pair : piece.at) add(pair);
  }

  // Adds to a lane's own census, after all of a task's features. The whole warp calls it.
  DEVICE void report(Census& census, Slot side, const Task& task) const {
    auto both = [](u32 pair) -> int { return max(pair & 0x7fff, pair >> 16 & 0x7fff); };
    auto raise = [](int& field, int own) { field = max(field, own); };
    Census::Cloud& cloud = census.clouds[side];
    raise(cloud.greatest, both(greatest_)), raise(cloud.subnormal, both(lost_));
    if constexpr (!IsFloat16) return;
    if (lost_ & 0x80008000) census.faintness = Census::kFaintest;
    // It is 0 only for a point that is.
    u32 sizes = greatest_unsigned_pair(greatest_, lost_ & 0x3ff03ff);
    u32 logs = logs_;
#pragma unroll
    for (int apart = kApart; apart < kEnd; apart *= 2) {
      auto other = [&](u32 own) { return __shfl_xor_sync(kAllLanes, own, apart); };
      sizes = greatest_unsigned_pair(sizes, other(sizes)), logs += other(logs);
    }
    const int greatest = both(sizes), features = features_of(task);
    const float each = approx_rcp(features);
    const bool counts = greatest > 0 && greatest < 0x7c00;
    const float inverse = counts ? approx_exp2(15 - logs * each / 1024) : 0;
    const float c = fma(mass_for(features, task.p.features), each, 0x1p-15f);
    const float size = half_bits_to_float(min(max(greatest, 0x400), 0x7bff));
    raise(cloud.spread, __float_as_int(c * size * inverse));
    raise(cloud.inverse, __float_as_int(inverse));
  }
};

// A warp's part in one side of a tile: so many points from `first` on, in units.
template <class Tile, Slot Side, int Points>
class Tally {
  static constexpr int kHead = Points >= 32 ? 32 : Points >= 16 ? 16 : Points >= 8 ? 8 : 4;
  Unit<Tile::kIsFloat16, Side == kX ? Tile::kXAcross : Tile::kYAcross, kHead> head_;
  Tally<Tile, Side, Points - kHead> rest_;

 public:
  // Calls f(unit, its first point).
  template <class F>
  DEVICE void each_unit(int first, F f) {
    f(head_, first), rest_.each_unit(first + kHead, f);
  }
};

template <class Tile, Slot Side>
struct Tally<Tile, Side, 0> {
  template <class F>
  DEVICE void each_unit(int, F) {}
};

// The part of a warp that has the nth Rows rows and the mth Columns columns. `visit(look)` must
// call look(stage) for each chunk. It reads even if it has no points, as loads behind a branch
// would wait for those before it.
template <class Tile, bool Scarce, int Rows, int Columns, class F>
DEVICE void take_census(const Task& task, int n, int m, F visit) {
  Tally<Tile, kX, Rows> x;
  Tally<Tile, kY, Columns> y;
  auto each_unit = [&](auto f) {
    x.each_unit(n * Rows, [&](auto& unit, int first) { f(unit, kX, first, task.rows); });
    y.each_unit(m * Columns, [&](auto& unit, int first) { f(unit, kY, first, task.columns); });
  };
  // Calls f as `each_unit` does, for the unit with that piece, and with its number there.
  auto with_piece = [&](int piece, auto f) {
    each_unit([&](auto& unit, Slot side, int first, int count) {
      if (piece >= 0 && piece < unit.kPieces) f(unit, side, first, count, piece);
      piece -= unit.kPieces;
    });
  };
  visit([&](const auto& stage) {
    auto fetch = [&](int piece, Piece& found) {
      with_piece(piece, [&](auto& unit, Slot side, int first, int count, int own) {
        unit.fetch(found, side == kX ? stage.x : stage.y, first, max(count, 1), own);
      });
    };
    read_ahead<(Rows + Columns) / 4, Scarce>(&stage, fetch, [&](int piece, const Piece& found) {
      with_piece(piece, [&](auto& unit, Slot, int, int, int) { unit.add(found); });
    });
  });
  if (task.rows <= 0 || task.columns <= 0) return;
  Census own = {};
  each_unit([&](auto& unit, Slot side, int, int) { unit.report(own, side, task); });
  Tile::shared().census.add(own);
}

// A watcher's part, where the watchers of all tiles with the same points share them out.
template <class Tile, bool Scarce>
DEVICE void count_share(const Task& task, int watcher, Turn<Tile::kStages>& turn) {
  auto share = [&](u32 tile) { return min(tile, 256u) * kWatchers + watcher; };
  take_census<Tile, Scarce, Tile::kXShare, Tile::kYShare>(
      task, share(u32(task.column) / Tile::kColumns), share(u32(task.row) / Tile::kRows),
      [&](auto look) { visit_stages<Tile>(task, turn, look); });
}

// Counts a warp's sums of the 16 rows from `row` on, unless one shows that a point has a sign.
template <class Tile>
DEVICE void count_sums(const float (&sums)[Tile::kColumns / 2], int row, const Task& task) {
  if (__any_sync(kAllLanes, Spot(row, 0).is_in(task) & sums[0] < 0)) return;
  u32 least[2] = {Census::kFaintest, Census::kFaintest};
#pragma unroll
  for (int n = 0; n < Tile::kColumns / 2; ++n) {
    if (n % 4 == 0 && 2 * n >= task.columns) break;
    least[n % 4 / 2] = min(least[n % 4 / 2], __float_as_uint(sums[n]) - 1);
  }
  auto faintness = [&](int half) {
    return row + 8 * half < task.rows ? Census::kFaintest - int(least[half]) : 0;
  };
  raise_to_greatest(Tile::shared().census.faintness, max(faintness(0), faintness(1)));
}
