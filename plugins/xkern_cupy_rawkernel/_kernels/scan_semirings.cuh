// The four semirings, and the maps s -> gain (x) s (+) value that stretches of steps amount to.
#pragma once

#include "common.cuh"

// A step rounds its product and then its sum, as a loop in any array library does.
DEVICE float rounded_product(float a, float b) { return __fmul_rn(a, b); }
DEVICE double rounded_product(double a, double b) { return __dmul_rn(a, b); }

template <class T>
struct Shares {
  T first, second;
};

struct Multiplying {
  static constexpr double kOne = 1;
  static DEVICE double zero() { return 0; }
  template <class T>
  static DEVICE T times(T a, T b) {
    return rounded_product(a, b);
  }
  // A gradient taken back through a product with `other`.
  template <class T>
  static DEVICE T through(T gradient, T other) {
    return gradient * other;
  }
  // Whether a state may owe its value to the order of evaluation. Later steps keep it so.
  template <class T>
  static DEVICE bool suspect(T state) {
    return !is_finite(state);
  }
};

struct Adding {
  static constexpr double kOne = 0;
  static DEVICE double zero() { return -infinity<double>(); }
  template <class T>
  static DEVICE T times(T a, T b) {
    return a + b;
  }
  template <class T>
  static DEVICE T through(T gradient, T) {
    return gradient;
  }
  template <class T>
  static DEVICE bool suspect(T state) {
    return !(state < infinity<T>());
  }
};

// `plus<W>` is as accurate as the working type W needs. `shares` are its two derivatives.
struct Real : Multiplying {
  template <class W, class T>
  static DEVICE T plus(T a, T b) {
    return a + b;
  }
  template <class T>
  static DEVICE Shares<T> shares(T, T) {
    return {1, 1};
  }
};

template <class Times>
struct Max : Times {
  template <class W, class T>
  static DEVICE T plus(T a, T b) {
    return a >= b || a != a ? a : b;
  }
  template <class T>
  static DEVICE Shares<T> shares(T a, T b) {
    if (a >= b) return {T(kSame<Times, Multiplying> || a != -infinity<T>()), 0};
    return a < b ? Shares<T>{0, 1} : Shares<T>{not_a_number<T>(), not_a_number<T>()};
  }
};
using MaxPlus = Max<Adding>;
using MaxTimes = Max<Multiplying>;

// log(1 + x) for x from 0 to 1, as 2 atanh(x / (2 + x)).
DEVICE float log1p_of_fraction(float x) {
  const float s = x * approx_rcp(2 + x), square = s * s;
  float series = 2.0f / 13;
#pragma unroll
  for (int n = 11; n > 0; n -= 2) series = fmaf(series, square, 2.0f / n);
  return s * series;
}
DEVICE double log1p_of_fraction(double x) { return log1p(x); }

struct Log : Adding {
  template <class W, class T>
  static DEVICE W ratio(T a, T b) {
    return fast_exp(a == b ? W(0) : -fabs(W(a - b)));
  }
  template <class W, class T>
  static DEVICE T plus(T a, T b) {
    return (a > b ? a : b) + T(log1p_of_fraction(ratio<W>(a, b)));
  }
  template <class T>
  static DEVICE Shares<T> shares(T a, T b) {
    if (a == b && a == -infinity<T>()) return {0, 0};
    const T small = ratio<T>(a, b), large = 1 / (1 + small);
    return a >= b ? Shares<T>{large, small * large} : Shares<T>{small * large, large};
  }
};

// Maps are float64, so that a product of float32 gates does not underflow beside a large state.
struct alignas(16) Map {
  double gain, value;
};

template <class Ring>
DEVICE Map identity() {
  return {Ring::kOne, Ring::zero()};
}

template <class Ring, class W>
DEVICE Map then(Map first, Map second) {
  const double gain = Ring::times(first.gain, second.gain);
  if constexpr (kSame<Ring, Real>) return {gain, fma(second.gain, first.value, second.value)};
  return {gain, Ring::template plus<W>(Ring::times(second.gain, first.value), second.value)};
}

// The map of a run. Only a real value can cancel, and so gains from float64.
template <class Ring, class W, int K>
DEVICE Map summary(const W (&gain)[K], const W (&input)[K]) {
  Map map = {gain[0], input[0]};
  W value = input[0];
#pragma unroll
  for (int k = 1; k < K; ++k) {
    map = then<Ring, W>(map, {gain[k], input[k]});
    value = Ring::template plus<W>(Ring::times(gain[k], value), input[k]);
  }
  return {map.gain, kSame<Ring, Real> ? map.value : value};
}
