// The parts of a Sinkhorn iteration on an array cost, in the log domain and in powers of two.
//
// A problem has two sides: 0 is (a, f) and 1 is (b, g). A half-step on one side takes, for each of
// its points, the logarithm of a sum over the other side, and moves the point's potential.
#pragma once

#include "patches.cuh"

// Terms that a thread sums between rescalings. Vectors of the state are padded to whole runs.
constexpr int kRun = 8;

struct Line {
  i64 group, step;
};

struct Marginal {
  i64 size;
  Line weight, start, result;
  Strided cost;  // With this side's points as its rows.
  Teams teams;
};

struct TransportLayouts {
  Marginal side[2];
  i64 groups, omega, value, error;
  double slack;
};

#define SINKHORN_OPERANDS(W)                                                                      \
  const void *cost, const W *a, const W *b, const W *f, const W *g, const W *eps, const W *rho_a, \
      const W *rho_b, const W *omega, W *f_out, W *g_out, W *value, W *error
#define SINKHORN_PROBLEM(W, is, group)                                                   \
  Transport<W> {                                                                         \
    is, group, cost, {a, b}, {f, g}, {rho_a, rho_b}, {f_out, g_out}, value, error, *eps, \
        omega ? omega[(group) * is.omega] : W(1)                                         \
  }

template <class T>
struct Pair {
  T first, second;

  // Indexing an array by a value known only at run time would put it in local memory.
  DEVICE T operator[](int s) const { return s ? second : first; }
};

template <class W>
struct Transport {
  const TransportLayouts& is;
  i64 group;
  const void* cost;
  Pair<const W*> weight, start, rho;
  Pair<W*> result;
  W *value, *error;
  W eps, omega;

  DEVICE i64 index(const Line& line, i64 i) const { return group * line.group + i * line.step; }
  DEVICE bool balanced() const { return !rho.first && !rho.second; }
  DEVICE double weight_at(int s, i64 i) const {
    return weight[s] ? double(weight[s][index(is.side[s].weight, i)]) : 1.0 / is.side[s].size;
  }
  DEVICE double checked_weight(int s, i64 i) const {
    const double x = weight_at(s, i);
    return x >= 0 ? x : not_a_number<double>();
  }
};

// One side of one problem between half-steps.
template <class W>
struct State {
  W* potential;
  W* log_weight;
  W* exponent;  // log2(weight) + potential / eps in powers of two: what the other side sums.
  W* softmin;   // S or T, from the last half-step on this side; before that, a guess.

  static DEVICE i64 padded(i64 size) { return (size + kRun - 1) / kRun * kRun; }
  static DEVICE i64 length(const TransportLayouts& is) {
    return 4 * (padded(is.side[0].size) + padded(is.side[1].size));
  }

  DEVICE State(W* problem, const TransportLayouts& is, int s) {
    const i64 size = padded(is.side[s].size);
    potential = problem + (s ? 4 * padded(is.side[0].size) : 0);
    log_weight = potential + size, exponent = log_weight + size, softmin = exponent + size;
  }
};

DEVICE double block_sum(double x) {
  __shared__ double partial[kThreads / kWarp];
  return block_reduce(x, [](double p, double q) { return p + q; }, partial);
}

// Ignores NaN.
DEVICE double block_max(double x) {
  __shared__ double partial[kThreads / kWarp];
  return block_reduce(x, [](double p, double q) { return max(p, q); }, partial);
}

struct Masses {
  Pair<double> total, scale;  // `scale` turns a given weight into the one that is meant.
  bool valid;

  // The whole block calls it.
  template <class W>
  static DEVICE double sum(const Transport<W>& p, int s) {
    double own = 0;
    for (i64 i = threadIdx.x; i < p.is.side[s].size; i += kThreads) own += p.checked_weight(s, i);
    return p.weight[s] ? block_sum(own) : 1.0;
  }

  template <class W>
  DEVICE explicit Masses(const Transport<W>& p) : Masses{p, sum(p, 0), sum(p, 1)} {}

  template <class W>
  DEVICE Masses(const Transport<W>& p, double a, double b) {
    auto positive = [](double x) { return x > 0 && is_finite(x); };
    valid = positive(a + b) && positive(p.eps);
    for (int s = 0; s < 2; ++s) valid &= !p.rho[s] || positive(*p.rho[s]);
    if (p.balanced()) valid &= fabs(a - b) <= p.is.slack * max(a, b);
    total = {a, p.balanced() ? a : b};
    scale = {1, p.balanced() ? a / b : 1};
  }
};

// How far over-relaxation goes beyond a step of length t.
template <class W>
DEVICE W overshot(W t, W gain) {
  return log1p(gain * copysign(expm1(-fabs(t)), t));
}

// The constants of a half-step on one side, and its effect on one point.
template <class W>
struct Update {
  State<W> own;
  W eps, scale, damping, overshoot;

  DEVICE Update(const Transport<W>& p, W* state, int s) : own(state, p.is, s) { tune(p, s); }

  DEVICE void tune(const Transport<W>& p, int s) {
    eps = p.eps, scale = W(kLog2E) / eps, overshoot = p.omega - 1;
    damping = p.rho[s] ? 1 / (1 + eps / *p.rho[s]) : 1;
  }

  DEVICE void set(i64 i, W potential) const {
    const W log_weight = own.log_weight[i];
    own.potential[i] = potential;
    own.exponent[i] = log_weight == -infinity<W>() ? log_weight : fma(potential, scale, log_weight);
  }

  // Takes log2 of the point's sum. Unless `move`, the potential stays.
  DEVICE void operator()(i64 i, W log_sum, bool move) const {
    const W softmin = log_sum * (-W(kLn2) * eps);
    own.softmin[i] = softmin;
    if (!move) return;
    W next = damping * softmin;
    if (overshoot != 0) {
      const W t = (next - own.potential[i]) / eps;
      if (is_finite(t) && own.log_weight[i] != -infinity<W>()) next += eps * overshot(t, overshoot);
    }
    set(i, next);
  }
};

// Fills the state from the operands. The whole block calls it, and must then pass a barrier.
template <class W>
DEVICE void prepare(const Transport<W>& p, const Masses& masses, W* state) {
  for (int s = 0; s < 2; ++s) {
    const Marginal& side = p.is.side[s];
    const Update<W> update(p, state, s);
    for (i64 i = threadIdx.x; i < State<W>::padded(side.size); i += kThreads) {
      const bool real = i < side.size;
      update.own.log_weight[i] = log2(real ? W(p.weight_at(s, i) * masses.scale[s]) : W(0));
      update.own.softmin[i] = real && p.start[s] ? p.start[s][p.index(side.start, i)] : W(0);
      update.set(i, update.own.softmin[i]);
    }
  }
}

// The cost where the caller keeps it, with one side's `size` points as rows.
template <class W>
struct GlobalCost {
  using Index = i64;
  static constexpr int kUnroll = 1;
  static constexpr bool kLong = true;  // Whether a thread's sums may need compensation.
  const Transport<W>& p;
  int s;
  i64 size, depth;
  const Teams& teams;

  DEVICE GlobalCost(const Transport<W>& p, int s)
      : p(p),
        s(s),
        size(p.is.side[s].size),
        depth(p.is.side[1 - s].size),
        teams(p.is.side[s].teams) {}

  // How many runs of a row this thread takes.
  DEVICE i64 runs() const {
    const i64 rounded = (depth + kRun - 1) / kRun + teams.lanes - 1 - teams.lane();
    return rounded >> (__ffs(int(teams.lanes)) - 1);
  }

  DEVICE void load(W (&x)[1][kRun], i64 row, i64 k) const {
    const Patch patch{p.group, row, 1, size, k, depth};
    load_patch(x, p.cost, p.is.side[s].cost, patch, W(0));
  }
};

// A sum of powers of two, as `total * 2^shift`. The shift is an integer, so rescaling is exact.
template <class W>
struct LogSum {
  static constexpr W kLargest = kSame<W, float> ? 0x1.fffffep127 : 0x1.fffffffffffffp1023;
  W shift, total;

  DEVICE W logarithm() const { return (shift == kLargest ? infinity<W>() : shift) + log2(total); }
  DEVICE LogSum operator+(LogSum other) const {
    const W top = max(shift, other.shift);
    return {top, total * fast_exp2(shift - top) + other.total * fast_exp2(other.shift - top)};
  }
};

template <class W>
DEVICE LogSum<W> shuffle_xor(LogSum<W> x, int step) {
  return {__shfl_xor_sync(kAllLanes, x.shift, step), __shfl_xor_sync(kAllLanes, x.total, step)};
}

// One thread's share of a row's sum. Unless `Careful`, a masked term whose other part is not
// finite gives NaN, and so does an infinite term.
template <bool Careful, class W, class Cost, class Index>
DEVICE LogSum<W> partial_sum(const Cost& cost, Index row, const W* exponents, W scale, Index first,
                             Index step, Index depth) {
  constexpr W largest = LogSum<W>::kLargest;
  W shift = -largest, total = 0, recent = 0;
  for (Index k = first; k < depth; k += step) {
    W x[1][kRun], h[kRun], top = shift;
    cost.load(x, row, k);
    load_vector(h, exponents + k);
    for_each<1, kRun>([&](int, int n) {
      const bool masked = Careful && (h[n] == -infinity<W>() || x[0][n] == infinity<W>());
      h[n] = masked ? -infinity<W>() : fma(x[0][n], -scale, h[n]);
      if (Careful && h[n] > largest) h[n] = largest;
      top = max(top, h[n]);
    });
    top = ceil(top);
    const W rescale = fast_exp2(shift - top);
    shift = top, total *= rescale, recent *= rescale;
    for_each<1, kRun>([&](int, int n) { recent += fast_exp2(h[n] - top); });
    carry_over(total, recent);
  }
  return {shift, total + recent};
}

// log2 of the sum of `row`, for every thread of its team. The whole block calls it.
template <class W, class Cost, class Index>
DEVICE W log_sum(const Cost& cost, Index row, bool wanted, const W* exponents, W scale) {
  const auto& teams = cost.teams;
  const Index first = teams.lane() * kRun, step = teams.lanes * kRun,
              stop = wanted ? cost.depth : 0;
  LogSum<W> sum[1] = {partial_sum<false>(cost, row, exponents, scale, first, step, stop)};
  if (sum[0].total != sum[0].total) {
    sum[0] = partial_sum<true>(cost, row, exponents, scale, first, step, stop);
  }
  teams.reduce(sum, [](LogSum<W> x, LogSum<W> y) { return x + y; });
  return sum[0].logarithm();
}

// As log_sum, without looking for the largest term. NaN unless `guess` is near the answer.
template <class W, class Cost, class Index>
DEVICE W log_sum_near(W guess, const Cost& cost, Index row, bool wanted, const W* exponents,
                      W scale) {
  const auto& teams = cost.teams;
  const Index count = wanted ? cost.runs() : 0;
  W total[1] = {0}, recent = 0;
#pragma unroll Cost::kUnroll
  for (Index run = 0; run < count; ++run) {
    const Index k = (run * Index(teams.lanes) + teams.lane()) * kRun;
    W x[1][kRun], h[kRun];
    cost.load(x, row, k);
    load_vector(h, exponents + k);
    for_each<1, kRun>([&](int, int n) { h[n] = fast_exp2(fma(x[0][n], -scale, h[n]) - guess); });
    recent += ((h[0] + h[1]) + (h[2] + h[3])) + ((h[4] + h[5]) + (h[6] + h[7]));
    if constexpr (Cost::kLong) carry_over(total[0], recent);
  }
  total[0] += recent;
  teams.reduce(total, [](W x, W y) { return x + y; });
  if (!(total[0] > W(0x1p-15) && total[0] < W(0x1p15))) return not_a_number<W>();
  // Within that range the approximation is off by 16 epsilon at most.
  if constexpr (kSame<W, float>) return guess + approx_log2(total[0]);
  return guess + log2(total[0]);
}

// A half-step on the points from `first` to `stop`. The whole block calls it.
template <class W, class Cost>
DEVICE void half_step(const Update<W>& update, const W* exponents, const Cost& cost,
                      typename Cost::Index first, typename Cost::Index stop, bool move) {
  using Index = typename Cost::Index;
  const auto& teams = cost.teams;
  for (; first < stop; first += teams.count()) {
    const Index row = first + teams.team();
    // A sum changes little from one iteration to the next.
    const W guess = row < stop ? -update.own.softmin[row] * update.scale : 0;
    W sum = log_sum_near(guess, cost, row, row < stop, exponents, update.scale);
    const bool missed = row < stop && sum != sum;
    if (teams.any(missed)) {
      const W again = log_sum(cost, row, missed, exponents, update.scale);
      if (missed) sum = again;
    }
    if (row < stop && teams.lane() == 0) update(row, sum, move);
  }
}

struct Quality {
  double value, error;
};

// Sums over some points of one side: of the marginal's error, of the potentials' part in the value,
// and of the marginal.
struct Misfit {
  double error, utility, mass;

  // A `rho` of 0 is a constraint.
  template <class W>
  DEVICE void include(double weight, W potential, W softmin, W eps, W rho) {
    if (weight == 0) return;
    // The marginal that the plan has, and the one that it should have, over the weight.
    double found = softmin == infinity<W>() ? 0 : exp(double((potential - softmin) / eps));
    if (softmin == -infinity<W>()) found = not_a_number<double>();
    const double change = rho ? expm1(-double(potential) / rho) : 0;
    const double wanted = change < -0.5 ? exp(-double(potential) / rho) : 1 + change;
    error += weight * fabs(found - wanted);
    utility += weight * (rho ? -rho * change : potential);
    mass += weight * found;
  }
};

// Needs each side's `softmin` to be that of the other's potentials. The whole block calls it.
template <class W>
DEVICE Quality evaluate(const Transport<W>& p, const Masses& masses, W* state) {
  double value = 0, error = 0;
  for (int s = 0; s < 2; ++s) {
    const State<W> own(state, p.is, s);
    const W rho = p.rho[s] ? *p.rho[s] : 0;
    Misfit sums{};
    for (i64 i = threadIdx.x; i < p.is.side[s].size; i += kThreads) {
      const double weight = p.weight_at(s, i) * masses.scale[s];
      sums.include(weight, own.potential[i], own.softmin[i], p.eps, rho);
    }
    error += sums.error, value += s ? sums.utility : sums.utility - p.eps * sums.mass;
  }
  const double a = masses.total.first, b = masses.total.second;
  return {block_sum(value) + p.eps * a * b, block_sum(error) / ((a + b) / 2)};
}

template <class W>
DEVICE void deliver(const Transport<W>& p, W* state, Quality quality, bool valid) {
  const W nan = not_a_number<W>();
  for (int s = 0; s < 2; ++s) {
    const State<W> own(state, p.is, s);
    for (i64 i = threadIdx.x; i < p.is.side[s].size; i += kThreads) {
      p.result[s][p.index(p.is.side[s].result, i)] = valid ? own.potential[i] : nan;
    }
  }
  if (threadIdx.x == 0) {
    p.value[p.group * p.is.value] = valid ? quality.value : nan;
    p.error[p.group * p.is.error] = valid ? quality.error : nan;
  }
}
