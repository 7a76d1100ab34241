"""Matrices of dot products whose blocks have equal shares, and hand on their parts."""

import dataclasses
import itertools

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cuda_emulator import AMPERE, HOPPER, emulating, needs_emulator
from support.cupy_pairs import LINEAR, force
from xkern._primitives.pairs import Profile
from xkern.kernels import Linear
from xkern.testing._drawing import laid_out
from xkern.testing._pair_problems import make_problem
from xkern_cupy_rawkernel import _pair_shares
from xkern_cupy_rawkernel._pair_shares import Shares
from xkern_cupy_rawkernel._pair_times import count_tiles

target = cupy_pairs.target

TILINGS = list(_pair_shares._TILINGS)
SMALLEST = TILINGS[-1]
# For six tiles of ten chunks: whole tiles, helpers, the head, slices and their length.
SHARINGS = {
    "alone": (0, 0, 0, 1, 9),
    "slices": (0, 0, 0, 3, 3),
    "helpers with whole heads": (0, 3, 2, 2, 4),
    "helpers that meet": (0, 4, 3, 1, 6),
    "helpers that meet, and slices": (0, 5, 3, 3, 2),
    "end to end": (0, 4, 10, 0, 0),
    "end to end, after whole tiles": (2, 3, 10, 0, 0),
    "end to end, in whole tiles": (0, 3, 10, 0, 0),
}


def force_shares(monkeypatch, tiling, name):
    """Each call runs twice, so that it finds its own leavings in scratch."""

    def plan(spec, gpu):
        whole, *others = SHARINGS[name]
        assert count_tiles(spec, *tiling[:2]) == 6
        once = _pair_shares.plan(spec, gpu, tiling, Shares.of(10, whole, 6 - whole, *others))
        return dataclasses.replace(once, run=lambda *given: once.run(*given) or once.run(*given))

    return force(monkeypatch, plan)


def ragged(tiling, down, across, itemsize=8):
    """Points and features for that many tiles, and ten chunks."""
    n, m = (down - 1) * tiling.rows + 7, (across - 1) * tiling.columns + 10
    return n, m, 9 * tiling.chunk_bytes // itemsize + 6


def integers(n, m, d):
    rng = np.random.default_rng(n)
    return (rng.integers(0, 99, (count, d)).astype(float) for count in (n, m))


@pytest.mark.parametrize("name", SHARINGS)
def test_each_product_is_added_once(target, monkeypatch, name):
    force_shares(monkeypatch, SMALLEST, name)
    x, y = integers(*ragged(SMALLEST, 2, 3))
    for points in (x, x + 1, -x):
        got = target.call(xkern.kernel_matrix, Linear(2, 3), points, y)
        np.testing.assert_array_equal(got, 2 * (points @ y.T) + 3)


@pytest.mark.parametrize(
    ("tiling", "layout"),
    list(zip(TILINGS, itertools.cycle(["contiguous", "transposed", "reversed"]))),
    ids=str,
)
@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_each_tiling_meets_the_bound(target, monkeypatch, tiling, layout, dtype):
    force_shares(monkeypatch, tiling, "helpers that meet, and slices")
    rng, sizes = np.random.default_rng(0), (1, *ragged(tiling, 3, 2, np.dtype(dtype).itemsize), 1)
    for cloud in ("unscaled", "nan"):
        problem = make_problem(rng, "matrix", LINEAR, sizes, cloud, dtype)
        problem.operands[:2] = (laid_out(z, layout) for z in problem.operands[:2])
        problem.verify(target)


@pytest.mark.parametrize("profile", [Profile("tanh"), Profile("polynomial", 3)])
def test_the_profile_follows_the_sum_in_a_batch(target, monkeypatch, profile):
    force_shares(monkeypatch, SMALLEST, "end to end, after whole tiles")
    sizes = (3, *ragged(SMALLEST, 1, 2), 1)
    make_problem(np.random.default_rng(0), "matrix", profile, sizes, "normal", "float64").verify(
        target
    )


def test_points_of_other_types(target, monkeypatch):
    force_shares(monkeypatch, SMALLEST, "helpers that meet")
    x, y = integers(*ragged(SMALLEST, 2, 3))
    for points in (x.astype(np.uint8), np.asfortranarray(x, np.float32)):
        np.testing.assert_array_equal(
            target.call(xkern.kernel_matrix, Linear(), points, y), x @ y.T
        )


@pytest.mark.parametrize("types", [("i8", "f4"), ("f2", "f8"), ("u1", "f2")], ids=str)
def test_chunks_are_as_deep_as_planned_for_any_types(target, monkeypatch, types):
    def plan(spec, gpu):
        return next(_pair_shares.ways(spec, dataclasses.replace(gpu, multiprocessors=9))).plan()

    force(monkeypatch, plan)
    monkeypatch.setattr(_pair_shares, "_TILINGS", {SMALLEST: 5})
    x, y = integers(96, 96, 300)
    points = x.astype(types[0]), (y / 64).astype(types[1])
    got = target.call(xkern.kernel_matrix, Linear(), *points, compute_dtype="float32")
    np.testing.assert_array_equal(got, (x @ y.T / 64).astype(got.dtype))


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize("multiprocessors", [2, 5, 13, 40])
def test_every_sharing_on_offer_is_right(monkeypatch, multiprocessors):
    monkeypatch.setattr(_pair_shares, "_TILINGS", {SMALLEST: 500})
    x, y = integers(97, 100, 350)
    offers = []

    def plan(spec, gpu):
        offers.extend(() if offers else _pair_shares.ways(spec, gpu))
        return offers.pop().plan()

    with emulating(dataclasses.replace(HOPPER, multiprocessors=multiprocessors)) as name:
        while True:
            force(monkeypatch, plan)
            np.testing.assert_array_equal(
                xkern.kernel_matrix(Linear(), x, y, backend=name), x @ y.T
            )
            if not offers:
                break


@pytest.mark.cuda_toolchain
@needs_emulator
@pytest.mark.parametrize("gpu", [HOPPER, AMPERE])
@pytest.mark.parametrize("budget", [None, 2**22, 0])
def test_a_nearly_empty_wave_is_shared_within_the_budget(monkeypatch, gpu, budget):
    monkeypatch.setattr(type(gpu), "bind", lambda *_, **__: None)
    x, y = np.empty((2, 1056, 4096))
    with emulating(dataclasses.replace(gpu, multiprocessors=114)) as name:
        found = xkern.explain(xkern.kernel_matrix, Linear(), x, y, backend=name, max_memory=budget)
    if budget is None:
        assert "tiles among" in found.description
    else:
        assert found.scratch_bytes <= budget


@pytest.mark.gpu
@pytest.mark.parametrize(
    "sizes", [(900, 900, 6000), (1301, 1667, 1101), (3000, 3000, 2048), (200, 330, 5000)]
)
def test_large_matrices_are_exact_in_every_call(sizes):
    """The calls follow each other closely, and reuse scratch with other values."""
    cupy, (n, m, d) = pytest.importorskip("cupy"), sizes
    rng = cupy.random.default_rng(0)
    x, y = (rng.integers(-99, 99, (count, d)).astype(float) for count in (n, m))
    assert "tiles among" in xkern.explain(xkern.kernel_matrix, Linear(), x, y).description
    cases = [(points, points @ y.T) for points in (x, x + 1, -x)] * 10
    results = [xkern.kernel_matrix(Linear(), points, y) for points, _ in cases]
    assert all((got == wanted).all() for got, (_, wanted) in zip(results, cases, strict=True))


@pytest.mark.gpu
def test_a_graph_is_replayed_beside_other_streams():
    """It has the same token and scratch each time, and its blocks may not all run at once."""
    torch = pytest.importorskip("torch")
    x, y = torch.randint(-99, 99, (2, 900, 3000), device="cuda").double()
    assert "tiles among" in xkern.explain(xkern.kernel_matrix, Linear(), x, y).description
    graph, other, fixed = torch.cuda.CUDAGraph(), torch.cuda.Stream(), x.clone()
    xkern.kernel_matrix(Linear(), x, y)
    with torch.cuda.graph(graph):
        replayed = xkern.kernel_matrix(Linear(), x, y)
    for _ in range(10):
        x += 1
        torch.cuda.synchronize()
        with torch.cuda.stream(other):
            beside = [xkern.kernel_matrix(Linear(), fixed, y) for _ in range(3)]
        graph.replay()
        torch.cuda.synchronize()
        assert torch.equal(replayed, x @ y.T)
        assert all(torch.equal(z, fixed @ y.T) for z in beside)
