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

// The last place of the exponent, in the 32 bits that hold it.
template <class W>
constexpr u32 kUnit = kSame<W, float> ? 1 << 23 : 1 << 20;

template <class W>
DEVICE W from_high_word(u32 word) {
  if constexpr (kSame<W, float>) {
    return __uint_as_float(word);
  } else {
    return __hiloint2double(word, 0);
  }
}

// 2^power for a power up to kBias, or 0 where that is subnormal.
template <class W>
DEVICE W power_of_two(int power) {
  return from_high_word<W>(max(power + kBias<W>, 0) * kUnit<W>);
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
  const double rest = fma(n, ln2_rest, fma(n, kLn2, sign * x));
  // Taylor's series, whose next term is under a tenth of the last place.
  double sum = 0, factorial = 6227020800;
#pragma unroll
  for (int degree = 13; degree >= 0; factorial /= max(degree--, 1))
    sum = fma(sum, rest, 1 / factorial);
  return {sum, __double2loint(rounded)};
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

// As frexp, in fewer instructions: the mantissa of 0 is arbitrary, and that of an infinity is NaN.
template <class W>
DEVICE Scaled<W> split_number(W x) {
  constexpr u32 field = (2 * kBias<W> + 1) * kUnit<W>;
  const bool subnormal = fabs(x) < from_high_word<W>(kUnit<W>);
  const W normal = x * (subnormal ? W(0x1p64) : W(1));
  auto halved = [](u32 word) { return (word & ~field) | (kBias<W> - 1) * kUnit<W>; };
  u32 word;
  W mantissa;
  if constexpr (kSame<W, float>) {
    word = __float_as_uint(normal);
    mantissa = __uint_as_float(halved(word));
  } else {
    word = __double2hiint(normal);
    mantissa = __hiloint2double(halved(word), __double2loint(normal));
  }
  return {fma(x, W(0), mantissa),
          int((word & field) / kUnit<W>) - kBias<W> + (subnormal ? -63 : 1)};
}

// x times a weight. A zero stays one whatever the weight, and a weight of 0 makes one.
template <class W>
DEVICE Scaled<W> weighted(Scaled<W> x, W weight) {
  const Scaled<W> y = split_number(weight);
  const Scaled<W> product{x.mantissa * y.mantissa, x.power + y.power};
  const bool zero = (weight == 0) | (x.power == kZeroPower);
  return {zero ? 0 : product.mantissa, zero ? kZeroPower : product.power};
}

// Moves `recent` into `total`, and leaves in it what the rounding lost: Kahan's summation.
template <class W>
DEVICE void carry_over(W& total, W& recent) {
  const W sum = total + recent;
  recent -= sum - total;
  total = sum;
}

// Terms this many powers under the largest are lost in its rounding, even if there are 2^36.
template <class W>
constexpr int kNegligible = kSame<W, float> ? 64 : 96;

// A sum of any length. Terms come in short runs: `raise` to the run's largest power, `add` each,
// then `end_run`. A term more than kBias powers under the largest so far counts as 0.
template <class W>
struct ScaledSum {
  int floor;
  W total, recent;

  // NVRTC applies default member initialisers only to the first row of a two-dimensional array.
  DEVICE ScaledSum() : floor(2 * kZeroPower - kBias<W>), total(0), recent(0) {}

  // Whether terms up to this power are too small to matter.
  DEVICE bool ignores(int power) const { return power < floor + kBias<W> - kNegligible<W>; }

  DEVICE void raise(int power) {
    const int raised = max(floor, power - kBias<W>);
    const W scale = power_of_two<W>(floor - raised);
    floor = raised;
    total *= scale;
    recent *= scale;
  }

  DEVICE void add(W mantissa, int power) {
    // The second product is the same for a whole run, and wraps around harmlessly.
    const u32 word = multiply_add(max(power, floor), kUnit<W>, -u32(floor) * kUnit<W>);
    recent = fma(mantissa, from_high_word<W>(word), recent);
  }

  DEVICE void end_run() { carry_over(total, recent); }

  DEVICE void add_one(Scaled<W> x) {
    raise(x.power);
    add(x.mantissa, x.power);
    end_run();
  }

  DEVICE Scaled<W> value() const { return {total + recent, floor + kBias<W>}; }
};

// The sum over the warp, in every lane.
template <class W>
DEVICE Scaled<W> warp_total(Scaled<W> x) {
  const int power = warp_max(x.power);
  return {warp_sum(x.mantissa * power_of_two<W>(x.power - power)), power};
}
