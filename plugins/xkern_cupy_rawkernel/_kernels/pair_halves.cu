// A matrix of a dot form from float16 or bfloat16 points, on Hopper's tensor cores.
//
// A block stays on its multiprocessor and takes tiles in turn. One thread copies chunks of 64
// features into a ring of stages, three watchers guard against subnormal values, and each of the
// other warpgroups multiplies its bands of 64 rows. Products are exact, and sums are in float32. If
// Sliced, they go to scratch for `pair_join`.
#include "half_results.cuh"
#include "half_retaking.cuh"
#include "half_tally.cuh"
#include "pair_profiles.cuh"
#include "pair_subnormals.cuh"

// The report is at least the size of each bfloat16 factor that has met a subnormal value.
template <class Tile>
DEVICE void watch_tile(const Task& task, const Course& course, int watcher,
                       Turn<Tile::kStages>& turn, Turn<kReports>& report) {
  float partner = 0;
  auto look = [&](const auto& stage) {
    partner = max(partner, partner_in<Tile::kSharers>(stage, course.x_bytes, course.y_bytes,
                                                      watcher % Tile::kSharers, task.p.features));
  };
  visit_stages<Tile>(task, turn, look, watcher);
  write_report<Tile>(partner, watcher, report);
}

// A Long sum is several runs of the tensor cores.
template <class P, class Tile, class Out, bool Long, bool Sliced, bool Turned>
__global__ void __launch_bounds__(Tile::kThreads, 1)
    pair_halves(const __grid_constant__ Window window, const __grid_constant__ Problem problem,
                const __grid_constant__ Course course, const __grid_constant__ BoxMap x,
                const __grid_constant__ BoxMap y, const __grid_constant__ BoxMap result) {
  await_earlier();
  constexpr Guard kGuard = Tile::kGuard;
  if constexpr (Sliced || kGuard == kCounted) admit_later();
  if constexpr (kGuard == kRetaken) {
    join_censuses<Tile>(window, course);
    if (is_sound<Tile>(problem)) return;
  }
  // The four warps that multiply nothing have negative numbers.
  const int warp = __shfl_sync(kAllLanes, threadIdx.x / kWarp, 0) - 4;
  if (warp == 1 && is_elected()) prefetch_map(x), prefetch_map(y), prefetch_map(result);
  if constexpr (Tile::kWatches) clear_unfilled<Tile>(course.x_bytes, course.y_bytes);
  prepare_stages<Tile>(warp);
  auto each_task = [&](auto f) {
#pragma unroll 1
    for (u32 n = blockIdx.x / Tile::kBlocks; n < course.tiles; n += gridDim.x / Tile::kBlocks) {
      f(Tile::task(window, problem, course, n));
    }
  };
  // The watchers have the registers that the sums can spare, for loads that are under way.
  constexpr bool kNeedsRegisters = Tile::kGroups > 1, kTwo = Tile::kGroups == 2;
  constexpr bool kCrowded =
      Tile::kRows * Tile::kColumns * (Long || kGuard == kWidened || Tile::kScales ? 3 : 2) >
      128 * 192 * 3;
  constexpr int kForSums = kTwo ? (kCrowded ? 232 : 208) : (kCrowded ? 160 : 144);
  Turn<Tile::kStages> turn;
  Turn<kReports> report;
  if (warp < 0) {
    if constexpr (kNeedsRegisters) keep_registers<(kTwo ? 504 : 512) - Tile::kGroups * kForSums>();
    if (const int watcher = warp + kWatchers; watcher >= 0) {
      if constexpr (Tile::kWatches) {
        each_task([&](const Task& task) { watch_tile<Tile>(task, course, watcher, turn, report); });
      } else if constexpr (kGuard == kCounted) {
        constexpr bool kScarce = kNeedsRegisters && kCrowded;
        each_task([&](const Task& task) { count_share<Tile, kScarce>(task, watcher, turn); });
      } else if (Tile::kScales && are_scalable<Tile>()) {
        each_task([&](const Task& task) { scale_tile<Tile>(task, watcher, turn); });
      }
    } else if (is_elected()) {
      const int bytes = course.x_bytes + course.y_bytes;
      each_task([&](const Task& task) { load_tile<Tile>(task, x, y, bytes, turn); });
      // The block stays until its partners have been at its gates for the last time.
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
      } else if constexpr (Tile::kScales) {
        retake<Long>(sums, task, course, turn);
      } else {
        sums.template multiply<Long>(task, course, turn);
      }
      const P profile(task, false);
      const float partner = Tile::kWatches ? read_report<Tile>(report) : 0;
      if (kGuard == kCounted && !Tile::kIsFloat16 && warp == 0) {
        raise_to_greatest(Tile::shared().census.gamma,
                          __float_as_int(min(fabs(profile.unit), infinity<float>())));
      }
      auto value = [&](float sum) { return Sliced ? sum : profile.value(sum, 0); };
      sums.each_band([&](auto& band, int row) {
        if constexpr (Tile::kWatches) settle(band, row, task, profile.unit, partner);
        if constexpr (kGuard == kCounted && Tile::kIsFloat16) count_sums<Tile>(band, row, task);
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
  if constexpr (kGuard == kCounted) leave_census<Tile>(window, course);
}
