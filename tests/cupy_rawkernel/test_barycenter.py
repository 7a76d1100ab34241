"""Barycenters on an array cost in one launch, by one block to a problem and by a crew."""

import functools

import numpy as np
import pytest

import xkern
from support.cupy_ways import MACHINES, forced
from support.transport import grid_cost, squared_distances
from xkern.testing._drawing import laid_out
from xkern.testing._transport_problems import make_weights
from xkern_cupy_rawkernel._planners import sinkhorn_barycenter

pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")
close = np.testing.assert_allclose


@pytest.fixture(params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture
def target(machine, monkeypatch):
    """Any problem with more terms than one block takes gets a crew."""
    monkeypatch.setattr(sinkhorn_barycenter, "_WORTH_SHARING", 0)
    monkeypatch.setattr("xkern_cupy_rawkernel._attempt.is_allowed", lambda spec: False)
    with forced(machine, "unused", None) as target:
        yield target


def barycenter(target, *arguments, **keywords):
    def call(*arguments, **keywords):
        bound = functools.partial(xkern.barycenter, *arguments)
        assert "projections, " in str(xkern.explain(bound, **keywords))
        found = bound(**keywords)
        return found.histogram, found.error, found.converged

    return target.call(call, *arguments, **keywords)


def problem(n, m, costs=(), batch=2, symmetric=False):
    rng = np.random.default_rng(0)
    x, y = rng.random((*costs, n, 2)), rng.random((m, 2))
    given = make_weights(rng, 3 * batch, n, "zeros").reshape(batch, 3, n)
    return squared_distances(x, x if symmetric else y), given, np.array([0.0, 1, 3])


def compare_steps(target, arguments, eps, debias=False):
    keywords = {"eps": eps, "debias": debias, "n_iter": 4}
    histogram, error, _ = barycenter(target, *arguments, **keywords)
    wanted = xkern.barycenter(*map(np.float64, arguments), backend="reference", **keywords)
    bound = np.finfo(histogram.dtype).eps * (64 + 4 / eps)
    assert abs(histogram - wanted.histogram).sum(-1).max() < bound
    close(error, wanted.error, rtol=8 * bound, atol=8 * bound)


@pytest.mark.parametrize("layout", ["contiguous", "transposed", "sliced"])
@pytest.mark.parametrize(
    ("n", "m", "costs", "eps"),
    [(1, 1, (), 0.5), (5, 300, (), 0.05), (301, 7, (2,), 1e-4), (70, 64, (), 0.01)],
)
def test_projections_match_float64(target, n, m, costs, eps, layout):
    cost, *others = map(np.float32, problem(n, m, costs))
    compare_steps(target, (laid_out(cost, layout), *others), eps)


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_debiased_projections_match_float64(target, dtype):
    cost, *others = problem(45, 45, (2,), symmetric=True)
    others = [x.astype(np.promote_types(dtype, "float32")) for x in others]
    compare_steps(target, ((cost + 0.5).astype(dtype), *others), 0.02, debias=True)


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize(("eps", "offset"), [(2e-4, 0), (0.01, 100), (0.01, -8)])
def test_a_solved_barycenter(target, eps, offset, debias):
    cost, given = grid_cost((5, 4)), problem(20, 20, batch=1)[1][0]
    keywords = {"eps": eps, "debias": debias}
    histogram, _, converged = barycenter(
        target, *map(np.float32, (cost + offset, given)), **keywords
    )
    assert converged
    close(
        histogram,
        xkern.barycenter(cost, given, backend="reference", **keywords).histogram,
        atol=5e-3,
    )


@pytest.mark.parametrize("debias", [False, True])
def test_forbidden_pairs(target, debias):
    cost, points = np.float32(grid_cost((9,))), np.eye(9, dtype=np.float32)
    cost[cost > 0.1] = np.inf
    keywords = {"eps": 0.1, "debias": debias}
    for arguments in [(points[[2, 5]],), (points[[0, 8]], np.float32([1, 0]))]:
        histogram, _, converged = barycenter(target, cost, *arguments, **keywords)
        wanted = xkern.barycenter(cost, *arguments, backend="reference", **keywords)
        assert converged
        close(histogram, wanted.histogram, atol=5e-3)
    with pytest.warns(xkern.ConvergenceWarning):
        assert not barycenter(target, cost, points[[0, 8]], max_iter=50, **keywords)[2]


def test_a_plan_lost_in_rounding_has_not_converged(target):
    cost, given, _ = map(np.float32, problem(8, 8, batch=1))
    with pytest.warns(xkern.ConvergenceWarning):
        assert not barycenter(target, cost + 1e6, given, eps=0.01, max_iter=100)[2].any()


@pytest.mark.parametrize("bad", [np.nan, -np.inf])
def test_a_bad_cost_spoils_only_its_problem(target, bad):
    costs, given, _ = map(np.float32, problem(70, 33, (2,)))
    costs[0, -1, -1] = bad
    histogram = barycenter(target, costs, given, eps=0.1, n_iter=1)[0]
    assert np.isnan(histogram[0]).all() and np.isfinite(histogram[1]).all()
    with pytest.raises(ValueError, match="cost contains"):
        barycenter(target, costs, given, eps=0.1)


@pytest.mark.parametrize("machine", MACHINES[1:])
@pytest.mark.parametrize(("n", "batch"), [(1500, 1), (500, 5), (64, 300)])
def test_problems_that_fill_the_device(target, n, batch):
    arguments = tuple(map(np.float32, problem(n, n, batch=batch, symmetric=True)))
    compare_steps(target, arguments, 0.01, debias=True)
    results, again = (barycenter(target, *arguments, eps=0.01) for _ in range(2))
    assert results[2].all() and all(map(np.array_equal, results, again))
