"""What a user of NumPy sees: agreement with other libraries, arguments, errors and memory."""

import tracemalloc

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import lfilter

import xkern
from support.scans import SEMIRINGS, draw, rrnn_loop, scan_loop
from support.targets import MAIN, obstacle, params, require

TARGETS = params(MAIN)
HOST = ["numba-cpu", "reference"]


@pytest.mark.parametrize("target", TARGETS)
def test_a_constant_gate_is_a_recursive_filter(target):
    x, initial = draw("real", (3, 5000), (3,))
    found = require(target).call(xkern.linear_scan, 0.9, x, initial, axis=-1)
    expected, _ = lfilter([1], [1, -0.9], x, zi=0.9 * initial[:, None])
    assert_allclose(found, expected, atol=1e-13)


@pytest.mark.parametrize("target", TARGETS)
def test_a_gate_of_one_accumulates(target):
    x = 300 * draw("real", (5000, 2))[0]
    for semiring, ufunc in (("log", np.logaddexp), ("max-plus", np.maximum)):
        found = require(target).call(xkern.linear_scan, 0, x, axis=0, semiring=semiring)
        assert_allclose(found, ufunc.accumulate(x), rtol=1e-13)


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_every_backend_gives_the_loop(semiring):
    u, initial, epsilon = draw(semiring, (40, 3, 6), (3,), (3,))
    expected = rrnn_loop(np, u, initial, epsilon, semiring, reverse=True)
    for target in (t for t in MAIN if t.device == "cpu" and not obstacle(t)):
        keywords = {"axis": 0, "epsilon": epsilon, "semiring": semiring, "reverse": True}
        for found, exact in zip(
            target.call(xkern.rrnn, u, initial, **keywords), expected, strict=True
        ):
            assert_allclose(found, exact, rtol=1e-12, atol=1e-13)


@pytest.mark.parametrize("target", params([t for t in MAIN if t.device == "cpu"]))
@pytest.mark.parametrize("semiring", ["real", "max-times"])
def test_a_large_state_outlives_gates_whose_product_underflows(target, semiring):
    gate = np.ones(70_000 if target.backend == "numba-cpu" else 2000)
    gate[100:104] = 1e-160, 1e-160, 1e160, 1e160
    found = require(target).call(xkern.linear_scan, gate, 0.0, 1e15, semiring=semiring)
    assert_allclose(found, np.cumprod([1e15, *gate])[1:], rtol=1e-14)


def test_many_channels_give_the_bits_of_the_loop():
    gate, x, initial = (a.astype(np.float32) for a in draw("real", (300, 70), (300, 70), (70,)))
    assert_array_equal(xkern.linear_scan(gate, x, initial, axis=0), scan_loop(np, gate, x, initial))


@pytest.mark.parametrize("semiring", SEMIRINGS)
def test_padding_leaves_the_state_alone(semiring):
    (u,) = draw(semiring, (9, 2, 4))
    one, zero = (1, 0) if semiring in ("real", "max-times") else (0, -np.inf)
    padded = np.concatenate([u, np.broadcast_to([zero, zero, one, one], (5, 2, 4))])
    _, last = xkern.rrnn(u, axis=0, epsilon=0.5, semiring=semiring)
    assert_array_equal(xkern.rrnn(padded, axis=0, epsilon=0.5, semiring=semiring)[1], last)


@pytest.mark.parametrize("backend", HOST)
def test_a_batch_that_merges_into_no_three_axes(backend):
    gate, x, initial = draw("real", (6, 2, 1, 4, 1, 2), (6, 2, 3, 4, 2, 2), (3, 1, 1, 1))
    found = xkern.linear_scan(gate, x, initial, axis=0, backend=backend)
    assert_allclose(found, scan_loop(np, gate, x, initial), atol=1e-14)
    u, initial, epsilon = draw("real", (6, 2, 3, 2, 3, 4), (3, 1, 3, 2), (2, 1, 1, 3))
    found = xkern.rrnn(u, initial, axis=0, epsilon=epsilon, backend=backend)
    for ours, exact in zip(found, rrnn_loop(np, u, initial, epsilon), strict=True):
        assert_allclose(ours, exact, atol=1e-14)


@pytest.mark.parametrize("backend", HOST)
def test_broadcast_and_foreign_layouts(backend):
    x = np.broadcast_to(np.float32(1), (3, 40))
    expected = np.tile(np.arange(1, 41, dtype=np.float32), (3, 1))
    assert_array_equal(xkern.linear_scan(x, x, axis=1, backend=backend), expected, strict=True)
    assert_array_equal(xkern.linear_scan(1, x.astype(">f4"), axis=1, backend=backend), expected)
    u = np.broadcast_to(np.float32(1), (3, 40, 2))
    assert_array_equal(xkern.rrnn(u, axis=1, backend=backend)[0][..., 0], expected)


def test_result_types():
    half = np.ones(3, np.float16)
    assert xkern.linear_scan(0.5, half, 1.0).dtype == np.float16
    assert xkern.linear_scan(half, half, np.zeros((), np.float32)).dtype == np.float32
    assert_array_equal(xkern.linear_scan([1, 2, 3], [1, 1, 1]), np.float64([1, 3, 10]), strict=True)
    ones = np.ones(5, np.float32)
    wide = xkern.linear_scan(1, ones, 2**24, compute_dtype="float64")
    assert_array_equal(wide, np.float32(2**24 + np.arange(1, 6)), strict=True)


def test_repeated_calls_take_their_own_numbers():
    x, u = np.float32([1, 1]), np.float32([[0, 1, 0, 0]])
    for n in (2, 0.5, 2.0, -0.25):
        expected = np.float32([n * n + 1, n**3 + n + 1])
        assert_array_equal(xkern.linear_scan(n, x, n), expected, strict=True)
        assert_array_equal(xkern.rrnn(u, n, axis=0, epsilon=n)[1], np.float32([0, 2 * n]))
    # A number is not rounded to the type of x where the work is done in a wider one.
    assert xkern.linear_scan(1 + 2.0**-30, -x, 1, compute_dtype="float64")[0] == 2.0**-30
    assert xkern.linear_scan(1 + 2.0**-30, -x, np.ones(()))[0] == 2.0**-30


def test_out_may_be_strided_or_an_input():
    gate, x = draw("real", (50, 20), (50, 20))
    expected = xkern.linear_scan(gate, x, axis=0)
    out = np.empty((20, 100))[:, ::-2].T
    assert xkern.linear_scan(gate, x, axis=0, out=out) is out
    assert_array_equal(out, expected)
    assert_array_equal(xkern.linear_scan(gate, x, axis=0, out=x), expected)


ONES = np.ones((5, 3, 4))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: xkern.linear_scan(ONES, ONES), ValueError, r"axis is missing.*\(5, 3, 4\)"),
        (lambda: xkern.linear_scan(ONES, ONES, axis=3), ValueError, "axis is 3.*-3 to 2"),
        (lambda: xkern.linear_scan(ONES, ONES, axis=1.0), TypeError, "axis is 1.0"),
        (lambda: xkern.linear_scan(ONES, ONES, axis=True), TypeError, "axis is True"),
        (lambda: xkern.linear_scan(1, 2), ValueError, "single numbers"),
        (lambda: xkern.linear_scan(None, ONES, axis=0), TypeError, "gate is None"),
        (lambda: xkern.linear_scan(ONES[:2], ONES, axis=0), ValueError, "do not broadcast"),
        (lambda: xkern.linear_scan(1j, ONES, axis=0), TypeError, "gate has dtype complex"),
        (lambda: xkern.linear_scan(1, ONES, axis=0, reverse="no"), TypeError, "reverse is 'no'"),
        (lambda: xkern.linear_scan(1, [1], semiring="min"), ValueError, "'min'.*'max-plus'"),
        (lambda: xkern.linear_scan(1, ONES, ONES, axis=0), ValueError, r"initial.*to \(3, 4\)"),
        (lambda: xkern.linear_scan(1, ONES[:, :1], ONES[0], axis=0), ValueError, "initial has"),
        (lambda: xkern.rrnn(ONES), TypeError, "axis"),
        (lambda: xkern.rrnn(ONES, axis=None), ValueError, "axis is None"),
        (lambda: xkern.rrnn(ONES, axis=-1), ValueError, "the last axis of u"),
        (lambda: xkern.rrnn(ONES[..., :3], axis=0), ValueError, "3 entries.*even"),
        (lambda: xkern.rrnn(ONES[0, 0], axis=0), ValueError, "expected a time axis"),
        (lambda: xkern.rrnn(ONES, ONES[0], axis=0), ValueError, r"initial.*to \(3, 2\)"),
        (lambda: xkern.rrnn(ONES, axis=0, epsilon=[1, 2]), ValueError, r"epsilon.*to \(3,\)"),
        (lambda: xkern.rrnn(ONES, axis=0, semiring=max), TypeError, "semiring is"),
    ],
)
def test_errors(call, error, message):
    with pytest.raises(error, match=message):
        call()


def host_peak(call):
    """Bytes that NumPy held at most during a warm `call`, its results aside."""
    call()
    tracemalloc.start()
    try:
        results = call()
        return tracemalloc.get_traced_memory()[1] - sum(x.nbytes for x in results)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("axis", [0, 1, 2])
def test_no_axis_is_copied(axis):
    u = np.ones((128, 128, 128, 2), np.float32).transpose(1, 2, 0, 3)
    assert host_peak(lambda: xkern.rrnn(u, axis=axis, threads=2)) < u.nbytes / 50
    peak = host_peak(lambda: [xkern.linear_scan(u[:1, :1, :, 0], u[..., 1], axis=axis, threads=2)])
    assert peak < u.nbytes / 50


@pytest.mark.parametrize("backend", HOST)
def test_the_least_budget_that_is_named_works(backend):
    (u,) = draw("real", (300, 40, 4))
    with pytest.raises(MemoryError, match=r"least that works is \d+") as error:
        xkern.rrnn(u, axis=0, backend=backend, max_memory=10)
    least = int(str(error.value).split()[-2])

    def bounded():
        return xkern.rrnn(u, axis=0, backend=backend, max_memory=least)

    assert_array_equal(bounded()[0], xkern.rrnn(u, axis=0, backend=backend)[0])
    assert host_peak(bounded) < least + (32 << 10)


def test_few_long_sequences_are_cut_along_time():
    x = np.ones((2, 10**5))
    assert "segments" in str(xkern.explain(xkern.linear_scan, x, x, axis=1))
    assert "segments" not in str(xkern.explain(xkern.linear_scan, x, x, axis=0))
