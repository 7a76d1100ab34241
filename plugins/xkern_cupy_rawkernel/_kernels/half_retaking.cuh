// The second launch of a product, which has work only if the census of the first is not sound.
//
// Bfloat16 is then watched. Of float16, the watchers scale each stage out of the subnormal range
// before it is multiplied, and clouds that span too much for that are widened.
#pragma once

#include "half_sums.cuh"
#include "pair_subnormals.cuh"

// Leaves that of a block in scratch. The whole block calls it.
template <class Tile>
DEVICE void leave_census(const Window& window, const Course& course) {
  __syncthreads();  // Every warp has added its part.
  if (threadIdx.x >= Census::kWords) return;
  in_scratch<Census>(window, course.censuses)[blockIdx.x][threadIdx.x] =
      Tile::shared().census[threadIdx.x];
}

// Joins them all in the block's own. The whole block calls it.
template <class Tile>
DEVICE void join_censuses(const Window& window, const Course& course) {
  constexpr int kAtOnce = 9;
  const int* const words = in_scratch<int>(window, course.censuses);
  const int count = course.counters * Census::kWords;
  int own = 0;
#pragma unroll 1
  for (int first = threadIdx.x; first < count; first += kAtOnce * Tile::kThreads) {
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int word = first + n * Tile::kThreads;
      own = max(own, word < count ? words[word] : 0);
    }
  }
  Census& census = Tile::shared().census;
  if (threadIdx.x < Census::kWords) census[threadIdx.x] = 0;
  __syncthreads();
  if (own) atomicMax(&census[threadIdx.x % Census::kWords], own);
  __syncthreads();
}

template <class Tile>
DEVICE bool is_sound(const Problem& problem) {
  const Census& census = Tile::shared().census;
  if constexpr (Tile::kIsFloat16) return census.is_sound(problem.pass_width, problem.features);
  return doubtful_below(census.partner(), problem.features, __int_as_float(census.gamma)) == 0;
}

// The vote tells the compiler that the warp stays together.
template <class Tile>
DEVICE bool are_scalable() {
  return __all_sync(kAllLanes, Tile::shared().census.clouds[threadIdx.x % 2].is_scalable());
}

template <int Bytes>
DEVICE void scale_side(u8 (&side)[Bytes], int watcher, const Census::Cloud& cloud) {
  constexpr int kAtOnce = 4, kRound = kAtOnce * kWarp;
  static_assert(Bytes % (kRound * sizeof(Piece)) == 0);
  if (!cloud.subnormal) return;
  const u32 factor = (15 + cloud.shift()) * 0x4000400;
#pragma unroll 1
  for (int first = watcher * kRound; first < Bytes / sizeof(Piece); first += kWatchers * kRound) {
    Piece* const own = reinterpret_cast<Piece*>(side) + first + threadIdx.x % kWarp;
    Piece found[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) found[n] = own[n * kWarp];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
#pragma unroll
      for (u32& pair : found[n].at) pair = multiply_halves(pair, factor);
      own[n * kWarp] = found[n];
    }
  }
}

template <class Tile>
DEVICE void scale_tile(const Task& task, int watcher, Turn<Tile::kStages>& turn) {
  auto& shared = Tile::shared();
#pragma unroll 1
  for (int chunks = chunks_of(task); chunks > 0; --chunks, turn.advance()) {
    shared.filled[turn.stage].await(turn.parity);
    scale_side(shared.stages[turn.stage].x, watcher, shared.census.clouds[kX]);
    scale_side(shared.stages[turn.stage].y, kWatchers - 1 - watcher, shared.census.clouds[kY]);
    publish_to_warpgroups();
    shared.scaled[turn.stage].arrive();
  }
}

template <bool Long, class Tile>
DEVICE void retake(Sums<Tile>& sums, const Task& task, const Course& course,
                   Turn<Tile::kStages>& turn) {
  sums.clear();  // Or each of the two ways would keep registers of its own for them.
  if (!are_scalable<Tile>()) return sums.multiply_widened(task, turn);
  sums.template multiply<Long>(task, course, turn, [] {});
  const auto& [x, y] = Tile::shared().census.clouds;
  const float factor = __int_as_float(127 - x.shift() - y.shift() << 23);
  sums.each_band([&](auto& band, int) {
#pragma unroll
    for (float& sum : band) sum *= factor;
  });
}
