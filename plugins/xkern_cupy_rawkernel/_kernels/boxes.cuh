// Hopper's copies of boxes of an array, the barriers that they report to, and reads of those boxes.
// The emulator has its own stand-ins.
//
// A box has lines of 128 bytes in shared memory, which are swizzled by their addresses.
#pragma once

#include "ptx.cuh"

// Where a byte lies in a box that starts at a multiple of 1024.
DEVICE int swizzled(int line, int byte) { return line * 128 + (byte ^ (line & 7) * 16); }

#ifndef XKERN_EMULATED

// What `Boxes` in `_boxes.py` becomes at a launch.
struct alignas(64) BoxMap {
  u64 opaque[16];
};

// A barrier in shared memory. A phase ends when all arrivals and expected bytes are in.
struct Gate {
  u64 state;

  DEVICE void prepare(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(this)),
                 "r"(arrivals)
                 : "memory");
  }

  DEVICE void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(this)) : "memory");
  }

  // At the same gate in that block of the cluster.
  DEVICE void arrive_in(int rank) {
    asm volatile(
        "{\n.reg .b32 far;\nmapa.shared::cluster.u32 far, %0, %1;\n"
        "mbarrier.arrive.shared::cluster.b64 _, [far];\n}" ::"r"(shared_address(this)),
        "r"(rank)
        : "memory");
  }

  DEVICE void arrive_expecting(int bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(this)),
        "r"(bytes)
        : "memory");
  }

  // Waits for the end of a phase with that parity. The one before the first counts as odd.
  DEVICE void await(int parity) {
    asm volatile(
        "{\n.reg .pred done;\nagain: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
        "@!done bra again;\n}" ::"r"(shared_address(this)),
        "r"(parity)
        : "memory");
  }
};

// Starts to copy the box with that corner, with zeros beyond the array's edges.
DEVICE void load_box(void* shared, const BoxMap& map, int inner, int outer, int batch, Gate& gate) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes "
      "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(shared_address(shared)),
      "l"(&map), "r"(inner), "r"(outer), "r"(batch), "r"(shared_address(&gate))
      : "memory");
}

// As `load_box`, to the same places in those blocks of the cluster whose bits are set.
DEVICE void load_box_for(u16 blocks, void* shared, const BoxMap& map, int inner, int outer,
                         int batch, Gate& gate) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      ".multicast::cluster [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(inner), "r"(outer), "r"(batch), "r"(shared_address(&gate)), "h"(blocks)
      : "memory");
}

DEVICE void prefetch_map(const BoxMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// A barrier among all threads of a cluster, after which its blocks may use each other's gates.
DEVICE void cluster_barrier() {
  asm volatile(
      "fence.mbarrier_init.release.cluster;\n"
      "barrier.cluster.arrive.relaxed;\nbarrier.cluster.wait;" ::
          : "memory");
}

// As `__syncthreads`, for a cluster.
DEVICE void cluster_sync() {
  asm volatile("barrier.cluster.arrive;\nbarrier.cluster.wait;" ::: "memory");
}

// The same place in the shared memory of that block of the cluster.
template <class T>
DEVICE T* in_rank(int rank, T* own) {
  u64 far;
  asm volatile("mapa.u64 %0, %1, %2;" : "=l"(far) : "l"(own), "r"(rank));
  return reinterpret_cast<T*>(far);
}

// 16 bytes of shared memory, which are read in the order of the program.
DEVICE void load_in_order(u32 (&words)[4], const void* p) {
  asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(p))
               : "memory");
}

// The compiler moves no such load across this, nor its uses. It is a trap that never springs, which
// the compiler cannot know if `shared` varies in a loop, and each of a row has its own `number`.
DEVICE void keep_order(const void* shared, int number) {
  asm volatile(
      "{\n.reg .pred p;\nsetp.eq.s32 p, %0, %1;\n@p trap;\n}" ::"r"(shared_address(shared)),
      "r"(-1024 * (number + 1))
      : "memory");
}

// The reverse of `load_matrices`, or if Transposed of `load_transposed`.
template <bool Transposed>
DEVICE void store_matrices(void* shared, const u32 (&r)[4]) {
#define XKERN_STORE(way)                                                            \
  asm volatile("stmatrix.sync.aligned.m8n8.x4" way                                  \
               ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(shared_address(shared)), \
               "r"(r[0]), "r"(r[1]), "r"(r[2]), "r"(r[3])                           \
               : "memory")
  if constexpr (Transposed) {
    XKERN_STORE(".trans");
  } else {
    XKERN_STORE("");
  }
#undef XKERN_STORE
}

// Starts to write what of a box lies within the array.
DEVICE void store_box(const void* shared, const BoxMap& map, int inner, int outer, int batch) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%1, {%2, %3, %4}], [%0];\n"
      "cp.async.bulk.commit_group;" ::"r"(shared_address(shared)),
      "l"(&map), "r"(inner), "r"(outer), "r"(batch)
      : "memory");
}

// Waits until at most `Pending` of this thread's stores still read shared memory.
template <int Pending>
DEVICE void await_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(Pending) : "memory");
}

#endif  // XKERN_EMULATED
