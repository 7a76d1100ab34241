// Joins the parts that the blocks of a window left, in float64 and in a fixed order.
//
// Lanes threads share an output. Windows that follow each other along the columns hand their sums
// on through `carry`, and the last one rounds to the result. Float64 parts leave no digits to
// spare, so their sums are compensated. Memory bounds it.
#include "pair_problem.cuh"

constexpr int kMergeThreads = 256;

// Makes `total + rest` the logarithm of the sum of its exponential and that of `other`.
DEVICE void add_logarithm(double& total, double& rest, double other) {
  const double low = other > total ? total : other;
  if (other > total) total = other, rest = 0;
  rest += log1p(low == total ? 1.0 : exp(low - total)), carry(total, rest);
}

template <class T, bool Log, int Lanes>
__global__ void __launch_bounds__(kMergeThreads)
    pair_merge(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 result,
               i64 width) {
  await_earlier();
  const Partials& partials = p.partials[result];
  const u32 output = (u64(blockIdx.x) * kMergeThreads + threadIdx.x) / Lanes;
  const u32 line = output / u32(width), k = output % u32(width), lane = threadIdx.x % Lanes;
  const i64 batch = w.batch + line / u32(p.window_rows), row = w.row + line % u32(p.window_rows);
  const bool exists = batch < min(p.batches, w.batch + p.window_batches) && row < p.rows;

  const i64 columns = min(p.columns - w.column, p.window_columns);
  const int segments = (u32(columns) + u32(p.segment_length) - 1) / u32(p.segment_length);
  const int count = exists ? segments * (p.passes_add ? p.passes : 1) : 0;
  const i64 step = p.window_batches * p.window_rows * partials.pitch;
  // The kernel of differences does not block its sums.
  const bool blocked = partials.blocked && exists && !is_declined(w, p, batch - w.batch);
  const i64 place = blocked ? (line & ~7) * partials.pitch + k / 16 * 128 + line % 8 * 16 + k % 16
                            : line * partials.pitch + k;
  const T* parts = in_scratch<T>(w, partials.parts) + place;
  constexpr bool kCompensated = kSame<T, double>;
  double* carried = in_scratch<double>(w, partials.carry) + u64(output) * (1 + kCompensated);
  const bool resumes = exists && w.column > 0 && lane == 0;

  // A compensated sum takes the earlier windows last, so that lanes do not round them.
  const bool continues = resumes && !kCompensated;
  double sum = continues ? *carried : Log ? -infinity<double>() : 0, rest = 0;
  auto add = [&](double term) {
    if constexpr (kCompensated) {
      rest += term, carry(sum, rest);
    } else {
      sum += term;
    }
  };
  if constexpr (Log) {
    double top = max(sum, -largest<double>());
    for (int n = lane; n < count; n += Lanes) top = max(top, double(parts[n * step]));
    top = min(warp_max<Lanes>(top), largest<double>());
    sum = continues ? exp(sum - top) : 0;
    for (int n = lane; n < count; n += Lanes) add(fast_exp(T(parts[n * step] - top)));
    sum = top + log(warp_sum<Lanes>(sum));
  } else {
#pragma unroll 4
    for (int n = lane; n < count; n += Lanes) add(parts[n * step]);
    sum = warp_sum<Lanes>(sum);
  }
  if (!exists || lane) return;
  rest = 0;
  if (kCompensated && resumes) {
    const double own = sum;
    sum = carried[0], rest = carried[1];
    Log ? add_logarithm(sum, rest, own) : add(own);
  }
  if (w.column + columns < p.columns) {
    *carried = sum;
    if (kCompensated) carried[1] = rest;
  } else {
    array_of(w, p, Slot(kResult + result), batch).set(row, k, sum);
  }
}
