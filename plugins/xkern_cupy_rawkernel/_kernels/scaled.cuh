// Numbers as a mantissa and an integer power of two, and sums of them.
//
// An exponential is split once, when it is loaded. After that, products and shifts are exact
// integer arithmetic, so a term costs no exponential and nothing overflows or underflows.
#pragma once

#include "common.cuh"

template <class W>
struct Scaled {
  W mantissa;
  int power;
};

template <class W>
constexpr int kBias = kSame<W, float> ? 127 : 1023;

// Powers fall into bands that the sum of two cannot confuse. Up to kHighPower they are exact.
// Above, the mantissa is NaN, as for any non-finite number. Below -4 kHighPower they are clamped.
// An exact zero has kZeroPower, so a product with one lies under kZeroBand.
template <class W>
constexpr int kHighPower = kSame<W, float> ? 1 << 20 : 1 << 25;
constexpr int kZeroPower = -(1 << 29);
constexpr int kZeroBand = kZeroPower + (1 << 27);

// 2^(biased - kBias) for `biased` from 1 to twice kBias, and 0 for 0.
template <class W>
DEVICE W from_biased(u32 biased) {
  if constexpr (kSame<W, float>) {
    return __uint_as_float(biased << 23);
  } else {
    return __hiloint2double(biased << 20, 0);
  }
}

// 2^power for a power up to kBias, or 0 where that is subnormal.
template <class W>
DEVICE W power_of_two(int power) {
  return from_biased<W>(max(power + kBias<W>, 0));
}

template <class W>
constexpr W kHighExponent = W(0.69 * kHighPower<W>);

// exp(sign * x), for a sign of 1 or -1 and x within four times kHighExponent. Adding the magic
// number rounds to an integer, and leaves it in the low bits.
DEVICE Scaled<float> split_moderate_exp(float x, float sign = 1) {
  constexpr float magic = 0x1.8p23f;
  const float scale = sign * float(kLog2E), rounded = fmaf(x, scale, magic);
  return {approx_exp2(fmaf(x, scale, magic - rounded)),
          __float_as_int(rounded) - __float_as_int(magic)};
}

DEVICE Scaled<double> split_moderate_exp(double x, double sign = 1) {
  constexpr double magic = 0x1.8p52, ln2_rest = 2.3190468138462996e-17;
  const double rounded = fma(x, sign * kLog2E, magic), n = magic - rounded;
  return {exp(fma(n, ln2_rest, fma(n, kLn2, sign * x))), __double2loint(rounded)};
}

// exp(x), for any x.
template <class W>
DEVICE Scaled<W> split_exp(W x) {
  constexpr W high = kHighExponent<W>;
  Scaled<W> y = split_moderate_exp(min(max(x, -4 * high), high));
  if (!(x <= high)) y.mantissa = not_a_number<W>();
  if (x == -infinity<W>()) y.power = kZeroPower;
  return y;
}

// x times a weight. A zero stays one whatever the weight, and a weight of 0 makes one.
template <class W>
DEVICE Scaled<W> weighted(Scaled<W> x, W weight) {
  int power;
  const W mantissa = frexp(weight, &power);
  if (weight == 0 || x.power == kZeroPower) return {0, kZeroPower};
  return {x.mantissa * mantissa, x.power + power};
}

// Moves `recent` into `total`, and leaves in it what the rounding lost: Kahan's summation.
template <class W>
DEVICE void carry_over(W& total, W& recent) {
  const W sum = total + recent;
  recent -= sum - total;
  total = sum;
}

// A sum of any length. Terms come in short runs: `raise` to the run's largest power, `add` each,
// then `end_run`. A term more than kBias powers under the largest so far counts as 0.
template <class W>
struct ScaledSum {
  int floor = 2 * kZeroPower - kBias<W>;
  W total = 0, recent = 0;

  DEVICE void raise(int power) {
    const int raised = max(floor, power - kBias<W>);
    const W scale = power_of_two<W>(floor - raised);
    floor = raised;
    total *= scale;
    recent *= scale;
  }

  DEVICE void add(W mantissa, int power) {
    recent = fma(mantissa, from_biased<W>(max(power, floor) - floor), recent);
  }

  DEVICE void end_run() { carry_over(total, recent); }

  DEVICE void add_one(Scaled<W> x) {
    raise(x.power);
    add(x.mantissa, x.power);
    end_run();
  }

  DEVICE Scaled<W> value() const { return {total + recent, floor + kBias<W>}; }
};

template <class W>
DEVICE Scaled<W> operator+(Scaled<W> a, Scaled<W> b) {
  const int power = max(a.power, b.power);
  return {
      a.mantissa * power_of_two<W>(a.power - power) + b.mantissa * power_of_two<W>(b.power - power),
      power};
}

template <class W>
DEVICE Scaled<W> shuffle_xor(Scaled<W> x, int step) {
  return {__shfl_xor_sync(kAllLanes, x.mantissa, step), __shfl_xor_sync(kAllLanes, x.power, step)};
}

DEVICE int shuffle_xor(int x, int step) { return __shfl_xor_sync(kAllLanes, x, step); }

// The sum over the warp, in every lane.
template <class W>
DEVICE Scaled<W> warp_total(Scaled<W> x) {
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2) x = x + shuffle_xor(x, step);
  return x;
}
