"""Plans the barycenter's primitive on an array or a grid."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, Plan, Spec
from xkern_numba_cpu._sinkhorn.operator import Matrix, lay_out
from xkern_numba_cpu._sinkhorn.plan import (
    DEFAULT_BUDGET,
    entries_of,
    matrix_of,
    shared_out,
    strides_of,
)
from xkern_numba_cpu._sinkhorn.projections import HISTOGRAMS, PSI, Call, Projections, state_bytes
from xkern_numba_cpu._sinkhorn.turns import tasks


def plan(spec: Spec, axes: Sequence[Matrix] = ()) -> Plan | Decline:
    """Plan `sinkhorn_barycenter`. With `axes`, both costs are their sum on a grid."""
    if spec.progress:
        return Decline("it cannot show progress")
    params, rows, itemsize = spec.params, spec.sizes["h"], ITEMSIZE[spec.working]
    lengths, arrays = (spec.sizes["n"], spec.sizes["m"]), [*spec.operands, *spec.results]
    matrices = axes or [matrix_of(x, at) for at, x in enumerate(spec.operands[:HISTOGRAMS]) if x]
    layout = lay_out(matrices, itemsize, bool(axes), logarithms=True)
    sizes = layout.size + state_bytes(lengths, rows, itemsize), layout.spare_bytes
    budget = DEFAULT_BUDGET if spec.max_memory is None else spec.max_memory
    sharing = shared_out(spec, 1, entries_of(matrices, bool(axes)), rows, sizes, budget)
    if (least := sharing.scratch_bytes) > budget:
        return Decline(f"it needs {least} bytes", min_memory=least)
    solve = sharing.runner(
        tasks(Projections, Call, getattr(np, spec.working)),
        Call,
        **strides_of(arrays),
        row_strides=[x.strides[1] for x in (arrays[HISTOGRAMS], arrays[PSI]) if x],
        lengths=lengths,
        rows=rows,
        steps=-1 if params["steps"] is None else params["steps"],
        **{name: params[name] for name in ("debias", "max_iter", "floor", "tol", "most_rounding")},
        operator=layout.table,
        operator_bytes=layout.size,
    )

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        solve(addresses, scratch)

    return Plan(run, sharing.scratch_bytes, f"projections, {sharing}")
