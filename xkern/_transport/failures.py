"""Explains a solve that failed: by the argument at fault, or else by a warning."""

from __future__ import annotations

import math
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from xkern._contract import Array
from xkern._errors import ConvergenceWarning
from xkern._transport.arguments import INIT, SCALARS, Inputs, check_positive
from xkern._transport.context import Context
from xkern._transport.dense import ArrayCost

_PACKAGE = f"{Path(__file__).parents[1]}{os.sep}"


def explain_failure(inputs: Inputs, weights: Sequence[str], balanced: bool) -> None:
    """Raise for the argument that made a problem invalid, if there is one."""
    xp, detach = inputs.context.xp, inputs.context.library.detach
    given = {name: detach(x) for name, x in inputs.others.items() if x is not None}
    for name in SCALARS:
        if name in given:
            check_positive(name, float(given[name]))
    for name in weights:
        if name in given and not xp.all((given[name] >= 0) & (given[name] < math.inf)):
            least = float(xp.min(given[name]))
            fault = "NaN" if math.isnan(least) else least if least < 0 else "inf"
            raise ValueError(f"{name} contains {fault}; expected finite weights that are 0 or more")
    if xp.any(xp.isnan(inputs.constant_cost().bounds()[0])):
        if inputs.kind is ArrayCost:
            raise ValueError("cost contains NaN or -inf; expected real costs: +inf forbids a pair")
        raise ValueError(f"{' or '.join(inputs.kind.names)} contains NaN or inf; expected numbers")
    if "a" in weights:
        one = inputs.context.full((), 1.0)
        masses = [xp.sum(given[name], axis=-1) if name in given else one for name in "ab"]
        _check_masses(xp, masses[0], masses[1], inputs.slack if balanced else math.inf)
    for name in INIT:
        if name in given and xp.any(xp.isnan(given[name])):
            raise ValueError(f"{name} contains NaN; expected potentials, as from an earlier solve")


def _check_masses(xp: Any, a: Array, b: Array, slack: float) -> None:
    a, b = (xp.reshape(x, (-1,)) for x in xp.broadcast_arrays(a, b))
    if xp.any(a + b == 0):
        raise ValueError("a and b both have mass 0; expected some positive weight")
    gaps = xp.abs(a - b) / xp.maximum(a, b)
    if gaps[worst := int(xp.argmax(gaps))] > slack:
        raise ValueError(
            f"a has mass {float(a[worst]):.8g} but b has mass {float(b[worst]):.8g}; a balanced "
            "problem needs equal masses: normalise them, or pass rho for unbalanced transport"
        )


def warn_unconverged(
    context: Context, name: str, converged: Array, error: Array, count: int
) -> None:
    xp, total = context.xp, math.prod(converged.shape)
    missed = int(xp.sum(context.cast(~converged, "int32")))
    worst = float(xp.max(context.where(converged, 0.0, context.library.detach(error))))
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_code.co_filename.startswith(_PACKAGE):
        frame, level = frame.f_back, level + 1
    warnings.warn(
        f"{name} did not converge for {missed} of {total} problems in {count} iterations, leaving "
        f"an error of {worst:.3g}; raise eps, tol or max_iter, compute in float64, or check that "
        "the forbidden pairs leave a feasible plan",
        ConvergenceWarning,
        stacklevel=level,
    )
