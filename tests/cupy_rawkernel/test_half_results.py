"""How a half-precision product's tiles and slices reach the result."""

import numpy as np
import pytest

pytest.importorskip("hypothesis")
pytest.importorskip("ml_dtypes")

import xkern
from support import cupy_pairs
from support.cupy_halves import force_halves, halves
from xkern.kernels import Linear
from xkern_cupy_rawkernel import _pair_halves, _pair_plan
from xkern_cupy_rawkernel._half_tiles import Tiling

target = cupy_pairs.target


@pytest.fixture
def entries(monkeypatch):
    """Gets the name of each kernel that is bound."""
    found, bind = [], _pair_plan.bind_to

    def noting(*given, **options):
        found.append(given[2].entry)
        return bind(*given, **options)

    monkeypatch.setattr(_pair_plan, "bind_to", noting)
    monkeypatch.setattr("xkern_cupy_rawkernel._pair_join.bind_to", noting)
    return found


def whole_numbers(g, n, m, d):
    return (np.random.default_rng(count).integers(-3, 4, (g, count, d)) for count in (n, m))


@pytest.mark.parametrize("planner", [_pair_halves.plan, _pair_halves.plan_exchanged])
@pytest.mark.parametrize(
    ("tiling", "d", "dtype"),
    [
        (Tiling(128, 256, 4, 2), 40, "float16"),
        (Tiling(192, 176, 4, 1), 136, "bfloat16"),
        (Tiling(256, 144, 4, 1), 72, "bfloat16"),
        (Tiling(64, 80, 8, 3, down=2), 648, "float16"),
    ],
)
def test_a_tile_is_written_while_the_next_is_multiplied(
    target, monkeypatch, entries, planner, tiling, d, dtype
):
    """A block's tiles differ in problem, row and column, and have more strips or more chunks."""
    force_halves(monkeypatch, tiling, planner=planner)
    sizes = tiling.rows * tiling.down + 8, 2 * tiling.columns + 24
    x, y = whole_numbers(2, *(sizes if planner is _pair_halves.plan else sizes[::-1]), d)
    got = target.call(xkern.kernel_matrix, Linear(2, 3), x.astype(dtype), y.astype(dtype))
    np.testing.assert_array_equal(got, (2 * x @ y.mT + 3).astype(dtype))
    assert entries[0].endswith("true>")


@pytest.mark.parametrize(
    ("sizes", "blocks", "lanes"),
    [
        ((3, 18, 66, 136), 2, 1),
        ((1, 36, 1, 64 * 10), 2, 2),
        ((2, 1, 12, 64 * 35 + 8), 2, 8),
        ((1, 64, 64, 64 * 19), 1, 1),
    ],
)
@halves
def test_the_slices_of_a_dense_matrix_are_joined_four_pairs_at_a_time(
    target, monkeypatch, entries, sizes, blocks, lanes, dtype
):
    force_halves(monkeypatch, length=64, blocks=blocks)
    x, y = whole_numbers(*sizes)
    got = target.call(xkern.kernel_matrix, Linear(2, 3), x.astype(dtype), y.astype(dtype))
    np.testing.assert_array_equal(got, (2 * x @ y.mT + 3).astype(dtype))
    assert entries[-1].startswith("pair_join_dense")
    assert entries[-1].endswith(f", {lanes}>")


@pytest.mark.parametrize(
    ("view", "dense"),
    [
        (lambda z: z[:96].reshape(2, 6, 8), True),
        (lambda z: z[:104].reshape(2, 52)[:, :48].reshape(2, 6, 8), True),
        (lambda z: z[:100].reshape(2, 50)[:, :48].reshape(2, 6, 8), False),
        (lambda z: z[1:97].reshape(2, 6, 8), False),
        (lambda z: z[:96].reshape(2, 8, 6).swapaxes(1, 2), False),
        (lambda z: z[:144].reshape(2, 6, 12)[..., :8], False),
    ],
)
def test_a_join_writes_only_the_result(target, monkeypatch, entries, view, dense):
    force_halves(monkeypatch, length=64)
    x, y = whole_numbers(2, 6, 8, 136)
    wanted = np.full(160, 7, np.float16)
    whole, points = target.array(wanted.copy()), [target.array(z.astype("f2")) for z in (x, y)]
    xkern.kernel_matrix(Linear(), *points, out=view(whole), backend=target.backend)
    view(wanted)[...] = x @ y.mT
    np.testing.assert_array_equal(target.numpy(whole), wanted)
    assert entries[-1].startswith("pair_join_dense") == dense
