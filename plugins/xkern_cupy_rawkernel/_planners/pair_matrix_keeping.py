"""`pair_matrix_keeping`: the fastest way to a matrix writes s, and `pair_join` turns it into K."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

from xkern.plugin import Decline, FrozenMap, Layout, Plan, Spec
from xkern_cupy_rawkernel import _gradient_choice, _pair_join, _pair_matrix
from xkern_cupy_rawkernel._pair_plan import PLAIN_DOTS
from xkern_cupy_rawkernel._pair_specs import SIGMA, scores_params
from xkern_cupy_rawkernel._runtime import gpu_for


def plan(spec: Spec) -> Plan | Decline:
    gpu, (result, scores) = gpu_for(spec.device), spec.results
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    if g > 1 and scores.strides[0] != n * m:
        return Decline("its problems' s are not adjacent")
    if not _gradient_choice.repays_keeping_scores(spec, gpu):
        return Decline("working out s again takes less time than keeping it")

    def matrix(layout: Layout, **params: Any) -> Spec:
        return dataclasses.replace(
            spec,
            primitive="pair_matrix",
            results=(layout,),
            result_axes=spec.result_axes[:1],
            params=FrozenMap(spec.params, **params),
        )

    first = _pair_matrix.plan(matrix(scores, **scores_params(spec)))
    if isinstance(first, Decline):
        return first
    join = _pair_join.bind(matrix(result, symmetric=False), gpu, _pair_join.Cut(1, d), g)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        *operands, out, kept = addresses
        first.run((*operands, kept), scratch, stream)
        join(stream, *operands[:SIGMA], *PLAIN_DOTS, 0, 0, 0, 0, 0, out, 0, kept, 1, 0, 0, 0)

    return Plan(run, first.scratch_bytes, f"{first.description}, and then the profile")
