"""Each way to run Sinkhorn, forced on inputs for which the planners might choose another."""

import dataclasses
import functools

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import xkern
from support.cupy_ways import MACHINES, forced
from support.targets import require
from xkern import testing
from xkern.plugin import Decline
from xkern.testing import Target
from xkern.testing._transport_problems import make_transports, run_primitive
from xkern_cupy_rawkernel import _sinkhorn_blocks as blocks
from xkern_cupy_rawkernel import _sinkhorn_grid as grid
from xkern_cupy_rawkernel._planners import sinkhorn_solve
from xkern_cupy_rawkernel._sinkhorn_problem import Transport


def products(gpu, p):
    return grid.Products(gpu, p).plan() if p.shares_cost else Decline("the costs differ")


WAYS = {
    "blocks": blocks.steps_plan,
    "grid": grid.log_domain_plan,
    "product": products,
    "product-narrow": lambda gpu, p: products(dataclasses.replace(gpu, fast_float64=False), p),
}


@pytest.fixture(params=MACHINES)
def target(request, way):
    with forced(request.param, "sinkhorn_steps", lambda gpu, s: WAYS[way](gpu, Transport(s))) as t:
        yield t


def check(name):
    return testing.checks("cupy-rawkernel")[f"transport.{name}"]


@pytest.mark.parametrize("way", ["blocks", "grid", "product"])
def test_steps(target):
    check("steps")(dataclasses.replace(target, examples=target.examples // 2))


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(("eps", "cost"), [(0.1, "line"), (1e-5, "forbidden")])
def test_more_than_one_pass_of_every_loop(target, eps, cost):
    rng = np.random.default_rng(0)
    problems = make_transports(rng, (2, 270, 131), eps, "float32", cost, ("zeros", "tiny"))
    problems.verify_steps(run_primitive(target, problems, steps=1), 1)


@pytest.mark.parametrize("way", ["blocks"])
def test_solve(target):
    rng = np.random.default_rng(0)
    for rho in [(None, None), (0.5, None)]:
        problems = make_transports(rng, (2, 9, 12), 1e-3, "float32", "points", ("zeros",) * 2, rho)
        results = run_primitive(target, problems)
        problems.verify_solved(results, 1e-3)
        again = run_primitive(target, problems, start=results[:2])
        problems.verify_solved(again, 1e-3)
        assert (again[5] < results[5]).all()


@pytest.mark.parametrize("machine", MACHINES)
def test_a_warp_to_a_problem(machine, monkeypatch):
    monkeypatch.setattr(blocks, "_WARP_PROBLEMS", 0)
    rng = np.random.default_rng(0)

    def plan(gpu, spec):
        make = blocks.steps_plan if "steps" in spec.params else blocks.solve_plan
        found = make(gpu, Transport(spec))
        assert found.description == "one warp to a problem"
        return found

    for shape, rho in [((3, 8, 8), None), ((2, 3, 70), 0.5), ((2, 33, 29), None)]:
        kind = {"weights": ("zeros", "tiny"), "rho": (rho, None), "shared": False}
        problems = make_transports(rng, shape, 0.01, **kind)
        with forced(machine, "sinkhorn_solve", plan) as target:
            problems.verify_solved(run_primitive(target, problems), 1e-3)
        if machine == "real":
            with forced(machine, "sinkhorn_steps", plan) as target:
                problems.verify_steps(run_primitive(target, problems, steps=3), 3)


@pytest.mark.parametrize("machine", MACHINES)
@pytest.mark.parametrize(("shape", "size"), [((2, 9, 12), 3), ((1, 2, 1100), 4), ((2, 5, 9500), 2)])
def test_crews(machine, shape, size):
    rng = np.random.default_rng(0)

    def plan(gpu, spec):
        return blocks.solve_plan(gpu, Transport(spec), size)

    with forced(machine, "sinkhorn_solve", plan) as target:
        problems = make_transports(rng, shape, 0.05, weights=("zeros", "tiny"), shared=False)
        problems.verify_solved(run_primitive(target, problems), 1e-3)
        problems.cost[0, -1, -1] = np.nan
        assert np.isnan(run_primitive(target, problems, max_iter=1)[0][0]).all()


@pytest.mark.gpu
@pytest.mark.parametrize(
    "regime",
    [
        ((1, 1000, 1001), 0.1),
        ((1, 37, 3001), 1e-2),
        ((1, 1900, 2101), 1e-2, "float32", "forbidden"),
        ((4, 500, 490), 1e-3, "float32", "points", ("zeros", "tiny"), (1.0, None), False),
        ((16, 300, 300), 1e-3, "float64"),
    ],
)
def test_crews_that_fill_the_device(regime):
    problems = make_transports(np.random.default_rng(0), *regime)
    with forced("real", "sinkhorn_solve", lambda _, spec: sinkhorn_solve.plan(spec)) as target:
        results, again = (run_primitive(target, problems) for _ in range(2))
    problems.verify_solved(results, 1e-3)
    assert all(map(np.array_equal, results, again))


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize("n_iter", [None, 3])
def test_a_repeated_call_reads_its_own_values(library, n_iter):
    target, rng = require(Target("cupy-rawkernel", library, "cuda")), np.random.default_rng(0)
    for eps in (0.1, 0.05, 0.02):
        problems = make_transports(rng, (2, 200, 210), eps)
        cost, a, b = map(target.array, (problems.cost[0], problems.a, problems.b))
        t = xkern.sinkhorn(cost, a, b, eps=problems.eps, n_iter=n_iter)
        problems.verify_measures([target.numpy(x) for x in (t.f, t.g, t.value, t.error)])
        assert n_iter or target.numpy(t.converged).all()
    with pytest.raises(ValueError, match="a contains"):
        xkern.sinkhorn(cost, -a, b, eps=0.1)


@pytest.mark.parametrize("way", ["blocks"])
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine"])
def test_small_clouds_some_at_a_time(target, metric):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.random((3, 70, 35))), np.float32(rng.random((35, 66))).T
    x[1, 2] = y[65] = 0
    costs = np.stack([cdist(z, y, metric) for z in x])
    if metric == "cosine":
        costs = np.nan_to_num(costs, nan=1)
        costs[1, 2, 65] = 0
    problems = dataclasses.replace(make_transports(rng, (3, 70, 66), 2.0**-4), cost=costs)

    def solve(x, y, a, b, **options):
        cloud, options = xkern.PointCloud(x, y, metric), {"eps": problems.eps, **options}
        call = functools.partial(xkern.sinkhorn, cloud, a, b, n_iter=1, max_memory=90_000)
        assert "one tile of costs" in str(xkern.explain(call, **options))
        t = call(**options)
        return t.f, t.g, t.value, t.error

    problems.verify_steps(target.call(solve, x, y, problems.a, problems.b), 1)


@pytest.mark.parametrize("way", ["blocks"])
@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_distances_whose_squares_are_out_of_range(target, scale):
    points = np.float32(np.random.default_rng(0).random((2, 6, 2)))

    def solve(x, y, k, **options):
        cloud = xkern.PointCloud(x * k, y * k, "euclidean")
        return xkern.sinkhorn(cloud, eps=0.1 * k, **options).f / k

    plain, scaled = (target.call(functools.partial(solve, k=k), *points) for k in (1, scale))
    np.testing.assert_allclose(scaled, plain, atol=1e-6)


@pytest.mark.parametrize("way", ["blocks"])
def test_failures(target):
    check("failures")(target)


@pytest.mark.parametrize("way", ["blocks"])
@pytest.mark.parametrize("eps", [1e-9, 1e-12])
def test_a_plan_that_rounding_has_made_noise_has_not_converged(target, eps):
    rng = np.random.default_rng(0)
    arrays = 1 + rng.random((8, 5, 6)), rng.dirichlet(np.ones(5), 8), rng.dirichlet(np.ones(6), 8)

    def solve(*arrays, **options):
        with pytest.warns(xkern.ConvergenceWarning, match="8 of 8"):
            return xkern.sinkhorn(*arrays, eps=eps, max_iter=330, **options).error

    assert (target.call(solve, *map(np.float32, arrays)) > 100).all()


@pytest.mark.parametrize("way", ["blocks", "product"])
def test_heavy_unbalanced_steps_start_from_broadcast_potentials(target):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 11, dtype=np.float32)
    arrays = (x[:, None] - x) ** 2, *np.float32(10 * rng.random((2, 2, 11)))
    keywords = {"eps": 0.05, "rho": 0.5, "n_iter": 2}
    expected = xkern.sinkhorn_divergence(*arrays, **keywords, backend="reference")
    got = target.call(xkern.sinkhorn_divergence, *arrays, **keywords)
    np.testing.assert_allclose(got, expected, atol=1e-4)


@pytest.mark.parametrize("way", ["blocks"])
def test_divergence_agrees_with_the_reference(target):
    rng = np.random.default_rng(0)
    x = np.linspace(0, 1, 11, dtype=np.float32)
    arrays = (x[:, None] - x) ** 2, *rng.dirichlet(np.ones(11), 2).astype(np.float32)
    expected = xkern.sinkhorn_divergence(*arrays, eps=0.02, backend="reference")
    got = target.call(xkern.sinkhorn_divergence, *arrays, eps=0.02)
    np.testing.assert_allclose(got, expected, atol=1e-5)
