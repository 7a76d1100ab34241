"""Transport on a `Grid` cost in one launch, by one block to a problem and by a crew."""

import functools

import numpy as np
import pytest

import xkern
from support.cupy_ways import MACHINES, forced
from support.transport import grid_cost
from xkern.testing._transport_oracle import Transports
from xkern.testing._transport_problems import make_weights
from xkern_cupy_rawkernel import _lattice

pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")
close = np.testing.assert_allclose
ON_A_GPU = pytest.mark.parametrize("machine", MACHINES[1:])


@pytest.fixture(params=MACHINES)
def machine(request):
    return request.param


@pytest.fixture
def target(machine, monkeypatch):
    """Any problem with more points than a block has threads gets a crew."""
    monkeypatch.setattr(_lattice, "_WORTH_SHARING", 0)
    monkeypatch.setattr("xkern_cupy_rawkernel._attempt.is_allowed", lambda spec: False)
    with forced(machine, "unused", None) as target:
        yield target


def run(target, operation, fields, *arguments, **keywords):
    def call(*arguments, **keywords):
        bound = functools.partial(operation, *arguments)
        assert "one axis at a time" in str(xkern.explain(bound, **keywords))
        found = bound(**keywords)
        counts.append(found.n_iter)
        return tuple(getattr(found, name) for name in fields)

    counts = []
    return *target.call(call, *arguments, **keywords), counts[0]


def sinkhorn(target, grid, problems, init=None, **keywords):
    keywords |= {"eps": problems.eps, "rho": problems.rho}
    if init:
        with target.precision():
            keywords["init"] = tuple(map(target.array, init))
    fields = ("f", "g", "value", "error", "converged")
    return run(target, xkern.sinkhorn, fields, grid, problems.a, problems.b, **keywords)


def barycenter(target, *arguments, **keywords):
    fields = ("histogram", "error", "converged")
    return run(target, xkern.barycenter, fields, *arguments, **keywords)


def pairs(shape, eps, dtype="float32", rho=(None, None), spacing=None):
    rng, size = np.random.default_rng(0), np.prod(shape)
    a, b = (make_weights(rng, 2, size, kind).astype(dtype) for kind in ("zeros", "tiny"))
    a[0, : size // 2], a[0, -1] = 0, a[0, -1] + a[0, : size // 2].sum()
    return xkern.Grid(shape, spacing), Transports(
        grid_cost(shape, spacing)[None], a, b, eps, rho, dtype
    )


@pytest.mark.parametrize(
    "case",
    [
        ((1,), 2.0**-5),
        ((37,), 2.0**-5, "float32", (0.5, None)),
        ((5, 1, 7), 2.0**-9, "float32", (1.0, 1.0), (0.25, 9, 0.125)),
        ((26, 3, 2, 2), 2.0**-5),
        ((6, 5), 2.0**-13),
        ((9, 5), 2.0**-9, "float64"),
    ],
    ids=str,
)
def test_steps_and_solves(target, case):
    grid, problems = pairs(*case)
    problems.verify_steps(first := sinkhorn(target, grid, problems, n_iter=3), 3)
    problems.verify_steps(sinkhorn(target, grid, problems, first[:2], n_iter=2), 2, first[:2])
    tol = 1e-3 if problems.dtype == "float32" else 1e-4
    problems.verify_solved(sinkhorn(target, grid, problems), tol)


def test_several_tiles_to_a_block(target, monkeypatch):
    monkeypatch.setattr(_lattice, "_TILE", 64)
    grid, problems = pairs((19, 21), 2.0**-13)
    problems.verify_steps(sinkhorn(target, grid, problems, n_iter=2), 2)


def test_a_divergence(target):
    grid, problems = pairs((17, 16), 2.0**-4)
    arguments = grid, problems.a[1], problems.b[1]
    expected = xkern.sinkhorn_divergence(*arguments, eps=problems.eps, backend="reference")
    close(target.call(xkern.sinkhorn_divergence, *arguments, eps=problems.eps), expected, atol=1e-5)


@pytest.mark.parametrize("debias", [False, True])
@pytest.mark.parametrize(("shape", "eps"), [((11, 3), 1e-4), ((20, 15), 0.05)])
def test_projections_are_the_references(target, shape, eps, debias):
    given = make_weights(np.random.default_rng(0), 6, np.prod(shape), "zeros").reshape(3, 2, -1)
    arguments = xkern.Grid(shape), np.float32(given).swapaxes(0, 1), np.float32([0, 1, 3])
    keywords = {"eps": eps, "debias": debias, "n_iter": 4}
    histogram, error, *_ = barycenter(target, *arguments, **keywords)
    wanted = xkern.barycenter(*arguments, backend="reference", **keywords)
    bound = 2.0**-23 * (64 + 4 / eps)
    assert abs(histogram - wanted.histogram).sum(-1).max() < bound
    close(error, wanted.error, rtol=8 * bound, atol=8 * bound)


@pytest.mark.parametrize(
    ("shape", "eps", "debias"),
    [((12,), 1 / 144, True), ((5, 4), 1e-4, False), ((9, 11), 0.01, True)],
)
def test_a_solved_barycenter(target, shape, eps, debias):
    given = make_weights(np.random.default_rng(9), 3, np.prod(shape), "zeros")
    grid, keywords = xkern.Grid(shape), {"eps": eps, "debias": debias}
    histogram, _, converged, _ = barycenter(target, grid, np.float32(given), **keywords)
    wanted = xkern.barycenter(grid, given, backend="reference", **keywords)
    assert converged
    close(histogram, wanted.histogram, atol=5e-3)


@pytest.mark.parametrize("max_iter", [1, 15, 22])
def test_too_few_iterations_are_reported(target, max_iter):
    grid, problems = pairs((6, 5), 2.0**-13)
    with pytest.warns(xkern.ConvergenceWarning):
        *results, converged, count = sinkhorn(target, grid, problems, max_iter=max_iter)
    assert not converged.any() and count == max_iter
    problems.verify_measures(results)
    with pytest.warns(xkern.ConvergenceWarning):
        *_, converged, count = barycenter(target, grid, problems.a, eps=1e-4, max_iter=max_iter)
    assert not converged and count == max_iter


def test_an_invalid_problem_spoils_only_itself(target):
    grid, problems = pairs((17, 16), 2.0**-4)
    problems.a[0, 0] = -1
    given = np.stack([problems.a, problems.b], 1)
    f = sinkhorn(target, grid, problems, n_iter=1)[0]
    for found in (f, barycenter(target, grid, given, eps=0.1, n_iter=1)[0]):
        assert np.isnan(found[0]).all() and np.isfinite(found[1]).all()
    with pytest.raises(ValueError, match="a contains -1"):
        sinkhorn(target, grid, problems)
    with pytest.raises(ValueError, match="histograms contains -1"):
        barycenter(target, grid, given, eps=0.1)


@ON_A_GPU
@pytest.mark.parametrize(("shape", "batch"), [((130, 127), 1), ((64, 60), 5), ((28, 28), 300)])
def test_problems_that_fill_the_device(target, shape, batch):
    given = make_weights(np.random.default_rng(0), 2 * batch, np.prod(shape), "zeros")
    grid, (a, b) = xkern.Grid(shape), np.float32(given.reshape(2, batch, -1))
    problems = Transports(np.zeros((1, 1, 1)), a, b, 2.0**-8)
    results, again = (sinkhorn(target, grid, problems) for _ in range(2))
    assert results[4].all() and all(map(np.array_equal, results, again))
    wide = [np.float64(x) for x in (a, b, *results[:2])]
    start = {"init": tuple(wide[2:]), "n_iter": 0}
    measured = xkern.sinkhorn(grid, *wide[:2], eps=problems.eps, backend="reference", **start)
    close(results[3], measured.error, atol=5e-5)
    arguments, keywords = (grid, np.stack([a, b], 1)), {"eps": 0.01, "debias": True, "n_iter": 5}
    histogram, error, *_ = barycenter(target, *arguments, **keywords)
    wanted = xkern.barycenter(*arguments, backend="reference", **keywords)
    assert abs(histogram - wanted.histogram).sum(-1).max() < 1e-4
    close(error, wanted.error, atol=1e-3)
