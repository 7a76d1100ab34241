"""exp_matmul with its gradients in all four arguments. Shapes are (batch, n, m)."""

import functools

import xkern
from benchmarks.harness import Contest, Row
from benchmarks.rows_exp_matmul import formula, inputs

PIECE = 32


def verifier(tensors, seed, slack=1):
    """Checks parts of each gradient against float64, by the accuracy bound on its own sum."""
    import torch

    a, c, d, u, g = (x.detach().double() for x in (*tensors, seed))

    def check(actual, exponents, weights, axis):
        terms = sum(exponents).exp() * weights
        bound = 8 * 2.0**-23 * (terms.abs() * (8 + sum(map(abs, exponents)))).sum(axis)
        error = (actual - terms.sum(axis)).abs()
        assert (error <= slack * bound).all(), f"{(error / bound).max():.3g} of the bound"

    def verify(gradients):
        of_a, of_c, of_d, of_u = gradients
        for b in torch.linspace(0, len(c) - 1, 4).long():
            exponents, weights = (-a, c[b], d[b, :, None]), g[b, :, None] * u[b]
            check(of_c[b], exponents, weights, 0)
            check(of_d[b], exponents, weights, 1)
            check(of_u[b], exponents, g[b, :, None], 0)
        for n in torch.linspace(0, len(a) - 1, 4).long():
            check(of_a[n], (-a[n], c, d[:, n, None]), -g[:, n, None] * u, 0)

    return verify


def problem(shape, device):
    import torch

    tensors = [x.requires_grad_() for x in inputs(shape, device)]
    generator = torch.Generator(device).manual_seed(1)
    return tensors, torch.randn(shape[:2], generator=generator, device=device)


def both_passes(shape, device):
    import torch

    tensors, seed = problem(shape, device)

    def step(function):
        return lambda: torch.autograd.grad(function(*tensors), tensors, seed)

    def compiled():
        torch.compiler.reset()
        return step(torch.compile(functools.partial(formula, torch), dynamic=False))

    def in_pieces():
        """The compiled backward holds every term, for which a large batch has no room."""
        torch.compiler.reset()
        function = torch.compile(functools.partial(formula, torch), dynamic=False)
        a, *vectors = tensors

        def call():
            of_a, others = torch.zeros_like(a), []
            for *parts, g in zip(*(x.detach().split(PIECE) for x in (*vectors, seed)), strict=True):
                leaves = [a, *(x.requires_grad_() for x in parts)]
                first, *rest = torch.autograd.grad(function(*leaves), leaves, g)
                of_a += first
                others.append(rest)
            return of_a, *map(torch.cat, zip(*others, strict=True))

        return call

    return Contest(
        step(xkern.exp_matmul),
        verifier(tensors, seed),
        {"torch.compile": compiled, "torch.compile in pieces": in_pieces},
        verify_peer=verifier(tensors, seed, slack=10),
    )


def backward_alone(shape, device):
    import torch

    tensors, seed = problem(shape, device)
    result = xkern.exp_matmul(*tensors)
    return Contest(
        lambda: torch.autograd.grad(result, tensors, seed, retain_graph=True),
        verifier(tensors, seed),
        {"xkern's forward": lambda: lambda: xkern.exp_matmul(*tensors)},
    )


ROWS = [
    Row(f"{name}-{part}", f"exp_matmul {shape}, {case}", device, target, build_row)
    for name, shape, device in (
        ("C1", (256, 2048, 2048), "cpu"),
        ("G1", (1024, 4096, 4096), "cuda"),
    )
    for part, case, target, build_row in (
        ("training", "forward and backward", 1, functools.partial(both_passes, shape, device)),
        ("backward", "backward", 0.2, functools.partial(backward_alone, shape, device)),
    )
]
