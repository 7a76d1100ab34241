// The matrix for few features, which writing it bounds.
//
// The block keeps its rows in shared memory. A thread takes one column at a time down all of them,
// so that a warp writes neighbouring entries however the rows of the result are aligned.
#include "pair_profiles.cuh"

constexpr int kColumnsThreads = 256;
constexpr int kColumnsRows = 32;

template <class P, int Features, class Out>
__global__ void __launch_bounds__(kColumnsThreads)
    pair_columns(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  using T = typename P::T;
  // A row's record holds its coordinates, then its offset.
  constexpr int kFields = Features + P::kOffsets, kRun = 8;
  constexpr int kPitch = kFields <= 2 ? kFields : (kFields + 3) / 4 * 4;
  __shared__ __align__(16) T records[kColumnsRows * kPitch];
  const Task task(window, problem, kColumnsRows);
  if (task.is_empty()) return;
  for (int n = threadIdx.x; n < kColumnsRows * kPitch; n += kColumnsThreads) {
    const i64 i = task.row + min(n / kPitch, task.rows - 1);
    const int k = n % kPitch;
    records[n] = k < Features ? task[kX].get<T>(i, k) : k < kFields ? task.offset<T>(kD, i) : 0;
  }
  const P profile(task, false);
  T weight[Features];
#pragma unroll
  for (int k = 0; k < Features; ++k) weight[k] = P::kDot ? 1 : weight_of(task[kSigma].get<T>(0, k));
  const Array out = task[kResult];
  __syncthreads();  // The records are whole.

#pragma unroll 1
  for (int column = threadIdx.x; column < task.columns; column += kColumnsThreads) {
    const i64 j = task.column + column;
    T y[Features];
#pragma unroll
    for (int k = 0; k < Features; ++k) y[k] = task[kY].get<T>(j, k);
    const T offset = P::kOffsets ? task.offset<T>(kC, j) : 0;
    Out* to = static_cast<Out*>(out.data) + out.index(task.row, j);
#pragma unroll 1
    for (int first = 0; first < task.rows; first += kRun) {
      T values[kRun];
#pragma unroll
      for (int n = 0; n < kRun; ++n) {
        T x[kPitch], raw = 0;
        load_vector(x, records + (first + n) * kPitch);
#pragma unroll
        for (int k = 0; k < Features; ++k) {
          const T delta = (x[k] - y[k]) * weight[k];
          raw = P::kDot ? fma(x[k], y[k], raw) : fma(delta, delta, raw);
        }
        values[n] = profile.value(raw, (offset + x[kFields - 1]) * P::kOffsetUnit);
      }
#pragma unroll
      for (int n = 0; n < kRun; ++n, to += out.row) {
        if (first + n < task.rows) store(to, values[n]);
      }
    }
  }
}
