"""numba-cpu's shortest ways to a repeated call give what the first call did."""

import numpy as np
import pytest

import xkern
from support.kernels import normal
from xkern import _recall
from xkern._ops import kernel_products, kernel_shortcut
from xkern.kernels import Gaussian, Linear, Polynomial


@pytest.fixture(autouse=True)
def forgetful(monkeypatch):
    monkeypatch.setattr("xkern._dispatch._runners", {})


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("shape", [(5, 3), (3, 900), (40, 7001)], ids=str)
def test_numbers_are_passed_by_value(monkeypatch, shape, library, dtype):
    """As where no whole call can be kept, because of an option's type."""
    monkeypatch.setattr(_recall, "_CONSTANTS", frozenset())
    convert = pytest.importorskip(library).asarray
    x, y, v = normal(shape, shape, (shape[0], 2), dtype=dtype)
    x, y, v = map(convert, (x / 16, np.asfortranarray(y / 16), v))

    def results(number):
        for k in Gaussian(number), Polynomial(1, number, -0.1), Polynomial(2, 0.1, number):
            yield from (xkern.kernel_matrix(k, x, other) for other in (None, y))
            yield xkern.kernel_matmul(k, x, y, v)

    numbers, expected = (3, 0.7, np.float32(9.1)), []
    for number in numbers:
        monkeypatch.setattr("xkern._dispatch._runners", {})
        expected += results(number)
    monkeypatch.setattr(kernel_products, "gather_points", None)
    monkeypatch.setattr(kernel_shortcut, "repeat", None)
    found = [result for number in numbers for result in results(number)]
    for got, wanted in zip(found, expected, strict=True):
        assert got.dtype == wanted.dtype
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("shape", [(10, 10), (2, 5, 7), (2, 640)], ids=str)
def test_a_small_linear_matrix_is_one_native_call(monkeypatch, shape, dtype):
    x, y = (np.rint(4 * z) for z in normal(shape, shape, dtype=dtype))
    k = Linear(1.0, 0.0)
    for other in (None, x, y) * 2:
        xkern.kernel_matrix(k, x, other)
    monkeypatch.setattr(_recall, "resolve", None)
    for k.gamma, k.beta in (2.0, 0.5), (0.0, -1.0):
        x += 1
        for other in None, x, y:
            products = x.astype(float) @ (x if other is None else other).mT
            wanted = (k.gamma * products + k.beta).astype(dtype)
            np.testing.assert_array_equal(xkern.kernel_matrix(k, x, other), wanted, strict=True)


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_small_polynomial_matrix_is_one_native_call(monkeypatch, library):
    x, y = (np.rint(z) for z in normal((5, 7), (6, 7), dtype="float64"))
    points, k = [*map(pytest.importorskip(library).asarray, (x, y))], Polynomial(1)
    for k.degree in (1, 2, 3) * 2:
        xkern.kernel_matrix(k, *points)
    for k.degree, error in (2.5, ValueError), (0, ValueError), (True, TypeError), ([2], TypeError):
        with pytest.raises(error, match="degree"):
            xkern.kernel_matrix(k, *points)
    monkeypatch.setattr(_recall, "resolve", None)
    for k.degree, k.gamma, k.beta in (3, 2.0, 0.5), (1, 0.5, 0.0), (2, 1.0, -1.0):
        wanted = (k.gamma * x @ y.T + k.beta) ** k.degree
        np.testing.assert_array_equal(xkern.kernel_matrix(k, *points), wanted)


def test_a_known_linear_matrix_is_not_taken_for_another():
    x, y = (np.rint(4 * z) for z in normal((6, 6), (6, 6), dtype="float32"))
    for _ in range(3):
        for gamma in 2.0, 3, np.float32(4), np.array(5.0), 2.0**60, np.nan:
            for other in y, y.T, y[:5], y.astype(float), y.astype(np.int8), y.tolist():
                got = xkern.kernel_matrix(Linear(gamma), x, other)
                np.testing.assert_array_equal(got, gamma * x @ np.transpose(other))
        with pytest.raises(ValueError, match="features"):
            xkern.kernel_matrix(Linear(), x, y[:, :5])
        with pytest.raises(TypeError, match="gamma"):
            xkern.kernel_matrix(Linear("1"), x, y)


def test_a_compiled_function_takes_numpy_points():
    torch = pytest.importorskip("torch")
    x, y = (np.rint(4 * z) for z in normal((6, 3), (6, 3), dtype="float32"))

    def both(x, y):
        return xkern.kernel_matrix(Linear(2.0), x) + xkern.kernel_matrix(Polynomial(2), x, y)

    for function in both, both, both, torch.compile(both, backend="eager"):
        np.testing.assert_array_equal(function(x, y), 2 * x @ x.T + (x @ y.T) ** 2)
