"""`Transport`, and what it computes from the potentials on demand."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from xkern._arguments import Arguments, gather
from xkern._contract import Array
from xkern._dtypes import promote_floats, working_type
from xkern._entry import enter
from xkern._ops.shapes import broadcast_batches
from xkern._options import Options
from xkern._transport.arguments import finished
from xkern._transport.context import Context
from xkern._transport.cost import Cost
from xkern._transport.problem import Kernel, Problem, Side, most_rounding


class Setting(NamedTuple):
    """What a `Transport` remembers of its solve, arrays aside."""

    kind: type[Cost]
    settings: Hashable
    options: Options
    tol: float
    floor: bool
    iterated: bool


@dataclass(eq=False)
class Transport:
    """The outcome of `sinkhorn`, whose plan is `P = a⊗b · exp((f ⊕ g − C) / eps)`.

    `value` is the objective, in its dual form at the potentials `f` and `g`. `error` is the L1
    distance of P's marginals from the optimal ones, over the mean mass. Each of these has the
    batch's leading axes; `n_iter` is one count for the batch.

    Everything else is computed each time that it is asked for, with the options of the solve, and
    from the solve's own arguments, which must not have been overwritten since.
    """

    __module__ = "xkern"

    value: Array
    f: Array
    g: Array
    error: Array
    n_iter: int
    _converged: Array | None = field(repr=False)
    _arrays: tuple[Array | None, ...] = field(repr=False)
    """The cost's arrays; then a, b, f, g, eps, rho_a and rho_b in the working type."""
    _setting: Setting = field(repr=False, metadata={"static": True})

    @property
    def converged(self) -> Array:
        """For each problem, whether `error` is within the tolerance."""
        return enter(_converged, {}, self) if self._converged is None else self._converged

    @property
    def cost(self) -> Array:
        """`⟨P, C⟩`."""
        return enter(_cost, {}, self)

    @property
    def marginals(self) -> tuple[Array, Array]:
        """The sums of P's rows, (..., n), and of its columns, (..., m)."""
        return enter(_marginals, {}, self)

    def plan(self) -> Array:
        """P, of shape (..., n, m)."""
        return enter(_plan, {}, self)

    def apply(self, v: Array, transpose: bool = False) -> Array:
        """`P v`, or `Pᵀ v`, without forming P. `v` is (m,) or (..., m, k); with n if transposed."""
        return enter(_apply, {}, self, v, transpose)

    def map(self, x: Array | None = None) -> Array:
        """For a `PointCloud`, the mean place to which the plan sends each point, (..., n, d).

        `x` may be new points. The result is finite at any eps, and where a weight is zero.
        """
        return enter(_map, {}, self, x)


@functools.cache
def register_with_jax(cls: type) -> None:
    """Let a function that JAX transforms take and return a result of this class."""
    from jax.tree_util import register_dataclass

    # Two threads may both get here, and the second is refused.
    with contextlib.suppress(ValueError):
        register_dataclass(cls)


class _Term(NamedTuple):
    """`left_i · exp(d_i + c_j − C_ij / eps) · right_j`, where None stands for 1."""

    d: Array
    c: Array
    left: Array | None
    right: Array | None


class _Plan:
    def __init__(self, t: Transport, args: Arguments, extra: Array | None) -> None:
        library, count, setting = args.library, len(t._setting.kind.axes), t._setting
        self.value, self.error, *arrays = args.arrays[:-1]
        types = [library.dtype(x) for x in (self.value, extra) if x is not None]
        self.dtype = promote_floats(types) or args.dtype
        working = working_type(self.dtype, setting.options.compute_dtype)
        self.context = context = Context(library, args.like, working, args.options)
        self.args, self.xp, self.extra = args, context.xp, extra
        operands = [x if x is None else context.cast(x) for x in arrays[count:]]
        self.f, self.g = (x for x in operands[2:4] if x is not None)
        n, m = self.f.shape[-1], self.g.shape[-1]
        operands[:2] = (
            context.full((length,), 1 / length) if x is None else x
            for x, length in zip(operands, (n, m), strict=False)
        )
        cost = setting.kind(context, arrays[:count], setting.settings)
        self.problem = Problem(cost, (1, n, m), operands)
        self.eps, self.sides = self.problem.eps, (self.problem.first, self.problem.second)

    @functools.cached_property
    def kernel(self) -> Kernel:
        return self.problem.kernel(self.f, self.g)

    def result(self, x: Array) -> Array:
        return finished(self.args, self.context, x, self.dtype)

    def terms(self, transpose: bool = False) -> list[_Term]:
        """P as a sum. A zero weight has a derivative only as a factor, not in an exponent."""
        order = -1 if transpose else 1
        rows, columns = self.sides[transpose], self.sides[not transpose]
        x, y = (self.context.divide(z, self.eps) for z in self.kernel.potentials[::order])
        d, c, where = rows.exponents(x), columns.exponents(y), self.context.where
        terms = [_Term(d, c, None, None)]
        if self.may_vary_at_zero(rows):
            terms = [_Term(where(rows.empty, x, d), c, where(rows.empty, rows.weights, 1.0), None)]
        if self.may_vary_at_zero(columns):
            terms.append(_Term(d, where(columns.empty, y, -math.inf), None, columns.weights))
        return terms

    def may_vary_at_zero(self, side: Side) -> bool:
        if not self.context.tracks(side.weights):
            return False
        return not self.context.is_cheap_to_read(side.weights) or bool(self.xp.any(side.empty))

    def times(self, factor: Array | None, x: Array, axes: tuple[Any, ...] = ()) -> Array:
        """`factor · x`, which is 0 where the factor is."""
        if factor is None:
            return x
        factor = factor[(..., *axes)]
        return factor * self.context.where((factor == 0) & ~self.xp.isfinite(x), 0.0, x)

    def apply(self, v: Array, transpose: bool) -> Array:
        cost = self.kernel.costs[transpose]
        first, *corrections = self.terms(transpose)
        total = self.times(first.left, cost.apply(first.d, first.c, v, self.eps), (None,))
        for term in corrections:
            zero = self.times(term.right, v, (None,))
            total = total + self.zeros(cost.apply(term.d, term.c, zero, self.eps))
        return total

    def zeros(self, x: Array) -> Array:
        """Sums that are 0 but for an overflow before the factor 0."""
        return self.context.where(self.xp.isnan(x), 0.0, x)

    def marginal(self, transpose: bool) -> Array:
        length = (self.f if transpose else self.g).shape[-1]
        return self.apply(self.context.full((length, 1), 1.0), transpose)[..., 0]


@contextlib.contextmanager
def _opened(options: Options, t: Transport, name: str = "", extra: Any = None) -> Iterator[_Plan]:
    values = (t.value, t.error, *t._arrays, extra)
    options = t._setting.options._replace(explain=options.explain, progress=False)
    names = ("the plan", *(f"its array {at}" for at in range(len(values) - 2)))
    args = gather((*names, name), values, options, arithmetic=True)
    with Context(args.library, args.like, args.working, args.options).computing():
        yield _Plan(t, args, args.arrays[-1])


def _converged(options: Options, t: Transport) -> Array:
    with _opened(options, t) as p:
        error, tolerance = p.context.cast(p.error), p.context.full((), t._setting.tol)
        if t._setting.floor:
            floor = p.problem.floor(p.f, p.g, p.eps, p.problem.cost.bounds())
            tolerance = p.context.at_least(floor, t._setting.tol)
        limit = most_rounding(t._setting.kind, t._setting.tol, t._setting.floor)
        sound = p.xp.isfinite(p.value) & ~(p.problem.rounding(p.f, p.g) > limit)
        return finished(p.args, p.context, (error <= tolerance) & sound, "bool")


def _cost(options: Options, t: Transport) -> Array:
    with _opened(options, t) as p:
        xp, where, ((cost, transposed), _, offset, _) = p.xp, p.context.where, p.kernel
        first, *corrections = p.terms()
        total = xp.sum(p.times(first.left, cost.row_costs(first.d, first.c, p.eps)), axis=-1)
        for term in corrections:
            costs = transposed.row_costs(term.c, term.d, p.eps)
            total = total + xp.sum(p.times(term.right, costs), axis=-1)
        if offset is not None:
            # The last update gave the columns these sums, and the offset would magnify rounding.
            known = p.problem.balanced and t._setting.iterated
            sums = where(p.g == math.inf, 0.0, p.sides[1].weights) if known else p.marginal(True)
            total = total + offset * xp.sum(sums, axis=-1)
        return p.result(where(xp.isnan(p.value), math.nan, total))


def _marginals(options: Options, t: Transport) -> tuple[Array, Array]:
    with _opened(options, t) as p:
        return p.result(p.marginal(False)), p.result(p.marginal(True))


def _plan(options: Options, t: Transport) -> Array:
    with _opened(options, t) as p:
        cost, (first, *corrections) = p.kernel.costs[0], p.terms()
        total = p.times(first.left, cost.plan(first.d, first.c, p.eps), (None,))
        for term in corrections:
            total = total + p.times(
                term.right, cost.plan(term.d, term.c, p.eps), (None, slice(None))
            )
        return p.result(total)


def _apply(options: Options, t: Transport, v: Any, transpose: bool) -> Array:
    if v is None:
        raise TypeError("v is None; expected an array of shape (m,) or (..., m, k)")
    with _opened(options, t, "v", v) as p:
        v, (axis, potential) = p.context.cast(p.extra), ("n", p.f) if transpose else ("m", p.g)
        length = potential.shape[-1]
        if v.ndim == 0 or v.shape[-min(v.ndim, 2)] != length:
            raise ValueError(
                f"v has shape {tuple(v.shape)} but the plan has {axis} = {length}; expected "
                f"({axis},) or (..., {axis}, k): use v[..., None] for a batch of vectors"
            )
        broadcast_batches({"the plan": p.value.shape, "v": v.shape[:-2]})
        if v.ndim == 1:
            return p.result(p.apply(v[:, None], bool(transpose))[..., 0])
        return p.result(p.apply(v, bool(transpose)))


def _map(options: Options, t: Transport, x: Any) -> Array:
    with _opened(options, t, "x", x) as p:
        context, xp, cost, columns = p.context, p.xp, p.problem.cost, p.sides[1]
        if (y := cost.targets()) is None:
            raise TypeError(
                "map needs the cost to be a PointCloud; for points y of your own, use "
                "t.apply(y) / t.marginals[0][..., None]"
            )
        if p.extra is not None:
            cost.check([p.extra.shape, y.shape], cost.settings)
            broadcast_batches({"the plan": p.value.shape, "x": p.extra.shape[:-2]})
            cost = cost.with_sources(p.extra)
        eps = _resolvable(p, cost)
        scaled = context.divide(p.g, eps)
        c = columns.exponents(scaled)
        d = context.library.detach(-cost.log_apply(c, eps))
        y = context.cast(y)
        y = xp.concat([y, xp.ones_like(y[..., :1])], axis=-1)
        sums = cost.apply(d, c, y, eps)
        if p.may_vary_at_zero(columns):
            c = context.where(columns.empty, scaled, -math.inf)
            sums = sums + p.zeros(cost.apply(d, c, columns.weights[..., None] * y, eps))
        return p.result(sums[..., :-1] / sums[..., -1:])


def _resolvable(p: _Plan, cost: Cost) -> Array:
    """eps, or the rounding of the exponents' numerators if that is more: it would overflow."""
    xp, context = p.xp, p.context
    if math.prod(p.value.shape) == 0 or cost.arrays[0].shape[-2] == 0:
        return p.eps
    size = context.library.detach(cost.bounds()[1] + p.sides[1].largest(p.g))
    least = xp.max(context.where(xp.isfinite(size), size, 0.0)) * context.precision / 2
    return xp.where(least > p.eps, least, p.eps)
