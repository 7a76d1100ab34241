"""Kernel products under JAX's transformations."""

import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
import numpy as np

import xkern
from support.gradients import assert_close, targets_of
from support.kernels import CASES, crossed, normal
from support.targets import require
from xkern.kernels import Gaussian, Linear

FAST = targets_of("jax", without=["reference"])


@pytest.mark.parametrize(
    ("target", "name"),
    crossed(FAST, ["Gaussian", "Matern 1.5", "Polynomial", "Radial"], ["Gaussian"]),
)
def test_every_gradient_under_jit_and_vmap(target, name):
    case = CASES[name]

    def ours(x, y, v, w, *parameters):
        k = case.make(*parameters)
        return xkern.kernel_normal_matmul(k, x, y, v, w), xkern.kernel_matrix(k, x)

    def theirs(x, y, v, w, *parameters):
        matrix = case.matrix(jnp, x, y, *parameters)
        return matrix.T @ (matrix @ v + w), case.matrix(jnp, x, x, *parameters)

    def gradients(function):
        def loss(arrays):
            axes = (None, None, 0, None, *[None] * len(case.parameters))
            return sum(jnp.sin(z / 100).sum() for z in jax.vmap(function, axes)(*arrays))

        return jax.jit(jax.grad(loss))(arrays)

    with require(target).precision():
        values = [*normal((6, 3), (7, 3), (2, 7), (6,)), *map(np.asarray, case.parameters)]
        arrays = list(map(target.array, values))
        with jax.default_device(arrays[0].device):
            for got, expected in zip(gradients(ours), gradients(theirs), strict=True):
                assert_close(got, expected)


def test_sigma_is_checked_where_it_can_be_read_and_gives_nan_elsewhere():
    x, fixed = jnp.ones((2, 3)), jnp.ones(3)
    with pytest.raises(ValueError, match="sigma is -1"):
        Gaussian(jax.device_put(-1.0, jax.devices("cpu")[0]))
    assert jnp.isnan(jax.jit(lambda sigma: xkern.kernel_matrix(Gaussian(sigma), x))(-1.0)).all()
    assert (jax.jit(lambda x: xkern.kernel_matrix(Gaussian(fixed), x))(x) == 1).all()


def test_a_traced_sigma_that_is_not_positive_has_a_nan_gradient():
    x = jnp.array([[0.0], [1.0]])
    slope = jax.jit(jax.grad(lambda sigma: xkern.kernel_matrix(Gaussian(sigma), x)[0, 1]))
    np.testing.assert_allclose(slope(1.0), np.exp(-0.5), rtol=1e-5)
    assert np.isnan(slope(-1.0)) and np.isnan(slope(0.0))


@pytest.mark.parametrize("target", FAST)
def test_a_linear_matrix_in_its_points_and_then_in_gamma(target):
    def twice(matrix):
        def loss(gamma, x, y):
            of_x, of_y = jax.grad(lambda *z: jnp.sin(matrix(gamma, *z)).sum(), (0, 1))(x, y)
            return (of_x**2).sum() + of_y.sum()

        return jax.jit(jax.value_and_grad(loss))(*arrays)

    with require(target).precision(), xkern.options(backend=target.backend):
        arrays = [target.array(z) for z in (np.asarray(0.7), *normal((2, 4, 3), (5, 3)))]
        got = twice(lambda gamma, x, y: xkern.kernel_matrix(Linear(gamma, 1), x, y))
        for found, wanted in zip(got, twice(lambda gamma, x, y: gamma * x @ y.T + 1), strict=True):
            assert_close(found, wanted)
