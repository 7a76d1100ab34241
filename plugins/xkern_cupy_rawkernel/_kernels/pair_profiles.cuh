// The profiles of the pair primitives, and their derivatives.
#pragma once

#include "pair_problem.cuh"

enum Kind {
  kGaussian,
  kLaplacian,
  kMatern32,
  kMatern52,
  kGaussianCost,
  kLaplacianCost,
  kSquares,  // s itself, for `pair_join` and `pair_weights`.
  kPolynomial,
  kTanh
};

DEVICE float fast_sqrt(float x) { return approx_sqrt(x); }
DEVICE double fast_sqrt(double x) { return sqrt(x); }
DEVICE float fast_rsqrt(float x) { return approx_rsqrt(x); }
DEVICE double fast_rsqrt(double x) { return rsqrt(x); }

// 2^x within 2 ulp. Unlike `exp2` it has no branch, so that a thread's evaluations overlap.
DEVICE float straight_exp2(float x) { return fast_exp2(x); }
DEVICE double straight_exp2(double x) {
  // Chebyshev's fit of (2^f − 1) / f for |f| ≤ 1/2, within 1.3e-17.
  constexpr double kTerms[] = {
      4.4549605981865186e-10, 7.072585949269223e-09, 1.0178062445845774e-07, 1.321544258792169e-06,
      1.525273382983612e-05,  0.0001540353044173605, 0.0013333558146416936,  0.009618129107606888,
      0.0555041086648216,     0.24022650695910097,   0.6931471805599453,     1};
  x = fabs(x) > 1100 ? copysign(1100.0, x) : x;
  const double shifted = x + 0x1.8p52, fraction = x - (shifted - 0x1.8p52);
  double y = kTerms[0];
#pragma unroll
  for (int n = 1; n < 12; ++n) y = fma(y, fraction, kTerms[n]);
  // Two factors reach the subnormal numbers and infinity.
  const u32 whole = __double2loint(shifted), half = int(whole) >> 1;
  return y * __hiloint2double((1023 + half) << 20, 0) *
         __hiloint2double((1023 + whole - half) << 20, 0);
}

template <int N, class T>
DEVICE T power(T x) {
  if constexpr (N <= 1) {
    return N ? x : T(1);
  } else {
    const T root = power<N / 2>(x);
    return N % 2 ? root * root * x : root * root;
  }
}

// Functions of `raw`, of which s is a multiple: s = unit · raw, plus beta in the dot form. That
// lets the factor merge with the profile's own. `offset` is C + D times kOffsetUnit.
//
// The s of `kSquares` is as exact as the profile that it is `Like` needs it to be.
template <class Real, Kind K, bool Offsets = false, int Degree = 0, Kind Like = K>
struct Profile {
  using T = Real;
  static constexpr bool kDot = K == kPolynomial || K == kTanh;
  static constexpr bool kOffsets = Offsets;
  static constexpr bool kIsGaussian = K == kGaussian, kIsPolynomial = K == kPolynomial;
  static constexpr bool kIsLinear = kIsPolynomial && Degree == 1;
  static constexpr bool kSingular = K == kLaplacian || K == kLaplacianCost;
  static constexpr T kOffsetUnit = kLog2E;
  // s₀: an expanded s is kept where the two squared norms add up to at most 2s + s₀.
  static constexpr T kSlack = Like == kGaussian   ? 8
                              : Like == kMatern52 ? 2
                              : Like == kMatern32 ? 1
                                                  : 0;
  // Whether an error in s stays as large in log φ, however far apart the points are.
  static constexpr bool kIsSteep = Like == kGaussian || Like == kGaussianCost || Like == kSquares;
  static constexpr bool kMayVanish = !kDot && !Offsets && Like != kSquares;
  // If so, the profile and its derivative underflow beyond this s.
  static constexpr T kVanishes = kSame<T, float> ? (kIsSteep ? 200 : 1e4) : (kIsSteep ? 1500 : 6e5);
  // The derivative is this times `slope`.
  static constexpr T kSlopeFactor = K == kGaussian || K == kLaplacian ? -0.5
                                    : K == kMatern32                  ? -1.5
                                    : K == kMatern52                  ? -5.0 / 6
                                    : K == kGaussianCost              ? 0.25
                                    : K == kLaplacianCost             ? 0.5
                                    : K == kPolynomial                ? Degree
                                                                      : 1;

  T unit = 1, beta = 0;
  // The factor that all differences share, if `raw` is their unscaled sum of squares; else 0.
  T shared_weight = 0;

  // For a `raw` that is s.
  Profile() = default;

  // `may_defer` lets one sigma be applied to whole sums, if their squares then keep their range.
  DEVICE Profile(const Task& task, bool may_defer) {
    if constexpr (kDot) {
      unit = task.parameter<T>(kGamma), beta = task.parameter<T>(kBeta);
    } else if (may_defer && task[kSigma].inner == 0) {
      const T weight = weight_of(task.parameter<T>(kSigma));
      if (weight >= T(0x1p-16) && weight <= T(0x1p16)) {
        shared_weight = weight, unit = weight * weight;
      }
    }
  }

  // A `raw` for columns past the end: with zero vectors it adds nothing to any sum.
  static DEVICE T padding() { return kDot ? T(0) : infinity<T>(); }

  // Makes a `raw` or an s finite, where the profile has long vanished.
  static DEVICE T far() { return kSame<T, float> ? T(0x1p120) : T(0x1p1000); }

  DEVICE T argument(T raw) const {
    return kDot ? fma(raw, unit, beta) : at_most(raw * unit, far());
  }

  // log φ + c, for the two profiles of the log form.
  DEVICE T exponent(T raw, T c) const {
    return K == kGaussian ? fma(raw, T(-0.5) * unit, c) : c - fast_sqrt(raw * unit);
  }

  DEVICE T value(T raw, T offset) const {
    const T s = argument(raw);
    if constexpr (K == kGaussian || K == kGaussianCost) {
      const T e = decay(raw, T(-0.5 * kLog2E) * unit, offset);
      return K == kGaussian ? e : T(0.5) * s * e;
    } else if constexpr (K == kLaplacian) {
      return decay(fast_sqrt(raw * unit), T(-kLog2E), offset);
    } else if constexpr (K == kLaplacianCost) {
      const T r = fast_sqrt(s);
      return r * decay(r, T(-kLog2E), offset);
    } else if constexpr (K == kMatern32 || K == kMatern52) {
      const T r = fast_sqrt(s), line = fma(r, kRoot, T(1));
      return (K == kMatern32 ? line : fma(s, T(5.0 / 3), line)) * matern_decay(r);
    } else if constexpr (K == kSquares) {
      return s;
    } else if constexpr (K == kPolynomial) {
      return power<Degree>(s);
    } else {
      return tanh(s);
    }
  }

  DEVICE T slope(T raw, T offset) const {
    const T s = argument(raw);
    if constexpr (K == kGaussian || K == kGaussianCost) {
      const T e = decay(raw, T(-0.5 * kLog2E) * unit, offset);
      return K == kGaussian ? e : (2 - s) * e;
    } else if constexpr (kSingular) {
      const bool coincident = s < (kSame<T, float> ? T(0x1p-126) : T(0x1p-1022));
      const T inverse = fast_rsqrt(s), r = s * inverse;
      const T e = decay(r, T(-kLog2E), offset) * inverse;
      return coincident ? T(0) : K == kLaplacian ? e : (1 - r) * e;
    } else if constexpr (K == kMatern32 || K == kMatern52) {
      const T r = fast_sqrt(s);
      return K == kMatern32 ? matern_decay(r) : fma(r, kRoot, T(1)) * matern_decay(r);
    } else if constexpr (K == kPolynomial) {
      return power<Degree - 1>(s);
    } else {
      const T t = tanh(s);
      return fma(-t, t, T(1));
    }
  }

  // What a pair's weight is multiplied by in R, short of `row_factor`.
  static DEVICE T row_term(T raw) { return kDot ? T(1) : min(raw, far()); }
  DEVICE T row_factor() const { return kDot ? T(1) : unit; }

 private:
  static constexpr T kRoot = K == kMatern32 ? 1.7320508075688772 : 2.23606797749979;

  static DEVICE T decay(T x, T rate, T offset) {
    return straight_exp2(Offsets ? fma(x, rate, offset) : x * rate);
  }

  static DEVICE T matern_decay(T r) { return straight_exp2(r * T(-kRoot * kLog2E)); }
};
