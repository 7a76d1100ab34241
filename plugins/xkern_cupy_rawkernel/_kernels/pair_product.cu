// Kept weights times many vectors, both read where they lie. The float64 tensor cores bound it.
//
// A block takes one tile of a dense result. To keep the chains of roundings short, it adds its sums
// to the result after each run of the depth, and starts them afresh. Each element has one thread,
// so the order of those additions is fixed.
#include "double_tiles.cuh"
#include "pair_kept_weights.cuh"

struct Factors {
  Strides weights, vectors;  // Their rows are those of the result, and its columns.
  i64 rows, columns, depth;
  i64 run;  // A power of two, and at least a chunk.
};

// It reads each eight columns in another order, so that a thread's pair of sums is four columns
// apart, and each addition to memory covers whole sectors.
template <class Tile>
struct Runs : Tile::Plain {
  Tile& tile;
  double* const corner;
  const int pitch, mask;
  const int lane = threadIdx.x % kWarp, left = Tile::column(0) & -8;
  const bool whole = tile.a.count >= Tile::kRows && tile.b.count >= Tile::kColumns;
  // Where that is quick, warps and blocks end their runs in turn, while the others multiply.
  const int turn = 2 * (threadIdx.x / kWarp) + blockIdx.x + blockIdx.y;
  const int shift = whole && tile.depth > mask + 1 ? turn * Tile::kDepth : 0;
  bool written = false;

  DEVICE auto across(const typename Tile::Stage& stage, int k, i64) const {
    const int line = left + lane / 8 + (lane & 4);
    typename Tile::Across right;
#pragma unroll
    for (int n = 0; n < 2 * Tile::kAcross; ++n) {
      right.at[n] = convert<double>(stage.right(line + n / 2 * 8, k + n % 2 * 4 + lane % 4));
    }
    return right;
  }

  DEVICE void end_chunk(int start) {
    const int end = start + Tile::kDepth;
    if (end < tile.depth && (end + shift) & mask) return;
    if (whole) {
      written ? hand_over<true, true>() : hand_over<true, false>();
    } else {
      written ? hand_over<false, true>() : hand_over<false, false>();
    }
    written = true;
  }

 private:
  template <bool Whole, bool Adding>
  DEVICE void hand_over() {
    const int rows = min(tile.a.count, i64(Tile::kRows)) - Tile::row(0), first = left + lane % 4;
    const int columns = min(tile.b.count, i64(Tile::kColumns)) - first;
    double* line = corner + Tile::row(0) * i64(pitch) + first;
    tile.each_pair([&](int r, int n, double* pair) {
      if (r && !n) line += 8 * i64(pitch);
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const bool valid = Whole || (8 * r < rows && 8 * n + 4 * e < columns);
        put_if<Adding>(valid, line + 8 * n + 4 * e, pair[e]);
        pair[e] = 0;
      }
    });
  }
};

template <class Tile, int Blocks>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    pair_product(const double* weights, const typename Tile::Right* vectors, double* result,
                 const __grid_constant__ Factors f) {
  const i64 batch = blockIdx.z, row = blockIdx.y * Tile::kRows;
  const i64 column = blockIdx.x * Tile::kColumns;
  auto lines = [&](const auto* from, const Strides& s, i64 first, i64 count) {
    return Lines{from + index_in(s, batch, first, 0), count - first, s.row, s.inner};
  };
  Tile tile(lines(weights, f.weights, row, f.rows), lines(vectors, f.vectors, column, f.columns),
            f.depth);
  result += (batch * f.rows + row) * f.columns + column;
  tile.multiply_ahead(Runs<Tile>{{}, tile, result, int(f.columns), int(f.run - 1)});
}
