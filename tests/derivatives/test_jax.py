"""JAX arrays under `jit`, `grad`, `vmap` and their compositions."""

import functools
import itertools
import math
import os
import subprocess
import sys

import numpy as np
import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp
from jax import grad, jit, vmap
from jax.test_util import check_grads

import xkern
from support.gradients import (
    OPERATIONS,
    assert_close,
    formula,
    inputs,
    masked_inputs,
    problems,
    targets_of,
)
from xkern.testing._drawing import for_all

every_target = pytest.mark.parametrize("target", targets_of("jax"))
# XLA takes long to compile the reference, which adds nothing to a test of the transformations.
with_kernels = pytest.mark.parametrize("target", targets_of("jax", without=["reference"]))
every_operation = pytest.mark.parametrize("name", OPERATIONS)


def plain(name):
    return functools.partial(formula, jnp, name)


def loss(function):
    return lambda *args: jnp.sin(function(*args)).sum()


def gradient(function):
    return lambda *args: grad(lambda x: loss(function)(*x))(args)


def over_vectors(function):
    return lambda a, *vectors: vmap(functools.partial(function, a))(*vectors)


def scanned(function):
    return lambda a, *vectors: jax.lax.map(lambda x: function(a, *x), vectors)


def assert_trees_close(actual, expected, tolerance=1e-10):
    jax.tree.map(functools.partial(assert_close, tolerance=tolerance), actual, expected)


TRANSFORMS = {
    "grad": gradient,
    "grad of jit": lambda f: gradient(jit(f)),
    "jit of vmap of grad": lambda f: jit(over_vectors(gradient(f))),
    "jit of grad of vmap": lambda f: jit(gradient(over_vectors(f))),
    "jacrev": lambda f: jit(jax.jacrev(f, (0, 1))),
    "jacfwd": lambda f: jit(jax.jacfwd(f, (0, 2))),
    "hessian": lambda f: jit(jax.hessian(loss(f), 1)),
    "grad of scan of checkpoint": lambda f: jit(gradient(scanned(jax.checkpoint(f)))),
}


@with_kernels
@pytest.mark.parametrize(("transform", "name"), list(zip(TRANSFORMS, itertools.cycle(OPERATIONS))))
def test_a_transformation_gives_what_it_gives_of_the_formula(on, name, transform):
    arrays = [on.array(x / 2) for x in inputs(name)]
    apply = TRANSFORMS[transform]
    actual = apply(getattr(xkern, name))(*arrays)
    assert_trees_close(actual, jit(apply(plain(name)))(*arrays))
    assert all(x.devices() == arrays[0].devices() for x in jax.tree.leaves(actual))


@every_target
@every_operation
def test_check_grads(on, name):
    arrays = [on.array(x / 2) for x in inputs(name)]
    order = 1 if on.backend == "reference" else 2
    with jax.default_device(arrays[0].device):
        check_grads(jit(getattr(xkern, name)), arrays, order, ["rev"], eps=1e-6)


@with_kernels
def test_gradients_match_those_of_the_formula(on):
    def check(problem):
        name, arrays = problem
        arrays = list(map(on.array, arrays))

        def both(function):
            return jit(jax.value_and_grad(lambda x: (function(*x) ** 2).sum()))(arrays)

        assert_trees_close(both(getattr(xkern, name)), both(plain(name)), 1e-9)

    for_all(on, problems(), check)


@with_kernels
@every_operation
def test_masked_terms_have_finite_gradients(on, name):
    arrays = list(map(on.array, masked_inputs(name)[0]))
    found = jit(grad(lambda x: getattr(xkern, name)(*x).sum()))(arrays)
    assert all(np.isfinite(x).all() for x in map(np.asarray, found))
    assert found[0][0, 1] == 0
    assert found[0][0, 0] != 0


@with_kernels
@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float32"])
def test_types_are_kept_without_x64(on, dtype):
    arrays = [on.array(x.astype(jnp.dtype(dtype))) for x in inputs()]
    exact = [np.asarray(x, np.float64) for x in arrays]
    expected = jit(grad(lambda x: plain("exp_matmul")(*x).sum()))(exact)
    with jax.enable_x64(False):
        actual = jit(grad(lambda x: xkern.exp_matmul(*x).sum()))(arrays)
        assert xkern.exp_matmul(*arrays, compute_dtype="float64").dtype == dtype
    assert [x.dtype for x in actual] == [dtype] * 4
    assert_trees_close(actual, expected, 16 * float(jnp.finfo(dtype).eps))


@with_kernels
def test_kernels_run_on_the_buffers_of_xla(on):
    arrays = list(map(on.array, inputs()))
    function = jit(gradient(xkern.exp_matmul))
    text = function.lower(*arrays).as_text()
    assert text.count("xla_buffer_python") == 4
    assert "exponential" not in text
    with jax.transfer_guard("disallow_explicit"):
        jax.block_until_ready(function(*arrays))


@with_kernels
@every_operation
@pytest.mark.parametrize("mapped", [False, True], ids=["batched", "vmap"])
def test_backward_holds_no_array_of_all_terms(on, name, mapped):
    batch, n, m = 256, 512, 512
    operation = over_vectors(getattr(xkern, name)) if mapped else getattr(xkern, name)
    arrays = list(map(on.array, inputs(name, (batch,), n, m, dtype="float32")))
    memory = jit(gradient(operation)).lower(*arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < batch * n * m * 4 / 8


def test_numbers_and_integers_join_traced_arrays():
    found = jit(grad(lambda c: xkern.exp_matmul(jnp.array([[0, 1]]), c, 1.0, [2, 3]).sum()))
    assert_close(found(jnp.array([0.0, 1.0])), [2 * math.e, 3 * math.e], 1e-5)


def test_a_traced_python_number_does_not_widen_the_result():
    a = jnp.zeros((1, 2), "bfloat16")
    for u in (None, [1, 1]):
        product = functools.partial(xkern.exp_matmul, u=u)
        assert jax.eval_shape(product, a, 1.0).dtype == "bfloat16"
        assert jax.eval_shape(product, a, jnp.float32(1)).dtype == "float32"
    found = grad(lambda c: xkern.exp_matmul(a, c)[0])(1.0)
    assert found.dtype == "float32"
    assert_close(found, 2 * math.e, 1e-6)


def test_the_two_gradients_of_a_cost_cancel_before_they_are_rounded():
    exact = 1 + np.array([[1.0, 2.0, 3.0]]) / 128
    found = jit(grad(xkern.exp_cost_sum))(jnp.asarray(exact, "bfloat16"))
    assert_close(np.asarray(found, float) / (np.exp(-exact) * (1 - exact)), [[1, 1, 1]], 0.01)


def test_a_compiled_function_keeps_the_options_that_it_was_traced_with():
    a = jnp.zeros((2, 3))
    function = jit(lambda a: xkern.exp_matmul(a).sum())
    function(a)
    with xkern.options(backend="absent"):
        assert_close(grad(function)(a), -np.ones((2, 3)), 1e-6)


def test_what_jax_cannot_take_is_refused():
    a = jnp.zeros((2, 3))
    with pytest.raises(TypeError, match="JAX arrays cannot be written"):
        xkern.exp_matmul(a, out=jnp.zeros(2))
    with pytest.raises(ValueError, match="JAX chooses its own streams"):
        xkern.exp_matmul(a, stream=0)
    with pytest.raises(TypeError, match="one library"):
        xkern.exp_matmul(a, np.zeros(3))
    with pytest.raises(xkern.BackendError, match="absent"):
        jit(functools.partial(xkern.exp_matmul, backend="absent"))(a)


def test_a_transformation_may_be_given_numpy_arrays_and_numbers():
    a = inputs(dtype="float32")[0]
    actual = grad(loss(xkern.exp_matmul), (0, 1))(a, 0.5)
    assert_trees_close(actual, grad(loss(plain("exp_matmul")), (0, 1))(a, jnp.array(0.5)), 1e-5)
    assert_close(vmap(xkern.exp_matmul)(a[None]), np.exp(-a[None]).sum(-1), 1e-5)


def test_gradients_over_two_devices():
    """In a process of its own, as JAX fixes the number of devices when it starts."""
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_PLATFORMS": "cpu"}
    settings["PYTHONPATH"] = os.pathsep.join(sys.path)
    subprocess.run([sys.executable, __file__], env=os.environ | settings, check=True)


def check_two_devices():
    arrays = inputs(batch=(4,), dtype="float32")
    expected = jit(gradient(plain("exp_matmul")))(*arrays)
    specs = (jax.P(), *[jax.P("batch")] * 3)
    for kind in (jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit):
        with jax.set_mesh(jax.make_mesh((2,), ("batch",), (kind,))):
            sharded = list(map(jax.device_put, arrays, specs))
            per_device = jax.shard_map(xkern.exp_matmul, in_specs=specs, out_specs=specs[1])
            for function in (xkern.exp_matmul, per_device):
                assert_trees_close(jit(gradient(function))(*sharded), expected, 1e-4)


if __name__ == "__main__":
    check_two_devices()
