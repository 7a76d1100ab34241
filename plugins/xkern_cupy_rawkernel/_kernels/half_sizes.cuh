// What the warps that watch for subnormal values keep of those that they read.
#pragma once

#include "common.cuh"

constexpr int kWatchers = 3;

// What a thread has seen of some float16 values, or else bfloat16 ones.
template <bool IsFloat16>
class Sizes {
  u32 flushed_ = 0, greatest_ = 0;

  static DEVICE u32 greater(u32 a, u32 b) {
    return IsFloat16 ? greater_halves(a, b) : greater_bfloats(a, b);
  }

 public:
  // Reads 16 bytes from each of `place(0)` to `place(Count - 1)`, without waiting in between.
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

  // Its bits, in the high half. It is never NaN.
  DEVICE u32 greatest() const { return max(greatest_ & 0x7fff0000, greatest_ << 16 & 0x7fff0000); }
};
