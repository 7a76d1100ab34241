// Products of split float16 tiles: by warpgroup instructions on Hopper, else by mma.sync.
//
// A chunk holds 16 · Steps features of 128 points: a plane of high halves, then one of low halves.
// A plane has a slab for every 8 features, and a slab has 16 bytes for each point. Both kinds of
// instruction read that without bank conflicts, in either direction.
//
// Sums on tensor cores truncate. So each call starts from zero, and adds the two small products
// before the large one.
#pragma once

#include "pair_fragment.cuh"

constexpr int kSlab = 16 * kTileRows;
template <int Steps>
constexpr int kPlane = 2 * Steps * kSlab;

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

// Lets tensor cores see what this thread has put in shared memory. It goes before a barrier.
DEVICE void publish_to_tensor_cores() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

// An unswizzled matrix whose 8 x 8 blocks are `along` bytes apart along the sum, else `across`.
DEVICE u64 descriptor(const u8* shared, int along, int across) {
  return u64(across / 16) << 32 | u32(along / 16 << 16 | shared_address(shared) / 16 % 0x4000);
}

// Keeps the compiler from moving a use of `d` across the instructions that bracket a product.
template <int N>
DEVICE void pin(float (&d)[N]) {
#pragma unroll
  for (int n = 0; n < N; ++n) asm volatile("" : "+f"(d[n])::"memory");
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int N>
DEVICE void await_products(float (&d)[N]) {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
  pin(d);
}

// clang-format off
#define XKERN_8(c, n) c(d[n]), c(d[n + 1]), c(d[n + 2]), c(d[n + 3]), \
                      c(d[n + 4]), c(d[n + 5]), c(d[n + 6]), c(d[n + 7])
#define XKERN_16(c, n) XKERN_8(c, n), XKERN_8(c, n + 8)
#define XKERN_32(c, n) XKERN_16(c, n), XKERN_16(c, n + 16)
#define XKERN_64(c, n) XKERN_32(c, n), XKERN_32(c, n + 32)
#define XKERN_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define XKERN_NAMES_16 XKERN_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define XKERN_NAMES_32 XKERN_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23,%24,%25,%26,%27,%28,%29,%30,%31"
#define XKERN_NAMES_64 XKERN_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47" \
                                      ",%48,%49,%50,%51,%52,%53,%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
// d = a b if `fresh`, else d += a b.
#define XKERN_WGMMA(shape, count, factors, transposes, ...)                                      \
  if (fresh) {                                                                                   \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" XKERN_NAMES_##count "}," \
                 factors ",0,1,1," transposes ";" : XKERN_##count("=f", 0) : __VA_ARGS__);       \
  } else {                                                                                       \
    asm volatile("wgmma.mma_async.sync.aligned." shape ".f32.f16.f16 {" XKERN_NAMES_##count "}," \
                 factors ",1,1,1," transposes ";" : XKERN_##count("+f", 0) : __VA_ARGS__);       \
  }
#define XKERN_FROM_REGISTERS(shape, count, factors)                                              \
  DEVICE void wgmma(float (&d)[count], const u32 (&a)[4], u64 b, bool fresh) {                   \
    XKERN_WGMMA(shape, count, factors, "1", "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))  \
  }
DEVICE void wgmma(float (&d)[64], u64 a, u64 b, bool fresh) {
  XKERN_WGMMA("m64n128k16", 64, "%64,%65", "0,0", "l"(a), "l"(b))
}
XKERN_FROM_REGISTERS("m64n16k16", 8, "{%8,%9,%10,%11},%12")
XKERN_FROM_REGISTERS("m64n32k16", 16, "{%16,%17,%18,%19},%20")
XKERN_FROM_REGISTERS("m64n64k16", 32, "{%32,%33,%34,%35},%36")
    // clang-format on

    // d = X Yᵀ over one chunk, for this warp's 16 rows. The whole warpgroup must call it.
    template <int Steps>
    DEVICE void multiply_points(float (&d)[64], const u8* x, const u8* y) {
  const u64 a = descriptor(x + threadIdx.x / 128 * 64 * 16, kSlab, 128);
  const u64 b = descriptor(y, kSlab, 128);
  constexpr int kLow = kPlane<Steps> / 16, kStep = 2 * kSlab / 16;
  begin_products();
#pragma unroll
  for (int n = 0; n < Steps * kStep; n += kStep) {
    wgmma(d, a + n + kLow, b + n, n == 0);
    wgmma(d, a + n, b + n + kLow, false);
  }
#pragma unroll
  for (int n = 0; n < Steps * kStep; n += kStep) wgmma(d, a + n, b + n, false);
  await_products(d);
}

// d = w Y over one chunk, with w in fragments of 16 columns. The whole warpgroup must call it.
template <int Steps>
DEVICE void multiply_weights(float (&d)[8 * Steps], const u32 (&high)[8][4], const u32 (&low)[8][4],
                             const u8* y) {
  const u64 b = descriptor(y, 128, kSlab);
  begin_products();
#pragma unroll
  for (int h = 0; h < 8; ++h) {
    wgmma(d, low[h], b + 16 * h, h == 0);
    wgmma(d, high[h], b + 16 * h + kPlane<Steps> / 16, false);
  }
#pragma unroll
  for (int h = 0; h < 8; ++h) wgmma(d, high[h], b + 16 * h, false);
  await_products(d);
}

#else

DEVICE void publish_to_tensor_cores() {}

// Adds a times the four matrices of b, two to each of the fragments that start at d.
DEVICE void mma_twice(float* d, const u32 (&a)[4], const u32 (&b)[4]) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    float c[4] = {d[4 * n], d[4 * n + 1], d[4 * n + 2], d[4 * n + 3]};
    mma_f16(c, a, b[2 * n], b[2 * n + 1]);
#pragma unroll
    for (int e = 0; e < 4; ++e) d[4 * n + e] = c[e];
  }
}

// d[0..8) = Σ over N steps of a b, where `load(r, n, plane)` gives the fragments of b.
template <int N, class Load>
DEVICE void multiply_halves(float* d, const u32 (&high)[N][4], const u32 (&low)[N][4], Load load) {
  u32 kept[N][4], rest[4];
#pragma unroll
  for (int e = 0; e < 8; ++e) d[e] = 0;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    load(kept[n], n, 0);
    load(rest, n, 1);
    mma_twice(d, low[n], kept[n]);
    mma_twice(d, high[n], rest);
  }
#pragma unroll
  for (int n = 0; n < N; ++n) mma_twice(d, high[n], kept[n]);
}

template <int Steps>
DEVICE void multiply_points(float (&d)[64], const u8* x, const u8* y) {
  const int lane = threadIdx.x % kWarp;
  x += (warp_row() + lane % 16) * 16 + lane / 16 * kSlab;
  y += (lane / 16 * 8 + lane % 8) * 16 + lane / 8 % 2 * kSlab;
  u32 high[Steps][4], low[Steps][4];
#pragma unroll
  for (int n = 0; n < Steps; ++n) {
    load_matrices(high[n], x + 2 * n * kSlab);
    load_matrices(low[n], x + 2 * n * kSlab + kPlane<Steps>);
  }
#pragma unroll
  for (int h = 0; h < 8; ++h) {
    multiply_halves(d + 8 * h, high, low, [&](u32(&r)[4], int n, int plane) {
      load_matrices(r, y + 256 * h + 2 * n * kSlab + plane * kPlane<Steps>);
    });
  }
}

template <int Steps>
DEVICE void multiply_weights(float (&d)[8 * Steps], const u32 (&high)[8][4], const u32 (&low)[8][4],
                             const u8* y) {
  const int lane = threadIdx.x % kWarp;
  y += lane % 16 * 16 + lane / 16 * kSlab;
#pragma unroll
  for (int n = 0; n < Steps; ++n) {
    multiply_halves(d + 8 * n, high, low, [&](u32(&r)[4], int h, int plane) {
      load_transposed(r, y + 256 * h + 2 * n * kSlab + plane * kPlane<Steps>);
    });
  }
}

#endif
