"""`map`: each thread makes as many neighbouring results as one aligned access can store.

It is bound by memory for all but long functions. An operand that is dense and aligned in the same
way is read in one access too, and any other by an access for each element.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Plan, Spec, UserFunction, nest
from xkern_numba_cuda import _user_code as user
from xkern_numba_cuda._kernel import Kernel, grid, kernel_factory
from xkern_numba_cuda._numba import cuda
from xkern_numba_cuda._user_code import THREADS, locate

_STRIP = 16


@kernel_factory
def elementwise(
    function: UserFunction,
    stored: tuple[str, ...],
    seen: tuple[str, ...],
    steps: tuple[int | None, ...],
    width: int,
    rank: int,
) -> Kernel:
    """`stored` and `seen` end with the result's type. `nest` steps by `width` elements."""
    apply, last, kind = user.callable_form(function), len(stored) - 1, np.dtype(seen[-1]).type
    convert = user.converter(function, seen[:-1], seen[-1])
    read, read_one = (user.reader(stored[:-1], seen[:-1], steps, n) for n in (width, 1))
    write, write_one = (user.writer(stored[-1], n) for n in (width, 1))
    has_tail = width > 1 and rank == 1

    def body(first: Any, loops: Any, given: Any, units: int, tail: int) -> None:
        results = cuda.local.array(width, kind)
        unit = thread = cuda.blockIdx.x * THREADS + cuda.threadIdx.x
        while unit < units:
            addresses = locate(first, unit, loops)
            calls = read(addresses, 0, given)
            for lane in range(width):
                results[lane] = convert(apply(*calls[lane]))
            write(addresses[last], 0, results)
            unit += cuda.gridDim.x * THREADS
        if has_tail and thread < tail:
            at = units * width + thread
            write_one(first[last], at, convert(apply(*read_one(first, at, given)[0])))

    count = len(stored)
    parameters = f"{count}q {rank * (count + 1)}q {count}q q q"
    return Kernel(body, parameters, threads=THREADS, float64=user.is_wide(seen))


def plan(spec: Spec) -> Plan:
    return nest.in_strips(nest.loops(spec, "parallel"), _STRIP, lambda part: _plan(spec, part))


def _plan(spec: Spec, part: list[nest.Loop]) -> Plan:
    function, arrays = spec.params["function"], nest.arrays_of(spec)
    *outer, inner = part
    stored = tuple(x.dtype for x in arrays)
    steps = [x // ITEMSIZE[name] for x, name in zip(inner.strides, stored, strict=True)]

    def dense(at: int, width: int) -> bool:
        aligned = nest.alignment(arrays[at], at, outer) % (width * ITEMSIZE[stored[at]]) == 0
        return steps[at] == 1 and aligned

    width = user.widest(stored)
    while width > 1 and (not dense(-1, width) or (outer and inner.length % width)):
        width //= 2
    constant = tuple(
        1 if width == 1 or dense(at, width) else None if step else 0
        for at, step in enumerate(steps[:-1])
    )
    whole, tail = divmod(inner.length, width)
    loops = [*outer, nest.Loop(whole, tuple(x * width for x in inner.strides))]
    seen = (*spec.params["inputs"], *spec.params["outputs"])
    kernel = elementwise(function, stored, seen, constant, width, len(loops))
    launch = user.launcher(kernel, spec.device, function, seen[:-1])
    units = nest.positions(loops)
    blocks, values = grid(max(units, 1), THREADS), (*nest.flattened(loops), *steps, units, tail)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        launch(stream, blocks, *addresses, *values)

    return Plan(run, 0, f"{function} on {width} elements in each thread")


def kernels() -> Iterator[Kernel]:
    add = UserFunction(lambda x, y: x + y, {})
    yield elementwise(add, ("float32", "bfloat16", "float16"), ("float32",) * 3, (1, None), 4, 1)
    yield elementwise(add, ("bool", "float64", "complex128"), ("complex128",) * 3, (1, 1), 1, 2)
