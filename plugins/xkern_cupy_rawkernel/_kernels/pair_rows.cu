// Pair sums for few features and few vectors.
//
// A thread keeps Rows points of X and their sums in registers, and the block shares 256 columns at
// a time through shared memory, so that one wide load serves many pairs. With Lanes above 1, that
// many threads divide each tile between them, which suits few rows. The instruction rate bounds
// it: two for each feature and three for the Gaussian, beside one exponential.
//
// Sums have three levels, of at most 32 terms each: a run of columns, a tile and the segment.
#include "pair_profiles.cuh"

constexpr int kRowsThreads = 128;
constexpr int kRowsTile = 256;
constexpr int kRun = 32;

enum Form { kSum, kLog, kFirstMoment, kSecondMoment };

template <class P, Form F, int Features, int Vectors, int Rows, int Lanes>
struct RowSums {
  using T = typename P::T;
  static constexpr bool kMoment = F == kFirstMoment || F == kSecondMoment;
  static constexpr int kSums = kMoment ? Features + 1 : Vectors;
  // A column's record holds its coordinates, its offset, and then its entries of V.
  static constexpr int kFirstVector = Features + P::kOffsets;
  static constexpr int kFields = kFirstVector + (F == kLog ? 0 : Vectors);
  static constexpr int kPitch = kFields <= 2 ? kFields : (kFields + 3) / 4 * 4;
  static constexpr int kSpan = kRowsTile / Lanes;
  static constexpr int kStride = kRowsThreads / Lanes;

  const Task& task;
  const P profile;
  T* const records;
  T x[Rows][Features], weight[Features], row_offset[Rows], cotangent[Rows][Vectors];
  T total[Rows][kSums] = {};
  LogSum<T> log_total[Rows];

  DEVICE RowSums(const Task& task, T* records)
      : task(task),
        profile(task, F != kSecondMoment && !(kMoment && P::kSingular)),
        records(records) {
#pragma unroll
    for (int k = 0; k < Features; ++k) {
      weight[k] = P::kDot ? T(1) : weight_of(task[kSigma].get<T>(0, k));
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
    }
  }

  static DEVICE int own_row(int r) { return threadIdx.x / Lanes + r * kStride; }

  DEVICE void stage(i64 first, int count) {
#pragma unroll
    for (int n = 0; n < kRowsTile / kRowsThreads; ++n) {
      const int slot = threadIdx.x + n * kRowsThreads;
      const i64 j = first + min(slot, count - 1);
      T record[kPitch] = {};
#pragma unroll
      for (int k = 0; k < Features; ++k) record[k] = task[kY].get<T>(j, k);
      if constexpr (F == kLog) {
        record[Features] = slot < count ? task.offset<T>(kC, j) : -infinity<T>();
      } else {
        if constexpr (P::kOffsets) record[Features] = task.offset<T>(kC, j) * P::kOffsetUnit;
#pragma unroll
        for (int t = 0; t < Vectors; ++t) {
          if (t < task.vectors()) record[kFirstVector + t] = task[kV].get<T>(j, t);
        }
      }
      store_vector(records + slot * kPitch, record);
    }
  }

  template <bool Deferred>
  DEVICE T measure(int r, const T (&record)[kPitch], T (&delta)[Features]) const {
    T raw;
#pragma unroll
    for (int k = 0; k < Features; ++k) {
      delta[k] = P::kDot ? record[k] : x[r][k] - record[k];
      if (!P::kDot && !Deferred) delta[k] *= weight[k];
      const T other = P::kDot ? x[r][k] : delta[k];
      raw = k ? fma(delta[k], other, raw) : delta[k] * other;
    }
    return raw;
  }

  template <bool Deferred>
  DEVICE void add_column(const T* at, T (&sums)[Rows][kSums]) const {
    T record[kPitch], delta[Features];
    load_vector(record, at);
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const T raw = measure<Deferred>(r, record, delta);
      const T offset = P::kOffsets ? record[kFirstVector - 1] + row_offset[r] : 0;
      const T* v = record + kFirstVector;
      if constexpr (kMoment) {
        T w = cotangent[r][0] * v[0];
#pragma unroll
        for (int t = 1; t < Vectors; ++t) w = fma(cotangent[r][t], v[t], w);
        w *= profile.slope(raw, offset);
#pragma unroll
        for (int k = 0; k < Features; ++k) {
          const T d = P::kDot || Deferred ? delta[k] : clamped(delta[k]);
          sums[r][k] = fma(F == kSecondMoment ? w * d : w, d, sums[r][k]);
        }
        sums[r][Features] = fma(w, P::row_term(raw), sums[r][Features]);
      } else {
        const T value = profile.value(raw, offset);
#pragma unroll
        for (int t = 0; t < Vectors; ++t) sums[r][t] = fma(value, v[t], sums[r][t]);
      }
    }
  }

  static DEVICE void add_to(T (&sums)[Rows][kSums], const T (&part)[Rows][kSums]) {
#pragma unroll
    for (int n = 0; n < Rows * kSums; ++n) sums[n / kSums][n % kSums] += part[n / kSums][n % kSums];
  }

  template <bool Deferred>
  DEVICE void add_sums(int begin, int end) {
    T tile[Rows][kSums] = {};
    for (int run = begin; run < end; run += kRun) {
      T part[Rows][kSums] = {};
      const int stop = min(run + kRun, end);
      int j = run;
      constexpr int kUnroll = kSame<T, double> ? 1 : Rows * kFields <= 32 && !kMoment ? 8 : 4;
#pragma unroll 1
      for (; j + kUnroll <= stop; j += kUnroll) {
#pragma unroll
        for (int n = 0; n < kUnroll; ++n) add_column<Deferred>(records + (j + n) * kPitch, part);
      }
#pragma unroll 1
      for (; j < stop; ++j) add_column<Deferred>(records + j * kPitch, part);
      add_to(tile, part);
    }
    add_to(total, tile);
  }

  template <bool Deferred>
  DEVICE void add_logs(int begin, int end) {
    constexpr int kGroup = kSame<T, double> || kSpan < 16 ? 8 : 16;
    LogSum<T> tile[Rows];
#pragma unroll 1
    for (int j = begin; j < end; j += kGroup) {
      T exponents[Rows][kGroup], record[kPitch], delta[Features];
#pragma unroll
      for (int n = 0; n < kGroup; ++n) {
        load_vector(record, records + (j + n) * kPitch);
#pragma unroll
        for (int r = 0; r < Rows; ++r) {
          exponents[r][n] = profile.exponent(measure<Deferred>(r, record, delta), record[Features]);
        }
      }
#pragma unroll
      for (int r = 0; r < Rows; ++r) {
        tile[r].template add<kGroup>([&](int n) { return exponents[r][n]; });
      }
    }
#pragma unroll
    for (int r = 0; r < Rows; ++r) log_total[r].merge(tile[r]);
  }

  template <bool Deferred>
  DEVICE void add_tile(int count) {
    const int begin = threadIdx.x % Lanes * kSpan, end = min(begin + kSpan, count);
    if constexpr (F == kLog) {
      add_logs<Deferred>(begin, end);
    } else {
      add_sums<Deferred>(begin, end);
    }
  }

  DEVICE void finish() const {
    const Array out = task.destination<T>(kResult);
    const T factor = kMoment && profile.shared_weight ? profile.shared_weight : 1;
#pragma unroll
    for (int r = 0; r < Rows; ++r) {
      const bool writes = own_row(r) < task.rows && threadIdx.x % Lanes == 0;
      const i64 i = task.row + own_row(r);
#pragma unroll
      for (int n = 0; n < kSums; ++n) {
        const T sum = F == kLog ? log_total[r].template across<Lanes>() + row_offset[r]
                                : warp_sum<Lanes>(total[r][n]);
        if (kMoment && n == Features) {
          if (writes) task.destination<T>(kRowResult).set(i, 0, sum * profile.row_factor());
        } else if (writes && (kMoment || n < task.vectors())) {
          out.set(i, n, sum * factor);
        }
      }
    }
  }
};

template <class P, Form F, int Features, int Vectors, int Rows, int Lanes>
__global__ void __launch_bounds__(kRowsThreads)
    pair_rows(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  using Sums = RowSums<P, F, Features, Vectors, Rows, Lanes>;
  __shared__ __align__(16) typename P::T records[kRowsTile * Sums::kPitch];
  const Task task(window, problem, Rows * Sums::kStride);
  if (task.is_empty()) return;
  Sums sums(task, records);
  for (int done = 0; done < task.columns; done += kRowsTile) {
    const int count = min(task.columns - done, kRowsTile);
    __syncthreads();  // Everyone has read the last tile.
    sums.stage(task.column + done, count);
    __syncthreads();  // This one is whole.
    if (Sums::own_row(0) >= task.rows) continue;
    if (P::kDot || sums.profile.shared_weight) {
      sums.template add_tile<true>(count);
    } else {
      sums.template add_tile<false>(count);
    }
  }
  sums.finish();
}
