// What emulated kernels ask of the scheduler that runs their threads as fibers.
#pragma once

namespace emulator {

struct Dim {
  unsigned x, y, z;
};

struct Copy {
  void* to;
  const void* from;  // Null for zeros.
  int bytes;
};

// Gets the payload of each lane of a warp; null for lanes that take no part.
using Collective = void (*)(void** lanes);

struct Place {
  Dim thread, block, block_size, grid_size;
  unsigned char* shared;
  int lane, warp;
};

extern thread_local Place place __attribute__((tls_model("initial-exec")));

// Waits for `threads` threads, or for all that still run if it is 0. Returns how many voted.
int barrier(int id, int threads, bool vote);
// Waits for the lanes in `mask`, and then calls `combine` once for them all.
void collective(unsigned mask, void* payload, Collective combine);
// Lets the other threads of the block run, until one of them calls `wake_sleepers`.
void sleep();
void wake_sleepers();
// The place of `own` in the shared memory of a block of the cluster, which must have started.
void* in_rank(unsigned rank, const void* own);
// Waits until all blocks of the cluster have called it equally often, from one thread each.
void meet_cluster();
// Lets the next block of a cooperative launch run.
void pass_turn();
void start_copy(Copy copy);
void commit_copies();
void finish_copies(int pending);
// Abandons the launch.
[[noreturn]] void fail(const char* message);

}  // namespace emulator
