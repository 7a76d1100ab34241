"""Binds a tiled pass to its compiled code and runs it."""

from __future__ import annotations

import operator
from collections.abc import Sequence

import numpy as np

from xkern.plugin import ITEMSIZE
from xkern_numba_cpu import _scan_call as call
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._scan_pass import CONSTANTS_ADDRESS, Pass, constant
from xkern_numba_cpu._scan_steps import Kind, stepper
from xkern_numba_cpu._scan_sweep import sweeper
from xkern_numba_cpu._scan_tiling import tile


class Sweep:
    """A pass that is ready to run."""

    def __init__(self, work: Pass, working: str, threads: int, budget: int | None) -> None:
        tiling, self._threads = tile(work, working, threads, budget)
        work, self._tasks, worker_bytes = tiling.work, tiling.tasks, tiling.worker_bytes(working)
        depth = tiling.buffered or work.steps
        self.scratch_bytes = self._threads * worker_bytes
        self.description = f"{tiling.lanes} tiles of {depth} steps and {tiling.group} channels"

        arrays = {name: work.arrays.get(name) or constant(0) for name in call.ARRAYS}
        fields = [
            (CODES[x.dtype], x.offset, x.step, x.level, work.levels(name), *x.batch)
            for name, x in arrays.items()
        ]
        flags = work.order > 1, work.backward, work.summarised >= 0
        self._pick = operator.itemgetter(*(x.position for x in arrays.values()))
        self._task = sweeper(working)
        self._pack = call.Sweep.bind(
            arrays=np.ravel(fields),
            batch=work.batch,
            steps=work.steps,
            order=work.order,
            backward=work.backward,
            packed=work.packed,
            summarised=work.summarised,
            by_lane=tiling.by_lane,
            any_strides=tiling.lanes != "row",
            run=tiling.run,
            group=tiling.group,
            width=tiling.width(working),
            depth=depth,
            buffered=tiling.buffered or 1,
            worker_elements=worker_bytes // ITEMSIZE[working],
            stepper=stepper(Kind(work.semiring, working, *flags, tiling.lanes)).address,
        )

    def __call__(self, addresses: Sequence[int], scratch: int, records: int) -> None:
        record = self._pack(*self._pick((*addresses, CONSTANTS_ADDRESS, records)), scratch)
        run(self._task, record, self._tasks, self._threads)
