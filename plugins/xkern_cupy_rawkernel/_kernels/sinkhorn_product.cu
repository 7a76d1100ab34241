// Sinkhorn on a batch that shares its cost, with a certified matrix product for each half-step.
//
// exp(-C / eps) is kept as factors in format F, once for each side. `sinkhorn_product` multiplies
// it by the other side's scalings, in slices of the depth so as to fill the device; the tensor
// cores bound it. `sinkhorn_update` adds the slices, sums again in the log domain whatever is not
// certified, moves the potentials, and writes the scalings for the next half-step.
#include "sinkhorn.cuh"
#include "tensor_product.cuh"

// The product that gives one side's sums: problems down, and this side's points across.
struct ProductShape {
  i64 height, width, slices, chunks, top;
  double least;
};

template <class W, class F>
__global__ void __launch_bounds__(kThreads)
    sinkhorn_factors(SINKHORN_OPERANDS(W), Piece* pieces, int* powers,
                     const __grid_constant__ TransportLayouts is, i64 s, ProductShape shape,
                     Teams teams) {
  const i64 row = i64(blockIdx.x) * teams.count() + teams.team(), depth = is.side[1 - s].size;
  const W scale = -1 / *eps;
  auto read = [&](i64 k, Scaled<W>(&x)[1][4]) {
    W found[1][4];
    load_patch(found, cost, is.side[s].cost, {0, row, 1, is.side[s].size, k, depth}, W(0));
    for_each<1, 4>([&](int, int n) {
      x[0][n] = split_exp(k + n < depth ? found[0][n] * scale : -infinity<W>());
    });
  };
  write_factors<F, W, 1>({pieces, powers, shape.width}, row, depth, shape.top, teams, read);
}

template <class W, class Core, int Stages>
__global__ void __launch_bounds__(kThreads, 1)
    sinkhorn_product(const Piece* scalings, const Piece* kernel, typename Core::Type* sums,
                     ProductShape shape) {
  using F = typename Core::Type;
  using Tile = TileProduct<W, Core, Stages>;
  const u32 down = shape.height / Tile::kRows;
  const i64 row = i64(blockIdx.x % down) * Tile::kRows;
  const i64 column = i64(blockIdx.x / down) * Tile::kColumns;
  const i64 first = shape.chunks * blockIdx.y / gridDim.y;
  const i64 stop = shape.chunks * (blockIdx.y + 1) / gridDim.y, slab = first * Format<F>::kSlabs;
  const F* results =
      Tile::run(scalings + (slab * shape.height + row) * 4, shape.height,
                kernel + (slab * shape.width + column) * 4, shape.width, stop - first);
  F* corner = sums + (blockIdx.y * shape.height + row) * shape.width + column;
  constexpr int N = 16 / sizeof(F);
#pragma unroll 4
  for (int e = threadIdx.x * N; e < Tile::kRows * Tile::kColumns; e += kThreads * N) {
    const int i = e / Tile::kColumns, j = e % Tile::kColumns;
    F x[N];
    load_vector(x, results + i * Tile::kPitch + j);
    store_vector(corner + i * shape.width + j, x);
  }
}

// What `sinkhorn_update` does before it writes the scalings.
enum Task : i64 { kMeasure, kMove, kNothing };

// Puts log2 of each certified sum in `softmin`, and NaN for the others. Says if there are any.
template <class W, class F>
DEVICE bool certify(W* softmin, i64 size, const F* sums, const int* powers, int shared_power,
                    const ProductShape& shape) {
  bool lost = false;
  for (i64 i = threadIdx.x * 4; i < size; i += kThreads * 4) {
    F sum[4] = {}, part[4];
    int power[4];
    W found[4];
    load_vector(power, powers + i);
#pragma unroll 4
    for (int slice = 0; slice < shape.slices; ++slice) {
      load_vector(part, sums + slice * shape.height * shape.width + i);
      for_each<1, 4>([&](int, int n) { sum[n] += part[n]; });
    }
    for_each<1, 4>([&](int, int n) {
      int own;
      const W mantissa = frexp(sum[n], &own);
      power[n] += shared_power;
      const bool certified = sum[n] >= F(shape.least) && power[n] >= -2 * kHighPower<W>;
      found[n] = certified ? W(power[n] + own) + log2(mantissa) : not_a_number<W>();
      lost |= !certified && i + n < size;
    });
    store_vector(softmin + i, found);
  }
  return lost;
}

// One block to a problem.
template <class W, class F>
__global__ void __launch_bounds__(kThreads, 2)
    sinkhorn_update(SINKHORN_OPERANDS(W), W* states, const F* sums, const int* kernel_powers,
                    Piece* scalings, int* powers, Task task,
                    const __grid_constant__ TransportLayouts is, i64 s, ProductShape shape,
                    i64 next_top) {
  const Transport<W> p = SINKHORN_PROBLEM(W, is, i64(blockIdx.x));
  W* state = states + p.group * State<W>::length(is);
  const Update<W> update(p, state, s);
  const i64 size = is.side[s].size;
  W* log_sums = update.own.softmin;

  if (task != kNothing) {
    const F* own = sums + p.group * shape.width;
    // The barrier also shows every thread the logarithms, and ends the reading of `powers`.
    if (__syncthreads_or(certify(log_sums, size, own, kernel_powers, powers[p.group], shape))) {
      const Teams& teams = is.side[s].teams;
      const W* exponents = State<W>(state, is, 1 - s).exponent;
      for (i64 row = teams.team(); row - teams.team() < size; row += teams.count()) {
        const bool lost = row < size && log_sums[row] != log_sums[row];
        // The whole team has read its row's mark before the row is written.
        if (!__syncthreads_or(lost)) continue;
        const W sum = log_sum(GlobalCost<W>(p, s), row, lost, exponents, update.scale);
        if (lost && teams.lane() == 0) log_sums[row] = sum;
      }
      __syncthreads();  // All repairs are written.
    }
#pragma unroll 4
    for (i64 i = threadIdx.x; i < size; i += kThreads) update(i, log_sums[i], task == kMove);
    __syncthreads();  // The exponents are whole.
  }

  auto read = [&](i64 k, Scaled<W>(&x)[1][4]) {
    W found[4];
    load_vector(found, update.own.exponent + (k < size ? k : 0));
    for_each<1, 4>(
        [&](int, int n) { x[0][n] = split_exp(k < size ? found[n] * W(kLn2) : -infinity<W>()); });
  };
  write_factors<F, W, 1>({scalings, powers, shape.height}, p.group, size, next_top, {1, kThreads},
                         read);
}
