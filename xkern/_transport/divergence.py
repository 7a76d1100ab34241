"""The body of `sinkhorn_divergence`.

Each of its three values holds `eps·Σa·Σb`. These terms cancel, but their rounding would swamp the
divergence of large masses. So heavy weights are divided before they are solved for, which changes
the iterates and the values in a known way.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

from xkern._contract import Array
from xkern._options import Options
from xkern._output import Output
from xkern._transport.arguments import INIT, Inputs, Stopping, penalties, require_symmetry
from xkern._transport.context import Context
from xkern._transport.sinkhorn import (
    Outcome,
    batch_of,
    collect_problems,
    review,
    run_problems,
)

_HEAVIEST = 16.0
"""The largest mass that is solved for."""


def solve(
    options: Options, cost: Any, a: Any, b: Any, eps: Any, rho: Any, stopping: Stopping, out: Any
) -> Array:
    rhos = penalties(rho)
    first, second = rhos.values()
    if first is not second and not (isinstance(first, int | float) and first == second):
        raise ValueError(f"rho is {rho!r}; expected one number, as a divergence is symmetric")
    inputs = collect_problems(options, cost, a, b, eps, rhos, None, stopping)
    args, context = inputs.args, inputs.context
    output = None if out is None else Output(args, out, batch_of(inputs), args.dtype)
    with context.computing():
        result = _divergence(inputs, stopping)
        if output is None:
            return inputs.result(result)
        return output.assign(context.cast(result, args.dtype))


def _divergence(inputs: Inputs, stopping: Stopping) -> Array:
    context, xp, given = inputs.context, inputs.context.xp, inputs.others
    require_symmetry(inputs, stopping, "a divergence")
    if all(given[name] is None for name in ("a", "b", "rho_a")):
        return _of_uniform_weights(inputs, stopping)
    weights = [
        context.full((n,), 1 / n) if given[name] is None else given[name]
        for name, n in zip("ab", inputs.sizes, strict=True)
    ]
    masses = [xp.sum(x, axis=-1) for x in weights]
    scales = _scales(inputs, stopping, masses)
    if scales:
        weights = [x / scale[..., None] for x, scale in zip(weights, scales, strict=True)]
        masses = [xp.sum(x, axis=-1) for x in weights]
    eps, rho, outcomes, values = given["eps"], given["rho_a"], [], []
    for term, i, j in _terms(inputs, weights):
        if rho is None:
            outcomes.append(run_problems(term, stopping, symmetric=i == j))
            values.append(outcomes[-1].value)
        else:
            logs = [xp.log(scales[at]) for at in (i, j)] if scales else []
            outcome, value = _unbalanced(term, stopping, i == j, (masses[i], masses[j]), logs)
            outcomes.append(outcome)
            values.append(value)
    if stopping.n_iter is None:
        review("sinkhorn_divergence", inputs, outcomes)
    across, first, second = values
    if rho is not None:
        return across - first / 2 - second / 2
    # The value that b would have had with the mass of a, without a solve for each such mass.
    ratio = masses[0] / masses[1]
    second = ratio * second + eps * masses[0] * (masses[0] - masses[1] - xp.log(ratio))
    divergence = across - first / 2 - second / 2
    return scales[0] * divergence if scales else divergence


def _of_uniform_weights(inputs: Inputs, stopping: Stopping) -> Array:
    """All masses are 1, so nothing needs scaling."""
    outcomes = [
        run_problems(x, stopping, symmetric=i == j) for x, i, j in _terms(inputs, [None] * 2)
    ]
    if stopping.n_iter is None:
        review("sinkhorn_divergence", inputs, outcomes)
    across, first, second = (outcome.value for outcome in outcomes)
    return across - first / 2 - second / 2


def _terms(inputs: Inputs, weights: Sequence[Array | None]) -> Iterator[tuple[Inputs, int, int]]:
    """The three problems, each with the two sides that it lies between."""
    arrays = inputs.arrays, *(own.arrays for own in inputs.cost().self_costs())
    for own, (i, j) in zip(arrays, ((0, 1), (0, 0), (1, 1)), strict=True):
        others = inputs.others | {"a": weights[i], "b": weights[j]}
        sizes = inputs.sizes[i], inputs.sizes[j]
        yield inputs._replace(arrays=own, others=others, sizes=sizes), i, j


def _scales(inputs: Inputs, stopping: Stopping, masses: Sequence[Array]) -> list[Array]:
    """What each side's weights are divided by; nothing if all are known to be light."""
    context, xp = inputs.context, inputs.context.xp
    masses = [context.library.detach(mass) for mass in masses]
    if math.prod(batch_of(inputs)) == 0 or all(inputs.others[name] is None for name in "ab"):
        return []
    if inputs.may_read(stopping) and not any(xp.any(mass > _HEAVIEST) for mass in masses):
        return []
    if inputs.others["rho_a"] is None:
        masses = [_common(context, *masses)] * 2
    return [context.where((x > _HEAVIEST) & (x < math.inf), x / _HEAVIEST, 1.0) for x in masses]


def _common(context: Context, first: Array, second: Array) -> Array:
    """Masses that should be equal, with length 1 along every axis on which either is shared."""
    least = context.xp.minimum(first, second)
    shapes = [(1,) * (least.ndim - x.ndim) + tuple(x.shape) for x in (first, second)]
    axes = tuple(at for at, pair in enumerate(zip(*shapes, strict=True)) if pair[0] != pair[1])
    usable = context.where(least < math.inf, least, 0.0)
    return context.xp.max(usable, axis=axes, keepdims=True) if axes else usable


def _unbalanced(
    term: Inputs,
    stopping: Stopping,
    symmetric: bool,
    masses: tuple[Array, Array],
    logs: Sequence[Array],
) -> tuple[Outcome, Array]:
    """Also the value less `eps·Σa·Σb`, before the weights were divided by `exp(logs)`."""
    xp, eps, rho = term.context.xp, term.others["eps"], term.others["rho_a"]
    if not logs:
        outcome = run_problems(term, stopping, symmetric)
        return outcome, outcome.value - eps * masses[0] * masses[1]
    # The logarithms of how much more the marginals shrink than the weights do.
    mean, half_gap = (logs[0] + logs[1]) / 2, (logs[1] - logs[0]) / 2
    excess = mean * eps / (eps + 2 * rho)
    gains = excess + half_gap, excess - half_gap
    if stopping.n_iter is not None:
        starts = (term.context.library.detach(rho * gain)[..., None] for gain in gains)
        for name, start, length in zip(INIT, starts, term.sizes, strict=True):
            term.others[name] = xp.broadcast_to(start, (*start.shape[:-1], length))
    outcome = run_problems(term, stopping, symmetric)
    value = xp.exp(mean + excess) * (outcome.value - eps * masses[0] * masses[1])
    for mass, log, gain in zip(masses, logs, gains, strict=True):
        value = value - rho * xp.expm1(gain) * xp.exp(log) * mass
    return outcome, value
