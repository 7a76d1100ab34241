"""Small transport problems, and the functions of them whose derivatives are tested."""

import numpy as np
import pytest

import xkern
from support.targets import MAIN

TIGHT = {"tol": 1e-13}
FUSED_OR_REFERENCE = [t for t in MAIN if t.backend in ("reference", "numba-cpu", "cupy-rawkernel")]
"""Other backends run the reference's solver over their `exp_dot`, which takes many launches."""


def histograms(rng, *shape):
    weights = np.exp(rng.normal(size=shape))
    return weights / weights.sum(-1, keepdims=True)


def squared_distances(x, y):
    return ((x[..., :, None, :] - y[..., None, :, :]) ** 2).sum(-1)


def grid_cost(shape, spacing=None):
    """What `xkern.Grid(shape, spacing)` stands for."""
    steps = [1 / max(n - 1, 1) for n in shape] if spacing is None else spacing
    points = np.indices(shape).reshape(len(shape), -1).T * steps
    return squared_distances(points, points)


def problem(n=5, m=7, batch=(), seed=0):
    """A float64 cost between random points of the unit square, and two histograms."""
    rng = np.random.default_rng(seed)
    cost = squared_distances(rng.random((n, 2)), rng.random((m, 2)))
    return cost, histograms(rng, *batch, n), histograms(rng, *batch, m)


def digits(count):
    """The first of the UCI optical digits, as histograms on `Grid((8, 8))`."""
    images = pytest.importorskip("sklearn.datasets").load_digits().data[:count]
    return images / images.sum(1, keepdims=True)


def normalised(x):
    return x / x.sum(-1)[..., None]


def outcomes(cost, a, b, eps, rho=None, v=None, **keywords):
    """Everything differentiable about a tight solve. Balanced weights may have any masses."""
    if rho is None:
        b = b * (a.sum(-1) / b.sum(-1))[..., None]
    t = xkern.sinkhorn(cost, a, b, eps=eps, rho=rho, **(TIGHT | keywords))
    return t.value, t.f, t.g, t.cost, t.plan(), *t.marginals, *([] if v is None else [t.apply(v)])


def difference(function, arrays, directions, step=1e-6, one_sided=False):
    """The slope of a NumPy function along `directions`, to second order."""

    def at(t):
        return function(*(x + t * step * d for x, d in zip(arrays, directions, strict=True)))

    if one_sided:
        return (4 * at(1) - 3 * at(0) - at(2)) / (2 * step)
    return (at(1) - at(-1)) / (2 * step)
