"""Transport problems for the checks, and a way to run the primitives on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from xkern._arguments import gather
from xkern._call import Call
from xkern._contract import FrozenMap
from xkern._dispatch import run
from xkern._options import Options
from xkern._transport.dense import ArrayCost
from xkern._transport.primitives import primitives
from xkern.testing._drawing import laid_out, rounded
from xkern.testing._target import Target
from xkern.testing._transport_oracle import Transports

COSTS = ("points", "line", "random", "offset", "forbidden", "huge")
WEIGHTS = ("omitted", "smooth", "zeros", "tiny", "shared")
RHOS = ((None, None), (None, None), (1.0, 1.0), (0.25, None), (None, 32.0))


def with_effort(target: Target, share: int) -> Target:
    """JAX compiles anew for each shape."""
    return dataclasses.replace(
        target, examples=2 if target.library == "jax" else max(1, target.examples // share)
    )


def make_cost(rng: np.random.Generator, shape: Sequence[int], kind: str) -> np.ndarray:
    """Costs in [0, 1], but for an offset or for pairs that are ruled out."""
    batch, n, m = shape
    if kind == "line":
        gaps = np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, m)
        return gaps**2 * rng.uniform(0.5, 1, (batch, 1, 1))
    if kind == "random":
        return rng.random(shape)
    cost = ((rng.random((batch, n, 1, 2)) - rng.random((batch, 1, m, 2))) ** 2).mean(-1)
    if kind in ("forbidden", "huge"):
        return np.where(rng.random(shape) < 0.1, np.inf if kind == "forbidden" else 1e30, cost)
    return cost + rng.choice([-3, 10]) * (kind == "offset")


def make_weights(rng: np.random.Generator, batch: int, n: int, kind: str) -> np.ndarray | None:
    if kind == "omitted":
        return None
    weights = np.exp(rng.normal(size=(1 if kind == "shared" else batch, n)))
    rare = rng.random(weights.shape) < 0.4
    rare[:, rng.integers(n)] = False
    if kind in ("zeros", "tiny"):
        weights[rare] *= 10 ** rng.uniform(-30, -5, rare.sum()) * (kind == "tiny")
    return weights / weights.sum(-1, keepdims=True)


def make_transports(
    rng: np.random.Generator,
    shape: Sequence[int],
    eps: float,
    dtype: str = "float32",
    cost: str = "points",
    weights: Sequence[str] = ("smooth", "smooth"),
    rho: tuple[float | None, float | None] = (None, None),
    shared: bool = True,
) -> Transports:
    """A batch of `shape` (problems, n, m) that is feasible unless few pairs are allowed."""
    batch, n, m = shape
    costs = make_cost(rng, (1 if shared else batch, n, m), cost).astype(dtype)
    a, b = (make_weights(rng, batch, *pair) for pair in zip((n, m), weights, strict=True))
    if a is not None and b is not None:
        mass = rng.choice([1, 1, 0.125, 40])
        a, b = a * mass, b * mass * (1 + 3e-7 if rho == (None, None) else 1.5)
    a, b = (None if x is None else rounded(x, dtype) for x in (a, b))
    return Transports(costs, a, b, float(rounded(eps, dtype)), rho, dtype)


def run_primitive(
    target: Target,
    problems: Transports,
    start: Sequence[np.ndarray] | None = None,
    omega: np.ndarray | None = None,
    layout: str = "contiguous",
    **params: Any,
) -> list[np.ndarray]:
    """`sinkhorn_steps` if `params` has `steps`, and otherwise `sinkhorn_solve`."""
    dtype, stepping = problems.dtype, "steps" in params
    scalars = [None if x is None else rounded(x, dtype) for x in (problems.eps, *problems.rho)]
    operands = [problems.cost, problems.a, problems.b, *(start or (None, None)), *scalars]
    primitive = primitives(ArrayCost)[0 if stepping else 1]
    defaults = {"tol": 1e-3, "floor": True, "max_iter": 10_000, "symmetric": False}
    operands += [omega] * stepping
    pairs = zip(operands, primitive.operand_axes, strict=True)
    call = Call(
        primitive,
        tuple(None if x is None else axes for x, axes in pairs),
        primitive.result_axes,
        (dtype,) * 4 + (() if stepping else ("bool", "int32")),
        dtype,
        FrozenMap({} if stepping else defaults, slack=1e-4, settings=None, **params),
    )
    with target.precision():
        arrays = [None if x is None else target.array(laid_out(x, layout)) for x in operands]
        options = Options(backend=target.backend)
        args = gather(list(map(str, range(len(arrays)))), arrays, options, arithmetic=True)
        return [target.numpy(args.restore(x)) for x in run(call, args.arrays, args.options)]
