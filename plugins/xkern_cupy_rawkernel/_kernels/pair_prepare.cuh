// The rules of the expansion, which its preparation and its tiles must agree on.
//
// With S for the two squared norms together, no partial sum of ⟨x, y⟩ exceeds S/2, nor (2S − s)/4
// where s < S. A Gaussian's relative error is the error of ⟨x, y⟩, and may be 8ε (8 + s) for up to
// 64 features. If every term is truncated as far as it can be, a plain product loses
// (9.5 S − 4.75 s) ε and a careful one (3.25 S − 0.5 s) ε. So plain products serve a Gaussian up to
// S = 4, within 0.6 of its bound, and careful ones up to S = 2s + 8, within 0.75. The other
// profiles flatten with distance, and plain products keep them within 0.6.
#pragma once

#include "pair_profiles.cuh"

constexpr float kSmallNorms = 4;
// In place of its norm, a point of a dot form has this for each coordinate that its halves cut
// short. A product of halves is sound if it is at least the two norms together.
constexpr float kLossyNorm = 0x1p13f;
// Float64 operands are packed in pieces of two values for each lane of a warp.
constexpr int kPiece = 2 * kWarp;

// A point whose squared norm reaches this is out of range.
template <class T>
constexpr T kGreatestNorm = kSame<T, float> ? 0x1p100 : 0x1p900;

// An entry of an array whose dtype is E.
template <class T, class E>
DEVICE T element(const Array& array, i64 i, i64 k) {
  return load<T>(static_cast<const E*>(array.data) + array.index(i, k));
}

// A point's place among the packed ones of the window.
DEVICE i64 packed_place(const Task& task, Slot cloud, i64 point) {
  const i64 first = cloud == kX ? task.w.row : task.w.column;
  return task.local_batch * task.p.packed[cloud].points + point - first;
}

DEVICE const double* packed_norms(const Task& task, Slot cloud, i64 point) {
  return in_scratch<double>(task.w, task.p.packed[cloud].norms) + packed_place(task, cloud, point);
}

// This lane's part of a pair's float64 s, where Lanes neighbours share it. It is summed in runs.
template <class X, class Y, int Lanes>
DEVICE double squared_differences(const Task& task, i64 i, i64 j) {
  if (i == j && task.is_one_cloud() && is_finite(*packed_norms(task, kX, i))) return 0;
  const Array x = task[kX], y = task[kY];
  const double* weights =
      in_scratch<double>(task.w, task.p.weights) + i64(task.local_batch) * task.p.padded_features;
  const int features = task.p.features;
  double total = 0, part = 0;
#pragma unroll 1
  for (int first = threadIdx.x % Lanes; first < features; first += 8 * Lanes) {
#pragma unroll
    for (int n = 0; n < 8; ++n) {
      const int k = min(first + Lanes * n, features - 1);
      const double delta = (element<double, X>(x, i, k) - element<double, Y>(y, j, k)) * weights[k];
      if (first + Lanes * n < features) part = fma(delta, delta, part);
    }
    carry(total, part);
  }
  return total;
}

// How much greater S may be beyond 64 features: the bound grows by √d / 8, and adding the chunks
// raises the 3.25 of a careful product to 3.25 + d / 256. It is less than 2.
DEVICE float leeway(float features) {
  return max(112 * approx_sqrt(features) * approx_rcp(832 + features), 1.0f);
}

// Whether an expanded s is accurate enough, given the two squared norms.
template <class P, class T>
DEVICE bool expansion_holds(T s, T x_norm, T y_norm, T leeway) {
  return fma(s, 2 * leeway, -y_norm) >= fma(-P::kSlack, leeway, x_norm);
}

// Whether a pair is too far apart to matter, even with the most that the expansion may have lost.
template <class P, class T>
DEVICE bool surely_vanishes(T s, T both) {
  return P::kMayVanish && fma(both, T(-0x1p-16), s) > P::kVanishes;
}

// The power of two that `peak` is divided by to lie between 2^14 and 2^15, if there is one.
DEVICE float half_scale(float peak) {
  return __int_as_float((max(__float_as_int(peak) >> 23, 15) - 14) << 23);
}

DEVICE float inverse_power(float scale) {
  return __int_as_float(0x7f000000 - __float_as_int(scale));
}

// The leading 11 bits of x, which TF32 holds exactly, as does float16 within its range.
DEVICE float leading_part(float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); }
