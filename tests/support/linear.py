"""Points whose dot products are exact, for the tests of numba-cpu's ways to a matrix."""

import numpy as np

import xkern
from xkern._primitives.pairs import Profile
from xkern.kernels import Linear

LINEAR = Profile("polynomial", 1)
DTYPES = ["float32", "float64"]
LAYOUTS = {
    "rows": np.ascontiguousarray,
    "columns": np.asfortranarray,
    "backwards": lambda x: np.ascontiguousarray(x[::-1, ::-1])[::-1, ::-1],
    "features backwards": lambda x: np.asfortranarray(x[:, ::-1])[:, ::-1],
    "spaced": lambda x: np.repeat(x, 2, axis=1)[:, ::2],
    "one point": lambda x: np.broadcast_to(x[:1], x.shape),
    "one feature": lambda x: np.broadcast_to(x[:, :1].copy(), x.shape),
}


def way(*arguments, **options):
    return str(xkern.explain(xkern.kernel_matrix, *arguments, **options))


def whole_numbers(n, d, dtype="float32"):
    return np.random.default_rng(n).integers(-9, 10, (n, d)).astype(dtype)


def assert_is_exact(x, y, **options):
    wanted = 2 * x.astype(float) @ y.astype(float).mT - 3
    np.testing.assert_array_equal(xkern.kernel_matrix(Linear(2, -3), x, y, **options), wanted)
