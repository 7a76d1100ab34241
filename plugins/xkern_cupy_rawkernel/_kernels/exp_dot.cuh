// What the kernels of exp_dot share: reading operands, writing results, and the exact sum.
//
// Each of the three sides is an exponent and a weight: left (A, U) is rows by depth, right (B, V)
// is columns by depth, and outer (C, W) is rows by columns, as the result is.
#pragma once

#include "scaled.cuh"

constexpr int kThreads = 256;

// Strides in elements. `packed` says that every aligned run of four columns is one aligned vector.
struct Strided {
  DType dtype;
  i64 group, row, column, packed;
};

struct SideLayout {
  Strided exponent, weight;
  i64 sign;
};

struct Layouts {
  i64 groups, rows, columns, depth;
  SideLayout left, right, outer;
  Strided result;
  i64 sign, log;
};

// An omitted operand has a null pointer.
struct Side {
  const void *exponent, *weight;
  const SideLayout& layout;
};

struct Problem {
  Side left, right, outer;
  void* out;
  const Layouts& is;
};

#define EXP_DOT_OPERANDS \
  const void *a, const void *b, const void *c, const void *u, const void *v, const void *w, void *out
#define EXP_DOT_PROBLEM(is) \
  Problem { {a, u, is.left}, {b, v, is.right}, {c, w, is.outer}, out, is }

// Rows `row + r * step` and columns `column + n` of a matrix with `rows` rows and `columns`
// columns. Places beyond an edge read the last row or column, and are not written.
struct Patch {
  i64 group, row, step, rows, column, columns;

  DEVICE i64 row_at(int r) const { return row + r * step; }
  DEVICE bool holds(int r, int n) const { return row_at(r) < rows && column + n < columns; }
  DEVICE i64 row_offset(const Strided& s, int r) const {
    return group * s.group + min(row_at(r), rows - 1) * s.row;
  }
  DEVICE i64 offset(const Strided& s, int r, int n) const {
    return row_offset(s, r) + min(column + n, columns - 1) * s.column;
  }
};

template <int R, int N, class Body>
DEVICE void for_each(Body body) {
#pragma unroll
  for (int r = 0; r < R; ++r) {
#pragma unroll
    for (int n = 0; n < N; ++n) body(r, n);
  }
}

template <class W>
constexpr DType kCode = kSame<W, float> ? kF32 : kF64;

// The branches are outside the loops, so that all of a patch's loads are in flight together.
template <class W, int R, int N>
DEVICE void load_patch(W (&x)[R][N], const void* data, const Strided& s, const Patch& at, W fill) {
  if (!data) {
    for_each<R, N>([&](int r, int n) { x[r][n] = fill; });
  } else if (s.dtype == kCode<W>) {
    const W* p = static_cast<const W*>(data);
    if (N == 4 && s.packed && at.column + N <= at.columns) {
      for_each<R, 1>([&](int r, int) { load_vector(x[r], p + at.row_offset(s, r) + at.column); });
    } else {
      for_each<R, N>([&](int r, int n) { x[r][n] = p[at.offset(s, r, n)]; });
    }
  } else if (kSame<W, float> && (s.dtype == kF16 || s.dtype == kBF16)) {
    for_each<R, N>([&](int r, int n) {
      const u16 bits = static_cast<const u16*>(data)[at.offset(s, r, n)];
      x[r][n] = s.dtype == kF16 ? convert<W>(Half{bits}) : convert<W>(BFloat16{bits});
    });
  } else {
    W slow[R * N];
#pragma unroll 1
    for (int e = 0; e < R * N; ++e) {
      slow[e] = load_uncommon<W>(data, s.dtype, at.offset(s, e / N, e % N));
    }
    for_each<R, N>([&](int r, int n) { x[r][n] = slow[r * N + n]; });
  }
}

// What is known of a side when its kernel is compiled, which saves many registers. A kPacked one
// has packed operands of the working type, with whole vectors to a row. kBare has no weight either.
enum Access { kAny, kPacked, kBare };

// A patch of one side, from its loads to its factors `weight * exp(sign * exponent)`.
template <class W, int R, int N, Access Known>
struct Factors {
  W exponent[R][N], weight[R][N];
  Scaled<W> at[R][N];

  static DEVICE void read(W (&x)[R][N], const void* data, const Strided& s, const Patch& patch) {
    if constexpr (Known != kAny) {
      const W* p = static_cast<const W*>(data) + min(patch.column, patch.columns - N);
      for_each<R, 1>([&](int r, int) { load_vector(x[r], p + patch.row_offset(s, r)); });
    } else {
      load_patch(x, data, s, patch, W(0));
    }
  }

  DEVICE void load(const Side& side, const Patch& patch) {
    for_each<R, N>([&](int r, int n) { exponent[r][n] = 0; });
    if (side.exponent) read(exponent, side.exponent, side.layout.exponent, patch);
    if (Known != kBare && side.weight) read(weight, side.weight, side.layout.weight, patch);
  }

  // Columns beyond the edge become zeros.
  DEVICE void split(const Side& side, const Patch& patch) {
    const W sign = side.layout.sign < 0 ? -1 : 1;
    bool moderate = kSame<W, float>;
    for_each<R, N>([&](int r, int n) { moderate &= fabs(exponent[r][n]) <= kHighExponent<W>; });
    if (moderate) {
      for_each<R, N>([&](int r, int n) { at[r][n] = split_moderate_exp(exponent[r][n], sign); });
    } else {
      for_each<R, N>([&](int r, int n) { at[r][n] = split_exp(sign * exponent[r][n]); });
    }
    if (Known != kBare && side.weight) {
      for_each<R, N>([&](int r, int n) { at[r][n] = weighted(at[r][n], weight[r][n]); });
    }
    if (patch.column + N > patch.columns) {
      for_each<R, N>([&](int r, int n) {
        if (Known != kAny || patch.column + n >= patch.columns) at[r][n] = {0, kZeroPower};
      });
    }
  }
};

// How a block's threads share rows and the depth: `lanes` threads sum one row together, and
// `inner` neighbouring threads take neighbouring rows. Both are powers of two.
struct Teams {
  i64 inner, lanes;

  DEVICE int count() const { return kThreads / int(lanes); }
  DEVICE int lane() const { return threadIdx.x / int(inner) & int(lanes - 1); }
  DEVICE int team() const {
    return threadIdx.x / int(inner * lanes) * int(inner) + (threadIdx.x & int(inner - 1));
  }

  // Combines each team's values in a fixed tree. The whole block calls it.
  template <class T, int R, class Op>
  DEVICE void reduce(T (&x)[R], Op op) const {
    __shared__ T exchange[R][kThreads];
    for (int step = int(inner * lanes) / 2; step >= inner; step /= 2) {
      if (step < kWarp) {
        for_each<R, 1>([&](int r, int) { x[r] = op(x[r], shuffle_xor(x[r], step)); });
        continue;
      }
      __syncthreads();  // The last step has been read.
      for_each<R, 1>([&](int r, int) { exchange[r][threadIdx.x] = x[r]; });
      __syncthreads();  // This one has been written.
      for_each<R, 1>([&](int r, int) { x[r] = op(x[r], exchange[r][threadIdx.x ^ step]); });
    }
  }
};

// A result from the sum over the depth and the outer side. NaN means that it is not yet known.
template <class W>
DEVICE W finish(const Layouts& is, Scaled<W> sum, W exponent, W weight) {
  if (exponent == -infinity<W>() || weight == 0 || sum.power < kZeroBand) {
    return is.log ? -infinity<W>() : 0;
  }
  int power;
  W mantissa = frexp(sum.mantissa, &power);
  power += sum.power;
  if (is.log) {
    if (sum.power < -2 * kHighPower<W>) return not_a_number<W>();
    return fma(W(power), W(kLn2), log(mantissa)) + exponent;
  }
  const Scaled<W> outer = weighted(split_exp(exponent), is.sign < 0 ? -weight : weight);
  mantissa *= outer.mantissa;
  return is_finite(mantissa) ? ldexp(mantissa, power + outer.power) : not_a_number<W>();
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

  DEVICE bool is_zero() const { return exponent == -infinity<double>() || weight == 0; }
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
      if (left.is_zero() || right.is_zero() || outer.is_zero()) continue;
      const double exponent = left.exponent + right.exponent + outer.exponent;
      Scaled<double> term = weighted({1.0, 0}, left.weight);
      term = weighted(weighted(term, right.weight), outer.weight);
      if (!(exponent < inf) || !is_finite(term.mantissa)) {
        non_finite += (exponent == exponent ? inf : exponent) * term.mantissa;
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
