// A census of two float16 clouds, from which `pair_settle.cu` bounds what subnormal values cost.
//
// The watchers of `pair_halves.cu` take it from the stages. All tiles with the same points share
// them out in octets, so that each value is read once. A step is 16 features, which tensor cores
// sum at once.
#pragma once

#include "half_stages.cuh"

// For each cloud, the bits of its greatest finite size, and in the low half a number of steps. No
// point has subnormal values in more steps of one slice.
struct alignas(8) Census {
  u32 clouds[2];

  static DEVICE Census joined(Census a, Census b) {
    return {greatest_unsigned_pair(a.clouds[0], b.clouds[0]),
            greatest_unsigned_pair(a.clouds[1], b.clouds[1])};
  }

  // The whole warp calls it.
  DEVICE Census of_warp() const {
    return {warp_reduce(clouds[0], greatest_unsigned_pair),
            warp_reduce(clouds[1], greatest_unsigned_pair)};
  }

  // The most that subnormal factors cost a sum. Such a factor counts as 2^-14, and each of the 16
  // other terms of its step is cut 25 bits below the exponent that its product then has.
  DEVICE float loss(float slices) const {
    auto steps = [&](int n) { return slices * (clouds[n] & 0xffff); };
    auto binade = [&](int n) { return half_bits_to_float(max(clouds[n] >> 16 & 0x7c00, 0x400u)); };
    return 0x1p-35f * (steps(0) * binade(1) + steps(1) * binade(0));
  }
};

// A watcher's part in the census of one cloud.
template <bool Across>
class Tally {
  using Seen = Sizes<Half>;
  Seen seen_;
  u32 steps_ = 0, most_ = 0;

 public:
  // Of a stage's `count` points, the octets from `first` on, `apart` from each other. All of a
  // lane's values are in the same step.
  DEVICE void read(const u8* points, int count, int first, int apart) {
    const int lane = threadIdx.x % kWarp, line = lane % 8, feature = lane / 8 * 16;
#pragma unroll 1
    for (; 8 * first < count; first += 4 * apart) {
      Seen::Words found[8] = {};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
        const int octet = first + n / 2 * apart, k = feature + n % 2 * 8;
        const int at = Across ? octet / 8 * kSquareBytes + swizzled(k + line, octet % 8 * 16)
                              : 8 * kLineBytes * octet + swizzled(line, 2 * k);
        if (octet < (count + 7) / 8) found[n] = *reinterpret_cast<const Seen::Words*>(points + at);
      }
#pragma unroll
      for (const auto& words : found) seen_.see(words);
    }
    steps_ += seen_.has_subnormal();
    seen_.forget_subnormals();
  }

  DEVICE void end_tile(int chunks) {
    most_ = max(most_, min(warp_sum(steps_), u32(chunks) * kChunk / 16)), steps_ = 0;
  }

  DEVICE u32 word() const { return u32(seen_.greatest().bits) << 16 | most_; }
};

// A watcher's census of the block's tiles, which goes to a place of its own in scratch.
template <class Tile>
DEVICE void take_census(const Window& window, const Problem& problem, const Course& course,
                        int watcher) {
  const int down = (u32(problem.rows) + Tile::kRows - 1) / Tile::kRows;
  const int across = (u32(problem.columns) + Tile::kColumns - 1) / Tile::kColumns;
  Tally<Tile::kXAcross> x;
  Tally<Tile::kYAcross> y;
  Turn<Tile::kStages> turn;
  Tile::each_task(window, problem, course, [&](const Task& task) {
    // With few octets, the first watcher has those of x and the last those of y.
    const int x_first = u32(task.column) / Tile::kColumns + across * watcher;
    const int y_first = u32(task.row) / Tile::kRows + down * (kWatchers - 1 - watcher);
    visit_stages<Tile>(task, turn, [&](const auto& stage) {
      x.read(stage.x, task.rows, x_first, kWatchers * across);
      y.read(stage.y, task.columns, y_first, kWatchers * down);
    });
    x.end_tile(chunks_of(task)), y.end_tile(chunks_of(task));
  });
  const Census own = Census{x.word(), y.word()}.of_warp();
  if (threadIdx.x % kWarp == 0) {
    in_scratch<Census>(window, course.census)[kWatchers * blockIdx.x + watcher] = own;
  }
}
