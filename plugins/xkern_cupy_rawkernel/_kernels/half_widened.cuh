// Multiplies a stage of float16 points in TF32, in which none of their values is subnormal. It
// takes several times as long as the product of their own type.
#pragma once

#include "half_stages.cuh"

// 16 points and 16 features from there on. With two features in each word, a lane has those of
// point lane / 4 and of 8 later, and then the same of 8 features later.
template <bool Across>
DEVICE void load_square(float (&values)[4][2], const u8* points, int point, int feature) {
  const int lane = threadIdx.x % kWarp, i = point + lane / 8 % 2 * 8, k = feature + lane / 16 * 8;
  u32 words[4];
  if constexpr (Across) {
    load_transposed(words, points + i / 64 * kSquareBytes + swizzled(k + lane % 8, i % 64 * 2));
  } else {
    load_matrices(words, points + swizzled(i + lane % 8, 2 * k));
  }
#pragma unroll
  for (int n = 0; n < 8; ++n) values[n / 2][n % 2] = half_bits_to_float(words[n / 2] >> n % 2 * 16);
}

// Each stage starts from 0, so that truncation costs at most 26ε of its own terms.
template <class Tile>
DEVICE void add_widened(float (&sums)[Tile::kColumns / 2], const u8* x, const u8* y, int warp) {
#pragma unroll
  for (int column = 0; column < Tile::kColumns; column += 32) {
    float parts[4][4] = {};
#pragma unroll 1
    for (int k = 0; k < kChunk; k += 16) {
      float left[4][2], right[2][4][2];
      load_square<Tile::kXAcross>(left, x, 16 * warp, k);
      load_square<Tile::kYAcross>(right[0], y, column, k);
      load_square<Tile::kYAcross>(right[1], y, column + 16, k);
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int block = n % 4, later = n / 4 * 2;
        const float (&two)[2] = right[block / 2][later + block % 2];
        const float four[4] = {left[later][0], left[later + 1][0], left[later][1],
                               left[later + 1][1]};
        mma_tf32(parts[block], four, two[0], two[1]);
      }
    }
#pragma unroll
    for (int n = 0; n < 16; ++n) sums[column / 2 + n] += parts[n / 4][n % 4];
  }
}
