// How the threads of a block carry states through time, whichever pass they compute.
#pragma once

#include "scan_semirings.cuh"
#include "scan_streams.cuh"

constexpr int kScanThreads = 256;

// `ScanProblem` and `ScanTiling`, with lanes and slots as exponents of two.
struct Problem {
  i64 channels, middle, inner, steps;
  i64 lane_bits, slot_bits, segments, segment_steps, slack, phase;
  Array gate, x, states, cotangent, d_gate, d_x, initial, epsilon, start, end, total;
};

struct Addresses {
  void *gate, *x, *states, *cotangent, *d_gate, *d_x, *initial, *epsilon, *start, *end, *total;
  Map* scratch;
};

// The threads that share a channel. Each has a slot, and slots are in the order of time. The whole
// block calls each method.
template <class Ring, class W>
class Team {
 public:
  // Whether this thread has seen a state that the step-by-step loop might not give.
  bool doubtful = false;

  // `exchange` is shared memory for two maps for each thread.
  DEVICE Team(int lane_bits, int slot_bits, Map* exchange)
      : lanes_(1 << lane_bits), span_(lanes_ << slot_bits), exchange_(exchange) {}

  // Appends every slot's map to `running`, and returns what that was before this slot's.
  template <class R = Ring>
  DEVICE Map append(Map own, Map& running) {
    const int width = min(span_, kWarp), lane = threadIdx.x & (width - 1);
#pragma unroll
    for (int distance = 1; distance < kWarp; distance *= 2) {
      if (distance < lanes_ || distance >= width) continue;
      const Map earlier = shuffled_up(own, distance);
      if (lane >= distance) own = join<R>(earlier, own);
    }
    Map before = running;
    const int last = width - lanes_ + (lane & (lanes_ - 1));
    if (span_ <= kWarp) {
      running = join<R>(running, {__shfl_sync(kAllLanes, own.gain, last, width),
                                  __shfl_sync(kAllLanes, own.value, last, width)});
    } else {
      // Calls alternate between two buffers, so this barrier also ends the reads of the last call
      // before the next one writes.
      Map* totals = exchange_ + buffer_;
      buffer_ ^= kScanThreads;
      if (lane == last) totals[threadIdx.x] = own;
      __syncthreads();
      const int mine = int(threadIdx.x) & (span_ - 1) & -kWarp;
      totals += (int(threadIdx.x) & -span_) + last;
#pragma unroll 2
      for (int warp = 0; warp < span_; warp += kWarp) {
        if (warp == mine) before = running;
        running = join<R>(running, totals[warp]);
      }
    }
    if (lanes_ == width) return before;
    const Map earlier = shuffled_up(own, lanes_);
    return lane >= lanes_ ? join<R>(before, earlier) : before;
  }

  // Appends `count` maps in memory to `running`.
  template <class R = Ring>
  DEVICE void fold(const Map* maps, int count, int slot, Map& running) {
    const int each = (count * lanes_ + span_ - 1) / span_;
    Map own = identity<R>();
#pragma unroll 4
    for (int n = slot * each; n < min(count, slot * each + each); ++n) own = join<R>(own, maps[n]);
    append<R>(own, running);
  }

  // The states before and after each of a run's steps, given the state in `carry.value`.
  // Summaries only find the state in which the run begins; the steps themselves are the loop's.
  template <int K>
  DEVICE void advance(const W (&gain)[K], const W (&input)[K], Map& carry, W (&states)[K + 1]) {
    const bool alone = span_ == lanes_;
    states[0] = W(alone ? carry.value : append(summary<Ring>(gain, input), carry).value);
#pragma unroll
    for (int k = 0; k < K; ++k) {
      states[k + 1] = Ring::template plus<W>(Ring::times(gain[k], states[k]), input[k]);
    }
    if (alone) carry.value = states[K];
    doubtful |= Ring::suspect(states[K]);
  }

 private:
  // Beyond this gain, a real map may be the difference of two huge numbers where the loop's state
  // stays small.
  static constexpr double kMaxGain = 1 << 20;

  template <class R>
  DEVICE Map join(Map first, Map second) {
    if constexpr (kSame<R, Real>) doubtful |= fabs(second.gain) > kMaxGain;
    return then<R, W>(first, second);
  }

  static DEVICE Map shuffled_up(Map x, int distance) {
    return {__shfl_up_sync(kAllLanes, x.gain, distance),
            __shfl_up_sync(kAllLanes, x.value, distance)};
  }

  const int lanes_, span_;
  int buffer_ = 0;
  Map* const exchange_;
};

DEVICE Channel channel_at(i64 index, const Problem& p) {
  if (index < p.inner) return {0, 0, index};
  const i64 rest = index / p.inner, inner = index - rest * p.inner;
  if (rest < p.middle) return {0, rest, inner};
  return {rest / p.middle, rest % p.middle, inner};
}

// Runs a pass over the block's channels and segment.
//
// With one segment there is one launch. With several, phase j < Q stores each segment's summary of
// the j-th level that the pass computes, which needs those of the earlier levels. Phase Q writes
// the results. Phase Q + 1, with one block for all segments, ends as a single segment does: it adds
// up `total`, and runs doubtful channels again with one thread each.
template <class Pass, bool Segmented, int MinBlocks>
__global__ void __launch_bounds__(kScanThreads, MinBlocks)
    scan(const __grid_constant__ Addresses at, const __grid_constant__ Problem p) {
  using W = typename Pass::Working;
  using Ring = typename Pass::Carried;
  constexpr int Q = Pass::kOrder, K = Pass::kRun;
  __shared__ Map exchange[2 * kScanThreads];

  const int phase = Segmented ? p.phase : Q, lane_bits = p.lane_bits;
  int slot_bits = p.slot_bits;
  const u32 parts = Segmented && phase <= Q ? p.segments : 1, segment = blockIdx.x % parts;
  const int slot = threadIdx.x >> lane_bits & ((1 << slot_bits) - 1);
  const int member =
      threadIdx.x >> (lane_bits + slot_bits) << lane_bits | (threadIdx.x & ((1 << lane_bits) - 1));
  const i64 wanted = i64(blockIdx.x / parts) * (kScanThreads >> slot_bits) + member;
  bool active = wanted < p.channels;
  const i64 index = active ? wanted : 0;
  const Channel channel = channel_at(index, p);
  const Array& written = Pass::kBackward ? p.d_x : p.states;
  const int lead = (written.step > 0 ? channel.in(written) : ~channel.in(written)) & p.slack;
  const auto record = [&](int level) {
    return at.scratch + (level * p.channels + index) * p.segments;
  };

  const i64 begin = segment * p.segment_steps;
  i64 length = phase > Q ? 0 : min(p.segment_steps, p.steps + p.slack - begin);
  while (true) {
    Team<Ring, W> team(lane_bits, slot_bits, exchange);
    Map carry[Q];
#pragma unroll
    for (int j = 0; j < Q; ++j) {
      carry[j] = identity<Ring>();
      if (j >= phase) continue;
      const i64 level = (Pass::kBackward ? Q - 1 - j : j) * p.start.level;
      if (p.start.present) {
        carry[j].value = load_any<W>(at.start, DType(p.start.dtype), channel.in(p.start) + level);
      }
      if (segment) team.fold(record(j), segment, slot, carry[j]);
    }
    const int stride = K << slot_bits;
    i64 first = begin + slot * K - lead;
    Pass pass(at, p, channel, first);
    double total = 0;
    for (i64 left = length; left > 0; left -= stride, first += stride) {
      total += pass.take(Run<K>(first, active ? p.steps : 0), team, carry, phase);
      pass.skip(stride);
    }
    if (phase < Q) {
#pragma unroll
      for (int j = 0; j < Q; ++j) {
        if (j == phase && active && slot == 0) record(j)[segment] = carry[j];
      }
      return;
    }

    // A doubt travels as a NaN in the total.
    const bool doubts = slot_bits && __syncthreads_or(active && team.doubtful);
    if (slot_bits && (doubts || Segmented || p.total.present)) {
      Map sum = identity<Real>();
      if (phase > Q) {
        team.template fold<Real>(record(Q), p.segments, slot, sum);
      } else {
        team.template append<Real>({1, team.doubtful ? not_a_number<double>() : total}, sum);
      }
      total = sum.value;
    }
    active &= slot == 0;
    if (Segmented && phase == Q) {
      if (active) record(Q)[segment] = {1, total};
      return;
    }
    if (active && p.total.present) {
      store_any(at.total, DType(p.total.dtype), channel.in(p.total), total);
    }
    // This barrier also puts the block's first writes of the results before its second.
    active &= total != total;
    if (!(slot_bits && (doubts || Segmented) && __syncthreads_or(active))) return;
    slot_bits = 0, length = p.steps + p.slack;
  }
}
