// What becomes of a tile once its s is known: it is stored, summed, or weighted for a moment.
//
// A sink's `fetch` starts to copy what a tile will need into a buffer, `consume` takes
// the tile, and `finish` writes what the block has summed.
#pragma once

#include "pair_fragment.cuh"

template <class P, int Columns>
struct Sink {
  using T = typename P::T;
  using Values = Fragment<T, Columns>;
  static constexpr bool kIsMoment = false, kIsMatrix = false, kIsLog = false;
  static constexpr bool kUsesTensorCores = false;

  const Task& task;
  const P& profile;
  T* const shared;
  T row_offset[2] = {};

  DEVICE Sink(const Task& task, const P& profile, u8* shared)
      : task(task), profile(profile), shared(reinterpret_cast<T*>(shared)) {
    if constexpr (P::kOffsets) {
#pragma unroll
      for (int r = 0; r < 2; ++r) row_offset[r] = task.offset<T>(kD, existing_row(r));
    }
  }

  DEVICE i64 existing_row(int r) const { return task.row + min(own_row(r), task.rows - 1); }
  DEVICE void fetch(const Tile<T>&) const {}
  DEVICE void finish() const {}

  // Calls f(r, n, offset) for each pair, with the offset as the profile takes it.
  template <class F>
  DEVICE void each_pair(const Tile<T>& tile, F f) const {
    if constexpr (P::kOffsets) {
      Values::each_with(tile.offsets, [&](int r, int n, T c) {
        f(r, n, fma(c, P::kOffsetUnit, row_offset[r] * P::kOffsetUnit));
      });
    } else {
      Values::each([&](int r, int n) { f(r, n, T(0)); });
    }
  }

  DEVICE void evaluate(Values& s, const Tile<T>& tile) const {
    each_pair(tile, [&](int r, int n, T offset) { s(r, n) = profile.value(s(r, n), offset); });
  }

  DEVICE T* vectors(const Tile<T>& tile, int lines) const {
    return shared + tile.buffer * lines * kPitch<Columns>;
  }

  DEVICE void fetch_vectors(const Tile<T>& tile, int lines) const {
    if (lines == 1) return stage_line<Columns>(vectors(tile, 1), task, kV, tile.first, tile.count);
    stage_panel<Columns>(vectors(tile, lines), task[kV], tile.first, tile.count,
                         task.first_vector(), task.vectors(), lines);
  }
};

// Writes K. If it is symmetric, each pair above the diagonal is written twice.
template <class P, int Columns, class Out>
struct Matrix : Sink<P, Columns> {
  using Base = Sink<P, Columns>;
  using Base::Base;
  using Base::task;
  using typename Base::T;
  using typename Base::Values;
  static constexpr bool kIsMatrix = true;

  DEVICE void consume(Values& s, const Tile<T>& tile) const {
    this->evaluate(s, tile);
    const Array out = task[kResult];
    Out* const origin = static_cast<Out*>(out.data) + out.origin;
    const bool symmetric = task.p.symmetric;
    const bool wide = out.inner == 1 && !(symmetric && tile.first < task.row + kTileRows);
    Out* const corner = origin + (task.row + warp_row()) * out.row + tile.first;
    const bool aligned =
        u64(corner) % sizeof(Vector<Out, 4>) == 0 && (out.row | tile.count) % 4 == 0;
    const bool direct = wide && aligned && (sizeof(Out) <= 4 || Columns < kWarp);
    const bool staged = wide && !direct && Columns >= kWarp && warp_row() + 16 <= task.rows;
    if constexpr (Columns >= kWarp) {
      if (staged) write_lines(s, corner, out.row, tile.count);
    }
    if (staged && !symmetric) return;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (own_row(r) >= task.rows) continue;
      const i64 i = task.row + own_row(r);
      Out* const line = origin + i * out.row + tile.first * out.inner;
      Out* const mirror = origin + i * out.inner + tile.first * out.row;
      const int diagonal = symmetric ? max(i - tile.first, i64(-1)) : -1;
#pragma unroll
      for (int n = 0; n < Values::kWidth; n += 4) {
        const T four[4] = {s(r, n), s(r, n + 1), s(r, n + 2), s(r, n + 3)};
        if (direct && Values::column(n) < tile.count) store_vector(line + Values::column(n), four);
        if (direct && !symmetric) continue;
#pragma unroll
        for (int e = 0; e < 4; ++e) {
          const int j = Values::column(n + e);
          if (j >= tile.count || j < diagonal) continue;
          if (!direct && !staged) store(line + j * out.inner, four[e]);
          if (symmetric && j > diagonal) store(mirror + j * out.row, four[e]);
        }
      }
    }
  }

 private:
  // Where a lane's four values are not one aligned store, each store would fill only parts of many
  // sectors. So the warp passes 8 rows of 32 columns through shared memory, and stores them by row.
  DEVICE void write_lines(const Values& s, Out* corner, i64 pitch, int count) const {
    // Odd rows have their columns exchanged by this much, which avoids bank conflicts.
    constexpr int kPerStore = 16 / sizeof(T), kSwap = kSame<T, float> ? 16 : 2;
    const int lane = threadIdx.x % kWarp;
    T* const lines = this->shared + threadIdx.x / kWarp * 8 * kWarp;
#pragma unroll
    for (int part = 0; part < Columns / kWarp * 2; ++part) {
      const int r = part / (Columns / kWarp), first = part % (Columns / kWarp) * kWarp;
      Out* to = corner + 8 * r * pitch + first + lane;
      __syncwarp();  // The last part is read.
#pragma unroll
      for (int n = 0; n < 8; n += kPerStore) {
        T values[kPerStore];
#pragma unroll
        for (int e = 0; e < kPerStore; ++e) values[e] = s(r, first / 4 + n + e);
        store_vector(lines + lane / 4 * kWarp + (Values::column(n) ^ lane / 4 % 2 * kSwap), values);
      }
      __syncwarp();  // This one is whole.
#pragma unroll
      for (int n = 0; n < 8; ++n, to += pitch) {
        if (first + lane < count) store(to, lines[n * kWarp + (lane ^ n % 2 * kSwap)]);
      }
    }
  }
};

// K V by multiply-adds, for up to Vectors vectors.
template <class P, int Columns, int Vectors>
struct Sums : Sink<P, Columns> {
  using Base = Sink<P, Columns>;
  using Base::Base;
  using Base::task;
  using typename Base::T;
  using typename Base::Values;

  T totals[Vectors][2] = {};

  DEVICE void fetch(const Tile<T>& tile) const { this->fetch_vectors(tile, Vectors); }

  DEVICE void consume(Values& s, const Tile<T>& tile) {
    this->evaluate(s, tile);
#pragma unroll
    for (int t = 0; t < Vectors; ++t) {
      if (t > 0 && t >= task.vectors()) break;
      T sums[2] = {};
      Values::each_with(this->vectors(tile, Vectors) + t * kPitch<Columns>,
                        [&](int r, int n, T v) { sums[r] = fma(s(r, n), v, sums[r]); });
      totals[t][0] += sums[0], totals[t][1] += sums[1];
    }
  }

  DEVICE void finish() const {
    const Array out = task.template destination<T>(kResult);
#pragma unroll
    for (int n = 0; n < 2 * Vectors; ++n) {
      const int t = n / 2, r = n % 2;
      const T sum = warp_sum<4>(totals[t][r]);
      if (t % 4 == quad_lane() && t < task.vectors() && own_row(r) < task.rows) {
        out.set(task.row + own_row(r), task.first_vector() + t, sum);
      }
    }
  }
};

template <class P, int Columns>
struct LogSums : Sink<P, Columns> {
  using Base = Sink<P, Columns>;
  using Base::Base;
  using Base::task;
  using typename Base::T;
  using typename Base::Values;
  static constexpr bool kIsLog = true;

  LogSum<T> totals[2];
  // Whether the warp's next tile is likely to stay near the tops of its sums.
  bool steady = false;

  DEVICE void consume(Values& s, const Tile<T>& tile) {
    Values::each_with(tile.offsets,
                      [&](int r, int n, T c) { s(r, n) = this->profile.exponent(s(r, n), c); });
    add(s);
  }

  // Adds a tile without seeking its greatest exponents, or returns false if it must.
  template <class Source>
  DEVICE bool add_below_tops(const Source& source, const Values& s, const Tile<T>& tile) {
    if (!steady) return false;
    T sums[2];
    source.sum_exponentials(sums, s, tile, {totals[0].top, totals[1].top});
    if (!__all_sync(kAllLanes, sums[0] <= kGreatestExcess && sums[1] <= kGreatestExcess))
      return false;
    totals[0].sum += sums[0], totals[1].sum += sums[1];
    return true;
  }

  // Tops that leap are likely to leap again, which would waste the work of `add_below_tops`.
  DEVICE void add_raising_tops(const Values& exponents, const Tile<T>& tile) {
    const T before[2] = {totals[0].top, totals[1].top};
    add(exponents);
    bool calm = true;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T top = warp_max<4>(totals[r].top);
      totals[r].sum *= fast_exp(totals[r].top - top), totals[r].top = top;
      calm &= fabs(top) < kGreatestKeptTop && (tile.number == 0 || top < before[r] + 12);
    }
    steady = __all_sync(kAllLanes, calm);
  }

  DEVICE void add(const Values& exponents) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      totals[r].template add<Values::kWidth>([&](int n) { return exponents(r, n); });
    }
  }

  DEVICE void finish() const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const T value = totals[r].template across<4>() + this->row_offset[r];
      if (quad_lane() == 0 && own_row(r) < task.rows) {
        task.template destination<T>(kResult).set(task.row + own_row(r), 0, value);
      }
    }
  }
};

// kWithProduct is for a Gaussian and one vector, and gives K V in place of R.
enum Weights { kOneVector, kWithProduct, kManyVectors, kDense };

// Turns s into the weights w and sums R. The source then sums M, as it has the points.
template <class P, int Columns, Weights Form>
struct Moments : Sink<P, Columns> {
  using Base = Sink<P, Columns>;
  using Base::task;
  using typename Base::T;
  using typename Base::Values;
  static constexpr bool kIsMoment = true;
  static constexpr bool kOne = Form == kOneVector || Form == kWithProduct;

  // What the weights of each row lack, as it can be applied to their sums.
  T factors[2] = {P::kSlopeFactor, P::kSlopeFactor};
  T totals[2] = {};

  DEVICE Moments(const Task& task, const P& profile, u8* shared) : Base(task, profile, shared) {
    if constexpr (kOne) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        factors[r] *= task[kG].template get<T>(this->existing_row(r));
      }
    } else if constexpr (Form == kManyVectors) {
      stage_panel<kTileRows>(cotangents(), task[kG], task.row, task.rows, task.first_vector(),
                             task.vectors(), lines());
    }
  }

  DEVICE int lines() const { return kOne ? 1 : task.p.pass_width; }
  // It follows the three buffers of V.
  DEVICE T* cotangents() const { return this->shared + 3 * lines() * kPitch<Columns>; }

  DEVICE void fetch(const Tile<T>& tile) const {
    if (Form != kDense) this->fetch_vectors(tile, lines());
  }

  DEVICE void consume(Values& s, const Tile<T>& tile) {
    Values w = {};
    const T* v = this->vectors(tile, lines());
    if constexpr (kOne) {
      Values::each_with(v, [&](int r, int n, T entry) { w(r, n) = entry; });
    } else if constexpr (Form == kManyVectors) {
      const int count = task.vectors();
#pragma unroll 1
      for (int t = 0; t < count; ++t) {
        w.add_product(cotangents() + t * kPitch<kTileRows>, v + t * kPitch<Columns>);
      }
    } else {
      read_dense(w, tile);
    }
    T sums[2] = {};
    this->each_pair(tile, [&](int r, int n, T offset) {
      const T raw = s(r, n);
      s(r, n) = w(r, n) * this->profile.slope(raw, offset);
      sums[r] = fma(s(r, n), P::kDot || Form == kWithProduct ? T(1) : raw, sums[r]);
    });
    totals[0] += sums[0], totals[1] += sums[1];
  }

  DEVICE void finish() const {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      T sum = warp_sum<4>(totals[r]);
      if (Form != kWithProduct) sum = sum * this->profile.row_factor() * factors[r];
      if (quad_lane() == 0 && own_row(r) < task.rows) {
        task.template destination<T>(kRowResult).set(task.row + own_row(r), 0, sum);
      }
    }
  }

 private:
  template <class F>
  DEVICE void read_each(Values& w, const Tile<T>& tile, F element) const {
    Values::each([&](int r, int n) {
      const int j = Values::column(n);
      if (j < tile.count) w(r, n) = element(task[kW].index(this->existing_row(r), tile.first + j));
    });
  }

  DEVICE void read_dense(Values& w, const Tile<T>& tile) const {
    const Array dense = task[kW];
    if (dense.dtype == (kSame<T, float> ? kF32 : kF64)) {
      read_each(w, tile, [&](i64 at) { return static_cast<const T*>(dense.data)[at]; });
    } else {
      read_each(w, tile, [&](i64 at) { return load_uncommon<T>(dense.data, dense.dtype, at); });
    }
  }
};
