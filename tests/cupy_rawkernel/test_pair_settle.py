"""Float16 points are multiplied where they lie, and what subnormal values spoil is taken again."""

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cupy_halves import (
    SMALLEST,
    TILINGS,
    UNEVEN,
    clouds,
    force_halves,
    of_points,
    padded,
    peaks,
    plant,
    turned,
    verify,
)
from support.cupy_pairs import LINEAR
from xkern._primitives.pairs import Profile
from xkern.kernels import Linear
from xkern_cupy_rawkernel import _pair_halves

target = cupy_pairs.target
arranged = pytest.mark.parametrize("arrange", [padded, turned])


@pytest.mark.parametrize(
    ("tiling", "arrange", "other", "tiles"),
    [
        (SMALLEST, padded, padded, (2, 3)),
        (SMALLEST, turned, turned, (1, 2)),
        (TILINGS[1], padded, turned, (1, 1)),
        (UNEVEN[3], turned, padded, (3, 1)),
    ],
)
@pytest.mark.parametrize("swapped", [False, True])
def test_the_census_misses_no_point(target, monkeypatch, tiling, arrange, other, tiles, swapped):
    """The pair moves through the octets, the places in one, and the steps of a chunk."""
    made = force_halves(monkeypatch, tiling)
    n, m = tiles[0] * tiling.rows - 3, tiles[1] * tiling.columns - 7
    for place in range(0, max(n, m) + 8, 9 if tiling == SMALLEST else 31):
        x, y = clouds(n, m, 64)
        i, j = min(place % (n + 8), n - 1), min(place % (m + 8), m - 1)
        plant(*((y, x, j, i) if swapped else (x, y, i, j)), first=place % 4 * 16)
        verify(target, x, y, arrange, other)
    assert "copies" not in made[0].description


@arranged
@pytest.mark.parametrize(("length", "stages"), [(None, 4), (None, 8), (64, 8)])
def test_small_losses_add_up_over_steps_and_slices(target, monkeypatch, arrange, length, stages):
    """Those of any four steps are harmless. With many stages, watchers take turns."""
    force_halves(monkeypatch, SMALLEST._replace(stages=stages), length)
    x, y = np.zeros((2, 8, 1024))
    plant(x, y, 3, 5, steps=64, huge=2.0**6)
    verify(target, x, y, arrange)


def test_a_large_gamma_makes_a_loss_count_in_its_problem(target, monkeypatch):
    force_halves(monkeypatch)
    x, y = np.zeros((2, 8, 16))
    plant(x, y, 3, 5, huge=2.0**6)
    problem = of_points(x, y, result="float16", dtype="float16")
    problem.operands[3:5] = np.float32([1, -(2**14), 1]), np.zeros(3, "f4")
    problem.operands[:2] = (z.repeat(3, 0) for z in problem.operands[:2])
    problem.verify(target)


@pytest.mark.parametrize("profile", [LINEAR, Profile("tanh"), Profile("polynomial", 3)])
def test_a_value_is_in_doubt_until_its_spacing_hides_the_loss(target, monkeypatch, profile):
    """The sums grow from the loss to 2^14 times that. Each has a square of its own."""
    force_halves(monkeypatch)
    x, y = clouds(1, 15 * 64, 16)
    plant(x, y, 0, slice(None, None, 64))
    x[0, 16], y[::64, 16] = 2.0**-6, 2.0 ** np.arange(-14, 1)
    for gamma in 2.0**6, 2.0**11:
        verify(target, x, y, gamma=gamma, profile=profile)


@pytest.mark.parametrize("planner", [_pair_halves.plan, _pair_halves.plan_exchanged])
@pytest.mark.parametrize("count", [2, 5], ids=["pair by pair", "whole squares"])
@pytest.mark.parametrize("arrange", [padded, turned, np.asarray])
def test_spoilt_values_are_taken_again(target, monkeypatch, planner, count, arrange):
    """Two squares have some, of which one is ragged. A NaN and an infinity must not hide them."""
    force_halves(monkeypatch, planner=planner)
    x, y = clouds(72, 136, 320)
    x[:, 0], y[:, 0], x[:, 1], y[:, 1] = 2**-5, 2**-5, 2**10, 2**5
    plant(
        x,
        y,
        slice(72 - count, 72),
        [*range(33, 33 + count), *range(136 - count, 136)],
        19,
        first=16,
    )
    x[72 - count :, 0], y[33 : 33 + count, 1], y[136 - count :, 1] = 2**10, 2**-10, 2**-10
    y[:, 0] = np.where(y[:, 0], 2**5, 0)
    x[68, 70], y[32, 70] = np.nan, np.inf
    verify(target, x, y, arrange)


@pytest.mark.parametrize(("n", "m", "d"), [(70, 300, 300), (2, 8, 2**16 + 200)])
def test_narrow_peaks_keep_their_tiny_products(target, monkeypatch, n, m, d):
    force_halves(monkeypatch, length=None if d < 2**16 else 2**15)
    verify(target, peaks(n, d), peaks(m, d), turned, padded, gamma=2.0**-4)


def test_a_long_square_stays_within_the_bound(target, monkeypatch):
    """A large term comes first and cancels last. Tensor cores would cut off each other one."""
    force_halves(monkeypatch)
    x, y = np.ones((2, 4096)), np.full((8, 4096), 0.99 * 2.0**-13)
    x[:, 1], y[:, 0], y[:, 1], y[:, -1] = 2**15, 2**12, 2.0**-24, -(2**12)
    verify(target, x, y)


@pytest.mark.parametrize("greatest", [100, 2**15])
def test_a_symmetric_matrix_stays_so(target, monkeypatch, greatest):
    """Nearly all of a sum cancels, so that its roundings show."""
    force_halves(monkeypatch, TILINGS[-3])
    x = np.random.default_rng(0).uniform(1, 2, (270, 128))
    x[:, 64:] = x[:, :64] * np.resize([1, -1], (270, 1))
    x[:, ::2] /= 64
    x[0, :2], x[1:, 0] = (greatest, 2.0**-24), 0
    x[0, 16::16] = 2.0**-24
    got = target.call(xkern.kernel_matrix, Linear(), x.astype("f2"))
    np.testing.assert_array_equal(got, got.T)


@pytest.mark.gpu
@pytest.mark.parametrize("sizes", [(3000, 4104, 1024), (200, 336, 20_000), (520, 9000, 2056)])
def test_large_matrices_have_their_spoilt_values_taken_again(sizes):
    torch, (n, m, d) = pytest.importorskip("torch"), sizes
    x, y = (np.random.default_rng(n).integers(1, 3, (n, d)) / 4 for n in (n, m))
    plant(x, y, [0, n // 3, n - 1], [5, m // 2, *range(m - 70, m)], steps=2, first=d // 32 * 16)
    x, y = (torch.tensor(z, dtype=torch.half, device="cuda") for z in (x, y))
    assert "TF32" not in xkern.explain(xkern.kernel_matrix, Linear(), x, y).description
    got, wanted = xkern.kernel_matrix(Linear(), x, y), x.double() @ y.double().T
    bound = (
        2.0**-10 * wanted.abs() + 2.0**-24 + 2.0**-21 * d**0.5 * (x.double() @ y.double().abs().T)
    )
    assert ((got - wanted).abs() <= bound).all()
