"""`out=`, for each kind of array that can be written."""

import numpy as np
import pytest

import xkern
from support.targets import MAIN, OTHERS, params, require

RNG = np.random.default_rng(0)
A, C = RNG.normal(size=(40, 40)).astype(np.float32), RNG.normal(size=(33, 40)).astype(np.float32)
TERMS = np.exp(C[:, None].astype(float) - A)
EXPECTED = TERMS.sum(-1)
WRITABLE = pytest.mark.parametrize("target", params(t for t in MAIN + OTHERS if t.library != "jax"))


@WRITABLE
def test_out_is_overwritten_and_returned(target):
    require(target)
    a, c = target.array(A), target.array(C)
    for operation, expected in [
        (xkern.exp_matmul, EXPECTED),
        (xkern.log_exp_matmul, np.log(EXPECTED)),
        (xkern.exp_cost_sum, (TERMS * A).sum((1, 2))),
    ]:
        for order in "CF":
            out = target.array(np.full(expected.shape, np.nan, np.float32, order))
            assert operation(a, c, out=out, backend=target.backend) is out
            np.testing.assert_allclose(target.numpy(out), expected, rtol=2e-5)


@WRITABLE
def test_out_may_overlap_an_input(target):
    require(target)
    a, c = target.array(A.copy()), target.array(C.copy())
    xkern.exp_matmul(a, c, out=c, backend=target.backend)
    np.testing.assert_allclose(target.numpy(c), EXPECTED, rtol=2e-5)
    xkern.exp_matmul(a, target.array(C), out=a[3:36, :], backend=target.backend)
    np.testing.assert_allclose(target.numpy(a)[3:36], EXPECTED, rtol=2e-5)


def test_only_the_elements_of_a_strided_out_are_written():
    whole = np.zeros((66, 41), np.float32)
    xkern.exp_matmul(A, C, out=whole[::-2, 1:])
    np.testing.assert_allclose(whole[::-2, 1:], EXPECTED, rtol=2e-5)
    assert not whole[::2].any() and not whole[:, 0].any()


def test_a_byte_swapped_out():
    out = np.zeros(EXPECTED.shape, np.dtype(np.float32).newbyteorder())
    np.testing.assert_allclose(xkern.exp_matmul(A, C, out=out), EXPECTED, rtol=2e-5)


@pytest.mark.parametrize(
    ("out", "error", "message"),
    [
        (np.zeros((1, 33, 40), np.float32), ValueError, r"out has shape \(1, 33, 40\)"),
        (np.zeros((33, 40)), TypeError, "out has dtype float64; the result has dtype float32"),
        (np.broadcast_to(np.float32(0), (33, 40)), ValueError, "read-only"),
        (np.ndarray((33, 40), np.float32, bytearray(160), 0, (0, 4)), ValueError, "broadcast"),
        (np.ndarray((33, 40), np.float32, bytearray(320), 0, (4, 4)), ValueError, "share memory"),
        (np.zeros((33, 40)).tolist(), TypeError, "out is a list"),
    ],
    ids=["shape", "dtype", "read-only", "broadcast", "windows", "list"],
)
def test_a_wrong_out_is_refused(out, error, message):
    with pytest.raises(error, match=message):
        xkern.exp_matmul(A, C, out=out)
    assert not np.any(out)


@pytest.mark.parametrize(
    "fault",
    [
        {"d": np.zeros(39, np.float32)},
        {"u": np.zeros(40, complex)},
        {"threads": 0},
        {"backend": "absent"},
        {"backend": "reference", "max_memory": 0},
    ],
    ids=str,
)
def test_bad_input_leaves_out_untouched(fault):
    out = np.full(EXPECTED.shape, 7, np.float32)
    with pytest.raises((ValueError, TypeError, MemoryError, xkern.BackendError)):
        xkern.exp_matmul(A, C, out=out, **fault)
    assert (out == 7).all()


def test_out_is_refused_for_jax():
    jnp = pytest.importorskip("jax.numpy")
    with pytest.raises(TypeError, match="cannot be written"):
        xkern.exp_matmul(jnp.asarray(A), out=jnp.zeros(40))


def test_out_is_refused_while_gradients_are_recorded():
    torch = pytest.importorskip("torch")
    a, out = torch.zeros(2, 3, requires_grad=True), torch.zeros(2)
    with pytest.raises(ValueError, match="gradients are recorded"):
        xkern.exp_matmul(a, out=out)
    with torch.no_grad():
        xkern.exp_matmul(a, out=out)
        assert not torch.is_grad_enabled()
    assert out.tolist() == pytest.approx([3, 3]) and out.grad_fn is None
