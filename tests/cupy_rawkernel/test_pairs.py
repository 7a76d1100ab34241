"""Each source and sink of the pair kernels against higher precision, emulated and on a GPU."""

import dataclasses
import functools

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cuda_emulator import AMPERE, TURING, emulating, needs_emulator
from support.cupy_pairs import GAUSSIAN, LAPLACIAN, LINEAR, cases, verify
from support.lopsided import lopsided
from xkern._ops import kernel_normal, kernel_products, kernel_shortcut
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Linear
from xkern.testing import Target
from xkern.testing._pair_oracle import Pairs
from xkern.testing._pair_problems import Problem, make_problem
from xkern_cupy_rawkernel import (
    _pair_methods,
    _pair_panels,
    _pair_plan,
    _pair_problem,
    _pair_sinks,
)

target, prepared = cupy_pairs.target, cupy_pairs.prepared

# Form, profile and (g, n, m, d, t), with the clouds that each kernel is tried on.
IN_REGISTERS = [
    ("matmul", GAUSSIAN, (2, 140, 700, 3, 1), ("normal", "far", "clusters", "tiny sigma", "nan")),
    ("log", GAUSSIAN, (1, 140, 700, 2, 1), ("normal", "clusters", "nan")),
    ("moment", GAUSSIAN, (1, 130, 600, 3, 2), ("normal", "duplicates", "outlier", "tiny sigma")),
    ("gradient", GAUSSIAN, (2, 130, 140, 3, 1), ("normal", "clusters", "nan")),
    ("matrix", GAUSSIAN, (2, 45, 701, 3, 1), ("normal", "far", "tiny sigma", "nan")),
    ("log", LAPLACIAN, (1, 7, 9000, 2, 1), ("normal",)),
]
ON_TENSOR_CORES = [
    ("matmul", GAUSSIAN, (1, 130, 300, 64, 1), ("normal", "clusters", "outlier", "nan")),
    ("moment", LAPLACIAN, (1, 70, 150, 130, 3), ("clusters", "duplicates", "tiny sigma")),
    ("moment of W", Profile("polynomial", 3), (1, 130, 520, 13, 1), ("unscaled", "nan")),
    ("symmetric", Profile("matern32"), (1, 270, 270, 13, 1), ("clusters",)),
    ("matmul", GAUSSIAN, (2, 70, 150, 3, 20), ("normal", "nan")),
]
IN_FLOAT64 = [
    ("matmul", GAUSSIAN, (2, 130, 170, 37, 70), ("normal", "far", "clusters", "tiny sigma", "nan")),
]
MORE_IN_FLOAT64 = [
    ("symmetric", LAPLACIAN, (1, 261, 261, 130, 1), ("normal", "duplicates")),
    ("matmul", GAUSSIAN, (1, 300, 5000, 257, 1), ("normal", "duplicates", "unscaled", "outlier")),
    ("matmul", GAUSSIAN, (2, 300, 5000, 3, 40), ("normal", "tiny sigma", "nan")),
    ("matmul", Profile("matern52"), (1, 200, 2100, 200, 7), ("normal", "clusters")),
    ("matmul", LINEAR, (1, 200, 2100, 30, 3), ("unscaled", "nan")),
    ("matrix", LINEAR, (2, 301, 703, 300, 1), ("unscaled", "nan")),
    ("matrix", GAUSSIAN, (1, 130, 259, 2048, 1), ("normal", "far", "nan")),
    ("matmul", LAPLACIAN, (2, 300, 700, 9, 1), ("normal", "duplicates")),
    ("log", GAUSSIAN, (2, 300, 5000, 64, 1), ("normal", "far", "outlier", "nan")),
]
ONLY_ON_A_GPU = [
    ("log", GAUSSIAN, (2, 300, 9000, 64, 1), ("normal", "far", "outlier", "nan")),
    ("gradient", GAUSSIAN, (1, 700, 900, 256, 1), ("normal", "duplicates")),
    ("gradient", GAUSSIAN, (2, 300, 9000, 64, 1), ("normal", "clusters", "outlier")),
    ("matmul", Profile("matern52"), (1, 300, 5000, 600, 70), ("normal", "duplicates")),
    ("matrix", LINEAR, (1, 301, 703, 300, 1), ("unscaled", "nan")),
    ("matmul", GAUSSIAN, (1, 300, 5000, 3, 250), ("normal", "tiny sigma")),
    ("moment", GAUSSIAN, (1, 200, 700, 20, 70), ("far", "clusters")),
]
# Form, profile, sizes, dtype, and a budget under which K takes several panels.
KEPT = [
    ("normal", GAUSSIAN, (3, 141, 301, 3, 3), "float32", 720_000),
    ("normal", GAUSSIAN, (1, 301, 301, 3, 3), "float32", 400_000),
    ("normal", GAUSSIAN, (2, 251, 135, 3, 11), "float64", 570_000),
    ("matmul", GAUSSIAN, (2, 251, 135, 3, 11), "float64", 570_000),
]
DEEP = [
    ("normal", GAUSSIAN, (1, 301, 131, 257, 1), "float64"),
    ("normal", LINEAR, (2, 35, 8301, 150, 2), "float64"),
    ("normal", LAPLACIAN, (1, 2101, 67, 150, 30), "float64"),
    ("normal", GAUSSIAN, (1, 131, 261, 150, 140), "float64"),
    ("normal", GAUSSIAN, (1, 131, 261, 520, 4), "float16"),
    ("matmul", GAUSSIAN, (1, 131, 2101, 150, 250), "float64"),
]


@cases(IN_REGISTERS + ON_TENSOR_CORES)
def test_kernels_meet_the_bound(target, prepared, case):
    verify(target, *case)


@pytest.mark.gpu
@cases(ONLY_ON_A_GPU)
def test_long_segments_meet_the_bound(prepared, case):
    verify(Target("cupy-rawkernel", "cupy", "cuda"), *case)


@cases(IN_FLOAT64)
def test_float64_products_meet_the_bound(target, prepared, case):
    verify(target, *case, "float64")


@pytest.mark.gpu
@cases(MORE_IN_FLOAT64)
def test_float64_products_of_other_forms(prepared, case):
    verify(Target("cupy-rawkernel", "cupy", "cuda"), *case, "float64")


def test_float64_products_in_windows_and_out_of_range(target, prepared):
    form, profile, sizes, _ = IN_FLOAT64[0]
    verify(target, form, profile, sizes, ("duplicates",), "float64", max_memory=450_000)
    problem = make_problem(np.random.default_rng(0), form, profile, sizes, dtype="float64")
    x, y = problem.operands[:2]
    x[0, 1, 5] = y[0, 2, 5] = 1e200
    x[0, 3, 0], y[0, 4, 1], x[1, 0, 0] = np.inf, -1e308, 36
    problem.verify(target)


@pytest.mark.gpu
@pytest.mark.parametrize("d", [64, 129, 1024])
def test_float64_sums_whose_roundings_all_go_one_way(prepared, d):
    """Duplicates with equal coordinates, at the edge of the expansion's rule."""
    x = np.ones((128, d)) * np.linspace(1.6, 1.99, 128)[:, None] / d**0.5
    x = np.stack([x, -x], axis=1).reshape(1, 256, d)
    operands = [x, x.copy(), np.ones((1, 1)), *[None] * 7]
    problem = Problem("matrix", GAUSSIAN, operands, "float64", "float64")
    problem.verify(Target("cupy-rawkernel", "cupy", "cuda"), slice(None, None, 9))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("count", [16, 40], ids=["differences", "expansion"])
def test_very_long_sums_keep_their_small_terms(target, prepared, count, dtype):
    for d in (2048, 40_000, 200_000) if target.device == "cuda" else (40_000,):
        lopsided(d, dtype, count).verify(target, slice(1, 15))


@pytest.mark.parametrize("d", [3, 64], ids=["rows", "tiles"])
def test_repeated_calls_pass_their_numbers_by_value(target, prepared, monkeypatch, d):
    rng, call = np.random.default_rng(0), functools.partial(target.call, xkern.kernel_matmul)
    x, y, v = (np.float32(rng.random(s)) / d**0.5 for s in ((130, d), (300, d), (300, 1)))
    numbers = (0.3, 2, 1e-20)
    kernels = [*map(Gaussian, numbers), *(Linear(z, -z / 3) for z in (*numbers, 0, -1.1))]

    def results():
        products = [call(k, x, y, v) for k in kernels[: len(numbers)]]
        return products + [target.call(xkern.kernel_matrix, k, x[:, :3], y[:, :3]) for k in kernels]

    with monkeypatch.context() as patch:
        patch.setattr(kernel_products, "known_result", lambda *_: None)
        wanted = results()
    monkeypatch.setattr(kernel_products, "gather_points", None)
    monkeypatch.setattr(kernel_shortcut, "repeat", None)
    assert all(map(np.array_equal, results(), wanted))


def test_a_repeated_product_may_take_its_type_from_the_vectors(target):
    x, v = np.zeros((5, 3), np.float32), np.ones(5)
    for _ in ("new", "repeated"):
        got = target.call(xkern.kernel_matmul, Gaussian(0.7), x, x, v, compute_dtype="float32")
        np.testing.assert_array_equal(got, 5 * v, strict=True)


def test_the_expansion_at_the_edge_of_its_rule(target, prepared):
    """Duplicates whose products are all positive, so that tensor cores truncate all one way."""
    for d in (64, 1024) if target.device == "cuda" else (64,):
        x = np.ones((128, d)) * np.linspace(1.6, 1.96, 128)[:, None] / d**0.5
        x = np.stack([x, -x], axis=1).reshape(1, 256, d) * (d / 64) ** 0.2
        operands = [x, x, np.ones((1, 1)), *[None] * 4, np.ones((1, 256, 1)), None, None]
        operands = [None if z is None else z.astype(np.float32) for z in operands]
        Problem("matmul", GAUSSIAN, operands, "float32", "float32").verify(target)


@pytest.mark.parametrize(("first", "second"), [(1.0, 0), (1.4143, 0), (1.99, 0), (8.01, 4.8)])
def test_terms_that_tensor_cores_drop_leave_a_margin(target, prepared, first, second):
    """Between two large products, equal ones on either side of the last place that is kept."""
    x, y, v = (np.zeros((256, d), np.float32) for d in (64, 64, 1))
    # These few points are not among those that the centre is taken from.
    rows = [0, 1, 2, 3]
    x[rows] = first * 2.0**-12 * np.array([[0.12], [0.24], [0.49], [0.98]])
    y[1], v[1] = first * 2.0**-12, 1
    x[rows, 0] = y[1, 0] = first
    x[rows, -1], y[1, -1] = second, -second
    pairs = Pairs(GAUSSIAN, (x[rows], y, 1, None, None, None, None), "float32")
    value, bound = pairs.matmul(v)
    got = target.call(xkern.kernel_matmul, Gaussian(1), x, y, v)
    assert (abs(got[rows] - value) / bound).max() <= 0.6


@pytest.mark.parametrize("sizes", [(1, 130, 600, 3, 2), (1, 30, 70, 40, 1)], ids=["rows", "tiles"])
def test_infinitely_far_points_add_nothing_to_a_moment(target, sizes):
    problem = make_problem(np.random.default_rng(0), "moment", GAUSSIAN, sizes)
    problem.verify_with_far_points(target, np.inf)


@pytest.mark.parametrize(("d", "tile"), [(2, 256), (64, 128)], ids=["rows", "tiles"])
def test_log_sums_follow_offsets_that_leap(target, prepared, monkeypatch, d, tile):
    """One segment of six tiles, whose offsets step up or down or leave the range."""
    monkeypatch.setattr(_pair_problem, "_segment_length", lambda *_: 6 * tile)
    inf, huge = np.inf, 3e38
    steps = [
        (0, 0, 0, 0, 0, 0),
        (0, 1, 2, 3, 4, 5),
        (-9, 0, -200, 0, 9, 0),
        (-300, -300, -200, -100, -100, 0),
        (-inf, -inf, 0, -inf, 0, -1e30),
        (-1e10, -1e10, 0, 0, -huge, 0),
        (1e11, 1e11, 1e11, 1e20, 1e20, 0),
        (-huge, -huge, -2.5e38, -huge, -inf, -huge),
        (0, 0, huge, 0, 0, 0),
        (0, 0, inf, 0, 0, 0),
        (0, 0, np.nan, 0, 0, 0),
        (-inf,) * 6,
    ]
    rng, m = np.random.default_rng(0), 6 * tile - 70
    problem = make_problem(rng, "log", GAUSSIAN, (len(steps), 40, m, d, 1))
    x, y, *rest = problem.operands
    rest[3] = (np.repeat(steps, tile, axis=1)[:, :m] + rng.normal(size=m)).astype(np.float32)
    x[0, 20], y[0, 300], y[2, 600] = 1e20, 1e20, -1e20
    dataclasses.replace(problem, operands=[x, y, *rest]).verify(target)


def test_unaligned_rows_are_dealt_among_blocks(target):
    """One whole group of 512 rows and a short one, with each row out of line by another amount."""
    verify(target, "matrix", GAUSSIAN, (1, 530, 771, 3, 1), ("normal",))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("m", [168, 170, 257])
@pytest.mark.parametrize("symmetric", [False, True])
def test_a_tile_with_few_columns_writes_only_those(target, prepared, dtype, m, symmetric):
    """The rows of the result are aligned, and there is a gap after each."""
    x, y = (np.random.default_rng(n).integers(-3, 4, (n, 40)).astype(dtype) for n in (m, 141))
    y = x if symmetric else y
    wanted = np.full((len(y) + 1, 384), 7, dtype)
    whole, left = target.array(wanted.copy()), target.array(y)
    right = None if symmetric else target.array(x)
    xkern.kernel_matrix(Linear(), left, right, out=whole[:-1, :m], backend=target.backend)
    wanted[:-1, :m] = y @ x.T
    np.testing.assert_array_equal(target.numpy(whole), wanted)


def test_windows_under_a_budget(target, prepared):
    verify(target, "matmul", GAUSSIAN, (2, 130, 300, 64, 1), ("clusters",), max_memory=140_000)
    verify(target, "moment", GAUSSIAN, (1, 3, 20_000, 3, 2), ("normal",), max_memory=450)


def test_many_vectors_keep_tiny_entries_and_infinities(target, prepared):
    x, y = np.zeros((2, 70, 3), np.float32), np.zeros((2, 150, 3), np.float32)
    y[..., 0] = np.linspace(0, 12, 150)
    v = np.tile(np.eye(150, 20, -130, np.float32), (2, 1, 1))
    v[1, 0, :2] = np.inf, -np.inf
    wanted = np.exp(-0.5 * y[:, None, :, 0].astype(float) ** 2).repeat(70, 1) @ v
    got = target.call(xkern.kernel_matmul, Gaussian(1), x, y, v)
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize(
    ("gpu", "words"), [(TURING, "tiles of differences"), (AMPERE, "tensor cores")], ids=["75", "80"]
)
def test_the_method_suits_the_card(monkeypatch, gpu, words):
    monkeypatch.setattr(type(gpu), "bind", lambda *_, **__: None)
    x, v = np.zeros((2000, 300), np.float32), np.zeros((2000, 100), np.float32)
    with emulating(gpu) as name:
        plan = xkern.explain(xkern.kernel_matmul, Gaussian(1), x, x, v, backend=name)
    assert words in str(plan)


def test_each_problem_of_a_batch_gets_its_own_verdict(target, prepared, monkeypatch):
    monkeypatch.setattr(_pair_plan, "_repair_limit", lambda _: 20)
    monkeypatch.setattr(_pair_problem, "_survey", lambda *_: _pair_problem.Survey(3, 64))
    rng = np.random.default_rng(0)
    spread, tight = (
        make_problem(rng, "moment", LAPLACIAN, (1, 70, 150, 130, 3), cloud)
        for cloud in ("normal", "clusters")
    )
    pairs = zip(spread.operands, tight.operands, strict=True)
    operands = [None if x is None else np.concatenate([x, y]) for x, y in pairs]
    dataclasses.replace(spread, operands=operands).verify(target)


@pytest.fixture
def panels(prepared, monkeypatch):
    """The descriptions of the plans that keep K."""
    found, plan = [], _pair_panels.plan

    def recording(*arguments):
        made = plan(*arguments)
        found.append(made.description)
        return made

    monkeypatch.setattr(_pair_panels, "plan", recording)
    return found


@pytest.mark.parametrize("case", KEPT, ids=["batches", "rows", "normal", "matmul"])
def test_products_with_a_kept_panel(target, panels, monkeypatch, case):
    form, profile, sizes, dtype, budget = case
    monkeypatch.setattr(_pair_panels, "_pays", lambda *_: True)
    monkeypatch.setattr(_pair_sinks, "DOUBLE_VECTORS", 8)
    monkeypatch.setattr(_pair_methods, "DOUBLE_VECTORS", 8)
    verify(target, form, profile, sizes, ("nan",), dtype)
    problem = make_problem(np.random.default_rng(0), form, profile, sizes, dtype=dtype)
    # With this sigma, no entry underflows to meet the infinity.
    problem.operands[2][:], problem.operands[7][0, -1, 1] = 2, np.inf
    dataclasses.replace(problem, max_memory=budget).verify(target)
    assert [text.endswith("one panel") for text in panels] == [True, False]


@pytest.mark.gpu
@pytest.mark.parametrize("case", DEEP, ids=[f"{x[0]}-t{x[2][4]}" for x in DEEP])
def test_deep_points_keep_their_kernel(panels, case):
    form, profile, sizes, dtype = case
    problem = make_problem(np.random.default_rng(0), form, profile, sizes, dtype=dtype)
    problem.verify(Target("cupy-rawkernel", "cupy", "cuda"))
    assert panels


@pytest.mark.gpu
def test_panels_and_all_beside_them_take_a_gibibyte_at_most():
    x = pytest.importorskip("cupy").empty((32_768, 2048))
    plan = xkern.explain(xkern.kernel_matmul, Gaussian(1), x, x, x)
    assert 0 < plan.scratch_bytes <= (1 << 30) + 256


@pytest.mark.parametrize(("pays", "t"), [(True, 3), (False, 1)])
def test_a_normal_product_is_fused_only_if_it_is_taken(target, prepared, monkeypatch, pays, t):
    for name, value in {"_on_host": lambda _: False, "_DEEP": 3}.items():
        monkeypatch.setattr(kernel_normal, name, value)
    monkeypatch.setattr(_pair_panels, "_pays", lambda *_: pays)
    problem = make_problem(np.random.default_rng(0), "normal", GAUSSIAN, (1, 141, 301, 3, t))
    x, y, sigma, *_, v, w, _ = problem.operands
    k, arrays = Gaussian(sigma.item()), map(target.array, (x, y, v, w))
    options = {"backend": target.backend, "max_memory": 1 << 20}
    plan = xkern.explain(xkern.kernel_normal_matmul, k, *arrays, **options)
    assert plan.primitive == ("pair_normal" if pays else "pair_matmul")
    problem.check([target.call(xkern.kernel_normal_matmul, k, x, y, v, w, max_memory=1 << 20)])
