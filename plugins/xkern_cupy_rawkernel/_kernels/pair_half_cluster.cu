// A matrix as in `pair_halves.cu` that has few tiles, in one launch and without scratch.
//
// A cluster has one tile, and each of its blocks a slice of the features. The blocks leave their
// sums in shared memory, and each adds up a share of the pairs. The warps that multiply also take
// the census, of all their points. If it leaves a float16 value in doubt, the tile is taken again,
// widened.
#include "half_census.cuh"
#include "half_sums.cuh"
#include "half_unboxed.cuh"
#include "pair_profiles.cuh"
#include "pair_subnormals.cuh"

// If Boxed, one more warp has the copy engine fill the stages.
template <class Tile, int Slices, bool Boxed>
struct Cluster {
  static constexpr int kWarps = 4 * Tile::kGroups;
  static constexpr int kThreads = (kWarps + (Boxed ? 1 : kFillers)) * kWarp;
  // With the padding, a warp's rows are in different banks.
  static constexpr int kPitch = Tile::kColumns + 8;
  using Parts = float[Tile::kRows][kPitch];
  struct Notes {
    Census censuses[kWarps];
    int doubts[Slices];
  };
  static_assert(sizeof(Parts) <= sizeof(Tile::Shared::stages));

  // They take the places of the stages, once those are read, and of the strips.
  static DEVICE Parts& parts() { return reinterpret_cast<Parts&>(Tile::shared().stages); }
  static DEVICE Notes& notes() { return reinterpret_cast<Notes&>(Tile::shared().strips); }

  template <class T>
  static DEVICE T& of(int slice, T& own) {
    return Slices > 1 ? *in_rank(slice, &own) : own;
  }

  static DEVICE void meet() { Slices > 1 ? cluster_sync() : __syncthreads(); }

  // Of so many slices, or with 1 of this block's. The whole warp calls it.
  template <int Count>
  static DEVICE Census census() {
    Census found = {};
#pragma unroll
    for (int first = 0; first < Count * kWarps; first += kWarp) {
      const int n = (first + threadIdx.x % kWarp) % (Count * kWarps);
      Census& own = notes().censuses[n % kWarps];
      found = Census::joined(found, Count > 1 ? of(n / kWarps, own) : own);
    }
    return found.of_warp();
  }

  // Calls f(i, j, totals) for this thread's share of the tile, Width columns at a time.
  template <int Width, class F>
  static DEVICE void each_total(const Task& task, F f) {
    constexpr int kAtOnce = Slices < 8 ? 8 / Slices : 1, kApart = Slices * kThreads;
    constexpr u32 kAcross = Tile::kColumns / Width;
    const Parts* all[Slices];
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) all[slice] = &of(slice, parts());
#pragma unroll 1
    for (u32 first = task.pass * kThreads + threadIdx.x; first < task.rows * kAcross;
         first += kAtOnce * kApart) {
      auto each_place = [&](auto visit) {
#pragma unroll
        for (int n = 0; n < kAtOnce; ++n) {
          const int i = (first + n * kApart) / kAcross, j = (first + n * kApart) % kAcross * Width;
          if (i < task.rows && j < task.columns) visit(n, i, j);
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

  // Whether any thread of the cluster has one. All of them call it.
  static DEVICE bool any(bool doubt) {
    doubt = __syncthreads_or(doubt);
    if (threadIdx.x < Slices) of(threadIdx.x, notes()).doubts[blockIdx.x] = doubt;
    meet();
    // The stages may be filled again after this barrier.
    publish_to_warpgroups();
    return __syncthreads_or(notes().doubts[threadIdx.x % Slices]);
  }
};

// A warp multiplies its rows of the block's slice, and leaves the sums among the parts.
template <class Tile, class C, bool Long, bool Widened>
DEVICE void take_part(const Task& task, int warp, int run, float gamma, Turn<Tile::kStages> turn) {
  Sums<Tile> sums{warp};
  if constexpr (Widened) {
    sums.multiply_widened(task, turn);
  } else {
    Tally<Tile::kIsFloat16, Tile::kXAcross> x;
    Tally<Tile::kIsFloat16, Tile::kYAcross> y;
    sums.template multiply<Long>(task, run, 0, turn, [&](const auto& stage) {
      x.template read<Tile::kRows / 8 / C::kWarps>(stage.x, task.rows, warp, C::kWarps);
      y.template read<Tile::kColumns / 8 / C::kWarps>(stage.y, task.columns, warp, C::kWarps);
      __syncwarp();
    });
    x.end_tile(1), y.end_tile(1);
    const Census own = Census{x.word(), y.word()}.of_warp();
    if (threadIdx.x % kWarp == 0) C::notes().censuses[warp] = own;
  }
  named_barrier(1, C::kWarps * kWarp);  // The stages are read, and the censuses written.
  sums.each_band([&](auto& band, int, int row) {
    if constexpr (!Tile::kIsFloat16) {
      settle(band, row, task, gamma, C::template census<1>().partner());
    }
    float* const own = &C::parts()[row + threadIdx.x % kWarp / 4][threadIdx.x % 4 * 2];
#pragma unroll
    for (int n = 0; n < Tile::kColumns / 2; n += 2) {
      const float two[2] = {band[n], band[n + 1]};
      store_vector(own + n % 4 * 4 * C::kPitch + n / 4 * 8, two);
    }
  });
}

// Gives the least size of this thread's values. Of a symmetric matrix, it has the upper half.
template <class C, class Out, class P>
DEVICE float write_totals(const Task& task, const P& profile, bool may_pack) {
  const Array out = task[kResult];
  Out* const data = static_cast<Out*>(out.data);
  Out* const corner = data + out.index(task.row, task.column);
  float least = infinity<float>();
  auto finish = [&](auto& totals) {
#pragma unroll
    for (float& total : totals) total = profile.value(total, 0), least = min(least, fabs(total));
  };
  const bool aligned = (out.row | task.columns | u64(corner) / sizeof(Out)) % 4 == 0;
  if (may_pack && aligned && out.inner == 1 && !task.p.symmetric) {
    C::template each_total<4>(task, [&](int i, int j, auto& totals) {
      finish(totals), store_vector(corner + i * out.row + j, totals);
    });
  } else {
    const int above = task.p.symmetric ? task.column - task.row : 1 << 30;
    Out* const mirror = data + out.index(task.column, task.row);
    C::template each_total<1>(task, [&](int i, int j, auto& totals) {
      if (i > j + above) return;
      finish(totals), store(corner + i * out.row + j * out.inner, totals[0]);
      if (task.p.symmetric && i < j + above) store(mirror + j * out.row + i * out.inner, totals[0]);
    });
  }
  return least;
}

// The grid has slices along x, a row of tiles along y, and those of all problems along z.
template <class P, class Tile, class Out, bool Long, int Slices, bool Boxed>
__global__ void __launch_bounds__(Cluster<Tile, Slices, Boxed>::kThreads, Tile::kGroups > 1 ? 1 : 2)
    pair_half_cluster(const __grid_constant__ Window window,
                      const __grid_constant__ Problem problem, const __grid_constant__ BoxMap x,
                      const __grid_constant__ BoxMap y, i64 stage_bytes, i64 run, Divisor down) {
  await_earlier();
  using C = Cluster<Tile, Slices, Boxed>;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0);
  if (Boxed && warp == 0 && is_elected()) prefetch_map(x), prefetch_map(y);
  if (warp == 1 && is_elected()) {
    Tile::prepare_gates(Boxed ? 1 : kFillers * kWarp, C::kWarps), publish_to_warpgroups();
  }
  u32 row = blockIdx.z;
  const u32 batch = down.take(row);
  const Task task(window, problem, Tile::kRows, Place{batch, blockIdx.y, row, blockIdx.x});
  if (problem.symmetric && task.row >= task.column + task.columns) return;
  __syncthreads();
  const P profile(task, false);
  auto fill = [&](Turn<Tile::kStages> turn) {
    if constexpr (!Boxed) read_tile<Tile>(task, warp - C::kWarps, turn);
    if (Boxed && is_elected()) load_tile<Tile>(task, x, y, stage_bytes, turn);
    __syncwarp();
  };
  const bool fills = warp >= C::kWarps;
  fills ? fill({}) : take_part<Tile, C, Long, false>(task, warp, run, profile.unit, {});
  C::meet();
  const float least = write_totals<C, Out>(task, profile, true);
  if constexpr (Tile::kIsFloat16) {
    const float loss = C::template census<Slices>().loss(Slices, problem.features);
    if (const float size = doubtful_size(profile, loss); size >= 0 && C::any(least <= size)) {
      const int chunks = chunks_of(task);
      const Turn<Tile::kStages> turn{chunks % Tile::kStages, chunks / Tile::kStages % 2};
      fills ? fill(turn) : take_part<Tile, C, Long, true>(task, warp, run, profile.unit, turn);
      C::meet();
      write_totals<C, Out>(task, profile, false);
    }
  }
  // A block stays until the others have read its sums.
  if constexpr (Slices > 1) cluster_barrier();
}
