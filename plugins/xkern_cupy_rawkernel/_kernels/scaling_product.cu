// Products of exp(-C / eps) with columns of float64 factors, on the float64 tensor cores.
//
// The kernel matrix is never stored. Each entry has the working type's digits and float64's range,
// and none is much less than 2^-1000. An entry that is NaN or too large makes NaN of its row's
// sums. Reading the cost bounds up to some 32 columns, and the tensor cores bound more.
#include "scalings.cuh"

constexpr int kProductThreads = 128;  // A block has as many rows, and a warp 32.
constexpr int kStaged = 2048;         // The factors in each of two buffers in shared memory.

// What lies in neighbouring addresses; or that the cost is `step * (row - k)^2`.
enum Source { kAlongRows, kAlongColumns, kAxis };

// The factors are a dense array of (groups, columns, depth). The depth is cut into slices, each
// with sums of its own: (slices, groups, columns, rows), or on an axis (groups, rows, columns).
struct ScalingProduct {
  i64 groups, columns, rows, depth, slices, slice_length;
  Strided cost;
  double step;
};

constexpr double kLeastExponent = -1000 * kLn2;

DEVICE double wide_exp(double x) {
  const auto [mantissa, power] = split_moderate_exp(max(x, kLeastExponent));
  const u32 high = __double2hiint(mantissa) + power * kUnit<double>;
  return __hiloint2double(high, __double2loint(mantissa));
}

// The mantissa's bits are moved, since a conversion would share the exponential's slow unit.
DEVICE double wide_exp(float x) {
  const auto [mantissa, power] = split_moderate_exp(max(x, float(kLeastExponent)));
  const u32 bits = __float_as_uint(mantissa), rebiased = power + kBias<double> - kBias<float>;
  return __hiloint2double((bits >> 3) + rebiased * kUnit<double>, bits << 29);
}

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

  const u32 across = (is.columns + Columns - 1) / Columns;
  const u32 down = (is.rows + kProductThreads - 1) / kProductThreads;
  const i64 left = blockIdx.x % across * Columns;
  const i64 top = i64(blockIdx.x / across % down) * kProductThreads;
  const i64 slice = blockIdx.x / (across * down) % u32(is.slices);
  const i64 group = blockIdx.x / (across * down * u32(is.slices));
  const i64 first = slice * is.slice_length, stop = min(first + is.slice_length, is.depth);
  const int width = min(is.columns - left, i64(Columns));
  const int eighth = threadIdx.x % kWarp / 4, quarter = threadIdx.x % 4;
  const bool busy = top + threadIdx.x / kWarp * kWarp < is.rows;
  const W scale = -1 / *eps;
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
  fetch(0, first);
  if (busy) for_each<kQuads, 1>([&](int q, int) { load(q, first); });

  double total[2][kTiles][4] = {};
  bool sound = true;
  int buffer = 0;
  for (i64 start = first; start < stop; start += kDepth, buffer ^= 1) {
    copy_wait<0>();
    __syncthreads();  // These factors are whole, and the last have been read.
    if (start + kDepth < stop) fetch(buffer ^ 1, start + kDepth);
    const int length = busy ? min(stop - start, i64(kDepth)) : 0;
#pragma unroll 1
    for (int k = 0; k < length; k += 16 * kQuads) {
      for_each<kQuads, 2>([&](int q, int half) {
        double entries[2][4];
        for_each<2, 4>([&](int tile, int n) {
          const W exponent = convert<W>(costs[q](2 * tile + n % 2, 2 * half + n / 2)) * scale;
          sound &= exponent <= W(kWidestExponent);
          entries[tile][n] = wide_exp(exponent);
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
  sound = __all_sync(kAllLanes, sound);
  sums += (slice * is.groups + group) * is.columns * is.rows;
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
