// The rules of the expansion, which its preparation and its tiles must agree on.
#pragma once

#include "pair_profiles.cuh"

// The bound grows with the root of the number of features. The error of sums that start afresh in
// each chunk hardly does, so beyond 64 features they may cancel this much further.
DEVICE float leeway(i64 features) { return min(max(approx_sqrt(features) / 8, 1.0f), 4.0f); }

// Whether an expanded s is accurate enough, given the sum of the two squared norms.
template <class P>
DEVICE bool expansion_holds(float s, float both, float leeway) {
  return fma(s, 2 * leeway, -both) >= -P::kSlack * leeway;
}

// Whether a pair is too far apart to matter, even with the most that the expansion may have lost.
template <class P>
DEVICE bool surely_vanishes(float s, float both) {
  return !P::kDot && !P::kOffsets && fma(both, -0x1p-16f, s) > P::kVanishes;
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
