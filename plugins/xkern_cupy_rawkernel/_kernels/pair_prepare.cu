// Prepares operands for tensor cores, in the layouts that `pair_tensor.cuh` describes.
// `pair_survey` samples the two clouds, `pair_pack` splits them, and `pair_pack_vectors` splits V.
// The last two have counterparts for float64, which is only rearranged.
#include "pair_prepare.cuh"

constexpr int kSurveyThreads = 1024, kSurveyPairs = kSurveyThreads / 4;
constexpr int kPackThreads = 256;

// The nth of a fixed, well-spread sequence of indices below `count`.
DEVICE i64 sampled(u32 n, i64 count) {
  n = (n + 1) * 0x9e3779b9u;
  n = (n ^ n >> 15) * 0x85ebca6bu;
  return count >> 31 ? i64(n >> 1) : i64(u64(n ^ n >> 13) * u64(count) >> 32);
}

// Four lanes hold parts of a sampled pair's s and of its two squared norms. When more than `limit`
// pairs would need repair, the verdict leaves the problem to the kernel of differences.
template <class P, class T>
DEVICE void give_verdict(const Window& w, const Problem& p, u32 local_batch, T s, T both,
                         i64 limit) {
  s = warp_sum<4>(s), both = warp_sum<4>(both);
  const T trust = kSame<T, float> ? leeway(p.features) : 1;
  const bool fails = !(both < kGreatestNorm<T> &&
                       (expansion_holds<P>(s, T(0), both, trust) || surely_vanishes<P>(s, both)));
  const int failures = __syncthreads_count(fails && threadIdx.x % 4 == 0);
  if (threadIdx.x == 0) in_scratch<int>(w, p.verdicts)[local_batch] = failures <= limit;
}

// A block for each slice of a problem's features. Any centre gives right results, so it is the mean
// of 64 points. If `limit` is not negative, 256 pairs are tried too, whose sums several slices
// leave to `pair_verdict`. Latency bounds it.
template <class P, class X, class Y>
__global__ void __launch_bounds__(kSurveyThreads)
    pair_survey(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 limit) {
  await_earlier();
  using T = typename P::T;
  const u32 slices = p.survey.slices, local_batch = blockIdx.x / slices;
  const i64 batch = w.batch + local_batch;
  if (batch >= p.batches) return;
  const int begin = blockIdx.x % slices * p.survey.features;
  const int end = min(begin + p.survey.features, p.padded_features);
  const Array x = array_of(w, p, kX, batch), y = array_of(w, p, kY, batch);
  T* centre = in_scratch<T>(w, p.centres) + local_batch * p.padded_features;
  T* weight = in_scratch<T>(w, p.weights) + local_batch * p.padded_features;
  // Four lanes share a feature, and later a pair.
  const int lane = threadIdx.x % 4, quad = threadIdx.x / 4;
  const int last = min(i64(end), p.features);
  for (int first = begin; first < end; first += kSurveyPairs) {
    const int k = first + quad;
    double sum = 0;
    int count = 0;
    if (k < last) {
      T values[16];
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        values[2 * n] = element<T, X>(x, sampled(8 * lane + n, p.rows), k);
        values[2 * n + 1] = element<T, Y>(y, sampled(32 + 8 * lane + n, p.columns), k);
      }
#pragma unroll
      for (T value : values) {
        if (is_finite(value)) sum += value, ++count;
      }
    }
    sum = warp_sum<4>(sum), count = warp_sum<4>(count);
    if (lane == 0 && k < end) {
      centre[k] = sum / max(count, 1);
      weight[k] = k < last ? weight_of(parameter_of<T>(w, p, kSigma, batch, k)) : 0;
    }
  }
  if (limit < 0) return;
  __syncthreads();  // This slice of the centre is whole.
  // Long points take part in four pairs each, since reading them takes longer than the launch.
  const u32 pool = p.features >= 1024 ? kSurveyPairs / 4 : kSurveyPairs;
  const i64 i = sampled(64 + 2 * (quad % pool), p.rows);
  const i64 j = sampled(65 + 2 * ((quad + quad / pool) % pool), p.columns);
  T s = 0, both = 0;
#pragma unroll 8
  for (int k = begin + lane; k < last; k += 4) {
    const T a = (element<T, X>(x, i, k) - centre[k]) * weight[k];
    const T b = (element<T, Y>(y, j, k) - centre[k]) * weight[k];
    s = fma(a - b, a - b, s), both = fma(a, a, fma(b, b, both));
  }
  if (slices == 1) return give_verdict<P>(w, p, local_batch, s, both, limit);
  const T sums[2] = {warp_sum<4>(s), warp_sum<4>(both)};
  T* const to = in_scratch<T>(w, p.survey.sums) + 2 * (i64(blockIdx.x) * kSurveyPairs + quad);
  if (lane == 0) store_vector(to, sums);
}

// A block for each problem adds up the slices of its survey. Latency bounds it.
template <class P>
__global__ void __launch_bounds__(kSurveyThreads)
    pair_verdict(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 limit) {
  await_earlier();
  using T = typename P::T;
  if (w.batch + blockIdx.x >= p.batches) return;
  const int slices = p.survey.slices;
  const T* from = in_scratch<T>(w, p.survey.sums) +
                  2 * (i64(blockIdx.x) * slices * kSurveyPairs + threadIdx.x / 4);
  T s = 0, both = 0;
#pragma unroll 8
  for (int slice = threadIdx.x % 4; slice < slices; slice += 4) {
    T sums[2];
    load_vector(sums, from + 2 * slice * kSurveyPairs);
    s += sums[0], both += sums[1];
  }
  give_verdict<P>(w, p, blockIdx.x, s, both, limit);
}

// The first `x_blocks` blocks of a launch pack X, and the others Y.
struct PackBlock {
  Slot cloud;
  u32 block;

  DEVICE PackBlock(u32 x_blocks)
      : cloud(blockIdx.x < x_blocks ? kX : kY), block(blockIdx.x - (cloud == kX ? 0 : x_blocks)) {}
};

// Four lanes take a point, 16 features at a time. They write a plain float32 copy for repairs;
// the centred point in two float16 halves, with a scale of its own; and its squared norm. A point
// out of range gets zeros and a norm of NaN, so that all its pairs are repaired. Memory bounds it.
//
// The dot form has no centre. In place of the norm it gets the least product that is not spoilt by
// the entries too small to keep all their bits, or −∞ if it is all zeros, as those past the end
// are. Its scale is then 0.
//
// With `levels`, a column gets (C − norm / 2) log₂ e in place of its norm, and −∞ past the end. If
// that overflows, it counts as out of range.
template <class E, bool Dot>
__global__ void __launch_bounds__(kPackThreads)
    pair_pack(const __grid_constant__ Window w, const __grid_constant__ Problem p, i64 x_blocks,
              i64 chunk, i64 levels) {
  await_earlier();
  const PackBlock own(x_blocks);
  const Slot cloud = own.cloud;
  const Packed& packed = p.packed[cloud];
  const u32 place = own.block * (kPackThreads / 4) + threadIdx.x / 4, lane = threadIdx.x % 4;
  const u32 local_batch = place / u32(packed.points);
  const i64 batch = w.batch + local_batch;
  const i64 point = (cloud == kX ? w.row : w.column) + place % u32(packed.points);
  if (batch >= p.batches || is_declined(w, p, local_batch)) return;
  const bool exists = point < (cloud == kX ? p.rows : p.columns);
  const Array points = array_of(w, p, cloud, batch);
  const int features = p.padded_features;
  float* plain = in_scratch<float>(w, packed.plain) + i64(place) * features;

  auto centre = [&](float (&x)[16], int first) {
    if (Dot || !exists) return;
    float middle[16], weight[16];
    load_vector(middle, in_scratch<float>(w, p.centres) + i64(local_batch) * features + first);
    load_vector(weight, in_scratch<float>(w, p.weights) + i64(local_batch) * features + first);
#pragma unroll
    for (int e = 0; e < 16; ++e) x[e] = (x[e] - middle[e]) * weight[e];
  };

  double squares = 0;
  float peak = 0;
  bool ordinary = true;
  for (int first = 16 * lane; first < features; first += 64) {
    float x[16];
#pragma unroll
    for (int e = 0; e < 16; ++e) {
      x[e] = exists && first + e < p.features ? element<float, E>(points, point, first + e) : 0;
    }
    store_vector(plain + first, x);
    centre(x, first);
#pragma unroll
    for (float value : x) {
      squares = fma(double(value), double(value), squares), peak = max(peak, fabs(value));
      ordinary &= fabs(value) < 0x1p45f;
    }
  }
  ordinary = warp_sum<4>(int(ordinary)) == 4;
  peak = warp_max<4>(peak);
  const float scale = half_scale(max(peak, 0x1p-70f)), factor = inverse_power(scale);

  // Columns and features are ordered so that each thread's products belong to four neighbours.
  const u32 slot =
      cloud == kX ? place % 128 : (place & 0x71) | (place & 2) << 2 | (place & 12) >> 1;
  u8* halves = w.scratch + packed.factors + i64(place - place % 128) * features * 4 + 16 * slot;
  int lossy = 0;
  for (int first = 16 * lane; first < features; first += 64) {
    float x[16];
    load_vector(x, plain + first);
    centre(x, first);
    u8* const step = halves + (first + first / int(chunk) * chunk) * 256;
#pragma unroll
    for (int slab = 0; slab < 2; ++slab) {
      float high[8], low[8];
#pragma unroll
      for (int e = 0; e < 8; ++e) {
        const float value = x[e / 2 * 4 + 2 * slab + e % 2];
        lossy += value != 0 && fabs(value * factor) < 0.25f;
        high[e] = ordinary ? value * factor : 0;
        low[e] = high[e] - half_bits_to_float(half_bits(high[e]));
      }
      store_vector(reinterpret_cast<Half*>(step + 2048 * slab), high);
      store_vector(reinterpret_cast<Half*>(step + 2048 * slab + 256 * chunk), low);
    }
  }
  squares = warp_sum<4>(squares);
  float norm = Dot ? kLossyNorm * warp_sum<4>(lossy) : float(squares);
  if (Dot && peak == 0) norm = -infinity<float>();
  if (!Dot && levels && cloud == kY) {
    float offset = exists ? 0 : -infinity<float>();
    if (exists && w.arrays[kC]) offset = array_of(w, p, kC, batch).get<float>(point);
    norm = (offset - squares / 2) * kLog2E;
    ordinary &= is_finite(norm) || !is_finite(offset);
  }
  if (lane == 0) {
    in_scratch<float>(w, packed.norms)[place] = ordinary ? norm : not_a_number<float>();
    in_scratch<float>(w, packed.scales)[place] = ordinary && !(Dot && peak == 0) ? scale : 0;
  }
}

// A thread takes one vector's part of one slab: four columns. Memory bounds it.
template <class E>
__global__ void __launch_bounds__(kPackThreads)
    pair_pack_vectors(const __grid_constant__ Window w, const __grid_constant__ Problem p) {
  await_earlier();
  const u32 width = p.pass_width, groups = p.packed_columns / 16, passes = p.passes;
  const u32 place = blockIdx.x * kPackThreads + threadIdx.x, group = place / (4 * width);
  const i64 batch = w.batch + group / groups / passes;
  if (batch >= p.batches) return;
  const i64 vector = i64(group / groups % passes) * width + place % width;
  const i64 column = w.column + i64(group % groups) * 16 + place / width % 4;
  const Array v = array_of(w, p, kV, batch);
  float values[4], rest[4];
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const bool exists = vector < p.vectors && column + 4 * n < p.columns;
    values[n] = exists ? element<float, E>(v, column + 4 * n, vector) : 0;
    rest[n] = values[n] - leading_part(values[n]);
  }
  float* to = in_scratch<float>(w, p.packed_vectors) + 4 * (place + i64(group) * 4 * width);
  store_vector(to, values);
  store_vector(to + 16 * width, rest);
}

// A block takes a group of 16 points, in the layout of `pair_double_expansion.cuh`, and each warp 8
// features at a time. A point out of range gets a norm of NaN. Memory bounds it.
template <class E, bool Dot, int Warps>
__global__ void __launch_bounds__(Warps* kWarp, 32 / Warps)
    pair_pack_doubles(const __grid_constant__ Window w, const __grid_constant__ Problem p,
                      i64 x_blocks, i64 chunk, i64) {
  await_earlier();
  constexpr int kAtOnce = 2;
  __shared__ double squares[16][Warps];
  const auto [cloud, block] = PackBlock(x_blocks);
  const Packed& packed = p.packed[cloud];
  const u32 groups = packed.points / 16, local_batch = block / groups;
  const i64 batch = w.batch + local_batch, place = i64(block) * 16;
  if (batch >= p.batches || is_declined(w, p, local_batch)) return;
  const i64 start = (cloud == kX ? w.row : w.column) + i64(block % groups) * 16;
  const i64 last = (cloud == kX ? p.rows : p.columns) - 1;
  const Array points = array_of(w, p, cloud, batch);
  const int warp = threadIdx.x / kWarp, lane = threadIdx.x % kWarp, line = lane / 4;
  const int features = p.padded_features;
  // Columns are ordered so that each thread's products belong to four neighbours.
  const int near = cloud == kX ? line : line / 2 * 4 + line % 2;
  const int own[2] = {near, near + (cloud == kX ? 8 : 2)};
  const double* centre = in_scratch<double>(w, p.centres) + i64(local_batch) * features;
  const double* weight = in_scratch<double>(w, p.weights) + i64(local_batch) * features;
  double* const to = in_scratch<double>(w, packed.factors) + (place - place % 128) * features +
                     place % 128 * chunk + 2 * lane;

  double sums[2] = {}, lost[2] = {};
  for (int first = 8 * warp; first < features; first += 8 * Warps * kAtOnce) {
    // Loads come from valid places and have no branch, so that they all overlap.
    double x[kAtOnce][2][2], middle[kAtOnce][2], scale[kAtOnce][2];
    auto feature = [&](int n) { return first + n / 4 * 8 * Warps + lane % 4 * 2 + n % 2; };
#pragma unroll
    for (int n = 0; n < 4 * kAtOnce; ++n) {
      const int k = min(feature(n), int(p.features) - 1);
      x[n / 4][n / 2 % 2][n % 2] = element<double, E>(points, min(start + own[n / 2 % 2], last), k);
      if (!Dot) middle[n / 4][n % 2] = centre[k], scale[n / 4][n % 2] = weight[k];
    }
#pragma unroll
    for (int n = 0; n < 4 * kAtOnce; ++n) {
      double& value = x[n / 4][n / 2 % 2][n % 2];
      if (!Dot) value = (value - middle[n / 4][n % 2]) * scale[n / 4][n % 2];
      if (start + own[n / 2 % 2] > last || feature(n) >= p.features) value = 0;
    }
    double parts[2] = {};
#pragma unroll
    for (int n = 0; n < 2 * kAtOnce; ++n) {
      const int k = first + n / 2 * 8 * Warps, h = n % 2, within = k & (int(chunk) - 1);
      if (k >= features) break;
      const double (&four)[2][2] = x[n / 2];
      const double two[2] = {cloud == kX ? four[0][h] : four[h][0],
                             cloud == kX ? four[1][h] : four[h][1]};
      store_vector(to + i64(k - within) * 128 + within * 16 + h * kPiece, two);
      parts[h] += fma(four[h][0], four[h][0], four[h][1] * four[h][1]);
    }
    // A compensated sum, whose error does not grow with the features.
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const double part = parts[h] - lost[h], sum = sums[h] + part;
      lost[h] = (sum - sums[h]) - part, sums[h] = sum;
    }
  }
  if constexpr (!Dot) {
#pragma unroll
    for (int h = 0; h < 2; ++h) {
      const double sum = warp_sum<4>(sums[h]);
      if (lane % 4 == 0) squares[own[h]][warp] = sum;
    }
    __syncthreads();  // Every warp has written.
    if (threadIdx.x >= 16 * Warps) return;
    const double norm = warp_sum<Warps>(squares[threadIdx.x / Warps][threadIdx.x % Warps]);
    if (threadIdx.x % Warps == 0) {
      in_scratch<double>(w, packed.norms)[place + threadIdx.x / Warps] =
          norm < kGreatestNorm<double> ? norm : not_a_number<double>();
    }
  }
}

// A thread takes one vector at four columns, as `pair_double_products.cuh` has them, and adds G if
// there is one. Memory bounds it.
template <class E>
__global__ void __launch_bounds__(kPackThreads)
    pair_pack_double_vectors(const __grid_constant__ Window w, const __grid_constant__ Problem p) {
  await_earlier();
  const u32 width = p.pass_width, groups = p.packed_columns / 16, passes = p.passes;
  const u32 place = blockIdx.x * kPackThreads + threadIdx.x, group = place / (4 * width);
  const i64 batch = w.batch + group / groups / passes;
  if (batch >= p.batches) return;
  const i64 vector = i64(group / groups % passes) * width + place / 4 % width;
  const i64 column = w.column + i64(group % groups) * 16 + place % 4 * 4;
  const Array v = array_of(w, p, kV, batch), g = array_of(w, p, kG, batch);
  double values[2][2];
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    const bool exists = vector < p.vectors && column + n < p.columns;
    values[n / 2][n % 2] = exists ? element<double, E>(v, column + n, vector) : 0;
  }
  if (g.data && vector < p.vectors) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      if (column + n < p.columns) values[n / 2][n % 2] += g.get<double>(column + n, vector);
    }
  }
  double* to = in_scratch<double>(w, p.packed_vectors) + i64(place / kWarp) * 2 * kPiece;
  store_vector(to + place % kWarp * 2, values[0]);
  store_vector(to + place % kWarp * 2 + kPiece, values[1]);
}
