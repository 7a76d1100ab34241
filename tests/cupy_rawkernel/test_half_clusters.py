"""Half-precision matrices with few tiles, whose slices of the features meet in a cluster."""

import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")

import xkern
from support import cupy_pairs
from support.cupy_halves import (
    drawn,
    force_clusters,
    halves,
    of_points,
    padded,
    peaks,
    spoil,
    spoil_bfloat16,
    turned,
    verify_float16,
)
from xkern._primitives.pairs import Profile
from xkern.kernels import Linear
from xkern.testing._drawing import laid_out
from xkern_cupy_rawkernel import _half_clusters
from xkern_cupy_rawkernel._half_clusters import TILINGS

target = cupy_pairs.target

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


@halves
@pytest.mark.parametrize("layout", ["contiguous", "offset", "transposed", "reversed", "sliced"])
def test_points_that_are_not_aligned_are_read_where_they_lie(target, monkeypatch, layout, dtype):
    """The ring goes round."""
    made = force_clusters(monkeypatch, length=448)
    problem = drawn((2, 83, 77, 599), "nan", dtype=dtype)
    problem.operands[:2] = (laid_out(z, layout) for z in problem.operands[:2])
    problem.verify(target)
    assert made[0].scratch_bytes == 0


@pytest.mark.parametrize("profile", [Profile("tanh"), Profile("polynomial", 3)])
def test_the_profile_follows_the_sum(target, monkeypatch, profile):
    force_clusters(monkeypatch, length=64)
    drawn((2, 20, 24, 136), profile=profile).verify(target)


@halves
def test_a_product_keeps_the_matrix_in_float32(target, monkeypatch, dtype):
    made = force_clusters(monkeypatch, length=128)
    drawn((1, 70, 68, 256), form="matmul", dtype=dtype).verify(target)
    assert made


@pytest.mark.parametrize(
    "view", [lambda z: z[:20, :22], lambda z: z[1:21, 2:26], lambda z: z.T, lambda z: z[:20, ::2]]
)
def test_only_the_result_is_written(target, monkeypatch, view):
    force_clusters(monkeypatch, length=64)
    wanted = np.full((48, 48), 7, "f2")
    x, y = (np.random.default_rng(n).integers(-3, 4, (n, 128)) for n in view(wanted).shape)
    whole, points = target.array(wanted.copy()), (target.array(z.astype("f2")) for z in (x, y))
    xkern.kernel_matrix(Linear(), *points, out=view(whole), backend=target.backend)
    view(wanted)[...] = x @ y.T
    np.testing.assert_array_equal(target.numpy(whole), wanted)


@pytest.fixture
def directly(monkeypatch):
    """For each kernel that is planned, whether the copy engine writes its result."""
    found, kernel = [], _half_clusters._kernel

    def recording(*arguments):
        made = kernel(*arguments)
        found.append(made.entry.endswith("true>"))
        return made

    monkeypatch.setattr(_half_clusters, "_kernel", recording)
    return found


@pytest.mark.parametrize(
    ("tiling", "dtype", "arrange"),
    [
        (TILINGS[0], "float16", np.asarray),
        (TILINGS[1], "bfloat16", padded),
        (TILINGS[2], "bfloat16", turned),
        (TILINGS[3], "float16", turned),
    ],
)
def test_the_copy_engine_writes_one_slice(target, monkeypatch, directly, tiling, dtype, arrange):
    """The result is a batch of ragged tiles within a larger array."""
    force_clusters(monkeypatch, tiling)
    for n, m in (tiling.rows + 21, tiling.columns + 72), (17, 8):
        x, y = (np.random.default_rng(count).integers(-1, 2, (2, count, 75)) for count in (n, m))
        wanted = np.full((4, 2 * n + 1, m + 16), 7, dtype)
        inside = slice(1, 3), slice(1, None, 2), slice(8, -8)
        whole = target.array(wanted.copy())
        points = (target.array(arrange(z.astype(dtype))) for z in (x, y))
        xkern.kernel_matrix(Linear(), *points, out=whole[inside], backend=target.backend)
        wanted[inside] = x @ y.mT
        np.testing.assert_array_equal(target.numpy(whole).astype("f4"), wanted.astype("f4"))
    assert directly == [True, True]


@pytest.mark.parametrize(("tiling", "arrange"), [(TILINGS[0], np.asarray), (TILINGS[3], turned)])
def test_the_copy_engine_writes_a_slice_that_was_taken_again(
    target, monkeypatch, directly, tiling, arrange
):
    force_clusters(monkeypatch, tiling)
    x, y = peaks(70, 503), peaks(104, 503)
    x[69], y[27] = 0, 0
    spoil(x[69], y[27], steps=30)
    problem = of_points(x, y, gamma=2.0**-3, result="float16", dtype="float16")
    problem.operands[:2] = map(arrange, problem.operands[:2])
    problem.verify(target)
    assert directly == [True]


@pytest.mark.parametrize("tiling", TILINGS[:3])
def test_a_symmetric_matrix_is_whole_and_exactly_so(target, monkeypatch, tiling):
    """Nearly all of a sum cancels, so that its roundings show. Only some tiles are widened."""
    force_clusters(monkeypatch, tiling, 128)
    x = np.random.default_rng(0).uniform(1, 2, (136, 2, 128))
    x[..., 64:] = x[..., :64] * np.resize([1, -1], (136, 1, 1))
    x[..., ::2] /= 64
    x[0], x[1, 0, 0] = 0, 2.0**-24
    x = x.reshape(136, -1).astype("f2")
    got, wanted = target.call(xkern.kernel_matrix, Linear(), x), x.astype(float) @ x.T
    np.testing.assert_array_equal(got, got.T)
    np.testing.assert_allclose(got, wanted, 2.0**-10, 2.0**-9)


@pytest.mark.parametrize(("d", "length"), [(2048, None), (20_000, 10_048)])
def test_terms_that_tensor_cores_cut_off_stay_within_the_bound(target, monkeypatch, d, length):
    """A large term comes first and cancels last. Each other one is just too small to count."""
    force_clusters(monkeypatch, length=length)
    x, y = np.ones((3, d)), np.full((8, d), 0.99 * 2.0**-25)
    y[:, 0], y[:, -1] = 1, -1
    of_points(x, y).verify(target)


@pytest.mark.parametrize(
    ("tiling", "arrangement"), list(zip(TILINGS, itertools.cycle(ARRANGEMENTS[::-1])))
)
@pytest.mark.parametrize("swapped", [False, True])
def test_the_census_misses_no_point(target, monkeypatch, tiling, arrangement, swapped):
    """The pair moves through the units and the steps. All other pairs have a large term."""
    force_clusters(monkeypatch, tiling, 64)
    n, m = tiling.rows - 3, tiling.columns - 4
    for place in range(0, max(n, m) + 8, 9):
        x, y = np.zeros((n, 128)), np.zeros((m, 128))
        i, j = min(place % (n + 8), n - 1), min(5 * place % (m + 8), m - 1)
        x[:, ::64], y[:, ::64], x[:, 1::64], y[:, 1::64] = 64, 64, 64, 64
        x[i, ::64], y[j, 1::64] = 0, 0
        spoil(*((y[j], x[i]) if swapped else (x[i], y[j])), first=(16, 32, 48, 112)[place % 4])
        verify_float16(target, x, y, *arrangement)


@pytest.mark.parametrize("arrange", [padded, turned])
@pytest.mark.parametrize("steps", [1, 124])
def test_a_sum_is_in_doubt_until_its_terms_hide_the_loss(target, monkeypatch, arrange, steps):
    """Two more terms grow, and cancel or not. Each point of y fills a tile."""
    force_clusters(monkeypatch)
    x, y = np.zeros((1, 2048)), np.zeros((2, 8, 2048))
    for point in y.reshape(-1, 2048):
        spoil(x[0], point, steps=steps)
    x[0, -2:], y[..., -2:] = 1, steps * 2.0 ** np.arange(-7, 1)[:, None]
    y[1, ..., -1] *= -1
    verify_float16(target, x, y.reshape(-1, 2048).repeat(64, 0), padded, arrange)


@pytest.mark.parametrize("arrange", [padded, np.asarray])
@pytest.mark.parametrize("length", [320, 512])
def test_a_slice_is_taken_again_from_where_the_ring_stands(target, monkeypatch, arrange, length):
    force_clusters(monkeypatch, length=length)
    x, y = peaks(70, 2 * length - 9), peaks(100, 2 * length - 9)
    x[69], y[27] = 0, 0
    spoil(x[69], y[27], steps=length // 16 + 1)
    verify_float16(target, x, y, turned, arrange)


@pytest.mark.parametrize("arrange", [padded, turned])
@pytest.mark.parametrize("swapped", [False, True])
def test_a_subnormal_bfloat16_cuts_off_no_terms_beside_a_huge_one(
    target, monkeypatch, arrange, swapped
):
    """The two points are in the units of different warps. A NaN must not hide them."""
    force_clusters(monkeypatch, length=64)
    x, y = np.zeros((2, 72, 128))
    spoil_bfloat16(x[53], y[27])
    x[52, 70] = np.nan
    problem = of_points(*((y, x) if swapped else (x, y)), result="float32")
    problem.operands[:2] = map(arrange, problem.operands[:2])
    problem.verify(target)
