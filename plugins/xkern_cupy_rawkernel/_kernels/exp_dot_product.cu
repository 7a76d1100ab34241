// exp_dot as a certified matrix product, one panel of the results at a time.
//
// `exp_dot_factors` scales each row of a side by a power of two that brings its largest factor to
// 2^top; memory bounds it. `exp_dot_product` multiplies the two sides; the tensor cores bound it.
// Factors that underflowed change a sum by a known amount at most. A sum under `least` may have
// lost too much, and is written as NaN for `exp_dot_tiles` to repair.
#include "exp_dot.cuh"
#include "tensor_product.cuh"

// The side has `rows` rows. Those from `first_row` on go to a matrix of `height` rows, for each
// group from `first_group` on: one along the grid's y axis.
template <class W, Access Known>
__global__ void __launch_bounds__(kThreads, kSame<W, float> ? 3 + (Known != kAny) : 2)
    exp_dot_factors(const void* exponent, const void* weight, Piece* factors, int* peaks,
                    i64 first_group, i64 first_row, const __grid_constant__ SideLayout layout,
                    i64 groups, i64 rows, i64 depth, i64 height, i64 top, Teams teams) {
  constexpr int R = 2;
  const Side side{exponent, weight, layout};
  const i64 group = first_group + blockIdx.y, base = i64(blockIdx.x) * teams.count() * R;
  if (group >= groups || first_row + base >= rows) return;
  const i64 row = base + teams.team();
  const FactorMatrix matrix = FactorMatrix{factors, peaks, height}.next<W>(blockIdx.y, depth);
  write_factors<W, W, R>(matrix, row, depth, top, teams, [&](i64 k, Scaled<W>(&x)[R][4]) {
    const Patch patch{group, first_row + row, teams.count(), rows, k, depth};
    Factors<W, R, 4, Known> found;
    Reader<W, R, 4, Known>(side, patch).next(found);
    found.split(side, depth - k);
    for_each<R, 4>([&](int r, int n) { x[r][n] = found.at[r][n]; });
  });
}

// Rows of the matrices that lie beyond the sides hold anything, and reach no result.
template <class W, class Core, int Stages>
__global__ void __launch_bounds__(kThreads, 1)
    exp_dot_product(EXP_DOT_OPERANDS, const Piece* left, const int* left_peaks, const Piece* right,
                    const int* right_peaks, i64 first_group, i64 first_row, i64 first_column,
                    const __grid_constant__ Layouts is, i64 height, i64 width, double least) {
  using Tile = TileProduct<W, Core, Stages>;
  const Problem p = EXP_DOT_PROBLEM(is);
  const u32 down = height / Tile::kRows;
  const i64 row = i64(blockIdx.x % down) * Tile::kRows;
  const i64 column = i64(blockIdx.x / down) * Tile::kColumns, group = first_group + blockIdx.y;
  if (group >= is.groups || first_row + row >= is.rows || first_column + column >= is.columns) {
    return;
  }
  const i64 chunks = (is.depth + kChunk - 1) / kChunk;
  const i64 slabs = blockIdx.y * chunks * Format<W>::kSlabs;
  const W* results = Tile::run(left + (slabs * height + row) * 4, height,
                               right + (slabs * width + column) * 4, width, chunks);

  constexpr int across = Tile::kColumns / 4;
  const int j = threadIdx.x % across * 4;
#pragma unroll 1
  for (int i = threadIdx.x / across * 4; i < Tile::kRows; i += kThreads / across * 4) {
    const Patch at{group, first_row + row + i, 1, is.rows, first_column + column + j, is.columns};
    if (!at.holds(0, 0)) break;
    int left_peak[4], right_peak[4];
    load_vector(left_peak, left_peaks + blockIdx.y * height + row + i);
    load_vector(right_peak, right_peaks + blockIdx.y * width + column + j);
    W x[4][4];
    Scaled<W> sums[4][4];
    for_each<4, 1>([&](int r, int) { load_vector(x[r], results + (i + r) * Tile::kPitch + j); });
    for_each<4, 4>([&](int r, int n) {
      const bool certified = fabs(x[r][n]) >= W(least);
      sums[r][n] = {certified ? x[r][n] : not_a_number<W>(), left_peak[r] + right_peak[n]};
    });
    finish_patch(p, at, sums);
  }
}
