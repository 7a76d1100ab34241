// How the threads of a block carry states through time, whichever pass they compute.
#pragma once

#include "scan_semirings.cuh"

constexpr int kScanThreads = 256;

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
    states[0] = W(alone() ? carry.value : append(summary<Ring>(gain, input), carry).value);
    take_steps(gain, input, carry, states);
  }

 protected:
  DEVICE bool alone() const { return span_ == lanes_; }

  template <int K>
  DEVICE void take_steps(const W (&gain)[K], const W (&input)[K], Map& carry, W (&states)[K + 1]) {
#pragma unroll
    for (int k = 0; k < K; ++k) {
      states[k + 1] = Ring::template plus<W>(Ring::times(gain[k], states[k]), input[k]);
    }
    if (alone()) carry.value = states[K];
    doubtful |= Ring::suspect(states[K]);
  }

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
