"""Dot-product kernels on values that span more than two float16 halves can hold."""

import numpy as np
import pytest

pytest.importorskip("hypothesis")

from support import cupy_pairs
from support.cuda_emulator import AMPERE, emulating, needs_emulator
from support.cupy_pairs import LINEAR
from xkern._primitives.pairs import Profile
from xkern.testing import Target
from xkern.testing._pair_problems import make_problem

target, prepared = cupy_pairs.target, cupy_pairs.prepared

CUBIC = Profile("polynomial", 3)
X, Y, GAMMA, BETA, V, G, W = 0, 1, 3, 4, 7, 8, 9


def drawn(form, d, profile=LINEAR, n=40, m=150, t=1):
    problem = make_problem(np.random.default_rng(0), form, profile, (1, n, m, d, t))
    problem.operands[BETA][...] = 0
    return problem


def of_peaks(form, d, **options):
    """Narrow peaks at any feature, whose tails pass through the subnormal numbers."""
    problem, rng = drawn(form, d, **options), np.random.default_rng(1)
    for points in problem.operands[:2]:
        centres = rng.uniform(0, d, (*points.shape[:2], 1))
        points[...] = np.sign(points) * 255 * np.exp(-(((np.arange(d) - centres) / d * 20) ** 2))
    return problem


@pytest.mark.parametrize(
    ("form", "d", "t"),
    [
        ("matrix", 13, 1),
        ("matrix", 400, 1),
        ("symmetric", 130, 1),
        ("matmul", 64, 1),
        ("matmul", 100, 20),
        ("moment", 90, 1),
        ("moment of W", 400, 1),
    ],
)
def test_products_of_narrow_peaks(target, prepared, form, d, t):
    """With several chunks, the stages hold the plain points."""
    of_peaks(form, d, t=t).verify(target)


def test_so_in_the_gradient_of_a_polynomial(target, prepared):
    of_peaks("moment", 130, profile=CUBIC).verify(target)


@pytest.mark.parametrize("spread", [3, 6, 12])
@pytest.mark.parametrize("dense", [None, X, Y])
def test_products_of_softmax_outputs(target, prepared, spread, dense):
    """A dense cloud is large wherever the other is small, and so meets all of its losses."""
    problem, rng = drawn("matrix", 200), np.random.default_rng(1)
    for points in problem.operands[:2]:
        points[...] = np.exp(spread * rng.normal(size=points.shape))
        points /= points.sum(-1, keepdims=True)
    if dense is not None:
        problem.operands[dense][..., 1:], problem.operands[1 - dense][..., 0] = 1, 1e9
        problem.operands[dense][..., 0] = 0
    problem.verify(target)


@pytest.mark.parametrize("scale", [2.0**-40, 2.0**28, 2.0**34, 2.0**50])
@pytest.mark.parametrize(("d", "finite"), [(64, False), (100, False), (100, True)])
def test_so_at_the_ends_of_the_range(target, prepared, scale, d, finite):
    problem = of_peaks("matrix", d)
    for points in problem.operands[:2]:
        points *= scale
    if not finite:
        problem.operands[X][0, 3, 5], problem.operands[Y][0, 70, 60] = np.inf, np.nan
    problem.verify(target)


def test_terms_that_overflow_only_when_lifted_still_cancel(target, prepared):
    problem = of_peaks("matrix", 32)
    x, y = problem.operands[:2]
    x[..., [0, 2]], y[..., 0], y[..., 2] = 2.0**41, 2.0**41, -(2.0**41)
    problem.verify(target)


def test_so_do_those_whose_sums_overflow(target, prepared):
    problem = of_peaks("matrix", 400)
    x, y = problem.operands[:2]
    x[0, 1], y[0, 1, :200], y[0, 1, 200:] = 1.9 * 2.0**36, 1.9 * 2.0**36, -1.8 * 2.0**36
    problem.verify(target)


@pytest.mark.parametrize("d", [32, 128])
def test_a_subnormal_coordinate_keeps_all_its_bits(target, prepared, d):
    problem = drawn("matrix", d)
    x, y = problem.operands[:2]
    x[...], y[...] = abs(x) * 2.0**-130, abs(y) * 2.0**35
    x[..., 0], y[..., 0], problem.operands[GAMMA][...] = 1, 0, 2.0**60
    problem.verify(target)


@pytest.mark.parametrize("other", [1, np.nan], ids=["unsplit stages", "repairs"])
def test_a_long_sum_of_tails(target, prepared, other):
    """A large term comes first, and each 16 others together are under half of its last place."""
    problem = drawn("matrix", 4096, n=33, m=33)
    x, y = problem.operands[:2]
    x[...], y[...], problem.operands[GAMMA][...] = 1, 0.99 * 2.0**-28, 1
    x[..., :2], y[..., :3] = (1e9, 0), (0, 1e9, 1)
    x[0, 0, 5] = other
    lost = 1 + 4093 * 0.99 * 2.0**-28 - problem.solve(target)[0][0, 1:].astype(float)
    assert abs(lost).max() < 40 * 2.0**-23


@pytest.mark.parametrize("d", [13, 64, 130])
@pytest.mark.parametrize("form", ["moment", "moment of W"])
def test_the_gradient_of_a_tiny_feature(target, prepared, form, d):
    problem = drawn(form, d, CUBIC, m=300)
    problem.operands[Y][..., [3, -1]] *= 1e-14
    problem.verify(target)


@pytest.mark.parametrize("power", [18, 21, 24, 27, 30])
def test_so_where_the_halves_lose_only_some_bits(target, prepared, power):
    """All terms are alike, so that their losses add up."""
    problem = drawn("moment", 24)
    for at in (Y, V):
        problem.operands[at][...] = 1
    y = problem.operands[Y]
    y[..., 3] = 2.0**-power + 0.99 * 2.0**-39
    got = problem.solve(target)[0]
    np.testing.assert_allclose(got[..., 3] / got[..., 0], y[0, 0, 3], rtol=16 * 2.0**-23)


@pytest.mark.parametrize(("form", "weights"), [("moment", V), ("moment of W", W)])
@pytest.mark.parametrize("heavy", [0, 200])
def test_a_heavy_weight_leaves_the_features_that_its_point_lacks(
    target, prepared, form, weights, heavy
):
    problem = drawn(form, 130, m=300)
    (problem.operands[V].mT if weights == V else problem.operands[W])[..., heavy] *= 1e12
    problem.operands[Y][0, heavy, 70::25] = 0
    problem.verify(target)


@pytest.mark.parametrize(("weight", "coordinate"), [(1e35, 1), (0, 1e35), (1e30, 1e13)])
def test_so_does_a_term_near_overflow_or_beyond(target, prepared, weight, coordinate):
    problem = drawn("moment", 24)
    y, v, g = (problem.operands[at] for at in (Y, V, G))
    y[...], v[...], g[...], problem.operands[GAMMA][...] = 1, 1e-6, 1, 1
    v[0, 0], v[0, 1], y[0, :2, 5], y[0, 0, 4] = weight, 1e12, 0, coordinate
    got = problem.solve(target)[0]
    np.testing.assert_allclose(got[0, :, 5], 148e-6, rtol=1e-5)


@pytest.mark.parametrize("far", [1, 2.0**60, np.inf])
def test_the_gradient_of_peaks_beside_a_point_out_of_range(target, prepared, far):
    problem = of_peaks("moment", 100)
    problem.operands[Y][0, 7, 90] = far
    problem.verify(target)


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize("form", ["matrix", "moment"])
def test_the_coarser_sums_of_ampere_suffice(prepared, form):
    with emulating(AMPERE) as name:
        of_peaks(form, 40).verify(Target(name, "numpy", "cpu"))
