// Small kernels that exercise common.cuh, the launcher and the emulator.
#include "common.cuh"

template <class To, class From>
__global__ void convert_all(To* out, const From* in, i64 count) {
  const i64 n = i64(blockIdx.x) * blockDim.x + threadIdx.x;
  if (n < count) store(out + n, in[n]);
}

__global__ void widen_all(double* out, const void* in, DType dtype) {
  out[threadIdx.x] = load_any<double>(in, dtype, threadIdx.x);
}

// Every thread writes the sum over its block.
__global__ void block_total(double* out, const double* in) {
  __shared__ double warps[32];
  const int n = blockIdx.x * blockDim.x + threadIdx.x;
  out[n] = block_reduce(in[n], [](double a, double b) { return a + b; }, warps);
}

// out (16 x 16) = a b^T for row-major a and b.
__global__ void half_product(float* out, const Half* a, const Half* b) {
  Half* tiles = dynamic_shared<Half>();
  const int lane = threadIdx.x;
  copy_async(tiles + 8 * lane, a + 8 * lane);
  copy_async(tiles + 256 + 8 * lane, b + 8 * lane);
  copy_commit();
  copy_wait<0>();
  __syncthreads();
  u32 left[4], right[4];
  load_matrices(left, tiles + lane % 16 * 16 + lane / 16 * 8);
  load_matrices(right, tiles + 256 + lane % 16 * 16 + lane / 16 * 8);
  for (int half = 0; half < 2; ++half) {
    float d[4] = {};
    mma_f16(d, left, right[half], right[half + 2]);
    for (int n = 0; n < 4; ++n) {
      out[(lane / 4 + n / 2 * 8) * 16 + half * 8 + lane % 4 * 2 + n % 2] = d[n];
    }
  }
}

__global__ void copy_vector(float* out, const float* in) {
  float x[4];
  load_vector(x, in);
  store_vector(out, x);
}

__global__ void mismatched_barriers() { threadIdx.x ? __syncthreads() : __syncwarp(); }
