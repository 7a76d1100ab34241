// How blocks walk through the tiles of a problem, whichever pass they compute.
#pragma once

#include "scan_relay.cuh"
#include "scan_streams.cuh"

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
//
// In a relay, `segments` blocks take the tiles in turns, in one launch, and the first one ends it.
template <class Pass, bool Segmented, bool Relayed>
DEVICE void walk(const Addresses& at, const Problem& p) {
  using W = typename Pass::Working;
  using Ring = typename Pass::Carried;
  constexpr int Q = Pass::kOrder, K = Pass::kRun;
  __shared__ Map exchange[2 * kScanThreads];

  const int phase = Segmented ? p.phase : Q, lane_bits = p.lane_bits;
  int slot_bits = p.slot_bits;
  const u32 parts = Relayed || (Segmented && phase <= Q) ? p.segments : 1;
  const u32 segment = blockIdx.x % parts;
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
  i64 length = p.steps + p.slack - begin;
  if (!Relayed) length = phase > Q ? 0 : min(p.segment_steps, length);
  while (true) {
    auto team = [&] {
      const Team<Ring, W> block(lane_bits, slot_bits, exchange);
      if constexpr (Relayed) {
        return Relay<Ring, W, Q>(block, at.scratch, parts, segment, slot);
      } else {
        return block;
      }
    }();
    Map carry[Q];
#pragma unroll
    for (int j = 0; j < Q; ++j) {
      carry[j] = identity<Ring>();
      if (j >= phase) continue;
      const i64 level = (Pass::kBackward ? Q - 1 - j : j) * p.start.level;
      if (p.start.present) {
        carry[j].value = load_any<W>(at.start, DType(p.start.dtype), channel.in(p.start) + level);
      }
      if (Segmented && segment) team.fold(record(j), segment, slot, carry[j]);
    }
    const int stride = (Relayed && slot_bits ? K * parts : K) << slot_bits;
    i64 first = begin + slot * K - lead;
    Pass pass(at, p, channel, first);
    double total = 0;
    for (i64 left = length; left > 0; left -= stride, first += stride) {
      if constexpr (kAligned<Pass::kWalk>) {
        if (active && first + stride < p.steps) pass.prefetch(stride);
      }
      const Run<K> run(first, active ? p.steps : 0, kAligned<Pass::kWalk>);
      total += pass.take(run, team, carry, phase);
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
    if (slot_bits && (doubts || Segmented || Relayed || p.total.present)) {
      Map sum = identity<Real>();
      if (phase > Q) {
        team.template fold<Real>(record(Q), p.segments, slot, sum);
      } else {
        team.template append<Real>({1, team.doubtful ? not_a_number<double>() : total}, sum);
      }
      total = sum.value;
    }
    if constexpr (Relayed) {
      if (slot_bits) total = team.finish(total);
      if (segment) return;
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
    if (!(slot_bits && (doubts || Segmented || Relayed) && __syncthreads_or(active))) return;
    slot_bits = 0, length = p.steps + p.slack;
  }
}

template <class Pass, bool Segmented, int MinBlocks>
__global__ void __launch_bounds__(kScanThreads, MinBlocks)
    scan(const __grid_constant__ Addresses at, const __grid_constant__ Problem p) {
  walk<Pass, Segmented, false>(at, p);
}

// Needs a cooperative launch, after `clear_boards`.
template <class Pass, int MinBlocks>
__global__ void __launch_bounds__(kScanThreads, MinBlocks)
    scan_relay(void* gate, void* x, void* states, void* cotangent, void* d_gate, void* d_x,
               void* initial, void* epsilon, void* start, void* end, void* total, Map* scratch,
               const __grid_constant__ Problem p) {
  walk<Pass, false, true>(
      {gate, x, states, cotangent, d_gate, d_x, initial, epsilon, start, end, total, scratch}, p);
}
