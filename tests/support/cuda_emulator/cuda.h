// The part of CUDA C++ that the kernels use, in plain C++.
#pragma once

#include <math.h>
#include <string.h>

#include <utility>

#include "scheduler.h"

#define XKERN_EMULATED
#define __global__
#define __device__
#define __grid_constant__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
#define __align__(n) __attribute__((aligned(n)))
#define __shared__ static thread_local
#define threadIdx (emulator::place.thread)
#define blockIdx (emulator::place.block)
#define blockDim (emulator::place.block_size)
#define gridDim (emulator::place.grid_size)

struct alignas(16) float4 {
  float x, y, z, w;
};
inline float4 make_float4(float x, float y, float z, float w) { return {x, y, z, w}; }

// ---- arithmetic ----

#define ORDER(T)                                   \
  inline T min(T a, T b) { return b < a ? b : a; } \
  inline T max(T a, T b) { return b > a ? b : a; }
ORDER(int)
ORDER(unsigned)
ORDER(long long)
ORDER(unsigned long long)
#undef ORDER
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }
inline double min(double a, double b) { return fmin(a, b); }
inline double max(double a, double b) { return fmax(a, b); }

#define CAST(name, To, From) \
  inline To name(From x) { return __builtin_bit_cast(To, x); }
CAST(__int_as_float, float, int)
CAST(__uint_as_float, float, unsigned)
CAST(__float_as_int, int, float)
CAST(__float_as_uint, unsigned, float)
CAST(__longlong_as_double, double, long long)
CAST(__double_as_longlong, long long, double)
#undef CAST
inline int __double2hiint(double x) { return int(__double_as_longlong(x) >> 32); }
inline int __double2loint(double x) { return int(__double_as_longlong(x)); }
inline double __hiloint2double(int hi, int lo) {
  return __longlong_as_double((unsigned long long)(unsigned)hi << 32 | unsigned(lo));
}
inline float __double2float_rz(double x) {
  const float y = float(x);
  return fabs(double(y)) > fabs(x) ? nextafterf(y, 0) : y;
}
inline float __fmul_rn(float a, float b) { return a * b; }
inline double __dmul_rn(double a, double b) { return a * b; }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __dp2a_lo(unsigned pair, unsigned bytes, unsigned sum) {
  return sum + (pair & 0xffff) * (bytes & 0xff) + (pair >> 16) * (bytes >> 8 & 0xff);
}

// ---- memory ----

// It serves shared memory only, as the threads of a block take turns.
inline int atomicMax(int* p, int x) { return std::exchange(*p, max(*p, x)); }

template <class T>
T __ldcg(const T* p) {
  return *p;
}
template <class T>
void __stcg(T* p, T x) {
  *p = x;
}

// ---- barriers and warp operations ----

inline void __syncthreads() { emulator::barrier(0, 0, false); }
inline int __syncthreads_count(int vote) { return emulator::barrier(0, 0, vote); }
inline int __syncthreads_or(int vote) { return emulator::barrier(0, 0, vote) != 0; }
inline int __syncthreads_and(int vote) { return emulator::barrier(0, 0, !vote) == 0; }
inline void __syncwarp(unsigned mask = ~0u) {
  emulator::collective(mask, &mask, [](void**) {});
}

template <class T>
T shuffle_from(unsigned mask, T value, int source) {
  static_assert(__is_enum(T) || !__is_class(T), "only scalars can be shuffled");
  struct Lane {
    T value, result;
    int source;
  } own{value, value, source};
  emulator::collective(mask, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    for (int n = 0; n < 32; ++n) {
      if (!lanes[n]) continue;
      const Lane* from = lanes[lanes[n]->source];
      from ? memcpy(&lanes[n]->result, &from->value, sizeof(T))
           : memset(&lanes[n]->result, 0xff, sizeof(T));
    }
  });
  return own.result;
}
template <class T>
T __shfl_sync(unsigned mask, T x, int source, int width = 32) {
  return shuffle_from(mask, x, (emulator::place.lane & -width) | (source & (width - 1)));
}
template <class T>
T __shfl_xor_sync(unsigned mask, T x, int step, int width = 32) {
  const int lane = emulator::place.lane;
  return shuffle_from(mask, x, (lane ^ step) / width > lane / width ? lane : lane ^ step);
}
template <class T>
T __shfl_up_sync(unsigned mask, T x, int step, int width = 32) {
  const int lane = emulator::place.lane;
  return shuffle_from(mask, x, lane % width >= step ? lane - step : lane);
}

inline unsigned __ballot_sync(unsigned mask, int vote) {
  unsigned own = vote != 0;
  emulator::collective(mask, &own, [](void** payloads) {
    unsigned **lanes = reinterpret_cast<unsigned**>(payloads), votes = 0;
    for (int n = 0; n < 32; ++n) votes |= lanes[n] ? *lanes[n] << n : 0;
    for (int n = 0; n < 32; ++n) {
      if (lanes[n]) *lanes[n] = votes;
    }
  });
  return own;
}
inline int __reduce_max_sync(unsigned mask, int x) {
  for (int step = 1; step < 32; step *= 2) x = max(x, __shfl_xor_sync(mask, x, step));
  return x;
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }

// ---- entry ----

template <class T>
T argument(const void* bytes) {
  T value;
  memcpy(static_cast<void*>(&value), bytes, sizeof(T));
  return value;
}

template <class... Parameters, size_t... N>
void enter(void (*kernel)(Parameters...), void** arguments, std::index_sequence<N...>) {
  kernel(argument<Parameters>(arguments[N])...);
}

template <class... Parameters>
void enter(void (*kernel)(Parameters...), void** arguments) {
  enter(kernel, arguments, std::index_sequence_for<Parameters...>());
}

// The size of parameter n, or 0 past the last.
template <class... Parameters>
int parameter_size(void (*)(Parameters...), int n) {
  const int sizes[] = {int(sizeof(Parameters))..., 0};
  return sizes[n];
}
