#include "tensor_cores.h"

#include <math.h>

#include "scheduler.h"

namespace emulator {
namespace {

constexpr int kWidth = 8;

unsigned bits_of(float x) { return __builtin_bit_cast(unsigned, x); }
float float_of(unsigned bits) { return __builtin_bit_cast(float, bits); }

float value_of(Factor factor, unsigned short bits) {
  if (factor != kFloat16) return float_of(unsigned(bits) << 16);
  // The compiler's own conversion may be a call.
  const unsigned size = bits & 0x7fff, exponent = size >> 10;
  const float value =
      exponent ? float_of((size << 13) + (exponent < 31 ? 112 << 23 : 224 << 23)) : size * 0x1p-24f;
  return bits & 0x8000 ? -value : value;
}

// A factor, and the power of two that it counts as. A subnormal one has that of the least normal
// one.
template <int Count>
struct Factors {
  double values[Count], binades[Count];

  void set(int n, float x, Factor factor) {
    const float least = factor == kFloat16 ? 0x1p-14f : 0x1p-126f;
    const float binade = float_of(bits_of(x) & 0x7f800000);
    values[n] = x, binades[n] = x == 0 ? 0 : binade > least ? binade : least;
  }
};

// Fused sums of one row and some columns, as measured in arXiv:2511.10909 and arXiv:2512.07004.
// Products are exact and not normalised. They and the sum so far are cut towards zero `bits` places
// below the greatest exponent among them, and their exact sum is cut to float32.
void add_fused(float (&d)[kWidth], const Factors<64>& a, const Factors<kWidth>* b, int first,
               int count, int bits) {
  Factors<kWidth> start;
  for (int j = 0; j < kWidth; ++j) start.set(j, d[j], kTF32);
  double plain[kWidth], top[kWidth], scale[kWidth], units[kWidth];
  for (int j = 0; j < kWidth; ++j) plain[j] = start.values[j], top[j] = start.binades[j];
  for (int k = first; k < first + count; ++k) {
#pragma omp simd
    for (int j = 0; j < kWidth; ++j) {
      const double own = a.binades[k] * b[k].binades[j];
      plain[j] += a.values[k] * b[k].values[j], top[j] = own > top[j] ? own : top[j];
    }
  }
#pragma omp simd
  for (int j = 0; j < kWidth; ++j) {
    scale[j] = (1 << bits) / top[j], units[j] = 0.0 + trunc(start.values[j] * scale[j]);
  }
  for (int k = first; k < first + count; ++k) {
#pragma omp simd
    for (int j = 0; j < kWidth; ++j) units[j] += trunc(a.values[k] * b[k].values[j] * scale[j]);
  }
#pragma omp simd
  for (int j = 0; j < kWidth; ++j) {
    const double exact = top[j] == 0 || !isfinite(plain[j]) ? plain[j] : units[j] / scale[j];
    const float nearest = exact;
    d[j] = float_of(bits_of(nearest) - (fabs(double(nearest)) > fabs(exact)));
  }
}

// Adds so many features to a block of 16 by 8 sums, which start at `sums(lane)`. Hopper sums all
// the products of a step at once. Older cards take them in two halves, and keep one bit less.
template <class F>
void add_block(F sums, const Factors<64> (&a)[16], const Factors<kWidth>* b, int features, int step,
               bool hopper) {
  const int count = hopper ? step : step / 2;
  for (int i = 0; i < 16; ++i) {
    auto sum = [&](int j) -> float& { return sums(i % 8 * 4 + j / 2)[i / 8 * 2 + j % 2]; };
    float d[kWidth];
    for (int j = 0; j < kWidth; ++j) d[j] = sum(j);
    for (int k = 0; k < features; k += count) add_fused(d, a[i], b, k, count, 24 + hopper);
    for (int j = 0; j < kWidth; ++j) sum(j) = d[j];
  }
}

template <Factor Type, bool Hopper>
void combine_warp(void** payloads) {
  // The features of a register.
  constexpr int kEach = Type == kTF32 ? 1 : 2, kStep = 8 * kEach;
  const auto lanes = reinterpret_cast<Fragments**>(payloads);
  auto value = [](const void* registers, int n, int k) {
    const unsigned word = static_cast<const unsigned*>(registers)[n];
    return Type == kTF32 ? float_of(word & 0xffffe000) : value_of(Type, word >> k % 2 * 16);
  };
  Factors<64> a[16];
  Factors<kWidth> b[kStep];
  for (int k = 0; k < kStep; ++k) {
    const int lane = k / kEach % 4, half = k / kEach / 4;
    for (int i = 0; i < 16; ++i)
      a[i].set(k, value(lanes[i % 8 * 4 + lane]->a, i / 8 + 2 * half, k), Type);
    for (int j = 0; j < kWidth; ++j) b[k].set(j, value(lanes[4 * j + lane]->b, half, k), Type);
  }
  add_block([&](int lane) { return static_cast<float*>(lanes[lane]->d); }, a, b, kStep, kStep,
            Hopper);
}

void combine_doubles(void** payloads) {
  const auto lanes = reinterpret_cast<Fragments**>(payloads);
  auto value = [](const void* registers, int n) {
    return static_cast<const double*>(registers)[n];
  };
  double b[8][kWidth];
  for (int n = 0; n < 64; ++n) b[n / 8][n % 8] = value(lanes[n % 8 * 4 + n / 8 % 4]->b, n / 32);
  for (int i = 0; i < 16; ++i) {
    Fragments** const quad = lanes + i % 8 * 4;
    auto sum = [&](int j) -> double& {
      return static_cast<double*>(quad[j / 2]->d)[i / 8 * 2 + j % 2];
    };
    double d[kWidth];
    for (int j = 0; j < kWidth; ++j) d[j] = sum(j);
    for (int k = 0; k < 8; ++k) {
      const double a = value(quad[k % 4]->a, i / 8 + k / 4 * 2);
#pragma omp simd
      for (int j = 0; j < kWidth; ++j) d[j] = fma(a, b[k][j], d[j]);
    }
    for (int j = 0; j < kWidth; ++j) sum(j) = d[j];
  }
}

float value_in(const Points& points, Factor factor, int point, int k) {
  const int offset = points.across ? point / 64 * 8192 + k * 128 + point % 64 * 2
                                   : point * points.line_bytes + 2 * k;
  const size_t address = size_t(points.first) + offset;
  const size_t swizzled = address ^ (address >> 3 & points.line_bytes - 16);
  return value_of(factor, *reinterpret_cast<const unsigned short*>(swizzled));
}

void combine_group(void** payloads) {
  const auto lanes = reinterpret_cast<GroupProduct**>(payloads);
  const GroupProduct& p = *lanes[0];
  Factors<64> a[16];
  Factors<kWidth> b[64];
  for (int i = 0; i < 16; ++i) {
    for (int k = 0; k < p.features; ++k)
      a[i].set(k, value_in(p.a, p.factor, p.row + i, k), p.factor);
  }
  for (int first = 0; first < p.columns; first += kWidth) {
    for (int k = 0; k < p.features; ++k) {
      for (int j = 0; j < kWidth; ++j) b[k].set(j, value_in(p.b, p.factor, first + j, k), p.factor);
    }
    add_block([&](int lane) { return lanes[lane]->d + first / 2; }, a, b, p.features, 16, true);
  }
}

}  // namespace

void multiply_warp(Fragments own, Factor factor, bool hopper) {
  static constexpr Collective kAll[3][2] = {
      {combine_warp<kFloat16, false>, combine_warp<kFloat16, true>},
      {combine_warp<kBFloat16, false>, combine_warp<kBFloat16, true>},
      {combine_warp<kTF32, false>, combine_warp<kTF32, true>},
  };
  collective(~0u, &own, kAll[factor][hopper]);
}

void multiply_doubles(Fragments own) { collective(~0u, &own, combine_doubles); }

void multiply_group(GroupProduct own) {
  own.row += place.warp % 4 * 16;
  collective(~0u, &own, combine_group);
}

}  // namespace emulator
