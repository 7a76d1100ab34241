"""The body of `sinkhorn`."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from xkern._call import Shape
from xkern._contract import Abandoned, Array
from xkern._ops.shapes import broadcast_batches
from xkern._options import Options
from xkern._transport.arguments import (
    INIT,
    Inputs,
    Stopping,
    check_length,
    collect,
    finished,
    penalties,
    run_solver,
)
from xkern._transport.failures import explain_failure, warn_unconverged
from xkern._transport.primitives import primitives
from xkern._transport.problem import Problem, most_rounding, rounding_bound
from xkern._transport.result import Setting, Transport, register_with_jax
from xkern._transport.shortcut import Shortcut, shortcut
from xkern._transport.waiting import take_report

_RHOS = ("rho_a", "rho_b")


class Outcome(NamedTuple):
    f: Array
    g: Array
    value: Array
    error: Array
    converged: Array | None = None
    n_iter: Array | None = None
    reported: int | None = None
    """The count of iterations, if the plan has reported that all is well."""


def solve(
    options: Options, cost: Any, a: Any, b: Any, eps: Any, rho: Any, init: Any, stopping: Stopping
) -> Transport:
    # Another stream must be ordered with the library's around every launch.
    known = shortcut(cost, a, b, eps, rho, init, stopping) if options.stream is None else None
    abandoned = False
    try:
        results, transport = known.run(options) if known else (None, None)
    except Abandoned:
        results, transport, abandoned = None, None, True
    if transport:
        return transport
    inputs = collect_problems(options, cost, a, b, eps, penalties(rho), init, stopping)
    args, context, library, given = inputs.args, inputs.context, inputs.args.library, inputs.others
    if results:
        outcome = _vouched(inputs, stopping, Outcome(*results))
    elif abandoned:
        outcome = run_problems(inputs, stopping, attempt=False)
    else:
        outcome = run_problems(inputs, stopping, known=known)
    n_iter = stopping.n_iter
    if n_iter is None:
        with context.computing():
            n_iter = review("sinkhorn", inputs, [outcome])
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
        None if outcome.converged is None else finished(args, context, outcome.converged, "bool"),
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


def collect_problems(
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
    start = dict(zip(INIT, init or (None, None), strict=True))
    inputs = collect(options, cost, {"a": a, "b": b, "eps": eps, **rhos, **start}, "ab")
    given, (n, m) = inputs.others, inputs.sizes
    for names, length, axis in ((("a", INIT[0]), n, "n"), (("b", INIT[1]), m, "m")):
        for name in names:
            if given[name] is not None:
                check_length(name, given[name], length, f"the cost is {n} × {m}", axis)
    for name in _RHOS:
        is_array = given[name] is not None and not isinstance(rhos[name], int | float)
        if is_array and inputs.may_read(stopping) and given[name] == math.inf:
            given[name] = None
    return inputs


def batch_of(inputs: Inputs) -> Shape:
    vectors = {name: inputs.others[name] for name in ("a", "b", *INIT)}
    batches = {name: tuple(x.shape[:-1]) for name, x in vectors.items() if x is not None}
    return broadcast_batches(inputs.cost_batches() | batches)


def run_problems(
    inputs: Inputs,
    stopping: Stopping,
    symmetric: bool = False,
    known: Shortcut | None = None,
    attempt: bool = True,
) -> Outcome:
    given, context, batch = inputs.others, inputs.context, batch_of(inputs)
    operands = [
        *inputs.arrays,
        *(_along(inputs, batch, given[name]) for name in ("a", "b", *INIT)),
        *(given[name] for name in ("eps", *_RHOS)),
    ]
    found, params = primitives(inputs.kind), {"slack": inputs.slack}
    learn = known.learn if known else None
    if stopping.n_iter is not None:
        params["steps"] = int(stopping.n_iter)
        return Outcome(
            *run_solver(inputs, found.steps, [*operands, None], batch, (), params, learn)
        )
    params |= stopping.params(context.working) | {"symmetric": symmetric}
    flags, may_wait = ("bool", "int32"), attempt and inputs.may_wait(stopping)
    results = run_solver(inputs, found.solve, operands, batch, flags, params, learn, may_wait)
    outcome, reported = Outcome(*results), take_report(*(given[name] for name in _RHOS))
    if reported is not None:
        return outcome._replace(reported=reported)
    return _vouched(inputs, stopping, outcome)


def _vouched(inputs: Inputs, stopping: Stopping, outcome: Outcome) -> Outcome:
    """Where the exponents' rounding is too large, it is the error, whatever a solver found."""
    context, xp, library = inputs.context, inputs.context.xp, inputs.context.library
    if math.prod(outcome.value.shape) == 0:
        return outcome
    limit = most_rounding(inputs.kind, *stopping.tolerance(context.working))
    given = outcome.f, outcome.g, *(inputs.others[name] for name in ("a", "b", "eps", *_RHOS))
    constants: list[Any] = [x if x is None else library.detach(x) for x in given]
    f, g, a, b, eps, *rhos = constants
    if context.is_cheap_to_read(f):
        numbers = [None if x is None else float(x) or math.nan for x in rhos]
        ranges = map(library.extremes, (f, g))
        if context.precision * rounding_bound(ranges, float(eps), numbers) <= limit:
            return outcome
    with context.computing():
        if all(rho is None for rho in rhos) and library.concrete(f):
            largest = xp.max(xp.abs(xp.concat([f, g], axis=-1)))
            if largest <= eps * (limit / 2 / context.precision):
                return outcome
        problem = Problem(inputs.constant_cost(), (1, *inputs.sizes), (a, b, f, g, eps, *rhos))
        rounding = xp.reshape(problem.rounding(f, g), tuple(outcome.value.shape))
        error = library.detach(outcome.error)
        return outcome._replace(
            error=xp.where(rounding > limit, xp.maximum(error, rounding), error),
            converged=outcome.converged & ~(rounding > limit),
        )


def _along(inputs: Inputs, batch: Shape, x: Array | None) -> Array | None:
    """Vectors that part of a batch shares, repeated so that it runs as one: as in all pairs of two
    sets of histograms. They take no more room than the potentials do."""
    if x is None or len(batch) < 2 or inputs.context.options.max_memory is not None:
        return x
    if math.prod(x.shape[:-1]) in (1, math.prod(batch)):
        return x
    xp, shape = inputs.context.xp, (*batch, x.shape[-1])
    return xp.reshape(xp.reshape(xp.broadcast_to(x, shape), (math.prod(shape),)), shape)


def review(name: str, inputs: Inputs, outcomes: Sequence[Outcome]) -> Any:
    """The count of iterations. Raises or warns if a problem was not solved, where it may."""
    context, xp = inputs.context, inputs.context.xp
    if math.prod(outcomes[0].value.shape) == 0:
        return 0
    reported = [outcome.reported for outcome in outcomes if outcome.reported is not None]
    if len(reported) == len(outcomes):
        return max(reported)
    count = functools.reduce(xp.maximum, [xp.max(outcome.n_iter) for outcome in outcomes])
    if not context.library.concrete(count):
        return count
    converged = functools.reduce(operator.and_, [outcome.converged for outcome in outcomes])
    if not xp.all(converged):
        explain_failure(inputs, "ab", all(inputs.others[rho] is None for rho in _RHOS))
        error = functools.reduce(xp.maximum, [outcome.error for outcome in outcomes])
        warn_unconverged(context, name, converged, error, int(count))
    return int(count)
