"""The CPU's forward scans of one or two long sequences. Each set of strides costs a compilation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import xkern
from support.scans import draw

# Whole vectors of segments, single segments, and steps that are left over.
STEPS = 544 * 123 + 77
GUARD = 777


def scan(gate, x, initial=None, **keywords):
    """In segments along axis 0, with the same bits from one thread and from several."""
    keywords |= {"axis": 0, "backend": "numba-cpu"}
    assert "segments of" in str(xkern.explain(xkern.linear_scan, gate, x, initial, **keywords))
    states = xkern.linear_scan(gate, x, initial, threads=1, **keywords).copy()
    assert_array_equal(xkern.linear_scan(gate, x, initial, threads=3, **keywords), states)
    return states


def loop(gate, x, initial=None, **keywords):
    """Three sequences side by side are not cut."""
    tripled = np.broadcast_to(x[..., None], (*x.shape, 3))
    start = None if initial is None else initial[..., None]
    return xkern.linear_scan(gate[..., None], tripled, start, axis=0, **keywords)[..., 0]


@pytest.mark.parametrize("steps", [STEPS, 544 * 128, 300_001])
def test_a_long_memory(steps):
    gate, x = draw("real", (2, steps), (2, steps))
    gate, x, initial = 1 - abs(gate.T) / 1e4, x.T, np.array([1e3, -1e4])
    for start in None, initial:
        found = scan(gate, x, start, out=np.empty_like(x))
        assert_allclose(found, loop(gate, x, start), rtol=0, atol=1e-9)


@pytest.mark.parametrize("reverse", [False, True])
def test_exact_arithmetic_with_shared_and_scattered_arrays(reverse):
    """Sums of small integers are exact however they are grouped."""
    x = np.random.default_rng(0).integers(-9, 10, (2, STEPS)).astype(np.float32).T
    gate, initial = np.float32([[1, -1]]), np.float32([5, 7])
    guarded = np.full((STEPS + 2, 3), GUARD, np.float32)
    found = scan(gate, x, initial, reverse=reverse, out=guarded[1:-1, :2])
    assert_array_equal(found, loop(gate, x, initial, reverse=reverse))
    assert (guarded[[0, -1]] == GUARD).all()
    assert (guarded[:, 2] == GUARD).all()


def test_max_plus_with_padding_and_nan():
    gate, x = np.random.default_rng(0).integers(-9, 9, (2, STEPS, 2)).astype(np.float32)
    gate[1000, 0], x[:2000], x[40_000, 1] = -np.inf, -np.inf, np.nan
    keywords = {"semiring": "max-plus"}
    assert_array_equal(scan(gate, x, **keywords), loop(gate, x, **keywords))


@pytest.mark.parametrize("at", [600, 544 * 121 + 3, STEPS - 9], ids=["vector", "single", "tail"])
@pytest.mark.parametrize(
    ("gates", "inputs", "initial"),
    [
        ([1e-200, 1e-200, 1e200, 1e200], 0, 1e300),
        ([1e200, 1e200, 1e-200, 1e-200], 0, 1e-300),
        (2.0**20, 1 - 2.0**20, 1),
        ([1, np.nan, 0, 1], 0, 1),
        (1, [0, np.inf, 0, 0], 1),
    ],
    ids=["underflow", "overflow", "cancellation", "nan", "infinity"],
)
def test_summaries_out_of_range_give_way_to_the_loop(gates, inputs, initial, at):
    gate, x, initial = np.ones(STEPS), np.zeros(STEPS), np.array(initial, np.float64)
    gate[at : at + 4], x[at : at + 4] = gates, inputs
    assert_array_equal(scan(gate, x, initial), loop(gate, x, initial))


def test_only_the_spoilt_sequence_is_run_again():
    gate, x = draw("real", (2, STEPS), (2, STEPS))
    gate, x = 1 - abs(gate.T) / 1e4, x.T
    before = scan(gate, x, out=np.empty_like(x))
    x[-1, 0] = np.nan
    after, expected = scan(gate, x, out=np.empty_like(x)), loop(gate, x)
    assert_array_equal(after[:, 0], expected[:, 0])
    assert_array_equal(after[:, 1], before[:, 1])
    assert (before[:, 1] != expected[:, 1]).any()


def test_the_result_may_replace_an_input():
    gate, x = draw("real", (STEPS,), (STEPS,))
    x[-1] = np.nan
    expected = loop(gate, x)
    assert_array_equal(xkern.linear_scan(gate, x, out=x), expected)


def test_a_budget_without_room_for_the_summaries():
    x = np.ones(STEPS)
    assert xkern.explain(xkern.linear_scan, x, x, max_memory=2000).scratch_bytes <= 2000
    assert_array_equal(xkern.linear_scan(x, x, max_memory=2000), x.cumsum())
