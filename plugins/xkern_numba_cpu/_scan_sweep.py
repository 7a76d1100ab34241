"""Takes a group of channels through time, a tile of `depth` steps at once. It is bound by memory.

Steps on rows want neighbouring channels side by side, and the other steps take any strides.
Arrays that suit the steps are used in place. Others pass through a buffer, and are transposed on
the way if they lie along time, or along the last axis of channels but one. With `by_lane`, a task
is one vector of consecutive channels, from any rows. Every type, layout and semiring shares this
code.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

from numba.core import types

from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES, read, write
from xkern_numba_cpu._scan_moves import move_lanes, move_rows, offset, piece_of
from xkern_numba_cpu._simd import (
    address_of,
    lanes,
    minimum,
    pointer,
    select,
    splat,
    stack,
    store,
)
from xkern_numba_cpu._tasks import Task, invoke, task
from xkern_numba_cpu._trace import Variable, either, element, span, traced, when

STACK_BYTES = 12288
"""The scratch that a task has on its stack."""
_GATE, _X, _STATES, _D_GATE, _D_X = map(
    call.STREAMS.index, ("gate", "x", "states", "d_gate", "d_x")
)


class _Group:
    """Traces one task."""

    def __init__(self, p: Any, index: Any, worker: Any, real: Any) -> None:
        self.p, self.real, self.by_lane = p, real, p.by_lane != 0
        own = pointer(call.address_at(p, call.SCRATCH), real) + worker * p.worker_elements
        own = select(p.worker_elements == 0, stack(8 * STACK_BYTES // real.bitwidth, real), own)
        self.own = own
        sums, self.state, self.epsilon, self.spare = (
            own + p.parts[call.PARTS.index(name)] for name in ("sums", "state", "epsilon", "spare")
        )
        self.sums = pointer(sums, types.float64)
        self.table = stack(call.TABLE_SIZE, types.int64)
        self.places = stack(call.AXES * lanes(real), types.int64)

        outer, inner = p.batch[call.AXES - 2], p.batch[call.AXES - 1]
        per_row, per_plane = (inner + p.group - 1) // p.group, (outer + p.rows - 1) // p.rows
        column, band = index % per_row * p.group, index // per_row
        row = band % per_plane * p.rows
        self.rows = minimum(outer - row, p.rows)
        first = (band // per_plane * outer + row) * inner + column
        first = select(self.by_lane, index * p.group, first)
        channels = p.batch[0] * p.batch[1] * p.batch[2] * inner
        self.count = minimum(select(self.by_lane, channels - first, inner - column), p.group)
        for lane in span(0, select(self.by_lane, self.count, 1)):
            rest = first + lane
            for axis in reversed(range(call.AXES)):
                self.places[lane * call.AXES + axis] = rest % p.batch[axis]
                rest = rest // p.batch[axis]
        self.scattered = self.places[call.AXES - 1] + self.count > inner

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
            with when(call.array_of(p, "x").levels == 0):
                # The real backward pass makes no use of x, so its steps may load anything instead.
                for field in range(call.VIEW):
                    table[call.VIEW * _X + field] = table[call.VIEW * _GATE + field]
            with when(p.packed != 0):
                for gate, x in ((_GATE, _X), (_D_GATE, _D_X)):
                    gates, inputs = table + call.VIEW * gate, table + call.VIEW * x
                    gates[0] = inputs[0] + p.order * inputs[2] * (self.real.bitwidth // 8)
                    for field in range(1, call.VIEW):
                        gates[field] = inputs[field]
            table[call.STEPS] = steps
            self._take_steps(record)
            for stream, array, buffer in self._streams(final):
                with when((stream >= results) & (p.summarised < 0) & ~self._in_place(array)):
                    self._move(array, t, steps, buffer, out=True)
            first.value = t + steps
            stop.value = select(first.value < p.steps, p.steps, 0)
        self._end()

    def _take_steps(self, record: Any) -> None:
        p, table = self.p, self.table
        starts = {call.SUMS: self.sums, call.STATE: self.state, call.EPSILON: self.epsilon}
        for row in span(0, self.rows):
            for at, start in starts.items():
                table[at] = address_of(start + row * p.pitch)
            invoke(p.stepper, record, address_of(table), 0)
            for view in range(0, call.STEPS, call.VIEW):
                table[view] += table[view + 4] * (self.real.bitwidth // 8)

    def _begin(self) -> None:
        p = self.p
        self.table[call.LANES] = self.count
        # Lanes past the last channel are computed too, and must not hold slow subnormal numbers.
        for at in span(0, _buffers(p)[0] - p.parts[call.PARTS.index("state")], lanes(self.real)):
            store(self.state, at, splat(0, self.real))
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
            for row in span(0, self.rows):
                for lane in span(0, self.count):
                    start = offset(_down(array, row), self.places, select(self.by_lane, lane, 0))
                    start += select(self.by_lane, 0, lane * array.batch[call.AXES - 1])
                    slot = j * self.p.width + row * self.p.pitch + lane
                    visit(array, start + j * array.level, slot)

    def _streams(self, final: Any) -> Iterator[tuple[Any, call.Array, Any]]:
        """A run-time loop over the streams that are present, with their buffers."""
        p = self.p
        for stream in span(0, len(call.STREAMS)):
            index = select(final & (stream == _STATES), call.ARRAYS.index("initial"), stream)
            array = call.array_of(p, index)
            with when(array.levels != 0):
                yield stream, array, self.own + _buffers(p)[stream]

    def _in_place(self, array: call.Array) -> Any:
        """It must hold for every array that `Tiling` gives no buffer."""
        contiguous = (
            (array.batch[call.AXES - 1] == 1) | (self.count == 1) | (self.p.any_strides != 0)
        )
        rows = ~self.by_lane | (self.count == 1)
        return rows & contiguous & (array.code == CODES[element(self.real).name])

    def _crosses(self, array: call.Array) -> Any:
        """Whether an array lies closest together from one of the task's rows to the next."""
        down, across = array.batch[call.AXES - 2], abs(array.batch[call.AXES - 1])
        closest = (down < across) & ((down < abs(array.step)) | (array.step == 0))
        return (self.rows > 1) & (down > 0) & closest

    def _transposes(self, array: call.Array, steps: Any) -> Any:
        """Whether an array reaches its buffer along its steps."""
        along = (array.step != 0) & (abs(array.step) < abs(array.batch[call.AXES - 1]))
        enough = steps >= piece_of(self.real)
        return self.by_lane | (along & enough & ~self._crosses(array))

    def _view(self, stream: Any, array: call.Array, first: Any, steps: Any, buffer: Any) -> Any:
        """Tell the steps where a stream is. Returns whether that is its buffer."""
        width, in_place = self.p.width, self._in_place(array)
        start = offset(array, self.places, 0) + first * array.step
        step = select(array.step == 0, 0, array.levels * width)
        flipped = self._transposes(array, steps) & (array.step < 0)
        staged = buffer + select(flipped, (steps - 1) * step, 0)
        direct = pointer(array.address, self.real) + start
        view = self.table + call.VIEW * stream
        view[0] = select(in_place, address_of(direct), address_of(staged))
        view[1] = select(in_place, array.step, select(flipped, -step, step))
        view[2] = select(in_place, array.level, width)
        view[3] = select(in_place, array.batch[call.AXES - 1], 1)
        view[4] = select(in_place, array.batch[call.AXES - 2], self.p.pitch)
        return ~in_place

    def _move(self, array: call.Array, first: Any, steps: Any, buffer: Any, out: bool) -> None:
        p, places, count = self.p, self.places, self.count
        steps, crosses = select(array.step == 0, 1, steps), self._crosses(array)

        def transpose(array: call.Array, first: Any, steps: Any, width: Any, rows: Any) -> None:
            tile = first, steps, count, width, rows
            move_lanes(array, places, self.scattered, *tile, self.spare, out=out)

        # The rows of each step and level are transposed as if they were steps.
        for plane in span(0, select(crosses, steps * array.levels, 0)):
            t, j = first + plane // array.levels, plane % array.levels
            start = array.offset + t * array.step + j * array.level
            turned = array._replace(offset=start, step=array.batch[call.AXES - 2], levels=1)
            transpose(turned, 0, self.rows, p.pitch, buffer + plane * p.width)
        for row in span(0, select(crosses, 0, self.rows)):
            own, rows = _down(array, row), buffer + row * p.pitch
            with either(self._transposes(array, steps)) as (by_lane, by_row):
                with by_lane:
                    lowest = select(array.step < 0, first + steps - 1, first)
                    transpose(own, lowest, steps, p.width, rows)
                with by_row:
                    start = offset(own, places, 0) + first * array.step
                    move_rows(own, start, steps, count, p.width, rows, self.spare, out=out)


def _buffers(p: Any) -> Any:
    """Where each stream's buffer starts."""
    return p.parts + call.PARTS.index(call.STREAMS[0])


def _down(array: call.Array, rows: Any) -> call.Array:
    return array._replace(offset=array.offset + rows * array.batch[call.AXES - 2])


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
