// The pair primitives for any number of features and vectors.
//
// A block of 256 threads takes 128 rows and walks along a segment of columns, a tile at a time. A
// source leaves each tile's s in registers, and a sink turns it into the result. The tile's
// features come in chunks through two stages of shared memory: one is read while the other fills. A
// moment walks through the chunks a second time, to multiply by the points.
#include "pair_differences.cuh"
#include "pair_expansion.cuh"
#include "pair_sinks.cuh"

template <class Source, class Drain, int Blocks>
__global__ void __launch_bounds__(kTileThreads, Blocks)
    pair_tiles(const __grid_constant__ Window window, const __grid_constant__ Problem problem) {
  using P = typename Source::P;
  using T = typename P::T;
  using Values = typename Source::Values;
  constexpr int kColumns = Source::kColumns;

  Task task(window, problem, kTileRows);
  if (Drain::kIsMatrix && problem.symmetric && task.column < task.row) {
    task.columns -= min(task.row - task.column, i64(task.columns));
    task.column = task.row;
  }
  if (task.is_empty()) return;
  if (problem.verdicts >= 0 &&
      in_scratch<int>(window, problem.verdicts)[task.local_batch] != Source::kExpands) {
    return;
  }

  T* const offsets = dynamic_shared<T>();
  u8* const shared = reinterpret_cast<u8*>(offsets + 2 * kColumns);
  const P profile(task, Source::kMayDefer);
  Source source(task, profile, shared);
  Drain sink(task, profile, shared + source.shared_bytes());

  const int chunks = source.chunks(), tiles = (task.columns + kColumns - 1) / kColumns;
  const int steps = Drain::kIsMoment && chunks > 1 ? 2 * chunks : chunks;
  auto tile_at = [&](int number) {
    return Tile<T>{task.column + number * kColumns, min(task.columns - number * kColumns, kColumns),
                   number, offsets + number % 2 * kColumns};
  };
  auto fetch = [&](int number, int step, int slot) {
    const Tile<T> tile = tile_at(number);
    source.fetch(tile, step < chunks ? step : step - chunks, slot, step < chunks);
    if (step == 0) {
      sink.fetch(tile);
      if (P::kOffsets && window.arrays[kC]) {
        stage_panel<kColumns>(offsets + number % 2 * kColumns, task[kC], tile.first, tile.count, 0,
                              1, 1);
      }
    }
    copy_commit();
  };

  int slot = 1;
  // Waits for the given step, and starts to fetch the one after it.
  auto advance = [&](int number, int step) {
    copy_wait<0>();
    if (Source::kExpands) publish_to_tensor_cores();
    __syncthreads();  // This stage is whole, and everyone has left the other.
    const bool last = step + 1 == steps;
    if (number + last < tiles) fetch(number + last, last ? 0 : step + 1, slot);
    slot ^= 1;
  };

  if (P::kOffsets && !window.arrays[kC] && threadIdx.x < 2 * kColumns) offsets[threadIdx.x] = 0;
  fetch(0, 0, 0);
#pragma unroll 1
  for (int number = 0; number < tiles; ++number) {
    const Tile<T> tile = tile_at(number);
    Values s;
    advance(number, 0);
    source.add(s, 0, slot);
#pragma unroll 1
    for (int chunk = 1; chunk < chunks; ++chunk) {
      advance(number, chunk);
      source.add(s, chunk, slot);
    }
    source.complete(s, tile);
    if constexpr (Drain::kIsMatrix && Source::kExpands && !P::kDot) {
      if (problem.symmetric && tile.first == task.row) {
        Values::each([&](int r, int n) {
          if (Values::column(n) == own_row(r) && s(r, n) == s(r, n)) s(r, n) = 0;
        });
      }
    }
    if (tile.count < kColumns) {
      Values::each([&](int r, int n) {
        if (Values::column(n) >= tile.count) s(r, n) = P::padding();
      });
    }
    if (Source::kExpands || warp_row() < task.rows) sink.consume(s, tile);
    if constexpr (Drain::kIsMoment) {
      source.begin_moment(s, tile);
#pragma unroll 1
      for (int chunk = 0; chunk < chunks; ++chunk) {
        if (chunks > 1) advance(number, chunks + chunk);
        source.add_moment(s, tile, chunk, slot);
      }
    }
  }
  sink.finish();
  if constexpr (Drain::kIsMoment) source.finish_moment();
}
