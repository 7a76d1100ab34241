"""The public kernel products: shapes, types, options and memory."""

import math
import pickle
import re
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.sparse.linalg import LinearOperator, cg, eigsh

import xkern
from support.kernels import CASES, inverse_quadric, normal
from support.targets import MAIN, OTHERS, params, require
from xkern.kernels import DotProduct, Gaussian, Laplacian, Matern, Radial
from xkern.testing._drawing import generators

GAUSSIAN = CASES["Gaussian"]
# Each kind of array once, for default routing.
LIBRARIES = params({(t.library, t.device): t for t in OTHERS + MAIN}.values())


def traced_peak(call):
    """The result of a second call, and the most that NumPy held during it besides."""
    call()
    tracemalloc.start()
    try:
        result = call()
        return result, tracemalloc.get_traced_memory()[1] - result.nbytes
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("target", params([MAIN[1], MAIN[3]]))
def test_every_kernel_is_its_formula(target, name):
    case, (x, y, v) = CASES[name], normal((30, 3), (70, 3), (70, 2), dtype="float32")
    k = case.make(*case.parameters)
    with require(target).precision():
        got = target.numpy(xkern.kernel_matmul(k, *map(target.array, (x, y, v))))
    matrix = case.matrix(np, x.astype(float), y.astype(float), *case.parameters)
    assert np.all(np.abs(got - matrix @ v) <= 1e-5 * (np.abs(matrix) @ np.abs(v)))


@settings(max_examples=60, derandomize=True, database=None, deadline=None)
@given(
    generators, st.sampled_from(["v", "w", "vw"]), st.booleans(), st.sampled_from([None, 40_000])
)
def test_batches_broadcast(rng, present, vectors, budget):
    batch = tuple(rng.integers(1, 4, rng.integers(0, 4)))
    n, m, t = rng.integers(1, 90), rng.integers(1, 9), rng.integers(1, 4)

    def argument(*core):
        leading = [length if rng.random() < 0.6 else 1 for length in batch]
        return rng.standard_normal((*leading[rng.integers(0, len(batch) + 1) :], *core))

    x, y = argument(n, 3), argument(m, 3)
    v, w = (rng.standard_normal(length) if vectors else argument(length, t) for length in (m, n))
    k, matrix = Gaussian(1.3), GAUSSIAN.matrix(np, x, y, 1.3)
    columns = (lambda z: z[..., None]) if vectors else (lambda z: z)
    inner = matrix @ columns(v) * ("v" in present) if "v" in present else 0
    expected = matrix.mT @ (inner + columns(w) if "w" in present else inner)
    operands = (z if name in present else None for name, z in zip("vw", (v, w), strict=True))
    got = xkern.kernel_normal_matmul(k, x, y, *operands, max_memory=budget)
    np.testing.assert_allclose(columns(got), expected, atol=1e-11, strict=True)
    np.testing.assert_allclose(xkern.kernel_matrix(k, x, y), matrix, atol=1e-13, strict=True)
    product = columns(xkern.kernel_matmul(k, x, y, v))
    np.testing.assert_allclose(product, matrix @ columns(v), atol=1e-12, strict=True)


def test_a_batch_of_vectors_shares_one_pass_over_the_pairs():
    x, v = normal((50, 3), (40, 50, 1))
    told = xkern.explain(xkern.kernel_matmul, Gaussian(1), x, x, v, threads=1)
    assert " 1 tiles of" in str(told)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, math.inf])
def test_distance_kernels_are_exactly_symmetric_with_ones_on_the_diagonal(nu):
    (x,) = normal((2, 900, 20), dtype="float32")
    matrix = xkern.kernel_matrix(Matern(4, nu), x + 100)
    np.testing.assert_array_equal(matrix, matrix.mT)
    np.testing.assert_array_equal(np.diagonal(matrix, axis1=1, axis2=2), 1)
    np.testing.assert_allclose(matrix, xkern.kernel_matrix(Matern(4, nu), x + 100, x + 100), 1e-5)


@pytest.mark.parametrize("d", [3, 40])
def test_the_number_of_threads_changes_no_bit(d):
    x, y, v = normal((700, d), (5000, d), (5000, 2), dtype="float32")
    one, many = (xkern.kernel_matmul(Laplacian(3), x, y, v, threads=count) for count in (1, 7))
    assert one.tobytes() == many.tobytes()


def test_parameters_never_widen_and_compute_dtype_sets_the_arithmetic():
    x, v = normal((300, 3), (300,), dtype="float32")
    k = Gaussian(np.array([1.1, 1.2, 1.3]))
    exact = xkern.kernel_matmul(k, x.astype(float), x, v)
    assert exact.dtype == np.float64
    assert xkern.kernel_matmul(k, x, x, v).dtype == np.float32
    assert xkern.kernel_matrix(k, x.astype(np.float16)).dtype == np.float16
    assert xkern.kernel_matrix(k, x.astype(int)).dtype == np.float64
    wide = xkern.kernel_matmul(k, x, x, v, compute_dtype="float64")
    np.testing.assert_array_equal(wide, exact.astype(np.float32), strict=True)
    narrow = xkern.kernel_matmul(k, x.astype(float), x, v, compute_dtype="float32")
    np.testing.assert_array_equal(
        narrow, xkern.kernel_matmul(k, x, x, v).astype(float), strict=True
    )


def test_lists_are_points():
    assert xkern.kernel_matmul(Gaussian(1), [[0]], [[0], [1]], [1, 1]) == pytest.approx(1.6065307)


@pytest.mark.parametrize("budget", [None, 100_000])
def test_out_may_be_an_input(budget):
    x, y, v, w = normal((9000, 3), (20, 3), (20,), (9000,))
    k = Gaussian(1)
    expected = xkern.kernel_normal_matmul(k, x, y, v, w)
    assert xkern.kernel_normal_matmul(k, x, y, v, w, out=v, max_memory=budget) is v
    np.testing.assert_allclose(v, expected, rtol=1e-12)
    square = x[:3].copy()
    expected = xkern.kernel_matrix(k, square)
    np.testing.assert_array_equal(xkern.kernel_matrix(k, square, out=square), expected)


def test_ten_million_points_stay_within_a_budget():
    x, y, v = np.zeros((10**7, 3), np.float32), np.zeros((1000, 3), np.float32), np.ones(1000, "f")
    tracemalloc.start()
    try:
        xkern.kernel_matmul(Gaussian(1), x[:99], y, v)
        tracemalloc.reset_peak()
        before = tracemalloc.get_traced_memory()[0]
        got = xkern.kernel_matmul(Gaussian(1), x, y, v, max_memory="16MiB")
        peak = tracemalloc.get_traced_memory()[1] - before
    finally:
        tracemalloc.stop()
    assert np.all(got == 1000)
    assert peak - got.nbytes <= 16 * 2**20


def test_the_normal_product_does_not_hold_a_long_vector_under_a_budget():
    x, y, v, w = normal((400_000, 2), (10, 2), (10,), (400_000,), dtype="float32")
    k, budget = Gaussian(1), 200_000
    got, peak = traced_peak(lambda: xkern.kernel_normal_matmul(k, x, y, v, w, max_memory=budget))
    assert peak <= budget
    np.testing.assert_allclose(got, xkern.kernel_normal_matmul(k, x, y, v, w), rtol=1e-5)


@pytest.mark.parametrize("t", [1, 3000])
def test_a_refusal_of_the_normal_product_names_a_budget_that_works(t):
    arguments = Gaussian(1), *normal((40, 2), (10, 2), (10, t), (40, t))
    with pytest.raises(MemoryError, match="kernel_normal_matmul") as refusal:
        xkern.kernel_normal_matmul(*arguments, max_memory=8)
    least = int(re.findall(r"least that works is (\d+)", str(refusal.value))[0])
    got = xkern.kernel_normal_matmul(*arguments, max_memory=least)
    np.testing.assert_allclose(got, xkern.kernel_normal_matmul(*arguments), atol=1e-11)


def test_scratch_does_not_grow_with_the_number_of_pairs():
    def scratch(n):
        x = np.broadcast_to(np.float32(0), (n, 64))
        return xkern.explain(xkern.kernel_matmul, Gaussian(1), x, x, x, threads=2).scratch_bytes

    # With AVX-512, 10**5 points do not yet run in steps, and so need less.
    assert scratch(10**5) <= 4 * 2**20
    assert max(scratch(10**7), scratch(10**8)) <= scratch(10**6) <= 4 * 2**20


def test_built_in_and_jitted_functions_serve_as_kernels():
    numba = pytest.importorskip("numba")
    (x,) = normal((5, 2))
    np.testing.assert_allclose(xkern.kernel_matrix(DotProduct(math.exp), x), np.exp(x @ x.T))
    jitted = xkern.kernel_matrix(Radial(numba.njit(inverse_quadric)), x)
    np.testing.assert_allclose(jitted, CASES["Radial"].matrix(np, x, x, 1))


def test_a_kernel_can_be_pickled_and_changed():
    (x,) = normal((5, 2))
    k = pickle.loads(pickle.dumps(Matern(2.0, nu=0.5)))
    k.sigma = 3.0
    assert repr(k) == "Matern(sigma=3.0, nu=0.5)"
    np.testing.assert_array_equal(xkern.kernel_matrix(k, x), xkern.kernel_matrix(Laplacian(3), x))


@pytest.mark.parametrize("target", LIBRARIES)
def test_scipy_solves_and_diagonalises_through_the_operator(target):
    x, b = normal((120, 3), (120,))
    with require(target).precision():
        operator = xkern.kernel_operator(Laplacian(1.3), target.array(x))
        assert isinstance(operator, LinearOperator)
        solution, info = cg(operator, b, rtol=1e-10)
        largest = eigsh(operator, k=3, v0=b, return_eigenvectors=False)
    matrix = CASES["Laplacian"].matrix(np, x, x, 1.3)
    assert info == 0
    np.testing.assert_allclose(solution, np.linalg.solve(matrix, b), atol=1e-7)
    np.testing.assert_allclose(np.sort(largest), np.linalg.eigvalsh(matrix)[-3:])


def test_a_rectangular_operator_has_a_transpose_and_takes_any_vectors():
    x, y, v, w = normal((7, 3), (5, 3), (5, 2), (7,), dtype="float32")
    operator, matrix = xkern.kernel_operator(Gaussian(1.3), x, y), GAUSSIAN.matrix(np, x, y, 1.3)
    assert (operator.shape, operator.dtype, (operator @ v).dtype) == ((7, 5), "float32", "float32")
    for got, expected in [
        (operator @ v, matrix @ v),
        (operator.T @ w, matrix.T @ w),
        (operator.rmatvec(w), matrix.T @ w),
        (operator.rmatmat(x), matrix.T @ x),
        (operator @ (v * (1 + 2j)), matrix @ v * (1 + 2j)),
        (operator @ np.arange(5), matrix @ np.arange(5)),
    ]:
        np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.parametrize("backend", ["reference", "numba-cpu"])
def test_a_function_sees_every_finite_squared_distance(backend):
    x = np.array([[0], [1e19]], np.float32)
    k = xkern.kernel_matrix(xkern.kernels.Radial(math.sqrt), x, backend=backend)
    np.testing.assert_allclose(k, np.abs(x - x.T), rtol=1e-6)
