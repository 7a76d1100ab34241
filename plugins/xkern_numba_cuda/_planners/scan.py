"""Plans `scan`, `rrnn` and their backward passes, which are specialisations of one kernel."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from xkern.plugin import Decline, Plan, ScanProblem, Spec
from xkern_numba_cuda._kernel import Kernel, multiprocessors
from xkern_numba_cuda._memory import DTYPE_CODE
from xkern_numba_cuda._scan_kernel import MAX_ORDER, scan
from xkern_numba_cuda._scan_passes import Arrays
from xkern_numba_cuda._scan_streams import run_length

THREADS = 256
_FIELDS = 8


def plan(spec: Spec) -> Plan | Decline:
    problem = ScanProblem.of(spec)
    order, arrays = problem.order, dict(problem.arrays)
    if order > MAX_ORDER:
        return Decline(f"a thread holds {MAX_ORDER} levels, and the order is {order}")
    for gate, packed in (("gate", "x"), ("d_gate", "d_x")):
        if problem.packed and (both := arrays.get(packed)):
            arrays[gate] = both._replace(offset=both.offset + order * both.level)
    storage, steps = arrays["states"].dtype, run_length(spec.working)
    kernel = scan(problem.semiring, spec.working, storage, problem.backward, order > 1, THREADS)
    blocks = multiprocessors(spec.device) * kernel.min_blocks
    tiling = problem.tiling(THREADS, steps, blocks, spec.max_memory)

    template = [0] * (_FIELDS * len(Arrays._fields))
    places = []
    for at, name in enumerate(Arrays._fields):
        if x := arrays.get(name):
            fields = DTYPE_CODE[x.dtype], x.offset, *x.batch, x.step, x.level
            template[_FIELDS * at + 1 : _FIELDS * (at + 1)] = fields
            places.append((_FIELDS * at, x.position))
    template += [problem.channels, *problem.batch[1:], problem.steps, order]
    template += [tiling.lanes.bit_length() - 1, tiling.slots.bit_length() - 1]
    template += [tiling.segments, tiling.segment_steps, tiling.slack]
    launch, phases = kernel.launcher(spec.device), tiling.phases(order)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        values = template.copy()
        for place, position in places:
            values[place] = addresses[position]
        for phase, grid in phases:
            launch(stream, grid, *values, scratch, phase)

    return Plan(run, tiling.scratch_bytes, tiling.describe(steps))


def kernels() -> Iterator[Kernel]:
    yield scan("real", "float32", "float32", False, False, THREADS)
    yield scan("log", "float64", "float64", True, True, THREADS)
