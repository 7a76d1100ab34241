"""Plans a call in sheets, where that pays."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Decline, Plan, Spec
from xkern_numba_cpu import _pair_choice
from xkern_numba_cpu._pair_call import ARRAYS, C
from xkern_numba_cpu._pair_items import threads_for
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._sheets.jobs import cost, launcher
from xkern_numba_cpu._sheets.layout import Shape, Sheets

_EDGES = 1024, 512, 256, 128
"""Of a square with as many pairs as a sheet may have, in the order tried."""
# A sheet on the diagonal weighs each pair twice. Smaller ones repay that with no more than these.
_MANY_PAIRS, _MANY_FEATURES = 4 << 20, 512
# In multiply-adds of one product. Less does not repay starting the jobs.
_LEAST_WORK, _PAIRS_PER_POINT = 1 << 19, 16
# Small sheets repay their jobs only with many features.
_LEAST_EDGE_FEATURES = 512 * 32
_ALIGNMENT = 256
# Up to so many sheets are listed once, since finding the first takes longer than a small one.
_LISTED = 64


def plan(spec: Spec) -> Plan | None:
    """None unless sheets pay, and one of them fits half of the budget."""
    if spec.params["profile"] == "user" or not _pays(spec):
        return None
    n, m, d = (spec.sizes[axis] for axis in "ijk")
    small = spec.hints.get("same_points") and n * m <= _MANY_PAIRS and d < _MANY_FEATURES
    edges = [x for x in _EDGES[bool(small) :] if x >= max(n, m) or x * d >= _LEAST_EDGE_FEATURES]
    return next(filter(None, (_plan(Sheets(spec, most)) for most in edges)), None)


def plan_given(spec: Spec) -> Plan | Decline:
    """Plan `pair_gradient_given` or `pair_scaled_gradient_given`."""
    *operands, scores = spec.operands
    assert scores
    if scores.strides[2] != int(spec.sizes["j"] > 1):
        return Decline("the rows of s are not contiguous")
    plain = dataclasses.replace(spec, primitive="pair_gradient", operands=tuple(operands))
    scaled = spec.primitive == "pair_scaled_gradient_given"
    return _plan(Sheets(plain, _EDGES[0], scores, scaled)) or Decline("no sheet fits the budget")


def _pays(spec: Spec) -> bool:
    """With few points, the plain methods mostly pack, and cannot share the features out.

    With many, they use many threads better than sheets do, whose jobs are short. The numbers are
    where sheets are the faster on both 2 and 16 cores.
    """
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    if spec.hints.get("same_points") or leaves_a_side(spec):
        least = min(max(64, max(n, m) // 8), 256)
    else:
        least = max(64, max(n, m) // 4)
    return d >= least and g * d * (n * m + _PAIRS_PER_POINT * (n + m)) >= _LEAST_WORK


def leaves_a_side(spec: Spec) -> bool:
    """Whether nobody reads the moment of X, or that of Y."""
    return bool({0, 1} & {*spec.hints.get("unread", ())})


def _plan(sheets: Sheets) -> Plan | None:
    spec, own = sheets.spec, sheets.own[-1]
    budget = math.inf if spec.max_memory is None else spec.max_memory
    together = sheets.together(budget / 2 - _ALIGNMENT)
    used = round_up(together * sheets.offsets["end"], _ALIGNMENT)
    if 2 * used > budget or used + own > budget:
        return None
    shapes = list(dict.fromkeys(shape for shape, _ in sheets.walk(together, few=True)))
    left = spec.max_memory and spec.max_memory - used
    scored = [] if sheets.given else shapes
    offers = {shape: _pair_choice.plan(sheets.scores(shape, left)) for shape in scored}
    scores = {shape: found for shape, found in offers.items() if isinstance(found, Plan)}
    if len(scores) < len(offers):
        return None
    threads = int(min(threads_for(spec, cost(sheets, shapes[0])), (budget - used) / own))
    # Compiling waits for the first run, so that `explain` compiles nothing.
    jobs = functools.cache(lambda shape: launcher(sheets, shape, used, threads))
    zeros = (0,) * (ARRAYS + 1 - len(spec.operands) - len(spec.results))
    per_problem, per_point = (
        [z.strides[axis] * ITEMSIZE[z.dtype] if z else 0 for z in spec.operands[:count]]
        for axis, count in ((0, C), (1, 2))
    )

    listed = list(itertools.islice(sheets.walk(together), _LISTED + 1))
    if len(listed) > _LISTED:
        listed.clear()

    def score(
        addresses: Sequence[int], shape: Shape, first: Sequence[int], scratch: int, stream: int
    ) -> None:
        moved = [at + first[2] * step for at, step in zip(addresses, per_problem, strict=False)]
        for side, step in enumerate(per_point):
            moved[side] += first[side] * step
        scores[shape].run((*moved, 0, 0, scratch), scratch + used, stream)

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        addresses = [*addresses]
        given = addresses.pop(len(spec.operands)) if sheets.given else 0
        for shape, first in listed or sheets.walk(together):
            if not given:
                score(addresses, shape, first, scratch, stream)
            jobs(shape)((*addresses, *zeros, *first, given), scratch, stream)

    most = max([threads * own, *(found.scratch_bytes for found in scores.values())])
    (rows, columns), source = sheets.counts, scores[shapes[0]].description if scores else "kept s"
    return Plan(launch, used + most, f"sheets of up to {rows} × {columns} weights, from {source}")
