"""The function transforms of `torch.func`, and forward mode."""

import itertools

import pytest

pytest.importorskip("torch")

import torch
from torch.autograd import forward_ad
from torch.func import grad, hessian, jacfwd, jacrev, jvp, vmap

import xkern
from support.gradients import OPERATIONS, fastest_targets_of, inputs
from support.torch_gradients import assert_all_close, gradients, leaves, plain
from xkern import _dispatch

every_device = pytest.mark.parametrize("target", fastest_targets_of("torch"))
every_operation = pytest.mark.parametrize("name", OPERATIONS)


def loss(function):
    return lambda *args: function(*args).sin().sum()


def in_all(args):
    return tuple(range(len(args)))


def over_vectors(args):
    return (None, *[0] * (len(args) - 1))


TRANSFORMS = {
    "grad": lambda f, x: grad(loss(f), in_all(x))(*x),
    "jacrev": lambda f, x: jacrev(f, in_all(x))(*x),
    "jacfwd": lambda f, x: jacfwd(f, in_all(x))(*x),
    "jvp": lambda f, x: jvp(f, tuple(x), tuple(y.cos() for y in x)),
    "hessian": lambda f, x: hessian(loss(f), (0, 1))(*x)[0],
    "jacrev of jacfwd": lambda f, x: [jacrev(jacfwd(loss(f), 1), 0)(*x)],
    "vmap of grad": lambda f, x: vmap(grad(loss(f), in_all(x)), over_vectors(x))(*x),
    "grad of vmap": lambda f, x: grad(loss(vmap(f, over_vectors(x))), in_all(x))(*x),
    "vmap of an inner axis": lambda f, x: [vmap(lambda a: f(a, *x[1:]), 1)(x[0][:, None] * x[1])],
    "nested vmap": lambda f, x: [vmap(lambda c: vmap(lambda d: f(x[0], c, d))(x[2]))(x[1])],
}


@every_device
@pytest.mark.parametrize(("transform", "name"), list(zip(TRANSFORMS, itertools.cycle(OPERATIONS))))
def test_a_transform_gives_what_it_gives_of_the_formula(on, name, transform):
    tensors = [torch.tensor(x / 2, device=on.device) for x in inputs(name)]
    apply = TRANSFORMS[transform]
    assert_all_close(apply(getattr(xkern, name), tensors), apply(plain(name), tensors))


def test_vmap_is_one_batched_call(monkeypatch):
    calls, execute = [], _dispatch.execute
    monkeypatch.setattr(_dispatch, "execute", lambda *x: calls.append(x) or execute(*x))
    a, c, d, u = map(torch.tensor, inputs(batch=(7,)))
    vmap(xkern.exp_matmul, (None, 0, 0, 0))(a, c, d, u)
    ((*_, operands, _),) = calls
    assert [tuple(x.shape) for x in operands[:4]] == [(7, 4), (3, 4), (7, 3), (7, 4)]


def outliving_a_transform(x):
    kept = []
    grad(lambda y: kept.append(y * x) or y.sum())(torch.ones_like(x))
    return kept[0]


def symbolic_zeros(x):
    (zeros,) = torch.autograd.grad(x.sgn().sum(), x)
    assert zeros._is_zerotensor()
    return zeros


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: xkern.exp_matmul(x, u=y),
        lambda x, y: xkern.linear_scan(y, x, axis=0),
        lambda x, y: xkern.kernel_matrix(xkern.kernels.Linear(), x, y),
    ],
    ids=["exp_matmul", "linear_scan", "kernel_matrix"],
)
def test_a_cotangent_of_symbolic_zeros_gives_gradients_of_zero(function):
    """That of `sgn` is one. Later rounds take the ways of a known call."""
    x, y = (torch.full((3, 3), value, requires_grad=True) for value in (0.5, 2.0))
    for _ in range(4):
        torch.autograd.grad(function(x, y).sum(), (x, y))
        found = torch.autograd.grad(function(x, y).sgn().sum(), (x, y))
        assert [z.tolist() for z in found] == [[[0] * 3] * 3] * 2
    assert grad(lambda z: function(z, y.detach()).sgn().sum())(x).tolist() == [[0] * 3] * 3


@pytest.mark.parametrize("hollow", [outliving_a_transform, symbolic_zeros])
@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: xkern.exp_matmul(x, u=y),
        lambda x, y: xkern.linear_scan(y, x, axis=0),
        lambda x, y: xkern.kernel_matmul(xkern.kernels.Gaussian(2.0), x, x, y),
    ],
    ids=["exp_matmul", "linear_scan", "kernel_matmul"],
)
def test_a_tensor_without_memory_counts_as_its_values(function, hollow):
    x, y = leaves(inputs(n=4, batch=(4,))[:2])

    def both_ways(given):
        with torch.no_grad():
            unrecorded = function(x, given)
        result = function(x, given)
        return unrecorded, *torch.autograd.grad(result.sum(), (x, y), materialize_grads=True)

    expected = both_ways(hollow(y).clone())
    assert_all_close(both_ways(hollow(y)), expected)


def test_backward_through_vmap():
    tensors = leaves(inputs())
    actual = gradients(vmap(xkern.exp_matmul, (None, 0, 0, 0)), tensors)
    assert_all_close(actual, gradients(plain("exp_matmul"), tensors))


@every_operation
def test_dual_tensors(name):
    def tangent(function):
        a, *others = map(torch.tensor, inputs(name))
        with forward_ad.dual_level():
            return forward_ad.unpack_dual(function(forward_ad.make_dual(a, a.cos()), *others))

    with torch.no_grad():
        assert_all_close(tangent(getattr(xkern, name)), tangent(plain(name)))


def test_forward_over_forward_raises_rather_than_give_zeros():
    with pytest.raises(NotImplementedError, match="reverse mode"):
        jacfwd(jacfwd(xkern.exp_matmul))(torch.zeros(2, 2))


def test_the_vectorised_jacobian_of_autograd():
    tensors = tuple(leaves(inputs()))
    jacobian = torch.autograd.functional.jacobian
    actual = jacobian(xkern.exp_matmul, tensors, vectorize=True)
    assert_all_close(actual, jacobian(plain("exp_matmul"), tensors))
