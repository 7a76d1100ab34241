// The sums of a warp in a half-precision product.
#pragma once

#include "half_widened.cuh"

struct NoOutbox {
  DEVICE void write_next() {}
  DEVICE void write_all() {}
};

// It has 16 rows of each of its warpgroup's bands, and a thread two neighbours in each 8 by 8.
template <class Tile>
struct Sums {
  static constexpr int kBands = Tile::kBands, kCount = Tile::kColumns / 2;
  const int warp;
  float at[kBands][kCount];

  // The sums get their first values from a product, which is faster than clearing them.
  DEVICE explicit Sums(int warp) : warp(warp) {}

  DEVICE void clear() {
#pragma unroll
    for (int n = 0; n < kBands * kCount; ++n) at[n / kCount][n % kCount] = 0;
  }

  // Calls f(sums, row) for each band, with the first of the warp's rows.
  template <class F>
  DEVICE void each_band(F f) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) f(at[band], Tile::row(warp, band));
  }

  // Tensor cores truncate, and lose up to 4.75ε of a sum at every 16 features. So a Long sum is
  // taken in runs of chunks, between which its leading 16 bits are set aside.
  // The first run also writes the `outbox`, which leaves its registers for those bits.
  //
  // `look(stage)` is called while a stage is multiplied, and `ending()` while the last of a run is.
  template <bool Long, class F, class G, class B = NoOutbox>
  DEVICE void multiply(const Task& task, int longest, int lead, Turn<Tile::kStages>& turn, F look,
                       G ending, B&& outbox = {}) {
    int chunks = chunks_of(task);
    int run = Long ? min(longest - warp / 4 * lead, chunks) : chunks;
    add<true>(
        run, turn, [&](const auto& stage) { look(stage), outbox.write_next(); },
        [&] { outbox.write_all(), ending(); });
#pragma unroll 1
    while (Long && (chunks -= run) > 0) {
      u32 aside[kBands][kCount / 2];
      each_pair(aside, [](float& low, float& high, u32& leading) {
        leading = leading_pair(low, high);
        low -= __uint_as_float(leading << 16), high -= __uint_as_float(leading & 0xffff0000);
      });
      add<false>(run = min(longest, chunks), turn, look, ending);
      each_pair(aside, [](float& low, float& high, u32 leading) {
        low += __uint_as_float(leading << 16), high += __uint_as_float(leading & 0xffff0000);
      });
    }
  }

  template <bool Long, class G, class B = NoOutbox>
  DEVICE void multiply(const Task& task, const Course& course, Turn<Tile::kStages>& turn, G ending,
                       B&& outbox = {}) {
    multiply<Long>(task, course.run, course.lead, turn, [](const auto&) {}, ending, outbox);
  }

  DEVICE void multiply_widened(const Task& task, Turn<Tile::kStages>& turn) {
    clear();
    visit_stages<Tile>(task, turn, [&](const auto& stage) {
      each_band([&](auto& sums, int row) {
        if (row < task.rows) add_widened<Tile>(sums, stage.x, stage.y, row, task.columns);
      });
    });
  }

 private:
  template <class F>
  DEVICE void each_pair(u32 (&words)[kBands][kCount / 2], F f) {
#pragma unroll
    for (int band = 0; band < kBands; ++band) {
#pragma unroll
      for (int n = 0; n < kCount; n += 2) f(at[band][n], at[band][n + 1], words[band][n / 2]);
    }
  }

  template <bool First, class F, class G>
  DEVICE void add(int chunks, Turn<Tile::kStages>& turn, F look, G ending) {
    constexpr int kStageBytes = sizeof(typename Tile::Shared::Stage);
    const int own_rows = Tile::kGroups > 1 ? warp / 4 * kBands * kSquareBytes : 0;
    // Working it out from the stage would take a long chain of steps between two chunks.
    BoxPlace place(Tile::shared().stages[turn.stage].x);
    int last = 0;
    // A path without any product would make the compiler wait for each of them.
#pragma unroll 1
    for (int chunk = 0; chunk == 0 || chunk < chunks; ++chunk) {
      const int stage = turn.stage;
      Tile::ready(stage).await(turn.parity);
      multiply_boxes<Tile::kIsFloat16, Tile::kXAcross, Tile::kYAcross>(
          at, place + own_rows, place + Tile::kRows * kLineBytes, !First || chunk > 0);
      turn.advance();
      place = place + (turn.stage ? 1 : 1 - Tile::kStages) * kStageBytes;
      await_boxes<1>(at);
      if (chunk) Tile::release(last);
      look(Tile::shared().stages[last = stage]);
    }
    ending();
    await_boxes<0>(at);
    Tile::release(last);
  }
};
