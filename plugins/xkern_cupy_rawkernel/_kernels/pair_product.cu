// Kept weights times many vectors, both read where they lie. The float64 tensor cores bound it.
//
// A block takes one tile of a dense result. With Runs, it starts its sums afresh after each run of
// the depth, which keeps the chains of roundings short and takes twice the registers.
#include "double_tiles.cuh"
#include "pair_kept_weights.cuh"

struct Factors {
  Strides weights, vectors;  // Their rows are those of the result, and its columns.
  i64 rows, columns, depth;
  i64 run;      // A power of two, and at least a chunk.
  i64 resumes;  // Whether it adds to the result. That needs Runs.
};

template <class Tile>
struct Totals : Tile::Plain {
  Tile& tile;
  const int mask;
  double of[2 * Tile::kDown][Tile::kAcross][2] = {};

  DEVICE void end_chunk(int start) {
    if ((start + Tile::kDepth) & mask) return;
    tile.each_pair([&](int r, int n, double* pair) {
      of[r][n][0] += pair[0], of[r][n][1] += pair[1];
      pair[0] = pair[1] = 0;
    });
  }
};

template <class Tile, int Blocks, bool Runs>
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
  if constexpr (Runs) {
    Totals<Tile> totals{{}, tile, int(f.run - 1)};
    tile.multiply_ahead(totals);
    tile.each_pair([&](int r, int n, double* pair) {
      pair[0] += totals.of[r][n][0], pair[1] += totals.of[r][n][1];
    });
  } else {
    tile.multiply_ahead(typename Tile::Plain{});
  }

  const int rows = f.rows - row - Tile::row(0), columns = f.columns - column - Tile::column(0);
  result += (batch * f.rows + row + Tile::row(0)) * f.columns + column + Tile::column(0);
  if (Runs && f.resumes) {
    tile.each_pair([&](int r, int n, double* pair) {
      const double* const from = result + 8 * r * f.columns + 8 * n;
      if (8 * r < rows && 8 * n < columns) pair[0] += from[0];
      if (8 * r < rows && 8 * n + 1 < columns) pair[1] += from[1];
    });
  }
  tile.each_pair([&](int r, int n, const double* pair) {
    if (8 * r >= rows || 8 * n >= columns) return;
    double* const to = result + 8 * r * f.columns + 8 * n;
    const double two[2] = {pair[0], pair[1]};
    if (f.columns % 2 == 0) return store_vector(to, two);
    to[0] = two[0];
    if (8 * n + 1 < columns) to[1] = two[1];
  });
}
