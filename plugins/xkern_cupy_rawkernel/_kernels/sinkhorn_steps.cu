// Sinkhorn with one block to a problem and all iterations in one launch. The state stays in shared
// memory, and so does a small cost. The latency of a half-step bounds it, or else the exponentials.
#include "sinkhorn_sweeps.cuh"

template <class W, Held What>
__global__ void __launch_bounds__(kThreads, 512 / kThreads)
    sinkhorn_block_steps(SINKHORN_OPERANDS(W), const __grid_constant__ TransportLayouts is,
                         i64 steps) {
  const Transport<W> p = SINKHORN_PROBLEM(W, is, i64(blockIdx.x));
  W* state = dynamic_shared<W>();
  const Masses masses(p);
  prepare(p, masses, state);
  const int n = is.side[0].size, m = is.side[1].size;
  const auto rows = sweep_of<What>(p, state, 0, {0, n}, n);
  const auto columns = sweep_of<What>(p, state, 1, {0, m}, n);
  deliver(p, state, iterate(p, masses, state, rows, columns, steps), masses.valid);
}
