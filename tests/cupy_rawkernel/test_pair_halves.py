"""Matrices of dot products from half-precision points, on Hopper's tensor cores."""

import dataclasses
import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")

from ml_dtypes import bfloat16

import xkern
from support import cupy_pairs
from support.cuda_emulator import AMPERE, HOPPER, emulating, needs_emulator
from support.cupy_halves import (
    SMALLEST,
    TILINGS,
    UNEVEN,
    drawn,
    force_halves,
    halves,
    of_points,
    padded,
    spoil_bfloat16,
    turned,
)
from xkern._primitives.pairs import Profile
from xkern.kernels import Linear
from xkern.testing._drawing import laid_out
from xkern_cupy_rawkernel import _pair_halves, _pair_panels
from xkern_cupy_rawkernel._half_tiles import Tiling

target = cupy_pairs.target


ARRANGEMENTS = [(padded, padded), (turned, turned), (padded, turned), (turned, padded)]


@pytest.mark.parametrize(
    ("tiling", "arrangement"),
    [
        *zip(TILINGS, itertools.cycle([*ARRANGEMENTS, ARRANGEMENTS[1]])),
        *zip(UNEVEN, itertools.cycle(ARRANGEMENTS[::3])),
    ],
)
def test_each_tiling_meets_the_bound(target, monkeypatch, tiling, arrangement):
    """The ring goes round, and the last tile, strip and chunk are ragged."""
    made = force_halves(monkeypatch, tiling)
    problem = drawn((1, tiling.rows + 21, tiling.columns + 72, 4 * 64 + 11), "nan")
    problem.operands[:2] = (f(z) for f, z in zip(arrangement, problem.operands, strict=False))
    problem.verify(target)
    assert made[0].scratch_bytes == 0


@pytest.mark.parametrize(
    ("tiling", "arrange", "length"),
    [
        (Tiling(64, 64, 3, 1, 2, 2), turned, None),
        (Tiling(64, 64, 3, 1, 1, 2), padded, 384),
        (Tiling(64, 80, 3, 1, 4, 2), padded, None),
        (Tiling(64, 96, 3, 1, 3, 1), padded, 384),
        (Tiling(64, 64, 3, 1, 2, 4), turned, 384),
    ],
)
def test_blocks_copy_points_for_each_other(target, monkeypatch, tiling, arrange, length):
    """With three tiles on each side, some blocks of a cluster have none."""
    force_halves(monkeypatch, tiling, length)
    problem = drawn((1, 130, 2 * tiling.columns + 8, 650), "nan")
    problem.operands[:2] = map(arrange, problem.operands[:2])
    problem.verify(target)


@pytest.mark.parametrize("form", ["matrix", "matmul"])
@pytest.mark.parametrize("tiling", [SMALLEST, UNEVEN[0], UNEVEN[3]])
@halves
def test_the_clouds_change_places(target, monkeypatch, form, tiling, dtype):
    """The numbers of a matrix come as arrays, and those of `Linear` by value."""
    made = force_halves(monkeypatch, tiling, planner=_pair_halves.plan_exchanged)
    drawn((2, 91, 136, 256), "nan", form, dtype=dtype).verify(target)
    x, y = (np.random.default_rng(n).integers(-3, 4, (n, 256)) for n in (90, 40))
    points = [target.array(z.astype(dtype)) for z in (x, y)]
    ones = target.array(np.ones(len(y), dtype))
    for _ in range(3):
        got = xkern.kernel_matrix(Linear(2, 3), *points, backend=target.backend)
        np.testing.assert_array_equal(target.numpy(got), (2 * x @ y.T + 3).astype(dtype))
        got = xkern.kernel_matmul(Linear(2, 3), *points, ones, backend=target.backend)
        np.testing.assert_array_equal(target.numpy(got), (2 * x @ y.T + 3).sum(1).astype(dtype))
    assert all("transposed" in plan.description for plan in made)


@pytest.mark.parametrize("layout", ["contiguous", "offset", "transposed", "reversed", "sliced"])
@halves
def test_points_that_are_not_aligned_are_copied(target, monkeypatch, layout, dtype):
    """The result's rows are not aligned either."""
    made = force_halves(monkeypatch)
    problem = drawn((2, 19, 77, 37), dtype=dtype)
    problem.operands[:2] = (laid_out(z, layout) for z in problem.operands[:2])
    problem.verify(target)
    assert "copies" in made[0].description


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_a_symmetric_matrix_has_one_copy(target, monkeypatch, layout):
    made = force_halves(monkeypatch)
    x = np.random.default_rng(0).integers(-3, 4, (2, 71, 63))
    points = laid_out(x.astype(bfloat16), layout)
    for clouds in (points,), (points, laid_out(points.copy(), layout)):
        got = target.call(xkern.kernel_matrix, Linear(), *clouds)
        np.testing.assert_array_equal(got, (x @ x.mT).astype(bfloat16))
    assert 2 * made[0].scratch_bytes == made[1].scratch_bytes > 0


@pytest.mark.parametrize("d", [136, 131])
@pytest.mark.parametrize(("n", "m", "length"), [(1, 72, None), (70, 1, None), (9, 67, 64)])
@halves
def test_a_batch_shares_one_cloud_or_lies_inside_the_points(
    target, monkeypatch, n, m, d, length, dtype
):
    force_halves(monkeypatch, length=length)
    rng = np.random.default_rng(0)
    x, y = rng.integers(-3, 4, (n, 3, d)).swapaxes(0, 1), rng.integers(-3, 4, (m, d))
    for left, right in ((x, y), (y, x)):
        got = target.call(
            xkern.kernel_matrix, Linear(2, 3), *(z.astype(dtype) for z in (left, right))
        )
        np.testing.assert_array_equal(got, (2 * left @ right.mT + 3).astype(dtype))


@pytest.mark.parametrize(
    ("band", "blocks"), [(1, 2), (2, 2), (3, 2), (5, 2), (6, 2), (2, 132), (3, 52)]
)
def test_tiles_are_taken_in_bands(target, monkeypatch, band, blocks):
    """There are five tiles across, and three problems, tiles down and slices."""
    force_halves(monkeypatch, length=64, blocks=blocks)
    monkeypatch.setattr(_pair_halves, "_BAND_COLUMNS", 64 * band)
    x, y = (np.random.default_rng(n).integers(-3, 4, (3, n, 136)) for n in (129, 257))
    got = target.call(xkern.kernel_matrix, Linear(), x.astype(bfloat16), y.astype(bfloat16))
    np.testing.assert_array_equal(got, (x @ y.mT).astype(bfloat16))


@pytest.mark.parametrize("profile", [Profile("tanh"), Profile("polynomial", 3)])
@pytest.mark.parametrize("length", [None, 64])
def test_the_profile_follows_the_sum(target, monkeypatch, profile, length):
    force_halves(monkeypatch, length=length)
    drawn((2, 20, 24, 136), profile=profile).verify(target)


@halves
def test_a_product_keeps_the_matrix_in_float32(target, monkeypatch, dtype):
    made = force_halves(monkeypatch)
    drawn((1, 70, 67, 256), form="matmul", dtype=dtype).verify(target)
    assert made


@pytest.mark.parametrize(
    "view", [lambda z: z[:20, :24], lambda z: z[1:21, 3:27], lambda z: z.T[:20, :24]]
)
@pytest.mark.parametrize("planner", [_pair_halves.plan, _pair_halves.plan_exchanged])
def test_only_the_result_is_written(target, monkeypatch, view, planner):
    force_halves(monkeypatch, planner=planner)
    x, y = (np.random.default_rng(0).integers(-3, 4, (n, 16)).astype(bfloat16) for n in (20, 24))
    wanted = np.full((40, 40), 7, bfloat16)
    whole = target.array(wanted.copy())
    xkern.kernel_matrix(
        Linear(), *map(target.array, (x, y)), out=view(whole), backend=target.backend
    )
    view(wanted)[...] = x.astype(float) @ y.astype(float).T
    np.testing.assert_array_equal(target.numpy(whole), wanted)


@halves
def test_a_long_symmetric_matrix_is_exactly_so(target, monkeypatch, dtype):
    """Nearly all of a sum cancels, so that its roundings show in the result."""
    force_halves(monkeypatch, TILINGS[-4])
    x = np.random.default_rng(0).uniform(1, 2, (80, 2048))
    x[:, 1024:] = x[:, :1024] * np.resize([1, -1], (80, 1))
    got = target.call(xkern.kernel_matrix, Linear(), x.astype(dtype))
    np.testing.assert_array_equal(got, got.T)


@pytest.mark.parametrize(
    ("tiling", "d"),
    [
        (SMALLEST, 576),
        (SMALLEST, 1024),
        (SMALLEST, 20_000),
        (TILINGS[0], 2048),
        (TILINGS[2], 2048),
        (UNEVEN[0], 2048),
    ],
)
def test_terms_that_tensor_cores_cut_off_stay_within_the_bound(target, monkeypatch, tiling, d):
    """A large term comes first and cancels last. Each other one is just too small to count."""
    force_halves(monkeypatch, tiling)
    x, y = np.ones((tiling.rows, d)), np.full((8, d), 0.99 * 2.0**-25)
    y[:, 0], y[:, -1] = 1, -1
    of_points(x, y).verify(target)


@pytest.mark.parametrize("degree", [1, 2, 3, 8])
@pytest.mark.parametrize("d", [128, 576])
def test_so_do_their_powers(target, monkeypatch, degree, d):
    force_halves(monkeypatch, TILINGS[4])
    x, y = np.ones((130, d)), np.full((8, d), 0.99 * 2.0**-25)
    y[:, 0] = 1
    of_points(x, y, 1, Profile("polynomial", degree), "float32").verify(target)


@pytest.mark.parametrize("arrange", [padded, turned])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("huge", "gamma", "length"), [(2.0**100, 1, None), (2.0**20, 2.0**60, 64)])
def test_a_subnormal_factor_of_a_huge_one_cuts_off_no_terms(
    target, monkeypatch, arrange, swapped, huge, gamma, length
):
    """Such products cancel here, and count as 128 times their size. A NaN must not hide them."""
    force_halves(monkeypatch, length=length)
    x, y = np.zeros((2, 72, 128))
    spoil_bfloat16(x[53], y[27], huge)
    x[52, 70] = y[26, 70] = np.nan
    problem = of_points(*((y, x) if swapped else (x, y)), gamma, result="float32")
    problem.operands[:2] = map(arrange, problem.operands[:2])
    problem.verify(target)


@pytest.mark.parametrize("tiling", [UNEVEN[0], UNEVEN[2]])
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize("thin", [False, True])
def test_so_in_the_last_line_of_a_tall_or_a_wide_tile(target, monkeypatch, tiling, swapped, thin):
    force_halves(monkeypatch, tiling._replace(down=1))
    x, y = (np.zeros((24 if thin else n, 64)) for n in tiling[:2])
    small, large = (y, x) if swapped else (x, y)
    spoil_bfloat16(small[-1], large[-1])
    of_points(x, y, result="float32").verify(target)


def test_a_large_coordinate_leaves_a_symmetric_matrix_so(target, monkeypatch):
    """With this gamma, only the tiles that have its row doubt their small sums."""
    force_halves(monkeypatch)
    x = np.random.default_rng(0).normal(size=(80, 128)) * 2.0**-57
    x[:, :3] = 0
    x[0, 0], x[:, 1], x[:20, 2], x[20:, 2] = 2.0**20, 2.0**-43, 2.0**-43, -(2.0**-43)
    got = target.call(xkern.kernel_matrix, Linear(2.0**60), x.astype(bfloat16)).astype(float)
    np.testing.assert_array_equal(got, got.T)


def test_each_panel_of_a_batch_has_its_own_alignment(target, monkeypatch):
    made = force_halves(monkeypatch)
    monkeypatch.setattr(_pair_panels, "_PANEL_BYTES", 40_000)
    monkeypatch.setattr(_pair_panels, "_pays", lambda *_: True)
    problem = drawn((2, 128, 64, 256), form="normal")
    apart = np.zeros((2, 128 * 256 + 1), bfloat16)[:, :-1].reshape(2, 128, 256)
    apart[...] = problem.operands[0]
    problem.operands[0] = apart
    problem.verify(target)
    assert "copies" in made[0].description


def test_a_long_sum_keeps_infinities_and_the_ends_of_the_range(target, monkeypatch):
    force_halves(monkeypatch)
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 8, 1024))
    x[0, 5], x[1, 5], x[2, [5, 1000]] = np.inf, -np.inf, [np.inf, -np.inf]
    x[3] *= 2.0**-130
    x[4] *= 2.0**100
    y[0] *= 2.0**14
    of_points(x, y).verify(target)


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize(
    ("gpu", "d", "other", "budget", "taken"),
    [
        (HOPPER, 1024, bfloat16, 0, True),
        (HOPPER, 1023, bfloat16, None, True),
        (HOPPER, 1023, bfloat16, 2**20, False),
        (HOPPER, 1024, "f4", None, False),
        (AMPERE, 1024, bfloat16, None, False),
    ],
)
def test_it_is_taken_on_hopper_within_the_budget(monkeypatch, gpu, d, other, budget, taken):
    monkeypatch.setattr(type(gpu), "bind", lambda *_, **__: None)
    x, y = np.empty((4000, d), bfloat16), np.empty((4000, d), other)
    with emulating(dataclasses.replace(gpu, multiprocessors=132)) as name:
        found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, backend=name, max_memory=budget)
    assert ("bfloat16" in found.description) == taken


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize(
    ("n", "dtype", "budget", "words"),
    [
        (280, bfloat16, None, "bfloat16 points, transposed"),
        (16, "f2", 0, "a cluster for each tile"),
        (4096, "f2", None, "with a census"),
        (4096, "f2", 0, "in TF32"),
    ],
)
def test_the_way_suits_the_shape_and_the_budget(monkeypatch, n, dtype, budget, words):
    monkeypatch.setattr(type(HOPPER), "bind", lambda *_, **__: None)
    x, y = np.empty((n, 4096), dtype), np.empty((16_000, 4096), dtype)
    with emulating(dataclasses.replace(HOPPER, multiprocessors=132)) as name:
        found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, backend=name, max_memory=budget)
    assert words in found.description


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes",
    [
        (4096, 5000, 2048),
        (6000, 6000, 64),
        (1301, 1667, 1101),
        (200, 336, 50_000),
        (280, 16_000, 2056),
        (16, 8000, 4096),
        (136, 696, 2312),
        (441, 95, 1951),
    ],
)
@halves
def test_large_matrices_are_exact_wherever_their_arrays_lie(sizes, dtype):
    torch, (n, m, d) = pytest.importorskip("torch"), sizes
    x, y = (torch.randint(-3, 4, (6, count, d), device="cuda") for count in (n, m))
    x, y = ([z.to(getattr(torch, dtype)) for z in clouds] for clouds in (x, y))
    found = xkern.explain(xkern.kernel_matrix, Linear(), x[0], y[0])
    assert f"of {dtype} points" in found.description
    results = [xkern.kernel_matrix(Linear(), *pair) for pair in zip(x, y, strict=True)]
    for got, left, right in zip(results, x, y, strict=True):
        assert torch.equal(got, (left.double() @ right.double().T).to(got.dtype))
