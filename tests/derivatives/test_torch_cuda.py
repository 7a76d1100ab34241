"""Streams and CUDA graphs in forward and backward."""

import pytest

pytest.importorskip("torch")

import torch

import xkern
from support.gradients import OPERATIONS, inputs, targets_of
from support.torch_gradients import assert_all_close, gradients, leaves, plain

pytestmark = pytest.mark.parametrize("target", targets_of("torch", ["cuda"]))
SLOW_CYCLES = 100_000_000


def problem(name="exp_matmul"):
    return leaves(inputs(name, (40,), 70, 90), "cuda")


@pytest.mark.parametrize("name", OPERATIONS)
def test_a_graph_captures_forward_and_backward(on, name):
    tensors, side = problem(name), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        gradients(getattr(xkern, name), tensors)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=side):
        captured = gradients(getattr(xkern, name), tensors)
    for _ in range(2):
        with torch.no_grad():
            for x in tensors:
                x.mul_(0.75)
        graph.replay()
        fresh = [x.detach().requires_grad_() for x in tensors]
        assert_all_close(captured, gradients(plain(name), fresh))


def test_inductor_with_cuda_graphs(on):
    torch.compiler.reset()
    function = torch.compile(xkern.exp_matmul, fullgraph=True, mode="reduce-overhead")
    for step in range(1, 5):
        tensors = [(x.detach() / step).requires_grad_() for x in problem()]
        torch.compiler.cudagraph_mark_step_begin()
        assert_all_close(gradients(function, tensors), gradients(plain("exp_matmul"), tensors))


@pytest.mark.parametrize("named", [False, True], ids=["current", "keyword"])
def test_backward_waits_for_a_slow_cotangent(on, named):
    tensors, side, other = problem(), torch.cuda.Stream(), torch.cuda.Stream()
    fresh = problem()
    expected = torch.autograd.grad(plain("exp_matmul")(*fresh).sum(), fresh)
    gradients(xkern.exp_matmul, fresh)
    with torch.cuda.stream(side):
        for _ in range(2):
            result = xkern.exp_matmul(*tensors, stream=other if named else None)
            seed = torch.zeros_like(result)
            torch.cuda.synchronize()
            torch.cuda._sleep(SLOW_CYCLES)
            actual = [x.clone() for x in torch.autograd.grad(result, tensors, seed.add_(1))]
    side.synchronize()
    assert_all_close(actual, expected)


def test_nothing_waits_for_the_device(on):
    tensors = problem()
    expected = gradients(xkern.exp_matmul, tensors)
    torch.cuda.set_sync_debug_mode("error")
    try:
        actual = gradients(xkern.exp_matmul, tensors)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, actual, expected))
