import math

import numpy as np
import pytest

import xkern
from support.kernels import normal
from xkern.kernels import DotProduct, Gaussian, Laplacian, Linear, Matern, Polynomial, Radial

X, Y, V, W = normal((4, 3), (5, 3), (5,), (4,))
K = Gaussian(1)


@pytest.mark.parametrize("sigma", [0, -1.0, math.nan, np.float32(-2), [1, 0, 2], np.array([-1])])
@pytest.mark.parametrize("kernel", [Gaussian, Laplacian, Matern, lambda s: Radial(abs, s)])
def test_a_sigma_that_is_not_positive(kernel, sigma):
    with pytest.raises(ValueError, match=r"sigma (is|has the entry) .*expected a positive"):
        kernel(sigma)


def test_a_sigma_that_changes_is_checked_before_out_is_touched():
    sigma, out = np.ones(3), np.full(4, 7.0)
    k = Gaussian(sigma)
    sigma[1] = -1
    with pytest.raises(ValueError, match="sigma has the entry -1"):
        xkern.kernel_matmul(k, X, Y, V, out=out)
    assert np.all(out == 7)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: Gaussian("wide"), TypeError, "sigma is 'wide'"),
        (lambda: Gaussian(None), TypeError, "sigma is None"),
        (lambda: Gaussian(1j), TypeError, "sigma is 1j"),
        (lambda: Gaussian([1, [2, 3]]), ValueError, "sigma has rows of different lengths"),
        (lambda: Matern(1, 2), ValueError, "nu is 2; expected 0.5, 1.5, 2.5 or inf"),
        (lambda: Matern(1, "inf"), ValueError, "nu is 'inf'"),
        (lambda: Polynomial(0), ValueError, "degree is 0; expected a whole number"),
        (lambda: Polynomial(2.5), ValueError, "DotProduct"),
        (lambda: Polynomial("2"), TypeError, "degree is '2'"),
        (lambda: Radial(2.0), TypeError, "fn is 2.0; expected a function"),
        (lambda: DotProduct(abs, 1), TypeError, "derivative is 1"),
        (lambda: xkern.kernel_matrix("rbf", X), TypeError, "k is 'rbf'; expected a kernel"),
        (lambda: xkern.kernel_matrix(Gaussian, X), TypeError, "expected a kernel"),
        (lambda: xkern.kernel_matrix(K, None), TypeError, "x is None"),
        (lambda: xkern.kernel_matrix(K, V), ValueError, r"x has shape \(5,\).*x\[:, None\]"),
        (lambda: xkern.kernel_matrix(K, X, Y[:, :2]), ValueError, "y has 2 features but x has 3"),
        (lambda: xkern.kernel_matrix(K, X, Y[:, :1]), ValueError, "y has 1 features but x has 3"),
        (lambda: xkern.kernel_matrix(K, X * 1j), TypeError, "x has dtype complex128"),
        (lambda: xkern.kernel_matrix(Gaussian([1, 2]), X), ValueError, "the points have 3 feat"),
        (lambda: xkern.kernel_matrix(Linear([1, 2]), X), ValueError, "gamma has shape"),
        (lambda: xkern.kernel_matrix(Linear(None), X), TypeError, "gamma or beta is None"),
        (lambda: xkern.kernel_matrix(Gaussian(1e-50), X.astype("f")), ValueError, "compute_dtype"),
        (lambda: xkern.kernel_matrix(K, [X, X], [Y] * 3), ValueError, "y has batch shape"),
        (lambda: xkern.kernel_matmul(K, X, Y, None), TypeError, "v is None"),
        (lambda: xkern.kernel_matmul(K, X, Y, W), ValueError, "but y has 5 points"),
        (lambda: xkern.kernel_matmul(K, X, Y, V[None]), ValueError, r"\(..., m, t\) with m = 5"),
        (lambda: xkern.kernel_matmul(K, X, Y, 1.0), ValueError, r"v has shape \(\)"),
        (lambda: xkern.kernel_normal_matmul(K, X, Y), TypeError, "give at least one"),
        (lambda: xkern.kernel_normal_matmul(K, X, Y, w=V), ValueError, "but x has 4 points"),
        (lambda: xkern.kernel_normal_matmul(K, X, Y, V, X), ValueError, "with one t"),
        (lambda: xkern.kernel_operator(K, X[None]), ValueError, "takes no batch"),
        (lambda: xkern.kernel_operator(K, X, Y[:, :2]), ValueError, "y has 2 features"),
        (lambda: xkern.kernel_matrix(Radial(lambda s: open(s)), X), TypeError, "be compiled"),  # noqa: SIM115
        (lambda: xkern.kernel_matrix(Radial(lambda a, b: a), X), TypeError, "be compiled"),
        (lambda: xkern.PointCloud(X, Y, "manhattan"), ValueError, "metric is 'manhattan'"),
        (lambda: xkern.sinkhorn(xkern.PointCloud(V, Y), eps=1), ValueError, "points on a line"),
        (lambda: xkern.sinkhorn(xkern.PointCloud(X, Y.T), eps=1), ValueError, "y has 5 features"),
    ],
)
def test_the_message_names_the_argument(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_an_exception_in_a_function_reaches_the_caller():
    def picky(s):
        if s > 1:
            raise ValueError("too far")
        return s

    with pytest.raises(RuntimeError, match="function raised an exception"):
        xkern.kernel_matrix(Radial(picky), X)
