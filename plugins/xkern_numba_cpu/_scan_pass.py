"""Describes one sweep of channels through time."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from xkern.plugin import ScanArray, ScanProblem
from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._scan_steps import MULTIPLYING

# A semiring's one is followed by its zero, so a stride of 1 between levels reads its identity.
_CONSTANTS = np.array([1, 0, -math.inf])
CONSTANTS_ADDRESS = _CONSTANTS.ctypes.data


def identity(semiring: str) -> tuple[float, float]:
    """The gain and the value of no steps."""
    return (1, 0) if semiring in MULTIPLYING else (0, -math.inf)


def staggered(steps: int) -> int:
    """Nearly as many: segments an odd multiple of 32 steps apart use different cache sets."""
    return steps // 64 * 64 + 32


def constant(value: float) -> ScanArray:
    """An array that is 1, 0 or -inf everywhere."""
    offset = list(_CONSTANTS).index(value)
    return ScanArray(call.CONSTANTS, "float64", offset, (0,) * call.AXES, 0, 0)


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
        if "total" in arrays:
            arrays["subtotal"] = constant(0)
        kind = problem.semiring, problem.order, problem.backward, problem.packed
        return cls(*kind, problem.steps, (1, *problem.batch), arrays)

    @property
    def values(self) -> int:
        """How many states it passes through."""
        return math.prod(self.batch) * self.steps * self.order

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

    def moving(self) -> list[ScanArray]:
        """The arrays that vary in time."""
        return [x for name, x in self.arrays.items() if name in call.STREAMS and x.step]

    def along_time(self) -> list[bool]:
        """For each of those that channels do not share: are its steps closer than they are?"""
        inner = self.batch[-1] > 1
        varying = (x for x in self.moving() if x.batch[-1] or not inner)
        return [not inner or abs(x.step) < abs(x.batch[-1]) for x in varying]

    def scattered(self, axis: int) -> list[ScanArray]:
        """Those that lie neither along time nor along that axis of channels."""
        return [x for x in self.moving() if min(abs(x.step), abs(x.batch[axis])) > 2 * self.order]

    def longest_inside(self) -> Pass:
        """With the longest axis of channels last."""
        return self.inside(max(reversed(range(call.AXES)), key=self.batch.__getitem__))

    def inside(self, axis: int) -> Pass:
        """With that axis of channels last."""

        def moved(values: tuple[int, ...]) -> tuple[int, ...]:
            return (*values[:axis], *values[axis + 1 :], values[axis])

        arrays = {name: x._replace(batch=moved(x.batch)) for name, x in self.arrays.items()}
        return self._replace(batch=moved(self.batch), arrays=arrays)
