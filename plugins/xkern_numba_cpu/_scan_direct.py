"""The forward pass of order 1, straight from the arrays, in code compiled for their layouts.

A group of channels goes through time a block of a few steps at once, and keeps its states on the
stack. The arithmetic is that of `_scan_steps`, bit for bit.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from numba.core import types

from xkern.plugin import ITEMSIZE, Plan, ScanProblem
from xkern_numba_cpu._rounding import ceil_div
from xkern_numba_cpu._scan_blocks import Block, Form
from xkern_numba_cpu._scan_call import SCRATCH, address_at
from xkern_numba_cpu._scan_launch import launcher
from xkern_numba_cpu._scan_pass import identity
from xkern_numba_cpu._scan_steps import Semiring
from xkern_numba_cpu._scan_tiling import LINE_BYTES
from xkern_numba_cpu._simd import (
    VECTOR_BYTES,
    lanes,
    load,
    minimum,
    pointer,
    prefetch,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import Variable, cast, span, traced, when

MAX_GROUP = 1024
STREAMS = ("gate", "x", "states")
_VALUES_PER_TASK = 2**15
# In the order of a call's addresses.
ARRAYS = ("gate", "x", "initial", "states")
ADDRESSES = len(ARRAYS) - SCRATCH


def record_with(**fields: Any) -> Parameters:
    """A record that describes `ARRAYS`, and then has these fields."""
    return Parameters(
        addresses=(int, ADDRESSES),
        offsets=(int, len(ARRAYS)),
        strides=(int, 4 * len(ARRAYS)),  # For each array: between planes, rows, lanes and steps.
        has_initial=int,
        batch=(int, 3),
        steps=int,
        **fields,
    )


def filled(record: Parameters, problem: ScanProblem, **fields: int) -> bytes:
    """The contents of a `record_with` these fields, with zeros for the addresses."""
    arrays = [problem.arrays.get(name) for name in ARRAYS]
    pack = record.bind(
        offsets=[x.offset if x else 0 for x in arrays],
        strides=[n for x in arrays for n in ((*x.batch, x.step) if x else (0,) * 4)],
        has_initial="initial" in problem.arrays,
        batch=problem.batch,
        steps=problem.steps,
        **fields,
    )
    return pack(*[0] * ADDRESSES)


_Call = record_with(
    group=int,
    length=int,  # The channels of a strip, which is some groups of one row.
    strips=int,
    strips_per_task=int,
)


class Walk(NamedTuple):
    """What the code is compiled for."""

    semiring: str
    working: str
    forms: tuple[Form, ...]
    """Those of `STREAMS`."""
    depth: int
    """The steps of a block: a power of two, unless they are all."""
    whole: bool
    """Whether one block has all the steps."""
    prefetched: str
    """Nothing, later "steps", or the next "groups"."""


def width_for(working: str) -> int:
    """The channels of a block. More would be more streams than a cache can follow."""
    return min(VECTOR_BYTES, 32) // ITEMSIZE[working]


class _Strip:
    """Traces one strip."""

    def __init__(self, p: Any, index: Any, walk: Walk) -> None:
        self.p, self.walk, self.real = p, walk, getattr(types, walk.working)
        self.ring = Semiring(walk.semiring, self.real)
        per_row = (p.batch[2] + p.length - 1) // p.length
        self.first, self.row = index % per_row * p.length, index // per_row
        self.held = Block(stack(MAX_GROUP, self.real), 1, 0, Form(1, None))

    def trace(self) -> None:
        p, depth = self.p, self.walk.depth
        streams = list(map(self._corner, STREAMS, self.walk.forms))
        initial = self._corner("initial", Form(None, None))
        stop = minimum(self.first + p.length, p.batch[2])
        for column in span(self.first, stop, p.group):
            count, group = minimum(stop - column, p.group), [x.moved(column) for x in streams]
            # Whole blocks leave what is held as it is.
            kept = (column != self.first) & (initial.lane == 0) & self.walk.whole
            with when(~kept):
                self._begin(initial.moved(column), count)
            if self.walk.whole:
                self._across(group, count, 0, depth)
                continue
            done = 0
            for size in (depth >> n for n in range(depth.bit_length())):
                for t in span(done, done := p.steps & -size, size):
                    self._across(group, count, t, size)

    def _begin(self, initial: Block, count: Any) -> None:
        held, width = self.held.at, lanes(self.real)
        shared = Variable(cast(identity(self.ring.name)[1], self.real))
        with when(self.p.has_initial != 0):
            shared.value = initial.at[0]
        for lane in span(0, select(initial.lane == 0, count, 0), width):
            store(held, lane, splat(shared.value, self.real))
        together = select(initial.lane == 1, count & -width, 0)
        for lane in span(0, together, width):
            store(held, lane, load(initial.at, lane))
        for lane in span(together, select(initial.lane == 0, 0, count)):
            held[lane] = initial.moved(lane).at[0]

    def _corner(self, name: str, form: Form) -> Block:
        p, n = self.p, ARRAYS.index(name)
        plane, row, *strides = (p.strides[4 * n + axis] for axis in range(4))
        offset = p.offsets[n] + self.row // p.batch[1] * plane + self.row % p.batch[1] * row
        lane, step = (x if known is None else known for x, known in zip(strides, form, strict=True))
        return Block(pointer(address_at(p, n), self.real) + offset, lane, step, form)

    def _across(self, group: list[Block], count: Any, t: Any, depth: int) -> None:
        """`depth` steps of every channel, in whole vectors and then in narrower ones."""
        widest, done = width_for(self.walk.working), 0
        narrower = {widest // 2, 1} if depth == self.walk.depth and not self.walk.whole else {1}
        for width in (widest, *sorted(narrower, reverse=True)):
            for lane in span(done, done := count & -width, width):
                gate, x, states = blocks = [x.moved(lane, t).pinned() for x in group]
                if self.walk.prefetched:
                    for start, block in zip(group, blocks, strict=True):
                        self._prefetch(block, start.at + (t * count + lane * depth), width, depth)
                rows = self.held.moved(lane).read(width, 1)
                for f, value in zip(gate.read(width, depth), x.read(width, depth), strict=True):
                    rows.append(self.ring.step(f, rows[-1], value))
                states.write(rows[1:])
                if not self.walk.whole:
                    self.held.moved(lane).write(rows[-1:])

    def _prefetch(self, block: Block, progress: Any, width: int, depth: int) -> None:
        """`progress` is as far into the group's memory as the group is into its work."""
        p, by_groups = self.p, self.walk.prefetched == "groups"
        line = LINE_BYTES // ITEMSIZE[self.walk.working]
        if block.form.lane == 1 and width > 1:
            ahead = block.moved(2 * p.group) if by_groups else block.moved(steps=depth)
            for t in range(depth):
                prefetch(ahead.moved(steps=t).at)
        elif block.form.step and by_groups:
            # In the order of memory, which the processor's own prefetching then follows.
            for at in range(0, width * depth, line):
                prefetch(progress, p.group * p.steps + at)
        elif block.form.step:
            for lane in range(width):
                prefetch(block.moved(lane, 2 * line).at)


@functools.cache
def _walker(walk: Walk) -> Task:
    @traced
    def take(p: Any, index: Any) -> None:
        first = index * p.strips_per_task
        for strip in span(first, minimum(first + p.strips_per_task, p.strips)):
            _Strip(p, strip, walk).trace()

    @task(_Call)
    def scan_direct(p: Any, index: int, worker: int) -> None:
        take(p, index)

    return scan_direct


def bind(problem: ScanProblem, walk: Walk, group: int, threads: int) -> Plan:
    """The plan for groups of at most `MAX_GROUP` channels. Every array has the working type."""
    planes, outer, inner = problem.batch
    length = max(1, _VALUES_PER_TASK // (group * problem.steps)) * group
    strips, values = planes * outer * ceil_div(inner, length), problem.channels * problem.steps
    each = max(1, _VALUES_PER_TASK * strips // values)
    record = filled(_Call, problem, group=group, length=length, strips=strips, strips_per_task=each)
    run = launcher(_walker(walk), record, len(ARRAYS), ceil_div(strips, each), threads, values)
    return Plan(run, 0, f"direct blocks of {walk.depth} steps, in groups of {group} channels")
