"""The forward pass of one or two long sequences, in code compiled for their strides.

Time is cut into segments of one length, which fill the lanes of vectors. They are summarised, the
summaries are folded into first states, and the results are written. One thread takes a stretch of
segments through these stages while it is in the cache. Several threads share one stage after
another. The arithmetic is the same, and that of `_scan_steps`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from numba.core import types

from xkern.plugin import Plan, ScanProblem
from xkern_numba_cpu import _scan_trust as trust
from xkern_numba_cpu._rounding import ceil_div
from xkern_numba_cpu._scan_blocks import Block, Form
from xkern_numba_cpu._scan_call import SCRATCH, address_at
from xkern_numba_cpu._scan_direct import ARRAYS, STREAMS, filled, record_with, width_for
from xkern_numba_cpu._scan_launch import launcher
from xkern_numba_cpu._scan_pass import identity, staggered
from xkern_numba_cpu._scan_steps import Semiring
from xkern_numba_cpu._simd import convert, load_like, minimum, pointer, select, store
from xkern_numba_cpu._tasks import Task, task
from xkern_numba_cpu._trace import Variable, Vector, cast, span, traced, when

_LEAST_STEPS, _MOST_CHANNELS = 2**16, 2
# Long segments suit the processor's prefetching, but a vector of them should stay in its cache.
_LEAST_SEGMENTS, _LONGEST = 128, 2048
_SHARED_SEGMENTS = 16
_DEPTH = 4
_SUMMARISE, _FOLD, _WRITE, _FINISH = 1, 2, 4, 8

_Call = record_with(
    channels=int,
    axis=int,  # That of the batch along which they lie.
    segments=int,
    length=int,
    per_task=int,
    stages=int,
)


class _Kind(NamedTuple):
    """What the code is compiled for."""

    semiring: str
    working: str
    steps: tuple[int | None, ...]
    """The strides of `STREAMS`: 0, ±1, or None for any."""


class _Sequence:
    """Traces the stages for one channel.

    Its float64 records are each segment's gain, its first state and its final one. A summary's
    value waits in the place of the next segment's first state.
    """

    def __init__(self, p: Any, channel: Any, kind: _Kind) -> None:
        self.p, self.kind, self.real = p, kind, getattr(types, kind.working)
        self.ring = Semiring(kind.semiring, self.real)
        records, row = pointer(address_at(p, SCRATCH), types.float64), p.segments + 1
        self.gains, self.starts, self.ends = (records + (3 * channel + n) * row for n in range(3))

        def block(name: str, known: int | None) -> Block:
            n = ARRAYS.index(name)
            offset = p.offsets[n] + channel * p.strides[4 * n + p.axis]
            at = pointer(address_at(p, n), self.real) + offset
            step = p.strides[4 * n + 3] if known is None else known
            return Block(at, step * self.p.length, step, Form(0 if known == 0 else None, known))

        self.streams = list(map(block, STREAMS, kind.steps))
        self.initial = block("initial", 0).at

    def summarise(self, first: Any, stop: Any) -> None:
        for segment, width in self._vectors(first, stop):
            wide = Vector(types.float64, width)
            gain, value = (Variable(cast(x, wide)) for x in identity(self.ring.name))
            for inputs, _ in self._blocks(segment, width):
                for f, x in inputs:
                    gain.value = self.ring.gain(f, gain.value)
                    value.value = self.ring.step(cast(f, wide), value.value, cast(x, wide))
            store(self.gains, segment, gain.value)
            store(self.starts, segment + 1, value.value)

    def fold(self, first: Any, stop: Any) -> None:
        with when(first == 0):
            self.starts[0] = identity(self.ring.name)[1]
            with when(self.p.has_initial != 0):
                self.starts[0] = self.initial[0]
        state = Variable(self.starts[first])
        for segment in span(first, stop):
            gain, value = self.gains[segment], self.starts[segment + 1]
            if self.ring.name == "real":
                value = select(trust.amplifies(gain), math.nan, value)
            self.starts[segment + 1] = state.value = self.ring.step(gain, state.value, value)

    def write(self, first: Any, stop: Any) -> None:
        for segment, width in self._vectors(first, stop):
            state = Variable(load_like(cast(0, Vector(self.real, width)), self.starts, segment))
            for inputs, states in self._blocks(segment, width):
                rows = [state.value]
                for f, x in inputs:
                    rows.append(self.ring.step(f, rows[-1], x))
                states.write(rows[1:])
                state.value = rows[-1]
            store(self.ends, segment, state.value)

    def finish(self) -> None:
        """Take the steps after the last segment, and then all of them again if need be."""
        count, name = self.p.segments, self.ring.name
        sound = Variable(
            trust.in_range(name, self._loop(count * self.p.length, self.ends[count - 1]))
        )
        for segment in span(0, count):
            end = self.ends[segment]
            sound.value &= trust.in_range(name, end)
            if trust.may_underflow(name, self.kind.working):
                agrees = trust.agree(end, self.starts[segment + 1])
                sound.value &= (self.gains[segment] != 0) | agrees
        with when(~sound.value):
            self._loop(0, self.starts[0])

    def _loop(self, first: Any, start: Any) -> Any:
        state = Variable(convert(start, self.real))
        for t in span(first, self.p.steps):
            gate, x, states = (stream.moved(steps=t).at for stream in self.streams)
            states[0] = state.value = self.ring.step(gate[0], state.value, x[0])
        return state.value

    def _vectors(self, first: Any, stop: Any) -> Iterator[tuple[Any, int]]:
        """Run-time loops over segments, by (first, width): whole vectors, and then single ones."""
        widest = width_for(self.kind.working)
        whole = first + (stop - first & -widest)
        for start, end, width in (first, whole, widest), (whole, stop, 1):
            for segment in span(start, end, width):
                yield segment, width

    def _blocks(self, segment: Any, width: int) -> Iterator[tuple[Any, Block]]:
        """A run-time loop over blocks of steps: their gates and inputs, and their states' place."""
        for t in span(0, self.p.length, _DEPTH):
            gate, x, states = (stream.moved(segment, t).pinned() for stream in self.streams)
            yield zip(gate.read(width, _DEPTH), x.read(width, _DEPTH), strict=True), states


@functools.cache
def _stager(kind: _Kind) -> Task:
    @traced
    def take(p: Any, index: Any) -> None:
        first = index * p.per_task
        stop = minimum(first + p.per_task, p.segments)
        for channel in span(0, p.channels):
            sequence = _Sequence(p, channel, kind)
            with when(p.stages & _SUMMARISE != 0):
                sequence.summarise(first, stop)
            with when(p.stages & _FOLD != 0):
                sequence.fold(first, stop)
            with when(p.stages & _WRITE != 0):
                sequence.write(first, stop)
            with when((p.stages & _FINISH != 0) & (stop == p.segments)):
                sequence.finish()

    @task(_Call)
    def scan_stretches(p: Any, index: int, worker: int) -> None:
        take(p, index)

    return scan_stretches


def plan_stretches(
    problem: ScanProblem, working: str, threads: int, budget: int | None
) -> Plan | None:
    """A plan, if the problem is of this kind and every array has the working type."""
    if problem.backward or problem.packed or problem.semiring == "log":
        return None
    if problem.steps < _LEAST_STEPS or problem.channels > _MOST_CHANNELS:
        return None
    if any(x.dtype != working for x in problem.arrays.values()):
        return None
    length = staggered(min(problem.steps // _LEAST_SEGMENTS, _LONGEST))
    segments = problem.steps // length
    needed = 8 * 3 * problem.channels * (segments + 1)
    if budget is not None and needed > budget:
        return None
    steps = tuple(n if abs(n := problem.arrays[name].step) < 2 else None for name in STREAMS)
    work = _stager(_Kind(problem.semiring, working, steps))
    axis, values = problem.batch.index(problem.channels), problem.channels * problem.steps
    sizes = {"channels": problem.channels, "axis": axis, "segments": segments, "length": length}

    def launch(stages: int, per_task: int) -> Any:
        record = filled(_Call, problem, **sizes, per_task=per_task, stages=stages)
        return launcher(work, record, len(ARRAYS), ceil_div(segments, per_task), threads, values)

    description = f"time in {segments} segments of {length} steps"
    if threads == 1:
        fused = launch(_SUMMARISE | _FOLD | _WRITE | _FINISH, width_for(working))
        return Plan(fused, needed, description)
    each = _SHARED_SEGMENTS
    shares = {_SUMMARISE: each, _FOLD: segments, _WRITE: each, _FINISH: segments}
    launches = [launch(*share) for share in shares.items()]

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for stage in launches:
            stage(addresses, scratch, stream)

    return Plan(run, needed, description)
