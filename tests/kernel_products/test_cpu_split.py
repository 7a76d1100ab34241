"""numba-cpu's float32 dot products in bfloat16 parts, on AMX or on a model of it."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest
from numpy.testing import assert_array_equal

pytest.importorskip("hypothesis")

import xkern
from support import amx_model
from support.linear import LAYOUTS, LINEAR, assert_is_exact, way, whole_numbers
from support.processes import run_code
from xkern.kernels import Linear, Polynomial
from xkern.testing import Target
from xkern.testing._pair_problems import make_problem
from xkern_numba_cpu import (
    _amx,
    _pair_across_plan,
    _pair_choice,
    _pair_items,
    _pair_split,
    _pair_split_plan,
)
from xkern_numba_cpu._simd import AMX, X86

TARGET = Target("numba-cpu", "numpy", "cpu")
ORDERS = ["CC", "CF", "FC", "FF"]
EPS = float(np.finfo(np.float32).eps)


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    if AMX and _amx.is_granted():
        return _pair_split.worker()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XKERN_CACHE_DIR", str(tmp_path_factory.mktemp("model")))
        patch.setattr(_amx, "_on_registers", amx_model.on_registers)
        task = _pair_split.worker.__wrapped__()
        assert task.address
    return task


@pytest.fixture
def unit(worker, monkeypatch):
    """Calls are planned as on a processor with AMX."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(_amx, "is_granted", lambda: True)
    monkeypatch.setattr(_pair_split_plan, "AMX", True)
    monkeypatch.setattr(_pair_split_plan, "USUAL_THREADS", 16)
    monkeypatch.setattr(_pair_across_plan, "USUAL_THREADS", 16)
    monkeypatch.setattr(_pair_split_plan.Split, "lanes", 16)
    monkeypatch.setattr("xkern_numba_cpu._pair_across_sharing.VECTOR_BYTES", 64)
    monkeypatch.setattr(_pair_split_plan, "worker", lambda: worker)


@pytest.fixture(params=["whole", "strips", "tiles", "segments"])
def split(request, unit, monkeypatch):
    """Every call must take this way. Unless whole, it has short runs and ranges, on threads."""

    def plan(spec):
        found = _pair_split_plan.plan(spec)
        assert found
        return found

    def cut(whole, threads, room):
        rows = 64 if request.param == "tiles" else 32
        return dataclasses.replace(whole, rows=rows, columns=64, keeping=rows == 32)

    monkeypatch.setattr(_pair_choice, "plan", plan)
    segments = 3 if request.param == "segments" else 1
    monkeypatch.setattr(
        _pair_split_plan, "_in_segments", lambda z, _: _pair_split_plan._whole(z, segments)
    )
    if request.param != "whole":
        monkeypatch.setattr(_pair_items, "SHARE_COST", 200)
        monkeypatch.setattr(_pair_split_plan, "_RUN", 64)
        monkeypatch.setattr(_pair_split_plan, "_best", cut)


def normal(n, d, order="C"):
    return np.random.default_rng(n).standard_normal((n, d), np.float32).copy(order)


def relative_errors(x, y):
    """In units of ε·Σ|x·y|."""
    wide, others = x.astype(float), y.astype(float).T
    return (xkern.kernel_matrix(Linear(), x, y) - wide @ others) / (abs(wide) @ abs(others) * EPS)


@pytest.mark.parametrize("cloud", ["normal", "nan"])
def test_it_meets_the_bound(split, cloud):
    rng = np.random.default_rng(0)
    problem = make_problem(rng, "matrix", LINEAR, (2, 71, 138, 331, 1), cloud, "float32")
    rows = [np.ascontiguousarray(z) for z in problem.operands[:2]]
    for points in rows, [z.mT.copy().mT for z in rows]:
        problem.operands[:2] = points
        problem.verify(TARGET)


@pytest.mark.parametrize("orders", ORDERS)
def test_every_edge_of_a_block(split, orders):
    """The points lie among NaN, and the result among elements that must not be written."""

    def framed(n, d, order):
        points = np.full((n + 2, d + 2), np.nan, np.float32, order)[1:-1, 1:-1]
        points[...] = whole_numbers(n, d)
        return points

    sizes = 2, 15, 16, 17, 32, 33, 49, 64, 81
    for n, m in itertools.product(sizes, sizes):
        d = 5 + (7 * n + 3 * m) % 150
        frame = np.full((n + 2, m + 2), 0.5, np.float32)
        assert_is_exact(*map(framed, (n, m), (d, d), orders), out=frame[1:-1, 1:-1])
        assert np.count_nonzero(frame == 0.5) == frame.size - n * m


def test_other_strides_and_batches(split):
    x, y = whole_numbers(70, 300), whole_numbers(101, 300)
    assert_is_exact(LAYOUTS["one point"](x), LAYOUTS["features backwards"](y))
    assert_is_exact(x[::-2], LAYOUTS["one point"](y))
    assert_is_exact(x, y, out=np.full((70, 101), np.nan, np.float32, "F"))
    assert_is_exact(x.reshape(2, 35, 300), y)
    assert_is_exact(x, np.stack([y, -y, y + 1]))


def test_no_points_are_kept_from_an_earlier_call(split):
    x, y = whole_numbers(70, 100), whole_numbers(40, 100)
    for _ in range(4):
        y += 1
        assert_is_exact(x, y)


@pytest.mark.parametrize("orders", ORDERS)
def test_the_parts_hold_every_digit(split, orders):
    x, ones = normal(70, 100, orders[0]), np.eye(100, dtype=np.float32, order=orders[1])
    assert_array_equal(xkern.kernel_matrix(Linear(), x, ones), x)
    assert_array_equal(xkern.kernel_matrix(Linear(), ones, x), x.T)


def test_a_single_product_is_within_two_units_and_has_no_bias(split):
    x, y = np.zeros((2, 300, 40), np.float32)
    x[:, 21], y[:, 21] = np.random.default_rng(0).uniform(1, 2, (2, 300))
    errors = relative_errors(x, y)
    assert abs(errors).max() < 1.6
    assert abs(errors.mean()) < 0.02


def test_it_is_as_accurate_as_a_plain_product(split):
    x, y = normal(70, 1000), normal(90, 1000)
    wanted = x.astype(float) @ y.T
    in_order = np.cumsum(x[:, None] * y, axis=-1)[..., -1]
    assert (xkern.kernel_matrix(Linear(), x, y) - wanted).std() < (in_order - wanted).std() / 2


@pytest.mark.parametrize("orders", ["CC", "FF"])
def test_every_scale_keeps_its_digits(split, orders):
    """From subnormal coordinates to the largest, wherever the result is normal."""
    rng = np.random.default_rng(0)
    x, y = (rng.uniform(1, 2, (n, 9)).copy(z) for n, z in zip((40, 35), orders, strict=True))
    x[0] = np.nextafter(np.float32(2), np.float32(0))
    for first in [*range(-149, -95, 3), -60, -48, 0, 55, 100, 126, 127]:
        for both in -126, -118, -110, -100, -96, -94, 0, 110, 113, 122:
            if -149 <= both - first <= 127:
                sides = np.ldexp(x, first), np.ldexp(y, both - first)
                sides = [z.astype(np.float32) for z in sides]
                assert abs(relative_errors(*sides)).max() < 3, (first, both)
                assert abs(relative_errors(*sides[::-1])).max() < 3, (first, both)


def test_a_tiny_coordinate_among_others_keeps_its_digits(split):
    x, y = normal(70, 200), np.eye(200, dtype=np.float32)
    for n, size in enumerate([1e-44, 1.2345e-38, 1.2345e-35, 1.2345e-32]):
        x[23 * n, 66 * n] = size
    assert_array_equal(xkern.kernel_matrix(Linear(), x, y), x)
    assert_array_equal(xkern.kernel_matrix(Linear(), y, x), x.T)


@pytest.mark.parametrize("orders", ORDERS)
def test_nan_infinity_and_overflow_reach_only_their_own_pairs(split, orders):
    x, y = (abs(whole_numbers(n, 300)).copy(z) + 1 for n, z in zip((99, 130), orders, strict=True))
    x[-1, 0], x[3, 299], y[-1, 150], y[0, 7] = np.inf, np.nan, -np.inf, np.nan
    x[40], y[40] = 1.001e20, 0.999e20
    with np.errstate(all="ignore"):
        wanted = (x[:, None].astype(float) * y).sum(-1).astype(np.float32)
    np.testing.assert_allclose(xkern.kernel_matrix(Linear(), x, y), wanted, rtol=1e-5)


def test_powers(split):
    x, y = (np.sign(whole_numbers(z, 300)) for z in (37, 150))
    wanted = (x.astype(float) @ y.T / 4 - 3) ** 3
    got = xkern.kernel_matrix(Polynomial(3, 0.25, -3), x, y)
    np.testing.assert_allclose(got, wanted, rtol=4 * EPS)


@pytest.mark.parametrize(("n", "m", "d"), [(700, 900, 200), (401, 309, 1768)])
def test_threads_change_no_bit_within_any_budget(unit, n, m, d):
    x, y = normal(n, d), normal(m, d, "F")
    x[50, 70], y[-1, -1] = 1e-40, np.inf
    assert "AMX" in way(Linear(), x, y)
    for budget in None, 1 << 23, 1 << 17:
        call = functools.partial(xkern.kernel_matrix, Linear(), x, y, max_memory=budget)
        one = call(threads=1)
        np.testing.assert_allclose(one, x.astype(float) @ y.T, atol=2e-4)
        for threads in 2, 16:
            assert_array_equal(call(threads=threads), one)
            found = xkern.explain(call.func, *call.args, threads=threads, max_memory=budget)
            assert found.scratch_bytes <= (budget or np.inf)


def test_a_budget_leaves_the_unit_all_its_threads(unit):
    x, y = normal(2000, 256), normal(2001, 256)
    found = [way(Linear(), x, y, threads=16, max_memory=1 << n) for n in range(17, 25)]
    assert "AMX" in found[-2]
    assert all("on 16 threads" in text for text in found if "AMX" in text)


def test_threads_do_not_change_the_way_of_very_many_features(unit):
    x, y = (np.broadcast_to(normal(1, 1 << 17), (n, 1 << 17)) for n in (4096, 256))
    assert all("AMX" in way(Linear(), x, y, threads=count) for count in (1, 2, 3, 16))


@pytest.mark.parametrize("kernel", [Linear(0.5), Polynomial(2, 0.1, 1)], ids=repr)
def test_training_takes_the_unit_step_after_step(unit, worker, monkeypatch, kernel):
    torch = pytest.importorskip("torch")
    planned = []
    monkeypatch.setattr(_pair_split_plan, "worker", lambda: planned.append(worker) or worker)
    x, y, seed = (torch.from_numpy(normal(*z)) for z in [(600, 400), (500, 400), (600, 500)])
    for _ in range(5):
        leaves = [z.add(0.1).requires_grad_() for z in (x, y)]
        x, y = (z.detach() for z in leaves)
        wide = kernel.gamma * leaves[0].double() @ leaves[1].double().T + kernel.beta
        results = xkern.kernel_matrix(kernel, *leaves), (wide ** getattr(kernel, "degree", 1))
        found = [(z.float(), *torch.autograd.grad(z, leaves, seed.to(z))) for z in results]
        for got, wanted in zip(*found, strict=True):
            assert (got - wanted).abs().max() < 1e-5 * wanted.abs().max()
    assert planned


def test_what_does_not_suit_goes_another_way(unit, monkeypatch):
    x, y = normal(1000, 200), normal(900, 200)
    assert "AMX" in way(Linear(), x, y)
    others = (x,), (x[:9], y), (x[:, :8], y[:, :8]), (x[:, ::2], y[:, ::2]), (x, y.astype(float))
    for points in others:
        assert "AMX" not in way(Linear(), *points)
    monkeypatch.setattr(_amx, "is_granted", lambda: False)
    assert "AMX" not in way(Linear(), x[1:], y)


@pytest.mark.skipif(not X86, reason="it compiles for x86-64")
def test_the_matrix_units_code_compiles_on_a_processor_without_it(tmp_path):
    features = "avx avx2 fma f16c avx512f avx512dq avx512bw avx512vl avx512bf16 amx-tile amx-bf16"
    code = """
        from xkern_numba_cpu import _pair_split

        task = _pair_split.worker()
        assert task.address
        (text,) = task.dispatcher.inspect_asm().values()
        assert text.count("tdpbf16ps") == 6 * (1 + 2 + 2 + 4) and "tilerelease" in text
    """
    target = {"NUMBA_CPU_FEATURES": ",".join(f"+{x}" for x in features.split())}
    run_code(code, env={**target, "NUMBA_CPU_NAME": "generic", "XKERN_CACHE_DIR": tmp_path})
