// A block's tile of a product of two matrices of factors, on tensor cores, at full precision.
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

template <class Index>
DEVICE Index piece_index(Index slab, Index rows, Index row, int piece) {
  return (slab * rows + row) * 4 + (piece ^ (int(row) >> 1 & 3));
}

// How factors of each working type are stored and multiplied. A warp holds kDown x 4 fragments of
// 16 x 8 results.
template <class W>
struct Format;

// A float32 is the exact sum of three bfloat16, one slab each. Of their nine products, the three
// that lie below the last place are left out.
template <>
struct Format<float> {
  static constexpr int kSlabs = 3, kDown = 4, kColumns = 128;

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
      Piece* piece = matrix + piece_index((k >> 5) * kSlabs + part, rows, row, int(k) >> 3 & 3);
      const u32 words[2] = {bits[0] >> 16 | bits[1], bits[2] >> 16 | bits[3]};
      store_vector(piece->words + (k >> 1 & 2), words);
    }
  }

  // Tensor cores truncate their sums, so the small products go first, while the sum is small.
  template <int Rows>
  static DEVICE void multiply(float (&sums)[kDown][4][4], const Piece* left, const Piece* right,
                              int row, int column) {
    const int lane = threadIdx.x % kWarp;
    u32 y[kSlabs][4][4];
#pragma unroll
    for (int e = 0; e < kSlabs * 4; ++e) {
      const int own = column + e % 4 * 8 + lane % 8;
      load_matrices(y[e / 4][e % 4], right + piece_index(e / 4, kColumns, own, lane / 8));
    }
#pragma unroll
    for (int m = 0; m < kDown; ++m) {
      u32 x[kSlabs][2][4];
#pragma unroll
      for (int e = 0; e < kSlabs * 2; ++e) {
        const int own = row + m * 16 + lane % 16;
        load_matrices(x[e / 2][e % 2], left + piece_index(e / 2, Rows, own, e % 2 * 2 + lane / 16));
      }
#pragma unroll
      for (int order = 2; order >= 0; --order) {
#pragma unroll
        for (int part = 0; part <= order; ++part) {
#pragma unroll
          for (int e = 0; e < 8; ++e) {
            const u32(&other)[4] = y[order - part][e % 4];
            mma_bf16(sums[m][e % 4], x[part][e / 4], other[e / 4 * 2], other[e / 4 * 2 + 1]);
          }
        }
      }
    }
  }
};

template <>
struct Format<double> {
  static constexpr int kSlabs = 4, kDown = 2, kColumns = 64;

  static DEVICE void put(Piece* matrix, i64 rows, i64 row, i64 k, double (&x)[4]) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const double pair[2] = {x[2 * half], x[2 * half + 1]};
      Piece* piece = matrix + piece_index(k >> 3, rows, row, (int(k) >> 1 & 2) + half);
      store_vector(reinterpret_cast<double*>(piece), pair);
    }
  }

  // A lane takes neighbouring steps where the instruction means steps four apart. Both sides do,
  // so only the order of the sum changes.
  template <int Rows>
  static DEVICE void multiply(double (&sums)[kDown][4][4], const Piece* left, const Piece* right,
                              int row, int column) {
    const int lane = threadIdx.x % kWarp;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      auto read = [&](double (&pair)[2], const Piece* side, int rows, int first) {
        const Piece* piece = side + piece_index(slab, rows, first + lane / 4, lane % 4);
        load_vector(pair, reinterpret_cast<const double*>(piece));
      };
      double y[4][2];
#pragma unroll
      for (int n = 0; n < 4; ++n) read(y[n], right, kColumns, column + n * 8);
#pragma unroll
      for (int m = 0; m < kDown; ++m) {
        double upper[2], lower[2];
        read(upper, left, Rows, row + m * 16);
        read(lower, left, Rows, row + m * 16 + 8);
        const double x[4] = {upper[0], lower[0], upper[1], lower[1]};
#pragma unroll
        for (int n = 0; n < 4; ++n) mma_f64(sums[m][n], x, y[n][0], y[n][1]);
      }
    }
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

// Eight warps multiply 128 rows by kColumns columns, with `Stages - 1` chunks in flight.
template <class W, int Stages>
struct TileProduct {
  using F = Format<W>;
  static constexpr int kRows = 128, kColumns = F::kColumns, kPitch = kColumns + 8;
  static constexpr int kLeftPieces = F::kSlabs * kRows * 4;
  static constexpr int kStagePieces = F::kSlabs * (kRows + kColumns) * 4;

  template <int Count>
  static DEVICE void fetch(Piece* to, const Piece* from, i64 rows, i64 chunk) {
#pragma unroll
    for (int slab = 0; slab < F::kSlabs; ++slab) {
      const Piece* source = from + (chunk * F::kSlabs + slab) * rows * 4 + threadIdx.x;
#pragma unroll
      for (int n = 0; n < Count * 4; n += kThreads) {
        copy_async(to + slab * Count * 4 + n + threadIdx.x, source + n);
      }
    }
  }

  // `left` and `right` point at the tile's first rows in matrices of `rows` and `columns` rows.
  // Returns the results, in dynamic shared memory, with kPitch elements to a row.
  static DEVICE const W* run(const Piece* left, i64 rows, const Piece* right, i64 columns,
                             i64 chunks) {
    Piece* stages = dynamic_shared<Piece>();
    auto start = [&](i64 chunk, int stage) {
      if (chunk < chunks) {
        fetch<kRows>(stages + stage * kStagePieces, left, rows, chunk);
        fetch<kColumns>(stages + stage * kStagePieces + kLeftPieces, right, columns, chunk);
      }
      copy_commit();
    };
    for (int stage = 0; stage < Stages - 1; ++stage) start(stage, stage);

    const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, across = kColumns / 32;
    const int row = warp / across * F::kDown * 16, column = warp % across * 32;
    W total[F::kDown][4][4] = {}, recent[F::kDown][4][4] = {};
    int stage = 0;
    for (i64 chunk = 0; chunk < chunks; ++chunk) {
      copy_wait<Stages - 2>();
      __syncthreads();  // This chunk has arrived, and the last one's stage is free.
      start(chunk + Stages - 1, (stage ? stage : Stages) - 1);
      const Piece* own = stages + stage * kStagePieces;
      F::template multiply<kRows>(recent, own, own + kLeftPieces, row, column);
#pragma unroll
      for (int e = 0; e < F::kDown * 16; ++e) {
        carry_over(total[e / 16][e / 4 % 4][e % 4], recent[e / 16][e / 4 % 4][e % 4]);
      }
      stage = stage + 1 == Stages ? 0 : stage + 1;
    }

    __syncthreads();  // The stages are free to take the results.
    W* results = dynamic_shared<W>();
#pragma unroll
    for (int e = 0; e < F::kDown * 8; ++e) {
      const int m = e / 8, n = e / 2 % 4, half = e % 2;
      const W pair[2] = {total[m][n][2 * half], total[m][n][2 * half + 1]};
      const int own = row + m * 16 + half * 8 + lane / 4;
      store_vector(results + own * kPitch + column + n * 8 + lane % 4 * 2, pair);
    }
    __syncthreads();  // All results are written.
    return results;
  }
};
