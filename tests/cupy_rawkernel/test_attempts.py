"""First attempts and the steps of large clouds, forced on small problems."""

import dataclasses
import functools

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import xkern
from support.cupy_ways import MACHINES, forced
from support.targets import require
from support.transport import grid_cost
from xkern._transport import waiting
from xkern.plugin import Abandoned
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._transport_oracle import barycenter_steps
from xkern.testing._transport_problems import make_transports, make_weights, run_primitive
from xkern_cupy_rawkernel import _scaling_plans as plans
from xkern_cupy_rawkernel import _sinkhorn_blocks as blocks
from xkern_cupy_rawkernel._scaling_clouds import CloudSums, TileSums
from xkern_cupy_rawkernel._scaling_sums import ArraySums, GridSums
from xkern_cupy_rawkernel._sinkhorn_problem import Transport

pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")
BALANCED = (None, None)


@pytest.fixture(params=MACHINES)
def machine(request):
    return request.param


def attempting(machine, primitive, sums):
    """A target on which giving up is a failure."""

    def plan(gpu, spec):
        assert spec.may_wait, "the attempt was given up"
        make = plans.barycenter_plan if "barycenter" in primitive else plans.solve_plan
        return make(sums(gpu, spec))

    return forced(machine, primitive, plan)


def solve(target, problems, geometry, *arrays, **keywords):
    def call(a, b, *arrays, **options):
        t = xkern.sinkhorn(geometry(*arrays), a, b, eps=problems.eps, rho=problems.rho, **options)
        return t.f, t.g, t.value, t.error, t.converged

    return target.call(call, problems.a, problems.b, *arrays, **keywords)


def clouds(metric, batch, n, m, features, eps, rho=BALANCED, dtype="float32"):
    rng = np.random.default_rng(0)
    x, y = (
        rng.random(s).astype(dtype) / features**0.5 for s in ((batch, n, features), (features, m))
    )
    problems = make_transports(rng, (2, n, m), eps, dtype, weights=("zeros", "tiny"), rho=rho)
    # Under the cosine, a zero vector is at 1 from every other.
    x[0, 1] = 0
    costs = np.nan_to_num([cdist(z, y.T, metric) for z in x], nan=1)
    return dataclasses.replace(problems, cost=costs), x, y.T


@pytest.mark.parametrize(
    ("regime", "layout"),
    [
        (((1, 1, 1), 0.5), "contiguous"),
        (((2, 140, 300), 0.1, "float32", "huge", ("zeros", "tiny")), "contiguous"),
        (
            ((3, 37, 70), 0.02, "float32", "forbidden", ("omitted", "shared"), BALANCED, False),
            "transposed",
        ),
        (((35, 20, 70), 0.3, "float32", "offset"), "sliced"),
        (((18, 44, 100), 0.3), "contiguous"),
        (((100, 132, 260), 0.1, "float32", "forbidden", ("zeros", "tiny")), "contiguous"),
        (((17, 131, 37), 0.05, "float64"), "transposed"),
        (((1, 2, 2100), 0.1), "reversed"),
        (((2, 20, 30), 2e-3, "float32", "points", ("zeros",) * 2), "contiguous"),
        (((2, 20, 30), 0.01, "float32", "points", ("zeros",) * 2, (1.0, None)), "contiguous"),
        (((2, 20, 30), 0.02, "float32", "line", ("smooth",) * 2, (2.0, 0.25)), "contiguous"),
        (((2, 33, 50), 0.02, "float64", "random", ("tiny", "zeros")), "contiguous"),
    ],
)
def test_an_array_is_solved(machine, regime, layout):
    problems = make_transports(np.random.default_rng(0), *regime)
    with attempting(machine, "sinkhorn_solve", ArraySums) as target:
        results = run_primitive(target, problems, layout=layout, may_wait=waiting.may_wait)
        assert (results[5] == waiting.take_report()).all()
        problems.verify_solved(results, 1e-3)
        again = run_primitive(target, problems, start=results[:2], may_wait=waiting.may_wait)
    problems.verify_solved(again, 1e-3)
    assert (again[5] == 1).all()


def test_a_loose_tolerance_allows_no_leap_that_overflows(machine):
    problems = make_transports(np.random.default_rng(0), (2, 20, 30), 0.01, weights=("tiny",) * 2)
    with attempting(machine, "sinkhorn_solve", ArraySums) as target:
        results = solve(target, problems, lambda cost: cost, problems.cost, tol=0.2)
    problems.verify_solved(results, 0.2)


def spoil(problems, fault):
    if fault in ("nan", "-inf", "-100"):
        # Even between weights of 0.
        problems.a[0, 1], problems.b[0, 2] = problems.a[0, :2].sum(), problems.b[0, [0, 2]].sum()
        problems.a[0, 0] = problems.b[0, 0] = 0
        problems.cost[0, 0, 0] = float(fault)
    elif fault == "far":
        problems.cost[0, 3] += 100
    elif fault == "negative":
        problems.a[0, :2] += [-1, 1]
    elif fault == "mass":
        problems.b[0] *= 1.01
    return dataclasses.replace(problems, eps=2.0**-14 if fault == "sharp" else problems.eps)


@pytest.mark.parametrize("sizes", [(1, 9, 12), (18, 8, 12)])
@pytest.mark.parametrize("fault", ["nan", "-inf", "-100", "far", "negative", "mass", "sharp"])
def test_what_is_out_of_range_is_given_up(machine, fault, sizes):
    problems = spoil(make_transports(np.random.default_rng(0), sizes, 0.125), fault)
    with attempting(machine, "sinkhorn_solve", ArraySums) as target, pytest.raises(Abandoned):
        run_primitive(target, problems, may_wait=waiting.may_wait)


def test_a_call_that_is_given_up_is_annealed(machine):
    def plan(gpu, spec):
        assert set(spec.params) == {"tol", "floor", "max_iter", "slack", "symmetric", "settings"}
        if spec.may_wait:
            return plans.solve_plan(ArraySums(gpu, spec))
        return blocks.solve_plan(gpu, Transport(spec))

    with forced(machine, "sinkhorn_solve", plan) as target:
        # The first sharp call is new, and the second is a repetition of the mild one.
        for eps in (2.0**-14, 0.125, 2.0**-14, 0.125):
            problems = make_transports(np.random.default_rng(0), (2, 9, 12), eps)
            arrays = map(target.array, (problems.cost[0], problems.a, problems.b))
            t = xkern.sinkhorn(*arrays, eps=eps, backend=target.backend)
            results = [target.numpy(x) for x in (t.f, t.g, t.value, t.error, t.converged)]
            problems.verify_solved(results, 1e-3)
            assert 0 < t.n_iter <= 10 if eps > 0.1 else t.n_iter > 30


def test_an_unbalanced_plan_too_heavy_to_measure_is_flagged(machine):
    cost = -np.random.default_rng(0).random((12, 14), np.float32)
    with attempting(machine, "sinkhorn_solve", ArraySums) as target:
        for _ in ("new", "repeated"):
            with pytest.warns(xkern.ConvergenceWarning):
                t = xkern.sinkhorn(target.array(cost), eps=0.01, rho=0.02, backend=target.backend)
            assert not t.converged and t.error > 1


@pytest.mark.parametrize("shape", [(7,), (5, 1, 34), (3, 4, 5)])
def test_a_grid_is_solved(machine, shape):
    cost = grid_cost(shape)
    problems = make_transports(
        np.random.default_rng(0), (2, *cost.shape), 0.05, weights=("zeros",) * 2
    )
    problems = dataclasses.replace(problems, cost=cost[None])
    with attempting(machine, "grid_solve", GridSums) as target:
        problems.verify_solved(solve(target, problems, lambda: xkern.Grid(shape)), 1e-3)


@pytest.mark.parametrize(
    ("sums", "metric", "batch"),
    [
        (CloudSums, "sqeuclidean", 2),
        (CloudSums, "euclidean", 1),
        (CloudSums, "cosine", 2),
        (TileSums, "cosine", 2),
    ],
)
def test_clouds_are_solved(machine, sums, metric, batch):
    problems, *points = clouds(metric, batch, 40, 31, 2, 2.0**-4)
    with attempting(machine, "point_cloud_solve", sums) as target:
        results = solve(
            target, problems, functools.partial(xkern.PointCloud, metric=metric), *points
        )
    problems.verify_solved(results, 1e-3)


@pytest.mark.parametrize(
    ("eps", "rho", "count"),
    [(0.125, BALANCED, 0), (2.0**-12, BALANCED, 2), (0.125, (0.5, None), 2)],
)
def test_steps_between_clouds(machine, eps, rho, count):
    problems, *points = clouds("sqeuclidean", 2, 300, 31, 2, eps, rho)
    with forced(machine, "point_cloud_steps", lambda *x: plans.steps_plan(CloudSums(*x))) as target:
        results = solve(target, problems, xkern.PointCloud, *points, n_iter=count)
        problems.verify_steps(results, count)
        problems.a[1, 0] = -1
        again = solve(target, problems, xkern.PointCloud, *points, n_iter=count)
    for first, second in zip(results[:4], again[:4], strict=True):
        assert np.array_equal(first[0], second[0]) and np.isnan(second[1]).all()


@pytest.mark.parametrize("rho", [None, 0.5])
def test_a_divergence_agrees_with_the_reference(machine, rho):
    _, x, y = clouds("sqeuclidean", 1, 20, 31, 2, 1)

    def divergence(x, y, **options):
        return xkern.sinkhorn_divergence(xkern.PointCloud(x, y), eps=0.02, rho=rho, **options)

    with attempting(machine, "point_cloud_solve", CloudSums) as target:
        got = target.call(divergence, x, y)
    wanted = divergence(np.float64(x), np.float64(y), tol=1e-9, backend="reference")
    np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize("kind", ["array", "grid", "cloud", "tile"])
def test_barycenters_match_float64(machine, kind):
    rng, eps = np.random.default_rng(0), 2.0**-5
    x, y = np.float32(rng.random((20, 2))), np.float32(rng.random((70, 2)))
    costs, arrays, geometry = [cdist(x, y, "sqeuclidean")] * 2, (x, y), xkern.PointCloud
    if kind == "array":
        costs = np.float32(costs) * np.float32([[[1]], [[0.5]]])
        arrays, geometry = (laid_out(costs, "transposed"),), lambda cost: cost
    elif kind == "grid":
        costs, arrays, geometry = [grid_cost((5, 4))] * 2, (), lambda: xkern.Grid((5, 4))
    given = np.float32(make_weights(rng, 6, 20, "zeros").reshape(2, 3, 20))
    weights = np.float32([0, 0.25, 0.75])

    def call(given, weights, *arrays, **options):
        found = xkern.barycenter(geometry(*arrays), given, weights, eps=eps, tol=1e-4, **options)
        return found.histogram, found.error

    primitive = {"array": "sinkhorn", "grid": "grid"}.get(kind, "point_cloud")
    sums = {"array": ArraySums, "grid": GridSums, "cloud": CloudSums, "tile": TileSums}[kind]
    with attempting(machine, f"{primitive}_barycenter", sums) as target:
        histograms, errors = target.call(call, given, weights, *arrays)
    assert ((errors > 0) & (errors <= 1e-4)).all()
    for found, cost, own in zip(histograms, costs, given, strict=True):
        assert abs(found - barycenter_steps(cost, None, own, weights, eps, 500)).sum() < 3e-4


@pytest.mark.gpu
@pytest.mark.parametrize("library", ["cupy", "torch"])
@pytest.mark.parametrize(
    "regime",
    [
        ((1, 2900, 3001), 0.1),
        ((40, 700, 604), 3e-3, "float32", "points", ("zeros", "tiny")),
        ((9, 1000, 1000), 0.02, "float64", "points", ("smooth",) * 2, (1.0, 1.0), False),
        ((1, 100_000, 3), 0.01),
    ],
)
def test_large_problems_get_an_attempt(library, regime):
    target = require(Target("cupy-rawkernel", library, "cuda"))
    problems = make_transports(np.random.default_rng(0), *regime)
    arrays = [target.array(x) for x in (problems.cost, problems.a, problems.b)]
    call = functools.partial(xkern.sinkhorn, *arrays, eps=problems.eps, rho=problems.rho, tol=1e-3)
    assert "a first attempt" in str(xkern.explain(call))
    results, again = (
        [target.numpy(x) for x in (t.f, t.g, t.value, t.error, t.converged)]
        for t in (call(), call())
    )
    problems.verify_solved(results, 1e-3)
    assert all(map(np.array_equal, results, again))
