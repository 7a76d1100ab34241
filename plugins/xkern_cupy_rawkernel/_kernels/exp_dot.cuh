// What the kernels of exp_dot share: their arguments, writing results, and the exact sum.
//
// Each of the three sides is an exponent and a weight: left (A, U) is rows by depth, right (B, V)
// is columns by depth, and outer (C, W) is rows by columns, as the result is.
#pragma once

#include "patches.cuh"

struct Layouts {
  i64 groups, rows, columns, depth;
  SideLayout left, right, outer;
  Strided result;
  i64 sign, log, zero_masks;
};

struct Problem {
  Side left, right, outer;
  void* out;
  const Layouts& is;
};

#define EXP_DOT_OPERANDS                                                                    \
  const void *a, const void *b, const void *c, const void *u, const void *v, const void *w, \
      void *out
#define EXP_DOT_PROBLEM(is) \
  Problem { {a, u, is.left}, {b, v, is.right}, {c, w, is.outer}, out, is }

// A result from the sum over the depth and the outer side. NaN means that it is not yet known.
template <class W>
DEVICE W finish(const Layouts& is, Scaled<W> sum, W exponent, W weight) {
  const W nothing = is.log ? -infinity<W>() : 0;
  if (exponent == -infinity<W>() || weight == 0) return nothing;
  if (sum.power < kZeroBand) {
    // Every term has a zero in it. Unless all zeros are masks, one may have met a NaN or infinity.
    const bool plain = is_finite(sum.mantissa) && is_finite(exponent) && is_finite(weight);
    return is.zero_masks || plain ? nothing : not_a_number<W>();
  }
  auto [mantissa, power] = split_number(sum.mantissa);
  power += sum.power;
  if (is.log) {
    if (sum.power < -2 * kHighPower<W>) return not_a_number<W>();
    return fma(W(power), W(kLn2), log(mantissa)) + exponent;
  }
  const Scaled<W> outer = weighted(split_exp(exponent), is.sign < 0 ? -weight : weight);
  const W value = ldexp(sum.mantissa == 0 ? 0 : mantissa * outer.mantissa, power + outer.power);
  // A result that is wider than the working type may hold what has overflowed here.
  const bool known = is_finite(outer.mantissa) && (is_finite(value) || is.result.dtype != kF64);
  return known ? value : not_a_number<W>();
}

// Writes a patch of results, and returns bit `r * N + n` set for each that is not yet known.
template <class W, int R, int N>
DEVICE u32 finish_patch(const Problem& p, const Patch& at, const Scaled<W> (&sums)[R][N]) {
  W x[R][N], weight[R][N];
  load_patch(x, p.outer.exponent, p.outer.layout.exponent, at, W(0));
  load_patch(weight, p.outer.weight, p.outer.layout.weight, at, W(1));
  const W sign = p.outer.layout.sign < 0 ? -1 : 1;
  u32 unknown = 0;
  for_each<R, N>([&](int r, int n) {
    x[r][n] = finish(p.is, sums[r][n], sign * x[r][n], weight[r][n]);
    if (x[r][n] != x[r][n] && at.holds(r, n)) unknown |= 1u << (r * N + n);
  });
  const Strided& s = p.is.result;
  if (N == 4 && s.dtype == kCode<W> && s.packed && at.holds(R - 1, N - 1)) {
    W* out = static_cast<W*>(p.out) + at.column;
    for_each<R, 1>([&](int r, int) { store_vector(out + at.row_offset(s, r), x[r]); });
  } else {
    for_each<R, N>([&](int r, int n) {
      if (at.holds(r, n)) store_any(p.out, s.dtype, at.offset(s, r, n), x[r][n]);
    });
  }
  return unknown;
}

struct Element {
  double exponent, weight;

  DEVICE Element(const Side& side, i64 group, i64 row, i64 column) {
    auto read = [&](const void* data, const Strided& s) {
      const i64 index = group * s.group + row * s.row + column * s.column;
      if (s.dtype == kF32) return double(static_cast<const float*>(data)[index]);
      return load_any<double>(data, s.dtype, index);
    };
    exponent = side.exponent ? side.layout.sign * read(side.exponent, side.layout.exponent) : 0;
    weight = side.weight ? read(side.weight, side.layout.weight) : 1;
  }

  DEVICE bool is_mask(bool zero_masks) const {
    return exponent == -infinity<double>() || (zero_masks && weight == 0);
  }

  DEVICE bool is_usual() const { return is_finite(weight); }

  // That of the weight: 1, -1, 0 or NaN.
  DEVICE double sign() const { return weight > 0 ? 1 : weight < 0 ? -1 : weight; }
};

// One result, term by term in float64, for any values at all. A whole warp calls it.
DEVICE double exact_result(const Problem& p, i64 group, i64 row, i64 column) {
  const double inf = infinity<double>();
  const Element outer(p.outer, group, row, column);
  // The log form finds its largest exponent in a first pass.
  double peak = p.is.log ? -inf : 0, non_finite = 0;
  ScaledSum<double> sum;
#pragma unroll 1
  for (int pass = !p.is.log; pass < 2; ++pass) {
    for (i64 start = 0; start < p.is.depth; start += kWarp) {
      if (__any_sync(kAllLanes, non_finite != non_finite)) return not_a_number<double>();
      const i64 k = start + threadIdx.x % kWarp;
      if (k >= p.is.depth) continue;
      const Element left(p.left, group, row, k), right(p.right, group, column, k);
      const bool zero_masks = p.is.zero_masks;
      if (left.is_mask(zero_masks) || right.is_mask(zero_masks) || outer.is_mask(true)) continue;
      const double exponent = left.exponent + right.exponent + outer.exponent;
      Scaled<double> term = weighted({1.0, 0}, left.weight);
      term = weighted(weighted(term, right.weight), outer.weight);
      if (!(exponent < inf) || !left.is_usual() || !right.is_usual() || !outer.is_usual()) {
        const double sign = left.sign() * right.sign() * outer.sign();
        non_finite += (exponent == exponent ? inf : exponent) * sign;
      } else if (pass == 0) {
        peak = max(peak, exponent);
      } else if (exponent > -inf) {
        const Scaled<double> scale = split_exp(min(exponent - peak, 1e6));
        sum.add_one({term.mantissa * scale.mantissa, term.power + scale.power});
      }
    }
    peak = warp_max(peak);
  }
  non_finite = warp_sum(non_finite);
  const Scaled<double> total = warp_total(sum.value());
  const double value = non_finite != 0 ? non_finite : ldexp(total.mantissa, total.power);
  if (p.is.log) return non_finite != 0 ? non_finite : peak + log(value);
  return p.is.sign * value;
}

// Computes exactly the results that `finish_patch` left unknown. A whole warp calls it.
template <int N>
DEVICE void settle(const Problem& p, const Patch& at, u32 unknown) {
  while (const u32 waiting = __ballot_sync(kAllLanes, unknown)) {
    const int owner = __ffs(waiting) - 1, bit = max(__ffs(unknown) - 1, 0);
    const double value = exact_result(p, __shfl_sync(kAllLanes, at.group, owner),
                                      __shfl_sync(kAllLanes, at.row_at(bit / N), owner),
                                      __shfl_sync(kAllLanes, at.column + bit % N, owner));
    if (threadIdx.x % kWarp == owner) {
      store_any(p.out, p.is.result.dtype, at.offset(p.is.result, bit / N, bit % N), value);
      unknown &= unknown - 1;
    }
  }
}
