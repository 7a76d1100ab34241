"""Gradients by kept weights, on a GPU and emulated."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

from support import cupy_pairs
from support.cupy_pairs import GAUSSIAN, LAPLACIAN, on_a_gpu
from xkern._primitives.pairs import Profile
from xkern.testing._drawing import LAYOUTS, laid_out
from xkern.testing._pair_problems import CLOUDS, DISTANCES, DOTS, WITH_OFFSETS, make_problem
from xkern_cupy_rawkernel import (
    _gradient_choice,
    _pair_blocks,
    _pair_matrix,
    _pair_panels,
    _weight_products,
)
from xkern_cupy_rawkernel._pair_specs import vector_count

target, in_place = cupy_pairs.target, cupy_pairs.in_place

CUBIC = Profile("polynomial", 3)


@pytest.fixture
def kept(monkeypatch):
    """Keeps the weights of every gradient, and gives the plans that do."""
    made, plan = [], _pair_blocks.plan
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_gradient_choice, "_pays", lambda *_: True)
    monkeypatch.setattr(_pair_blocks, "plan", lambda *args: made.append(plan(*args)) or made[-1])
    yield made
    assert made and all("kept weights" in each.description for each in made)


@pytest.fixture
def small_blocks(monkeypatch):
    monkeypatch.setattr(_pair_blocks, "_LONGEST", 128)
    monkeypatch.setattr(_pair_blocks, "_FEW_BLOCKS", 1)


def drawn(form, profile, sizes, cloud="normal", dtype="float64", **more):
    rng = np.random.default_rng(2)
    return make_problem(rng, form, profile, sizes, cloud, dtype, per_feature="2" in form, **more)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_every_cloud_meets_the_bound(target, kept, dtype):
    for cloud in CLOUDS:
        drawn("gradient 2", LAPLACIAN, (2, 37, 70, 67, 2), cloud, dtype).verify(target)


def test_far_points_add_nothing(target, kept):
    problem = drawn("gradient 2", LAPLACIAN, (1, 37, 70, 67, 1))
    for far in (1e200, 1.7e308, np.inf):
        problem.verify_with_far_points(target, far)


def test_an_infinite_weight_gives_infinite_moments(target, kept):
    problem = drawn("moment of W", LAPLACIAN, (1, 37, 70, 67, 1))
    x, y, *_, w = problem.operands
    w[0, 3, 5] = np.inf
    moments = problem.solve(target)[0][0]
    assert np.array_equal(moments[3], np.inf * (y[0, 5] - x[0, 3]))
    assert np.isfinite(np.delete(moments, 3, 0)).all()


@pytest.mark.parametrize("form", ["gradient", "moment"])
def test_blocks_add_up(target, kept, small_blocks, form, monkeypatch):
    monkeypatch.setattr(_weight_products, "_VECTORS_IN_RUNS", 128)
    problem = drawn(form, LAPLACIAN, (2, 135, 259, 67, 130), "duplicates")
    # The rounding of one vector's sums would show in another's.
    problem.operands[8][..., 128:] *= 1e9
    problem.operands[7][..., 128:] /= 1e9
    problem.verify(target)
    assert kept[0].description.endswith("128 × 128")


@pytest.mark.parametrize("form", ["gradient of W", "gradient of W 2"])
@pytest.mark.parametrize(
    ("unread", "same_points"), [((), True), ((0, 1), True), ((0,), False), ((1, 2), False)]
)
def test_hints(target, kept, small_blocks, form, unread, same_points):
    problem = drawn(form, LAPLACIAN, (1, 259, 37, 67, 1), "duplicates")
    problem.with_hints(unread, same_points).verify(target)


def test_dot_products(target, kept, small_blocks):
    for cloud in ("unscaled", "nan"):
        drawn("gradient", CUBIC, (2, 135, 37, 67, 1), cloud).verify(target)
    drawn("gradient of W", CUBIC, (1, 135, 37, 67, 1)).with_hints((), True).verify(target)


def test_products_in_place(target, kept, in_place):
    """Float64 takes several runs. Tiles are whole and ragged, and the features odd and even."""
    drawn("gradient of W", LAPLACIAN, (1, 135, 259, 67, 1), "duplicates").verify(target)
    drawn("gradient", CUBIC, (2, 37, 70, 68, 3), dtype="float32").verify(target)


def test_products_in_segments(target, kept, in_place):
    for sizes in (2, 9, 2101, 10, 1), (1, 2101, 9, 10, 1):
        drawn("gradient of W", LAPLACIAN, sizes).verify(target)


@pytest.mark.parametrize("vectors", [130, 4301])
def test_many_vectors(target, kept, in_place, vectors):
    """The last block of 4301 is ragged."""
    problem = drawn("gradient", LAPLACIAN, (2, 37, 71, 9, vectors))
    if vectors == 130:
        problem.operands[7:9] = (np.asfortranarray(z) for z in problem.operands[7:9])
    problem.verify(target)


@pytest.mark.parametrize("parts", [1, 64])
def test_small_terms_of_w_after_a_large_one(target, kept, in_place, parts):
    """Each, or each run, is just under half a unit in the last place of the first."""
    problem = drawn("moment", GAUSSIAN, (1, 2, 3, 9, 4096))
    x, y, sigma, *_, v, g, _ = problem.operands
    x[:], y[:], sigma[:], v[:], g[:] = 0, 0, 1, 1, 0.99 * 2.0**-53 / parts
    y[..., 0], g[..., 0] = 3, 1
    problem.verify(target)


def test_a_budget_makes_the_blocks_smaller(target, kept):
    problem = drawn("gradient", LAPLACIAN, (1, 259, 300, 67, 1))
    dataclasses.replace(problem, max_memory=1_700_000).verify(target)
    assert kept[0].scratch_bytes <= 1_700_000
    assert "259 × 300" not in kept[0].description


def test_a_kept_matrix_is_written_once_for_all_vectors(target, kept, monkeypatch):
    specs, plan = [], _pair_matrix.plan
    monkeypatch.setattr(_pair_matrix, "plan", lambda spec: specs.append(spec) or plan(spec))
    monkeypatch.setattr(_pair_panels, "_pays", lambda *_: True)
    for form in ("gradient", "normal"):
        drawn(form, LAPLACIAN, (1, 37, 70, 67, 2)).verify(target)
    assert [vector_count(spec) for spec in specs] == [1, 1]


def test_many_blocks_lose_nothing_to_rounding(target, kept, monkeypatch):
    """Each block after the first adds under half a unit in the last place."""
    monkeypatch.setattr(_pair_blocks, "_LONGEST", 128)
    problem = drawn("moment of W", CUBIC, (1, 2, 128 * 40, 67, 1))
    x, y, _, gamma, beta, *_, w = problem.operands
    x[:], y[:], gamma[:], beta[:], w[:] = 0, 1, 1, 1, 2.0**-63
    w[:, :, :128] = 2.0**-7
    moments, rows = problem.solve(target)
    wanted = 3 + 39 * 3 * 2.0**-56
    assert wanted > 3
    assert np.all(moments == wanted) and np.all(rows == wanted)


@on_a_gpu
@pytest.mark.parametrize("dtype", ["float32", "float64", "float16"])
@pytest.mark.parametrize("profile", [*DISTANCES, *DOTS, *WITH_OFFSETS[2:]], ids=str)
def test_every_profile_and_layout(target, kept, profile, dtype, monkeypatch):
    if profile in (GAUSSIAN, CUBIC):
        monkeypatch.setattr(_weight_products, "_SHARES", {"float32": 0, "float64": 0})
    offsets = profile in WITH_OFFSETS
    for at, form in enumerate(("gradient", "gradient of W", "moment")):
        cloud = "normal" if profile in DOTS or at == 1 else "duplicates"
        sizes = (2, 150, 301, (33, 130, 3)[at], (3, 1, 9)[at])
        problem = drawn(form, profile, sizes, cloud, dtype, offsets=offsets and at != 1)
        operands = [
            None if x is None else laid_out(x, LAYOUTS[(at + n) % len(LAYOUTS)])
            for n, x in enumerate(problem.operands)
        ]
        dataclasses.replace(problem, operands=operands).verify(target)


@on_a_gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "sizes",
    [
        (1, 4500, 4300, 70, 1),
        (1, 40_000, 33, 130, 5),
        (1, 90, 70, 5001, 1),
        (1, 3000, 2049, 64, 512),
    ],
    ids=str,
)
def test_large_problems(target, kept, sizes, dtype):
    for cloud in ("normal", "clusters", "duplicates"):
        problem = drawn("gradient", GAUSSIAN, sizes, cloud, dtype)
        problem.verify(target, np.array([0, 17, sizes[1] - 1]))


@on_a_gpu
@pytest.mark.parametrize("profile", [LAPLACIAN, GAUSSIAN, CUBIC], ids=str)
@pytest.mark.parametrize("sizes", [(4096, 256), (16_384, 256), (16_384, 9)], ids=str)
def test_small_terms_after_a_large_one_in_each_run(target, kept, in_place, profile, sizes):
    """Each is under half a unit in the last place of the sum that it joins."""
    problem = drawn("moment of W", profile, (1, 2, *sizes, 1))
    x, y, *_, w = problem.operands
    x[:], y[:], w[:] = 0, 0, 2.0**-54
    y[0, 1::2, 0], w[..., ::2] = 1, 0
    w[..., 1::128] = 1
    problem.verify(target)


@on_a_gpu
@pytest.mark.parametrize("profile", [LAPLACIAN, CUBIC], ids=str)
def test_long_sums_of_equal_terms(target, kept, profile):
    for value in (0.1, 0.3, 0.7, 1 / 3):
        problem = drawn("moment", profile, (1, 2, 400_000, 9, 128))
        x, y, *_, v, g, _ = problem.operands
        x[:], y[:], v[:], g[:] = 0, 0, value, 1 + value
        x[..., 0], y[..., 0] = 0.01, -value
        problem.verify(target)
