"""Plans a small matrix across the points, but for the few that would leave a vector near empty."""

from __future__ import annotations

from dataclasses import astuple

from xkern.plugin import Plan, Spec
from xkern_numba_cpu import _pair_across_plan, _pair_thin_plan
from xkern_numba_cpu._pair_across_sides import Across, cheaper_sides
from xkern_numba_cpu._pair_across_tiles import FEW_SUMS
from xkern_numba_cpu._pair_items import PAIRED_COST, Work
from xkern_numba_cpu._pair_sides import suits
from xkern_numba_cpu._pair_thin_plan import Thin

# The two parts must cost less than this share of the whole, and so much for a second start.
_SHARE, _START_COST = 0.95, 500
# With fewer, the time goes into writing the result, which two parts do less well.
_FEATURES = 16


def plan(spec: Spec) -> Plan | None:
    """None unless that pays. The parts round differently, so a symmetric matrix stays whole."""
    if not suits(spec) or spec.params["symmetric"] or spec.max_memory is not None:
        return None
    whole = cheaper_sides(spec).whole_cost
    if whole >= PAIRED_COST:
        return None
    found = filter(None, (_in_two(sides, spec) for sides in Across.both(spec)))
    work = min(found, key=lambda z: z.cost, default=None)
    return work.plan() if work and work.cost + _START_COST < _SHARE * whole else None


def _in_two(sides: Across, spec: Spec) -> Work | None:
    whole = sides.j - sides.j % sides.lanes
    if whole in (0, sides.j) or sides.i <= FEW_SUMS or sides.k < _FEATURES:
        return None
    rest = sides.columns(whole, sides.j)
    thin = (Thin(*astuple(z)) for z in (rest, rest.exchanged()))
    ways: list[Work | None] = [_pair_thin_plan.work(z, spec) for z in thin if z.possible]
    ways.append(_pair_across_plan.work(rest.exchanged(), spec))
    first = _pair_across_plan.work(sides.columns(0, whole), spec)
    second = min(filter(None, ways), key=lambda z: z.cost, default=None)
    if not first or not second or first.cost + second.cost >= PAIRED_COST:
        return None
    scratch = max(first.scratch_bytes, second.scratch_bytes)
    description = f"{first.description}, and then {second.description}"
    return Work([*first.jobs, *second.jobs], first.cost + second.cost, 1, scratch, description)
