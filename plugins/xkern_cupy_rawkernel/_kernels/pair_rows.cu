// Pair sums for few features and few vectors.
//
// A thread keeps Rows points of X and their sums in registers, and the block shares 256 columns at
// a time through shared memory, so that one wide load serves many pairs. With Lanes above 1, that
// many threads divide each tile between them, which suits few rows.
//
// Differences take two instructions for each feature, and are bound by the instruction rate. Where
// all of a tile's points lie near the block's centre, the Gaussian's exponent is expanded instead.
// That takes one, and is bound by the exponential unit.
//
// Sums have three levels, of at most 32 terms each: a run of columns, a tile and the segment.
#include "pair_profiles.cuh"

constexpr int kRowsThreads = 128;
constexpr int kRowsTile = 256;
constexpr int kRun = 32;

// kWithProduct is the first moment of a Gaussian and one vector, with K V in place of R.
enum Form { kSum, kLog, kFirstMoment, kWithProduct, kSecondMoment };

// Differences are scaled one by one, or the scale is deferred to their sum, or there are none.
enum Way { kScaled, kDeferred, kExpanded };

template <class P, Form F, int Features, int Vectors, int Rows, int Lanes>
struct RowSums {
  using T = typename P::T;
  static constexpr bool kMoment = F != kSum && F != kLog;
  static constexpr bool kMayExpand = P::kIsGaussian && F != kSecondMoment && Lanes == 1;
  static constexpr bool kMayKeepTops = F == kLog && kMayExpand && kSame<T, float>;
  // The greatest squared norm that is expanded. With offsets, errors may grow with the diameter.
  static constexpr T kNear = P::kOffsets ? 4096 : 12;
  // A moment sums M and R, or when expanded w ỹ, w ‖ỹ‖² and w.
  static constexpr int kSums = kMoment ? Features + 2 : Vectors;
  // A column's record holds its coordinates, its offset, its entries of V, and its squared norm.
  static constexpr int kFirstVector = Features + (P::kOffsets || kMayExpand);
  static constexpr int kFields = kFirstVector + (F == kLog ? 0 : Vectors) + (kMoment && kMayExpand);
  static constexpr int kPitch = kFields <= 2 ? kFields : (kFields + 3) / 4 * 4;
  static constexpr int kSpan = kRowsTile / Lanes;
  static constexpr int kStride = kRowsThreads / Lanes;

  using Point = T[Features];
  using Record = T[kPitch];
  using Sums = T[Rows][kSums];

  const Task& task;
  const P profile;
  T* const records;
  Point x[Rows], weight, centre;
  T row_offset[Rows], cotangent[Rows][Vectors];
  bool rows_are_near = true, tops_hold = true;
  Sums total = {};
  LogSum<T> log_total[Rows];

  DEVICE RowSums(const Task& task, T* records)
      : task(task),
        profile(task, F != kSecondMoment && !(kMoment && P::kSingular)),
        records(records) {
#pragma unroll
    for (int k = 0; k < Features; ++k) {
      weight[k] = P::kDot ? T(1) : weight_of(task.parameter<T>(kSigma, k));
      // Every warp takes the mean of the same 32 rows.
      const i64 sample = task.row + threadIdx.x % kWarp * task.rows / kWarp;
      if (kMayExpand) centre[k] = warp_sum(task[kX].get<T>(sample, k)) / kWarp;
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const i64 i = task.row + min(own_row(r), task.rows - 1);
#pragma unroll
      for (int k = 0; k < Features; ++k) x[r][k] = task[kX].get<T>(i, k);
      row_offset[r] = P::kOffsets ? task.offset<T>(kD, i) * (F == kLog ? 1 : P::kOffsetUnit) : 0;
#pragma unroll
      for (int t = 0; t < Vectors; ++t) {
        const bool present = kMoment && t < task.vectors();
        cotangent[r][t] = present ? P::kSlopeFactor * task[kG].get<T>(i, t) : 0;
      }
      Point centred;
      if (kMayExpand) rows_are_near &= centre_point(centred, x[r]) <= kNear;
    }
  }

  static DEVICE int own_row(int r) { return threadIdx.x / Lanes + r * kStride; }

  DEVICE void add_tile(i64 first, int count) {
    const bool expanded = stage(first, count);
    const int begin = threadIdx.x % Lanes * kSpan, end = min(begin + kSpan, count);
    // `add_below_tops` needs whole warps.
    if ((kMayKeepTops ? own_row(0) & -kWarp : own_row(0)) >= task.rows) return;
    if (expanded) {
      if constexpr (kMayExpand) add_columns<kExpanded>(begin, end);
    } else if (P::kDot || profile.shared_weight) {
      add_columns<kDeferred>(begin, end);
    } else {
      add_columns<kScaled>(begin, end);
    }
  }

  DEVICE void finish() const {
    const Array out = task.destination<T>(kResult);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const bool writes = own_row(r) < task.rows && threadIdx.x % Lanes == 0;
      const i64 i = task.row + own_row(r);
#pragma unroll
      for (int n = 0; n < kSums - kMoment; ++n) {
        T sum = F == kLog ? log_total[r].template across<Lanes>() + row_offset[r]
                          : warp_sum<Lanes>(total[r][n]);
        if (F == kWithProduct && n < Features) sum *= cotangent[r][0];
        if (kMoment && n == Features) {
          if (writes) task.destination<T>(kRowResult).set(i, 0, sum);
        } else if (writes && (kMoment || n < task.vectors())) {
          out.set(i, n, sum);
        }
      }
    }
  }

 private:
  // The rows as one way of measuring takes them.
  struct Own {
    Point x[Rows];
    T offset[Rows];
  };

  // Returns the squared norm.
  DEVICE T centre_point(Point& centred, const T* point) const {
    T norm = 0;
#pragma unroll
    for (int k = 0; k < Features; ++k) {
      centred[k] = (point[k] - centre[k]) * weight[k];
      norm = fma(centred[k], centred[k], norm);
    }
    return norm;
  }

  // Fills the records, and returns whether they are expanded. Those past the end repeat the last.
  DEVICE bool stage(i64 first, int count) {
    constexpr int kEach = kRowsTile / kRowsThreads;
    Record own[kEach] = {};
    Point centred[kEach];
    T norms[kEach], offsets[kEach];
    bool near = kMayExpand && rows_are_near;
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      const int slot = threadIdx.x + n * kRowsThreads;
      const i64 j = first + min(slot, count - 1);
#pragma unroll
      for (int k = 0; k < Features; ++k) own[n][k] = task[kY].get<T>(j, k);
#pragma unroll
      for (int t = 0; t < (F == kLog ? 0 : Vectors); ++t) {
        if (t < task.vectors()) own[n][kFirstVector + t] = task[kV].get<T>(j, t);
      }
      offsets[n] = slot >= count ? -infinity<T>() : P::kOffsets ? task.offset<T>(kC, j) : 0;
      if (kMayExpand) norms[n] = centre_point(centred[n], own[n]);
      // The expanded log form changes the unit of its offsets, which must not overflow.
      const bool huge = F == kLog && is_finite(offsets[n]) && fabs(offsets[n]) > largest<T>() / 4;
      if (kMayExpand) near &= norms[n] <= kNear && !huge;
    }
    const bool expanded = __syncthreads_and(near) && kMayExpand;  // Also: the last tile is read.
#pragma unroll
    for (int n = 0; n < kEach; ++n) {
      if (expanded) {
#pragma unroll
        for (int k = 0; k < Features; ++k) own[n][k] = centred[n][k];
        own[n][kFirstVector - 1] = fma(norms[n], T(-0.5), offsets[n]) * P::kOffsetUnit;
        if (kMoment) own[n][kFields - 1] = norms[n];
      } else if (P::kOffsets) {
        own[n][kFirstVector - 1] = offsets[n] * (F == kLog ? 1 : P::kOffsetUnit);
      }
      store_vector(records + (threadIdx.x + n * kRowsThreads) * kPitch, own[n]);
    }
    __syncthreads();  // The tile is whole.
    return expanded;
  }

  // Returns `raw`, or when expanded the exponent in base 2, and sets δ.
  template <Way W, bool Shifted = true>
  DEVICE T measure(const Own& own, int r, const Record& record, Point& delta) const {
    constexpr bool kProducts = P::kDot || W == kExpanded;
    T raw = record[kFirstVector - 1];
    if (Shifted) raw += own.offset[r];
#pragma unroll
    for (int k = 0; k < Features; ++k) {
      delta[k] = kProducts ? record[k] : own.x[r][k] - record[k];
      if (W == kScaled) delta[k] *= weight[k];
      const T other = kProducts ? own.x[r][k] : delta[k];
      raw = k || W == kExpanded ? fma(delta[k], other, raw) : delta[k] * other;
    }
    return raw;
  }

  template <Way W>
  DEVICE void add_column(const Own& own, int j, Sums& sums) const {
    Record record;
    Point delta;
    load_vector(record, records + j * kPitch);
    const T* v = record + kFirstVector;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const T raw = measure<W>(own, r, record, delta);
      const T offset = P::kOffsets ? record[kFirstVector - 1] + own.offset[r] : 0;
      if constexpr (kMoment) {
        T w = F == kWithProduct ? v[0] : cotangent[r][0] * v[0];
#pragma unroll
        for (int t = 1; t < Vectors; ++t) w = fma(cotangent[r][t], v[t], w);
        w *= W == kExpanded ? fast_exp2(raw) : profile.slope(raw, offset);
#pragma unroll
        for (int k = 0; k < Features; ++k) {
          const T d = W == kScaled ? clamped(delta[k]) : delta[k];
          // An infinite difference has the weight 0, which must not meet it.
          if (W == kDeferred && !P::kDot && w == 0) continue;
          sums[r][k] = fma(F == kSecondMoment ? w * d : w, d, sums[r][k]);
        }
        const T term = W == kExpanded ? record[kFields - 1] : P::row_term(raw);
        sums[r][Features] = fma(w, F == kWithProduct ? T(1) : term, sums[r][Features]);
        if (W == kExpanded && F != kWithProduct) sums[r][Features + 1] += w;
      } else {
        const T value = W == kExpanded ? fast_exp2(raw) : profile.value(raw, offset);
#pragma unroll
        for (int t = 0; t < Vectors; ++t)
          sums[r][t] = fma(value, F == kLog ? T(1) : v[t], sums[r][t]);
      }
    }
  }

  static DEVICE void add_to(Sums& sums, const Sums& part) {
#pragma unroll
    for (int n = 0; n < Rows * kSums; ++n) sums[n / kSums][n % kSums] += part[n / kSums][n % kSums];
  }

  // Turns one row's sums over a tile into M and R.
  template <Way W>
  DEVICE void complete_moment(T (&sums)[kSums], int r) const {
    if constexpr (W == kExpanded) {
      Point centred;
      const T all = sums[Features + (F != kWithProduct)], norm = centre_point(centred, x[r]);
      if (F != kWithProduct) sums[Features] = fma(norm, all, sums[Features]);
#pragma unroll
      for (int k = 0; k < Features; ++k) {
        if (F != kWithProduct) sums[Features] = fma(-2 * centred[k], sums[k], sums[Features]);
        sums[k] = fma(centred[k], all, -sums[k]);
      }
    } else if constexpr (W == kDeferred && !P::kDot) {
      if (F != kWithProduct) sums[Features] *= profile.row_factor();
#pragma unroll
      for (int k = 0; k < Features; ++k) sums[k] *= profile.shared_weight;
    }
  }

  template <Way W>
  DEVICE void add_sums(const Own& own, int begin, int end, Sums& sums) const {
    constexpr int kUnroll = kSame<T, double> ? 1 : W == kScaled || kMoment || Vectors > 2 ? 4 : 8;
    Sums tile = {};
    for (int run = begin; run < end; run += kRun) {
      Sums part = {};
      const int stop = min(run + kRun, end);
      int j = run;
#pragma unroll 1
      for (; kUnroll > 1 && j + kUnroll <= stop; j += kUnroll) {
#pragma unroll
        for (int n = 0; n < kUnroll; ++n) add_column<W>(own, j + n, part);
      }
#pragma unroll 1
      for (; j < stop; ++j) add_column<W>(own, j, part);
      add_to(tile, part);
    }
    if constexpr (kMoment) {
#pragma unroll
      for (int r = 0; r < Rows; ++r) complete_moment<W>(tile[r], r);
    }
    add_to(sums, tile);
  }

  // Adds an expanded tile without seeking its greatest exponents, or returns false if it must.
  // A warp whose sums once outgrow their tops does not try again.
  DEVICE bool add_below_tops(Own own, int begin, int end) {
    bool holds = tops_hold;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      holds &= fabs(log_total[r].top) < kGreatestKeptTop;
      own.offset[r] = (own.offset[r] - log_total[r].top) * P::kOffsetUnit;
    }
    if (!__all_sync(kAllLanes, holds)) return false;
    Sums sums = {};
    add_sums<kExpanded>(own, begin, end, sums);
#pragma unroll
    for (int r = 0; r < Rows; ++r) holds &= sums[r][0] <= kGreatestExcess;
    tops_hold = __all_sync(kAllLanes, holds);
#pragma unroll
    for (int r = 0; r < Rows; ++r) log_total[r].sum += tops_hold ? sums[r][0] : 0;
    return tops_hold;
  }

  template <Way W>
  DEVICE void add_logs(const Own& own, int begin, int end) {
    if constexpr (kMayKeepTops && W == kExpanded) {
      if (add_below_tops(own, begin, end)) return;
    }
    constexpr int kGroup = kSame<T, double> || kSpan < 16 || W != kExpanded ? 8 : 16;
    LogSum<T> tile[Rows];
#pragma unroll 1
    for (int j = begin; j < end; j += kGroup) {
      T exponents[Rows][kGroup];
#pragma unroll
      for (int n = 0; n < kGroup; ++n) {
        Record record;
        Point delta;
        load_vector(record, records + (j + n) * kPitch);
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
          const T raw = measure<W, false>(own, r, record, delta);
          exponents[r][n] = W == kExpanded ? raw : profile.exponent(raw, record[Features]);
        }
      }
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        tile[r].template add<kGroup, W == kExpanded>([&](int n) { return exponents[r][n]; });
      }
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      if (W == kExpanded && tile[r].sum != 0)
        tile[r].top = fma(tile[r].top, T(kLn2), own.offset[r]);
      log_total[r].merge(tile[r]);
    }
  }

  template <Way W>
  DEVICE void add_columns(int begin, int end) {
    Own own;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      own.offset[r] = row_offset[r];
      if constexpr (W == kExpanded) {
        const T half = T(-0.5) * centre_point(own.x[r], x[r]);
        own.offset[r] = F == kLog ? half : fma(half, P::kOffsetUnit, row_offset[r]);
      }
#pragma unroll
      for (int k = 0; k < Features; ++k) {
        own.x[r][k] = W == kExpanded ? own.x[r][k] * P::kOffsetUnit : x[r][k];
      }
    }
    if constexpr (F == kLog) {
      add_logs<W>(own, begin, end);
    } else {
      add_sums<W>(own, begin, end, total);
    }
  }
};

// Left alone, a kernel that keeps its tops would take too many registers for four blocks.
template <class P, Form F, int Features, int Vectors, int Rows, int Lanes>
__global__ void __launch_bounds__(kRowsThreads,
                                  RowSums<P, F, Features, Vectors, Rows, Lanes>::kMayKeepTops ? 4
                                                                                              : 0)
    pair_rows(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  await_earlier();
  using Sums = RowSums<P, F, Features, Vectors, Rows, Lanes>;
  __shared__ __align__(16) typename P::T records[kRowsTile * Sums::kPitch];
  const Task task(window, problem, Rows * Sums::kStride);
  if (task.is_empty()) return;
  Sums sums(task, records);
#pragma unroll 1
  for (int done = 0; done < task.columns; done += kRowsTile) {
    sums.add_tile(task.column + done, min(task.columns - done, kRowsTile));
  }
  sums.finish();
}
