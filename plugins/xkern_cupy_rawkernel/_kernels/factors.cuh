// Matrices of factors for the tensor cores, scaled row by row into the range of their format.
//
// In memory a matrix is a sequence of slabs. A slab has 64 bytes of each row, as four pieces of
// 16 whose order depends on the row, so that a plain copy in shared memory is read without bank
// conflicts. A chunk is the slabs of 32 steps of the depth.
#pragma once

#include "patches.cuh"

constexpr int kChunk = 32;

struct alignas(16) Piece {
  u32 words[4];
};

// How factors of each type are stored, and how many columns a tile of their product has.
template <class W>
struct Format;

// A float32 is the exact sum of three bfloat16, one slab each.
template <>
struct Format<float> {
  static constexpr int kSlabs = 3, kColumns = 128;

  // The place within its row of a piece.
  static DEVICE int place(int row, int piece) { return piece ^ (row >> 1 & 3); }

  // Stores steps k to k + 3 of a row.
  static DEVICE void put(Piece* matrix, i64 rows, i64 row, i64 k, float (&x)[4]) {
#pragma unroll
    for (int part = 0; part < kSlabs; ++part) {
      u32 bits[4];
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        // The last part is exact without rounding, and so keeps a NaN.
        bits[n] = (__float_as_uint(x[n]) + (part < 2 ? 0x8000 : 0)) & 0xffff0000;
        x[n] -= __uint_as_float(bits[n]);
      }
      Piece* piece =
          matrix + (((k >> 5) * kSlabs + part) * rows + row) * 4 + place(row, k >> 3 & 3);
      const u32 words[2] = {bits[0] >> 16 | bits[1], bits[2] >> 16 | bits[3]};
      store_vector(piece->words + (k >> 1 & 2), words);
    }
  }
};

template <>
struct Format<double> {
  static constexpr int kSlabs = 4, kColumns = 64;

  static DEVICE int place(int row, int piece) { return piece ^ (row & 2); }

  static DEVICE void put(Piece* matrix, i64 rows, i64 row, i64 k, double (&x)[4]) {
    Piece* piece = matrix + ((k >> 3) * rows + row) * 4 + place(row, k >> 1 & 2);
    store_vector(reinterpret_cast<double*>(piece), x);
  }
};

// Where one group's factors go: a matrix of `height` rows, and the power of two of each row.
struct FactorMatrix {
  Piece* pieces;
  int* powers;
  i64 height;

  // The matrix number `n` of a stack in format F that starts at this one.
  template <class F>
  DEVICE FactorMatrix next(i64 n, i64 depth) const {
    const i64 slabs = (depth + kChunk - 1) / kChunk * Format<F>::kSlabs;
    return {pieces + n * slabs * height * 4, powers + n * height, height};
  }
};

// Writes R rows for each team of the block, from `row` on. `read(k, x)` gives steps k to k + 3 of
// them, as zeros beyond the depth. Each row is scaled to bring its largest power to `top`.
template <class F, class W, int R, class Read>
DEVICE void write_factors(const FactorMatrix& matrix, i64 row, i64 depth, int top,
                          const Teams& teams, Read read) {
  const i64 padded = (depth + kChunk - 1) / kChunk * kChunk;
  Scaled<W> x[R][4];
  int peak[R];
  for_each<R, 1>([&](int r, int) { peak[r] = kZeroPower; });
  for (i64 k = teams.lane() * 4; k < depth; k += teams.lanes * 4) {
    read(k, x);
    for_each<R, 4>([&](int r, int n) { peak[r] = max(peak[r], x[r][n].power); });
  }
  teams.reduce(peak, [](int a, int b) { return max(a, b); });
  for (i64 k = teams.lane() * 4; k < padded; k += teams.lanes * 4) {
    read(k, x);
    for_each<R, 1>([&](int r, int) {
      F y[4];
      for_each<1, 4>([&](int, int n) {
        y[n] = x[r][n].mantissa * power_of_two<F>(x[r][n].power - peak[r] + top);
      });
      Format<F>::put(matrix.pieces, matrix.height, row + r * teams.count(), k, y);
    });
  }
  if (teams.lane() == 0) {
    for_each<R, 1>([&](int r, int) { matrix.powers[row + r * teams.count()] = peak[r] - top; });
  }
}
