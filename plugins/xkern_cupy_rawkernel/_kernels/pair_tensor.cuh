// Copies and products of packed tiles: by Hopper's own instructions there, else by mma.sync.
//
// A chunk holds 16 · Steps features of 128 points: a plane of high float16 halves, then one of low
// halves. A plane has a slab for every 8 features, and a slab has 16 bytes for each point. Both
// kinds of instruction read that without bank conflicts, in either direction.
//
// A group holds Width vectors at 16 columns: a plane of float32 values, then one of what TF32 drops
// of them. A plane has four slabs, and slab u has the columns u, u + 4, u + 8, u + 12 of each
// vector.
//
// Sums on tensor cores truncate: every term loses up to ε/4 of the largest term or of the running
// sum. So each product starts from zero, and adds its two small parts before the large one. The
// large part of 64 features still loses up to 19ε of its greatest partial sum. A careful product
// starts afresh at every step of that part, which then loses 4.5ε of its terms.
#pragma once

#include "pair_fragment.cuh"
#include "warpgroups.cuh"

constexpr int kSlab = 16 * kTileRows;
template <int Steps>
constexpr int kPlane = 2 * Steps * kSlab;
template <int Width>
constexpr int kGroupBytes = 128 * Width;

// Shared memory starts with room for the barrier that bulk copies report to.
constexpr int kHeaderBytes = 128;

// Cards before Hopper keep one bit less of each term, and make up for it with shorter sums.
constexpr bool kCoarseSums = __CUDA_ARCH__ < 900;

DEVICE void mma(float (&d)[4], const u32 (&a)[4], u32 b0, u32 b1) { mma_f16(d, a, b0, b1); }

#if __CUDA_ARCH__ >= 800
DEVICE void mma(float (&d)[4], const float (&a)[4], u32 b0, u32 b1) {
  mma_tf32(d, a, __uint_as_float(b0), __uint_as_float(b1));
}
#endif

// Adds a times the four matrices of b, two to each of the fragments that start at d.
template <class A>
DEVICE void mma_twice(float* d, const A (&a)[4], const u32 (&b)[4]) {
#pragma unroll
  for (int n = 0; n < 2; ++n) {
    float c[4] = {d[4 * n], d[4 * n + 1], d[4 * n + 2], d[4 * n + 3]};
    mma(c, a, b[2 * n], b[2 * n + 1]);
#pragma unroll
    for (int e = 0; e < 4; ++e) d[4 * n + e] = c[e];
  }
}

// Where a lane points when `load_matrices` takes 16 lines from two neighbouring slabs.
DEVICE int lane_offset(int slab) {
  const int lane = threadIdx.x % kWarp;
  return (lane / 16 * 8 + lane % 8) * 16 + lane / 8 % 2 * slab;
}

// Where a lane points for the warp's rows of X.
DEVICE int lane_row() {
  const int lane = threadIdx.x % kWarp;
  return (warp_row() + lane % 16) * 16 + lane / 16 * kSlab;
}

// Adds one step of the large part of X Yᵀ, from sums of its own.
DEVICE void add_large_step(float (&d)[64], const u8* x, const u8* y, int n) {
  u32 a[4], b[4];
  load_matrices(a, x + lane_row() + 2 * n * kSlab);
  y += lane_offset(kSlab) + 2 * n * kSlab;
#pragma unroll
  for (int h = 0; h < 8; ++h) {
    load_matrices(b, y + 256 * h);
    float step[8] = {}, other[8] = {};
    if constexpr (kCoarseSums) {
      const u32 front[4] = {a[0], a[1]}, back[4] = {0, 0, a[2], a[3]};
      mma_twice(step, front, b);
      mma_twice(other, back, b);
    } else {
      mma_twice(step, a, b);
    }
#pragma unroll
    for (int e = 0; e < 8; ++e) d[8 * h + e] += kCoarseSums ? step[e] + other[e] : step[e];
  }
}

#ifdef __CUDA_ARCH_FEAT_SM90_ALL

constexpr int kCopyingThread = kTileThreads - 1;

DEVICE u32 copy_barrier() { return shared_address(dynamic_shared<u8>()); }

DEVICE void prepare_bulk_copies() {
  if (threadIdx.x == kCopyingThread) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;\nfence.proxy.async.shared::cta;" ::"r"(
                     copy_barrier())
                 : "memory");
  }
  __syncthreads();  // Nobody waits at the barrier before it exists.
}

// Whether this warp has a part in bulk copies. The others need not work out their addresses.
DEVICE bool makes_bulk_copies() { return threadIdx.x / kWarp == kCopyingThread / kWarp; }

// Lets the next bulk copies overwrite what this thread has read. Only the warp that makes them
// waits for the others, so that those drift apart and fill one another's pauses.
DEVICE void free_stage() {
  if (makes_bulk_copies()) {
    named_barrier(1, kTileThreads);
  } else {
    asm volatile("bar.arrive 1, %0;" ::"n"(kTileThreads) : "memory");
  }
}

// Starts to copy a multiple of 16 bytes. Every thread that `makes_bulk_copies` must call it.
DEVICE void copy_bulk(void* shared, const void* global, int bytes) {
  if (threadIdx.x != kCopyingThread) return;
  asm volatile(
      "mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [%3], %2;\n"
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::
          "r"(shared_address(shared)),
      "l"(global), "r"(bytes), "r"(copy_barrier())
      : "memory");
}

// Closes a group of bulk copies. Everyone must have awaited the group before it.
DEVICE void commit_bulk() {
  if (threadIdx.x != kCopyingThread) return;
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(copy_barrier()) : "memory");
}

// `parity` is that of the number of earlier groups.
DEVICE void await_bulk(int parity) {
  asm volatile(
      "{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra again;\n}" ::"r"(copy_barrier()),
      "r"(parity)
      : "memory");
}

// Makes the whole of an awaited group visible to every thread, as it is here already.
DEVICE void publish_bulk() {}

// An unswizzled matrix whose 128-byte blocks are `along` bytes apart along the sum, else `across`.
DEVICE u64 descriptor(const u8* shared, int along, int across) {
  return u64(across / 16) << 32 | u32(along / 16 << 16 | shared_address(shared) / 16 % 0x4000);
}

DEVICE void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }

template <int N>
DEVICE void await_products(float (&d)[N]) {
  asm volatile("wgmma.commit_group.sync.aligned;\nwgmma.wait_group.sync.aligned 0;" ::: "memory");
  // This keeps the compiler from reading the results any earlier.
#pragma unroll
  for (int n = 0; n < N; ++n) asm volatile("" : "+f"(d[n])::"memory");
}

// clang-format off
// d = a b if `fresh`, else d += a b.
#define XKERN_WGMMA(kind, count, factors, transposes, ...)                                  \
  if (fresh) {                                                                              \
    asm volatile("wgmma.mma_async.sync.aligned." kind " {" XKERN_NAMES_##count "}," factors \
                 ",0,1,1" transposes ";" : XKERN_##count("=f", 0) : __VA_ARGS__);           \
  } else {                                                                                  \
    asm volatile("wgmma.mma_async.sync.aligned." kind " {" XKERN_NAMES_##count "}," factors \
                 ",1,1,1" transposes ";" : XKERN_##count("+f", 0) : __VA_ARGS__);           \
  }
// With a in registers: pairs of float16 times a transposed b, or TF32.
#define XKERN_FROM_REGISTERS(shape, count, factors)                                         \
  DEVICE void wgmma(float (&d)[count], const u32 (&a)[4], u64 b, bool fresh) {              \
    XKERN_WGMMA(shape "k16.f32.f16.f16", count, factors, ",1",                              \
                "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b))                         \
  }                                                                                         \
  DEVICE void wgmma(float (&d)[count], const float (&a)[4], u64 b, bool fresh) {            \
    XKERN_WGMMA(shape "k8.f32.tf32.tf32", count, factors, "",                               \
                "r"(__float_as_uint(a[0])), "r"(__float_as_uint(a[1])),                     \
                "r"(__float_as_uint(a[2])), "r"(__float_as_uint(a[3])), "l"(b))             \
  }
XKERN_FROM_REGISTERS("m64n16", 8, "{%8,%9,%10,%11},%12")
XKERN_FROM_REGISTERS("m64n32", 16, "{%16,%17,%18,%19},%20")
XKERN_FROM_REGISTERS("m64n64", 32, "{%32,%33,%34,%35},%36")
XKERN_FROM_REGISTERS("m64n128", 64, "{%64,%65,%66,%67},%68")
DEVICE void wgmma(float (&d)[64], u64 a, u64 b, bool fresh) {
  XKERN_WGMMA("m64n128k16.f32.f16.f16", 64, "%64,%65", ",0,0", "l"(a), "l"(b))
}
// clang-format on

// d = X Yᵀ over one chunk, for this warp's 16 rows. The whole warpgroup must call each product.
// The large part has only its first Large steps.
template <int Steps, int Large = Steps>
DEVICE void multiply_points(float (&d)[64], const u8* x, const u8* y) {
  const u64 a = descriptor(x + warpgroup() * 64 * 16, kSlab, 128), b = descriptor(y, kSlab, 128);
  constexpr int kLow = kPlane<Steps> / 16, kStep = 2 * kSlab / 16;
  begin_products();
#pragma unroll
  for (int n = 0; n < Steps * kStep; n += kStep) {
    wgmma(d, a + n + kLow, b + n, n == 0);
    wgmma(d, a + n, b + n + kLow, false);
  }
#pragma unroll
  for (int n = 0; n < Large * kStep; n += kStep) wgmma(d, a + n, b + n, false);
  await_products(d);
}

// `offset(n)` is that of step n in b, and `second` that of its low plane, both in bytes.
template <int Count, int N, class A, class Offset>
DEVICE void multiply_fragments(float (&d)[Count], const A (&high)[N][4], const A (&low)[N][4],
                               u64 b, int second, Offset offset) {
  begin_products();
#pragma unroll
  for (int n = 0; n < N; ++n) {
    wgmma(d, low[n], b + offset(n) / 16, n == 0);
    wgmma(d, high[n], b + (offset(n) + second) / 16, false);
  }
#pragma unroll
  for (int n = 0; n < N; ++n) wgmma(d, high[n], b + offset(n) / 16, false);
  await_products(d);
}

// d = w Y over one chunk, with w in fragments of 16 columns.
template <int Steps>
DEVICE void multiply_weights(float (&d)[8 * Steps], const u32 (&high)[8][4], const u32 (&low)[8][4],
                             const u8* y) {
  multiply_fragments(d, high, low, descriptor(y, 128, kSlab), kPlane<Steps>,
                     [](int n) { return 256 * n; });
}

// d = K V over N / 2 groups, with K in fragments of 8 columns.
template <int Width, int N>
DEVICE void multiply_vectors(float (&d)[Width / 2], const float (&high)[N][4],
                             const float (&low)[N][4], const u8* v) {
  multiply_fragments(d, high, low, descriptor(v, 16 * Width, 128), kGroupBytes<Width> / 2,
                     [](int n) { return n / 2 * kGroupBytes<Width> + n % 2 * 32 * Width; });
}

#else

DEVICE void prepare_bulk_copies() {}
DEVICE void commit_bulk() {}
DEVICE void await_bulk(int) {}
DEVICE void publish_bulk() { __syncthreads(); }
DEVICE bool makes_bulk_copies() { return true; }
DEVICE void free_stage() { __syncthreads(); }

DEVICE void copy_bulk(void* shared, const void* global, int bytes) {
  for (int n = 16 * threadIdx.x; n < bytes; n += 16 * kTileThreads) {
    copy_async(static_cast<u8*>(shared) + n, static_cast<const u8*>(global) + n);
  }
}

// 16 columns of d, summed over N steps. `load(r, n, plane)` gives the fragments of b.
template <int Large, int N, class A, class Load>
DEVICE void multiply_fragments(float* d, const A (&high)[N][4], const A (&low)[N][4], Load load) {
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
  for (int n = 0; n < Large; ++n) {
    float step[8] = {};
    mma_twice(kCoarseSums ? step : d, high[n], kept[n]);
#pragma unroll
    for (int e = 0; kCoarseSums && e < 8; ++e) d[e] += step[e];
  }
}

template <int Steps, int Large = Steps>
DEVICE void multiply_points(float (&d)[64], const u8* x, const u8* y) {
  x += lane_row();
  y += lane_offset(kSlab);
  u32 high[Steps][4], low[Steps][4];
#pragma unroll
  for (int n = 0; n < Steps; ++n) {
    load_matrices(high[n], x + 2 * n * kSlab);
    load_matrices(low[n], x + 2 * n * kSlab + kPlane<Steps>);
  }
#pragma unroll
  for (int h = 0; h < 8; ++h) {
    multiply_fragments<Large>(d + 8 * h, high, low, [&](u32(&r)[4], int n, int plane) {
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
    multiply_fragments<8>(d + 8 * n, high, low, [&](u32(&r)[4], int h, int plane) {
      load_transposed(r, y + 256 * h + 2 * n * kSlab + plane * kPlane<Steps>);
    });
  }
}

template <int Width, int N>
DEVICE void multiply_vectors(float (&d)[Width / 2], const float (&high)[N][4],
                             const float (&low)[N][4], const u8* v) {
  v += lane_offset(16 * Width);
#pragma unroll
  for (int h = 0; h < Width / 16; ++h) {
    multiply_fragments<N>(d + 8 * h, high, low, [&](u32(&r)[4], int n, int plane) {
      load_matrices(r, v + 256 * h + (n / 2 * 2 + plane) * (64 * Width) + n % 2 * 32 * Width);
    });
  }
}

#endif

// As `multiply_points`, but no step of the large part meets the sum of another.
template <int Steps>
DEVICE void multiply_carefully(float (&d)[64], const u8* x, const u8* y) {
  constexpr int kFirst = kCoarseSums ? 0 : 1;
  multiply_points<Steps, kFirst>(d, x, y);
#pragma unroll 1
  for (int n = kFirst; n < Steps; ++n) add_large_step(d, x, y, n);
}
