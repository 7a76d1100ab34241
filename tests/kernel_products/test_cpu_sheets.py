"""Gradients of numba-cpu in sheets, forced on problems too small to take them."""

import dataclasses
import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support.lopsided import lopsided_vectors
from xkern._primitives.pairs import Profile
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_problems import CLOUDS, Problem, make_problem
from xkern_numba_cpu._sheets import layout, plan

GAUSSIAN, LAPLACIAN, CUBIC = Profile("gaussian"), Profile("laplacian"), Profile("polynomial", 3)
TARGET = Target("numba-cpu", "numpy", "cpu")
FORMS = "gradient", "gradient 2", "gradient of W", "gradient of W 2"


@pytest.fixture
def plans(monkeypatch):
    """Those in sheets that the test makes. It must make one."""
    found, make = [], plan._plan

    def recording(sheets):
        found.append(make(sheets))
        return found[-1]

    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(plan, "_plan", recording)
    yield found
    assert any(found)


@pytest.fixture
def forced(plans, monkeypatch):
    monkeypatch.setattr(plan, "_pays", lambda _: True)
    monkeypatch.setattr(plan, "_LEAST_EDGE_FEATURES", 0)
    return monkeypatch


@pytest.fixture
def small(forced):
    forced.setattr(layout, "_LONGEST", 48)


def problem_of(form, profile, sizes, *more, **options):
    return make_problem(np.random.default_rng(0), form, profile, sizes, *more, **options)


@pytest.mark.parametrize("cloud", CLOUDS)
@pytest.mark.parametrize("profile", [GAUSSIAN, LAPLACIAN], ids=lambda p: p.name)
def test_every_cloud_in_several_sheets(small, profile, cloud):
    for form, (n, m) in zip(FORMS, [(101, 70), (70, 101)] * 2, strict=True):
        problem_of(form, profile, (2, n, m, 19, 2), cloud, per_feature="2" in form).verify(TARGET)


@pytest.mark.parametrize(
    ("unread", "same_points"),
    [*itertools.product([(), (2,), (0, 1)], [False, True]), ((0,), False), ((1,), False)],
)
def test_hints(small, unread, same_points):
    for form, profile, dtype in [
        ("gradient of W", GAUSSIAN, "float32"),
        ("gradient of W 2", GAUSSIAN, "float64"),
        ("gradient of W", CUBIC, "float32"),
    ]:
        problem = problem_of(form, profile, (1, 110, 61, 24, 1), "duplicates", dtype)
        problem = problem.with_hints(unread, same_points)
        problem.check(got := problem.solve(TARGET))
        assert not any(got[at].any() for at in unread)


@pytest.mark.parametrize(
    "sizes",
    [
        (1, 1, 1, 1, 1),
        (1, 40, 600, 9, 70),
        (1, 300, 3, 56, 1),
        (1, 9, 7, 1100, 300),
        (9, 5, 6, 8, 1),
    ],
)
def test_ragged_items_and_batches(forced, sizes):
    forced.setattr(layout, "_BATCH_BYTES", 2000)
    for form, profile in [("gradient 2", GAUSSIAN), ("gradient", CUBIC)]:
        problem_of(form, profile, sizes, "normal" if profile == CUBIC else "clusters").verify(
            TARGET
        )


@pytest.mark.parametrize("name", ["offset", "transposed", "sliced", "reversed"])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_layouts(small, name, dtype):
    for form in "gradient", "gradient of W":
        problem = problem_of(form, GAUSSIAN, (2, 60, 75, 16, 3), "duplicates", dtype)
        operands = [z if z is None else laid_out(z, name) for z in problem.operands]
        problem = dataclasses.replace(problem, operands=operands)
        problem.with_hints((), same_points="W" in form).verify(TARGET)


@pytest.mark.parametrize("vectors", [256, 301, 2200])
@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_many_vectors(forced, vectors, dtype):
    """Some pairs are near, and the last sheet on each side is ragged."""
    forced.setattr(layout, "_LONGEST", 96)
    problem = problem_of("gradient", LAPLACIAN, (2, 107, 109, 9, vectors), "duplicates", dtype)
    problem.verify(TARGET)
    for name in "transposed", "reversed":
        problem.operands[7:9] = (laid_out(z, name) for z in problem.operands[7:9])
        problem.verify(TARGET)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_vectors_after_a_large_one_are_kept(forced, dtype):
    lopsided_vectors(40_000, dtype).verify(TARGET)


def test_offsets(small):
    problem_of("gradient", GAUSSIAN, (2, 60, 75, 20, 1), "far", offsets=True).verify(TARGET)


@pytest.mark.parametrize("far", [1e30, np.inf])
def test_far_points_add_nothing(small, far):
    problem_of("gradient 2", GAUSSIAN, (1, 60, 75, 20, 1)).verify_with_far_points(TARGET, far)


@pytest.mark.parametrize("shift", [0, 30], ids=["expanded", "near"])
def test_long_sums_of_equal_terms(forced, shift):
    n = 20_000
    x, y = np.full((1, n, 8), 0.3 + shift, np.float32), np.full((1, 2, 8), 0.1, np.float32)
    y[0, 0] += shift
    v, g = (np.full((1, count, 1), 0.7, np.float32) for count in (2, n))
    operands = [x, y, np.ones((1, 8), np.float32), None, None, None, None, v, g, None]
    Problem("gradient 2", GAUSSIAN, operands, "float32", "float32").verify(TARGET)


@pytest.mark.parametrize("vectors", [3, 300])
def test_threads_change_no_bit(forced, vectors):
    problem = problem_of("gradient 2", GAUSSIAN, (1, 400, 530, 70, vectors), "duplicates")
    results = []
    for threads in 1, 2, 7:
        with xkern.options(threads=threads):
            results.append(problem.solve(TARGET))
    for one, *others in zip(*results, strict=True):
        assert all(np.array_equal(one, other) for other in others)


def test_a_budget_makes_sheets_smaller(plans, forced):
    problem = problem_of("gradient of W", GAUSSIAN, (1, 500, 400, 128, 1))
    dataclasses.replace(problem, max_memory=2 << 20).verify_sample(TARGET, np.random.default_rng(0))
    assert plans[0] is None
    assert plans[-1].scratch_bytes <= 2 << 20


def test_a_laplacian_slope_tells_a_tiny_distance_from_zero(forced):
    """The squares of these differences underflow unless they are scaled first."""
    x, sigma = np.array([[[0], [1e-23]]], np.float32), np.full((1, 1), 2e-5, np.float32)
    operands = [x, x, sigma, *[None] * 6, np.ones((1, 2, 2), np.float32)]
    for pays in True, False:
        forced.setattr("xkern._dispatch._runners", {})
        forced.setattr(plan, "_pays", lambda _, pays=pays: pays)
        Problem("gradient of W", LAPLACIAN, operands, "float32", "float32").verify(TARGET)
