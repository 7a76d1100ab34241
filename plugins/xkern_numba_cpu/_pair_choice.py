"""Picks the way to a `pair_matrix` or `pair_matmul`, by the layouts and the budget alone."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from xkern.plugin import ITEMSIZE, Decline, Plan, Spec
from xkern_numba_cpu import (
    _pair_across_plan,
    _pair_dots_plan,
    _pair_half_plan,
    _pair_plan,
    _pair_remainder,
    _pair_slices,
    _pair_split_plan,
    _pair_thin_plan,
)
from xkern_numba_cpu._pair_across_sides import Across
from xkern_numba_cpu._pair_call import GAMMA, C
from xkern_numba_cpu._pair_given import MOST_BYTES, given, matrices, raw_params
from xkern_numba_cpu._pair_sides import suits
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import AVX512, SEPARATE_ADDERS, VECTOR_BYTES

# With AVX-512, vectors across the points multiply faster, once they are more than so many.
_FEW = 24


def plan(spec: Spec) -> Plan | Decline:
    if light := _pair_thin_plan.plan(spec) or _pair_remainder.plan(spec):
        return light
    if split := _pair_split_plan.plan(spec):
        return split
    half = _pair_half_plan.plan(spec)
    if half and not (_pair_half_plan.yields_to_dots(spec) and _dots_pay(spec)):
        return half
    by_dots = _by_dots(spec) if _dots_pay(spec) and not _pair_thin_plan.applies(spec) else None
    found = (
        by_dots
        or half
        or _pair_across_plan.plan(spec)
        or _pair_slices.plan(spec)
        or _pair_plan.plan(spec)
    )
    return found if isinstance(found, Plan) else _frugal(spec) or found


def _frugal(spec: Spec) -> Plan | None:
    """A slower way that may yet fit a tiny budget."""
    if not suits(spec):
        return None
    across = (_pair_across_plan.work(sides, spec) for sides in Across.both(spec))
    return _by_dots(spec) or next((work.plan() for work in across if work), None)


def _dots_pay(spec: Spec) -> bool:
    """Dots spare the packing of each point, but add up a vector's lanes for each pair.

    The numbers are where both ways take equally long with AVX2.
    """
    (x, y, sigma), (n, m, d) = spec.operands[:GAMMA], (spec.sizes[axis] for axis in "ijk")
    longer = x if n > m else y
    assert longer
    if abs(longer.strides[1]) < abs(longer.strides[2]) and not _gathers(spec):
        return False
    # The pairs for each point.
    reuse, vectors = n * m / (n + m), d * ITEMSIZE[spec.working] / VECTOR_BYTES
    most = 200
    if AVX512 and min(n, m) > _FEW and _can_go_across(spec):
        return False
    if suits(spec) and _is_one_call(spec) and not spec.params["symmetric"]:
        if min(n, m) == 1:
            return d >= 4 and vectors >= 0.5
        enough = max(12, reuse**2 / 2)
        return reuse <= most and vectors >= min(enough, _pair_slices.LEAST_BYTES / VECTOR_BYTES)
    if sigma:
        # Differences take two operations where the expansion takes one, and three with scaling.
        free = SEPARATE_ADDERS and sigma.strides[-1] == 0 and not _pair_plan.is_sharp(spec)
        most = 50 if free else 16
    enough = max(8, reuse, reuse**2 / 50) if _is_one_call(spec) else max(32, 4 * reuse)
    return reuse <= most and vectors >= min(enough, 384)


def _can_go_across(spec: Spec) -> bool:
    """Without computing both triangles of a symmetric matrix."""
    whole = not spec.params.get("symmetric")
    return whole and (suits(spec) or _pair_slices.go_across(spec))


def _gathers(spec: Spec) -> bool:
    """Whether dots pay although they must gather the longer side's features one by one."""
    fewer, more = sorted(spec.sizes[axis] for axis in "ij")
    if suits(spec):
        return fewer + more <= 3
    return more <= 8 or (spec.params["form"] != "dot" and more <= min(2 * fewer, 64))


def _is_one_call(spec: Spec) -> bool:
    return spec.primitive == "pair_matrix" and _pair_plan.keeps_scores(spec)


def _by_dots(spec: Spec) -> Plan | None:
    """None if the scores would take more than half of the budget."""
    if _is_one_call(spec):
        return _pair_dots_plan.plan(spec)
    g, n, m = (spec.sizes[axis] for axis in "gij")
    used, budget = round_up(ITEMSIZE[spec.working] * g * n * m, 256), spec.max_memory
    if used > (MOST_BYTES if budget is None else min(MOST_BYTES, budget // 2)):
        return None
    budget, omitted = budget and budget - used, C + 2 - GAMMA
    raw = dataclasses.replace(
        spec,
        primitive="pair_matrix",
        operands=(*spec.operands[:GAMMA], *[None] * omitted),
        results=(matrices(g, spec, spec.working),),
        params=raw_params(spec),
        max_memory=budget,
    )
    first, second = _pair_dots_plan.plan(raw), given(spec, raw.results[0], budget)
    if first is None or second is None:
        return None

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        first.run((*addresses[:GAMMA], *[0] * omitted, scratch), scratch + used, stream)
        second.run(addresses, scratch, scratch + used, stream)

    return Plan(launch, used + max(first.scratch_bytes, second.scratch_bytes), first.description)
