// The source of a block that would doubt many dot products of an `Expansion`. Its stages hold the
// plain points in place of their halves, and are multiplied in split TF32. Tensor cores bound it.
#pragma once

#include "pair_blocked_sums.cuh"
#include "pair_wide_range.cuh"

// A block's packed points of one cloud.
struct PackedPoints {
  const float *plain, *norms, *scales;
  int count;

  DEVICE PackedPoints(const Task& task, Slot cloud)
      : count(cloud == kX ? task.rows : task.columns) {
    const Packed& packed = task.p.packed[cloud];
    const i64 first = packed_place(task, cloud, cloud == kX ? task.row : task.column);
    plain = in_scratch<float>(task.w, packed.plain) + first * task.p.padded_features;
    norms = in_scratch<float>(task.w, packed.norms) + first;
    scales = in_scratch<float>(task.w, packed.scales) + first;
  }

  // This lane's part of the coordinates that the halves cut short, in the first tile.
  DEVICE float lossy() const {
    float four[4], sum = 0;
    load_vector(four, norms + threadIdx.x % kWarp * 4);
#pragma unroll
    for (float norm : four) sum += max(norm, 0.0f) / kLossyNorm;
    return sum;
  }

  // Of those that this thread looks at.
  DEVICE bool can_be_lifted() const {
    bool all = true;
    for (int n = threadIdx.x; n < count; n += kTileThreads) {
      all &= norms[n] == norms[n] && scales[n] <= kGreatestLiftedScale;
    }
    return all;
  }
};

// Of the pair that this half of a warp tries.
DEVICE bool is_nearly_doubtful(const PackedPoints& x, const PackedPoints& y, int features) {
  const int pair = threadIdx.x / 16, i = pair * x.count / 16;
  const int j = (7 * pair + 3) % 16 * y.count / 16;
  float dot = 0;
#pragma unroll 4
  for (int k = threadIdx.x % 16 * 4; k < features; k += 64) {
    float left[4], right[4];
    load_vector(left, x.plain + i64(i) * features + k);
    load_vector(right, y.plain + i64(j) * features + k);
#pragma unroll
    for (int e = 0; e < 4; ++e) dot = fma(left[e], right[e], dot);
  }
  const float least = (x.norms[i] + y.norms[j]) * x.scales[i] * y.scales[j];
  return fabs(warp_sum<16>(dot)) < 4 * least;
}

// It is the faster as soon as one output in a hundred is in doubt. That takes a 64th of the
// coordinates to be cut short, which for a moment is enough. For other results, one of 16 pairs
// must also be nearly in doubt. The whole block calls it.
DEVICE bool needs_plain_stages(const Task& task, bool is_moment) {
  const PackedPoints x(task, kX), y(task, kY);
  const float values = float(x.count + min(y.count, kTileRows)) * task.p.padded_features;
  if (64 * warp_sum(x.lossy() + y.lossy()) < values) return false;
  return (is_moment || __syncthreads_or(is_nearly_doubtful(x, y, task.p.padded_features))) &&
         __syncthreads_and(x.can_be_lifted() && y.can_be_lifted());
}

// Chunks have 16 · Steps features, and there are several.
template <class Profile, int Steps>
struct PlainStages {
  using P = Profile;
  using Values = Fragment<float, 128>;
  static constexpr int kColumns = 128, kStages = 2, kChunk = 16 * Steps;
  static constexpr bool kExpands = true, kMayDefer = false, kGivesExponents = false;

  const Task& task;
  float* const shared;

  DEVICE PlainStages(const Task& task, const P&, u8* shared)
      : task(task), shared(reinterpret_cast<float*>(shared)) {}

  DEVICE int shared_bytes() const { return 2 * kStages * kTileRows * kChunk * sizeof(float); }
  DEVICE int chunks() const { return int(task.p.padded_features) / kChunk; }

  DEVICE void fetch(const Tile<float>& tile, int chunk, int slot, bool measuring) const {
    if (measuring) fetch_points(kX, 0, chunk, slot);
    fetch_points(kY, tile.number * kColumns, chunk, slot);
  }

  DEVICE void add(Values& s, int chunk, int slot) const {
    const int line = threadIdx.x % kWarp / 4, column = line / 2 * 4 + line % 2;
    auto read = [](const float* place) {
      float four[4];
      load_vector(four, place);
      return Cut<kLift>(four);
    };
    Values part = {};
#pragma unroll 1
    for (int k = 4 * quad_lane(); k < kChunk; k += 16) {
      const float* const y = at(kY, slot, column, k);
      const Cut<kLift> rows[2] = {read(at(kX, slot, own_row(0), k)),
                                  read(at(kX, slot, own_row(1), k))};
#pragma unroll
      for (int n = 0; n < 16; ++n) {
        add_block(part.at + 4 * n, rows, read(y + (n / 2 * 16 + n % 2 * 2) * kChunk));
      }
    }
    Values::each([&](int r, int n) {
      s(r, n) = fma(part(r, n), 1.0f / kLift / kLift, chunk ? s(r, n) : 0);
    });
  }

  DEVICE void begin(const Tile<float>&) const {}
  DEVICE void complete(Values&, const Tile<float>&) const {}
  DEVICE void begin_moment(Values&, const Tile<float>&) const {}
  DEVICE void finish_moment(const float*) const {}

  DEVICE void add_moment(const Values& w, const Tile<float>& tile, int chunk, int slot,
                         const float* factors) const {
    const BlockedSums<Steps> sums(task);
    auto totals = tile.number ? sums.read(chunk, chunks()) : Fragment<float, kChunk>{};
    const auto found = wide_range_moments<Steps, 8>(w, [&](int group, int e, int step) {
      const int feature = 16 * step + threadIdx.x % kWarp / 4 * 2;
      return at(kY, slot, 4 * quad_lane() + e, feature) + 16 * group * kChunk;
    });
    totals.each([&](int r, int k) { totals(r, k) = fma(found(r, k), factors[r], totals(r, k)); });
    sums.write(totals, chunk, chunks());
  }

 private:
  // Pieces of 8 features change places, so that neither product has bank conflicts.
  DEVICE float* at(Slot cloud, int slot, int point, int feature) const {
    const int swap = (point / 4 % 4 * 8 ^ point % 2 * 16) % kChunk;
    return shared + ((2 * slot + cloud) * kTileRows + point) * kChunk + (feature ^ swap);
  }

  DEVICE void fetch_points(Slot cloud, int first, int chunk, int slot) const {
    constexpr int kAtOnce = 4 * kTileThreads / kChunk;
    const int point = 4 * threadIdx.x / kChunk, feature = 4 * threadIdx.x % kChunk;
    const i64 pitch = task.p.padded_features;
    const float* const from =
        PackedPoints(task, cloud).plain + (first + point) * pitch + chunk * kChunk + feature;
#pragma unroll
    for (int n = 0; n < kTileRows; n += kAtOnce) {
      copy_async(at(cloud, slot, point, feature) + n * kChunk, from + n * pitch);
    }
  }
};
