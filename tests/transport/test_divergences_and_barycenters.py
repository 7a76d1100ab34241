"""`sinkhorn_divergence` and `barycenter`, against their definitions and POT."""

import numpy as np
import pytest

import xkern
from support.targets import OTHERS, params
from support.transport import FUSED_OR_REFERENCE, digits, grid_cost, histograms, normalised

pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning", "error::RuntimeWarning")
everywhere = pytest.mark.parametrize("target", params([*FUSED_OR_REFERENCE, OTHERS[0]]))
both_costs = pytest.mark.parametrize(
    "cost", [grid_cost((8, 8)), xkern.Grid((8, 8))], ids=["array", "grid"]
)
close = np.testing.assert_allclose
LINE = np.linspace(0, 1, 100)


def gaussian(mean, variance):
    return normalised(np.exp(-((LINE - mean) ** 2) / (2 * variance)))


@everywhere
@both_costs
@pytest.mark.parametrize("rho", [None, 0.5])
def test_the_divergence_is_its_definition(on, cost, rho):
    a, b = histograms(np.random.default_rng(0), 2, 2, 64) * 3
    b *= 1.5 if rho else 1 + 5e-7
    found = on.call(xkern.sinkhorn_divergence, cost, a[0], b, eps=0.1, rho=rho, tol=1e-10)
    b = b if rho else 3 * normalised(b)
    with xkern.options(backend=None):
        across, first, second = (
            xkern.sinkhorn(grid_cost((8, 8)), *pair, eps=0.1, rho=rho, tol=1e-10).value
            for pair in ((a[0], b), (a[0], a[0]), (b, b))
        )
    close(found, across - first / 2 - second / 2 + 0.05 * (3 - b.sum(-1)) ** 2, rtol=1e-10)


@both_costs
def test_the_divergence_vanishes_only_between_equals(cost):
    images = np.float32(digits(4))
    out = np.empty((4, 4), np.float32 if isinstance(cost, xkern.Grid) else np.float64)
    assert xkern.sinkhorn_divergence(cost, images[:, None], images, eps=0.01, out=out) is out
    close(out, out.T, atol=1e-6)
    close(np.diag(out), 0, atol=1e-6)
    assert (out + np.eye(4) > 1e-3).all()


def test_the_divergence_of_a_translation_is_its_square():
    pair = gaussian(0.35, 0.003), gaussian(0.6, 0.003)
    for keywords in ({"eps": 0.1}, {"eps": 1e-3}, {"eps": 0.1, "n_iter": 50}):
        close(xkern.sinkhorn_divergence(xkern.Grid(100), *pair, **keywords), 0.25**2, rtol=1e-5)


@pytest.mark.parametrize("target", params(FUSED_OR_REFERENCE))
@pytest.mark.parametrize(
    ("cost", "debias"),
    [(grid_cost((8, 8)), False), (xkern.Grid((8, 8)), True)],
    ids=["array", "debiased grid"],
)
def test_barycenters_of_digits_as_in_pot(on, cost, debias):
    ot, images, weights = pytest.importorskip("ot"), digits(3), np.array([0.5, 0.2, 0.3])
    given = map(on.array, (cost, images, 7 * weights))
    r = xkern.barycenter(*given, eps=0.02, debias=debias, tol=1e-4 if debias else 1e-9)
    problem = images.T, grid_cost((8, 8)), 0.02, weights
    if debias:
        expected = ot.bregman.barycenter_debiased(*problem, stopThr=1e-9, numItermax=10**5)
    else:
        with np.errstate(divide="ignore"):
            expected = ot.bregman.barycenter(*problem, method="sinkhorn_log", stopThr=1e-12)
    close(on.numpy(r.histogram), expected, atol=1e-4 if debias else 1e-8)
    assert on.numpy(r.converged) and r.n_iter < 1000


@everywhere
def test_one_histogram_is_its_own_debiased_barycenter(on):
    given = histograms(np.random.default_rng(0), 1, 6)
    r = xkern.barycenter(xkern.Grid((2, 3)), on.array(given), eps=0.1, debias=True, tol=1e-8)
    close(on.numpy(r.histogram), given[0], atol=1e-7)


def test_a_grid_gives_pots_convolutional_barycenter():
    ot, images = pytest.importorskip("ot"), digits(4)
    expected = ot.bregman.convolutional_barycenter2d(images.reshape(4, 8, 8), 0.02, stopThr=1e-12)
    found = xkern.barycenter(xkern.Grid((8, 8)), images, eps=0.02, tol=1e-10).histogram
    close(found, expected.ravel(), atol=1e-8)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("eps", [3e-3, 1e-4])
@pytest.mark.parametrize("debias", [False, True])
def test_translated_gaussians_meet_in_the_middle(debias, eps, dtype):
    """Debiasing removes the blur, which adds eps/2 to the variance."""
    given = np.stack([gaussian(0.3, 0.002), gaussian(0.7, 0.002)]).astype(dtype)
    r = xkern.barycenter(xkern.Grid(100), given, [3, 1], eps=eps, debias=debias)
    assert abs(r.histogram - gaussian(0.4, 0.002 + eps / 2 * (not debias))).sum() < 0.01
    assert r.histogram.dtype == dtype


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize(("eps", "offset"), [(2e-4, 0), (0.01, 100)])
def test_barycenters_are_stable_in_float32(debias, eps, offset):
    cost, images = grid_cost((8, 8)), digits(6).reshape(2, 3, 64)
    wide = xkern.barycenter(cost, images, eps=eps, debias=debias)
    narrow = xkern.barycenter(np.float32(cost + offset), np.float32(images), eps=eps, debias=debias)
    assert abs(narrow.histogram - wide.histogram).sum(-1).max() < 0.03


def test_batches_masses_and_zero_weights():
    rng = np.random.default_rng(0)
    costs, given = rng.random((2, 1, 5, 4)), 6 * histograms(rng, 3, 5)
    weights = np.array([[1.0, 1, 0], [0, 2, 1], [1, 1, 1]])
    r = xkern.barycenter(costs, given, weights, eps=0.1, tol=1e-12)
    assert r.histogram.shape == (2, 3, 4) and r.converged.shape == (2, 3)
    for i, j in np.ndindex(2, 3):
        used = weights[j] > 0
        alone = xkern.barycenter(costs[i, 0], given[used] / 6, weights[j, used], eps=0.1, tol=1e-12)
        close(r.histogram[i, j], 6 * alone.histogram, atol=1e-10)


def test_forbidden_pairs_keep_a_barycenter_within_reach():
    cost = grid_cost((9,))
    cost[cost > 0.1] = np.inf
    r = xkern.barycenter(cost, np.eye(9)[[2, 5]], eps=0.1)
    close(r.histogram, np.eye(9)[[3, 4]].mean(0), atol=1e-4)
    with pytest.warns(xkern.ConvergenceWarning):
        assert not xkern.barycenter(cost, np.eye(9)[[0, 8]], eps=0.1, max_iter=50).converged


def test_a_fixed_count_of_projections(capsys):
    cost, images = grid_cost((8, 8)), digits(3)
    kernel, v = np.exp(-cost / 0.05), np.ones((3, 64))
    for _ in range(4):
        columns = (images / (v @ kernel)) @ kernel
        expected = np.exp(np.log(columns).mean(0))
        v = expected / columns
    r = xkern.barycenter(cost, images, eps=0.05, n_iter=4, progress=True)
    close(r.histogram, normalised(expected))
    assert r.n_iter == 4 and not r.converged and "4/4" in capsys.readouterr().err
    assert xkern.barycenter(cost, images, eps=0.05, n_iter=200).converged


@pytest.mark.parametrize("target", params(FUSED_OR_REFERENCE))
@pytest.mark.parametrize("constant", [-8, 8])
def test_a_constant_in_the_costs_does_not_change_a_debiased_barycenter(on, constant):
    cost, given = grid_cost((9,)), histograms(np.random.default_rng(0), 2, 9)

    def histogram(*arrays, **keywords):
        return xkern.barycenter(*arrays, eps=0.004, debias=True, **keywords).histogram

    for stopping in ({"n_iter": 1}, {"tol": 1e-8}):
        found = on.call(histogram, cost + constant, given, **stopping)
        close(found, on.call(histogram, cost, given, **stopping), atol=1e-6)
