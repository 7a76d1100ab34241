"""Problems at the edge of the working type, and parts of a problem that carry no weight."""

import warnings

import numpy as np
import pytest

import xkern
from support.transport import grid_cost, histograms
from xkern.testing._transport_problems import make_weights

COST, PAIR = grid_cost((8,)), histograms(np.random.default_rng(0), 2, 8)
POINTS = np.linspace(0, 1, 8, dtype="float32")[:, None]


@pytest.mark.parametrize(
    "cost",
    [np.float32(COST + 1e6), xkern.PointCloud(POINTS, POINTS + 1e4)],
    ids=["array", "cloud"],
)
def test_a_plan_lost_in_rounding_has_not_converged(cost):
    pair, keywords = np.float32(PAIR), {"eps": 0.01, "backend": "reference"}
    with pytest.warns(xkern.ConvergenceWarning):
        t = xkern.sinkhorn(cost, *pair, max_iter=100, **keywords)
    assert not t.converged and t.error > 0.1
    assert not xkern.sinkhorn(cost, *pair, n_iter=50, **keywords).converged
    with pytest.warns(xkern.ConvergenceWarning):
        assert not xkern.barycenter(cost, pair, max_iter=100, **keywords).converged


@pytest.mark.parametrize("n_iter", [None, 200])
@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize(
    ("cost", "tol"),
    [
        (np.float32(COST + 300), 1e-5),
        (xkern.PointCloud(POINTS, POINTS + 17), 1e-5),
        (xkern.PointCloud(POINTS, POINTS + 120), None),
    ],
    ids=["array", "cloud", "far cloud"],
)
def test_a_tolerance_below_the_rounding_is_not_met(cost, tol, backend, n_iter):
    """Iterations come to rest there, with a true error some hundred times what they measure."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        t = xkern.sinkhorn(
            cost, *np.float32(PAIR), eps=0.01, tol=tol, max_iter=200, n_iter=n_iter, backend=backend
        )
    assert not t.converged
    assert n_iter or (t.error > (tol or 0.1) and caught[0].category is xkern.ConvergenceWarning)


@pytest.mark.parametrize("n_iter", [None, 3])
@pytest.mark.parametrize("rho", [None, 1.0, 0.05])
def test_the_divergence_of_large_masses(rho, n_iter):
    """Beside light problems in one batch."""
    masses = [[1e8, 1, 3e4]] * 2 if rho is None else [[1e8, 1, 2], [2e8, 1, 1e7]]
    a, b = PAIR[:, None] * np.array(masses)[..., None]
    keywords = {"eps": 0.05, "rho": rho}
    across, first, second = (
        xkern.sinkhorn(COST, x, y, n_iter=n_iter or 3000, **keywords).value
        for x, y in ((a, b), (a, a), (b, b))
    )
    expected = across - first / 2 - second / 2 + 0.05 / 2 * (a.sum(-1) - b.sum(-1)) ** 2
    found = xkern.sinkhorn_divergence(*map(np.float32, (COST, a, b)), n_iter=n_iter, **keywords)
    np.testing.assert_allclose(found, expected, rtol=1e-3)


@pytest.mark.parametrize("debias", [False, True])
def test_a_histogram_without_weight_need_not_reach_the_barycenter(debias):
    cost, ends = np.where(COST > 0.1, np.inf, COST), np.eye(8)[[0, 7]]
    both = xkern.barycenter(cost, ends, [1, 0], eps=0.01, debias=debias)
    alone = xkern.barycenter(cost, ends[:1], eps=0.01, debias=debias)
    assert both.converged
    np.testing.assert_allclose(both.histogram, alone.histogram, atol=1e-3)


def test_a_grid_takes_arrays_without_axes():
    found = xkern.sinkhorn(xkern.Grid(np.array(8), np.array(1 / 7)), *PAIR, eps=0.1)
    assert found.value == xkern.sinkhorn(xkern.Grid(8), *PAIR, eps=0.1).value


@pytest.mark.parametrize("backend", [None, "reference"])
def test_debiasing_does_not_oscillate_for_ever(backend):
    """Full momentum does, on sparse histograms with eps near the squared spacing."""
    given = make_weights(np.random.default_rng(9), 3, 12, "zeros")
    keywords = {"eps": 1 / 144, "debias": True}
    r = xkern.barycenter(xkern.Grid(12), given, tol=1e-3, backend=backend, **keywords)
    settled = xkern.barycenter(xkern.Grid(12), given, n_iter=5000, **keywords)
    assert r.converged and settled.converged
    np.testing.assert_allclose(r.histogram, settled.histogram, atol=5e-3)


def test_one_iteration_does_not_fix_the_potential_of_a_tiny_weight():
    a, b = np.array([1, 1e-20]), np.array([0.3, 0.7])
    t = xkern.sinkhorn(1 - np.eye(2), a, b, eps=0.1)
    wanted = -0.1 * np.log((b * np.exp((t.g - 1 + np.eye(2)) / 0.1)).sum(-1))
    np.testing.assert_allclose(t.f, wanted, atol=1e-6)
