// Centres and scales both clouds in float64, for a gradient by kept weights. Memory bounds it.
#include "pair_kept_weights.cuh"

struct Clouds {
  Strides x, y, sigma;
  i64 rows, columns, features;
};

constexpr int kFrameThreads = 128, kCentreThreads = 1024;

// A thread for each feature. Any centre gives right results, so it is the mean of 32 points.
template <class T, class X, class Y>
__global__ void __launch_bounds__(kFrameThreads)
    pair_frames(const X* x, const Y* y, const void* sigma, Frame* frames, const Clouds c) {
  constexpr int kEach = 16;
  const i64 k = i64(blockIdx.x) * kFrameThreads + threadIdx.x, batch = blockIdx.y;
  if (k >= c.features) return;
  double sum = 0;
  int count = 0;
  auto take = [&](double value) {
    if (is_finite(value)) sum += value / (2 * kEach), ++count;
  };
#pragma unroll
  for (int n = 0; n < kEach; ++n) {
    take(load<T>(x + index_in(c.x, batch, 2 * n * c.rows / (2 * kEach), k)));
    take(load<T>(y + index_in(c.y, batch, (2 * n + 1) * c.columns / (2 * kEach), k)));
  }
  const double scale = load_any<T>(sigma, c.sigma.dtype, index_in(c.sigma, batch, 0, k));
  frames[batch * c.features + k] = {sum / max(count, 1) * (2 * kEach), weight_of(scale)};
}

// A block for each point, with those of y after those of x. A coordinate that is out of range
// becomes 0 and makes the norm infinite, so that all of the point's pairs count as near.
template <class T, class X, class Y>
__global__ void __launch_bounds__(kCentreThreads)
    pair_centre(const X* x, const Y* y, const Frame* frames, double* centred, double* norms,
                const Clouds c) {
  __shared__ double partial[kCentreThreads / kWarp];
  const i64 point = blockIdx.x, batch = blockIdx.y, place = batch * gridDim.x + point;
  double norm = 0;
  auto sweep = [&](const auto* from, i64 step) {
#pragma unroll 4
    for (i64 k = threadIdx.x; k < c.features; k += blockDim.x) {
      const Frame frame = frames[batch * c.features + k];
      const double value = (load<T>(from + k * step) - frame.centre) * frame.weight;
      const bool in_range = fabs(value) < 0x1p450;
      centred[place * c.features + k] = in_range ? value : 0;
      norm += in_range ? value * value : infinity<double>();
    }
  };
  if (point < c.rows) {
    sweep(x + index_in(c.x, batch, point, 0), c.x.inner);
  } else {
    sweep(y + index_in(c.y, batch, point - c.rows, 0), c.y.inner);
  }
  norm = block_reduce(norm, [](double a, double b) { return a + b; }, partial);
  if (threadIdx.x == 0) norms[place] = norm;
}
