// The pair primitives for any number of features and vectors.
//
// A block of 256 threads takes 128 rows and walks along a segment of columns, a tile at a time. A
// source leaves each tile's s in registers, and a sink turns it into the result. The features come
// in chunks through stages of shared memory: one is read while the next fills. A moment walks
// through the chunks a second time, to multiply by the points; that of a linear profile needs no s,
// and walks only once.
//
// A source with three stages has a single chunk, and its two warpgroups take turns: they meet the
// barrier at different points, so that one evaluates the profile while the other multiplies.
#include "pair_differences.cuh"
#include "pair_double_expansion.cuh"
#include "pair_double_products.cuh"
#include "pair_expanded_moment.cuh"
#include "pair_kept.cuh"
#include "pair_plain_stages.cuh"
#include "pair_products.cuh"
#include "pair_sinks.cuh"

// Whether the source goes straight to the exponents of the log form.
template <class Source, class Drain>
constexpr bool kExponents = Source::kGivesExponents && Drain::kIsLog;

// The steps of the `PlainStages` that a source may give way to, if any.
template <class Source>
constexpr int kPlainSteps = 0;
template <template <class, int, bool, bool, int> class Split, class P, int Steps>
constexpr int kPlainSteps<Split<P, Steps, false, true, 2>> = P::kDot * Steps;

// Sets what the source cannot know: a symmetric matrix's diagonal, a bound, and the columns past
// the end.
template <class Source, class Drain, class Values, class T>
DEVICE void set_edges(Values& s, const Task& task, const Tile<T>& tile) {
  using P = typename Source::P;
  if (Drain::kIsMatrix && Source::kExpands && !P::kDot && task.p.symmetric &&
      tile.first == task.row) {
    Values::each([&](int r, int n) {
      if (Values::column(n) == own_row(r) && s(r, n) == s(r, n)) s(r, n) = 0;
    });
  }
  // A moment multiplies by s, which the expansion leaves finite.
  constexpr bool kBounded = Drain::kIsMoment && !P::kDot;
  if (kBounded && !Source::kExpands) {
    Values::each([&](int r, int n) { s(r, n) = at_most(s(r, n), P::far()); });
  }
  if (tile.count < Source::kColumns) {
    const T padding = kExponents<Source, Drain> ? -P::padding()
                      : kBounded                ? P::far()
                                                : P::padding();
    Values::each([&](int r, int n) {
      if (Values::column(n) >= tile.count) s(r, n) = padding;
    });
  }
}

// The sum of a tile's earlier chunks, which is taken out of its s after every so many. The errors
// of one very long sum could all go the same way, and exceed the bound.
template <class Values, class T, int Chunks>
struct Earlier {
  // Indexed at run time, so that it lies in local memory.
  T totals[Values::kSize];

  // Comes after `chunk` has been added.
  DEVICE void update(Values& s, int chunk, int chunks) {
    const bool last = chunk + 1 == chunks;
    if (chunk % Chunks && !last) return;
    T* const own = totals + (chunks >> 30);
#pragma unroll
    for (int n = 0; n < Values::kSize; ++n) {
      T total = chunk > Chunks ? own[n] : 0;
      carry(total, s.at[n]);
      if (last) s.at[n] = total;
      own[n] = total;
    }
  }
};

template <class Source, class Drain, int Run>
DEVICE void walk(const Task& task) {
  using P = typename Source::P;
  using T = typename P::T;
  constexpr int kColumns = Source::kColumns, kStages = Source::kStages;
  constexpr bool kTensorCores = Source::kExpands || Drain::kUsesTensorCores;
  constexpr bool kTakeTurns = kStages == 3, kMeasures = !(Drain::kIsMoment && P::kIsLinear);

  T* const offsets = reinterpret_cast<T*>(dynamic_shared<u8>() + kHeaderBytes);
  u8* const shared = reinterpret_cast<u8*>(offsets + (P::kOffsets ? kStages * kColumns : 0));
  if (kTensorCores) prepare_bulk_copies();
  const P profile(task, Source::kMayDefer);
  Source source(task, profile, shared);
  Drain sink(task, profile, shared + source.shared_bytes());

  const int chunks = source.chunks(), tiles = (task.columns + kColumns - 1) / kColumns;
  const int measured = kMeasures ? chunks : 0;
  const int steps = Drain::kIsMoment && chunks > 1 ? measured + chunks : chunks;
  auto tile_at = [&](int number) {
    const int first = number * kColumns, buffer = u32(number) % kStages;
    return Tile<T>{task.column + first, min(task.columns - first, kColumns), number, buffer,
                   offsets + buffer * kColumns};
  };
  auto fetch = [&](int number, int step, int slot) {
    const Tile<T> tile = tile_at(number);
    source.fetch(tile, step < measured ? step : step - measured, kTakeTurns ? tile.buffer : slot,
                 step < measured);
    if (step == 0) sink.fetch(tile);
    if (step == 0 && P::kOffsets && !kExponents<Source, Drain>) {
      stage_line<kColumns>(offsets + tile.buffer * kColumns, task, kC, tile.first, tile.count);
    }
    copy_commit();
    if (kTensorCores) commit_bulk();
  };

  int slot = 1;
  // Waits for the given step, and starts to fetch the one after it.
  auto advance = [&](int number, int step) {
    copy_wait<0>();
    if (kTensorCores) await_bulk(slot ^ 1);
    if constexpr (kHoldsRows<Source>) source.hold_rows();
    named_barrier(1, kTileThreads);  // This stage is whole, and everyone has left the next.
    const bool last = step + 1 == steps;
    if (number + last < tiles) fetch(number + last, last ? 0 : step + 1, slot);
    slot ^= 1;
  };

  const int own_group = kTakeTurns ? warpgroup() : 0;
  fetch(0, 0, 0);
  if (kTakeTurns) advance(0, 0);
#pragma unroll 1
  for (int number = 0; number < tiles; ++number) {
    const Tile<T> tile = tile_at(number);
    auto stage = [&] { return kTakeTurns ? tile.buffer : slot; };
    auto take_turn = [&](int group) {
      if (kTakeTurns && own_group == group && number + 1 < tiles) advance(number + 1, 0);
    };
    typename Source::Values s;
    Earlier<typename Source::Values, T, Run> earlier;
    if (!kTakeTurns) advance(number, 0);
    source.begin(tile);
    // A large product leaves only the pairs with a point out of range in doubt.
    kMeasures ? source.add(s, 0, stage()) : s.each([&](int r, int n) { s(r, n) = 0x1p60f; });
#pragma unroll 1
    for (int chunk = 1; chunk < measured; ++chunk) {
      advance(number, chunk);
      source.add(s, chunk, slot);
      if constexpr (Run > 0) earlier.update(s, chunk, chunks);
    }
    take_turn(0);
    if constexpr (kExponents<Source, Drain>) {
      if (!sink.add_below_tops(source, s, tile)) {
        source.complete_exponents(s, tile);
        set_edges<Source, Drain>(s, task, tile);
        sink.add_raising_tops(s, tile);
      }
    } else {
      source.complete(s, tile);
      set_edges<Source, Drain>(s, task, tile);
      // Float32 products need whole warpgroups.
      if ((kTensorCores && kSame<T, float>) || warp_row() < task.rows) sink.consume(s, tile);
    }
    if constexpr (Drain::kIsMoment) source.begin_moment(s, tile);
    take_turn(1);
    if constexpr (Drain::kIsMoment) {
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (chunks > 1 && measured + chunk > 0) advance(number, measured + chunk);
        source.add_moment(s, tile, chunk, stage(), sink.factors);
      }
    }
  }
  if constexpr (kExponents<Source, Drain>) {
    sink.row_offset[0] += source.row_exponent(0), sink.row_offset[1] += source.row_exponent(1);
  }
  sink.finish();
  if constexpr (Drain::kIsMoment) source.finish_moment(sink.factors);
}

// Two inlined walks of a moment make each other spill registers.
template <class Source, class Drain, int Run>
__device__ __noinline__ void walk_apart(Task task) {
  walk<Source, Drain, Run>(task);
}

// Distances with very many features give Run, the chunks that are summed plainly.
template <class Source, class Drain, int Blocks, int Run = 0>
__global__ void __launch_bounds__(kTileThreads, Blocks)
    pair_tiles(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  await_earlier();
  Task task(window, problem, kTileRows);
  if (Drain::kIsMatrix && problem.symmetric && task.column < task.row) {
    task.columns -= min(task.row - task.column, i64(task.columns));
    task.column = task.row;
  }
  if (task.is_empty() || is_declined(window, problem, task.local_batch, Source::kExpands)) return;
  if constexpr (constexpr int kSteps = kPlainSteps<Source>; kSteps > 0) {
    using Plain = PlainStages<typename Source::P, kSteps>;
    if (needs_plain_stages(task, Drain::kIsMoment)) {
      if constexpr (Drain::kIsMoment)
        return walk_apart<Plain, Drain, Run>(task);
      else
        return walk<Plain, Drain, Run>(task);
    }
  }
  walk<Source, Drain, Run>(task);
}
