// Takes again those values of a float16 matrix that subnormal factors may have spoilt.
//
// A loss is harmless if it is under a quarter of float16's spacing at the value. The census mostly
// shows that of all values, and then nothing else is read. Otherwise a block looks for small values
// in one square of the matrix after another.
#include "half_census.cuh"
#include "half_widened.cuh"
#include "pair_profiles.cuh"

constexpr int kSide = 64;

// A row and a column of a square.
struct Spot {
  int i, j;
};

template <bool XAcross, bool YAcross>
struct Square {
  static constexpr bool kXAcross = XAcross, kYAcross = YAcross;
  static constexpr int kColumns = kSide, kStages = 3;
  // With more doubtful values than these, multiplying the whole square is the faster.
  static constexpr int kFew = XAcross || YAcross ? 4 : 16;

  struct Shared {
    u8 stages[kStages][2][kSquareBytes];
    Gate filled[kStages];
    Census censuses[4];
    Spot spots[kFew];
    double sums[kFew][4];
    int counts[4], listed;
  };

  static DEVICE Shared& shared() { return *dynamic_shared<Shared>(); }
};

// That of the nth value that a thread looks at. Lanes are neighbours in memory.
DEVICE Spot spot_of(const Array& out, int n) {
  const int near = threadIdx.x % kSide, far = 2 * n + threadIdx.x / kSide;
  return out.inner == 1 ? Spot{far, near} : Spot{near, far};
}

DEVICE float half_at(const Array& array, i64 i, i64 k) {
  return load<float>(static_cast<const Half*>(array.data) + array.index(i, k));
}

// A bit for each of this thread's values.
DEVICE u32 find_doubts(const Task& task, float size) {
  const Array out = task[kResult];
  u32 doubts = 0;
#pragma unroll
  for (int n = 0; n < 32; ++n) {
    const Spot at = spot_of(out, n);
    const int i = min(at.i, task.rows - 1), j = min(at.j, task.columns - 1);
    const bool small = fabs(half_at(out, task.row + i, task.column + j)) <= size;
    doubts |= u32(small & i == at.i & j == at.j) << n;
  }
  return doubts;
}

// Those that are listed. Each warp takes a quarter of the features.
template <class S, class P>
DEVICE void retake_pairs(const Task& task, const P& profile, int count) {
  constexpr int kAtOnce = 32;
  auto& shared = S::shared();
  const Array xs = task[kX], ys = task[kY];
#pragma unroll 1
  for (int n = 0; n < count; ++n) {
    const Spot at = shared.spots[n];
    double sum = 0;
#pragma unroll 1
    for (int first = threadIdx.x; first < task.p.features; first += kAtOnce * kGroupThreads) {
      float part = 0;
#pragma unroll
      for (int e = 0; e < kAtOnce; ++e) {
        const int k = min(first + e * kGroupThreads, int(task.p.features) - 1);
        const float term = half_at(xs, task.row + at.i, k) * half_at(ys, task.column + at.j, k);
        part += k == first + e * kGroupThreads ? term : 0;
      }
      sum += part;
    }
    sum = warp_sum(sum);
    if (threadIdx.x % kWarp == 0) shared.sums[n][threadIdx.x / kWarp] = sum;
  }
  __syncthreads();  // Every warp has written.
  if (threadIdx.x >= count) return;
  const Spot at = shared.spots[threadIdx.x];
  const auto& [a, b, c, d] = shared.sums[threadIdx.x];
  task[kResult].set(task.row + at.i, task.column + at.j, profile.value(a + b + c + d, 0));
}

template <class S, class P>
DEVICE void retake_square(const Task& task, const P& profile, const BoxMap& x, const BoxMap& y,
                          Turn<S::kStages>& turn) {
  // Plain sums of so many chunks keep the bound.
  constexpr int kRun = 1024;
  auto& shared = S::shared();
  const int chunks = (task.p.features + kChunk - 1) / kChunk, row = threadIdx.x / kWarp * 16;
  auto fill = [&](int chunk, int stage) {
    if (threadIdx.x || chunk >= chunks) return;
    Gate& filled = shared.filled[stage];
    filled.arrive_expecting(2 * kSquareBytes);
    load_points<kSide, S::kXAcross, false>(shared.stages[stage][0], x, task.row, kChunk * chunk,
                                           batch_in(task, kX), filled);
    load_points<kSide, S::kYAcross, false>(shared.stages[stage][1], y, task.column, kChunk * chunk,
                                           batch_in(task, kY), filled);
  };
  for (int n = 0; n < S::kStages; ++n) fill(n, (turn.stage + n) % S::kStages);
  float totals[kSide / 2] = {}, sums[kSide / 2] = {};
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk, turn.advance()) {
    const auto& stage = shared.stages[turn.stage];
    shared.filled[turn.stage].await(turn.parity);
    if (row < task.rows) add_widened<S>(sums, stage[0], stage[1], row, task.columns);
    __syncthreads();  // Every warp has read the stage.
    fill(chunk + S::kStages, turn.stage);
    if (chunk % kRun < kRun - 1) continue;
#pragma unroll
    for (int n = 0; n < kSide / 2; ++n) carry(totals[n], sums[n]);
  }
  const Array out = task[kResult];
#pragma unroll
  for (int n = 0; n < kSide / 2; ++n) {
    const int lane = threadIdx.x % kWarp, i = row + n % 4 / 2 * 8 + lane / 4;
    const int j = n / 4 * 8 + lane % 4 * 2 + n % 2;
    if (i >= task.rows || j >= task.columns) continue;
    store(static_cast<Half*>(out.data) + out.index(task.row + i, task.column + j),
          profile.value(totals[n] + sums[n], 0));
  }
}

// The fields are described in `_pair_settle.py`.
struct Settling {
  i64 squares, census, watchers, slices;
};

template <class P, bool XAcross, bool YAcross>
__global__ void __launch_bounds__(kGroupThreads, 2)
    pair_settle(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
                const __grid_constant__ Settling settling, const __grid_constant__ BoxMap x,
                const __grid_constant__ BoxMap y) {
  await_earlier();
  using S = Square<XAcross, YAcross>;
  auto& shared = S::shared();
  Census census = {};
#pragma unroll 1
  for (int first = threadIdx.x; first < settling.watchers; first += 4 * kGroupThreads) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const int watcher = min(first + n * kGroupThreads, int(settling.watchers) - 1);
      census = Census::joined(census, in_scratch<Census>(window, settling.census)[watcher]);
    }
  }
  census = census.of_warp();
  if (threadIdx.x % kWarp == 0) shared.censuses[threadIdx.x / kWarp] = census;
  if (threadIdx.x < S::kStages) shared.filled[threadIdx.x].prepare(1), publish_to_warpgroups();
  __syncthreads();
  for (const Census& other : shared.censuses) census = Census::joined(census, other);
  const float loss = census.loss(settling.slices, problem.features);

  const bool one_gamma = problem.strides[kGamma].batch == 0;
  if (one_gamma && doubtful_size(P(Task(window, problem, kSide, Place{}), false), loss) < 0) return;
  Turn<S::kStages> turn;
#pragma unroll 1
  for (u32 n = blockIdx.x; n < settling.squares; n += gridDim.x) {
    const Task task(window, problem, kSide, n);
    const P profile(task, false);
    const float size = doubtful_size(profile, loss);
    if (size < 0) continue;
    u32 doubts = find_doubts(task, size);
    if (threadIdx.x == 0) shared.listed = 0;
    const int count =
        block_reduce(__popc(doubts), [](int a, int b) { return a + b; }, shared.counts);
    if (count > S::kFew) {
      retake_square<S>(task, profile, x, y, turn);
    } else if (count) {
      for (; doubts; doubts &= doubts - 1) {
        shared.spots[atomicAdd(&shared.listed, 1)] = spot_of(task[kResult], __ffs(doubts) - 1);
      }
      __syncthreads();  // The list is whole.
      retake_pairs<S>(task, profile, count);
    }
  }
}
