"""`defvjp` under JAX's transformations."""

import numpy as np
import pytest

from support.ufuncs import CASES, pairs
from xkern.testing._check_ufuncs import add

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.mark.parametrize("case", CASES)
def test_the_compiled_gradient_of_a_mapped_call(case):
    rng = np.random.default_rng(0)
    xs, y = (jnp.asarray(rng.random(shape, np.float32)) for shape in [(2, 3, 4), 4])

    def gradients(f):
        return jax.jit(jax.grad(lambda *a: (jax.vmap(f, (0, None))(*a) ** 2).sum(), (0, 1)))(xs, y)

    for got, expected in zip(*map(gradients, pairs(jnp)[case]), strict=True):
        np.testing.assert_allclose(got, expected, rtol=1e-4)


def test_differentiating_without_a_rule_raises():
    with pytest.raises(NotImplementedError, match=r"add\.defvjp"):
        jax.grad(lambda x: add(x, 1.0))(1.0)


def test_results_narrow_to_what_jax_holds():
    total = add.reduce(jnp.arange(5))
    assert (total.dtype, int(total)) == (jnp.int32, 10)
