"""Gaussian products and point-cloud Sinkhorn on a GPU, with the inputs of the CPU's rows."""

import functools

import xkern
from benchmarks.harness import Contest, Row
from benchmarks.rows_kernel_products import backward_contest, by_differences, inputs, verifier
from xkern.kernels import Gaussian

_TILE_PAIRS = 2**28
_EPS, _ITERATIONS = 0.1, 10


def on_gpu(arrays):
    import torch

    return [torch.from_numpy(x).cuda() for x in arrays]


def torch_compile(tensors):
    import torch

    torch.compiler.reset()
    compiled = torch.compile(lambda *args: by_differences(torch, *args), dynamic=False)
    x, y, v = tensors
    return lambda: compiled(x, y.T.contiguous().T, v)


def _exponentials(products, left, right):
    return (products + left[:, None] + right).exp()


def _row_sums(products, left, right, v):
    return (_exponentials(products, left, right) * v[:, 0]).sum(1, keepdim=True)


def tiled_torch_compile(tensors):
    """The expanded distance from a float32 product, and the rest fused."""
    import torch

    x, y, v = tensors
    rows = _TILE_PAIRS // len(y)
    exponentials, row_sums = (torch.compile(f, dynamic=False) for f in (_exponentials, _row_sums))

    def finish(*tile):
        return row_sums(*tile, v) if v.shape[1] == 1 else exponentials(*tile) @ v

    def call():
        left, right = ((z * z).sum(1) * -0.5 for z in (x, y))
        tiles = zip(x.split(rows), left.split(rows), strict=True)
        return torch.cat([finish(points @ y.T, norms, right) for points, norms in tiles])

    return call


def keops(tensors):
    from pykeops.torch import LazyTensor

    x, y, v = tensors
    squares = ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)
    return lambda: ((squares * -0.5).exp() * LazyTensor(v[None])).sum(1)


def contest(n, m, d, t=1, backend=None):
    """With a `backend`, its one peer is the default."""
    arrays = inputs(n, m, d, t)
    tensors = on_gpu(arrays)
    product = functools.partial(xkern.kernel_matmul, Gaussian(1.0), *tensors)
    fused = {"torch.compile": torch_compile} if d <= 16 and t == 1 else {}
    peers = fused | {"tiled torch.compile": tiled_torch_compile, "KeOps": keops}
    if backend:
        peers = {"cupy-rawkernel": lambda _: functools.partial(product, backend="cupy-rawkernel")}
    verify = verifier(arrays)
    return Contest(
        functools.partial(product, backend=backend) if backend else product,
        lambda result: verify(result.cpu()),
        {name: functools.partial(peer, tensors) for name, peer in peers.items()},
        verify_peer=lambda result: verify(result.cpu(), slack=10),
    )


def exact_potentials(x, y):
    """Plain iterations in float64, from g = 0."""
    import torch

    def soft_minimum(points, others, potential):
        offsets = (potential - others.square().sum(1)) / _EPS
        tiles = points.split(_TILE_PAIRS // 2 // len(others))
        sums = [offsets.addmm(tile, others.T, alpha=2 / _EPS).logsumexp(1) for tile in tiles]
        count = points.new_tensor(len(others))
        return points.square().sum(1) - _EPS * (torch.cat(sums) - count.log())

    x, y = x.double(), y.double()
    g = y.new_zeros(len(y))
    for _ in range(_ITERATIONS):
        f = soft_minimum(x, y, g)
        g = soft_minimum(y, x, f)
    return f, g


def flash_sinkhorn(x, y, tf32):
    from flash_sinkhorn.sinkhorn_solvers import sinkhorn_flashstyle_alternating

    a, b = (z.new_full((len(z),), 1 / len(z)) for z in (x, y))
    keywords = {"eps": _EPS, "n_iters": _ITERATIONS, "allow_tf32": tf32}
    return lambda: sinkhorn_flashstyle_alternating(x, y, a, b, **keywords)


def sinkhorn_contest(n, d, tf32=False):
    """With `tf32` the peer is less accurate, and is not checked."""
    x, y = on_gpu(inputs(n, n, d)[:2])
    wanted = exact_potentials(x, y)
    largest_cost = float(x.norm(dim=1).max() + y.norm(dim=1).max()) ** 2

    def verify(potentials, slack=1):
        """Up to the constant that may pass between them, within 8ε of the largest cost."""
        f, g = (got - exact for got, exact in zip(potentials, wanted, strict=True))
        error = max((f - f.mean()).abs().max(), (g + f.mean()).abs().max())
        assert error <= slack * 8 * 2.0**-23 * largest_cost, f"an error of {error:.3g}"

    def solve():
        transport = xkern.sinkhorn(xkern.PointCloud(x, y), eps=_EPS, n_iter=_ITERATIONS)
        return transport.f, transport.g

    return Contest(
        solve,
        verify,
        {"flash-sinkhorn": functools.partial(flash_sinkhorn, x, y, tf32)},
        verify_peer=None if tf32 else functools.partial(verify, slack=10),
    )


def product_rows(name, n, d, target):
    case, shape = f"Gaussian product, {n // 1000}k × {n // 1000}k, d = {d}", (n, n, d)
    backward = functools.partial(backward_contest, *shape, "cuda")
    return [
        Row(name, case, "cuda", target, functools.partial(contest, *shape), slow_peers=("KeOps",)),
        Row(f"{name}-backward", f"backward of {name}", "cuda", 0.2, backward),
    ]


def sinkhorn_row(name, d, target, tf32=False):
    case = f"point-cloud Sinkhorn, 50k, d = {d}, eps {_EPS}, {_ITERATIONS} iterations"
    case += ", against TF32" * tf32
    build = functools.partial(sinkhorn_contest, 50_000, d, tf32)
    return Row(name, case, "cuda", target, build, slow_peers=("flash-sinkhorn",))


ROWS = [
    *product_rows("G7", 100_000, 3, 1.6),
    Row(
        "G7-numba-cuda",
        "G7 on numba-cuda",
        "cuda",
        0.5,
        functools.partial(contest, 100_000, 100_000, 3, backend="numba-cuda"),
    ),
    *product_rows("G8", 100_000, 64, 4),
    *product_rows("G9", 50_000, 256, 2),
    sinkhorn_row("G10", 64, 5),
    sinkhorn_row("G10-tf32", 64, 1, tf32=True),
    sinkhorn_row("G11", 3, 4),
]
