"""Barycenters by Bregman projections on logarithms, as docs/transport-primitives.md has them.

The kernels lack the least cost. That changes φ, which is not returned, and c by a constant.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, ClassVar

from numba.core import types

from xkern_numba_cpu._access import CODES, read_row, write_row
from xkern_numba_cpu._math import exp, exp2, format_of, log
from xkern_numba_cpu._rounding import round_up
from xkern_numba_cpu._simd import (
    VECTOR_BYTES,
    address_of,
    convert,
    first_lanes,
    fma,
    lanes,
    load,
    maximum,
    minimum,
    padded,
    pointer,
    reduce_max,
    reduce_sum,
    select,
    splat,
    store,
)
from xkern_numba_cpu._sinkhorn.headers import FLOAT, INT, Header
from xkern_numba_cpu._sinkhorn.operator import TABLE_WORDS, Operator
from xkern_numba_cpu._sinkhorn.schedule import BLOCK_LENGTH, LOOSEST, PATIENCE, adapted, first_stage
from xkern_numba_cpu._sinkhorn.turns import Machine, parameters
from xkern_numba_cpu._trace import Variable, cast, span, when

COST, OWN_COST, HISTOGRAMS, WEIGHTS, EPS, BARYCENTER, PSI, C, ERROR, CONVERGED, COUNT = range(11)

Call = parameters(
    COUNT + 1,
    row_strides=(int, 2),
    lengths=(int, 2),
    rows=int,
    debias=int,
    steps=int,
    max_iter=int,
    floor=int,
    tol=float,
    most_rounding=float,
    operator=(int, TABLE_WORDS),
    operator_bytes=int,
)
"""`row_strides` are those of the histograms and of ψ, and `steps` is −1 for a solve."""

_HEADER_BYTES = 128
_STALLED = 12
# Each histogram has these arrays. So has row −1, whose `y` is c and whose `x` is the mean of the
# columns. Otherwise `x` is the logarithm of `K exp(ψ)`.
_ARRAYS = ("histogram", "logs", "y", "change", "earlier", "input", "x", "sums", "columns", "room")
_NEW, _BUILT, _ROWS, _COLUMNS, _BLURRED, _CHECKED_ROWS, _CHECKED_BLUR = range(7)


def state_bytes(lengths: tuple[int, int], rows: int, itemsize: int) -> int:
    """What a workspace needs after its operator. Packing reads a little beyond the last array."""
    pitch = round_up(max(lengths) * itemsize, VECTOR_BYTES)
    return round_up(_HEADER_BYTES + (rows + 1) * len(_ARRAYS) * pitch + 4 * VECTOR_BYTES, 128)


class _State(Header):
    numbers: ClassVar = {
        **dict.fromkeys(("problem", "phase", "count", "due", "blocks", "stalled"), INT),
        **dict.fromkeys(("final_eps", "eps", "stage", "omega", "error", "best", "ceiling"), FLOAT),
    }


def _finite(x: Any) -> Any:
    return select(abs(x) == math.inf, 0, x)


def _change(new: Any, old: Any) -> Any:
    """Limited to where the iteration is nearly linear."""
    return select(abs(new - old) < math.inf, minimum(maximum(new - old, -1), 1), 0)


class Projections(Machine):
    """Beyond their lengths, histograms are 0 and logarithms of sums are −inf."""

    def __init__(self, p: Any, workspace: Any, spare: Any) -> None:
        super().__init__(p, workspace, spare)
        self.operator = Operator(workspace, p.operator, self.dtype)
        self.state = _State(workspace + p.operator_bytes, self.dtype)
        self.pitch = padded(maximum(p.lengths[0], p.lengths[1]), spare)
        self.zero, self.wide = splat(0, spare), convert(splat(0, spare), FLOAT)
        self.solving, self.debias = p.steps < 0, p.debias != 0

    def arrays(self, row: Any, *names: str) -> list[Any]:
        start = pointer(self.state.address + _HEADER_BYTES, self.dtype)
        start += self.pitch * len(_ARRAYS) * (row + 1)
        return [start + self.pitch * _ARRAYS.index(name) for name in names]

    def rows(self, first: Any = 0) -> Iterator[Any]:
        return span(first, self.p.rows)

    def vectors(self, side: int) -> Iterator[Any]:
        return span(0, self.p.lengths[side], lanes(self.dtype))

    def weight(self, row: Any) -> Any:
        return self.operand(WEIGHTS, self.state.problem)[row * self.p.strides[WEIGHTS]]

    def begin(self, problem: Any, is_first: Any) -> None:
        self.operator.begin(self.p.addresses, problem, is_first, self.spare)
        self.state.problem, self.state.phase = problem, _NEW

    def advance(self) -> Any:
        return self.operator.resume(self._advance)

    def work(self, part: Any, parts: Any) -> None:
        self.operator.work(part, parts, self.spare, logarithms=True)

    def _ask(self, phase: int, side: int, source: str, target: str) -> None:
        """Side 2 is the barycenter's own kernel, on row −1."""
        arrays = self.arrays(-(side == 2), source, target, "room")
        rows = cast(1, INT) if side == 2 else self.p.rows
        self.operator.ask_to_apply(side, arrays, rows, self.pitch * len(_ARRAYS), rows == 1)
        self.state.phase = phase

    def _advance(self) -> None:
        state, phase = self.state, self.state.phase
        going, failed = Variable(phase == _BUILT), Variable(cast(False, types.boolean))
        over = Variable(failed.value)
        with when(phase == _NEW):
            going.value = self._load()
            over.value = failed.value = ~going.value
        with when(phase == _ROWS):
            for row in self.rows():
                logs, x, inputs = self.arrays(row, "logs", "x", "input")
                for k in self.vectors(0):
                    sums = load(x, k)
                    store(inputs, k, select(sums == -math.inf, sums, load(logs, k) - sums))
            self._ask(_COLUMNS, 1, "input", "columns")
        with when((phase == _COLUMNS) & self.debias):
            self._ask(_BLURRED, 2, "input", "sums")
        with when((phase == _BLURRED) | ((phase == _COLUMNS) & ~self.debias)):
            self._project()
            going.value = state.count < state.due
            with when(~going.value):
                self._add_c("y", "y")
                self._ask(_CHECKED_ROWS, 0, "input", "sums")
        with when((phase == _CHECKED_ROWS) & self.debias):
            self._ask(_CHECKED_BLUR, 2, "y", "sums")
        with when((phase == _CHECKED_BLUR) | ((phase == _CHECKED_ROWS) & ~self.debias)):
            over.value, failed.value = self._judge()
            going.value = ~over.value
        with when(over.value):
            self._write(failed.value)
        with when(going.value):
            self.operator.ask_to_build(state.eps)
            state.phase = _BUILT
            with when(~self.operator.is_asked):
                self._look_ahead()
                self._ask(_ROWS, 0, "input", "x")

    def _load(self) -> Any:
        """Returns whether eps and the cost are valid."""
        p, state, code = self.p, self.state, cast(CODES[self.dtype.name], INT)
        start = {"y": 0, "change": 0, "earlier": math.nan}
        start |= dict.fromkeys(("x", "sums", "columns"), -math.inf)
        for row in self.rows(-1):
            arrays = self.arrays(row, *start)
            for k in span(0, self.pitch, lanes(self.dtype)):
                for array, value in zip(arrays, start.values(), strict=True):
                    store(array, k, splat(value, self.zero))
        for row in self.rows():
            histogram, logs = self.arrays(row, "histogram", "logs")
            source, n = address_of(self.operand(HISTOGRAMS, state.problem)), p.lengths[0]
            read_row(source, code, row * p.row_strides[0], p.strides[HISTOGRAMS], n, histogram)
            for k in self.vectors(0):
                h = select(first_lanes(n - k, self.zero), load(histogram, k), 0)
                store(histogram, k, h)
                store(logs, k, log(h))
        least, greatest = self.operator.bounds()
        state.final_eps = self.operand(EPS, state.problem)[0]
        top = first_stage(greatest - least, state.final_eps, self.dtype)
        state.stage = select(self.solving & (p.max_iter > 2 * BLOCK_LENGTH), top, 0)
        state.eps, state.omega = state.final_eps * exp2(2 * state.stage), 1.5
        state.count, state.blocks, state.error = 0, 0, math.inf
        state.best, state.stalled, state.ceiling = math.inf, 0, 1.99
        state.due = select(self.solving, minimum(p.max_iter, BLOCK_LENGTH), p.steps)
        return (state.final_eps > 0) & (state.eps < math.inf) & (least == least)

    def _average(self, name: str) -> None:
        """Set the mean to that of those arrays, by the histograms' weights."""
        (mean,) = self.arrays(-1, "x")
        for k in self.vectors(1):
            store(mean, k, self.zero)
        for row in self.rows():
            (x,), weight = self.arrays(row, name), self.weight(row)
            with when(weight != 0):
                for k in self.vectors(1):
                    store(mean, k, fma(load(x, k), weight, load(mean, k)))

    def _add_c(self, name: str, own: str) -> None:
        """Set the inputs to those arrays plus that of row −1."""
        (c,) = self.arrays(-1, own)
        for row in self.rows():
            y, inputs = self.arrays(row, name, "input")
            for k in self.vectors(1):
                store(inputs, k, load(y, k) + load(c, k))

    def _look_ahead(self) -> None:
        """Set the inputs to ψ, and that of row −1 to c, both moved on by the momentum."""
        momentum = select(self.solving, self.state.omega - 1, 0)
        for row in self.rows(-1):
            y, change, inputs = self.arrays(row, "y", "change", "input")
            for k in self.vectors(1):
                store(inputs, k, fma(load(change, k), momentum, load(y, k)))
        self._average("input")
        mean, c = self.arrays(-1, "x", "input")
        for k in self.vectors(1):
            store(mean, k, load(c, k) - _finite(load(mean, k)))
        self._add_c("input", "x")

    def _project(self) -> None:
        self._average("columns")
        mean, c, c_change, ahead, blurred = self.arrays(-1, "x", "y", "change", "input", "sums")
        for row in self.rows():
            y, change, columns = self.arrays(row, "y", "change", "columns")
            for k in self.vectors(1):
                new = load(mean, k) - _finite(load(columns, k))
                store(change, k, _change(new, load(y, k)))
                store(y, k, new)
        with when(self.debias):
            # A point that momentum or a larger eps has emptied must stay able to come back.
            least = log(format_of(c).eps / cast(self.p.lengths[1], FLOAT))
            for k in self.vectors(1):
                wanted, found = load(mean, k), load(blurred, k)
                new = maximum(found + least, load(ahead, k) + (wanted - found) / 2)
                new = select(wanted == -math.inf, wanted, new)
                store(c_change, k, _change(new, load(c, k)))
                store(c, k, new)
        self.state.count += 1

    def _measure(self) -> tuple[Any, Any, Any]:
        """The error, the largest finite |y|, and whether some mass has nowhere to go."""
        p, state, precision = self.p, self.state, format_of(self.dtype).eps
        mean, c, blurred, barycenter = self.arrays(-1, "x", "y", "sums", "histogram")
        for k in self.vectors(1):
            store(barycenter, k, exp(load(mean, k) + load(c, k)))
        worst, largest = Variable(cast(0, FLOAT)), Variable(self.zero)
        stranded, offset = Variable(worst.value > 0), self.operator.bounds()[0] / state.eps
        for row in self.rows():
            histogram, logs, x, sums = self.arrays(row, "histogram", "logs", "x", "sums")
            y, psi, columns = self.arrays(row, "y", "input", "columns")
            gaps, size = Variable(self.wide), Variable(self.wide)
            for k in self.vectors(0):
                h, before = load(histogram, k), load(x, k)
                marginal = exp(load(logs, k) + (load(sums, k) - before))
                gaps.value += abs(select(before == -math.inf, 0, marginal) - h)
                size.value += select(h > 0, h * abs(before - offset), 0)
            for k in self.vectors(1):
                gaps.value += abs(exp(load(psi, k) + load(columns, k)) - load(barycenter, k))
                largest.value = maximum(abs(_finite(load(y, k))), largest.value)
            error, rounding = reduce_sum(gaps.value), reduce_sum(size.value) * precision
            error = select(rounding > p.most_rounding, maximum(rounding, error), error)
            # A histogram without weight need not be able to reach the barycenter.
            with when((rounding != math.inf) | (self.weight(row) != 0)):
                worst.value = select(error != error, error, maximum(error, worst.value))
                stranded.value |= rounding == math.inf
        with when(self.debias):
            peak = Variable(splat(-math.inf, self.zero))
            for k in self.vectors(1):
                peak.value = maximum(load(blurred, k), peak.value)
            top, (gaps, short, total) = reduce_max(peak.value), (Variable(self.wide) for _ in "abc")
            for k in self.vectors(1):
                gaps.value += abs(exp(load(c, k) + load(blurred, k)) - load(barycenter, k))
                # The marginals do not show a nearly empty point that should grow.
                nearby = exp(load(blurred, k) - top)
                short.value += maximum(0, exp(load(mean, k) - top) - nearby)
                total.value += nearby
            worst.value += reduce_sum(gaps.value) + reduce_sum(short.value) / reduce_sum(
                total.value
            )
        return worst.value, cast(reduce_max(largest.value), FLOAT), stranded.value

    def _judge(self) -> tuple[Any, Any]:
        """Whether the iteration is over, and whether without hope. Plans the next block if not."""
        p, state, (least, greatest) = self.p, self.state, self.operator.bounds()
        error, largest, stranded = self._measure()
        size = minimum(maximum(abs(least), abs(greatest)), abs(least) + 8 * largest * state.eps)
        floor = minimum(size * format_of(self.dtype).eps / state.eps, LOOSEST)
        met = error <= select(p.floor != 0, maximum(floor, p.tol), p.tol)
        hopeless, annealing = stranded | (error != error), state.stage > 0
        over = ~self.solving | hopeless | (met & ~annealing) | (state.count >= p.max_iter)
        self.operand(ERROR, state.problem)[0] = error
        self.operand(CONVERGED, state.problem, types.uint8)[0] = met
        # With debiasing, too much momentum can keep up an oscillation for ever.
        improved = error < 0.9 * state.best
        state.best = select(improved, error, state.best)
        state.stalled = select(improved, 0, state.stalled + 1)
        with when(self.debias & (state.stalled >= _STALLED)):
            state.ceiling = maximum(2 - 3 * (2 - state.ceiling), 1)
            state.best, state.stalled = math.inf, 0
        omega = adapted(state.omega, error, state.error, BLOCK_LENGTH)
        state.omega = minimum(omega, state.ceiling)
        state.error, state.blocks = error, state.blocks + 1
        state.due = minimum(state.count + BLOCK_LENGTH, p.max_iter)
        in_time = 2 * state.count < p.max_iter
        ready = met | (error <= 8 * floor) | (state.blocks >= PATIENCE) | ~in_time
        with when(~over & annealing & ready):
            self._lower(select(in_time, state.stage - 1, 0))
        return over, hopeless

    def _lower(self, stage: Any) -> None:
        """`eps·y` and c are nearly linear in eps."""
        state = self.state
        eps = state.final_eps * exp2(2 * stage)
        for row in self.rows(-1):
            y, earlier = self.arrays(row, "y", "earlier")
            unit, ratio = select(row < 0, 1, state.eps), select(row < 0, 1, 1 / eps)
            for k in self.vectors(1):
                now = load(y, k) * unit
                move = (now - load(earlier, k)) / 4
                store(earlier, k, now)
                store(y, k, (now + select(abs(move) < math.inf, move, 0)) * ratio)
        state.stage, state.eps, state.blocks, state.error = stage, eps, 0, math.inf
        state.omega, state.best = minimum(state.omega, 1.8), math.inf

    def _write(self, failed: Any) -> None:
        p, state, code = self.p, self.state, cast(CODES[self.dtype.name], INT)

        def write(slot: Any, index: Any, source: Any, factor: Any, shift: Any) -> None:
            for k in self.vectors(1):
                store(source, k, select(failed, math.nan, fma(load(source, k), factor, shift)))
            target = address_of(self.operand(slot, state.problem))
            write_row(target, code, cast(index, INT), p.strides[slot], p.lengths[1], source)

        (barycenter, c), mass = self.arrays(-1, "histogram", "y"), Variable(self.wide)
        for k in self.vectors(1):
            mass.value += load(barycenter, k)
        write(BARYCENTER, 0, barycenter, 1 / reduce_sum(mass.value), 0)
        has_own = self.debias & ~self.operator.is_grid
        shift = select(has_own, self.operator.cost(1).least / (2 * state.eps), 0)
        write(C, 0, c, 1, shift)
        for row in self.rows():
            write(PSI, row * p.row_strides[1], self.arrays(row, "input")[0], 1, shift)
        self.operand(COUNT, state.problem, types.int32)[0] = state.count
        with when(failed):
            self.operand(ERROR, state.problem)[0] = math.nan
            self.operand(CONVERGED, state.problem, types.uint8)[0] = 0
