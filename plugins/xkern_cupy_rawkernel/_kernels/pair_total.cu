// Sums from scratch that go into the results of a gradient. They are added in float64, with
// compensation and in a fixed order.
#include "pair_kept_weights.cuh"

constexpr int kTotalThreads = 1024, kDepositThreads = 256;

struct Totals {
  Strides result;
  i64 rows, width, features;
  i64 abreast;  // So many of the columns go to one block: a power of two, up to a warp.
  double factor;
};

// Q of `pair_gradient`: the sums of the columns of a dense matrix, and zeros in any further
// features. Latency bounds it.
template <class T, class E>
__global__ void __launch_bounds__(kTotalThreads)
    pair_total(const E* values, T* q, T* rests, u64 resumes, const Totals t) {
  __shared__ double parts[kTotalThreads];
  const u32 abreast = t.abreast, blocks = (t.width + abreast - 1) / abreast;
  const i64 batch = blockIdx.x / blocks, k = blockIdx.x % blocks * abreast + threadIdx.x % abreast;
  const i64 end = k < t.width ? t.rows * t.width : 0, first = threadIdx.x / abreast * t.width + k;
  parts[threadIdx.x] =
      strided_sum(values + batch * t.rows * t.width, first, end, blockDim.x / abreast * t.width);
  for (u32 half = blockDim.x / 2; half >= abreast; half /= 2) {
    __syncthreads();  // The upper half has written.
    if (threadIdx.x < half) parts[threadIdx.x] += parts[threadIdx.x + half];
  }
  if (threadIdx.x < abreast && k < t.width) {
    const Outlet<T> out{q, rests, resumes != 0};
    out.add(index_in(t.result, batch, 0, k), t.factor * parts[threadIdx.x]);
  }
  for (i64 rest = t.width + threadIdx.x; rest < t.features; rest += blockDim.x) {
    q[index_in(t.result, batch, 0, rest)] = 0;
  }
}

struct Deposits {
  Strides result;
  i64 batches, rows, width;
  i64 parts;  // So many neighbours add up to each value. With none, it is 0.
};

// Adds a dense array to a result. Memory bounds it.
template <class T>
__global__ void __launch_bounds__(kDepositThreads)
    pair_deposit(const double* values, T* result, T* rests, u64 resumes, const Deposits d) {
  const Outlet<T> out{result, rests, resumes != 0};
  const i64 size = d.rows * d.width, at = i64(blockIdx.x) * kDepositThreads + threadIdx.x;
  if (at >= size) return;
  const i64 row = size >> 31 ? at / d.width : u32(at) / u32(d.width);
  for (i64 batch = blockIdx.y; batch < d.batches; batch += gridDim.y) {
    const double* const own = values + (batch * size + at) * d.parts;
    const double value = d.parts == 1 ? *own : strided_sum(own, 0, d.parts, 1);
    out.add(index_in(d.result, batch, row, at - row * d.width), value);
  }
}
