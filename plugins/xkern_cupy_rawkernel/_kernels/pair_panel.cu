// Products of up to four vectors at a time with a panel of K that is kept in scratch. Memory bounds
// both.
#include "pair_prepare.cuh"

constexpr int kPanelThreads = 256;

// K V + G, where V has the dtype E. Each team of Warps warps takes four rows of K.
template <class T, int Vectors, class E, int Warps>
__global__ void __launch_bounds__(kPanelThreads)
    pair_panel_rows(const __grid_constant__ Window w, const __grid_constant__ Problem p) {
  await_earlier();
  constexpr int kRows = 4, kRun = 4, kSums = kRows * Vectors, kTeam = Warps * kWarp;
  __shared__ T parts[kPanelThreads / kWarp][kSums];
  const Task task(w, p, kPanelThreads / kTeam * kRows);
  if (task.is_empty()) return;
  const int member = threadIdx.x % kTeam, warp = threadIdx.x / kWarp;
  const int row = threadIdx.x / kTeam * kRows, rows = min(task.rows - row, kRows);
  const int vectors = task.vectors(), columns = rows > 0 ? task.columns : 0;
  const T* const values = task.kept<T>(task.row + row, task.column);
  const i64 pitch = task[kW].row;
  const Array v = task[kV];
  const i64 left = task.first_vector();

  T sums[kSums] = {}, rests[kSums] = {};
#pragma unroll 1
  for (int first = member; first < columns; first += kRun * kTeam) {
    T k[kRun][kRows], factors[kRun][Vectors];
#pragma unroll
    for (int n = 0; n < kRun; ++n) {
      const int j = first + n * kTeam;
#pragma unroll
      for (int r = 0; r < kRows; ++r) k[n][r] = j < columns && r < rows ? values[r * pitch + j] : 0;
#pragma unroll
      for (int t = 0; t < Vectors; ++t) {
        const bool exists = j < columns && t < vectors;
        factors[n][t] = exists ? element<T, E>(v, task.column + j, left + t) : 0;
      }
    }
#pragma unroll
    for (int e = 0; e < kSums; ++e) {
      T& part = rests[e];
#pragma unroll
      for (int n = 0; n < kRun; ++n) part = fma(k[n][e / Vectors], factors[n][e % Vectors], part);
      carry(sums[e], part);
    }
  }
#pragma unroll
  for (int e = 0; e < kSums; ++e) {
    const T sum = warp_sum(sums[e]);
    if (threadIdx.x % kWarp == 0) parts[warp][e] = sum;
  }
  __syncthreads();  // Every warp has written.
  const int r = member / Vectors, t = member % Vectors;
  if (r >= rows || t >= vectors) return;
  const i64 i = task.row + row + r;
  T sum = 0;
#pragma unroll
  for (int n = 0; n < Warps; ++n) sum += parts[warp + n][member];
  if (w.arrays[kG] && task.segment == 0) sum += task[kG].get<T>(i, left + t);
  task.destination<T>(kResult).set(i, left + t, sum);
}

// Kᵀ V, where V has the working type. A thread takes a column of K down one segment of its rows.
template <class T, int Vectors>
__global__ void __launch_bounds__(kPanelThreads)
    pair_panel_columns(const __grid_constant__ Window w, const __grid_constant__ Problem p) {
  await_earlier();
  constexpr int kRun = 8;
  const Task task(w, p, kPanelThreads);
  if (task.is_empty() || threadIdx.x >= task.rows) return;
  const i64 i = task.row + threadIdx.x, pitch = task[kW].inner;
  const T* values = task.kept<T>(i, task.column);
  const T* v = static_cast<const T*>(task[kV].data) + task[kV].index(task.column, 0);
  const int vectors = task.vectors();

  T sums[Vectors] = {}, rests[Vectors] = {};
#pragma unroll 1
  for (int left = task.columns; left > 0; left -= kRun) {
    T k[kRun], factors[kRun][Vectors];
#pragma unroll
    for (int n = 0; n < kRun; ++n, values += pitch, v += vectors) {
      k[n] = n < left ? *values : 0;
#pragma unroll
      for (int t = 0; t < Vectors; ++t) factors[n][t] = n < left && t < vectors ? v[t] : 0;
    }
#pragma unroll
    for (int t = 0; t < Vectors; ++t) {
#pragma unroll
      for (int n = 0; n < kRun; ++n) rests[t] = fma(k[n], factors[n][t], rests[t]);
      carry(sums[t], rests[t]);
    }
  }
  const Array out = task.destination<T>(kResult);
#pragma unroll
  for (int t = 0; t < Vectors; ++t) {
    if (t < vectors) out.set(i, t, sums[t]);
  }
}
