// Hopper's asynchronous 16-bit products among four warps. The emulator has its own stand-ins.
#pragma once

#include "ptx.cuh"

#ifndef XKERN_EMULATED

// The operands of an `asm` for so many sums from d[n] on, with the constraint c, and their names.
// clang-format off
#define XKERN_8(c, n) c(d[n]), c(d[n + 1]), c(d[n + 2]), c(d[n + 3]), \
                      c(d[n + 4]), c(d[n + 5]), c(d[n + 6]), c(d[n + 7])
#define XKERN_16(c, n) XKERN_8(c, n), XKERN_8(c, n + 8)
#define XKERN_24(c, n) XKERN_16(c, n), XKERN_8(c, n + 16)
#define XKERN_32(c, n) XKERN_24(c, n), XKERN_8(c, n + 24)
#define XKERN_40(c, n) XKERN_32(c, n), XKERN_8(c, n + 32)
#define XKERN_48(c, n) XKERN_40(c, n), XKERN_8(c, n + 40)
#define XKERN_56(c, n) XKERN_48(c, n), XKERN_8(c, n + 48)
#define XKERN_64(c, n) XKERN_56(c, n), XKERN_8(c, n + 56)
#define XKERN_72(c, n) XKERN_64(c, n), XKERN_8(c, n + 64)
#define XKERN_80(c, n) XKERN_72(c, n), XKERN_8(c, n + 72)
#define XKERN_88(c, n) XKERN_80(c, n), XKERN_8(c, n + 80)
#define XKERN_96(c, n) XKERN_88(c, n), XKERN_8(c, n + 88)
#define XKERN_104(c, n) XKERN_96(c, n), XKERN_8(c, n + 96)
#define XKERN_112(c, n) XKERN_104(c, n), XKERN_8(c, n + 104)
#define XKERN_120(c, n) XKERN_112(c, n), XKERN_8(c, n + 112)
#define XKERN_128(c, n) XKERN_120(c, n), XKERN_8(c, n + 120)
#define XKERN_NAMES_8 "%0,%1,%2,%3,%4,%5,%6,%7"
#define XKERN_NAMES_16 XKERN_NAMES_8 ",%8,%9,%10,%11,%12,%13,%14,%15"
#define XKERN_NAMES_24 XKERN_NAMES_16 ",%16,%17,%18,%19,%20,%21,%22,%23"
#define XKERN_NAMES_32 XKERN_NAMES_24 ",%24,%25,%26,%27,%28,%29,%30,%31"
#define XKERN_NAMES_40 XKERN_NAMES_32 ",%32,%33,%34,%35,%36,%37,%38,%39"
#define XKERN_NAMES_48 XKERN_NAMES_40 ",%40,%41,%42,%43,%44,%45,%46,%47"
#define XKERN_NAMES_56 XKERN_NAMES_48 ",%48,%49,%50,%51,%52,%53,%54,%55"
#define XKERN_NAMES_64 XKERN_NAMES_56 ",%56,%57,%58,%59,%60,%61,%62,%63"
#define XKERN_NAMES_72 XKERN_NAMES_64 ",%64,%65,%66,%67,%68,%69,%70,%71"
#define XKERN_NAMES_80 XKERN_NAMES_72 ",%72,%73,%74,%75,%76,%77,%78,%79"
#define XKERN_NAMES_88 XKERN_NAMES_80 ",%80,%81,%82,%83,%84,%85,%86,%87"
#define XKERN_NAMES_96 XKERN_NAMES_88 ",%88,%89,%90,%91,%92,%93,%94,%95"
#define XKERN_NAMES_104 XKERN_NAMES_96 ",%96,%97,%98,%99,%100,%101,%102,%103"
#define XKERN_NAMES_112 XKERN_NAMES_104 ",%104,%105,%106,%107,%108,%109,%110,%111"
#define XKERN_NAMES_120 XKERN_NAMES_112 ",%112,%113,%114,%115,%116,%117,%118,%119"
#define XKERN_NAMES_128 XKERN_NAMES_120 ",%120,%121,%122,%123,%124,%125,%126,%127"
// clang-format on

// Lets products and bulk copies see this thread's writes to shared memory, after a barrier.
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

// Starts d (64 x 2N) += a (64 x 16) b^T (16 x 2N), for descriptors of float16 or else bfloat16.
// Unless it `adds`, d is taken for 0.
// clang-format off
#define XKERN_STEP(columns, count, type, last, rest)                                       \
  asm volatile("{\n.reg .pred p;\nsetp.ne.b32 p, " last ", 0;\n"                           \
               "wgmma.mma_async.sync.aligned.m64n" #columns "k16.f32." type "." type       \
               " {" XKERN_NAMES_##count "}," rest ";\n}"                                   \
               : XKERN_##count("+f", 0)                                                    \
               : "l"(a), "l"(b), "n"(+AAcross), "n"(+BAcross), "r"(int(adds)))
#define XKERN_STEPS(columns, count, last, rest)                                            \
  template <bool IsHalf, bool AAcross, bool BAcross>                                       \
  DEVICE void multiply_step(float (&d)[count], u64 a, u64 b, bool adds) {                  \
    if constexpr (IsHalf) XKERN_STEP(columns, count, "f16", last, rest);                   \
    else XKERN_STEP(columns, count, "bf16", last, rest);                                   \
  }
XKERN_STEPS(64, 32, "%36", "%32,%33,p,1,1,%34,%35")
XKERN_STEPS(80, 40, "%44", "%40,%41,p,1,1,%42,%43")
XKERN_STEPS(96, 48, "%52", "%48,%49,p,1,1,%50,%51")
XKERN_STEPS(112, 56, "%60", "%56,%57,p,1,1,%58,%59")
XKERN_STEPS(128, 64, "%68", "%64,%65,p,1,1,%66,%67")
XKERN_STEPS(144, 72, "%76", "%72,%73,p,1,1,%74,%75")
XKERN_STEPS(160, 80, "%84", "%80,%81,p,1,1,%82,%83")
XKERN_STEPS(176, 88, "%92", "%88,%89,p,1,1,%90,%91")
XKERN_STEPS(192, 96, "%100", "%96,%97,p,1,1,%98,%99")
XKERN_STEPS(208, 104, "%108", "%104,%105,p,1,1,%106,%107")
XKERN_STEPS(224, 112, "%116", "%112,%113,p,1,1,%114,%115")
XKERN_STEPS(240, 120, "%124", "%120,%121,p,1,1,%122,%123")
XKERN_STEPS(256, 128, "%132", "%128,%129,p,1,1,%130,%131")
// clang-format on

// Where boxes lie in shared memory, as the tensor cores are told.
class BoxPlace {
  u32 low_;

 public:
  // With the bytes of a box of 64 lines.
  DEVICE explicit BoxPlace(const void* p)
      : low_(8192 / 16 << 16 | (shared_address(p) & 0x3ffff) >> 4) {}

  // So many bytes further on, which are a multiple of 16.
  DEVICE BoxPlace operator+(int bytes) const {
    BoxPlace moved = *this;
    moved.low_ += bytes >> 4;
    return moved;
  }

  // With the swizzle of 128 bytes, and the bytes of eight lines.
  DEVICE u64 descriptor() const { return u64(1) << 62 | u64(1024 / 16) << 32 | low_; }
};

// Starts a group of products d (64 Bands x 2N) += a (64 Bands x 64) b^T (64 x 2N), from boxes as in
// `boxes.cuh`. A line has a point's features. If Across, it has a feature of 64 points instead, and
// the next 64 points have the next box. Unless it `adds`, what d had is lost.
template <bool IsHalf, bool AAcross, bool BAcross, int Bands, int N>
DEVICE void multiply_boxes(float (&d)[Bands][N], BoxPlace a, BoxPlace b, bool adds) {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
  for (int n = 0; n < 4 * Bands; ++n) {
    const int k = n / Bands, band = n % Bands;
    multiply_step<IsHalf, AAcross, BAcross>(
        d[band], (a + (8192 * band + k * (AAcross ? 2048 : 32))).descriptor(),
        (b + k * (BAcross ? 2048 : 32)).descriptor(), adds || k > 0);
  }
  warpgroup_commit();
}

// Waits until at most `Pending` of those groups are unfinished.
template <int Pending, int Bands, int N>
DEVICE void await_boxes(float (&d)[Bands][N]) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
#pragma unroll
  for (int n = 0; Pending == 0 && n < Bands * N; ++n) {
    asm volatile("" : "+f"(d[n / N][n % N])::"memory");
  }
}

// A warpgroup gives up registers, or waits until it can have more, to end with so many a thread.
template <int Count>
DEVICE void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Count));
}

template <int Count>
DEVICE void take_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Count));
}

#endif  // XKERN_EMULATED
