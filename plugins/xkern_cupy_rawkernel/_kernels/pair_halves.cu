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

// The watchers have the registers that the sums can spare, for loads that are under way. Beside a
// sum there are 16 bits: those that a run sets aside, or a value in the outbox.
template <class Tile>
struct Registers {
  static constexpr bool kMoved = Tile::kGroups > 1, kTwo = Tile::kGroups == 2;
  static constexpr bool kWidens = Tile::kGuard == kWidened || Tile::kScales;
  static constexpr int kSums = Tile::kBands * Tile::kColumns / 2;
  static constexpr int kWanted = (kSums + (kWidens ? 80 : kSums / 2 + 20) + 7) / 8 * 8;
  static constexpr int kLeast = kTwo ? 200 : 136, kMost = kTwo ? 232 : 160;
  static constexpr int kForSums = kWanted < kLeast ? kLeast : kWanted > kMost ? kMost : kWanted;
  static constexpr int kForOthers = (kTwo ? 504 : 512) - Tile::kGroups * kForSums;
};

// A Long sum is several runs of the tensor cores. If Late, a tile is written while the next one is
// multiplied.
template <class P, class Tile, class Out, bool Long, bool Sliced, bool Turned, bool Late = false>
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
  // Calls f(task, ahead), which must call ahead() at least once, when it has the time.
  auto each_task_ahead = [&](auto f) {
    u32 number = blockIdx.x / Tile::kBlocks;
    Place place = course.first(number);
#pragma unroll 1
    do {
      if constexpr (!Sliced) place.pass = 0;
      number += gridDim.x / Tile::kBlocks;
      f(Tile::task(window, problem, place), [&] {
        if (number < u32(course.tiles)) place = course.place(number, problem);
      });
    } while (number < u32(course.tiles));
  };
  auto each_task = [&](auto f) {
    each_task_ahead([&](const Task& task, auto ahead) { f(task), ahead(); });
  };
  using Split = Registers<Tile>;
  Turn<Tile::kStages> turn;
  Turn<kReports> report;
  if (warp < 0) {
    if constexpr (Split::kMoved) keep_registers<Split::kForOthers>();
    if (const int watcher = warp + kWatchers; watcher >= 0) {
      if constexpr (Tile::kWatches) {
        each_task([&](const Task& task) { watch_tile<Tile>(task, course, watcher, turn, report); });
      } else if constexpr (kGuard == kCounted) {
        constexpr bool kScarce = Split::kMoved && Split::kForOthers < 56;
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
    if constexpr (Split::kMoved) take_registers<Split::kForSums>();
    Outbox<Tile, Turned> outbox(result, warp);
    each_task_ahead([&](const Task& task, auto ahead) {
      Sums<Tile> sums{warp};
      if constexpr (kGuard == kWidened) {
        sums.multiply_widened(task, turn), ahead();
      } else if constexpr (Tile::kScales) {
        retake<Long>(sums, task, course, turn), ahead();
      } else if constexpr (Late) {
        sums.template multiply<Long>(task, course, turn, ahead, outbox);
      } else {
        sums.template multiply<Long>(task, course, turn, ahead);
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
        }
      });
      if constexpr (!kSame<Out, float>) outbox.hold(sums.at, task, value);
      if constexpr (!kSame<Out, float> && !Late) {
        Turned || course.boxed ? outbox.write_all() : outbox.write_unboxed(task);
      }
    });
    if constexpr (Late) outbox.write_all();
    if (is_elected()) await_stores<0>();
  }
  if constexpr (kGuard == kCounted) leave_census<Tile>(window, course);
}
