"""Finds barycenters on an array cost whole: by a first attempt, or in one launch."""

from __future__ import annotations

from typing import Any

from xkern.plugin import Decline, Plan, Spec
from xkern_cupy_rawkernel import _projections
from xkern_cupy_rawkernel._crews import Crews
from xkern_cupy_rawkernel._patches import THREADS, Operand
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import CTYPE, Kernel, gpu_for
from xkern_cupy_rawkernel._scaling_plans import attempt
from xkern_cupy_rawkernel._scalings import scalings_kernel
from xkern_cupy_rawkernel._sinkhorn_problem import padded, teams_for

# An estimate of the cycles that a multiprocessor takes for one term of a sum, with its load.
_TERM = {"float32": 0.25, "float64": 0.7}
# With fewer terms to a half-step, a crew's barriers take longer than it saves.
_WORTH_SHARING = 1 << 15
_TERMS_TO_A_BLOCK = 1 << 12


def kernel(working: str) -> Kernel:
    return Kernel("sinkhorn_barycenter.cu", f"sinkhorn_barycenter<{CTYPE[working]}>")


KERNELS = [
    kernel("float32"),
    *(scalings_kernel(f"barycenter_{name}", "float32") for name in ("start", "update", "deliver")),
]


def plan(spec: Spec) -> Plan | Decline:
    return attempt(spec, cycles(spec)) or annealing_plan(spec)


def _terms(spec: Spec) -> int:
    count, n, m = (spec.sizes[axis] for axis in "hnm")
    return int(count * n + spec.params["debias"] * m) * padded(m)


def _crews(spec: Spec) -> Crews:
    terms = _terms(spec)
    useful = 1 if terms < _WORTH_SHARING else ceil_div(terms, _TERMS_TO_A_BLOCK)
    return Crews(gpu_for(spec.device), spec, useful)


def cycles(spec: Spec) -> float:
    """Those of a half-step in `annealing_plan`."""
    crews, (count, n, m) = _crews(spec), (spec.sizes[axis] for axis in "hnm")
    others = _projections.other_cycles(crews, padded(max(n, m)))
    # A long, thin cost has too few sums in one direction to keep every block busy.
    busy = min(crews.size, count * min(n, m))
    return crews.cycles(ceil_div(_terms(spec), busy), _TERM[spec.working], others)


def annealing_plan(spec: Spec) -> Plan | Decline:
    crews, (count, n, m) = _crews(spec), (spec.sizes[axis] for axis in "hnm")
    if refusal := crews.refusal(cycles(spec)):
        return refusal
    pitch = padded(max(n, m))

    def matrix(cost: Operand, rows: int, depth: int, images: int) -> tuple[Any, ...]:
        """`MatrixLayout`."""
        teams = teams_for(cost, rows, depth, crews.size * THREADS // images)
        return rows, depth, cost.struct(), teams

    cost, own = (Operand(x) for x in spec.operands[:2])
    matrices = (
        matrix(cost, n, m, count),
        matrix(cost.transposed(), m, n, count),
        matrix(own, m, m, 1),
    )
    constants = *_projections.constants(spec), matrices
    return crews.plan(
        kernel(spec.working), "projections", _projections.state_bytes(spec, pitch), constants
    )
