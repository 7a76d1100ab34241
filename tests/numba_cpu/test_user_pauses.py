"""Tasks that call a user's function give the same bits when they pause at every chance."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import xkern
from support.operations import add
from xkern_numba_cpu import _user_pace

RNG = np.random.default_rng(0)


@xkern.vectorize
def subtract(x, y):
    return x - y


@pytest.fixture(autouse=True)
def _hurried(monkeypatch):
    """For the functions of this file, which only its tests compile."""
    monkeypatch.setattr(_user_pace, "_PAUSE_NANOSECONDS", 0)
    with xkern.options(backend="numba-cpu", threads=2):
        yield


@pytest.mark.parametrize("shape", [(1000, 1), (3, 50_000), (100, 2049), (37, 5)])
def test_a_left_fold(shape):
    x = RNG.random(shape, np.float32)
    assert_array_equal(subtract.reduce(x), np.subtract.reduce(x))
    assert_array_equal(subtract.reduce(x, initial=3), np.subtract.reduce(x, initial=3))
    expected = np.subtract.accumulate(x)
    assert_array_equal(subtract.accumulate(x, out=x), expected)


def test_a_tree(monkeypatch):
    x = RNG.standard_normal((300, 1001), np.float32)[:, :999]
    hurried = xkern.vectorize(identity=0)(lambda x, y: x + y)
    got = [hurried.reduce(x, axis=axis) for axis in (None, 1)]
    monkeypatch.undo()
    assert_array_equal(got[0], add.reduce(x, axis=None))
    assert_array_equal(got[1], add.reduce(x, axis=1))


def test_a_map_in_place():
    x, y = RNG.random((7, 30, 101), np.float32), RNG.random((7, 1, 101), np.float32)
    expected = x - y
    assert_array_equal(subtract(x, y, out=x), expected)
