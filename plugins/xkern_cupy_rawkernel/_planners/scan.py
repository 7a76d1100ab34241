"""Plans `scan`, `rrnn` and their backward passes, which are instantiations of one kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from xkern.plugin import Decline, Plan, ScanArray, ScanProblem, ScanTiling, Spec
from xkern_cupy_rawkernel import _scan_tiles as scan_tiles
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import CTYPE, DTYPE_CODE, Gpu, Kernel, gpu_for
from xkern_cupy_rawkernel._scan_tiles import STREAMS, THREADS, Tuning

MAX_ORDER = 8
_RINGS = {"real": "Real", "log": "Log", "max-plus": "MaxPlus", "max-times": "MaxTimes"}
_ARRAYS = (*STREAMS, "initial", "epsilon", "start", "end", "total")
_CLEAR = Kernel("scan_relay.cuh", "clear_boards<u64>")


def _pass(problem: ScanProblem, working: str, tuning: Tuning) -> str:
    streams = STREAMS if problem.backward else STREAMS[:3]
    arguments = [_RINGS[problem.semiring], CTYPE[working], problem.order, tuning.run]
    arguments += [int(problem.packed), tuning.walk]
    arguments += [CTYPE[problem.arrays.get(name, problem.written).dtype] for name in streams]
    return f"{'Backward' if problem.backward else 'Forward'}<{', '.join(map(str, arguments))}>"


def _kernel(problem: ScanProblem, working: str, tuning: Tuning, segmented: bool) -> Kernel:
    kind = _pass(problem, working, tuning)
    return Kernel("scan.cu", f"scan<{kind}, {int(segmented)}, {tuning.blocks}>")


def _relay_kernel(problem: ScanProblem, working: str, tuning: Tuning) -> Kernel:
    return Kernel("scan.cu", f"scan_relay<{_pass(problem, working, tuning)}, {tuning.blocks}>")


def _fields(array: ScanArray | None) -> tuple[int, ...]:
    if array is None:
        return (0,) * 8
    return 1, DTYPE_CODE[array.dtype], array.offset, *array.batch, array.step, array.level


def _constants(problem: ScanProblem, tiling: ScanTiling, phase: int) -> list[Any]:
    """`Problem`."""
    sizes = (
        *(problem.channels, *problem.batch[1:], problem.steps),
        *(tiling.lanes.bit_length() - 1, tiling.slots.bit_length() - 1),
        *(tiling.segments, tiling.segment_steps, tiling.slack, phase),
    )
    return [(sizes, tuple(_fields(problem.arrays.get(name)) for name in _ARRAYS))]


def _picker(problem: ScanProblem) -> Callable[[Sequence[int]], Sequence[int]]:
    """Turns the primitive's addresses into the kernel's."""
    return operator.itemgetter(*(problem.arrays.get(x, problem.written).position for x in _ARRAYS))


def _plan_phases(
    gpu: Gpu, problem: ScanProblem, working: str, tuning: Tuning, tiling: ScanTiling
) -> Plan:
    launches = [
        gpu.bind(
            _kernel(problem, working, tuning, tiling.segments > 1),
            grid=grid,
            block=THREADS,
            pointers=len(_ARRAYS) + 1,
            constants=_constants(problem, tiling, phase),
            record=True,
        )
        for phase, grid in tiling.phases(problem.order)
    ]
    pick = _picker(problem)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        for launch in launches:
            launch(stream, *pick(addresses), scratch)

    return Plan(run, tiling.scratch_bytes, tiling.describe(tuning.run))


def _plan_relay(
    gpu: Gpu, problem: ScanProblem, working: str, tuning: Tuning, tiling: ScanTiling
) -> Plan:
    words = tiling.scratch_bytes // 8
    clear = gpu.bind(
        _CLEAR, grid=ceil_div(words, THREADS), block=THREADS, pointers=1, constants=(words,)
    )
    launch = gpu.bind_together(
        _relay_kernel(problem, working, tuning),
        grid=tiling.groups * tiling.segments,
        block=THREADS,
        pointers=len(_ARRAYS) + 1,
        constants=_constants(problem, tiling, problem.order),
    )
    pick = _picker(problem)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        clear(stream, scratch)
        launch(stream, *pick(addresses), scratch)

    tiles = tiling._replace(segments=1).describe(tuning.run)
    return Plan(run, tiling.scratch_bytes, f"{tiles}, taken in turns by {tiling.segments} blocks")


def plan(spec: Spec) -> Plan | Decline:
    problem, working = ScanProblem.of(spec), spec.working
    if problem.order > MAX_ORDER:
        return Decline(f"its registers hold {MAX_ORDER} levels, and the order is {problem.order}")
    gpu, tuning = gpu_for(spec.device), scan_tiles.long_runs(problem, working)
    blocks = tuning.blocks * gpu.multiprocessors
    # Asking how many blocks are resident compiles the kernel.
    if gpu.cooperative and scan_tiles.relay(problem, tuning, blocks):
        resident = gpu.resident_blocks(_relay_kernel(problem, working, tuning), THREADS)
        relay = scan_tiles.relay(problem, tuning, min(blocks, resident))
        if relay and (spec.max_memory is None or relay.scratch_bytes <= spec.max_memory):
            return _plan_relay(gpu, problem, working, tuning, relay)
    tuning, tiling = scan_tiles.choose(problem, spec, gpu.multiprocessors)
    return _plan_phases(gpu, problem, working, tuning, tiling)


def _example(semiring: str, order: int, backward: bool, dtype: str) -> tuple[ScanProblem, str]:
    arrays = dict.fromkeys(STREAMS, ScanArray(0, dtype, 0, (0, 0, 0), 1, 0))
    problem = ScanProblem(semiring, order, backward, order > 1, 1, (1, 1, 1), arrays)
    return problem, "float64" if dtype == "float64" else "float32"


KERNELS = [
    _relay_kernel(*_example("real", 1, False, "bfloat16"), Tuning(16, 2, "kCrossed")),
    _kernel(*_example("log", 2, True, "float32"), Tuning(4, 2), segmented=True),
    _kernel(*_example("max-plus", 1, True, "float64"), Tuning(2, 3, "kFalling"), segmented=False),
    _CLEAR,
]
