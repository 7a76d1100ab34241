"""A repeated kernel matrix or product skips its checks, and must not differ from the first."""

import numpy as np
import pytest

import xkern
from support.kernels import normal
from xkern._ops import kernel_products
from xkern.kernels import Gaussian, Laplacian, Linear

OPTIONS = {"backend": "reference"}


def test_a_repeated_call_reads_its_own_kernel_and_points(monkeypatch):
    x, y, v = normal((5, 3), (5, 3), (5, 2), dtype="float64")
    for number in (1.0, 2, 0.5):
        for other in (None, y, x):
            z = x if other is None else other
            r = np.linalg.norm(x[:, None] - z, axis=-1) / number
            for k, wanted in (
                (Gaussian(number), np.exp(-r * r / 2)),
                (Laplacian(number), np.exp(-r)),
                (Linear(number, -number), number * (x @ z.T - 1)),
            ):
                np.testing.assert_allclose(xkern.kernel_matrix(k, x, other, **OPTIONS), wanted)
                got = xkern.kernel_matmul(k, x, other, v, **OPTIONS)
                np.testing.assert_allclose(got, wanted @ v)
        monkeypatch.setattr(kernel_products, "gather_points", None)


def test_a_repeated_call_is_checked_like_the_first():
    (x,), k = normal((5, 3), dtype="float32"), Gaussian(1.0)
    xkern.kernel_matrix(k, x, **OPTIONS)
    for k.sigma in (0, -1.0, np.nan, 1e-40):
        with pytest.raises(ValueError, match="sigma"):
            xkern.kernel_matrix(k, x, **OPTIONS)


def test_numbers_keep_the_working_precision():
    (x,) = normal((5, 3), dtype="float32")
    k, options = Linear(0.1, 0.7), {"compute_dtype": "float64", **OPTIONS}
    np.testing.assert_array_equal(*(xkern.kernel_matrix(k, x, **options) for _ in range(2)))
