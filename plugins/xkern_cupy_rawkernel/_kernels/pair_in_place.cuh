// How a `DoubleTile` reads a task's points where they lie, and writes its part of a matrix.
#pragma once

#include "double_tiles.cuh"
#include "pair_problem.cuh"

// The tile of a task's points where they lie, with up to `most` features from `first` on.
template <class Tile>
DEVICE Tile tile_of(const Task& task, i64 first, i64 most) {
  const Array x = task[kX], y = task[kY];
  return Tile({static_cast<const typename Tile::Left*>(x.data) + x.index(task.row, first),
               task.rows, x.row, x.inner},
              {static_cast<const typename Tile::Right*>(y.data) + y.index(task.column, first),
               task.columns, y.row, y.inner},
              min(task.p.features - first, most));
}

// Writes the entries that lie `least` or more above the tile's diagonal. Neighbouring threads take
// neighbouring columns or, if Down, rows.
template <class Tile, bool Down, class F, class Out>
DEVICE void write_tile(const double* sums, const Task& task, F value, Out* corner, i64 row,
                       i64 column, int least) {
  constexpr int kInner = Down ? Tile::kRows : Tile::kColumns, kStep = Tile::kThreads / kInner;
  constexpr int kPitch = Tile::kColumns + 1;
  const int inner = threadIdx.x % kInner, first = threadIdx.x / kInner;
  if (inner >= (Down ? task.rows : task.columns) || first >= kStep) return;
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

// Unless `value` is Cheap, the unrolled stores from registers would be very long.
template <class Out, bool Cheap, class Tile, class F>
DEVICE void write_matrix(Tile& tile, const Task& task, const Array& out, F value, bool mirrored) {
  if constexpr (Cheap) {
    if (!mirrored && write_pairs<Out>(tile, task, out, value)) return;
  }
  write_through_shared<Out>(tile, task, out, value, mirrored);
}
