"""numba-cpu's dot products in vectors across the points."""

import dataclasses
import itertools
import re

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
from xkern_numba_cpu import (
    _pair_across_plan,
    _pair_across_sharing,
    _pair_across_sides,
    _pair_across_tiling,
    _pair_choice,
    _pair_items,
    _pair_slices,
)
from xkern_numba_cpu._pair_across_tiling import Tiling

TARGET = Target("numba-cpu", "numpy", "cpu")


def plan_with(monkeypatch, **constants):
    for name, value in constants.items():
        modules = _pair_across_plan, _pair_across_sides, _pair_across_tiling
        users = [module for module in modules if hasattr(module, name)]
        assert users
        for module in users:
            monkeypatch.setattr(module, name, value)


@pytest.fixture(params=["whole", "cut"])
def across(request, monkeypatch):
    """Every call must take this way. Cut, it has several runs, tiles and ranges, on threads."""

    def plan(spec):
        found = _pair_across_plan.plan(spec)
        assert found
        return found

    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_choice, "plan", plan)
    small = {"RUN": 12, "NEAR_BYTES": 1024, "FAR_BYTES": 2048, "_ROWS": 20, "THIN": 8}
    small |= {"_ROWS_IN_PLACE": 20, "SHARE_COST": 200, "PAIRED_COST": 400, "_CROWDING_BYTES": 10**9}
    small |= {"_STAGE_COST": 0, "SEGMENT": 8, "DISTANT_BYTES": 4096}
    small |= {"_ROWS_IF_SHORT": {4: 20, 8: 20}, "_PANELS_BYTES": 2048, "_FETCHES": True}
    if request.param == "cut":
        monkeypatch.setattr(_pair_items, "SHARE_COST", 200)
        plan_with(monkeypatch, **small)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("sizes", [(1, 23, 138, 331, 1), (3, 117, 2, 37, 1)], ids=str)
@pytest.mark.parametrize("cloud", ["normal", "nan"])
def test_it_meets_the_bound(across, cloud, sizes, dtype):
    rng = np.random.default_rng(0)
    make_problem(rng, "symmetric", LINEAR, sizes, cloud, dtype).verify(TARGET)
    problem = make_problem(rng, "matrix", LINEAR, sizes, cloud, dtype)
    problem.verify(TARGET)
    for layouts in ("transposed",) * 2, ("offset", "transposed"), ("sliced", "reversed"):
        problem.operands[:2] = map(laid_out, problem.operands, layouts)
        problem.verify(TARGET)
        dataclasses.replace(problem, max_memory=1 << 15).verify(TARGET)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("order", "CF")
def test_every_edge_of_a_tile(across, order, dtype):
    """The result lies within a larger array, whose other elements must not be written."""
    columns = *range(1, 19), 24, 31, 33, 47, 48, 49, 65, 200, 215
    for n, m in itertools.product([*range(1, 19), 24, 25, 26, 29, 47], columns):
        x, y = (whole_numbers(z, 1 + (n + m) % 19, dtype).copy(order) for z in (n, m))
        frame = np.full((n + 2, m + 2), 0.5, dtype)
        assert_is_exact(x, y, out=frame[1:-1, 1:-1])
        assert np.count_nonzero(frame == 0.5) == frame.size - n * m


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), [(1, 301, 70), (2, 150, 3), (41, 67, 270), (130, 9, 21)])
def test_any_strides(across, n, m, d, dtype):
    x, y = whole_numbers(n, d, dtype), whole_numbers(m, d, dtype)
    for first, second in itertools.product(LAYOUTS.values(), repeat=2):
        assert_is_exact(first(x), second(y))
    for points, name in itertools.product("CF", ["columns", "backwards", "spaced"]):
        out = LAYOUTS[name](np.full((n, m), np.nan, dtype))
        assert_is_exact(x.copy(points), y.copy(points), out=out)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("pitch", [1024, 1111])
def test_staged_rows(monkeypatch, pitch, dtype):
    """Every height of a register tile, between elements that must reach no result."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    plan_with(monkeypatch, _STAGE_COST=0)
    monkeypatch.setattr(_pair_across_sides.Across, "is_light", lambda *_: False)
    y = whole_numbers(731, 300, dtype).copy("F")
    for n in range(120, 128):
        frame = np.full((2, 300, pitch), np.nan, dtype).mT
        x = frame[:, -n:]
        x[...] = whole_numbers(2 * n, 300, dtype).reshape(x.shape)
        x[0, -1, 0], x[1, 3, -1] = np.inf, np.nan
        for points in x, x[::-1, :, ::-1], np.broadcast_to(x[1], x.shape):
            for budget in None, 1 << 20:
                options = {"max_memory": budget, "threads": 1}
                found = xkern.explain(xkern.kernel_matrix, Linear(), points, y, **options)
                assert "staged rows" in str(found)
                assert found.scratch_bytes <= (budget or np.inf)
                with np.errstate(invalid="ignore"):
                    assert_is_exact(points, y, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [1, 2, 3, 4, 5, 7, 10])
def test_short_points_are_packed_by_vectors(across, d, dtype):
    """Up to four features are gathered, and more are transposed in squares that overlap."""
    x = whole_numbers(3, d, dtype)
    for m in 191, 192, 203, 217:
        frame = np.full((2, m, d + 1), np.nan, dtype)
        frame[..., :d] = whole_numbers(2 * m, d, dtype).reshape(2, m, d)
        frame[0, 5, 0], frame[1, -1, d - 1] = np.inf, np.nan
        y = frame[..., :d]
        for others in y, y[:, ::-1], y[..., ::-1], np.broadcast_to(y[:, :1], y.shape):
            assert "across packed points" in way(Linear(), x, others)
            with np.errstate(invalid="ignore"):
                assert_is_exact(x, others)
                assert_is_exact(x, others, max_memory=1 << 15)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [2, 3, 4, 5, 12, 13])
def test_short_points_that_adjoin_are_transposed_as_a_whole(across, d, dtype):
    for n, m in itertools.product([1, 3, 9], [*range(1, 35), 47, 191, 1203]):
        x, y = whole_numbers(n, d, dtype), whole_numbers(m, d, dtype)
        assert_is_exact(x, y)
        assert_is_exact(y, x)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("d", [1, 2, 3, 4, 5, 7, 70, 301])
def test_few_sums_take_the_features_in_turn(across, d, dtype):
    for n, m in itertools.product(range(1, 6), [*range(1, 20), 31, 33, 47, 49, 64, 100]):
        assert_is_exact(whole_numbers(n, d, dtype), whole_numbers(m, d, dtype).copy("F"))
    for n in range(2, 10):
        x = np.random.default_rng(n).standard_normal((d, n)).astype(dtype).T
        got = xkern.kernel_matrix(Linear(), x)
        np.testing.assert_array_equal(got, got.T)


def test_a_brief_call_is_not_sliced():
    x, y = whole_numbers(1, 30_001), np.asfortranarray(whole_numbers(7, 30_001))
    assert "across points in place" in way(Linear(), x, y)
    assert "in slices" not in way(Linear(), x, y)
    assert_is_exact(x, y)


def test_a_batch_that_shares_one_side(across):
    x, y = whole_numbers(5 * 13, 30).reshape(5, 13, 30), whole_numbers(35, 30)
    assert_is_exact(x, y)
    assert_is_exact(y.copy("F"), x[::-1])


@pytest.mark.parametrize("order", "CF")
def test_nan_and_infinity_reach_only_their_own_pairs(across, order):
    x, y = (np.abs(whole_numbers(n, 300)).copy(order) + 1 for n in (11, 21))
    x[-1, 0], x[3, 299], y[-1, 150], y[0, 7] = np.inf, np.nan, -np.inf, np.nan
    with np.errstate(invalid="ignore"):
        wanted = (x[:, None].astype(float) * y).sum(-1)
    np.testing.assert_array_equal(xkern.kernel_matrix(Linear(), x, y), wanted)


@pytest.mark.parametrize("order", "CF")
def test_a_set_with_itself_is_exactly_symmetric(across, order):
    x = np.random.default_rng(0).standard_normal((45, 301), np.float32).copy(order)
    got = xkern.kernel_matrix(Linear(0.3, 0.1), x)
    np.testing.assert_array_equal(got, got.T)


@pytest.mark.parametrize(
    ("n", "m", "d", "order", "expected"),
    [
        (30, 40, 5, "C", "across packed points"),
        (1000, 32, 128, "C", "across packed points"),
        (300, 900, 300, "F", "across packed points"),
        (1000, 1, 2000, "F", "across points in place"),
        (30, 30, 2000, "F", "across points in place"),
        (10, 10, 20_011, "F", "across points in place"),
        (20_001, 4, 2, "C", "across packed points"),
        (5001, 1, 100, "C", "thin products"),
        (2, 58, 213, "C", "thin products"),
        (30_001, 1, 100, "C", "along the features"),
        (512, 512, 100, "F", "with staged rows"),
    ],
)
@pytest.mark.parametrize("dtype", DTYPES)
def test_the_ways_of_some_shapes(n, m, d, order, expected, dtype):
    """Each is exact within any budget, and has the same bits on any threads."""
    x, y = (whole_numbers(z, d, dtype).copy(order) for z in (n, m))
    assert expected in way(Linear(), x, y, threads=1)
    for budget in (None, 1 << 20, 1 << 17):
        found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, max_memory=budget)
        assert found.scratch_bytes <= (budget or np.inf)
        assert_is_exact(x, y, max_memory=budget)
    for budget in (None, 1 << 17):
        one, *others = (
            xkern.kernel_matrix(Linear(), x / 7, y / 3, threads=count, max_memory=budget)
            for count in (1, 2, 7)
        )
        for other in others:
            np.testing.assert_array_equal(one, other)


def test_slices_of_any_dot_product_kernel_go_across():
    x, y = (np.asfortranarray(whole_numbers(n, 7001, "float64")) for n in (9, 40))
    k, v = Polynomial(2, 2, 3), whole_numbers(40, 2, "float64")
    described = str(xkern.explain(xkern.kernel_matmul, k, x, y, v))
    assert "across" in described
    assert "in slices" in described
    np.testing.assert_array_equal(xkern.kernel_matmul(k, x, y, v), (2 * x @ y.T + 3) ** 2 @ v)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), [(37, 150, 300), (26, 29, 9001), (301, 5, 3)])
def test_powers(across, n, m, d, dtype):
    x, y = (np.sign(whole_numbers(z, d, dtype)) for z in (n, m))
    for degree, name in (2, "rows"), (3, "columns"), (5, "spaced"):
        out = LAYOUTS[name](np.full((n, m), np.nan, dtype))
        xkern.kernel_matrix(Polynomial(degree, 0.25, -3), x, y, out=out)
        wanted = (x.astype(float) @ y.T / 4 - 3) ** degree
        np.testing.assert_allclose(out, wanted, rtol=4 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("margin", [0, 1])
def test_powers_of_short_rows_stay_within_the_result(across, margin, dtype):
    """Without a margin the rows adjoin, and are raised as one."""
    for n, m in itertools.product([1, 2, 13, 45], [*range(1, 19), 47, 64, 65, 150]):
        x, y = (np.sign(whole_numbers(z, 3, dtype)) for z in (n, m))
        frame = np.full((2, n + 2, m + margin), 0.5, dtype)
        out = frame[:, 1:-1, :m]
        xkern.kernel_matrix(Polynomial(3, 2, 1), np.stack([x, -x]), y, out=out)
        np.testing.assert_array_equal(out, (2 * np.stack([x, -x]) @ y.T + 1) ** 3)
        assert np.count_nonzero(frame == 0.5) == frame.size - out.size


def test_other_types_go_another_way():
    x = whole_numbers(20, 10)
    assert "across" not in way(Linear(), x, x[:7].astype(float))
    assert "across" not in way(Linear(), x, x[:7], compute_dtype="float64")
    assert "across" not in way(Linear(), x.astype(np.float16), x)
    assert_is_exact(x, x[:7].astype(float))


def test_only_a_light_symmetric_matrix_takes_both_triangles():
    assert "across" in way(Linear(), whole_numbers(600, 8))
    assert "across" in way(Linear(), whole_numbers(30, 2000).copy("F"))
    assert "across" not in way(Linear(), whole_numbers(600, 200))
    assert "across" not in way(Linear(), whole_numbers(600, 7000))


@pytest.mark.parametrize("d", [256, 6000, 100_000])
@pytest.mark.parametrize("run", [1, 8, 39, 256])
@pytest.mark.parametrize("m", [9, 130])
def test_terms_that_round_one_way(monkeypatch, m, run, d):
    """Each `run` of terms adds just under half a unit to the first, and the last cancels that."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    x = np.full((1, d), 0.499 * np.finfo(np.float32).eps / run, np.float32)
    x[0, 0], x[0, -1] = 1, -1
    y = np.ones((d, m), np.float32).T
    assert "across" in way(Linear(), x, y)
    expected = Pairs(LINEAR, (x, y[-1:], None, 1, 0, None, None), "float32").matrix()
    expected.verify(xkern.kernel_matrix(Linear(), x, y)[:, -1:], "float32")


def test_more_runs_than_the_bound_allows_go_another_way(monkeypatch):
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_slices, "_pays", lambda _: False)
    plan_with(monkeypatch, _ITEMS_WANTED=1, RUN=4)
    x, y = (np.asfortranarray(whole_numbers(n, 5000)) for n in (9, 10))
    assert "across" in way(Linear(), x[:, :4000], y[:, :4000])
    assert "across" not in way(Linear(), x, y)


@pytest.mark.parametrize("budget", [None, 1 << 20])
@pytest.mark.parametrize(("n", "m", "d"), [(21, 1285, 476), (19, 1501, 5003), (37, 401, 700)])
@pytest.mark.parametrize("dtype", DTYPES)
def test_many_threads_keep_sums_to_themselves(monkeypatch, n, m, d, dtype, budget):
    """That changes no bit, in a result or in segments, with a power and in ragged tiles."""
    cuts, cut = [], _pair_across_plan.best_cut
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_choice, "plan", _pair_across_plan.plan)
    monkeypatch.setattr(_pair_across_plan, "best_cut", lambda *z: cuts.append(cut(*z)) or cuts[-1])
    monkeypatch.setattr(_pair_across_plan, "USUAL_THREADS", 1)
    monkeypatch.setattr(_pair_across_sharing, "_PRIVATE_COST", -200)
    x, y = (whole_numbers(z, d, dtype).copy("F") / 7 for z in (n, m))
    one, many = (
        xkern.kernel_matrix(Polynomial(2, 0.3, 1), x, y, threads=count, max_memory=budget)
        for count in (1, 16)
    )
    assert cuts[-1][1].private
    np.testing.assert_array_equal(one, many)
    found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, threads=16, max_memory=budget)
    assert found.scratch_bytes <= (budget or np.inf)


@pytest.fixture
def many_cores(monkeypatch):
    """Calls go across, and are planned as for Intel's AVX-512. The list gets their cuts."""
    cuts, work = [], Tiling.work
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_choice, "plan", _pair_across_plan.plan)
    plan_with(monkeypatch, USUAL_THREADS=16, _ROWS_UNPACKED=256)
    monkeypatch.setattr(Tiling, "work", lambda *z: cuts.append(z[0]) or work(*z))
    return cuts


@pytest.mark.parametrize("dtype", DTYPES)
def test_cuts_for_many_threads_change_no_bit(many_cores, dtype):
    """Among the shapes are tiles that end within a panel, read Y in place, and have segments."""
    rng = np.random.default_rng(0)
    shapes = [(145, 640, 358), (37, 38, 3983), (3, 1001, 900), (700, 900, 5), (300, 900, 9)]
    shapes += np.exp(rng.uniform(np.log(20), np.log(900), (12, 3))).astype(int).tolist()
    for (n, m, d), orders in itertools.product(shapes, ["CC", "CF", "FF"]):
        x, y = (whole_numbers(z, d, dtype).copy(c) for z, c in zip((n, m), orders, strict=True))
        frame = np.full((n + 2, m + 2), 0.5, dtype)
        assert_is_exact(x, y, out=frame[1:-1, 1:-1], threads=16)
        assert np.count_nonzero(frame == 0.5) == frame.size - n * m
        one, *others = (xkern.kernel_matrix(Linear(), x / 7, y, threads=z) for z in (1, 5, 16))
        assert all(np.array_equal(one, other) for other in others)
    assert any(z.packed and z.ranges > 1 and z.columns % z.sides.width for z in many_cores)
    assert any(z.unpacked for z in many_cores) and any(z.segments > 1 for z in many_cores)


def test_many_threads_get_nearly_equal_work(many_cores):
    """Whole register tiles of AVX-512 would give one of them a fifth more."""
    way(Linear(), whole_numbers(145, 358), whole_numbers(640, 358), threads=16)
    (cut,) = many_cores
    assert -(-cut.items // 16) * cut.rows * cut.columns * cut.segment < 1.15 * 145 * 640 * 358 / 16


def test_threads_keep_long_ranges_of_points_in_place():
    x, y = whole_numbers(1, 2000), np.asfortranarray(whole_numbers(960, 2000))
    for threads in 1, 2:
        assert "1 × 960" in way(Linear(), x, y, threads=threads)


def segment_of(*arguments, **options):
    return int(re.search(r"× (\d+) on", way(*arguments, **options))[1])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("n", "m", "d"), [(1, 1001, 4001), (9, 10, 20_011), (33, 19, 9000)])
def test_few_points_share_out_their_features(n, m, d, dtype):
    x, y = (whole_numbers(z, d, dtype).copy("F") for z in (n, m))
    assert segment_of(Linear(), x, y) < d
    for name in "rows", "columns", "backwards", "spaced":
        assert_is_exact(x, y, out=LAYOUTS[name](np.full((n, m), np.nan, dtype)))
    batch = np.stack([x.T, -x.T, x.T + 1]).mT
    assert_is_exact(batch, y)
    x[0, -1], y[-1, 0] = np.nan, np.inf
    with np.errstate(invalid="ignore"):
        assert_is_exact(x, y)
    x = np.random.default_rng(0).standard_normal((d, 21)).astype(dtype).T
    assert segment_of(Linear(), x) < d
    got = xkern.kernel_matrix(Linear(0.3, 0.1), x)
    np.testing.assert_array_equal(got, got.T)
