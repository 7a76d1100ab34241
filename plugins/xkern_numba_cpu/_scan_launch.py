"""Binds a tiled pass to its compiled code and runs it."""

from __future__ import annotations

import functools
import struct
from collections.abc import Callable, Sequence

import numba
import numpy as np

from xkern.plugin import ITEMSIZE
from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._jit import kernel
from xkern_numba_cpu._pool import Task, data_address, invoke, run
from xkern_numba_cpu._scan_pass import CONSTANTS_ADDRESS, Pass, constant
from xkern_numba_cpu._scan_steps import Kind, stepper
from xkern_numba_cpu._scan_sweep import STACK_BYTES, sweeper
from xkern_numba_cpu._scan_tiling import tile

# So little work needs neither workers nor a pause for Ctrl-C, and the pool would add to its time.
_BRIEF_VALUES = 2**16


@kernel
def _run_in_turn(function: int, tasks: int, record: bytes) -> None:
    for index in range(tasks):
        invoke(function, data_address(record), index, 0)


@functools.cache
def _in_turn() -> Callable[[int, int, bytes], None]:
    return _run_in_turn.compile((numba.int64, numba.int64, numba.typeof(b"")))


def launcher(work: Task, tasks: int, threads: int, values: int) -> Callable[[bytes], object]:
    """What runs the tasks on a record. Between them, they pass through that many `values`."""
    if min(threads, tasks) == 1 and values <= _BRIEF_VALUES:
        return functools.partial(_in_turn(), work.address, tasks)
    return lambda record: run(work, record, tasks, threads)


class Sweep:
    """A pass that is ready to run, on as many `addresses` as its call has."""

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
        self._launch = launcher(sweeper(working), tiling.tasks, threads, work.values)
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
        # Only the addresses that are in use are packed anew in each call.
        head = struct.Struct(f"{addresses - call.SCRATCH}q")
        self._head, self._tail = head.pack, pack(*[0] * call.MOST_ADDRESSES)[head.size :]

    def __call__(self, addresses: Sequence[int], scratch: int, records: int) -> None:
        self._launch(self._head(scratch, records, CONSTANTS_ADDRESS, *addresses) + self._tail)
