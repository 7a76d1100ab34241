// Reads small patches of strided matrices of any dtype, and shares rows among a block's threads.
#pragma once

#include "scaled.cuh"

#ifndef BLOCK_THREADS
#define BLOCK_THREADS 256
#endif
constexpr int kThreads = BLOCK_THREADS;

// Strides in elements. `packed` says that every aligned run of four columns is one aligned vector.
struct Strided {
  DType dtype;
  i64 group, row, column, packed;
};

struct SideLayout {
  Strided exponent, weight;
  i64 sign;
};

// An omitted operand has a null pointer.
struct Side {
  const void *exponent, *weight;
  const SideLayout& layout;
};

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

template <class T, int R, int N>
DEVICE void load_bits(T (&x)[R][N], const T* p, const Strided& s, const Patch& at) {
  if (at.column + N > at.columns) {
    for_each<R, N>([&](int r, int n) { x[r][n] = p[at.offset(s, r, n)]; });
  } else if (N % 4 == 0 && s.packed) {
    for_each<R, 1>([&](int r, int) { load_vector(x[r], p + at.row_offset(s, r) + at.column); });
  } else {
    for_each<R, 1>([&](int r, int) {
      const T* element = p + at.offset(s, r, 0);
      for_each<1, N>([&](int, int n) { x[r][n] = *element, element += s.column; });
    });
  }
}

// The branches are outside the loops, so that all of a patch's loads are in flight together.
template <class W, int R, int N>
DEVICE void load_patch(W (&x)[R][N], const void* data, const Strided& s, const Patch& at, W fill) {
  if (!data) {
    for_each<R, N>([&](int r, int n) { x[r][n] = fill; });
  } else if (s.dtype == kCode<W>) {
    load_bits(x, static_cast<const W*>(data), s, at);
  } else if (kSame<W, float> && (s.dtype == kF16 || s.dtype == kBF16)) {
    u16 bits[R][N];
    load_bits(bits, static_cast<const u16*>(data), s, at);
    if (s.dtype == kF16) {
      for_each<R, N>([&](int r, int n) { x[r][n] = convert<W>(Half{bits[r][n]}); });
    } else {
      for_each<R, N>([&](int r, int n) { x[r][n] = convert<W>(BFloat16{bits[r][n]}); });
    }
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
// has packed operands of the working type, with whole vectors to a row. A kBare one is
// also just an exponent.
enum Access { kAny, kPacked, kBare };

// A patch of one side, from its loads to its factors `weight * exp(sign * exponent)`.
template <class W, int R, int N, Access Known>
struct Factors {
  W exponent[R][N], weight[R][N];
  Scaled<W> at[R][N];

  // Only the first `columns` are real. The others become zeros.
  DEVICE void split(const Side& side, i64 columns) {
    const W sign = side.layout.sign < 0 ? -1 : 1;
    bool moderate = true;
    for_each<R, N>([&](int r, int n) { moderate &= fabs(exponent[r][n]) <= kHighExponent<W>; });
    if (moderate) {
      for_each<R, N>([&](int r, int n) { at[r][n] = split_moderate_exp(exponent[r][n], sign); });
    } else {
      for_each<R, N>([&](int r, int n) { at[r][n] = split_exp(sign * exponent[r][n]); });
    }
    if (Known != kBare && side.weight) {
      for_each<R, N>([&](int r, int n) { at[r][n] = weighted(at[r][n], weight[r][n]); });
    }
    if (columns < N) {
      for_each<R, N>([&](int r, int n) {
        if (Known != kAny || n >= columns) at[r][n] = {0, kZeroPower};
      });
    }
  }
};

// Loads patches of the same rows of a side at ever later columns, `step` apart.
template <class W, int R, int N, Access Known>
struct Reader {
  const Side& side;
  Patch at;
  const W *exponents[R], *weights[R];

  DEVICE Reader(const Side& side, const Patch& first) : side(side), at(first) {
    const i64 column = min(at.column, at.columns - N);
    for_each<R, 1>([&](int r, int) {
      auto start = [&](const void* data, const Strided& s) {
        return static_cast<const W*>(data) + at.row_offset(s, r) + column;
      };
      exponents[r] = start(side.exponent, side.layout.exponent);
      weights[r] = start(side.weight, side.layout.weight);
    });
  }

  // Only the first patch may lie wholly beyond the edge.
  DEVICE void next(Factors<W, R, N, Known>& x, i64 step = 0) {
    auto read = [&](W(&to)[R][N], const void* data, const Strided& s, const W*(&rows)[R]) {
      if constexpr (Known == kAny) {
        load_patch(to, data, s, at, W(0));
      } else {
        for_each<R, 1>([&](int r, int) { load_vector(to[r], rows[r]), rows[r] += step; });
      }
    };
    if (Known == kBare || side.exponent) {
      read(x.exponent, side.exponent, side.layout.exponent, exponents);
    } else {
      for_each<R, N>([&](int r, int n) { x.exponent[r][n] = 0; });
    }
    if (Known != kBare && side.weight) read(x.weight, side.weight, side.layout.weight, weights);
    at.column += step;
  }
};

template <class T>
DEVICE T shuffle_xor(T x, int step) {
  return __shfl_xor_sync(kAllLanes, x, step);
}

// How a block's threads share rows and the depth: `lanes` threads sum one row together, and
// `inner` neighbouring threads take neighbouring rows. Both are powers of two.
struct Teams {
  i64 inner, lanes;

  static DEVICE int over(int x, i64 power_of_two) { return x >> (__ffs(int(power_of_two)) - 1); }
  DEVICE int count() const { return over(kThreads, lanes); }
  DEVICE int lane() const { return over(threadIdx.x, inner) & int(lanes - 1); }
  DEVICE int team() const {
    return over(threadIdx.x, inner * lanes) * int(inner) + (threadIdx.x & int(inner - 1));
  }

  // A vote of, and a barrier among, at least the thread's team. The whole block calls it.
  DEVICE bool any(bool vote) const {
    if (inner * lanes > kWarp) return __syncthreads_or(vote);
    __syncwarp();
    return __any_sync(kAllLanes, vote);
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

  template <class W, int R>
  DEVICE void add_up(Scaled<W> (&x)[R]) const {
    int powers[R];
    W sums[R];
    for_each<R, 1>([&](int r, int) { powers[r] = x[r].power; });
    reduce(powers, [](int a, int b) { return max(a, b); });
    for_each<R, 1>(
        [&](int r, int) { sums[r] = x[r].mantissa * power_of_two<W>(x[r].power - powers[r]); });
    reduce(sums, [](W a, W b) { return a + b; });
    for_each<R, 1>([&](int r, int) { x[r] = {sums[r], powers[r]}; });
  }
};
