"""The first attempt at a batch of tiny balanced problems, with one problem in each lane.

It is the iteration of `scalings`, with the same schedule and the same checks, but a problem's
numbers are lanes where they were scalars, and nothing is summed across lanes. Every array holds
one vector for each point or entry. A group iterates until its last problem is ready. Each problem
keeps the scalings that it had when it was, so its result does not depend on the others.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from numba.core import types

from xkern_numba_cpu._access import row
from xkern_numba_cpu._math import exp, format_of
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import (
    VECTOR_BYTES,
    any_lane,
    convert,
    first_lanes,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    pinned,
    pointer,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT, Header
from xkern_numba_cpu._sinkhorn.panels import RUN, least_sum, log_of_scaling, raised_exp, store_input
from xkern_numba_cpu._sinkhorn.schedule import (
    FIRST_PATIENCE,
    is_mild,
    is_ready,
    look_ahead,
    next_block,
)
from xkern_numba_cpu._sinkhorn.state import (
    CONVERGED,
    COST,
    COUNT,
    EPS,
    ERROR,
    LEFT_OVER,
    POTENTIALS,
    START,
    VALUE,
    WEIGHTS,
)
from xkern_numba_cpu._sinkhorn.turns import Machine
from xkern_numba_cpu._trace import Variable, cast, either, span, when
from xkern_numba_cpu._transposes import copy_transposed

LONGEST = 4 * RUN
"""The most points on a side. So few runs of a sum are added in the working type."""
_HEADER_BYTES = 64
_NUMBERS = (
    *("status", "least", "mild", "middle", "mean_0", "mean_1", "mass"),
    *("plain", "due", "block", "omega", "error", "marked", "value", "last_error", "last_count"),
)
_ARRAYS = ("weight", "scaling", "previous", "input", "sums", "kept")
_RUNNING, _READY, _FAILED = range(3)
_OUTPUTS = 4
"""The sums that are taken at once."""


def lanes_bytes(lengths: tuple[int, int]) -> tuple[int, int]:
    """The size of a workspace, and of each thread's own room."""
    vectors = len(_NUMBERS) + len(_ARRAYS) * sum(lengths) + math.prod(lengths)
    return round_up(_HEADER_BYTES + vectors * VECTOR_BYTES, 128), round_up(8 * lengths[1], 128)


def _overwrite(target: Any, x: Any) -> None:
    """LLVM would turn a blend with the old vector into a masked store, which is slow on AMD's."""
    store(pinned(target), 0, x)


class _Group(Header):
    numbers: ClassVar = dict.fromkeys(("first", "count"), INT)


class _Numbers:
    """Traced code reads and assigns `_NUMBERS` as attributes, each a vector of the working type."""

    def __init__(self, start: Any) -> None:
        vars(self)["start"] = start

    def __getattr__(self, name: str) -> Any:
        return load(self.start, _NUMBERS.index(name) * lanes(self.start))

    def __setattr__(self, name: str, value: Any) -> None:
        _overwrite(self.start + _NUMBERS.index(name) * lanes(self.start), splat(value, self.start))


class Lanes(Machine):
    """It shares no work, and does one iteration each time that it advances."""

    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        self.group, self.size = _Group(workspace, self.dtype), lanes(spare)
        start = pointer(workspace + _HEADER_BYTES, self.dtype)
        self.each, self.points = _Numbers(start), start + len(_NUMBERS) * self.size
        self.lengths = p.lengths[0], p.lengths[1]
        self.kernel = self.points + (self.lengths[0] + self.lengths[1]) * (len(_ARRAYS) * self.size)
        self.solving, self.zero = p.steps < 0, splat(0, spare)
        self.eps = cast(self.operand(EPS, 0)[0], FLOAT)

    def arrays(self, at: Any, *names: str) -> list[Any]:
        start = self.points + self.lengths[0] * (len(_ARRAYS) * self.size) * at
        return [start + self.p.lengths[at] * (self.size * _ARRAYS.index(x)) for x in names]

    def vectors(self, count: Any) -> Iterator[Any]:
        return span(0, count * self.size, self.size)

    def problems(self, first: Any) -> Iterator[tuple[Any, Any]]:
        """Each lane from that one on, and its problem. Lanes beyond the batch repeat its last."""
        for lane in span(first, self.size):
            yield lane, minimum(self.group.first + lane, self.p.problems - 1)

    def _live(self) -> Any:
        return minimum(self.p.problems - self.group.first, self.size)

    def _pitch(self, which: Any) -> Any:
        return self.p.batch_strides[which] // (self.dtype.bitwidth // 8)

    def _turn_in(self, which: Any, length: Any, is_contiguous: Any, target: Any) -> Any:
        """Read an operand by whole vectors, if it suits. Returns how many lanes it has filled."""
        count = select(is_contiguous & (length >= self.size), self._live(), 0)
        with when(count > 0):
            source, size = self.operand(which, self.group.first), cast(self.size, INT)
            copy_transposed(source, self._pitch(which), count, length, target, size)
        return count

    def read(self, which: Any, at: Any, target: Any) -> None:
        step, length = self.p.strides[which], self.p.lengths[at]
        for lane, problem in self.problems(self._turn_in(which, length, step == 1, target)):
            source = self.operand(which, problem)
            for k in span(0, length):
                target[k * self.size + lane] = source[k * step]

    def begin(self, problem: Any, is_first: Any) -> None:
        self.group.first, self.group.count = problem, -1
        with when(is_first | (self.p.batch_strides[COST] != 0)):
            self._build()

    def work(self, part: Any, parts: Any) -> None:
        pass

    def advance(self) -> Any:
        group = self.group
        with when(group.count < 0, likely=False):
            self._load()
            group.count = 0
        with when(self._is_running()):
            self._judge(self._update(0))
            with when(self._is_running()):
                self._update(1)
            group.count += 1
        running = self._is_running()
        with when(~running, likely=False):
            self._finish()
        return running

    def _is_running(self) -> Any:
        return any_lane(self.each.status == _RUNNING)

    def _require(self, condition: Any) -> None:
        status = self.each.status
        self.each.status = select((status == _RUNNING) & ~condition, _FAILED, status)

    def _build(self) -> None:
        p, (n, m), eps, form = self.p, self.lengths, self.eps, format_of(self.dtype)
        code, stride, step = p.code, p.cost_strides[0], p.cost_strides[1]
        is_plain = (code == p.working_code) & (stride == m) & (step == 1)
        for lane, problem in self.problems(self._turn_in(COST, n * m, is_plain, self.kernel)):
            address = p.addresses[COST] + problem * p.batch_strides[COST]
            for i in span(0, n):
                costs = row(address, code, i * stride, step, m, self.spare)
                for j in span(0, m):
                    self.kernel[(i * m + j) * self.size + lane] = costs[j]
        low, high = Variable(self.zero + math.inf), Variable(self.zero - math.inf)
        valid = Variable(self.zero == 0)
        for k in self.vectors(n * m):
            x = load(self.kernel, k)
            low.value = minimum(x, low.value)
            high.value = maximum(select(x < math.inf, x, -math.inf), high.value)
            valid.value &= x > -math.inf
        least, slope = low.value, cast(1 / eps, self.dtype)
        for k in self.vectors(n * m):
            store(self.kernel, k, raised_exp((least - load(self.kernel, k)) * slope, 0))
        spread = (high.value - least) * slope
        reach = 16 + abs(least) * slope + minimum(spread, -2 * form.lowest)
        resolves = reach * (4 * form.eps) <= select(self.solving, p.tol, math.inf)
        mild = valid.value & (least < math.inf) & resolves & is_mild(p, eps, spread)
        self.each.least, self.each.mild = least, mild

    def _load(self) -> None:
        p, each, masses = self.p, self.each, []
        real = first_lanes(p.problems - self.group.first, self.zero)
        each.status = select(real & (each.mild != 0), self.zero + _RUNNING, _FAILED)
        each.plain, each.due, each.block, each.omega, each.middle = 0, 1, 1, 1, 0
        each.error = each.marked = math.inf
        for at in range(2):
            weight, scaling, kept = self.arrays(at, "weight", "scaling", "kept")
            given, uniform = p.addresses[WEIGHTS + at] != 0, 1 / cast(p.lengths[at], FLOAT)
            with when(given):
                self.read(WEIGHTS + at, at, weight)
            mass, signed = Variable(convert(self.zero, FLOAT)), Variable(self.zero == 0)
            for k in self.vectors(p.lengths[at]):
                w = select(given, load(weight, k), splat(uniform, weight))
                mass.value += w
                signed.value &= w >= 0
                store(weight, k, w)
                store(scaling, k, self.zero + 1)
                store(kept, k, self.zero + 1)
            self._require(signed.value & (mass.value > 0) & (mass.value < math.inf))
            masses.append(mass.value)
        self._require(abs(masses[0] - masses[1]) <= maximum(*masses) * p.slack)
        with when(p.addresses[START] != 0):
            self._start_warm()
        weight, scaling, inputs = self.arrays(1, "weight", "scaling", "input")
        ratio, inflow = masses[0] / masses[1], Variable(self.zero)
        for k in self.vectors(self.lengths[1]):
            w = convert(ratio * load(weight, k), weight)
            store(weight, k, w)
            inflow.value += store_input(inputs, k, w * load(scaling, k))
        each.mean_1, each.mass = inflow.value / self.lengths[1], convert(masses[0], weight)
        self._require(each.mass < math.inf)

    def _start_warm(self) -> None:
        weight, scaling = self.arrays(1, "weight", "scaling")
        self.read(START + 1, 1, scaling)
        low, high = Variable(self.zero + math.inf), Variable(self.zero - math.inf)
        for k in self.vectors(self.lengths[1]):
            g, live = load(scaling, k), load(weight, k) > 0
            low.value = minimum(select(live, g, math.inf), low.value)
            high.value = maximum(select(live, g, -math.inf), high.value)
        self.each.middle = middle = high.value / 2 + low.value / 2
        for k in self.vectors(self.lengths[1]):
            x = select(load(weight, k) > 0, (load(scaling, k) - middle) * (1 / self.eps), 0)
            self._require(abs(x) < -format_of(x).lowest)
            store(scaling, k, exp(x))

    def _multiply(self, at: int) -> None:
        (sums,), (inputs,) = self.arrays(at, "sums"), self.arrays(1 - at, "input")
        outputs, seed = self.lengths[at], self.zero + format_of(self.dtype).tiny
        stride, step = (self.lengths[1], 1) if at == 0 else (1, self.lengths[1])
        end, run = self.lengths[1 - at] * self.size, RUN * self.size
        for start in span(0, end, run):
            for first in span(0, outputs, _OUTPUTS):
                places = [minimum(first + r, outputs - 1) * self.size for r in range(_OUTPUTS)]
                totals = [Variable(seed) for _ in places]
                for k in span(start, minimum(start + run, end), self.size):
                    x, entries = load(inputs, k), self.kernel + k * step
                    for place, total in zip(places, totals, strict=True):
                        total.value = fma(load(entries, place * stride), x, total.value)
                with when(start > 0):
                    for place, total in zip(places, totals, strict=True):
                        total.value += load(sums, place)
                for place, total in zip(places, totals, strict=True):
                    store(sums, place, total.value)

    def _update(self, at: int) -> Any:
        """Half an iteration. Returns how far the marginal was from its target."""
        self._multiply(at)
        each, tiny = self.each, format_of(self.dtype).tiny
        weight, scaling, previous, inputs, sums = self.arrays(at, *_ARRAYS[:5])
        least = least_sum(getattr(each, f"mean_{1 - at}"), self.lengths[1 - at], self.zero)
        gain = select(each.plain != 0, 0, each.omega - 1) if at else each.omega - 1
        sound, moved, inflow = Variable(self.zero == 0), Variable(self.zero), Variable(self.zero)
        with either(any_lane(gain > 0)) as cases:
            for case, relaxed in zip(cases, (True, False), strict=True):
                with case:
                    for k in self.vectors(self.lengths[at]):
                        w, old, total = load(weight, k), load(scaling, k), load(sums, k)
                        new = 1 / total
                        fine = (total >= least) & (new >= 256 * tiny)
                        sound.value &= fine
                        new = select(fine, new, 1)
                        gap = new - old
                        moved.value = fma(w, total * abs(gap), moved.value)
                        if relaxed:
                            new = fma(new, gap / maximum(new, old) * select(w > 0, gain, 0), new)
                        if at == 0:
                            store(previous, k, old)
                        store(scaling, k, new)
                        inflow.value += store_input(inputs, k, w * new)
        setattr(each, f"mean_{at}", inflow.value / self.lengths[at])
        self._require(sound.value)
        return moved.value

    def _judge(self, moved: Any) -> None:
        """Keep the scalings from before the first side's update where they are the result."""
        p, each, count = self.p, self.each, self.group.count
        error, ready = moved / each.mass, Variable((self.zero == 0) & (count == p.steps))
        with when(self.solving):
            ready.value = is_ready(p, each, error, count)
            self._require(ready.value | (count < FIRST_PATIENCE))
            due = each.due == count
            with when(any_lane(due & (each.status == _RUNNING) & ~ready.value)):
                omega, block = next_block(each.omega, error, each.marked, each.block)
                found = {"omega": omega, "block": block, "marked": error, "due": block + count}
                for name, value in found.items():
                    setattr(each, name, select(due, value, getattr(each, name)))
            look_ahead(p, each, error, count, each.omega == 1)
        now = ready.value & (each.status == _RUNNING)
        with when(any_lane(now)):
            each.status = select(now, _READY, each.status)
            each.last_error = select(now, error, each.last_error)
            each.last_count = select(now, splat(count, error), each.last_count)
            for at in range(2):
                weight, scaling, previous, kept = self.arrays(at, *_ARRAYS[:3], "kept")
                for k in self.vectors(self.lengths[at]):
                    x = load(scaling, k)
                    if at == 0:
                        x = select((load(weight, k) == 0) & self.solving, x, load(previous, k))
                    _overwrite(kept + k, select(now, x, load(kept, k)))

    def _finish(self) -> None:
        """The last update was a plain one of the second side, so the plan has its mass."""
        each, eps = self.each, self.eps
        middle, masses, utilities = convert(each.middle, FLOAT), [], []
        offsets = convert(each.least, FLOAT) - middle, middle
        for at, offset in enumerate(offsets):
            weight, kept = self.arrays(at, "weight", "kept")
            mass, total = (Variable(convert(self.zero, FLOAT)) for _ in range(2))
            for k in self.vectors(self.lengths[at]):
                w, x = convert(load(weight, k), FLOAT), log_of_scaling(load(kept, k))
                store(kept, k, x)
                mass.value += w
                total.value = fma(w, x, total.value)
            masses.append(mass.value)
            utilities.append(total.value * eps + mass.value * offset)
        mass = masses[0]
        value = convert(utilities[0] + utilities[1] - mass * (1 - mass) * eps, self.dtype)
        centring = select(self.solving, (utilities[1] - utilities[0]) / (2 * mass), 0)
        for at, shift in enumerate((offsets[0] + centring, offsets[1] - centring)):
            (kept,) = self.arrays(at, "kept")
            for k in self.vectors(self.lengths[at]):
                store(kept, k, fma(convert(load(kept, k), FLOAT), eps, shift))
        good = (each.status == _READY) & (abs(value) < math.inf) & (each.last_error < math.inf)
        each.value = select(good, value, 0)
        each.last_error = select(good, each.last_error, LEFT_OVER)
        for at in span(0, 2):
            self._write_potentials(at)
        for lane in span(0, self._live()):
            self._write(lane, self.group.first + lane)

    def _write_potentials(self, at: Any) -> None:
        """Those of a problem that is left over are not read."""
        which, length, (kept,) = POTENTIALS + at, self.p.lengths[at], self.arrays(at, "kept")
        target, pitch = self.operand(which, self.group.first), self._pitch(which)
        step, live = self.p.strides[which], self._live()
        with either((step == 1) & (length >= self.size)) as (by_vectors, by_numbers):
            with by_vectors:
                copy_transposed(kept, cast(self.size, INT), length, live, target, pitch)
            with by_numbers:
                for k in span(0, length):
                    for lane in span(0, live):
                        target[lane * pitch + k * step] = kept[k * self.size + lane]

    def _write(self, lane: Any, problem: Any) -> None:
        value, error, count = (
            self.each.start[_NUMBERS.index(name) * self.size + lane]
            for name in ("value", "last_error", "last_count")
        )
        self.operand(VALUE, problem)[0], self.operand(ERROR, problem)[0] = value, error
        with either(error == LEFT_OVER, likely=False) as (failed, ready):
            with failed:
                self.report_left_over()
            with ready, when(self.solving):
                self.operand(CONVERGED, problem, types.uint8)[0] = error <= self.p.tol
                self.operand(COUNT, problem, types.int32)[0] = count
