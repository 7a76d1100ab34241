"""The tasks of `sinkhorn_steps` and `sinkhorn_solve`, with the schedule of the latter.

The solver is a state machine that stops whenever it needs a side's sums. One thread runs it and
the sums for a small problem. For a large one, threads share each side's strips. The arithmetic is
the same either way.
"""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from numba.core import types

from xkern_numba_cpu import _sinkhorn_sides as sides
from xkern_numba_cpu._math import exp, exp2, format_of, log
from xkern_numba_cpu._pool import Task, task
from xkern_numba_cpu._simd import floor, maximum, minimum, pointer, select, sqrt
from xkern_numba_cpu._sinkhorn_loading import cost_range, load_problem, write_invalid
from xkern_numba_cpu._sinkhorn_state import (
    CONVERGED,
    COUNT,
    ERROR,
    OMEGA,
    START,
    VALUE,
    Call,
    Side,
    Solver,
    operand,
)
from xkern_numba_cpu._sinkhorn_strips import sum_strips, write_empty
from xkern_numba_cpu._trace import Variable, cast, either, outlined, span, traced, when

# What the solver is in the middle of. `left` counts half-iterations, and is −1 while the second
# side waits to be surveyed without an update.
_DONE, _STEPS, _BLOCK, _POLISH, _VERDICT, _NEW = range(6)
_BLOCK_LENGTH, _PATIENCE, _FAR, _LOOSEST = 10, 30, 0.25, 0.1
_FOR_EVER = 2**62


def _begin(solver: Solver, mode: int, left: Any, gain: Any = 0) -> None:
    solver.mode, solver.left, solver.gain = mode, left, gain
    solver.pending = select(cast(left, types.int64) < 0, solver.second_at, solver.first_at)


@outlined
def _set_stage(workspace: Any, stage: Any, share: Any, *, dtype: Any) -> None:
    """Carry the potentials to that stage's eps."""
    solver = Solver(workspace, dtype)
    eps = solver.final_eps * exp2(2 * stage)
    for side in solver.each_side():
        side.stale, side.tau = 1, 1 / (1 + eps / side.rho)
        sides.read_potentials(side.address, dtype=dtype)
        sides.extrapolate(side, solver.eps, eps, share)
        sides.absorb(side.address, dtype=dtype)
    solver.eps, solver.stage, solver.blocks, solver.error = eps, stage, 0, math.inf
    solver.omega = minimum(solver.omega, 1.8)


def _start_steps(p: Any, solver: Solver) -> None:
    gain = Variable(cast(0, types.float64))
    with when(p.addresses[OMEGA] != 0):
        gain.value = operand(p, OMEGA, solver.problem, solver.dtype)[0] - 1
    _begin(solver, _STEPS, select(p.steps > 0, 2 * p.steps, -1), gain.value)


def _start_solve(p: Any, solver: Solver, spare: Any) -> None:
    least, greatest = cost_range(p, solver, spare)
    solver.largest_cost = maximum(abs(least), abs(greatest))
    limit = 4 / math.sqrt(format_of(solver.dtype).eps)
    ratio = minimum(maximum((greatest - least) / (8 * solver.eps), 1), limit)
    top, warm = floor(log(ratio) / math.log(4)), p.addresses[START] != 0
    solver.count, solver.omega, solver.reserve = 0, 1.5, select(warm, top, 0)
    _set_stage(solver.address, select(warm, 0, top), 0.0, dtype=solver.dtype)
    _continue(p, solver, warm)


def _continue(p: Any, solver: Solver, ready: Any) -> None:
    """Begin a block, or else the plain iteration that may be the last."""
    dtype = solver.dtype
    with either(~ready & (solver.count < p.max_iter - _BLOCK_LENGTH)) as (block, finish):
        with block:
            _begin(solver, _BLOCK, 2 * _BLOCK_LENGTH, solver.omega - 1)
        with finish:
            with when(solver.stage > 0):
                _set_stage(solver.address, 0.0, 0.0, dtype=dtype)
            for side in solver.each_side():
                sides.read_potentials(side.address, dtype=dtype)
                sides.copy(side, "potential", "saved")
            _begin(solver, _POLISH, 2)


def _error(solver: Solver) -> Any:
    first, second = solver.sides
    return 2 * (first.error + second.error) / (first.mass + second.mass)


def _is_balanced(solver: Solver) -> Any:
    first, second = solver.sides
    return (first.rho == math.inf) & (second.rho == math.inf)


@outlined
def _shift(workspace: Any, *, dtype: Any) -> None:
    """Move the best constant from g to f, or else centre them. Follows a survey or appraisal."""
    solver = Solver(workspace, dtype)
    first, second = solver.sides
    gap = log(first.target_mass / second.target_mass)
    best = select(abs(gap) > 8 * format_of(dtype).eps, gap, 0) / (1 / first.rho + 1 / second.rho)
    centring = (second.utility - first.utility) / (2 * first.mass)
    shift = select(_is_balanced(solver), centring, best) / solver.eps
    with when(abs(shift) < math.inf):
        sides.translate(first.address, shift, dtype=dtype)
        sides.translate(second.address, -shift, dtype=dtype)


def _adapted(omega: Any, error: Any, before: Any) -> Any:
    rate = exp(log(minimum(error / before, 1)) / _BLOCK_LENGTH)
    plain_rate = minimum((rate + omega - 1) * (rate + omega - 1) / (omega * omega * rate), 1)
    higher = minimum(minimum(2 / (1 + sqrt(1 - plain_rate)), 1 + omega / 2), 1.99)
    adapted = select(rate > exp(0.75 * log(omega - 1)), higher, maximum(2 * omega - 2, 1))
    return select(before < math.inf, adapted, omega)


def _after_block(p: Any, solver: Solver) -> None:
    """The iteration's own rounding does not grow with C/eps, so it aims for `tol` itself."""
    dtype, (first, second), error = solver.dtype, solver.sides, _error(solver)
    solver.omega, solver.error = _adapted(solver.omega, error, solver.error), error
    solver.count, solver.blocks = solver.count + _BLOCK_LENGTH, solver.blocks + 1
    with when(~_is_balanced(solver)):
        _shift(solver.address, dtype=dtype)
    noise = format_of(dtype).eps * 64
    ready = ~(error > maximum(p.tol, noise)) | ((first.stranded | second.stranded) != 0)
    in_time, tired, annealing = (
        2 * solver.count < p.max_iter,
        solver.blocks >= _PATIENCE,
        solver.stage > 0,
    )
    with when(annealing & (ready | tired | ~in_time)):
        _set_stage(solver.address, select(in_time, solver.stage - 1, 0), 0.25, dtype=dtype)
    with when((solver.reserve > 0) & ~ready & ((error > _FAR) | tired) & in_time):
        _set_stage(solver.address, solver.reserve, 0.0, dtype=dtype)
        solver.reserve = 0
    _continue(p, solver, ready & ~annealing)


def _after_polish(solver: Solver) -> None:
    """Shift and round the potentials, so that the verdict is on those that are returned."""
    dtype = solver.dtype
    solver.count += 1
    for side in solver.each_side():
        sides.read_potentials(side.address, dtype=dtype)
        sides.appraise(solver.address, side.address, dtype=dtype)
    _shift(solver.address, dtype=dtype)
    for side in solver.each_side():
        sides.write_live(solver.address, side.address, dtype=dtype)
        sides.assume(side.address, dtype=dtype)
    _begin(solver, _VERDICT, -1)


def _write_measures(p: Any, solver: Solver) -> Any:
    """Returns the value."""
    dtype, (first, second) = solver.dtype, solver.sides
    for side in solver.each_side():
        sides.read_potentials(side.address, dtype=dtype)
        sides.appraise(solver.address, side.address, dtype=dtype)
    excess = first.plan_mass - first.mass * second.mass
    value = cast(first.utility + second.utility - solver.eps * excess, dtype)
    operand(p, VALUE, solver.problem, dtype)[0] = value
    operand(p, ERROR, solver.problem, dtype)[0] = _error(solver)
    return value


def _give_verdict(p: Any, solver: Solver, spare: Any, value: Any) -> None:
    dtype, (first, second), error = solver.dtype, solver.sides, _error(solver)
    potentials = first.largest + second.largest
    size = minimum(solver.largest_cost, 4 * potentials)
    size = select(_is_balanced(solver), size, maximum(size, potentials))
    least = minimum(format_of(dtype).eps * size / solver.eps, _LOOSEST)
    met = (error <= select(p.floor != 0, maximum(least, p.tol), p.tol)) & (abs(value) < math.inf)
    hopeless = (error != error) | (value == math.inf)
    with either(met | hopeless | (solver.count >= p.max_iter)) as (stop, go_on):
        with stop:
            operand(p, CONVERGED, solver.problem, types.uint8)[0] = met
            operand(p, COUNT, solver.problem, types.int32)[0] = solver.count
            for side in solver.each_side():
                write_empty(solver.address, side.address, spare)
            solver.mode = _DONE
        with go_on:
            # A plain iteration would undo the momentum of over-relaxation.
            with when(solver.count < p.max_iter - _BLOCK_LENGTH):
                for side in solver.each_side():
                    sides.copy(side, "saved", "potential")
                    sides.assume(side.address, dtype=dtype)
            _continue(p, solver, cast(False, types.boolean))


def _conclude(p: Any, solver: Solver, spare: Any) -> None:
    """Both sides have been surveyed."""
    dtype, mode = solver.dtype, solver.mode
    with when(mode == _BLOCK):
        _after_block(p, solver)
    with when(mode == _POLISH):
        _after_polish(solver)
    with when((mode == _VERDICT) | (mode == _STEPS)):
        value = _write_measures(p, solver)
        with either(mode == _VERDICT) as (verdict, steps):
            with verdict:
                _give_verdict(p, solver, spare, value)
            with steps:
                with when(p.steps > 0):
                    for side in solver.each_side():
                        sides.write_live(solver.address, side.address, dtype=dtype)
                solver.mode = _DONE


def _take_sums(p: Any, solver: Solver, spare: Any) -> None:
    dtype, left = solver.dtype, solver.left
    side = Side(solver.pending, dtype)
    with when(side.stale != 0, likely=False):
        side.stale = 0
        sides.refresh(side.address, dtype=dtype)
    with when(left > 0):
        with when((solver.mode == _STEPS) & (left <= 2), likely=False):
            write_empty(solver.address, side.address, spare)
        sides.update(solver, side)
    solver.left, solver.pending = maximum(left - 1, 0), side.other_at
    with when(left <= 1, likely=False):
        sides.survey(solver.address, side.address, dtype=dtype)
        with when(left == 0):
            _conclude(p, solver, spare)


def _advance(p: Any, solver: Solver, spare: Any) -> None:
    """Run until the sums of the `pending` side are needed, or the problem is done."""
    with either(solver.mode == _NEW, likely=False) as (new, resumed):
        with new:
            load_problem(p, solver)
            with when(solver.failed == 0), either(p.steps >= 0) as (steps, solve):
                with steps:
                    _start_steps(p, solver)
                with solve:
                    _start_solve(p, solver, spare)
        with resumed:
            _take_sums(p, solver, spare)
    with when(solver.failed != 0, likely=False):
        write_invalid(p, solver)
        solver.mode = _DONE


def _spare(p: Any, worker: Any, dtype: Any) -> Any:
    return pointer(p.scratch + p.spares_at + worker * p.spare_bytes, dtype)


@traced
def _run(p: Any, index: Any, worker: Any, dtype: Any) -> Any:
    """With `per_task` > 0, that many whole problems. Otherwise one advance of `problem`, which
    begins anew if it is not negative. Returns whether that problem is unfinished."""
    whole, spare = p.per_task > 0, _spare(p, worker, dtype)
    solver = Solver(p.scratch + select(whole, worker * p.workspace_bytes, 0), dtype)
    first = select(whole, index * p.per_task, p.problem)
    for problem in span(first, minimum(first + maximum(p.per_task, 1), p.problems)):
        with when(problem >= 0):
            solver.problem, solver.mode = problem, _NEW
        stop = Variable(cast(_FOR_EVER, types.int64))
        for _ in span(0, stop):
            _advance(p, solver, spare)
            with either(whole & (solver.mode != _DONE)) as (go_on, leave):
                with go_on:
                    sum_strips(solver.address, solver.pending, spare, 0, _FOR_EVER)
                with leave:
                    stop.value = 0
    return solver.mode != _DONE


@traced
def _sum(p: Any, index: Any, worker: Any, dtype: Any) -> None:
    """`per_task` strips of the pending side."""
    first, pending = index * p.per_task, Solver(p.scratch, dtype).pending
    sum_strips(p.scratch, pending, _spare(p, worker, dtype), first, first + p.per_task)


class Tasks(NamedTuple):
    run: Task
    sum: Task


@functools.cache
def tasks(dtype: Any) -> Tasks:
    """Those for a working type, given as NumPy's."""

    @task(Call)
    def sinkhorn(p: Any, index: int, worker: int) -> bool:
        return _run(p, index, worker, dtype)

    @task(Call)
    def sinkhorn_sums(p: Any, index: int, worker: int) -> None:
        _sum(p, index, worker, dtype)

    return Tasks(sinkhorn, sinkhorn_sums)
