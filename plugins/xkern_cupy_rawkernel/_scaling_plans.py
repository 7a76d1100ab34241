"""Plans that share every part of a half-step among the whole device."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _attempt, _projections
from xkern_cupy_rawkernel._crews import goal
from xkern_cupy_rawkernel._runtime import Gpu, gpu_for
from xkern_cupy_rawkernel._scaling_clouds import CloudSums, cloud_sums
from xkern_cupy_rawkernel._scaling_sums import ArraySums, GridSums, Sums, has_products
from xkern_cupy_rawkernel._scalings import (
    AVERAGE,
    COLUMN_ERROR,
    NO_NOTE,
    STAY,
    Call,
    Scalings,
    Update,
)
from xkern_cupy_rawkernel._sinkhorn_problem import POINTERS, Transport

_AVERAGES = 6
"""The steps that guess a symmetric problem's potentials."""
# For one multiprocessor: the cycles of an update's launch, and those of a point.
_UPDATE = 7000
_POINT = 4


def attempt(spec: Spec, rival: float) -> Plan | None:
    """A first attempt at a solve or a barycenter, if it is allowed and promises to be faster.

    `rival` is the cycles of a half-step in the plan that anneals.
    """
    barycenter = spec.primitive.endswith("barycenter")
    if not _attempt.is_allowed(spec):
        return None
    if barycenter and (spec.params["debias"] or spec.params["steps"] is not None):
        return None
    gpu = gpu_for(spec.device)
    if (sums := _sums(gpu, spec)) is None:
        return None
    # Annealing takes nearly twice the iterations, but its plan never waits.
    if _cycles(sums) > 1.5 * rival:
        return None
    plan = barycenter_plan(sums) if barycenter else solve_plan(sums)
    return None if isinstance(plan, Decline) else plan


def _cycles(sums: Sums) -> float:
    """Those of a half-step."""
    points = sums.groups * sums.images * sum(sums.sizes) / 2
    return sums.cycles + _UPDATE + points * _POINT / sums.gpu.multiprocessors


def _sums(gpu: Gpu, spec: Spec) -> Sums | None:
    if spec.primitive.startswith("point_cloud"):
        return cloud_sums(gpu, spec)
    kind = GridSums if spec.primitive.startswith("grid") else ArraySums
    return kind(gpu, spec) if has_products(gpu) else None


class _Sinkhorn:
    """The launches of `scalings_sinkhorn.cu`."""

    def __init__(self, state: Scalings) -> None:
        spec = state.spec
        self._first = spec.operand_axes.index(()) - 4
        operands = None, *spec.operands[self._first :]
        self.layouts = Transport(dataclasses.replace(spec, operands=operands)).struct(
            lambda side: (1, 1)
        )
        self.solving = spec.primitive.endswith("solve")
        omega = None if self.solving else spec.operands[-1]
        constants = self.layouts, state.struct
        self._weigh = state.bind("scalings_weigh", POINTERS + 1, *constants)
        self._start = state.bind("scalings_start", POINTERS + 1, *constants, state.sums.power)
        self._updates = [state.bind_update(s, omega.strides[0] if omega else 0) for s in (0, 1)]
        stopping = goal(spec) if self.solving else (0,) * 6
        self.deliver = state.bind("scalings_deliver", POINTERS + 4, *constants, stopping)

    def pointers(self, addresses: Sequence[int]) -> Sequence[int]:
        """`SINKHORN_OPERANDS`, and then a solve's last two results."""
        own = addresses[self._first :]
        return (0, *own[:7], 0, *own[7:]) if self.solving else (0, *own, 0, 0)

    def start(self, call: Call, pointers: Sequence[int]) -> Sequence[Update]:
        """Fills the state and takes side 0's sums. It gives each side's update."""
        stream, scratch, (eps, *rhos, omega) = call.at.stream, call.scratch, pointers[5:9]
        self._weigh(stream, *pointers[:POINTERS], scratch)
        self._start(stream, *pointers[:POINTERS], scratch)
        call.product(0)
        pairs = zip(self._updates, rhos, strict=True)
        return [functools.partial(move, stream, eps, rho, omega, scratch) for move, rho in pairs]


def solve_plan(sums: Sums) -> Plan | Decline:
    spec, state = sums.spec, Scalings(sums, attempt=True)
    if refusal := state.bind_products():
        return refusal
    sinkhorn, survey = _Sinkhorn(state), sums.bind_survey(_attempt.mildest(spec))
    symmetric = bool(spec.params.get("symmetric")) and sums.sizes[0] == sums.sizes[1]
    warm, shift = symmetric or spec.operands[-4] is not None, None
    first = 1 if warm else _attempt.first_run(_cycles(sums))
    if any(spec.operands[-2:]):
        shift = state.bind("scalings_shift", POINTERS + 1, sinkhorn.layouts, state.struct)

    def solve(addresses: Sequence[int], scratch: int, stream: int) -> None:
        call, pointers = state.begin(addresses, scratch, stream), sinkhorn.pointers(addresses)
        survey(call.at, call.survey)
        rows, columns = sinkhorn.start(call, pointers)
        for _ in range(_AVERAGES * symmetric):
            rows(AVERAGE, 0, NO_NOTE)
            call.product(0)
        measured = False

        def run(steps: _attempt.Steps, noted: int) -> tuple[float, float]:
            nonlocal measured
            if shift and measured:
                shift(stream, *pointers[:POINTERS], scratch)
                call.product(0)
            call.iterate(rows, columns, steps, noted)
            measured = True
            return call.errors(steps[-1][1] == 1)

        sinkhorn.deliver(stream, *pointers, scratch, _attempt.settle(spec, run, first))

    return Plan(solve, state.scratch_bytes, f"a first attempt, with {sums.description}")


def barycenter_plan(sums: Sums) -> Plan | Decline:
    spec, state = sums.spec, Scalings(sums, attempt=True)
    if refusal := state.bind_products():
        return refusal
    survey, inputs = sums.bind_survey(_attempt.mildest(spec)), len(spec.operands)
    layouts, stopping = _projections.constants(spec)
    start = state.bind("barycenter_start", 3, layouts, state.struct, sums.power)
    grid = sums.groups * state.sides[1].chunks
    project = state.bind("barycenter_update", 3, layouts, state.struct, grid=grid)
    update, first = state.bind_update(0), _attempt.first_run(_cycles(sums))
    deliver = state.bind("barycenter_deliver", 8, layouts, stopping, state.struct)

    def solve(addresses: Sequence[int], scratch: int, stream: int) -> None:
        call = state.begin(addresses, scratch, stream)
        histograms, weights, eps = addresses[inputs - 3 : inputs]
        survey(call.at, call.survey)
        start(stream, histograms, eps, scratch)
        call.product(0)
        rows = functools.partial(update, stream, eps, 0, 0, scratch)

        def columns(move: int, gain: int, note: int) -> None:
            project(stream, weights, scratch, gain)

        def run(steps: _attempt.Steps, noted: int) -> tuple[float, float]:
            call.iterate(rows, columns, steps, noted)
            return call.errors(steps[-1][1] == 1)

        deliver(stream, *addresses[inputs:], scratch, _attempt.settle(spec, run, first))

    return Plan(solve, state.scratch_bytes, f"a first attempt, with {sums.description}")


def steps_plan(sums: CloudSums) -> Plan | Decline:
    """`point_cloud_steps`, which waits for nothing."""
    state, steps = Scalings(sums, attempt=False), sums.spec.params["steps"]
    if refusal := state.bind_products():
        return refusal
    sinkhorn = _Sinkhorn(state)

    def run(addresses: Sequence[int], scratch: int, stream: int) -> None:
        call, pointers = state.begin(addresses, scratch, stream), sinkhorn.pointers(addresses)
        rows, columns = sinkhorn.start(call, pointers)
        call.iterate(rows, columns, [(1.0, 1.0)] * steps)
        if steps == 0:
            call.product(1)
            columns(STAY, 0, COLUMN_ERROR)
        sinkhorn.deliver(stream, *pointers, scratch, 0)

    return Plan(run, state.scratch_bytes, sums.description)
