"""scikit-learn's kernels, in float64, on its bundled data sets as they come: unscaled."""

import math

import numpy as np
import pytest

pytest.importorskip("sklearn")

from sklearn import datasets
from sklearn.gaussian_process.kernels import Matern
from sklearn.metrics import pairwise

import xkern
from support.kernels import crossed
from support.targets import MAIN, params, require
from xkern import kernels

NAMES = ("iris", "wine", "breast_cancer", "digits")


@pytest.fixture(scope="module", params=NAMES)
def points(request):
    return getattr(datasets, f"load_{request.param}")().data[:250].astype(np.float32)


@pytest.mark.parametrize(
    ("target", "nu"), crossed(params(MAIN[1:]), [0.5, 1.5, 2.5, math.inf], [0.5, math.inf])
)
def test_distance_kernels_meet_the_bound(target, points, nu):
    require(target)
    x, y, d = points[::2], points, points.shape[1]
    spread = points.std(0) + np.float32(1)
    for sigma in (np.linalg.norm(spread) / 2, spread * np.float32(d**0.5)):
        expected = Matern(sigma.astype(float), nu=nu)(x.astype(float), y.astype(float))
        squares = pairwise.euclidean_distances(x / sigma, y / sigma, squared=True)
        bound = 8 * 2.0**-23 * expected * (8 + squares) + 4096 * 2.0**-126
        got = target.call(xkern.kernel_matrix, kernels.Matern(sigma, nu), x, y)
        assert np.all(np.abs(got - expected) <= bound)


@pytest.mark.parametrize("target", params(MAIN[1:4]))
def test_pairwise_kernels(target, points):
    require(target)
    exact = points.astype(float)
    gamma = 1 / float((exact**2).sum(1).mean())
    for k, expected in [
        (kernels.Gaussian((2 * gamma) ** -0.5), pairwise.rbf_kernel(exact, gamma=gamma)),
        (kernels.Linear(), pairwise.linear_kernel(exact)),
        (kernels.Polynomial(3, gamma, 1), pairwise.polynomial_kernel(exact, None, 3, gamma, 1)),
        (kernels.Sigmoid(gamma, 0.5), pairwise.sigmoid_kernel(exact, None, gamma, 0.5)),
    ]:
        got = target.call(xkern.kernel_matrix, k, points)
        np.testing.assert_array_equal(got, got.T)
        np.testing.assert_allclose(got, expected, rtol=1e-5)
        product = target.call(xkern.kernel_matmul, k, points, None, points[:, 1].copy())
        np.testing.assert_allclose(product, expected @ exact[:, 1], rtol=1e-5)
