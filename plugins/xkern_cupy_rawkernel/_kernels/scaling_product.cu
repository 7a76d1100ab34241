// The product of `scaling_product.cuh` for few columns, a cost that is not float32 or float64, or a
// grid. The costs go straight to registers, and with few columns reading them bounds it.
#include "scaling_product.cuh"

constexpr int kProductThreads = 128;  // A block has as many rows, and a warp 32.
constexpr int kStaged = 2048;         // The factors in each of two buffers in shared memory.

// What lies in neighbouring addresses; or that the cost is `step * (row - k)^2`.
enum Source { kAlongRows, kAlongColumns, kAxis };

// A thread's costs: four rows, and four neighbouring places of the depth.
template <class T, Source From>
struct Quad {
  T at[4][4];

  static DEVICE int row(int r) {
    const int eighth = threadIdx.x % kWarp / 4;
    return threadIdx.x / kWarp * kWarp + (From == kAlongColumns ? 4 * eighth + r : eighth + 8 * r);
  }

  DEVICE void load(const T* cost, const ScalingProduct& is, i64 group, i64 top, i64 k) {
    if constexpr (From == kAlongRows) {
      load_bits(at, cost, is.cost, Patch{group, top + row(0), 8, is.rows, k, is.depth});
    } else if constexpr (From == kAlongColumns) {
      load_bits(at, cost, is.cost, Patch{group, k, 1, is.depth, top + row(0), is.rows});
    } else {
      const T first = int(top - k) + row(0), step = is.step;
      for_each<4, 4>([&](int r, int n) {
        const T gap = first + (8 * r - n);
        at[r][n] = gap * gap * step;
      });
    }
  }

  // The same where every run of four is whole and aligned. `corner` is the first one.
  DEVICE void load_whole(const T* corner, i64 pitch) {
    const i64 step = From == kAlongRows ? 8 * pitch : pitch;
    for_each<4, 1>([&](int r, int) { load_vector(at[r], corner + r * step); });
  }

  DEVICE T operator()(int r, int n) const { return From == kAlongColumns ? at[n][r] : at[r][n]; }
};

// Along columns, `is.cost` has the depth as its rows.
template <class W, class T, Source From, int Columns>
__global__ void __launch_bounds__(kProductThreads, Columns == 8 ? 4 : 2)
    scaling_product(const T* cost, const W* eps, const double* factors, double* sums,
                    const __grid_constant__ ScalingProduct is) {
  constexpr int kDepth = kStaged / Columns, kQuads = sizeof(W) + sizeof(T) <= 8 ? 2 : 1,
                kTiles = Columns / 8;
  // The padding spreads neighbouring columns over the banks.
  __shared__ Vector<double, 2> pairs[2][Columns][kDepth / 2 + 1];

  const Share<kProductThreads, Columns> share(is);
  const i64 left = share.left, top = share.top, group = share.group, stop = share.stop;
  const int width = min(is.columns - left, i64(Columns));
  const int eighth = threadIdx.x % kWarp / 4, quarter = threadIdx.x % 4;
  const bool busy = top + threadIdx.x / kWarp * kWarp < is.rows;
  Entries<W> entry(*eps);
  factors += (group * is.columns + left) * is.depth;

  // What is left in the other columns reaches only sums that are not stored.
  auto fetch = [&](int buffer, i64 start) {
    constexpr int kAbreast = kDepth < kProductThreads ? kDepth : kProductThreads;
    constexpr int kDown = kProductThreads / kAbreast;
    const int own = threadIdx.x / kAbreast, left_over = min(stop - start, i64(kDepth));
    for_each<kDepth / kAbreast, 1>([&](int part, int) {
      const int k = threadIdx.x % kAbreast + part * kAbreast;
      const double* from = factors + own * is.depth + start + min(k, left_over - 1);
      double* const to = &pairs[buffer][own][k / 2].at[k % 2];
#pragma unroll
      for (int n = 0; n < Columns; n += kDown, from += kDown * is.depth) {
        if (own + n < width) copy_async<8>(to + n * (kDepth + 2), from, k < left_over);
      }
    });
    copy_commit();
  };
  // Each quad of costs is loaded again as soon as it has been used.
  Quad<T, From> costs[kQuads];
  const i64 own_row = top + Quad<T, From>::row(0), pitch = is.cost.row;
  const T* const origin =
      cost + group * is.cost.group + (From == kAlongRows ? own_row * pitch : own_row);
  // With few columns memory bounds it, and registers are scarce.
  constexpr bool kSavesSteps = From != kAxis && Columns > 8;
  const bool plain = is.cost.packed && top + Quad<T, From>::row(3) < is.rows;
  const i64 plain_depth = __all_sync(kAllLanes, plain) ? is.depth - 16 * kQuads : -1;
  auto load = [&](int q, i64 k) {
    const i64 own = k + 16 * q + 4 * quarter;
    if (k >= stop) return;
    if (!kSavesSteps || k > plain_depth) return costs[q].load(cost, is, group, top, own);
    costs[q].load_whole(origin + (From == kAlongRows ? own : own * pitch), pitch);
  };
  fetch(0, share.first);
  if (busy) for_each<kQuads, 1>([&](int q, int) { load(q, share.first); });

  double total[2][kTiles][4] = {};
  int buffer = 0;
  for (i64 start = share.first; start < stop; start += kDepth, buffer ^= 1) {
    copy_wait<0>();
    __syncthreads();  // These factors are whole, and the last have been read.
    if (start + kDepth < stop) fetch(buffer ^ 1, start + kDepth);
    const int length = busy ? min(stop - start, i64(kDepth)) : 0;
#pragma unroll 1
    for (int k = 0; k < length; k += 16 * kQuads) {
      for_each<kQuads, 2>([&](int q, int half) {
        double entries[2][4];
        for_each<2, 4>([&](int tile, int n) {
          entries[tile][n] = entry(costs[q](2 * tile + n % 2, 2 * half + n / 2));
        });
        if (half) load(q, start + k + 16 * kQuads);
        for_each<kTiles, 1>([&](int c, int) {
          const auto pair = pairs[buffer][8 * c + eighth][k / 2 + 8 * q + 2 * quarter + half];
          for_each<2, 1>([&](int tile, int) {
            mma_f64(total[tile][c], entries[tile], pair.at[0], pair.at[1]);
          });
        });
      });
    }
  }
  const bool sound = __all_sync(kAllLanes, entry.sound);
  sums += (share.slice * is.groups + group) * is.columns * is.rows;
  for_each<2, kTiles>([&](int tile, int c) {
    for_each<1, 4>([&](int, int n) {
      const i64 row = top + Quad<T, From>::row(2 * tile + n / 2);
      const i64 column = left + 8 * c + 2 * quarter + n % 2;
      if (row >= is.rows || column >= is.columns) return;
      const i64 place = From == kAxis ? row * is.columns + column : column * is.rows + row;
      sums[place] = sound ? total[tile][c][n] : not_a_number<double>();
    });
  });
}
