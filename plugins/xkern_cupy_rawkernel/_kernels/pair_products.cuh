// The sink for many vectors: K V on tensor cores, from the groups that `pair_pack_vectors` made.
//
// Both factors are cut into two TF32 parts, which unlike float16 keep the range that tiny entries
// of K need. Tensor cores bound it, at three products for each pair and vector.
#pragma once

#include "pair_prepare.cuh"
#include "pair_sinks.cuh"
#include "pair_tensor.cuh"

template <class P, int Columns, int Width>
struct Products : Sink<P, Columns> {
  using Base = Sink<P, Columns>;
  using Base::Base;
  using Base::task;
  using typename Base::Values;
  static constexpr bool kUsesTensorCores = true;
  static constexpr int kTileBytes = Columns / 16 * kGroupBytes<Width>;
  // How many groups one product sums.
  static constexpr int kGroups = Columns < 64 ? Columns / 16 : 4;

  float totals[Width / 2] = {};

  DEVICE void fetch(const Tile<float>& tile) const {
    const i64 line = i64(task.local_batch) * task.p.passes + task.pass;
    const i64 group = (line * task.p.packed_columns + tile.first - task.w.column) / 16;
    const u8* from = task.w.scratch + task.p.packed_vectors + group * kGroupBytes<Width>;
    copy_bulk(groups(tile), from, kTileBytes);
  }

  DEVICE void consume(Values& s, const Tile<float>& tile) {
    this->evaluate(s, tile);
#pragma unroll
    for (int first = 0; first < Columns / 16; first += kGroups) {
      float high[2 * kGroups][4], low[2 * kGroups][4], sums[Width / 2];
#pragma unroll
      for (int n = 0; n < 8 * kGroups; ++n) {
        const float value = s(n % 2, 4 * first + n / 2);
        high[n / 4][n % 4] = value, low[n / 4][n % 4] = value - leading_part(value);
      }
      const u8* v = groups(tile) + first * kGroupBytes<Width>;
      multiply_vectors<Width>(sums, high, low, v);
      // A NaN spreads over a whole row or a whole vector, so one of each is enough to test.
      bool doubtful = sums[2] != sums[2];
#pragma unroll
      for (int n = 0; n < Width / 2; n += 4)
        doubtful |= sums[n] != sums[n] || sums[n + 1] != sums[n + 1];
      if (__any_sync(kAllLanes, doubtful)) multiply_plainly(sums, high, v);
#pragma unroll
      for (int n = 0; n < Width / 2; ++n) totals[n] += sums[n];
    }
  }

  DEVICE void finish() const {
    const Array out = task.template destination<float>(kResult);
    // Indexed at run time, so that the code of the store is not repeated.
    float sums[Width / 2];
#pragma unroll
    for (int n = 0; n < Width / 2; ++n) sums[n] = totals[n];
    const int count = task.vectors();
#pragma unroll 4
    for (int n = 0; n < Width / 2; ++n) {
      const int row = own_row(n / 2 % 2), t = vector_of(n);
      if (t < count && row < task.rows) out.set(task.row + row, task.first_vector() + t, sums[n]);
    }
  }

 private:
  static DEVICE int vector_of(int n) { return n / 4 * 8 + 2 * quad_lane() + n % 2; }

  DEVICE u8* groups(const Tile<float>& tile) const {
    return reinterpret_cast<u8*>(this->shared) + tile.buffer * kTileBytes;
  }

  // Cutting an infinity in two makes a NaN of it. This redoes the sums that are NaN.
  static DEVICE void multiply_plainly(float (&sums)[Width / 2], const float (&k)[2 * kGroups][4],
                                      const u8* v) {
    float plain[Width / 2];
#pragma unroll 1
    for (int t = 0; t < Width; ++t) {
      float rows[2] = {};
#pragma unroll
      for (int n = 0; n < 8 * kGroups; ++n) {
        const u8* slab = v + n / 8 * kGroupBytes<Width> + n / 2 % 4 * 16 * Width;
        const float entry = reinterpret_cast<const float*>(slab)[4 * t + quad_lane()];
        rows[n % 2] = fma(k[n / 4][n % 4], entry, rows[n % 2]);
      }
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        const float sum = warp_sum<4>(rows[r]);
        if (t / 2 % 4 == quad_lane()) plain[t / 8 * 4 + 2 * r + t % 2] = sum;
      }
    }
#pragma unroll
    for (int n = 0; n < Width / 2; ++n) sums[n] = sums[n] == sums[n] ? sums[n] : plain[n];
  }
};
