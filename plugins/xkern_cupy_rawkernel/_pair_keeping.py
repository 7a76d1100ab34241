"""Matrices and products in steps: the fastest way to a matrix writes s, and `pair_join` makes K.

A product takes K through a panel, and so is kept to float64, whose tensor cores read one quickly.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

from xkern.plugin import Decline, Layout, Plan, Spec
from xkern_cupy_rawkernel import (
    _gradient_choice,
    _pair_join,
    _pair_matrix,
    _pair_panels,
    _pair_sides,
    _weight_products,
)
from xkern_cupy_rawkernel._pair_plan import PLAIN_DOTS
from xkern_cupy_rawkernel._pair_problem import Window
from xkern_cupy_rawkernel._pair_specs import SIGMA, V, X, scores_params
from xkern_cupy_rawkernel._pair_totals import MOST_ALONG_Y
from xkern_cupy_rawkernel._runtime import gpu_for

_MOST_BYTES = 512 << 20


def plan(spec: Spec) -> Plan | Decline:
    """Plan `pair_matrix_keeping` or `pair_matmul_keeping`."""
    result, scores = spec.results
    if scores != _pair_sides.dense(spec, *scores.shape):
        return Decline("its problems share s, or theirs are not adjacent")
    if not _gradient_choice.repays_keeping_scores(spec, gpu_for(spec.device)):
        return Decline("working out s again takes less time than keeping it")
    if spec.primitive == "pair_matrix_keeping":
        profile = _profile(spec, result)
        second: Plan | Decline = Plan(lambda at, _, stream: profile(at, at[-2], at[-1], stream))
    else:
        second = product(spec, X, result)
    if isinstance(second, Decline):
        return second
    symmetric = spec.params.get("symmetric", False)
    first = _pair_matrix.plan(_matrix(spec, scores, symmetric=symmetric, **scores_params(spec)))
    if isinstance(first, Decline):
        return first

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        *operands, out, kept = addresses
        first.run((*operands[:V], kept), scratch, stream)
        second.run((*operands, kept, out), scratch, stream)

    scratch_bytes = max(first.scratch_bytes, second.scratch_bytes)
    return Plan(run, scratch_bytes, f"{first.description}, and then the profile")


def product(spec: Spec, side: int, result: Layout) -> Plan | Decline:
    """K V, or for the side Y, Kᵀ V. Its `run` takes the operands, a dense s and the result."""
    panel, vectors = Window(*(spec.sizes[axis] for axis in "gij")), spec.operands[V]
    doubles = spec.working == "float64" and result == _pair_sides.dense(spec, *result.shape)
    if not doubles or not vectors or panel.batches > MOST_ALONG_Y:
        return Decline("its result is not a dense array of float64, in a batch that fits a grid")
    profile = _profile(spec, _pair_panels.layout_of(spec, panel))
    start = _pair_panels.panel_bytes(spec, panel)
    multiply = _weight_products.bind(spec, gpu_for(spec.device), side, vectors, start)
    if (scratch_bytes := max(start, multiply.scratch_bytes)) > _MOST_BYTES:
        return Decline(f"its panel and sums need {scratch_bytes} bytes")

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        profile(addresses, addresses[-2], scratch, stream)
        multiply.run(scratch, addresses[V], addresses[-1], stream)

    return Plan(run, scratch_bytes, "a product from kept s")


def _matrix(spec: Spec, result: Layout, **params: Any) -> Spec:
    matrix = _pair_panels.matrix_spec(spec, spec.operands[:V], **params)
    return dataclasses.replace(matrix, results=(result,))


def _profile(spec: Spec, result: Layout) -> Callable[[Sequence[int], int, int, int], None]:
    """Takes the call's addresses, those of s and of K, and the stream. It reads no point."""
    whole, gpu = _pair_join.Cut(1, spec.sizes["k"]), gpu_for(spec.device)
    join = _pair_join.bind(_matrix(spec, result, symmetric=False), gpu, whole, spec.sizes["g"])

    def run(addresses: Sequence[int], scores: int, out: int, stream: int) -> None:
        join(stream, *addresses[:SIGMA], *PLAIN_DOTS, 0, 0, 0, 0, 0, out, 0, scores, 1, 0, 0, 0)

    return run
