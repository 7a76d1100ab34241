"""Each branch of the pair kernel under the simulator. On a GPU the conformance suite covers it."""

import dataclasses

import numpy as np
import pytest

from support.simulator import run_simulated

pytestmark = pytest.mark.cuda_toolchain

# Form, profile, (g, n, m, d, t), cloud, and keywords of `make_problem`.
PRODUCTS = [
    ("matmul", "gaussian", (1, 3, 260, 2, 2), "far", {}),
    ("matmul", "matern52", (1, 3, 37, 18, 17), "unscaled", {"per_feature": True}),
    ("matmul", "user", (1, 2, 9, 2, 1), "duplicates", {}),
    ("log", "gaussian", (2, 2, 9, 1, 1), "normal", {"offsets": True}),
    ("log", "laplacian", (1, 2, 257, 1, 1), "normal", {"offsets": True}),
    ("symmetric", "matern32", (1, 35, 35, 2, 1), "tiny sigma", {}),
    ("matrix", "gaussian_cost", (1, 5, 3, 9, 1), "nan", {"offsets": True, "dtype": "float64"}),
]
MOMENTS = [
    ("moment", "laplacian", (1, 2, 258, 2, 2), "duplicates", {}),
    ("moment 2", "matern52", (1, 3, 33, 17, 17), "tiny sigma", {"per_feature": True}),
    ("moment of W", "tanh", (2, 3, 5, 3, 1), "normal", {}),
    ("moment", "polynomial", (1, 2, 3, 129, 1), "normal", {}),
]


def simulate(cases):
    """Every second case gets the kernel of large problems."""
    from xkern._primitives.pairs import Profile
    from xkern.testing import Target
    from xkern.testing._pair_problems import cauchy, make_problem
    from xkern_numba_cuda import _pair_plan

    for at, (form, name, sizes, cloud, keywords) in enumerate(cases):
        _pair_plan._SMALL = at % 2 * 2**40
        profile = Profile(name, 3 * (name == "polynomial"), cauchy if name == "user" else None)
        problem = make_problem(np.random.default_rng(1), form, profile, sizes, cloud, **keywords)
        problem.verify(Target("numba-cuda", "numpy", "cpu"))


@pytest.mark.parametrize("cases", [PRODUCTS, MOMENTS], ids=["products", "moments"])
def test_simulated_kernels_meet_the_bound(cases):
    pytest.importorskip("hypothesis")
    run_simulated(simulate, cases)


def simulate_many_vectors():
    from support.lopsided import lopsided_vectors
    from xkern.testing import Target

    problem = dataclasses.replace(lopsided_vectors(203, "float32", count=4), form="moment")
    problem.verify(Target("numba-cuda", "numpy", "cpu"))


def test_a_moment_keeps_small_vectors_after_a_large_one():
    pytest.importorskip("hypothesis")
    run_simulated(simulate_many_vectors)


def test_a_user_function_compiles_into_the_kernel():
    pytest.importorskip("numba_cuda._version")
    from xkern.plugin import UserFunction
    from xkern_numba_cuda._pair_operands import Variant
    from xkern_numba_cuda._pair_rows import rows

    def helper(s):
        return 1 + s

    function = UserFunction(lambda s: 1 / helper(s), {})
    ptx = rows(Variant("sum", function, features=1, vectors=1)).ptx((7, 5))
    assert "rcp." in ptx or "div.rn" in ptx
