// Stand-ins for the wrappers in the backend's ptx.cuh.
#pragma once

#include "cuda.h"
#include "tensor_cores.h"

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

template <emulator::Factor Type, class T>
void mma_of(float (&d)[4], const T (&a)[4], T b0, T b1) {
  const T b[2] = {b0, b1};
  emulator::multiply_warp({d, a, b}, Type, __CUDA_ARCH__ >= 900);
}

inline void mma_f16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_of<emulator::kFloat16>(d, a, b0, b1);
}
inline void mma_bf16(float (&d)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  mma_of<emulator::kBFloat16>(d, a, b0, b1);
}
inline void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  mma_of<emulator::kTF32>(d, a, b0, b1);
}
inline void mma_f64(double (&d)[4], const double (&a)[4], double b0, double b1) {
  const double b[2] = {b0, b1};
  emulator::multiply_doubles({d, a, b});
}

// Stand-ins for warpgroups.cuh. A product is done as soon as it is started.
inline void publish_to_warpgroups() {}
inline void warpgroup_begin(float (&)[16][4]) {}
inline void warpgroup_commit() {}
inline void warpgroup_wait(float (&)[16][4]) {}

inline void warpgroup_bf16(float (&d)[16][4], const void* a, const void* b) {
  emulator::multiply_group({d[0], {a, 64}, {b, 64}, emulator::kBFloat16, 0, 128, 16});
}

#include "boxes.h"
