// A matrix of a dot form from float16 or bfloat16 points, on Hopper's tensor cores.
//
// A block stays on its multiprocessor and takes tiles in turn. One thread copies chunks of 64
// features into a ring of stages, three warps watch for subnormal values, and each of the
// other warpgroups multiplies its bands of 64 rows. Products are exact, and sums are in float32. If
// Sliced, they go to scratch for `pair_join`.
#include "half_factors.cuh"
#include "half_results.cuh"
#include "half_sums.cuh"
#include "pair_profiles.cuh"
#include "pair_subnormals.cuh"

// Multiplies float16 points, which `pair_lift.cu` has scaled.
template <bool Long, class Tile>
DEVICE void take_lifted(Sums<Tile>& sums, const Task& task, const Course& course,
                        Turn<Tile::kStages>& turn, bool widened) {
  auto take = [&] {
    widened ? sums.multiply_widened(task, turn) : sums.template multiply<Long>(task, course, turn);
  };
  // A Long sum has no registers to spare, and its time hides that of reading the factors.
  if constexpr (Long) take();
  const Factors<Tile> factors(task, course, sums.warp);
  if constexpr (!Long) take();
  sums.each_band([&](auto& values, int band, int) { factors.lower(values, band); });
}

// Of lifted points, the report says beforehand whether any value is subnormal. Of bfloat16, it
// gives afterwards at least the size of each factor that has met such a value.
template <class Tile>
DEVICE void watch_tile(const Task& task, const Course& course, int watcher,
                       Turn<Tile::kStages>& turn, Turn<kReports>& report) {
  if constexpr (Tile::kGuard == kLifted) {
    write_report<Tile>(has_kept_subnormal(task, course, watcher), watcher, report);
  } else {
    float partner = 0;
    auto look = [&](const auto& stage) {
      auto read = [&](const auto& side, const u8* other, int bytes) {
        partner =
            max(partner, partner_in<Tile::kSharers>(watcher, side, other, bytes, task.p.features));
      };
      Tile::kWatchesRows ? read(stage.x, stage.y, course.y_bytes)
                         : read(stage.y, stage.x, course.x_bytes);
    };
    visit_stages<Tile>(task, turn, look, watcher);
    write_report<Tile>(partner, watcher, report);
  }
}

// A Long sum is several runs of the tensor cores.
template <class P, class Tile, class Out, bool Long, bool Sliced, bool Turned>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    pair_halves(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
                const __grid_constant__ Course course, const __grid_constant__ BoxMap x,
                const __grid_constant__ BoxMap y, const __grid_constant__ BoxMap result) {
  await_earlier();
  constexpr Guard kGuard = Tile::kGuard;
  if constexpr (Sliced) admit_later();
  // The four warps that multiply nothing have negative numbers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - 4;
  if (warp == 1 && is_elected()) prefetch_map(x), prefetch_map(y), prefetch_map(result);
  prepare_stages<Tile>(course, warp);
  auto each_task = [&](auto f) { Tile::each_task(window, problem, course, f); };
  // The watchers have the registers that the sums can spare, for loads that are under way.
  constexpr bool kNeedsRegisters = Tile::kGroups > 1, kTwo = Tile::kGroups == 2;
  constexpr bool kCrowded =
      Tile::kRows * Tile::kColumns * (Long || kGuard == kWidened ? 3 : 2) > 128 * 192 * 3;
  constexpr int kForSums = kTwo ? (kCrowded ? 232 : 208) : (kCrowded ? 160 : 144);
  Turn<Tile::kStages> turn;
  Turn<kReports> report;
  if (warp < 0) {
    if constexpr (kNeedsRegisters) keep_registers<(kTwo ? 504 : 512) - Tile::kGroups * kForSums>();
    if (const int watcher = warp + kWatchers; watcher >= 0) {
      if constexpr (kGuard != kWidened) {
        each_task([&](const Task& task) { watch_tile<Tile>(task, course, watcher, turn, report); });
      }
    } else if (is_elected()) {
      const int bytes = course.x_bytes + course.y_bytes;
      each_task([&](const Task& task) { load_tile<Tile>(task, x, y, bytes, turn); });
      // The block stays until the other one has been at its gates for the last time.
      for (int n = 0; Tile::kBlocks > 1 && n < Tile::kStages; ++n, turn.advance()) {
        Tile::shared().emptied[turn.stage].await(turn.parity ^ 1);
      }
    }
  } else {
    if constexpr (kNeedsRegisters) take_registers<kForSums>();
    u32 strips = 0;
    each_task([&](const Task& task) {
      Sums<Tile> sums{warp};
      if constexpr (kGuard == kWidened) {
        sums.multiply_widened(task, turn);
      } else if constexpr (kGuard == kLifted) {
        // The vote tells the compiler that the warp stays together.
        const bool widened = __any_sync(kAllLanes, read_report<Tile>(report) > 0);
        take_lifted<Long>(sums, task, course, turn, widened);
      } else {
        sums.template multiply<Long>(task, course, turn);
      }
      const P profile(task, false);
      const float partner = kGuard == kWatched ? read_report<Tile>(report) : 0;
      auto value = [&](float sum) { return Sliced ? sum : profile.value(sum, 0); };
      sums.each_band([&](auto& band, int, int row) {
        if constexpr (kGuard == kWatched) settle(band, row, task, profile.unit, partner);
        if constexpr (kSame<Out, float>) {
          write_wide(band, row, task, Sliced ? part_of(task) : task[kResult], value);
        } else {
          write_narrow<Tile, Turned>(band, row, task, course.boxed ? &result : nullptr, value, warp,
                                     strips);
        }
      });
    });
    if (threadIdx.x % kWarp == 0) await_stores<0>();
  }
}
