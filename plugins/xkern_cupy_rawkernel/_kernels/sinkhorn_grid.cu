// Sinkhorn with the whole device on each half-step, which is one launch. The state stays in
// scratch. Reading the cost bounds a large problem, and the launches bound a smaller one.
#include "sinkhorn.cuh"

// One block to a problem: before the iterations it fills the state, and after them it writes the
// results.
template <class W>
__global__ void __launch_bounds__(kThreads)
    sinkhorn_ends(SINKHORN_OPERANDS(W), W* states, i64 last,
                  const __grid_constant__ TransportLayouts is) {
  const Transport<W> p = SINKHORN_PROBLEM(W, is, i64(blockIdx.x));
  W* state = states + p.group * State<W>::length(is);
  const Masses masses(p);
  if (last) {
    deliver(p, state, evaluate(p, masses, state), masses.valid);
  } else {
    prepare(p, masses, state);
  }
}

// One team to a point. Neighbouring blocks take the same points of different problems, so that a
// shared cost comes from the cache.
template <class W>
__global__ void __launch_bounds__(kThreads, 3)
    sinkhorn_half_step(SINKHORN_OPERANDS(W), W* states, i64 move,
                       const __grid_constant__ TransportLayouts is, i64 s) {
  const Transport<W> p = SINKHORN_PROBLEM(W, is, i64(blockIdx.x % u32(is.groups)));
  W* state = states + p.group * State<W>::length(is);
  const i64 count = is.side[s].teams.count(), first = blockIdx.x / u32(is.groups) * count;
  half_step(Update<W>(p, state, s), State<W>(state, is, 1 - s).exponent, GlobalCost<W>(p, s), first,
            min(first + count, is.side[s].size), move);
}
