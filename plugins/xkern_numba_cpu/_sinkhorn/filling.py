"""Fills a slot of `scalings` with a problem's weights and first scalings."""

from __future__ import annotations

import math

from xkern_numba_cpu._math import exp, exp_nonpositive, format_of
from xkern_numba_cpu._simd import (
    all_lanes,
    convert,
    first_lanes,
    lanes,
    load,
    maximum,
    minimum,
    reduce_max,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT
from xkern_numba_cpu._sinkhorn.panels import store_input
from xkern_numba_cpu._sinkhorn.slots import Slot, Slots
from xkern_numba_cpu._sinkhorn.state import RHO, START, WEIGHTS
from xkern_numba_cpu._trace import Variable, cast, either, span, when


def fill_slot(slots: Slots, slot: Slot) -> None:
    """It stays `sound` only if the problem is valid, and its start within range."""
    p, group, size = slots.p, slots.group, lanes(slots.dtype)
    slot.plain, slot.due, slot.omega = group.side, 1, 1
    slot.error = slot.marked = math.inf
    for at in span(0, 2):
        side, length = slots.side(slot, at), p.lengths[at]
        weight, scaling, sums = slots.arrays(slot, at, "weight", "scaling", "sums")
        side.rho = slots.number(RHO + at, slot.problem, math.inf)
        side.tau = 1 / (1 + group.eps / side.rho)
        slot.sound &= (p.addresses[RHO + at] == 0) | ((side.rho > 0) & (side.rho < math.inf))
        last = (length - 1) & -size
        with either(p.addresses[WEIGHTS + at] != 0) as (given, uniform):
            with given:
                slots.read(WEIGHTS + at, slot.problem, length, weight)
            with uniform:
                for k in slots.vectors(at):
                    store(weight, k, splat(1 / cast(length, FLOAT), weight))
        store(weight, last, select(first_lanes(length - last, weight), load(weight, last), 0))
        mass, signed = Variable(slots.wide), Variable(splat(0, weight) == 0)
        for k in slots.vectors(at):
            w = load(weight, k)
            mass.value += w
            signed.value &= w >= 0
            store(scaling, k, splat(1, weight))
        store(sums, last, splat(1, weight))
        side.mass = reduce_sum(mass.value)
        slot.sound &= all_lanes(signed.value) & (side.mass > 0) & (side.mass < math.inf)

    first, second = slots.side(slot, 0), slots.side(slot, 1)
    equal = abs(first.mass - second.mass) <= p.slack * maximum(first.mass, second.mass)
    slot.sound &= equal | ~slots.balanced
    ratio = select(slots.balanced, first.mass / second.mass, 1)
    second.mass, second.offset = second.mass * ratio, 0
    weight, scaling = slots.arrays(slot, 1, "weight", "scaling")
    with either(p.addresses[START] != 0) as (warm, cold):
        with warm:
            _start_warm(slots, slot)
        with cold, when(slots.operator.has_lifts(1) & (group.side == 0)):
            lift, slope = slots.operator.lifts(1), -1 / group.eps
            for k in slots.vectors(1):
                store(scaling, k, exp_nonpositive(lift(k) * slope))
    first.offset = group.offset - second.offset
    for k in span(0, select(ratio != 1, p.lengths[1], 0), size):
        store(weight, k, convert(load(weight, k), FLOAT) * ratio)
    at, inflow = 1 - group.side, Variable(splat(0, weight))
    weight, scaling, inputs = slots.arrays(slot, at, "weight", "scaling", "input")
    for k in slots.vectors(at):
        inflow.value += store_input(inputs, k, load(weight, k) * load(scaling, k))
    slots.side(slot, at).mean_input = reduce_sum(inflow.value) / cast(p.lengths[at], slots.dtype)


def _start_warm(slots: Slots, slot: Slot) -> None:
    """The first update is a plain one, so only g counts."""
    weight, scaling = slots.arrays(slot, 1, "weight", "scaling")
    slots.read(START + 1, slot.problem, slots.p.lengths[1], scaling)
    low, high = Variable(splat(math.inf, weight)), Variable(splat(-math.inf, weight))
    lift = slots.operator.lifts(1)
    for k in slots.vectors(1):
        g, live = load(scaling, k) - lift(k), load(weight, k) > 0
        store(scaling, k, g)
        low.value = minimum(select(live, g, math.inf), low.value)
        high.value = maximum(select(live, g, -math.inf), high.value)
    middle = reduce_max(high.value) / 2 - reduce_max(-low.value) / 2
    slots.side(slot, 1).offset, slope = cast(middle, FLOAT) / slots.group.eps, 1 / slots.group.eps
    for k in slots.vectors(1):
        x = select(load(weight, k) > 0, (load(scaling, k) - middle) * slope, 0)
        slot.sound &= all_lanes(abs(x) < -format_of(x).lowest)
        store(scaling, k, exp(x))
