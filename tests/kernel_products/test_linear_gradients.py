"""The points of a linear matrix get their gradients from two more matrices."""

import pytest

pytest.importorskip("torch")

import numpy as np
import torch

import xkern
from support.kernels import normal
from support.torch_gradients import assert_all_close, gradients, leaves
from xkern.kernels import Linear

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])


def ours(x, y=None, **options):
    return xkern.kernel_matrix(Linear(3, 5), x, y, **options)


def formula(x, y=None):
    return 3 * x @ (x if y is None else y).mT + 5


@devices
@pytest.mark.parametrize("budget", [None, 1 << 20])
@pytest.mark.parametrize(
    "shapes",
    [
        [(6, 3), (7, 3)],
        [(6, 6), (6, 6)],
        [(2, 1, 6, 3), (3, 7, 3)],
        [(1, 40), (2, 300, 40)],
        [(2, 5, 1), (2, 1, 1)],
        [(2, 9, 4)],
        [(2, 6, 3), (2, 7, 3)],
        [(0, 3), (4, 3)],
    ],
    ids=str,
)
def test_they_are_those_of_the_formula(device, shapes, budget):
    """The second pass finds its calls known, and the third is recorded."""
    tensors = leaves(normal(*shapes), device)
    for graph in False, False, True:
        got = gradients(lambda *z: ours(*z, max_memory=budget), tensors, create_graph=graph)
        assert_all_close(got, gradients(formula, tensors))


@devices
def test_one_side_alone_from_a_cotangent_that_repeats(device):
    x, y = leaves(normal((6, 3), (7, 3)), device)
    got = torch.autograd.grad((ours(x, y.detach()) + ours(x.detach(), y)).sum(), (x, y))
    assert_all_close(got, [3 * y.sum(0).expand_as(x), 3 * x.sum(0).expand_as(y)])


@devices
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_is_rounded_once_also_after_a_batch(device, dtype):
    """Sums of these whole numbers are exact in float32."""
    rng = np.random.default_rng(0)
    arrays = [rng.integers(-9, 10, shape).astype(float) for shape in [(3, 200, 72), (136, 72)]]
    got = gradients(ours, leaves(arrays, device, dtype))
    for found, exact in zip(got, gradients(formula, leaves(arrays, device)), strict=True):
        assert torch.equal(found, exact.to(dtype))


def test_they_can_be_differentiated_again():
    tensors = leaves(normal((2, 4, 3), (5, 3)))
    assert torch.autograd.gradcheck(ours, tensors, check_forward_ad=True)
    assert torch.autograd.gradgradcheck(ours, tensors)


def test_mapped_and_compiled():
    x, y = leaves(normal((2, 4, 3), (5, 3)))
    got, wanted = (
        torch.func.vmap(torch.func.grad(lambda *z, f=f: f(*z).sin().sum(), (0, 1)), (0, None))(x, y)
        for f in (ours, formula)
    )
    assert_all_close(got, wanted)
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, dynamic=True, backend="aot_eager")
    assert_all_close(gradients(compiled, [x, y]), gradients(formula, [x, y]))
