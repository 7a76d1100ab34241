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

// Through a warp's strips in shared memory, of which it has `used` so many. With a map, they are
// copied out while the next tile starts. The last one of a tile may overlap the one before.
//
// If Turned, the map is of the transposed result. A strip then has 16 columns of a whole band, and
// all warps of a warpgroup fill it.
template <class Tile, bool Turned, class F>
DEVICE void write_narrow(const float (&sums)[Tile::kColumns / 2], int row, const Task& task,
                         const BoxMap* map, F value, int warp, u32& used) {
  const int lane = threadIdx.x % kWarp, top = Turned ? row & ~63 : row;
  auto meet = [&] { Turned ? named_barrier(1 + warp / 4, kGroupThreads) : __syncwarp(); };
  if (top >= task.rows) return;
#pragma unroll
  for (int next = 0; next < Tile::kColumns; next += 64) {
    if (next >= task.columns) break;
    const int first = min(next, Tile::kColumns - 64), turn = used++ % Tile::kStrips;
    u8* const strip = Tile::shared().strips[warp][turn];
    if (lane == 0) await_stores<Tile::kStrips - 1>();
    meet();
#pragma unroll
    for (int n = 0; n < 32; n += 2) {
      const float low = value(sums[first / 2 + n]), high = value(sums[first / 2 + n + 1]);
      const u32 pair = Tile::kIsFloat16 ? half_pair(low, high) : bfloat_pair(low, high);
      const int i = row - top + n % 4 * 4 + lane / 4, j = n / 4 * 8 + lane % 4 * 2;
      if constexpr (Turned) {
        u8* const lines = Tile::shared().strips[(warp & ~3) + n / 8][turn];
        *reinterpret_cast<u16*>(lines + swizzled(j % 16, 2 * i)) = pair;
        *reinterpret_cast<u16*>(lines + swizzled(j % 16 + 1, 2 * i)) = pair >> 16;
      } else {
        *reinterpret_cast<u32*>(strip + swizzled(i, 2 * j)) = pair;
      }
    }
    publish_to_warpgroups();
    meet();
    if (!Turned && !map) {
      write_strip(strip, task, row, first);
    } else if (lane == 0) {
      const int i = task.row + top, j = task.column + first + Turned * (row - top);
      store_box(strip, *map, Turned ? i : j, Turned ? j : i, batch_in(task, kResult));
    }
  }
}
