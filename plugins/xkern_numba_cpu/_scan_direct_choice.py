"""Chooses where a scan goes straight through its arrays, and in which blocks and groups."""

from __future__ import annotations

from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Plan, ScanArray, ScanProblem
from xkern_numba_cpu._rounding import ceil_div, equal_part
from xkern_numba_cpu._scan_blocks import Form
from xkern_numba_cpu._scan_direct import MAX_GROUP, STREAMS, Walk, bind, width_for
from xkern_numba_cpu._scan_tiling import (
    CACHED_BYTES,
    FOLLOWED_STREAMS,
    HALF_A_PAGE,
    LINE_BYTES,
    PAGE_BYTES,
    useful_threads,
)

# A smaller scan is not worth a compilation for its layout. With many channels and few steps it is,
# as a sweep then spends most of its time on their first states.
_LEAST_VALUES, _MANY_CHANNELS = 2**12, 2**9
# Arrays that are laid out alike share a few compilations, unless one block has all their steps.
_LEAST_VALUES_ALIKE = 2**9
# Up to this size of an array, one native call beats several threads. Without transpositions it does
# so for four times as much.
_SERIAL_BYTES = 2**19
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
    forms = tuple(form for name in STREAMS if (form := _form(problem.arrays[name], steps)))
    if len(forms) < len(STREAMS) or any(x.dtype != working for x in problem.arrays.values()):
        return None
    least = _LEAST_VALUES_ALIKE if len(set(forms)) == 1 and steps > _DEEPEST else _LEAST_VALUES
    if (values < least and problem.channels < _MANY_CHANNELS) or _too_narrow(inner, steps):
        return None
    serial = _SERIAL_BYTES * (1 if any(form.step for form in forms) else 4)
    threads = useful_threads(threads, values) if ITEMSIZE[working] * values > serial else 1
    if not (blocks := _blocks(problem, working, threads)):
        return None
    depth = min(blocks.depth, steps)
    pieces = max(ceil_div(inner, blocks.group), ceil_div(threads * inner, problem.channels))
    # Threads with parts of a short row would share most of their cache lines.
    share = equal_part(inner, pieces, LINE_BYTES // ITEMSIZE[working])
    share = inner if inner < _FEW_CHANNELS else share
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


def _blocks(problem: ScanProblem, working: str, threads: int) -> _Blocks | None:
    steps, inner, size = problem.steps, problem.batch[-1], ITEMSIZE[working]
    nbytes = size * problem.channels * steps
    cached = nbytes <= CACHED_BYTES
    depth, moderate = _DEEPEST if cached else _DEEPEST // 2, steps <= _MODERATE_STEPS
    moving = [x for name in STREAMS if (x := problem.arrays[name]).step and x.batch[-1]]
    along = [x for x in moving if x.batch[-1] != 1]
    if not along:
        if inner < _FEW_CHANNELS:
            return _Blocks(depth, inner)
        # More rows at once could all fall into one of a cache's sets.
        rows = _Blocks(3 if steps == 3 else 2, MAX_GROUP)
        if cached:
            return rows
        # From main memory, a sweep is as fast if it reads many whole rows, one after the other.
        parted = threads * inner > problem.channels or size * inner > 4 * PAGE_BYTES
        if size * inner <= PAGE_BYTES or not (moderate or parted):
            return None
        return rows._replace(prefetched="steps" if steps > 2 * _DEEPEST else "")
    if steps <= _DEEPEST:
        return _Blocks(steps, _GROUP)
    adjoining = moderate and not cached and all(x.batch[-1] == steps for x in along)
    if len(along) == len(moving):
        group = equal_part(_GROUP, steps, width_for(working))
        return _Blocks(depth, group, "groups" if adjoining else "") if moderate else None
    if not moderate and any(size * x.batch[-1] % HALF_A_PAGE == 0 for x in along):
        return None
    if adjoining and (problem.written not in along or steps < 2 * _DEEPEST):
        return _Blocks(depth, _FEW_CHANNELS, "groups")
    # Steps do not wait for the lines that they write, so a few such streams need help only later.
    near = along == [problem.written] and inner <= FOLLOWED_STREAMS and nbytes <= 2 * CACHED_BYTES
    return _Blocks(depth, _GROUP, "" if cached or near else "steps")
