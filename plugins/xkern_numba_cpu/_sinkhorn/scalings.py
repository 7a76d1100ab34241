"""Sinkhorn's iteration on plain scalings, for groups of problems that share a kernel.

It is the first attempt at every problem, and needs one kernel, no annealing and no logarithm
inside the loop. Every sum is checked against what underflow may have taken from it. A problem
that fails that check, or is invalid, slow or in need of more digits, is left to `solver`.
That goes on from the last sound step of a fixed number, and starts a solve again.

A point's potential over eps is `log(scaling)` plus its side's `offset`. The two offsets add up to
the least cost over eps, which the kernel lacks. Where the kernel is lifted, the point's lift over
eps comes on top.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from typing import Any, ClassVar, NamedTuple

from numba.core import types

from xkern_numba_cpu._access import CODES, read_row, write_row
from xkern_numba_cpu._math import exp, exp_nonpositive, format_of, log
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import (
    VECTOR_BYTES,
    address_of,
    all_lanes,
    any_lane,
    convert,
    first_lanes,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    padded,
    pointer,
    reduce_max,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT, Header
from xkern_numba_cpu._sinkhorn.operator import Operator
from xkern_numba_cpu._sinkhorn.panels import (
    RUN,
    least_sum,
    log_of_scaling,
    log_sum_of_line,
    store_input,
)
from xkern_numba_cpu._sinkhorn.schedule import (
    FIRST_PATIENCE,
    WIDEST,
    is_met,
    is_near,
    next_block,
    utility_of,
)
from xkern_numba_cpu._sinkhorn.state import (
    CONVERGED,
    COUNT,
    EPS,
    ERROR,
    LEFT_OVER,
    POTENTIALS,
    RHO,
    START,
    VALUE,
    WEIGHTS,
)
from xkern_numba_cpu._sinkhorn.turns import Machine
from xkern_numba_cpu._trace import Variable, cast, either, span, when

_GROUP_BYTES, _SLOT_HEADER_BYTES = 128, 192
_ARRAYS = ("weight", "scaling", "previous", "input", "sums")
_NEW, _BUILT, _SUMMED = range(3)
_EXACT_COUNTS, _LARGEST_POTENTIAL = 2**24, 2.0**127  # in either working type


def group_bytes(lengths: tuple[int, int], slots: int, itemsize: int, grid: bool) -> int:
    """What a workspace needs after its operator. Packing reads a little beyond the last array."""
    n, m = (round_up(length * itemsize, VECTOR_BYTES) for length in lengths)
    each = _SLOT_HEADER_BYTES + len(_ARRAYS) * (n + m) + n * grid
    return round_up(_GROUP_BYTES + slots * each + 4 * VECTOR_BYTES, 128)


class _Group(Header):
    numbers: ClassVar = {
        **dict.fromkeys(("phase", "first", "live", "side", "count", "mild"), INT),
        **dict.fromkeys(("eps", "offset"), FLOAT),
    }


class _Slot(Header):
    """One problem of a group. Its sides' headers and arrays follow."""

    numbers: ClassVar = {
        **dict.fromkeys(("problem", "sound", "plain", "due", "block"), INT),
        **dict.fromkeys(("omega", "error", "marked"), FLOAT),
    }


class _Side(Header):
    numbers: ClassVar = {
        **dict.fromkeys(("rho", "tau", "mass", "mean_input", "offset", "wanted", "utility"), FLOAT),
        "first_empty": INT,
    }


class _Step(NamedTuple):
    """The update of a vector of points."""

    weight: Any
    old: Any
    total: Any
    fine: Any
    """Where the sum and the scaling are within range. Elsewhere the scaling is 1."""
    plain: Any
    extra: Any
    """The share that over-relaxation adds."""
    new: Any


class Scalings(Machine):
    """Finished problems give their slots to the last ones, so the live slots are adjacent."""

    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        self.operator = Operator(workspace, p.operator, self.dtype)
        self.group = _Group(workspace + p.operator_bytes, self.dtype)
        self.itemsize, self.wide = self.dtype.bitwidth // 8, convert(splat(0, spare), FLOAT)
        n, m = (padded(p.lengths[at], spare) for at in range(2))
        self.between = _SLOT_HEADER_BYTES // self.itemsize + len(_ARRAYS) * (n + m)
        self.stride = self.between + select(self.operator.is_grid, n, 0)
        self.balanced = (p.addresses[RHO] | p.addresses[RHO + 1]) == 0
        self.solving, self.precision = p.steps < 0, format_of(spare).eps

    def slot(self, at: Any) -> _Slot:
        start = self.group.address + _GROUP_BYTES
        return _Slot(start + at * self.stride * self.itemsize, self.dtype)

    def side(self, slot: _Slot, at: Any) -> _Side:
        return _Side(slot.address + 64 * (1 + at), self.dtype)

    def arrays(self, slot: _Slot, at: Any, *names: str) -> list[Any]:
        before, own = (padded(self.p.lengths[x], self.spare) for x in (0, at))
        start = pointer(slot.address + _SLOT_HEADER_BYTES, self.dtype) + before * len(_ARRAYS) * at
        return [start + own * _ARRAYS.index(name) for name in names]

    def vectors(self, at: Any) -> Iterator[Any]:
        return span(0, self.p.lengths[at], lanes(self.dtype))

    def read(self, which: Any, problem: Any, count: Any, target: Any) -> None:
        """Operands and results may have a narrower type than the iteration."""
        source, zero = address_of(self.operand(which, problem)), cast(0, INT)
        read_row(source, self.p.working_code, zero, self.p.strides[which], count, target)

    def write(self, which: Any, problem: Any, count: Any, source: Any) -> None:
        target, zero = address_of(self.operand(which, problem)), cast(0, INT)
        write_row(target, self.p.working_code, zero, self.p.strides[which], count, source)

    def number(self, which: Any, problem: Any, default: float = math.nan) -> Any:
        found = Variable(cast(default, FLOAT))
        with when(self.p.addresses[which] != 0):
            for dtype in self._working_types():
                found.value = self.operand(which, problem, dtype)[0]
        return found.value

    def set_number(self, which: int, problem: Any, value: Any) -> None:
        for dtype in self._working_types():
            self.operand(which, problem, dtype)[0] = value

    def _working_types(self) -> Iterator[Any]:
        """Trace the body for each, as branches."""
        with either(self.p.working_code == CODES["float32"]) as cases:
            for case, dtype in zip(cases, (types.float32, FLOAT), strict=True):
                with case:
                    yield dtype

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

    def _leave(self, problem: Any, steps: Any) -> None:
        self.set_number(VALUE, problem, steps)
        self.set_number(ERROR, problem, LEFT_OVER)
        self.report_left_over()

    def _hand_on(self, slot: _Slot, steps: Any) -> None:
        """Leave a problem whose second side had taken so many steps before its last update."""
        usable = Variable(~self.solving & (steps > 0) & (steps < _EXACT_COUNTS))
        for at in span(0, select(usable.value, cast(2, INT), 0)):
            previous, potential = self.arrays(slot, at, "previous", "input")
            lift = self.operator.lifts(at)
            for k in self.vectors(at):
                x = convert(log(load(previous, k)), FLOAT) + self.side(slot, at).offset
                x = x * self.group.eps + lift(k)
                usable.value &= all_lanes(abs(x) < _LARGEST_POTENTIAL)
                store(potential, k, x)
            self.write(POTENTIALS + at, slot.problem, self.p.lengths[at], potential)
        self._leave(slot.problem, select(usable.value, steps, 0))

    def resolves(self, exponent: Any) -> Any:
        """Whether exponents of that size round by far less than a solve's tolerance."""
        precision = select(self.p.working_code == CODES["float32"], 2.0**-23, 2.0**-52)
        return ~self.solving | (4 * precision * exponent <= self.p.tol)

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
        # Between equal sides, little mass moves however small eps is.
        widest = select(p.symmetric != 0, math.inf, WIDEST)
        mild = (eps > 0) & (eps < math.inf) & (spread <= widest) & self.resolves(reach)
        group.mild = mild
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
                self._load(slot)
            with either(slot.sound != 0) as (sound, odd):
                with sound:
                    group.live += 1
                with odd:
                    self._leave(problem, 0)

    def _load(self, slot: _Slot) -> None:
        p, group, size = self.p, self.group, lanes(self.dtype)
        slot.plain, slot.due, slot.omega = group.side, 1, 1
        slot.error = slot.marked = math.inf
        for at in span(0, 2):
            side, length = self.side(slot, at), p.lengths[at]
            weight, scaling, sums = self.arrays(slot, at, "weight", "scaling", "sums")
            side.rho = self.number(RHO + at, slot.problem, math.inf)
            side.tau = 1 / (1 + group.eps / side.rho)
            slot.sound &= (p.addresses[RHO + at] == 0) | ((side.rho > 0) & (side.rho < math.inf))
            last = (length - 1) & -size
            with either(p.addresses[WEIGHTS + at] != 0) as (given, uniform):
                with given:
                    self.read(WEIGHTS + at, slot.problem, length, weight)
                with uniform:
                    for k in self.vectors(at):
                        store(weight, k, splat(1 / cast(length, FLOAT), weight))
            store(weight, last, select(first_lanes(length - last, weight), load(weight, last), 0))
            mass, signed = Variable(self.wide), Variable(splat(0, weight) == 0)
            for k in self.vectors(at):
                w = load(weight, k)
                mass.value += w
                signed.value &= w >= 0
                store(scaling, k, splat(1, weight))
            store(sums, last, splat(1, weight))
            side.mass = reduce_sum(mass.value)
            slot.sound &= all_lanes(signed.value) & (side.mass > 0) & (side.mass < math.inf)

        first, second = self.side(slot, 0), self.side(slot, 1)
        equal = abs(first.mass - second.mass) <= p.slack * maximum(first.mass, second.mass)
        slot.sound &= equal | ~self.balanced
        ratio = select(self.balanced, first.mass / second.mass, 1)
        second.mass, second.offset = second.mass * ratio, 0
        weight, scaling = self.arrays(slot, 1, "weight", "scaling")
        with either(p.addresses[START] != 0) as (warm, cold):
            with warm:
                self._start_warm(slot)
            with cold, when(self.operator.has_lifts(1) & (group.side == 0)):
                lift, slope = self.operator.lifts(1), -1 / group.eps
                for k in self.vectors(1):
                    store(scaling, k, exp_nonpositive(lift(k) * slope))
        first.offset = group.offset - second.offset
        for k in span(0, select(ratio != 1, p.lengths[1], 0), size):
            store(weight, k, convert(load(weight, k), FLOAT) * ratio)
        at, inflow = 1 - group.side, Variable(splat(0, weight))
        weight, scaling, inputs = self.arrays(slot, at, "weight", "scaling", "input")
        for k in self.vectors(at):
            inflow.value += store_input(inputs, k, load(weight, k) * load(scaling, k))
        self.side(slot, at).mean_input = reduce_sum(inflow.value) / cast(p.lengths[at], self.dtype)

    def _start_warm(self, slot: _Slot) -> None:
        """The first update is a plain one, so only g counts."""
        weight, scaling = self.arrays(slot, 1, "weight", "scaling")
        self.read(START + 1, slot.problem, self.p.lengths[1], scaling)
        low, high = Variable(splat(math.inf, weight)), Variable(splat(-math.inf, weight))
        lift = self.operator.lifts(1)
        for k in self.vectors(1):
            g, live = load(scaling, k) - lift(k), load(weight, k) > 0
            store(scaling, k, g)
            low.value = minimum(select(live, g, math.inf), low.value)
            high.value = maximum(select(live, g, -math.inf), high.value)
        middle = reduce_max(high.value) / 2 - reduce_max(-low.value) / 2
        self.side(slot, 1).offset, slope = cast(middle, FLOAT) / self.group.eps, 1 / self.group.eps
        for k in self.vectors(1):
            x = select(load(weight, k) > 0, (load(scaling, k) - middle) * slope, 0)
            slot.sound &= all_lanes(abs(x) < -format_of(x).lowest)
            store(scaling, k, exp(x))

    def _take_sums(self) -> None:
        group = self.group
        at, live = group.side, group.live
        for back in span(0, select(self._has_absorbed(at), 0, live)):
            slot = self.slot(live - 1 - back)
            done = Variable(cast(False, types.boolean))
            moved = self._update(slot, at)
            with when(slot.sound != 0), either(at == 0) as (first, second):
                with first:
                    done.value = self._is_ready(slot, moved)
                    with when(done.value):
                        self._finish(slot, moved)
                with second, when(self.solving & ~self.balanced & (slot.plain == 0)):
                    self._translate(slot)
            with when(slot.sound == 0, likely=False):
                self._hand_on(slot, group.count - 1 + at)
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

    def _has_absorbed(self, at: Any) -> Any:
        """Move the lifts of a cloud's columns in place of an update, if their sums are far from 1.

        A sum that may have lost terms moves its lift less than it should. Only a solve can allow
        that, since it vouches for its last iteration alone. The kernel then serves no other
        problem.
        """
        p, group, slot, length = self.p, self.group, self.slot(0), self.p.lengths[at]
        weight, scaling, inputs, sums = self.arrays(slot, at, "weight", "scaling", "input", "sums")
        may = self.operator.is_cloud & (at != self.operator.long_side) & (p.group == 1)
        may &= self.solving & self.balanced
        may &= group.count + 2 < minimum(p.max_iter, FIRST_PATIENCE)
        far, limit = Variable(splat(0, sums) != 0), 2.0 ** (format_of(sums).bias // 3)
        for k in span(0, select(may, length, 0), lanes(sums)):
            far.value |= (load(sums, k) < 1 / limit) | (load(sums, k) > limit)
        with when(any_lane(far.value), likely=False):
            lifts, least = self.operator.lift_array(at), self._least_sum(slot, at)
            for k in self.vectors(at):
                lift = fma(log(maximum(least, load(sums, k))), -group.eps, load(lifts, k))
                store(lifts, k, lift)
                store(scaling, k, splat(1, sums))
                store_input(inputs, k, load(weight, k))
            side = self.side(slot, at)
            side.mean_input = side.mass / cast(length, FLOAT)
            slot.plain, slot.due, slot.marked = 0, group.count + 1, math.inf
            self.operator.outdate()
        return any_lane(far.value)

    def _least_sum(self, slot: _Slot, at: Any) -> Any:
        mean = cast(self.side(slot, 1 - at).mean_input, self.dtype)
        return least_sum(mean, self.p.lengths[1 - at], self.spare)

    def _gain(self, slot: _Slot, at: Any) -> Any:
        return select((at == 1) & (slot.plain != 0), 0, slot.omega - 1)

    def rule(self, slot: _Slot, at: Any) -> Callable[[Any, bool, bool], _Step]:
        """What gives the update of a vector of points, if it is penalised or relaxed or neither."""
        side, form, zero = self.side(slot, at), format_of(self.dtype), splat(0, self.dtype)
        weight, scaling, sums = self.arrays(slot, at, "weight", "scaling", "sums")
        least, tau = self._least_sum(slot, at), side.tau
        gain, bias, slope = self._gain(slot, at), (tau - 1) * side.offset, -tau / side.rho
        lift = self.operator.lifts(at)

        def step(k: Any, penalised: bool, relaxed: bool) -> _Step:
            w, old, total = load(weight, k), load(scaling, k), load(sums, k)
            new = exp(fma(log(total), -tau, fma(lift(k), slope, bias))) if penalised else 1 / total
            fine = (total >= least) & (new >= 256 * form.tiny)
            if penalised:
                fine &= new < 1 / form.tiny
            plain = select(fine, new, 1)
            if not relaxed:
                return _Step(w, old, total, fine, plain, zero, plain)
            extra = (plain - old) / maximum(plain, old) * select(w > 0, splat(gain, zero), 0)
            return _Step(w, old, total, fine, plain, extra, fma(plain, extra, plain))

        return step

    def _update(self, slot: _Slot, at: Any) -> Any:
        """Half an iteration. Returns about how far the marginal was from its target."""
        side, zero, step = self.side(slot, at), splat(0, self.dtype), self.rule(slot, at)
        scaling, previous, inputs = self.arrays(slot, at, "scaling", "previous", "input")
        sound, moved, inflow = Variable(zero == 0), Variable(self.wide), Variable(zero)
        length, size = self.p.lengths[at], lanes(zero)
        # A zero weight's sum matters only at the end, when an array's can be redone.
        excused = select(self.operator.has_matrix, zero, -1)
        wanted, gain, tau = Variable(self.wide), self._gain(slot, at), side.tau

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

    def _is_ready(self, slot: _Slot, moved: Any) -> Any:
        """Whether the scalings before the first side's update are the result. If not, plan on.

        Only a plain update of the second side leaves all of the error on the first.
        """
        p, count, ready = self.p, self.group.count, Variable(self.group.count == self.p.steps)
        with when(self.solving):
            first, second = self.side(slot, 0), self.side(slot, 1)
            error = 2 * moved / (first.tau * (first.mass + second.mass))
            met = is_met(error, p.tol, count, p.addresses[START] != 0)
            ready.value = (slot.plain != 0) & (met | (count >= p.max_iter))
            slot.sound = ready.value | (count < FIRST_PATIENCE)
            with when(count == slot.due):
                slot.omega, slot.block = next_block(slot.omega, error, slot.marked, slot.block)
                slot.due, slot.marked = count + slot.block, error
            near = (count > 0) & is_near(error, slot.error, slot.omega, p.tol)
            slot.plain = near | (self.balanced & (slot.omega == 1)) | (count + 1 >= p.max_iter)
            slot.error = select(count > 0, error, math.inf)
        return ready.value

    def _translate(self, slot: _Slot) -> None:
        """Move the best constant from g to f."""
        first, second = self.side(slot, 0), self.side(slot, 1)
        masses = [select(x.rho < math.inf, x.wanted, x.mass) for x in (first, second)]
        gap = log(masses[0] / masses[1])
        shift = gap / (1 / first.rho + 1 / second.rho) / self.group.eps
        shift = select((abs(gap) > 8 * self.precision) & (abs(shift) < math.inf), shift, 0)
        first.offset, second.offset = first.offset + shift, second.offset - shift

    def _finals(self, slot: _Slot, at: Any) -> Callable[[Any], Any]:
        """What loads a vector of the resulting scalings.

        The first side's last update only measured the error, except at a solve's zeros.
        """
        weight, scaling, previous = self.arrays(slot, at, *_ARRAYS[:3])
        live, empty = (select(x, scaling, previous) for x in (at == 1, self.solving | (at == 1)))
        return lambda k: select(load(weight, k) == 0, load(empty, k), load(live, k))

    def _find_potentials(self, slot: _Slot, at: Any) -> None:
        """Put them, less the offset, in place of the inputs, and set a constraint's `utility`."""
        side, eps, utility = self.side(slot, at), self.group.eps, Variable(self.wide)
        weight, potential = self.arrays(slot, at, "weight", "input")
        final, lift = self._finals(slot, at), self.operator.lifts(at)
        first_empty = Variable(self.p.lengths[at])
        # Two short loops overlap more of their iterations than one long one.
        for k in self.vectors(at):
            store(potential, k, log_of_scaling(final(k)))
        for k in self.vectors(at):
            w, x = load(weight, k), fma(load(potential, k), eps, lift(k))
            store(potential, k, x)
            utility.value = fma(convert(x, FLOAT), w, utility.value)
            with when(any_lane(w == 0), likely=False):
                first_empty.value = minimum(first_empty.value, k)
        side.utility = reduce_sum(utility.value) + side.offset * eps * side.mass
        side.first_empty = first_empty.value

    def _survey(self, slot: _Slot, at: Any) -> tuple[Any, Any]:
        """A side's error and the plan's mass. It sets the `utility` of a penalised side."""
        side, eps, final = self.side(slot, at), self.group.eps, self._finals(slot, at)
        weight, potential, sums = self.arrays(slot, at, "weight", "input", "sums")
        gaps, mass, utility = (Variable(self.wide) for _ in range(3))
        shift, rho = side.offset * eps, side.rho
        for k in self.vectors(at):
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

    def _finish(self, slot: _Slot, moved: Any) -> None:
        """A balanced problem's last update was a plain one of the second side. So the plan has its
        mass, and all of the error is what the first side has `moved` since."""
        p, eps = self.p, self.group.eps
        first, second = self.side(slot, 0), self.side(slot, 1)
        gaps, mass = Variable(select(self.balanced, moved, 0)), Variable(first.mass)
        for at in span(0, 2):
            self._find_potentials(slot, at)
            with when(~self.balanced):
                gap, mass.value = self._survey(slot, at)
                gaps.value += gap
        value = first.utility + second.utility - eps * (mass.value - first.mass * second.mass)
        error = 2 * gaps.value / (first.mass + second.mass)
        centring = (second.utility - first.utility) / (2 * first.mass)
        centring = select(self.solving & self.balanced, centring, 0)
        for at in span(0, 2):
            (potential,) = self.arrays(slot, at, "input")
            shift = self.side(slot, at).offset * eps + select(at == 0, centring, -centring)
            head = cast(shift, self.dtype)
            tail = cast(shift - cast(head, FLOAT), self.dtype)
            for k in self.vectors(at):
                store(potential, k, load(potential, k) + tail + head)
            self._redo_empty(slot, at, select(at == 0, centring, -centring))
            self.write(POTENTIALS + at, slot.problem, p.lengths[at], potential)
        self.set_number(VALUE, slot.problem, value)
        self.set_number(ERROR, slot.problem, error)
        slot.sound = (abs(self.number(VALUE, slot.problem)) < math.inf) & (error < math.inf)
        with when(self.solving):
            count, met = self.group.count, error <= p.tol
            self.operand(CONVERGED, slot.problem, types.uint8)[0] = met
            self.operand(COUNT, slot.problem, types.int32)[0] = count
            resolved = self.balanced | self.resolves(abs(first.offset) + abs(second.offset))
            slot.sound &= resolved & (met | (count >= p.max_iter))

    def _redo_empty(self, slot: _Slot, at: Any, centring: Any) -> None:
        """Write the potentials of the zero weights that the last update gave a scaling of 1."""
        p, side, eps = self.p, self.side(slot, at), self.group.eps
        weight, potential = self.arrays(slot, at, "weight", "input")
        others, scaling, previous, _, exponents = self.arrays(slot, 1 - at, *_ARRAYS)
        before = select(self.solving & (at == 0), scaling, previous)
        cost, known = self.operator.cost(0), Variable(cast(False, types.boolean))
        final, lift = self._finals(slot, at), self.operator.lifts(1 - at)
        end = select(self.operator.has_matrix, p.lengths[at], 0)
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
                    found = log_sum_of_line(line, p.lengths[1 - at], shift, exponents, self.spare)
                    potential[i] = eps * side.tau * (side.offset - found) + centring
