// Thin wrappers around inline PTX. Off the GPU, the tests' emulator supplies the same functions.
#pragma once

using i8 = signed char;
using i16 = short;
using i32 = int;
using i64 = long long;
using u8 = unsigned char;
using u16 = unsigned short;
using u32 = unsigned int;
using u64 = unsigned long long;

#define DEVICE __device__ __forceinline__

#ifndef XKERN_EMULATED

// The block's dynamic shared memory, aligned to 1024 bytes if it has no static shared memory.
template <class T>
DEVICE T* dynamic_shared() {
  extern __shared__ __align__(1024) u8 dynamic_shared_bytes[];
  return reinterpret_cast<T*>(dynamic_shared_bytes);
}

DEVICE u32 shared_address(const void* p) { return u32(__cvta_generic_to_shared(p)); }

// One instruction each, within 2 ulp (log2: 2^-22 absolutely, near 1). Subnormals count as 0.
#define XKERN_APPROXIMATE(name, instruction)                       \
  DEVICE float name(float x) {                                     \
    float y;                                                       \
    asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x)); \
    return y;                                                      \
  }
XKERN_APPROXIMATE(approx_exp2, "ex2")
XKERN_APPROXIMATE(approx_log2, "lg2")
XKERN_APPROXIMATE(approx_rcp, "rcp")
XKERN_APPROXIMATE(approx_sqrt, "sqrt")
XKERN_APPROXIMATE(approx_rsqrt, "rsqrt")
#undef XKERN_APPROXIMATE

DEVICE float half_bits_to_float(u16 h) {
  float y;
  asm("cvt.f32.f16 %0, %1;" : "=f"(y) : "h"(h));
  return y;
}

DEVICE u16 half_bits(float x) {
  u16 h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(x));
  return h;
}

// Two float16 values in one register, the first in its low half.
DEVICE u32 half_pair(float first, float second) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
#else
  return half_bits(first) | u32(half_bits(second)) << 16;
#endif
}

#if __CUDA_ARCH__ >= 800
// Likewise for bfloat16.
DEVICE u32 bfloat_pair(float first, float second) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
  return pair;
}
#endif

#if __CUDA_ARCH__ >= 900
// Each works on both 16-bit halves.
#define XKERN_ON_PAIRS(name, instruction)                           \
  DEVICE u32 name(u32 a, u32 b) {                                   \
    u32 c;                                                          \
    asm(instruction "16x2 %0, %1, %2;" : "=r"(c) : "r"(a), "r"(b)); \
    return c;                                                       \
  }
XKERN_ON_PAIRS(greatest_unsigned_pair, "max.u")
XKERN_ON_PAIRS(multiply_halves, "mul.rn.f")
// The greater size, with either sign. A NaN is passed over.
XKERN_ON_PAIRS(greater_bfloats, "max.xorsign.abs.bf")
#undef XKERN_ON_PAIRS

// The sizes of two float16 values, with 0 in place of a subnormal one.
DEVICE u32 normal_sizes(u32 pair) {
  asm("abs.f16x2 %0, %0;\nmul.rn.ftz.f16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x3c003c00));
  return pair;
}

// It is true in one lane, and the compiler knows that. The whole warp calls it.
DEVICE bool is_elected() {
  u32 elected;
  asm volatile("{\n.reg .pred p;\nelect.sync _|p, 0xffffffff;\nselp.u32 %0, 1, 0, p;\n}"
               : "=r"(elected));
  return elected;
}

// The leading 16 bits of both, with the greatest finite size in place of an infinity or a NaN.
DEVICE u32 leading_pair(float low, float high) {
  u32 pair = __byte_perm(__float_as_uint(low), __float_as_uint(high), 0x7632);
  asm("min.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(0x7f7f7f7f));
  return pair;
}
#endif

// a * b + c, which the compiler cannot rearrange into more instructions.
DEVICE u32 multiply_add(u32 a, u32 b, u32 c) {
  u32 d;
  asm("mad.lo.u32 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
  return d;
}

// Keeps a value in a register, where the compiler would compute it anew in every pass of a loop.
// The whole warp calls it.
DEVICE int pinned(int x) { return __shfl_sync(0xffffffffu, x, threadIdx.x % 32); }

template <class T>
DEVICE T* pinned_shared(T* p) {
  return static_cast<T*>(__cvta_shared_to_generic(u32(pinned(shared_address(p)))));
}

// Waits until the stream's earlier kernels have ended. A kernel that is bound as `early` may have
// started before that, and must call this before it touches global memory.
DEVICE void await_earlier() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once all blocks have called it, the next kernel's may start and run up to `await_earlier`.
DEVICE void admit_later() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Sets a word of global memory, after this thread's earlier writes and those it has seen.
DEVICE void post_word(u64* word, u64 value) {
  asm volatile("st.release.gpu.global.u64 [%0], %1;" ::"l"(word), "l"(value) : "memory");
}

// Waits until a block with a lower number has posted that value.
DEVICE void await_word(const u64* word, u64 value) {
  for (u64 found = ~value; found != value;) {
    asm volatile("ld.acquire.gpu.global.u64 %0, [%1];" : "=l"(found) : "l"(word) : "memory");
  }
}

// A barrier, numbered 1 to 15, among `threads` threads in whole warps.
DEVICE void named_barrier(int id, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "r"(threads) : "memory");
}

// Starts copying 4, 8 or 16 aligned bytes to shared memory, or zeros unless `valid`.
template <int Bytes = 16>
DEVICE void copy_async(void* shared, const void* global, bool valid = true) {
#if __CUDA_ARCH__ >= 800
  const u32 to = shared_address(shared), size = valid ? Bytes : 0;
  if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(to), "l"(global), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(to), "l"(global), "n"(Bytes),
                 "r"(size)
                 : "memory");
  }
#else
  struct alignas(Bytes) Chunk {
    u32 words[Bytes / 4];
  };
  *static_cast<Chunk*>(shared) = valid ? *static_cast<const Chunk*>(global) : Chunk{};
#endif
}

// Closes a group of this thread's copies.
DEVICE void copy_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits until at most `Pending` of this thread's groups are unfinished.
template <int Pending>
DEVICE void copy_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
#endif
}

// Loads four 8 x 8 matrices of 16-bit values. Lane l points at row l % 8 of matrix l / 8, and
// gets from each matrix the columns 2 (l % 4) and 2 (l % 4) + 1 of row l / 4.
DEVICE void load_matrices(u32 (&r)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(shared))
               : "memory");
}

// As load_matrices, with each matrix transposed.
DEVICE void load_transposed(u32 (&r)[4], const void* shared) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(r[0]), "=r"(r[1]), "=r"(r[2]), "=r"(r[3])
               : "r"(shared_address(shared))
               : "memory");
}

// d (16 x 8) += a (16 x 16) b (16 x 8), in the fragments of mma.m16n8k16. The sum truncates.
DEVICE void mma_f16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
#if __CUDA_ARCH__ >= 800
  asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
#else
#pragma unroll
  for (int h = 0; h < 2; ++h) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
        "{%0, %1, %2, %3};"
        : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
        : "r"(a[2 * h]), "r"(a[2 * h + 1]), "r"(h ? b1 : b0));
  }
#endif
}

// d (16 x 8) += a (16 x 8) b (8 x 8), of which only the leading 11 bits count. The fragments are
// those of mma_f64, and the sum truncates. It needs compute capability 8.0.
DEVICE void mma_tf32(float (&d)[4], const float (&a)[4], float b0, float b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])), "r"(__float_as_uint(a[2])),
        "r"(__float_as_uint(a[3])), "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

#if __CUDA_ARCH__ >= 800
// As mma_f16, for bfloat16.
DEVICE void mma_bf16(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// d (16 x 8) += a (16 x 8) b (8 x 8) in float64. With r = lane / 4 and c = lane % 4, a lane holds
// a[r][c], a[r + 8][c], a[r][c + 4], a[r + 8][c + 4]; b[c][r], b[c + 4][r]; and
// d[r][2c], d[r][2c + 1], d[r + 8][2c], d[r + 8][2c + 1].
DEVICE void mma_f64(double (&d)[4], const double (&a)[4], double b0, double b1) {
#if __CUDA_ARCH__ >= 900
  asm("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
      "{%8, %9}, {%0, %1, %2, %3};"
      : "+d"(d[0]), "+d"(d[1]), "+d"(d[2]), "+d"(d[3])
      : "d"(a[0]), "d"(a[1]), "d"(a[2]), "d"(a[3]), "d"(b0), "d"(b1));
#else
#pragma unroll
  for (int n = 0; n < 4; ++n) {
    asm("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(d[n % 2 * 2]), "+d"(d[n % 2 * 2 + 1])
        : "d"(a[n]), "d"(n / 2 ? b1 : b0));
  }
#endif
}
#endif

#endif  // XKERN_EMULATED
