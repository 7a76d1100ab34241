// Moves one thread's run of consecutive steps between memory and registers.
#pragma once

#include "common.cuh"

// Asks for a sector of global memory to be brought into the L2 cache.
DEVICE void prefetch_sector(const void* p) {
#ifndef XKERN_EMULATED
  asm volatile("prefetch.global.L2 [%0];" ::"l"(p));
#endif
}

// What is known of all streams. `kRising` and `kFalling` have steps of 1 and of -1, and their runs
// are aligned, and whole or empty. With `kCrossed` some streams lie along time and others along the
// channels, so the runs of the first may not be aligned.
enum Walk { kStrided, kRising, kFalling, kCrossed };

template <Walk How>
constexpr bool kAligned = How == kRising || How == kFalling;

// The fields of `ScanArray`, in elements.
struct Array {
  i64 present, dtype, offset, outer, middle, inner, step, level;
};

struct Channel {
  i64 outer, middle, inner;

  DEVICE i64 in(const Array& array) const {
    return array.offset + outer * array.outer + middle * array.middle + inner * array.inner;
  }
};

// Steps `first` to `first + K - 1` of a sequence of `steps`.
template <int K>
struct Run {
  static constexpr u32 kAll = (1u << K) - 1;
  static constexpr int kMargin = 8;

  u32 valid = kAll;   // Bit k says whether step `first + k` exists.
  bool ends = false;  // Whether the sequence's last step is among them.
  bool inner;         // Whether `kMargin` more steps exist on either side.

  DEVICE Run(i64 first, i64 steps, bool aligned)
      : inner(first >= kMargin && steps - first >= K + kMargin) {
    if (aligned) {
      valid = first < steps ? kAll : 0, ends = first + K == steps;
      return;
    }
    if (first >= 0 && steps - first > K) return;
    valid = steps <= first ? 0 : kAll >> (K - min(steps - first, i64(K)));
    if (first < 0) valid &= kAll << -first;
    ends = valid && steps - first <= K;
  }

  DEVICE bool has(int k) const { return valid >> k & 1; }
  DEVICE bool whole() const { return valid == kAll; }

  // Puts `padding` at the steps that do not exist.
  template <class W>
  DEVICE void pad(W (&values)[K], W padding) const {
#pragma unroll
    for (int k = 0; k < K; ++k) values[k] = has(k) ? values[k] : padding;
  }
};

template <int Bytes>
struct Bits {
  using Type = u32;
  using Word = u32;
};
template <>
struct Bits<1> {
  using Type = u8;
  using Word = u32;
};
template <>
struct Bits<2> {
  using Type = u16;
  using Word = u32;
};
template <>
struct Bits<8> {
  using Type = u64;
  using Word = u64;
};

template <class To, class From>
DEVICE To bits_as(From x) {
  To y;
  memcpy(&y, &x, sizeof(y));
  return y;
}

// One channel of an array with N values of type T at each step, at the start of a run. Vectors lie
// along time if N is 1, and otherwise across a step's values.
template <class T, int K, int N, Walk How>
class Stream {
  using Element = typename Bits<sizeof(T)>::Type;
  using Word = typename Bits<sizeof(T)>::Word;
  static constexpr int kWidth = N == 1 ? K : N;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  static constexpr bool kVectors = (kWidth & (kWidth - 1)) == 0 && kWidth >= kPerWord;
  static constexpr int kWords = kVectors ? kWidth / kPerWord : 1;
  static constexpr int kAlignment = alignof(Vector<Word, kWords>);
  // Whether a run that is not aligned is cut out of the aligned vectors around it.
  static constexpr bool kShifts =
      How == kCrossed && N == 1 && kVectors && kAlignment == 16 && sizeof(T) > 1;
  static constexpr int kSpare = kShifts ? 16 / sizeof(Word) : 0;
  static_assert(!kAligned<How> || (N == 1 && kVectors));

 public:
  // Loads whose values nothing has waited for yet, so that those of several arrays overlap.
  struct Fetched {
    Word words[K * N + kSpare];
    bool packed;
  };

  // Runs are a multiple of K apart, so either all are aligned or none is.
  DEVICE Stream(void* address, const Array& array, const Channel& channel, i64 first)
      : start_(static_cast<T*>(address) + channel.in(array) + first * step_of(array)),
        array_(array) {
    const bool dense = N == 1 ? step() == 1 || step() == -1
                              : array.level == 1 && array.step * sizeof(T) % kAlignment == 0;
    vectors_ = kAligned<How> || (kVectors && dense && u64(piece_at(0)) % kAlignment == 0);
  }

  DEVICE void skip(int steps) { start_ += steps * step(); }

  // Prefetches the run that is `steps` ahead, which must be one aligned vector.
  DEVICE void prefetch(int steps) const { prefetch_sector(start_ + steps * step()); }

  // Gives zeros for steps that do not exist, and for all unless `wanted`.
  DEVICE Fetched fetch(const Run<K>& run, bool wanted = true) const {
    Fetched raw;
    raw.packed = wanted && run.whole() && vectors_;
    if constexpr (kShifts) raw.packed |= wanted && run.inner && (step() == 1 || step() == -1);
    if (raw.packed) {
#pragma unroll
      for (int piece = 0; piece < K * N / kWidth; ++piece) {
        const u8* from = reinterpret_cast<const u8*>(piece_at(piece)) - excess();
        const auto vector = *reinterpret_cast<const Vector<Word, kWords>*>(from);
#pragma unroll
        for (int n = 0; n < kWords; ++n) raw.words[piece * kWidth + n] = vector.at[n];
        if constexpr (kShifts) {
          Vector<Word, kSpare> spare = {};
          if (excess()) spare = *reinterpret_cast<const decltype(spare)*>(from + sizeof(vector));
#pragma unroll
          for (int n = 0; n < kSpare; ++n) raw.words[kWords + n] = spare.at[n];
        }
      }
    } else if constexpr (kAligned<How>) {
      raw = {{}, true};
    } else if (N == 1 && wanted && run.whole()) {
      each_element([&](int k, int, T* p) { raw.words[k] = *reinterpret_cast<Element*>(p); });
    } else {
      each_element([&](int k, int n, T* p) {
        raw.words[k * N + n] = wanted && run.has(k) ? *reinterpret_cast<Element*>(p) : 0;
      });
    }
    return raw;
  }

  template <class W>
  DEVICE void decode(Fetched raw, W (&values)[K][N]) const {
    if constexpr (kShifts) {
      if (raw.packed) drop_excess(raw);
    }
    const bool flipped = N == 1 && step() < 0;
#pragma unroll
    for (int i = 0; i < K * N; ++i) {
      Word word = raw.words[i];
      if (raw.packed) word = flipped ? unpack(raw, K * N - 1 - i) : unpack(raw, i);
      values[i / N][i % N] = convert<W>(bits_as<T>(Element(word)));
    }
  }

  template <class W>
  DEVICE void write(const Run<K>& run, const W (&values)[K][N]) const {
    if (run.whole() && vectors_) {
      const bool flipped = N == 1 && step() < 0;
#pragma unroll
      for (int piece = 0; piece < K * N / kWidth; ++piece) {
        Vector<T, kVectors ? kWidth : 1> vector;
#pragma unroll
        for (int n = 0; n < (kVectors ? kWidth : 1); ++n) {
          const int i = piece * kWidth + n;
          vector.at[n] = convert<T>(flipped ? values[K - 1 - i / N][0] : values[i / N][i % N]);
        }
        *reinterpret_cast<decltype(vector)*>(piece_at(piece)) = vector;
      }
    } else if constexpr (kAligned<How>) {
      return;
    } else if (N == 1 && run.whole()) {
      each_element([&](int k, int, T* p) { store(p, values[k][0]); });
    } else {
      each_element([&](int k, int n, T* p) {
        if (run.has(k)) store(p, values[k][n]);
      });
    }
  }

  // Value n of the first step after the run.
  DEVICE T beyond(int n) const { return start_[K * step() + n * array_.level]; }

 private:
  static DEVICE i64 step_of(const Array& array) {
    return How == kRising ? 1 : How == kFalling ? -1 : array.step;
  }
  DEVICE i64 step() const { return step_of(array_); }

  // The bytes by which vectors start before the run.
  DEVICE int excess() const { return kShifts ? u64(piece_at(0)) % 16 : 0; }

  DEVICE void drop_excess(Fetched& raw) const {
    auto& words = raw.words;
#pragma unroll
    for (int by = kSpare / 2; by > 0; --by) {
      const bool moves = excess() & by * sizeof(Word);
#pragma unroll
      for (int n = 0; n < kWords + kSpare / 2; ++n) {
        const Word kept = words[n], moved = words[n + by];
        words[n] = moves ? moved : kept;
      }
    }
    if constexpr (sizeof(T) == 2) {
#pragma unroll
      for (int n = 0; n < kWords; ++n) {
        words[n] = (u64(words[n + 1]) << 32 | words[n]) >> 8 * (excess() & 2);
      }
    }
  }

  DEVICE T* piece_at(int piece) const {
    if constexpr (N == 1) return step() < 0 ? start_ - (K - 1) : start_;
    return start_ + piece * step();
  }

  template <class Visit>
  DEVICE void each_element(Visit visit) const {
    T* at = start_;
#pragma unroll
    for (int k = 0; k < K; ++k, at += step()) {
#pragma unroll
      for (int n = 0; n < N; ++n) visit(k, n, at + n * array_.level);
    }
  }

  static DEVICE Word unpack(const Fetched& raw, int i) {
    const int n = i % kWidth;
    return raw.words[i - n + n / kPerWord] >> 8 * sizeof(T) * (n % kPerWord);
  }

  T* start_;
  const Array& array_;
  bool vectors_;
};
