"""What Sinkhorn's iteration does to the vectors of one side.

With `sums` from the other side's scalings, the plain update of a scaling is
`numerator / sums^τ`, and the plan's marginal is `share · scaling · sums`. Where a scaling would
leave its range, the side takes the step in logarithms instead. Its potentials then become its
reference, and the other side's kernel is stale.

Each procedure takes a side's address, and the working type as the keyword `dtype`.
"""

from __future__ import annotations

import math
from typing import Any

from numba.core import types

from xkern_numba_cpu._math import exp, log
from xkern_numba_cpu._simd import (
    all_lanes,
    any_lane,
    convert,
    copysign,
    fma,
    load,
    load_like,
    maximum,
    reduce_max,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.schedule import utility_of
from xkern_numba_cpu._sinkhorn.state import Side, Solver, result_of
from xkern_numba_cpu._sinkhorn.strips import SCALINGS
from xkern_numba_cpu._trace import Variable, either, outlined, span, when


def _wide(side: Side, at: Any, *names: str) -> list[Any]:
    return [load_like(side.wide, getattr(side, name), at) for name in names]


def _finite(x: Any) -> Any:
    return abs(x) < math.inf


@outlined
def refresh(address: Any, *, dtype: Any) -> None:
    """Follow a change of the references or the peaks.

    A point that reaches no input has an infinite potential. A negative numerator marks it.
    """
    side = Side(address, dtype)
    for at in side.vectors():
        reference, peak, weight, log_weight = _wide(
            side, at, "reference", "peak", "weight", "log_weight"
        )
        alone = peak == -math.inf
        numerator = exp(-fma(peak, side.tau, reference))
        store(side.numerator, at, select(alone & (reference == math.inf), -1, numerator))
        store(side.share, at, select(alone | (weight == 0), 0, exp(reference + peak + log_weight)))


@outlined
def read_potentials(address: Any, *, dtype: Any) -> None:
    """Set `potential`, which is over eps."""
    side = Side(address, dtype)
    for at in side.vectors():
        reference, scaling = _wide(side, at, "reference", "scaling")
        store(side.potential, at, reference + log(scaling))


@outlined
def absorb(address: Any, *, dtype: Any) -> None:
    """Make `potential` the reference."""
    side = Side(address, dtype)
    for at in side.vectors():
        store(side.reference, at, _wide(side, at, "potential")[0])
        store(side.scaling, at, splat(1, dtype))
    side.other.stale = 1
    with when(side.stale == 0):
        refresh(address, dtype=dtype)


@outlined
def assume(address: Any, *, dtype: Any) -> None:
    """Go on from `potential`, with the kernels as they are if possible."""
    side = Side(address, dtype)
    near = Variable(splat(0, dtype) == 0)
    for at in side.vectors():
        potential, reference = _wide(side, at, "potential", "reference")
        gap = select(potential == reference, 0, potential - reference)
        near.value &= abs(gap) <= math.log(SCALINGS[dtype.bitwidth])
        store(side.scaling, at, exp(gap))
    with when(~all_lanes(near.value)):
        absorb(address, dtype=dtype)


def update(solver: Solver, side: Side) -> None:
    """Half an iteration, over-relaxed by `solver.gain`."""
    dtype, limit = side.dtype, SCALINGS[side.dtype.bitwidth]
    gain, tau, near = solver.gain, side.tau, Variable(splat(0, dtype) == 0)
    scaling, previous, numerators, sums = side.scaling, side.previous, side.numerator, side.sums

    def sweep(plain: Any) -> None:
        for at in side.vectors():
            old, numerator, total = load(scaling, at), load(numerators, at), load(sums, at)
            new = select(numerator < 0, total + 1, plain(numerator, total))
            new = new * fma((new - old) / maximum(new, old), gain, 1)
            near.value &= (new >= 1 / limit) & (new <= limit)
            store(previous, at, old)
            store(scaling, at, new)

    with either(tau == 1) as (constrained, penalised):
        with constrained:
            sweep(lambda numerator, total: numerator / total)
        with penalised:
            sweep(lambda numerator, total: numerator * exp(log(total) * -tau))
    with when(~all_lanes(near.value), likely=False):
        _update_logarithms(solver.address, side.address, dtype=dtype)


@outlined
def _update_logarithms(workspace: Any, address: Any, *, dtype: Any) -> None:
    solver, side = Solver(workspace, dtype), Side(address, dtype)
    for at in side.vectors():
        reference, old, peak, total = _wide(side, at, "reference", "previous", "peak", "sums")
        new = (peak + log(total)) * -side.tau
        step = new - (reference + log(old))
        extra = log(1 + copysign(1 - exp(-abs(step)), step) * solver.gain)
        store(side.potential, at, new + select(_finite(step), extra, 0))
        with when(any_lane(new != new)):
            solver.failed = 1
    absorb(address, dtype=dtype)


@outlined
def survey(workspace: Any, address: Any, *, dtype: Any) -> None:
    """Set `error`, `plan_mass` and `target_mass`, and whether a weight has nowhere to go."""
    side, eps = Side(address, dtype), Solver(workspace, dtype).eps
    error, mass, wanted = (Variable(side.wide) for _ in range(3))
    stranded, penalised = Variable(side.wide != 0), side.rho < math.inf
    with when(penalised):
        read_potentials(address, dtype=dtype)
    for at in side.vectors():
        weight, share, scaling, total = _wide(side, at, "weight", "share", "scaling", "sums")
        marginal, target = share * (scaling * total), Variable(weight)
        with when(penalised):
            potential, log_weight = _wide(side, at, "potential", "log_weight")
            target.value = select(weight == 0, 0, exp(fma(potential, -eps / side.rho, log_weight)))
        error.value += abs(marginal - target.value)
        mass.value += marginal
        wanted.value += target.value
        stranded.value |= total == 0
    side.error, side.plan_mass = reduce_sum(error.value), reduce_sum(mass.value)
    side.target_mass, side.stranded = (
        reduce_sum(wanted.value),
        any_lane(stranded.value) & ~penalised,
    )


@outlined
def appraise(workspace: Any, address: Any, *, dtype: Any) -> None:
    """From `potential`, set `utility`, its part of the dual objective, and `largest`."""
    side, eps = Side(address, dtype), Solver(workspace, dtype).eps
    utility, largest, rho = Variable(side.wide), Variable(side.wide), side.rho
    for at in side.vectors():
        weight, potential = _wide(side, at, "weight", "potential")
        potential = potential * eps
        each = Variable(potential)
        with when(rho < math.inf):
            each.value = utility_of(potential, rho)
        utility.value += select(weight == 0, 0, weight * each.value)
        largest.value = maximum(select(_finite(potential), abs(potential), 0), largest.value)
    side.utility, side.largest = reduce_sum(utility.value), reduce_max(largest.value)


@outlined
def translate(address: Any, shift: Any, *, dtype: Any) -> None:
    """Add `shift` to the potentials over eps, while the other side subtracts it."""
    side = Side(address, dtype)
    for at in side.vectors():
        reference, peak, potential = _wide(side, at, "reference", "peak", "potential")
        store(side.reference, at, reference + shift)
        store(side.potential, at, potential + shift)
        store(side.peak, at, peak - shift)
    refresh(address, dtype=dtype)


@outlined
def write_live(workspace: Any, address: Any, *, dtype: Any) -> None:
    """Round `potential` to what the working type holds of it, and write that."""
    side, eps = Side(address, dtype), Solver(workspace, dtype).eps
    for at in side.vectors():
        rounded = convert(_wide(side, at, "potential")[0] * eps, dtype)
        store(side.previous, at, rounded)
        store(side.potential, at, convert(rounded, types.float64) / eps)
    for at in span(0, side.live):
        result_of(side)[side.index[at] * side.result_stride] = side.previous[at]


def copy(side: Side, source: str, target: str) -> None:
    for at in side.vectors():
        store(getattr(side, target), at, _wide(side, at, source)[0])


def extrapolate(side: Side, eps: Any, new_eps: Any, share: Any) -> None:
    """Carry `potential` to another eps, moving on by `share` of its change since `earlier`."""
    for at in side.vectors():
        potential, earlier = _wide(side, at, "potential", "earlier")
        move = (potential * eps - earlier) * share
        store(side.earlier, at, select(share > 0, potential * eps, earlier))
        store(side.potential, at, (potential * eps + select(_finite(move), move, 0)) / new_eps)
