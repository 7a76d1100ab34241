"""A census finds out whether subnormal float16 values may have spoilt Hopper's products."""

import dataclasses
import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")

import xkern
from support import cupy_pairs
from support.cupy_halves import (
    SMALLEST,
    TILINGS,
    UNEVEN,
    force_halves,
    of_points,
    padded,
    peaks,
    spoil,
    spoil_bfloat16,
    turned,
    verify_float16,
)
from xkern.kernels import Linear
from xkern.plugin import FrozenMap
from xkern_cupy_rawkernel import _half_choice, _half_tiles, _pair_halves

target = cupy_pairs.target
arranged = pytest.mark.parametrize("arrange", [padded, turned])


@pytest.fixture
def is_retaken(target, monkeypatch):
    """The second product squares its values, so that the result tells whether it had work."""
    product = _pair_halves._product

    def squaring(spec, gpu, tiling, cut, scratch, counters=0):
        params = FrozenMap(spec.params, degree=2 if counters else 1)
        spec = dataclasses.replace(spec, params=params)
        return product(spec, gpu, tiling, cut, scratch, counters)

    def is_retaken(x, y, arrange=padded, dtype="float16"):
        x, y = (arrange(z.astype(dtype)) for z in (x, y))
        got = target.call(xkern.kernel_matrix, Linear(2.0**-30, 3), x, y)
        (value,) = np.unique(got[np.isfinite(got)].astype(float).round())
        return {3: False, 9: True}[value]

    monkeypatch.setattr(_pair_halves, "_product", squaring)
    return is_retaken


def cloud(kind, n, d=200):
    """Most have subnormal values, a point that is 0, and one that is not finite."""
    z = np.random.default_rng(n).normal(size=(n, d))
    if kind == "whole numbers":
        return z.round() * (z < 0)
    z = {
        "normal": z,
        "short": z / 200,
        "heavy tails": z**3,
        "scales": z * np.geomspace(0.01, 100, n)[:, None],
        "rectified": np.maximum(z, 0),
        "sparse": z * (np.abs(z) > 1),
        "faint": z * 2.0**-14,
    }[kind]
    z[1, 5], z[2] = 2.0**-24, 0
    if kind == "normal":
        z[3, 7], z[4, 199] = np.inf, np.nan
    return z


@arranged
def test_ordinary_points_are_multiplied_once(monkeypatch, is_retaken, arrange):
    """A thin cloud leaves lines of the stages unfilled."""
    force_halves(monkeypatch)
    kinds = "normal", "short", "heavy tails", "scales", "rectified", "whole numbers"
    for n in 11, 70:
        found = {
            k: is_retaken(cloud(k, n), cloud(k, 88), arrange) for k in (*kinds, "sparse", "faint")
        }
        assert found == dict.fromkeys(kinds, False) | {"sparse": True, "faint": True}


@arranged
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(("d", "least"), [(1024, 1.07), (16, 0.98)])
def test_one_faint_point_can_make_a_cloud_too_thin(
    monkeypatch, is_retaken, arrange, swapped, d, least
):
    """The least size follows from `is_dense`. With few features, the loss has a share in it."""
    force_halves(monkeypatch)
    x, y = np.ones((40, d)), -np.ones((40, d))
    x[:, 0], y[:, 0] = 2.0**-24, 2.0**10
    for margin, wanted in (1.1, False), (0.9, True):
        x[37] = margin * least * 2.0**-5
        assert is_retaken(*((y, x) if swapped else (x, y)), arrange) == wanted


@arranged
@pytest.mark.parametrize("point", [36, 37])
@pytest.mark.parametrize("feature", [0, 5])
def test_a_point_with_only_a_subnormal_value_is_not_0(
    monkeypatch, is_retaken, arrange, point, feature
):
    force_halves(monkeypatch)
    x, y = np.ones((40, 64)), -np.ones((40, 64))
    x[point], x[0, 0] = -0.0, 2.0**-24
    assert not is_retaken(x, y, arrange)
    x[point, feature] = 2.0**-24
    assert is_retaken(x, y, arrange)


@pytest.mark.parametrize(("i", "j"), [(0, 0), (63, 63), (64, 71), (74, 64), (8, 7)])
def test_without_signs_the_least_sum_decides(monkeypatch, is_retaken, i, j):
    """It must be 2^-14·√d times the greatest size. A sign voids that."""
    force_halves(monkeypatch)
    x, y = np.zeros((75, 256)), np.zeros((72, 256))
    x[:, 0], y[:, 0], x[5, 9], y[3, 200] = 1, 1, 2.0**-24, 2.0**4
    x[i, 0] = 2.0**-3
    for size, wanted in (1.1 * 2.0**-3, False), (0.9 * 2.0**-3, True):
        y[j, 0] = size
        assert is_retaken(x, y) == wanted
    y[j, [0, 100 + i]] = 1, -1
    assert is_retaken(x, y)


@pytest.mark.parametrize(
    ("tiling", "arrange", "other", "tiles"),
    [
        (TILINGS[5], turned, padded, (1, 1)),
        (UNEVEN[2], padded, padded, (1, 1)),
        (TILINGS[3], padded, turned, (2, 1)),
        (SMALLEST._replace(down=2), turned, turned, (3, 2)),
        (SMALLEST, padded, padded, (2, 6)),
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_the_census_misses_no_point(target, monkeypatch, tiling, arrange, other, tiles, swapped):
    """The pair moves through the units and the steps. All other points are 0."""
    force_halves(monkeypatch, tiling)
    n, m = tiles[0] * tiling.rows - 3, tiles[1] * tiling.columns - 4
    for place in range(0, max(n, m) + 16, 17):
        x, y = np.zeros((n, 64)), np.zeros((m, 64))
        pair = x[min(place % (n + 16), n - 1)], y[max(m - 1 - place % (m + 16), 0)]
        spoil(*pair[:: -1 if swapped else 1], first=place % 4 * 16)
        verify_float16(target, x, y, arrange, other)


@pytest.mark.parametrize(
    ("tiling", "arrange", "other", "length"),
    [
        (TILINGS[1], padded, turned, None),
        (TILINGS[3], turned, padded, None),
        (UNEVEN[0], padded, padded, 320),
    ],
)
def test_stages_are_scaled_or_else_widened(target, monkeypatch, tiling, arrange, other, length):
    """The ring goes round. The last pair is spoilt, beside the greatest size that can be scaled."""
    force_halves(monkeypatch, tiling, length)
    x, y = (peaks(n + 9, 610) / 8 for n in tiling[:2])
    for greatest in 63, 64:
        x[-1], y[-1], x[0, 0], y[0, 0] = 0, 0, 63, greatest
        spoil(x[-1], y[-1], steps=38, huge=32)
        verify_float16(target, x, y, arrange, other)


@pytest.mark.parametrize(("huge", "gamma"), [(2.0**100, 1), (2.0**20, 2.0**60)])
@pytest.mark.parametrize("swapped", [False, True])
def test_bfloat16_is_watched_if_its_census_is_not_sound(target, monkeypatch, huge, gamma, swapped):
    """Only the second problem has that gamma, and a NaN in the first must not hide it."""
    force_halves(monkeypatch, SMALLEST._replace(counted=True, down=2))
    x, y = np.zeros((2, 136, 128))
    spoil_bfloat16(x[53], y[131], huge)
    problem = of_points(*((y, x) if swapped else (x, y)), result="float32")
    for first in 1, np.nan:
        problem.operands[3] = np.float32([first, gamma])
        problem.verify(target)


def test_ordinary_bfloat16_is_multiplied_once(monkeypatch, is_retaken):
    force_halves(monkeypatch, SMALLEST._replace(counted=True))
    x, y = cloud("sparse", 11), cloud("faint", 88)
    x[0, 0] = 2.0**-133
    assert not is_retaken(x, y, dtype="bfloat16")
    y[87, 199], x[:, 199] = 2.0**70, 0
    assert is_retaken(x, y, dtype="bfloat16")


def test_one_problem_of_a_batch_is_enough(target, monkeypatch):
    force_halves(monkeypatch)
    for spoilt in range(3):
        x, y = np.ones((2, 3, 8, 64))
        x[spoilt], y[spoilt] = 0, 0
        spoil(x[spoilt, 7], y[spoilt, 7])
        problem = of_points(x[0], y[0], result="float32", dtype="float16")
        problem.operands[:2] = x.astype("f2"), y.astype("f2")
        problem.verify(target)


@arranged
@pytest.mark.parametrize("swapped", [False, True])
@pytest.mark.parametrize(
    ("greatest", "length"), [(1, None), (63, None), (2**15, None), (2**15, 64)]
)
def test_a_subnormal_factor_cuts_off_no_terms(
    target, monkeypatch, arrange, swapped, greatest, length
):
    """Such products cancel here, and would count as 1,024 times their size."""
    force_halves(monkeypatch, length=length)
    x, y = np.zeros((2, 72, 129))
    x[69, :128], y[27, :128] = 2.0**-14, 0.99 * 2.0**-10
    x[69, :128:16], y[27, :128:16] = 2.0**-24, np.resize([2**15, -(2**15)], 8)
    x[69, 128], x[68, 70], y[26, 70] = greatest, np.nan, np.nan
    verify_float16(target, *((y, x) if swapped else (x, y)), arrange)


@pytest.mark.parametrize(
    ("tiling", "arrange", "other", "length"),
    [
        (TILINGS[0], turned, turned, None),
        (TILINGS[2], padded, turned, 64),
        (UNEVEN[0]._replace(down=1), turned, padded, None),
        (SMALLEST, np.asarray, np.asarray, None),
    ],
)
def test_points_are_widened_from_the_start(target, monkeypatch, tiling, arrange, other, length):
    """The last tile has few rows and columns. Only lines that are not aligned are copied."""
    made = force_halves(monkeypatch, tiling._replace(widened=True), length)
    verify_float16(
        target, peaks(tiling.rows + 9, 99), peaks(tiling.columns + 9, 99), arrange, other
    )
    assert "TF32" in made[0].description
    assert ("copies" in made[0].description) == (arrange is np.asarray)


def test_a_long_widened_sum_stays_within_the_bound(target, monkeypatch):
    """A large term comes first and cancels last. Tensor cores would cut off each other one."""
    force_halves(monkeypatch)
    x, y = np.ones((2, 4096)), np.full((8, 4096), 0.99 * 2.0**-13)
    y[:, 0], y[:, 1], y[:, -1] = 2**12, 2.0**-24, -(2**12)
    verify_float16(target, x, y, padded)


@pytest.mark.parametrize("greatest", [2, 100])
def test_a_symmetric_matrix_stays_so_when_it_is_retaken(target, monkeypatch, greatest):
    """Nearly all of a sum cancels, so that its roundings show."""
    force_halves(monkeypatch, TILINGS[-4])
    x = np.random.default_rng(0).uniform(1, 2, (140, 128))
    x[:, 64:] = x[:, :64] * np.resize([1, -1], (140, 1))
    x[:, ::2] /= 64
    x[0] = 0
    x[0, :2] = greatest, 2.0**-24
    got = target.call(xkern.kernel_matrix, Linear(), x.astype("f2"))
    np.testing.assert_array_equal(got, got.T)


@arranged
def test_an_infinity_makes_no_other_coordinate_overflow(target, monkeypatch, arrange):
    force_halves(monkeypatch)
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 8, 64))
    y[1, 1:] = 0
    x[0, :2], x[1, :2], x[2], x[3, 0], y[0, 0] = (np.inf, -65504), (-np.inf, 9), 0, 65504, 2.0**-24
    verify_float16(target, x, y, arrange)


def test_the_shares_cover_every_point():
    for across, points, tiles in itertools.product([False, True], range(1, 257), range(1, 30)):
        assert 3 * tiles * _half_tiles._share(points, tiles, across) >= points


def test_each_slice_has_its_own_geometric_means(target, monkeypatch):
    """Here the second product takes y from where x lies, which would change the result."""
    force_halves(monkeypatch, length=64)
    product = _pair_halves._product

    def misled(spec, gpu, tiling, cut, scratch, counters=0):
        x, y = scratch.clouds
        clouds = scratch.clouds._replace(y=x if counters else y)
        return product(spec, gpu, tiling, cut, scratch._replace(clouds=clouds), counters)

    monkeypatch.setattr(_pair_halves, "_product", misled)
    x, y = cloud("short", 16, 512).reshape(2, 8, 512)
    verify_float16(target, x, y, padded)
    with pytest.raises(AssertionError, match="miss the bound"):
        verify_float16(target, x / 64, y, padded)


@pytest.mark.parametrize(("d", "most"), [(129, 2), (1025, 8), (4104, 17), (200, 1), (40, 3)])
def test_the_last_slice_has_a_whole_chunk(d, most):
    slices, length = _half_choice._cut(d, most)
    assert slices <= most
    assert min(d, 64) <= d - (slices - 1) * length <= length
