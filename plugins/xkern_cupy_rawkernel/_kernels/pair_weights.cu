// Turns a matrix of s into the weights w of a moment, and sums them. Memory bounds it.
//
// A block takes a row of two patches. A thread has four rows, and a column in each patch.
#include "pair_kept_weights.cuh"
#include "pair_profiles.cuh"

constexpr int kPatches = 2;

// Only `s` and `terms` are always present.
template <class T, class E>
struct Places {
  const T* s;
  const E* w;
  const E* w_back;  // The weights of the same pairs in the other order, which are added.
  const void *c, *d, *v, *g;
  const double* norms;
  T* near;  // In the patches that have a near pair, the weights of those. It may be `s`.
  double *far, *values;
  double *terms, *row_sums, *column_sums;  // A point has one for each block that it is in.
  u8* flags;
};

struct Pairs {
  Strides c, d, v, g, w, s;
  i64 rows, columns, vectors;
  i64 near_pitch, pitch;
  i64 points, first_column;  // Among a problem's norms.
};

// Whether the weight of a pair may multiply its centred points, given their squared norms together.
// Float64 products have digits to spare for float32.
template <class P>
DEVICE bool is_far(typename P::T s, double both) {
  return both <= (kSame<typename P::T, float> ? 0x1p22 : 1) * (2 * double(s) + P::kSlack);
}

// A thread's pairs.
struct Share {
  const Pairs& p;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp, batch = blockIdx.z;
  const int row = blockIdx.y * kPatch + warp * kWarpRows;
  const int column = blockIdx.x * kPatches * kPatch + lane;
  const int rows = p.rows - row, columns = p.columns - column;

  DEVICE bool has(int r, int n) const { return r < rows && n * kPatch < columns; }
  DEVICE i64 line(int r) const { return batch * p.rows + row + r; }

  template <class F>
  static DEVICE void each(F f) {
#pragma unroll
    for (int e = 0; e < kWarpRows * kPatches; ++e) f(e / kPatches, e % kPatches);
  }

  // Adds a matrix's entries, given the steps along its rows and columns.
  template <class T, class E>
  DEVICE void add(T (&to)[kWarpRows][kPatches], const E* matrix, i64 down, i64 across) const {
    const E* const own = matrix + row * down + column * across;
    E found[kWarpRows][kPatches] = {};
    each([&](int r, int n) {
      if (has(r, n)) found[r][n] = own[r * down + n * kPatch * across];
    });
    each([&](int r, int n) { to[r][n] += convert<T>(found[r][n]); });
  }

  // It calls `value` for all pairs, and stores those in the patches that have a bit.
  template <class T, class F>
  DEVICE void store(T* matrix, int pitch, F value, u32 patches = ~0u) const {
    T* const own = matrix + line(0) * pitch + column;
    each([&](int r, int n) {
      const T found = value(r, n);
      if (has(r, n) && patches >> n & 1) own[r * pitch + n * kPatch] = found;
    });
  }

  DEVICE void store_rows(double* to, const double (&sums)[kWarpRows]) const {
#pragma unroll
    for (int r = 0; r < kWarpRows; ++r) {
      const double sum = warp_sum(sums[r]);
      if (lane == 0 && r < rows) to[line(r) * gridDim.x + blockIdx.x] = sum;
    }
  }
};

// A value for each of a thread's rows from one array, and for each of its columns from another.
template <class T>
struct Margins {
  T of_row[kWarpRows], of_column[kPatches];

  DEVICE Margins(const Share& own, const void* left, const Strides& l, const void* right,
                 const Strides& r, int t = 0) {
    auto get = [&](const void* data, const Strides& strides, int point, int count) {
      const i64 at = index_in(strides, own.batch, min(point, count - 1), t);
      return data ? load_any<T>(data, strides.dtype, at) : T(0);
    };
#pragma unroll
    for (int n = 0; n < kWarpRows; ++n) of_row[n] = get(left, l, own.row + n, own.p.rows);
#pragma unroll
    for (int n = 0; n < kPatches; ++n) {
      of_column[n] = get(right, r, own.column + n * kPatch, own.p.columns);
    }
  }
};

// Leaves the weights of far pairs in `far`, with their sums, and those of near pairs in `near`.
template <class P, class T, class E>
DEVICE void separate(const Places<T, E>& at, const Share& own, const T (&s)[kWarpRows][kPatches],
                     const T (&w)[kWarpRows][kPatches]) {
  __shared__ double parts[kPatchWarps][kPatches * kPatch];
  __shared__ u32 partial[kPatchWarps];
  const Pairs& p = own.p;
  const Strides strides{kF64, p.points, 1, 0};
  const Margins<double> norms(own, at.norms, strides, at.norms + p.first_column, strides);
  u32 near = 0, patches = 0;
  double across[kWarpRows] = {}, down[kPatches] = {};
  own.store(at.far, p.pitch, [&](int r, int n) {
    const double both = norms.of_row[r] + norms.of_column[n];
    const bool far = (is_far<P>(s[r][n], both) && is_finite(w[r][n])) || w[r][n] == 0;
    const double kept = far ? w[r][n] : 0;
    across[r] += kept, down[n] += kept;
    near |= u32(!far) << (r * kPatches + n), patches |= u32(!far) << n;
    return kept;
  });
  own.store_rows(at.row_sums, across);
#pragma unroll
  for (int n = 0; n < kPatches; ++n) parts[own.warp][n * kPatch + own.lane] = down[n];
  patches = block_reduce(patches, [](u32 a, u32 b) { return a | b; }, partial);
  if (patches) {
    auto if_near = [&](int r, int n) { return near >> (r * kPatches + n) & 1 ? w[r][n] : 0; };
    own.store(at.near, p.near_pitch, if_near, patches);
  }
  // Each of the first warps finishes a patch.
  const int j = own.column + own.warp * kPatch;
  if (own.warp >= kPatches || j >= p.columns) return;
  double sum = 0;
#pragma unroll
  for (const auto& part : parts) sum += part[threadIdx.x];
  at.column_sums[(own.batch * p.columns + j) * gridDim.y + blockIdx.y] = sum;
  const i64 patch = (i64(own.batch) * gridDim.y + blockIdx.y) * gridDim.x * kPatches + j / kPatch;
  if (own.lane == 0) at.flags[patch] = patches >> own.warp & 1;
}

template <class P, class E>
__global__ void __launch_bounds__(kPatchThreads, sizeof(typename P::T) == 4 ? 4 : 3)
    pair_weights(const __grid_constant__ Places<typename P::T, E> at,
                 const __grid_constant__ Pairs p) {
  using T = typename P::T;
  const Share own{p};
  T s[kWarpRows][kPatches] = {}, w[kWarpRows][kPatches] = {};
  own.add(s, at.s + own.batch * p.s.batch, p.s.row, 1);
  if (at.w) {
    own.add(w, at.w + own.batch * p.w.batch, p.w.row, p.w.inner);
    if (at.w_back) own.add(w, at.w_back + own.batch * p.w.batch, p.w.inner, p.w.row);
  } else {
#pragma unroll 1
    for (int t = 0; t < p.vectors; ++t) {
      const Margins<T> two(own, at.g, p.g, at.v, p.v, t);
      Share::each([&](int r, int n) { w[r][n] = fma(two.of_row[r], two.of_column[n], w[r][n]); });
    }
  }

  const P profile;
  const Margins<T> offsets(own, P::kOffsets ? at.d : nullptr, p.d, P::kOffsets ? at.c : nullptr,
                           p.c);
  double terms[kWarpRows] = {};
  auto evaluate = [&](int r, int n) {
    const T offset = (offsets.of_row[r] + offsets.of_column[n]) * P::kOffsetUnit;
    const T slope = P::kSlopeFactor * profile.slope(s[r][n], offset);
    w[r][n] = own.has(r, n) ? w[r][n] * slope : 0;
    terms[r] += w[r][n] * P::row_term(s[r][n]);
    return profile.value(s[r][n], offset);
  };
  own.store(at.values, p.pitch, evaluate, at.values ? ~0u : 0);
  own.store_rows(at.terms, terms);
  if (!at.far) return;
  if constexpr (P::kDot) {
    own.store(at.far, p.pitch, [&](int r, int n) { return w[r][n]; });
  } else {
    separate<P>(at, own, s, w);
  }
}
