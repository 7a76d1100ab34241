"""Solvers on host arrays: what fits stays on the device, and the rest streams in each iteration."""

import numpy as np
import pytest

import xkern
from support.large_transport import COSTS, every_result

RNG = np.random.default_rng(0)


@pytest.mark.parametrize("kind", COSTS)
def test_every_transport_result(device, kind):
    streamed = every_result(kind, np.asarray, device=[device] * 2)
    for got, expected in zip(streamed, every_result(kind, np.asarray), strict=True):
        np.testing.assert_allclose(got, expected, atol=1e-7, strict=True)


@pytest.mark.parametrize("budget", [None, 10**7])
def test_a_cost_that_fits_crosses_once(device, uploads, budget):
    cost, keywords = RNG.random((100, 100)), {"eps": 0.1, "device": device, "max_memory": budget}
    assert xkern.sinkhorn(cost, **keywords).converged
    xkern.sinkhorn(cost, n_iter=30, **keywords)
    xkern.barycenter(cost, np.full((2, 100), 0.01), n_iter=30, **keywords)
    assert uploads.count(cost.size) == 3 and sum(uploads) < 4 * cost.size


@pytest.mark.parametrize("budget", [300_000, 700_000, 1_500_000])
def test_a_budget_need_not_hold_the_potentials(device, budget):
    cloud = xkern.PointCloud(RNG.random((3000, 2)), RNG.random((20, 2)))
    got = xkern.sinkhorn(cloud, eps=1.0, tol=1e-6, device=device, max_memory=budget)
    np.testing.assert_allclose(got.value, xkern.sinkhorn(cloud, eps=1.0, tol=1e-6).value, 1e-8)


def test_a_cost_larger_than_the_budget_streams_from_a_file(device, uploads, tmp_path):
    np.save(tmp_path / "cost.npy", RNG.random((200, 250)))
    cost, keywords = np.load(tmp_path / "cost.npy", mmap_mode="r"), {"eps": 0.5, "n_iter": 1}
    got = xkern.sinkhorn(cost, device=device, max_memory=350_000, **keywords)
    np.testing.assert_allclose(got.plan(), xkern.sinkhorn(cost, **keywords).plan(), rtol=1e-10)
    assert max(uploads) < cost.size / 2


@pytest.mark.parametrize(("budget", "stays"), [(None, True), (10**7, True), (10**6, False)])
def test_ridge_keeps_points_that_fit_on_the_device(device, uploads, budget, stays):
    pytest.importorskip("sklearn")
    from xkern.estimators import KernelRidge

    x, weights = RNG.normal(size=(2000, 3)), RNG.random(2000)
    y, keywords = np.sin(x[:, 0]), {"n_centers": 10, "random_state": 0, "tol": 1e-9}
    fitted = KernelRidge(device=device, max_memory=budget, **keywords).fit(x, y, weights)
    assert (uploads == [x.size]) == stays
    expected = KernelRidge(**keywords).fit(x, y, weights)
    np.testing.assert_allclose(fitted.dual_coef_, expected.dual_coef_, atol=1e-7)
