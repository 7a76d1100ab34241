"""Takes a group of channels through time, a tile of `depth` steps at once. It is bound by memory.

Steps on rows want neighbouring channels side by side, and the other steps take any strides.
Arrays that suit the steps are used in place. Others pass through a buffer: row by row, or, with
`by_lane`, a channel at a time along its steps and then transposed. Every type, layout and semiring
shares this code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES, read, read_row, write, write_row
from xkern_numba_cpu._pool import Task, invoke, task
from xkern_numba_cpu._simd import (
    address_of,
    lanes,
    load,
    minimum,
    pointer,
    prefetch,
    select,
    shuffle,
    splat,
    stack,
    store,
    transpose,
)
from xkern_numba_cpu._trace import Variable, either, element, outlined, span, traced, when

_INTERLEAVED = (2, 4, 8)
_PREFETCHED = 4
_GATE, _X, _STATES, _D_GATE, _D_X = map(
    call.STREAMS.index, ("gate", "x", "states", "d_gate", "d_x")
)


def _offset(array: call.Array, places: Any, lane: Any) -> Any:
    """Where a channel starts. `places` has the indices of each lane, or of the first in a row."""
    terms = (places[lane * call.AXES + axis] * array.batch[axis] for axis in range(call.AXES))
    return sum(terms, array.offset)


def _unzipped(rows: list[Any]) -> list[Any]:
    """Vectors of one value each, from vectors in which as many values alternate."""
    if len(rows) == 1:
        return rows
    pairs, width = list(zip(rows[::2], rows[1::2], strict=True)), 2 * lanes(rows[0])
    even, odd = (_unzipped([shuffle(*xy, range(n, width, 2)) for xy in pairs]) for n in (0, 1))
    return [row for pair in zip(even, odd, strict=True) for row in pair]


def _zipped(rows: list[Any]) -> list[Any]:
    if len(rows) == 1:
        return rows
    n = lanes(rows[0])
    order = [lane + side for lane in range(n) for side in (0, n)]
    pairs = zip(_zipped(rows[::2]), _zipped(rows[1::2]), strict=True)
    return [shuffle(*xy, half) for xy in pairs for half in (order[:n], order[n:])]


@outlined
def _move_rows(
    array: Any,
    start: Any,
    steps: Any,
    count: Any,
    width: Any,
    buffer: Any,
    spare: Any,
    *,
    out: bool,
) -> None:
    """Copy between an array and `buffer[step, level, lane]`, a row of channels at a time."""
    move, stride = write_row if out else read_row, array.batch[call.AXES - 1]
    dense = (array.level == 1) & (stride == array.levels)
    for t in span(0, steps):
        first, rows = start + t * array.step, buffer + t * array.levels * width
        left = Variable(array.levels)
        for levels in _INTERLEAVED:
            with when(dense & (array.levels == levels)):
                left.value = 0
                if not out:
                    move(array.address, array.code, first, 1, count * levels, spare)
                for lane in span(0, count, lanes(buffer)):
                    mixed = [spare + lane * levels + j * lanes(buffer) for j in range(levels)]
                    apart = [rows + j * width + lane for j in range(levels)]
                    sources, targets = (apart, mixed) if out else (mixed, apart)
                    values = (_zipped if out else _unzipped)([load(p) for p in sources])
                    for target, value in zip(targets, values, strict=True):
                        store(target, 0, value)
                if out:
                    move(array.address, array.code, first, 1, count * levels, spare)
        if not out:
            with when(stride == 0):
                left.value = 0
                for j in span(0, array.levels):
                    value = read(array.address, array.code, first + j * array.level, buffer)
                    for lane in span(0, count, lanes(buffer)):
                        store(rows, j * width + lane, splat(value, buffer))
        for j in span(0, left.value):
            move(
                array.address, array.code, first + j * array.level, stride, count, rows + j * width
            )


@outlined
def _move_lanes(
    array: Any,
    places: Any,
    first: Any,
    steps: Any,
    count: Any,
    buffer: Any,
    spare: Any,
    *,
    out: bool,
) -> None:
    """Copy between an array and `buffer[step, level, lane]`, a channel at a time.

    Steps are taken in the order of their addresses, from step `first`.
    """
    width, step = lanes(buffer), abs(array.step)
    dense = ((array.level == 1) | (array.levels == 1)) & (step == array.levels)
    length, gap = select(dense, steps * array.levels, steps), select(dense, 1, array.levels) * width
    pitch = (length + (width - 1)) & -width

    rows = stack(width, types.int64)
    native = array.code == CODES[element(buffer).name]
    direct = native & dense & (pitch == length) & (count == width)

    def copy(j: Any) -> None:
        for lane in span(0, select(direct, 0, count)):
            start = _offset(array, places, lane) + first * array.step + j * array.level
            arguments = start, select(dense, 1, step), length, spare + lane * pitch
            (write_row if out else read_row)(array.address, array.code, *arguments)

    for lane in span(0, width):
        rows[lane] = address_of(spare + lane * pitch)
        with when(direct):
            start = _offset(array, places, lane) + first * array.step
            rows[lane] = address_of(pointer(array.address, buffer) + start)
    for j in span(0, select(dense, 1, array.levels)):
        if not out:
            copy(j)
        for t in span(0, length, width):
            along = [pointer(rows[lane], buffer) + t for lane in range(width)]
            for p in along:
                prefetch(p, select(array.step < 0, -length, _PREFETCHED * width))
            # Rows past the end all fall on the last. They are stored first, and so overwritten.
            across = [buffer + j * width + minimum(t + n, length - 1) * gap for n in range(width)]
            sources, targets = (across, along) if out else (along, across)
            values = transpose(tuple(load(p) for p in sources))
            for target, value in reversed(list(zip(targets, values, strict=True))):
                store(target, 0, value)
        if out:
            copy(j)


class _Group:
    """Traces one task. Its scratch holds the sums, the state, epsilon, a spare and the tiles."""

    def __init__(self, p: Any, index: Any, worker: Any, real: Any) -> None:
        self.p, self.real, self.by_lane = p, real, p.by_lane != 0
        own = pointer(p.scratch, real) + worker * p.worker_elements
        self.sums = pointer(own, types.float64)
        self.state = own + 4 * p.width
        self.epsilon = self.state + p.order * p.width
        self.spare = self.epsilon + p.width
        self.tiles = self.spare + (2 * p.order * p.buffered + lanes(real)) * p.width
        self.table = stack(call.TABLE_SIZE, types.int64)
        self.places = stack(call.AXES * lanes(real), types.int64)

        inner = p.batch[call.AXES - 1]
        per_row = (inner + p.group - 1) // p.group
        column = index % per_row * p.group
        first = select(self.by_lane, index * p.group, index // per_row * inner + column)
        channels = p.batch[0] * p.batch[1] * p.batch[2] * inner
        self.count = minimum(select(self.by_lane, channels - first, inner - column), p.group)
        for lane in span(0, select(self.by_lane, self.count, 1)):
            rest = first + lane
            for axis in reversed(range(call.AXES)):
                self.places[lane * call.AXES + axis] = rest % p.batch[axis]
                rest = rest // p.batch[axis]

    def trace(self, record: Any) -> None:
        p, table = self.p, self.table
        self._begin()
        first = Variable(p.steps * 0)
        for _ in span(0, stop := Variable(p.steps)):
            # Going backward, the last step has a tile to itself, as it reads `initial`.
            t = first.value
            final = (p.backward != 0) & (t == p.steps - 1)
            steps = select(final, 1, minimum(p.steps - p.backward - t, p.depth))
            results = select(p.backward != 0, _D_GATE, _STATES)
            for stream, array, buffer in self._streams(final):
                shifted = t + select((stream == _STATES) & ~final, p.backward, 0)
                staged = self._view(stream, array, shifted, steps, buffer)
                with when(staged & (stream < results)):
                    self._move(array, shifted, steps, buffer, out=False)
            with when(p.packed != 0):
                for gate, x in ((_GATE, _X), (_D_GATE, _D_X)):
                    gates, inputs = table + call.VIEW * gate, table + call.VIEW * x
                    gates[0] = inputs[0] + p.order * inputs[2] * (self.real.bitwidth // 8)
                    for field in range(1, call.VIEW):
                        gates[field] = inputs[field]
            table[call.STEPS] = steps
            invoke(p.stepper, record, address_of(table), 0)
            for stream, array, buffer in self._streams(final):
                with when((stream >= results) & (p.summarised < 0) & ~self._in_place(array)):
                    self._move(array, t, steps, buffer, out=True)
            first.value = t + steps
            stop.value = select(first.value < p.steps, p.steps, 0)
        self._end()

    def _begin(self) -> None:
        p, table = self.p, self.table
        table[call.LANES], table[call.SUMS] = self.count, address_of(self.sums)
        table[call.STATE], table[call.EPSILON] = address_of(self.state), address_of(self.epsilon)
        # Lanes past the last channel are computed too, and must not hold slow subnormal numbers.
        for at in span(0, (p.order + 1) * p.width):
            self.state[at] = 0
        for name, buffer in (("start", self.state), ("epsilon", self.epsilon)):
            array = call.array_of(p, name)
            with when(array.levels != 0):
                self._move(array, p.steps * 0, p.steps * 0 + 1, buffer, out=False)

        def load_sum(array: call.Array, index: Any, slot: Any) -> None:
            self.sums[slot] = read(array.address, array.code, index, self.sums)

        self._each_sum("subtotal", load_sum)

    def _end(self) -> None:
        p = self.p
        end = call.array_of(p, "end")
        with when(end.levels != 0):
            self._move(end, p.steps * 0, p.steps * 0 + 1, self.state, out=True)

        def store_sum(array: call.Array, index: Any, slot: Any) -> None:
            write(array.address, array.code, index, self.sums[slot])

        self._each_sum("total", store_sum)

    def _each_sum(self, name: str, visit: Callable[[call.Array, Any, Any], None]) -> None:
        array = call.array_of(self.p, name)
        for j in span(0, array.levels):
            for lane in span(0, self.count):
                start = _offset(array, self.places, select(self.by_lane, lane, 0))
                start += select(self.by_lane, 0, lane * array.batch[call.AXES - 1])
                visit(array, start + j * array.level, j * self.p.width + lane)

    def _streams(self, final: Any) -> Iterator[tuple[Any, call.Array, Any]]:
        """A run-time loop over the streams that are present, with their buffers."""
        p, buffer = self.p, Variable(self.tiles)
        for stream in span(0, len(call.STREAMS)):
            index = select(final & (stream == _STATES), call.ARRAYS.index("initial"), stream)
            array = call.array_of(p, index)
            with when(array.levels != 0):
                yield stream, array, buffer.value
            buffer.value = buffer.value + array.levels * p.buffered * p.width

    def _in_place(self, array: call.Array) -> Any:
        contiguous = (
            (array.batch[call.AXES - 1] == 1) | (self.count == 1) | (self.p.any_strides != 0)
        )
        rows = ~self.by_lane | (self.count == 1)
        return rows & contiguous & (array.code == CODES[element(self.real).name])

    def _view(self, stream: Any, array: call.Array, first: Any, steps: Any, buffer: Any) -> Any:
        """Tell the steps where a stream is. Returns whether that is its buffer."""
        width, in_place = self.p.width, self._in_place(array)
        start = _offset(array, self.places, 0) + first * array.step
        step = select(array.step == 0, 0, array.levels * width)
        flipped = self.by_lane & (array.step < 0)
        staged = buffer + select(flipped, (steps - 1) * step, 0)
        direct = pointer(array.address, self.real) + start
        view = self.table + call.VIEW * stream
        view[0] = select(in_place, address_of(direct), address_of(staged))
        view[1] = select(in_place, array.step, select(flipped, -step, step))
        view[2] = select(in_place, array.level, width)
        view[3] = select(in_place, array.batch[call.AXES - 1], 1)
        return ~in_place

    def _move(self, array: call.Array, first: Any, steps: Any, buffer: Any, out: bool) -> None:
        steps, count = select(array.step == 0, 1, steps), self.count
        with either(self.by_lane) as (by_lane, by_row):
            with by_lane:
                lowest = select(array.step < 0, first + steps - 1, first)
                _move_lanes(array, self.places, lowest, steps, count, buffer, self.spare, out=out)
            with by_row:
                start = _offset(array, self.places, 0) + first * array.step
                _move_rows(array, start, steps, count, self.p.width, buffer, self.spare, out=out)


def worker_elements(order: int, levels: int, width: int, depth: int, lanes: int) -> int:
    """The scratch of one thread, where the streams have `levels` values a step between them."""
    return (4 + order + 1 + 2 * order * depth + lanes + levels * depth) * width


@functools.cache
def sweeper(working: str) -> Task:
    """A task for each group of channels."""

    @traced
    def sweep(p: Any, index: Any, worker: Any) -> None:
        _Group(p, index, worker, getattr(types, working)).trace(address_of(p.addresses))

    @task(call.Sweep)
    def scan_sweep(p: Any, index: int, worker: int) -> None:
        sweep(p, index, worker)

    return scan_sweep
