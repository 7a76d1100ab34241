"""Sinkhorn's primitives against float64. Where not fused, they are composed of `exp_dot`."""

from __future__ import annotations

import dataclasses
from typing import Any

import numpy as np
from hypothesis import strategies as st

from xkern.testing._drawing import for_all, generators, layouts, lengths, rounded
from xkern.testing._target import Target, every_library, with_arithmetic
from xkern.testing._transport_oracle import Transports
from xkern.testing._transport_problems import (
    COSTS,
    RHOS,
    WEIGHTS,
    make_transports,
    run_primitive,
    with_effort,
)

PRIMITIVES = ("exp_dot",)


def _problems(limit: int, costs: tuple[str, ...], eps: tuple[float, ...]) -> Any:
    return st.builds(
        make_transports,
        generators,
        lengths(3, limit),
        st.sampled_from(eps),
        st.sampled_from(["float32", "float64"]),
        st.sampled_from(costs),
        st.tuples(*[st.sampled_from(WEIGHTS)] * 2),
        st.sampled_from(RHOS),
        st.booleans(),
    )


@every_library
@with_arithmetic(through_cupy=True)
def check_steps(target: Target) -> None:
    """Any shape, layout, start and relaxation follows the definition, however small eps is."""

    def verify(drawn: tuple[Transports, np.random.Generator, int, str]) -> None:
        problems, rng, count, layout = drawn
        batch = max(len(x) for x in (problems.cost, problems.a, problems.b) if x is not None)
        start, omega = None, None
        if count == 0 or rng.random() < 0.5:
            near = problems.steps(2, None, None)
            start = [
                rounded(x + problems.eps * rng.normal(size=(batch, x.shape[1])), problems.dtype)
                for x in near
            ]
        if start and rng.random() < 0.7:
            omega = rounded(rng.uniform(1, 1.95, batch), problems.dtype)
        results = run_primitive(target, problems, start, omega, layout, steps=count)
        problems.verify_steps(results, count, start, omega)

    problems = _problems(60_000, COSTS[:-1], (10.0, 0.1, 1e-2, 1e-3, 1e-4))
    drawn = st.tuples(problems, generators, st.sampled_from([0, 1, 2, 3, 10]), layouts)
    for_all(with_effort(target, 1), drawn, verify)


@with_arithmetic(through_cupy=True)
def check_large_steps(target: Target) -> None:
    """Sizes at which a backend turns to other kernels, with costs of other types too."""
    rng = np.random.default_rng(0)
    regimes: list[tuple[Any, ...]] = [
        ((18, 270, 300), 1e-3, "float32", "line"),
        ((18, 300, 270), 1e-4, "float32", "forbidden", ("zeros", "tiny")),
        ((1, 700, 1100), 1e-3, "float32", "offset", ("tiny", "zeros"), (1.0, None)),
        ((3, 260, 270), 1e-4, "float64", "points", ("zeros", "zeros"), (None, None), False),
    ]
    if target.device == "cuda":
        regimes.append(((70, 520, 530), 1e-3, "float32", "line", ("smooth", "zeros")))
    for regime in regimes:
        problems = make_transports(rng, *regime)
        problems.verify_steps(run_primitive(target, problems, steps=2), 2)
    problems = make_transports(rng, (3, 20, 30), 0.5, cost="random")
    for dtype in ("float16", "int32", "bool"):
        if dtype != "float16" or dtype in target.floats:
            narrow = dataclasses.replace(problems, cost=(4 * problems.cost - 1).astype(dtype))
            narrow.verify_steps(run_primitive(target, narrow, steps=3), 3)


@every_library
@with_arithmetic(through_cupy=True)
def check_solve(target: Target) -> None:
    """Ordinary problems converge at the default tolerance, and say truly how far they are."""

    def verify(drawn: tuple[Transports, str]) -> None:
        problems, layout = drawn
        tol = 1e-3 if problems.dtype == "float32" else 1e-4
        results = run_primitive(target, problems, layout=layout, tol=tol)
        problems.verify_solved(results, tol)

    problems = _problems(3000, COSTS[:4], (1.0, 0.1, 1e-2, 1e-3))
    for_all(with_effort(target, 3), st.tuples(problems, layouts), verify)


@with_arithmetic(through_cupy=True)
def check_hard_problems(target: Target) -> None:
    """A tiny eps, ruled-out pairs, and a little mass that must cross a wide gap."""
    rng = np.random.default_rng(0)
    for cost, weights in [("points", "zeros"), ("line", "tiny"), ("forbidden", "smooth")]:
        problems = make_transports(rng, (2, 33, 40), 1e-4, "float32", cost, (weights,) * 2)
        problems.verify_solved(run_primitive(target, problems), 1e-3)
    problems = make_transports(rng, (2, 33, 40), 1e-2, cost="huge")
    problems.verify_solved(results := run_primitive(target, problems), 1e-3, floor=False)
    again = run_primitive(target, problems, start=results[:2])
    problems.verify_solved(again, 1e-3, floor=False)
    assert (again[5] <= 10).all(), f"a start at the solution took {again[5]} iterations"
    a, b = rounded([[[0.3, 0.7], [0.499, 0.501]], [[0.7, 0.3], [0.5, 0.5]]], "float32")
    gap = Transports(1 - np.eye(2, dtype=np.float32)[None], a, b, 2.0**-13)
    gap.verify_solved(run_primitive(target, gap), 1e-3)
    gap.verify_solved(run_primitive(target, gap, start=[0 * a, 0 * b]), 1e-3)


@with_arithmetic(through_cupy=True)
def check_failures(target: Target) -> None:
    """Invalid, infeasible and unfinished problems are told apart, and leave the others alone."""
    problems = make_transports(np.random.default_rng(0), (9, 5, 5), 0.05, shared=False)
    cost, a, b = problems.cost, problems.a, problems.b
    assert a is not None and b is not None
    a[1, 0], b[2, 1], b[3], a[4, 2] = -a[1, 0], np.nan, 1.01 * b[3], np.inf
    cost[5, 1, 1], cost[6, 2] = np.nan, np.inf
    cost[7][~np.eye(5, dtype=bool)] = np.inf
    ends = dataclasses.replace(problems, cost=cost[::8], a=a[::8], b=b[::8])

    results = run_primitive(target, problems, steps=3)
    assert all(np.isnan(x[1:5]).all() for x in results) and np.isnan(results[3][5])
    ends.verify_steps([x[::8] for x in results], 3)
    results = run_primitive(target, problems, max_iter=120)
    assert all(np.isnan(x[1:6]).all() for x in results[:4])
    assert not results[4][1:8].any() and (results[5] <= 120).all()
    ends.verify_solved([x[::8] for x in results], 1e-3)

    for max_iter in (1, 12):
        results = run_primitive(
            target, sharp := dataclasses.replace(ends, eps=2.0**-12), max_iter=max_iter
        )
        assert not results[4].any() and (results[5] == max_iter).all()
        sharp.verify_measures(results)
    for bad in (dataclasses.replace(ends, eps=-1.0), dataclasses.replace(ends, rho=(1.0, 0.0))):
        assert all(np.isnan(x).all() for x in run_primitive(target, bad, steps=1))
