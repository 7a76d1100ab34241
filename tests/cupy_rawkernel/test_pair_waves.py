"""Float64 distances in whole waves of tiles, with the other tiles in slices of the features."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cuda_emulator import AMPERE, HOPPER, emulating, needs_emulator
from support.cupy_pairs import GAUSSIAN, LAPLACIAN, force
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Laplacian
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_problems import Problem, make_problem
from xkern_cupy_rawkernel import _pair_plan, _pair_waves

target = cupy_pairs.target

REAL = Target("cupy-rawkernel", "cupy", "cuda")


def force_waves(monkeypatch, multiprocessors=None, sliced=True, repairs=True, width=128):
    """It takes the fewest slices. With `repairs`, nothing is left to the tiles of differences."""

    def plan(spec, gpu):
        gpu = dataclasses.replace(gpu, multiprocessors=multiprocessors or gpu.multiprocessors)
        plans = (way.plan for way in _pair_waves.ways(spec, gpu))
        return min(
            plans, key=lambda plan: (sliced and not plan.args[-1].rest, plan.args[-1].slices)
        )()

    monkeypatch.setattr(_pair_waves, "_WIDTHS", (width,))
    if repairs:
        monkeypatch.setattr(_pair_plan, "_repair_limit", lambda _: 256)
    return force(monkeypatch, plan)


@pytest.fixture
def few_features(monkeypatch):
    """They keep the emulator quick."""
    monkeypatch.setattr(_pair_waves, "_FEWEST", 256)


def drawn(form, profile, sizes, cloud, **more):
    return make_problem(np.random.default_rng(0), form, profile, sizes, cloud, "float64", **more)


@pytest.mark.parametrize(
    ("form", "profile", "sizes", "layouts", "clouds"),
    [
        ("matrix", GAUSSIAN, (2, 131, 9, 261, 1), "contiguous", ("far", "outlier", "nan")),
        ("matrix", LAPLACIAN, (1, 7, 390, 256, 1), "transposed", ("duplicates", "tiny sigma")),
        ("matmul", Profile("matern52"), (1, 129, 130, 270, 2), "reversed", ("normal",)),
    ],
)
def test_whole_and_sliced_tiles_meet_the_bound(
    target, monkeypatch, few_features, form, profile, sizes, layouts, clouds
):
    made = force_waves(monkeypatch, 3)
    for cloud in clouds:
        problem = drawn(form, profile, sizes, cloud, per_feature=profile is LAPLACIAN)
        problem.operands[:2] = (laid_out(z, layouts) for z in problem.operands[:2])
        problem.verify(target)
    assert "with 1 tiles in" in made[0].description


@pytest.mark.parametrize("sliced", [False, True])
@pytest.mark.parametrize("width", _pair_waves._WIDTHS[1:])
def test_narrow_tiles_meet_the_bound(target, monkeypatch, few_features, width, sliced):
    """Some lie in two packed tiles, and the last ends within a group of points."""
    made = force_waves(monkeypatch, 11, sliced, width=width)
    for cloud in ("far", "duplicates", "nan"):
        drawn("matrix", GAUSSIAN, (2, 19, 2 * width + 37, 256, 1), cloud).verify(target)
    assert ("slices" in made[0].description) == sliced


@pytest.mark.parametrize("repairs", [False, True])
@pytest.mark.parametrize("width", [80, 112])
def test_narrow_tiles_in_windows(target, monkeypatch, few_features, width, repairs):
    """These widths end halfway through a tile of differences."""
    made = force_waves(monkeypatch, 5, repairs=repairs, width=width)
    problem = drawn("matrix", LAPLACIAN, (1, 5, 2 * width + 260, 256, 1), "clusters")
    dataclasses.replace(problem, max_memory=1_800_000).verify(target)
    assert "windows, with" in made[0].description


@pytest.mark.parametrize("repairs", [False, True])
def test_clusters_are_repaired_or_left_to_differences(target, monkeypatch, few_features, repairs):
    force_waves(monkeypatch, 2, repairs=repairs)
    drawn("matrix", LAPLACIAN, (3, 17, 19, 256, 1), "clusters").verify(target)


@pytest.mark.parametrize(
    ("sizes", "windows"), [((2, 130, 5), 4), ((1, 5, 300), 3), ((1, 140, 150), 4)]
)
def test_a_budget_cuts_each_axis_into_windows(target, monkeypatch, few_features, sizes, windows):
    made, budget = force_waves(monkeypatch, 2), 1_200_000
    problem = drawn("matrix", GAUSSIAN, (*sizes, 256, 1), "far")
    dataclasses.replace(problem, max_memory=budget).verify(target)
    assert f"{windows} windows, with 1 tiles in 2 slices" in made[0].description
    assert made[0].scratch_bytes <= budget


def test_points_of_other_types_and_one_cloud_on_both_sides(target, monkeypatch, few_features):
    force_waves(monkeypatch, 2)
    x = np.random.default_rng(0).integers(0, 99, (300, 272)).astype(float)
    for y in (x[:9].astype(np.uint8), np.asfortranarray(x[:8], np.float32)):
        got = target.call(xkern.kernel_matrix, Gaussian(900), y, x)
        wanted = np.exp(((y[:, None] - x) ** 2).sum(-1) / (-2 * 900**2))
        np.testing.assert_allclose(got, wanted, rtol=1e-14)
    x[3, 3] = np.inf
    points = target.array(x)
    got = xkern.kernel_matrix(Laplacian(900), points[:260], points[:19], backend=target.backend)
    with np.errstate(invalid="ignore"):
        wanted = np.exp(-np.linalg.norm(x[:260, None] - x[:19], axis=-1) / 900)
    np.testing.assert_allclose(target.numpy(got), wanted, rtol=1e-14)


def one_way(d, size, run):
    """A pair with S = 2s, whose small products are each lost beside its large ones.

    In the first chunk they are lost singly, and in the others `run` at a time. The other points
    are 0, as is the centre, whose sample misses the pair.
    """
    x, y = np.zeros((2, 1, 100, d))
    large = np.sqrt([0.7502 * size, 0.2501 * size])
    lost = 0.49 * np.spacing(large @ (large * [1, -1]))
    x[0, 2] = y[0, 2] = np.sqrt(np.where(np.arange(d) < 64, lost, lost / run))
    x[0, 2, :2], y[0, 2, :2] = large, large * [1, -1]
    return Problem("matrix", GAUSSIAN, [x, y, np.ones((1, 1)), *[None] * 7], "float64", "float64")


@pytest.mark.parametrize("d", [1024, 12_288, 12_300])
def test_the_longest_sums_keep_their_small_terms(target, monkeypatch, d):
    made = force_waves(monkeypatch, 1, sliced=False)
    for run in (1, 64):
        one_way(d, 512, run).verify(target, [2])
    assert ("2 slices" in made[0].description) == (d > 12_288)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("profile", "clouds"),
    [(GAUSSIAN, ("normal", "far", "clusters")), (LAPLACIAN, ("duplicates",))],
)
def test_a_large_matrix_in_waves_meets_the_bound(monkeypatch, profile, clouds):
    made = force_waves(monkeypatch, repairs=False)
    for cloud in clouds:
        drawn("matrix", profile, (1, 1301, 1667, 1100, 1), cloud).verify(REAL, [0, 700, 1279, 1300])
    assert "slices" in made[0].description


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("sizes", "words"),
    [((2000, 20_000, 4096), "windows"), ((3000, 3000, 1030), "waves"), ((4000, 4000, 300), "")],
)
def test_large_matrices_match_differences_and_repeat_their_bits(sizes, words):
    cupy, (n, m, d) = pytest.importorskip("cupy"), sizes
    rng = cupy.random.default_rng(0)
    x, y = (rng.standard_normal((count, d)) / d**0.5 + 3 for count in (n, m))
    assert words in xkern.explain(xkern.kernel_matrix, Gaussian(1), x, y).description
    got = xkern.kernel_matrix(Gaussian(1), x, y)
    for row in (0, n // 2, n - 1):
        wanted = cupy.exp(((x[row] - y) ** 2).sum(1) / -2)
        np.testing.assert_allclose(got[row].get(), wanted.get(), rtol=1e-13)
    for _ in range(20):
        assert (xkern.kernel_matrix(Gaussian(1), x, y) == got).all()


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize(
    ("gpu", "kernel", "budget", "taken"),
    [
        (HOPPER, Gaussian(1), None, True),
        (HOPPER, Gaussian(1), 2**20, False),
        (AMPERE, Gaussian(1), None, False),
    ],
)
def test_a_nearly_empty_wave_is_sliced_if_there_is_room(monkeypatch, gpu, kernel, budget, taken):
    monkeypatch.setattr(type(gpu), "bind", lambda *_, **__: None)
    x, y = np.empty((2, 1408, 4096))
    with emulating(dataclasses.replace(gpu, multiprocessors=114)) as name:
        found = xkern.explain(xkern.kernel_matrix, kernel, x, y, backend=name, max_memory=budget)
    assert ("with 7 tiles in" in str(found)) == taken
