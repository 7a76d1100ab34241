"""Kernel matrices and products with their gradients, beside torch's autograd, which keeps K."""

import dataclasses
import functools

import numpy as np

import xkern
from benchmarks.harness import Contest, Row
from benchmarks.rows_kernel_products import KERNELS, Case
from xkern.testing._pair_oracle import Expected, Pairs

ROWS = []


def in_torch(case, x, y, v, sigma, cdist):
    """Half precision is widened, as rounding s would miss the bound."""
    import torch

    if case.kernel == "Linear":
        return x @ y.mT
    dtype, same = x.dtype, y is x
    x, y = (z if z.element_size() > 2 else z.float() for z in (x, y))
    if sigma is not None:
        x = x / sigma
        y = x if same else y / sigma
    if case.kernel == "Polynomial":
        values = (x @ y.mT + 1) ** 3
    else:
        if cdist:
            exponent = torch.cdist(x, y).square() * -0.5
        else:
            left, right = (z.square().sum(1) * -0.5 for z in (x, y))
            exponent = torch.addmm(left[:, None] + right, x, y.mT)
        if case.kernel == "Gaussian":
            values = exponent.exp()
        else:
            u = (exponent * -10).clamp_min(1e-30).sqrt()
            values = (1 + u + u * u / 3) * (-u).exp()
    return values @ v if case.operation == "matmul" else values.to(dtype)


def verifier(case, first, tensors, seed):
    """Checks the gradient of the `first` leaf by the accuracy bound, in a few of its rows."""
    import torch

    x, y, v, g = (z.detach().double().cpu().numpy() for z in (*tensors, seed))
    k, working = KERNELS[case.kernel], "float64" if case.dtype == "float64" else "float32"

    def pairs(left, right):
        return Pairs(k._profile(), (left, right, *k._parameters(), None, None), working)

    def moments(rows, w, power=1):
        weights = (v, g[rows], None) if case.operation == "matmul" else (None, None, w[rows])
        return pairs(x[rows], y).moment(*weights, power)

    rows = np.unique(np.linspace(0, (case.m if first == "v" else case.n) - 1, 3).astype(int))
    if first == "v":
        value, bound = pairs(y[rows], x).matmul(g)
    elif first == "x":
        value, bound = moments(rows, g + g.T if case.operation == "symmetric" else g)[0]
        value, bound = (z * (2 if hasattr(k, "sigma") else 1) for z in (value, bound))
    else:
        # The cotangent has only these rows, so that the oracle's sums stay short.
        found = moments(rows, g, 2)[0] if case.per_feature else moments(rows, g)[1]
        value, bound, rows = -2 * found.value.sum(0), 2 * found.bound.sum(0), ...
    bound = bound + torch.finfo(tensors[0].dtype).eps * np.abs(value)

    def verify(gradient, slack=1):
        Expected(value, slack * bound).verify(gradient.double().cpu().numpy()[rows], "float64")

    return verify


def step(case, leaves, device):
    """A forward and a backward pass, for the gradients of the named `leaves`."""
    import torch

    x, y, v = (z[0] for z in case.tensors(device))
    y = x if case.operation == "symmetric" else y
    sigma = x.new_ones(case.d if case.per_feature else ()) if "sigma" in leaves else None
    wanted = [{"x": x, "y": y, "v": v, "sigma": sigma}[name].requires_grad_() for name in leaves]
    shape = case.n, case.t if case.operation == "matmul" else case.m
    seed = checked = torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(x)
    if leaves[0] == "sigma":
        rows = np.linspace(0, case.n - 1, 3).astype(int)
        checked = torch.zeros_like(seed)
        checked[rows] = seed[rows]
    check = verifier(case, leaves[0], (x, y, v), checked)

    def ours():
        k = KERNELS[case.kernel]
        k = k if sigma is None else dataclasses.replace(k, sigma=sigma)
        if case.operation == "matmul":
            return xkern.kernel_matmul(k, x, y, v)
        return xkern.kernel_matrix(k, x, y)

    def passes(forward, *arguments):
        """Its result is a function that runs it again, with the cotangent that is checked."""

        def run(cotangent=seed):
            return torch.autograd.grad(forward(*arguments), wanted, cotangent)[0], run

        return run

    peers = {"torch": functools.partial(passes, in_torch, case, x, y, v, sigma, False)}
    if hasattr(KERNELS[case.kernel], "sigma"):
        peers["torch.cdist"] = functools.partial(passes, in_torch, case, x, y, v, sigma, True)

    def verify(result, slack=1):
        gradient, again = result
        check(gradient if checked is seed else again(checked)[0], slack)

    return Contest(passes(ours), verify, peers, functools.partial(verify, slack=10))


def linear_backward(case, device):
    """The gradients of both clouds, given a dense cotangent."""
    import torch

    x, y = leaves = [z[0].requires_grad_() for z in case.tensors(device)[:2]]
    seed = torch.randn(case.n, case.m).to(x)
    turned = dataclasses.replace(case, m=case.d, d=case.m)
    of_x = turned.verifier([z[None] for z in (seed, y.detach().T, seed)])

    def backward(matrix):
        return lambda: torch.autograd.grad(matrix, leaves, seed, retain_graph=True)

    return Contest(
        backward(case.ours(x, y, None)),
        lambda gradients: of_x(gradients[0]),
        {"torch.matmul": lambda: backward(x @ y.T)},
        verify_peer=lambda gradients: of_x(gradients[0], slack=10),
    )


def BESIDE(device):
    on_gpu = device == "cuda"
    n, deep = (4096, 1024) if on_gpu else (1000, 256)
    few, thin = (
        ((200, 200, 20_000), (20_000, 100, 512)) if on_gpu else ((100, 100, 5000), (5000, 20, 256))
    )
    matrix = functools.partial(Case, operation="matrix")
    symmetric = functools.partial(Case, operation="symmetric", dtype="float64")
    points, everything = ("x", "y"), ("x", "y", "v")
    steps = {
        "matrix": (matrix(n, n, 64), points),
        "deep": (matrix(n, n, deep), points),
        "float64": (matrix(n, n, 64, dtype="float64"), points),
        "float64-deep": (matrix(n, n, deep, dtype="float64"), points),
        "bfloat16": (matrix(n, n, deep, dtype="bfloat16"), points),
        "few-points": (matrix(*few), points),
        "thin": (matrix(*thin, dtype="float64"), points),
        "one-side": (matrix(n, n // 4, 128, dtype="float64"), ("x",)),
        "symmetric": (symmetric(n, n, deep, dtype="float32"), ("x",)),
        "sigma": (symmetric(n, n, 64, kernel="Matern"), ("sigma",)),
        "per-feature": (symmetric(n, n, 128, per_feature=True), ("sigma",)),
        "polynomial": (matrix(n, n, deep, kernel="Polynomial"), points),
        "product": (Case(n, n, 128, dtype="float64"), everything),
        "deep-product": (Case(n, n, deep, dtype="float64"), everything),
        "vectors": (Case(n, n, 128, 64, dtype="float64"), everything),
        "many-vectors": (Case(n, n, 128, 512), everything),
        "float64-many-vectors": (Case(n, n, 128, 512, dtype="float64"), everything),
        "only-vectors": (Case(n, n, deep), ("v",)),
        "small": (matrix(100, 100, 8), points),
        "small-linear": (matrix(100, 100, 8, kernel="Linear"), points),
    }
    if on_gpu:
        steps["float64-most-vectors"] = Case(n, n, 128, 2048, dtype="float64"), everything
    linear = functools.partial(
        matrix, *((n, n, deep) if on_gpu else (1024, 1024, 512)), kernel="Linear"
    )
    backwards = {"matrix-linear": linear(), "half-linear": linear(dtype="bfloat16")}
    return [
        Row(
            f"kernel-training-{name}",
            f"{case}, with gradients in {', '.join(leaves)}",
            device,
            0.9,
            functools.partial(step, case, leaves, device),
        )
        for name, (case, leaves) in steps.items()
    ] + [
        Row(
            f"kernel-{name}-backward",
            f"backward of a {case}",
            device,
            0.9,
            functools.partial(linear_backward, case, device),
        )
        for name, case in backwards.items()
    ]
