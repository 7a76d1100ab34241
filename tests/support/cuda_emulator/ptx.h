// Stand-ins for the wrappers in the backend's ptx.cuh.
#pragma once

#include "cuda.h"

template <class T>
T* dynamic_shared() {
  return reinterpret_cast<T*>(emulator::place.shared);
}

inline float flush(float x) { return fabsf(x) < 0x1p-126f ? copysignf(0, x) : x; }
inline float approx_exp2(float x) { return flush(exp2f(flush(x))); }
inline float approx_log2(float x) { return log2f(flush(x)); }
inline float approx_rcp(float x) { return flush(1 / flush(x)); }
inline float approx_sqrt(float x) { return sqrtf(flush(x)); }
inline float approx_rsqrt(float x) { return 1 / sqrtf(flush(x)); }

inline float half_bits_to_float(unsigned short h) { return __builtin_bit_cast(_Float16, h); }
inline unsigned short half_bits(float x) { return __builtin_bit_cast(unsigned short, _Float16(x)); }
inline unsigned half_pair(float a, float b) { return half_bits(a) | unsigned(half_bits(b)) << 16; }

inline unsigned bfloat_pair(float a, float b) {
  auto bits = [](float x) {
    const unsigned all = __float_as_uint(x);
    return x != x ? 0x7fff : (all + 0x7fff + (all >> 16 & 1)) >> 16;
  };
  return bits(a) | bits(b) << 16;
}

inline int greater_bfloat(int a, int b) {
  const int x = a & 0x7fff, y = b & 0x7fff, infinity = 0x7f80;
  return (x > infinity ? y : y > infinity ? x : max(x, y)) | (a ^ b) & 0x8000;
}

#define ON_PAIRS(name, T, result)                               \
  inline unsigned name(unsigned x, unsigned y) {                \
    auto f = [](T a, T b) { return (unsigned short)(result); }; \
    return f(x, y) | unsigned(f(x >> 16, y >> 16)) << 16;       \
  }
ON_PAIRS(greatest_unsigned_pair, unsigned short, max(a, b))
ON_PAIRS(multiply_halves, unsigned short, half_bits(half_bits_to_float(a) * half_bits_to_float(b)))
ON_PAIRS(limited_pair, unsigned short, a & 0x8000 | min(a & 0x7fff, b))
ON_PAIRS(greater_bfloats, unsigned short, greater_bfloat(a, b))
ON_PAIRS(flushed_pair, unsigned short, a > 0x7c00 ? 0x7fff : a & 0x7c00 ? a : 0)
#undef ON_PAIRS

inline unsigned normal_sizes(unsigned pair) { return flushed_pair(pair & 0x7fff7fff, 0); }

template <int N>
void load_in_order(unsigned (&r)[N], const void* shared) {
  if (size_t(shared) % sizeof(r)) emulator::fail("a misaligned load");
  memcpy(r, shared, sizeof(r));
}

inline bool is_elected() { return emulator::place.lane == 0; }

inline unsigned leading_pair(float low, float high) {
  return limited_pair(__float_as_uint(low) >> 16 | __float_as_uint(high) & 0xffff0000, 0x7f7f7f7f);
}

inline unsigned multiply_add(unsigned a, unsigned b, unsigned c) { return a * b + c; }

inline int pinned(int x) { return x; }
template <class T>
T* pinned_shared(T* p) {
  return p;
}

inline void add_releasing(unsigned long long* counter, unsigned long long n) { *counter += n; }
inline unsigned long long load_acquiring(const unsigned long long* counter) {
  emulator::pass_turn();
  return *counter;
}

inline void post_word(unsigned long long* word, unsigned long long value) {
  if (*word == value) emulator::fail("a word was not cleared, and could be awaited too early");
  *word = value;
}
inline void await_word(const unsigned long long* word, unsigned long long value) {
  if (*word != value) emulator::fail("a block waits for what no earlier one has posted");
}

inline void await_earlier() {}
inline void admit_later() {}

inline void named_barrier(int id, int threads) { emulator::barrier(id, threads, false); }

template <int Bytes = 16>
void copy_async(void* shared, const void* global, bool valid = true) {
  emulator::start_copy({shared, valid ? global : nullptr, Bytes});
}
inline void copy_commit() { emulator::commit_copies(); }
template <int Pending>
void copy_wait() {
  emulator::finish_copies(Pending);
}

inline void load_matrices(unsigned (&r)[4], const void* shared) {
  if (size_t(shared) % 16) emulator::fail("a misaligned row in load_matrices");
  struct Lane {
    unsigned* r;
    const unsigned* row;
  } own{r, static_cast<const unsigned*>(shared)};
  emulator::collective(~0u, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    for (int n = 0; n < 32; ++n) {
      for (int m = 0; m < 4; ++m) lanes[n]->r[m] = lanes[8 * m + n / 4]->row[n % 4];
    }
  });
}

inline void load_transposed(unsigned (&r)[4], const void* shared) {
  if (size_t(shared) % 16) emulator::fail("a misaligned row in load_transposed");
  struct Lane {
    unsigned* r;
    const unsigned short* row;
  } own{r, static_cast<const unsigned short*>(shared)};
  emulator::collective(~0u, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    for (int n = 0; n < 32; ++n) {
      for (int m = 0; m < 4; ++m) {
        Lane** rows = lanes + 8 * m + n % 4 * 2;
        lanes[n]->r[m] = rows[0]->row[n / 4] | unsigned(rows[1]->row[n / 4]) << 16;
      }
    }
  });
}

// One fused sum of a tensor core, as measured in arXiv:2511.10909 and arXiv:2512.07004. Products
// are exact and not normalised. They and `start` are cut towards zero `bits` places below the
// greatest exponent among them, and their exact sum is cut to float32. A subnormal factor has
// the exponent of the `least` normal one.
inline float fused_sum(float start, const float* a, const float* b, int count, int bits,
                       double least) {
  auto binade = [](float x) { return double(__uint_as_float(__float_as_uint(x) & 0x7f800000)); };
  double terms[17] = {start}, top = start == 0 ? 0 : fmax(binade(start), 0x1p-126), sum = start;
  for (int k = 0; k < count; ++k) {
    sum += terms[k + 1] = double(a[k]) * b[k];
    const double own =
        terms[k + 1] == 0 ? 0 : fmax(binade(a[k]), least) * fmax(binade(b[k]), least);
    top = own > top ? own : top;
  }
  if (top == 0 || !isfinite(sum)) return sum;
  const double unit = top / (1 << bits);
  long long units = 0;
  for (int k = 0; k <= count; ++k) units += (long long)(terms[k] / unit);
  return __double2float_rz(units * unit);
}

// Hopper sums all `count` products of an instruction at once. Older cards take them in two halves,
// and keep one bit less.
inline float truncating_sum(float start, const float* a, const float* b, int count = 16,
                            double least = 0x1p-126) {
  if (__CUDA_ARCH__ >= 900) return fused_sum(start, a, b, count, 25, least);
  const int half = count / 2;
  return fused_sum(fused_sum(start, a, b, half, 24, least), a + half, b + half, half, 24, least);
}

template <bool BFloat>
void mma_16_bits(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Lane {
    float* d;
    const unsigned* a;
    unsigned b[2];
  } own{d, a, {b0, b1}};
  emulator::collective(~0u, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    auto value = [](unsigned pair, int k) {
      const unsigned short bits = pair >> k % 2 * 16;
      return BFloat ? __uint_as_float(unsigned(bits) << 16) : half_bits_to_float(bits);
    };
    float a[16][16], b[8][16];
    for (int k = 0; k < 16; ++k) {
      for (int r = 0; r < 16; ++r) {
        a[r][k] = value(lanes[r % 8 * 4 + k % 8 / 2]->a[r / 8 + k / 8 * 2], k);
      }
      for (int c = 0; c < 8; ++c) b[c][k] = value(lanes[c * 4 + k % 8 / 2]->b[k / 8], k);
    }
    for (int n = 0; n < 128; ++n) {
      float& d = lanes[n / 4]->d[n % 4];
      d = truncating_sum(d, a[n / 16 + n % 4 / 2 * 8], b[n / 4 % 4 * 2 + n % 2], 16,
                         BFloat ? 0x1p-126 : 0x1p-14);
    }
  });
}

inline void mma_f16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_16_bits<false>(d, a, b0, b1);
}
inline void mma_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_16_bits<true>(d, a, b0, b1);
}

inline void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  struct Lane {
    float* d;
    const float* a;
    float b[2];
  } own{d, a, {b0, b1}};
  emulator::collective(~0u, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    auto cut = [](float x) { return __uint_as_float(__float_as_uint(x) & 0xffffe000); };
    float a[16][8], b[8][8];
    for (int k = 0; k < 8; ++k) {
      for (int r = 0; r < 16; ++r) a[r][k] = cut(lanes[r % 8 * 4 + k % 4]->a[r / 8 + k / 4 * 2]);
      for (int c = 0; c < 8; ++c) b[c][k] = cut(lanes[c * 4 + k % 4]->b[k / 4]);
    }
    for (int n = 0; n < 128; ++n) {
      float& d = lanes[n / 4]->d[n % 4];
      d = truncating_sum(d, a[n / 16 + n % 4 / 2 * 8], b[n / 4 % 4 * 2 + n % 2], 8);
    }
  });
}

inline void mma_f64(double (&d)[4], const double (&a)[4], double b0, double b1) {
  struct Lane {
    double* d;
    const double* a;
    double b[2];
  } own{d, a, {b0, b1}};
  emulator::collective(~0u, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    for (int n = 0; n < 128; ++n) {
      const int row = n / 16, half = n % 4 / 2, column = n / 4 % 4 * 2 + n % 2;
      double& d = lanes[n / 4]->d[n % 4];
      for (int k = 0; k < 8; ++k) {
        d = fma(lanes[row * 4 + k % 4]->a[half + k / 4 * 2], lanes[column * 4 + k % 4]->b[k / 4],
                d);
      }
    }
  });
}

// Stand-ins for warpgroups.cuh. A product is done as soon as it is started.
inline void publish_to_warpgroups() {}
inline void warpgroup_begin(float (&)[16][4]) {}
inline void warpgroup_commit() {}
inline void warpgroup_wait(float (&)[16][4]) {}

inline void warpgroup_bf16(float (&d)[16][4], const void* a, const void* b) {
  const unsigned char* shared = emulator::place.shared;
  auto read = [=](float (&x)[16], const void* start, int row) {
    for (int k = 0; k < 16; ++k) {
      const size_t at = static_cast<const unsigned char*>(start) - shared + row * 64 + k * 2;
      const auto* bits = reinterpret_cast<const unsigned short*>(shared + (at ^ (at >> 3 & 0x30)));
      x[k] = __uint_as_float(unsigned(*bits) << 16);
    }
  };
  const int lane = emulator::place.lane, row = emulator::place.warp % 4 * 16 + lane / 4;
  float x[2][16], y[16];
  for (int half = 0; half < 2; ++half) read(x[half], a, row + 8 * half);
  for (int n = 0; n < 32; ++n) {
    read(y, b, n / 2 * 8 + lane % 4 * 2 + n % 2);
    for (int half = 0; half < 2; ++half) {
      float& sum = d[n / 2][2 * half + n % 2];
      sum = truncating_sum(sum, x[half], y);
    }
  }
}

#include "boxes.h"
