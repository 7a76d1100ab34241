"""The body of `barycenter`, its result and its primitive."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from xkern._call import Primitive
from xkern._contract import Array, Spec
from xkern._ops.shapes import broadcast_batches
from xkern._options import Options
from xkern._transport.arguments import (
    Inputs,
    Stopping,
    check_length,
    collect,
    require_symmetry,
    run_solver,
)
from xkern._transport.barycenter_derivative import derivative
from xkern._transport.composition import composed
from xkern._transport.context import Context
from xkern._transport.cost import Cost
from xkern._transport.failures import explain_failure, warn_unconverged
from xkern._transport.problem import most_rounding
from xkern._transport.projections import STATE_AXES, Projections, operand_axes
from xkern._transport.result import register_with_jax
from xkern._transport.waiting import take_report


@dataclass(eq=False)
class Barycenter:
    """The outcome of `barycenter`.

    `histogram` has the mean mass of the histograms given. `error` is the largest L1 distance of
    one plan's marginals from its histogram and the barycenter, over that mass; with `debias` it
    includes how far the debiasing is from optimal. It and `converged` have the batch's leading
    axes, and `n_iter` is one count for the batch.
    """

    __module__ = "xkern"

    histogram: Array
    error: Array
    converged: Array
    n_iter: int


def solve(
    options: Options,
    cost: Any,
    histograms: Any,
    weights: Any,
    eps: Any,
    debias: bool,
    stopping: Stopping,
) -> Barycenter:
    stopping.check(least=1)
    if histograms is None:
        raise TypeError("histograms is None; expected an array of shape (..., k, n)")
    given = {"histograms": histograms, "weights": weights, "eps": eps}
    inputs = collect(options, cost, given, ["histograms"])
    context, xp, library = inputs.context, inputs.context.xp, inputs.context.library
    histograms, weights = _checked(inputs)
    batches = {"histograms": histograms.shape[:-2], "weights": weights.shape[:-1]}
    batch = broadcast_batches(inputs.cost_batches() | batches)
    with context.computing():
        own: Sequence[Array | None] = [None] * len(inputs.arrays)
        if debias:
            require_symmetry(inputs, stopping, "debiasing")
            own = inputs.cost().self_costs()[1].arrays
        masses, shares = xp.sum(histograms, axis=-1, keepdims=True), weights
        if inputs.others["weights"] is not None:
            total = xp.sum(weights, axis=-1, keepdims=True)
            usable = xp.all(weights >= 0, axis=-1, keepdims=True) & (total < math.inf)
            shares = weights / context.where(usable, total, math.nan)
        checked = inputs.others["eps"]
        # A number has been checked, but a tiny one may round to 0.
        if not (isinstance(eps, int | float) and eps > 1e-30):
            checked = context.where(checked > 0, checked, math.nan)
        normalised = histograms / _valid_masses(inputs, stopping, histograms, masses)
        operands = [*inputs.arrays, *own, normalised, shares, checked]
        steps = None if stopping.n_iter is None else int(stopping.n_iter)
        params = stopping.params(context.working) | {"debias": bool(debias), "steps": steps}
        params["most_rounding"] = most_rounding(inputs.kind, *stopping.tolerance(context.working))
        found, _, _, error, converged, counts = run_solver(
            inputs,
            _primitive(inputs.kind),
            operands,
            batch,
            ("bool", "int32"),
            params,
            may_wait=inputs.may_wait(stopping),
        )
        n_iter = steps or take_report() or _review(inputs, error, converged, counts)
        if library.name == "jax":
            register_with_jax(Barycenter)
        return Barycenter(
            inputs.result(found * xp.mean(masses, axis=-2)),
            inputs.result(library.detach(error)),
            inputs.args.restore(converged),
            n_iter,
        )


def _checked(inputs: Inputs) -> tuple[Array, Array]:
    """The histograms and their weights."""
    histograms, weights, (n, m) = (*map(inputs.others.get, ("histograms", "weights")), inputs.sizes)
    assert histograms is not None
    check_length("histograms", histograms, n, f"the cost is {n} × {m}", "k, n")
    if histograms.ndim < 2 or (count := histograms.shape[-2]) == 0:
        raise ValueError(
            f"histograms has shape {tuple(histograms.shape)}; expected (..., k, n) with k ≥ 1: "
            "stack the histograms as rows"
        )
    if weights is None:
        return histograms, inputs.context.full((count,), 1 / count)
    check_length("weights", weights, count, f"there are {count} histograms", "k")
    return histograms, weights


def _valid_masses(inputs: Inputs, stopping: Stopping, histograms: Array, masses: Array) -> Array:
    """`masses`, with NaN for all the histograms of a barycenter if any is invalid."""
    context, xp, library = inputs.context, inputs.context.xp, inputs.context.library
    if math.prod(masses.shape) and inputs.may_read(stopping):
        # Looking takes far fewer operations than marking does.
        least, greatest = library.extremes(masses)
        agree = 0 < least <= greatest < math.inf and greatest - least < inputs.slack * least / 2
        if agree and float(xp.min(library.detach(histograms))) >= 0:
            return masses
    valid = _masses_agree(inputs, masses[..., 0]) & xp.all(histograms >= 0, axis=(-2, -1))
    return context.where(valid[..., None, None], masses, math.nan)


def _masses_agree(inputs: Inputs, masses: Array) -> Array:
    xp = inputs.context.xp
    least, greatest = xp.min(masses, axis=-1), xp.max(masses, axis=-1)
    return (greatest - least <= inputs.slack * greatest) & (least > 0) & (greatest < math.inf)


def _review(inputs: Inputs, error: Array, converged: Array, counts: Array) -> Any:
    """The count of iterations. Raises or warns if a problem was not solved, where it may."""
    context, xp, library = inputs.context, inputs.context.xp, inputs.context.library
    if math.prod(counts.shape) == 0:
        return 0
    if not library.concrete(count := xp.max(counts) if counts.ndim else counts):
        return count
    if not (xp.all(converged) if counts.ndim else converged):
        explain_failure(inputs, ["histograms", "weights"], balanced=True)
        histograms, weights = map(library.detach, _checked(inputs))
        masses = xp.sum(histograms, axis=-1)
        if not xp.all(_masses_agree(inputs, masses)):
            raise ValueError(
                f"histograms has masses from {float(xp.min(masses)):.8g} to "
                f"{float(xp.max(masses)):.8g}; those of one barycenter must be equal and positive: "
                "normalise them"
            )
        if xp.any(xp.sum(weights, axis=-1) == 0):
            raise ValueError("weights sums to 0; expected some positive weight")
        warn_unconverged(context, "barycenter", converged, error, int(count))
    return int(count)


@functools.cache
def _primitive(kind: type[Cost]) -> Primitive:
    def body(context: Context, spec: Spec, batch: int, operands: Sequence[Any]) -> Sequence[Array]:
        params = spec.params
        problem = Projections(kind, context, params["settings"], params["debias"], operands)
        return problem.solve(batch, spec.sizes["m"], params)

    results = (*STATE_AXES, *[("g",)] * 3)
    rule = functools.partial(derivative, kind)
    return composed(f"{kind.prefix}_barycenter", operand_axes(kind), results, body, derivative=rule)
