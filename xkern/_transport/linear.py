"""Solves the linear systems of implicit differentiation, by restarted MINRES."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from xkern._contract import Array
from xkern._transport.context import Context

_ROUNDS = 6
_MOST_STEPS = 5000
_STEPS_BETWEEN_TESTS = 4
_USELESS = 1e-2


class _Krylov(NamedTuple):
    """The Lanczos vectors, search directions and rotation of Paige and Saunders."""

    x: Array
    vector: Array
    last_vector: Array
    direction: Array
    last_direction: Array
    beta: Array
    cosine: Array
    sine: Array
    delta: Array
    epsilon: Array
    residual: Array


def floored(context: Context, weights: Array) -> Array:
    """Weights relative to their sum, none so small that dividing by it could overflow."""
    total = context.xp.sum(weights, axis=-1, keepdims=True)
    least = math.sqrt(float(np.finfo(context.working).tiny))
    return context.at_least(weights / context.where(total == 0, 1.0, total), least)


def solve_symmetric(
    context: Context, operator: Callable[[Array], Array], rhs: Array, weights: Array
) -> Array:
    """`x` with `operator(x) = rhs`, for each row; NaN where no useful solution was found.

    The operator is self-adjoint under `Σ weights·x·y`, with a norm of about 1, and may be singular
    or indefinite. The weights sum to 1. The caller has scaled the system so that `Σ weights·|rhs|`
    is at most about 1, with rounding errors of a few ε. Residuals are measured in that norm too.

    Tiny weights can carry nearly all of the norm that MINRES minimises, and so hide the rest of
    the residual. Each restart leaves out what has become negligible.
    """
    xp, goal = context.xp, 16 * context.precision

    def size(x: Array) -> Array:
        return xp.sum(weights * xp.abs(x), axis=-1)

    def restart(state: tuple[Array, ...]) -> tuple[Array, ...]:
        x, residual, going, rounds = state
        matters = going[:, None] & (weights * xp.abs(residual) > goal / rhs.shape[-1] / 16)
        better = x + _minres(
            context, operator, context.where(matters, residual, 0.0), weights, goal
        )
        left = rhs - operator(better)
        before, after = size(residual), size(left)
        x, residual = context.choose(after < before, (better, left), (x, residual))
        going = going & (after < before / 2) & (after > 4 * goal * (1 + size(x)))
        return x, residual, going, rounds + 1

    start = xp.zeros_like(rhs), rhs, size(rhs) > goal, context.full((), 0, "int32")
    x, residual, *_ = context.loop(lambda s: xp.any(s[2]) & (s[3] < _ROUNDS), restart, start)
    return context.where(size(residual)[:, None] < _USELESS, x, math.nan)


def _minres(
    context: Context, operator: Callable[[Array], Array], rhs: Array, weights: Array, goal: float
) -> Array:
    xp = context.xp

    def inner(x: Array, y: Array) -> Array:
        return xp.sum(weights * x * y, axis=-1, keepdims=True)

    def over(x: Array, by: Array) -> Array:
        return x / context.where(by == 0, math.inf, by)

    def is_open(k: _Krylov) -> Array:
        return (k.residual > enough)[:, 0]

    def step(k: _Krylov) -> _Krylov:
        # The ridge keeps rounding errors in a null space from growing without bound.
        y = operator(k.vector) + (goal / 4) * k.vector - k.beta * k.last_vector
        alpha = inner(k.vector, y)
        y = y - alpha * k.vector
        beta = xp.sqrt(inner(y, y))
        above, diagonal = k.cosine * k.delta + k.sine * alpha, k.sine * k.delta - k.cosine * alpha
        gamma = xp.hypot(diagonal, beta)
        cosine, sine = over(diagonal, gamma), over(beta, gamma)
        direction = over(k.vector - k.epsilon * k.last_direction - above * k.direction, gamma)
        going = is_open(k)[:, None]
        return _Krylov(
            xp.where(going, k.x + cosine * k.residual * direction, k.x),
            over(y, beta),
            k.vector,
            direction,
            k.direction,
            beta,
            cosine,
            sine,
            -k.cosine * beta,
            k.sine * beta,
            xp.where(going, sine * k.residual, k.residual),
        )

    def several(state: tuple[_Krylov, Array]) -> tuple[_Krylov, Array]:
        return context.repeat(_STEPS_BETWEEN_TESTS, step, state[0]), state[1] + _STEPS_BETWEEN_TESTS

    norm = xp.sqrt(inner(rhs, rhs))
    enough = goal * context.at_least(norm, 1.0)
    zeros, zero = xp.zeros_like(rhs), xp.zeros_like(norm)
    first = _Krylov._make([zeros, over(rhs, norm), *[zeros] * 3, zero, zero - 1, *[zero] * 3, norm])
    last, _ = context.loop(
        lambda state: xp.any(is_open(state[0])) & (state[1] < _MOST_STEPS),
        several,
        (first, context.full((), 0, "int32")),
    )
    return last.x
