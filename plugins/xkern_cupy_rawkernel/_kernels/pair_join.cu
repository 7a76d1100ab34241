// Writes K from what slices of the features gave: squared distances, or dot products.
//
// The parts are dense matrices at the start of the scratch, by batch and slice. Of a symmetric
// matrix only the upper half is read. Lanes threads share Pairs pairs of a column, add their parts
// in float64, and take the features that follow the last slice. Memory bounds it.
#include "pair_profiles.cuh"

constexpr int kJoinThreads = 256;

// What the features from `first` on add to a pair, in steps of Lanes.
template <class P, int Lanes>
DEVICE double add_features(double sum, const Task& task, i64 i, i64 j, i64 first) {
  using T = typename P::T;
  const Array xs = task[kX], ys = task[kY];
#pragma unroll 1
  for (i64 k = first; k < task.p.features; k += Lanes) {
    const T x = xs.get<T>(i, k), y = ys.get<T>(j, k);
    if constexpr (P::kDot) {
      sum = fma(double(x), double(y), sum);
    } else {
      const double delta = (x - y) * weight_of(task.parameter<T>(kSigma, k));
      sum = fma(delta, delta, sum);
    }
  }
  return sum;
}

template <class P, int Lanes, int Pairs>
__global__ void __launch_bounds__(kJoinThreads)
    pair_join(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 slices,
              i64 length) {
  const Task task = await_task(w, p, kJoinThreads / Lanes / u32(p.segment_length) * Pairs);
  admit_later();
  using T = typename P::T;
  const u32 width = p.segment_length, own = threadIdx.x / Lanes, lane = threadIdx.x % Lanes;
  const int row = own / width * Pairs, column = own % width;
  const i64 i = task.row + row, j = task.column + column, step = p.rows * p.columns;
  // So many of the thread's pairs exist.
  const int count =
      column < task.columns ? min(i64(task.rows - row), p.symmetric ? j + 1 - i : Pairs) : 0;

  double sums[Pairs] = {};
  const T* const parts = in_scratch<T>(w, 0) + task.local_batch * slices * step + i * p.columns + j;
#pragma unroll(8 / Pairs)
  for (int n = lane; n < slices; n += Lanes) {
#pragma unroll
    for (int r = 0; r < Pairs; ++r) sums[r] += r < count ? parts[n * step + r * p.columns] : 0;
  }
  const P profile(task, false);
  T values[Pairs];
#pragma unroll
  for (int r = 0; r < Pairs; ++r) {
    const i64 first = slices * length + lane;
    if (r < count) sums[r] = add_features<P, Lanes>(sums[r], task, i + r, j, first);
  }
#pragma unroll
  for (int r = 0; r < Pairs; ++r) values[r] = profile.value(T(warp_sum<Lanes>(sums[r])), 0);
#pragma unroll
  for (int r = 0; r < Pairs; ++r) {
    if (r >= count || lane) return;
    task[kResult].set(i + r, j, values[r]);
    if (p.symmetric && j > i + r) task[kResult].set(j, i + r, values[r]);
  }
}

// The same for parts that have all the features, and a dense result that is not symmetric.
// Lanes threads share four neighbours, and the grid has the problems along y.
template <class P, class Out, int Lanes>
__global__ void __launch_bounds__(kJoinThreads)
    pair_join_dense(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 slices,
                    i64 pairs) {
  await_earlier();
  admit_later();
  using T = typename P::T;
  constexpr int kAtOnce = 8;
  const u32 first = (blockIdx.x * kJoinThreads + threadIdx.x) / Lanes * 4;
  const int lane = threadIdx.x % Lanes, count = first < pairs ? slices : 0;
  const T* const parts = in_scratch<T>(w, 0) + blockIdx.y * slices * pairs + first;
  double sums[4] = {};
#pragma unroll 1
  for (int slice = lane; slice < count; slice += kAtOnce * Lanes) {
    T found[kAtOnce][4] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      if (const int at = slice + n * Lanes; at < count) load_vector(found[n], parts + at * pairs);
    }
#pragma unroll
    for (int n = 0; n < 4 * kAtOnce; ++n) sums[n % 4] += found[n / 4][n % 4];
  }
  const Task task(w, p, {blockIdx.y}, 0, 0, 0, 0);
  const P profile(task, false);
  T values[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) values[n] = profile.value(T(warp_sum<Lanes>(sums[n])), 0);
  const Array out = task[kResult];
  if (count && !lane) store_vector(static_cast<Out*>(out.data) + out.origin + first, values);
}
