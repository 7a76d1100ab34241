// How a warp of `pair_halves.cu` writes its sums of the 16 rows of a tile from `row` on.
#pragma once

#include "half_stages.cuh"

// Straight from the registers, which give whole sectors of float32.
template <int Count, class F>
DEVICE void write_wide(const float (&sums)[Count], int row, const Task& task, const Array& out,
                       F value) {
  const int lane = threadIdx.x % kWarp, column = lane % 4 * 2;
  row += lane / 4;
  float* const own =
      static_cast<float*>(out.data) + out.index(task.row + row, task.column + column);
  const bool paired = out.inner == 1 && (out.row | task.columns | u64(own) / 4) % 2 == 0;
#pragma unroll
  for (int n = 0; n < Count; n += 2) {
    const int i = n % 4 * 4, j = n / 4 * 8;
    if (row + i >= task.rows || column + j >= task.columns) continue;
    const float two[2] = {value(sums[n]), value(sums[n + 1])};
    float* const place = own + i * out.row + j * out.inner;
    if (paired) {
      store_vector(place, two);
    } else {
      *place = two[0];
      if (column + j + 1 < task.columns) place[out.inner] = two[1];
    }
  }
}

// Without the copy engine.
DEVICE void write_strip(const u8* strip, const Task& task, int row, int column) {
  const Array out = task[kResult];
  const int lane = threadIdx.x % kWarp;
  const int rows = min(task.rows - row, 16), columns = min(task.columns - column, 64);
  u16* const corner = static_cast<u16*>(out.data) + out.index(task.row + row, task.column + column);
#pragma unroll 1
  for (int j = lane; j < columns; j += kWarp) {
#pragma unroll 8
    for (int i = 0; i < rows; ++i) {
      corner[i * out.row + j * out.inner] =
          *reinterpret_cast<const u16*>(strip + swizzled(i, 2 * j));
    }
  }
}

// A warp's rounded values of a tile, which go out through its strips in shared memory. A strip has
// 16 rows and 64 columns, and the last one of a band may overlap the one before.
//
// If Turned, the map is of the transposed result. A strip then has 16 columns of a whole band, and
// all warps of a warpgroup fill it.
template <class Tile, bool Turned>
class Outbox {
  static constexpr int kAcross = (Tile::kColumns + 63) / 64, kCount = Tile::kBands * kAcross;
  const BoxMap& map_;
  const int warp_;
  // Without first values, ptxas 13 writes a tile at the next one's column. Only on a GPU can
  // `test_a_tile_is_written_while_the_next_is_multiplied` show that.
  u32 pairs_[Tile::kBands][Tile::kColumns / 4] = {};
  int row_ = 0, column_ = 0, batch_ = 0;
  // A bit for each strip that is yet to be written, and the count of those that have been.
  u32 due_ = 0, used_ = 0;

  DEVICE void meet() const { Turned ? named_barrier(1 + warp_ / 4, kGroupThreads) : __syncwarp(); }
  DEVICE int top(int band) const { return Tile::row(Turned ? warp_ & ~3 : warp_, band); }
  static DEVICE int left(int strip) { return min(strip % kAcross * 64, Tile::kColumns - 64); }

  DEVICE const u8* fill(int strip) {
    const u32 lane = threadIdx.x % kWarp, turn = used_++ % Tile::kStrips;
    const u32 own = Turned ? swizzled(lane / 16 * 8 + lane % 8, warp_ % 4 * 32 + lane / 8 % 2 * 16)
                           : swizzled(lane % 16, lane / 16 * 16);
    auto& strips = Tile::shared().strips;
    if (is_elected()) await_stores<Tile::kStrips - 1>();
    meet();
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32* const pairs = pairs_[strip / kAcross] + left(strip) / 4 + 4 * n;
      u8* const line =
          Turned ? strips[(warp_ & ~3) + n][turn] + own : strips[warp_][turn] + (own ^ 32 * n);
      store_matrices<Turned>(line, {pairs[0], pairs[1], pairs[2], pairs[3]});
    }
    publish_to_warpgroups();
    meet();
    return strips[warp_][turn];
  }

  DEVICE void write(int strip) {
    const u8* const filled = fill(strip);
    const int i = row_ + top(strip / kAcross), j = column_ + left(strip) + Turned * warp_ % 4 * 16;
    if (is_elected()) store_box(filled, map_, Turned ? i : j, Turned ? j : i, batch_);
  }

  // Calls f(strip) for those with these bits, which are then no longer due.
  template <class F>
  DEVICE void take(u32 chosen, F f) {
#pragma unroll
    for (int strip = 0; strip < kCount; ++strip) {
      if (chosen >> strip & 1) f(strip);
    }
    due_ ^= chosen;
  }

 public:
  DEVICE Outbox(const BoxMap& map, int warp) : map_(map), warp_(warp) {}

  // Nothing of an earlier tile may be due.
  template <class F>
  DEVICE void hold(const float (&sums)[Tile::kBands][Tile::kColumns / 2], const Task& task,
                   F value) {
    row_ = task.row, column_ = task.column, batch_ = batch_in(task, kResult);
    const u32 across = (1 << (max(task.columns, 0) + 63) / 64) - 1;
#pragma unroll
    for (int band = 0; band < Tile::kBands; ++band) {
      if (top(band) < task.rows) due_ |= across << band * kAcross;
#pragma unroll
      for (int n = 0; n < Tile::kColumns / 4; ++n) {
        const float low = value(sums[band][2 * n]), high = value(sums[band][2 * n + 1]);
        pairs_[band][n] = Tile::kIsFloat16 ? half_pair(low, high) : bfloat_pair(low, high);
      }
    }
  }

  DEVICE void write_next() {
    if (due_) take(due_ & -due_, [&](int strip) { write(strip); });
  }

  DEVICE void write_all() {
    take(due_, [&](int strip) { write(strip); });
  }

  DEVICE void write_unboxed(const Task& task) {
    take(due_, [&](int n) { write_strip(fill(n), task, top(n / kAcross), left(n)); });
  }
};
