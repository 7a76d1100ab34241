"""The shortcuts to a kernel matrix: one product on float64 tensor cores, and feature slices."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cuda_emulator import HOPPER, TURING, emulating, needs_emulator
from support.cupy_pairs import GAUSSIAN, LAPLACIAN, LINEAR, cases, force, verify
from support.lopsided import lopsided
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Laplacian, Linear
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_problems import Problem, make_problem
from xkern_cupy_rawkernel import (
    _pair_dots,
    _pair_join,
    _pair_matrix,
    _pair_methods,
    _pair_plan,
    _pair_slices,
)
from xkern_cupy_rawkernel._double_tiles import Tiling
from xkern_cupy_rawkernel._pair_join import Cut

target = cupy_pairs.target

MATERN = Profile("matern52")
CLOUDS = ("normal", "far", "clusters", "duplicates", "tiny sigma", "outlier", "nan")
IN_SLICES = [
    ("matrix", GAUSSIAN, (2, 37, 41, 103, 1), ("normal", "far", "tiny sigma", "outlier", "nan")),
    ("symmetric", LAPLACIAN, (1, 141, 141, 103, 1), ("duplicates", "clusters")),
    ("matrix", Profile("polynomial", 3), (2, 5, 7, 99, 1), ("normal", "nan")),
    ("matmul", Profile("matern52"), (2, 9, 300, 115, 7), ("normal", "nan")),
]
FEW_POINTS = [
    ("matrix", GAUSSIAN, (1, 301, 299, 20_003, 1), ("normal", "far", "clusters", "outlier")),
    ("symmetric", LAPLACIAN, (2, 100, 100, 30_001, 1), ("duplicates", "tiny sigma", "nan")),
    ("matrix", LINEAR, (1, 130, 67, 9000, 1), ("unscaled", "nan")),
    ("matmul", GAUSSIAN, (1, 10, 9, 100_000, 1), ("normal", "duplicates")),
    ("matmul", Profile("tanh"), (1, 40, 700, 5000, 11), ("normal",)),
]


def force_product(monkeypatch, tiling=0, length=None):
    def plan(spec, gpu):
        each = length or spec.sizes["k"]
        cut = Cut(-(-spec.sizes["k"] // each), each)
        return _pair_dots.plan(spec, gpu, _pair_dots._kind(spec).tilings[tiling], cut)

    return force(monkeypatch, plan)


@pytest.fixture(params=["product", "batch"])
def in_slices(request, monkeypatch):
    """Slices of 32 features, in either way. The test must come to them."""
    if request.param == "product":
        made = force_product(monkeypatch, -1, 32)
    else:
        for module in (_pair_methods, _pair_plan):
            monkeypatch.setattr(module, "repays_preparing", lambda *_: True)
        made = force(monkeypatch, lambda spec, gpu: _pair_slices.plan(spec, gpu, Cut(3, 32)))
    yield made
    assert made


@pytest.fixture
def sliced(monkeypatch):
    """The plans that slice the features by choice."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    found, plan = [], _pair_matrix.plan

    def recording(spec):
        made = plan(spec)
        if "slices" in getattr(made, "description", ""):
            found.append(made)
        return made

    monkeypatch.setattr(_pair_matrix, "plan", recording)
    monkeypatch.setattr("xkern_cupy_rawkernel._planners.pair_matrix.plan", recording)
    return found


@pytest.mark.parametrize(
    ("form", "sizes", "dtype", "layouts"),
    [
        ("matrix", (2, 141, 71, 70, 1), "float64", ("contiguous", "contiguous")),
        ("symmetric", (1, 262, 262, 70, 1), "float64", ("contiguous", "contiguous")),
        ("matrix", (1, 132, 76, 101, 1), "float32", ("transposed", "reversed")),
        ("matrix", (1, 33, 131, 9, 1), "float64", ("sliced", "transposed")),
    ],
)
def test_a_matrix_of_dot_products_is_one_product(target, monkeypatch, form, sizes, dtype, layouts):
    made = force_product(monkeypatch, int(dtype == "float32"))
    for cloud in ("unscaled", "nan"):
        problem = make_problem(np.random.default_rng(0), form, LINEAR, sizes, cloud, dtype)
        problem.operands[:2] = map(laid_out, problem.operands, layouts)
        problem.verify(target)
    assert made


@pytest.mark.parametrize("orders", ["CF", "FC"])
@pytest.mark.parametrize("dtypes", ["dd", "fd", "dB"])
def test_tiles_whose_side_is_no_power_of_two(target, monkeypatch, dtypes, orders):
    made, rng = force_product(monkeypatch, 2), np.random.default_rng(0)
    assert _pair_dots._DOUBLE_DOTS[2][:2] == (96, 96)
    x, y = (rng.integers(0, 99, (count, 48)).astype(float) for count in (208, 112))
    arrays = [np.array(z, t, order=o) for z, t, o in zip((x, y), dtypes, orders, strict=True)]
    np.testing.assert_array_equal(target.call(xkern.kernel_matrix, Linear(), *arrays), x @ y.T)
    if dtypes == "dd":
        got = target.call(xkern.kernel_matrix, Linear(), arrays[0])
        np.testing.assert_array_equal(got, x @ x.T)
    assert made


@pytest.mark.gpu
@pytest.mark.parametrize("orders", ["CC", "CF", "FC"])
@pytest.mark.parametrize("dtypes", ["dd", "df", "fd"])
@pytest.mark.parametrize("sizes", [(2500, 2404, 68), (2501, 2403, 67)], ids=["even", "odd"])
def test_large_matrices_of_whole_numbers_are_exact(sizes, dtypes, orders):
    cupy, rng, (n, m, d) = pytest.importorskip("cupy"), np.random.default_rng(0), sizes
    x, y = (rng.integers(-99, 99, (count, d)).astype(float) for count in (n, m))
    arrays = [cupy.array(z, t, order=o) for z, t, o in zip((x, y), dtypes, orders, strict=True)]
    np.testing.assert_array_equal(xkern.kernel_matrix(Linear(2, 3), *arrays).get(), 2 * x @ y.T + 3)
    np.testing.assert_array_equal(xkern.kernel_matrix(Linear(), arrays[0]).get(), x @ x.T)


@pytest.mark.parametrize("symmetric", [False, True])
def test_one_product_fills_just_its_result(target, monkeypatch, symmetric):
    force_product(monkeypatch, 3)
    x = np.random.default_rng(0).integers(-9, 9, (200, 70)).astype(float)
    points, whole = target.array(x), target.array(np.zeros((201, 403)))
    other = None if symmetric else points.copy()
    xkern.kernel_matrix(Linear(), points, other, out=whole[:-1, 1:-2:2].T, backend=target.backend)
    wanted = np.zeros((201, 403))
    wanted[:-1, 1:-2:2] = x @ x.T
    np.testing.assert_array_equal(target.numpy(whole), wanted)


@pytest.mark.parametrize(
    ("form", "profile", "sizes", "dtype", "tiling", "layouts", "per_feature"),
    [
        ("matrix", GAUSSIAN, (2, 70, 37, 150, 1), "float64", 0, ("contiguous",) * 2, False),
        ("symmetric", LAPLACIAN, (1, 133, 133, 41, 1), "float32", 2, ("transposed",) * 2, False),
        ("matrix", MATERN, (1, 35, 18, 299, 1), "float64", 1, ("reversed", "sliced"), True),
        ("matrix", GAUSSIAN, (1, 130, 9, 72, 1), "float16", 3, ("contiguous", "sliced"), True),
    ],
)
def test_distances_from_one_product(
    target, monkeypatch, form, profile, sizes, dtype, tiling, layouts, per_feature
):
    made, rng = force_product(monkeypatch, tiling), np.random.default_rng(0)
    for cloud in CLOUDS:
        problem = make_problem(rng, form, profile, sizes, cloud, dtype, per_feature=per_feature)
        problem.operands[:2] = map(laid_out, problem.operands, layouts)
        problem.verify(target)
    assert made


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("kind", "dtype", "tiling"),
    [(*key, n) for key, kind in _pair_dots._KINDS.items() for n in range(len(kind.tilings))],
)
def test_every_tiling_meets_the_bound(monkeypatch, kind, dtype, tiling):
    profile = LINEAR if kind == "dot" else LAPLACIAN
    force_product(monkeypatch, tiling, 64 if tiling % 2 else None)
    for form, m in ("matrix", 134), ("symmetric", 141):
        clouds = ("unscaled", "nan") if profile is LINEAR else CLOUDS
        verify(
            Target("cupy-rawkernel", "cupy", "cuda"),
            form,
            profile,
            (2, 141, m, 132, 1),
            clouds,
            dtype,
        )


@pytest.mark.gpu
@pytest.mark.parametrize(("stages", "blocks"), [(2, 4), (3, 2)])
def test_a_warp_with_one_block_of_sums_waits_for_its_last_product(monkeypatch, stages, blocks):
    cupy, tiling = pytest.importorskip("cupy"), Tiling(16, 32, 16, 8, 512, stages, blocks)
    force(monkeypatch, lambda spec, gpu: _pair_dots.plan(spec, gpu, tiling, Cut(1, 192)))
    y = cupy.arange(32.0 * 192).reshape(32, 192)
    assert (xkern.kernel_matrix(Linear(), cupy.eye(192), y) == y.T).all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_distances_out_of_range_are_redone(target, monkeypatch, dtype):
    """The first row and the last column give the centre."""
    force_product(monkeypatch, -1, 32)
    rng, huge = np.random.default_rng(0), float(np.finfo(dtype).max)
    for scale in (huge**-0.9, huge**-0.55, 1, huge**0.55, huge / 64):
        problem = make_problem(rng, "matrix", GAUSSIAN, (3, 20, 19, 70, 1), dtype=dtype)
        x, y, _ = problem.operands[:3] = [z * z.dtype.type(scale) for z in problem.operands[:3]]
        x[0, 1, 5] = y[0, 2, 5] = x[1, 0, 40] = y[1, -1, 40] = huge
        x[0, 3, 0], y[0, 4, 1], x[2, 0, 0] = np.inf, -huge, -np.inf
        problem.verify(target)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_the_longest_slices_keep_their_small_terms(target, monkeypatch, dtype):
    def plan(spec, gpu):
        ways = (way.plan for way in _pair_dots.ways(spec, gpu))
        return max(ways, key=lambda plan: plan.args[3].length)()

    force(monkeypatch, plan)
    for d in (64, 128, 512, 1600, 4090, 10_000):
        lopsided(d, dtype, 16).verify(target)


@pytest.mark.cuda_toolchain
@needs_emulator
def test_a_budget_too_small_for_slices_needs_none():
    x = np.ones((1, 50_000), np.float32)
    with emulating(TURING) as name:
        assert xkern.kernel_matrix(Linear(), x, backend=name, max_memory=300) == 50_000


@pytest.mark.parametrize("symmetric", [False, True])
def test_a_join_of_several_pairs_to_a_thread(target, monkeypatch, symmetric):
    force_product(monkeypatch, -1, 32)
    entries, bind = [], _pair_join.bind_to
    monkeypatch.setattr(_pair_join, "bind_to", lambda *a: entries.append(a[2].entry) or bind(*a))
    n = 403 if target.device == "cuda" else 71
    x = np.random.default_rng(0).integers(-9, 9, (n, 70)).astype(float)
    y = x if symmetric else x[:-2] + 1
    got = target.call(xkern.kernel_matrix, Linear(2, 3), x, None if symmetric else y)
    np.testing.assert_array_equal(got, 2 * x @ y.T + 3)
    assert entries[0].endswith("1, 4>")


@pytest.mark.gpu
def test_kernels_that_start_early_see_what_came_before_them():
    """Each call reads what a slow kernel has just written, also in a graph."""
    torch = pytest.importorskip("torch")
    x = torch.randn(1000, 3000, dtype=torch.float64, device="cuda") / 50

    def chain():
        z = x
        for _ in range(3):
            z = xkern.kernel_matrix(Laplacian(3), z, z[:900]) @ x[:900] / 30
            yield xkern.kernel_matmul(Laplacian(3), z, z, z[:, :2])

    wanted = [(result, torch.cuda.synchronize())[0] for result in chain()]
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = list(chain())
    for _ in range(20):
        graph.replay()
        assert all(map(torch.equal, [*chain(), *captured], wanted * 2))


def test_one_cloud_on_both_sides_has_an_exact_diagonal(target, monkeypatch):
    force_product(monkeypatch, -1, 32)
    x = np.random.default_rng(0).normal(size=(2, 20, 70))
    x[1, 3, 3] = np.inf
    points = target.array(x)
    for pick in (np.s_[:], np.s_[:1], np.s_[:, :19], np.s_[:, ::2]):
        got = xkern.kernel_matrix(Laplacian(9), points, points[pick], backend=target.backend)
        with np.errstate(invalid="ignore"):
            wanted = np.exp(-np.linalg.norm(x[:, :, None] - x[pick][:, None], axis=-1) / 9)
        np.testing.assert_allclose(target.numpy(got), wanted, rtol=1e-14)


def test_whole_numbers_of_a_byte_are_read_where_they_lie(target, monkeypatch):
    made = force_product(monkeypatch, -1, 32)
    x, y = np.random.default_rng(0).integers(0, 256, (2, 18, 80), np.uint8)
    got = target.call(xkern.kernel_matrix, Linear(), x, np.asfortranarray(y))
    np.testing.assert_array_equal(got, np.float64(x) @ y.T)
    assert made


@cases(IN_SLICES)
def test_slices_of_the_features_meet_the_bound(target, in_slices, case):
    verify(target, *case)


def test_slices_of_strided_points_with_a_sigma_per_feature(target, in_slices):
    rng, sizes = np.random.default_rng(0), (3, 35, 33, 101, 1)
    problem = make_problem(rng, "matrix", GAUSSIAN, sizes, "unscaled", "float64", per_feature=True)
    problem.operands[:3] = map(laid_out, problem.operands, ("transposed", "reversed", "sliced"))
    problem.verify(target)


@pytest.mark.parametrize("form", ["matrix", "matmul"])
def test_a_budget_allows_fewer_slices_or_none(target, sliced, form):
    problem = make_problem(np.random.default_rng(0), form, GAUSSIAN, (1, 20, 30, 9000, 1))
    for budget in (20_000, 4000):
        dataclasses.replace(problem, max_memory=budget).verify(target)
    (plan,) = sliced
    assert 0 < plan.scratch_bytes <= 20_000


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize(
    ("gpu", "kernel", "sizes", "words"),
    [
        (HOPPER, Linear(), (10, 8000, 4096), "one product"),
        (HOPPER, Laplacian(1), (100, 100, 20_000), "one product"),
        (HOPPER, Linear(), (8192, 8192, 256), "split float16"),
        (TURING, Laplacian(1), (100, 100, 20_000), "tiles of differences, in"),
    ],
)
def test_the_way_suits_the_shape_and_the_card(monkeypatch, gpu, kernel, sizes, words):
    monkeypatch.setattr(type(gpu), "bind", lambda *_, **__: None)
    x, y = (np.empty((count, sizes[2]), np.float32) for count in sizes[:2])
    with emulating(dataclasses.replace(gpu, multiprocessors=132)) as name:
        assert words in str(xkern.explain(xkern.kernel_matrix, kernel, x, y, backend=name))


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize("sizes", [(928, 562, 2062), (315, 1215, 2026), (450, 1140, 1924)], ids=str)
def test_many_long_float64_points_take_no_small_tiles(monkeypatch, sizes):
    monkeypatch.setattr(type(HOPPER), "bind", lambda *_, **__: None)
    tilings, tile_of = set(), _pair_dots.tile_of
    monkeypatch.setattr(_pair_dots, "tile_of", lambda *way: tilings.add(way[1]) or tile_of(*way))
    x, y = (np.empty((count, sizes[2])) for count in sizes[:2])
    with emulating(dataclasses.replace(HOPPER, multiprocessors=132)) as name:
        xkern.explain(xkern.kernel_matrix, Linear(), x, y, backend=name)
    (tiling,) = tilings
    assert min(tiling.rows, tiling.columns) >= 64


def test_a_repeated_call_in_slices_takes_new_numbers(target, in_slices):
    x, y = np.random.default_rng(0).integers(-3, 4, (2, 5, 99)).astype(np.float32)
    squares = ((x[:, None] - y) ** 2).sum(2)
    for number in (16, 24, 32):
        got = target.call(xkern.kernel_matrix, Gaussian(number), x, y)
        np.testing.assert_allclose(got, np.exp(-squares / 2 / number**2), rtol=1e-5)
        got = target.call(xkern.kernel_matrix, Linear(number, 1 - number), x, y)
        np.testing.assert_array_equal(got, number * x @ y.T + (1 - number))
        got = target.call(xkern.kernel_matmul, Gaussian(number), x, y, y[:, 0])
        np.testing.assert_allclose(got, np.exp(-squares / 2 / number**2) @ y[:, 0], atol=1e-5)
    assert len(in_slices) == 3


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@cases(FEW_POINTS)
def test_few_points_with_many_features_are_sliced(sliced, case, dtype):
    form, profile, sizes, clouds = case
    for cloud in clouds:
        problem = make_problem(np.random.default_rng(1), form, profile, sizes, cloud, dtype)
        problem.verify(Target("cupy-rawkernel", "cupy", "cuda"), [0, -1])
    assert sliced


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("d", "length"), [(64, 64), (128, 128), (129, 129), (4096, 2560), (20_000, 160), (20_000, 5664)]
)
def test_sums_whose_roundings_all_go_one_way(monkeypatch, d, length, dtype):
    """Points on a line through the centre, whose products within a side are all positive."""
    force_product(monkeypatch, 0, length)
    x = np.ones((128, d)) * np.geomspace(0.3, 30, 128)[:, None] / d**0.5
    x = np.stack([x, -x], axis=1).reshape(1, 256, -1).astype(dtype)
    operands = [x, x.copy(), np.ones((1, 1), dtype), *[None] * 7]
    for profile in (GAUSSIAN, LAPLACIAN, MATERN):
        problem = Problem("matrix", profile, operands, dtype, dtype)
        problem.verify(Target("cupy-rawkernel", "cupy", "cuda"), slice(None, None, 63))


@pytest.mark.gpu
def test_sums_of_a_sliced_batch_whose_roundings_all_go_one_way(monkeypatch):
    force(monkeypatch, lambda spec, gpu: _pair_slices.plan(spec, gpu, Cut(125, 160)))
    x = np.ones((64, 20_000)) * np.geomspace(0.3, 3, 64)[:, None] / 20_000**0.5
    x = np.stack([x, -x], axis=1).reshape(1, 128, -1).astype(np.float32)
    operands = [x, x.copy(), np.ones((1, 1), np.float32), *[None] * 7]
    problem = Problem("matrix", GAUSSIAN, operands, "float32", "float32")
    problem.verify(Target("cupy-rawkernel", "cupy", "cuda"), slice(None, None, 31))
