"""Chooses the scan kernel's instantiation, and how its blocks share a problem."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, ScanArray, ScanProblem, ScanTiling, Spec
from xkern_cupy_rawkernel._rounding import ceil_div

THREADS = 256
STREAMS = ("gate", "x", "states", "cotangent", "d_gate", "d_x")

_LANES = 16
"""The channels of a tile that is also long in time."""
_FEWEST_TILES = 8
"""A block walks through fewer in the time that it takes to launch a relay."""
_TURNS = range(3, 81)
"""The blocks that may take turns. Two gain less than their waiting costs, as do very many."""


class Tuning(NamedTuple):
    run: int
    """The steps that a thread holds at once: enough loads in flight, within the registers."""
    blocks: int
    """On each multiprocessor."""
    walk: str = "kStrided"
    """A `Walk`."""
    whole_blocks: bool = False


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


def _walk(problem: ScanProblem) -> str:
    # What a backward pass reads along time is aligned with what it writes that way.
    if problem.packed or (problem.backward and abs(problem.written.step) == 1):
        return "kStrided"
    return "kCrossed" if _crossed(problem) else "kStrided"


def _aligned_walk(problem: ScanProblem, spec: Spec, run: int) -> str | None:
    """`kRising` or `kFalling`, if all runs are vectors of the working type that lie one way."""
    step, layouts = problem.written.step, (*spec.operands, *spec.results)
    if problem.packed or problem.steps % run or abs(step) != 1:
        return None
    for x in _streams(problem):
        layout = layouts[x.position]
        if x.step != step or any(n % run for n in (*x.batch, x.offset + (step < 0))):
            return None
        if layout is None or layout.alignment < 16 or x.dtype != spec.working:
            return None
    return "kRising" if step == 1 else "kFalling"


def long_runs(problem: ScanProblem, working: str) -> Tuning:
    """The longest runs that the registers hold."""
    if problem.order > 4:
        return Tuning(1, 1)
    run = (32 if problem.backward else 64) // ITEMSIZE[working]
    return Tuning(run >> (problem.order - 1).bit_length(), 2, _walk(problem))


def _tile(problem: ScanProblem, tuning: Tuning, processors: int, budget: int | None) -> ScanTiling:
    if _crossed(problem):
        problem = _AcrossTime(**vars(problem))
    blocks = tuning.blocks * processors
    return problem.tiling(THREADS, tuning.run, blocks, budget, tuning.whole_blocks)


def _reshaped(problem: ScanProblem, tiling: ScanTiling, lanes: int, slots: int) -> ScanTiling:
    groups = ceil_div(problem.channels * slots, THREADS)
    return tiling._replace(lanes=lanes, slots=slots, groups=groups)


def _aligned(problem: ScanProblem, tuning: Tuning, processors: int) -> ScanTiling:
    """The longest tiles that leave one to prefetch, and pad the steps by at most an eighth."""
    tiling, steps = _tile(problem, tuning, processors, 0), problem.steps
    slots = THREADS
    while slots > tiling.slots:
        tile = slots * tuning.run
        if tile < steps and 8 * (-steps % tile) <= steps:
            break
        slots //= 2
    return _reshaped(problem, tiling, 1, slots)


def _transposing(problem: ScanProblem, tuning: Tuning, processors: int) -> ScanTiling:
    """Tiles that are long in time even where the channels alone would fill the device."""
    tiling = _tile(problem, tuning, processors, 0)
    slots = min(tiling.slots, THREADS // _LANES)
    while slots < 8 and 2 * slots * tuning.run < problem.steps:
        slots *= 2
    return _reshaped(problem, tiling, _LANES, slots)


def choose(problem: ScanProblem, spec: Spec, processors: int) -> tuple[Tuning, ScanTiling]:
    """The best way in which blocks do not wait for one another."""
    working, crossed = spec.working, _crossed(problem)
    run = 32 // ITEMSIZE[working]
    if problem.backward or problem.packed:
        if problem.channels >= 3 * processors and (walk := _aligned_walk(problem, spec, run // 2)):
            tuning = Tuning(run // 2, 3, walk)
            return tuning, _aligned(problem, tuning, processors)
        tuning = long_runs(problem, working)
    elif crossed and 2 * problem.channels >= 3 * _LANES * processors:
        tuning = Tuning(run, 3, "kCrossed")
        return tuning, _transposing(problem, tuning, processors)
    elif (crossed or not problem.along_time) and problem.steps >= 16 * run:
        tuning = long_runs(problem, working)
    elif working == "float64" or problem.semiring == "log" or crossed:
        tuning = Tuning(run, 3, _walk(problem))
    else:
        tuning = Tuning(run, 4, whole_blocks=problem.written.dtype == working)
    return tuning, _tile(problem, tuning, processors, spec.max_memory)


def in_turns(problem: ScanProblem, run: int, lanes: int, slack: int, blocks: int) -> ScanTiling:
    """A relay of at most `blocks`, in which `segments` blocks take tiles of `segment_steps`."""
    slots, groups = THREADS // lanes, ceil_div(problem.channels, lanes)
    parts = min(blocks // groups, ceil_div(problem.steps + slack, slots * run))
    boards = 32 * (4 * problem.order + 1) * lanes * parts * groups
    return ScanTiling(lanes, slots, groups, parts, slots * run, slack, boards)


def relay(problem: ScanProblem, tuning: Tuning, blocks: int) -> ScanTiling | None:
    """A relay of at most `blocks`, if that beats what `choose` gives."""
    # Joining logarithmic summaries for every tile costs more than a second reading.
    if problem.semiring == "log" and not problem.backward:
        return None
    alone = _tile(problem, tuning, blocks // tuning.blocks, 0)
    if problem.steps < _FEWEST_TILES * alone.slots * tuning.run:
        return None
    lanes = _LANES if alone.lanes > 1 and problem.channels > _LANES else alone.lanes
    found = in_turns(problem, tuning.run, lanes, alone.slack, blocks)
    return found if found.segments in _TURNS else None
