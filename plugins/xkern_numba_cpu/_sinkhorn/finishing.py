"""Writes the results of a slot of `scalings`, or marks its problem as left over."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from numba.core import types

from xkern_numba_cpu._math import exp, log
from xkern_numba_cpu._simd import (
    all_lanes,
    any_lane,
    convert,
    fma,
    lanes,
    load,
    minimum,
    reduce_sum,
    select,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT
from xkern_numba_cpu._sinkhorn.panels import log_of_scaling, log_sum_of_line
from xkern_numba_cpu._sinkhorn.schedule import utility_of
from xkern_numba_cpu._sinkhorn.slots import ARRAYS, Slot, Slots
from xkern_numba_cpu._sinkhorn.state import CONVERGED, COUNT, ERROR, LEFT_OVER, POTENTIALS, VALUE
from xkern_numba_cpu._trace import Variable, cast, span, when

_EXACT_COUNTS, _LARGEST_POTENTIAL = 2**24, 2.0**127  # in either working type


def leave(slots: Slots, problem: Any, steps: Any) -> None:
    slots.set_number(VALUE, problem, steps)
    slots.set_number(ERROR, problem, LEFT_OVER)
    slots.report_left_over()


def hand_on(slots: Slots, slot: Slot, steps: Any) -> None:
    """Leave a problem whose second side had taken so many steps before its last update."""
    usable = Variable(~slots.solving & (steps > 0) & (steps < _EXACT_COUNTS))
    for at in span(0, select(usable.value, cast(2, INT), 0)):
        previous, potential = slots.arrays(slot, at, "previous", "input")
        lift = slots.operator.lifts(at)
        for k in slots.vectors(at):
            x = convert(log(load(previous, k)), FLOAT) + slots.side(slot, at).offset
            x = x * slots.group.eps + lift(k)
            usable.value &= all_lanes(abs(x) < _LARGEST_POTENTIAL)
            store(potential, k, x)
        slots.write(POTENTIALS + at, slot.problem, slots.p.lengths[at], potential)
    leave(slots, slot.problem, select(usable.value, steps, 0))


def _finals(slots: Slots, slot: Slot, at: Any) -> Callable[[Any], Any]:
    """What loads a vector of the resulting scalings.

    The first side's last update only measured the error, except at a solve's zeros.
    """
    weight, scaling, previous = slots.arrays(slot, at, *ARRAYS[:3])
    live, empty = (select(x, scaling, previous) for x in (at == 1, slots.solving | (at == 1)))
    return lambda k: select(load(weight, k) == 0, load(empty, k), load(live, k))


def _find_potentials(slots: Slots, slot: Slot, at: Any) -> None:
    """Put them, less the offset, in place of the inputs, and set a constraint's `utility`."""
    side, eps, utility = slots.side(slot, at), slots.group.eps, Variable(slots.wide)
    weight, potential = slots.arrays(slot, at, "weight", "input")
    final, lift = _finals(slots, slot, at), slots.operator.lifts(at)
    first_empty = Variable(slots.p.lengths[at])
    # Two short loops overlap more of their iterations than one long one.
    for k in slots.vectors(at):
        store(potential, k, log_of_scaling(final(k)))
    for k in slots.vectors(at):
        w, x = load(weight, k), fma(load(potential, k), eps, lift(k))
        store(potential, k, x)
        utility.value = fma(convert(x, FLOAT), w, utility.value)
        with when(any_lane(w == 0), likely=False):
            first_empty.value = minimum(first_empty.value, k)
    side.utility = reduce_sum(utility.value) + side.offset * eps * side.mass
    side.first_empty = first_empty.value


def _survey(slots: Slots, slot: Slot, at: Any) -> tuple[Any, Any]:
    """A side's error and the plan's mass. It sets the `utility` of a penalised side."""
    side, eps, final = slots.side(slot, at), slots.group.eps, _finals(slots, slot, at)
    weight, potential, sums = slots.arrays(slot, at, "weight", "input", "sums")
    gaps, mass, utility = (Variable(slots.wide) for _ in range(3))
    shift, rho = side.offset * eps, side.rho
    for k in slots.vectors(at):
        w, x = load(weight, k), load(potential, k)
        marginal, target = w * (final(k) * load(sums, k)), Variable(w)
        with when(rho < math.inf):
            each = select(w > 0, utility_of(convert(x, FLOAT) + shift, rho), 0)
            utility.value = fma(each, w, utility.value)
            target.value = w * exp(fma(x, -1 / rho, shift / -rho))
        gaps.value += abs(marginal - select(w > 0, target.value, 0))
        mass.value += marginal
    side.utility = select(rho < math.inf, reduce_sum(utility.value), side.utility)
    return reduce_sum(gaps.value), reduce_sum(mass.value)


def finish(slots: Slots, slot: Slot, moved: Any) -> None:
    """A balanced problem's last update was a plain one of the second side. So the plan has its
    mass, and all of the error is what the first side has `moved` since."""
    p, eps = slots.p, slots.group.eps
    first, second = slots.side(slot, 0), slots.side(slot, 1)
    gaps, mass = Variable(select(slots.balanced, moved, 0)), Variable(first.mass)
    for at in span(0, 2):
        _find_potentials(slots, slot, at)
        with when(~slots.balanced):
            gap, mass.value = _survey(slots, slot, at)
            gaps.value += gap
    value = first.utility + second.utility - eps * (mass.value - first.mass * second.mass)
    error = 2 * gaps.value / (first.mass + second.mass)
    centring = (second.utility - first.utility) / (2 * first.mass)
    centring = select(slots.solving & slots.balanced, centring, 0)
    for at in span(0, 2):
        (potential,) = slots.arrays(slot, at, "input")
        shift = slots.side(slot, at).offset * eps + select(at == 0, centring, -centring)
        head = cast(shift, slots.dtype)
        tail = cast(shift - cast(head, FLOAT), slots.dtype)
        for k in slots.vectors(at):
            store(potential, k, load(potential, k) + tail + head)
        _redo_empty(slots, slot, at, select(at == 0, centring, -centring))
        slots.write(POTENTIALS + at, slot.problem, p.lengths[at], potential)
    slots.set_number(VALUE, slot.problem, value)
    slots.set_number(ERROR, slot.problem, error)
    slot.sound = (abs(slots.number(VALUE, slot.problem)) < math.inf) & (error < math.inf)
    with when(slots.solving):
        count, met = slots.group.count, error <= p.tol
        slots.operand(CONVERGED, slot.problem, types.uint8)[0] = met
        slots.operand(COUNT, slot.problem, types.int32)[0] = count
        resolved = slots.balanced | slots.resolves(abs(first.offset) + abs(second.offset))
        slot.sound &= resolved & (met | (count >= p.max_iter))


def _redo_empty(slots: Slots, slot: Slot, at: Any, centring: Any) -> None:
    """Write the potentials of the zero weights that the last update gave a scaling of 1."""
    p, side, eps = slots.p, slots.side(slot, at), slots.group.eps
    weight, potential = slots.arrays(slot, at, "weight", "input")
    others, scaling, previous, _, exponents = slots.arrays(slot, 1 - at, *ARRAYS)
    before = select(slots.solving & (at == 0), scaling, previous)
    cost, known = slots.operator.cost(0), Variable(cast(False, types.boolean))
    final, lift = _finals(slots, slot, at), slots.operator.lifts(1 - at)
    end = select(slots.operator.has_matrix, p.lengths[at], 0)
    for k in span(side.first_empty, end, lanes(weight)):
        marked = (load(weight, k) == 0) & (final(k) == 1)
        stop = minimum(k + lanes(weight), p.lengths[at])
        for i in span(k, select(any_lane(marked), stop, k)):
            with when(marked[i - k]):
                for j in span(0, select(known.value, 0, p.lengths[1 - at]), lanes(weight)):
                    x = log(load(others, j)) + log(load(before, j))
                    store(exponents, j, fma(lift(j), 1 / eps, x))
                known.value = True
                line = cost.start, p.code, i * p.cost_strides[at], p.cost_strides[1 - at]
                shift = cost.least, 1 / eps
                found = log_sum_of_line(line, p.lengths[1 - at], shift, exponents, slots.spare)
                potential[i] = eps * side.tau * (side.offset - found) + centring
