"""Plans `scan`, `rrnn` and their backward passes, as sweeps of groups of channels through time.

Few long sequences are cut into segments, which then count as channels. For each level, a sweep
summarises the segments, and a float64 scan of the summaries gives the states in which they begin.
A last sweep writes the results. The cut depends on the shape and the budget, never on the threads.
"""

from __future__ import annotations

import ctypes
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, Plan, ScanArray, ScanProblem, Spec
from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._scan_steps import stepper
from xkern_numba_cpu._scan_sweep import sweeper, worker_elements
from xkern_numba_cpu._simd import VECTOR_BYTES

_TILE_BYTES = 8192
_ROW_BYTES = 4096
_VALUES_PER_THREAD = 2**15
_FEW_CHANNELS = 16
_LEAST_SEGMENT = 512
_MAX_LANES = 512
# Beyond this gain, a real summary may be the difference of two huge numbers where the loop's state
# stays small. Its sequence is then run step by step.
_MAX_GAIN = 2.0**20

# The semirings' ones and zeros, for arrays that a call omits.
_CONSTANTS = np.array([1, 0, -math.inf])
_ONE, _ZERO, _MINUS_INFINITY = range(3)
# A sweep gets the call's addresses, and then those of the constants and of the segments' scratch.
_CONSTANT, _RECORDS = -2, -1
_UNUSED = (0,) * call.AXES


class _Pass(NamedTuple):
    """A sweep's arrays, with `call.AXES` axes of channels."""

    semiring: str
    order: int
    backward: bool
    packed: bool
    steps: int
    batch: tuple[int, ...]
    arrays: Mapping[str, ScanArray]
    summarised: int = -1

    def levels(self, name: str) -> int:
        if name in ("subtotal", "total"):
            return 1 if self.summarised < 0 else 2
        if name in ("x", "d_x") and self.packed:
            return 2 * self.order
        return 1 if name == "epsilon" else self.order

    def having(self, **arrays: ScanArray | None) -> _Pass:
        merged = {**self.arrays, **arrays}
        return self._replace(arrays={name: x for name, x in merged.items() if x is not None})


def _constant(which: int, level: int = 0) -> ScanArray:
    return ScanArray(_CONSTANT, "float64", which, _UNUSED, 0, level)


def _whole(problem: ScanProblem) -> _Pass:
    zero = _constant(_ZERO if problem.semiring in ("real", "max-times") else _MINUS_INFINITY)
    arrays = {"start": zero}
    if problem.backward:
        arrays = dict.fromkeys(("start", "cotangent", "subtotal"), _constant(_ZERO))
        arrays["initial"] = zero
    arrays |= {name: x._replace(batch=(0, *x.batch)) for name, x in problem.arrays.items()}
    # The real backward pass does not use x, so the steps may load anything in its place.
    arrays.setdefault("x", arrays.get("gate", zero))
    if "total" not in arrays:
        arrays.pop("subtotal", None)
    shape = problem.steps, (1, *problem.batch)
    return _Pass(problem.semiring, problem.order, problem.backward, problem.packed, *shape, arrays)


class _Sweep:
    """One pass, tiled for the caches, the threads and the budget."""

    def __init__(
        self, work: _Pass, working: str, along_time: bool, threads: int, budget: int | None
    ) -> None:
        size, channels, inner = ITEMSIZE[working], math.prod(work.batch), work.batch[-1]
        lanes = VECTOR_BYTES // size
        threads = max(1, min(threads, channels * work.steps * work.order // _VALUES_PER_THREAD))
        self.by_lane = (inner < lanes and channels > inner) or (along_time and work.steps >= lanes)
        width = lanes
        if not self.by_lane:
            pieces = max(
                -(-threads * inner // channels), -(-inner * size * work.order // _ROW_BYTES)
            )
            width = -(-inner // (pieces * lanes)) * lanes
        depth = min(work.steps, max(1, _TILE_BYTES // (size * width * work.order)))
        levels = sum(work.levels(name) for name in call.STREAMS if name in work.arrays)

        def elements() -> int:
            return worker_elements(work.order, levels, width, depth, lanes)

        while budget is not None and elements() * size > budget and (depth > 1 or width > lanes):
            depth, width = (
                (depth // 2, width) if depth > 1 else (1, -(-width // (2 * lanes)) * lanes)
            )
        self.tasks = (
            -(-channels // width) if self.by_lane else channels // inner * -(-inner // width)
        )
        self.threads = min(threads, self.tasks)
        if budget is not None:
            self.threads = max(1, min(self.threads, budget // (elements() * size)))
        self.scratch_bytes = self.threads * elements() * size
        self.description = f"tiles of {depth} steps and {width} channels"

        fields: list[int] = []
        for name in call.ARRAYS:
            x = work.arrays.get(name, _constant(_ZERO))
            present = work.levels(name) if name in work.arrays else 0
            fields += [CODES[x.dtype], x.offset, x.step, x.level, present, *x.batch]
        self._positions = [work.arrays.get(name, _constant(_ZERO)).position for name in call.ARRAYS]
        self._task = sweeper(working)
        self._pack = call.Sweep.bind(
            arrays=fields,
            batch=work.batch,
            steps=work.steps,
            order=work.order,
            backward=work.backward,
            packed=work.packed,
            summarised=work.summarised,
            by_lane=self.by_lane,
            width=width,
            depth=depth,
            worker_elements=elements(),
            stepper=stepper(work.semiring, working, work.backward, work.summarised >= 0).address,
        )

    def __call__(self, addresses: Sequence[int], scratch: int) -> None:
        record = self._pack(*[addresses[position] for position in self._positions], scratch)
        run(self._task, record, self.tasks, self.threads)


class _Segmented:
    """Its records are float64 arrays [row, segment, channel], with one more segment for the tail.

    The rows are each level's first states, each level's final states, and two of sums: a summary's
    gain and value, or the total. The tail is the last few steps, at least one.
    """

    def __init__(
        self, whole: _Pass, count: int, sweep: Callable[[_Pass, str], _Sweep], working: str
    ):
        order, (_, *batch) = whole.order, whole.batch
        self._whole, self._count, self._shape = whole, count, (2 * order + 2, count + 1, *batch)
        self._ring = "real" if whole.backward else whole.semiring
        self.record_bytes = -(-8 * math.prod(self._shape) // VECTOR_BYTES) * VECTOR_BYTES
        length = (whole.steps - 1) // count
        arrays = {
            name: x._replace(batch=(x.step * length, *x.batch[1:]))
            for name, x in whole.arrays.items()
        }
        parts = whole._replace(steps=length, batch=(count, *batch), arrays=arrays)
        parts = parts.having(start=self._rows(0), end=None)
        if whole.backward:
            states = arrays["states"]
            beyond = states.offset + states.step * length
            parts = parts.having(initial=states._replace(offset=beyond, step=0))
        identity = _constant(_ONE if self._ring in ("real", "max-times") else _ZERO, level=1)
        summary = parts.having(subtotal=identity, total=self._rows(2 * order))
        self._levels = [
            (sweep(summary._replace(summarised=n), working), sweep(self._fold(n), "float64"))
            for n in range(order)
        ]
        total = self._rows(2 * order) if "total" in arrays else None
        self._write = sweep(parts.having(end=self._rows(order), total=total), working)
        done = count * length
        moved = {
            name: x._replace(offset=x.offset + done * x.step) for name, x in whole.arrays.items()
        }
        tail = whole._replace(steps=whole.steps - done, arrays=moved)
        tail = tail.having(
            start=self._rows(order, count - 1), subtotal=total and self._rows(2 * order, count)
        )
        # The final state is wanted twice: to be checked, and perhaps as a result.
        self._tails = [sweep(tail.having(end=self._rows(order, count)), working)]
        self._tails += [sweep(tail, working)] if "end" in arrays else []
        self._again = {
            place: sweep(_one_channel(whole, place), working) for place in np.ndindex(*batch)
        }
        sweeps = [x for pair in self._levels for x in pair]
        sweeps += [self._write, *self._tails, *self._again.values()]
        self.scratch_bytes = self.record_bytes + max(x.scratch_bytes for x in sweeps)

    def __call__(self, addresses: Sequence[int], scratch: int, stream: int) -> None:
        addresses = (*addresses, _CONSTANTS.ctypes.data, scratch)
        memory = (ctypes.c_double * math.prod(self._shape)).from_address(scratch)
        records: Any = np.frombuffer(memory).reshape(self._shape)
        order, scratch = self._whole.order, scratch + self.record_bytes
        gains, values = records[-2:, :-1]
        records[:order] = 0
        for summarise, fold in self._levels:
            summarise(addresses, scratch)
            # The scan of the summaries starts with an identity, which stores the first state.
            records[-2:, 1:] = records[-2:, :-1]
            records[-2, 0], records[-1, 0] = _CONSTANTS[self._identity() :][:2]
            if self._ring == "real":
                values[abs(gains) > _MAX_GAIN] = math.nan
            fold(addresses, scratch)
        self._write(addresses, scratch)
        with np.errstate(all="ignore"):
            records[-2, -1] = records[-2, :-1].sum(0)
        for tail in self._tails:
            tail(addresses, scratch)
        ends = records[order : 2 * order]
        sound = (abs(ends) if self._identity() == _ONE else ends) < math.inf
        for place in np.argwhere(~sound.all((0, 1))):
            self._again[tuple(place)](addresses, scratch)

    def _identity(self) -> int:
        return _ONE if self._ring in ("real", "max-times") else _ZERO

    def _rows(self, row: int, segment: int = 0) -> ScanArray:
        level, *batch = (math.prod(self._shape[axis + 1 :]) for axis in range(len(self._shape)))
        return ScanArray(
            _RECORDS, "float64", row * level + segment * batch[0], tuple(batch), 0, level
        )

    def _fold(self, index: int) -> _Pass:
        """The scan of the summaries of the level that the pass takes `index`-th."""
        whole = self._whole
        level = whole.order - 1 - index if whole.backward else index
        rows = {"gate": 2 * whole.order, "x": 2 * whole.order + 1, "states": level}
        arrays = {name: self._rows(row) for name, row in rows.items()}
        arrays = {name: x._replace(step=x.batch[0]) for name, x in arrays.items()}
        start = whole.arrays["start"]
        arrays["start"] = start._replace(offset=start.offset + level * start.level)
        return _Pass(self._ring, 1, False, False, self._count, whole.batch, arrays)


def _one_channel(whole: _Pass, place: tuple[int, ...]) -> _Pass:
    arrays = {
        name: x._replace(offset=x.offset + int(np.dot(place, x.batch[1:])))
        for name, x in whole.arrays.items()
    }
    return whole._replace(batch=(1,) * call.AXES, arrays=arrays)


def plan(spec: Spec) -> Plan | Decline:
    problem, budget = ScanProblem.of(spec), spec.max_memory
    whole = _whole(problem)
    count = min(_MAX_LANES // problem.channels, problem.steps // _LEAST_SEGMENT)
    if problem.channels * problem.order <= _FEW_CHANNELS and count > 4 * (problem.order + 1):

        def sweep(work: _Pass, working: str) -> _Sweep:
            along_time = problem.along_time and math.prod(work.batch) > 1
            return _Sweep(work, working, along_time, spec.threads, budget and budget // 2)

        segmented = _Segmented(whole, count, sweep, spec.working)
        if budget is None or segmented.scratch_bytes <= budget:
            return Plan(segmented, segmented.scratch_bytes, f"time in {count} segments")

    single = _Sweep(whole, spec.working, problem.along_time, spec.threads, budget)
    if budget is not None and single.scratch_bytes > budget:
        return Decline(
            f"its smallest tile needs {single.scratch_bytes} bytes", single.scratch_bytes
        )
    extra = _CONSTANTS.ctypes.data, 0
    return Plan(
        lambda addresses, scratch, _: single((*addresses, *extra), scratch),
        single.scratch_bytes,
        single.description,
    )
