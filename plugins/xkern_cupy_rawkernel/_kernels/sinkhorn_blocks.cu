// Sinkhorn with one block to a problem and all iterations in one launch. The state stays in shared
// memory, and so does a small cost. The latency of a half-step bounds it, or else the exponentials.
#include "sinkhorn.cuh"

// A copy of the cost in shared memory, with one side's points as rows.
template <class W>
struct SharedCost {
  using Index = int;
  W* data;
  int pitch;

  // The padding spreads neighbouring rows over the banks.
  static DEVICE int pitch_for(i64 depth) { return State<W>::padded(depth) + 16 / sizeof(W); }

  DEVICE SharedCost(const Transport<W>& p, W* start, int s)
      : data(start + (s ? p.is.side[0].size * pitch_for(p.is.side[1].size) : 0)),
        pitch(pitch_for(p.is.side[1 - s].size)) {
    const int runs = pitch / kRun;
    for (int run = threadIdx.x; run < p.is.side[s].size * runs; run += kThreads) {
      W x[1][kRun];
      GlobalCost<W>{p, s}.load(x, run / runs, run % runs * kRun);
      store_vector(data + run / runs * pitch + run % runs * kRun, x[0]);
    }
  }

  DEVICE void load(W (&x)[1][kRun], int row, int k) const {
    load_vector(x[0], data + row * pitch + k);
  }
};

// One side of the block's problem.
template <class W, class Cost>
struct Sweep {
  const Transport<W>& p;
  int s;
  Cost cost;
  Update<W> update;
  const W* exponents;

  DEVICE void operator()(bool move) const {
    __syncthreads();  // The other side's exponents are whole, and this side's have been read.
    half_step(p, update, exponents, s, cost, 0, p.is.side[s].size, move);
  }
};

template <bool Cached, class W>
DEVICE auto sweep_of(const Transport<W>& p, W* state, int s) {
  const Update<W> update(p, state, s);
  const W* exponents = State<W>(state, p.is, 1 - s).exponent;
  if constexpr (Cached) {
    const SharedCost<W> cost(p, state + State<W>::length(p.is), s);
    return Sweep<W, SharedCost<W>>{p, s, cost, update, exponents};
  } else {
    return Sweep<W, GlobalCost<W>>{p, s, {p, s}, update, exponents};
  }
}

template <class W, bool Cached>
__global__ void __launch_bounds__(kThreads, 2)
    sinkhorn_block_steps(SINKHORN_OPERANDS(W), const __grid_constant__ TransportLayouts is,
                         i64 steps) {
  const Transport<W> p = SINKHORN_PROBLEM(W, is, i64(blockIdx.x));
  W* state = dynamic_shared<W>();
  const Masses masses(p);
  prepare(p, masses, state);
  const auto rows = sweep_of<Cached>(p, state, 0), columns = sweep_of<Cached>(p, state, 1);
  // One more half-step, or two if there were none, measures the potentials that are returned.
  for (i64 step = 0; step <= steps; ++step) {
    rows(step < steps);
    if (step < steps || steps == 0) columns(step < steps);
  }
  __syncthreads();  // The last sums are written.
  deliver(p, state, evaluate(p, masses, state), masses.valid);
}
