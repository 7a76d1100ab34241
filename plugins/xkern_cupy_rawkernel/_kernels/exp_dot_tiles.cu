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
// Up to this many of a thread's sums are quicker one by one than all together.
constexpr int kFewSums = 5;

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

  // Says whether the factors are all finite.
  template <Access Known>
  DEVICE bool put(const Factors<W, 2, 4, Known>& x) {
    W sum = 0;
    for_each<2, 4>([&](int r, int n) {
      mantissa[own_step() + n][own_row() + r * kTile / 2] = x.at[r][n].mantissa;
      power[own_step() + n][own_row() + r * kTile / 2] = x.at[r][n].power;
      sum += x.at[r][n].mantissa;
    });
    return is_finite(sum);
  }
};

// A thread's view of a run: its 4 x 4 results start at row i and column j of the tile.
template <class W>
struct Run {
  const Panel<W>&left, &right;
  int i, j;

  DEVICE void find_peaks(int (&peak)[4][4]) const {
    for_each<4, 4>([&](int r, int n) { peak[r][n] = 2 * kZeroPower; });
#pragma unroll 8
    for (int k = 0; k < kRun; ++k) {
      int p[4], q[4];
      load_vector(p, &left.power[k][i]);
      load_vector(q, &right.power[k][j]);
      for_each<4, 4>([&](int r, int n) { peak[r][n] = max(peak[r][n], p[r] + q[n]); });
    }
  }

  DEVICE void add_to_all(ScaledSum<W> (&sums)[4][4]) const {
#pragma unroll 4
    for (int k = 0; k < kRun; ++k) {
      int p[4], q[4];
      W x[4], y[4];
      load_vector(p, &left.power[k][i]);
      load_vector(q, &right.power[k][j]);
      load_vector(x, &left.mantissa[k][i]);
      load_vector(y, &right.mantissa[k][j]);
      for_each<4, 4>([&](int r, int n) { sums[r][n].add(x[r] * y[n], p[r] + q[n]); });
    }
  }

  // Registers cannot be indexed at run time, so the sum is picked out and put back by selection.
  DEVICE void add_to_one(ScaledSum<W> (&sums)[4][4], int which) const {
    ScaledSum<W> one;
    for_each<4, 4>(
        [&](int r, int n) { one.floor = which == r * 4 + n ? sums[r][n].floor : one.floor; });
    const int row = i + which / 4, column = j + which % 4;
#pragma unroll 8
    for (int k = 0; k < kRun; ++k) {
      one.add(left.mantissa[k][row] * right.mantissa[k][column],
              left.power[k][row] + right.power[k][column]);
    }
    for_each<4, 4>([&](int r, int n) { sums[r][n].recent += which == r * 4 + n ? one.recent : 0; });
  }

  // With wide exponents, a run matters to few of the sums. A NaN matters whatever its power, so
  // nothing is skipped unless the run is `finite`.
  DEVICE void add_to(ScaledSum<W> (&sums)[4][4], bool finite) const {
    int peak[4][4];
    find_peaks(peak);
    u32 live = finite ? 0 : 0xffff;
    for_each<4, 4>(
        [&](int r, int n) { live |= u32(!sums[r][n].ignores(peak[r][n])) << (r * 4 + n); });
    if (!__any_sync(kAllLanes, live)) return;
    for_each<4, 4>([&](int r, int n) { sums[r][n].raise(peak[r][n]); });
    if (__any_sync(kAllLanes, __popc(live) > kFewSums)) {
      add_to_all(sums);
    } else {
      for (; live; live &= live - 1) add_to_one(sums, __ffs(live) - 1);
    }
    for_each<4, 4>([&](int r, int n) { sums[r][n].end_run(); });
  }
};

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
      bool finite = panels[0].put(left);
      right.split(p.right, is.depth - columns.column);
      finite &= panels[1].put(right);
      finite = __syncthreads_and(finite);  // Both panels are whole.
      Run<W>{panels[0], panels[1], i, j}.add_to(sums, finite);
    }
    Scaled<W> totals[4][4];
    for_each<4, 4>([&](int r, int n) { totals[r][n] = sums[r][n].value(); });
    unknown = finish_patch(p, at, totals);
  }
  settle<4>(p, at, unknown);
}
