// Solves each problem to a tolerance in one launch, with a crew of one block or more.
//
// Each block of a crew holds the whole state and follows the schedule for itself, with the same
// bits as the others. Only the half-steps are divided, and so a block reads only a slice of the
// cost in each orientation. A barrier for each half-step bounds a small problem, and the reading a
// large.
#include "sinkhorn_schedule.cuh"

// A sweep of this block's slice, after which it has the other blocks' points too.
template <class W, class Cost>
struct CrewSweep : Sweep<W, Cost> {
  Crew& crew;

  DEVICE void operator()(bool move) const {
    Sweep<W, Cost>::operator()(move);
    if (crew.alone()) return;
    const State<W>& own = this->update.own;
    const int points = this->cost.size;
    W* board = crew.board<W>();
    __syncthreads();  // The slice is written.
    for (int i = this->slice.first + threadIdx.x; i < this->slice.stop; i += kThreads) {
      __stcg(board + 2 * i, own.potential[i]), __stcg(board + 2 * i + 1, own.softmin[i]);
    }
    const W* all = crew.meet<W>();
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < points; first += kInFlight * kThreads) {
      W x[kInFlight][2];
      for_each<kInFlight, 2>([&](int r, int n) {
        x[r][n] = __ldcg(all + 2 * min(first + r * kThreads, points - 1) + n);
      });
      for_each<kInFlight, 1>([&](int r, int) {
        const int i = first + r * kThreads;
        if (i < points) this->update.set(i, x[r][0]), own.softmin[i] = x[r][1];
      });
    }
  }
};

template <Held What, class W>
DEVICE auto crew_sweep_of(const Transport<W>& p, W* state, int s, Crew& crew) {
  const Slice slice = crew.slice(s, p.is.side[s].size);
  const auto sweep = sweep_of<What>(p, state, s, slice, crew.is.height[0]);
  return CrewSweep<W, decltype(sweep.cost)>{sweep, crew};
}

template <class W, class Cost>
DEVICE Range range_of(const CrewSweep<W, Cost>& rows) {
  const int runs = (rows.cost.depth + kRun - 1) / kRun;
  Extremes<W> seen;
  for (int run = rows.slice.first * runs + threadIdx.x; run < rows.slice.stop * runs;
       run += kThreads) {
    seen.include(rows.cost, run / runs, run % runs * kRun);
  }
  W least = seen.least, most = seen.most;
  double low = -block_max(-least), high = block_max(most);
  if (Crew& crew = rows.crew; !crew.alone()) {
    if (threadIdx.x < 2) {
      __stcg(crew.board<W>() + 2 * crew.rank() + threadIdx.x, W(threadIdx.x ? high : low));
    }
    const W* all = crew.meet<W>();
    for (int rank = threadIdx.x; rank < crew.is.size; rank += kThreads) {
      least = min(least, __ldcg(all + 2 * rank)), most = max(most, __ldcg(all + 2 * rank + 1));
    }
    low = -block_max(-least), high = block_max(most);
  }
  return Range::of(low, high);
}

// The blocks' states follow the crews' scratch, unless shared memory holds them.
template <class W, Held What>
__global__ void __launch_bounds__(kThreads, 512 / kThreads)
    sinkhorn_block_solve(SINKHORN_OPERANDS(W), Bool* converged, i32* n_iter, u8* scratch,
                         const __grid_constant__ TransportLayouts is, Goal goal,
                         const __grid_constant__ CrewLayout crews) {
  Crew crew(crews, scratch);
  Transport<W> p = SINKHORN_PROBLEM(W, is, crew.group());
  const i64 half = State<W>::length(is) / 2;
  W* copies = dynamic_shared<W>();
  if constexpr (What == kNeither) {
    copies = reinterpret_cast<W*>(scratch + is.groups * crews.pitch) + 3 * half * blockIdx.x;
  }
  W* state = copies + half;
  const Masses masses(p);
  prepare(p, masses, state);
  auto rows = crew_sweep_of<What>(p, state, 0, crew);
  auto columns = crew_sweep_of<What>(p, state, 1, crew);
  __syncthreads();  // The copy of the cost is whole.
  const Range range = range_of(rows);
  const bool valid = masses.valid && range.valid;
  const Outcome outcome =
      solve(p, masses, copies, state, rows, columns, range.low, range.high, valid, goal);
  crew.leave();
  if (crew.rank()) return;
  deliver(p, state, outcome.quality, valid);
  outcome.report(goal, p.group, converged, n_iter);
}
