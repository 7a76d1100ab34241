"""The sums of `solver` on a grid, by products of logarithms along each axis.

It serves large clouds too, whose planner takes the logarithms of the sums from `pair_matmul`.
"""

from __future__ import annotations

import math
from typing import Any

from xkern_numba_cpu._math import exp, format_of, log
from xkern_numba_cpu._simd import (
    convert,
    load,
    load_like,
    maximum,
    minimum,
    padded,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT
from xkern_numba_cpu._sinkhorn.operator import Operator
from xkern_numba_cpu._sinkhorn.schedule import LOOSEST
from xkern_numba_cpu._sinkhorn.solver import Annealing
from xkern_numba_cpu._sinkhorn.state import STRIP_BYTES, Layout, Side, result_of, workspace
from xkern_numba_cpu._sinkhorn.strips import strip_width
from xkern_numba_cpu._trace import Variable, span, when

_ARRAYS = 3
"""A side's panels hold that many arrays of all points: logarithms of sums, inputs, and room."""


def grid_workspace(lengths: tuple[int, int], itemsize: int) -> Layout:
    rows = _ARRAYS * (max(lengths) * itemsize // STRIP_BYTES + 2)
    return workspace(lengths, [rows, rows], itemsize)


def _arrays(side: Side) -> list[Any]:
    longest = padded(maximum(side.length, side.other.length), side.dtype)
    return [side.panels + at * longest for at in range(_ARRAYS)]


def _ask(operator: Operator, side: Side, is_second: Any) -> None:
    """The inputs are centred, since a constant in them would only add its rounding."""
    other, (sums, inputs, room) = side.other, _arrays(side)
    total = Variable(other.wide)
    for at in other.vectors():
        weight, reference = (load_like(other.wide, x, at) for x in (other.weight, other.reference))
        total.value += weight * reference
    centre = reduce_sum(total.value) / other.mass
    side.centre = centre = select(abs(centre) < math.inf, centre, 0)
    with when(other.live < other.length):
        for at in span(0, other.length, strip_width(side.dtype) // 2):
            store(inputs, at, splat(-math.inf, inputs))
    for at in other.vectors():
        reference, log_weight = (
            load_like(other.wide, x, at) for x in (other.reference, other.log_weight)
        )
        store(room, at, reference - centre + log_weight + log(load(other.scaling, at)))
    index = other.index
    for place in span(0, other.live):
        inputs[index[place]] = room[place]
    operator.ask_to_apply(is_second, (inputs, sums, room), 1, side.length, 0)


def _collect(side: Side) -> None:
    logs, index, sums, stale = side.panels, side.index, side.sums, side.stale != 0
    for place in span(0, side.live):
        sums[place] = logs[index[place]]
    for place in span(side.live, padded(side.live, sums)):
        sums[place] = sums[place - 1]
    for at in side.vectors():
        x = convert(load(sums, at), FLOAT) + side.centre
        peak = select(stale, x, load_like(side.wide, side.peak, at))
        store(side.peak, at, peak)
        store(sums, at, select(peak == -math.inf, 0, exp(convert(x - peak, sums))))


class GridAnnealing(Annealing):
    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        self.operator = Operator(workspace, p.operator, self.dtype)

    def begin(self, problem: Any, is_first: Any) -> None:
        super().begin(problem, is_first)
        self.operator.begin(self.p.addresses, problem, is_first, self.spare)
        self.solver.building = 0

    def advance(self) -> Any:
        return self.operator.resume(self._advance)

    def _advance(self) -> None:
        solver, operator = self.solver, self.operator
        with when(solver.building == 0):
            with when(self.is_open & ~self.is_new):
                _collect(Side(solver.pending, self.dtype))
            super().advance()
        with when(self.is_open):
            operator.ask_to_build(solver.eps)
            solver.building = operator.is_asked
            with when(solver.building == 0):
                _ask(operator, Side(solver.pending, self.dtype), solver.pending == solver.second_at)

    def work(self, part: Any, parts: Any) -> None:
        self.operator.work(part, parts, self.spare, logarithms=True)

    def cost_range(self) -> tuple[Any, Any]:
        return self.operator.bounds()

    def write_empty(self, side: Side) -> None:
        factor, indices = -side.tau * self.solver.eps, side.index + 2 * strip_width(self.dtype)
        for place in span(side.live, side.length):
            at = indices[place]
            result_of(side)[at * side.result_stride] = factor * (side.centre + side.panels[at])

    def noise(self) -> Any:
        """Sums are found as logarithms in the working type. A cloud's costs round too, so it
        moves on at 8 times the floor."""
        precision = format_of(self.dtype).eps
        floor = self.solver.largest_cost / self.solver.eps * precision
        noise = select(self.operator.is_cloud, 8 * minimum(floor, LOOSEST), floor / 4)
        return maximum(noise, 64 * precision)
