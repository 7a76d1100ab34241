"""The transport solvers under JAX's transformations."""

import functools

import numpy as np
import pytest

import xkern
from support.gradients import assert_close
from support.targets import OTHERS, params
from support.transport import TIGHT, difference, grid_cost, normalised, outcomes, problem

jax = pytest.importorskip("jax")
pytestmark = pytest.mark.filterwarnings("error::xkern.ConvergenceWarning")
TARGETS = [t for t in OTHERS if t.library == "jax"]
compiled_backends = pytest.mark.parametrize(
    "target", params([t for t in TARGETS if t.backend != "reference"])
)


def check_slope(target, loss, arrays):
    """The compiled gradient in every argument, against differences in NumPy."""
    directions = [np.random.default_rng(1).random(x.shape) for x in arrays]
    gradient = jax.jit(jax.value_and_grad(loss, range(len(arrays))))
    value, gradients = gradient(*map(target.array, arrays))
    with xkern.options(backend=None):
        assert_close(value, loss(*arrays))
        for at, found in enumerate(gradients):
            along = [x * (k == at) for k, x in enumerate(directions)]
            slope = difference(loss, arrays, along, one_sided=True)
            assert_close((found * directions[at]).sum(), slope, 1e-5)


@compiled_backends
def test_gradients_under_jit(on):
    def loss(cost, a, b, eps):
        value, f, _, total, plan, *_ = outcomes(cost, a, b, eps)
        return (value + total + f[:, 0]).sum() + (plan**2).sum()

    cost, a, b = problem(4, 5, (2,))
    a[0, 1] = b[1, 2] = 0
    check_slope(on, loss, [cost, a, b, np.array(0.3)])


@compiled_backends
def test_gradients_on_a_grid(on):
    def loss(given, b, rho):
        grid = xkern.Grid((2, 3))
        middle = xkern.barycenter(grid, normalised(given), eps=0.2, debias=True, **TIGHT).histogram
        return xkern.sinkhorn_divergence(grid, middle, b, eps=0.2, rho=rho, n_iter=150)

    _, given, b = problem(6, 6, (2,))
    check_slope(on, loss, [given + 0.2, b[0], np.array(0.7)])


@compiled_backends
def test_vmap_is_a_batch(on):
    cost, a, b = map(on.array, problem(batch=(3,)))

    def value(cost, a, b):
        return xkern.sinkhorn(cost, a, b, eps=0.2, **TIGHT).value

    mapped = jax.vmap(value, (None, 0, 0))
    assert_close(mapped(cost, a, b), value(cost, a, b))
    summed = [jax.grad(lambda *x, f=f: f(*x).sum())(cost, a, b) for f in (mapped, value)]
    assert_close(*summed)
    assert_close(jax.vmap(jax.grad(value), (None, 0, 0))(cost, a, b).sum(0), summed[0])


@compiled_backends
def test_results_leave_jit_and_nothing_raises_inside(on):
    _, a, b = problem(6, 6, (2,))
    a[1, 0] *= -1
    t = jax.jit(functools.partial(xkern.sinkhorn, xkern.Grid(6), eps=0.05))(*map(on.array, (a, b)))
    assert t.converged.tolist() == [True, False] and np.isnan(t.value[1]) and t.n_iter > 0
    expected = xkern.sinkhorn(grid_cost((6,)), a[0], b[0], eps=0.05, backend="reference").plan()
    assert_close(jax.jit(lambda t: t.plan())(t)[0], expected, 1e-4)
    with pytest.raises(ValueError, match="a contains -"):
        xkern.sinkhorn(*map(on.array, (grid_cost((6,)), a, b)), eps=0.05)


@compiled_backends
def test_the_program_does_not_grow_with_the_iterations(on):
    a = on.array(problem(6, 6)[1])

    def size(n_iter):
        def value(a):
            return xkern.sinkhorn(xkern.Grid(6), a, eps=0.1, n_iter=n_iter).value

        return jax.jit(jax.grad(value)).lower(a).as_text().count("\n")

    assert size(5) == size(500)


@pytest.mark.parametrize(
    "solve",
    [
        lambda cost, h, eps: xkern.barycenter(cost, h, eps=eps, n_iter=2).histogram,
        lambda cost, h, eps: xkern.sinkhorn(cost, h, eps=eps, rho=eps, n_iter=2).value,
        lambda cost, h, eps: xkern.sinkhorn_divergence(cost, h, h[0], eps=eps, n_iter=2),
    ],
)
def test_jit_may_close_over_every_array(solve):
    arrays = [jax.numpy.asarray(x) for x in (grid_cost((6,)), problem(6, 6, (2,))[1], 0.1)]
    assert_close(jax.jit(lambda: solve(*arrays))(), solve(*arrays), 1e-5)


def test_float32_without_x64():
    cost, a, b = problem(20, 30)
    gradient = jax.grad(lambda x: xkern.sinkhorn(x, a.tolist(), b.tolist(), eps=0.01).value)
    found = gradient(jax.numpy.asarray(cost))
    assert found.dtype == np.float32
    assert_close(found, xkern.sinkhorn(cost, a, b, eps=0.01).plan(), 1e-3)
