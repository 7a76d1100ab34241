"""A repeated kernel matrix or product skips its checks, and must not differ from the first."""

import numpy as np
import pytest

import xkern
from support.kernels import normal
from support.targets import params, require
from xkern._ops import kernel_products
from xkern.kernels import Gaussian, Laplacian, Linear
from xkern.testing import Target

OPTIONS = {"backend": "reference"}
TARGETS = params(
    [
        Target("numba-cpu", "numpy", "cpu"),
        Target("reference", "torch", "cpu"),
        Target("cupy-rawkernel", "torch", "cuda"),
        Target("cupy-rawkernel", "cupy", "cuda"),
    ]
)


def test_a_repeated_call_reads_its_own_kernel_and_points(monkeypatch):
    x, y, v = normal((5, 3), (5, 3), (5, 2), dtype="float64")
    for number in (1.0, 2, 0.5):
        for other in (None, y, x):
            z = x if other is None else other
            r = np.linalg.norm(x[:, None] - z, axis=-1) / number
            for k, wanted in (
                (Gaussian(number), np.exp(-r * r / 2)),
                (Laplacian(number), np.exp(-r)),
                (Linear(number, -number), number * (x @ z.T - 1)),
            ):
                np.testing.assert_allclose(xkern.kernel_matrix(k, x, other, **OPTIONS), wanted)
                got = xkern.kernel_matmul(k, x, other, v, **OPTIONS)
                np.testing.assert_allclose(got, wanted @ v)
        monkeypatch.setattr(kernel_products, "gather_points", None)


def test_a_repeated_call_is_checked_like_the_first():
    (x,), k = normal((5, 3), dtype="float32"), Gaussian(1.0)
    xkern.kernel_matrix(k, x, **OPTIONS)
    for k.sigma in (0, -1.0, np.nan, 1e-40):
        with pytest.raises(ValueError, match="sigma"):
            xkern.kernel_matrix(k, x, **OPTIONS)


def test_numbers_keep_the_working_precision():
    (x,) = normal((5, 3), dtype="float32")
    k, options = Linear(0.1, 0.7), {"compute_dtype": "float64", **OPTIONS}
    np.testing.assert_array_equal(*(xkern.kernel_matrix(k, x, **options) for _ in range(2)))


def gaussian(x, y, sigma):
    return np.exp(-0.5 * (((np.float64(x)[:, None] - y) / sigma) ** 2).sum(-1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("kind", ["scalar", "host", "one", "each", "wide", "half"])
def test_a_repeated_call_takes_other_kinds_of_sigma(target, monkeypatch, kind):
    require(target)
    x, y, v = arrays = normal((5, 3), (4, 3), (4, 1), dtype="float32")
    given, options = [target.array(z) for z in arrays], {"backend": target.backend}
    for number in (1.0, 3.0):
        sigma = number * np.array(1.0 if kind in ("scalar", "one") else [1, 2, 4])
        typed = np.array(sigma, {"wide": "float64", "half": "float16"}.get(kind, "float32"))
        k = Gaussian(sigma if kind in ("scalar", "host") else target.array(typed))
        matrix = xkern.kernel_matrix(k, *given[:2], **options)
        product = xkern.kernel_matmul(k, *given, **options)
        wanted = gaussian(x, y, sigma)
        np.testing.assert_allclose(target.numpy(matrix), wanted, rtol=1e-5)
        np.testing.assert_allclose(target.numpy(product), wanted @ v, atol=1e-5)
        monkeypatch.setattr(kernel_products, "gather_points", None)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("bad", [0, -1, np.nan])
def test_a_repeated_call_notices_a_sigma_that_has_changed(target, bad):
    require(target)
    x, host = target.array(normal((5, 3), dtype="float32")[0]), np.ones(3, np.float32)
    for sigma in (target.array(host.copy()), host):
        k = Gaussian(sigma)
        xkern.kernel_matrix(k, x, backend=target.backend)
        sigma[1] = bad
        if target.device == "cuda" and sigma is not host:
            assert np.isnan(target.numpy(xkern.kernel_matrix(k, x, backend=target.backend))).all()
        else:
            with pytest.raises(ValueError, match="sigma"):
                xkern.kernel_matrix(k, x, backend=target.backend)


@pytest.mark.parametrize("target", TARGETS[1:3])
def test_a_repeated_call_gives_sigma_its_gradient(target, monkeypatch):
    require(target)
    x, y = normal((5, 3), (4, 3), dtype="float64")
    for sigma in (np.array([1.0, 2, 3]), np.array([2.0, 1, 5])):
        leaf = target.array(sigma).requires_grad_()
        points = map(target.array, (x, y))
        xkern.kernel_matrix(Gaussian(leaf), *points, backend=target.backend).sum().backward()
        wanted = np.einsum("ij,ijk->k", gaussian(x, y, sigma), (x[:, None] - y) ** 2 / sigma**3)
        np.testing.assert_allclose(target.numpy(leaf.grad), wanted)
        monkeypatch.setattr(kernel_products, "gather_points", None)


@pytest.mark.parametrize("target", TARGETS[2:])
def test_a_repeated_call_in_half_precision_keeps_all_of_sigma(target, monkeypatch):
    require(target)
    x, y = normal((5, 3), (4, 3), dtype="float16")
    for sigma in (1.0, 0.5002):
        got = target.call(xkern.kernel_matrix, Gaussian(sigma), x, y)
        assert got.dtype == np.float16
        np.testing.assert_allclose(got, gaussian(x, y, sigma), rtol=5.5e-4, atol=4e-8)
        monkeypatch.setattr(kernel_products, "gather_points", None)


def test_a_sigma_too_small_for_the_points_serves_in_a_wider_type():
    x, k = np.eye(2, dtype=np.float32), Gaussian(np.full(2, 1e-39))
    for _ in ("new", "repeated"):
        got = xkern.kernel_matrix(k, x, compute_dtype="float64", **OPTIONS)
        np.testing.assert_array_equal(got, x)


@pytest.mark.gpu
def test_a_repeated_call_has_its_scratch_on_its_stream_and_in_a_graph():
    """Other work takes whatever memory is free, and overwrites it."""
    torch = pytest.importorskip("torch")
    x, y, v = (
        torch.randint(-3, 4, z, device="cuda").float() for z in [(9, 40), (9000, 40), (9000, 2)]
    )
    assert xkern.explain(xkern.kernel_matmul, Linear(), x, y, v).scratch_bytes
    wanted = (x.double() @ y.double().T @ v.double()).float()
    for _ in range(3):
        xkern.kernel_matmul(Linear(), x, y, v)
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    before = torch.cuda.memory_allocated()
    with torch.cuda.stream(side):
        assert torch.equal(xkern.kernel_matmul(Linear(), x, y, v), wanted)
    assert torch.cuda.memory_allocated() == before
    with torch.cuda.graph(graph):
        found = xkern.kernel_matmul(Linear(), x, y, v)
    others = [torch.full((2**n,), 7.0, device="cuda") for n in range(8, 22)]
    v *= 2
    graph.replay()
    assert torch.equal(found, 2 * wanted)
    assert all((z == 7).all() for z in others)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("at", range(3))
@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_repeated_product_notices_each_tensor_that_has_changed(device, at):
    torch = pytest.importorskip("torch")
    known = [*torch.randint(-9, 9, (3, 4, 4), device=device).float()]

    def product(change):
        x, y, v = (change(z) if n == at else z for n, z in enumerate(known))
        got = xkern.kernel_matmul(Linear(2.0, 3.0), x, y, v)
        wanted = (2 * x.double() @ y.double().T + 3) @ v.double()
        assert torch.equal(got.double(), wanted)
        assert got.requires_grad == wanted.requires_grad

    def shifted(z):
        return torch.cat([z[0, :1], z.flatten()])[1:].view(4, 4)

    kept, double = torch.Tensor.clone, torch.Tensor.double
    for change in (kept, torch.t, torch._neg_view, shifted, double, torch.nn.Parameter, kept):
        for _ in range(3):
            product(change)
    for change in (torch.Tensor.to_sparse_csr, lambda z: torch.nested.nested_tensor(list(z))):
        with pytest.raises(TypeError, match=r"sparse|nested"):
            product(change)
