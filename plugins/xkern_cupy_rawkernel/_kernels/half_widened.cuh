// Multiplies a stage of float16 points in TF32, in which none of their values is subnormal. It
// takes several times as long as the product of their own type.
#pragma once

#include "half_stages.cuh"

// 16 points and 16 features from there on. With two features in each word, a lane has those of
// point lane / 4 and of 8 later, and then the same of 8 features later.
template <bool Across>
DEVICE void load_square(u32 (&words)[4], const u8* points, int point, int feature) {
  const int lane = threadIdx.x % kWarp, i = point + lane / 8 % 2 * 8, k = feature + lane / 16 * 8;
  if constexpr (Across) {
    load_transposed(words, points + i / 64 * kSquareBytes + swizzled(k + lane % 8, i % 64 * 2));
  } else {
    load_matrices(words, points + swizzled(i + lane % 8, 2 * k));
  }
}

template <bool Across>
DEVICE void load_square(float (&values)[4][2], const u8* points, int point, int feature) {
  u32 words[4];
  load_square<Across>(words, points, point, feature);
#pragma unroll
  for (int n = 0; n < 8; ++n) values[n / 2][n % 2] = half_bits_to_float(words[n / 2] >> n % 2 * 16);
}

// Each stage starts from 0, so that truncation costs at most 26ε of its own terms.
template <class Tile>
DEVICE void add_widened(float (&sums)[Tile::kColumns / 2], const u8* x, const u8* y, int row,
                        int columns) {
  constexpr int kSteps = kChunk / 16;
  float left[kSteps][4][2];
#pragma unroll
  for (int k = 0; k < kSteps; ++k) load_square<Tile::kXAcross>(left[k], x, row, 16 * k);
#pragma unroll
  for (int column = 0; column < Tile::kColumns; column += 16) {
    // A test for each 16 would keep their products from overlapping.
    if (column % 32 == 0 && column >= columns) break;
    float parts[2][4] = {};
#pragma unroll
    for (int k = 0; k < kSteps; ++k) {
      float right[4][2];
      load_square<Tile::kYAcross>(right, y, column, 16 * k);
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const float (&top)[2] = left[k][n / 2 * 2], (&bottom)[2] = left[k][n / 2 * 2 + 1];
        mma_tf32(parts[n % 2], {top[0], bottom[0], top[1], bottom[1]}, right[n][0], right[n][1]);
      }
    }
#pragma unroll
    for (int n = 0; n < 8; ++n) sums[column / 2 + n] += parts[n / 4][n % 4];
  }
}
