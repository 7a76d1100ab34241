// Runs a grid on the CPU. Each CUDA thread is a fiber that runs until it has to wait. A warp goes
// as far as it can before the next one starts, and odd blocks take their warps and lanes in
// reverse, so that a missing barrier gives a wrong result.
#include "scheduler.h"

#include <sys/mman.h>

#include <algorithm>
#include <condition_variable>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <mutex>
#include <thread>
#include <vector>

// Saves the callee-saved registers of x86-64 on this stack, and resumes another.
extern "C" void switch_stack(void** save, void* resume);
asm(R"(.text
.hidden switch_stack
.globl switch_stack
switch_stack:
  push %rbp; push %rbx; push %r12; push %r13; push %r14; push %r15
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  pop %r15; pop %r14; pop %r13; pop %r12; pop %rbx; pop %rbp
  ret
)");

namespace emulator {

thread_local Place place;

namespace {

constexpr size_t kStack = 128 << 10;
constexpr int kMaxThreads = 1024;
constexpr size_t kGuard = 4096;

enum State { kReady, kInWarp, kAtBarrier, kAsleep, kDone };

struct Fiber {
  void* stack;
  State state;
  Dim index;
  int barrier, expected, votes;
  unsigned mask;
  void* payload;
  Collective combine;
  std::vector<Copy> open;
  std::vector<std::vector<Copy>> groups;
};

struct Grid {
  void (*entry)(void**);
  void** arguments;
  Dim blocks, threads;
  size_t shared, cluster;
  const char* error = nullptr;
  // In a cooperative launch each block has a thread, and they run in turns.
  std::vector<bool> finished;
  std::vector<unsigned char*> memories;
  std::vector<int> meetings;
  size_t turn = 0, idle_turns = 0;
  std::mutex lock;
  std::deque<std::condition_variable> woken;

  void await(size_t block) {
    std::unique_lock held(lock);
    woken[block].wait(held, [&] { return turn == block; });
  }

  void pass() {
    std::lock_guard held(lock);
    for (size_t n = 0; n < finished.size(); ++n) {
      if (!finished[turn = (turn + 1) % finished.size()]) break;
    }
    woken[turn].notify_one();
  }
};

struct Worker {
  Grid* grid;
  size_t block;
  void* home;
  Fiber* running;
  std::vector<Fiber> fibers;
  char* stacks = static_cast<char*>(mmap(nullptr, kStack* kMaxThreads, PROT_READ | PROT_WRITE,
                                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  // Huge pages would have to be cleared, though a fiber uses little of its stack.
  Worker() { madvise(stacks, kStack * kMaxThreads, MADV_NOHUGEPAGE); }
  ~Worker() { munmap(stacks, kStack * kMaxThreads); }
};

thread_local Worker* worker __attribute__((tls_model("initial-exec")));

void suspend(State state) {
  worker->running->state = state;
  switch_stack(&worker->running->stack, worker->home);
}

void start() {
  worker->grid->entry(worker->grid->arguments);
  suspend(kDone);
}

// Completes the warp operations whose lanes have all arrived.
bool release_lanes(Fiber* lanes, int count) {
  bool released = false;
  for (int first = 0; first < count; ++first) {
    if (lanes[first].state != kInWarp) continue;
    const unsigned mask = lanes[first].mask;
    void* payloads[32] = {};
    bool complete = true;
    for (int n = 0; n < count && complete; ++n) {
      if (!(mask >> n & 1) || lanes[n].state == kDone) continue;
      complete = lanes[n].state == kInWarp && lanes[n].mask == mask &&
                 lanes[n].combine == lanes[first].combine;
      payloads[n] = lanes[n].payload;
    }
    if (!complete) continue;
    lanes[first].combine(payloads);
    for (int n = 0; n < count; ++n) {
      if (payloads[n]) lanes[n].state = kReady;
    }
    released = true;
  }
  return released;
}

bool release_barriers(std::vector<Fiber>& fibers) {
  int waiting[16] = {}, votes[16] = {}, alive = 0;
  for (Fiber& f : fibers) {
    alive += f.state != kDone;
    if (f.state == kAtBarrier) ++waiting[f.barrier], votes[f.barrier] += f.votes;
  }
  bool released = false;
  for (Fiber& f : fibers) {
    if (f.state != kAtBarrier || waiting[f.barrier] < (f.expected ? f.expected : alive)) continue;
    f.state = kReady, f.votes = votes[f.barrier], released = true;
  }
  return released;
}

void run_warp(int warp, bool reverse) {
  Fiber* lanes = &worker->fibers[32 * warp];
  const int count = std::min<int>(32, worker->fibers.size() - 32 * warp);
  do {
    for (int n = 0; n < count && !worker->grid->error; ++n) {
      const int lane = reverse ? count - 1 - n : n;
      if (lanes[lane].state != kReady) continue;
      place.thread = lanes[lane].index, place.lane = lane, place.warp = warp;
      worker->running = &lanes[lane];
      switch_stack(&worker->home, lanes[lane].stack);
    }
  } while (!worker->grid->error && release_lanes(lanes, count));
}

void run_block(Grid& grid, size_t number) {
  thread_local Worker own;
  worker = &own, own.grid = &grid, own.block = number;
  const Dim size = grid.threads, all = grid.blocks;
  const unsigned count = size.x * size.y * size.z;
  // Shared memory starts as NaN, and is followed by a guard that must stay so.
  const size_t bytes = (grid.shared + kGuard + 1023) / 1024 * 1024;
  auto* shared = static_cast<unsigned char*>(memset(aligned_alloc(1024, bytes), 0xff, bytes));
  const Dim block = {unsigned(number % all.x), unsigned(number / all.x % all.y),
                     unsigned(number / all.x / all.y)};
  place = {{}, block, size, all, shared, 0, 0};
  if (!grid.memories.empty()) grid.memories[number] = shared;
  own.fibers.assign(count, Fiber{});
  for (unsigned n = 0; n < count; ++n) {
    // The tops are staggered, so that the stacks do not compete for the same lines of the cache.
    void** top = reinterpret_cast<void**>(own.stacks + (n + 1) * kStack - n % 64 * 320);
    top[-2] = reinterpret_cast<void*>(start);
    own.fibers[n].stack = top - 8;
    own.fibers[n].index = {n % size.x, n / size.x % size.y, n / size.x / size.y};
  }
  const int warps = (count + 31) / 32;
  const bool reverse = number % 2;
  while (!grid.error) {
    for (int n = 0; n < warps; ++n) run_warp(reverse ? warps - 1 - n : n, reverse);
    bool done = true, woken = release_barriers(own.fibers), asleep = false;
    for (Fiber& f : own.fibers) {
      done &= f.state == kDone, woken |= f.state == kReady, asleep |= f.state == kAsleep;
    }
    if (woken || !asleep) grid.idle_turns = 0;
    if (woken) continue;
    // Another block of its cluster may yet open a gate.
    if (asleep && ++grid.idle_turns <= 4 * grid.finished.size()) {
      grid.pass(), grid.await(number), wake_sleepers();
      continue;
    }
    if (done || grid.error) break;
    grid.error = "deadlock: threads wait at different barriers or warp operations";
  }
  for (size_t n = grid.shared; n < bytes; ++n) {
    if (shared[n] != 0xff) grid.error = "a write past the end of dynamic shared memory";
  }
  if (!grid.memories.empty()) grid.memories[number] = nullptr;
  free(shared);
}

}  // namespace

int barrier(int id, int threads, bool vote) {
  Fiber& self = *worker->running;
  self.barrier = id, self.expected = threads, self.votes = vote;
  suspend(kAtBarrier);
  return self.votes;
}

void collective(unsigned mask, void* payload, Collective combine) {
  if (!(mask >> place.lane & 1)) fail("a lane is missing from its own mask");
  Fiber& self = *worker->running;
  self.mask = mask, self.payload = payload, self.combine = combine;
  suspend(kInWarp);
}

void sleep() { suspend(kAsleep); }

void wake_sleepers() {
  for (Fiber& f : worker->fibers) {
    if (f.state == kAsleep) f.state = kReady;
  }
}

void* in_rank(unsigned rank, const void* own) {
  const Grid& grid = *worker->grid;
  if (rank >= grid.cluster) fail("a block reaches beyond its cluster");
  unsigned char* const memory =
      grid.memories.at(worker->block / grid.cluster * grid.cluster + rank);
  if (!memory) fail("a block reaches into one that has not started, or has ended");
  return memory + (static_cast<const unsigned char*>(own) - place.shared);
}

void meet_cluster() {
  Grid& grid = *worker->grid;
  const int own = ++grid.meetings.at(worker->block);
  const auto first = grid.meetings.begin() + worker->block / grid.cluster * grid.cluster;
  while (*std::min_element(first, first + grid.cluster) < own) sleep();
}

void pass_turn() {
  Grid& grid = *worker->grid;
  if (grid.finished.empty()) fail("a block waits for others outside a cooperative launch");
  if (grid.error) fail(grid.error);
  if (++grid.idle_turns > 4 * grid.finished.size()) fail("deadlock: every block waits for another");
  grid.pass();
  grid.await(worker->block);
}

// The destination holds NaN until the copy is waited for.
void start_copy(Copy copy) {
  if ((size_t(copy.to) | size_t(copy.from)) % copy.bytes) fail("a misaligned asynchronous copy");
  memset(copy.to, 0xff, copy.bytes);
  worker->running->open.push_back(copy);
}

void commit_copies() {
  worker->running->groups.push_back(std::move(worker->running->open));
  worker->running->open.clear();
}

void finish_copies(int pending) {
  auto& groups = worker->running->groups;
  for (; int(groups.size()) > pending; groups.erase(groups.begin())) {
    for (Copy c : groups.front()) c.from ? memcpy(c.to, c.from, c.bytes) : memset(c.to, 0, c.bytes);
  }
}

void fail(const char* message) {
  worker->grid->error = message;
  suspend(kDone);
  abort();
}

}  // namespace emulator

// Called by code built with -fsanitize=alignment.
extern "C" void __ubsan_handle_type_mismatch_v1(void*, void*) {
  emulator::fail("a misaligned access");
}

// Returns an error message, or null.
extern "C" const char* run_grid(void (*entry)(void**), void** arguments, const unsigned* sizes,
                                size_t shared, bool together) {
  using namespace emulator;
  Grid grid{entry,  arguments, {sizes[0], sizes[1], sizes[2]}, {sizes[3], sizes[4], sizes[5]},
            shared, sizes[6]};
  const size_t blocks = size_t(sizes[0]) * sizes[1] * sizes[2];
  std::vector<std::thread> threads;
  if (together) grid.finished.resize(blocks), grid.woken.resize(blocks);
  if (together) grid.memories.resize(blocks), grid.meetings.resize(blocks);
  for (size_t n = 0; n < blocks && together; ++n) {
    threads.emplace_back([&grid, n] {
      grid.await(n);
      run_block(grid, n);
      grid.finished[n] = true;
      grid.pass();
    });
  }
  for (std::thread& thread : threads) thread.join();
  for (size_t n = 0; n < blocks && !together && !grid.error; ++n) run_block(grid, n);
  return grid.error;
}
