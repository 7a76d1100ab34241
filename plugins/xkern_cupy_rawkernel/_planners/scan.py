"""Plans `scan`, `rrnn` and their backward passes, which are instantiations of one kernel."""

from __future__ import annotations

import functools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from xkern.plugin import ITEMSIZE, Decline, Plan, ScanArray, ScanProblem, Spec
from xkern_cupy_rawkernel._runtime import CTYPE, DTYPE_CODE, Kernel, gpu_for

MAX_ORDER = 8
_THREADS = 256
_RINGS = {"real": "Real", "log": "Log", "max-plus": "MaxPlus", "max-times": "MaxTimes"}
_STREAMS = ("gate", "x", "states", "cotangent", "d_gate", "d_x")
_ARRAYS = (*_STREAMS, "initial", "epsilon", "start", "end", "total")


class _Tuning(NamedTuple):
    run: int
    """The steps that a thread holds at once: enough loads in flight, within the registers."""
    blocks: int
    """On each multiprocessor."""
    whole_blocks: bool = False


def _tune(problem: ScanProblem, working: str) -> _Tuning:
    run = 32 // ITEMSIZE[working]
    levels = (problem.order - 1).bit_length()
    if problem.order > 4:
        return _Tuning(1, 1)
    if problem.backward:
        return _Tuning(run >> levels, 2)
    if problem.packed or (not problem.along_time and problem.steps >= 16 * run):
        return _Tuning(2 * run >> levels, 2)
    if working == "float64" or problem.semiring == "log":
        return _Tuning(run, 3)
    return _Tuning(run, 4, whole_blocks=problem.written.dtype == working)


def _kernel(problem: ScanProblem, working: str, segmented: bool) -> Kernel:
    run, blocks, _ = _tune(problem, working)
    streams = _STREAMS if problem.backward else _STREAMS[:3]
    arguments = [_RINGS[problem.semiring], CTYPE[working], problem.order, run, int(problem.packed)]
    arguments += [CTYPE[problem.arrays.get(name, problem.written).dtype] for name in streams]
    kind = f"{'Backward' if problem.backward else 'Forward'}<{', '.join(map(str, arguments))}>"
    return Kernel("scan.cu", f"scan<{kind}, {int(segmented)}, {blocks}>")


def _fields(array: ScanArray | None) -> tuple[int, ...]:
    if array is None:
        return (0,) * 8
    return 1, DTYPE_CODE[array.dtype], array.offset, *array.batch, array.step, array.level


def plan(spec: Spec) -> Plan | Decline:
    problem = ScanProblem.of(spec)
    if problem.order > MAX_ORDER:
        return Decline(f"its registers hold {MAX_ORDER} levels, and the order is {problem.order}")
    gpu, arrays = gpu_for(spec.device), problem.arrays
    steps, blocks, whole_blocks = _tune(problem, spec.working)
    blocks *= gpu.multiprocessors
    tiling = problem.tiling(_THREADS, steps, blocks, spec.max_memory, whole_blocks)
    kernel = _kernel(problem, spec.working, tiling.segments > 1)
    sizes = (
        *(problem.channels, *problem.batch[1:], problem.steps),
        *(tiling.lanes.bit_length() - 1, tiling.slots.bit_length() - 1),
        *(tiling.segments, tiling.segment_steps, tiling.slack),
    )
    fields = tuple(_fields(arrays.get(name)) for name in _ARRAYS)
    bind = functools.partial(
        gpu.bind, kernel, block=_THREADS, pointers=len(_ARRAYS) + 1, record=True
    )
    launches = [
        bind(grid=grid, constants=[(sizes, phase, fields)])
        for phase, grid in tiling.phases(problem.order)
    ]
    pick = operator.itemgetter(*(arrays.get(name, problem.written).position for name in _ARRAYS))

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for launch in launches:
            launch(stream, *pick(addresses), scratch)

    return Plan(run, tiling.scratch_bytes, tiling.describe(steps))


def _example(semiring: str, order: int, backward: bool, dtype: str, segmented: bool) -> Kernel:
    arrays = dict.fromkeys(_STREAMS, ScanArray(0, dtype, 0, (0, 0, 0), 1, 0))
    problem = ScanProblem(semiring, order, backward, order > 1, 1, (1, 1, 1), arrays)
    return _kernel(problem, "float64" if dtype == "float64" else "float32", segmented)


KERNELS = [
    _example("real", 1, False, "bfloat16", segmented=True),
    _example("log", 2, True, "float32", segmented=False),
    _example("max-plus", 1, True, "float64", segmented=False),
]
