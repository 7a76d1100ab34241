// The matrix for few features, which writing it bounds.
//
// The block keeps its rows in shared memory. A thread takes one column at a time down all of them,
// so that a warp writes neighbouring entries. Stores that fill only parts of sectors are slow. So
// if the rows of the result are not aligned, a block takes every 16th, which are all out of line by
// the same number of columns, and moves its columns back by that many.
#include "pair_profiles.cuh"

constexpr int kColumnsThreads = 256;
constexpr int kColumnsRows = 32;
constexpr int kColumnsPeriod = 16;

template <class P, int Features, class Out>
__global__ void __launch_bounds__(kColumnsThreads)
    pair_columns(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  await_earlier();
  using T = typename P::T;
  // A row's record holds its coordinates, then its offset.
  constexpr int kFields = Features + P::kOffsets, kRun = 8;
  constexpr int kPitch = kFields <= 2 ? kFields : (kFields + 3) / 4 * 4;
  __shared__ __align__(16) T records[kColumnsRows * kPitch];
  const Task task(window, problem, kColumnsRows);
  if (task.is_empty()) return;
  const Array out = task[kResult];
  Out* const origin = static_cast<Out*>(out.data);
  // Blocks deal out a group's rows among them, unless the end of the window cuts it short.
  constexpr int kGroup = kColumnsPeriod * kColumnsRows;
  const int within = u32(task.row - window.row) % kGroup;
  const bool deals =
      out.row * sizeof(Out) % 32 != 0 &&
      task.row - within + kGroup <= min(window.row + problem.window_rows, problem.rows);
  const i64 row = deals ? task.row - within + within / kColumnsRows : task.row;
  const int step = deals ? kColumnsPeriod : 1;
  const int shift = deals ? u64(origin + out.index(row, 0)) / sizeof(Out) % kColumnsPeriod : 0;
  const i64 edge = min(window.column + problem.window_columns, problem.columns);
  const int end = task.columns - (task.column + task.columns < edge ? shift : 0);

  for (int n = threadIdx.x; n < kColumnsRows * kPitch; n += kColumnsThreads) {
    const i64 i = row + step * min(n / kPitch, task.rows - 1);
    const int k = n % kPitch;
    records[n] = k < Features ? task[kX].get<T>(i, k) : k < kFields ? task.offset<T>(kD, i) : 0;
  }
  const P profile(task, false);
  T weight[Features];
#pragma unroll
  for (int k = 0; k < Features; ++k)
    weight[k] = P::kDot ? 1 : weight_of(task.parameter<T>(kSigma, k));
  __syncthreads();  // The records are whole.

#pragma unroll 1
  for (int column = int(threadIdx.x) - shift; column < end; column += kColumnsThreads) {
    const i64 j = task.column + column;
    if (j < window.column) continue;
    T y[Features];
#pragma unroll
    for (int k = 0; k < Features; ++k) y[k] = task[kY].get<T>(j, k);
    const T offset = P::kOffsets ? task.offset<T>(kC, j) : 0;
    Out* to = origin + out.index(row, j);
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
      for (int n = 0; n < kRun; ++n, to += step * out.row) {
        if (first + n < task.rows) store(to, values[n]);
      }
    }
  }
}
