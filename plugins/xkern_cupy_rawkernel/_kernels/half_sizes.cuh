// What the warps that watch for subnormal values keep of those that they read.
#pragma once

#include "common.cuh"

constexpr int kWatchers = 3;

// What a thread has seen of some values of a 16-bit type. Hopper's integer operations on pairs
// would take several times as long.
template <class T>
class Sizes {
  u32 flushed_ = 0, greatest_ = 0;

  static DEVICE u32 greater(u32 a, u32 b) {
    return kSame<T, Half> ? greater_halves(a, b) : greater_bfloats(a, b);
  }

 public:
  // Reads 16 bytes from each of `place(0)` to `place(Count - 1)`, without waiting in between. The
  // whole warp calls it.
  template <int Count, class F>
  DEVICE void read(F place) {
    Vector<u32, 4> found[Count];
#pragma unroll
    for (int n = 0; n < Count; ++n) found[n] = *reinterpret_cast<const Vector<u32, 4>*>(place(n));
#pragma unroll
    for (int n = Count - 1; n >= 0; --n) {
      const auto& [a, b, c, d] = found[n].at;
      auto lost = [](u32 word) { return word ^ flush_halves(word); };
      flushed_ |= lost(a) | lost(b) | lost(c) | lost(d);
      greatest_ = greater(greatest_, greater(greater(a, b), greater(c, d)));
    }
  }

  // A NaN may count as one, and so may a bfloat16 within a factor of 128 of either end of its
  // range.
  DEVICE bool has_subnormal() const { return flushed_; }
  DEVICE void forget_subnormals() { flushed_ = 0; }

  // It is never NaN.
  DEVICE T greatest() const { return {u16(max(greatest_ >> 16 & 0x7fff, greatest_ & 0x7fff))}; }
};
