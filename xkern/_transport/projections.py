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
from xkern._transport.problem import LOOSEST_TOLERANCE, Side
from xkern._transport.schedule import BLOCK, Potentials


def operand_axes(kind: type[Cost]) -> tuple[tuple[str, ...], ...]:
    """Those of the cost's arrays, of K′'s, and of the histograms, the weights and eps."""
    own = [("g", *axes) for axes in kind.axes]
    renamed = {"n": "p", "m": "q"}
    second = [tuple(renamed.get(axis, axis) for axis in axes) for axes in own]
    return (*own, *second, ("g", "h", "n"), ("g", "h"), ())


STATE_AXES = (("g", "m"), ("g", "h", "m"), ("g", "m"))
"""Those of the barycenter, ψ and c."""


class _Iterate(NamedTuple):
    y: Array
    """ψ − c."""
    c: Array
    y_change: Array
    c_change: Array


class Projections(schedule.Iteration):
    """Its potentials are an `_Iterate` with `eps·y` for y, which changes little with eps.

    Over-relaxation makes the debiased iteration diverge, so `omega − 1` is Nesterov's momentum.
    While it runs, the barycenter's own kernel lacks its least cost, which would shift `c`.
    """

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
        self.may_oscillate = debias
        self.side = Side(self.cost, self.histograms, None)

    def mean(self, x: Array) -> Array:
        """Over the histograms, by their weights."""
        weights = self.weights[..., None]
        return self.xp.sum(weights * self.context.where(weights == 0, 0.0, x), axis=1)

    def solve(self, batch: int, m: int, params: Mapping[str, Any]) -> Sequence[Array]:
        """The barycenter, ψ, c, the error, whether it converged, and the count of iterations."""
        context, xp, steps = self.context, self.xp, params["steps"]
        least, greatest = (xp.reshape(x, (-1,)) for x in self.cost.bounds())
        self.spread, self._size = greatest - least, xp.maximum(xp.abs(least), xp.abs(greatest))
        self._offset = xp.abs(least)
        self._most_rounding = params["most_rounding"]
        if self.own is not None:
            self._own_least = xp.reshape(self.own.bounds()[0], (-1, 1))
        y, c = (context.full((batch, *axes, m), 0.0) for axes in (self.weights.shape[1:], ()))
        state = _Iterate(y, c, y, c)
        if steps is None:
            stopping = {name: params[name] for name in ("tol", "floor", "max_iter")}
            results, converged, count = schedule.solve(
                self, tuple(state), (c, y, c, c[:, 0]), warm=False, **stopping
            )
        else:
            with context.bar(steps, "iterations") as advance:

                def step(state: _Iterate) -> _Iterate:
                    advance(1)
                    return self._step(state, self.eps, None)[0]

                state = context.repeat(steps - 1, step, state)
                potentials, error, results = self._last_step(state, self.eps, None)
                advance(1)
            floor = self.floor(potentials, self.eps) * float(params["floor"])
            converged = error <= context.at_least(floor, params["tol"])
            count = context.full((), steps, "int32")
        valid = ~xp.isnan(self.spread + results[-1])
        counts = xp.broadcast_to(count, (batch,))
        return [*context.masked(valid, results), converged & valid, counts]

    def block(self, potentials: Potentials, eps: Array, omega: Array) -> tuple[Potentials, Array]:
        momentum = omega[:, None] - 1
        state = _Iterate(potentials[0] / eps, *potentials[1:])
        state = self.context.repeat(BLOCK - 1, lambda s: self._step(s, eps, momentum)[0], state)
        return self._last_step(state, eps, momentum)[:2]

    def finish(self, potentials: Potentials) -> tuple[Potentials, Array, Potentials]:
        return self._last_step(_Iterate(potentials[0] / self.eps, *potentials[1:]), self.eps, None)

    def floor(self, potentials: Potentials, eps: Array) -> Array:
        context, xp = self.context, self.xp
        reach = self._offset + 8 * xp.max(xp.abs(context.finite(potentials[0])), axis=(1, 2))
        size = xp.minimum(self._size, reach if self.cost.exact else reach + math.inf)
        return context.at_most(context.precision * size / eps, LOOSEST_TOLERANCE)

    def _step(
        self, state: _Iterate, eps: Array, momentum: Array | None
    ) -> tuple[_Iterate, Array, Array]:
        """The next state; φ less the logarithm of the histograms; and `log Kᵀ exp(φ)`."""
        context, y, c = self.context, state.y, state.c
        if momentum is not None:
            y = y + momentum[:, None, :] * state.y_change
            y = y - context.finite(self.mean(y))[:, None, :]
            c = c + momentum * state.c_change
        x = -self.cost.log_apply(y + c[:, None, :], eps)
        columns = self.transposed.log_apply(self.side.exponents(x), eps)
        mean = self.mean(columns)
        y = mean[:, None, :] - context.finite(columns)
        if self.own is not None:
            blurred = self._blurred(self.own, c, eps)
            # A point that momentum or a larger eps has emptied must stay able to come back.
            least = blurred + math.log(context.precision / c.shape[-1])
            c = self.xp.maximum(c + (mean - blurred) / 2, least)
            c = context.where(mean == -math.inf, mean, c)
        changes = state[2:]
        if momentum is not None:
            changes = self._change(y, state.y), self._change(c, state.c)
        return _Iterate(y, c, *changes), x, columns

    def _blurred(self, own: Cost, c: Array, eps: Array) -> Array:
        return own.log_apply(c, eps) + self._own_least / eps

    def _change(self, new: Array, old: Array) -> Array:
        """Limited to where the iteration is nearly linear."""
        context, change = self.context, new - old
        change = context.where(self.xp.isfinite(change), change, 0.0)
        return context.at_most(context.at_least(change, -1.0), 1.0)

    def _last_step(
        self, state: _Iterate, eps: Array, momentum: Array | None
    ) -> tuple[Potentials, Array, Potentials]:
        """The potentials after a step, their error, and the results."""
        context, xp = self.context, self.xp

        def distance(first: Array, second: Array) -> Array:
            return xp.sum(xp.abs(first - second), axis=-1)

        (y, c, *changes), x, columns = self._step(state, eps, momentum)
        potentials = (y * eps, c, *changes)
        psi, barycenter = y + c[:, None, :], xp.exp(self.mean(columns) + c)
        error = distance(self.side.marginal(x, self.cost.log_apply(psi, eps)), self.histograms)
        error = error + distance(xp.exp(psi + columns), barycenter[:, None, :])
        rounding = context.precision * context.dot(self.histograms, xp.abs(x))
        error = xp.where(rounding > self._most_rounding, xp.maximum(error, rounding), error)
        # A histogram without weight need not be able to reach the barycenter.
        excused = (self.weights == 0) & (rounding == math.inf)
        error = xp.max(context.where(excused, 0.0, error), axis=-1)
        if self.own is not None:
            blurred = self._blurred(self.own, c, eps)
            error = error + distance(xp.exp(c + blurred), barycenter)
            # The marginals do not show a nearly empty point that should grow.
            peak = xp.max(blurred, axis=-1, keepdims=True)
            nearby, wanted = (xp.exp(z - peak) for z in (blurred, self.mean(columns)))
            shortfall = xp.sum(self.context.at_least(wanted - nearby, 0.0), axis=-1)
            error = error + shortfall / xp.sum(nearby, axis=-1)
            c = c + self._own_least / (2 * eps)
        barycenter = barycenter / xp.sum(barycenter, axis=-1, keepdims=True)
        return potentials, error, (barycenter, y + c[:, None, :], c, error)
