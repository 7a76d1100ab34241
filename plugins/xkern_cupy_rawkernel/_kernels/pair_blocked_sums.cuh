// The partial sums of M that a warp on tensor cores keeps in scratch, in blocks as `Partials` has.
#pragma once

#include "pair_fragment.cuh"

// They are read and written by chunks of 16 · Steps features.
template <int Steps>
class BlockedSums {
  using Outputs = Fragment<float, 16 * Steps>;
  float* const first_;

  // Calls f(r, k, place) for every fourth of this thread's outputs.
  template <class F>
  DEVICE void each_output(int chunk, int chunks, F f) const {
    float* const own = first_ + 128 * Steps * chunk;
#pragma unroll
    for (int n = 0; n < 2 * Steps; ++n) {
      const int r = n / Steps, step = n % Steps;
      f(r, 4 * step, reinterpret_cast<float4*>(own + 128 * (Steps * r * chunks + step)));
    }
  }

 public:
  DEVICE explicit BlockedSums(const Task& task)
      : first_(in_scratch<float>(task.w, task.p.partials[0].parts) + threadIdx.x % kWarp * 4 +
               task.destination<float>(kResult).index(task.row + warp_row(), 0)) {}

  DEVICE Outputs read(int chunk, int chunks) const {
    Outputs totals;
    each_output(chunk, chunks, [&](int r, int k, const float4* place) {
      const float4 four = __ldcg(place);
      totals(r, k) = four.x, totals(r, k + 1) = four.y;
      totals(r, k + 2) = four.z, totals(r, k + 3) = four.w;
    });
    return totals;
  }

  DEVICE void write(const Outputs& totals, int chunk, int chunks) const {
    each_output(chunk, chunks, [&](int r, int k, float4* place) {
      __stcg(place,
             make_float4(totals(r, k), totals(r, k + 1), totals(r, k + 2), totals(r, k + 3)));
    });
  }
};
