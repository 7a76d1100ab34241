// Loads and stores of every real dtype, warp reductions and exponentials. Needs no CUDA headers.
#pragma once

#include "ptx.cuh"

constexpr int kWarp = 32;
constexpr u32 kAllLanes = 0xffffffffu;
constexpr double kLog2E = 1.4426950408889634;
constexpr double kLn2 = 0.6931471805599453;

template <class A, class B>
constexpr bool kSame = false;
template <class A>
constexpr bool kSame<A, A> = true;

template <class T>
DEVICE T infinity() {
  return T(__int_as_float(0x7f800000));
}

template <class T>
DEVICE T not_a_number() {
  return T(__int_as_float(0x7fc00000));
}

template <class T>
DEVICE bool is_finite(T x) {
  return fabs(x) < infinity<T>();
}

// ---- dtypes ----

struct Half {
  u16 bits;
};
struct BFloat16 {
  u16 bits;
};
struct Bool {
  u8 byte;
};

// Rounds towards zero and sets the last bit if that lost anything, so that a second rounding to
// a narrower type gives what a single one would.
DEVICE float round_to_odd(double x) {
  const float y = __double2float_rz(x);
  return double(y) == x ? y : __uint_as_float(__float_as_uint(y) | 1);
}

// Converts between any two dtypes, with one rounding to nearest.
template <class To, class From>
DEVICE To convert(From x) {
  if constexpr (kSame<To, From>) {
    return x;
  } else if constexpr (kSame<From, Half>) {
    return convert<To>(half_bits_to_float(x.bits));
  } else if constexpr (kSame<From, BFloat16>) {
    return convert<To>(__uint_as_float(u32(x.bits) << 16));
  } else if constexpr (kSame<From, Bool>) {
    return convert<To>(x.byte ? 1.0f : 0.0f);
  } else if constexpr (kSame<To, Bool>) {
    return Bool{u8(x != From(0))};
  } else if constexpr ((kSame<To, Half> || kSame<To, BFloat16>) && !kSame<From, float>) {
    return convert<To>(round_to_odd(double(x)));
  } else if constexpr (kSame<To, Half>) {
    return Half{half_bits(x)};
  } else if constexpr (kSame<To, BFloat16>) {
    const u32 bits = __float_as_uint(x);
    return BFloat16{u16(x != x ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
  } else {
    return To(x);
  }
}

// N neighbouring elements, moved by the widest instructions. Its address must be aligned.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

template <class W, class T>
DEVICE W load(const T* p) {
  return convert<W>(*p);
}

template <class T, class W>
DEVICE void store(T* p, W x) {
  *p = convert<T>(x);
}

template <class W, int N, class T>
DEVICE void load_vector(W (&x)[N], const T* p) {
  const Vector<T, N> v = *reinterpret_cast<const Vector<T, N>*>(p);
#pragma unroll
  for (int n = 0; n < N; ++n) x[n] = convert<W>(v.at[n]);
}

template <class T, class W, int N>
DEVICE void store_vector(T* p, const W (&x)[N]) {
  Vector<T, N> v;
#pragma unroll
  for (int n = 0; n < N; ++n) v.at[n] = convert<T>(x[n]);
  *reinterpret_cast<Vector<T, N>*>(p) = v;
}

// A dtype known only at run time: outside inner loops it saves a compilation per dtype.
enum DType : i64 { kF32, kF64, kF16, kBF16, kBool, kI8, kI16, kI32, kI64, kU8, kU16, kU32, kU64 };

template <class W>
__device__ __noinline__ W load_uncommon(const void* p, DType dtype, i64 index) {
  switch (dtype) {
#define XKERN_CASE(code, T) \
  case code:                \
    return load<W>(static_cast<const T*>(p) + index);
    XKERN_CASE(kF32, float)
    XKERN_CASE(kF64, double)
    XKERN_CASE(kF16, Half)
    XKERN_CASE(kBF16, BFloat16)
    XKERN_CASE(kBool, Bool)
    XKERN_CASE(kI8, i8)
    XKERN_CASE(kI16, i16)
    XKERN_CASE(kI32, i32)
    XKERN_CASE(kI64, i64)
    XKERN_CASE(kU8, u8)
    XKERN_CASE(kU16, u16)
    XKERN_CASE(kU32, u32)
#undef XKERN_CASE
    default:
      return load<W>(static_cast<const u64*>(p) + index);
  }
}

template <class W>
DEVICE W load_any(const void* p, DType dtype, i64 index) {
  if (dtype == (kSame<W, float> ? kF32 : kF64)) return static_cast<const W*>(p)[index];
  return load_uncommon<W>(p, dtype, index);
}

// Stores to one of the four floating dtypes.
template <class W>
DEVICE void store_any(void* p, DType dtype, i64 index, W x) {
  if (dtype == kF32) {
    store(static_cast<float*>(p) + index, x);
  } else if (dtype == kF64) {
    store(static_cast<double*>(p) + index, x);
  } else if (dtype == kF16) {
    store(static_cast<Half*>(p) + index, x);
  } else {
    store(static_cast<BFloat16*>(p) + index, x);
  }
}

// ---- reductions ----

// Combines each aligned group of `Lanes` lanes in a fixed order. All 32 lanes must call it, and
// with a commutative `op` all lanes of a group get the same bits.
template <int Lanes = kWarp, class T, class Op>
DEVICE T warp_reduce(T x, Op op) {
#pragma unroll
  for (int step = Lanes / 2; step > 0; step /= 2) x = op(x, __shfl_xor_sync(kAllLanes, x, step));
  return x;
}

template <int Lanes = kWarp, class T>
DEVICE T warp_sum(T x) {
  return warp_reduce<Lanes>(x, [](T a, T b) { return a + b; });
}

// Adds `rest` to `total`, and leaves in it what the rounding lost. The next terms go on top of
// that.
template <class T>
DEVICE void carry(T& total, T& rest) {
  const T sum = total + rest;
  rest = is_finite(sum) ? (total - sum) + rest : 0, total = sum;
}

// Ignores NaN, as fmax does.
template <int Lanes = kWarp, class T>
DEVICE T warp_max(T x) {
  return warp_reduce<Lanes>(x, [](T a, T b) { return max(a, b); });
}

// Combines the whole block, which is whole warps along x, and gives every thread the result.
// `partial` is shared memory for one T per warp.
template <class T, class Op>
DEVICE T block_reduce(T x, Op op, T* partial) {
  x = warp_reduce(x, op);
  __syncthreads();  // An earlier call has finished reading `partial`.
  if (threadIdx.x % kWarp == 0) partial[threadIdx.x / kWarp] = x;
  __syncthreads();  // Every warp has written.
  x = partial[0];
  for (int warp = 1; warp < blockDim.x / kWarp; ++warp) x = op(x, partial[warp]);
  return x;
}

// ---- exponentials ----

// 2^x within 2 ulp. In float32, a result below the smallest normal number is 0.
DEVICE float fast_exp2(float x) { return approx_exp2(x); }
DEVICE double fast_exp2(double x) { return exp2(x); }

// e^x with a relative error of at most (2 + |x|) epsilon. Underflows as fast_exp2 does.
DEVICE float fast_exp(float x) { return approx_exp2(x * float(kLog2E)); }
DEVICE double fast_exp(double x) { return exp(x); }
