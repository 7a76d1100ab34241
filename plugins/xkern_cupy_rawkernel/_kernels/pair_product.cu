// Kept weights times many vectors, both read where they lie. The float64 tensor cores bound it.
//
// A block takes one tile of a dense result. It may start its sums afresh after each run of the
// depth, which keeps the chains of roundings short. Their totals then need a place.
#include "double_tiles.cuh"
#include "pair_kept_weights.cuh"

struct Factors {
  Strides weights, vectors;  // Their rows are those of the result, and its columns.
  i64 rows, columns, depth;
  i64 run;  // With totals in registers: a power of two, and at least a chunk.
};

// Where the totals are, if there are runs.
enum Runs { kNoRuns, kInRegisters, kInShared };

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

// Runs of kRun, for a tile whose sums fill the registers. A warp's fragments end theirs in turns,
// so that the tensor cores go on with the others meanwhile. The totals lie behind the stages.
template <class Tile>
struct SharedTotals : Tile::Plain {
  static constexpr int kRun = 64, kFragments = Tile::kDown * Tile::kAcross;
  Tile& tile;

  DEVICE explicit SharedTotals(Tile& tile) : tile(tile) {
    const double zeros[2] = {};
#pragma unroll
    for (int n = 0; n < 2 * kFragments; ++n) store_vector(place(n), zeros);
  }

  DEVICE void before(int step, int m) {
#pragma unroll
    for (int n = 0; n < Tile::kAcross; ++n) {
      if ((m * Tile::kAcross + n) * (kRun / 8) / kFragments == step) end_run<false>(m, n);
    }
  }

  // Leaves the totals in the tile's sums.
  DEVICE void finish() {
#pragma unroll
    for (int n = 0; n < kFragments; ++n) end_run<true>(n % Tile::kDown, n / Tile::kDown);
  }

 private:
  template <bool Last>
  DEVICE void end_run(int m, int n) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      double* const sums = tile.sums[m][n] + 2 * half;
      double* const kept = place(2 * (n * Tile::kDown + m) + half);
      double totals[2];
      load_vector(totals, kept);
      totals[0] += sums[0], totals[1] += sums[1];
      sums[0] = Last ? totals[0] : 0, sums[1] = Last ? totals[1] : 0;
      if (!Last) store_vector(kept, totals);
    }
  }

  static DEVICE double* place(int pair) {
    auto* const start = dynamic_shared<typename Tile::Stage>() + Tile::kStages;
    return reinterpret_cast<double*>(start) + 2 * (pair * Tile::kThreads + threadIdx.x);
  }
};

// If it `resumes`, it adds to the result. That needs runs.
template <class Tile, int Blocks, Runs Where>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    pair_product(const double* weights, const typename Tile::Right* vectors, double* result,
                 u64 resumes, const __grid_constant__ Factors f) {
  const i64 batch = blockIdx.z, row = blockIdx.y * Tile::kRows;
  const i64 column = blockIdx.x * Tile::kColumns;
  auto lines = [&](const auto* from, const Strides& s, i64 first, i64 count) {
    return Lines{from + index_in(s, batch, first, 0), count - first, s.row, s.inner};
  };
  Tile tile(lines(weights, f.weights, row, f.rows), lines(vectors, f.vectors, column, f.columns),
            f.depth);
  if constexpr (Where == kInShared) {
    SharedTotals<Tile> totals(tile);
    tile.template multiply_ahead<SharedTotals<Tile>::kRun / Tile::kDepth>(totals);
    totals.finish();
  } else if constexpr (Where == kInRegisters) {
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
  if (Where != kNoRuns && resumes) {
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
