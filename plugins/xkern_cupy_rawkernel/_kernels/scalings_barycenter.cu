// A barycenter's work on the points, between the products of `scalings.cuh`.
//
// Each histogram is a problem, whose side 0 is updated as in Sinkhorn. Side 1 has psi for its
// potentials. In place of weights it keeps the logarithms of its sums during an update, and then,
// for the first histogram, the barycenter.
#include "projections.cuh"
#include "scalings.cuh"

// `Scalings::chunks` blocks to a histogram.
template <class W>
__global__ void __launch_bounds__(kThreads)
    barycenter_start(const W* histograms, const W* eps, u8* scratch, BarycenterLayouts is,
                     const __grid_constant__ Scalings all, i64 power) {
  const Chunk<W> rows(all, scratch, 0), columns(all, scratch, 1);
  histograms += rows.group / is.count * is.histograms.group;
  histograms += rows.group % is.count * is.histograms.row;
  rows.clear();
  if (rows.index == 0 && threadIdx.x < 2) {
    part<double>(scratch, all.masses)[2 * rows.group + threadIdx.x] = 1;
  }
  if (blockIdx.x == 0 && threadIdx.x == 0) set_sigma(all, scratch, *eps, power);
  rows.each([&](i64 i) {
    rows.weight(i) = *eps > 0 ? histograms[i * is.histograms.step] : not_a_number<W>();
    rows.potential(i) = 0;
  });
  columns.each([&](i64 j) { columns.set(j, 0, 1); });
}

// Side 1's `chunks` blocks to a barycenter, and `lanes` threads to a point. It notes the
// barycenter's mass, and an error of 0 or NaN: a step without gain meets these marginals.
template <class W>
__global__ void __launch_bounds__(kThreads)
    barycenter_update(const W* weights, u8* scratch, i64 units, BarycenterLayouts is,
                      const __grid_constant__ Scalings all) {
  const Points& side = all.side[1];
  const i64 group = blockIdx.x / u32(side.chunks), index = blockIdx.x % u32(side.chunks);
  auto histogram = [&](i64 k) { return Chunk<W>(all, scratch, 1, group * is.count + k, index); };
  const int lanes = side.lanes, lane = threadIdx.x % lanes, count = kThreads / lanes;
  double mass = 0;
  for (i64 first = index * count; first < side.size; first += side.chunks * count) {
    const i64 j = first + threadIdx.x / lanes, stop = j < side.size ? is.count : 0;
    double mean = 0, longest = 0;
    for (i64 k = lane; k < stop; k += lanes) {
      const Chunk<W> own = histogram(k);
      own.weight(j) = own.logarithm(own.partial_sum(j, 0, 1));
      mean += weights[group * is.weights.group + k * is.weights.step] * own.weight(j);
    }
    mean = across_lanes(mean, lanes);
    auto step = [&](const Chunk<W>& own) { return mean - own.weight(j) - own.potential(j); };
    for (i64 k = lane; k < stop; k += lanes) longest = max(longest, fabs(step(histogram(k))));
    // One stretch for all histograms keeps the weighted sum of psi at 0.
    longest = across_lanes(longest, lanes, [](double p, double q) { return max(p, q); });
    const double stretch = 1 + units * kGainUnit / (1 + longest);
    for (i64 k = lane; k < stop; k += lanes) {
      const Chunk<W> own = histogram(k);
      own.set(j, own.potential(j) + stretch * step(own), 1);
    }
    if (stop && lane == 0) mass += histogram(0).weight(j) = exp(mean);
  }
  histogram(0).note(kColumnMass, mass);
  histogram(0).note(kColumnError, 0 * mass);
}

// `Scalings::chunks` blocks to a histogram.
template <class W>
__global__ void __launch_bounds__(kThreads)
    barycenter_deliver(W* barycenter, W* psi, W* c, W* error, Bool* converged, i32* n_iter,
                       u8* scratch, i64 count, BarycenterLayouts is, Goal goal,
                       const __grid_constant__ Scalings all) {
  const Chunk<W> own(all, scratch, 1);
  const i64 group = own.group / is.count, k = own.group % is.count;
  psi += group * is.psi.group + k * is.psi.row;
  own.each([&](i64 j) { psi[j * is.psi.step] = own.potential(j); });
  if (k) return;
  const double mass =
      block_sum(threadIdx.x < own.is.chunks ? own.notes(kColumnMass)[threadIdx.x] : 0);
  own.each([&](i64 j) {
    barycenter[group * is.barycenter.group + j * is.barycenter.step] = own.weight(j) / mass;
    c[group * is.c.group + j * is.c.step] = 0;
  });
  if (own.index) return;
  double worst = 0;
  for (i64 other = threadIdx.x; other < is.count; other += kThreads) {
    double sum = 0;
    for (i64 n = 0; n < all.chunks; ++n) sum += own.notes(kRowError)[other * all.chunks + n];
    worst = max(worst, sum);
  }
  worst = block_max(worst);
  if (threadIdx.x == 0) error[group * is.error] = worst;
  Outcome{{}, count, true}.report(goal, group, converged, n_iter);
}
