"""Every kernel beside its plain formula, in the arithmetic of any array library."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import pytest

from xkern import kernels


def inverse_quadric(s):
    return 1 / math.sqrt(1 + s)


def inverse_quadric_slope(s):
    return -0.5 * inverse_quadric(s) ** 3


def sine(s):
    return math.sin(s)


def cosine(s):
    return math.cos(s)


class Case(NamedTuple):
    make: Callable
    """The kernel, given its parameters."""
    parameters: tuple
    formula: Callable
    """`(xp, z)`, where z is r² for a distance kernel and otherwise `gamma·⟨x, y⟩ + beta`."""
    compiled: bool = False

    def matrix(self, xp, x, y, *parameters):
        x, y = x[..., :, None, :], y[..., None, :, :]
        if len(parameters) == 1:
            return self.formula(xp, (((x - y) / parameters[0]) ** 2).sum(-1))
        gamma, beta = parameters or (1, 0)
        return self.formula(xp, gamma * (x * y).sum(-1) + beta)


def _root(xp, s):
    """With gradient 0 at 0."""
    return xp.where(s == 0, 0 * s, xp.sqrt(xp.where(s == 0, s + 1, s)))


def _matern(order):
    def formula(xp, s):
        u = _root(xp, order * s)
        return (1 + u * (order > 1) + u * u / 3 * (order > 3)) * xp.exp(-u)

    return formula


PER_FEATURE = np.array([0.8, 1.3, 2.0])
"""A sigma for points with three features."""

CASES = {
    "Gaussian": Case(kernels.Gaussian, (1.3,), lambda xp, s: xp.exp(-s / 2)),
    "Gaussian per feature": Case(kernels.Gaussian, (PER_FEATURE,), lambda xp, s: xp.exp(-s / 2)),
    "Laplacian": Case(kernels.Laplacian, (1.3,), _matern(1)),
    "Matern 1.5": Case(lambda sigma: kernels.Matern(sigma, 1.5), (PER_FEATURE,), _matern(3)),
    "Matern 2.5": Case(lambda sigma: kernels.Matern(sigma, 2.5), (1.3,), _matern(5)),
    "Linear": Case(kernels.Linear, (0.7, 0.2), lambda xp, z: z),
    "Polynomial": Case(lambda *p: kernels.Polynomial(3, *p), (0.7, 0.2), lambda xp, z: z**3),
    "Sigmoid": Case(kernels.Sigmoid, (0.7, 0.2), lambda xp, z: xp.tanh(z)),
    "Radial": Case(
        lambda sigma: kernels.Radial(inverse_quadric, sigma, inverse_quadric_slope),
        (1.3,),
        lambda xp, s: (1 + s) ** -0.5,
        compiled=True,
    ),
    "DotProduct": Case(
        lambda: kernels.DotProduct(sine, cosine), (), lambda xp, z: xp.sin(z), compiled=True
    ),
}


def normal(*shapes, dtype="float64"):
    """Standard normal arrays, the same ones at every call."""
    rng = np.random.default_rng(0)
    return [rng.standard_normal(shape).astype(dtype) for shape in shapes]


def crossed(places, values, on_gpu):
    """Pytest parameters (place, value). A GPU compiles a kernel for each, so it gets only some."""
    places = [x if hasattr(x, "marks") else pytest.param(x, id=x) for x in places]
    return [
        pytest.param(*x.values, value, id=f"{x.id or x.values[0]}-{value}", marks=x.marks)
        for x in places
        for value in (on_gpu if x.marks else values)
    ]
