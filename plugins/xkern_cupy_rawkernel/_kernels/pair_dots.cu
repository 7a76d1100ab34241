// The matrix of a dot-product kernel, as one product on the float64 tensor cores, which bound it.
//
// A block takes one tile, and needs no scratch. Blocks that share a multiprocessor drift apart, so
// that one multiplies while another stores.
#include "double_tiles.cuh"
#include "pair_profiles.cuh"

// Writes the entries that lie `least` or more above the tile's diagonal. Neighbouring threads take
// neighbouring columns or, if Down, rows.
template <class Tile, bool Down, class P, class Out>
DEVICE void write_tile(const double* sums, const Task& task, const P& profile, Out* corner, i64 row,
                       i64 column, int least) {
  using T = typename P::T;
  constexpr int kInner = Down ? Tile::kRows : Tile::kColumns, kStep = Tile::kThreads / kInner;
  constexpr int kPitch = Tile::kColumns + 1;
  const int inner = threadIdx.x % kInner, first = threadIdx.x / kInner;
  if (inner >= (Down ? task.rows : task.columns)) return;
  const int start = Down ? max(inner + least, 0) : 0;
  const int end = Down ? task.columns : min(task.rows, inner - least + 1);
  const i64 far = Down ? column : row;
  sums += inner * (Down ? kPitch : 1);
  corner += inner * (Down ? row : column) + first * far;
#pragma unroll 8
  for (int outer = first; outer < end; outer += kStep, corner += kStep * far) {
    if (outer >= start) store(corner, profile.value(T(sums[outer * (Down ? 1 : kPitch)]), 0));
  }
}

template <class P, class Tile, class Out, int Blocks>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    pair_dots(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  const Task task(window, problem, Tile::kRows);
  if (task.is_empty() || (problem.symmetric && task.column + task.columns <= task.row)) return;
  const Array x = task[kX], y = task[kY];
  Tile tile;
  tile.multiply({static_cast<const typename Tile::Left*>(x.data) + x.index(task.row, 0), task.rows,
                 x.row, x.inner},
                {static_cast<const typename Tile::Right*>(y.data) + y.index(task.column, 0),
                 task.columns, y.row, y.inner},
                problem.features, [](double value) { return value; });
  const P profile(task, false);

  double* const sums = dynamic_shared<double>();
  __syncthreads();  // The stages are free to take the sums.
  tile.each([&](int i, int j, double sum) { sums[i * (Tile::kColumns + 1) + j] = sum; });
  __syncthreads();  // They are all there.

  const Array out = task[kResult];
  Out* const origin = static_cast<Out*>(out.data);
  const bool is_cut = problem.symmetric && task.column < task.row + Tile::kRows;
  const int least = is_cut ? task.row - task.column : -Tile::kRows;
#pragma unroll 1
  for (int mirror = 0; mirror <= problem.symmetric; ++mirror) {
    const i64 row = mirror ? out.inner : out.row, column = mirror ? out.row : out.inner;
    Out* const corner = origin + out.origin + task.row * row + task.column * column;
    if (max(row, -row) < max(column, -column)) {
      write_tile<Tile, true>(sums, task, profile, corner, row, column, least + mirror);
    } else {
      write_tile<Tile, false>(sums, task, profile, corner, row, column, least + mirror);
    }
  }
}
