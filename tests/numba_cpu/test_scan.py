"""Each way in which the CPU's scans move data and cut time. The conformance suite does the rest."""

import dataclasses
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytest.importorskip("hypothesis")

import xkern
from support.scans import SEMIRINGS, draw, rrnn_loop, scan_loop
from xkern import _dispatch
from xkern.testing import Target, _check_recurrences
from xkern.testing._scan_problems import Case
from xkern_numba_cpu import _scan_launch, _scan_tiling
from xkern_numba_cpu._planners import scan as planner

TARGET = Target("numba-cpu")


@pytest.fixture
def cut_early(monkeypatch):
    """Cut time in every semiring at the sizes at which the logarithm makes it pay."""
    monkeypatch.setattr(_dispatch, "_runners", {})
    sizes = dict.fromkeys(SEMIRINGS, planner._WORTH_CUTTING["log"])
    monkeypatch.setattr(planner, "_WORTH_CUTTING", sizes)


@pytest.fixture
def only_sweeps(monkeypatch):
    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(planner, "plan_direct", lambda *_: None)


@pytest.mark.usefixtures("cut_early", "only_sweeps")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case((35, 1024), 1, reverse=True),
        Case((35, 203), 1, shared=True, seed=2),
        Case((2101, 7), 1, reverse=True),
        Case((33, 600), 1, order=2),
        Case((9, 2, 1100), 0, order=4, dtype="float16"),
        Case((90, 7, 5), 1, shared=True, layout="sliced", seed=4),
        Case((2, 7001), 1, order=2, reverse=True, regime="long memory"),
        Case((5003, 5), 0, regime="long memory", shared=True, seed=5),
    ],
    ids=lambda case: str(case.shape),
)
def test_with_and_without_a_tight_budget(case, backward):
    case.verify(TARGET, backward, threads=3)
    case.verify(TARGET, backward, max_memory=20_000)


@pytest.mark.usefixtures("cut_early")
@pytest.mark.parametrize("name", ["few_long_sequences", "nan_stays_where_it_belongs", "repeatable"])
def test_the_checks_of_long_sequences_in_segments(name):
    getattr(_check_recurrences, f"check_{name}")(TARGET)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("channels", [1, 3, 5, 9, 19])
def test_every_pair_of_layouts_gives_the_bits_of_the_loop(dtype, channels):
    def layouts(x):
        spread = np.repeat(np.repeat(x, 2, 0), 3, 1)[::2, ::3]
        return [x, np.asfortranarray(x), np.asfortranarray(x[::-1])[::-1], spread]

    for steps in (3, 23):
        gate, x = (a.astype(dtype) for a in draw("real", *[(steps, channels)] * 2))
        for f, values in itertools.product([*layouts(gate), gate[:1], gate[:, :1]], layouts(x)):
            expected = scan_loop(np, f, x, np.zeros(channels, dtype))
            for out in layouts(np.zeros_like(x)):
                assert_array_equal(xkern.linear_scan(f, values, axis=0, out=out), expected)


@pytest.mark.usefixtures("only_sweeps")
def test_a_large_transposed_input_gives_the_bits_of_the_loop():
    gate, x = (a.astype(np.float32) for a in draw("real", *[(1027, 1043)] * 2))
    expected = scan_loop(np, gate, x, np.zeros(1043, np.float32))
    assert_array_equal(xkern.linear_scan(gate.T, x.T, axis=1).T, expected)
    backward = xkern.linear_scan(gate[::-1].T, x[::-1].T, axis=1, reverse=True)
    assert_array_equal(backward.T, expected[::-1])


def test_short_rows_with_gaps_give_the_bits_of_the_loop():
    gate, x = (a.astype(np.float32) for a in draw("real", *[(150, 40, 101)] * 2))
    expected = scan_loop(np, gate, x, np.zeros((40, 101), np.float32)).swapaxes(0, 1)
    views = gate.swapaxes(0, 1), x.swapaxes(0, 1)
    assert "prefetching" in str(xkern.explain(xkern.linear_scan, *views, axis=1))
    assert_array_equal(xkern.linear_scan(*views, axis=1), expected)


@pytest.fixture
def small_blocks(monkeypatch, only_sweeps):
    """Transpose small arrays as if they were large, with the steps that are already compiled."""
    monkeypatch.setattr(_scan_tiling, "_rows_for", lambda *_: "row")
    for name, value in {"CACHED_BYTES": 0, "_BLOCK_BYTES": 2048, "_DEEPEST": 32}.items():
        monkeypatch.setattr(_scan_tiling, name, value)


def permuted(x, axes):
    """The same values, with the axes in that order in memory."""
    return np.ascontiguousarray(x.transpose(axes)).transpose(np.argsort(axes))


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("dtype", [np.float32, np.float64, np.float16])
def test_every_order_of_three_axes_gives_the_bits_of_contiguous_arrays(dtype):
    gate, x = (a.astype(dtype) for a in draw("real", *[(35, 13, 41)] * 2))
    orders = list(itertools.permutations(range(3)))
    for axis, reverse in (0, False), (1, True), (2, False), (2, True):
        initial, keywords = x.take(0, axis).T.copy().T, {"axis": axis, "reverse": reverse}
        expected = xkern.linear_scan(gate, x, initial, **keywords)
        for first, second in zip(orders * 2, orders + orders[::-1], strict=True):
            found = xkern.linear_scan(
                permuted(gate, first), permuted(x, second), initial, **keywords
            )
            assert found.flags.c_contiguous
            assert_array_equal(found, expected)


@pytest.mark.usefixtures("small_blocks")
@pytest.mark.parametrize("backward", [False, True])
@pytest.mark.parametrize(
    "case",
    [
        Case((67, 45), 0, reverse=True),
        Case((45, 67), 1, shared=True, seed=2),
        Case((67, 21), 0, order=2),
        Case((35, 6, 21), 1, reverse=True),
        Case((35, 6, 21), 1, shared=True, seed=4),
        Case((11, 6, 21), 1, order=2),
    ],
    ids=lambda case: f"{case.shape}-{case.order}",
)
def test_transposed_blocks_with_and_without_a_tight_budget(case, backward):
    case = dataclasses.replace(case, layout="transposed")
    case.verify(TARGET, backward)
    case.verify(TARGET, backward, max_memory=8_000)


@pytest.mark.usefixtures("only_sweeps")
def test_a_small_scan_needs_no_scratch():
    x = np.ones((16, 64), np.float32)
    assert xkern.explain(xkern.linear_scan, x, x, axis=1, backend="numba-cpu").scratch_bytes == 0


def test_growth_in_the_last_few_steps_follows_the_loop():
    """The loop's state stays exactly 1, by rounding, where that of the summaries drifts."""
    gate = np.full(544 * 130 + 40, 1 - 2.0**-12, np.float32)
    x = np.full_like(gate, 2.0**-12 + 2.0**-26)
    gate[-20:], x[-20:] = 2.0**20, 1 - 2.0**20
    assert "130 segments" in str(xkern.explain(xkern.linear_scan, gate, x, 1))
    assert (xkern.linear_scan(gate, x, 1) == 1).all()


@pytest.mark.usefixtures("cut_early")
def test_a_state_outlives_a_gain_that_underflows_in_either_level_and_direction():
    u = np.tile([0.0, 0, 1, 1], (7000, 1))
    u[600:604, 3] = 1e-200, 1e-200, 1e200, 1e200
    for given in (u, u[:, [0, 1, 3, 2]]):
        expected = rrnn_loop(np, given, np.full(2, 1e300), np.zeros(()))[0]
        assert_array_equal(xkern.rrnn(given, 1e300, axis=0)[0], expected)
        assert_array_equal(xkern.rrnn(given[::-1], 1e300, axis=0, reverse=True)[0], expected[::-1])


@pytest.mark.usefixtures("cut_early")
def test_gains_that_fade_away_need_no_second_run(monkeypatch):
    gate, x = draw("real", (9000,), (9000,))
    sweeps, launcher = [], _scan_launch.launcher

    def counting(*settings):
        run = launcher(*settings)
        return lambda *args: sweeps.append(run(*args))

    monkeypatch.setattr(_scan_launch, "launcher", counting)
    xkern.linear_scan(gate / 100, x)
    assert len(sweeps) == 4
