"""numba-cpu's small matrices of dot products with few points on one side."""

import dataclasses
import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support.linear import DTYPES, LAYOUTS, LINEAR, assert_is_exact, way, whole_numbers
from xkern.kernels import Linear, Polynomial
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_oracle import Pairs
from xkern.testing._pair_problems import make_problem
from xkern_numba_cpu import _pair_choice, _pair_items, _pair_thin_plan

TARGET = Target("numba-cpu", "numpy", "cpu")


@pytest.fixture(params=itertools.product(["whole", "cut"], ["given", "exchanged"]), ids="-".join)
def thin(request, monkeypatch):
    """Every call must take this way. Cut, it has a copy, and several runs, blocks and ranges."""
    size, order = request.param

    def sides(spec):
        both = _pair_thin_plan.Thin.both(spec)[:: 1 if order == "given" else -1]
        return next(z for z in both if z.possible)

    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_thin_plan, "_cheaper_sides", sides)
    monkeypatch.setattr(_pair_choice, "plan", _pair_thin_plan.plan)
    if size == "cut":
        monkeypatch.setattr(_pair_items, "SHARE_COST", 200)
        for name, value in ("_TERMS", 3), ("_FAR_BYTES", 2048), ("_COLUMNS_FOR_A_COPY", 6):
            monkeypatch.setattr(_pair_thin_plan, name, value)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 23, 138, 331, 1), (3, 57, 2, 37, 1)], ids=str)
@pytest.mark.parametrize("cloud", ["normal", "nan"])
def test_it_meets_the_bound(thin, cloud, sizes, dtype):
    rng = np.random.default_rng(0)
    make_problem(rng, "symmetric", LINEAR, sizes, cloud, dtype).verify(TARGET)
    problem = make_problem(rng, "matrix", LINEAR, sizes, cloud, dtype)
    problem.verify(TARGET)
    x, y = problem.operands[:2]
    problem.operands[:2] = x.mT.copy().mT, laid_out(y, "offset")
    problem.verify(TARGET)
    dataclasses.replace(problem, max_memory=1 << 17).verify(TARGET)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", "CF")
def test_every_edge_of_a_tile(thin, order, dtype):
    """Points and result lie within larger arrays, whose other elements must play no part."""
    for n, m in itertools.product(range(2, 15), [*range(2, 11), 33]):
        d = 2 + (7 * n + 13 * m) % 83
        x, y = np.full((n, d + 1), np.nan, dtype, order), np.full((m, d + 1), np.nan, dtype)
        x[:, :d], y[:, :d] = whole_numbers(n, d), whole_numbers(m, d)
        frame = np.full((n + 2, m + 2), 0.5, dtype)
        assert_is_exact(x[:, :d], y[:, :d], out=frame[1:-1, 1:-1])
        assert np.count_nonzero(frame == 0.5) == frame.size - n * m


@pytest.mark.parametrize("dtype", DTYPES)
def test_one_point_of_any_length(thin, dtype):
    for d, m in itertools.product(range(2, 35), [2, 3, 4, 7, 41]):
        assert_is_exact(whole_numbers(1, d, dtype), whole_numbers(m, d, dtype))


@pytest.mark.parametrize("dtype", DTYPES)
def test_rows_in_any_order_and_batches(thin, dtype):
    x, y = whole_numbers(3 * 7, 150, dtype).reshape(3, 7, 150), whole_numbers(35, 150, dtype)
    for first in x, x[::-1, ::-1], x.mT.copy().mT[..., ::-1], np.broadcast_to(x[:, :1], x.shape):
        for second in y, y[::-2], np.broadcast_to(y[0], y.shape):
            assert_is_exact(first, second)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), [(7, 150, 300), (45, 5, 19), (1, 70, 6), (70, 1, 6)])
def test_powers(thin, n, m, d, dtype):
    x, y = (np.sign(whole_numbers(z, d, dtype)) for z in (n, m))
    for degree, name in (2, "rows"), (3, "columns"):
        out = LAYOUTS[name](np.full((n, m), np.nan, dtype))
        xkern.kernel_matrix(Polynomial(degree, 0.25, -3), x, y, out=out)
        np.testing.assert_array_equal(out, (x.astype(float) @ y.T / 4 - 3) ** degree)


def test_nan_and_infinity_reach_only_their_own_pairs(thin):
    x, y = (np.abs(whole_numbers(n, 300)) + 1 for n in (11, 23))
    x[-1, 0], x[3, 299], y[-1, 150], y[0, 7] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        wanted = (x[:, None].astype(float) * y).sum(-1)
    np.testing.assert_array_equal(xkern.kernel_matrix(Linear(), x, y), wanted)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [3, 7, 301])
def test_a_pair_has_the_same_bits_wherever_it_lies(thin, d, dtype):
    for n in 2, 5, 7, 13, 26, 31:
        x = np.random.default_rng(n).standard_normal((n, d)).astype(dtype)
        one, *others = (xkern.kernel_matrix(Linear(0.3, 0.1), x, threads=t) for t in (1, 2, 7))
        for other in one.T, *others:
            np.testing.assert_array_equal(one, other)
    one, seven = (xkern.kernel_matrix(Linear(), x[:1], x, threads=t) for t in (1, 7))
    np.testing.assert_array_equal(one, seven)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), [(2, 2, 700), (2, 3, 20_000), (24, 64, 4000)])
@pytest.mark.parametrize("run", [1, 16, 1024])
def test_terms_that_round_one_way(thin, run, n, m, d, dtype):
    """Each `run` of terms adds just under half a unit to the first, and the last cancels that."""
    x, y = np.full((n, d), 0.499 * np.finfo(dtype).eps / run, dtype), np.ones((m, d), dtype)
    x[:, 0], x[:, -1], x[1, 0], x[1, -1] = 1, -1, -1, 1
    expected = Pairs(LINEAR, (x[:2], y[:1], None, 1, 0, None, None), dtype).matrix()
    expected.verify(xkern.kernel_matrix(Linear(), x, y)[:2, :1], dtype)


def test_what_it_cannot_read_or_hold_goes_another_way():
    x, y = whole_numbers(4, 600), whole_numbers(90, 600)
    assert "thin products" in way(Linear(), x, y)
    for name in "backwards", "spaced", "one feature":
        assert "thin products" not in way(Linear(), x, LAYOUTS[name](y))
    assert "thin products" not in way(Linear(), x, y.astype(float))
    assert "with copied rows" in way(Linear(), x.copy("F"), y)
    found = xkern.explain(xkern.kernel_matrix, Linear(), x.copy("F"), y, max_memory=8192)
    assert found.scratch_bytes <= 8192
    assert_is_exact(x.copy("F"), y, max_memory=8192)
    assert_is_exact(x, y, out=LAYOUTS["spaced"](np.empty((4, 90), np.float32)))


@pytest.mark.parametrize(("n", "m", "d"), [(4, 64, 4096), (16, 64, 4096), (35, 2, 15_012)])
@pytest.mark.parametrize("budget", [1024, 2048, 4096])
def test_a_tiny_budget_needs_no_copy(budget, n, m, d):
    x, y = whole_numbers(n, d), whole_numbers(m, d)
    found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, max_memory=budget)
    assert found.scratch_bytes <= budget
    assert_is_exact(x, y, max_memory=budget)


@pytest.mark.parametrize("dtype", DTYPES)
def test_a_sum_of_negative_zeros_is_zero(thin, dtype):
    found = xkern.kernel_matrix(Linear(), np.zeros((2, 64), dtype), -np.ones((5, 64), dtype))
    assert not np.signbit(found).any()
