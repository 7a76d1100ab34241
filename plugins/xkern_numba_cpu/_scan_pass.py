"""Describes one sweep of channels through time, and tiles it for caches, threads and a budget."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xkern.plugin import ITEMSIZE, ScanArray, ScanProblem
from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._rounding import ceil_div
from xkern_numba_cpu._scan_steps import MULTIPLYING, stepper
from xkern_numba_cpu._scan_sweep import sweeper, worker_elements
from xkern_numba_cpu._simd import VECTOR_BYTES

_TILE_BYTES = 16384
_ROW_BYTES = 4096
_VALUES_PER_THREAD = 2**15

# A semiring's one is followed by its zero, so a stride of 1 between levels reads its identity.
_CONSTANTS = np.array([1, 0, -math.inf])
_CONSTANTS_ADDRESS = _CONSTANTS.ctypes.data
_CONSTANT, RECORDS = -2, -1
"""The positions of two addresses that follow the call's: of the constants, and of the scratch."""


def identity(semiring: str) -> tuple[float, float]:
    """The gain and the value of no steps."""
    return (1, 0) if semiring in MULTIPLYING else (0, -math.inf)


def constant(value: float) -> ScanArray:
    """An array that is 1, 0 or -inf everywhere."""
    return ScanArray(_CONSTANT, "float64", list(_CONSTANTS).index(value), (0,) * call.AXES, 0, 0)


class Pass(NamedTuple):
    """A `ScanProblem` with one more axis of channels, in front, and constants for what it omits."""

    semiring: str
    order: int
    backward: bool
    packed: bool
    steps: int
    batch: tuple[int, ...]
    arrays: Mapping[str, ScanArray]
    summarised: int = -1

    @classmethod
    def of(cls, problem: ScanProblem) -> Pass:
        zero = constant(identity(problem.semiring)[1])
        arrays = {"start": zero}
        if problem.backward:
            arrays = {"start": constant(0), "cotangent": constant(0), "initial": zero}
        arrays |= {name: x._replace(batch=(0, *x.batch)) for name, x in problem.arrays.items()}
        if "x" not in arrays:
            # The real backward pass makes no use of x, so its steps may load anything instead.
            arrays["x"] = arrays["gate"]
        if "total" in arrays:
            arrays["subtotal"] = constant(0)
        kind = problem.semiring, problem.order, problem.backward, problem.packed
        return cls(*kind, problem.steps, (1, *problem.batch), arrays)

    def levels(self, name: str) -> int:
        """How many values an array has for each step or channel."""
        if name not in self.arrays:
            return 0
        if name in ("subtotal", "total"):
            return 1 if self.summarised < 0 else 2
        if name in ("x", "d_x") and self.packed:
            return 2 * self.order
        return 1 if name == "epsilon" else self.order

    def having(self, **arrays: ScanArray | None) -> Pass:
        merged = {**self.arrays, **arrays}
        return self._replace(arrays={name: x for name, x in merged.items() if x is not None})

    def moved(self, steps: int, place: Sequence[int] = (0,) * call.AXES) -> Pass:
        """Starting `steps` later, and at the channel `place`."""
        arrays = {
            name: x._replace(offset=x.offset + steps * x.step + int(np.dot(place, x.batch)))
            for name, x in self.arrays.items()
        }
        return self._replace(steps=self.steps - steps, arrays=arrays)


class Sweep:
    """A pass that is ready to run. No choice made here changes a bit of the results."""

    def __init__(
        self, work: Pass, working: str, along_time: bool, threads: int, budget: int | None
    ) -> None:
        size, channels, inner = ITEMSIZE[working], math.prod(work.batch), work.batch[-1]
        lanes = VECTOR_BYTES // size
        threads = max(1, min(threads, channels * work.steps * work.order // _VALUES_PER_THREAD))
        # Short rows leave lanes idle, which costs less than gathering only in a long sweep.
        short = inner < (lanes if work.steps < 4 * lanes else lanes // 4)
        by_lane = (short and channels > inner) or (along_time and work.steps >= lanes)
        pieces = max(
            ceil_div(threads * inner, channels), ceil_div(inner * size * work.order, _ROW_BYTES)
        )
        width = lanes if by_lane else ceil_div(inner, pieces * lanes) * lanes
        depth = min(work.steps, max(1, _TILE_BYTES // (size * width * work.order)))
        levels = sum(map(work.levels, call.STREAMS))

        def worker_bytes() -> int:
            return size * worker_elements(work.order, levels, width, depth, lanes)

        if budget is not None:
            while worker_bytes() > budget and depth > 1:
                depth //= 2
            while worker_bytes() > budget and width > lanes:
                width = ceil_div(width, 2 * lanes) * lanes
            threads = max(1, min(threads, budget // worker_bytes()))
        self._tasks = (
            ceil_div(channels, width) if by_lane else channels // inner * ceil_div(inner, width)
        )
        self._threads = min(threads, self._tasks)
        self.scratch_bytes = self._threads * worker_bytes()
        self.description = f"tiles of {depth} steps and {width} channels"

        arrays = {name: work.arrays.get(name) or constant(0) for name in call.ARRAYS}
        fields = [
            (CODES[x.dtype], x.offset, x.step, x.level, work.levels(name), *x.batch)
            for name, x in arrays.items()
        ]
        steps = stepper(work.semiring, working, work.order > 1, work.backward, work.summarised >= 0)
        self._positions, self._task = [x.position for x in arrays.values()], sweeper(working)
        self._pack = call.Sweep.bind(
            arrays=np.ravel(fields),
            batch=work.batch,
            steps=work.steps,
            order=work.order,
            backward=work.backward,
            packed=work.packed,
            summarised=work.summarised,
            by_lane=by_lane,
            width=width,
            depth=depth,
            worker_elements=worker_bytes() // size,
            stepper=steps.address,
        )

    def __call__(self, addresses: Sequence[int], scratch: int, records: int) -> None:
        addresses = (*addresses, _CONSTANTS_ADDRESS, records)
        record = self._pack(*[addresses[position] for position in self._positions], scratch)
        run(self._task, record, self._tasks, self._threads)
