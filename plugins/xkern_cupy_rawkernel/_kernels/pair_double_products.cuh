// The float64 sink for many vectors: K V on tensor cores, which bound it.
//
// `pair_pack_double_vectors` has arranged V in groups of 16 columns. A group has two pieces for
// every 8 vectors, and in them lane l has the vector l / 4 at the columns where it has K.
#pragma once

#include "pair_prepare.cuh"
#include "pair_sinks.cuh"
#include "pair_tensor.cuh"

template <class P, int Columns, int Width>
struct DoubleProducts : Sink<P, Columns> {
  using Base = Sink<P, Columns>;
  using Base::Base;
  using Base::task;
  using typename Base::Values;
  static constexpr bool kUsesTensorCores = true;
  // How many fragments are summed side by side.
  static constexpr int kAbreast = Width < 32 ? Width / 8 : 4;

  double totals[Width / 8][4] = {};

  DEVICE void fetch(const Tile<double>& tile) const {
    const i64 line = i64(task.local_batch) * task.p.passes + task.pass;
    const i64 column = line * task.p.packed_columns + tile.first - task.w.column;
    copy_bulk(groups(tile), in_scratch<double>(task.w, task.p.packed_vectors) + column * Width,
              sizeof(double) * Columns * Width);
  }

  // Each tile is summed apart, which keeps the chains of roundings short.
  DEVICE void consume(Values& s, const Tile<double>& tile) {
    this->evaluate(s, tile);
    const double* v = groups(tile) + threadIdx.x % kWarp * 2;
    const int count = task.vectors();
#pragma unroll
    for (int first = 0; first < Width / 8; first += kAbreast) {
      if (first > 0 && 8 * first >= count) break;
      double sums[kAbreast][4] = {};
#pragma unroll
      for (int n = 0; n < Values::kWidth; n += 2) {
        const double k[4] = {s(0, n), s(1, n), s(0, n + 1), s(1, n + 1)};
#pragma unroll
        for (int own = 0; own < kAbreast; ++own) {
          double b[2];
          load_vector(b, v + n / 4 * 16 * Width + (2 * (first + own) + n / 2 % 2) * kPiece);
          mma_f64(sums[own], k, b[0], b[1]);
        }
      }
#pragma unroll
      for (int e = 0; e < 4 * kAbreast; ++e) totals[first + e / 4][e % 4] += sums[e / 4][e % 4];
    }
  }

  DEVICE void finish() const {
    const Array out = task.template destination<double>(kResult);
    if (out.dtype == kF64 && out.inner == 1) return store_rows(out);
    // Indexed at run time, so that the code of the store is not repeated.
    double sums[Width / 2];
#pragma unroll
    for (int n = 0; n < Width / 2; ++n) sums[n] = totals[n / 4][n % 4];
    const int count = task.vectors();
#pragma unroll 4
    for (int n = 0; n < Width / 2; ++n) {
      const int row = own_row(n / 2 % 2), t = n / 4 * 8 + 2 * quad_lane() + n % 2;
      if (t < count && row < task.rows) out.set(task.row + row, task.first_vector() + t, sums[n]);
    }
  }

 private:
  DEVICE void store_rows(const Array& out) const {
    const int first = 2 * quad_lane(), count = task.vectors() - first;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (own_row(r) >= task.rows) return;
      const i64 at = out.index(task.row + own_row(r), task.first_vector() + first);
      double* const to = static_cast<double*>(out.data) + at;
      const bool aligned = u64(to) % 16 == 0;
#pragma unroll
      for (int n = 0; n < Width / 8; ++n) {
        const double two[2] = {totals[n][2 * r], totals[n][2 * r + 1]};
        if (aligned && 8 * n + 1 < count) {
          store_vector(to + 8 * n, two);
        } else {
          if (8 * n < count) to[8 * n] = two[0];
          if (8 * n + 1 < count) to[8 * n + 1] = two[1];
        }
      }
    }
  }

  DEVICE double* groups(const Tile<double>& tile) const {
    return this->shared + tile.buffer * Columns * Width;
  }
};
