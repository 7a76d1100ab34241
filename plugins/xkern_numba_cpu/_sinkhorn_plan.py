"""Plans both Sinkhorn primitives: how much of the kernels to keep, and how threads share work."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, Plan, Spec
from xkern_numba_cpu._access import CODES
from xkern_numba_cpu._pool import run
from xkern_numba_cpu._sinkhorn_solver import tasks
from xkern_numba_cpu._sinkhorn_state import (
    COST,
    OMEGA,
    SLOTS,
    STRIP_BYTES,
    Call,
    spare_bytes,
    workspace,
)

_DEFAULT_BUDGET = 512 << 20
_ROW_BYTES = STRIP_BYTES + 4
# Sizes in entries of one cost.
_WORTH_SHARING = 1 << 17
_TOO_LONG_FOR_A_TASK = 1 << 20
_ENTRIES_PER_TASK = 1 << 15
_PRODUCTS_WIN = ((32, 1 << 19), (8, 1 << 21))
"""The least batches and sizes at which a shared cost is better left to `exp_dot`."""


def _in_slots(items: Sequence[Any], stepping: bool, absent: Any) -> list[Any]:
    """One item for each slot, from those of the operands and results."""
    return [*items, absent, absent] if stepping else [*items[:OMEGA], absent, *items[OMEGA:]]


def plan(spec: Spec) -> Plan | Decline:
    """Plan `sinkhorn_steps` or `sinkhorn_solve`."""
    batch, n, m = (spec.sizes[axis] for axis in "gnm")
    cost, itemsize, lengths = spec.operands[COST], ITEMSIZE[spec.working], (n, m)
    assert cost is not None
    if spec.progress:
        return Decline("it cannot show progress")
    if max(n, m) >= 2**31:
        return Decline("it lists points in 32 bits")
    if cost.strides[0] == 0 and any(batch >= x and n * m >= y for x, y in _PRODUCTS_WIN):
        return Decline("matrix products over the batch read so large a cost less often")

    width, spare = STRIP_BYTES // itemsize, spare_bytes(lengths)
    strips = [-(-length // width) for length in lengths]
    wanted = [strips[0] * m, strips[1] * n]
    bare, full = (workspace(lengths, rows, itemsize).size for rows in ([0, 0], wanted))
    budget = max(_DEFAULT_BUDGET, bare + spare) if spec.max_memory is None else spec.max_memory
    if bare + spare > budget:
        return Decline(f"it needs {bare + spare} bytes", min_memory=bare + spare)

    shared = n * m >= (_WORTH_SHARING if batch < spec.threads else _TOO_LONG_FOR_A_TASK)
    if shared or full + spare > budget:
        per_task = -(-_ENTRIES_PER_TASK // (width * min(n, m)))
        count = -(-max(strips) // per_task)
        threads = min(spec.threads, count, max(1, (budget - bare) // (2 * spare)))
        room = max(0, budget - bare - threads * spare - 2 * STRIP_BYTES) // _ROW_BYTES
        rows = wanted if full + threads * spare <= budget else [min(x, room // 2) for x in wanted]
        shared, workspaces = True, 1
    else:
        per_task = max(1, min(_ENTRIES_PER_TASK // (n * m + 256), batch // (4 * spec.threads)))
        count, rows = -(-batch // per_task), wanted
        threads = workspaces = min(spec.threads, count, budget // (full + spare))

    layout, stepping = workspace(lengths, rows, itemsize), "steps" in spec.params
    arrays = _in_slots([*spec.operands, *spec.results], stepping, None)
    constants = {
        "batch_strides": [
            x.strides[0] * ITEMSIZE[x.dtype] if x and x.strides else 0 for x in arrays
        ],
        "strides": [x.strides[-1] if x and x.strides else 0 for x in arrays],
        "cost_strides": cost.strides[1:],
        "lengths": lengths,
        "code": CODES[cost.dtype],
        "steps": spec.params.get("steps", -1),
        **{name: spec.params.get(name, 0) for name in ("max_iter", "floor", "tol", "slack")},
        "rows": rows,
        "offsets": layout.offsets,
        "workspace_bytes": layout.size,
        "spares_at": workspaces * layout.size,
        "spare_bytes": spare,
    }
    pack, work = Call.bind(**constants), tasks(getattr(np, spec.working))
    assert len(arrays) == SLOTS

    def run_apart(addresses: Sequence[int], scratch: int, stream: int) -> None:
        record = pack(*_in_slots(addresses, stepping, 0), scratch, 0, batch, per_task)
        run(work.run, record, count, threads)

    def run_shared(addresses: Sequence[int], scratch: int, stream: int) -> None:
        known = (*_in_slots(addresses, stepping, 0), scratch)
        resume, sums = pack(*known, -1, batch, 0), pack(*known, 0, batch, per_task)
        for problem in range(batch):
            record = pack(*known, problem, batch, 0)
            while run(work.run, record, 1, 1):
                run(work.sum, sums, count, threads)
                record = resume

    description = (
        f"{'each problem shared by' if shared else 'whole problems on'} {threads} "
        f"thread{'s' * (threads > 1)}, keeping {sum(rows) / sum(wanted):.0%} of the kernels"
    )
    scratch_bytes = workspaces * layout.size + threads * spare
    return Plan(run_shared if shared else run_apart, scratch_bytes, description)
