// Moves one thread's run of consecutive steps between memory and registers.
#pragma once

#include "common.cuh"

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

// Steps `first` to `first + K - 1`. Bit k of `valid` says whether step `first + k` exists.
template <int K>
struct Run {
  i64 first;
  u32 valid;

  DEVICE bool has(int k) const { return valid >> k & 1; }
  DEVICE bool whole() const { return valid == (1u << K) - 1; }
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

// One channel of an array with N values of type T at each step. Vectors run along time if N is 1,
// and otherwise across a step's values. Whether they can be used is decided for each run.
template <class T, int K, int N>
class Stream {
  using Element = typename Bits<sizeof(T)>::Type;
  using Word = typename Bits<sizeof(T)>::Word;
  static constexpr int kWidth = N == 1 ? K : N;
  static constexpr int kPerWord = sizeof(Word) / sizeof(T);
  static constexpr bool kVectors = (kWidth & (kWidth - 1)) == 0 && kWidth >= kPerWord;
  static constexpr int kWords = kVectors ? kWidth / kPerWord : 1;
  static constexpr int kAlignment = alignof(Vector<Word, kWords>);

 public:
  // Loads whose values nothing has waited for yet, so that those of several arrays overlap.
  struct Fetched {
    Word words[K * N];
    bool packed;
  };

  DEVICE Stream(void* address, const Array& array, const Channel& channel)
      : base_(static_cast<T*>(address) + channel.in(array)), array_(array) {}

  DEVICE Fetched fetch(const Run<K>& run) const {
    Fetched raw;
    const T* start = base_ + run.first * array_.step;
    raw.packed = fits(run, start);
    if (raw.packed) {
#pragma unroll
      for (int piece = 0; piece < K * N / kWidth; ++piece) {
        const auto vector = *reinterpret_cast<const Vector<Word, kWords>*>(at(start, piece));
#pragma unroll
        for (int n = 0; n < kWords; ++n) raw.words[piece * kWidth + n] = vector.at[n];
      }
      return raw;
    }
#pragma unroll
    for (int k = 0; k < K; ++k, start += array_.step) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        const auto* p = reinterpret_cast<const Element*>(start + n * array_.level);
        raw.words[k * N + n] = run.has(k) ? *p : 0;
      }
    }
    return raw;
  }

  template <class W>
  DEVICE void decode(const Fetched& raw, W (&values)[K][N]) const {
    const bool flipped = N == 1 && array_.step < 0;
#pragma unroll
    for (int i = 0; i < K * N; ++i) {
      Word word = raw.words[i];
      if (raw.packed) word = flipped ? unpack(raw, K * N - 1 - i) : unpack(raw, i);
      values[i / N][i % N] = convert<W>(bits_as<T>(Element(word)));
    }
  }

  template <class W>
  DEVICE void write(const Run<K>& run, const W (&values)[K][N]) const {
    T* start = base_ + run.first * array_.step;
    if (fits(run, start)) {
      const bool flipped = N == 1 && array_.step < 0;
#pragma unroll
      for (int piece = 0; piece < K * N / kWidth; ++piece) {
        Vector<T, kVectors ? kWidth : 1> vector;
#pragma unroll
        for (int n = 0; n < (kVectors ? kWidth : 1); ++n) {
          const int i = piece * kWidth + n;
          vector.at[n] = convert<T>(flipped ? values[K - 1 - i / N][0] : values[i / N][i % N]);
        }
        *reinterpret_cast<decltype(vector)*>(const_cast<T*>(at(start, piece))) = vector;
      }
      return;
    }
#pragma unroll
    for (int k = 0; k < K; ++k, start += array_.step) {
#pragma unroll
      for (int n = 0; n < N; ++n) {
        if (run.has(k)) store(start + n * array_.level, values[k][n]);
      }
    }
  }

  DEVICE T element(i64 step, int n) const { return base_[step * array_.step + n * array_.level]; }

 private:
  DEVICE const T* at(const T* start, int piece) const {
    if constexpr (N == 1) return array_.step < 0 ? start - (K - 1) : start;
    return start + piece * array_.step;
  }

  DEVICE bool fits(const Run<K>& run, const T* start) const {
    const bool dense = N == 1 ? array_.step == 1 || array_.step == -1
                              : array_.level == 1 && array_.step * sizeof(T) % kAlignment == 0;
    return kVectors && dense && run.whole() && u64(at(start, 0)) % kAlignment == 0;
  }

  static DEVICE Word unpack(const Fetched& raw, int i) {
    const int n = i % kWidth;
    return raw.words[i - n + n / kPerWord] >> 8 * sizeof(T) * (n % kPerWord);
  }

  T* base_;
  const Array& array_;
};
