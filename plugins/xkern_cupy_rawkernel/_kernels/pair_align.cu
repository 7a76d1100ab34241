// Copies clouds of 16-bit values to scratch, in lines that boxes can be taken from. Memory bounds
// it.
#include "pair_problem.cuh"

constexpr int kAlignThreads = 256, kAlignRun = 8;

// The fields are described in `_half_points.py`.
struct Copy {
  i64 slot, offset, sizes[3], strides[3], pitch, blocks;
};

__global__ void __launch_bounds__(kAlignThreads)
    pair_align(const __grid_constant__ Window window, const __grid_constant__ Problem,
               const __grid_constant__ Copy first, const __grid_constant__ Copy second) {
  await_earlier();
  const bool is_first = blockIdx.x < first.blocks;
  const Copy& c = is_first ? first : second;
  const u32 run = (blockIdx.x - (is_first ? 0 : first.blocks)) * kAlignThreads + threadIdx.x;
  const u32 runs = c.pitch / kAlignRun, lines = c.sizes[1];
  const u32 line = run / runs, start = run % runs * kAlignRun;
  if (line >= c.sizes[0] * lines) return;
  const u16* const from = static_cast<const u16*>(window.arrays[c.slot]) +
                          line / lines * c.strides[0] + line % lines * c.strides[1];
  u16 values[kAlignRun];
#pragma unroll
  for (int n = 0; n < kAlignRun; ++n) {
    values[n] = start + n < c.sizes[2] ? from[(start + n) * c.strides[2]] : 0;
  }
  store_vector(in_scratch<u16>(window, c.offset) + i64(run) * kAlignRun, values);
}
