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
  // This lane's part of the squared norms of its rows, and of the columns that it reads. Warps
  // that have the same points take turns at them, since each square holds up the tensor cores.
  double norms[kRows + kColumns] = {};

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

 private:
  // Calls f(stage, start, weights) for each chunk. The weights serve only if PerFeature.
  template <class F>
  DEVICE void sweep(F f) const {
    if constexpr (PerFeature) {
      __shared__ T weights[2][Tile::kDepth];
      auto buffer = [&](i64 start) { return weights[u64(start) / Tile::kDepth % 2]; };
      auto sigma = [&](i64 start) {
        const bool reads = threadIdx.x < Tile::kDepth && start + threadIdx.x < tile.depth;
        return reads ? task.parameter<T>(kSigma, first_feature + start + threadIdx.x) : T(1);
      };
      if (threadIdx.x < Tile::kDepth) buffer(0)[threadIdx.x] = weight_of(sigma(0));
      tile.sweep([&](const Stage& stage, i64 start) {
        const T next = sigma(start + Tile::kDepth);
        f(stage, start, buffer(start));
        if (threadIdx.x < Tile::kDepth) buffer(start + Tile::kDepth)[threadIdx.x] = weight_of(next);
      });
    } else {
      tile.sweep([&](const Stage& stage, i64 start) { f(stage, start, nullptr); });
    }
  }

  // Float64 sums start afresh after so many features, since the errors of one long sum may all go
  // the same way.
  DEVICE int run() const { return task.p.features >= 4096 ? 64 : task.p.features > 128 ? 32 : 16; }

  DEVICE void multiply() {
    if constexpr (kSame<T, float>) {
      sweep([&](const Stage& stage, i64, const T* weights) { add(stage, weights, norms); });
    } else {
      double totals[kRows][kColumns][2] = {}, fresh[kRows + kColumns] = {};
      const int run = this->run();
      static_assert(Tile::kDepth <= 16);
      sweep([&](const Stage& stage, i64 start, const T* weights) {
        add(stage, weights, fresh);
        const i64 end = start + Tile::kDepth;
        if (end & (run - 1) && end < tile.depth) return;
        tile.each_pair([&](int r, int n, double* pair) {
          totals[r][n][0] += pair[0], totals[r][n][1] += pair[1], pair[0] = pair[1] = 0;
        });
#pragma unroll
        for (int n = 0; n < kRows + kColumns; ++n) norms[n] += fresh[n], fresh[n] = 0;
      });
      tile.each_pair([&](int r, int n, double* pair) {
        pair[0] = totals[r][n][0], pair[1] = totals[r][n][1];
      });
    }
  }

  DEVICE void add(const Stage& stage, const T* weights, double (&squares)[kRows + kColumns]) {
#pragma unroll
    for (int k = 0; k < Tile::kDepth; k += 8) {
      T twice[2], scale[2];
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int own = k + 4 * half + threadIdx.x % 4;
        twice[half] =
            convert<T>(stage.left(0, own)) + convert<T>(stage.right(task.columns - 1, own));
        scale[half] = PerFeature ? weights[own] : 1;
      }
      auto centred = [&](auto value, int half) {
        const T offset = fma(twice[half], T(-0.5), convert<T>(value));
        return PerFeature ? offset * scale[half] : offset;
      };
      auto square = [&](int n, double value) { squares[n] = fma(value, value, squares[n]); };
      const auto right = Tile::across(stage, k, centred);
      typename Tile::Down left[Tile::kDown];
#pragma unroll
      for (int m = 0; m < Tile::kDown; ++m) left[m] = Tile::down(stage, m, k, centred);
      if (k / 8 % Tile::kWarpsDown == Tile::warp_down()) {
#pragma unroll
        for (int n = 0; n < 2 * kColumns; ++n) square(kRows + n / 2, right.at[n]);
      }
      if (k / 8 % Tile::kWarpsAcross == Tile::warp_across()) {
#pragma unroll
        for (int n = 0; n < 2 * kRows; ++n) square(n / 4 * 2 + n % 2, left[n / 4].at[n % 4]);
      }
#pragma unroll
      for (int m = 0; m < Tile::kDown; ++m) tile.add(m, left[m], right);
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

  // With S for the two squared norms together, an s is kept if S ≤ trust · (2s + s₀). A Gaussian's
  // s may be off by ε √d (2s + 16), and that of a profile that flattens by over twice as much.
  // Centring and scaling in float32 lose 2ε √(2sS) at most. L float64 terms, in runs of F, lose
  // ε S (5F / 8 + L / F + 4) at most, and under a third of that if they are alike.
  DEVICE float trust() const {
    const float features = max(task.p.features, i64(64)), flatness = P::kIsSteep ? 1 : 2;
    if (kSame<T, float>) return flatness * min(features / 16, 4096.0f);
    const float loss = 0.625f * run() + float(tile.depth) / run() + 4;
    return flatness * max(0.8f * approx_sqrt(features) / loss, 1.0f);
  }

  // Whether each row is the column of the same number.
  DEVICE bool is_one_cloud() const {
    const Array x = task[kX], y = task[kY];
    return task.p.symmetric || (x.data == y.data && x.dtype == y.dtype && x.origin == y.origin &&
                                x.row == y.row && x.inner == y.inner);
  }

  // Turns the products into s. It gives a bit for each block in which this lane has a bad pair.
  DEVICE u32 expand() {
    const Norms& all = share_norms();
    const double unit = double(weight) * weight, factor = trust();
    // A slice of the features has its share of s₀.
    const double slack = P::kSlack * double(tile.depth) / (task.p.features * unit);
    // Under any other sigma, squares that matter could underflow.
    const double limit = unit >= 0x1p-800 && unit <= 0x1p800 ? 0x1p1000 : 0;
    const i64 diagonal = is_one_cloud() ? task.column - task.row : Tile::kRows;
    u32 marked = 0;
    tile.each_pair([&](int r, int n, double* pair) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int i = Tile::row(r), j = Tile::column(n) + e;
        const double both = Norms::total(all.rows[i]) + Norms::total(all.columns[j]);
        const double s = i - j == diagonal ? 0 : fma(pair[e], -2.0, both);
        const bool sound = both < limit && (i - j == diagonal || both <= factor * (2 * s + slack));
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
    sweep([&](const Stage& stage, i64, const T* weights) {
      each_marked([&](int i, int j, double* pair) {
        T parts[2] = {};
#pragma unroll 8
        for (int k = 0; k < Tile::kDepth; ++k) {
#pragma unroll
          for (int e = 0; e < 2; ++e) {
            const T gap = convert<T>(stage.left(i, k)) - convert<T>(stage.right(j + e, k));
            const T delta = gap * (PerFeature ? weights[k] : weight);
            parts[e] = fma(delta, delta, parts[e]);
          }
        }
        pair[0] += parts[0], pair[1] += parts[1];
      });
    });
  }
};
