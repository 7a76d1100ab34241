// Stand-ins for boxes.cuh, and for the products of boxes in warpgroups.cuh.
//
// A load is done at once, and a product or a store only when it is waited for. So a stage or a
// strip that is handed on too early gives a wrong result.
#pragma once

struct BoxMap {
  unsigned char* address;
  long long sizes[3], strides[2], lines, unused[9];

  // Calls f(the element in shared memory, that in the array or null).
  template <class F>
  void each(const void* shared, int inner, int outer, int batch, F f) const {
    if (size_t(shared) % 128 || size_t(address) % 16) emulator::fail("a misaligned box");
    for (int n = 0; n < 64 * lines; ++n) {
      const long long i = outer + n / 64, j = inner + n % 64;
      const bool within = j < sizes[0] && i < sizes[1] && batch < sizes[2];
      unsigned char* const far = address + batch * strides[1] + i * strides[0] + 2 * j;
      const size_t near = size_t(shared) + 2 * n;
      f(*(unsigned short*)(near ^ (near >> 3 & 0x70)), within ? (unsigned short*)far : nullptr);
    }
  }
};

template <class T>
T* in_rank(int rank, T* own) {
  return static_cast<T*>(emulator::in_rank(rank, own));
}

struct Gate {
  int bytes;
  unsigned char arrivals, awaited, parity;

  void prepare(int count) { *this = {0, (unsigned char)count, (unsigned char)count, 0}; }
  void arrive() { --awaited, settle(); }
  void arrive_in(int rank) { in_rank(rank, this)->arrive(); }
  void arrive_expecting(int more) { bytes += more, arrive(); }
  void await(int ended) {
    while (parity == ended) emulator::sleep();
  }
  void settle() {
    if (awaited == 0 && bytes == 0) awaited = arrivals, parity ^= 1, emulator::wake_sleepers();
  }
};

inline void load_box(void* shared, const BoxMap& map, int inner, int outer, int batch, Gate& gate) {
  map.each(shared, inner, outer, batch, [](auto& near, auto* far) { near = far ? *far : 0; });
  gate.bytes -= 128 * map.lines, gate.settle();
}

inline void load_box_for(int blocks, void* shared, const BoxMap& map, int inner, int outer,
                         int batch, Gate& gate) {
  for (int rank = 0; blocks >> rank; ++rank) {
    if (!(blocks >> rank & 1)) continue;
    load_box(in_rank(rank, shared), map, inner, outer, batch, *in_rank(rank, &gate));
  }
}

inline void load_in_order(unsigned (&words)[4], const void* p) { __builtin_memcpy(words, p, 16); }

inline void keep_order(const void*, int) {}

inline void prefetch_map(const BoxMap&) {}

inline void cluster_barrier() {
  __syncthreads();
  if (threadIdx.x == 0) emulator::meet_cluster();
  __syncthreads();
}

inline void cluster_sync() { cluster_barrier(); }

// What a thread has started and not yet waited for.
template <class Work>
struct Backlog {
  Work items[8];
  int count;

  static Backlog& own() {
    static thread_local Backlog all[1024];
    return all[threadIdx.x];
  }

  void push(Work work) { items[count++] = work; }

  template <class F>
  void finish(int pending, F f) {
    for (; count > pending; memmove(items, items + 1, --count * sizeof(Work))) f(items[0]);
  }
};

template <bool Transposed>
void store_matrices(void* shared, const unsigned (&r)[4]) {
  if (size_t(shared) % 16) emulator::fail("a misaligned row in store_matrices");
  struct Lane {
    const unsigned* r;
    unsigned short* row;
  } own{r, static_cast<unsigned short*>(shared)};
  emulator::collective(~0u, &own, [](void** payloads) {
    Lane** lanes = reinterpret_cast<Lane**>(payloads);
    for (int n = 0; n < 4 * 64; ++n) {
      const int m = n / 64, i = n / 8 % 8, j = n % 8;
      lanes[8 * m + (Transposed ? j : i)]->row[Transposed ? i : j] =
          lanes[4 * i + j / 2]->r[m] >> j % 2 * 16;
    }
  });
}

struct BoxStore {
  const void* shared;
  const BoxMap* map;
  int inner, outer, batch;
};

inline void store_box(const void* shared, const BoxMap& map, int inner, int outer, int batch) {
  Backlog<BoxStore>::own().push({shared, &map, inner, outer, batch});
}

template <int Pending>
void await_stores() {
  Backlog<BoxStore>::own().finish(Pending, [](BoxStore s) {
    s.map->each(s.shared, s.inner, s.outer, s.batch, [](auto& near, auto* far) {
      if (far) *far = near;
    });
  });
}

struct BoxPlace {
  const void* start;

  explicit BoxPlace(const void* p) : start(p) {}
  BoxPlace operator+(int bytes) const { return BoxPlace(static_cast<const char*>(start) + bytes); }
};

template <bool IsHalf, bool AAcross, bool BAcross, int Bands, int N>
void multiply_boxes(float (&d)[Bands][N], BoxPlace a, BoxPlace b, bool adds) {
  if (!adds) __builtin_memset(d, 0, sizeof d);
  const auto factor = IsHalf ? emulator::kFloat16 : emulator::kBFloat16;
  Backlog<emulator::GroupProduct>::own().push(
      {nullptr, {a.start, 128, AAcross}, {b.start, 128, BAcross}, factor, 0, 2 * N, 64});
}

template <int Pending, int Bands, int N>
void await_boxes(float (&d)[Bands][N]) {
  Backlog<emulator::GroupProduct>::own().finish(Pending, [&](auto product) {
    for (int band = 0; band < Bands; ++band) {
      product.d = d[band], product.row = 64 * band;
      emulator::multiply_group(product);
    }
  });
  __syncwarp();
}

template <int Count>
void keep_registers() {}
template <int Count>
void take_registers() {}
