// What the pair kernels are told, and which part of it one block works on.
#pragma once

#include "common.cuh"

enum Slot { kX, kY, kSigma, kGamma, kBeta, kC, kD, kV, kG, kW, kResult, kRowResult, kSlots };

// The addresses of a call, and the first batch, row and column of the window that a launch covers.
struct Window {
  void* arrays[kSlots];
  u8* scratch;
  i64 by_value;  // Whether sigma, gamma and beta are the bits of a float64, and no addresses.
  i64 batch, row, column;
};

struct Strides {
  DType dtype;
  i64 batch, row, inner;
};

// Where the partial sums of a result lie in scratch. If `parts` is negative, there are none.
// If `blocked`, they come in blocks of 8 rows and 16 columns, which a warp moves in one access.
struct Partials {
  i64 parts, carry, pitch, blocked;
};

// Where the prepared copies of one cloud lie in scratch.
struct Packed {
  i64 points, factors, plain, norms, scales;
};

// How the survey cuts the features, and where in scratch its slices leave their sums.
struct Survey {
  i64 slices, features, sums;
};

// The fields are described in `_pair_problem.py`.
struct Problem {
  Strides strides[kSlots];
  i64 batches, rows, columns, features, vectors, symmetric;
  i64 window_batches, window_rows, window_columns;
  i64 segment_length, segments, band, passes, pass_width, passes_add;
  Partials partials[2];
  i64 padded_features, resident, verdicts, centres, weights;
  Survey survey;
  Packed packed[2];
  i64 packed_columns, packed_vectors;
};

// One matrix of a batch, of any dtype.
struct Array {
  void* data;
  DType dtype;
  i64 origin, row, inner;

  DEVICE i64 index(i64 i, i64 k) const { return origin + i * row + k * inner; }

  template <class T>
  DEVICE T get(i64 i, i64 k = 0) const {
    return load_any<T>(data, dtype, index(i, k));
  }

  template <class T>
  DEVICE void set(i64 i, i64 k, T x) const {
    store_any(data, dtype, index(i, k), x);
  }
};

DEVICE Array array_of(const Window& w, const Problem& p, Slot slot, i64 batch) {
  const Strides& s = p.strides[slot];
  return {w.arrays[slot], s.dtype, batch * s.batch, s.row, s.inner};
}

// Gamma, beta, or the sigma of feature k.
template <class T>
DEVICE T parameter_of(const Window& w, const Problem& p, Slot slot, i64 batch, i64 k) {
  if (w.by_value) return T(__longlong_as_double(i64(w.arrays[slot])));
  return array_of(w, p, slot, batch).get<T>(0, k);
}

template <class T>
DEVICE T* in_scratch(const Window& w, i64 offset) {
  return reinterpret_cast<T*>(w.scratch + offset);
}

// Whether the survey has left a problem to the other sweep: that of differences if this one
// `expands`.
DEVICE bool is_declined(const Window& w, const Problem& p, int local_batch, bool expands = true) {
  return p.verdicts >= 0 && in_scratch<int>(w, p.verdicts)[local_batch] != expands;
}

// Which of a window's batches, segments, blocks of rows and passes a block takes.
struct Place {
  u32 batch, segment, row, pass;
};

// Blocks that run together take `band` segments and as many rows as that leaves, so that both
// clouds are mostly found in the L2 cache.
DEVICE Place place_of(const Problem& p, int block_rows, u32 block) {
  const u32 band = p.band, down = u32(p.window_rows + block_rows - 1) / block_rows;
  const u32 segments = p.segments, per_segment = down * u32(p.passes);
  auto next = [&](u32 count) {
    const u32 digit = block % count;
    block /= count;
    return digit;
  };
  const u32 batch = block / (segments * per_segment);
  block -= batch * segments * per_segment;
  const u32 first = block / (band * per_segment) * band;
  block -= first * per_segment;
  const u32 segment = first + next(min(band, segments - first)), row = next(down);
  return {batch, segment, row, block};
}

// A block's share: `rows` rows from `row`, one segment of columns, and one pass over the vectors.
struct Task {
  const Window& w;
  const Problem& p;
  i64 batch, row, column;
  int local_batch, segment, pass, rows, columns;

  DEVICE Task(const Window& w, const Problem& p, int block_rows, u32 block = blockIdx.x)
      : Task(w, p, block_rows, place_of(p, block_rows, block)) {}

  DEVICE Task(const Window& w, const Problem& p, int block_rows, Place place)
      : w(w), p(p), local_batch(place.batch), segment(place.segment), pass(place.pass) {
    row = w.row + i64(place.row) * block_rows;
    batch = w.batch + local_batch;
    column = w.column + segment * p.segment_length;
    rows = min(min(w.row + p.window_rows, p.rows) - row, i64(block_rows));
    columns = min(min(w.column + p.window_columns, p.columns) - column, p.segment_length);
  }

  // With the place worked out, in a window that begins with the first batch.
  DEVICE Task(const Window& w, const Problem& p, Place place, int row, int column, int rows,
              int columns)
      : w(w),
        p(p),
        batch(place.batch),
        row(row),
        column(column),
        local_batch(place.batch),
        segment(place.segment),
        pass(place.pass),
        rows(rows),
        columns(columns) {}

  DEVICE bool is_empty() const { return batch >= p.batches || rows <= 0 || columns <= 0; }
  DEVICE Array operator[](Slot slot) const { return array_of(w, p, slot, batch); }
  DEVICE i64 first_vector() const { return pass * p.pass_width; }
  DEVICE int vectors() const { return min(p.vectors - first_vector(), p.pass_width); }

  // Whether each row is the column of the same number.
  DEVICE bool is_one_cloud() const {
    const Array x = (*this)[kX], y = (*this)[kY];
    return p.symmetric || (x.data == y.data && x.dtype == y.dtype && x.origin == y.origin &&
                           x.row == y.row && x.inner == y.inner);
  }

  template <class T>
  DEVICE T parameter(Slot slot, i64 k = 0) const {
    return parameter_of<T>(w, p, slot, batch, k);
  }

  // C or D, which is 0 if it is omitted.
  template <class T>
  DEVICE T offset(Slot slot, i64 index) const {
    return w.arrays[slot] ? (*this)[slot].get<T>(index) : T(0);
  }

  // An entry of a panel of K, which is given in the place of W and covers only the window.
  template <class T>
  DEVICE const T* kept(i64 i, i64 j) const {
    const Array panel = array_of(w, p, kW, local_batch);
    return static_cast<const T*>(panel.data) + panel.index(i - w.row, j - w.column);
  }

  // Where this block's sums go: the result itself, or a part that `pair_merge` will add to it.
  template <class T>
  DEVICE Array destination(Slot slot) const {
    const Partials& partials = p.partials[slot - kResult];
    if (partials.parts < 0) return (*this)[slot];
    const i64 part = p.passes_add ? segment * p.passes + pass : segment;
    const i64 first = (part * p.window_batches + local_batch) * p.window_rows - w.row;
    return {w.scratch + partials.parts, kSame<T, float> ? kF32 : kF64, first * partials.pitch,
            partials.pitch, 1};
  }
};

// In place of `await_earlier`, for a kernel so short that finding its task would show.
DEVICE Task await_task(const Window& w, const Problem& p, int block_rows) {
  const Task task(w, p, block_rows);
  await_earlier();
  return task;
}

// The dense matrix in scratch where a task's slice of the features leaves its sums for `pair_join`.
DEVICE Array part_of(const Task& task) {
  const Problem& p = task.p;
  const i64 part = i64(task.local_batch) * p.passes + task.pass;
  return {task.w.scratch, p.strides[kResult].dtype, part * p.rows * p.columns, p.columns, 1};
}

template <class T>
DEVICE T largest() {
  return kSame<T, float> ? T(3.4028234663852886e38) : T(1.7976931348623157e308);
}

// The lesser of the two, unless x is NaN.
template <class T>
DEVICE T at_most(T x, T limit) {
  return x > limit ? limit : x;
}

// 1 / sigma, kept finite so that coincident points stay at distance 0.
template <class T>
DEVICE T weight_of(T sigma) {
  return at_most(T(1) / sigma, largest<T>());
}

// A scaled difference that may be multiplied by the zero weight of a pair too far apart.
template <class T>
DEVICE T clamped(T delta) {
  return max(min(delta, largest<T>()), -largest<T>());
}

// A tile may be added to a `LogSum` under the top of earlier tiles, which is one of the row's
// exponents, so that nothing that matters underflows. Scaling that top must not overflow, and the
// tile's sum must not come from exponents so far above it that their rounding shows.
constexpr float kGreatestKeptTop = 0x1p40f, kGreatestExcess = 0x1p18f;

// log Σ e^x, held as e^top · sum.
template <class T>
struct LogSum {
  T top, sum;

  DEVICE LogSum() : top(-largest<T>()), sum(0) {}

  // `exponent(n)` gives each of N values, and must be cheap. If Binary, they and `top` are in
  // base 2.
  template <int N, bool Binary = false, class F>
  DEVICE void add(F exponent) {
    auto raise = [](T x) { return Binary ? fast_exp2(x) : fast_exp(x); };
    T peak = exponent(0), part = 0;
#pragma unroll
    for (int n = 1; n < N; ++n) peak = max(peak, exponent(n));
    peak = min(max(peak, top), largest<T>());
#pragma unroll
    for (int n = 0; n < N; ++n) part += raise(exponent(n) - peak);
    sum = fma(sum, raise(top - peak), part);
    top = peak;
  }

  DEVICE void merge(LogSum other) {
    const T peak = max(top, other.top);
    sum = sum * fast_exp(top - peak) + other.sum * fast_exp(other.top - peak);
    top = peak;
  }

  // The logarithm for a group of neighbouring lanes. The whole warp must call it.
  template <int Lanes>
  DEVICE T across() const {
    const T peak = warp_max<Lanes>(top);
    return peak + log(warp_sum<Lanes>(sum * fast_exp(top - peak)));
  }
};
