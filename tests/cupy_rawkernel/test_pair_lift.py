"""Float16 points are scaled out of the subnormal range before Hopper multiplies them."""

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cupy_halves import (
    SMALLEST,
    TILINGS,
    UNEVEN,
    force_halves,
    padded,
    peaks,
    turned,
    verify_float16,
)
from xkern.kernels import Linear
from xkern_cupy_rawkernel import _half_tiles

target = cupy_pairs.target
arranged = pytest.mark.parametrize("arrange", [padded, turned])


def of_every_scale(n, d):
    """Each point has its own size, and one coordinate that would overflow if it were missed."""
    rng = np.random.default_rng(n)
    points = rng.uniform(-1, 1, (n, d)) / 8
    points[np.arange(n), np.append(rng.integers(d, size=n - 1), d - 1)] = 1.99
    return points * 2.0 ** rng.integers(-22, 16, (n, 1))


@arranged
@pytest.mark.parametrize(
    ("n", "m", "d"), [(300, 1, 8), (37, 264, 21), (24, 9, 520), (8, 17, 2056), (9, 16, 8203)]
)
def test_each_point_has_its_own_scale(target, monkeypatch, arrange, n, m, d):
    """From one thread to a whole block share a point."""
    made = force_halves(monkeypatch)
    verify_float16(target, of_every_scale(n, d), of_every_scale(m, d), arrange)
    assert "float16 points, from scaled copies" in made[0].description


@pytest.mark.parametrize(("tiling", "length"), [(1, None), (3, None), (8, 64), (12, None)])
def test_each_sum_of_a_tile_is_scaled_back(target, monkeypatch, tiling, length):
    tiling = TILINGS[tiling]
    force_halves(monkeypatch, tiling, length)
    x, y = of_every_scale(tiling.rows + 21, 100), of_every_scale(tiling.columns + 71, 100)
    verify_float16(target, x, y, padded, turned)


@pytest.mark.parametrize("tiling", UNEVEN[:2])
def test_so_is_that_of_an_uneven_one_whether_widened_or_not(target, monkeypatch, tiling):
    force_halves(monkeypatch, tiling)
    x, y = of_every_scale(tiling.rows + 21, 100), of_every_scale(tiling.columns + 71, 100)
    y[-1, :2] = 2**15, 2.0**-24
    verify_float16(target, x, y, turned, padded)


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
    ("tiling", "arrange", "other", "d"),
    [(1, padded, turned, 100), (3, turned, padded, 100), (13, padded, padded, 700)],
)
def test_tiles_with_subnormal_values_are_widened(target, monkeypatch, tiling, arrange, other, d):
    """Of four tiles, only the last has none."""
    tiling = TILINGS[tiling]
    force_halves(monkeypatch, tiling)
    x, y = (np.vstack([peaks(n, d), np.ones((9, d))]) for n in tiling[:2])
    verify_float16(target, x, y, arrange, other)


@pytest.mark.parametrize(
    ("tiling", "arrange", "other", "length"),
    [
        (TILINGS[0], turned, turned, None),
        (TILINGS[2], padded, turned, 64),
        (UNEVEN[0]._replace(down=1), turned, padded, None),
        (SMALLEST, np.asarray, np.asarray, None),
    ],
)
def test_points_are_widened_without_being_lifted(
    target, monkeypatch, tiling, arrange, other, length
):
    """The last tile has few rows and columns. Only lines that are not aligned are copied."""
    made = force_halves(monkeypatch, tiling._replace(widened=True), length)
    verify_float16(
        target, peaks(tiling.rows + 9, 99), peaks(tiling.columns + 9, 99), arrange, other
    )
    assert "TF32" in made[0].description
    assert ("copies" in made[0].description) == (arrange is np.asarray)


@pytest.mark.parametrize(("row", "column"), [(0, None), (191, None), (None, 95), (None, 255)])
def test_one_such_point_is_found_anywhere_in_its_tile(target, monkeypatch, row, column):
    tiling = TILINGS[2 if column is None else 0]
    force_halves(monkeypatch, tiling)
    x, y = np.zeros((2, 256, 17))
    x[row or column or 0] = [2.0**-24, *[2.0**-14] * 14, 2.0**-24, 2**15]
    y[:, :16] = [2**15, *[0.99 * 2.0**-10] * 14, -(2**15)]
    verify_float16(target, *((x, y[:8]) if column is None else (y[:8], x)), padded)


def test_a_long_widened_sum_stays_within_the_bound(target, monkeypatch):
    """A large term comes first and cancels last. Tensor cores would cut off each other one."""
    force_halves(monkeypatch)
    x, y = np.ones((2, 4096)), np.full((8, 4096), 0.99 * 2.0**-13)
    y[:, 0], y[:, 1], y[:, -1] = 2**12, 2.0**-24, -(2**12)
    verify_float16(target, x, y, padded)


def test_one_such_point_leaves_a_symmetric_matrix_so(target, monkeypatch):
    """Nearly all of a sum cancels, so that its roundings show. Oblong tiles come first."""
    monkeypatch.setattr("xkern._dispatch._runners", {})
    monkeypatch.setattr(
        _half_tiles, "time", lambda spec, gpu, tiling, *_: tiling.widened * 1e9 - tiling.columns
    )
    x = np.random.default_rng(0).uniform(1, 2, (270, 128))
    x[:, 64:] = x[:, :64] * np.resize([1, -1], (270, 1))
    x[:, ::2] /= 64
    x[0, :2] = 100, 2.0**-24
    got = target.call(xkern.kernel_matrix, Linear(), x.astype("f2"))
    np.testing.assert_array_equal(got, got.T)


@arranged
def test_an_infinity_makes_no_other_coordinate_overflow(target, monkeypatch, arrange):
    force_halves(monkeypatch)
    x, y = np.random.default_rng(0).uniform(1, 2, (2, 8, 64))
    x[0, :2], x[1, :2], x[2], x[3, 0], y[0, 0] = (np.inf, -65504), (-np.inf, 9), 0, 65504, 2.0**-24
    verify_float16(target, x, y, arrange)


@arranged
def test_a_symmetric_matrix_has_one_copy(target, monkeypatch, arrange):
    made = force_halves(monkeypatch)
    x = np.random.default_rng(0).integers(-3, 4, (2, 72, 64)).astype(float)
    x *= 2.0 ** -(np.arange(144) % 7).reshape(2, 72, 1)
    points = arrange(x.astype("f2"))
    for clouds in (points,), (points, arrange(points)):
        got = target.call(xkern.kernel_matrix, Linear(), *clouds)
        np.testing.assert_array_equal(got, (x @ x.mT).astype("f2"))
    assert 2 * made[0].scratch_bytes == made[1].scratch_bytes
