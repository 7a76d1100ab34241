// A kernel matrix from products on the float64 tensor cores, which bound it. The points are read
// where they lie.
//
// A block takes one tile. Blocks that share a multiprocessor drift apart, so that one multiplies
// while another stores. If Sliced, a block takes the features of one pass only, and leaves its s or
// its dot products for `pair_join`.
#include "pair_distances.cuh"
#include "pair_in_place.cuh"

template <class P, class Tile, class Out, int Blocks, bool Sliced, bool PerFeature>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    pair_dots(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  await_earlier();
  using T = typename P::T;
  const Task task(window, problem, Tile::kRows);
  if (task.is_empty() || (problem.symmetric && task.column + task.columns <= task.row)) return;
  const i64 first = Sliced ? task.pass * problem.pass_width : 0;
  Tile tile = tile_of<Tile>(task, first, problem.pass_width);
  const P profile(task, false);
  if constexpr (P::kDot) {
    tile.multiply_ahead(typename Tile::Plain{});
  } else {
    Distances<P, Tile, PerFeature>(tile, task, first).measure();
  }

  const Array out = Sliced ? part_of(task) : task[kResult];
  auto value = [&](double sum) { return Sliced ? T(sum) : profile.value(T(sum), 0); };
  write_matrix<Out, Sliced || P::kIsPolynomial>(tile, task, out, value,
                                                !Sliced && problem.symmetric);
}
