"""`sinkhorn` and its `Transport`, against known answers and POT."""

import numpy as np
import pytest
from hypothesis import strategies as st
from scipy.optimize import linear_sum_assignment
from scipy.stats import wasserstein_distance

import xkern
from support.targets import MAIN, OTHERS, params
from support.transport import FUSED_OR_REFERENCE, digits, grid_cost, histograms, normalised, problem
from xkern.testing._drawing import LAYOUTS, for_all, generators, laid_out, lengths
from xkern.testing._transport_oracle import Transports
from xkern.testing._transport_problems import RHOS, make_transports

# Importing numba-cuda under NumPy 2.5 gives the one warning that is let through.
pytestmark = pytest.mark.filterwarnings("error", "ignore:The 'generic' unit:DeprecationWarning")
everywhere = pytest.mark.parametrize("target", params(MAIN + OTHERS))
each_backend = pytest.mark.parametrize("target", params(MAIN))
each_solver = pytest.mark.parametrize("target", params(FUSED_OR_REFERENCE))
on_the_host = pytest.mark.parametrize("target", params(MAIN[:2]))
close = np.testing.assert_allclose

HALVES = np.float32([0.5, 0.5])
SWAP = np.float32([[0, 1], [1, 0]])


def solve(target, *arrays, **keywords):
    return xkern.sinkhorn(*map(target.array, arrays), **keywords)


@everywhere
def test_a_small_eps_does_not_underflow(on):
    t = solve(on, SWAP + 10, HALVES, HALVES, eps=0.01)
    close(on.numpy(t.plan()), np.diag(HALVES), atol=1e-4)
    close(on.numpy(t.cost), 10, rtol=1e-6)
    assert on.numpy(t.converged) and on.numpy(t.value).dtype == np.float32
    close(on.numpy(t.apply(on.array(HALVES))), [0.25, 0.25], atol=1e-4)


@each_backend
def test_a_stalled_solve_does_not_pass_for_solved(on):
    arrays = SWAP, np.float32([0.3, 0.7]), np.float32([0.7, 0.3])
    t = solve(on, *arrays, eps=0.01)
    close(on.numpy(t.plan()), [[0.3, 0], [0.4, 0.3]], atol=1e-3)
    close(on.numpy(t.cost), 0.4, atol=1e-3)
    with pytest.warns(xkern.ConvergenceWarning, match="1 of 1 problems in 1 iter") as caught:
        t = solve(on, *arrays, eps=0.01, max_iter=1)
    assert not on.numpy(t.converged) and t.n_iter == 1 and caught[0].filename == __file__


@each_backend
def test_a_fixed_count_has_a_flag_too(on):
    t = solve(on, SWAP, HALVES, HALVES, eps=1, n_iter=10)
    assert on.numpy(t.converged) and t.n_iter == 10
    close(np.diag(on.numpy(t.plan())), 0.365529, atol=1e-6)
    close(on.numpy(t.value), 0.379885, atol=1e-6)
    assert not on.numpy(
        solve(on, SWAP, HALVES, np.float32([0.2, 0.8]), eps=0.1, n_iter=1).converged
    )


@each_backend
def test_the_unbalanced_convention(on):
    t = solve(on, SWAP, HALVES, HALVES, eps=1, rho=1, tol=1e-6)
    close(on.numpy(t.plan()), [[0.322054, 0.118477], [0.118477, 0.322054]], atol=2e-6)
    close(on.numpy(t.value), 0.356817, atol=2e-6)


@each_solver
def test_backends_agree_with_the_formulas(on):
    """Everything that a `Transport` offers, from its own potentials in float64."""

    def verify(drawn):
        rng, shape, rho, cost, weights, dtype, n_iter = drawn
        given = make_transports(
            rng, shape, 0.05, dtype, cost, (weights,) * 2, rho, rng.random() < 0.5
        )
        t = solve(on, given.cost, given.a, given.b, eps=given.eps, rho=rho, n_iter=n_iter)
        f, g, *_ = results = [on.numpy(x) for x in (t.f, t.g, t.value, t.error)]
        given.verify_measures(results)
        assert n_iter or on.numpy(t.converged).all()
        a, b = given.weights()
        plan = (
            a[..., None]
            * b[:, None]
            * np.exp((f[..., None] + np.float64(g[:, None]) - given.cost) / given.eps)
        )
        v, w = (rng.normal(size=size).astype(dtype) for size in ((shape[2], 3), shape[1]))
        found = t.plan(), t.cost, *t.marginals, t.apply(on.array(v)), t.apply(on.array(w), True)
        wanted = plan, (plan * given.cost).sum((1, 2)), plan.sum(2), plan.sum(1), plan @ v, w @ plan
        scales = (
            plan,
            np.abs(plan * given.cost).sum((1, 2)),
            *wanted[2:4],
            plan @ abs(v),
            abs(w) @ plan,
        )
        for got, expected, scale in zip(map(on.numpy, found), wanted, scales, strict=True):
            assert got.shape == expected.shape and got.dtype == dtype
            assert (abs(got - expected) <= 3000 * given.precision * scale + 1e-30).all()

    choices = (
        RHOS,
        ["points", "offset"],
        ["smooth", "zeros", "omitted"],
        ["float32", "float64"],
        [None, 3],
    )
    drawn = st.tuples(generators, lengths(3, 2000), *map(st.sampled_from, choices))
    for_all(type(on)(on.backend, on.library, on.device, on.examples // 3 + 1), drawn, verify)


@each_solver
@pytest.mark.parametrize("cost", [grid_cost((8, 8)), xkern.Grid((8, 8))], ids=["array", "grid"])
def test_digits_as_in_pot(on, cost):
    ot, images, matrix = pytest.importorskip("ot"), digits(5), grid_cost((8, 8))
    t = solve(on, cost, images[0], images[1:], eps=0.02, tol=1e-10)
    found = map(on.numpy, (t.plan(), t.cost, t.value))
    for b, plan, total, value in zip(images[1:], *found, strict=True):
        support = np.ix_(images[0] > 0, b > 0)
        problem = images[0][images[0] > 0], b[b > 0], matrix[support], 0.02
        close(plan[support], ot.sinkhorn(*problem, stopThr=1e-12), atol=1e-9)
        assert np.count_nonzero(plan) == plan[support].size
        close(total, ot.sinkhorn2(*problem, stopThr=1e-12), rtol=1e-7)
        close(value, ot.solve(problem[2], *problem[:2], reg=0.02, tol=1e-12).value, rtol=1e-7)


@pytest.mark.parametrize("target", params(MAIN[:3]))
@pytest.mark.parametrize(
    ("seed", "shape", "rho", "shared"),
    [(461815, (5, 513, 1), (1.0, 1.0), False), (8423068, (64, 5, 8), (0.25, None), True)],
)
def test_a_constant_in_the_costs_leaves_the_floor_within_reach(on, seed, shape, rho, shared):
    rng = np.random.default_rng(seed)
    p = make_transports(rng, shape, 1e-3, "float32", "offset", ("tiny",) * 2, rho, shared)
    t = solve(on, p.cost, p.a, p.b, eps=p.eps, rho=rho, max_iter=600)
    p.verify_solved([on.numpy(x) for x in (t.f, t.g, t.value, t.error, t.converged)], 1e-3)


@each_backend
@pytest.mark.parametrize(("weight", "exponent"), [(2.0**-100, 96), (32, 85)])
def test_measures_are_finite_though_their_terms_are_near_overflow(on, weight, exponent):
    a, b, f = np.float32([[weight, 32], [32, 32], [-exponent / 4, 0]])
    start = {"init": (on.array(f), on.array(0 * f)), "n_iter": 0}
    t = solve(on, SWAP, a, b, eps=8, rho=(0.25, None), **start)
    value, error, _ = Transports(SWAP[None], a[None], b[None], 8, (0.25, None)).measure(
        f[None], 0 * f[None]
    )
    close([on.numpy(t.value), on.numpy(t.error)], [value[0], error[0]], 1e-4)


@each_solver
@pytest.mark.parametrize("rho", [0.1, 100, (0.5, 3), (np.inf, 0.5), (0.5, np.inf)])
def test_unbalanced_as_in_pot(on, rho):
    ot, (cost, a, b) = pytest.importorskip("ot"), problem(20, 25)
    t = solve(on, cost, a, 1.7 * b, eps=0.05, rho=rho, tol=1e-11)
    keywords = {"reg_type": "kl", "stopThr": 1e-14, "numItermax": 10**5}
    close(
        on.numpy(t.plan()),
        ot.unbalanced.sinkhorn_unbalanced(a, 1.7 * b, cost, 0.05, rho, **keywords),
        atol=1e-9,
    )
    assert t.n_iter < 500


@each_solver
@pytest.mark.parametrize("offset", [0, -3])
def test_it_tends_to_exact_transport(on, offset):
    rng = np.random.default_rng(0)
    x, y, a, b = rng.random(40), rng.random(50), histograms(rng, 40), histograms(rng, 50)
    square = problem(30, 30)[0]
    square /= square.max()
    cases = [
        (abs(x[:, None] - y), a, b, wasserstein_distance(x, y, a, b)),
        (square, None, None, square[linear_sum_assignment(square)].mean()),
    ]
    for cost, *weights, exact in cases:
        arrays = [None if x is None else np.float32(x) for x in (cost + offset, *weights)]
        gaps = [on.numpy(solve(on, *arrays, eps=eps).cost) - offset - exact for eps in (1e-2, 1e-4)]
        assert 0 < gaps[0] < 2e-2 and abs(gaps[1]) < 5e-4


@each_solver
@pytest.mark.parametrize("offset", [100, 1e4])
def test_a_constant_in_the_costs_only_adds_to_them(on, offset):
    cost, a, b = map(np.float32, problem(30, 40))
    cost = (cost + np.float32(offset)) - np.float32(offset)
    plain, raised = (solve(on, cost + x, a, b, eps=0.05) for x in (0, np.float32(offset)))
    rounding = 2.0**-23 * offset
    assert abs(on.numpy(raised.plan() - plain.plan())).sum() < 2e-3 + 2 * rounding / 0.05
    close(
        [float(raised.cost) - offset, float(raised.value) - offset],
        [float(plain.cost), float(plain.value)],
        atol=1e-4 + 4 * rounding,
    )


@each_solver
@pytest.mark.parametrize("eps", [0.05, 1e-3])
def test_two_gaussians(on, eps):
    """The closed form of Janati, Muzellec, Peyré and Cuturi."""
    x, means, (s, r) = np.linspace(0, 2, 300), (0.8, 1.15), (0.06**2, 0.1**2)
    a, b = (
        normalised(np.exp(-((x - m) ** 2) / (2 * v))) for m, v in zip(means, (s, r), strict=True)
    )
    t = solve(on, xkern.Grid(300, 2 / 299), a, b, eps=eps, tol=1e-9)
    covariance = np.sqrt(s * r + eps**2 / 16) - eps / 4
    cost = (means[0] - means[1]) ** 2 + s + r - 2 * covariance
    close(
        [float(t.cost), float(t.value)],
        [cost, cost - eps / 2 * np.log(1 - covariance**2 / (s * r))],
        rtol=1e-7,
    )


@each_backend
@pytest.mark.parametrize(
    ("shape", "spacing"), [((9,), None), ((4, 1, 5), None), ((3, 4, 5), (0.1, 0.5, 0.2))]
)
def test_a_grid_is_its_matrix(on, shape, spacing):
    rng, size = np.random.default_rng(0), np.prod(shape)
    a, b = histograms(rng, 2, 1, size), histograms(rng, 3, size)
    a[..., : size // 2] = 0
    v, found = on.array(rng.normal(size=(3, size, 2))), []
    for cost in (xkern.Grid(shape, spacing), grid_cost(shape, spacing)):
        t = solve(on, cost, a, b, eps=2e-3, rho=(2, None), n_iter=5)
        found.append([t.f, t.g, t.value, t.error, t.cost, t.plan(), t.apply(v), *t.marginals])
    for x, y in zip(*found, strict=True):
        close(on.numpy(x), on.numpy(y), rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("target", params([MAIN[1], MAIN[3]]))
@pytest.mark.parametrize("shape", [(512, 512), (128, 128, 128)])
def test_large_grids(on, shape):
    """Products of one histogram for each axis, whose potentials are sums."""
    rng = np.random.default_rng(0)
    a, b = (np.float32(histograms(rng, shape[0])) for _ in range(2))
    line = Transports(grid_cost(shape[:1])[None], a[None], b[None], 2.0**-7)
    whole = [np.prod(np.meshgrid(*[x] * len(shape), sparse=False), 0).ravel() for x in (a, b)]
    t = solve(on, xkern.Grid(shape), *whole, eps=line.eps, n_iter=1)
    expected = sum(np.meshgrid(*[line.steps(1, None, None)[1][0]] * len(shape), sparse=True))
    close(on.numpy(t.g), expected.ravel(), atol=1e-6)


@on_the_host
def test_forbidden_pairs(on):
    cost, a, b = problem(6, 6)
    cost[np.eye(6, dtype=bool)] = np.inf
    t = xkern.sinkhorn(cost, a, b, eps=0.01)
    assert not np.diag(t.plan()).any() and np.isfinite(t.cost)
    cost[2] = np.inf
    t = xkern.sinkhorn(cost, a, b, eps=0.05, rho=1)
    assert t.f[2] == np.inf and not t.plan()[2].any() and np.isfinite([t.value, t.cost]).all()
    for infeasible in (cost, np.where(np.eye(6), 0, np.inf)):
        with pytest.warns(xkern.ConvergenceWarning, match="feasible"):
            assert not xkern.sinkhorn(infeasible, a, b, eps=0.05, max_iter=300).converged


@on_the_host
def test_padding_changes_nothing(on):
    cost, a, b = problem()
    wide = np.pad(cost, (0, 2), constant_values=np.inf), np.pad(a, (0, 2)), np.pad(b, (0, 2))
    plain, padded = (xkern.sinkhorn(*arrays, eps=0.1) for arrays in ((cost, a, b), wide))
    close(padded.plan(), np.pad(plain.plan(), (0, 2)), atol=1e-14)
    close([padded.value, padded.cost], [plain.value, plain.cost])
    again = xkern.sinkhorn(*wide, eps=0.1, init=(padded.f, padded.g))
    close(again.value, plain.value)


@on_the_host
def test_one_side_may_be_empty_if_unbalanced(on):
    cost, a, b = problem()
    t = xkern.sinkhorn(cost, 0 * a, b, eps=0.1, rho=2)
    assert t.value == pytest.approx(2) and t.cost == 0 and not t.plan().any()


@each_solver
def test_a_fixed_count_resumes_from_init(on):
    arrays = problem(batch=(3,))
    whole, half = (solve(on, *arrays, eps=0.05, n_iter=k) for k in (6, 3))
    rest = solve(on, *arrays, eps=0.05, n_iter=3, init=(half.f, half.g))
    close(on.numpy(rest.f), on.numpy(whole.f), atol=1e-13)
    same = solve(on, *arrays, eps=0.05, n_iter=0, init=(half.f, half.g))
    close(on.numpy(same.error), on.numpy(half.error), atol=1e-13)


@on_the_host
def test_a_warm_start_saves_iterations(on):
    cost, a, b = problem(30, 30)
    cold = xkern.sinkhorn(cost, a, b, eps=2e-3)
    assert xkern.sinkhorn(cost, a, b, eps=2e-3, init=(cold.f, cold.g)).n_iter == 1
    assert xkern.sinkhorn(cost * 1.001, a, b, eps=2e-3, init=(cold.f, cold.g)).n_iter < cold.n_iter


@on_the_host
def test_batches_broadcast(on):
    rng = np.random.default_rng(0)
    costs, a, b = rng.random((2, 1, 1, 4, 5)), histograms(rng, 3, 1, 4), histograms(rng, 2, 5)
    t = xkern.sinkhorn(costs, a, b, eps=0.2, tol=1e-12)
    plans = t.plan()
    assert t.converged.shape == t.error.shape == (2, 3, 2) and isinstance(t.n_iter, int)
    for i, j, k in np.ndindex(2, 3, 2):
        alone = xkern.sinkhorn(costs[i, 0, 0], a[j, 0], b[k], eps=0.2, tol=1e-12)
        close(plans[i, j, k], alone.plan(), atol=1e-11)
    empty = xkern.sinkhorn(costs[0, 0, 0], a[:0, 0], b[0], eps=0.2)
    assert empty.plan().shape == (0, 4, 5) and empty.cost.shape == empty.converged.shape == (0,)


@on_the_host
def test_layouts_change_nothing(on):
    arrays = problem(20, 35, (2,))
    plain = xkern.sinkhorn(*arrays, eps=0.05).plan()
    variants = [[laid_out(x, layout) for x in arrays] for layout in LAYOUTS]
    for variant in [*variants, [x.astype(">f8") for x in arrays]]:
        close(xkern.sinkhorn(*variant, eps=0.05).plan(), plain, atol=1e-13)
    rows, uniform = np.broadcast_to(arrays[0][0], (20, 35)), np.broadcast_to(1 / 20, 20)
    close(xkern.sinkhorn(rows, uniform, eps=0.05).plan(), np.full((20, 35), 1 / 700))


def test_types():
    cost, a, b = problem()
    exact = xkern.sinkhorn(cost, a, b, eps=0.1).plan()
    for arrays, keywords, dtype, atol in [
        (map(np.float16, (cost, a, b)), {}, "float16", 1e-3),
        ((np.float32(cost), a.tolist(), b.tolist()), {"init": (0 * a, 0 * b)}, "float32", 1e-3),
        ((np.float32(cost), a, b), {}, "float64", 1e-7),
        (map(np.float32, (cost, a, b)), {"compute_dtype": "float64"}, "float32", 1e-7),
    ]:
        t = xkern.sinkhorn(*arrays, eps=np.float64(0.1), **keywords)
        assert {x.dtype.name for x in (t.f, t.value, t.error, t.cost, t.plan())} == {dtype}
        close(t.plan(), exact, atol=atol)
    counts = xkern.sinkhorn([[0, 1], [1, 0]], [2, 2], [1, 3], eps=0.01)
    close(counts.plan(), [[1, 1], [0, 2]], atol=1e-3)
    assert xkern.sinkhorn(xkern.Grid(3), eps=1).f.dtype == np.float64


@on_the_host
@pytest.mark.parametrize("n_iter", [None, 25])
def test_progress(on, n_iter, capsys):
    quiet, shown = (
        xkern.sinkhorn(*problem(), eps=0.05, tol=1e-9, n_iter=n_iter, progress=x)
        for x in (False, True)
    )
    close(shown.plan(), quiet.plan(), atol=1e-8)
    assert f"{shown.n_iter}/{n_iter or 10_000}" in capsys.readouterr().err


@pytest.mark.parametrize("cost", [grid_cost((3, 3)), xkern.Grid((3, 3))], ids=["array", "grid"])
def test_explain_names_who_does_the_work(cost):
    assert xkern.explain(xkern.sinkhorn, cost, eps=1).backend == "numba-cpu"
    assert xkern.explain(xkern.barycenter, cost, np.eye(9), eps=1).backend == "numba-cpu"
    assert xkern.explain(xkern.sinkhorn, cost, eps=1, backend="reference").backend == "reference"
