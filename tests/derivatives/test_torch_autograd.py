"""Backward and double backward in torch, on every backend that takes tensors."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

pytest.importorskip("torch")

import torch

import xkern
from support.gradients import (
    OPERATIONS,
    assert_close,
    fastest_targets_of,
    inputs,
    masked_inputs,
    problems,
    targets_of,
)
from support.torch_gradients import assert_all_close, gradients, leaves, plain
from xkern import _dispatch
from xkern.testing._drawing import for_all

every_target = pytest.mark.parametrize("target", targets_of("torch"))
every_device = pytest.mark.parametrize("target", fastest_targets_of("torch"))
every_operation = pytest.mark.parametrize("name", OPERATIONS)


@every_target
@every_operation
def test_gradcheck_and_gradgradcheck(on, name):
    tensors = leaves(inputs(name, own_a=name == "log_exp_matmul"), on.device)
    operation = getattr(xkern, name)
    checks = {"fast_mode": True, "check_batched_grad": True}
    assert torch.autograd.gradcheck(operation, tensors, check_forward_ad=True, **checks)
    assert torch.autograd.gradgradcheck(operation, tensors, check_fwd_over_rev=True, **checks)


@every_target
def test_two_orders_match_autograd_of_the_formula(on):
    def two_orders(function, tensors):
        first = gradients(function, tensors, create_graph=True)
        given = [x for x in tensors if x is not None]
        penalty = sum((x**2).sum() for x in first)
        return [*first, *torch.autograd.grad(penalty, given)]

    def check(problem):
        name, arrays = problem
        actual = two_orders(getattr(xkern, name), leaves(arrays, on.device))
        assert_all_close(actual, two_orders(plain(name), leaves(arrays)), 1e-9)

    for_all(on, problems(), check)


@every_target
@every_operation
def test_exponents_far_outside_the_range_of_exp(on, name):
    a, c, d, *u = inputs(name, (20,), 33, 40, dtype="float32")
    a, c = 300 * a, 300 * c
    d = d - (c[:, None, :] - a).max(-1)
    actual = gradients(getattr(xkern, name), leaves([a, c, d, *u], on.device))
    expected = gradients(plain(name), leaves([a, c, d, *u], dtype=torch.float64))
    assert_all_close(actual, expected, 2e-3)


@every_target
@every_operation
def test_masked_terms_have_gradient_zero_whatever_they_hide(on, name):
    hostile, tame = masked_inputs(name)
    actual = gradients(getattr(xkern, name), leaves(hostile, on.device))
    # The log form of the last row is −inf, so the formula is taken over the others.
    tensors = leaves(tame)

    def unmasked_rows(a, c, d, *u):
        result = plain(name)(a[:3], c, d[:, :3], *u)
        return result if name == "exp_cost_sum" else torch.nn.functional.pad(result, (0, 1))

    assert_all_close(actual[1:], gradients(unmasked_rows, tensors)[1:])
    assert actual[1][0, 1] == 0
    assert not actual[2][:, 4].any()
    assert not actual[3][:, 3].any()


@every_target
@every_operation
def test_a_fully_masked_problem_leaves_the_others_untouched(on, name):
    arrays = inputs(name, (3,), 2, 2, dtype="float32")
    arrays[1][1] = -np.inf
    tensors = leaves(arrays, on.device)
    result = getattr(xkern, name)(*tensors)
    assert (result[1] == (-math.inf if name == "log_exp_matmul" else 0)).all()
    first = torch.autograd.grad(result, tensors, torch.ones_like(result), create_graph=True)
    second = torch.autograd.grad(sum((x**2).sum() for x in first), tensors)
    assert all(x.isfinite().all() for x in (*first, *second))
    others = leaves([arrays[0], *(x[::2] for x in arrays[1:])])
    expected = torch.autograd.grad(plain(name)(*others).sum(), others)
    assert_all_close([first[0], *(x[::2] for x in first[1:])], expected, 1e-5)
    assert not any(x[1].any() for x in first[1:])


@every_device
def test_the_log_of_a_masked_row_has_finite_gradients(on):
    a, c, d, _ = inputs()
    c[0] = -np.inf
    tensors = leaves([a, c, d], on.device)
    xkern.exp_matmul(*tensors).log().sum().backward()
    assert all(x.grad.isfinite().all() for x in tensors)


@every_target
def test_the_derivative_in_u_holds_at_zero(on):
    a, c, d, u = leaves([[[0.0, 1.0]], [2.0, 0.0], [0.5], [0.0, 0.0]], on.device, torch.float64)
    xkern.exp_matmul(a, c, d, u).sum().backward()
    assert_close(u.grad, np.exp([2.5, -0.5]))
    assert not any(x.grad.any() for x in (a, c, d))


@every_target
def test_a_broadcast_incoming_gradient(on):
    a, u = leaves([np.zeros((2, 3)), np.ones((1, 3))], on.device, torch.float32)
    xkern.exp_matmul(a, u=u).sum().backward()
    assert_all_close([u.grad, a.grad], [np.full((1, 3), 2), np.full((2, 3), -1)], 1e-6)


@every_target
@pytest.mark.parametrize("long_axis", ["batch", "n"])
def test_lengths_past_the_limits_of_a_launch(on, long_axis):
    length = 2_100_000
    batch, n = (length, 1) if long_axis == "batch" else (1, length)
    arrays = np.zeros((n, 1)), np.zeros((batch, 1)), np.zeros((batch, n)), np.ones((batch, 1))
    a, c, d, u = leaves(arrays, on.device, torch.float32)
    result = xkern.exp_matmul(a, c, d, u)
    result.sum().backward()
    for x, value in ((result, 1), (a.grad, -batch), (c.grad, n), (d.grad, 1), (u.grad, n)):
        assert (x / value - 1).abs().max() < 1e-5


@every_device
@every_operation
@pytest.mark.parametrize(
    "dtypes", ["float16 " * 4, "bfloat16 " * 4, "float32 bfloat16 float64 float16"]
)
def test_each_gradient_has_the_type_and_shape_of_its_input(on, name, dtypes):
    pairs = zip(inputs(name, (5,), 9, 17), dtypes.split(), strict=False)
    tensors = [leaves([x / 2], on.device, getattr(torch, dtype))[0] for x, dtype in pairs]
    actual = gradients(getattr(xkern, name), tensors)[1:]
    expected = gradients(plain(name), [x.detach().double().requires_grad_() for x in tensors])[1:]
    for x, ours, theirs in zip(tensors, actual, expected, strict=True):
        assert (ours.dtype, ours.device) == (x.dtype, x.device)
        assert_close(ours, theirs, max(2 * torch.finfo(x.dtype).eps, 1e-12))


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_the_two_gradients_of_a_cost_cancel_before_they_are_rounded(dtype):
    exact = 1 + torch.finfo(dtype).eps * np.array([[1.0, 2.0, 3.0]])
    (a,) = leaves([exact], dtype=dtype)
    xkern.exp_cost_sum(a).backward()
    assert_close(a.grad.double().numpy() / (np.exp(-exact) * (1 - exact)), [[1, 1, 1]], 0.01)


@every_device
@every_operation
def test_empty_arrays_have_gradient_zero(on, name):
    for batch, n, m in ((0, 3, 4), (2, 0, 4), (2, 3, 0)):
        tensors = leaves(inputs(name, (batch,), n, m), on.device)
        for x, gradient in zip(tensors, gradients(getattr(xkern, name), tensors)[1:], strict=True):
            assert gradient.shape == x.shape
            assert not gradient.any()


@every_device
def test_views_numbers_and_one_tensor_in_two_places(on):
    def through_views(operation):
        return lambda a, c: operation(a.T[::2], c[:, :1].expand(2, 3), c[0, 0], c[:, 1:])

    arrays = inputs()[:2]
    actual = gradients(through_views(xkern.exp_matmul), leaves(arrays, on.device))
    assert_all_close(actual, gradients(through_views(plain("exp_matmul")), leaves(arrays)))
    (c,) = leaves([[0.0, 1.0]], on.device, torch.float64)
    xkern.exp_matmul(torch.tensor([[0, 1]], device=on.device), c, 1.0, [2, 3]).sum().backward()
    assert_close(c.grad, [2 * math.e, 3 * math.e])


@every_target
def test_autocast_changes_nothing(on):
    name = "exp_matmul"
    tensors = leaves(inputs(name, (16,), 32, 32, dtype="float32"), on.device)
    expected = gradients(getattr(xkern, name), tensors)
    with torch.autocast(on.device, torch.bfloat16):
        actual = gradients(getattr(xkern, name), tensors)
    assert all(map(torch.equal, actual, expected))
    assert all(x.dtype == torch.float32 for x in actual)


@every_operation
def test_an_input_changed_in_place_raises(name):
    for at in range(OPERATIONS[name]):
        tensors = [x * 1 for x in leaves(inputs(name))]
        result = getattr(xkern, name)(*tensors)
        tensors[at].add_(1)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            result.sum().backward()


def test_a_result_may_change_in_place_unless_backward_reads_it():
    x, y, v = leaves([[[0.0]], [[1.0]], [2.0]])
    xkern.kernel_matmul(xkern.kernels.Gaussian(1.0), x, y, v).mul_(3).sum().backward()
    assert_all_close([x.grad, v.grad], [[[6 * math.exp(-0.5)]], [3 * math.exp(-0.5)]], 1e-6)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        xkern.exp_matmul(x).mul_(3).sum().backward()


def test_an_input_overwritten_through_out_raises():
    a, c = leaves(inputs(n=4)[:2])
    d = torch.zeros_like(c)
    result = xkern.exp_matmul(a, c, d)
    xkern.exp_matmul(a.detach(), c.detach(), out=d)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


@every_operation
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_nothing_is_recorded_where_gradients_are_off(name, mode):
    tensors = leaves(inputs(name))
    with mode():
        result = getattr(xkern, name)(*tensors)
        assert not torch.is_grad_enabled()
        assert getattr(xkern, name)(*tensors, out=result) is result
    assert result.grad_fn is None
    assert not result.requires_grad
    assert_close(result, plain(name)(*tensors))


@every_operation
def test_enabling_gradients_does_not_undo_inference_mode(name):
    tensors = leaves(inputs(name))
    for _ in range(3):
        assert getattr(xkern, name)(*tensors).requires_grad
    with torch.inference_mode(), torch.enable_grad():
        result = getattr(xkern, name)(*tensors)
    assert not result.requires_grad
    assert_close(result, plain(name)(*tensors))


def test_out_is_refused_while_recording():
    with pytest.raises(ValueError, match="gradients are recorded"):
        xkern.exp_matmul(*leaves(inputs()), out=torch.empty(2, 3, dtype=torch.float64))


def test_a_call_that_records_nothing_bypasses_autograd(monkeypatch):
    monkeypatch.setattr("xkern._interop.torch_autograd.run_intercepted", None)
    tensors = [torch.tensor(x) for x in inputs()]
    assert_close(xkern.exp_matmul(*tensors), plain("exp_matmul")(*tensors))


@pytest.fixture
def planned(monkeypatch):
    """The options of each call that is planned from now on."""
    seen, prepare = [], _dispatch.prepare
    monkeypatch.setattr(_dispatch, "_runners", {})
    monkeypatch.setattr(_dispatch, "prepare", lambda *args: seen.append(args[-1]) or prepare(*args))
    return seen


def test_backward_has_the_options_of_its_forward(planned):
    with xkern.options(backend="reference", max_memory="3MiB"):
        result = xkern.exp_matmul(*leaves(inputs()), threads=1)
    (forward,) = planned
    with xkern.options(backend="numba-cpu"), ThreadPoolExecutor(1) as other_thread:
        result.sum().backward(retain_graph=True)
        other_thread.submit(result.mean().backward).result()
    assert len(planned) > 1
    assert set(planned) == {forward}


def test_only_the_gradients_that_are_needed_are_computed(planned):
    a, c, d, u = map(torch.tensor, inputs())
    xkern.exp_matmul(a, c.requires_grad_(), d, u).sum().backward()
    assert len(planned) == 2


def test_checkpointing_and_hooks_on_saved_tensors():
    from torch.utils.checkpoint import checkpoint

    tensors = leaves(inputs())
    expected = gradients(plain("exp_matmul"), tensors)
    recomputed = functools.partial(checkpoint, xkern.exp_matmul, use_reentrant=False)
    assert_all_close(gradients(recomputed, tensors), expected)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        assert_all_close(gradients(xkern.exp_matmul, tensors), expected)
