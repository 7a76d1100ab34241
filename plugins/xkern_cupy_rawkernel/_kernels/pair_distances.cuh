// Turns a `DoubleTile` of two clouds into their s, as ‖x‖² + ‖y‖² − 2⟨x, y⟩ on tensor cores.
//
// A block centres its points as it reads them, midway between its first row and its last column.
// Blocks of 8 by 8 pairs for which the expansion cancels are redone by differences, in a second
// pass. That takes up to six times as long as the first.
#pragma once

#include "double_tiles.cuh"
#include "pair_profiles.cuh"

// Unless each feature has its own sigma, that is applied to whole sums.
template <class P, class Tile, bool PerFeature>
struct Distances {
  using T = typename P::T;
  using Stage = typename Tile::Stage;
  static constexpr int kRows = 2 * Tile::kDown, kColumns = Tile::kAcross;

  Tile& tile;
  const Task& task;
  const i64 first_feature;
  const T weight;

  DEVICE Distances(Tile& tile, const Task& task, i64 first_feature)
      : tile(tile),
        task(task),
        first_feature(first_feature),
        weight(PerFeature ? 1 : weight_of(task.parameter<T>(kSigma))) {}

  DEVICE void measure() {
    multiply();
    const u32 marked = warp_reduce(expand(), [](u32 p, u32 q) { return p | q; });
    if (__syncthreads_or(marked)) repair(marked);
  }

  // These three make it the reader of `multiply_ahead`. Warps that have the same points take turns
  // at their squares, since each one holds up the tensor cores.
  DEVICE auto across(const Stage& stage, int k, i64 chunk) {
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = k + 4 * half + threadIdx.x % 4;
      twice_centre[half] =
          convert<T>(stage.left(0, own)) + convert<T>(stage.right(task.columns - 1, own));
      scale[half] = weight_at(chunk, own);
    }
    const auto right = Tile::across(stage, k, [&](auto x, int half) { return centred(x, half); });
    if (k / 8 % Tile::kWarpsDown == Tile::warp_down()) {
#pragma unroll
      for (int n = 0; n < 2 * kColumns; ++n) add_square(kRows + n / 2, right.at[n]);
    }
    return right;
  }

  DEVICE auto down(const Stage& stage, int m, int k) {
    const auto left = Tile::down(stage, m, k, [&](auto x, int half) { return centred(x, half); });
    if (k / 8 % Tile::kWarpsAcross == Tile::warp_across()) {
#pragma unroll
      for (int n = 0; n < 4; ++n) add_square(2 * m + n % 2, left.at[n]);
    }
    return left;
  }

  DEVICE void end_chunk(i64 chunk) {
    if (chunk % kGroup == 0) weigh(chunk + kGroup);
    const i64 end = chunk + Tile::kDepth;
    if (kSame<T, float> || (end & (run() - 1) && end < tile.depth)) return;
    tile.each_pair([&](int r, int n, double* pair) {
      earlier.sums[r][n][0] += pair[0], earlier.sums[r][n][1] += pair[1], pair[0] = pair[1] = 0;
    });
#pragma unroll
    for (int n = 0; n < kRows + kColumns; ++n) carry(earlier.norms[n], norms[n]);
  }

 private:
  static_assert(kSame<T, float> || Tile::kDepth <= 16);
  // Weights are worked out for so many features at a time, while the last ones are in use.
  static constexpr int kGroup =
      Tile::kThreads > 2 * Tile::kDepth ? Tile::kThreads : 2 * Tile::kDepth;

  // For this lane's two features of a step.
  T twice_centre[2], scale[2];
  // This lane's part of the squared norms of its rows, and of the columns that it reads.
  double norms[kRows + kColumns] = {};
  struct {
    double sums[kRows][kColumns][2], norms[kRows + kColumns];
  } earlier = {};

  static DEVICE T* weights(i64 chunk) {
    __shared__ T two_groups[2 * kGroup];
    return two_groups + u64(chunk) % (2 * kGroup);
  }

  DEVICE T weight_at(i64 chunk, int k) const {
    if constexpr (PerFeature) return weights(chunk)[k];
    return weight;
  }

  DEVICE void weigh(i64 first) const {
    if constexpr (PerFeature) {
      for (int k = threadIdx.x; k < kGroup; k += Tile::kThreads) {
        const bool exists = first + k < tile.depth;
        weights(first)[k] =
            exists ? weight_of(task.parameter<T>(kSigma, first_feature + first + k)) : 0;
      }
    }
  }

  template <class E>
  DEVICE T centred(E value, int half) const {
    const T offset = fma(twice_centre[half], T(-0.5), convert<T>(value));
    return PerFeature ? offset * scale[half] : offset;
  }

  DEVICE void add_square(int n, double value) { norms[n] = fma(value, value, norms[n]); }

  // Float64 sums start afresh after so many features, since the errors of one long sum may all go
  // the same way.
  DEVICE int run() const { return task.p.features >= 4096 ? 64 : task.p.features > 512 ? 32 : 16; }

  DEVICE void multiply() {
    weigh(0);
    tile.multiply_ahead(*this);
    if constexpr (kSame<T, double>) {
      tile.each_pair([&](int r, int n, double* pair) {
        pair[0] = earlier.sums[r][n][0], pair[1] = earlier.sums[r][n][1];
      });
#pragma unroll
      for (int n = 0; n < kRows + kColumns; ++n) norms[n] = earlier.norms[n];
    }
  }

  // The parts of the norms that each warp has, in the place of the stages.
  struct Norms {
    double rows[Tile::kRows][Tile::kWarpsAcross], columns[Tile::kColumns][Tile::kWarpsDown];

    template <int N>
    static DEVICE double total(const double (&parts)[N]) {
      double sum = 0;
#pragma unroll
      for (double part : parts) sum += part;
      return sum;
    }
  };

  DEVICE const Norms& share_norms() const {
    Norms& all = *dynamic_shared<Norms>();
    __syncthreads();  // The stages are free.
#pragma unroll
    for (int n = 0; n < kRows + kColumns; ++n) {
      const double norm = warp_sum<4>(norms[n]);
      if (threadIdx.x % 4) continue;
      if (n < kRows) {
        all.rows[Tile::row(n)][Tile::warp_across()] = norm;
      } else {
        all.columns[Tile::column(n - kRows) + threadIdx.x % kWarp / 4][Tile::warp_down()] = norm;
      }
    }
    __syncthreads();  // Every warp has written.
    return all;
  }

  // With S for the two squared norms together, s is kept if its error cannot exceed the bound. That
  // allows a Gaussian's s to be off by ε √d (2s + 16), and that of a profile that flattens by over
  // twice ε √d (2s + s₀).
  //
  // Centring and scaling in float32 lose 2ε √(2sS) at most, so S may be a multiple of 2s + s₀.
  // In float64 no partial product exceeds max(2S − s, s) / 4. Each addition to it loses ε times
  // that, and L features in runs of F take F + L / F of them. The norms lose ε S (F / 8 + 4).
  struct Rule {
    double per_peak, per_norm, allowed, slack;

    DEVICE bool holds(double s, double both) const {
      return fma(per_peak, max(2 * both - s, s), per_norm * both) <= allowed * fma(s, 2.0, slack);
    }
  };

  DEVICE Rule rule(double unit) const {
    const float features = max(task.p.features, i64(64)), flatness = P::kIsSteep ? 1 : 2;
    // A slice of the features has its share of s₀.
    const double slack = P::kSlack * double(tile.depth) / (task.p.features * unit);
    if (kSame<T, float>) return {0, 1, flatness * min(features / 16, 4096.0f), slack};
    const float additions = run() + float(tile.depth) / run();
    return {additions / 4, run() / 8 + 4.0f, flatness * 0.9f * approx_sqrt(features), slack};
  }

  // Turns the products into s. It gives a bit for each block in which this lane has a bad pair.
  DEVICE u32 expand() {
    const Norms& all = share_norms();
    const double unit = double(weight) * weight;
    const Rule rule = this->rule(unit);
    // Under any other sigma, squares that matter could underflow.
    const double limit = unit >= 0x1p-800 && unit <= 0x1p800 ? 0x1p1000 : 0;
    const i64 diagonal = task.is_one_cloud() ? task.column - task.row : Tile::kRows;
    u32 marked = 0;
    tile.each_pair([&](int r, int n, double* pair) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int i = Tile::row(r), j = Tile::column(n) + e;
        const double both = Norms::total(all.rows[i]) + Norms::total(all.columns[j]);
        const double s = i - j == diagonal ? 0 : fma(pair[e], -2.0, both);
        const bool sound = both < limit && (i - j == diagonal || rule.holds(s, both));
        if (!sound && i < task.rows && j < task.columns) marked |= 1u << (r * kColumns + n);
        pair[e] = max(s, 0.0) * unit;
      }
    });
    return marked;
  }

  DEVICE void repair(u32 marked) {
    auto each_marked = [&](auto f) {
      tile.each_pair([&](int r, int n, double* pair) {
        if (marked >> (r * kColumns + n) & 1) f(Tile::row(r), Tile::column(n), pair);
      });
    };
    each_marked([](int, int, double* pair) { pair[0] = pair[1] = 0; });
    weigh(0);
    tile.sweep([&](const Stage& stage, i64 chunk) {
      if (chunk % kGroup == 0) weigh(chunk + kGroup);
      each_marked([&](int i, int j, double* pair) {
        T parts[2] = {};
#pragma unroll 8
        for (int k = 0; k < Tile::kDepth; ++k) {
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            const T gap = convert<T>(stage.left(i, k)) - convert<T>(stage.right(j + e, k));
            const T delta = gap * weight_at(chunk, k);
            parts[e] = fma(delta, delta, parts[e]);
          }
        }
        pair[0] += parts[0], pair[1] += parts[1];
      });
    });
  }
};
