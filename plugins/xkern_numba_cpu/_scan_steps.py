"""The arithmetic of the scans: a tile's steps, on vectors of channels or on one at a time.

Channels take turns, a short run of steps each, so that the processor overlaps their latencies.
A step rounds its product and then its sum, so it gives the bits of a loop in NumPy. A summary is
the map s -> gain ⊗ s ⊕ value that all of a sweep's steps amount to. It is kept in float64, where a
product of float32 gates does not underflow beside a large state.
"""

from __future__ import annotations

import contextlib
import functools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu import _trace
from xkern_numba_cpu._math import exp_nonpositive, log1p
from xkern_numba_cpu._scan_lanes import LANES, View
from xkern_numba_cpu._simd import convert, maximum, minimum, pointer, select
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, Vector, cast, either, span, traced, when

MULTIPLYING = ("real", "max-times")
"""The semirings whose ⊗ is a product."""


def _from_libm(name: str, x: Any) -> Any:
    """For one value at a time, the C library's tables are faster than a polynomial."""
    return _trace.call(name + "f" * (x.type == types.float32), x.type, x)


class Semiring:
    """The operations of a semiring, for traced code."""

    def __init__(self, name: str, real: Any) -> None:
        self.name, self.real = name, real
        self.multiplies = name in MULTIPLYING

    def times(self, a: Any, b: Any) -> Any:
        return a * b if self.multiplies else a + b

    def gain(self, gate: Any, before: Any) -> Any:
        """A summary's float64 gain after one more step."""
        product = self.times(convert(gate, before), before)
        # A product that sank into the subnormal numbers could stay there, and they are slow.
        return select(abs(product) < sys.float_info.min, 0, product)

    def through(self, gradient: Any, other: Any) -> Any:
        """A gradient taken back through ⊗ with `other`."""
        return gradient * other if self.multiplies else gradient

    def step(self, gate: Any, state: Any, x: Any) -> Any:
        """`gate ⊗ state ⊕ x`. Under max, the test for NaN does not wait for the state."""
        if self.name in ("real", "log"):
            return self.plus(self.times(gate, state), x)
        return maximum(x, self.times(select(x != x, x, gate), state))

    def plus(self, a: Any, b: Any) -> Any:
        if self.name == "real":
            return a + b
        larger = maximum(b, select(b != b, b, a))
        if self.name != "log":
            return larger
        ratio = self._ratio(a, b)
        rest = log1p(ratio) if isinstance(a.type, Vector) else _from_libm("log1p", ratio)
        return larger + convert(rest, a)

    def shares(self, a: Any, b: Any) -> tuple[Any, Any]:
        """The derivatives of `a ⊕ b` in `a` and `b`."""
        if self.name == "real":
            return cast(1, a.type), cast(1, a.type)
        if self.name == "log":
            ratio = self._ratio(a, b)
            larger = 1 / (ratio + 1)
            smaller = ratio * larger
        else:
            smaller = select((a >= b) | (a < b), cast(0, a.type), math.nan)
            larger = smaller + 1
        if not self.multiplies:
            padding = (a == -math.inf) & (b == -math.inf)
            larger, smaller = select(padding, 0, larger), select(padding, 0, smaller)
        return select(a >= b, larger, smaller), select(a >= b, smaller, larger)

    def _ratio(self, a: Any, b: Any) -> Any:
        gap = convert(select(a == b, 0, -abs(a - b)), self.real)
        return exp_nonpositive(gap) if isinstance(a.type, Vector) else _from_libm("exp", gap)


class Kind(NamedTuple):
    """What the steps are compiled for. Without `levels`, the order is 1."""

    semiring: str
    working: str
    levels: bool
    backward: bool
    summarise: bool
    lanes: str
    """A key of `LANES`."""


class _Tile:
    """Traces the steps. `t` and `at` are the step and the channels that are being worked on."""

    def __init__(self, p: Any, table: Any, kind: Kind) -> None:
        self.real = real = getattr(types, kind.working)
        self.kind, self.run, self.width = kind, p.run, p.width
        self.ring, self.carried = Semiring(kind.semiring, real), Semiring("real", real)
        self.order = p.order if kind.levels else cast(1, types.int64)
        self.summarised = p.summarised if kind.levels else cast(0, types.int64)
        self.steps, self.lanes = table[call.STEPS], table[call.LANES]
        self.state, self.epsilon = (pointer(table[at], real) for at in (call.STATE, call.EPSILON))
        self.sums = pointer(table[call.SUMS], types.float64)
        self.views = {}
        for at, name in enumerate(call.STREAMS):
            address, *strides, row = (table[call.VIEW * at + field] for field in range(call.VIEW))
            ahead = 2 * select(p.rows > 1, row, strides[0])
            self.views[name] = View(pointer(address, real), *strides, ahead)  # type: ignore[call-arg]
        self.has = {name: call.array_of(p, name).levels != 0 for name in ("epsilon", "total")}
        self.summed = self.has["total"] & (p.packed == 0)
        self.t: Any = None
        self.at: Any = None
        self.held: list[Variable] = []
        self.block: dict[str, Variable] = {}
        """The values of this step, while several steps are read and written at once."""

    def trace(self) -> None:
        kind = self.kind
        for start in span(0, self.steps, self.run):
            stop = minimum(start + self.run, self.steps)
            for self.at in LANES[kind.lanes].over(self.lanes, self.real):  # noqa: B020
                with self._holding():
                    blocks = kind.lanes == "strided" and not kind.levels
                    for self.t in span(self._blocks(start, stop) if blocks else start, stop):  # noqa: B020
                        self._step()

    def _blocks(self, start: Any, stop: Any) -> Any:
        """Take whole blocks of steps, and return the first step that is left."""
        size, backward = self.at.width // 2, self.kind.backward
        first_result = call.STREAMS.index("d_gate" if backward else "states")
        inputs = call.STREAMS[:first_result]
        results = () if self.kind.summarise else ("d_gate", "d_x") if backward else ("states",)
        stop = stop - (stop - start & size - 1)
        for t in span(start, stop, size):
            rows = {name: self.at.get_block(self.views[name], t) for name in inputs}
            rows |= {name: [self.at.zero] * size for name in results}
            for n in range(size):
                self.block = {name: Variable(values[n]) for name, values in rows.items()}
                self._step()
                for name in results:
                    rows[name][n] = self.block[name].value
            for name in results:
                with when(~self.summed) if name == "d_gate" else contextlib.nullcontext():
                    self.at.put_block(self.views[name], t, rows[name])
        self.block = {}
        return stop

    @contextlib.contextmanager
    def _holding(self) -> Iterator[None]:
        """Keep a summary, or the one level's state, in registers."""
        places = [] if self.kind.levels else [self.state]
        places = [self.sums, self.sums + self.width] if self.kind.summarise else places
        self.held = [Variable(self.at.read(p)) for p in places]
        yield
        for p, variable in zip(places, self.held, strict=True):
            self.at.write(p, variable.value)

    def _step(self) -> None:
        level, summarise = (
            self._backward if self.kind.backward else self._forward,
            self.kind.summarise,
        )
        # What one level hands to the next: its state before the step, or a gradient.
        handed = Variable(self.at.zero)
        if self.kind.levels:
            for j in span(0, self.summarised if summarise else self.order):
                level(j, handed, summarise=False)
        if summarise or not self.kind.levels:
            level(self.summarised, handed, summarise)

    def _forward(self, j: Any, handed: Variable, summarise: bool) -> None:
        ring, gate, term = self.ring, self._get("gate", j), Variable(self._get("x", j))
        with when(j > 0):
            term.value = ring.times(self._link(handed.value), term.value)

        def advance(state: Any) -> Any:
            return ring.step(convert(gate, state), state, convert(term.value, state))

        if summarise:
            self._summarise(ring, gate, advance)
            return
        handed.value, after = self._advance(j, advance)
        if not self.kind.summarise:
            self._put("states", j, after)

    def _backward(self, index: Any, handed: Variable, summarise: bool) -> None:
        """The view of `states` is shifted, so that it holds the state before each step."""
        ring, j, write = self.ring, self.order - 1 - index, not self.kind.summarise
        gate, x, before, seed = (self._get(name, j) for name in call.STREAMS[:4])
        link = Variable(cast(1 if ring.multiplies else 0, x.type))
        with when(j > 0):
            link.value = self._link(self._get("states", j - 1))
        keep, add = ring.shares(ring.times(gate, before), ring.times(link.value, x))
        gain = ring.through(keep, gate)

        def advance(state: Any) -> Any:
            carried = convert(gain, state) * (state + convert(seed, state))
            return carried + convert(handed.value, state) if self.kind.levels else carried

        if summarise:
            self._summarise(self.carried, gain, advance)
            return
        whole = self._advance(j, advance)[0] + seed
        if write:
            self._put("d_x", j, ring.through(whole * add, link.value))
            of_gate = ring.through(whole * keep, before)
            with either(self.summed) as (summed, each_step):
                with summed:
                    self._add_to_total(of_gate)
                with each_step:
                    self._put("d_gate", j, of_gate)
        handed.value = ring.through(whole * add, x)
        with when((j > 0) & self.has["epsilon"]):
            below, leak = ring.shares(self._get("states", j - 1), self.at.read(self.epsilon))
            if write:
                self._add_to_total(handed.value * leak)
            handed.value = handed.value * below

    def _advance(self, j: Any, advance: Callable[[Any], Any]) -> tuple[Any, Any]:
        """Level `j`'s state before the step and after it."""
        place = self.state + j * self.width
        before = self.at.read(place) if self.kind.levels else self.held[0].value
        after = advance(before)
        if self.kind.levels:
            self.at.write(place, after)
        else:
            self.held[0].value = after
        return before, after

    def _link(self, below: Any) -> Any:
        link = Variable(below)
        with when(self.has["epsilon"]):
            link.value = self.ring.plus(below, self.at.read(self.epsilon))
        return link.value

    def _summarise(self, ring: Semiring, gate: Any, advance: Callable[[Any], Any]) -> None:
        gain, value = self.held
        gain.value = ring.gain(gate, gain.value)
        value.value = advance(value.value)

    def _add_to_total(self, x: Any) -> None:
        self.at.write(self.sums, self.at.read(self.sums) + convert(x, self.sums))

    def _get(self, name: str, j: Any) -> Any:
        return self.block[name].value if self.block else self.at.get(self.views[name], self.t, j)

    def _put(self, name: str, j: Any, x: Any) -> None:
        if self.block:
            self.block[name].value = x
        else:
            self.at.put(self.views[name], self.t, j, x)


@functools.cache
def stepper(kind: Kind) -> Task:
    """A task whose index is the address of a tile's table."""

    @traced
    def take(p: Any, table: Any) -> None:
        _Tile(p, pointer(table, types.int64), kind).trace()

    @task(call.Sweep)
    def scan_steps(p: Any, table: int, worker: int) -> None:
        take(p, table)

    return scan_steps
