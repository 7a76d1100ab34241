"""numba-cpu's small matrices in two parts: whole vectors across the points, and the rest."""

import itertools

import numpy as np
import pytest

import xkern
from support.linear import DTYPES, LAYOUTS, assert_is_exact, way, whole_numbers
from xkern.kernels import Linear, Polynomial
from xkern_numba_cpu import _pair_remainder, _pair_thin_plan


@pytest.fixture
def in_two(monkeypatch):
    """Whatever can be split is."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_thin_plan, "plan", lambda _: None)
    monkeypatch.setattr(_pair_remainder, "_SHARE", 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), [(33, 35, 16), (7, 49, 70), (51, 5, 31)])
def test_the_parts_meet_with_any_strides(in_two, n, m, d, dtype):
    x, y = whole_numbers(n, d, dtype), whole_numbers(m, d, dtype)
    names = "rows", "columns", "backwards", "features backwards", "one point"
    for first, second, order in itertools.product(names, names, "CF"):
        points, frame = (LAYOUTS[first](x), LAYOUTS[second](y)), np.full((n + 2, m + 2), 0.5, dtype)
        frame = frame.copy(order)
        assert "and then" in way(Linear(), *points)
        assert_is_exact(*points, out=frame[1:-1, 1:-1])
        assert np.count_nonzero(frame == 0.5) == frame.size - n * m


@pytest.mark.parametrize("order", "CF")
def test_a_batch_of_powers_is_raised_once_in_every_repetition(in_two, order):
    x, y = np.sign(whole_numbers(3 * 9, 20)).reshape(3, 9, 20), np.sign(whole_numbers(35, 20))
    y = y.copy(order)
    assert "and then" in way(Polynomial(3, 2, 1), x, y)
    for _ in range(4):
        found = xkern.kernel_matrix(Polynomial(3, 2, 1), x, y)
        np.testing.assert_array_equal(found, (2 * x @ y.T + 1) ** 3)


def test_a_symmetric_matrix_stays_whole(in_two):
    x = np.random.default_rng(0).standard_normal((40, 35), np.float32).T
    assert "and then" in way(Linear(), x, x.copy("F"))
    assert "and then" not in way(Linear(), x)
    found = xkern.kernel_matrix(Linear(), x)
    np.testing.assert_array_equal(found, found.T)
