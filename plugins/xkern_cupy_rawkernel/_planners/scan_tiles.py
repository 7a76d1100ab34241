"""Chooses the scan kernel's instantiation, and how its blocks share a problem."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, ScanArray, ScanProblem, ScanTiling, Spec
from xkern_cupy_rawkernel._rounding import ceil_div

THREADS = 256
STREAMS = ("gate", "x", "states", "cotangent", "d_gate", "d_x")

_SECTOR_LANES = 8
_RELAY_TILES = 16


class Tuning(NamedTuple):
    run: int
    """The steps that a thread holds at once: enough loads in flight, within the registers."""
    blocks: int
    """On each multiprocessor."""
    walk: str = "kStrided"
    """A `Walk`."""
    whole_blocks: bool = False
    prefetch: bool = False


class _AcrossTime(ScanProblem):
    """A problem whose tiles span neighbouring channels, however most of its arrays lie."""

    @property
    def along_time(self) -> bool:
        return False


def _streams(problem: ScanProblem) -> list[ScanArray]:
    """The arrays that are read or written at every step."""
    unread = "x" if problem.backward and problem.semiring == "real" and not problem.packed else ""
    return [x for name, x in problem.arrays.items() if name in STREAMS and name != unread]


def _crossed(problem: ScanProblem) -> bool:
    """Whether some arrays lie along time and others along the channels."""
    moving = [x for x in _streams(problem) if x.step and x.batch[-1]]
    return len({abs(x.step) < abs(x.batch[-1]) for x in moving}) == 2


def _aligned_walk(problem: ScanProblem, spec: Spec, run: int) -> str | None:
    """`kRising` or `kFalling`, if all runs are whole vectors that lie the same way."""
    step, layouts = problem.written.step, (*spec.operands, *spec.results)
    if problem.packed or problem.steps % run or abs(step) != 1:
        return None
    for x in _streams(problem):
        layout = layouts[x.position]
        if x.step != step or any(n % run for n in (*x.batch, x.offset + (step < 0))):
            return None
        if layout is None or layout.alignment < 16:
            return None
    return "kRising" if step == 1 else "kFalling"


def tune(problem: ScanProblem, spec: Spec) -> Tuning:
    working = spec.working
    run = 32 // ITEMSIZE[working]
    levels = (problem.order - 1).bit_length()
    crossed = _crossed(problem)
    walk = "kCrossed" if crossed and not problem.packed else "kStrided"
    if problem.order > 4:
        return Tuning(1, 1)
    if problem.backward:
        if aligned := _aligned_walk(problem, spec, run):
            return Tuning(run, 3, aligned, whole_blocks=True)
        return Tuning(run >> levels, 2, walk)
    if problem.packed or ((crossed or not problem.along_time) and problem.steps >= 16 * run):
        return Tuning(2 * run >> levels, 2, walk)
    if working == "float64" or problem.semiring == "log" or crossed:
        return Tuning(run, 3, walk)
    return Tuning(run, 4, whole_blocks=problem.written.dtype == working)


def tile(problem: ScanProblem, tuning: Tuning, blocks: int, budget: int | None) -> ScanTiling:
    """For a device that `blocks` blocks fill."""
    if _crossed(problem):
        problem = _AcrossTime(**vars(problem))
    return problem.tiling(THREADS, tuning.run, blocks, budget, tuning.whole_blocks)


def in_turns(problem: ScanProblem, run: int, lanes: int, slack: int, blocks: int) -> ScanTiling:
    """A relay of at most `blocks`, in which `segments` blocks take tiles of `segment_steps`."""
    slots, groups = THREADS // lanes, ceil_div(problem.channels, lanes)
    parts = min(blocks // groups, ceil_div(problem.steps + slack, slots * run))
    boards = 32 * (4 * problem.order + 1) * lanes * parts * groups
    return ScanTiling(lanes, slots, groups, parts, slots * run, slack, boards)


def relay(problem: ScanProblem, run: int, tiling: ScanTiling, blocks: int) -> ScanTiling | None:
    """The relay that beats `tiling`, if there is one."""
    tiles = ceil_div(problem.steps, tiling.slots * run)
    if 2 * tiling.groups > blocks or tiles < _RELAY_TILES:
        return None
    # Each thread should wait for few summaries, which narrow tiles see to.
    lanes = tiling.lanes
    while True:
        found = in_turns(problem, run, lanes, tiling.slack, blocks)
        if found.segments <= found.slots or lanes <= _SECTOR_LANES:
            break
        lanes //= 2
    return found if 1 < found.segments <= 3 * found.slots else None
