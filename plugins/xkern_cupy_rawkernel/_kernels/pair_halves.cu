// A matrix of a dot form from float16 or bfloat16 points, on Hopper's tensor cores.
//
// A block stays on its multiprocessor and takes tiles in turn. One thread copies chunks of 64
// features into a ring of stages, three warps watch for subnormal values, and each of the
// other warpgroups multiplies 64 rows. Products are exact, and sums are in float32. If Sliced, they
// go to scratch for `pair_join`.
#include "half_factors.cuh"
#include "half_widened.cuh"
#include "pair_profiles.cuh"

// A warp's sums of 16 rows. A thread has two neighbours in each block of 8 by 8.
template <class Tile, bool Long>
struct Sums {
  static constexpr int kCount = Tile::kColumns / 2;
  const int warp;
  float at[kCount] = {};

  // Tensor cores truncate, and lose up to 4.75ε of a sum at every 16 features. So a Long sum is
  // taken in runs of chunks, between which its leading 16 bits are set aside.
  DEVICE void multiply(const Task& task, const Course& course, Turn<Tile::kStages>& turn) {
    int chunks = chunks_of(task);
    if constexpr (Long) {
      u32 aside[kCount / 2] = {};
#pragma unroll 1
      for (int next = course.run - warp / 4 * course.lead;; next = course.run) {
        add(min(next, chunks), turn);
#pragma unroll
        for (int n = 0; n < kCount; ++n) {
          at[n] += __uint_as_float(n % 2 ? aside[n / 2] & 0xffff0000 : aside[n / 2] << 16);
        }
        if ((chunks -= next) <= 0) return;
#pragma unroll
        for (int n = 0; n < kCount; n += 2) aside[n / 2] = split(at[n]) >> 16 | split(at[n + 1]);
      }
    } else {
      add(chunks, turn);
    }
  }

  // The same from float16 points, which `pair_lift.cu` has scaled.
  DEVICE void take_lifted(const Task& task, const Course& course, Turn<Tile::kStages>& turn,
                          bool widened) {
    auto take = [&] {
      if (!widened) return multiply(task, course, turn);
      visit_stages<Tile>(task, turn,
                         [&](const auto& stage) { add_widened<Tile>(at, stage.x, stage.y, warp); });
    };
    // A Long sum has no registers to spare, and its time hides that of reading the factors.
    if constexpr (Long) take();
    const Factors<Tile::kColumns> factors(task, course, warp);
    if constexpr (!Long) take();
    factors.lower(at);
  }

  // Takes again those of bfloat16 that a subnormal factor leaves in doubt.
  DEVICE void repair(const Task& task, float gamma, float partner) {
    const float limit = doubtful_below(partner, task, gamma);
    if (limit == 0) return;
    volatile float sums[kCount];  // Indexed at run time, so that the code is not repeated.
#pragma unroll
    for (int n = 0; n < kCount; ++n) sums[n] = at[n];
#pragma unroll 1
    for (int n = 0; n < kCount; ++n) {
      const int lane = threadIdx.x % kWarp, i = 16 * warp + n % 4 / 2 * 8 + lane / 4;
      const int j = n / 4 * 8 + lane % 4 * 2 + n % 2;
      if (i < task.rows && j < task.columns && fabs(sums[n]) < limit)
        sums[n] = settled(sums[n], task, gamma, i, j);
    }
#pragma unroll
    for (int n = 0; n < kCount; ++n) at[n] = sums[n];
  }

  // Straight from the registers, which give whole sectors of float32.
  template <class F>
  DEVICE void write_wide(const Task& task, const Array& out, F value) const {
    const int lane = threadIdx.x % kWarp, row = 16 * warp + lane / 4, column = lane % 4 * 2;
    float* const own =
        static_cast<float*>(out.data) + out.index(task.row + row, task.column + column);
    const bool paired = out.inner == 1 && (out.row | task.columns | u64(own) / 4) % 2 == 0;
#pragma unroll
    for (int n = 0; n < kCount; n += 2) {
      const int i = n % 4 * 4, j = n / 4 * 8;
      if (row + i >= task.rows || column + j >= task.columns) continue;
      const float two[2] = {value(at[n]), value(at[n + 1])};
      float* const place = own + i * out.row + j * out.inner;
      if (paired) {
        store_vector(place, two);
      } else {
        *place = two[0];
        if (column + j + 1 < task.columns) place[out.inner] = two[1];
      }
    }
  }

  // Through strips in shared memory. With a map, they are copied out while the next tile starts.
  template <class F>
  DEVICE void write_narrow(const Task& task, const BoxMap* map, F value, u32& strips) const {
    const int lane = threadIdx.x % kWarp;
    if (16 * warp >= task.rows) return;
#pragma unroll
    for (int first = 0; first < Tile::kColumns; first += 64) {
      if (first >= task.columns) break;
      u8* const strip = Tile::shared().strips[warp][strips++ % Tile::kStrips];
      if (lane == 0) await_stores<Tile::kStrips - 1>();
      __syncwarp();
#pragma unroll
      for (int n = 0; n < 32; n += 2) {
        const float low = value(at[first / 2 + n]), high = value(at[first / 2 + n + 1]);
        *reinterpret_cast<u32*>(strip + swizzled(n % 4 * 4 + lane / 4, n / 4 * 16 + lane % 4 * 4)) =
            Tile::kIsFloat16 ? half_pair(low, high) : bfloat_pair(low, high);
      }
      publish_to_warpgroups();
      __syncwarp();
      if (!map) {
        write_strip(task, strip, 16 * warp, first);
      } else if (lane == 0) {
        store_box(strip, *map, task.column + first, task.row + 16 * warp, batch_in(task, kResult));
      }
    }
  }

 private:
  // Gives the leading 16 bits of a sum, and leaves it the rest.
  static DEVICE u32 split(float& sum) {
    const float leading = __uint_as_float(__float_as_uint(sum) & 0xffff0000);
    sum = sum == leading ? 0 : sum - leading;  // It may be infinite.
    return __float_as_uint(leading);
  }

  DEVICE void add(int chunks, Turn<Tile::kStages>& turn) {
    auto& shared = Tile::shared();
    Turn<Tile::kStages> last;
#pragma unroll 1
    for (int chunk = 0; chunk < chunks; ++chunk, last = turn, turn.advance()) {
      const auto& stage = shared.stages[turn.stage];
      shared.filled[turn.stage].await(turn.parity);
      multiply_boxes<Tile::kIsFloat16, Tile::kXAcross, Tile::kYAcross>(
          at, stage.x + warp / 4 * kSquareBytes, stage.y);
      await_boxes<1>(at);
      if (chunk) Tile::release(last.stage);
    }
    await_boxes<0>(at);
    Tile::release(last.stage);
  }

  static DEVICE void write_strip(const Task& task, const u8* strip, int row, int column) {
    const Array out = task[kResult];
    const int lane = threadIdx.x % kWarp, rows = min(task.rows - row, 16);
    u16* const corner =
        static_cast<u16*>(out.data) + out.index(task.row + row, task.column + column);
#pragma unroll 1
    for (int j = lane; j < min(task.columns - column, 64); j += kWarp) {
#pragma unroll 8
      for (int i = 0; i < rows; ++i) {
        corner[i * out.row + j * out.inner] =
            *reinterpret_cast<const u16*>(strip + swizzled(i, 2 * j));
      }
    }
  }
};

// Of float16, the report says beforehand whether any value is subnormal. Of bfloat16, it gives
// afterwards at least the size of each finite factor that has met such a value.
template <class Tile>
DEVICE void watch_tile(const Task& task, const Course& course, int watcher,
                       Turn<Tile::kStages>& turn, Turn<kReports>& report) {
  if constexpr (Tile::kIsFloat16) {
    write_report<Tile>(has_kept_subnormal(task, course, watcher), watcher, report);
  } else {
    float partner = 0;
    visit_stages<Tile>(task, turn, [&](const auto& stage) {
      partner = max(partner, partner_in<sizeof stage.x>(watcher, stage.x, stage.y, course.y_bytes,
                                                        task.p.features));
    });
    write_report<Tile>(partner, watcher, report);
  }
}

template <class P, class Tile, class Out, bool Sliced, bool Long>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    pair_halves(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
                const __grid_constant__ Course course, const __grid_constant__ BoxMap x,
                const __grid_constant__ BoxMap y, const __grid_constant__ BoxMap result) {
  await_earlier();
  if (threadIdx.x == kWarp) prefetch_map(x), prefetch_map(y), prefetch_map(result);
  prepare_stages<Tile>(course.x_bytes);
  const u32 first = blockIdx.x / Tile::kBlocks, step = gridDim.x / Tile::kBlocks;
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - 4;
  // The watchers have the registers that the sums can spare, for loads that are under way.
  constexpr bool kNeedsRegisters = Tile::kGroups > 1, kTwo = Tile::kGroups == 2;
  constexpr bool kCrowded = Long && Tile::kGroups * Tile::kColumns > 384;
  constexpr int kForSums = kTwo ? (kCrowded ? 232 : 208) : (kCrowded ? 160 : 144);
  Turn<Tile::kStages> turn;
  Turn<kReports> report;
  if (warp < 0) {
    if constexpr (kNeedsRegisters) keep_registers<(kTwo ? 504 : 512) - Tile::kGroups * kForSums>();
    for (u32 n = first; warp >= -kWatchers && n < course.tiles; n += step) {
      watch_tile<Tile>(Tile::task(window, problem, course, n), course, warp + kWatchers, turn,
                       report);
    }
    for (u32 n = first; threadIdx.x == 0 && n < course.tiles; n += step) {
      load_tile<Tile>(Tile::task(window, problem, course, n), x, y, course.x_bytes + course.y_bytes,
                      turn);
    }
    // The block stays until the other one has been at its gates for the last time.
    for (int n = 0; Tile::kBlocks > 1 && threadIdx.x == 0 && n < Tile::kStages;
         ++n, turn.advance()) {
      Tile::shared().emptied[turn.stage].await(turn.parity ^ 1);
    }
  } else {
    if constexpr (kNeedsRegisters) take_registers<kForSums>();
    u32 strips = 0;
#pragma unroll 1
    for (u32 n = first; n < course.tiles; n += step) {
      const Task task = Tile::task(window, problem, course, n);
      Sums<Tile, Long> sums{warp};
      if constexpr (Tile::kIsFloat16) {
        sums.take_lifted(task, course, turn, read_report<Tile>(report) > 0);
      } else {
        sums.multiply(task, course, turn);
      }
      const P profile(task, false);
      if constexpr (!Tile::kIsFloat16) sums.repair(task, profile.unit, read_report<Tile>(report));
      auto value = [&](float sum) { return Sliced ? sum : profile.value(sum, 0); };
      if constexpr (kSame<Out, float>) {
        sums.write_wide(task, Sliced ? part_of(task) : task[kResult], value);
      } else {
        sums.write_narrow(task, course.boxed ? &result : nullptr, value, strips);
      }
    }
    if (threadIdx.x % kWarp == 0) await_stores<0>();
  }
}
