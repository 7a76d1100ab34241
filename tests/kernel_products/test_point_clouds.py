"""Transport between point clouds, against the same problems with the matrix formed."""

import tracemalloc

import numpy as np
import pytest
from scipy.spatial.distance import cdist

import xkern
from support.gradients import assert_close
from support.kernels import crossed, normal
from support.targets import MAIN, OTHERS, params, require
from xkern import PointCloud

METRICS = ("sqeuclidean", "euclidean", "cosine")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
TARGETS = params([*MAIN, *(t for t in OTHERS if t.library == "jax" and t.backend != "reference")])


def weights(*shape):
    values = np.random.default_rng(1).uniform(0.5, 1.5, shape)
    return values / values.sum(-1, keepdims=True)


@pytest.mark.parametrize(("target", "metric"), crossed(TARGETS, METRICS, METRICS[:1]))
def test_every_result_is_that_of_the_matrix(target, metric):
    x, y, v = normal((20, 3), (33, 3), (33, 2))
    a, b = weights(20), weights(33)
    expected = xkern.sinkhorn(cdist(x, y, metric), a, b, eps=0.3, n_iter=8)
    with require(target).precision():
        cloud, *others = PointCloud(target.array(x), target.array(y), metric), a, b
        t = xkern.sinkhorn(
            cloud, *map(target.array, others), eps=0.3, n_iter=8, backend=target.backend
        )
        got = [t.value, t.cost, t.f, t.g, t.plan(), t.apply(target.array(v)), t.map()]
        got.append(t.apply(target.array(a), transpose=True))
    plan = expected.plan()
    wanted = [expected.value, expected.cost, expected.f, expected.g, plan, plan @ v]
    wanted += [plan @ y / plan.sum(1, keepdims=True), plan.T @ a]
    for ours, theirs in zip(got, wanted, strict=True):
        assert_close(target.numpy(ours), theirs)


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("rho", [None, 0.7])
def test_batches_with_zero_weights_are_solved(metric, rho):
    x, y = normal((2, 1, 12, 20), (3, 30, 20))
    x, y, a = x / 4, y / 4, weights(3, 12)
    a[:, 0], a[:, 1] = 0, a[:, :2].sum(1)
    matrix = np.array([[cdist(one, other, metric) for other in y] for one in x[:, 0]])
    got, expected = (
        xkern.sinkhorn(cost, a, eps=0.1, rho=rho, tol=1e-10)
        for cost in (PointCloud(x, y, metric), matrix)
    )
    assert got.converged.all()
    assert_close(got.plan(), expected.plan(), 1e-8)
    assert_close(got.value, expected.value, 1e-8)


@pytest.mark.parametrize("d", [2, 40])
@pytest.mark.parametrize("metric", METRICS[:2])
def test_float32_does_not_mind_where_the_points_lie(metric, d):
    x, y = (np.float32(z / d**0.5 + 3000) for z in normal((60, d), (70, d)))
    got = xkern.sinkhorn(PointCloud(x, y, metric), eps=0.05, n_iter=50)
    expected = xkern.sinkhorn(cdist(x, y, metric), eps=0.05, n_iter=50)
    assert got.f.dtype == np.float32
    assert_close(got.f, expected.f, 2e-5)
    assert_close(got.cost, expected.cost, 2e-4)


def test_under_the_cosine_only_directions_count_and_a_zero_vector_is_at_one():
    x, y = normal((6, 3), (7, 3), dtype="float32")
    matrix = cdist(x, y, "cosine")
    x[0], x[1], x[2], matrix[0] = 0, x[1] * 1e30, x[2] * 1e-30, 1
    got = xkern.sinkhorn(PointCloud(x, y, "cosine"), eps=0.2, n_iter=20)
    assert_close(got.f, xkern.sinkhorn(matrix, eps=0.2, n_iter=20).f, 1e-5)


@pytest.mark.parametrize("metric", METRICS[:2])
def test_the_map_is_finite_at_a_tiny_eps_and_far_from_the_points(metric):
    (x,) = normal((30, 2), dtype="float32")
    y, a = x[::-1] + np.float32(0.01), np.full(30, 1 / 29, np.float32)
    a[0] = 0
    t = xkern.sinkhorn(PointCloud(x, y, metric), a, a[::-1], eps=1e-5, n_iter=3)
    assert np.isfinite(t.map()).all()
    assert_close(t.map()[1:], x[1:] + 0.01, 1e-4)
    far = t.map(np.array([[1e3, 0]], np.float32))
    assert np.all((y.min(0) - 1e-3 <= far) & (far <= y.max(0) + 1e-3))


def test_a_nan_coordinate_spoils_only_its_own_problem():
    x, y = normal((2, 5, 3), (6, 3))
    x[1, 2, 0] = np.nan
    t = xkern.sinkhorn(PointCloud(x, y), eps=1, n_iter=5)
    assert np.isnan(t.value).tolist() == [False, True]


def test_memory_is_linear_in_the_points():
    x, y = normal((6000, 3), (6000, 3), dtype="float32")

    def solve():
        t = xkern.sinkhorn(PointCloud(x, y), eps=1, n_iter=1, threads=2)
        return t.cost, t.map()

    solve()
    tracemalloc.start()
    try:
        solve()
        assert tracemalloc.get_traced_memory()[1] <= 12 * (x.nbytes + y.nbytes)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("metric", METRICS)
@pytest.mark.parametrize("device", DEVICES)
def test_gradients_are_those_of_the_matrix(device, metric):
    torch = pytest.importorskip("torch")
    from support.torch_gradients import assert_all_close, gradients, leaves

    def matrix(x, y, metric):
        if metric == "cosine":
            return 1 - torch.cosine_similarity(x[..., None, :], y, dim=-1)
        return (x[..., None, :] - y).norm(dim=-1) ** (1 if metric == "euclidean" else 2)

    def results(cost):
        def function(x, y, logits, eps):
            t = xkern.sinkhorn(cost(x, y, metric), logits.softmax(-1), eps=eps, tol=1e-12)
            ends = t.map() if cost is PointCloud else t.apply(y) / t.marginals[0][..., None]
            parts = t.value, t.cost, t.f, t.plan(), t.apply(x, transpose=True), ends
            return torch.cat([part.flatten() for part in parts])

        return gradients(
            function, leaves([*normal((2, 5, 3), (6, 3), (5,)), np.array(1.5)], device)
        )

    assert_all_close(results(PointCloud), results(matrix), 1e-7)


@pytest.mark.parametrize("metric", METRICS)
def test_gradcheck_of_the_divergence(metric):
    torch = pytest.importorskip("torch")
    from support.torch_gradients import leaves

    def divergence(x, y):
        return xkern.sinkhorn_divergence(PointCloud(x, y, metric), eps=1.0, tol=1e-12)

    x, y = leaves(normal((4, 2), (5, 2)))
    assert torch.autograd.gradcheck(divergence, (x, y), fast_mode=True)
    assert divergence(x, x).item() == pytest.approx(0, abs=1e-10)


def test_the_gradient_of_the_divergence_under_jax_jit():
    jax = pytest.importorskip("jax")
    x, y, step = normal((4, 2), (5, 2), (4, 2))

    def divergence(x, y):
        return xkern.sinkhorn_divergence(PointCloud(x, y), eps=1.0, tol=1e-12)

    with jax.enable_x64(True):
        gradient = np.asarray(jax.jit(jax.grad(divergence))(x, y))
    slope = (divergence(x + 1e-5 * step, y) - divergence(x - 1e-5 * step, y)) / 2e-5
    assert np.sum(gradient * step) == pytest.approx(slope, 1e-6)


@pytest.mark.parametrize(
    ("metric", "rho"), [("sqeuclidean", None), ("sqeuclidean", 2.0), ("euclidean", None)]
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_divergence_and_its_gradient_are_those_of_geomloss(device, metric, rho):
    torch = pytest.importorskip("torch")
    geomloss = pytest.importorskip("geomloss")
    eps, squared = 0.2, metric == "sqeuclidean"
    x, y = normal((30, 2), (40, 2))
    arrays = weights(30), x / 2, weights(40), y / 2 + 0.3
    a, x, b, y = (torch.tensor(z, device=device, requires_grad=z.ndim == 2) for z in arrays)
    loss = geomloss.SamplesLoss(
        p=1 + squared,
        blur=(eps / 2) ** 0.5 if squared else eps,
        reach=rho and (rho / 2) ** 0.5,
        scaling=0.999,
        backend="tensorized",
    )
    expected = (1 + squared) * loss(a, x, b, y)
    got = xkern.sinkhorn_divergence(PointCloud(x, y, metric), a, b, eps=eps, rho=rho, tol=1e-9)
    assert got.item() == pytest.approx(expected.item(), 1e-3)
    if rho is None:
        ours, theirs = (torch.autograd.grad(value, x)[0] for value in (got, expected))
        assert (ours - theirs).norm() <= 2e-2 * theirs.norm()
