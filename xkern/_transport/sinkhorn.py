"""The bodies of `sinkhorn` and `sinkhorn_divergence`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xkern._call import Shape
from xkern._contract import Array
from xkern._ops.shapes import broadcast_batches
from xkern._options import Options
from xkern._output import Output
from xkern._transport.arguments import (
    Inputs,
    Stopping,
    check_length,
    collect,
    explain_failure,
    penalties,
    require_symmetry,
    run_solver,
    warn_unconverged,
)
from xkern._transport.primitives import primitives
from xkern._transport.result import Setting, Transport, register_with_jax

_RHOS = ("rho_a", "rho_b")
_INIT = ("init[0]", "init[1]")
_HEAVY = 1024
"""The mass from which a divergence is solved at a smaller scale."""


class _Outcome(NamedTuple):
    f: Array
    g: Array
    value: Array
    error: Array
    converged: Array | None = None
    n_iter: Array | None = None


def solve(
    options: Options, cost: Any, a: Any, b: Any, eps: Any, rho: Any, init: Any, stopping: Stopping
) -> Transport:
    inputs = _collect(options, cost, a, b, eps, penalties(rho), init, stopping)
    args, context, library, given = inputs.args, inputs.context, inputs.args.library, inputs.others
    outcome, n_iter = _run(inputs, stopping), stopping.n_iter
    if n_iter is None:
        with context.computing():
            n_iter = _review("sinkhorn", inputs, [outcome])
    held = [*inputs.arrays, given["a"], given["b"], outcome.f, outcome.g]
    held += [given[name] for name in ("eps", *_RHOS)]
    if not context.tracks(outcome.f):
        # Or a later call with gradients on would see the arguments, but not their effect on f.
        held = [library.detach(x) if getattr(x, "requires_grad", False) else x for x in held]
    if library.name == "jax":
        register_with_jax(Transport)
    params = stopping.params(context.working)
    return Transport(
        inputs.result(outcome.value),
        inputs.result(outcome.f),
        inputs.result(outcome.g),
        inputs.result(library.detach(outcome.error)),
        n_iter,
        None if outcome.converged is None else args.restore(outcome.converged),
        tuple([None if x is None else args.restore(x) for x in held]),
        Setting(
            inputs.kind,
            inputs.settings,
            options,
            params["tol"],
            params["floor"],
            iterated=stopping.n_iter != 0,
        ),
    )


def divergence(
    options: Options, cost: Any, a: Any, b: Any, eps: Any, rho: Any, stopping: Stopping, out: Any
) -> Array:
    rhos = penalties(rho)
    first, second = rhos.values()
    if first is not second and not (isinstance(first, int | float) and first == second):
        raise ValueError(f"rho is {rho!r}; expected one number, as a divergence is symmetric")
    inputs = _collect(options, cost, a, b, eps, rhos, None, stopping)
    args, context = inputs.args, inputs.context
    output = None if out is None else Output(args, out, _batch(inputs), args.dtype)
    with context.computing():
        result = _divergence(inputs, stopping)
        if output is None:
            return inputs.result(result)
        return output.assign(context.cast(result, args.dtype))


def _divergence(inputs: Inputs, stopping: Stopping) -> Array:
    """Each value holds `eps·Σa·Σb`, whose rounding would swamp the divergence of large masses.

    Scaling both weights by k scales the divergence by a power of k, so such masses are divided.
    """
    context, xp, given = inputs.context, inputs.context.xp, inputs.others
    require_symmetry(inputs, stopping, "a divergence")
    a, b, eps, rho = (given[name] for name in ("a", "b", "eps", "rho_a"))
    # Unbalanced iterates, unlike their limit, do not scale.
    scales = rho is None or stopping.n_iter is None
    if a is None or b is None or not scales or math.prod(_batch(inputs)) == 0:
        return _three_solves(inputs, inputs, stopping)
    mass = context.library.detach(xp.min(xp.sum(a, axis=-1) + xp.sum(b, axis=-1))) / 2
    scale = context.where((mass > _HEAVY) & (mass < math.inf), mass, 1.0)
    light = inputs._replace(others=given | {"a": a / scale, "b": b / scale})
    factor = scale if rho is None else scale * xp.exp(xp.log(scale) * eps / (eps + 2 * rho))
    return factor * _three_solves(light, inputs, stopping)


def _three_solves(inputs: Inputs, original: Inputs, stopping: Stopping) -> Array:
    """The divergence of `inputs`. An error message describes `original`."""
    context, xp, given = inputs.context, inputs.context.xp, inputs.others
    outcomes = [_run(inputs, stopping)]
    a, b = (
        context.full((n,), 1 / n) if given[name] is None else given[name]
        for name, n in zip("ab", inputs.sizes, strict=True)
    )
    for own, weights, n in zip(inputs.cost().self_costs(), (a, b), inputs.sizes, strict=True):
        others = given | {"a": weights, "b": weights}
        alone = inputs._replace(arrays=own.arrays, others=others, sizes=(n, n))
        outcomes.append(_run(alone, stopping, symmetric=True))
    if stopping.n_iter is None:
        _review("sinkhorn_divergence", original, outcomes)
    across, first, second = (outcome.value for outcome in outcomes)
    mass_a, mass_b, eps = xp.sum(a, axis=-1), xp.sum(b, axis=-1), given["eps"]
    if given["rho_a"] is not None:
        return across - first / 2 - second / 2 + eps / 2 * (mass_a - mass_b) ** 2
    # The value that b would have had with the mass of a, without a solve for each such mass.
    ratio = mass_a / mass_b
    second = ratio * second + eps * mass_a * (mass_a - mass_b - xp.log(ratio))
    return across - first / 2 - second / 2


def _collect(
    options: Options,
    cost: Any,
    a: Any,
    b: Any,
    eps: Any,
    rhos: Mapping[str, Any],
    init: Any,
    stopping: Stopping,
) -> Inputs:
    stopping.check()
    if init is not None and (
        not isinstance(init, tuple | list) or len(init) != 2 or any(x is None for x in init)
    ):
        raise TypeError(f"init is a {type(init).__name__}; expected a pair of potentials (f, g)")
    start = dict(zip(_INIT, init or (None, None), strict=True))
    inputs = collect(options, cost, {"a": a, "b": b, "eps": eps, **rhos, **start}, "ab")
    given, (n, m) = inputs.others, inputs.sizes
    for names, length, axis in ((("a", _INIT[0]), n, "n"), (("b", _INIT[1]), m, "m")):
        for name in names:
            if given[name] is not None:
                check_length(name, given[name], length, f"the cost is {n} × {m}", axis)
    for name in _RHOS:
        is_array = given[name] is not None and not isinstance(rhos[name], int | float)
        if is_array and inputs.may_read(stopping) and given[name] == math.inf:
            given[name] = None
    return inputs


def _batch(inputs: Inputs) -> Shape:
    vectors = {name: inputs.others[name] for name in ("a", "b", *_INIT)}
    batches = {name: tuple(x.shape[:-1]) for name, x in vectors.items() if x is not None}
    return broadcast_batches(inputs.cost_batches() | batches)


def _run(inputs: Inputs, stopping: Stopping, symmetric: bool = False) -> _Outcome:
    given, context, batch = inputs.others, inputs.context, _batch(inputs)
    operands = [
        *inputs.arrays,
        *(_along(inputs, batch, given[name]) for name in ("a", "b", *_INIT)),
        *(given[name] for name in ("eps", *_RHOS)),
    ]
    found, params = primitives(inputs.kind), {"slack": inputs.slack}
    if stopping.n_iter is not None:
        params["steps"] = int(stopping.n_iter)
        return _Outcome(*run_solver(inputs, found.steps, [*operands, None], batch, (), params))
    params |= stopping.params(context.working) | {"symmetric": symmetric}
    return _Outcome(*run_solver(inputs, found.solve, operands, batch, ("bool", "int32"), params))


def _along(inputs: Inputs, batch: Shape, x: Array | None) -> Array | None:
    """Vectors that part of a batch shares, repeated so that it runs as one: as in all pairs of two
    sets of histograms. They take no more room than the potentials do."""
    if x is None or len(batch) < 2 or inputs.context.options.max_memory is not None:
        return x
    if math.prod(x.shape[:-1]) in (1, math.prod(batch)):
        return x
    xp, shape = inputs.context.xp, (*batch, x.shape[-1])
    return xp.reshape(xp.reshape(xp.broadcast_to(x, shape), (math.prod(shape),)), shape)


def _review(name: str, inputs: Inputs, outcomes: Sequence[_Outcome]) -> Any:
    """The count of iterations. Raises or warns if a problem was not solved, where it may."""
    context, xp = inputs.context, inputs.context.xp
    if math.prod(outcomes[0].value.shape) == 0:
        return 0
    count = functools.reduce(xp.maximum, [xp.max(outcome.n_iter) for outcome in outcomes])
    if not context.library.concrete(count):
        return count
    converged = functools.reduce(operator.and_, [outcome.converged for outcome in outcomes])
    if not xp.all(converged):
        explain_failure(inputs, "ab", all(inputs.others[rho] is None for rho in _RHOS))
        error = functools.reduce(xp.maximum, [outcome.error for outcome in outcomes])
        warn_unconverged(context, name, converged, error, int(count))
    return int(count)
