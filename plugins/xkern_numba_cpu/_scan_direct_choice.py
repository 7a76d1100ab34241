"""Chooses where a scan goes straight through its arrays, and in which blocks and groups."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan, ScanArray, ScanProblem
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._scan_blocks import Form
from xkern_numba_cpu._scan_direct import MAX_GROUP, STREAMS, Walk, bind, width_for
from xkern_numba_cpu._scan_tiling import CACHED_BYTES, HALF_A_PAGE, LINE_BYTES, useful_threads

# A smaller scan is not worth a compilation for its layout.
_LEAST_VALUES = 2**12
_FEW_CHANNELS = 32
_GROUP = 256
_DEEPEST = 8
_MODERATE_STEPS = 256


class _Blocks(NamedTuple):
    depth: int
    group: int
    prefetched: str = ""


def plan_direct(problem: ScanProblem, working: str, threads: int) -> Plan | None:
    """A plan without scratch, unless a sweep is needed or is faster."""
    steps, inner, values = problem.steps, problem.batch[-1], problem.channels * problem.steps
    if problem.backward or problem.packed or problem.semiring == "log":
        return None
    if values < _LEAST_VALUES or _too_narrow(inner, steps):
        return None
    forms = tuple(form for name in STREAMS if (form := _form(problem.arrays[name], steps)))
    if len(forms) < len(STREAMS) or any(x.dtype != working for x in problem.arrays.values()):
        return None
    if not (blocks := _blocks(problem, working)):
        return None
    depth, threads = min(blocks.depth, steps), useful_threads(threads, values)
    pieces = max(ceil_div(inner, blocks.group), ceil_div(threads * inner, problem.channels))
    # Channels that share a cache line stay with one thread.
    share = round_up(ceil_div(inner, pieces), LINE_BYTES // ITEMSIZE[working])
    walk = Walk(problem.semiring, working, forms, depth, depth == steps, blocks.prefetched)
    return bind(problem, walk, min(blocks.group, share), threads)


def _too_narrow(inner: int, steps: int) -> bool:
    """Whether a sweep does better, with single channels or with those of another axis."""
    return inner < 4 or (inner < 8 and inner * steps < 32)


def _form(x: ScanArray, steps: int) -> Form | None:
    lane = x.batch[-1]
    if lane in (0, 1):
        return Form(lane, None)
    if abs(x.step) != 1:
        return None
    # Two or three steps do not fill a square of float32, so they are picked from a run.
    return Form(lane if lane == steps < 4 else None, x.step)


def _blocks(problem: ScanProblem, working: str) -> _Blocks | None:
    steps, inner, size = problem.steps, problem.batch[-1], ITEMSIZE[working]
    cached = size * problem.channels * steps <= CACHED_BYTES
    depth, moderate = _DEEPEST if cached else _DEEPEST // 2, steps <= _MODERATE_STEPS
    moving = [x for name in STREAMS if (x := problem.arrays[name]).step and x.batch[-1]]
    along = [x for x in moving if x.batch[-1] != 1]
    if not along:
        if inner < _FEW_CHANNELS:
            return _Blocks(depth, inner)
        # More rows at once could all fall into one of a cache's sets. From main memory, even two
        # defeat the processor's prefetching if they share a page.
        fast = cached or (moderate and size * inner >= 2 * HALF_A_PAGE)
        return _Blocks(3 if steps == 3 else 2, MAX_GROUP) if fast else None
    if steps <= _DEEPEST:
        return _Blocks(steps, _GROUP)
    adjoining = moderate and not cached and all(x.batch[-1] == steps for x in along)
    if len(along) == len(moving):
        group = round_up(ceil_div(_GROUP, steps), width_for(working))
        return _Blocks(depth, group, "groups" if adjoining else "") if moderate else None
    if not moderate and any(size * x.batch[-1] % HALF_A_PAGE == 0 for x in along):
        return None
    if adjoining and (problem.written not in along or steps < 2 * _DEEPEST):
        return _Blocks(depth, _FEW_CHANNELS, "groups")
    return _Blocks(depth, _GROUP, "" if cached else "steps")
