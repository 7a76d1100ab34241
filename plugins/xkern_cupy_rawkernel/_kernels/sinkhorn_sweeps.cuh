// Iterations of one block on one problem, whose state is in shared memory.
#pragma once

#include "sinkhorn.cuh"

// A copy of the cost in shared memory, with one side's points as rows.
template <class W>
struct SharedCost {
  using Index = int;
  static constexpr int kUnroll = kSame<W, float> ? 2 : 1;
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

// Runs `steps` iterations, and measures the potentials that they leave.
template <class W, class Side>
DEVICE Quality iterate(const Transport<W>& p, const Masses& masses, W* state, const Side& rows,
                       const Side& columns, i64 steps) {
  // The last half-step's sums still hold, so measuring takes one more; two if there was none.
  for (i64 step = 0; step <= steps; ++step) {
    rows(step < steps);
    if (step < steps || steps == 0) columns(step < steps);
  }
  __syncthreads();  // The last sums are written.
  return evaluate(p, masses, state);
}
