"""numba-cpu's scores in vectors along the features."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support.linear import whole_numbers
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Linear, Radial
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_oracle import Pairs
from xkern.testing._pair_problems import make_problem
from xkern_numba_cpu import _pair_choice, _pair_dots_plan, _pair_items, _pair_thin_plan

GAUSSIAN, LAPLACIAN, LINEAR = Profile("gaussian"), Profile("laplacian"), Profile("polynomial", 1)
TARGET = Target("numba-cpu", "numpy", "cpu")


@pytest.fixture
def never_thin(monkeypatch):
    """`_pair_thin` would take the small `Linear` matrices."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_thin_plan, "_fitting", lambda _: [])


@pytest.fixture(params=["whole", "cut"])
def dots(request, monkeypatch, never_thin):
    """Any call takes them. Cut, it has several runs, chunks, segments, tiles and ranges."""
    monkeypatch.setattr(_pair_choice, "_dots_pay", lambda _: True)
    small = {"_PRODUCTS": 4, "_SQUARES": 4, "_CHUNK_BYTES": 1024, "_COLUMNS": 12}
    small |= {"_ROWS_FOR_A_COPY": 3, "_COLUMNS_FOR_A_COPY": 12}
    small |= {"_FEATURES_PER_ROW": 8, "_ITEMS_WANTED": 200}
    if request.param == "cut":
        monkeypatch.setattr(_pair_items, "SHARE_COST", 200)
        for name, value in {**small, "TASK_COST": 200, "PAIRED_COST": 0}.items():
            monkeypatch.setattr(_pair_dots_plan, name, value)


@pytest.fixture
def as_with_avx2(monkeypatch, never_thin):
    """With AVX-512, fewer points take dots."""
    monkeypatch.setattr(_pair_choice, "_FEW", 10**9)


def takes_dots(operation, *arguments, **options):
    return "along the features" in str(xkern.explain(operation, *arguments, **options))


@pytest.mark.parametrize("sizes", [(1, 23, 38, 331, 3), (2, 17, 2, 333, 1)], ids=str)
@pytest.mark.parametrize(
    ("form", "profile", "clouds", "dtype"),
    [
        ("matrix", LINEAR, ("normal", "nan"), "float32"),
        ("matrix", LINEAR, ("normal",), "float16"),
        ("symmetric", LINEAR, ("normal", "nan"), "float64"),
        ("matmul", Profile("polynomial", 3), ("normal",), "float32"),
        ("matrix", GAUSSIAN, ("far", "tiny sigma", "outlier", "unscaled", "nan"), "float32"),
        ("symmetric", LAPLACIAN, ("duplicates", "clusters"), "float32"),
        ("matmul", GAUSSIAN, ("unscaled", "duplicates"), "float64"),
        ("log", GAUSSIAN, ("normal", "far"), "float32"),
    ],
)
def test_dots_meet_the_bound(dots, form, profile, clouds, dtype, sizes):
    rng = np.random.default_rng(0)
    for cloud in clouds:
        keywords = {"per_feature": cloud == "unscaled", "offsets": form == "log"}
        problem = make_problem(rng, form, profile, sizes, cloud, dtype, **keywords)
        problem.verify(TARGET)
        if form != "symmetric":
            for layouts in ("transposed", "offset"), ("sliced", "reversed"):
                problem.operands[:2] = map(laid_out, problem.operands, layouts)
                dataclasses.replace(problem, max_memory=1 << 17).verify(TARGET)


def test_every_edge_of_a_tile(dots):
    for n in range(1, 12):
        x, y = whole_numbers(n, 64 + n), whole_numbers(13 - n // 2, 64 + n)
        np.testing.assert_array_equal(xkern.kernel_matrix(Linear(), x, y), x @ y.T)
        np.testing.assert_array_equal(xkern.kernel_matrix(Linear(), x), x @ x.T)


@pytest.mark.parametrize(("n", "m", "d"), [(2, 2, 4001), (701, 5, 1030), (130, 141, 9001)])
def test_whole_numbers_are_exact_within_any_budget(as_with_avx2, n, m, d):
    x, y = whole_numbers(n, d), whole_numbers(m, d)[::-1]
    arguments, wanted = (Linear(2, 3), x, y), 2 * x.astype(float) @ y.T + 3
    for budget in (None, None, 1 << 20, 1 << 16):
        assert takes_dots(xkern.kernel_matrix, *arguments, max_memory=budget)
        found = xkern.explain(xkern.kernel_matrix, *arguments, max_memory=budget)
        assert found.scratch_bytes <= (budget or np.inf)
        np.testing.assert_array_equal(xkern.kernel_matrix(*arguments, max_memory=budget), wanted)
    out = np.full((m, 2 * n), np.nan, np.float32)[:, ::2].T
    np.testing.assert_array_equal(xkern.kernel_matrix(*arguments, out=out), wanted)


def test_a_repeated_brief_call_reads_its_own_numbers():
    for number in (1, 2, 3):
        x = whole_numbers(3, 500) + number
        got = xkern.kernel_matrix(Linear(number, -number), x, x[:2])
        np.testing.assert_array_equal(got, number * (x @ x[:2].T - 1))


@pytest.mark.parametrize(
    ("k", "n", "m"),
    [
        (Linear(), 3, 4),
        (Linear(), 90, 70),
        (Linear(), 1, 203),
        (Linear(), 4, 203),
        (Gaussian(90), 30, 31),
        (Gaussian(90), 500, 6),
    ],
    ids=str,
)
def test_threads_change_no_bit(as_with_avx2, k, n, m):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((count, 12_001), np.float32) for count in (n, m))
    assert takes_dots(xkern.kernel_matrix, k, x, y)
    one, *others = (xkern.kernel_matrix(k, x, y, threads=n) for n in (1, 2, 7))
    for other in others:
        np.testing.assert_array_equal(one, other)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_terms_after_a_large_one(dtype):
    """They all round the same way, which is the worst for a run."""
    d = 2048 // np.dtype(dtype).itemsize
    problem = make_problem(np.random.default_rng(0), "matrix", GAUSSIAN, (1, 8, 1, d, 1))
    x = np.ones((1, 8, d)) * np.sqrt(np.linspace(0.3, 0.7, 8)[:, None] * 64 * np.finfo(dtype).eps)
    x[..., 0] = 8
    operands = [z.astype(dtype) for z in (x, 0 * x[:, :1], np.ones((1, 1)))] + problem.operands[3:]
    dataclasses.replace(problem, operands=operands, dtype=dtype, working=dtype).verify(TARGET)


def test_a_function_sees_a_distance_whose_unscaled_square_underflows():
    x, k = np.full((1, 512), 1e-23, np.float32), Radial(lambda s: s * 1e30, sigma=1e-4)
    assert takes_dots(xkern.kernel_matrix, k, x, 0 * x)
    np.testing.assert_allclose(xkern.kernel_matrix(k, x, 0 * x), 512e-8, rtol=1e-5)


def assert_rounding_one_way_meets_the_bound(x, run):
    """Fill `x` so that each `run` of features adds just under half a unit to the first one's 1."""
    eps, d = np.finfo(x.dtype).eps, x.shape[-1]
    x[...], x[..., 0] = np.sqrt(0.499 * eps / run), 1
    square = 1 + (d - 1) * np.longdouble(x.flat[1]) ** 2
    for s in np.linspace(1, 1.25, 40 if d < 1000 else 1) * (64 if x.itemsize == 4 else 1024):
        sigma = x.dtype.type(s**-0.5)
        got = xkern.kernel_matrix(Gaussian(sigma), x, np.zeros((1, d), x.dtype))
        wanted = np.exp(-square / np.longdouble(sigma) ** 2 / 2)
        assert np.abs(got / wanted - 1).max() <= eps * np.sqrt(d) * (8 + s)


def test_a_run_leaves_room_for_the_rounding_of_sigma():
    assert_rounding_one_way_meets_the_bound(np.empty((4, 256)), 1)


def test_many_runs_that_round_one_way(monkeypatch):
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_dots_plan, "_ITEMS_WANTED", 1)  # As in a large batch.
    assert_rounding_one_way_meets_the_bound(np.empty((1, 5_000_000)), 256)


@pytest.mark.parametrize(
    ("shape", "dtype", "run"),
    [
        ((2, 30001, 9), "float32", 16),
        ((2, 30001, 9), "float64", 16),
        ((10**6, 9), "float64", 128),
    ],
    ids=["float32", "float64", "slices"],
)
def test_transposed_points_that_round_one_way(shape, dtype, run):
    assert_rounding_one_way_meets_the_bound(np.empty(shape, dtype).mT, run)


def test_an_infinite_distance_stays_infinite_over_many_features():
    x = np.zeros((2, 5000, 9), np.float32).mT
    x[:, 0, 0], x[:, 1, 1] = np.inf, np.nan
    got = xkern.kernel_matrix(Gaussian(1), x, np.zeros((1, 5000), np.float32))
    np.testing.assert_array_equal(got[..., 0], [[0, np.nan, *[1] * 7]] * 2)


@pytest.mark.parametrize("shift", [0, 8], ids=["expanded", "repaired"])
@pytest.mark.parametrize("run", [1, 16])
def test_the_expansion_of_points_that_round_one_way(run, shift):
    d, eps = 2500, np.finfo(float).eps
    x, y = np.zeros((2, 120, d))
    x[0] = y[1] = np.sqrt(0.49 * eps / run)
    x[0, 0] = y[1, 0] = 1.001
    x[0, -1] = y[0, -1] = shift
    k = Gaussian(1 / 32)
    assert "expansion" in str(xkern.explain(xkern.kernel_matrix, k, x, y))
    s = 1024 * np.sum((x[:3, None].astype(np.longdouble) - y[:3]) ** 2, axis=-1)
    error = np.abs(xkern.kernel_matrix(k, x, y)[:3, :3] - np.exp(-s / 2))
    assert np.all(error <= eps * np.sqrt(d) * (8 + s) * np.exp(-s / 2) + np.finfo(float).tiny)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [4, 21, 300])
def test_one_point_against_short_points_in_place(dots, d, dtype):
    rng = np.random.default_rng(0)
    for cloud in "normal", "nan":
        make_problem(rng, "matrix", LINEAR, (2, 1, 39, d, 1), cloud, dtype).verify(TARGET)
    x, y = whole_numbers(1, d, dtype), whole_numbers(1031, d, dtype)
    y[5, -1], y[-2, 0] = np.inf, np.nan
    for others in y, y[::-1], y[:3], np.broadcast_to(y[0], y.shape):
        assert takes_dots(xkern.kernel_matrix, Linear(), x, others)
        with np.errstate(invalid="ignore"):
            wanted = (others.astype(float) * x).sum(1, keepdims=True)
        np.testing.assert_array_equal(xkern.kernel_matrix(Linear(), others, x), wanted)
        np.testing.assert_array_equal(xkern.kernel_matrix(Linear(2), x, others), 2 * wanted.T)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("m", [1, 2, 3, 6])
def test_one_point_against_less_than_a_group(dots, m, dtype):
    """Spaced and reversed features are gathered first. The counts share out the short lengths."""
    for cloud in "normal", "nan":
        problem = make_problem(
            np.random.default_rng(0), "matrix", LINEAR, (2, 1, m, 7001, 1), cloud, dtype
        )
        problem.verify(TARGET)
    for d in *range(1 + m % 3, 70, 3), 3071, 3073, 30_011:
        x, y = (whole_numbers(2 * n, d, dtype).reshape(2, n, d) for n in (1, m))
        y[1, 0, -1], y[1, -1, d // 2] = np.inf, np.nan
        one_feature = np.broadcast_to(y[..., :1].copy(), y.shape)
        for others in y, y[:, ::-1], y[..., ::-1], y.mT.copy().mT, one_feature:
            with np.errstate(invalid="ignore"):
                wanted = 2 * (others.astype(float) * x).sum(2, keepdims=True) - 3
            for budget in None, 1 << 16:
                arguments = Linear(2, -3), others, x
                assert takes_dots(xkern.kernel_matrix, *arguments, max_memory=budget)
                got = xkern.kernel_matrix(*arguments, max_memory=budget)
                np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [97, 3000, 1_000_003])
@pytest.mark.parametrize("run", [1, 96])
def test_a_lone_pair_whose_terms_round_one_way(run, d, dtype):
    x = np.full((1, d), 0.499 * np.finfo(dtype).eps / run, dtype)
    x[0, 0], x[0, -1], y = 1, -1, np.ones((1, d), dtype)
    assert takes_dots(xkern.kernel_matrix, Linear(), x, y)
    expected = Pairs(LINEAR, (x, y, None, 1, 0, None, None), dtype).matrix()
    expected.verify(xkern.kernel_matrix(Linear(), x, y), dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", ["matrix", "matmul"])
def test_the_distances_of_few_transposed_points_go_along_the_features(form, dtype):
    x, y = (np.asfortranarray(whole_numbers(n, 1001, dtype)) for n in (17, 33))
    assert takes_dots(xkern.kernel_matrix, Gaussian(90), x, y)
    for cloud in "normal", "far", "nan":
        sizes = 1, 17, 33, 1001, 1
        problem = make_problem(np.random.default_rng(0), form, GAUSSIAN, sizes, cloud, dtype)
        problem.operands[:2] = (laid_out(z, "transposed") for z in problem.operands[:2])
        problem.verify(TARGET)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_threads_share_the_features_of_transposed_points(dtype):
    rng = np.random.default_rng(0)
    for cloud in "normal", "far", "nan":
        problem = make_problem(rng, "matrix", GAUSSIAN, (1, 50, 53, 2001, 1), cloud, dtype)
        problem.operands[:2] = (laid_out(z, "transposed") for z in problem.operands[:2])
        problem.verify(TARGET)
    arguments = Gaussian(40), *(rng.normal(size=(9001, n)).astype(dtype).T for n in (30, 33))
    assert takes_dots(xkern.kernel_matrix, *arguments)
    assert "× 9001" not in str(xkern.explain(xkern.kernel_matrix, *arguments))
    one, seven = (xkern.kernel_matrix(*arguments, threads=n) for n in (1, 7))
    np.testing.assert_array_equal(one, seven)
