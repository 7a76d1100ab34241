"""Float64 products with many vectors, which read panels of K and the vectors where they lie."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("hypothesis")

import xkern
from support import cupy_pairs
from support.cupy_pairs import GAUSSIAN, LAPLACIAN, on_a_gpu
from xkern.kernels import Gaussian
from xkern.plugin import Device
from xkern.testing._drawing import LAYOUTS, laid_out
from xkern.testing._pair_problems import make_problem
from xkern_cupy_rawkernel import _pair_methods, _pair_panels, _weight_products
from xkern_cupy_rawkernel._runtime import gpu_for

target, prepared, in_place = cupy_pairs.target, cupy_pairs.prepared, cupy_pairs.in_place

V = 7


@pytest.fixture
def panels(prepared, in_place, monkeypatch):
    """Nine vectors are many. Gives the panels that are multiplied in place."""
    found, bind = [], _weight_products.bind_panels

    def recording(spec, gpu, panel):
        found.append(panel)
        return bind(spec, gpu, panel)

    monkeypatch.setattr(_weight_products, "bind_panels", recording)
    monkeypatch.setattr(_pair_panels, "_pays", lambda *_: True)
    monkeypatch.setattr(_pair_methods, "DOUBLE_VECTORS", 8)
    return found


def drawn(sizes, profile=GAUSSIAN):
    return make_problem(np.random.default_rng(0), "matmul", profile, sizes, dtype="float64")


@pytest.mark.parametrize(
    ("sizes", "panel"), [((3, 70, 135, 3, 11), (2, 70, 135)), ((2, 251, 135, 3, 11), (1, 128, 135))]
)
def test_a_smaller_last_panel(target, panels, monkeypatch, sizes, panel):
    monkeypatch.setattr(_pair_panels, "_PANEL_BYTES", 170_000)
    drawn(sizes).verify(target)
    assert panels == [panel]


@pytest.mark.gpu
@pytest.mark.parametrize(("t", "kept"), [(128, False), (1024, True)])
def test_few_features_keep_k_for_a_product_in_place(t, kept):
    x, v = (pytest.importorskip("cupy").empty((4096, width)) for width in (3, t))
    way = xkern.explain(xkern.kernel_matmul, Gaussian(1), x, x, v).description
    assert ("kept" in way) == (kept and gpu_for(Device("cuda", 0)).fast_float64)


def test_an_infinity_passes_through_later_segments(target, panels):
    problem = drawn((1, 37, 4301, 3, 11))
    problem.operands[2][:], problem.operands[V][0, 5, 1] = 2, np.inf
    problem.verify(target)
    assert panels


@pytest.mark.parametrize("columns", [2048, 2049, 17_000])
def test_small_terms_after_a_large_one(target, panels, columns):
    """Each term, or the sum of each run or segment, is just under half a unit in the last place."""
    problem = drawn((1, 33, columns, 3, 11))
    x, y, *_, v = problem.operands[: V + 1]
    x[:], y[:], v[:] = 0, 0, 0.99 * 2.0**-53 / 2 ** np.arange(11)
    v[:, 0] = 1
    problem.verify(target)
    assert panels


def test_sums_that_are_too_long_take_another_product(target, panels):
    drawn((1, 33, 17_500, 3, 11)).verify(target, np.array([0, 32]))
    assert not panels


@on_a_gpu
@pytest.mark.parametrize("layout", LAYOUTS)
def test_vectors_in_every_layout(target, panels, layout):
    problem = drawn((2, 135, 2302, 3, 70), LAPLACIAN)
    operands = [*problem.operands]
    operands[V] = laid_out(operands[V], layout)
    dataclasses.replace(problem, operands=operands).verify(target, np.array([0, 77, 134]))
    assert panels


@on_a_gpu
@pytest.mark.parametrize("dtype", ["float32", "float16", "int64", "int8", "bool"])
def test_vectors_of_other_types(target, panels, dtype):
    problem = drawn((1, 135, 2304, 3, 80), LAPLACIAN)
    problem.operands[V] = (3 * problem.operands[V]).round().astype(dtype)
    problem.verify(target, np.array([0, 77, 134]))
    assert panels


@on_a_gpu
@pytest.mark.parametrize("sizes", [(1, 4100, 4096, 128, 512), (1, 9000, 9001, 150, 301)], ids=str)
def test_large_problems(target, panels, sizes):
    drawn(sizes).verify(target, np.array([0, 3000, sizes[1] - 1]))
    assert panels


def test_the_planner_counts_roundings_with_the_run_of_the_large_tiles():
    source = Path(_weight_products.__file__).parent / "_kernels" / "pair_product.cu"
    assert f"kRun = {_weight_products._LARGE_RUN}," in source.read_text()
