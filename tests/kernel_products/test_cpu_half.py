"""numba-cpu's float16 and bfloat16 matrices of dot products."""

import dataclasses
import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")

import xkern
from support.linear import LAYOUTS, LINEAR, way, whole_numbers
from support.processes import run_code
from xkern.kernels import Linear, Polynomial
from xkern.testing._pair_oracle import Pairs
from xkern_numba_cpu import _amx, _pair_across_plan, _pair_choice, _pair_half_plan, _pair_items
from xkern_numba_cpu._pair_half import ACROSS, ALONG, BLOCKS
from xkern_numba_cpu._simd import AMX, VECTOR_BYTES, X86

HALVES = ["float16", "bfloat16"]
WAYS = {"across": ACROSS, "along": ALONG, "blocks": BLOCKS}


@pytest.fixture(params=itertools.product(WAYS, ["whole", "cut"]), ids="-".join)
def half(request, monkeypatch):
    """Calls go this way if they can. Cut, they change sides, and have many runs and segments.

    Without AMX, its blocks are always multiplied slowly.
    """
    direction, size = request.param
    if direction == "blocks" and VECTOR_BYTES < 32:
        pytest.skip("a panel is not a whole number of tiles wide")
    cheapest = _pair_half_plan._cheapest

    def sides(spec, ways):
        given = cheapest(spec, (ACROSS, ALONG))
        both = given.both(spec)[:: 1 if size == "whole" else -1]
        if direction == "blocks" and spec.results[0].dtype != "bfloat16":
            return given
        fields = {"way": WAYS[direction], "each": 2 if direction == "blocks" else given.each}
        wanted = (dataclasses.replace(z.tidied(), **fields) for z in both)
        return next((z for z in wanted if z.possible), given)

    if not AMX:
        monkeypatch.setattr(_amx, "is_granted", lambda: True)

    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_half_plan, "_cheapest", sides)
    monkeypatch.setattr(_pair_half_plan, "repays_one_triangle", lambda spec: False)
    monkeypatch.setattr(_pair_choice, "plan", _pair_half_plan.plan)
    if size == "cut":
        for module in _pair_items, _pair_across_plan:
            monkeypatch.setattr(module, "SHARE_COST", 200)
        monkeypatch.setattr(_pair_across_plan, "PAIRED_COST", 400)
        for name, value in ("_RUN", 32), ("_LONG_RUN", 32), ("_COLUMNS", 48), ("_ROWS", 16):
            monkeypatch.setattr(_pair_half_plan, name, value)


def normal(n, d, dtype):
    return np.random.default_rng(n).standard_normal((n, d)).astype(dtype)


def assert_equal(found, wanted):
    """Every exact value in these tests fits float32, so the conversions round it once."""
    np.testing.assert_array_equal(found.astype(float), wanted.astype(found.dtype).astype(float))


def assert_is_rounded(x, y, **options):
    products = x.astype(float) @ y.astype(float).mT
    assert_equal(xkern.kernel_matrix(Linear(2, -3), x, y, **options), 2 * products - 3)
    assert_equal(xkern.kernel_matrix(Linear(), x, y, **options), products)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("orders", ["CCC", "FCF", "CFC", "FFC"])
def test_every_edge_of_a_tile(half, orders, dtype):
    """Points and result lie within larger arrays, whose other elements must play no part."""
    for n, m in itertools.product([*range(1, 10), 13, 50], [1, 2, 3, 7, 16, 33, 101]):
        d = 1 + (7 * n + 13 * m) % 83 if (n + m) % 3 else 1 + (n + m) // 3 % 5
        shapes = (n + 1, d + 1), (m + 1, d + 1), (n + 2, m + 2)
        x, y, frame = (np.full(z, np.nan, dtype, o) for z, o in zip(shapes, orders, strict=True))
        x[:n, :d], y[:m, :d] = whole_numbers(n, d), whole_numbers(m, d)
        assert_is_rounded(x[:n, :d], y[:m, :d], out=frame[1:-1, 1:-1])
        assert np.isnan(frame).sum() == frame.size - n * m


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("d", [1, 2, 4, 7, 32, 1301])
def test_adjoining_rows_batches_and_budgets(half, d, dtype):
    x, y = whole_numbers(3 * 7, d, dtype).reshape(3, 7, d), whole_numbers(131, d, dtype)
    for first, second in (x, y), (x[::-1, ::-1], y[::-2]), (x.mT.copy().mT, y.copy("F")):
        assert_is_rounded(first, second)
    assert_is_rounded(x, y, max_memory=1 << 16)
    found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, max_memory=1 << 16)
    assert found.scratch_bytes <= 1 << 16


@pytest.mark.parametrize("dtype", HALVES)
def test_powers(half, dtype):
    x, y = (np.sign(whole_numbers(n, 1100)) for n in (7, 150))
    for degree in 2, 3:
        found = xkern.kernel_matrix(Polynomial(degree, 0.125, -3), x.astype(dtype), y.astype(dtype))
        assert_equal(found, (x.astype(float) @ y.T / 8 - 3) ** degree)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("order", "CF")
def test_nan_and_infinity_reach_only_their_own_pairs(half, order, dtype):
    x, y = (np.abs(whole_numbers(n, 301)) + 1 for n in (7, 53))
    x[-1, 0], x[3, 300], y[-1, 150], y[0, 7], y[5, 0] = np.inf, np.nan, -np.inf, np.nan, 0
    with np.errstate(invalid="ignore"):
        wanted = (x[:, None].astype(float) * y).sum(-1)
    assert_equal(xkern.kernel_matrix(Linear(), x.astype(dtype, order), y.astype(dtype)), wanted)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize(
    ("left", "right", "gamma"),
    [(-133, 120, 0), (120, -133, 0), (-127, np.inf, 0), (-64, -64, 90), (-64, -66, 0)],
)
def test_one_subnormal_factor_or_product_counts(half, left, right, gamma, order):
    for i, j, k in (0, 0, 0), (6, 52, 300), (3, 20, 129):
        x, y = np.zeros((7, 301), "bfloat16", order), np.zeros((53, 301), "bfloat16", order)
        x[i, k], y[j, k] = 2.0**left, 2.0**right
        found = xkern.kernel_matrix(Linear(2.0**gamma), x, y)
        assert float(found[i, j]) == 2.0 ** (left + right + gamma)


def test_normal_products_may_cancel_to_a_subnormal_sum(half):
    x = np.array([[129, 128]] * 3, "bfloat16") * np.array(2.0**-64, "bfloat16")
    y = np.array([[129, -130]] * 5, "bfloat16") * np.array(2.0**-63, "bfloat16")
    assert_equal(xkern.kernel_matrix(Linear(), x, y), np.full((3, 5), 2.0**-127))


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize(("n", "d"), [(7, 2301), (45, 301), (110, 9)])
def test_a_pair_has_the_same_bits_wherever_it_lies(half, n, d, dtype):
    """The terms cancel, so that the order of a sum shows in a half. One number is subnormal."""
    x = normal(n, d, dtype)
    x[:, 0], x[:, -1], x[n // 2, 1] = 200, 200 * (-1) ** np.arange(n), 1e-39
    one, *others = (xkern.kernel_matrix(Linear(), x, threads=t) for t in (1, 2, 7))
    for other in one.T, *others:
        assert_equal(one, other)
    Pairs(LINEAR, (x, x, None, 1, 0, None, None), "float32").matrix().verify(one, dtype)


@pytest.mark.parametrize("d", [256, 700, 40_000])
@pytest.mark.parametrize("run", [1, 16, 512])
def test_terms_that_round_one_way(half, run, d):
    """Each `run` of terms adds just under half a unit to the first, and the last cancels that."""
    x, y = np.full((2, d), 0.49 * 2.0**-23 / run, "bfloat16"), np.ones((5, d), "bfloat16")
    x[:, 0], x[:, -1] = 1, -1
    expected = Pairs(LINEAR, (x, y, None, 1, 0, None, None), "float32").matrix()
    expected.verify(xkern.kernel_matrix(Linear(), x, y), "bfloat16")


@pytest.mark.parametrize("half", [("blocks", "whole")], indirect=True)
def test_blocks_sum_even_and_odd_features_apart(half):
    """In any other order, 2^24 would swallow the ones before it cancels."""
    x, y = np.zeros((20, 40), "bfloat16"), np.ones((40, 40), "bfloat16")
    x[:, 1:32:2], x[:, 0], x[:, 30] = 1, 2.0**24, -(2.0**24)
    assert "AMX" in way(Linear(), x, y)
    assert_equal(xkern.kernel_matrix(Linear(), x, y), np.full((20, 40), 16))


@pytest.mark.skipif(VECTOR_BYTES < 32, reason="a panel is not a whole number of tiles wide")
@pytest.mark.parametrize("order", "CF")
def test_workers_keep_a_range_for_one_call_with_its_subnormal_numbers(monkeypatch, order):
    cuts, cut = [], _pair_half_plan._for_the_unit
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(
        _pair_half_plan, "_for_the_unit", lambda *z: cuts.append(cut(*z)) or cuts[-1]
    )
    if not AMX:
        monkeypatch.setattr(_pair_half_plan, "AMX", True)
        monkeypatch.setattr(_pair_half_plan, "goes_in_pairs", lambda name: True)
        monkeypatch.setattr(_amx, "is_granted", lambda: True)
    x, y = (whole_numbers(n, 70).copy(order) for n in (333, 1150))
    x[:, 0], y[:, 0], y[-1] = 2.0**100, 0, 0
    y[-1, 0] = 2.0**-130
    x, y = x.astype("bfloat16"), y.astype("bfloat16")
    for _ in range(4):
        y *= 2
        wanted = (x.astype(float) @ y.astype(float).T).astype("bfloat16")
        assert_equal(xkern.kernel_matrix(Linear(), x, y, threads=2), wanted)
    assert cuts[0].keeping


@pytest.mark.parametrize("granted", [False, True])
def test_the_matrix_unit_is_planned_only_if_it_is_granted(monkeypatch, granted):
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_pair_half_plan, "AMX", True)
    monkeypatch.setattr(_pair_half_plan, "goes_in_pairs", lambda name: name == "bfloat16")
    monkeypatch.setattr(_amx, "is_granted", lambda: granted)
    x = np.ones((300, 300), "bfloat16")
    assert ("AMX" in way(Linear(), x, x.copy())) == granted
    assert "AMX" not in way(Linear(), x.astype("float16"), x.astype("float16"))


@pytest.mark.skipif(not X86, reason="it compiles for x86-64")
def test_the_matrix_units_code_compiles_on_a_processor_without_it(tmp_path):
    features = "avx avx2 fma f16c avx512f avx512dq avx512bw avx512vl avx512bf16 amx-tile amx-bf16"
    code = """
        from xkern_numba_cpu import _pair_half

        task = _pair_half.worker("bfloat16", _pair_half.BLOCKS)
        assert task.address
        (text,) = task.dispatcher.inspect_asm().values()
        assert text.count("tdpbf16ps") == 1 + 2 + 2 + 4 and "tilerelease" in text
    """
    target = {"NUMBA_CPU_FEATURES": ",".join(f"+{x}" for x in features.split())}
    run_code(code, env={**target, "NUMBA_CPU_NAME": "generic", "XKERN_CACHE_DIR": tmp_path})


@pytest.mark.parametrize("dtype", HALVES)
def test_what_it_cannot_read_goes_another_way(dtype):
    x, y = whole_numbers(20, 10, dtype), whole_numbers(30, 10, dtype)
    assert f"products of {dtype}" in way(Linear(), x, y)
    for other in LAYOUTS["backwards"](y), LAYOUTS["spaced"](y), y.astype(np.float32):
        assert "products of" not in way(Linear(), x, other)
    assert "products of" not in way(Linear(), x, y, compute_dtype="float64")
