"""The arithmetic of the scans: a tile's steps, one after another, on vectors of channels.

A step rounds its product and then its sum, so it gives the bits of a loop in NumPy. A summary is
the map s -> gain ⊗ s ⊕ value that all of a sweep's steps amount to. It is kept in float64, where a
product of float32 gates does not underflow beside a large state.
"""

from __future__ import annotations

import functools
import math
import sys
from typing import Any

from numba.core import types

from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._math import exp_nonpositive, log1p
from xkern_numba_cpu._pool import Task, task
from xkern_numba_cpu._simd import convert, load, load_like, pointer, select, splat, store, vectors
from xkern_numba_cpu._trace import Variable, cast, either, span, traced, when

MULTIPLYING = ("real", "max-times")
"""The semirings whose ⊗ is a product."""


class _Semiring:
    def __init__(self, name: str, real: Any) -> None:
        self.name, self.real = name, real
        self.multiplies = name in MULTIPLYING

    def times(self, a: Any, b: Any) -> Any:
        return a * b if self.multiplies else a + b

    def through(self, gradient: Any, other: Any) -> Any:
        """A gradient taken back through ⊗ with `other`."""
        return gradient * other if self.multiplies else gradient

    def plus(self, a: Any, b: Any) -> Any:
        if self.name == "real":
            return a + b
        larger = select((a >= b) | (a != a), a, b)
        return larger + convert(log1p(self._ratio(a, b)), a) if self.name == "log" else larger

    def shares(self, a: Any, b: Any) -> tuple[Any, Any]:
        """The derivatives of `a ⊕ b` in `a` and `b`."""
        if self.name == "real":
            return splat(1, a), splat(1, a)
        if self.name == "log":
            ratio = self._ratio(a, b)
            larger = 1 / (ratio + 1)
            smaller = ratio * larger
        else:
            smaller = select((a >= b) | (a < b), splat(0, a), math.nan)
            larger = smaller + 1
        if not self.multiplies:
            padding = (a == -math.inf) & (b == -math.inf)
            larger, smaller = select(padding, 0, larger), select(padding, 0, smaller)
        return select(a >= b, larger, smaller), select(a >= b, smaller, larger)

    def _ratio(self, a: Any, b: Any) -> Any:
        return exp_nonpositive(convert(select(a == b, 0, -abs(a - b)), self.real))


class _Tile:
    """Traces the steps. `t`, `lane` and `count` say which vector is being worked on."""

    def __init__(self, p: Any, table: Any, semiring: str, working: str, levels: bool) -> None:
        real = getattr(types, working)
        self.ring, self.carried = _Semiring(semiring, real), _Semiring("real", real)
        self.order = p.order if levels else cast(1, types.int64)
        self.width, self.summarised = p.width, p.summarised if levels else cast(0, types.int64)
        self.steps, self.lanes = table[call.STEPS], table[call.LANES]
        self.state, self.epsilon = (pointer(table[at], real) for at in (call.STATE, call.EPSILON))
        self.sums = pointer(table[call.SUMS], types.float64)
        self.views = {
            name: (pointer(table[3 * at], real), table[3 * at + 1], table[3 * at + 2])
            for at, name in enumerate(call.STREAMS)
        }
        self.has = {name: call.array_of(p, name).levels != 0 for name in ("epsilon", "total")}
        self.packed = p.packed != 0
        self.t = self.lane = self.count = None

    def trace(self, backward: bool, summarise: bool) -> None:
        level = self._backward if backward else self._forward
        for self.t in span(0, self.steps):  # noqa: B020
            for self.lane, self.count in vectors(self.lanes, self.state):  # noqa: B020
                # What one level hands to the next: its state before the step, or a gradient.
                handed = Variable(splat(0, self.state))
                for j in span(0, self.summarised if summarise else self.order):
                    level(j, handed, write=not summarise, summarise=False)
                if summarise:
                    level(self.summarised, handed, write=False, summarise=True)

    def _forward(self, j: Any, handed: Variable, write: bool, summarise: bool) -> None:
        ring, gate, term = self.ring, self._get("gate", j), Variable(self._get("x", j))
        with when(j > 0):
            term.value = ring.times(self._link(handed.value), term.value)
        if summarise:
            self._summarise(ring, gate, term.value)
            return
        slot = j * self.width + self.lane
        handed.value = before = load(self.state, slot)
        after = ring.plus(ring.times(gate, before), term.value)
        store(self.state, slot, after)
        if write:
            self._put("states", j, after)

    def _backward(self, index: Any, handed: Variable, write: bool, summarise: bool) -> None:
        """The view of `states` is shifted, so that it holds the state before each step."""
        ring, j = self.ring, self.order - 1 - index
        gate, x, before, seed = (self._get(name, j) for name in call.STREAMS[:4])
        link = Variable(splat(1 if ring.multiplies else 0, x))
        with when(j > 0):
            link.value = self._link(self._get("states", j - 1))
        keep, add = ring.shares(ring.times(gate, before), ring.times(link.value, x))
        gain = ring.through(keep, gate)
        if summarise:
            self._summarise(self.carried, gain, gain * seed + handed.value)
            return
        slot = j * self.width + self.lane
        whole = load(self.state, slot) + seed
        store(self.state, slot, gain * whole + handed.value)
        if write:
            self._put("d_x", j, ring.through(whole * add, link.value))
            of_gate = ring.through(whole * keep, before)
            with either(self.has["total"] & ~self.packed) as (summed, each_step):
                with summed:
                    self._add_to_total(of_gate)
                with each_step:
                    self._put("d_gate", j, of_gate)
        handed.value = ring.through(whole * add, x)
        with when((j > 0) & self.has["epsilon"]):
            below, leak = ring.shares(self._get("states", j - 1), load(self.epsilon, self.lane))
            if write:
                self._add_to_total(handed.value * leak)
            handed.value = handed.value * below

    def _link(self, below: Any) -> Any:
        link = Variable(below)
        with when(self.has["epsilon"]):
            link.value = self.ring.plus(below, load(self.epsilon, self.lane))
        return link.value

    def _summarise(self, ring: _Semiring, gain: Any, term: Any) -> None:
        gain, term = convert(gain, types.float64), convert(term, types.float64)
        slots = self.lane, self.width + self.lane
        product, value = (ring.times(gain, load_like(gain, self.sums, slot)) for slot in slots)
        # A product that sank into the subnormal numbers could stay there, and they are slow.
        store(self.sums, slots[0], select(abs(product) < sys.float_info.min, 0, product))
        store(self.sums, slots[1], ring.plus(value, term))

    def _add_to_total(self, x: Any) -> None:
        x = convert(x, types.float64)
        store(self.sums, self.lane, load_like(x, self.sums, self.lane) + x)

    def _get(self, name: str, j: Any) -> Any:
        start, step, level = self.views[name]
        return load(start, step * self.t + level * j + self.lane, self.count)

    def _put(self, name: str, j: Any, x: Any) -> None:
        start, step, level = self.views[name]
        store(start, step * self.t + level * j + self.lane, x, self.count)


@functools.cache
def stepper(semiring: str, working: str, levels: bool, backward: bool, summarise: bool) -> Task:
    """A task whose index is the address of a tile's table. Without `levels`, the order is 1."""

    @traced
    def take(p: Any, table: Any) -> None:
        _Tile(p, pointer(table, types.int64), semiring, working, levels).trace(backward, summarise)

    @task(call.Sweep)
    def scan_steps(p: Any, table: int, worker: int) -> None:
        take(p, table)

    return scan_steps
