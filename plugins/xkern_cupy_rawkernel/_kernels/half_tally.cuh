// How warps take the census of `half_census.cuh` from a tile's stages, in units of 32 points.
#pragma once

#include "half_stages.cuh"

constexpr int kUnit = 32;

// A lane's part in a unit: one point, or if Across every other four features of two.
template <bool IsFloat16, bool Across>
class Unit {
  // The greatest sizes, the signs and subnormal values, and the sums of the normal sizes' bits.
  u32 greatest_ = 0, lost_ = 0, logs_[2] = {};

  DEVICE void add(u32 pair) {
    const u32 sizes = normal_sizes(pair);
    lost_ |= pair ^ sizes;
    if constexpr (IsFloat16) {
      greatest_ = greatest_unsigned_pair(greatest_, sizes);
      logs_[0] = __dp2a_lo(sizes, Across ? 0x001u : 0x101u, logs_[0]);
      if constexpr (Across) logs_[1] = __dp2a_lo(sizes, 0x100u, logs_[1]);
    } else {
      greatest_ = greater_bfloats(greatest_, pair);
    }
  }

  // Adds 16 words, of which so many lie at each `place(n)`.
  template <int Words, class F>
  DEVICE void add(F place) {
    read_together<16 / Words, Words>(place, [&](const auto& piece) {
#pragma unroll
      for (const u32 pair : piece) add(pair);
    });
  }

 public:
  // Its points are those from `first` on. If Across, any beyond `end` are 0.
  DEVICE void read(const u8* points, u32 first, int end) {
    // With the stage's place in them, the compiler does not keep all the addresses in registers.
    const u8* const all = dynamic_shared<u8>();
    const u32 lane = threadIdx.x % kWarp, stage = points - all;
    if constexpr (Across) {
      const u32 own = stage + first / 64 * kSquareBytes +
                      (swizzled(lane / 16 * 4, lane % 16 * 4) ^ first % 64 * 2);
#pragma unroll 1
      for (int line = 0; line < 4; line += 2) {
        add<1>([&](int n) {
          return all + (own ^ (line + n / 8) * swizzled(1, 0)) + n % 8 * 8 * kLineBytes;
        });
      }
    } else if (first + lane < end) {
      const u32 own = stage + swizzled(first + lane, 0);
      add<4>([&](int n) { return all + (own ^ 16 * n); });
      add<4>([&](int n) { return all + (own ^ 16 * n + 64); });
    }
  }

  // After all of a task's features. The whole warp calls it.
  DEVICE void report(Census& census, Slot side, const Task& task) const {
    auto both = [](u32 pair) -> int { return max(pair & 0x7fff, pair >> 16 & 0x7fff); };
    Census::Cloud& cloud = census.clouds[side];
    Census::add(cloud.greatest, both(greatest_));
    Census::add(cloud.subnormal, both(lost_));
    if constexpr (!IsFloat16) return;
    Census::add(census.faintness, lost_ & 0x80008000 ? Census::kFaintest : 0);
    // It is 0 only for a point that is.
    u32 sizes = greatest_unsigned_pair(greatest_, lost_ & 0x3ff03ff), logs = logs_[0];
    if constexpr (Across) {
      auto other = [](u32 own) { return __shfl_xor_sync(kAllLanes, own, 16); };
      const bool second = threadIdx.x & 16;
      sizes = greatest_unsigned_pair(sizes, other(sizes)) & (second ? 0xffff0000 : 0xffff);
      logs = (second ? logs_[1] : logs_[0]) + other(second ? logs_[0] : logs_[1]);
    }
    const int greatest = both(sizes);
    const int features = features_of(task);
    const float each = approx_rcp(features);
    const bool counts = greatest > 0 && greatest < 0x7c00;
    const float inverse = counts ? approx_exp2(15 - logs * each / 1024) : 0;
    const float c = fma(mass_for(features, task.p.features), each, 0x1p-15f);
    const float size = half_bits_to_float(min(max(greatest, 0x400), 0x7bff));
    Census::add(cloud.spread, __float_as_int(c * size * inverse));
    Census::add(cloud.inverse, __float_as_int(inverse));
  }
};

// A warp's part in one side of a tile, of whose points so many warps read those from `begin` to
// `end`.
template <class Tile, Slot Side, int Warps>
class Tally {
  static constexpr int kUnits = Side == kX ? Tile::kXUnits : Tile::kYUnits;
  Unit<Tile::kIsFloat16, Side == kX ? Tile::kXAcross : Tile::kYAcross> units_[kUnits];
  const int first_, end_;

  // Calls f(unit, its first point).
  template <class F>
  DEVICE void each_unit(F f) {
#pragma unroll
    for (int n = 0; n < kUnits; ++n) {
      if (const int first = first_ + n * Warps * kUnit; first < end_) f(units_[n], first);
    }
  }

 public:
  DEVICE Tally(int warp, int begin, int end) : first_(begin + kUnit * warp), end_(end) {}

  DEVICE void read(const u8* points) {
    each_unit([&](auto& unit, int first) { unit.read(points, first, end_); });
  }

  DEVICE void report(const Task& task) {
    each_unit([&](auto& unit, int) { unit.report(Tile::shared().census, Side, task); });
  }
};

// The part of one among so many warps, in so many rows from `row` and columns from `column` on.
// `visit(look)` must call look(stage) for each chunk.
template <class Tile, int Warps, class F>
DEVICE void take_census(const Task& task, int warp, int row, int rows, int column, int columns, F visit) {
  // With few units, the first warp has those of x and the last those of y.
  Tally<Tile, kX, Warps> x(warp, row, min(row + rows, task.rows));
  Tally<Tile, kY, Warps> y(Warps - 1 - warp, column, min(column + columns, task.columns));
  visit([&](const auto& stage) { x.read(stage.x), y.read(stage.y); });
  x.report(task), y.report(task);
}

// A watcher's part, where all tiles with the same points share them out.
template <class Tile>
DEVICE void count_share(const Task& task, const Course& course, int watcher, Turn<Tile::kStages>& turn) {
  const u32 rows = course.x_share, columns = course.y_share;
  const u32 across = min(u32(task.column) / Tile::kColumns, 256u), down = min(u32(task.row) / Tile::kRows, 256u);
  take_census<Tile, kWatchers>(task, watcher, across * rows, rows, down * columns, columns,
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
  Census::add(Tile::shared().census.faintness, max(faintness(0), faintness(1)));
}
