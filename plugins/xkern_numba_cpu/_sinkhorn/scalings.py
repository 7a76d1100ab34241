"""Sinkhorn's iteration on plain scalings, for groups of problems that share a kernel.

It is the first attempt at every problem, and needs one kernel, no annealing and no logarithm
inside the loop. Every sum is checked against what underflow may have taken from it. A problem
that fails that check, or is invalid, slow or in need of more digits, is left to `solver`.
That goes on from the last sound step of a fixed number, and starts a solve again.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu._math import format_of, log
from xkern_numba_cpu._simd import (
    all_lanes,
    fma,
    lanes,
    load,
    minimum,
    pointer,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.bands import has_absorbed
from xkern_numba_cpu._sinkhorn.filling import fill_slot
from xkern_numba_cpu._sinkhorn.finishing import finish, hand_on, leave
from xkern_numba_cpu._sinkhorn.headers import INT
from xkern_numba_cpu._sinkhorn.panels import RUN, store_input
from xkern_numba_cpu._sinkhorn.schedule import (
    FIRST_PATIENCE,
    is_mild,
    is_ready,
    look_ahead,
    next_block,
)
from xkern_numba_cpu._sinkhorn.slots import Slot, Slots
from xkern_numba_cpu._sinkhorn.state import EPS, ERROR, LEFT_OVER
from xkern_numba_cpu._sinkhorn.turns import Machine
from xkern_numba_cpu._trace import Variable, cast, either, span, when

_NEW, _BUILT, _SUMMED = range(3)


class Scalings(Slots, Machine):
    """Finished problems give their slots to the last ones, so the live slots are adjacent."""

    def begin(self, problem: Any, is_first: Any) -> None:
        self.operator.begin(self.p.addresses, problem, is_first, self.spare, self.common)
        self.group.phase, self.group.first = _NEW, problem

    def advance(self) -> Any:
        return self.operator.resume(self._advance)

    def work(self, part: Any, parts: Any) -> None:
        self.operator.work(part, parts, self.spare, logarithms=False)

    def _advance(self) -> None:
        group, operator = self.group, self.operator
        with either(group.phase == _SUMMED) as (summed, opening):
            with summed:
                self._take_sums()
            with opening:
                with when(group.phase == _NEW):
                    self._open()
                with when(~operator.is_asked):
                    self._fill()
        group.phase = select(operator.is_asked, cast(_BUILT, INT), _SUMMED)
        with when(~operator.is_asked & (group.live > 0)):
            slot = self.slot(0)
            (source,) = self.arrays(slot, 1 - group.side, "input")
            (target,) = self.arrays(slot, group.side, "sums")
            arrays = source, target, pointer(slot.address, self.dtype) + self.between
            operator.ask_to_apply(group.side, arrays, group.live, self.stride, self.p.lone)

    def _opening(self) -> Any:
        """The side that is updated first. A cloud's lifts come with the first sums."""
        return select(self.operator.is_cloud, self.operator.long_side, 0)

    def _open(self) -> None:
        p, group, form = self.p, self.group, format_of(self.dtype)
        least, greatest = self.operator.bounds()
        eps = self.number(EPS, group.first)
        spread = (greatest - least) / eps
        group.eps, group.offset = eps, least / eps
        group.live, group.side, group.count = 0, self._opening(), 0
        # A cloud's lifts are checked as they are found.
        is_lifted = self.operator.is_lifted & ~self.operator.is_cloud
        span_of_potentials = select(is_lifted, math.inf, -2 * form.lowest)
        reach = 16 + abs(group.offset) + minimum(spread, span_of_potentials)
        group.mild = mild = is_mild(p, eps, spread) & self.resolves(reach)
        for _ in self._problems():
            with when(mild):
                self.operator.ask_to_build(eps)

    def _problems(self) -> Iterator[Any]:
        """A loop over those of the group that are still to be solved."""
        p, first = self.p, self.group.first
        for problem in span(first, minimum(first + p.group, p.problems)):
            with when((p.only_left_over == 0) | (self.number(ERROR, problem) == LEFT_OVER)):
                yield problem

    def _fill(self) -> None:
        group = self.group
        for problem in self._problems():
            slot = self.slot(group.live)
            slot.problem, slot.sound = problem, group.mild
            with when(group.mild != 0):
                fill_slot(self, slot)
            with either(slot.sound != 0) as (sound, odd):
                with sound:
                    group.live += 1
                with odd:
                    leave(self, problem, 0)

    def _take_sums(self) -> None:
        group = self.group
        at, live = group.side, group.live
        for back in span(0, select(has_absorbed(self, at), 0, live)):
            slot = self.slot(live - 1 - back)
            done = Variable(cast(False, types.boolean))
            moved = self._update(slot, at)
            with when(slot.sound != 0), either(at == 0) as (first, second):
                with first:
                    done.value = self._is_ready(slot, moved)
                    with when(done.value):
                        finish(self, slot, moved)
                with second, when(self.solving & ~self.balanced & (slot.plain == 0)):
                    self._translate(slot)
            with when(slot.sound == 0, likely=False):
                hand_on(self, slot, group.count - 1 + at)
            with when(done.value | (slot.sound == 0), likely=False):
                group.live -= 1
                source, target = (
                    pointer(x.address, self.dtype) for x in (self.slot(group.live), slot)
                )
                for k in span(
                    0, select(live - 1 - back < group.live, self.between, 0), lanes(source)
                ):
                    store(target, k, load(source, k))
        group.side, group.count = 1 - at, group.count + at

    def _update(self, slot: Slot, at: Any) -> Any:
        """Half an iteration. Returns about how far the marginal was from its target."""
        side, zero, step = self.side(slot, at), splat(0, self.dtype), self.rule(slot, at)
        scaling, previous, inputs = self.arrays(slot, at, "scaling", "previous", "input")
        sound, moved, inflow = Variable(zero == 0), Variable(self.wide), Variable(zero)
        length, size = self.p.lengths[at], lanes(zero)
        # A zero weight's sum matters only at the end, when an array's can be redone.
        excused = select(self.operator.has_matrix, zero, -1)
        wanted, gain, tau = Variable(self.wide), self.gain(slot, at), side.tau

        def sweep(penalised: bool, relaxed: bool) -> None:
            for start in span(0, length, RUN * size):
                run = Variable(zero)
                for k in span(start, minimum(start + RUN * size, length), size):
                    w, old, total, fine, plain, extra, new = step(k, penalised, relaxed)
                    sound.value &= fine | (w == excused)
                    # A weight times a sum is of the order of the mass squared, and may underflow.
                    run.value = fma(w, total * abs(plain - old), run.value)
                    if penalised:
                        wanted.value += w * (total * plain) * fma(extra, 1 - 1 / tau, 1)
                    store(previous, k, old)
                    store(scaling, k, new)
                    inflow.value += store_input(inputs, k, w * new)
                moved.value += run.value

        with either(side.rho < math.inf) as (penalised, constrained):
            with penalised:
                sweep(True, True)
                side.wanted = reduce_sum(wanted.value)
            with constrained, either(gain > 0) as (relaxed, plain):
                with relaxed:
                    sweep(False, True)
                with plain:
                    sweep(False, False)
        side.mean_input = reduce_sum(inflow.value) / cast(length, self.dtype)
        slot.sound = all_lanes(sound.value)
        return reduce_sum(moved.value)

    def _is_ready(self, slot: Slot, moved: Any) -> Any:
        """Whether the scalings before the first side's update are the result. If not, plan on."""
        p, count, ready = self.p, self.group.count, Variable(self.group.count == self.p.steps)
        with when(self.solving):
            first, second = self.side(slot, 0), self.side(slot, 1)
            error = 2 * moved / (first.tau * (first.mass + second.mass))
            ready.value = is_ready(p, slot, error, count)
            slot.sound = ready.value | (count < FIRST_PATIENCE)
            with when(count == slot.due):
                slot.omega, slot.block = next_block(slot.omega, error, slot.marked, slot.block)
                slot.due, slot.marked = count + slot.block, error
            look_ahead(p, slot, error, count, self.balanced & (slot.omega == 1))
        return ready.value

    def _translate(self, slot: Slot) -> None:
        """Move the best constant from g to f."""
        first, second = self.side(slot, 0), self.side(slot, 1)
        masses = [select(x.rho < math.inf, x.wanted, x.mass) for x in (first, second)]
        gap = log(masses[0] / masses[1])
        shift = gap / (1 / first.rho + 1 / second.rho) / self.group.eps
        shift = select((abs(gap) > 8 * self.precision) & (abs(shift) < math.inf), shift, 0)
        first.offset, second.offset = first.offset + shift, second.offset - shift
