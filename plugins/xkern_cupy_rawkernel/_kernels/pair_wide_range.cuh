// A warp's products of the plain float32 points, for values that span too much for float16 halves.
//
// Both factors are cut into two TF32 parts, which have the range of float32.
#pragma once

#include "pair_fragment.cuh"
#include "pair_prepare.cuh"

// No part of a lifted value is subnormal. Points with at most that scale are under 2^36, so that a
// sum of 64 lifted terms is finite.
constexpr int kLift = 1 << 24;
constexpr float kGreatestLiftedScale = 0x1p21f;

// Four values times Lift, as their leading 11 bits and the rest. Only lifted ones are rounded,
// which overflows from 2^115 on.
template <int Lift>
struct Cut {
  float high[4], low[4];

  DEVICE explicit Cut(const float (&values)[4]) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      high[n] = Lift == 1 ? leading_part(values[n])
                          : fma(values[n], -8192.0f * Lift, values[n] * (8193.0f * Lift));
      low[n] = fma(values[n], float(Lift), -high[n]);
    }
  }
};

// Adds a product over 16 terms to a block of 16 by 8 sums. Of these terms, a lane has four in both
// of its rows of a, and the same four in one column of b. On Hopper it loses at most 11ε of them if
// they are rounded, and else 21ε.
template <int Lift>
DEVICE void add_block(float* sums, const Cut<Lift> (&a)[2], const Cut<Lift>& b) {
  float part[4] = {};
  auto add = [&](const float* top, const float* bottom, const float* column) {
#pragma unroll
    for (int k = 0; k < 4; k += 2) {
      mma_tf32(part, {top[k], bottom[k], top[k + 1], bottom[k + 1]}, column[k], column[k + 1]);
    }
  };
  add(a[0].low, a[1].low, b.high);
  add(a[0].high, a[1].high, b.low);
  add(a[0].high, a[1].high, b.high);
#pragma unroll
  for (int e = 0; e < 4; ++e) sums[e] += part[e];
}

// The dot products of this thread's rows of x with some points of y, which have so many features.
// A sum beyond 2^80 overflows. Steps times 16 features are read at once, from the caches, whose
// rate bounds it as much as that of the tensor cores.
template <int Columns, int Steps>
DEVICE Fragment<float, Columns> wide_range_dots(const float* x, const float* y, int features) {
  // Plain sums of a run keep the bound.
  constexpr int kRun = 1024;
  using Four = Cut<kLift>;
  const int line = threadIdx.x % kWarp / 4;
  x += i64(own_row(0)) * features + 4 * Steps * quad_lane();
  y += i64(line / 2 * 4 + line % 2) * features + 4 * Steps * quad_lane();
  Fragment<float, Columns> totals = {};
#pragma unroll 1
  for (int first = 0; first < features; first += kRun) {
    Fragment<float, Columns> run = {};
#pragma unroll 1
    for (int k = first; k < min(first + kRun, features); k += 16 * Steps) {
      float rows[2][Steps][4], columns[Columns / 8][Steps][4];
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        auto read = [&](auto& to, const float* points, int point) {
          load_vector(to[step], points + i64(point) * features + k + 4 * step);
        };
        read(rows[0], x, 0), read(rows[1], x, 8);
#pragma unroll
        for (int n = 0; n < Columns / 8; ++n) read(columns[n], y, n / 2 * 16 + n % 2 * 2);
      }
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
        const Four two[2] = {Four(rows[0][step]), Four(rows[1][step])};
#pragma unroll
        for (int n = 0; n < Columns / 8; ++n)
          add_block(run.at + 4 * n, two, Four(columns[n][step]));
      }
    }
#pragma unroll
    for (int n = 0; n < run.kSize; ++n) totals.at[n] += run.at[n];
  }
#pragma unroll
  for (float& total : totals.at) total *= 1.0f / kLift / kLift;
  return totals;
}

// w Y, for 16 · Steps features of a tile's points. `place(group, e, step)` is that of this lane's
// two features, in the eth of its quad's four points in a group of 16. Unrolled groups go together.
template <int Steps, int Unrolled, class Weights, class Place>
DEVICE Fragment<float, 16 * Steps> wide_range_moments(const Weights& w, Place place) {
  using Four = Cut<1>;
  float sums[2 * Steps][4] = {};
#pragma unroll(Unrolled)
  for (int n = 0; n < 32; n += 4) {
    auto row = [&](int r) { return Four({w(r, n), w(r, n + 1), w(r, n + 2), w(r, n + 3)}); };
    const Four rows[2] = {row(0), row(1)};
#pragma unroll
    for (int step = 0; step < Steps; ++step) {
      float two[4][2];
#pragma unroll
      for (int e = 0; e < 4; ++e) load_vector(two[e], place(n / 4, e, step));
#pragma unroll
      for (int k = 0; k < 2; ++k) {
        add_block(sums[2 * step + k], rows, Four({two[0][k], two[1][k], two[2][k], two[3][k]}));
      }
    }
  }
  Fragment<float, 16 * Steps> found;
  found.each([&](int r, int k) { found(r, k) = sums[k / 4 * 2 + k % 2][2 * r + k % 4 / 2]; });
  return found;
}
