// The float64 source of a tile that reads K from a panel in scratch, or Kᵀ if Transposed.
//
// A stage has the tile as it lies in the panel, whose rows are aligned and padded to an even
// length. With few vectors memory bounds it, and with many the sink does.
#pragma once

#include "pair_fragment.cuh"

// The profile of values that are those of K already.
struct Identity {
  using T = double;
  static constexpr bool kDot = true, kOffsets = false, kIsLinear = false;

  DEVICE Identity(const Task&, bool) {}
  static DEVICE T padding() { return 0; }
  static DEVICE T far() { return infinity<T>(); }
  DEVICE T value(T k, T) const { return k; }
};

template <int Columns, bool Transposed>
struct Kept {
  using P = Identity;
  using Values = Fragment<double, Columns>;
  static constexpr int kColumns = Columns, kStages = 2;
  static constexpr bool kExpands = false, kMayDefer = false, kGivesExponents = false;
  static constexpr int kLines = Transposed ? Columns : kTileRows;
  static constexpr int kLength = Transposed ? kTileRows : Columns;

  // The padding spreads the lines over the banks.
  using Stage = double[kLines][kLength + 2];

  const Task& task;
  Stage* const stages;

  DEVICE Kept(const Task& task, const P&, u8* shared)
      : task(task), stages(reinterpret_cast<Stage*>(shared)) {}

  DEVICE int shared_bytes() const { return 2 * sizeof(Stage); }
  DEVICE int chunks() const { return 1; }
  DEVICE void begin(const Tile<double>&) const {}
  DEVICE void complete(Values&, const Tile<double>&) const {}

  DEVICE void fetch(const Tile<double>& tile, int, int slot, bool) const {
    constexpr int kAbreast = kLength / 2, kStep = kTileThreads / kAbreast;
    const int lines = Transposed ? tile.count : task.rows;
    const int length = Transposed ? task.rows : tile.count;
    const int first = threadIdx.x / kAbreast, at = threadIdx.x % kAbreast * 2;
    const i64 pitch = Transposed ? task[kW].inner : task[kW].row;
    const double* const corner = task.kept<double>(task.row, tile.first);
    const double* from = corner + first * pitch + at;
#pragma unroll
    for (int n = 0; n < kLines; n += kStep, from += kStep * pitch) {
      const bool valid = first + n < lines && at < length;
      copy_async<16>(&stages[slot][first + n][at], valid ? from : corner, valid);
    }
  }

  DEVICE void add(Values& s, int, int slot) const {
    const Stage& stage = stages[slot];
#pragma unroll
    for (int e = 0; e < Values::kWidth; ++e) {
      const int r = e % 2, n = e - r, i = own_row(r), j = Values::column(n);
      double two[2];
      if constexpr (Transposed) {
        two[0] = stage[j][i], two[1] = stage[j + 1][i];
      } else {
        load_vector(two, &stage[i][j]);
      }
      s(r, n) = two[0], s(r, n + 1) = two[1];
    }
  }
};
