"""A matrix or product in two steps, of which the first leaves s in a result for `_sheets`."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern.plugin import ITEMSIZE, Decline, FrozenMap, Layout, Plan, Spec
from xkern_numba_cpu import _pair_choice, _pair_wide
from xkern_numba_cpu._access import CODES, write_row
from xkern_numba_cpu._jobs import Job
from xkern_numba_cpu._pair_call import GAMMA, C, V
from xkern_numba_cpu._pair_given import given, plain_dots, raw_params
from xkern_numba_cpu._pair_items import threads_for
from xkern_numba_cpu._pair_profiles import evaluate
from xkern_numba_cpu._queue import submit
from xkern_numba_cpu._rounding import ceil_div, round_up
from xkern_numba_cpu._simd import (
    bundles,
    load,
    load_like,
    minimum,
    pointer,
    prefetch_bundle,
    stack,
    store,
    vectors,
)
from xkern_numba_cpu._tasks import Parameters, Task, task
from xkern_numba_cpu._trace import span, traced

_LEAST_FEATURES, _LEAST_WORK = 64, 1 << 21
# The C library maps an array of so many bytes afresh for each call, and each page then faults.
_FRESH_BYTES = 32 << 20
_FEW_POINTS, _FEW_PAIRS, _MANY_PAIRS = 16, 96 * 96, 1 << 21
_PIECE, _TASK = 512, 16 << 10
"""The elements that are converted at once, and those of a task."""
_COST = 4
"""Of an element, in operations on a vector."""

_Call = Parameters(
    scores=int, result=int, pairs=int, tasks=int, steps=(int, 2), code=int, degree=int
)


def plan(spec: Spec) -> Plan | Decline:
    """Plan `pair_matrix_keeping` or `pair_matmul_keeping`."""
    if not _pays(spec):
        return Decline("working out s again takes less time than keeping it")
    if spec.sizes["g"] > 1 and not any(z and z.strides[0] for z in spec.operands[:C]):
        return Decline("its problems share s")
    result, scores = spec.results
    rest = dataclasses.replace(spec, operands=(*spec.operands, scores), results=(result,))
    slopes = dataclasses.replace(spec, primitive="pair_gradient")
    raw = dataclasses.replace(
        spec,
        primitive="pair_matrix",
        operands=spec.operands[:V],
        results=(scores,),
        params=FrozenMap(raw_params(slopes), symmetric=spec.params.get("symmetric", False)),
    )
    first = _pair_choice.plan(raw)
    second = product(rest) if spec.primitive == "pair_matmul_keeping" else _matrix(rest)
    if isinstance(first, Decline):
        return first
    if isinstance(second, Decline):
        return second

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        *operands, out, kept = addresses
        first.run((*operands[:V], kept), scratch, stream)
        second.run((*operands, kept, out), scratch, stream)

    scratch_bytes = max(first.scratch_bytes, second.scratch_bytes)
    return Plan(launch, scratch_bytes, f"{first.description}, and then the profile")


def _pays(spec: Spec) -> bool:
    """The numbers are a compromise between timings on 2 cores and on 16."""
    g, n, m, d = (spec.sizes[axis] for axis in "gijk")
    least = _LEAST_FEATURES * (1 if spec.primitive == "pair_matrix_keeping" else 2)
    fresh = g * n * m * ITEMSIZE[spec.working] >= _FRESH_BYTES
    if fresh or n * m < _FEW_PAIRS or min(n, m) < _FEW_POINTS:
        least *= 4
    elif g * n * m > _MANY_PAIRS:
        least *= 2
    return d >= least and g * n * m * d >= _LEAST_WORK


def product(spec: Spec) -> Plan | Decline:
    """Plan `pair_matmul_given`. Its s has had gamma and beta already."""
    if wide := _by_values(spec):
        return wide
    (*operands, scores), size = spec.operands, ITEMSIZE[spec.working]
    dot, numbers = spec.params["form"] == "dot", plain_dots(spec.working)
    if dot:
        operands[GAMMA:C] = [Layout((spec.sizes["g"],), (0,), spec.working, size)] * 2
    plain = dataclasses.replace(spec, primitive="pair_matmul", operands=tuple(operands))
    found = scores and given(plain, scores, spec.max_memory)
    if not found:
        return Decline("it does not fit the budget")

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        *own, kept, result = addresses
        if dot:
            own[GAMMA:C] = numbers
        found.run((*own, result), kept, scratch, stream)

    return Plan(launch, found.scratch_bytes, "a product from kept s")


def _by_values(spec: Spec) -> Plan | None:
    """A product with very many vectors, which first writes K to scratch."""
    scores = spec.operands[-1]
    assert scores
    (g, n, m), size = scores.shape, ITEMSIZE[spec.working]
    used = round_up(g * n * m * size, 256)
    if used >= _FRESH_BYTES or min(n, m) < _FEW_POINTS or any(spec.operands[C:V]):
        return None
    values = scores._replace(strides=(n * m, *scores.strides[1:]), alignment=16)
    # The profile takes the pairs in the order in which they lie.
    lying = [
        z._replace(shape=(g, m, n), strides=(z.strides[0], z.strides[2], 1))
        if z.strides[1] == 1
        else z
        for z in (scores, values)
    ]
    first = _matrix(dataclasses.replace(spec, operands=(lying[0],), results=(lying[1],)))
    if isinstance(first, Decline) or not (second := _pair_wide.plan(spec, values)):
        return None

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        *_, v, kept, result = addresses
        first.run((kept, scratch), 0, stream)
        second.run((scratch, v, result), scratch + used, stream)

    return Plan(
        launch, used + second.scratch_bytes, f"K from kept s, and then {second.description}"
    )


def _matrix(spec: Spec) -> Plan | Decline:
    """K, from s in the last operand."""
    (result,), scores = spec.results, spec.operands[-1]
    assert scores
    g, n, m = scores.shape
    if any(z.strides[1:] != (m * (n > 1), int(m > 1)) for z in (scores, result)):
        return Decline("a problem's pairs are not contiguous")
    tasks, threads = ceil_div(n * m, _TASK), threads_for(spec, g * n * m * _COST)
    pack = _Call.bind(
        pairs=n * m,
        tasks=tasks,
        steps=[z.strides[0] for z in (scores, result)],
        code=CODES[result.dtype],
        degree=spec.params["degree"],
    )
    work = _applying(spec.params["profile"], getattr(np, spec.working))

    def launch(addresses: Sequence[int], scratch: int, stream: int) -> None:
        submit(stream, Job(work, g * tasks, pack(*addresses[-2:]), threads))

    return Plan(launch)


@functools.cache
def _applying(name: str, dtype: Any) -> Task:
    """The task that writes φ of a stretch of one problem's pairs."""

    @traced
    def trace(p: Any, index: Any, like: Any) -> None:
        g, first, piece = index // p.tasks, index % p.tasks * _TASK, stack(_PIECE, like)
        for start in span(first, minimum(first + _TASK, p.pairs), _PIECE):
            scores = pointer(p.scores, like) + g * p.steps[0] + start
            count = minimum(p.pairs - start, _PIECE)
            for at, rest in vectors(count, piece):
                store(piece, at, load(scores, at, rest))
            for at, wide in bundles(count, piece):
                prefetch_bundle(scores, at + _PIECE, wide)
                store(piece, at, evaluate(p, name, False, load_like(wide, piece, at), None))
            write_row(p.result, p.code, g * p.steps[1] + start, 1, count, piece)

    @task(_Call)
    def pair_values(p: Any, index: int, thread: int) -> None:
        trace(p, index, dtype)

    return pair_values
