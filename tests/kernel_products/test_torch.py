"""Gradients of kernel products in torch."""

import pytest

pytest.importorskip("torch")

import math

import numpy as np
import torch

import xkern
from support.gradients import assert_close, targets_of
from support.kernels import CASES, crossed, inverse_quadric, normal
from support.targets import require
from support.torch_gradients import assert_all_close, gradients, leaves
from xkern import _dispatch
from xkern.kernels import Gaussian, Laplacian, Linear, Radial, Sigmoid

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
GAUSSIAN = CASES["Gaussian"]
OPERATIONS = {
    "matrix": (xkern.kernel_matrix, lambda k: k, [(2, 1, 6, 3), (3, 7, 3)]),
    "matmul": (xkern.kernel_matmul, lambda k, v: k @ v, [(2, 6, 3), (7, 3), (3, 1, 7, 2)]),
    "normal": (
        xkern.kernel_normal_matmul,
        lambda k, v, w: ((k @ v + w)[..., None, :] @ k)[..., 0, :],
        [(6, 3), (2, 7, 3), (7,), (6,)],
    ),
}


def both_ways(case, operation, **options):
    """xkern's function of the arrays and then the parameters, the formula's, and the arrays."""
    function, formula, shapes = OPERATIONS[operation]
    count = len(shapes)

    def ours(*z):
        return function(case.make(*z[count:]), *z[:count], **options)

    def theirs(*z):
        return formula(case.matrix(torch, *z[:2], *z[count:]), *z[2:count])

    return ours, theirs, [*normal(*shapes), *map(np.asarray, case.parameters)]


@pytest.mark.parametrize(
    ("device", "name"), crossed(DEVICES, CASES, ["Gaussian per feature", "Polynomial", "Radial"])
)
def test_every_gradient_is_that_of_the_formula(device, name):
    for operation in OPERATIONS:
        ours, theirs, arrays = both_ways(CASES[name], operation)
        tensors = leaves(arrays, device)
        assert_all_close(gradients(ours, tensors), gradients(theirs, tensors))


@pytest.mark.parametrize(
    ("target", "name"),
    crossed(
        targets_of("torch"),
        ["Gaussian per feature", "Laplacian", "Polynomial"],
        ["Gaussian per feature"],
    ),
)
def test_gradcheck(target, name):
    for operation in ("matrix", "matmul"):
        ours, _, arrays = both_ways(CASES[name], operation, backend=require(target).backend)
        assert torch.autograd.gradcheck(ours, leaves(arrays, target.device), fast_mode=True)


@pytest.mark.parametrize("name", ["Gaussian", "Gaussian per feature", "Sigmoid"])
def test_each_argument_alone_gets_the_same_gradient(name):
    ours, _, arrays = both_ways(CASES[name], "matmul")
    _, *expected = gradients(ours, leaves(arrays))
    for at, wanted in enumerate(expected):
        fixed = list(map(torch.tensor, arrays))
        alone = gradients(
            lambda z, at=at, f=fixed: ours(*f[:at], z, *f[at + 1 :]), leaves(arrays[at : at + 1])
        )
        assert_close(alone[1], wanted)


@pytest.mark.parametrize("d", [1, 40])
@pytest.mark.parametrize("target", targets_of("torch"))
def test_coincident_points_add_nothing(target, d):
    x, y = torch.zeros(20, d), torch.zeros(40, d)
    y[::2, 0] = 1
    x, y = (z.to(require(target).device).requires_grad_() for z in (x, y))
    got = xkern.kernel_matmul(Laplacian(1), x, y, y.new_ones(40), backend=target.backend)
    got.sum().backward()
    assert_close(got / 20, np.full(20, 1.367879), 1e-6)
    assert_close(x.grad / 20, np.tile(np.eye(d)[0] * 0.367879, (20, 1)), 1e-6)
    assert not y.grad[1::2].any()


@pytest.mark.parametrize("d", [3, 40])
@pytest.mark.parametrize(
    ("device", "name"), crossed(DEVICES, ["Gaussian", "Laplacian"], ["Laplacian"])
)
def test_float32_gradients_of_far_clusters_keep_their_digits(device, name, d):
    x, v, centres = normal((150, d), (150,), (3, d))
    arrays = [(x / d**0.5 + 1000 * np.tile(centres, (50, 1))).astype("f"), v.astype("f"), 1.25]
    case = CASES[name]
    got = gradients(
        lambda x, v, s: xkern.kernel_matmul(case.make(s), x, x, v),
        leaves(arrays, device, torch.float32),
    )
    expected = gradients(
        lambda x, v, s: case.matrix(torch, x, x, s) @ v, leaves(arrays, device, torch.float64)
    )
    assert_all_close(got, expected, 2e-5)


def test_the_matrix_of_points_with_themselves():
    tensors = leaves(normal((9, 3)))
    got = gradients(lambda x: xkern.kernel_matrix(Laplacian(2.0), x), tensors)
    assert_all_close(got, gradients(lambda x: CASES["Laplacian"].matrix(torch, x, x, 2), tensors))


def test_the_normal_product_in_pieces():
    ours, theirs, arrays = both_ways(GAUSSIAN, "normal", max_memory=40_000)
    arrays[0], arrays[3] = normal((2000, 3), (2000,))
    assert_all_close(gradients(ours, leaves(arrays)), gradients(theirs, leaves(arrays)))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_half_precision_gradients_have_the_types_of_their_arguments(dtype):
    ours, theirs, arrays = both_ways(GAUSSIAN, "matmul")
    tensors = [*leaves(arrays[:3], dtype=dtype), *leaves(arrays[3:])]
    got = gradients(ours, tensors)
    assert [x.dtype for x in got] == [dtype] * 4 + [torch.float64]
    wide = [x.detach().double().requires_grad_() for x in tensors]
    assert_all_close(got, gradients(theirs, wide), 1e-2)


def test_without_a_derivative_only_the_vectors_are_differentiated():
    x, v = leaves(normal((5, 3), (5,)))
    k = Radial(inverse_quadric)
    (of_v,) = torch.autograd.grad(xkern.kernel_matmul(k, x.detach(), None, v).sum(), v)
    assert_close(of_v, CASES["Radial"].matrix(torch, x, x, 1).sum(0))
    with pytest.raises(NotImplementedError, match="derivative=dfn"):
        xkern.kernel_matmul(k, x, x, v).sum().backward()


def test_a_second_derivative_in_the_points_raises():
    x, v = leaves(normal((5, 3), (5,)))
    (first,) = torch.autograd.grad(
        xkern.kernel_matmul(Gaussian(1), x, x, v)[0], x, create_graph=True
    )
    with pytest.raises(NotImplementedError, match="no derivative"):
        first.square().sum().backward()


def test_the_gradient_of_the_vectors_is_differentiable_beside_those_of_the_points():
    def mixed(function):
        tensors = leaves(arrays)
        first = torch.autograd.grad(function(*tensors).sum(), tensors, create_graph=True)
        return torch.autograd.grad(first[2].square().sum(), tensors[:2])

    ours, theirs, arrays = both_ways(GAUSSIAN, "matmul")
    assert_all_close(mixed(ours), mixed(theirs))


@pytest.mark.parametrize("mapped", range(4))
def test_vmap_of_grad_over_each_argument(mapped):
    ours, theirs, arrays = both_ways(CASES["Gaussian per feature"], "matmul")
    tensors = list(map(torch.tensor, arrays))
    tensors[mapped] = torch.stack([tensors[mapped], 2 * tensors[mapped]], -1)
    axes = tuple(-1 if at == mapped else None for at in range(4))
    got, expected = (
        torch.func.vmap(torch.func.grad(lambda *z, f=f: f(*z).sin().sum(), (0, 1, 2, 3)), axes)(
            *tensors
        )
        for f in (ours, theirs)
    )
    assert_all_close(got, expected)


@pytest.mark.parametrize("name", ["Matern 1.5", "Polynomial", "Radial"])
def test_compile_takes_the_whole_graph(name):
    ours, theirs, arrays = both_ways(CASES[name], "normal")
    torch.compiler.reset()
    compiled = torch.compile(ours, fullgraph=True, backend="aot_eager")
    assert_all_close(gradients(compiled, leaves(arrays)), gradients(theirs, leaves(arrays)))


def test_a_host_tensor_as_sigma_is_checked():
    with pytest.raises(ValueError, match="sigma is -1"):
        Gaussian(torch.tensor(-1.0, requires_grad=True))


@pytest.mark.gpu
def test_on_a_gpu_sigma_may_stay_on_the_host_and_is_never_waited_for():
    ours, theirs, arrays = both_ways(CASES["Gaussian per feature"], "matmul")
    tensors = [*leaves(arrays[:3], "cuda"), *leaves(arrays[3:])]
    assert_all_close(gradients(ours, tensors), gradients(theirs, leaves(arrays, "cuda")))
    tensors[3] = -tensors[3].cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        got = ours(*tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert got.isnan().all()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["cupy-rawkernel", "numba-cuda", "torch-streamed"])
@pytest.mark.parametrize("precision", ["highest", "high"])
def test_tf32_does_not_cancel_a_distance(backend, precision):
    x, before = torch.tensor([[10000.0]], device="cuda"), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision(precision)
    try:
        got = xkern.kernel_matmul(Gaussian(1), x, x + 1, [1], backend=backend)
    finally:
        torch.set_float32_matmul_precision(before)
    assert got.item() == pytest.approx(0.606531, 1e-6)


@pytest.mark.gpu
def test_neither_pass_holds_the_matrix():
    tensors = leaves([*normal((20_000, 3), (20_000, 3), (20_000,)), 1.0], "cuda", torch.float32)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    xkern.kernel_matmul(Gaussian(tensors[3]), *tensors[:3], max_memory="4MiB").sum().backward()
    assert torch.cuda.max_memory_allocated() - before <= 6 * 2**20


@pytest.mark.parametrize("device", DEVICES)
def test_torch_alone_runs_a_function_that_is_plain_arithmetic(device):
    from xkern_torch_streamed._pair_profiles import is_arithmetic

    assert not any(map(is_arithmetic, [inverse_quadric, lambda s: max(s, 1), lambda s: np.exp(s)]))
    x, k = torch.tensor(normal((5, 3))[0], device=device), Radial(lambda s: (1 + s) ** -0.5)
    assert is_arithmetic(k.fn)
    got = xkern.kernel_matrix(k, x, backend="torch-streamed")
    assert_close(got, CASES["Radial"].matrix(torch, x, x, 1))


@pytest.mark.parametrize(
    ("sigma", "message"),
    [
        (lambda one: [one, one], "sigma is a sequence of arrays; stack them"),
        (lambda one: (1.0, one), "sigma is a sequence of arrays; stack them"),
        (lambda one: one * 1j, "sigma has dtype complex64"),
        (lambda one: one[None].to_sparse(), "sigma .*sparse"),
    ],
)
def test_a_sigma_of_the_wrong_kind(sigma, message):
    with pytest.raises(TypeError, match=message):
        Gaussian(sigma(torch.ones((), requires_grad=True)))


@pytest.mark.parametrize("backend", ["reference", "numba-cpu", "torch-streamed"])
def test_the_gradient_of_a_saturated_sigmoid_keeps_its_digits(backend):
    x = torch.tensor([[-9.0], [0.0], [9.0], [200.0]], requires_grad=True)
    xkern.kernel_matrix(Sigmoid(), x, torch.ones(1, 1), backend=backend).sum().backward()
    expected = (x.detach().double().cosh() ** -2).float()
    torch.testing.assert_close(x.grad, expected, rtol=1e-5, atol=1e-30)


@pytest.mark.parametrize("backend", ["reference", "torch-streamed", "numba-cpu"])
@pytest.mark.parametrize("k", [xkern.kernels.Linear(), xkern.kernels.Gaussian(3.0)], ids=repr)
def test_transposed_points_give_an_exactly_symmetric_matrix(k, backend):
    x = torch.randn(13, 37, dtype=torch.float64, generator=torch.Generator().manual_seed(0)).T
    matrix = xkern.kernel_matrix(k, x, backend=backend)
    assert torch.equal(matrix, matrix.T)


@pytest.mark.parametrize("sigma_shape", [(), (0,)])
def test_points_without_features_get_empty_gradients(sigma_shape):
    shapes = (3, 0), (2, 0), sigma_shape
    x, y, sigma = leaves = [torch.ones(shape, requires_grad=True) for shape in shapes]
    total = sum(xkern.kernel_matrix(k, x, y).sum() for k in (Gaussian(sigma), Linear()))
    assert total == 6
    for leaf, gradient in zip(leaves, torch.autograd.grad(total, leaves), strict=True):
        assert torch.equal(gradient, torch.zeros_like(leaf))


@pytest.mark.parametrize("sigma_shape", [(), (4,)])
def test_a_gradient_in_sigma_holds_no_moments_of_shared_points(monkeypatch, sigma_shape):
    sizes, new_runner = [], _dispatch._new_runner

    def spy(key, library, like, call, operands, *rest):
        shapes = call.result_shapes(None if z is None else z.shape for z in operands)
        sizes.extend(map(math.prod, shapes))
        return new_runner(key, library, like, call, operands, *rest)

    x, y, sigma = torch.rand(9, 2, 4), torch.rand(50, 4), torch.ones(sigma_shape).requires_grad_()
    total = xkern.kernel_matrix(Gaussian(sigma), x, y).sum()
    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(_dispatch, "_new_runner", spy)
    total.backward()
    assert max(sizes) == x.numel()
