"""Problems that lose the most that a long sum can."""

import itertools

import numpy as np

from xkern._primitives.pairs import Profile
from xkern.testing._pair_problems import Problem


def lopsided(d, dtype, count=40):
    """A Gaussian matrix between points with two large features, and the others tiny and equal.

    In some pair, each run of any length is just under half a unit in the last place of its sum.
    The first and the last point of each side are 0.
    """
    x, y = np.zeros((2, 1, count, d), dtype)
    for row, (size, run) in enumerate(itertools.product((32.5, 65), 2.0 ** np.arange(7)), 1):
        tiny = np.sqrt(0.49 * np.spacing(x.dtype.type(size)) / run)
        x[0, row], y[0, row] = tiny, -tiny * (row % 2)
        x[0, row, :5:4] = np.sqrt([0.7502 * size, 0.2501 * size])
        y[0, row, :5:4] = x[0, row, :5:4] * [1, -1]
    operands = [x, y, np.ones((1, 1), dtype), *[None] * 7]
    return Problem("matrix", Profile("gaussian"), operands, dtype, dtype)


def lopsided_vectors(t, dtype, d=4, count=20):
    """A gradient in which each pair's `G·V` is 1 and then terms that are tiny and equal.

    In each feature of Y, a run of 1, 16, 64 or 1,024 is just under half a unit in the last place.
    """
    x, one = np.ones((1, count, d), dtype), np.ones(1, dtype)
    y = np.resize(np.eye(d, dtype=dtype), x.shape)
    g, v = np.ones((2, 1, count, t), dtype)
    v[0, :, 1:] = 0.49 * np.finfo(dtype).eps / np.resize([1, 16, 64, 1024], (count, 1))
    operands = [x, y, None, one, one, None, None, v, g, None]
    return Problem("gradient", Profile("polynomial", 1), operands, dtype, dtype)
