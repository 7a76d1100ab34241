"""Moves one thread's run of consecutive steps between memory and a local array.

A kernel gets each array as (address, type code, offset, three strides of the channels, stride of
the steps, stride of the levels), with the address 0 if it is absent. A run is (first, low, high):
its steps are `first + k`, and those with `low <= k < high` exist.
"""

from __future__ import annotations

import functools
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from xkern.plugin import ITEMSIZE
from xkern_numba_cuda._memory import DTYPE_CODE, load, load_vector, store, store_vector
from xkern_numba_cuda._numba import device


class Stream(NamedTuple):
    """One channel of an array."""

    address: int
    code: int
    first: int
    step: int
    level: int


@device
def stream_of(array: Any, channel: Any) -> Stream:
    first = array[2] + channel[0] * array[3] + channel[1] * array[4] + channel[2] * array[5]
    return Stream(array[0], array[1], first, array[6], array[7])


def run_length(working: str) -> int:
    """Two accesses of 16 bytes."""
    return 32 // ITEMSIZE[working]


@functools.cache
def stream_access(working: str, storage: str) -> SimpleNamespace:
    """Device functions that are fastest on arrays of type `storage`, and serve any other."""
    real, steps, code = np.dtype(working).type, run_length(working), DTYPE_CODE[storage]
    vectors, size, half = storage == working, ITEMSIZE[working], steps // 2

    @device
    def vector_start(x: Stream, run: Any, start: int) -> Any:
        """Whether the run is whole, contiguous and aligned, and where it begins in memory."""
        lowest = start if x.step > 0 else start - (steps - 1)
        aligned = (x.address + lowest * size) & 15 == 0
        return vectors & (abs(x.step) == 1) & (run[2] - run[1] == steps) & aligned, lowest

    @device
    def fetch(x: Stream, run: Any, level: int, values: Any) -> None:
        """A step that does not exist repeats one that does, which spares the loads a branch."""
        start = x.first + level * x.level + run[0] * x.step
        whole, lowest = vector_start(x, run, start)
        if (x.address == 0) | (run[2] <= run[1]):
            for k in range(steps):
                values[k] = 0
        elif x.code != code:
            for k in range(steps):
                at = start + min(max(k, run[1]), run[2] - 1) * x.step
                values[k] = load(real, x.address, at, x.code)
        elif not whole:
            for k in range(steps):
                at = start + min(max(k, run[1]), run[2] - 1) * x.step
                values[k] = load(real, x.address, at, code)
        else:
            low = load_vector(real, half, x.address, lowest)
            high = load_vector(real, half, x.address, lowest + half)
            if x.step > 0:
                for k in range(half):
                    values[k], values[half + k] = low[k], high[k]
            else:
                for k in range(half):
                    values[steps - 1 - k], values[half - 1 - k] = low[k], high[k]

    @device
    def pick(values: Any, k: int, flipped: bool) -> Any:
        ahead, behind = values[k], values[steps - 1 - k]
        return behind if flipped else ahead

    @device
    def four(values: Any, k: int, flipped: bool) -> Any:
        first, second = pick(values, k, flipped), pick(values, k + 1, flipped)
        return first, second, pick(values, k + 2, flipped), pick(values, k + 3, flipped)

    @device
    def two(values: Any, k: int, flipped: bool) -> Any:
        return pick(values, k, flipped), pick(values, k + 1, flipped)

    vector = four if half == 4 else two

    @device
    def put(x: Stream, run: Any, level: int, values: Any) -> None:
        start = x.first + level * x.level + run[0] * x.step
        whole, lowest = vector_start(x, run, start)
        if whole & (x.code == code):
            store_vector(x.address, lowest, vector(values, 0, x.step < 0))
            store_vector(x.address, lowest + half, vector(values, half, x.step < 0))
        else:
            for k in range(steps):
                if (run[1] <= k) & (k < run[2]):
                    store(x.address, start + k * x.step, x.code, values[k])

    @device
    def element(x: Stream, step: int, level: int, absent: Any) -> Any:
        if x.address == 0:
            return absent
        return load(real, x.address, x.first + step * x.step + level * x.level, x.code)

    return SimpleNamespace(fetch=fetch, put=put, element=element)
