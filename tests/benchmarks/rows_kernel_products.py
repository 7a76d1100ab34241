"""Gaussian products on the CPU, with sigma 1 and standard normal points divided by √d."""

import functools

import numpy as np

import xkern
from benchmarks.harness import Contest, Row
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian
from xkern.testing._pair_oracle import Pairs

_TILE_PAIRS = 2**19


def inputs(n, m, d, t=1):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((count, d), np.float32) / np.float32(d**0.5) for count in (n, m))
    return x, y, rng.standard_normal((m, t), np.float32)


def verifier(arrays, slack=1):
    """Checks 16 rows against float64 differences, by the accuracy bound."""
    x, y, v = arrays
    rows = np.unique(np.linspace(0, len(x) - 1, 16).astype(int))
    gaussian = Profile("gaussian")
    expected = [
        Pairs(gaussian, (x[[row]], y, 1, None, None, None, None), "float32").matmul(v)
        for row in rows
    ]

    def verify(result):
        for row, wanted in zip(rows, expected, strict=True):
            wanted._replace(bound=slack * wanted.bound).verify(np.asarray(result)[[row]], "float32")

    return verify


def by_differences(xp, x, y, v):
    """Written out by feature, the form that compilers fuse best."""
    squares = sum((x[:, k, None] - y[:, k]) ** 2 for k in range(x.shape[1]))
    values = xp.exp(squares * -0.5)
    return (values * v[:, 0]).sum(1)[:, None] if v.shape[1] == 1 else values @ v


def torch_compile(arrays):
    import torch

    torch.compiler.reset()
    compiled = torch.compile(lambda *args: by_differences(torch, *args), dynamic=False)
    x, y, v = map(torch.from_numpy, arrays)
    return lambda: compiled(x, y.T.contiguous().T, v)


def jax_jit(arrays):
    import jax

    compiled = jax.jit(functools.partial(by_differences, jax.numpy))
    return functools.partial(compiled, *(jax.device_put(z, jax.devices("cpu")[0]) for z in arrays))


def tiled_torch(arrays):
    """The expanded distance, in place, on tiles that fit the cache."""
    import torch

    x, y, v = map(torch.from_numpy, arrays)
    rows = min(len(x), 512)
    columns = _TILE_PAIRS // rows

    def call():
        left, right = ((z * z).sum(1) * -0.5 for z in (x, y))
        out = torch.zeros(len(x), v.shape[1])
        for points, norms, part in zip(*(z.split(rows) for z in (x, left, out)), strict=True):
            for others, offsets, vectors in zip(
                *(z.split(columns) for z in (y, right, v)), strict=True
            ):
                tile = (norms[:, None] + offsets).addmm_(points, others.T)
                part.addmm_(tile.exp_(), vectors)
        return out

    return call


def scikit_learn(arrays):
    from sklearn.metrics.pairwise import rbf_kernel

    x, y, v = arrays
    parts = np.array_split(x, -(-len(x) // 1024))
    return lambda: np.concatenate([rbf_kernel(part, y, gamma=0.5) @ v for part in parts])


def keops(arrays):
    from pykeops.numpy import LazyTensor

    x, y, v = arrays
    squares = ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)
    return lambda: ((squares * -0.5).exp() * LazyTensor(v[None])).sum(1, backend="CPU")


def peers(d, t):
    """Fused differences hold a whole matrix, or compile for minutes, unless d and t are small."""
    fused = {"torch.compile": torch_compile, "jax.jit": jax_jit} if d <= 16 and t == 1 else {}
    return fused | {"tiled torch": tiled_torch, "scikit-learn": scikit_learn, "KeOps": keops}


def contest(n, m, d, t=1):
    arrays = inputs(n, m, d, t)
    return Contest(
        lambda: xkern.kernel_matmul(Gaussian(1.0), *arrays),
        verifier(arrays),
        {name: functools.partial(peer, arrays) for name, peer in peers(d, t).items()},
        verify_peer=verifier(arrays, slack=10),
    )


def backward_contest(n, m, d, device="cpu"):
    """The gradients of x, y, v and sigma, with the forward product as their peer."""
    import torch

    arrays = (*inputs(n, m, d), np.ones((), np.float32))
    x, y, v, sigma = leaves = [torch.from_numpy(z).to(device).requires_grad_() for z in arrays]
    product, seed = xkern.kernel_matmul(Gaussian(sigma), x, y, v), torch.randn(n, 1).to(device)

    def verify(gradients):
        pairs = Pairs(Profile("gaussian"), (arrays[0][:4], arrays[1], 1, *[None] * 4), "float32")
        expected = pairs.moment(arrays[2], seed[:4].cpu().numpy(), None, 1)[0]
        expected.verify(gradients[0][:4].cpu().numpy() / 2, "float32")

    return Contest(
        lambda: torch.autograd.grad(product, leaves, seed, retain_graph=True),
        verify,
        {"xkern forward": lambda: lambda: xkern.kernel_matmul(Gaussian(sigma), x, y, v)},
    )


def rows(name, d, target):
    case, shape = f"Gaussian product, 20k × 20k, d = {d}", (20_000, 20_000, d)
    slow = ("scikit-learn", "KeOps")
    return [
        Row(name, case, "cpu", target, functools.partial(contest, *shape), slow_peers=slow),
        Row(
            f"{name}-backward",
            f"backward of {name}",
            "cpu",
            0.2,
            functools.partial(backward_contest, *shape),
        ),
    ]


ROWS = [*rows("C6", 3, 2.2), *rows("C7", 64, 2)]
