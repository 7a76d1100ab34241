// exp_dot in tiles of 64 x 64 results, for values of any range. Instruction issue bounds it.
//
// A block splits 32 steps of the depth of both sides into shared memory. Each thread then passes
// over them twice for its 4 x 4 results: for the largest power, and for the sum. With `repair`, a
// matrix product has run before, and only tiles in which it left a NaN are computed.
#include "exp_dot.cuh"

constexpr int kTile = 64;
constexpr int kRun = 32;
// With no more threads than this in want of repair, exact sums are quicker than the whole tile.
constexpr int kFewThreads = 4;

template <class W>
struct alignas(16) Panel {
  // The padding puts the two halves of a warp's stores into different banks.
  W mantissa[kRun][kTile + 4];
  int power[kRun][kTile + 4];

  // A warp reads 16 rows by 8 steps at a time: whole sectors, whichever axis is contiguous.
  static DEVICE Patch patch(i64 group, i64 row, i64 rows, i64 k, i64 depth) {
    return {group, row + own_row(), kTile / 2, rows, k + own_step(), depth};
  }
  static DEVICE int own_row() { return threadIdx.x / 2 % (kTile / 2); }
  static DEVICE int own_step() { return (threadIdx.x / kTile * 2 + threadIdx.x % 2) * 4; }

  template <Access Known>
  DEVICE void put(const Factors<W, 2, 4, Known>& x) {
    for_each<2, 4>([&](int r, int n) {
      mantissa[own_step() + n][own_row() + r * kTile / 2] = x.at[r][n].mantissa;
      power[own_step() + n][own_row() + r * kTile / 2] = x.at[r][n].power;
    });
  }
};

template <class W>
DEVICE void add_run(ScaledSum<W> (&sums)[4][4], const Panel<W>& left, const Panel<W>& right, int i,
                    int j) {
  int peak[4][4], left_power[4], right_power[4];
  for_each<4, 4>([&](int r, int n) { peak[r][n] = 2 * kZeroPower; });
#pragma unroll 8
  for (int k = 0; k < kRun; ++k) {
    load_vector(left_power, &left.power[k][i]);
    load_vector(right_power, &right.power[k][j]);
    for_each<4, 4>(
        [&](int r, int n) { peak[r][n] = max(peak[r][n], left_power[r] + right_power[n]); });
  }
  bool ignored = true;
  for_each<4, 4>([&](int r, int n) { ignored &= sums[r][n].ignores(peak[r][n]); });
  if (ignored) return;
  for_each<4, 4>([&](int r, int n) { sums[r][n].raise(peak[r][n]); });
#pragma unroll 4
  for (int k = 0; k < kRun; ++k) {
    W x[4], y[4];
    load_vector(left_power, &left.power[k][i]);
    load_vector(right_power, &right.power[k][j]);
    load_vector(x, &left.mantissa[k][i]);
    load_vector(y, &right.mantissa[k][j]);
    for_each<4, 4>(
        [&](int r, int n) { sums[r][n].add(x[r] * y[n], left_power[r] + right_power[n]); });
  }
  for_each<4, 4>([&](int r, int n) { sums[r][n].end_run(); });
}

template <class W, Access Known>
__global__ void __launch_bounds__(kThreads, kSame<W, float> ? 2 : 1)
    exp_dot_tiles(EXP_DOT_OPERANDS, const __grid_constant__ Layouts is, i64 repair) {
  const Problem p = EXP_DOT_PROBLEM(is);
  const u32 down = (is.rows + kTile - 1) / kTile, across = (is.columns + kTile - 1) / kTile;
  const i64 row = i64(blockIdx.x % down) * kTile, column = i64(blockIdx.x / down % across) * kTile;
  const i64 group = blockIdx.x / down / across;
  const int i = threadIdx.x / 16 * 4, j = threadIdx.x % 16 * 4;
  const Patch at{group, row + i, 1, is.rows, column + j, is.columns};

  u32 unknown = 0;
  if (repair) {
    W found[4][4];
    load_patch(found, out, is.result, at, W(0));
    for_each<4, 4>([&](int r, int n) {
      if (found[r][n] != found[r][n] && at.holds(r, n)) unknown |= 1u << (r * 4 + n);
    });
  }
  // The barrier also ends every read of the results before any is written again.
  if (!repair || __syncthreads_count(unknown) > kFewThreads) {
    Panel<W>* panels = dynamic_shared<Panel<W>>();
    ScaledSum<W> sums[4][4];
    for (i64 k = 0; k < is.depth; k += kRun) {
      const Patch rows = Panel<W>::patch(group, row, is.rows, k, is.depth);
      const Patch columns = Panel<W>::patch(group, column, is.columns, k, is.depth);
      Factors<W, 2, 4, Known> left, right;
      Reader<W, 2, 4, Known>(p.left, rows).next(left);
      Reader<W, 2, 4, Known>(p.right, columns).next(right);
      __syncthreads();  // The last run has been summed.
      left.split(p.left, is.depth - rows.column);
      panels[0].put(left);
      right.split(p.right, is.depth - columns.column);
      panels[1].put(right);
      __syncthreads();  // Both panels are whole.
      add_run(sums, panels[0], panels[1], i, j);
    }
    Scaled<W> totals[4][4];
    for_each<4, 4>([&](int r, int n) { totals[r][n] = sums[r][n].value(); });
    unknown = finish_patch(p, at, totals);
  }
  settle<4>(p, at, unknown);
}
