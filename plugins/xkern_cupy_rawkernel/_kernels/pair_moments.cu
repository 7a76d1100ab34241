// One side's moments of a distance, from kept weights: x̃ Σ w − Σ w ỹ over the far pairs, and
// differences for the near ones. Memory bounds it, unless many pairs are near.
//
// A block takes the points of a patch. A thread has four of them, and a feature in each of two
// rounds.
#include "pair_kept_weights.cuh"

constexpr int kRounds = 2;

template <class T, class Own, class Other>
struct Places {
  const Own* own;
  const Other* other;
  const Frame* frames;
  const double *centred, *sums;
  const double* product;  // If it is null, there are only `squares`.
  const T* near;
  const u8* flags;
  double* squares;  // Each block's part of Q, if there is a sigma for each feature.
  T *moments, *rests;
  u64 resumes;
};

struct Side {
  Strides own, other, near, flags, moments;
  i64 points, others, features;
  i64 parts;                    // Of a point's `sums`.
  i64 all_points, all_patches;  // Of a problem, in `centred` and in `squares`.
  double share;                 // This side's share of the terms of Q that have both points.
};

// Adds the near pairs of a warp's points to their moments, and their squares to `squares`. The
// whole block must call it, as it reads each patch's other points together.
template <class T, class Own, class Other>
DEVICE void add_near(const Places<T, Own, Other>& at, const Side& side, i64 first,
                     const i64 (&k)[kRounds], T (&moments)[kWarpRows][kRounds],
                     T (&squares)[kRounds]) {
  __shared__ T others[2][kPatch][kRounds][kWarp];
  const int lane = threadIdx.x % kWarp;
  const i64 batch = blockIdx.z;
  T own[kWarpRows][kRounds], weight[kRounds];
  T rests[kWarpRows][kRounds] = {}, square_rests[kRounds] = {};
  auto each = [&](auto f) {
#pragma unroll
    for (int e = 0; e < kWarpRows * kRounds; ++e) f(e / kRounds, e % kRounds);
  };
  int slot = 0;
  auto add_patch = [&](i64 corner) {
    T w[kWarpRows];
    bool any = false;
    slot ^= 1;
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const bool exists = first + r < side.points && corner + lane < side.others;
      w[r] = exists ? at.near[index_in(side.near, batch, first + r, corner + lane)] : 0;
    }
    each([&](int r, int n) {
      const int line = threadIdx.x / kWarp * kWarpRows + r;
      const i64 point = min(corner + line, side.others - 1);
      others[slot][line][n][lane] = load<T>(at.other + index_in(side.other, batch, point, k[n]));
    });
    __syncthreads();  // This slot is whole, and everyone has left the other.
#pragma unroll
    for (T one : w) any |= one != 0;
    for (u32 left = __ballot_sync(kAllLanes, any); left; left &= left - 1) {
      const int owner = __ffs(left) - 1;
      T other[kRounds], pair[kWarpRows], sums[kRounds] = {};
#pragma unroll
      for (int n = 0; n < kRounds; ++n) other[n] = others[slot][owner][n][lane];
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) pair[r] = __shfl_sync(kAllLanes, w[r], owner);
#pragma unroll
      for (int r = 0; r < kWarpRows; ++r) {
        if (pair[r] == 0) continue;
#pragma unroll
        for (int n = 0; n < kRounds; ++n) {
          const T delta = (own[r][n] - other[n]) * weight[n], term = pair[r] * delta;
          rests[r][n] += term, sums[n] = fma(term, delta, sums[n]);
        }
      }
#pragma unroll
      for (int n = 0; n < kRounds; ++n) square_rests[n] += sums[n];
    }
    each([&](int r, int n) { carry(moments[r][n], rests[r][n]); });
#pragma unroll
    for (int n = 0; n < kRounds; ++n) carry(squares[n], square_rests[n]);
  };

  bool loaded = false;
#pragma unroll 1
  for (i64 start = 0; start * kPatch < side.others; start += kWarp) {
    const bool flagged = (start + lane) * kPatch < side.others &&
                         at.flags[index_in(side.flags, batch, blockIdx.y, start + lane)];
    u32 left = __ballot_sync(kAllLanes, flagged);
    if (left && !loaded) {
      loaded = true;
      each([&](int r, int n) {
        own[r][n] =
            load<T>(at.own + index_in(side.own, batch, min(first + r, side.points - 1), k[n]));
        weight[n] = at_most(T(at.frames[batch * side.features + k[n]].weight), largest<T>());
      });
    }
    for (; left; left &= left - 1) add_patch((start + __ffs(left) - 1) * kPatch);
  }
}

template <class T, class Own, class Other>
__global__ void __launch_bounds__(kPatchThreads, sizeof(T) == 4 ? 3 : 2)
    pair_moments(const __grid_constant__ Places<T, Own, Other> at,
                 const __grid_constant__ Side side) {
  __shared__ double parts[kPatchWarps][kRounds * kWarp];
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const i64 batch = blockIdx.z, first = blockIdx.y * kPatch + warp * kWarpRows;
  const i64 feature = i64(blockIdx.x) * kRounds * kWarp + lane;
  i64 k[kRounds];
#pragma unroll
  for (int n = 0; n < kRounds; ++n) k[n] = min(feature + n * kWarp, side.features - 1);
  T near[kWarpRows][kRounds] = {}, near_squares[kRounds] = {};
  if (at.product) add_near(at, side, first, k, near, near_squares);

  double x[kWarpRows][kRounds], product[kWarpRows][kRounds], sums[kWarpRows] = {};
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const i64 i = min(first + r, side.points - 1), line = batch * side.points + i;
#pragma unroll
    for (int n = 0; n < kRounds; ++n) {
      x[r][n] = at.centred[(batch * side.all_points + i) * side.features + k[n]];
      product[r][n] = at.product ? at.product[line * side.features + k[n]] : 0;
    }
  }
#pragma unroll 1
  for (int part = lane; part < side.parts; part += kWarp) {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      sums[r] +=
          at.sums[(batch * side.points + min(first + r, side.points - 1)) * side.parts + part];
    }
  }

  const Outlet<T> out{at.moments, at.rests, at.resumes != 0};
  double squares[kRounds] = {};
#pragma unroll
  for (int r = 0; r < kWarpRows; ++r) {
    const double sum = warp_sum(sums[r]);
    const i64 i = first + r;
#pragma unroll
    for (int n = 0; n < kRounds; ++n) {
      if (i >= side.points || feature + n * kWarp >= side.features) continue;
      squares[n] += x[r][n] * fma(x[r][n], sum, -2 * side.share * product[r][n]);
      const double moment = fma(x[r][n], sum, -product[r][n]) + near[r][n];
      if (at.moments) out.add(index_in(side.moments, batch, i, k[n]), moment);
    }
  }
  if (!at.squares) return;
#pragma unroll
  for (int n = 0; n < kRounds; ++n) {
    parts[warp][n * kWarp + lane] = fma(side.share, double(near_squares[n]), squares[n]);
  }
  __syncthreads();  // Every warp has written.
  if (warp >= kRounds || feature + warp * kWarp >= side.features) return;
  double total = 0;
#pragma unroll
  for (const auto& part : parts) total += part[threadIdx.x];
  const i64 patch = batch * side.all_patches + blockIdx.y;
  at.squares[patch * side.features + feature + warp * kWarp] = total;
}
