"""What the transport operations refuse, and how they keep to a budget."""

import functools
import re
import tracemalloc

import numpy as np
import pytest

import xkern
from support.targets import params
from support.transport import FUSED_OR_REFERENCE, grid_cost, histograms, problem

COST, A, B = problem(3, 4)
SQUARE, PAIR = grid_cost((3,)), np.stack([A, A[::-1]])


def changed(x, value):
    x = x.copy()
    x.flat[1] = value
    return x


@pytest.mark.parametrize("target", params(FUSED_OR_REFERENCE))
@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ((COST, changed(A, -0.25), B), "a contains -0.25; expected finite weights"),
        ((COST, A, changed(B, np.nan)), "b contains NaN"),
        ((COST, A, changed(B, np.inf)), "b contains inf"),
        ((COST, A, 1.001 * B), "a has mass 1 but b has mass 1.001; .* pass rho"),
        ((COST, np.stack([A, 2 * A]), None), "a has mass 2 but b has mass 1;"),
        ((COST, 0 * A, 0 * B), "both have mass 0"),
        ((changed(COST, np.nan), A, B), "cost contains NaN or -inf"),
        ((changed(COST, -np.inf), A, B), r"\+inf forbids a pair"),
    ],
)
def test_bad_values_raise_or_with_a_fixed_count_give_nan(on, arrays, message):
    arrays = list(map(on.array, arrays))
    with pytest.raises(ValueError, match=message):
        xkern.sinkhorn(*arrays, eps=0.1)
    t = xkern.sinkhorn(*arrays, eps=0.1, n_iter=5)
    assert np.isnan(on.numpy(t.value).flat[-1]) and not on.numpy(t.converged).flat[-1]
    assert np.isnan(on.numpy(t.cost).flat[-1])


@pytest.mark.parametrize(
    ("keywords", "kind", "message"),
    [
        ({"eps": 0}, ValueError, "eps is 0; expected a positive"),
        ({"eps": -1.0, "n_iter": 2}, ValueError, "eps is -1.0"),
        ({"eps": np.float32("nan")}, ValueError, "eps is nan"),
        ({"eps": np.array(-2.0)}, ValueError, "eps is -2.0"),
        ({"eps": [1, 2]}, ValueError, r"eps has shape \(2,\)"),
        ({"eps": None}, TypeError, "eps is None"),
        ({"eps": "1"}, TypeError, "eps is a str"),
        ({"rho": 0}, ValueError, "rho is 0; .* or None for a constraint"),
        ({"rho": (1, 2, 3)}, ValueError, "rho has 3 entries"),
        ({"tol": -1}, ValueError, "tol is -1"),
        ({"max_iter": 0}, ValueError, "max_iter is 0"),
        ({"n_iter": 2.5}, TypeError, "n_iter is 2.5"),
        ({"init": A}, TypeError, "expected a pair of potentials"),
        ({"init": (B, A)}, ValueError, r"init\[0\] has shape \(4,\)"),
        ({"init": (A, changed(B, np.nan))}, ValueError, r"init\[1\] contains NaN"),
        ({"a": B}, ValueError, r"a has shape \(4,\) but the cost is 3 × 4"),
        ({"a": PAIR, "b": np.stack([B] * 3)}, ValueError, "leading axes"),
        ({"cost": A}, ValueError, r"cost has shape \(3,\)"),
        ({"cost": COST[:0], "a": None}, ValueError, "at least one on each side"),
        ({"cost": COST * 1j}, TypeError, "cost has dtype complex128"),
    ],
)
def test_bad_arguments(keywords, kind, message):
    with pytest.raises(kind, match=message):
        xkern.sinkhorn(**{"cost": COST, "a": A, "b": B, "eps": 0.1} | keywords)


def test_masses_may_differ_by_the_rounding_of_the_coarser_weights():
    t = xkern.sinkhorn(COST, A, np.float32(1.0002 * B), eps=0.1, tol=1e-12)
    np.testing.assert_allclose(t.marginals[1], B, rtol=1e-6)


def test_an_infinite_rho_is_a_constraint():
    for rho in (np.inf, (None, np.inf), np.array([np.inf, np.inf])):
        assert xkern.sinkhorn(COST, eps=0.1, rho=rho).value == xkern.sinkhorn(COST, eps=0.1).value


@pytest.mark.parametrize(
    ("call", "kind", "message"),
    [
        (lambda: xkern.Grid((3, 0)), ValueError, r"shape is \(3, 0\)"),
        (lambda: xkern.Grid(2.5), TypeError, "shape is 2.5"),
        (lambda: xkern.Grid(3, -1), ValueError, "spacing is -1"),
        (lambda: xkern.Grid((3, 3), (1, 2, 3)), ValueError, "spacing has 3 entries"),
        (lambda: xkern.sinkhorn(COST, eps=1).apply(A), ValueError, r"v has shape \(3,\)"),
        (lambda: xkern.sinkhorn(COST, eps=1).map(), TypeError, "PointCloud"),
        (lambda: xkern.sinkhorn_divergence(COST, eps=1), ValueError, "cost is 3 × 4"),
        (lambda: xkern.sinkhorn_divergence(COST[:, :3], eps=1), ValueError, "not symmetric"),
        (lambda: xkern.sinkhorn_divergence(SQUARE, eps=1, rho=(1, 2)), ValueError, "one number"),
        (lambda: xkern.sinkhorn_divergence(SQUARE, 2 * A, eps=1), ValueError, "a has mass 2"),
        (lambda: xkern.barycenter(SQUARE, A, eps=1), ValueError, "stack the histograms"),
        (lambda: xkern.barycenter(SQUARE, PAIR.T, eps=1), ValueError, "the cost is 3 × 3"),
        (lambda: xkern.barycenter(SQUARE, PAIR, A, eps=1), ValueError, "there are 2 histograms"),
        (lambda: xkern.barycenter(SQUARE, PAIR, [2, -1], eps=1), ValueError, "weights contains"),
        (lambda: xkern.barycenter(SQUARE, PAIR, [0, 0], eps=1), ValueError, "weights sums to 0"),
        (lambda: xkern.barycenter(SQUARE, [A, 2 * A], eps=1), ValueError, "masses from 1 to 2"),
        (lambda: xkern.barycenter(SQUARE, -PAIR, eps=1), ValueError, "histograms contains -"),
        (lambda: xkern.barycenter(SQUARE * np.nan, PAIR, eps=1), ValueError, "cost contains NaN"),
        (lambda: xkern.barycenter(COST, PAIR, eps=1, debias=True), ValueError, "symmetric"),
    ],
)
def test_other_refusals(call, kind, message):
    with pytest.raises(kind, match=message):
        call()


def test_an_invalid_barycenter_with_a_fixed_count_is_nan():
    r = xkern.barycenter(SQUARE, np.stack([PAIR, -PAIR]), eps=1, n_iter=20)
    assert r.converged.tolist() == [True, False] and np.isnan(r.histogram[1]).all()


def peak(call):
    call()
    tracemalloc.start()
    try:
        return call(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    ("backend", "cost", "batch", "keywords"),
    [
        ("numba-cpu", grid_cost((20, 20)), 2, {"tol": 1e-9}),
        ("reference", grid_cost((20, 20)), 1, {"n_iter": 1}),
        ("numba-cpu", xkern.Grid((20, 20)), 12, {"tol": 1e-9}),
    ],
    ids=["fused", "reference", "grid"],
)
def test_a_budget_is_kept(backend, cost, batch, keywords):
    a, b = histograms(np.random.default_rng(0), 2, batch, 400)
    solve, budget = functools.partial(xkern.sinkhorn, cost, a, b, eps=0.5, **keywords), 1 << 20
    t, used = peak(lambda: solve(backend=backend, max_memory=budget))
    results, python_objects = 2 * a.nbytes, 1 << 14
    assert used <= budget + results + python_objects
    free = solve()
    np.testing.assert_allclose(t.f, free.f, atol=1e-8)
    np.testing.assert_allclose(t.cost, free.cost, atol=1e-8)


@pytest.mark.parametrize("backend", [None, "reference"])
@pytest.mark.parametrize("cost", [grid_cost((6, 6)), xkern.Grid((6, 6))], ids=["array", "grid"])
def test_too_small_a_budget_names_one_that_works(cost, backend):
    with pytest.raises(MemoryError, match="the least that works") as caught:
        xkern.sinkhorn(cost, eps=0.5, backend=backend, max_memory=100)
    least = int(re.findall(r"\d+", str(caught.value))[-1])
    assert xkern.sinkhorn(cost, eps=0.5, backend=backend, max_memory=least).converged


@pytest.mark.parametrize("backend", [None, "numba-cpu"])
@pytest.mark.parametrize("solve", [xkern.sinkhorn, xkern.sinkhorn_divergence])
@pytest.mark.parametrize("n_iter", [None, 2])
def test_the_least_budget_allows_for_many_features(solve, backend, n_iter):
    x, y = (np.random.default_rng(n).random((n, 3000), np.float32) for n in (40, 9))
    call = functools.partial(solve, xkern.PointCloud(x, y), eps=500, n_iter=n_iter, backend=backend)
    with pytest.raises(MemoryError, match="the least that works") as caught:
        call(max_memory=100)
    call(max_memory=caught.value.least)


def test_a_mask_does_not_hide_an_asymmetric_cost():
    cost = grid_cost((6,))
    cost[0, 5] = cost[5, 0] = 1e9
    assert abs(xkern.sinkhorn_divergence(cost * (1 + 1e-7 * np.tri(6)), eps=0.1)) < 1e-8
    for fault in (0.5, np.inf):
        cost[1, 2] = fault
        with pytest.raises(ValueError, match="not symmetric"):
            xkern.sinkhorn_divergence(cost, eps=0.1)


@pytest.mark.parametrize("library", ["numpy", "torch"])
@pytest.mark.parametrize("n_iter", [None, 3])
def test_a_repeated_call_is_checked_like_the_first(library, n_iter):
    array = pytest.importorskip(library).asarray
    cost, a, b = map(array, (COST, A, B))
    keywords = {"eps": 0.1, "rho": (None, 2), "max_iter": 77, "n_iter": n_iter}
    first, again = (xkern.sinkhorn(cost, a, b, **keywords) for _ in range(2))
    for name in ("value", "f", "g", "error", "converged", "n_iter", "cost"):
        x, y = getattr(first, name), getattr(again, name)
        assert type(x) is type(y) and np.array_equal(x, y)
    with pytest.raises(ValueError, match="eps is -1"):
        xkern.sinkhorn(cost, a, b, **keywords | {"eps": -1})
    with pytest.raises(TypeError, match=r"max_iter is 77\.0"):
        xkern.sinkhorn(cost, a, b, **keywords | {"max_iter": 77.0})
    if n_iter is None:
        with pytest.raises(ValueError, match="a contains -"):
            xkern.sinkhorn(cost, -a, b, **keywords)
        with pytest.warns(xkern.ConvergenceWarning):
            xkern.sinkhorn(cost, a, b, **keywords | {"eps": 1e-18})


@pytest.mark.parametrize("library", ["numpy", "torch"])
def test_a_repeated_batch_answers_for_its_worst_problem(library):
    array = pytest.importorskip(library).asarray

    def solve(middle):
        costs = array(np.float32([0 * COST, middle, 0 * COST]))
        return xkern.sinkhorn(costs, *(array(np.float32(x)) for x in (A, B)), eps=0.05, max_iter=78)

    first, again = solve(COST), solve(COST)
    assert again.n_iter == first.n_iter > solve(0 * COST).n_iter
    for unsolved in (1e4 * COST, COST + 1e6, COST - 1e6):
        with pytest.warns(xkern.ConvergenceWarning):
            assert solve(unsolved).converged.tolist() == [True, False, True]
