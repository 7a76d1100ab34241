"""Runs where the example is installed: `tox -e plugin`."""

import numpy as np
import torch

import xkern


def test_calls_are_routed_to_it():
    assert xkern.explain(xkern.exp_matmul, np.zeros((2, 3))).backend == "long-double"


def test_gradients_come_through_it():
    generator = torch.Generator().manual_seed(0)
    shapes = [(3, 4), (2, 4), (2, 3), (2, 4)]
    arguments = [torch.randn(s, generator=generator).double().requires_grad_() for s in shapes]
    with xkern.options(backend="long-double"):
        assert torch.autograd.gradcheck(xkern.exp_matmul, arguments)
        assert torch.autograd.gradgradcheck(xkern.exp_matmul, arguments)
