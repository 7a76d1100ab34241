// A matrix as in `pair_halves.cu` that has few tiles, in one launch and without scratch.
//
// A cluster has one tile, and each of its blocks a slice of the features. The blocks leave their
// sums in shared memory, and each adds up a share of the pairs. The warps that multiply also watch
// bfloat16, or take a census of float16. If that leaves a sum in doubt, the block takes its slice
// again, widened.
#include "half_doubts.cuh"
#include "half_results.cuh"
#include "half_sums.cuh"
#include "half_tally.cuh"
#include "half_unboxed.cuh"
#include "pair_profiles.cuh"
#include "pair_subnormals.cuh"

// One more warp has the copy engine fill the stages, unless the tile is `Unboxed`.
template <class Tile, int Slices>
struct Cluster {
  static constexpr int kWarps = 4 * Tile::kGroups;
  static constexpr int kThreads = (kWarps + (Tile::kBoxed ? 1 : kFillers)) * kWarp;
  // With the padding, a warp's rows are in different banks.
  static constexpr int kPitch = Tile::kColumns + 8;
  using Parts = float[Tile::kRows][kPitch];
  static_assert(sizeof(Parts) <= sizeof(Tile::Shared::stages));

  // They take the place of the stages, once those are read.
  static DEVICE Parts& parts() { return reinterpret_cast<Parts&>(Tile::shared().stages); }

  // Multiplies a warp's rows, and adds to the census or the partner.
  template <bool Long>
  static DEVICE void multiply(Sums<Tile>& sums, const Task& task, int run, int x_bytes,
                              int y_bytes) {
    auto visit = [&](auto look) {
      Turn<Tile::kStages> turn;
      auto together = [&](const auto& stage) { look(stage), __syncwarp(); };
      sums.template multiply<Long>(task, run, 0, turn, together, [] {});
    };
    if constexpr (Tile::kIsFloat16) {
      take_census<Tile, false, Tile::kRows / kWarps, Tile::kColumns / kWarps>(task, sums.warp,
                                                                              sums.warp, visit);
    } else {
      float partner = 0;
      visit([&](const auto& stage) {
        partner =
            max(partner, partner_in<kWarps>(stage, x_bytes, y_bytes, sums.warp, task.p.features));
      });
      raise_to_greatest(Tile::shared().partner, __float_as_int(partner));
    }
  }

  // A warp's sums of the 16 rows from `row` on.
  static DEVICE void leave(const float (&sums)[Tile::kColumns / 2], int row) {
    float* const own = &parts()[row + threadIdx.x % kWarp / 4][threadIdx.x % 4 * 2];
#pragma unroll
    for (int n = 0; n < Tile::kColumns / 2; n += 2) {
      const float two[2] = {sums[n], sums[n + 1]};
      store_vector(own + n % 4 * 4 * kPitch + n / 4 * 8, two);
    }
  }

  // Calls f(i, j, totals) for this thread's share of the tile, Width columns at a time. It
  // leaves out those pairs where i exceeds j by more than `below`.
  template <int Width, class F>
  static DEVICE void each_total(const Task& task, int below, F f) {
    constexpr int kAtOnce = Slices < 8 ? 8 / Slices : 1, kApart = Slices * kThreads;
    constexpr u32 kAcross = Tile::kColumns / Width;
    const Parts* all[Slices];
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
      all[slice] = Slices > 1 ? in_rank(slice, &parts()) : &parts();
    }
#pragma unroll 1
    for (u32 first = task.pass * kThreads + threadIdx.x; first < task.rows * kAcross;
         first += kAtOnce * kApart) {
      auto each_place = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int i = (first + n * kApart) / kAcross, j = (first + n * kApart) % kAcross * Width;
          if (i < task.rows && j < task.columns && i <= j + below) visit(n, i, j);
        }
      };
      float found[kAtOnce][Slices][Width];
      each_place([&](int n, int i, int j) {
#pragma unroll
        for (int slice = 0; slice < Slices; ++slice) {
          load_vector(found[n][slice], &(*all[slice])[i][j]);
        }
      });
      each_place([&](int n, int i, int j) {
#pragma unroll
        for (int e = Width; e < Slices * Width; ++e) {
          found[n][0][e % Width] += found[n][e / Width][e % Width];
        }
        f(i, j, found[n][0]);
      });
    }
  }
};

// Of a symmetric matrix, a tile has the pairs from the diagonal up, and their mirror images.
template <class C, class Out, class P>
DEVICE void write_totals(const Task& task, const P& profile) {
  const Array out = task[kResult];
  Out* const data = static_cast<Out*>(out.data);
  Out* const corner = data + out.index(task.row, task.column);
  const bool aligned = (out.row | task.columns | u64(corner) / sizeof(Out)) % 4 == 0;
  if (aligned && out.inner == 1 && !task.p.symmetric) {
    C::template each_total<4>(task, task.rows, [&](int i, int j, auto& totals) {
#pragma unroll
      for (float& total : totals) total = profile.value(total, 0);
      store_vector(corner + i * out.row + j, totals);
    });
  } else {
    const int below = task.p.symmetric ? task.column - task.row : task.rows;
    Out* const mirror = data + out.index(task.column, task.row);
    C::template each_total<1>(task, below, [&](int i, int j, auto& totals) {
      const float value = profile.value(totals[0], 0);
      store(corner + i * out.row + j * out.inner, value);
      if (task.p.symmetric && i < j + below) store(mirror + j * out.row + i * out.inner, value);
    });
  }
}

// The grid has slices along x, a row of tiles along y, and those of all problems along z. If
// Direct, there is one slice, and the copy engine writes the result.
template <class P, class Tile, class Out, bool Long, int Slices, bool Direct>
__global__ void __launch_bounds__(Cluster<Tile, Slices>::kThreads, Tile::kGroups > 1 ? 1 : 2)
    pair_half_cluster(const __grid_constant__ Window window,
                      const __grid_constant__ Problem problem, const __grid_constant__ BoxMap x,
                      const __grid_constant__ BoxMap y, const __grid_constant__ BoxMap result,
                      i64 x_bytes, i64 y_bytes, i64 run, Divisor down) {
  await_earlier();
  using C = Cluster<Tile, Slices>;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (Tile::kBoxed && warp == 0 && is_elected()) prefetch_map(x), prefetch_map(y);
  if (Direct && warp == 2 && is_elected()) prefetch_map(result);
  if (warp == 1 && is_elected()) Tile::prepare_gates(C::kWarps), publish_to_warpgroups();
  Census& census = Tile::shared().census;
  if (threadIdx.x < Census::kWords) census[threadIdx.x] = 0;
  if (threadIdx.x == 0) Tile::shared().partner = 0;
  u32 tile_row = blockIdx.z;
  const u32 batch = down.take(tile_row);
  const Task task = Tile::task(window, problem, {batch, blockIdx.y, tile_row, blockIdx.x});
  if (problem.symmetric && task.row >= task.column + task.columns) return;
  if constexpr (Tile::kWatches) clear_unfilled<Tile>(x_bytes, y_bytes);
  __syncthreads();
  const P profile(task, false);
  auto fill = [&](Turn<Tile::kStages> turn) {
    if constexpr (!Tile::kBoxed) read_tile<Tile>(task, warp - C::kWarps, turn);
    if (Tile::kBoxed && is_elected()) load_tile<Tile>(task, x, y, x_bytes + y_bytes, turn);
    __syncwarp();
  };
  const bool fills = warp >= C::kWarps;
  const int row = Tile::row(warp, 0);
  Sums<Tile> sums{warp};
  auto& [own] = sums.at;
  fills ? fill({}) : C::template multiply<Long>(sums, task, run, x_bytes, y_bytes);
  __syncthreads();  // The stages are read, and the census is whole.
  if constexpr (!Tile::kIsFloat16) {
    if (!fills) settle(own, row, task, profile.unit, __int_as_float(Tile::shared().partner));
  } else if (const float least = census.least_mass(features_of(task), problem.features);
             least > 0 && __syncthreads_or(!fills && is_in_doubt<Tile>(own, row, task, least))) {
    const int chunks = chunks_of(task);
    Turn<Tile::kStages> turn{chunks % Tile::kStages, chunks / Tile::kStages % 2};
    fills ? fill(turn) : sums.multiply_widened(task, turn);
    __syncthreads();  // The stages are read again.
  }
  if constexpr (Direct) {
    if (fills) return;
    Outbox<Tile, false> outbox(result, warp);
    outbox.hold(sums.at, task, [&](float sum) { return profile.value(sum, 0); });
    outbox.write_all();
    if (is_elected()) await_stores<0>();
  } else {
    if (!fills) C::leave(own, row);
    Slices > 1 ? cluster_sync() : __syncthreads();
    write_totals<C, Out>(task, profile);
  }
  // A block stays until the others have read its sums, which they have when they have used them.
  if constexpr (Slices > 1) cluster_barrier();
}
