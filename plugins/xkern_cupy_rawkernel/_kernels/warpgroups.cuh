// Hopper's asynchronous bfloat16 product among four warps. The emulator has its own stand-ins.
#pragma once

#include "ptx.cuh"

#ifndef XKERN_EMULATED

// Lets warpgroup products see what this thread has put in shared memory. It precedes the barrier.
DEVICE void publish_to_warpgroups() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Keeps the compiler from moving uses of the sums across the start or end of their products.
DEVICE void hold_sums(float (&d)[16][4]) {
#pragma unroll
  for (int n = 0; n < 64; ++n) asm volatile("" : "+f"(d[n / 4][n % 4])::"memory");
}

DEVICE void warpgroup_begin(float (&d)[16][4]) {
  hold_sums(d);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

DEVICE void warpgroup_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

DEVICE void warpgroup_wait(float (&d)[16][4]) {
  asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
  hold_sums(d);
}

// Starts d (64 x 128) += a (64 x 16) b^T (16 x 128). Each warp holds 16 rows of d, as fragments of
// mma_bf16. a and b have rows of 64 bytes in shared memory, in which bits 4 and 5 of an address are
// exchanged by exclusive or with bits 7 and 8. They point 0 or 32 bytes past a multiple of 512.
DEVICE void warpgroup_bf16(float (&d)[16][4], const void* a, const void* b) {
  // The swizzle of 64 bytes, and 512 bytes from one group of eight rows to the next.
  constexpr u64 form = u64(2) << 62 | u64(512 / 16) << 32 | u64(1) << 16;
  auto describe = [](const void* p) { return form | (shared_address(p) & 0x3ffff) >> 4; };
#define XKERN_FRAGMENT(n) "+f"(d[n][0]), "+f"(d[n][1]), "+f"(d[n][2]), "+f"(d[n][3])
#define XKERN_FRAGMENTS(n) \
  XKERN_FRAGMENT(n), XKERN_FRAGMENT(n + 1), XKERN_FRAGMENT(n + 2), XKERN_FRAGMENT(n + 3)
  asm volatile(
      "wgmma.mma_async.sync.aligned.m64n128k16.f32.bf16.bf16 {"
      "%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, %11, %12, %13, %14, %15, "
      "%16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31, "
      "%32, %33, %34, %35, %36, %37, %38, %39, %40, %41, %42, %43, %44, %45, %46, %47, "
      "%48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
      "}, %64, %65, 1, 1, 1, 0, 0;"
      : XKERN_FRAGMENTS(0), XKERN_FRAGMENTS(4), XKERN_FRAGMENTS(8), XKERN_FRAGMENTS(12)
      : "l"(describe(a)), "l"(describe(b)));
#undef XKERN_FRAGMENTS
#undef XKERN_FRAGMENT
}

#endif  // XKERN_EMULATED
