// What the warps that watch for subnormal values keep of those that they read.
#pragma once

#include "common.cuh"

constexpr int kWatchers = 3;

// What a thread has seen of some values of a 16-bit type. Each field has two doubled magnitudes,
// which need no mask: the lowest bit of the upper one is the sign of the lower.
template <class T>
class Sizes {
  static constexpr u32 kBinade = kSame<T, Half> ? 0x800 : 0x100;
  u32 least_ = ~0u;   // Less two, so that 0 counts as the greatest.
  u32 greatest_ = 0;  // Plus one binade, so that an infinity or a NaN counts as the least.

 public:
  using Words = Vector<u32, 4>;

  DEVICE void see(const Words& words) {
#pragma unroll
    for (int n = 0; n < 4; ++n) {
      const u32 doubled = multiply_add(words.at[n], 2, 0);
      least_ = least_unsigned_pair(least_, add_pairs(doubled, 0xfffefffe));
      greatest_ = greatest_unsigned_pair(greatest_, add_pairs(doubled, 0x10001 * kBinade));
    }
  }

  DEVICE void read(const u8* place) { see(*reinterpret_cast<const Words*>(place)); }

  DEVICE bool has_subnormal() const { return min(least_ >> 16, least_ & 0xffff) < kBinade - 2; }
  DEVICE void forget_subnormals() { least_ = ~0u; }

  // Of the finite ones.
  DEVICE T greatest() const {
    return {u16((max(max(greatest_ >> 16, greatest_ & 0xffff), kBinade) - kBinade) / 2)};
  }
};
