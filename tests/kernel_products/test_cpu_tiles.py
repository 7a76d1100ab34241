"""How numba-cpu cuts up the pair primitives, at sizes that the conformance suite does not reach."""

import dataclasses

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support.processes import run_code
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Linear
from xkern.testing import Target
from xkern.testing._drawing import laid_out
from xkern.testing._pair_oracle import Pairs
from xkern.testing._pair_problems import Problem, make_problem
from xkern_numba_cpu import _pair_choice, _pair_plan, _pair_problem, _simd
from xkern_numba_cpu._planners import pair_gradient, pair_normal

GAUSSIAN, LAPLACIAN = Profile("gaussian"), Profile("laplacian")
TARGET = Target("numba-cpu", "numpy", "cpu")


@pytest.fixture
def replanned(monkeypatch):
    monkeypatch.setattr("xkern._dispatch._runners", {})
    return monkeypatch


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [511, 512, 1024])
@pytest.mark.parametrize("size", [1.01, 65])
def test_the_longest_runs_of_the_expansion_keep_the_bound(size, d, dtype):
    """Each `run` of products is lost beside a pair's large ones. The centre is 0."""
    large = np.sqrt([0.7502 * size, 0.2501 * size])
    lost = 0.49 * np.spacing(np.array(large @ (large * [1, -1]), dtype))
    x, y = np.zeros((2, 1, 600, d), dtype)
    for row, run in enumerate((1, 16, 32, 64, 128, 256)):
        x[0, row] = y[0, row] = np.sqrt(lost / run)
        x[0, row, :2], y[0, row, :2] = large, large * [1, -1]
    assert "expansion" in str(xkern.explain(xkern.kernel_matrix, Gaussian(1), x, y))
    operands = [x, y, np.ones((1, 1), dtype), *[None] * 7]
    Problem("matrix", GAUSSIAN, operands, dtype, dtype).verify(TARGET, list(range(6)))


@pytest.mark.parametrize("form", ["matrix", "symmetric"])
@pytest.mark.parametrize(("n", "m", "d"), [(1300, 90, 40), (700, 700, 300), (1100, 600, 24)])
def test_a_matrix_may_be_cut_between_any_two_groups(replanned, form, n, m, d):
    """The first points are a tight cluster, in whose group the expansion is given up."""
    replanned.setattr(_pair_choice, "_dots_pay", lambda _: False)
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((count, d), np.float32) / d**0.5 for count in (n, m))
    x[:50] += 9
    y[:50] += 9
    points = x, y if form == "matrix" else x
    one, tiling = xkern.kernel_matrix(Gaussian(1), *points, threads=1), _pair_plan._tiling

    def finest(problem, *rest):
        assert problem.group < problem.j
        return dataclasses.replace(tiling(problem, *rest), segment=problem.group)

    np.testing.assert_array_equal(xkern.kernel_matrix(Gaussian(1), *points, threads=16), one)
    replanned.setattr(_pair_plan, "_tiling", finest)
    np.testing.assert_array_equal(xkern.kernel_matrix(Gaussian(1), *points, threads=2), one)
    operands = *points, 1, None, None, None, None
    Pairs(GAUSSIAN, operands, "float32").matrix().verify(one, "float32")


def test_a_matrix_with_few_panels_has_work_for_most_threads(replanned):
    replanned.setattr(_pair_choice, "_dots_pay", lambda _: False)
    x, y = np.zeros((4000, 256), np.float32), np.zeros((48, 256), np.float32)
    way = xkern.explain(xkern.kernel_matrix, Gaussian(1), x, y, threads=32).description
    assert int(way.split()[-2]) >= 16


def test_a_small_budget_keeps_the_expansion_of_many_features():
    x = np.zeros((2000, 1000), np.float32)
    found = xkern.explain(xkern.kernel_matmul, Gaussian(1), x, x, x[:, 0], max_memory=10**6)
    assert "expansion" in str(found)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("rows", [49, 64, 65])
def test_a_last_panel_with_few_rows(replanned, rows, dtype):
    replanned.setattr(_pair_choice, "_dots_pay", lambda _: False)
    rng = np.random.default_rng(0)
    for form in "matrix", "symmetric", "matmul", "log":
        for cloud in "far", "duplicates", "nan":
            make_problem(rng, form, GAUSSIAN, (1, rows, rows, 530, 2), cloud, dtype).verify(TARGET)


@pytest.mark.parametrize("d", [3, 66])
@pytest.mark.parametrize("form", ["matmul", "log", "moment", "gradient", "symmetric"])
def test_whole_tiles_and_several_segments(form, d):
    rng = np.random.default_rng(0)
    sizes = (1, 5000 if form == "gradient" else 1530, 4200, d, 1)
    problem = make_problem(rng, form, GAUSSIAN, sizes, offsets=form == "log")
    problem.verify_sample(TARGET, rng)


@pytest.mark.parametrize(("d", "cloud"), [(2, "normal"), (18, "duplicates"), (18, "clusters")])
def test_a_gradient_in_many_steps_of_deep_bands(replanned, d, cloud):
    small = {"_MOST_ROWS": 48, "_FEWEST_BANDS": 2, "_MOST_BANDS": 2, "_STEP_BYTES": 0}
    for name, value in {**small, "BLOCKS_PER_FLUSH": 1, "_BAND_BYTES": 0}.items():
        replanned.setattr(pair_gradient, name, value)
    rng = np.random.default_rng(0)
    for form, profile, (n, m) in [
        ("gradient", GAUSSIAN, (230, 150)),
        ("gradient", LAPLACIAN, (150, 230)),
        ("gradient 2", GAUSSIAN, (150, 230)),
        ("gradient of W", Profile("polynomial", 2), (150, 230)),
    ]:
        make_problem(rng, form, profile, (3, n, m, d, 2), cloud).verify(TARGET)


@pytest.mark.parametrize("form", ["matmul", "log", "moment", "symmetric"])
def test_steps_change_no_bit(replanned, form):
    sizes = (2, 1100, 1100, 18, 1) if form == "symmetric" else (3, 40, 7000, 18, 2)
    rng = np.random.default_rng(0)
    problem = make_problem(rng, form, GAUSSIAN, sizes, "duplicates", offsets=form == "log")
    whole = problem.solve(TARGET)
    replanned.setattr("xkern._dispatch._runners", {})
    replanned.setattr(_pair_plan, "STEP_COST", 1000)
    for got, wanted in zip(problem.solve(TARGET), whole, strict=True):
        np.testing.assert_array_equal(got, wanted)


@pytest.mark.parametrize("form", ["matmul", "matrix", "symmetric"])
@pytest.mark.parametrize("profile", [LAPLACIAN, Profile("polynomial", 1)], ids=lambda p: p.name)
def test_short_blocks_of_transposed_points(form, profile):
    rng = np.random.default_rng(0)
    problem = make_problem(rng, form, profile, (1, 75, 1100, 901, 9), "duplicates")
    operands = [z if z is None or z.ndim < 3 else z.mT.copy().mT for z in problem.operands]
    dataclasses.replace(problem, operands=operands).verify_sample(TARGET, rng)


@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("layout", ["offset", "transposed", "sliced", "reversed"])
def test_packing_in_place_and_through_a_buffer(replanned, layout, dtype):
    replanned.setattr(_pair_choice, "_dots_pay", lambda _: False)
    rng, linear = np.random.default_rng(0), Profile("polynomial", 1)
    problem = make_problem(rng, "matrix", linear, (1, 53, 77, 301, 1), dtype=dtype)
    problem.operands[:2] = (laid_out(z, layout) for z in problem.operands[:2])
    problem.verify(TARGET)


def test_a_normal_product_in_many_steps_of_deep_bands(replanned):
    replanned.setattr(pair_normal, "_pays", lambda _: True)
    small = {"_FEWEST_ROWS": 16, "_KEPT_BYTES": 0, "_MOST_BANDS": 2, "STEP_COST": 1}
    for name, value in {**small, "_STEP_BYTES": 80_000}.items():
        replanned.setattr(pair_normal, name, value)
    rng = np.random.default_rng(0)
    make_problem(rng, "normal", GAUSSIAN, (3, 250, 1100, 2, 2)).verify(TARGET)


def test_a_normal_product_with_many_vectors_is_composed():
    make_problem(np.random.default_rng(0), "normal", GAUSSIAN, (2, 30, 50, 2, 40)).verify(TARGET)


@pytest.mark.parametrize("form", ["gradient", "moment"])
@pytest.mark.parametrize("vectors", [1025, 3100])
def test_a_gradient_with_very_many_vectors(form, vectors):
    rng = np.random.default_rng(0)
    for n, cloud in (3, "normal"), (70, "duplicates"):
        make_problem(rng, form, GAUSSIAN, (2, n, 75, 20, vectors), cloud).verify(TARGET)


def test_threads_change_no_bit_of_a_gradient():
    torch = pytest.importorskip("torch")
    generator = torch.Generator().manual_seed(0)
    shapes = (1500, 20), (1300, 20), (1300,), (20,)
    x, y, v, sigma = leaves = [torch.rand(s, generator=generator).requires_grad_() for s in shapes]
    one, two = (
        torch.autograd.grad(
            xkern.kernel_matmul(xkern.kernels.Gaussian(sigma + 1), x, y, v, threads=n).sum(), leaves
        )
        for n in (1, 2)
    )
    assert all(map(torch.equal, one, two))


def test_a_gradient_over_its_budget_is_composed():
    problem = make_problem(np.random.default_rng(0), "gradient 2", GAUSSIAN, (1, 200, 300, 20, 1))
    dataclasses.replace(problem, max_memory=100_000).verify(TARGET)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["matern32", "matern52"])
def test_a_matern_kernel_where_its_exponential_underflows(name, dtype):
    problem = make_problem(np.random.default_rng(0), "matrix", Profile(name), (1,) * 5, dtype=dtype)
    edge = -np.log(np.finfo(dtype).tiny) + np.linspace(-3, 20, 100, dtype=dtype)
    y = edge[None, :, None] / (3 if name == "matern32" else 5) ** 0.5
    operands = [0 * y[:, :1], y, np.ones((1, 1), dtype), *problem.operands[3:]]
    dataclasses.replace(problem, operands=operands).verify(TARGET)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["matern32", "matern52"])
def test_a_matern_kernel_is_zero_at_an_infinite_distance(name, dtype):
    problem = make_problem(np.random.default_rng(0), "matrix", Profile(name), (1,) * 5, dtype=dtype)
    y = np.array([0, np.inf, -np.inf, np.nan], dtype)[None, :, None]
    problem = dataclasses.replace(problem, operands=[y[:, :1], y, *problem.operands[2:]])
    expected = Pairs(problem.profile, problem.operands[:7], dtype).matrix()
    for matrix in (expected.value, *problem.solve(TARGET)):
        np.testing.assert_array_equal(matrix, [[[1, 0, 0, np.nan]]])
    problem.verify(TARGET)


def test_a_processor_with_two_lanes():
    run_code(
        """
        import numpy as np
        from xkern._primitives.pairs import Profile
        from xkern.testing import Target
        from xkern.testing._pair_problems import make_problem

        rng, sizes = np.random.default_rng(0), (1, 41, 70, 19, 1)
        problem = make_problem(rng, "gradient 2", Profile("gaussian"), sizes, "far", "float64")
        problem.verify(Target("numba-cpu", "numpy", "cpu"))
        linear, sizes = Profile("polynomial", 1), (1, 5, 7, 99, 1)
        problem = make_problem(rng, "matrix", linear, sizes, dtype="float64")
        problem.verify(Target("numba-cpu", "numpy", "cpu"))
        """,
        env={"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": ""},
    )


@pytest.mark.parametrize("paired", [False, True], ids=["plain", "paired"])
def test_the_expansion_at_the_edge_of_its_rule(replanned, paired):
    """Equal coordinates round one way. Both products run, whichever suits this processor."""
    if paired and not (_simd.X86 and _simd.VECTOR_BYTES == 32 and "+fma" in _simd._FEATURES):
        pytest.skip("the paired product is written for AVX2")
    replanned.setattr(_pair_problem, "SEPARATE_ADDERS", paired)
    rng = np.random.default_rng(0)
    for d, scale in [(17, 1), (64, 1), (127, 1), (128, 3), (259, 1)]:
        problem = make_problem(rng, "matrix", GAUSSIAN, (1, 128, 128, d, 1))
        x = np.ones((64, d)) * np.linspace(0.1, 1.96, 64)[:, None] * scale / d**0.5
        x = np.stack([x, -x], axis=1).reshape(1, 128, d).astype(np.float32)
        operands = [x, x, np.ones((1, 1), np.float32), *problem.operands[3:]]
        dataclasses.replace(problem, operands=operands).verify(TARGET)


@pytest.mark.parametrize("kernel", [xkern.kernels.Gaussian, xkern.kernels.Laplacian])
@pytest.mark.parametrize("scale", [0.01, 3])
def test_an_expanded_diagonal_is_exact(kernel, scale):
    x = np.random.default_rng(0).normal(size=(203, 40)).astype(np.float32) * scale
    assert (xkern.kernel_matrix(kernel(1), x).diagonal() == 1).all()
    x[5, 1], x[77, 2], x[202, 0] = np.nan, 1e30, np.inf
    wanted = np.where(np.isfinite(x).all(1), 1, np.nan)
    np.testing.assert_array_equal(xkern.kernel_matrix(kernel(1), x).diagonal(), wanted)


def test_threads_change_no_bit_of_a_symmetric_matrix_with_repairs():
    x = np.random.default_rng(0).standard_normal((100, 100))
    x[60, 0] = np.nan
    one, *others = (xkern.kernel_matrix(Gaussian(9), x, threads=n) for n in (1, 2, 5))
    for other in others:
        np.testing.assert_array_equal(one, other)


def test_an_infinite_last_row_gives_an_infinite_normal_product():
    x, y = np.ones((3, 256), np.float32), np.ones((2, 256), np.float32)
    x[2, 0] = np.inf
    got = xkern.kernel_normal_matmul(Linear(), x, y, y[:, 0], backend="numba-cpu")
    np.testing.assert_array_equal(got, [np.inf, np.inf])


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("d", [3, 20])
def test_a_narrow_matrix_is_transposed_as_it_is_written(d, dtype):
    lanes = _simd.VECTOR_BYTES // np.dtype(dtype).itemsize
    rng = np.random.default_rng(0)
    for n, m in (1001, lanes + 1), (770, 2 * lanes + 1):
        x, y = (rng.normal(size=(count, d)).astype(dtype) for count in (n, m))
        assert f"× {m} on" in str(xkern.explain(xkern.kernel_matrix, Gaussian(3), x, y))
        framed = np.full((n + 2, m + 2), 7, dtype)
        xkern.kernel_matrix(Gaussian(3), x, y, out=framed[1:-1, 1:-1])
        np.testing.assert_array_equal(framed[1:-1, 1:-1], xkern.kernel_matrix(Gaussian(3), x, y))
        assert np.count_nonzero(framed == 7) == framed.size - n * m
        for cloud in "normal", "duplicates", "nan":
            make_problem(rng, "matrix", GAUSSIAN, (2, n, m, d, 1), cloud, dtype).verify(TARGET)


@pytest.mark.parametrize("form", ["matmul", "log", "moment"])
def test_few_rows_share_short_segments(replanned, form):
    replanned.setattr(_pair_choice, "_dots_pay", lambda _: False)
    rng, (n, m, d) = np.random.default_rng(0), (40, 1501, 130)
    x, y = (rng.standard_normal((count, d), np.float32) for count in (n, m))
    arguments = Gaussian(9), x, y, y[:, 0]
    assert "× 768 on" in str(xkern.explain(xkern.kernel_matmul, *arguments))
    one, seven = (xkern.kernel_matmul(*arguments, threads=count) for count in (1, 7))
    np.testing.assert_array_equal(one, seven)
    for cloud in "normal", "duplicates", "clusters":
        problem = make_problem(rng, form, GAUSSIAN, (1, n, m, d, 2), cloud, offsets=form == "log")
        problem.verify(TARGET)
