"""A matrix of tensors that is repeated natively, or by a matcher, sees all that torch would."""

import sys
import weakref

import pytest

pytest.importorskip("torch")

import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import xkern
from xkern import _recall
from xkern._interop.torch_arrays import Torch
from xkern.kernels import Linear


@pytest.fixture(autouse=True, params=["native", "matcher"])
def long_ways(request, monkeypatch):
    """Gets an item for each call that is not recognised."""
    calls, resolve, glance = [], _recall.resolve, Torch.glance
    monkeypatch.setattr("xkern._dispatch._runners", {})
    if request.param == "native":
        monkeypatch.setattr(_recall, "resolve", lambda given: calls.append(1) or resolve(given))
    else:
        monkeypatch.setattr("xkern._runners.PointerRunner.native_maker", lambda _: None)
        monkeypatch.setattr(Torch, "glance", lambda *given: calls.append(1) or glance(*given))
    return calls


@pytest.fixture
def know(long_ways):
    """Repeats a call until it is recognised."""

    def know(x, y):
        for _ in range(3):
            long_ways.clear()
            assert_is_right(x, y)
        assert not long_ways
        return x, y

    return know


def points(n, d=6, dtype=torch.float32):
    return torch.randint(-9, 10, (n, d), generator=torch.Generator().manual_seed(n)).to(dtype)


def matrix(x, y):
    return xkern.kernel_matrix(Linear(2.0, -3.0), x, y)


def wanted(x, y):
    dtype = torch.promote_types(x.dtype, y.dtype)
    return 2 * x.to(dtype) @ y.to(dtype).mT - 3


def assert_is_right(x, y):
    found, expected = matrix(x, y), wanted(x, y)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)
    assert found.requires_grad == expected.requires_grad
    assert found.is_inference() == expected.is_inference()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("n", "m", "d"), [(5, 7, 6), (3000, 1, 100), (9, 10, 20_000)])
def test_new_values_are_read(know, long_ways, n, m, d, dtype):
    x, y = know(points(n, d, dtype), points(m, d, dtype))
    first = matrix(x, y)
    assert_is_right(x + 1, y - 2)
    assert not long_ways
    assert torch.equal(first, wanted(x, y))
    assert first.resize_(2 * n * m).numel() == 2 * n * m


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_take_gamma_and_beta_in_float32(long_ways, monkeypatch, dtype):
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    x, y = points(5, dtype=dtype), points(7, dtype=dtype)
    for gamma in 1 + 2**-12, 3 + 2**-12, 1 - 2**-12, 2 + 2**-12:
        long_ways.clear()
        found = xkern.kernel_matrix(Linear(gamma, -3.0), x, y)
        assert torch.equal(found, (gamma * x.double() @ y.double().T - 3).to(dtype))
    assert not long_ways
    assert matrix(x.requires_grad_(), y).requires_grad


class Subclass(torch.Tensor):
    pass


CHANGES = {
    "transposed": lambda x: x.T,
    "reshaped": lambda x: x.view(1, 6, 6),
    "broadcast": lambda x: x[:1].expand(6, 6),
    "shifted": lambda x: torch.cat([x[0, :1], x.flatten()])[1:].view(6, 6),
    "negated": torch._neg_view,
    "zeros": lambda x: torch._efficientzerotensor(x.shape),
    "integers": lambda x: x.int(),
    "float64": lambda x: x.double(),
    "parameter": torch.nn.Parameter,
    "frozen parameter": lambda x: torch.nn.Parameter(x, requires_grad=False),
    "gradient": lambda x: x.clone().requires_grad_(),
    "subclass": lambda x: x.as_subclass(Subclass),
}


@pytest.mark.parametrize("name", CHANGES)
def test_another_tensor_is_not_taken_for_the_known_one(know, name):
    x, y = know(points(6), points(7)[:6].clone())
    for _ in range(3):
        assert_is_right(CHANGES[name](x), y)
        assert_is_right(x, CHANGES[name](y))
        assert_is_right(x, y)


def test_a_tensor_that_changes_in_place(know):
    x, y = know(points(6), points(7))
    assert_is_right(x.t_(), y)
    x.t_().data = points(6, dtype=torch.float64)
    assert_is_right(x, y)
    with pytest.raises(ValueError, match="features"):
        matrix(points(6).resize_(9, 4), y)


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.to_sparse(),
        lambda x: x.to_sparse_csr(),
        lambda x: x.to_mkldnn(),
        lambda x: x.to("meta"),
        lambda x: x.to(torch.complex64).conj(),
        lambda x: torch.nested.nested_tensor(list(x)),
        lambda x: torch.nested.nested_tensor(list(x), layout=torch.jagged),
        lambda x: torch.quantize_per_tensor(x, 1, 0, torch.qint8),
    ],
    ids=["sparse", "compressed", "opaque", "meta", "complex", "nested", "jagged", "quantised"],
)
def test_what_a_first_call_refuses_is_refused(know, change):
    x, y = points(6), points(7)
    with pytest.raises((TypeError, ValueError, RuntimeError)) as first:
        matrix(x, change(y))
    know(x, y)
    with pytest.raises(first.type):
        matrix(x, change(y))
    for _ in range(3):
        assert torch.equal(xkern.kernel_matrix(Linear(torch.tensor(2.0), -3.0), x, y), wanted(x, y))
    with pytest.raises((TypeError, ValueError, RuntimeError)):
        xkern.kernel_matrix(Linear(change(y), -3.0), x, y)


def test_a_tensor_without_memory_is_refused(know):
    x, y = know(points(6), points(7))
    freed, escaped = y.clone(), []
    freed.untyped_storage().resize_(0)
    torch.func.functionalize(lambda z: escaped.append(z + 1) or z)(y)
    for empty in (freed, *escaped):
        with pytest.raises(ValueError, match="no memory"):
            matrix(x, empty)


def test_a_column_may_have_the_name_of_a_tensors_attribute():
    frame = pytest.importorskip("pandas").DataFrame({"is_cpu": [1.0, 0.0], "b": [1.0, 2.0]})
    assert xkern.kernel_matrix(Linear(), frame).tolist() == [[2, 2], [2, 4]]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_call_learnt_without_gradients_does_not_lose_them(know, mode):
    x, y = torch.nn.Parameter(points(5)), points(7)
    with mode():
        know(x, y)
    assert_is_right(x, y)
    (gradient,) = torch.autograd.grad(matrix(x, y).sum(), x)
    assert torch.equal(gradient, 2 * y.sum(0).expand(5, 6))


def test_modes_that_begin_later(know):
    x, y = know(points(5), points(7))
    with torch.inference_mode():
        assert_is_right(x, y)
    expected = wanted(x, y)
    with torch.autocast("cpu"):
        assert torch.equal(matrix(x, y), expected)
    with forward_ad.dual_level():
        found = forward_ad.unpack_dual(matrix(forward_ad.make_dual(x, x + 1), y))
        assert torch.equal(found.tangent, wanted(x + 1, y) - wanted(0 * x, y))


@pytest.mark.parametrize(
    "transform",
    [
        lambda x, y: make_fx(matrix)(x, y),
        lambda x, y: torch.compile(matrix, backend="eager", fullgraph=True),
        lambda x, y: lambda x, y: torch.vmap(matrix, (0, None))(torch.stack([y[:5], x]), y)[1],
    ],
    ids=["make_fx", "compile", "vmap"],
)
def test_a_transform_sees_the_call(know, transform):
    x, y = know(points(5), points(7))
    assert torch.equal(transform(x, y)(x + 1, y), wanted(x + 1, y))


def test_layouts_that_take_turns_are_all_recognised(know, long_ways):
    pairs = [(x, y) for x in (points(6), points(6).T) for y in (points(7), points(7).T.clone().T)]
    pairs += [(points(n), points(7)) for n in range(8, 20)]
    for pair in pairs:
        know(*pair)
    for pair in pairs:
        assert_is_right(*pair)
    assert not long_ways


def test_no_tensor_is_kept_or_lost(know):
    x, y = know(points(5), points(7))
    before = sys.getrefcount(x)
    results = [weakref.ref(matrix(x, y)) for _ in range(100)]
    assert sys.getrefcount(x) == before
    results.append(weakref.ref(x))
    del x
    assert all(result() is None for result in results)


def recorded(x, y):
    found = [(z, torch.autograd.grad(z, (x, y), z.detach())) for z in (matrix(x, y), wanted(x, y))]
    torch.testing.assert_close(*found, rtol=0, atol=0)


def test_a_recorded_call_is_recognised_and_sees_hooks_that_begin_later(know, long_ways):
    x, y = know(points(5).requires_grad_(), points(7).requires_grad_())
    recorded(x, y)
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda z: saved.append(z) or z, lambda z: z):
        matrix(x, y)
    assert [z.ndim for z in saved] == [2, 2, 0, 0]
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert_is_right(x, y)
    recorded(x, y)


def test_a_recorded_call_keeps_no_tensor_beyond_its_graph(know):
    x, y = know(points(5).requires_grad_(), points(7))
    results = [weakref.ref(matrix(x, y)) for _ in range(10)]
    results += map(weakref.ref, (x, y))
    del x, y
    assert all(result() is None for result in results)
