"""A batch of transport problems, and Sinkhorn's iteration on it in array code.

Arrays have one batch axis, of length 1 if shared. docs/transport-primitives.md has the formulas.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from xkern._contract import Array
from xkern._transport.context import Context
from xkern._transport.cost import Cost

LOOSEST_TOLERANCE = 0.1
"""The rounding floor raises no tolerance beyond this."""


def most_rounding(kind: type[Cost], tol: float, floor: bool) -> float:
    """The rounding of the exponents beyond which an error within the tolerance proves nothing.

    An iteration can come to rest on its own rounding, where it measures no error at all. The true
    error is then about half of the rounding, and more where costs are themselves computed.
    """
    return (4.0 if kind.exact else 1.6) * (1 / 16 if floor else tol)


def rounding_bound(
    ranges: Iterable[tuple[float, float]], eps: float, rhos: Sequence[float | None] = (None, None)
) -> float:
    """A quick bound on `Problem.rounding`, in units of ε, from the extremes of f and of g."""
    total, share = 0.0, 1
    for (least, greatest), rho in zip(ranges, rhos, strict=True):
        size = max(-least, greatest)
        if rho is not None:
            # One side may have twice the mean mass.
            size, share = size * math.exp(min(-least / rho, 700.0)), 2
        total += size
    return share * total / eps if eps > 0 else math.inf


class Solution(NamedTuple):
    f: Array
    g: Array
    value: Array
    error: Array


class Kernel(NamedTuple):
    """A plan's cost, its transpose and its potentials, less constants that cancel in the plan."""

    costs: tuple[Cost, Cost]
    potentials: tuple[Array, Array]
    offset: Array | None
    """What was taken from the cost."""
    shares: tuple[Array, Array] | None = None
    """What was taken from each potential."""


class Side:
    """One marginal, with the cost from its support to the other's."""

    def __init__(
        self, cost: Cost, weights: Array, rho: Array | None, uniform: bool = False
    ) -> None:
        self.cost, self.weights, self.rho = cost, weights, rho
        # The logarithm of a symbolic length would fix it.
        self._uniform = uniform and type(weights.shape[-1]) is int and weights.shape[-1] > 0
        self.context, self.xp = cost.context, cost.context.xp
        self.empty = weights == 0
        self.log_weights = self.xp.log(self.context.where(self.empty, 1.0, weights))

    def exponents(self, x: Array) -> Array:
        """`x + log(weights)`: −inf at a zero weight, whatever `x` is."""
        if self._uniform:
            return x - math.log(self.weights.shape[-1])
        return self.context.where(self.empty, -math.inf, x + self.log_weights)

    def damped(self, x: Array, eps: Array) -> Array:
        """`τ·x`. Rounding a τ near 1 would move every potential the same way."""
        if self.rho is None:
            return x
        rest = self.context.finite(x)
        near = x - rest * (eps / (eps + self.rho))
        return self.context.where(eps < self.rho, near, x / (1 + eps / self.rho))

    def utility(self, potential: Array) -> Array:
        """φ, by which a potential enters the dual objective."""
        return potential if self.rho is None else -self.rho * self.xp.expm1(-potential / self.rho)

    def total_utility(self, potential: Array) -> Array:
        """`Σ weights · φ`, which may be finite though φ overflows."""
        context = self.context
        if self.rho is None:
            return context.dot(self.weights, potential)
        # There the 1 of `expm1` is far below the last place.
        steep = potential < -64 * self.rho
        heavy = self.xp.sum(context.where(steep, self.target(potential), 0.0), axis=-1)
        mild = self.utility(context.where(steep, 0.0, potential))
        return context.dot(self.weights, mild) - self.rho * heavy

    def target(self, potential: Array) -> Array:
        """The marginal of the optimal plan, if `potential` is optimal."""
        if self.rho is None:
            return self.weights
        return self.xp.exp(self.exponents(-potential / self.rho))

    def marginal(self, x: Array, log_sums: Array) -> Array:
        """The plan's marginal, from the potential over eps and the log of the kernel's sums."""
        exponent = self.context.where(log_sums == -math.inf, -math.inf, x + log_sums)
        return self.xp.exp(self.exponents(exponent))

    def log_mass(self, potential: Array) -> Array:
        """The logarithm of the sum of `target`."""
        xp = self.xp
        if self.rho is None:
            return xp.log(xp.sum(self.weights, axis=-1))
        exponents = self.exponents(-potential / self.rho)
        peak = xp.max(exponents, axis=-1, keepdims=True)
        return peak[:, 0] + xp.log(xp.sum(xp.exp(exponents - peak), axis=-1))

    def largest(self, potential: Array) -> Array:
        """The greatest finite magnitude at a positive weight."""
        size = self.xp.abs(potential)
        return self.xp.max(self.context.where(self.empty | self.xp.isinf(size), 0.0, size), axis=-1)


def matched(context: Context, a: Array, b: Array) -> Array:
    """`b` with the mass of `a`."""
    masses = [context.xp.sum(x, axis=-1, keepdims=True) for x in (a, b)]
    return b * (masses[0] / masses[1])


def relaxed(context: Context, old: Array, new: Array, gain: Array) -> Array:
    """A step past `new`, by `gain` times the way from `old` when that is short."""
    xp, step = context.xp, new - old
    step = context.where(xp.isfinite(step), step, 0.0)
    return new + xp.log1p(gain * xp.copysign(xp.expm1(-xp.abs(step)), step))


class Problem:
    """Built from the operands of the primitives that follow the cost's arrays."""

    def __init__(self, cost: Cost, sizes: Sequence[int], operands: Sequence[Array | None]) -> None:
        self.context = context = cost.context
        self.xp, self.cost = context.xp, cost
        self.batch, n, m = sizes
        a, b, self.f, self.g, eps, rho_a, rho_b = operands[:7]
        self.eps: Array = eps
        self.a = context.full((1, n), 1 / n) if a is None else a
        self.b = context.full((1, m), 1 / m) if b is None else b
        self.balanced = rho_a is None and rho_b is None
        self.first = Side(cost, self.a, rho_a, uniform=a is None)
        uniform = b is None and (a is None or not self.balanced)
        b = matched(context, self.a, self.b) if self.balanced and not uniform else self.b
        self.second = Side(cost.transposed(), b, rho_b, uniform)
        self.masses = self.xp.sum(self.a, axis=-1), self.xp.sum(b, axis=-1)

    def start(self) -> tuple[Array, Array]:
        """The given potentials, or zeros, for every problem of the batch."""
        f, g = (self.context.full((self.batch, x.shape[-1]), 0.0) for x in (self.a, self.b))
        return (f if self.f is None else f + self.f), (g if self.g is None else g + self.g)

    def valid(self, slack: float) -> Array:
        xp = self.xp
        first, second = self.masses[0], xp.sum(self.b, axis=-1)
        valid = xp.all(self.a >= 0, axis=-1) & xp.all(self.b >= 0, axis=-1)
        for x in (first + second, self.eps, self.first.rho, self.second.rho):
            valid = valid if x is None else valid & (x > 0) & (x < math.inf)
        if self.balanced:
            valid = valid & (xp.abs(first - second) <= slack * xp.maximum(first, second))
        return xp.broadcast_to(valid, (self.batch,))

    def iterate(self, steps: int, omega: Array | None) -> Solution:
        """`steps` iterations from `start`, and their outcome."""
        context, first, second, eps = self.context, self.first, self.second, self.eps
        gains = [
            None if omega is None else context.where(side.empty, 0.0, omega[:, None] - 1)
            for side in (first, second)
        ]

        f, g = self.start()
        # A start shows what constant the costs carry, whose rounding would keep the error high.
        costs, start, _, shares = self._as_given(f, g) if self.g is None else self.kernel(f, g)
        sides = first, second

        def log_sums(at: int, other: Array) -> Array:
            return costs[at].log_apply(sides[1 - at].exponents(other), eps)

        def update(at: int, old: Array, sums: Array) -> Array:
            side, gain = sides[at], gains[at]
            new = side.damped(-sums, eps)
            if shares and side.rho is not None:
                new = new - shares[at] / (eps + side.rho)
            return new if gain is None else relaxed(context, old, new, gain)

        def step(state: tuple[Array, ...]) -> tuple[Array, ...]:
            x = update(0, state[0], log_sums(0, state[1]))
            columns = log_sums(1, x)
            return x, update(1, state[1], columns), columns

        x, y = start[0] / eps, start[1] / eps
        if steps:
            x, y, columns = context.repeat(steps, step, (x, y, y))
            f, g = (x * eps + shares[0], y * eps + shares[1]) if shares else (x * eps, y * eps)
        else:
            columns = log_sums(1, x)
        r, c = first.marginal(x, log_sums(0, y)), second.marginal(y, columns)
        return Solution(f, g, self._value(f, g, r), self._error(f, g, r, c))

    def symmetric_guess(self, steps: int, tol: float) -> Array:
        """For equal sides, a potential that is nearly optimal for both, after at most `steps`.

        Each halves the distance, however slowly the alternating iteration would converge.
        """
        context, xp, side, eps = self.context, self.xp, self.first, self.eps

        def step(state: tuple[Array, Array]) -> tuple[Array, Array]:
            x, left = state
            new = (x - side.damped(side.cost.log_apply(side.exponents(x), eps), eps)) / 2
            moving = xp.any(context.dot(side.weights, xp.abs(new - x)) > tol / 2 * self.masses[0])
            return new, context.where(moving, left - 1, 0.0)

        start = self.start()[0], context.full((), float(steps))
        return eps * context.loop(lambda state: state[1] > 0, step, start)[0]

    def shifted(self, f: Array, g: Array) -> tuple[Array, Array]:
        """The same plan with the best constant moved from `g` to `f`, or else centred."""
        context, xp, first, second = self.context, self.xp, self.first, self.second
        if self.balanced:
            gap = context.dot(second.weights, g) - context.dot(first.weights, f)
            shift = gap / (2 * self.masses[0])
        else:
            gap = first.log_mass(f) - second.log_mass(g)
            gap = context.where(xp.abs(gap) > 8 * context.precision, gap, 0.0)
            shift = gap / sum(1 / side.rho for side in (first, second) if side.rho is not None)
        shift = context.where(xp.isfinite(shift), shift, 0.0)[:, None]
        return f + shift, g - shift

    def kernel(self, f: Array, g: Array) -> Kernel:
        """A constant in the costs would add its rounding, over eps, to every exponent."""
        context, xp, detach = self.context, self.xp, self.context.library.detach
        if self._are_small(f, g):
            return self._as_given(f, g)
        sides = zip((self.first, self.second), (f, g), self.masses, strict=True)
        means = [detach(context.dot(s.weights, context.finite(x)) / mass) for s, x, mass in sides]
        if (lowered := self.cost.lowered(means[0] + means[1])) is None:
            return self._as_given(f, g)
        cost, offset = lowered
        share = means[1] / context.where(offset == 0, math.inf, offset)
        share = context.at_most(context.where(share > 0, share, 0.0), 1.0)
        # Subtracting twice makes the two parts add up to the offset exactly.
        first = offset - share * offset
        second = offset - first
        shares = first[..., None], second[..., None]
        potentials, offset = (f - shares[0], g - shares[1]), xp.broadcast_to(offset, first.shape)
        return Kernel((cost, cost.transposed()), potentials, offset, shares)

    def floor(self, f: Array, g: Array, eps: Array, bounds: Sequence[Array]) -> Array:
        """The error that rounding alone may leave."""
        xp = self.xp
        potentials = self.first.largest(f) + self.second.largest(g)
        size = xp.maximum(xp.abs(bounds[0]), xp.abs(bounds[1]))
        # A cost far above the potentials carries no mass, so its rounding is harmless.
        size = xp.minimum(size, 4 * potentials) if self.cost.exact else size
        size = size if self.balanced else xp.maximum(size, potentials)
        return self.context.at_most(self.context.precision * size / eps, LOOSEST_TOLERANCE)

    def rounding(self, f: Array, g: Array) -> Array:
        """The mean rounding of the plan's exponents, weighted by the mass that they carry."""
        context = self.context
        first, second = (
            context.dot(side.target(x), self.xp.abs(context.finite(x)))
            for side, x in ((self.first, f), (self.second, g))
        )
        mass = (self.masses[0] + self.masses[1]) / 2
        return context.precision * (first + second) / mass / self.eps

    def _as_given(self, f: Array, g: Array) -> Kernel:
        return Kernel((self.cost, self.second.cost), (f, g), None)

    def _are_small(self, f: Array, g: Array) -> bool:
        """Whether the potentials are known to hold no constant that is worth taking out."""
        context = self.context
        library = context.library
        arrays = [library.detach(x) for x in (f, g, self.eps)]
        if not (math.prod(f.shape) and all(map(context.is_cheap_to_read, arrays))):
            return False

        def are_small(f: Array, g: Array, eps: Array) -> bool:
            return rounding_bound(map(library.extremes, (f, g)), float(eps)) <= 64

        return library.decide(are_small, *arrays)

    def _value(self, f: Array, g: Array, r: Array) -> Array:
        gain = self.first.total_utility(f) + self.second.total_utility(g)
        return gain - self.eps * (self.xp.sum(r, axis=-1) - self.masses[0] * self.masses[1])

    def _error(self, f: Array, g: Array, r: Array, c: Array) -> Array:
        gaps = (r - self.first.target(f), c - self.second.target(g))
        rows, columns = (self.xp.sum(self.xp.abs(gap), axis=-1) for gap in gaps)
        return (rows + columns) / ((self.masses[0] + self.masses[1]) / 2)
