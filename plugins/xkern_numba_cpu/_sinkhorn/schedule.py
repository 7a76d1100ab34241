"""Formulas that the transport solvers share. docs/transport-primitives.md explains them."""

from __future__ import annotations

import math
from typing import Any

from xkern_numba_cpu._math import exp, format_of, log, polynomial
from xkern_numba_cpu._simd import convert, floor, maximum, minimum, select, sqrt
from xkern_numba_cpu._sinkhorn.state import START

BLOCK_LENGTH, PATIENCE, LOOSEST = 10, 30, 0.1
FIRST_PATIENCE = 500
"""The iterations after which a first attempt gives up."""
_WIDEST = 4096.0
"""The range of the costs, over eps, beyond which annealing pays."""
_EXPM1 = [0.0] + [1 / math.factorial(k) for k in range(1, 9)]


def first_stage(spread: Any, eps: Any, dtype: Any) -> Any:
    """The stage at which to start annealing costs that have that range."""
    ratio = minimum(maximum(spread / (8 * eps), 1), 4 / math.sqrt(format_of(dtype).eps))
    return floor(log(ratio) / math.log(4))


def adapted(omega: Any, error: Any, before: Any, length: Any, caution: float = 0.5) -> Any:
    """The over-relaxation after `length` iterations took the error from `before` to `error`.

    Its distance from 2 shrinks to no less than the share `caution`.
    """
    rate = exp(log(minimum(error / before, 1)) / convert(length, error))
    plain_rate = minimum((rate + omega - 1) * (rate + omega - 1) / (omega * omega * rate), 1)
    higher = minimum(minimum(2 / (1 + sqrt(1 - plain_rate)), 2 - (2 - omega) * caution), 1.99)
    found = select(rate > exp(0.75 * log(omega - 1)), higher, maximum(2 * omega - 2, 1))
    return select(before < math.inf, found, omega)


def next_block(omega: Any, error: Any, before: Any, length: Any) -> tuple[Any, Any]:
    """A first attempt's over-relaxation after such a block, and how many iterations to keep it."""
    omega = minimum(adapted(omega, error, before, length, 0.6), 1.97)
    return omega, floor(minimum(1 / (2 - omega), 10))


def is_ready(p: Any, problem: Any, error: Any, count: Any) -> Any:
    """Whether a first attempt may stop after `count` iterations. `problem` has scalars or lanes.

    Only a plain update of the second side leaves all of the error on the first. After one
    iteration from nothing, the potentials of tiny weights may still be far off.
    """
    met = (error <= 0.95 * p.tol) & ((count > 1) | (p.addresses[START] != 0))
    return (problem.plain != 0) & (met | (count >= p.max_iter))


def look_ahead(p: Any, problem: Any, error: Any, count: Any, is_unrelaxed: Any) -> None:
    """Note the error, and make the next update `plain` if it may well be the last."""
    near = (error * minimum(error / problem.error, 1) <= problem.omega * p.tol) & (count > 0)
    problem.plain = near | is_unrelaxed | (count + 1 >= p.max_iter)
    problem.error = select(count > 0, error, math.inf)


def is_mild(p: Any, eps: Any, spread: Any) -> Any:
    """Whether costs that span `spread` times eps are worth a first attempt."""
    # Between equal sides, little mass moves however small eps is.
    widest = select(p.symmetric != 0, math.inf, _WIDEST)
    return (spread <= widest) & (eps > 0) & (eps < math.inf)


def utility_of(potential: Any, rho: Any) -> Any:
    """φ for a finite rho, in float64."""
    x = potential / -rho
    return select(abs(x) < 0.03, polynomial(x, _EXPM1), exp(x) - 1) * -rho
