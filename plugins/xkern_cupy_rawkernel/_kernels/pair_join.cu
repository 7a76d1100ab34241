// Writes K from what slices of the features gave: squared distances, or dot products.
//
// The parts are dense matrices at the start of the scratch, by batch and slice. Of a symmetric
// matrix only the upper half is read. Lanes threads share a pair, add its parts in float64, and
// take the features that follow the last slice. Memory bounds it.
#include "pair_profiles.cuh"

constexpr int kJoinThreads = 256;

template <class P, int Lanes>
__global__ void __launch_bounds__(kJoinThreads)
    pair_join(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 slices,
              i64 length) {
  using T = typename P::T;
  const u32 width = p.segment_length, own = threadIdx.x / Lanes, lane = threadIdx.x % Lanes;
  const Task task(w, p, kJoinThreads / Lanes / width);
  const int row = own / width, column = own % width;
  const i64 i = task.row + row, j = task.column + column, step = p.rows * p.columns;
  const bool exists = row < task.rows && column < task.columns && !(p.symmetric && j < i);

  double sum = 0;
  if (exists) {
    const T* const parts =
        in_scratch<T>(w, 0) + task.local_batch * slices * step + i * p.columns + j;
#pragma unroll 8
    for (int n = lane; n < slices; n += Lanes) sum += parts[n * step];
    const Array xs = task[kX], ys = task[kY];
    for (i64 k = slices * length + lane; k < p.features; k += Lanes) {
      const T x = xs.get<T>(i, k), y = ys.get<T>(j, k);
      if constexpr (P::kDot) {
        sum = fma(double(x), double(y), sum);
      } else {
        const double delta = (x - y) * weight_of(task.parameter<T>(kSigma, k));
        sum = fma(delta, delta, sum);
      }
    }
  }
  sum = warp_sum<Lanes>(sum);
  if (!exists || lane) return;
  const T value = P(task, false).value(T(sum), 0);
  task[kResult].set(i, j, value);
  if (p.symmetric && j > i) task[kResult].set(j, i, value);
}
