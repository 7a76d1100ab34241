"""Access to the elements of a user's function, and the Python that stands for it in the simulator.

`xkern.plugin.emitter` documents each intrinsic.
"""

from __future__ import annotations

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Device, UserFunction, emitter, nest
from xkern_numba_cuda._driver import Launch
from xkern_numba_cuda._kernel import Kernel
from xkern_numba_cuda._memory import DTYPE_CODE, GLOBAL, decode, encode, host_load, host_store
from xkern_numba_cuda._numba import device, intrinsic

THREADS = 256

_EMIT = emitter(decode, encode, GLOBAL)
_WIDEST_ACCESS = 16
_MOST_LANES = 8


def widest(dtypes: Sequence[str]) -> int:
    """How many elements of each of these types one access can move."""
    if any(name.startswith("complex") for name in dtypes):
        return 1
    return min(_WIDEST_ACCESS // max(ITEMSIZE[name] for name in dtypes), _MOST_LANES)


def is_wide(dtypes: Sequence[str]) -> bool:
    return "float64" in dtypes or "complex128" in dtypes


def callable_form(function: UserFunction) -> Any:
    return function.linked(device)


def launcher(kernel: Kernel, where: Device, function: UserFunction, seen: Sequence[str]) -> Launch:
    with function.compiling(seen):
        return kernel.launcher(where)


def _host_locate(addresses: Any, index: int, words: Any) -> tuple[int, ...]:
    rank = len(words) // (len(addresses) + 1)
    at = np.unravel_index(index, words[:rank])
    return tuple((addresses + np.dot(at, np.reshape(words[rank:], (rank, -1)))).tolist())


locate = intrinsic(_host_locate)(_EMIT.locate())


def _require_aligned(address: int, index: int, name: str, width: int) -> None:
    if (address // ITEMSIZE[name] + index) % width:
        raise ValueError("misaligned vector access")


@functools.cache
def reader(
    stored: tuple[str, ...], seen: tuple[str, ...], steps: tuple[int | None, ...], width: int
) -> Any:
    def simulated(addresses: Any, index: int, given: Any) -> Any:
        columns = []
        for at, (name, kind, step) in enumerate(zip(stored, seen, steps, strict=True)):
            _require_aligned(addresses[at], index, name, width if step == 1 else 1)
            places = [(index + n) * (given[at] if step is None else step) for n in range(width)]
            columns.append([host_load(kind, addresses[at], x, DTYPE_CODE[name]) for x in places])
        return tuple(zip(*columns, strict=True))

    return intrinsic(simulated)(_EMIT.reader(stored, seen, steps, width))


@functools.cache
def writer(stored: str, width: int) -> Any:
    def simulated(address: int, index: int, values: Any) -> None:
        _require_aligned(address, index, stored, width)
        for lane, value in enumerate(np.atleast_1d(values)):
            host_store(address, index + lane, DTYPE_CODE[stored], value)

    return intrinsic(simulated)(_EMIT.writer(stored, width))


def converter(function: UserFunction, inputs: Sequence[str], output: str) -> Any:
    emitted = _EMIT.converter(function, inputs, output)
    return intrinsic(lambda value: np.asarray(value).astype(output)[()])(emitted)


@functools.cache
def unpacker(dtype: str) -> Any:
    emitted = _EMIT.unpacker(dtype)
    return intrinsic(lambda words: np.frombuffer(struct.pack("2q", *words), dtype)[0])(emitted)


def row_access(rows: Sequence[nest.Row]) -> tuple[Any, Any]:
    """The intrinsics that open a gufunc's arguments, and close them after its call."""

    def places(addresses: Any, geometry: Any) -> Any:
        """For each row, its shape and the address of each element."""
        words = iter(geometry)
        for row, address in zip(rows, addresses, strict=True):
            shape, strides = ([next(words) for _ in row.shape] for _ in range(2))
            next(words)
            found = [address + sum(np.multiply(at, strides).tolist()) for at in np.ndindex(*shape)]
            for first in found[:: row.width] if row.width else ():
                _require_aligned(first, 0, row.stored, row.width)
            yield row, shape or [1], found

    def opened(addresses: Any, geometry: Any, scratch: int) -> Any:
        arguments = []
        for row, shape, found in places(addresses, geometry):
            values = [host_load(row.seen, x, 0, DTYPE_CODE[row.stored]) for x in found]
            arguments.append(values[0] if row.scalar else np.array(values, row.seen).reshape(shape))
        return tuple(arguments)

    def closed(addresses: Any, geometry: Any, arguments: Any) -> None:
        for (row, shape, found), array in zip(places(addresses, geometry), arguments, strict=True):
            for at in range(math.prod(shape) if row.output else 0):
                host_store(found[at], 0, DTYPE_CODE[row.stored], array.flat[at])

    return intrinsic(opened)(_EMIT.row_opener(rows)), intrinsic(closed)(_EMIT.row_closer(rows))
