"""Barycenters by iterated Bregman projections.

The histograms, on the second axis, and their weights each sum to 1 here. With `K = exp(−C/eps)`,
plan k is `exp(φ_k) K exp(ψ_k)`. At the optimum its marginals are histogram k and the barycenter,
and `Σ w_k ψ_k = c`. Without debiasing c is 0. With it, `exp(c) K′ exp(c)` has the barycenter as its
marginal too, where K′ is the kernel from the barycenter's support to itself (Janati, Cuturi and
Gramfort).
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

from xkern._contract import Array
from xkern._transport import schedule
from xkern._transport.context import Context
from xkern._transport.cost import Cost
from xkern._transport.problem import LOOSEST_TOLERANCE, Side, at_least, at_most, masked, relaxed
from xkern._transport.schedule import BLOCK, Arrays


def operand_axes(kind: type[Cost]) -> tuple[tuple[str, ...], ...]:
    """Those of the cost's arrays, of K′'s, and of the histograms, the weights and eps."""
    own = [("g", *axes) for axes in kind.axes]
    renamed = {"n": "p", "m": "q"}
    second = [tuple(renamed.get(axis, axis) for axis in axes) for axes in own]
    return (*own, *second, ("g", "h", "n"), ("g", "h"), ())


STATE_AXES = (("g", "m"), ("g", "h", "m"), ("g", "m"))
"""Those of the barycenter, ψ and c."""


class _Iterate(NamedTuple):
    x: Array
    """φ less the logarithm of the histograms."""
    y: Array
    """ψ − c."""
    c: Array
    columns: Array
    """`log Kᵀ exp(φ)`."""


class Projections(schedule.Iteration):
    """Its potentials are `eps·x`, `eps·y` and c, which change little with eps."""

    def __init__(
        self,
        kind: type[Cost],
        context: Context,
        settings: Hashable,
        debias: bool,
        operands: Sequence[Any],
    ) -> None:
        count = len(kind.axes)
        self.context, self.xp = context, context.xp
        self.histograms, self.weights, self.eps = operands[2 * count : 2 * count + 3]
        self.cost = kind(context, [x[:, None, ...] for x in operands[:count]], settings)
        self.transposed = self.cost.transposed()
        self.own = kind(context, operands[count : 2 * count], settings) if debias else None
        self.side = Side(self.cost, self.histograms, None)

    def mean(self, x: Array) -> Array:
        """Over the histograms, by their weights."""
        weights = self.weights[..., None]
        return self.xp.sum(weights * self.context.where(weights == 0, 0.0, x), axis=1)

    def solve(self, batch: int, m: int, params: Mapping[str, Any]) -> Sequence[Array]:
        """The barycenter, ψ, c, the error, whether it converged, and the count of iterations."""
        context, xp, (count, n) = self.context, self.xp, self.histograms.shape[1:]
        least, greatest = (xp.reshape(x, (-1,)) for x in self.cost.bounds())
        self.spread, self._size = greatest - least, xp.maximum(xp.abs(least), xp.abs(greatest))
        x, y, c = (context.full((batch, *shape), 0.0) for shape in ((count, n), (count, m), (m,)))
        if params["steps"] is None:
            stopping = {name: params[name] for name in ("tol", "floor", "max_iter")}
            shapes = (c, y, c, c[:, 0])
            results, converged, done = schedule.solve(
                self, (x, y, c), shapes, warm=False, **stopping
            )
        else:
            with context.bar(params["steps"], "iterations") as advance:
                potentials, _, results = self._run(
                    (x, y, c), self.eps, params["steps"], None, advance
                )
            floor = self.floor(potentials, self.eps) * params["floor"]
            converged = results[-1] <= at_least(context, floor, params["tol"])
            done = context.full((), params["steps"], "int32")
        valid = xp.broadcast_to(~xp.isnan(self.spread), (batch,)) & ~xp.isnan(results[-1])
        return [
            *masked(context, valid, results),
            converged & valid,
            xp.broadcast_to(done, (batch,)),
        ]

    def block(self, potentials: Arrays, eps: Array, omega: Array) -> tuple[Arrays, Array]:
        return self._run(potentials, eps, BLOCK, omega[:, None, None] - 1)[:2]

    def finish(self, potentials: Arrays) -> tuple[Arrays, Array, Arrays]:
        return self._run(potentials, self.eps, 1, None)

    def floor(self, potentials: Arrays, eps: Array) -> Array:
        context, xp, size = self.context, self.xp, self._size
        sizes = (
            self.side.largest(potentials[0]),
            xp.max(xp.abs(context.finite(potentials[1])), axis=-1),
        )
        reach = 4 * xp.max(sizes[0] + sizes[1], axis=-1)
        size = xp.minimum(size, reach) if self.cost.exact else size + 0 * reach
        return at_most(context, context.precision * size / eps, LOOSEST_TOLERANCE)

    def _run(
        self, potentials: Arrays, eps: Array, steps: int, gain: Array | None, advance: Any = None
    ) -> tuple[Arrays, Array, Arrays]:
        context, xp = self.context, self.xp

        def step(state: _Iterate) -> _Iterate:
            x = -self.cost.log_apply(state.y + state.c[:, None, :], eps)
            x = x if gain is None else relaxed(context, state.x, x, gain)
            columns = self.transposed.log_apply(self.side.exponents(x), eps)
            mean = self.mean(columns)
            y = mean[:, None, :] - context.finite(columns)
            if gain is not None:
                y = relaxed(context, state.y, y, gain)
                y = y - context.finite(self.mean(y))[:, None, :]
            c = state.c
            if self.own is not None:
                change = (mean - self.own.log_apply(c, eps)) / 2
                c = context.where(mean == -math.inf, -math.inf, c + change)
            if advance is not None:
                advance(1)
            return _Iterate(x, y, c, columns)

        x, y = potentials[0] / eps, potentials[1] / eps
        state = _Iterate(x, y, potentials[2], y)
        if steps:
            x, y, c, columns = context.repeat(steps, step, state)
        else:
            c, columns = state.c, self.transposed.log_apply(self.side.exponents(x), eps)

        def distance(first: Array, second: Array) -> Array:
            return xp.sum(xp.abs(first - second), axis=-1)

        psi, barycenter = y + c[:, None, :], xp.exp(self.mean(columns) + c)
        rows = self.side.marginal(x, self.cost.log_apply(psi, eps))
        error = distance(rows, self.histograms)
        error = xp.max(error + distance(xp.exp(psi + columns), barycenter[:, None, :]), axis=-1)
        if self.own is not None:
            error = error + distance(xp.exp(c + self.own.log_apply(c, eps)), barycenter)
        barycenter = barycenter / xp.sum(barycenter, axis=-1, keepdims=True)
        return (x * eps, y * eps, c), error, (barycenter, psi, c, error)
