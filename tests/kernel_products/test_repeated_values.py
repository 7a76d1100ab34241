"""An array that repeats its values by a stride of 0 gives what its copy gives."""

import itertools

import numpy as np
import pytest

import xkern
from support.kernels import normal
from xkern._primitives.pairs import PAIR_GRADIENT, PAIR_NORMAL
from xkern.kernels import Gaussian
from xkern.plugin import Decline

torch = pytest.importorskip("torch")

SHAPES = (2, 4, 3), (2, 5, 3), (2, 5, 2), (2, 4, 2)


@pytest.fixture(params=["fused", "composed"])
def way(request, monkeypatch):
    monkeypatch.setattr("xkern._dispatch._runners", {})
    if request.param == "composed":
        for primitive in (PAIR_NORMAL, PAIR_GRADIENT):
            planner = f"xkern_numba_cpu._planners.{primitive.name}.plan"
            monkeypatch.setattr(planner, lambda spec: Decline("this is a test"))


def results(x, y, v, w):
    found = [xkern.kernel_normal_matmul(Gaussian(1.0), x, y, v, z) for z in (w, None)]
    leaves = [z.detach().requires_grad_() for z in (x, y, v)]
    return [*found, *torch.autograd.grad(xkern.kernel_matmul(Gaussian(1.0), *leaves), leaves, w)]


@pytest.mark.parametrize("axis", range(3))
def test_normal_products_and_gradients(way, axis):
    arrays = [torch.from_numpy(z) for z in normal(*SHAPES, dtype="float64")]
    for repeats in itertools.product((False, True), repeat=len(arrays)):
        given = [
            z.narrow(axis, 0, 1).expand(z.shape) if repeated else z
            for z, repeated in zip(arrays, repeats, strict=True)
        ]
        wanted = results(*(z.contiguous() for z in given))
        for got, copy in zip(results(*given), wanted, strict=True):
            np.testing.assert_allclose(got, copy, atol=1e-13, strict=True)
