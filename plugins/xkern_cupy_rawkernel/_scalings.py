"""The host's side of `scalings.cuh`: the state's place in scratch, and runs of iterations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import Abandoned, Decline
from xkern_cupy_rawkernel._attempt import Steps
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div, power_of_two_above, round_up
from xkern_cupy_rawkernel._runtime import CTYPE, Kernel, Launch
from xkern_cupy_rawkernel._scaling_sums import Places, Product, Sums

STAY, STEP, AVERAGE, PASS = range(4)  # `Move`.
EARLIER_ERROR, ROW_ERROR, COLUMN_ERROR, NO_NOTE = 0, 1, 2, 255  # `Note`.
_NOTES = 8
_GAIN_UNIT = 2.0**-16
# So many of an update's blocks run at once.
_BLOCKS_TO_A_MULTIPROCESSOR = 4

Update = Callable[[int, int, int], object]
"""Enqueues an update of one side, given its `Move`, omega − 1 in units, and its `Note`."""


def scalings_kernel(name: str, working: str) -> Kernel:
    source = "barycenter" if name.startswith("barycenter") else "sinkhorn"
    return Kernel(f"scalings_{source}.cu", f"{name}<{CTYPE[working]}>")


class _Points(NamedTuple):
    """`Points`."""

    size: int
    chunks: int
    slices: int
    lanes: int
    weights: int
    potentials: int
    factors: int
    sums: int


class Scalings:
    """The state of all of a spec's problems or, in a barycenter, of all their histograms."""

    products: Sequence[Product]

    def __init__(self, sums: Sums, attempt: bool) -> None:
        self.sums, self.gpu, self.spec = sums, sums.gpu, sums.spec
        self.groups, self._used = sums.groups * sums.images, 0
        self.sides = [self._points(side) for side in (0, 1)]
        self.chunks = max(side.chunks for side in self.sides)
        # The survey's one number lies just before the notes, so that one copy fetches both.
        self._notes = self._take(1 + _NOTES * self.groups * self.chunks) + 8
        masses, self._sigma = self._take(2 * self.groups), self._take(1)
        flags = int(sums.logarithms), int(attempt)
        offsets = self._notes, masses, self._sigma
        self.struct = *self.sides, self.groups, self.chunks, *flags, *offsets

    def _take(self, count: int) -> int:
        """The offset of room for so many float64."""
        start, self._used = self._used, self._used + round_up(8 * count, 256)
        return start

    def _points(self, side: int) -> _Points:
        size, slices = self.sums.sizes[side], self.sums.slices[side]
        across, groups = ceil_div(slices, 8), self.groups
        if side and "h" in self.spec.sizes:
            across, groups = self.sums.images, self.sums.groups
        lanes = min(power_of_two_above(across), 32)
        enough = max(_BLOCKS_TO_A_MULTIPROCESSOR * self.gpu.multiprocessors // groups, 1)
        chunks = min(ceil_div(size * lanes, THREADS), enough, THREADS)
        offsets = [self._take(self.groups * size * count) for count in (1, 1, 1, slices)]
        return _Points(size, chunks, slices, lanes, *offsets)

    def bind_products(self) -> Decline | None:
        """This comes before any other binding, and settles `scratch_bytes`."""
        budget = self.spec.max_memory
        if budget is not None and self.scratch_bytes > budget:
            return Decline("the potentials do not fit in the budget")
        found = self.sums.bind(None if budget is None else budget - self._used)
        if isinstance(found, Decline):
            return found
        self.products, self._prepare = found, self.sums.bind_preparation()
        return None

    @property
    def scratch_bytes(self) -> int:
        return self._used + self.sums.scratch_bytes

    def bind(self, name: str, pointers: int, *constants: Any, grid: int | None = None) -> Launch:
        return self.gpu.bind(
            scalings_kernel(name, self.spec.working),
            grid=grid or self.groups * self.chunks,
            block=THREADS,
            pointers=pointers,
            constants=constants,
        )

    def bind_update(self, side: int, omega_stride: int = 0) -> Launch:
        grid = self.groups * self.sides[side].chunks
        return self.bind("scalings_update", 7, self.struct, side, omega_stride, grid=grid)

    def begin(self, addresses: Sequence[int], scratch: int, stream: int) -> Call:
        eps = addresses[self.spec.operand_axes.index(())]
        at = Places(addresses, eps, scratch + self._sigma, scratch + self._used, stream)
        self._prepare(at)
        return Call(self, at, scratch, scratch + self._notes - 8)


class Call(NamedTuple):
    """One call's work on the state."""

    state: Scalings
    at: Places
    scratch: int
    survey: int

    def product(self, side: int) -> None:
        sides = self.state.sides
        factors, sums = self.scratch + sides[1 - side].factors, self.scratch + sides[side].sums
        self.state.products[side](self.at, factors, sums)

    def iterate(self, rows: Update, columns: Update, steps: Steps, noted: int = -1) -> None:
        """Side 0's sums are current before and afterwards. The last potentials are measured."""
        gains = [[round((omega - 1) / _GAIN_UNIT) for omega in step] for step in steps]
        last = len(gains) - 1
        for index, (row_gain, column_gain) in enumerate(gains):
            # A relaxed step reads the last potentials, and so does a note on the rows.
            keeps_rows = index == last or row_gain or gains[index + 1][0] or 0 <= noted - index <= 1
            keeps_columns = index == last or column_gain or gains[index + 1][1]
            rows(
                STEP if keeps_rows else PASS, row_gain, EARLIER_ERROR if index == noted else NO_NOTE
            )
            self.product(1)
            note = COLUMN_ERROR if index == last else NO_NOTE
            columns(STEP if keeps_columns else PASS, column_gain, note)
            self.product(0)
        rows(STAY, 0, ROW_ERROR)

    def errors(self, plain: bool) -> tuple[float, float]:
        """The largest error that was noted, and the present one. It waits for the device.

        After a relaxed step of the columns only the rows count, so that the two can be compared.
        """
        state = self.state
        size = 8 + 3 * 8 * state.groups * state.chunks
        read = np.frombuffer(state.gpu.read(self.survey, size, self.at.stream))
        if not read[0] <= 0.5:
            raise Abandoned
        errors = np.add.reduce(read[1:].reshape(3, state.groups, state.chunks), 2)
        if plain:
            errors[ROW_ERROR] += errors[COLUMN_ERROR]
        earlier, present, _ = np.maximum.reduce(errors, 1).tolist()
        return earlier, present
