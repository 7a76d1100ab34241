// Looks at each float16 sum of a tile, where its census cannot vouch for them all.
#pragma once

#include "half_widened.cuh"

// Adds the sizes of a stage's float16 terms, for 16 rows and 16 columns from there on.
template <class Tile>
DEVICE void add_sizes(float (&sums)[2][4], const u8* x, const u8* y, int row, int column) {
#pragma unroll
  for (int k = 0; k < kChunk; k += 16) {
    u32 left[4], right[4];
    load_square<Tile::kXAcross>(left, x, row, k), load_square<Tile::kYAcross>(right, y, column, k);
#pragma unroll
    for (int n = 0; n < 4; ++n) left[n] &= 0x7fff7fff, right[n] &= 0x7fff7fff;
    mma_f16(sums[0], left, right[0], right[2]), mma_f16(sums[1], left, right[1], right[3]);
  }
}

// Whether the mass of one of a warp's sums, of the 16 rows from `row` on, may be under `least`. It
// is at least the size of the sum, and at least what the terms in the stages give.
template <class Tile>
DEVICE bool is_in_doubt(const float (&sums)[Tile::kColumns / 2], int row, const Task& task,
                        float least) {
  constexpr int kCount = Tile::kColumns / 2;
  const int stages = min(chunks_of(task), Tile::kStages);
  u64 doubts = 0;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    doubts |= u64(fabs(sums[n]) < least & Spot(row, n).is_in(task)) << n;
  }
#pragma unroll 1
  for (int stage = 0; __any_sync(kAllLanes, doubts != 0); ++stage) {
    if (stage == stages) return true;
    const auto& [x, y] = Tile::shared().stages[stage];
#pragma unroll 1
    for (int column = 0; column < Tile::kColumns; column += 16) {
      if (!__any_sync(kAllLanes, doubts >> column / 2 & 0xff)) continue;
      float sizes[2][4] = {};
      add_sizes<Tile>(sizes, x, y, row, column);
#pragma unroll
      for (int n = 0; n < 8; ++n) doubts &= ~(u64(sizes[n / 4][n % 4] >= least) << column / 2 + n);
    }
  }
  return false;
}
