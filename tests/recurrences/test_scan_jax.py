"""The recurrences under JAX's transformations."""

import functools

import pytest

pytest.importorskip("jax")

import jax
import jax.numpy as jnp

import xkern
from support.gradients import assert_close, targets_of
from support.scans import SEMIRINGS, draw, rrnn_loop, scan_loop

TARGETS = targets_of("jax")


def loss(rrnn, scan, gate, u, initial, epsilon):
    states, last = rrnn(u, initial, epsilon)
    return jnp.sin(scan(gate, states, last)).sum()


def losses(semiring):
    keywords = {"semiring": semiring, "reverse": semiring in ("log", "max-times")}

    def rrnn(u, initial, epsilon):
        return xkern.rrnn(u, initial, axis=0, epsilon=epsilon, **keywords)

    plain = (functools.partial(loop, jnp, **keywords) for loop in (rrnn_loop, scan_loop))
    scan = functools.partial(xkern.linear_scan, axis=0, **keywords)
    return functools.partial(loss, rrnn, scan), functools.partial(loss, *plain)


def assert_same(transform, semiring, arrays):
    ours, plain = (jax.tree.leaves(jax.jit(transform(f))(*arrays)) for f in losses(semiring))
    for found, expected in zip(ours, plain, strict=True):
        assert_close(found, expected)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_gradients(on, semiring):
    arrays = map(on.array, draw(semiring, (2,), (4, 3, 4), (2,), ()))
    assert_same(lambda f: jax.value_and_grad(f, range(4)), semiring, list(arrays))


@pytest.mark.parametrize("target", targets_of("jax", without=["reference"]))
def test_vmap_and_second_derivatives(on):
    arrays = list(map(on.array, draw("log", (3, 1), (3, 2, 4), (2,), (2,))))
    assert_same(lambda f: jax.vmap(jax.grad(f, (0, 3)), (None, 1, None, 0)), "log", arrays)
    assert_same(lambda f: jax.hessian(f, 3), "log", [arrays[0][..., None], *arrays[1:]])


@pytest.mark.parametrize("target", TARGETS)
def test_a_long_sequence_is_not_unrolled(on):
    scan = jax.jit(lambda x: xkern.linear_scan(1, x))
    x = on.array(draw("real", (100_000,))[0])
    assert len(scan.lower(x).as_text()) < 20_000
    assert_close(scan(x), jnp.cumsum(x))
