// Looks at a few costs, to tell problems that need annealing from those that do not.
#include "patches.cuh"

enum Kind : i64 { kArray, kSquares, kDistances, kTypical };

constexpr int kSamples = 128, kLanes = 8;

struct Survey {
  Kind kind;
  i64 groups, rows, columns, features;
  Strided first, second;  // An array, or two sets of points.
  double typical, limit;
};

// One block, which writes the share of the finite costs that exceed `limit * eps`.
template <class W>
__global__ void __launch_bounds__(kSamples* kLanes)
    cost_survey(const void* first, const void* second, const W* eps, double* share,
                const __grid_constant__ Survey is) {
  // Multiples of irrational numbers spread evenly, whatever the order of the points.
  auto pick = [](double stride, i64 size) {
    const double turns = (threadIdx.x / kLanes + 0.5) * stride;
    return i64((turns - floor(turns)) * size);
  };
  const i64 group = pick(0.5497004779, is.groups);
  const i64 row = pick(0.8191725134, is.rows), column = pick(0.6710436067, is.columns);
  auto read = [&](const void* data, const Strided& s, i64 i, i64 k) {
    return load_any<W>(data, s.dtype, group * s.group + i * s.row + k * s.column);
  };
  W cost = 0;
  for (i64 k = threadIdx.x % kLanes; k < is.features; k += kLanes) {
    const W gap = read(first, is.first, row, k) - read(second, is.second, column, k);
    cost = fma(gap, gap, cost);
  }
  cost = warp_sum<kLanes>(cost);
  if (is.kind == kDistances) cost = sqrt(cost);
  if (is.kind == kArray) cost = read(first, is.first, row, column);
  if (is.kind == kTypical) cost = is.typical;
  const int finite = __syncthreads_count(is_finite(cost));
  const int sharp = __syncthreads_count(is_finite(cost) && !(fabs(cost) <= is.limit * *eps));
  if (threadIdx.x == 0) *share = double(sharp) / max(finite, 1);
}
