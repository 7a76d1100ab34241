// How the threads of a block carry states through time, whichever pass they compute.
#pragma once

#include "scan_semirings.cuh"
#include "scan_streams.cuh"

constexpr int kScanThreads = 256;

// `ScanProblem` and `ScanTiling`, with lanes and slots as exponents of two.
struct Problem {
  i64 channels, middle, inner, steps;
  i64 lane_bits, slot_bits, segments, segment_steps, slack;
  Array gate, x, states, cotangent, d_gate, d_x, initial, epsilon, start, end, total;
};

struct Addresses {
  void *gate, *x, *states, *cotangent, *d_gate, *d_x, *initial, *epsilon, *start, *end, *total;
};

// The threads that share a channel. Each has a slot, and slots are in the order of time.
template <class Ring, class W>
class Team {
  using M = Maps<Ring, W>;

 public:
  // `exchange` is shared memory for two maps for each thread.
  DEVICE Team(const Problem& p, Map* exchange)
      : lanes_(1 << p.lane_bits), span_(1 << (p.lane_bits + p.slot_bits)), exchange_(exchange) {}

  // Leaves each thread on its own, with no more shuffles or barriers.
  DEVICE void dissolve() { span_ = lanes_; }

  // Appends every slot's map to `running`, and returns what that was before this slot's.
  // The whole block calls it. R is the semiring of the maps.
  template <class R>
  DEVICE Map append(Map own, Map& running) {
    using Of = Maps<R, W>;
    const int width = min(span_, kWarp), lane = threadIdx.x % width;
    for (int distance = lanes_; distance < width; distance *= 2) {
      const Map earlier = shuffled_up(own, distance);
      if (lane >= distance) own = Of::then_checked(earlier, own);
    }
    const Map earlier = shuffled_up(own, lanes_ % kWarp);
    Map before = running;
    const int last = (width - lanes_) + lane % lanes_;
    if (span_ <= kWarp) {
      const Map all = {__shfl_sync(kAllLanes, own.gain, last, width),
                       __shfl_sync(kAllLanes, own.value, last, width)};
      running = Of::then_checked(running, all);
    } else {
      // Calls alternate between two buffers, so this barrier also ends the reads of the last call
      // before the next one writes.
      Map* totals = exchange_ + buffer_;
      buffer_ ^= kScanThreads;
      if (lane == last) totals[threadIdx.x] = own;
      __syncthreads();
      const int first = int(threadIdx.x) & -span_, mine = int(threadIdx.x) & -kWarp;
#pragma unroll 1
      for (int warp = first; warp < first + span_; warp += kWarp) {
        if (warp == mine) before = running;
        running = Of::then_checked(running, totals[warp + last]);
      }
    }
    return lane >= lanes_ ? Of::then_checked(before, earlier) : before;
  }

  // Appends `count` maps in memory to `running`. The whole block calls it.
  template <class R>
  DEVICE void fold(const Map* maps, int count, int slot, Map& running) {
    const int each = (count * lanes_ + span_ - 1) / span_;
    Map own = Maps<R, W>::identity();
#pragma unroll 4
    for (int n = slot * each; n < min(count, slot * each + each); ++n) {
      own = Maps<R, W>::then_checked(own, maps[n]);
    }
    append<R>(own, running);
  }

  // The states before and after each of a run's steps, given the state in `carry.value`.
  // Summaries only find the state in which the run begins; the steps themselves are the loop's.
  template <int K>
  DEVICE void advance(const Run<K>& run, const W (&gain)[K], const W (&input)[K], Map& carry,
                      W (&states)[K + 1]) {
    const bool alone = span_ == lanes_;
    states[0] = W(carry.value);
    if (!alone) {
      Map own = M::identity();
#pragma unroll
      for (int k = 0; k < K; ++k) {
        if (run.has(k)) own = M::then(own, {double(gain[k]), double(input[k])});
      }
      states[0] = W(append<Ring>(own, carry).value);
    }
#pragma unroll
    for (int k = 0; k < K; ++k) {
      const W next = Ring::template plus<W>(Ring::times(gain[k], states[k]), input[k]);
      states[k + 1] = run.has(k) ? next : states[k];
    }
    if (alone) carry.value = states[K];
    doubtful |= !alone && Ring::suspect(states[K]);
  }

  // Whether this thread has seen a state that the step-by-step loop might not give.
  bool doubtful = false;

 private:
  static DEVICE Map shuffled_up(Map x, int distance) {
    return {__shfl_up_sync(kAllLanes, x.gain, distance),
            __shfl_up_sync(kAllLanes, x.value, distance)};
  }

  const int lanes_;
  int span_, buffer_ = 0;
  Map* const exchange_;
};

// Runs a pass over the block's channels and segment.
//
// With one segment, `phase` is unused. With several there are Q + 2 launches. Phase j < Q stores
// each segment's summary of the j-th level that the pass computes, which needs those of the earlier
// levels. Phase Q writes the results. Phase Q + 1, with one block for all segments, ends as a
// single segment does: it adds up `total`, and runs doubtful channels again with one thread each.
template <class Pass, bool Segmented>
DEVICE void drive(const Addresses& at, Map* scratch, int phase, const Problem& p) {
  using W = typename Pass::Working;
  using Ring = typename Pass::Carried;
  using M = Maps<Ring, W>;
  constexpr int Q = Pass::kOrder, K = Pass::kRun;
  __shared__ Map exchange[2 * kScanThreads];

  if (!Segmented) phase = Q;
  const int lane_bits = p.lane_bits, slot_bits = p.slot_bits;
  const u32 parts = Segmented && phase <= Q ? p.segments : 1;
  const u32 segment = blockIdx.x % parts;
  const int slot = threadIdx.x >> lane_bits & ((1 << slot_bits) - 1);
  const int member =
      threadIdx.x >> (lane_bits + slot_bits) << lane_bits | (threadIdx.x & ((1 << lane_bits) - 1));
  const i64 wanted = i64(blockIdx.x / parts) * (kScanThreads >> slot_bits) + member;
  const bool active = wanted < p.channels;
  const i64 index = active ? wanted : 0;
  Channel channel = {0, 0, index};
  if (index >= p.inner) {
    const i64 rest = index / p.inner;
    channel = {0, rest, index - rest * p.inner};
    if (rest >= p.middle) channel.outer = rest / p.middle, channel.middle = rest % p.middle;
  }

  Pass pass(at, p, channel);
  Team<Ring, W> team(p, exchange);
  const Array& written = Pass::kBackward ? p.d_x : p.states;
  const int misplaced = channel.in(written) & (K - 1);
  const int lead = !p.slack ? 0 : written.step > 0 ? misplaced : K - 1 - misplaced;
  const auto record = [&](int level) {
    return scratch + (level * p.channels + index) * p.segments;
  };

  int stride = K << slot_bits;
  i64 begin = segment * p.segment_steps;
  i64 end = phase > Q ? 0 : min(begin + p.segment_steps, p.steps + p.slack);
  for (bool again = false;; again = true) {
    Map carry[Q];
#pragma unroll
    for (int j = 0; j < Q; ++j) {
      carry[j] = M::identity();
      if (Segmented && j == phase) break;
      const i64 level = (Pass::kBackward ? Q - 1 - j : j) * p.start.level;
      if (p.start.present) {
        carry[j].value = load_any<W>(at.start, DType(p.start.dtype), channel.in(p.start) + level);
      }
      if (Segmented && segment && !again)
        team.template fold<Ring>(record(j), segment, slot, carry[j]);
    }
    double total = 0;
    for (i64 tile = begin; tile < end; tile += stride) {
      const i64 first = tile + slot * K - lead;
      const int count = active ? max(i64(0), min(p.steps - first, i64(K))) : 0;
      const u32 missing = first < 0 ? (1u << -first) - 1 : 0;
      const Run<K> run = {first, ((1u << count) - 1) & ~missing};
      total += pass.take(run, team, carry, Segmented ? phase : Q);
    }
    if (Segmented && phase < Q) {
#pragma unroll
      for (int j = 0; j < Q; ++j) {
        if (j == phase && active && slot == 0) record(j)[segment] = carry[j];
      }
      return;
    }
    // A doubt travels as a NaN in the total. The barrier also puts the block's first writes of
    // the results before its second.
    if (!again && slot_bits && (__syncthreads_or(team.doubtful) || Segmented || p.total.present)) {
      Map sum = {1, 0};
      if (Segmented && phase > Q) {
        team.template fold<Real>(record(Q), p.segments, slot, sum);
      } else {
        team.template append<Real>({1, team.doubtful ? not_a_number<double>() : total}, sum);
      }
      if (!active || slot) return;
      total = sum.value;
      if (Segmented && phase == Q) {
        record(Q)[segment] = sum;
        return;
      }
      if (total != total) {
        team.dissolve();
        stride = K, begin = 0, end = p.steps + p.slack;
        continue;
      }
    }
    if (p.total.present && active && slot == 0) {
      store_any(at.total, DType(p.total.dtype), channel.in(p.total), total);
    }
    return;
  }
}
