"""Transport on grids and point clouds against their matrices, and barycenters against float64."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

import xkern
from xkern.testing._drawing import for_all, generators
from xkern.testing._target import Target, needs, with_arithmetic
from xkern.testing._transport_oracle import Transports, barycenter_steps
from xkern.testing._transport_problems import RHOS, make_weights, with_effort

PRIMITIVES = ("exp_dot",)

_DTYPES = st.sampled_from(["float32", "float64"])
_WEIGHTS = ("smooth", "zeros", "tiny")


class _Cost(NamedTuple):
    """`make(*arrays)` is the cost. `own` is the matrix from its second support to itself."""

    make: Callable[..., Any]
    arrays: Sequence[np.ndarray]
    matrix: np.ndarray
    own: np.ndarray | None


def _grid(rng: np.random.Generator, dtype: str) -> _Cost:
    shape = tuple(map(int, rng.choice([1, 2, 3, 5, 9], rng.integers(1, 4))))
    spacing = [2.0 ** -rng.integers(2, 4) / math.isqrt(n) for n in shape]
    points = np.indices(shape).reshape(len(shape), -1).T * spacing
    matrix = cdist(points, points, "sqeuclidean")
    return _Cost(lambda: xkern.Grid(shape, spacing), (), matrix, matrix)


def _cloud(rng: np.random.Generator, dtype: str) -> _Cost:
    metric, d = str(rng.choice(["sqeuclidean", "euclidean", "cosine"])), rng.choice([2, 3, 17])
    x, y = ((rng.random((n, d)) / d**0.5).astype(dtype) for n in rng.choice([1, 7, 33, 130], 2))
    make = functools.partial(xkern.PointCloud, metric=metric)
    return _Cost(make, (x, y), cdist(x, y, metric), cdist(y, y, metric))


def _array(rng: np.random.Generator, dtype: str) -> _Cost:
    x, y = (rng.random((n, 2)) for n in rng.choice([1, 7, 33, 130], 2))
    symmetric = rng.random() < 0.6
    matrix = (cdist(x, x if symmetric else y, "sqeuclidean") - rng.integers(2)).astype(dtype)
    return _Cost(lambda matrix: matrix, (matrix,), matrix, matrix if symmetric else None)


def _run(
    target: Target,
    operation: Callable[..., Any],
    fields: Sequence[str],
    cost: _Cost,
    arrays: Sequence[np.ndarray],
    **keywords: Any,
) -> Any:
    def call(*given: Any, backend: str) -> tuple[Any, ...]:
        made, others = cost.make(*given[len(arrays) :]), given[: len(arrays)]
        found = operation(made, *others, backend=backend, **keywords)
        return tuple(getattr(found, name) for name in fields)

    return target.call(call, *arrays, *cost.arrays)


def _histograms(rng: np.random.Generator, count: int, size: int, dtype: str) -> np.ndarray:
    return np.asarray(make_weights(rng, count, size, str(rng.choice(_WEIGHTS))), dtype)


def _check_sinkhorn(target: Target, draw: Callable[..., _Cost], eps: Sequence[float]) -> None:
    def verify(drawn: tuple[np.random.Generator, str, float, Any]) -> None:
        rng, dtype, eps, rho = drawn
        cost = draw(rng, dtype)
        a, b = (_histograms(rng, 2, size, dtype) for size in cost.matrix.shape)
        problems = Transports(cost.matrix[None], a, b, eps, rho, dtype)
        fields = ("f", "g", "value", "error", "converged")
        solve = functools.partial(_run, target, xkern.sinkhorn, fields, cost, (a, b))
        problems.verify_steps(solve(eps=eps, rho=rho, n_iter=3), 3)
        problems.verify_solved(solve(eps=eps, rho=rho, tol=1e-3), 1e-3, floor=False)

    drawn = st.tuples(generators, _DTYPES, st.sampled_from(eps), st.sampled_from(RHOS))
    for_all(with_effort(target, 4), drawn, verify)


def _check_barycenters(target: Target, draws: Sequence[Callable[..., _Cost]]) -> None:
    def verify(drawn: tuple[np.random.Generator, str, Callable[..., _Cost], bool]) -> None:
        rng, dtype, draw, debias = drawn
        cost, eps = draw(rng, dtype), 0.125
        own = cost.own if debias else None
        given = _histograms(rng, 3, len(cost.matrix), dtype), np.array([1, 0, 3], dtype) / 4
        exact = functools.partial(barycenter_steps, cost.matrix, own, *given, eps)
        fields = ("histogram", "converged")
        solve = functools.partial(_run, target, xkern.barycenter, fields, cost, given, eps=eps)
        gap = abs(solve(debias=own is not None, n_iter=4)[0] - exact(4)).sum()
        assert gap <= 1000 * np.finfo(dtype).eps, f"four steps are off by {gap:.3g}"
        # A debiased barycenter can be far from its limit at a small error.
        if own is None:
            histogram, converged = solve(tol=1e-4)
            gap = abs(histogram - exact(200)).sum()
            assert converged and gap <= 2e-3, f"the solution is off by {gap:.3g}"

    drawn = st.tuples(generators, _DTYPES, st.sampled_from(draws), st.booleans())
    for_all(with_effort(target, 4), drawn, verify)


@with_arithmetic(through_cupy=True)
def check_grids(target: Target) -> None:
    """Steps and solves on a `Grid` are those on its matrix."""
    _check_sinkhorn(target, _grid, (0.5, 2.0**-4, 2.0**-7))


@with_arithmetic(through_cupy=True)
def check_barycenters(target: Target) -> None:
    """On arrays and grids, the steps follow the definition, and a solve finds their limit."""
    _check_barycenters(target, (_array, _grid))


@needs("exp_dot", "pair_matmul")
@with_arithmetic(through_cupy=True)
def check_clouds(target: Target) -> None:
    """The same for each metric of a `PointCloud`, at an eps far above its costs' rounding."""
    _check_sinkhorn(target, _cloud, (1.0, 0.25))
    _check_barycenters(target, (_cloud,))
