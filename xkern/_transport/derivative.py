"""The derivatives of an optimal plan's value and potentials, taken at the returned potentials.

The value follows from the envelope theorem. The potentials satisfy `f/τ_a = S(g)` and
`g/τ_b = T(f)`, whose Jacobians are the plan's rows Π and columns Π′, each scaled to sum to 1. So
with multipliers that solve

    p/τ_a + Π′ᵀq = f̄,    q/τ_b + Πᵀp = ḡ,

the gradient in any argument is that of `⟨p, S − f/τ_a⟩ + ⟨q, T − g/τ_b⟩` at fixed potentials.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from xkern._call import Primitive
from xkern._contract import Array, Spec
from xkern._derivatives import Backward, Labelled
from xkern._transport.batches import Arrays, added, flat_gradients
from xkern._transport.composition import composed, run_flat
from xkern._transport.context import Context
from xkern._transport.cost import Cost
from xkern._transport.linear import floored, solve_symmetric
from xkern._transport.problem import Problem

_ROWS, _COLUMNS = ("g", "n"), ("g", "m")
PROBLEM_AXES = (_ROWS, _COLUMNS, _ROWS, _COLUMNS, (), (), ())
"""Those of a, b, f, g, eps, rho_a and rho_b."""


class Conditional:
    """The kernel `exp(c_j − C_ij / eps)` with each row scaled to sum to 1, or left at 0."""

    def __init__(self, cost: Cost, transposed: Cost, c: Array, eps: Array) -> None:
        self.cost, self.transposed, self.c, self.eps = cost, transposed, c, eps
        context = cost.context
        self.log_sums = cost.log_apply(c, eps)
        self.d = context.where(context.xp.isinf(self.log_sums), -math.inf, -self.log_sums)
        # The rounding of a large logarithm would leave the sums too far from 1.
        sums = cost.apply(self.d, c, context.xp.ones_like(c)[..., None], eps)[..., 0]
        self.scale = 1 / context.where(sums == 0, 1.0, sums)

    def average(self, x: Array) -> Array:
        """`Π x`."""
        return self.scale * self.cost.apply(self.d, self.c, x[..., None], self.eps)[..., 0]

    def spread(self, x: Array) -> Array:
        """`Πᵀ x`."""
        x = (self.scale * x)[..., None]
        return self.transposed.apply(self.c, self.d, x, self.eps)[..., 0]

    def mean_costs(self) -> Array:
        """`Σ_j Π_ij C_ij`."""
        return self.scale * self.cost.row_costs(self.d, self.c, self.eps)

    def gradients(self, x: Array, needed: Sequence[bool]) -> Sequence[Array | None]:
        """Those of `Σ x_i Π_ij C_ij` in the cost's arrays, with Π held fixed."""
        return self.cost.gradients(self.d, self.c, self.scale * x, self.eps, needed)


def derivative(kind: type[Cost], backward: Backward) -> list[Labelled | None]:
    count, settings = len(kind.axes), backward.call.params["settings"]

    def rule(context: Context, operands: Arrays, results: Arrays, seeds: Arrays) -> Arrays:
        f, g = results[:2]
        assert f is not None and g is not None
        given = [*operands[count : count + 2], f, g, *operands[count + 4 :]]
        problem = Problem(kind(context, operands[:count], settings), (*f.shape, g.shape[1]), given)
        found = _Optimum(problem, f, g, backward.needed).gradients(*seeds[:3])
        return found + [None] * (len(operands) - len(found))

    return flat_gradients(backward, rule, count)


class _Optimum:
    """Gradients come as a list for the cost's arrays, a, b, f, g, eps, rho_a and rho_b."""

    def __init__(self, problem: Problem, f: Array, g: Array, needed: Sequence[bool]) -> None:
        self.problem, self.context, self.xp = problem, problem.context, problem.xp
        self.sides, self.potentials, self.eps = (problem.first, problem.second), (f, g), problem.eps
        count = len(problem.cost.arrays)
        self.needs_cost, (a, b, _, _, self.needs_eps, *self.needs_rho) = (
            needed[:count],
            needed[count : count + 7],
        )
        # In a balanced problem, b is scaled to the mass of a.
        self.needs_weights = a, b or (a and problem.balanced)
        self.costs, self.lowered, *_ = problem.kernel(f, g)
        self.scaled = [self.context.divide(x, self.eps) for x in self.lowered]
        self.exponents = [
            side.exponents(x) for side, x in zip(self.sides, self.scaled, strict=True)
        ]

    def gradients(self, of_f: Array | None, of_g: Array | None, of_value: Array | None) -> Arrays:
        count, problem = len(self.needs_cost), self.problem
        found: Arrays = [None] * (count + 7)
        if of_value is not None:
            found = self._envelope(of_value)
        if of_f is not None or of_g is not None:
            seeds = [
                self.xp.zeros_like(x) if seed is None else seed
                for x, seed in zip(self.potentials, (of_f, of_g), strict=True)
            ]
            found = added(found, self._implicit(*seeds))
        of_a, of_b = found[count : count + 2]
        if problem.balanced and of_b is not None:
            mass = self.xp.sum(problem.b, axis=-1, keepdims=True)
            mean = self.context.dot(problem.b, of_b)[:, None] / mass
            found[count] = None if of_a is None else of_a + mean
            found[count + 1] = (of_b - mean) * (problem.masses[0][:, None] / mass)
        return found

    def _envelope(self, seed: Array) -> Arrays:
        context, xp, cost, eps = self.context, self.xp, self.costs[0], self.eps
        d, c = self.exponents
        weights: Arrays = [None, None]
        rhos: Arrays = [None, None]
        for at, (side, potential) in enumerate(zip(self.sides, self.potentials, strict=True)):
            kept = 1.0 if side.rho is None else xp.exp(-context.divide(potential, side.rho))
            utility = context.finite(side.utility(potential))
            if self.needs_weights[at]:
                other_mass = self.problem.masses[1 - at][:, None]
                weights[at] = seed[:, None] * context.finite(utility - eps * (kept - other_mass))
            if self.needs_rho[at]:
                slope = utility - context.finite(potential) * kept
                rhos[at] = seed * context.dot(side.weights, slope) / side.rho
        of_eps = None
        if self.needs_eps:
            gain = -xp.sum(cost.row_costs(d, c, eps), axis=-1)
            for at, facing in enumerate(self.costs):
                own, other = self.exponents[at], self.exponents[1 - at]
                marginal = facing.apply(own, other, xp.ones_like(other)[..., None], eps)[..., 0]
                gain = gain + context.dot(marginal, self.lowered[at] - eps / 2)
            of_eps = seed * (gain / eps + self.problem.masses[0] * self.problem.masses[1])
        arrays = cost.gradients(d, c, seed[:, None], eps, self.needs_cost)
        return [*arrays, *weights, None, None, of_eps, *rhos]

    def _implicit(self, of_f: Array, of_g: Array) -> Arrays:
        context, xp, problem, eps = self.context, self.xp, self.problem, self.eps
        f, g = finite = [context.finite(x) for x in self.potentials]
        weights: Arrays = [None, None]
        if problem.balanced:
            # Through the shift that makes ⟨a, f⟩ = ⟨b, g⟩.
            excess = xp.sum(of_f, axis=-1) - xp.sum(of_g, axis=-1)
            excess = (excess / (2 * problem.masses[0]))[:, None]
            of_f, of_g = of_f - excess * problem.a, of_g + excess * problem.second.weights
            weights = [-excess * f, excess * g]
        multipliers = self._multipliers(of_f, of_g)

        arrays: Sequence[Array | None] = [None] * len(self.needs_cost)
        rhos: Arrays = [None, None]
        of_eps = None
        for at, (side, p) in enumerate(zip(self.sides, multipliers, strict=True)):
            other = 1 - at
            rows = Conditional(self.costs[at], self.costs[other], self.exponents[other], eps)
            if at == 0:
                arrays = rows.gradients(p, self.needs_cost)
            else:
                needed = self.needs_cost[::-1]
                arrays = added(arrays, problem.cost.from_transposed(rows.gradients(p, needed)))
            if self.needs_weights[other]:
                d = context.where(p == 0, -math.inf, rows.d)
                pull = rows.transposed.apply(
                    self.scaled[other], d, (rows.scale * p)[..., None], eps
                )
                (weights[other],) = added([weights[other]], [-eps * context.finite(pull[..., 0])])
            penalty = None if side.rho is None else context.dot(p, finite[at]) / side.rho
            if self.needs_rho[at]:
                rhos[at] = penalty * eps / side.rho
            if self.needs_eps:
                gain = rows.average(context.finite(self.lowered[other])) - rows.mean_costs()
                slope = context.dot(p, gain / eps + context.finite(rows.d))
                (of_eps,) = added([of_eps], [slope if penalty is None else slope - penalty])
        return [*arrays, *weights, None, None, of_eps, *rhos]

    def _multipliers(self, of_f: Array, of_g: Array) -> Sequence[Array]:
        problem, cost = self.problem, self.problem.cost
        given = (problem.a, problem.b, *self.potentials, self.eps, *(s.rho for s in self.sides))
        operands = (*cost.arrays, *given, of_f, of_g)
        return run_flat(self.context, _adjoint(type(cost)), operands, settings=cost.settings)


@functools.cache
def _adjoint(kind: type[Cost]) -> Primitive:
    """The multipliers. It has no derivative, so a second derivative through it raises."""
    operands = (*(("g", *axes) for axes in kind.axes), *PROBLEM_AXES, _ROWS, _COLUMNS)
    body = functools.partial(_solve_adjoint, kind)
    return composed(f"{kind.prefix}_adjoint", operands, (_ROWS, _COLUMNS), body)


def _solve_adjoint(
    kind: type[Cost], context: Context, spec: Spec, batch: int, operands: Sequence[Array | None]
) -> Sequence[Array]:
    """Eliminates p. What is left is self-adjoint in q over the plan's column sums."""
    xp, count = context.xp, len(kind.axes)
    cost = kind(context, operands[:count], spec.params["settings"])
    problem = Problem(cost, (batch, spec.sizes["n"], spec.sizes["m"]), operands[count:])
    first, second, eps = problem.first, problem.second, problem.eps
    costs, potentials, *_ = problem.kernel(*problem.start())
    x, y = (potential / eps for potential in potentials)
    rows = Conditional(costs[0], costs[1], second.exponents(y), eps)
    columns = Conditional(costs[1], costs[0], first.exponents(x), eps)
    weights = floored(context, second.marginal(y, columns.log_sums))

    seeds = [xp.zeros_like(like) + seed for like, seed in zip((x, y), operands[-2:], strict=True)]
    scale = sum(xp.sum(xp.abs(seed), axis=-1, keepdims=True) for seed in seeds)
    scale = context.where(scale == 0, 1.0, scale)
    of_f, of_g = (seed / scale for seed in seeds)

    def round_trip(q: Array) -> Array:
        return second.damped(rows.spread(first.damped(columns.spread(q), eps)), eps)

    # This guess is exact at zero weights, where the inner product is blind.
    guess = second.damped(of_g - rows.spread(first.damped(of_f, eps)), eps)
    correction = solve_symmetric(
        context,
        lambda z: z - round_trip(weights * z) / weights,
        round_trip(guess) / weights,
        weights,
    )
    q = guess + weights * correction
    return scale * first.damped(of_f - columns.spread(q), eps), scale * q
