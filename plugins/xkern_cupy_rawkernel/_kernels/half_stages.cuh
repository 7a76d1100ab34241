// The ring of stages of a half-precision product, and the warps that fill and watch it.
//
// In each round a stage is filled, and then emptied by the warps that multiply and those that
// watch it. Watchers report once for a tile, and a report's place is free when it is heard.
#pragma once

#include "boxes.cuh"
#include "half_census.cuh"
#include "pair_problem.cuh"
#include "warpgroups.cuh"

constexpr int kChunk = 64, kGroupThreads = 128, kWatchers = 3, kReports = 2, kMostBlocks = 144;
// The bytes of one point and of 64 in a chunk, and of a warp's 16 rows in 64 columns of the result.
constexpr int kLineBytes = 128, kSquareBytes = 64 * kLineBytes, kStripBytes = 16 * kLineBytes;

// What keeps subnormal factors from spoiling a sum.
enum Guard {
  kWatched,  // Bfloat16, as in `pair_subnormals.cuh`.
  kWidened,  // Float16, as in `half_widened.cuh`.
  kCounted,  // As in `half_census.cuh`.
  kRetaken,  // As in `half_retaking.cuh`.
};

// Divides numbers under 2^31, in a tenth of the time that a division takes.
struct Divisor {
  i64 value, multiplier, shift;

  // Gives the quotient, and leaves the remainder.
  DEVICE u32 take(u32& n) const {
    const u32 quotient = u64(n) * u32(multiplier) >> u32(shift);
    n -= quotient * u32(value);
    return quotient;
  }
};

// The fields are described in `_pair_halves.py`.
struct Course {
  i64 tiles, run, lead, boxed, x_bytes, y_bytes, censuses, counters;
  Divisor problem, band, widths[2], down;
  u32 firsts[kMostBlocks];

  // Working it out would delay the first copy by a quarter of a microsecond.
  DEVICE Place first(u32 n) const {
    const u32 all = firsts[n];
    return {all & 0xff, all >> 8 & 0xff, all >> 16 & 0xff, all >> 24};
  }

  // As `place_of`.
  DEVICE Place place(u32 n, const Problem& p) const {
    const u32 batch = problem.take(n), first = band.take(n) * u32(p.band);
    u32 row = first + u32(p.band) > u32(p.segments) ? widths[1].take(n) : widths[0].take(n);
    const u32 pass = down.take(row);
    return {batch, first + n, row, pass};
  }
};

// If Across, neighbouring addresses have points rather than features. Columns is a multiple of 16,
// or of 64 if YAcross.
//
// A cluster has Down by Beside neighbouring tiles. Blocks with points in common each copy a share
// of those for all, which spares L2. In a census, a watcher reads so many rows and columns.
template <class T, Guard G, bool XAcross, bool YAcross, int Rows, int Columns, int Stages,
          int Strips, int Down = 1, int Beside = 1, int XShare = 0, int YShare = 0>
struct HalfTile {
  static constexpr Guard kGuard = G;
  static constexpr bool kIsFloat16 = kSame<T, Half>, kBoxed = true;
  static constexpr bool kWatches = !kIsFloat16 && G != kCounted,
                        kScales = kIsFloat16 && G == kRetaken;
  static constexpr int kXShare = XShare, kYShare = YShare;
  static constexpr bool kXAcross = XAcross, kYAcross = YAcross;
  static constexpr int kRows = Rows, kColumns = Columns;
  // A warpgroup has so many bands of 64 rows.
  static constexpr int kBands = Rows > 192 ? 2 : 1, kGroups = Rows / 64 / kBands;
  static constexpr int kStages = Stages, kStrips = Strips, kThreads = (kGroups + 1) * kGroupThreads;
  // So many watchers share a stage. With many stages of bfloat16 they take turns instead, as
  // hearing of one and reading from it takes longer than multiplying it.
  static constexpr int kSharers = !kWatches || Stages < 6 ? kWatchers : 1;
  static constexpr int kDown = Down, kBeside = Beside, kBlocks = Down * Beside;
  // The blocks that have points in common with one, which is among them.
  static constexpr int kPartners = Down + Beside - 1;

  struct Shared {
    struct Stage {
      u8 x[Rows * kLineBytes], y[Columns * kLineBytes];
    } stages[Stages];
    u8 strips[4 * kGroups][Strips][kStripBytes];
    Gate filled[Stages], scaled[Stages], emptied[Stages], reported[kReports], heard[kReports];
    float findings[kReports][kWatchers];
    Census census;
    int partner;
  };

  static DEVICE Shared& shared() { return *dynamic_shared<Shared>(); }
  // This block's place in its cluster.
  static DEVICE int down() { return blockIdx.x / Beside % Down; }
  static DEVICE int beside() { return blockIdx.x % Beside; }
  static DEVICE int row(int warp, int band) {
    return 64 * (warp / 4 * kBands + band) + warp % 4 * 16;
  }

  // For so many of a block's arrivals after reading a stage, and after writing it. One thread calls
  // it, as several lanes would take turns, each with a fence of its own.
  static DEVICE void prepare_gates(int readers, int writers = 1) {
    for (Gate& gate : shared().filled) gate.prepare(writers);
    for (Gate& gate : shared().emptied) gate.prepare(readers * kPartners);
  }

  static DEVICE Gate& ready(int stage) {
    return (kScales ? shared().scaled : shared().filled)[stage];
  }

  // The warp has read a stage for the last time.
  static DEVICE void release(int stage) {
    const int lane = threadIdx.x % kWarp;
    if (kBlocks == 1 && lane == 0) shared().emptied[stage].arrive();
    if (kBlocks == 1 || lane >= kPartners) return;
    const u32 further = lane < Beside ? 0 : lane + 1 - Beside;
    shared().emptied[stage].arrive_in((down() + further) % Down * Beside +
                                      (further ? beside() : lane));
  }

  // This block's part of a tile of its cluster, which may have no rows or no columns. The window
  // is the whole matrix. Tensor cores would wait for steps in 64 bits.
  static DEVICE Task task(const Window& w, const Problem& p, Place place) {
    const int row = (place.row * Down + down()) * Rows;
    const int column = (place.segment * Beside + beside()) * Columns;
    const int rows = min(int(p.rows) - row, Rows), columns = min(int(p.columns) - column, Columns);
    return {w, p, place, row, column, rows, columns};
  }
};

// Where a thread's nth sum lies in its tile, if its warp has the 16 rows from `row` on.
struct Spot {
  int i, j;

  DEVICE Spot(int row, int n)
      : i(row + n % 4 / 2 * 8 + threadIdx.x % kWarp / 4),
        j(n / 4 * 8 + threadIdx.x % 4 * 2 + n % 2) {}

  DEVICE bool is_in(const Task& task) const { return i < task.rows & j < task.columns; }
};

// A place in the ring, and the parity of its round.
template <int Stages>
struct Turn {
  int stage = 0, parity = 0;

  DEVICE void advance() {
    if (++stage == Stages) stage = 0, parity ^= 1;
  }
};

DEVICE int features_of(const Task& task) {
  const int width = task.p.pass_width;
  return min(int(task.p.features) - task.pass * width, width);
}

DEVICE int chunks_of(const Task& task) { return u32(features_of(task) + kChunk - 1) / kChunk; }

DEVICE int batch_in(const Task& task, Slot slot) {
  return task.p.strides[slot].batch ? task.batch : 0;
}

// This block's share of one side of a stage.
template <class Tile, Slot Side>
DEVICE void load_points(u8* to, const BoxMap& map, int point, int feature, int batch, Gate& gate) {
  constexpr bool kAcross = Side == kX ? Tile::kXAcross : Tile::kYAcross;
  constexpr int kCount = Side == kX ? Tile::kRows : Tile::kColumns;
  constexpr int kBlocks = Side == kX ? Tile::kBeside : Tile::kDown,
                kLines = kAcross ? kChunk : kCount;
  static_assert(kLines % kBlocks == 0);
  // The bits of the blocks in a cluster's first row, and in its first column.
  constexpr int kRow = (1 << Tile::kBeside) - 1, kColumn = ((1 << Tile::kBlocks) - 1) / kRow;
  const int blocks = Side == kX ? kRow << Tile::down() * Tile::kBeside : kColumn << Tile::beside();
  const int skipped = (Side == kX ? Tile::beside() : Tile::down()) * (kLines / kBlocks);
#pragma unroll
  for (int n = 0; n < (kAcross ? kCount / 64 : 1); ++n) {
    const int inner = kAcross ? point + 64 * n : feature, outer = kAcross ? feature : point;
    u8* const box = to + n * kSquareBytes + skipped * kLineBytes;
    if constexpr (kBlocks > 1) {
      load_box_for(blocks, box, map, inner, outer + skipped, batch, gate);
    } else {
      load_box(box, map, inner, outer, batch, gate);
    }
  }
}

template <class Tile>
DEVICE void load_tile(const Task& task, const BoxMap& x, const BoxMap& y, int stage_bytes,
                      Turn<Tile::kStages>& turn) {
  auto& shared = Tile::shared();
  const int first = task.pass * int(task.p.pass_width), end = first + chunks_of(task) * kChunk;
  const int x_batch = batch_in(task, kX), y_batch = batch_in(task, kY);
#pragma unroll 1
  for (int k = first; k < end; k += kChunk, turn.advance()) {
    auto& stage = shared.stages[turn.stage];
    Gate& filled = shared.filled[turn.stage];
    shared.emptied[turn.stage].await(turn.parity ^ 1);
    filled.arrive_expecting(stage_bytes);
    load_points<Tile, kX>(stage.x, x, task.row, k, x_batch, filled);
    load_points<Tile, kY>(stage.y, y, task.column, k, y_batch, filled);
  }
}

using Piece = Vector<u32, 4>;

// Calls fetch(n, piece) and use(n, piece) for each n below Count, with a few fetched ahead. If
// registers are Scarce, the compiler must be kept from waiting for each load in turn: while tensor
// cores work, one takes about 80 cycles.
template <int Count, bool Scarce, class Fetch, class Use>
DEVICE void read_ahead(const void* stage, Fetch fetch, Use use) {
  constexpr int kAhead = Scarce ? 3 : 4;
  Piece pieces[kAhead];
#pragma unroll
  for (int n = 0; n < Count + kAhead; ++n) {
    if (n >= kAhead) use(n - kAhead, pieces[n % kAhead]);
    if (n < Count) fetch(n, pieces[n % kAhead]);
    if (Scarce && n + 1 >= kAhead && n < Count) keep_order(stage, n);
  }
}

// Calls look(stage) for each of a tile's chunks. A watcher skips those that are not its turn.
template <class Tile, class F>
DEVICE void visit_stages(const Task& task, Turn<Tile::kStages>& turn, F look, int watcher = -1) {
#pragma unroll 1
  for (int chunks = chunks_of(task); chunks > 0; --chunks, turn.advance()) {
    if (Tile::kSharers == 1 && watcher >= 0 && u32(turn.stage) % kWatchers != watcher) continue;
    Tile::shared().filled[turn.stage].await(turn.parity);
    look(Tile::shared().stages[turn.stage]);
    __syncwarp();
    Tile::release(turn.stage);
  }
}

// A report is the greatest of the watchers' findings, none of which is negative.
template <class Tile>
DEVICE void write_report(float finding, int watcher, Turn<kReports>& report) {
  const int greatest = __reduce_max_sync(kAllLanes, __float_as_int(finding));
  if (threadIdx.x % kWarp == 0) {
    Tile::shared().heard[report.stage].await(report.parity ^ 1);
    Tile::shared().findings[report.stage][watcher] = __int_as_float(greatest);
    Tile::shared().reported[report.stage].arrive();
  }
  report.advance();
}

template <class Tile>
DEVICE float read_report(Turn<kReports>& report) {
  float greatest = 0;
  if (threadIdx.x % kWarp == 0) {
    Tile::shared().reported[report.stage].await(report.parity);
    for (const float seen : Tile::shared().findings[report.stage]) greatest = max(greatest, seen);
    Tile::shared().heard[report.stage].arrive();
  }
  report.advance();
  return __shfl_sync(kAllLanes, greatest, 0);
}

// The whole block calls it first.
template <class Tile>
DEVICE void prepare_stages(int warp) {
  auto& shared = Tile::shared();
  if (warp == 0 && is_elected()) {
    Tile::prepare_gates(4 * Tile::kGroups +
                        (Tile::kWatches || Tile::kGuard == kCounted) * Tile::kSharers);
    if constexpr (Tile::kWatches) {
      for (Gate& gate : shared.reported) gate.prepare(kWatchers);
      for (Gate& gate : shared.heard) gate.prepare(4 * Tile::kGroups);
    } else if constexpr (Tile::kScales) {
      for (Gate& gate : shared.scaled) gate.prepare(kWatchers * kWarp);
    }
    publish_to_warpgroups();
  }
  if (Tile::kGuard == kCounted && threadIdx.x < Census::kWords) shared.census[threadIdx.x] = 0;
  __syncthreads();
  if constexpr (Tile::kBlocks > 1) cluster_barrier();
}
