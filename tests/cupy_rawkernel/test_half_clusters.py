"""Half-precision matrices with few tiles, whose slices of the features meet in a cluster."""

import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")

import xkern
from support import cupy_pairs
from support.cupy_halves import (
    clouds,
    drawn,
    force_clusters,
    of_points,
    padded,
    peaks,
    plant,
    turned,
    verify,
)
from xkern._primitives.pairs import Profile
from xkern.kernels import Linear
from xkern.testing._drawing import laid_out
from xkern_cupy_rawkernel._half_clusters import TILINGS

target = cupy_pairs.target

halves = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
ARRANGEMENTS = list(itertools.product([padded, turned], repeat=2))


@pytest.mark.parametrize(
    ("tiling", "arrangement", "slices"),
    list(zip(TILINGS, itertools.cycle(ARRANGEMENTS), itertools.cycle([8, 1, 3, 2]))),
)
@halves
def test_each_tiling_meets_the_bound(target, monkeypatch, tiling, arrangement, slices, dtype):
    """The last tile, slice and chunk are ragged. Rows of the result are aligned, and then not."""
    length = 64 * (12 // slices)
    made = force_clusters(monkeypatch, tiling, length)
    for more in 12, 13:
        sizes = 2, tiling.rows + 21, tiling.columns + more, slices * length - 53
        problem = drawn(sizes, "nan", dtype=dtype)
        problem.operands[:2] = (f(z) for f, z in zip(arrangement, problem.operands, strict=False))
        problem.verify(target)
    assert made[0].scratch_bytes == 0


@pytest.mark.parametrize("tiling", TILINGS[:2])
@pytest.mark.parametrize("layout", ["contiguous", "offset", "transposed", "reversed", "sliced"])
def test_points_that_are_not_aligned_are_read_where_they_lie(target, monkeypatch, tiling, layout):
    """The ring goes round."""
    made = force_clusters(monkeypatch, tiling, 448)
    problem = drawn((2, tiling.rows + 19, tiling.columns + 13, 599), "nan")
    problem.operands[:2] = (laid_out(z, layout) for z in problem.operands[:2])
    problem.verify(target)
    assert made[0].scratch_bytes == 0


@pytest.mark.parametrize("profile", [Profile("tanh"), Profile("polynomial", 3)])
def test_the_profile_follows_the_sum(target, monkeypatch, profile):
    force_clusters(monkeypatch, length=64)
    drawn((2, 20, 24, 136), profile=profile).verify(target)


def test_a_product_keeps_the_matrix_in_float32(target, monkeypatch):
    made = force_clusters(monkeypatch, length=128)
    drawn((1, 70, 68, 256), form="matmul").verify(target)
    assert made


@pytest.mark.parametrize(
    "view",
    [
        lambda z: z[:20, :24],
        lambda z: z[1:21, 2:26],
        lambda z: z.T[:20, :24],
        lambda z: z[:20, ::2],
    ],
)
def test_only_the_result_is_written(target, monkeypatch, view):
    force_clusters(monkeypatch, length=64)
    x, y = (np.random.default_rng(0).integers(-3, 4, (n, 128)).astype("f2") for n in (20, 24))
    wanted = np.full((48, 48), 7, "f2")
    whole = target.array(wanted.copy())
    points = map(target.array, (x, y))
    xkern.kernel_matrix(Linear(), *points, out=view(whole), backend=target.backend)
    view(wanted)[...] = x.astype(float) @ y.astype(float).T
    np.testing.assert_array_equal(target.numpy(whole), wanted)


@pytest.mark.parametrize("tiling", TILINGS[:3])
def test_a_symmetric_matrix_is_whole_and_exactly_so(target, monkeypatch, tiling):
    """Nearly all of a sum cancels, so that its roundings show. Only some tiles are widened."""
    force_clusters(monkeypatch, tiling, 64)
    x = np.random.default_rng(0).uniform(1, 2, (136, 128))
    x[:, 64:] = x[:, :64] * np.resize([1, -1], (136, 1))
    x[:, ::2] /= 64
    x[0, :2], x[1:, 0] = (100, 2.0**-24), 0
    x = x.astype("f2")
    got, wanted = target.call(xkern.kernel_matrix, Linear(), x), x.astype(float) @ x.T
    np.testing.assert_array_equal(got, got.T)
    np.testing.assert_allclose(got, wanted, 2.0**-10, 2.0**-12)


@pytest.mark.parametrize(("d", "length"), [(2048, None), (20_000, 10_048)])
def test_terms_that_tensor_cores_cut_off_stay_within_the_bound(target, monkeypatch, d, length):
    """A large term comes first and cancels last. Each other one is just too small to count."""
    force_clusters(monkeypatch, length=length)
    x, y = np.ones((3, d)), np.full((8, d), 0.99 * 2.0**-25)
    y[:, 0], y[:, -1] = 1, -1
    of_points(x, y).verify(target)


@pytest.mark.parametrize(
    ("tiling", "arrangement"), list(zip(TILINGS, itertools.cycle(ARRANGEMENTS)))
)
@pytest.mark.parametrize("swapped", [False, True])
def test_the_census_misses_no_point_and_no_slice(target, monkeypatch, tiling, arrangement, swapped):
    """The pair moves through the warps' octets, the blocks' slices and their shares of the sums."""
    force_clusters(monkeypatch, tiling, 64)
    n, m = tiling.rows - 3, tiling.columns - 4
    for place in range(0, max(n, m) + 8, 9):
        x, y = clouds(n, m, 191)
        i, j = min(place % (n + 8), n - 1), min(5 * place % (m + 8), m - 1)
        plant(*((y, x, j, i) if swapped else (x, y, i, j)), first=place % 11 * 16)
        verify(target, x, y, *arrangement)


@pytest.mark.parametrize("length", [None, 128])
def test_small_losses_add_up_over_steps_and_slices(target, monkeypatch, length):
    """Those of any eight steps are harmless."""
    force_clusters(monkeypatch, length=length)
    x, y = np.zeros((2, 8, 1024))
    plant(x, y, 3, 5, steps=64, huge=2.0**5)
    verify(target, x, y)


@pytest.mark.parametrize("arrange", [padded, np.asarray])
def test_narrow_peaks_keep_their_tiny_products(target, monkeypatch, arrange):
    """The ring of stages goes on from where the first pass has left it."""
    force_clusters(monkeypatch, length=320)
    verify(target, peaks(70, 601), peaks(100, 601), turned, arrange, gamma=2.0**-4)


@pytest.mark.parametrize("arrange", [padded, turned])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_subnormal_bfloat16_cuts_off_no_terms_beside_a_huge_one(
    target, monkeypatch, arrange, swapped
):
    """The two points are in the octets of different warps. A NaN must not hide them."""
    force_clusters(monkeypatch, length=64)
    x, y = np.zeros((2, 72, 128))
    x[53, 64:], y[27, 64:] = 2.0**-100, 0.99 * 2.0**49
    x[53, 64::16], y[27, 64::16] = 2.0**-133, 2.0**100 * np.array([1, -1, 1, -1])
    x[52, 70] = np.nan
    problem = of_points(*((y, x) if swapped else (x, y)), result="float32")
    problem.operands[:2] = map(arrange, problem.operands[:2])
    problem.verify(target)
