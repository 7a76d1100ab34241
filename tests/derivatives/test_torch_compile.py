"""`torch.compile`, `torch.export` and the operator that they see."""

import dataclasses
from typing import Any

import numpy as np
import pytest

pytest.importorskip("torch")

import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

import xkern
from support.gradients import OPERATIONS, assert_close, fastest_targets_of, inputs, targets_of
from support.torch_gradients import assert_all_close, gradients, leaves, plain
from xkern._entry import enter
from xkern._interop.torch_operator import OPERATOR

every_target = pytest.mark.parametrize("target", targets_of("torch"))
every_device = pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def compiled(function, **keywords):
    return torch.compile(function, **{"fullgraph": True, "backend": "aot_eager"} | keywords)


def layer(product, log_product, cost):
    def forward(a, c, d, u):
        return product(a.T.T * 0.5, c, d, u).sin() + log_product(a, c) * cost(a, c, d)[..., None]

    return forward


OURS = layer(*(getattr(xkern, name) for name in OPERATIONS))
PLAIN = layer(*map(plain, OPERATIONS))


@every_target
def test_opcheck(on):
    for operation, count, own_a in ((xkern.exp_matmul, 4, False), (xkern.log_exp_matmul, 3, True)):
        tensors = leaves(inputs(own_a=own_a), on.device)
        graph = make_fx(lambda *x, f=operation: f(*x))(*tensors[:count]).graph
        (node,) = (node for node in graph.nodes if node.target is OPERATOR)
        a, c, d, u = tensors[:count] + [None] * (4 - count)
        report = torch.library.opcheck(OPERATOR, ([c, a, d, u, None, None], *node.args[1:]))
        assert set(report.values()) == {"SUCCESS"}


@pytest.mark.parametrize("target", fastest_targets_of("torch"))
def test_static_shapes(on):
    tensors = leaves(inputs(), on.device)
    assert_all_close(gradients(compiled(OURS, dynamic=False), tensors), gradients(PLAIN, tensors))


@every_device
def test_one_graph_of_inductor_serves_every_shape(device):
    counter = CompileCounterWithBackend("inductor")
    function = compiled(OURS, backend=counter, dynamic=True)
    for batch, n, m in ((2, 3, 4), (5, 9, 7), (40, 6, 33)):
        tensors = leaves(inputs(batch=(batch,), n=n, m=m), device)
        assert_all_close(gradients(function, tensors), gradients(PLAIN, tensors))
    assert counter.frame_count == 1


def test_dynamic_shapes_with_several_batch_axes():
    function = compiled(xkern.exp_matmul, dynamic=True)
    for batch in ((2, 5), (6, 7)):
        a, c, d, u = inputs(batch=batch)
        tensors = leaves([a, c[0], d[:, :1], u[0, 0]])
        assert_all_close(gradients(function, tensors), gradients(plain("exp_matmul"), tensors))


def test_transforms_inside_a_compiled_function():
    def per_problem(operation):
        gradient = torch.func.grad(lambda a, c: operation(a, c).sum())
        return torch.func.vmap(gradient, (None, 0))

    a, c = map(torch.tensor, inputs()[:2])
    expected = per_problem(plain("exp_matmul"))(a, c)
    assert_close(compiled(per_problem(xkern.exp_matmul))(a, c), expected)


def test_forward_mode_inside_a_compiled_function():
    def transformed(a):
        return torch.func.jvp(xkern.exp_matmul, (a,), (a + 1,))[1]

    def dual(a):
        with forward_ad.dual_level():
            result = xkern.exp_matmul(forward_ad.make_dual(a, a + 1))
            return forward_ad.unpack_dual(result).tangent

    for function in (transformed, dual):
        assert_close(compiled(function)(torch.zeros(1, 2)), [-2], 1e-6)
    hessian = compiled(torch.func.hessian(lambda a: xkern.log_exp_matmul(a).sum()))
    assert_close(hessian(torch.zeros(1, 2)).reshape(4), [0.25, -0.25, -0.25, 0.25], 1e-6)


def test_the_compiler_does_not_walk_through_the_imported_modules():
    guards = torch._dynamo.explain(lambda a: xkern.exp_matmul(a))(torch.zeros(2, 3)).out_guards
    assert guards
    assert not [guard.name for guard in guards if ".modules" in guard.name]


def test_a_number_that_changes_is_not_stale():
    function = compiled(lambda a, c: xkern.log_exp_matmul(a, c))
    for c in (0.5, 1.5, 2.5, -np.inf):
        assert function(torch.zeros(1, 1), c).item() == pytest.approx(c)


def test_a_compiled_function_keeps_the_options_that_it_was_traced_with():
    a = torch.zeros(2, 3)
    function = compiled(lambda a: xkern.exp_matmul(a))
    with xkern.options(backend="reference"):
        function(a)
    with xkern.options(backend="absent"):
        assert_close(function(a), [3, 3], 1e-6)


def test_an_options_block_inside_a_compiled_function():
    def function(x):
        with xkern.options(threads=3), xkern.options(max_memory="1KiB"):
            inside = enter(_chosen, {"compute_dtype": torch.float64}, x)
        return inside[1:], enter(_chosen, {}, x)[1:]

    assert compiled(function)(torch.ones(1)) == ((3, 1024, "float64"), (None, None, None))


def test_a_block_with_a_graph_break_sets_its_own_calls_and_no_others():
    def function(x, threads):
        before = enter(_chosen, {}, x)[1]
        with xkern.options(threads=threads):
            torch._dynamo.graph_break()
            inside = enter(_chosen, {}, x)[1]
        return before, inside, enter(_chosen, {}, x)[1]

    function = compiled(function, fullgraph=False, backend="eager")
    for threads in (2, 3):
        assert function(torch.ones(1), threads) == (None, threads, None)


def _chosen(options, x):
    return x, options.threads, options.max_memory, options.compute_dtype


@dataclasses.dataclass(frozen=True)
class _Scaled:
    value: Any
    factor: Any


def _scale(options, item):
    return _Scaled(item.value * item.factor(), item.factor)


def test_dataclasses_pass_in_and_out_and_closures_are_told_apart():
    function = compiled(lambda item: enter(_scale, {}, enter(_scale, {}, item)).value)
    for factor in (2, 3):
        assert function(_Scaled(torch.ones(()), lambda k=factor: k)) == factor**2


@pytest.mark.parametrize("name", OPERATIONS)
def test_out_is_written_where_nothing_is_recorded(name):
    tensors = [torch.tensor(x) for x in inputs(name)]
    expected = plain(name)(*tensors)
    out = torch.empty_like(expected)
    function = compiled(lambda out, *x: getattr(xkern, name)(*x, out=out), dynamic=True)
    assert function(out, *tensors) is out
    assert_close(out, expected)


@pytest.mark.parametrize("a", [np.zeros((2, 3)), [[0, 0, 0]] * 2], ids=["numpy", "lists"])
def test_a_call_without_tensors_leaves_the_graph(a):
    result = compiled(lambda a: xkern.exp_matmul(a), fullgraph=False)(a)
    assert isinstance(result, np.ndarray)
    assert_close(result, [3, 3])


def test_export():
    class Layer(torch.nn.Module):
        forward = staticmethod(OURS)

    tensors = leaves(inputs())
    exported = torch.export.export(Layer(), tuple(tensors)).module()
    assert_all_close(gradients(exported, tensors), gradients(PLAIN, tensors))


def test_meta_tensors_give_shapes():
    tensors = leaves(inputs(), "meta")
    result, *found = gradients(xkern.exp_matmul, tensors)
    assert (result.shape, result.device.type) == ((2, 3), "meta")
    assert [x.shape for x in found] == [x.shape for x in tensors]
