"""numba-cpu's slices of very many features."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Linear
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_problems import make_problem
from xkern_numba_cpu import _pair_choice, _pair_slices

GAUSSIAN, LAPLACIAN = Profile("gaussian"), Profile("laplacian")
TARGET = Target("numba-cpu", "numpy", "cpu")


@pytest.fixture
def short_slices(monkeypatch):
    """Any call takes them, two at a time."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_slices, "_SLICE_BYTES", 128)
    monkeypatch.setattr(_pair_slices, "_PARTS_BYTES", 2 * 4 * 70 * 83)
    monkeypatch.setattr(_pair_slices, "_pays", lambda _: True)
    monkeypatch.setattr(_pair_choice, "_dots_pay", lambda _: False)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize(
    ("form", "profile", "clouds"),
    [
        ("matrix", GAUSSIAN, ("normal", "far", "tiny sigma", "outlier", "nan")),
        ("symmetric", LAPLACIAN, ("duplicates", "clusters")),
        ("matrix", Profile("polynomial", 3), ("normal", "nan")),
        ("matmul", GAUSSIAN, ("unscaled", "duplicates")),
        ("log", GAUSSIAN, ("normal", "far")),
    ],
)
def test_slices_meet_the_bound(short_slices, form, profile, clouds, batch):
    rng = np.random.default_rng(0)
    for cloud in clouds:
        keywords = {"per_feature": cloud == "unscaled", "offsets": form == "log"}
        problem = make_problem(rng, form, profile, (batch, 70, 83, 115, 3), cloud, **keywords)
        problem.verify(TARGET)
        if form != "symmetric":
            layouts = "transposed", "reversed"
            problem.operands[:2] = map(laid_out, problem.operands, layouts)
            dataclasses.replace(problem, max_memory=1 << 19).verify(TARGET)


@pytest.mark.parametrize("points", [5, 37])
def test_slices_of_whole_numbers_are_exact(points):
    x, y = (np.random.default_rng(n).integers(-9, 10, (20_011, n)).T for n in (points, 50))
    arguments = Linear(2, 3), x.astype(np.float32), y.astype(np.float16)
    assert "in slices" in str(xkern.explain(xkern.kernel_matrix, *arguments))
    np.testing.assert_array_equal(xkern.kernel_matrix(*arguments), 2 * x @ y.T + 3)
    tight = xkern.explain(xkern.kernel_matrix, *arguments, max_memory=1 << 20)
    assert tight.scratch_bytes <= 1 << 20


@pytest.mark.parametrize("budget", [1 << 20, 4 << 20])
def test_a_budget_takes_fewer_slices_at_a_time(budget):
    x, y = (
        np.random.default_rng(n).normal(size=(70_000, n)).astype(np.float32).T for n in (100, 64)
    )
    found = xkern.explain(xkern.kernel_matrix, Gaussian(265), x, y, max_memory=budget)
    assert "in slices" in found.description and found.scratch_bytes <= budget
    x64, y64 = x.astype(float), y.astype(float)
    squares = (x64**2).sum(1)[:, None] + (y64**2).sum(1) - 2 * x64 @ y64.T
    matrix = xkern.kernel_matrix(Gaussian(265), x, y, max_memory=budget)
    np.testing.assert_allclose(matrix, np.exp(squares / -2 / 265**2), rtol=2e-6)


def test_threads_change_no_bit_of_a_sliced_product():
    x, y = np.random.default_rng(0).normal(size=(2, 120, 9000)).astype(np.float32)
    arguments = Gaussian(90), x, y, y[:, 0]
    assert "in slices" in str(xkern.explain(xkern.kernel_matmul, *arguments))
    one, three = (xkern.kernel_matmul(*arguments, threads=n) for n in (1, 3))
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("form", ["matrix", "symmetric", "matmul", "log"])
@pytest.mark.parametrize(("d", "length"), [(1024, 512), (2003, 500)])
def test_few_transposed_points_take_short_slices(d, length, form, dtype):
    x, y = (np.zeros((n, d), dtype, "F") for n in (70, 83))
    plan = xkern.explain(xkern.kernel_matrix, Gaussian(1), x, y)
    assert f"in slices of {length} features" in str(plan)
    rng = np.random.default_rng(0)
    for cloud in "normal", "far", "duplicates", "nan":
        problem = make_problem(rng, form, GAUSSIAN, (1, 70, 83, d, 2), cloud, dtype)
        x, y = (laid_out(z, "transposed") for z in problem.operands[:2])
        problem.operands[:2] = x, x if form == "symmetric" else y
        problem.verify(TARGET)


def test_threads_change_no_bit_of_short_slices():
    x, y = map(np.asfortranarray, np.random.default_rng(0).normal(size=(2, 120, 1203)))
    arguments = Gaussian(30), x, y
    assert "in slices" in str(xkern.explain(xkern.kernel_matrix, *arguments))
    one, seven = (xkern.kernel_matrix(*arguments, threads=n) for n in (1, 7))
    np.testing.assert_array_equal(one, seven)
