// The product of `scaling_product.cuh` for many columns, which the tensor cores bound.
#include "double_tiles.cuh"
#include "scaling_product.cuh"

// The rows of `is.cost` are those of the product.
template <class W, class Tile, int Blocks>
__global__ void __launch_bounds__(Tile::kThreads, Blocks)
    scaling_tiles(const typename Tile::Left* cost, const W* eps, const double* factors,
                  double* sums, const __grid_constant__ ScalingProduct is) {
  const Share<Tile::kRows, Tile::kColumns> share(is);
  const i64 rows = is.rows - share.top, columns = is.columns - share.left;
  cost += share.group * is.cost.group + share.top * is.cost.row + share.first * is.cost.column;
  factors += (share.group * is.columns + share.left) * is.depth + share.first;
  Entries<W> entry(*eps);
  Tile tile({cost, rows, is.cost.row, is.cost.column}, {factors, columns, is.depth, 1},
            share.stop - share.first);
  tile.multiply([&](typename Tile::Left c) { return entry(c); });

  const bool sound = __all_sync(kAllLanes, entry.sound);
  sums += ((share.slice * is.groups + share.group) * is.columns + share.left) * is.rows + share.top;
  tile.each([&](int i, int j, double sum) {
    if (i < rows && j < columns) sums[j * is.rows + i] = sound ? sum : not_a_number<double>();
  });
}
