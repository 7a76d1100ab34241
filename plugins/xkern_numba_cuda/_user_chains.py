"""Folds in which one thread takes its elements in order: left folds, and `accumulate`.

A chain is bound by the latency of memory, so a thread loads several elements before it uses one.
A reorderable `accumulate` of few, long sequences is cut into segments. A first launch folds each
segment, and in a second each thread folds the totals before its segment and runs on from there.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Plan, Spec, UserFunction, nest
from xkern_numba_cuda import _user_code as user
from xkern_numba_cuda._kernel import Kernel, grid, kernel_factory, multiprocessors
from xkern_numba_cuda._numba import cuda, device
from xkern_numba_cuda._user_code import locate

_THREADS = 64
_AHEAD = 8
_THREADS_PER_MULTIPROCESSOR = 512
_LEAST_SEGMENT = 64

_RESULT, _TOTALS, _EVERY_STEP = range(3)


@kernel_factory
def chain(function: UserFunction, source: str, dtype: str, target: str, rank: int) -> Kernel:
    apply, convert = user.callable_form(function), user.converter(function, (dtype,) * 2, dtype)
    read, read_one = (user.reader((source,), (dtype,), (None,), n) for n in (_AHEAD, 1))
    get, get_one = (user.reader((dtype,), (dtype,), (None,), n) for n in (_AHEAD, 1))
    put, write, unpack = user.writer(dtype, 1), user.writer(target, 1), user.unpacker(dtype)
    size = ITEMSIZE[dtype]

    def runner(many: Any, one: Any) -> Any:
        @device
        def run_on(value: Any, at: Any, steps: Any, k: int, stop: int, keep: bool) -> Any:
            while k + _AHEAD <= stop:
                elements = many(at, k, steps)
                for n in range(_AHEAD):
                    value = convert(apply(value, elements[n][0]))
                    if keep:
                        write(at[1], (k + n) * steps[1], value)
                k += _AHEAD
            while k < stop:
                value = convert(apply(value, one(at, k, steps)[0][0]))
                if keep:
                    write(at[1], k * steps[1], value)
                k += 1
            return value

        return run_on

    over_elements, over_totals = runner(read, read_one), runner(get, get_one)

    def body(
        first: Any, scratch: int, mode: int, kept: Any, steps: Any, sizes: Any, start: Any
    ) -> None:
        outputs, length, segments, segment_length, started = sizes
        unit = cuda.blockIdx.x * _THREADS + cuda.threadIdx.x
        while unit < outputs * segments:
            segment, output = divmod(unit, outputs)
            at, k = locate(first, output, kept), segment * segment_length
            stop = min(k + segment_length, length)
            if mode == _EVERY_STEP and segment > 0:
                value = get_one((scratch,), output, (1,))[0][0]
                totals = scratch + output * size, scratch
                value = over_totals(value, totals, (outputs, outputs), 1, segment, False)
            elif started:
                value = unpack(start)
            else:
                value = read_one(at, k, steps)[0][0]
                if mode == _EVERY_STEP:
                    write(at[1], 0, value)
                k += 1
            value = over_elements(value, at, steps, k, stop, mode == _EVERY_STEP)
            if mode == _TOTALS:
                put(scratch, unit, value)
            elif mode == _RESULT:
                write(at[1], 0, value)
            unit += cuda.gridDim.x * _THREADS

    parameters = f"2q q q {3 * rank}q 2q 5q 2q"
    return Kernel(body, parameters, threads=_THREADS, float64=user.is_wide([dtype]))


def plan_chains(spec: Spec, running: bool) -> Plan:
    function, dtype, initial = (spec.params[name] for name in ("function", "dtype", "initial"))
    source, target = (x.dtype for x in nest.arrays_of(spec))
    kept = nest.loops(spec, "parallel", by=0)
    ((length, strides),) = nest.loops(spec, "carried" if running else "reduced")
    outputs, segments = nest.positions(kept), 1
    if running and spec.params["reorderable"]:
        wanted = _THREADS_PER_MULTIPROCESSOR * multiprocessors(spec.device) // outputs
        segments = min(wanted, 2 * math.isqrt(length), length // _LEAST_SEGMENT)
        if spec.max_memory is not None:
            segments = min(segments, spec.max_memory // (outputs * ITEMSIZE[dtype]))
    segment_length = -(-length // max(segments, 1))
    segments = -(-length // segment_length)
    modes = [_TOTALS] * (segments > 1) + [_EVERY_STEP if running else _RESULT]

    kernel = chain(function, source, dtype, target, len(kept))
    launch = user.launcher(kernel, spec.device, function, (dtype, dtype))
    steps = strides[0] // ITEMSIZE[source], strides[1] // ITEMSIZE[target]
    sizes = outputs, length, segments, segment_length, initial is not None
    values = (*nest.flattened(kept), *steps, *sizes, *nest.words(initial))
    blocks = grid(outputs * segments, _THREADS)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for mode in modes:
            launch(stream, blocks, *addresses, scratch, mode, *values)

    if segments == 1:
        return Plan(run, 0, f"{function} from the left, in 1 launch")
    scratch_bytes = outputs * segments * ITEMSIZE[dtype]
    return Plan(run, scratch_bytes, f"{function} over {segments} segments, in 2 launches")
