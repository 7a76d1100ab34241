// A census of a tile's half-precision points, which bounds what subnormal values cost their
// products.
//
// Warps take it from the stages, in octets of points. A step is 16 features, which tensor cores sum
// at once.
#pragma once

#include "half_widened.cuh"

// For each cloud, the bits of its greatest size, and in the low half a number of steps. No point
// has subnormal values in more steps.
struct alignas(8) Census {
  u32 clouds[2];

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

  // The most that subnormal float16 factors cost a sum. Such a factor counts as 2^-14, and each of
  // the 16 other terms of its step is cut 25 bits below the exponent that its product then has.
  DEVICE float loss() const {
    auto steps = [&](int n) { return clouds[n] & 0xffff; };
    auto binade = [&](int n) {
      return half_bits_to_float(min(max(clouds[n] >> 16 & 0x7c00, 0x400u), 0x7800u));
    };
    return 0x1p-35f * (steps(0) * binade(1) + steps(1) * binade(0));
  }
};

// A warp's part in the census of one cloud.
template <bool IsFloat16, bool Across>
class Tally {
  Sizes<IsFloat16> seen_;
  u32 steps_ = 0;

  // A lane has two pieces of an octet, which are in the same step.
  static DEVICE u32 place(u32 octet, int piece) {
    const u32 line = threadIdx.x % 8, step = threadIdx.x % kWarp / 8;
    const u32 own = Across ? swizzled(16 * step + line, 0) : swizzled(line, 32 * step);
    const u32 common = Across ? octet / 8 * kSquareBytes + octet % 8 * 16 + piece * 8 * kLineBytes
                              : octet * 8 * kLineBytes + piece * 16;
    return own ^ common;
  }

 public:
  // Of a stage's `count` points, so many octets from `first` on, `apart` from each other. The last
  // one stands in for those beyond it.
  template <int Octets>
  DEVICE void read(const u8* points, int count, int first, int apart) {
    auto octet = [&](int n) { return min(first + n * apart, (count - 1) / 8); };
    seen_.template read<2 * Octets>([&](int n) { return points + place(octet(n / 2), n % 2); });
    steps_ += seen_.has_subnormal();
    seen_.forget_subnormals();
  }

  // The whole warp calls it. Unless Across, only every eighth lane has the same points.
  DEVICE u32 word() const {
    u32 steps = steps_;
#pragma unroll
    for (int apart = Across ? 1 : 8; apart < kWarp; apart *= 2) {
      steps += __shfl_xor_sync(kAllLanes, steps, apart);
    }
    return seen_.greatest() | steps;
  }
};

// Adds the sizes of a stage's float16 terms, for 16 rows and 16 columns from there on.
template <class Tile>
DEVICE void add_sizes(float (&sums)[2][4], const u8* x, const u8* y, int row, int column) {
#pragma unroll
  for (int k = 0; k < kChunk; k += 16) {
    u32 left[4], right[4];
    load_square<Tile::kXAcross>(left, x, row, k), load_square<Tile::kYAcross>(right, y, column, k);
#pragma unroll
    for (int n = 0; n < 4; ++n) left[n] &= 0x7fff7fff, right[n] &= 0x7fff7fff;
    mma_f16(sums[0], left, right[0], right[2]), mma_f16(sums[1], left, right[1], right[3]);
  }
}

// Whether a warp's float16 sums of the 16 rows from `row` on may have lost too much.
//
// Their runs leave room in the bound for a loss of ε·√d/4 times the sum of the terms' sizes. That
// is at least the size of the sum, and at least what the terms in the stages give.
template <class Tile>
DEVICE bool is_in_doubt(const float (&sums)[Tile::kColumns / 2], int row, const Task& task,
                        float loss) {
  constexpr int kCount = Tile::kColumns / 2;
  const float least = loss * 0x1p25f * approx_rsqrt(task.p.features);
  const int stages = min(chunks_of(task), Tile::kStages);
  u64 doubts = 0;
#pragma unroll
  for (int n = 0; n < kCount; ++n) {
    doubts |= u64(fabs(sums[n]) < least & Spot(row, n).is_in(task)) << n;
  }
#pragma unroll 1
  for (int stage = 0; __any_sync(kAllLanes, doubts != 0); ++stage) {
    if (stage == stages) return true;
    const auto& [x, y] = Tile::shared().stages[stage];
#pragma unroll 1
    for (int column = 0; column < Tile::kColumns; column += 16) {
      if (!__any_sync(kAllLanes, doubts >> column / 2 & 0xff)) continue;
      float sizes[2][4] = {};
      add_sizes<Tile>(sizes, x, y, row, column);
#pragma unroll
      for (int n = 0; n < 8; ++n) doubts &= ~(u64(sizes[n / 4][n % 4] >= least) << column / 2 + n);
    }
  }
  return false;
}
