"""Compares gradients in torch. Import it only once torch is known to be installed."""

import functools

import torch

from support.gradients import assert_close, formula


def leaves(arrays, device="cpu", dtype=None):
    """NumPy arrays as tensors that require gradients."""
    return [
        None if x is None else torch.tensor(x, device=device, dtype=dtype, requires_grad=True)
        for x in arrays
    ]


def plain(name):
    return functools.partial(formula, torch, name)


def gradients(function, tensors, **keywords):
    """The result, and the gradients of a fixed weighted sum of it in each tensor that is given."""
    result = function(*tensors)
    weights = (torch.arange(result.numel(), device=result.device) % 7 - 2.5) / 4
    given = [x for x in tensors if x is not None]
    seed = weights.reshape(result.shape).to(result.dtype)
    return [result, *torch.autograd.grad(result, given, seed, **keywords)]


def assert_all_close(actual, expected, tolerance=1e-10):
    for ours, theirs in zip(actual, expected, strict=True):
        assert_close(ours, theirs, tolerance)
