// The costs between two sets of points, by differences, for the solvers of array costs.
#include "patches.cuh"

constexpr int kTile = 64;  // A block's points of each set.
constexpr int kFeatures =
    32;                  // Summed by themselves, which keeps the rounding of a long sum small.
constexpr int kOwn = 4;  // A thread's points of each set.
constexpr int kAcross = kTile / kOwn;

enum Metric : i64 { kSquared, kEuclidean, kCosine };

struct Clouds {
  Strided set[2];
  i64 size[2], features;
  Metric metric;
  i64 pitch;  // Of a row of costs.
};

// `x / largest * factor` is a coordinate on the unit sphere. A zero vector has the factor 0.
struct Norm {
  double largest, factor;
};

// The whole warp calls it.
template <class Read>
DEVICE Norm norm_of(Read read, i64 features) {
  double largest = 0, total = 0;
  for (i64 k = threadIdx.x % kWarp; k < features; k += kWarp) {
    largest = max(largest, fabs(double(read(k))));
  }
  largest = warp_max(largest);
  if (largest == 0) return {1, 0};
  for (i64 k = threadIdx.x % kWarp; k < features; k += kWarp) {
    const double x = read(k) / largest;
    total = fma(x, x, total);
  }
  return {largest, 1 / sqrt(warp_sum(total))};
}

// Writes dense points with one more feature, whose squared distances are the cosine's costs. A warp
// takes a point.
template <class W>
__global__ void __launch_bounds__(kThreads)
    point_cloud_on_sphere(const void* points, W* out, Strided is, i64 count, i64 size,
                          i64 features) {
  constexpr double kRadius = 0.7071067811865476;
  const i64 point = (i64(blockIdx.x) * kThreads + threadIdx.x) / kWarp;
  if (point >= count) return;
  const i64 start = point / size * is.group + point % size * is.row;
  auto read = [&](i64 k) { return load_any<W>(points, is.dtype, start + k * is.column); };
  const Norm norm = norm_of(read, features);
  for (i64 k = threadIdx.x % kWarp; k <= features; k += kWarp) {
    const double unit = k < features ? read(k) / norm.largest * norm.factor : norm.factor == 0;
    out[point * (features + 1) + k] = kRadius * unit;
  }
}

// A point that is not finite gives NaN.
template <class W>
__global__ void __launch_bounds__(kThreads)
    point_cloud_costs(const void* x, const void* y, const W* eps, W* costs,
                      const __grid_constant__ Clouds is) {
  __shared__ W staged[2][kFeatures][kTile + 1];
  __shared__ Norm norms[2 * kTile];
  const u32 down = (is.size[0] + kTile - 1) / kTile, across = (is.size[1] + kTile - 1) / kTile;
  const i64 group = blockIdx.x / (down * across);
  const i64 top = blockIdx.x / across % down * kTile, left = blockIdx.x % across * kTile;
  auto read = [&](int point, i64 k) {
    const int s = point / kTile;
    const Strided& set = is.set[s];
    const i64 row = min((s ? left : top) + point % kTile, is.size[s] - 1);
    return load_any<W>(s ? y : x, set.dtype, group * set.group + row * set.row + k * set.column);
  };
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  if (is.metric == kCosine) {
    for (int point = warp; point < 2 * kTile; point += kThreads / kWarp) {
      const Norm norm = norm_of([&](i64 k) { return read(point, k); }, is.features);
      if (lane == 0) norms[point] = norm;
    }
  }
  // In multiples of this power of two, the squares of the distances that matter are within range.
  constexpr int kWidest = kSame<W, float> ? 126 : 1022;
  const int power = is.metric == kEuclidean ? min(max(ilogb(*eps), -kWidest), kWidest) : 0;
  const W unit = ldexp(W(1), power), scale = ldexp(W(1), -power);

  const int row = threadIdx.x / kAcross, column = threadIdx.x % kAcross;
  W total[kOwn][kOwn] = {};
  for (i64 first = 0; first < is.features; first += kFeatures) {
    const int count = min(is.features - first, i64(kFeatures));
    __syncthreads();  // The norms are written, and the last features have been read.
#pragma unroll 4
    for (int point = warp; point < 2 * kTile; point += kThreads / kWarp) {
      W value = lane < count ? read(point, first + lane) : W(0);
      if (is.metric == kCosine) value = value / norms[point].largest * norms[point].factor;
      staged[point / kTile][lane][point % kTile] = is_finite(value) ? value : not_a_number<W>();
    }
    __syncthreads();  // These are written.
    W part[kOwn][kOwn] = {};
    for (int k = 0; k < count; ++k) {
      for_each<kOwn, kOwn>([&](int r, int n) {
        const W gap =
            (staged[0][k][row + r * kAcross] - staged[1][k][column + n * kAcross]) * scale;
        part[r][n] = fma(gap, gap, part[r][n]);
      });
    }
    for_each<kOwn, kOwn>([&](int r, int n) { total[r][n] += part[r][n]; });
  }
  for_each<kOwn, kOwn>([&](int r, int n) {
    const int i = row + r * kAcross, j = column + n * kAcross;
    W cost = total[r][n];
    if (is.metric == kEuclidean) cost = sqrt(cost) * unit;
    if (is.metric == kCosine) {
      // Zero vectors point along an axis of their own.
      cost = (cost + ((norms[i].factor == 0) != (norms[kTile + j].factor == 0))) / 2;
    }
    if (top + i < is.size[0] && left + j < is.size[1]) {
      costs[(group * is.size[0] + top + i) * is.pitch + left + j] = cost;
    }
  });
}
