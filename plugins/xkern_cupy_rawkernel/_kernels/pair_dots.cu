// A kernel matrix from products on the float64 tensor cores, which bound it. The points are read
// where they lie.
//
// A block takes one tile. Blocks that share a multiprocessor drift apart, so that one multiplies
// while another stores. If Sliced, a block takes the features of one pass only, and leaves its s or
// its dot products for `pair_join`.
#include "pair_distances.cuh"

// Writes the entries that lie `least` or more above the tile's diagonal. Neighbouring threads take
// neighbouring columns or, if Down, rows.
template <class Tile, bool Down, class F, class Out>
DEVICE void write_tile(const double* sums, const Task& task, F value, Out* corner, i64 row,
                       i64 column, int least) {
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
    if (outer >= start) store(corner, value(sums[outer * (Down ? 1 : kPitch)]));
  }
}

// Any layout of the result, and both halves of a symmetric one.
template <class Out, class Tile, class F>
DEVICE void write_through_shared(Tile& tile, const Task& task, const Array& out, F value,
                                 bool mirrored) {
  double* const sums = dynamic_shared<double>();
  __syncthreads();  // The stages are free to take the sums.
  tile.each([&](int i, int j, double sum) { sums[i * (Tile::kColumns + 1) + j] = sum; });
  __syncthreads();  // They are all there.

  Out* const origin = static_cast<Out*>(out.data);
  const bool is_cut = mirrored && task.column < task.row + Tile::kRows;
  const int least = is_cut ? task.row - task.column : -Tile::kRows;
#pragma unroll 1
  for (int mirror = 0; mirror <= mirrored; ++mirror) {
    const i64 row = mirror ? out.inner : out.row, column = mirror ? out.row : out.inner;
    Out* const corner = origin + out.origin + task.row * row + task.column * column;
    if (max(row, -row) < max(column, -column)) {
      write_tile<Tile, true>(sums, task, value, corner, row, column, least + mirror);
    } else {
      write_tile<Tile, false>(sums, task, value, corner, row, column, least + mirror);
    }
  }
}

// Straight from the registers, if pairs of neighbours are aligned. It says whether they are.
template <class Out, class Tile, class F>
DEVICE bool write_pairs(Tile& tile, const Task& task, const Array& out, F value) {
  Out* const corner = static_cast<Out*>(out.data) + out.index(task.row, task.column);
  if (out.inner != 1 || (out.row | task.columns | u64(corner) / sizeof(Out)) & 1) return false;
  Out* const own = corner + Tile::row(0) * out.row + Tile::column(0);
  tile.each_pair([&](int r, int n, const double* pair) {
    if (Tile::row(r) >= task.rows || Tile::column(n) >= task.columns) return;
    const decltype(value(0)) two[2] = {value(pair[0]), value(pair[1])};
    store_vector(own + 8 * r * out.row + 8 * n, two);
  });
  return true;
}

template <class P, class Tile, class Out, int Blocks, bool Sliced, bool PerFeature>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    pair_dots(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  using T = typename P::T;
  const Task task(window, problem, Tile::kRows);
  if (task.is_empty() || (problem.symmetric && task.column + task.columns <= task.row)) return;
  const Array x = task[kX], y = task[kY];
  const i64 first = Sliced ? task.pass * problem.pass_width : 0;
  Tile tile({static_cast<const typename Tile::Left*>(x.data) + x.index(task.row, first), task.rows,
             x.row, x.inner},
            {static_cast<const typename Tile::Right*>(y.data) + y.index(task.column, first),
             task.columns, y.row, y.inner},
            min(problem.features - first, problem.pass_width));
  const P profile(task, false);
  if constexpr (P::kDot) {
    tile.multiply_ahead(typename Tile::Plain{});
  } else {
    Distances<P, Tile, PerFeature>(tile, task, first).measure();
  }

  Array out = task[kResult];
  if (Sliced) {
    const i64 part = i64(task.local_batch) * problem.passes + task.pass;
    out = {window.scratch, out.dtype, part * problem.rows * problem.columns, problem.columns, 1};
  }
  auto value = [&](double sum) { return Sliced ? T(sum) : profile.value(T(sum), 0); };
  const bool mirrored = !Sliced && problem.symmetric;
  // Other profiles would make the unrolled stores very long.
  if constexpr (Sliced || P::kIsPolynomial) {
    if (!mirrored && write_pairs<Out>(tile, task, out, value)) return;
  }
  write_through_shared<Out>(tile, task, out, value, mirrored);
}
