"""Each way to run Sinkhorn, forced on inputs for which the planners might choose another."""

import dataclasses

import numpy as np
import pytest

import xkern
from support.cupy_ways import MACHINES, forced
from xkern import testing
from xkern.plugin import Decline
from xkern.testing._transport_problems import make_transports, run_primitive
from xkern_cupy_rawkernel import _sinkhorn_blocks as blocks
from xkern_cupy_rawkernel import _sinkhorn_grid as grid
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
