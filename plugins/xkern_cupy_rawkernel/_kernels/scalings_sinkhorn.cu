// Sinkhorn's work on the points, between the products of `scalings.cuh`.
#include "scalings.cuh"
#include "sinkhorn_schedule.cuh"

// The kernels with the primitive's operands have `Scalings::chunks` blocks to a problem.
#define SCALINGS_LAYOUTS \
  const __grid_constant__ TransportLayouts is, const __grid_constant__ Scalings all

template <class W>
__global__ void __launch_bounds__(kThreads)
    scalings_weigh(SINKHORN_OPERANDS(W), u8* scratch, SCALINGS_LAYOUTS) {
  for (int s = 0; s < 2; ++s) {
    const Chunk<W> chunk(all, scratch, s);
    const Transport<W> p = SINKHORN_PROBLEM(W, is, chunk.group);
    double own = 0;
    chunk.each([&](i64 i) { own += p.checked_weight(s, i); });
    chunk.note(kRowMass + s, own);
  }
}

// An invalid problem gets NaN for its masses and weights.
template <class W>
__global__ void __launch_bounds__(kThreads)
    scalings_start(SINKHORN_OPERANDS(W), u8* scratch, SCALINGS_LAYOUTS, i64 power) {
  const Chunk<W> rows(all, scratch, 0);
  const Transport<W> p = SINKHORN_PROBLEM(W, is, rows.group);
  const double first = rows.noted(kRowMass), second = rows.noted(kColumnMass);
  const Masses masses(p, a ? first : 1, b ? second : 1);
  const double mark = masses.valid ? 1 : not_a_number<double>();
  rows.clear();
  if (rows.index == 0 && threadIdx.x < 2) {
    part<double>(scratch, all.masses)[2 * p.group + threadIdx.x] = mark * masses.total[threadIdx.x];
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) set_sigma(all, scratch, p.eps, power);
  for (int s = 0; s < 2; ++s) {
    const Chunk<W> chunk(all, scratch, s);
    chunk.each([&](i64 i) {
      const double start = p.start[s] ? p.start[s][p.index(is.side[s].start, i)] : 0;
      chunk.weight(i) = mark * p.weight_at(s, i) * masses.scale[s];
      chunk.set(i, start / p.eps, chunk.weight(i));
    });
  }
}

// kAverage gives both sides the mean of the old potential and the new. kPass is a plain step whose
// potentials nothing reads, so that a balanced side needs only a division.
enum Move : i64 { kStay, kStep, kAverage, kPass };

// Unless `error` is kNoNote, it measures the potentials that side 0 had, or that side 1 gets.
constexpr i64 kNoNote = 255;

template <class W>
__global__ void __launch_bounds__(kThreads)
    scalings_update(const W* eps_at, const W* rho_at, const W* omega, u8* scratch, Move move,
                    i64 units, i64 error, const __grid_constant__ Scalings all, i64 s,
                    i64 omega_stride) {
  const u32 chunks = all.side[s].chunks;
  const Chunk<W> chunk(all, scratch, s, blockIdx.x / chunks, blockIdx.x % chunks);
  const Chunk<W> mirror(all, scratch, 1 - s, chunk.group, chunk.index);
  const bool divides = move == kPass && !rho_at && !omega && !all.logarithms;
  const double eps = *eps_at, rho = rho_at ? *rho_at : 0, damping = rho ? 1 / (1 + eps / rho) : 1;
  const double gain = omega ? omega[chunk.group * omega_stride] - 1 : units * kGainUnit;
  const double mass = error == kNoNote ? 0 : (chunk.mass(0) + chunk.mass(1)) / 2;
  const int lanes = chunk.is.lanes, lane = threadIdx.x % lanes, count = kThreads / lanes;
  Misfit sums{};
  for (i64 first = chunk.index * count; first < chunk.is.size; first += chunks * count) {
    const i64 i = first + threadIdx.x / lanes;
    const bool real = i < chunk.is.size;
    const bool leads = real && lane == 0;
    const double weight = leads ? chunk.weight(i) : 0;
    const double old = leads && !divides ? chunk.potential(i) : 0;
    const double sum = across_lanes(real ? chunk.partial_sum(i, lane, lanes) : 0, lanes);
    if (!leads) continue;
    if (divides) {
      const bool in_range = sum >= 1 / kWidestFactor && sum <= kWidestFactor;
      chunk.set_factor(i, in_range ? weight / sum : not_a_number<double>());
      continue;
    }
    const double softmin = -chunk.logarithm(sum);
    double x = old;
    if (move != kStay) {
      x = move == kAverage ? (old + damping * softmin) / 2 : damping * softmin;
      if (const double t = x - old; gain != 0 && weight != 0 && is_finite(t))
        x += overshot(t, gain);
      chunk.set(i, x, weight);
      if (move == kAverage) mirror.set(i, x, mirror.weight(i));
    }
    if (error == kNoNote) continue;
    sums.include(weight, (s ? x : old) * eps, softmin * eps, eps, rho);
    if (all.attempt && !is_finite(x + softmin)) sums.error = not_a_number<double>();
  }
  if (error == kNoNote) return;
  chunk.note(error, sums.error / mass);
  if (error == kEarlierError) return;
  chunk.note(kRowUtility + s, sums.utility);
  if (s == 0) chunk.note(kPlanMass, sums.mass);
}

// Moves the best constant from g to f, in unbalanced problems that have just been measured.
template <class W>
__global__ void __launch_bounds__(kThreads)
    scalings_shift(SINKHORN_OPERANDS(W), u8* scratch, SCALINGS_LAYOUTS) {
  const Chunk<W> rows(all, scratch, 0);
  const Transport<W> p = SINKHORN_PROBLEM(W, is, rows.group);
  double gap = 0, stiffness = 0;
  for (int s = 0; s < 2; ++s) {
    const double rate = p.rho[s] ? 1 / double(*p.rho[s]) : 0;
    gap += (s ? -1 : 1) * log(rows.mass(s) - rate * rows.noted(kRowUtility + s));
    stiffness += rate;
  }
  const double amount = gap / stiffness / p.eps;
  if (!is_finite(amount) || fabs(gap) < 0x1p-20) return;
  for (int s = 0; s < 2; ++s) {
    const Chunk<W> chunk(all, scratch, s);
    chunk.each(
        [&](i64 i) { chunk.set(i, chunk.potential(i) + (s ? -amount : amount), chunk.weight(i)); });
  }
}

// With `converged`, the problems have been solved in `count` iterations.
template <class W>
__global__ void __launch_bounds__(kThreads)
    scalings_deliver(SINKHORN_OPERANDS(W), Bool* converged, i32* n_iter, u8* scratch, i64 count,
                     SCALINGS_LAYOUTS, Goal goal) {
  const Chunk<W> rows(all, scratch, 0);
  const Transport<W> p = SINKHORN_PROBLEM(W, is, rows.group);
  const double first = rows.noted(kRowUtility), second = rows.noted(kColumnUtility);
  const double mass = rows.mass(0), mark = mass == mass ? 1 : mass;
  const double shift = converged && p.balanced() ? (second - first) / (2 * mass) : 0;
  for (int s = 0; s < 2; ++s) {
    const Chunk<W> chunk(all, scratch, s);
    chunk.each([&](i64 i) {
      const double potential = chunk.potential(i) * p.eps + (s ? -shift : shift);
      p.result[s][p.index(is.side[s].result, i)] = mark * potential;
    });
  }
  if (rows.index) return;
  const double gained = first + second - p.eps * (rows.noted(kPlanMass) - mass * rows.mass(1));
  const double missed = rows.noted(kRowError) + rows.noted(kColumnError);
  if (threadIdx.x == 0) value[p.group * is.value] = gained, error[p.group * is.error] = missed;
  if (converged) Outcome{{}, count, true}.report(goal, p.group, converged, n_iter);
}
