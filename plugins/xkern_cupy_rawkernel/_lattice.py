"""Plans transport on a `Grid` cost, which the kernels call a lattice, in one launch."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

from xkern.plugin import ITEMSIZE, Decline, Plan, Spec
from xkern_cupy_rawkernel import _projections
from xkern_cupy_rawkernel._crews import Crews, goal
from xkern_cupy_rawkernel._patches import THREADS
from xkern_cupy_rawkernel._rounding import ceil_div
from xkern_cupy_rawkernel._runtime import CTYPE, Gpu, Kernel, gpu_for
from xkern_cupy_rawkernel._sinkhorn_problem import Transport, padded

_MOST_AXES = 4  # `kMostAxes`.
_TILE = 4096
"""The most points in a tile. Up to this length an axis has exact costs in float32."""

# The cycles that a multiprocessor takes for one term of a sum.
_TERM = {"float32": 0.09, "float64": 0.6}
# With fewer terms to a half-step, a crew's barriers take longer than it saves.
_WORTH_SHARING = 1 << 17
# For each half-step, the cycles that a thread spends outside the sums on one of its points.
_SINKHORN_POINT = 450


def lattice_kernel(name: str, working: str) -> Kernel:
    return Kernel(f"lattice_{name}.cu", f"lattice_{name}<{CTYPE[working]}>")


def axes_of(spec: Spec) -> list[tuple[int, float]]:
    """The length and the spacing of each axis that has more than one point, or of one at least."""
    return [axis for axis in spec.params["settings"] if axis[0] > 1] or [(1, 1.0)]


@dataclasses.dataclass(frozen=True)
class _Lattice:
    """A batch of problems, each of which applies the kernel to some `images` at a time."""

    gpu: Gpu
    spec: Spec
    images: int

    @property
    def lengths(self) -> list[int]:
        return [length for length, _ in axes_of(self.spec)]

    @property
    def points(self) -> int:
        return self.images * self.spec.sizes["m"]

    @property
    def crews(self) -> Crews:
        shares = self.points * sum(self.lengths) >= _WORTH_SHARING
        useful = ceil_div(self.points, max(min(self.lengths), THREADS)) if shares else 1
        return Crews(self.gpu, self.spec, useful)

    def lines(self, length: int) -> int:
        """How many make a tile."""
        return min(ceil_div(self.points // length, self.crews.size), _TILE // padded(length))

    def cycles(self) -> float:
        """Those of a half-step; infinite if the kernels cannot take the grid."""
        crews, lengths, size = self.crews, self.lengths, self.spec.sizes["m"]
        if len(lengths) > _MOST_AXES or max(lengths) > _TILE:
            return math.inf
        terms = sum(ceil_div(self.points // n, crews.size) * n * padded(n) for n in lengths)
        others = ceil_div(size, THREADS) * _SINKHORN_POINT
        if "h" in self.spec.sizes:
            others = _projections.other_cycles(crews, size)
        return crews.cycles(terms, _TERM[self.spec.working], others)

    def refusal(self) -> Decline | None:
        if (cycles := self.cycles()) == math.inf:
            return Decline("the grid's axes are too many or too long")
        return self.crews.refusal(cycles)

    def struct(self) -> tuple[Any, ...]:
        """`Lattice`."""
        axes = [
            (length, math.prod(self.lengths[at + 1 :]), self.lines(length), spacing * spacing)
            for at, (length, spacing) in enumerate(axes_of(self.spec))
        ]
        greatest = sum((length - 1) ** 2 * step for length, *_, step in axes)
        unused = [(0, 0, 0, 0.0)] * (_MOST_AXES - len(axes))
        return len(axes), self.spec.sizes["m"], greatest, *axes, *unused

    def plan(
        self,
        name: str,
        state_bytes: int,
        constants: Sequence[Any],
        arrange: Callable[[Sequence[int]], Sequence[int]] = tuple,
    ) -> Plan | Decline:
        kernel, itemsize = lattice_kernel(name, self.spec.working), ITEMSIZE[self.spec.working]
        shared = max(self.lines(n) * (padded(n) * itemsize + 16) for n in self.lengths)
        constants = *constants, self.struct()
        return self.crews.plan(
            kernel, "one axis at a time", state_bytes, constants, shared, arrange
        )


def _lattice(spec: Spec) -> _Lattice:
    images = spec.sizes["h"] + spec.params["debias"] if "h" in spec.sizes else 1
    return _Lattice(gpu_for(spec.device), spec, images)


def cycles(spec: Spec) -> float:
    """Those of a half-step in these plans."""
    return _lattice(spec).cycles()


def plan_sinkhorn(spec: Spec) -> Plan | Decline:
    """Plan `grid_steps` or `grid_solve`."""
    lattice = _lattice(spec)
    if refusal := lattice.refusal():
        return refusal
    p = Transport(dataclasses.replace(spec, operands=(None, *spec.operands)))
    solving = spec.primitive == "grid_solve"

    # The kernel has the operands of both primitives on an array cost.
    def arrange(at: Sequence[int]) -> Sequence[int]:
        return (0, *at[:7], 0, *at[7:]) if solving else (0, *at, 0, 0)

    stopping = (0, goal(spec)) if solving else (spec.params["steps"], (0,) * 6)
    layouts = p.struct(lambda _: (1, 1))
    return lattice.plan("sinkhorn", p.state_bytes * 3 // 2, (layouts, *stopping), arrange)


def plan_barycenter(spec: Spec) -> Plan | Decline:
    """Plan `grid_barycenter`."""
    size, lattice = spec.sizes["m"], _lattice(spec)
    if refusal := lattice.refusal():
        return refusal
    return lattice.plan(
        "barycenter", _projections.state_bytes(spec, size), _projections.constants(spec)
    )
