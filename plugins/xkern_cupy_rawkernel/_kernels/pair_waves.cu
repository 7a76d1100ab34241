// A large float64 matrix of distances in whole waves of tiles, one tile to a multiprocessor.
//
// The tiles that would not fill a last wave are cut into slices of the features. Each slice leaves
// its products in scratch, and `pair_waves_join` turns their sum into K.
#include "pair_double_expansion.cuh"
#include "pair_sinks.cuh"

constexpr int kSide = kTileRows;

// The fields are described in `_pair_waves.py`.
struct Waves {
  i64 whole, rest, slices, length, parts;

  // The dense products that a slice gives for the nth of the rest.
  DEVICE double* part(const Window& w, u32 slice, u32 n) const {
    return in_scratch<double>(w, parts) + (slice * rest + n) * kSide * kSide;
  }
};

// What a block takes. Those of the whole tiles come first, and then those of each slice.
struct Share {
  bool is_slice;
  u32 tile, slice = 0;
  i64 first = 0, most;

  DEVICE Share(const Waves& waves, i64 features)
      : is_slice(blockIdx.x >= waves.whole), tile(blockIdx.x), most(features) {
    if (!is_slice) return;
    slice = (tile - u32(waves.whole)) / u32(waves.rest), tile -= slice * u32(waves.rest);
    first = slice * waves.length, most = min(waves.length, features - first);
  }

  DEVICE double* part(const Window& w, const Waves& waves) const {
    return waves.part(w, slice, tile - waves.whole);
  }
};

DEVICE bool has_work(const Task& task) {
  return !task.is_empty() && !is_declined(task.w, task.p, task.local_batch);
}

// From centred points, as in `pair_tiles`. A block that has one tile has the registers for chunks
// twice as long, which halves the additions that hold up the tensor cores. Its tile may be narrower
// by groups of 16 columns, and then takes less time.
template <class P, class X, class Y, class Out>
__global__ void __launch_bounds__(kTileThreads, 1)
    pair_waves(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
               const __grid_constant__ Waves waves) {
  await_earlier();
  using Source = DoubleExpansion<P, kSide, 8, X, Y>;
  using Values = typename Source::Values;
  const Share share(waves, problem.padded_features);
  const Task task(window, problem, kSide, share.tile);
  if (!has_work(task)) return;
  prepare_bulk_copies();
  u8* const shared = dynamic_shared<u8>() + kHeaderBytes;
  const P profile(task, false);
  const Tile<double> tile{task.column, task.columns};

  Values s = {};
  {
    Source source(task, profile, shared);
    const int first = share.first / Source::kChunk, chunks = share.most / Source::kChunk;
    auto fetch = [&](int chunk) {
      source.fetch_groups(tile, first + chunk, chunk % 2);
      copy_commit(), commit_bulk();
    };
    source.begin(tile);
    fetch(0);
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk) {
      copy_wait<0>(), await_bulk(chunk % 2);
      source.hold_rows();
      free_stage();
      if (chunk + 1 < chunks) fetch(chunk + 1);
      source.add_more(s, chunk % 2);
    }
  }
  if (share.is_slice) {
    double* const part = share.part(window, waves);
    Values::each([&](int r, int n) {
      if (n % 2 || Values::column(n) >= task.columns) return;
      const double two[2] = {s(r, n), s(r, n + 1)};
      store_vector(part + own_row(r) * kSide + Values::column(n), two);
    });
  } else if (warp_row() < task.rows) {
    // A new source, so that no norms take registers during the products.
    const Source source(task, profile, shared);
    source.complete(s, tile);
    Matrix<P, kSide, Out>(task, profile, shared + source.shared_bytes()).consume(s, tile);
  }
}

// A lane has so many pairs of a row, a warp's width apart.
constexpr int kPerLane = kSide / kWarp;

// Turns the products of row i into s. The whole warp redoes each pair for which that is not sound.
template <class P, class X, class Y>
DEVICE void expand(double (&s)[kPerLane], const Task& task, i64 i) {
  const int lane = threadIdx.x % kWarp;
  const double x = *packed_norms(task, kX, i);
  u32 marked = 0;
#pragma unroll
  for (int n = 0; n < kPerLane; ++n) {
    const double y = packed_norms(task, kY, task.column)[min(n * kWarp + lane, task.columns - 1)];
    const double found = fma(s[n], -2.0, x + y);
    const bool sound = expansion_holds<P>(found, x, y, 1.0) || surely_vanishes<P>(found, x + y);
    marked |= u32(!sound && n * kWarp + lane < task.columns) << n;
    s[n] = max(found, 0.0);
  }
  while (const u32 waiting = __ballot_sync(kAllLanes, marked != 0)) {
    const int owner = __ffs(waiting) - 1, n = __shfl_sync(kAllLanes, __ffs(marked) - 1, owner);
    const i64 j = task.column + n * kWarp + owner;
    const double exact = warp_sum(squared_differences<X, Y, kWarp>(task, i, j));
    if (lane != owner) continue;
    marked &= marked - 1;
#pragma unroll
    for (int e = 0; e < kPerLane; ++e) s[e] = e == n ? exact : s[e];
  }
}

// A warp takes a row of a tile. X and Y are the dtypes of the clouds. The L2 cache bounds it.
template <class P, class X, class Y>
__global__ void __launch_bounds__(kTileThreads)
    pair_waves_join(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
                    const __grid_constant__ Waves waves) {
  await_earlier();
  const u32 line = blockIdx.x * (kTileThreads / kWarp) + threadIdx.x / kWarp;
  const int tile = line / kSide, row = line % kSide, lane = threadIdx.x % kWarp;
  const Task task(window, problem, kSide, waves.whole + tile);
  if (!has_work(task) || row >= task.rows) return;
  double sums[kPerLane] = {};
#pragma unroll 4
  for (int slice = 0; slice < waves.slices; ++slice) {
    const double* const from = waves.part(window, slice, tile) + row * kSide + lane;
#pragma unroll
    for (int n = 0; n < kPerLane; ++n)
      sums[n] += n * kWarp + lane < task.columns ? from[n * kWarp] : 0;
  }
  const i64 i = task.row + row;
  expand<P, X, Y>(sums, task, i);
  const P profile(task, false);
#pragma unroll
  for (int n = 0; n < kPerLane; ++n) {
    const int j = n * kWarp + lane;
    if (j < task.columns) task[kResult].set(i, task.column + j, profile.value(sums[n], 0));
  }
}
