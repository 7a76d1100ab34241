"""The CPU backend's solvers, which hand problems on to each other, against float64."""

import dataclasses
import re

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import xkern
from support.transport import grid_cost, histograms
from xkern.plugin import Decline, Plan
from xkern.testing._transport_oracle import Transports
from xkern.testing._transport_problems import make_transports, make_weights
from xkern_numba_cpu._sinkhorn import cloud_plan, geometries

pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")
close = np.testing.assert_allclose


def verify(cost, problems, **keywords):
    """Steps from nothing and from a start, and a solve, of `problems` with the cost given so."""

    def run(**more):
        arguments = {"eps": problems.eps, "rho": problems.rho, "backend": "numba-cpu"}
        t = xkern.sinkhorn(cost, problems.a, problems.b, **arguments, **keywords, **more)
        return t.f, t.g, t.value, t.error, t.converged, t.n_iter

    problems.verify_steps(first := run(n_iter=3), 3)
    problems.verify_steps(run(n_iter=2, init=first[:2]), 2, first[:2])
    problems.verify_solved(run(), 1e-3 if problems.dtype == "float32" else 1e-4)


@pytest.mark.parametrize("batch", [2, 5, 8, 13, 31])
@pytest.mark.parametrize(("n", "m"), [(1, 9), (17, 8), (24, 300)])
def test_groups_of_any_size(batch, n, m):
    rng, rho = np.random.default_rng(batch), (0.5, None) if batch == 5 else (None, None)
    problems = make_transports(rng, (batch, n, m), 0.02, weights=("zeros", "tiny"), rho=rho)
    verify(problems.cost, problems)


@pytest.mark.parametrize(
    ("shape", "shared", "weights"),
    [
        ((16, 8, 8), True, ("omitted", "smooth")),
        ((37, 5, 3), False, ("zeros", "tiny")),
        ((19, 2, 131), False, ("smooth", "zeros")),
        ((21, 30, 31), True, ("shared", "zeros")),
    ],
)
def test_tiny_problems_in_lanes(shape, shared, weights):
    rng = np.random.default_rng(0)
    problems = make_transports(rng, shape, 0.05, weights=weights, shared=shared)
    problems = dataclasses.replace(problems, cost=np.asfortranarray(problems.cost - 1))
    arrays = problems.cost, problems.a, problems.b
    assert "Lanes" in str(xkern.explain(xkern.sinkhorn, *arrays, eps=0.05))
    verify(problems.cost, problems)


@pytest.mark.parametrize("n_iter", [None, 6])
def test_a_lane_is_not_moved_by_the_others(n_iter):
    """Some are invalid, some underflow, and some are padded with forbidden pairs."""
    problems = make_transports(np.random.default_rng(0), (20, 6, 7), 2.0**-5, shared=False)
    cost, a, b = problems.cost.copy(), problems.a.copy(), problems.b
    cost[1] *= 200
    cost[9, -1], a[9, -1], a[9, 0] = np.inf, 0, a[9, 0] + a[9, -1]
    verify(cost, dataclasses.replace(problems, cost=cost, a=a))
    invalid = [3, 4, 10, 19] if n_iter else []
    if invalid:
        cost[3, 2, 2], cost[4, 0, 1], a[10, 1], a[19] = np.nan, -np.inf, -1e-9, 2 * a[19]
    plain, mixed = (
        xkern.sinkhorn(*x, b, eps=problems.eps, n_iter=n_iter)
        for x in ((problems.cost, problems.a), (cost, a))
    )
    assert np.flatnonzero(np.isnan(mixed.error)).tolist() == invalid
    same = np.setdiff1d(range(20), [1, 9, *invalid])
    np.testing.assert_equal((mixed.f[same], mixed.g[same]), (plain.f[same], plain.g[same]))


def test_lanes_stop_at_max_iter():
    problems = make_transports(np.random.default_rng(0), (17, 6, 7), 0.02)
    with pytest.warns(xkern.ConvergenceWarning):
        t = xkern.sinkhorn(problems.cost, problems.a, problems.b, eps=problems.eps, max_iter=5)
    assert t.n_iter == 5 and np.array_equal(t.converged, t.error <= 1e-3)
    problems.verify_measures((t.f, t.g, t.value, t.error))


@pytest.mark.parametrize("rho", [(None, None), (0.5, 2.0)])
@pytest.mark.parametrize("eps", [2.0**-5, 2.0**-10])
@pytest.mark.parametrize("shape", [(1, 2, 1301), (3, 1100, 3), (1, 130, 19), (1, 1, 40)])
def test_skinny_problems(shape, eps, rho):
    rng = np.random.default_rng(0)
    problems = make_transports(rng, shape, eps, weights=("zeros", "zeros"), rho=rho)
    verify(problems.cost, problems)


@pytest.mark.parametrize("order", [1, -1])
def test_a_point_that_is_far_from_a_few_others(order):
    """Without a lift its sum would underflow. A last one, of no weight, reaches none of them."""
    problems = make_transports(np.random.default_rng(0), (1, 3, 70), 2.0**-5)
    cost, b = problems.cost + np.float32(np.arange(70) % 5 * 4), problems.b.copy()
    cost[..., -1], b[0, -1], b[0, 0] = np.inf, 0, b[0, 0] + b[0, -1]
    cost = cost if order == 1 else cost.swapaxes(1, 2)
    verify(cost, Transports(cost, *(problems.a, b)[::order], problems.eps))


@pytest.mark.parametrize(("n", "m", "eps"), [(1030, 70, 2.0**-4), (260, 270, 2.0**-9)])
def test_a_large_kernel_in_one_copy(n, m, eps):
    """At the smaller eps it is a band."""
    cost = np.float32((np.linspace(0, 1, n)[:, None] - np.linspace(0, 1, m)) ** 2)[None]
    problems = make_transports(np.random.default_rng(0), (1, n, m), eps)
    verify(cost, dataclasses.replace(problems, cost=cost))


@pytest.mark.parametrize("shape", [(2, 40, 50), (17, 6, 7)])
def test_a_mass_whose_square_underflows(shape):
    problems = make_transports(np.random.default_rng(0), shape, 0.02)
    a, b = (x * np.float32(1e-25) for x in (problems.a, problems.b))
    verify(problems.cost, dataclasses.replace(problems, a=a, b=b))


def test_the_error_of_many_equal_points_is_that_of_one():
    cost, b = np.float32([[0, 1], [1, 0]]), np.float32([0.2, 0.8])
    few, many = (xkern.sinkhorn(cost.repeat(k, 0), b=b, eps=0.5, n_iter=1) for k in (1, 500_000))
    close(many.error, few.error, rtol=2e-5)


def test_a_group_in_which_some_problems_underflow():
    ends, spread = np.eye(40)[[0, -1]], histograms(np.random.default_rng(0), 2, 40)
    a, b = np.float32([spread, ends, spread[::-1], ends[::-1], spread]).swapaxes(0, 1)
    problems = Transports(np.float32(grid_cost((40,)))[None], a, b, 2.0**-8)
    verify(problems.cost, problems)


@pytest.mark.parametrize("rho", [(None, None), (4.0, None)])
@pytest.mark.parametrize("on_grid", [False, True])
def test_steps_go_on_from_where_plain_scalings_underflow(on_grid, rho):
    """The mass lies at opposite ends, so each step moves the potentials by many times eps."""
    a, b = histograms(np.random.default_rng(0), 2, 3, 24)
    a[:, 12:] *= 1e-12 if on_grid else 1e-4
    b[:, :12] *= 1e-12 if on_grid else 1e-4
    a[:, 0] = b[:, 5] = 0
    a, b = (np.float32(x / x.sum(-1, keepdims=True)) for x in (a, b))
    shape, eps = ((12, 2), 2.0**-11) if on_grid else ((24,), 2.0**-9)
    problems = Transports(np.float32(grid_cost(shape))[None], a, b, eps, rho)
    cost = xkern.Grid(shape) if on_grid else problems.cost
    for count in (11, 12, 13, 20) if on_grid else (2, 3, 4, 9):
        t = xkern.sinkhorn(cost, a, b, eps=eps, rho=rho, n_iter=count)
        problems.verify_steps((t.f, t.g, t.value, t.error), count)


def test_huge_finite_costs_take_no_digits_from_the_error():
    """Annealing starts at an eps far above the costs that carry mass."""
    problems = make_transports(np.random.default_rng(0), (2, 90, 40), 0.01, "float64", "huge")
    verify(problems.cost, problems)


def test_a_cost_that_is_symmetric_but_for_one_entry():
    problems = make_transports(np.random.default_rng(0), (9, 150, 150), 0.05)
    cost = np.float32(grid_cost((150,)))[None]
    cost[0, -1, -2] = -0.2
    verify(cost, dataclasses.replace(problems, cost=cost))


def test_the_potential_of_a_zero_weight_far_from_all_mass():
    """Its sum underflows, while those of the positive weights do not."""
    a, b = np.pad(histograms(np.random.default_rng(0), 2, 3, 30), [(0, 0), (0, 0), (0, 270)])
    problems = Transports(np.float32(grid_cost((300,)))[None], *np.float32([a, b]), 2.0**-9)
    verify(problems.cost, problems)


@pytest.mark.parametrize(
    ("shape", "eps", "dtype"),
    [
        ((37,), 2.0**-5, "float32"),
        ((5, 1, 27), 2.0**-5, "float32"),
        ((3, 9, 4), 2.0**-9, "float32"),
        ((26, 3, 2, 2), 2.0**-13, "float32"),
        ((9, 17), 2.0**-13, "float64"),
    ],
)
def test_grids_at_every_eps(shape, eps, dtype):
    rng, size = np.random.default_rng(0), np.prod(shape)
    a, b = (make_weights(rng, 2, size, kind).astype(dtype) for kind in ("zeros", "smooth"))
    for rho in ((None, None), (1.0, 1.0)):
        verify(xkern.Grid(shape), Transports(grid_cost(shape)[None], a, b, eps, rho, dtype))


@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine"])
@pytest.mark.parametrize("budget", [None, 100_000])
def test_small_clouds_some_at_a_time(metric, budget):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.random((7, 21, 3))), np.float32(rng.random((3, 35))).T
    problems = make_transports(rng, (7, 21, 35), 2.0**-6)
    problems = dataclasses.replace(problems, cost=np.stack([cdist(z, y, metric) for z in x]))
    verify(xkern.PointCloud(x, y, metric), problems, max_memory=budget)


@pytest.mark.parametrize("metric", ["sqeuclidean", "cosine"])
def test_clouds_of_many_points_and_a_few(metric):
    rng = np.random.default_rng(0)
    x, y = np.float32(rng.random((2, 75, 19)) / 4), np.float32(rng.random((3, 19)) / 4)
    problems = make_transports(rng, (2, 75, 3), 2.0**-6)
    problems = dataclasses.replace(problems, cost=np.stack([cdist(z, y, metric) for z in x]))
    verify(xkern.PointCloud(x, y, metric), problems)


@pytest.mark.parametrize(
    ("points", "keywords", "formed"),
    [
        (4096, {}, True),
        (4097, {}, False),
        (4097, {"max_memory": "300MiB"}, True),
        (2000, {"max_memory": "50MiB"}, False),
        (2000, {"n_iter": 20}, True),
        (2000, {"n_iter": 2}, False),
    ],
)
def test_which_clouds_are_one_tile(points, keywords, formed):
    x = np.zeros((points, 2), np.float32)
    found = xkern.explain(xkern.sinkhorn, xkern.PointCloud(x, x), eps=1.0, **keywords)
    assert ("one tile of costs" in str(found)) == formed


@pytest.fixture
def in_bands(monkeypatch):
    """Lets small clouds run as large ones do, with a tile of 64 KiB. Plans outlive it, so its tests
    have shapes of their own."""
    monkeypatch.setattr(cloud_plan, "_FEWEST_ENTRIES", 0)
    monkeypatch.setattr(cloud_plan, "_FEWEST_POINTS", 0)
    monkeypatch.setattr(cloud_plan, "_WORK_PER_TURN", 1)
    monkeypatch.setattr(geometries, "_CHUNK_BYTES", 0)
    monkeypatch.setattr(geometries, "_TILE_BYTES", 64 << 10)


@pytest.fixture
def only_in_bands(in_bands, monkeypatch):
    fail = Plan(lambda *_: pytest.fail("a problem was left over"))
    monkeypatch.setattr(cloud_plan, "on_cloud", lambda *_: Decline(""))
    monkeypatch.setattr(cloud_plan._CloudPlanner, "by_pairs", lambda _: fail)


def verify_cloud(x, y, metric, eps, batch=1, **keywords):
    """Returns the description of the plan."""
    x, y = np.float32(x), np.float32(y)
    shape, cloud = (batch, x.shape[-2], len(y)), xkern.PointCloud(x, y, metric)
    problems = make_transports(np.random.default_rng(0), shape, eps, **keywords)
    cost = np.stack([cdist(z, y, metric) for z in x.reshape(-1, *x.shape[-2:])])
    verify(cloud, dataclasses.replace(problems, cost=cost))
    return str(xkern.explain(xkern.sinkhorn, cloud, problems.a, problems.b, eps=eps))


@pytest.mark.usefixtures("only_in_bands")
@pytest.mark.parametrize(
    ("x", "m", "metric", "keywords"),
    [
        ((403, 3), 131, "sqeuclidean", {"weights": ("zeros", "tiny")}),
        ((2, 67, 16), 301, "euclidean", {"batch": 2, "weights": ("omitted", "zeros")}),
        ((211, 19), 173, "cosine", {"rho": (0.5, 2.0)}),
        ((790, 135), 45, "sqeuclidean", {"batch": 3, "rho": (None, 1.0)}),
        ((101, 66), 99, "euclidean", {}),
    ],
)
def test_clouds_in_bands(x, m, metric, keywords):
    rng, d = np.random.default_rng(0), x[-1]
    points = (rng.random(shape) / d**0.5 for shape in (x, (m, d)))
    assert "bands" in verify_cloud(*points, metric, 2.0**-5, **keywords)


@pytest.mark.usefixtures("only_in_bands")
@pytest.mark.parametrize(("metric", "eps"), [("sqeuclidean", 2.0**-9), ("euclidean", 2.0**-10)])
@pytest.mark.parametrize("clusters", [2, 40])
def test_distances_that_cancel_are_repaired(metric, eps, clusters):
    """Few clusters take whole panels by differences, and many take single pairs."""
    rng = np.random.default_rng(0)
    centres = rng.normal(size=(clusters, 21))
    centres -= centres.mean(0)
    centres /= np.linalg.norm(centres, axis=1, keepdims=True)
    x, y = np.float32(centres[np.arange(200) % clusters] + rng.random((2, 200, 21)) * 1e-4)
    t = xkern.sinkhorn(xkern.PointCloud(x, y, metric), eps=eps, n_iter=1, backend="numba-cpu")
    wanted = Transports(cdist(x, y, metric)[None], None, None, eps).steps(1, None, None)
    close([t.f, t.g], np.concatenate(wanted), rtol=0, atol=64 * 2.0**-23 * eps)


@pytest.mark.usefixtures("only_in_bands")
@pytest.mark.parametrize(("n", "m", "d"), [(190, 170, 24), (410, 70, 24), (330, 290, 1)])
def test_a_solve_in_bands_outgrows_the_range_of_its_scalings(n, m, d):
    """Both sides' potentials span hundreds of eps. On a line the kernel is a band."""
    rng = np.random.default_rng(0)
    x, y = (np.float32(rng.normal(size=(k, d))) for k in (n, m))
    x, y = (z[np.argsort(z[:, 0])] for z in (x, 1.5 * y))
    problems = make_transports(rng, (2, n, m), 0.5 if d > 1 else 2.0**-4, weights=("zeros", "tiny"))
    problems = dataclasses.replace(problems, cost=cdist(x, y, "sqeuclidean")[None])
    t = xkern.sinkhorn(xkern.PointCloud(x, y), problems.a, problems.b, eps=problems.eps)
    problems.verify_solved((t.f, t.g, t.value, t.error, t.converged), 1e-3)


@pytest.mark.usefixtures("only_in_bands")
@pytest.mark.parametrize("rho", [(None, None), (0.5, 2.0)])
def test_groups_in_bands(rho):
    """Their problems finish at different times, and so change their slots."""
    x, y = (np.random.default_rng(n).random((n, 2)) for n in (139, 127))
    assert "10 at a time" in verify_cloud(x, y, "sqeuclidean", 2.0**-5, 19, rho=rho)


@pytest.mark.usefixtures("in_bands")
@pytest.mark.parametrize("metric", ["sqeuclidean", "euclidean", "cosine"])
@pytest.mark.parametrize(("n", "last"), [(53, "one tile"), (223, "GridAnnealing")])
def test_clouds_that_underflow_pass_from_bands_to_annealing(n, last, metric):
    rng = np.random.default_rng(0)
    x, y = rng.random((n, 2)), rng.random((97, 2)) ** 3
    assert last in verify_cloud(x, y, metric, 2.0**-12, 2, weights=("zeros", "zeros"))


@pytest.mark.usefixtures("in_bands")
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_point_that_is_not_finite_spoils_only_its_problem(bad):
    x, y = np.float32(np.random.default_rng(0).random((2, 2, 157, 18)))
    x[0, 100, 3] = bad
    t = xkern.sinkhorn(xkern.PointCloud(x, y), eps=1.0, n_iter=2)
    assert np.isnan(t.error).tolist() == [True, False]


@pytest.mark.usefixtures("in_bands")
def test_threads_change_no_bit_in_bands():
    cloud = xkern.PointCloud(*np.float32(np.random.default_rng(0).random((2, 339, 20))))
    one, many = (xkern.sinkhorn(cloud, eps=0.2, threads=threads) for threads in (1, 3))
    np.testing.assert_equal((one.f, one.g), (many.f, many.g))


@pytest.mark.parametrize("points", [5_000, 50_000])
@pytest.mark.parametrize("budget", [None, 32 << 20])
@pytest.mark.parametrize(("features", "tiles"), [(2, 1), (17, 3)])
def test_bands_keep_one_tile_or_three(points, budget, features, tiles):
    x, budget = np.zeros((points, features), np.float32), budget and tiles * budget
    found = xkern.explain(
        xkern.sinkhorn, xkern.PointCloud(x, x), eps=1.0, max_memory=budget, threads=2
    )
    scratch = int(re.search(r"scratch: (\d+)", str(found))[1])
    assert "bands" in str(found) and scratch <= (budget or tiles * (72 << 20) + 1000 * points)


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_distances_whose_squares_are_out_of_range(scale):
    x, y = np.float32(np.random.default_rng(0).random((2, 6, 2)))
    plain, scaled = (
        xkern.sinkhorn(xkern.PointCloud(x * k, y * k, "euclidean"), eps=0.1 * k, n_iter=5).f / k
        for k in (1, scale)
    )
    close(scaled, plain, atol=1e-6)


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize("eps", [0.05, 1e-4])
@pytest.mark.parametrize("kind", ["array", "grid", "cloud"])
def test_projections_are_the_references(kind, eps, debias):
    rng = np.random.default_rng(0)
    points = np.float32(rng.random((2, 33, 2)))
    costs = (
        np.float32(grid_cost((11, 3)) + (eps > 0.01)),
        xkern.Grid((11, 3)),
        xkern.PointCloud(*points),
    )
    cost = costs[["array", "grid", "cloud"].index(kind)]
    given = np.float32(make_weights(rng, 14, 33, "zeros").reshape(2, 7, 33))
    keywords = {"weights": np.arange(7), "eps": eps, "debias": debias, "n_iter": 4}
    found = xkern.barycenter(cost, given, backend="numba-cpu", **keywords)
    wanted = xkern.barycenter(cost, given, backend="reference", **keywords)
    bound = 2.0**-23 * (64 + 4 / eps)
    assert abs(found.histogram - wanted.histogram).sum(-1).max() < bound
    close(found.error, wanted.error, rtol=8 * bound, atol=8 * bound)


@pytest.mark.parametrize(
    ("cost", "size", "batch"),
    [
        (np.float32(grid_cost((400,))), 400, 1),
        (xkern.Grid((70, 50)), 3500, 1),
        (xkern.Grid(40), 40, 50),
        (np.float32(grid_cost((200,))), 200, 13),
    ],
    ids=["array", "grid", "batch", "common kernel"],
)
@pytest.mark.parametrize("eps", [0.01, 1e-4])
def test_threads_change_no_bit(cost, size, batch, eps):
    a, b = pairs = np.float32(histograms(np.random.default_rng(0), 2, batch, size))
    one, many = (
        (
            xkern.sinkhorn(cost, a, b, eps=eps, n_iter=4, threads=threads).f,
            xkern.barycenter(
                cost, pairs.swapaxes(0, 1), eps=eps, n_iter=2, threads=threads
            ).histogram,
        )
        for threads in (1, 3)
    )
    np.testing.assert_equal(one, many)


@pytest.mark.parametrize("shape", [(1, 370, 380), (1, 20, 9000), (50, 4, 5)])
def test_threads_change_no_bit_in_blocks_or_lanes(shape):
    problems = make_transports(np.random.default_rng(0), shape, 0.05)
    arrays = problems.cost, problems.a, problems.b
    one, many = (xkern.sinkhorn(*arrays, eps=0.05, threads=threads) for threads in (1, 3))
    np.testing.assert_equal((one.f, one.g), (many.f, many.g))


@pytest.mark.parametrize("threads", range(2, 17))
def test_products_are_shared_only_if_groups_leave_half_of_the_threads_idle(threads):
    cost, a = np.zeros((512, 512), np.float32), np.ones((64, 512), np.float32)
    many, one = (
        str(xkern.explain(xkern.sinkhorn, cost, x, x, eps=1.0, threads=threads)) for x in (a, a[0])
    )
    assert "product shared" not in many and "whole problems" not in one


def test_lanes_that_pause_for_signals_go_on_where_they_were():
    problems = make_transports(np.random.default_rng(0), (17, 6, 7), 0.1, shared=False)
    arrays = problems.cost, problems.a, problems.b
    long, short = (xkern.sinkhorn(*arrays, eps=0.1, n_iter=k) for k in (100_000, 300))
    close(long.plan(), short.plan(), atol=1e-5 * problems.a.sum(-1).max())


@pytest.mark.parametrize("eps", [0.1, 1e-4])
def test_a_solve_that_pauses_for_signals_goes_on_where_it_was(eps):
    """Each thread pauses several times in so many iterations."""
    problems = make_transports(np.random.default_rng(0), (5, 6, 7), eps, "float64", shared=False)
    arrays = problems.cost, problems.a, problems.b
    t = xkern.sinkhorn(*arrays, eps=eps, n_iter=200_000, threads=2)
    close(t.plan(), xkern.sinkhorn(*arrays, eps=eps, tol=1e-9).plan(), atol=1e-7)
