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

// Steps `first` to `first + K - 1` of a sequence of `steps`.
template <int K>
struct Run {
  static constexpr u32 kAll = (1u << K) - 1;

  u32 valid = kAll;   // Bit k says whether step `first + k` exists.
  bool ends = false;  // Whether the sequence's last step is among them.

  DEVICE Run(i64 first, i64 steps) {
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

  // Runs are a multiple of K apart, so either all are aligned or none is.
  DEVICE Stream(void* address, const Array& array, const Channel& channel, i64 first)
      : start_(static_cast<T*>(address) + channel.in(array) + first * array.step), array_(array) {
    const bool dense = N == 1 ? array.step == 1 || array.step == -1
                              : array.level == 1 && array.step * sizeof(T) % kAlignment == 0;
    vectors_ = kVectors && dense && u64(piece_at(0)) % kAlignment == 0;
  }

  DEVICE void skip(int steps) { start_ += steps * array_.step; }

  // Gives zeros for steps that do not exist, and for all unless `wanted`.
  DEVICE Fetched fetch(const Run<K>& run, bool wanted = true) const {
    Fetched raw;
    raw.packed = wanted && run.whole() && vectors_;
    if (raw.packed) {
#pragma unroll
      for (int piece = 0; piece < K * N / kWidth; ++piece) {
        const auto vector = *reinterpret_cast<const Vector<Word, kWords>*>(piece_at(piece));
#pragma unroll
        for (int n = 0; n < kWords; ++n) raw.words[piece * kWidth + n] = vector.at[n];
      }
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
    if (run.whole() && vectors_) {
      const bool flipped = N == 1 && array_.step < 0;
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
    } else if (N == 1 && run.whole()) {
      each_element([&](int k, int, T* p) { store(p, values[k][0]); });
    } else {
      each_element([&](int k, int n, T* p) {
        if (run.has(k)) store(p, values[k][n]);
      });
    }
  }

  // Value n of the first step after the run.
  DEVICE T beyond(int n) const { return start_[K * array_.step + n * array_.level]; }

 private:
  DEVICE T* piece_at(int piece) const {
    if constexpr (N == 1) return array_.step < 0 ? start_ - (K - 1) : start_;
    return start_ + piece * array_.step;
  }

  template <class Visit>
  DEVICE void each_element(Visit visit) const {
    T* step = start_;
#pragma unroll
    for (int k = 0; k < K; ++k, step += array_.step) {
#pragma unroll
      for (int n = 0; n < N; ++n) visit(k, n, step + n * array_.level);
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
