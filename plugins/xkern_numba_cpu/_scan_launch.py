"""Binds a tiled pass to its compiled code and runs it."""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence

import numpy as np

from xkern.plugin import ITEMSIZE
from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._brief import Brief
from xkern_numba_cpu._jobs import Job
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._scan_pass import CONSTANTS_ADDRESS, Pass, constant
from xkern_numba_cpu._scan_steps import Kind, stepper
from xkern_numba_cpu._scan_sweep import STACK_BYTES, sweeper
from xkern_numba_cpu._scan_tiling import tile
from xkern_numba_cpu._tasks import Task

# On one thread, so little work needs no pause for Ctrl-C, and the pool would add to its time.
_BRIEF_VALUES = 2**20
# Work of a few microseconds is over before another thread could wake to take the GIL.
_GIL_VALUES = 2**12


def launcher(
    work: Task, record: bytes, addresses: int, tasks: int, threads: int, values: int
) -> Callable[[Sequence[int], int, int], object]:
    """The `Plan.run` of the tasks, which between them pass through that many `values`.

    Their record starts with the addresses of `_scan_call`: three, and then the call's own.
    """
    if min(threads, tasks) == 1 and values <= _BRIEF_VALUES:
        head = struct.pack("3q", 0, 0, CONSTANTS_ADDRESS)
        job = Job(work, tasks, head + record[len(head) :])
        return Brief.of([job], -call.SCRATCH, values <= _GIL_VALUES)
    # Only the addresses that are in use are packed anew in each call.
    layout = struct.Struct(f"{addresses - call.SCRATCH}q")
    pack, tail = layout.pack, record[layout.size :]

    def launch(addresses: Sequence[int], scratch: int, records: int) -> None:
        run(work, pack(scratch, records, CONSTANTS_ADDRESS, *addresses) + tail, tasks, threads)

    return launch


class Sweep:
    """A pass that is ready to `run(addresses, scratch, records)`, with that many `addresses`."""

    def __init__(
        self, work: Pass, working: str, threads: int, budget: int | None, addresses: int
    ) -> None:
        tiling, threads = tile(work, working, threads, budget)
        work, worker_bytes = tiling.work, tiling.worker_bytes(working)
        depth = tiling.buffered or work.steps
        if budget is None and worker_bytes <= STACK_BYTES:
            worker_bytes = 0
        self.scratch_bytes = threads * worker_bytes
        channels = f"{tiling.rows} × {tiling.group}" if tiling.rows > 1 else tiling.group
        self.description = f"{tiling.lanes} tiles of {depth} steps and {channels} channels"

        arrays = {name: work.arrays.get(name) or constant(0) for name in call.ARRAYS}
        fields = [
            (x.position, CODES[x.dtype], x.offset, x.step, x.level, work.levels(name), *x.batch)
            for name, x in arrays.items()
        ]
        flags = work.order > 1, work.backward, work.summarised >= 0
        pack = call.Sweep.bind(
            arrays=np.ravel(fields),
            batch=work.batch,
            steps=work.steps,
            order=work.order,
            backward=work.backward,
            packed=work.packed,
            summarised=work.summarised,
            by_lane=tiling.by_lane,
            any_strides=not tiling.in_rows,
            run=tiling.run,
            group=tiling.group,
            rows=tiling.rows,
            pitch=tiling.pitch(working),
            width=tiling.width(working),
            depth=depth,
            parts=np.cumsum([0, *tiling.parts(working)[:-1]]),
            worker_elements=worker_bytes // ITEMSIZE[working],
            stepper=stepper(Kind(work.semiring, working, *flags, tiling.lanes)).address,
        )
        record = pack(*[0] * call.MOST_ADDRESSES)
        self.run = launcher(sweeper(working), record, addresses, tiling.tasks, threads, work.values)
