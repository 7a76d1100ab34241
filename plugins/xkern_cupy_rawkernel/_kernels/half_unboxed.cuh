// Fills the stages from points that the copy engine cannot read, such as rows of an odd length.
#pragma once

#include "half_stages.cuh"

constexpr int kFillers = 4;

// A `HalfTile` that is filled in this way. Every thread that has used a stage arrives at its gate.
template <class Tile>
struct Unboxed : Tile {
  static_assert(Tile::kRows == 64 && Tile::kColumns == 64);
  static constexpr bool kBoxed = false;

  static DEVICE void prepare_gates(int readers) {
    Tile::prepare_gates(readers * kWarp, kFillers * kWarp);
  }

  static DEVICE void release(int stage) { Tile::shared().emptied[stage].arrive(); }
};

// A filler's lines of a stage's 64 points. A lane has two neighbours in each.
template <bool Across>
class Lines {
  static constexpr int kEach = 64 / kFillers;
  u16 values_[kEach][2];

 public:
  // What lies beyond so many points and features is 0.
  DEVICE Lines(const Array& cloud, i64 point, int points, int feature, int features, int filler) {
    const i64 down = Across ? cloud.inner : cloud.row, along = Across ? cloud.row : cloud.inner;
    const int own = threadIdx.x % kWarp * 2;
    const int lines = (Across ? features : points) - filler, length = Across ? points : features;
    const u16* from = static_cast<const u16*>(cloud.data) + cloud.index(point, feature) +
                      filler * down + own * along;
#pragma unroll
    for (int n = 0; n < kEach; ++n, from += kFillers * down) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        values_[n][e] = kFillers * n < lines && own + e < length ? from[e * along] : 0;
      }
    }
  }

  DEVICE void leave(u8* points, int filler) const {
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      u8* const to = points + swizzled(kFillers * n + filler, threadIdx.x % kWarp * 4);
      *reinterpret_cast<u32*>(to) = values_[n][0] | u32(values_[n][1]) << 16;
    }
  }
};

// As `load_tile`. All threads of the fillers call it.
template <class Tile>
DEVICE void read_tile(const Task& task, int filler, Turn<Tile::kStages> turn) {
  auto& shared = Tile::shared();
  const int first = task.pass * task.p.pass_width, end = first + chunks_of(task) * kChunk;
#pragma unroll 1
  for (int k = first; k < end; k += kChunk, turn.advance()) {
    const int rest = task.p.features - k;
    const Lines<Tile::kXAcross> x(task[kX], task.row, task.rows, k, rest, filler);
    const Lines<Tile::kYAcross> y(task[kY], task.column, task.columns, k, rest, filler);
    shared.emptied[turn.stage].await(turn.parity ^ 1);
    x.leave(shared.stages[turn.stage].x, filler), y.leave(shared.stages[turn.stage].y, filler);
    publish_to_warpgroups();
    shared.filled[turn.stage].arrive();
  }
}
