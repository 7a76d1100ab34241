// A census of two half-precision clouds, which bounds what subnormal values cost their products.
//
// Warps take it from the stages, in octets of points. A step is 16 features, which tensor cores sum
// at once.
#pragma once

#include "half_stages.cuh"

// For each cloud, the bits of its greatest size, and in the low half a number of steps. No point
// has subnormal values in more steps of one slice.
struct alignas(8) Census {
  u32 clouds[2];

  static DEVICE Census joined(Census a, Census b) {
    return {greatest_unsigned_pair(a.clouds[0], b.clouds[0]),
            greatest_unsigned_pair(a.clouds[1], b.clouds[1])};
  }

  // The whole warp calls it.
  DEVICE Census of_warp() const {
    auto greatest = [](int word) -> u32 {
      return __reduce_max_sync(kAllLanes, word) & 0xffff0000 |
             __reduce_max_sync(kAllLanes, word & 0xffff);
    };
    return {greatest(clouds[0]), greatest(clouds[1])};
  }

  // Of bfloat16, as in `pair_subnormals.cuh`.
  DEVICE float partner() const {
    auto met = [&](int n) { return clouds[1 - n] & 0xffff ? clouds[n] & 0xffff0000 : 0; };
    return __uint_as_float(max(met(0), met(1)));
  }

  // The most that subnormal float16 factors cost a sum of so many slices. Such a factor counts as
  // 2^-14, and each of the 16 other terms of its step is cut 25 bits below the exponent that its
  // product then has.
  DEVICE float loss(float slices, float features) const {
    auto steps = [&](int n) { return min(slices * (clouds[n] & 0xffff), features / 16 + 1); };
    auto binade = [&](int n) {
      return half_bits_to_float(min(max(clouds[n] >> 16 & 0x7c00, 0x400u), 0x7800u));
    };
    return 0x1p-35f * (steps(0) * binade(1) + steps(1) * binade(0));
  }
};

// Values of at most this size are in doubt. It is negative if none is.
//
// A relative error in the argument is at most kSlopeFactor times as large in the value. A quarter
// of the spacing is at least 2^-13 of the value, and at least 2^-26.
template <class P>
DEVICE float doubtful_size(P profile, float loss) {
  profile.beta = 0;
  const float size = fabs(profile.value(loss * P::kSlopeFactor * 0x1p13f, 0));
  return size > 0x1p-13f ? convert<float>(convert<Half>(size)) : -1;
}

// A warp's part in the census of one cloud.
template <bool IsFloat16, bool Across>
class Tally {
  Sizes<IsFloat16> seen_;
  u32 steps_ = 0, most_ = 0;

  // A lane has two pieces of an octet, which are in the same step.
  static DEVICE u32 place(u32 octet, int piece) {
    const u32 line = threadIdx.x % 8, step = threadIdx.x % kWarp / 8;
    const u32 own = Across ? swizzled(16 * step + line, 0) : swizzled(line, 32 * step);
    const u32 common = Across ? octet / 8 * kSquareBytes + octet % 8 * 16 + piece * 8 * kLineBytes
                              : octet * 8 * kLineBytes + piece * 16;
    return own ^ common;
  }

  DEVICE void end_stage() { steps_ += seen_.has_subnormal(), seen_.forget_subnormals(); }

 public:
  // Of a stage's `count` points, the octets from `first` on, `apart` from each other.
  DEVICE void read(const u8* points, int count, int first, int apart) {
    auto piece = [&](int n) { return points + place(first + n / 2 * apart, n % 2); };
#pragma unroll 1
    for (; 8 * (first + apart) < count; first += 2 * apart) seen_.template read<4>(piece);
    if (8 * first < count) seen_.template read<2>(piece);
    end_stage();
  }

  // The same for at most so many octets, without a loop. The last one may be read repeatedly.
  template <int Octets>
  DEVICE void read(const u8* points, int count, int first, int apart) {
    auto octet = [&](int n) { return min(first + n * apart, (count - 1) / 8); };
    seen_.template read<2 * Octets>([&](int n) { return points + place(octet(n / 2), n % 2); });
    end_stage();
  }

  // So many warps have taken turns at these points. Unless Across, only every eighth lane has them.
  DEVICE void end_tile(int warps) {
#pragma unroll
    for (int apart = Across ? 1 : 8; apart < kWarp; apart *= 2) {
      steps_ += __shfl_xor_sync(kAllLanes, steps_, apart);
    }
    most_ = max(most_, warps * steps_), steps_ = 0;
  }

  DEVICE u32 word() const { return seen_.greatest() | most_; }
};

// A watcher's census of the block's tiles in `pair_halves.cu`, which goes to a place of its own in
// scratch. All tiles with the same points share out their octets, so that each value is read once.
template <class Tile>
DEVICE void take_census(const Window& window, const Problem& problem, const Course& course,
                        int watcher) {
  const int down = (u32(problem.rows) + Tile::kRows - 1) / Tile::kRows;
  const int across = (u32(problem.columns) + Tile::kColumns - 1) / Tile::kColumns;
  Tally<true, Tile::kXAcross> x;
  Tally<true, Tile::kYAcross> y;
  Turn<Tile::kStages> turn;
  Tile::each_task(window, problem, course, [&](const Task& task) {
    // With few octets, the first sharer has those of x and the last those of y.
    constexpr int kSharers = Tile::kSharers;
    const int x_first = u32(task.column) / Tile::kColumns + watcher % kSharers * across;
    const int y_first = u32(task.row) / Tile::kRows + (kSharers - 1 - watcher % kSharers) * down;
    auto look = [&](const auto& stage) {
      x.read(stage.x, task.rows, x_first, kSharers * across);
      y.read(stage.y, task.columns, y_first, kSharers * down);
    };
    visit_stages<Tile>(task, turn, look, watcher);
    x.end_tile(kWatchers / kSharers), y.end_tile(kWatchers / kSharers);
  });
  const Census own = Census{x.word(), y.word()}.of_warp();
  if (threadIdx.x % kWarp == 0) {
    in_scratch<Census>(window, course.census)[kWatchers * blockIdx.x + watcher] = own;
  }
}
