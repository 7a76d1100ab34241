"""Gaussian products on the CPU, and other kernels and shapes on either device.

Sigma is 1, and points are standard normal divided by √d.
"""

import functools
import itertools
from dataclasses import dataclass

import numpy as np

import xkern
from benchmarks.harness import Contest, Row
from xkern._primitives.pairs import Profile
from xkern.kernels import Gaussian, Laplacian, Linear, Matern, Polynomial
from xkern.testing._pair_oracle import Expected, Pairs

_TILE_PAIRS = 2**19
KERNELS = {
    "Gaussian": Gaussian(1.0),
    "Laplacian": Laplacian(1.0),
    "Matern": Matern(1.0, 2.5),
    "Linear": Linear(),
    "Polynomial": Polynomial(3, 1.0, 1.0),
}


def inputs(n, m, d, t=1):
    rng = np.random.default_rng(0)
    x, y = (rng.standard_normal((count, d), np.float32) / np.float32(d**0.5) for count in (n, m))
    return x, y, rng.standard_normal((m, t), np.float32)


def verifier(arrays):
    """Checks 16 rows against float64 differences, by the accuracy bound."""
    x, y, v = arrays
    rows = np.unique(np.linspace(0, len(x) - 1, 16).astype(int))
    gaussian = Profile("gaussian")
    expected = [
        Pairs(gaussian, (x[[row]], y, 1, None, None, None, None), "float32").matmul(v)
        for row in rows
    ]

    def verify(result, slack=1):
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


def tiled_cdist(arrays):
    import torch

    x, y, v = tensors = [torch.from_numpy(z)[None] for z in arrays]
    case = Case(x.shape[1], *y.shape[1:], v.shape[2])
    return lambda: case.in_torch(*tensors, cdist=True)[0]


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
    tiled = {"tiled torch": tiled_torch, "tiled torch.cdist": tiled_cdist}
    return fused | tiled | {"scikit-learn": scikit_learn, "KeOps": keops}


def contest(n, m, d, t=1):
    arrays = inputs(n, m, d, t)
    return Contest(
        lambda: xkern.kernel_matmul(Gaussian(1.0), *arrays),
        verify := verifier(arrays),
        {name: functools.partial(peer, arrays) for name, peer in peers(d, t).items()},
        verify_peer=functools.partial(verify, slack=10),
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


@functools.cache
def gaussian_per_feature(d, device):
    import torch

    return Gaussian(torch.ones(d, device=device))


@dataclass(frozen=True)
class Case:
    """`operation` is "matmul", "normal", "matrix" or "symmetric"."""

    n: int
    m: int
    d: int
    t: int = 1
    batch: int = 1
    operation: str = "matmul"
    kernel: str = "Gaussian"
    dtype: str = "float32"
    transposed: bool = False
    per_feature: bool = False
    """Whether a Gaussian's sigma is a tensor of ones."""
    numpy: bool = False
    """Whether xkern is given NumPy arrays, and not tensors."""
    softmax: bool = False
    """Whether points are the softmax of normal values times 4, which span many magnitudes."""

    def __str__(self):
        size = f"{self.batch} × " * (self.batch > 1) + f"{self.n} × {self.m}, d = {self.d}"
        what = {"matmul": "product", "normal": "normal product", "symmetric": "symmetric matrix"}
        notes = [f"t = {self.t}"] * (self.t > 1) + [self.dtype] * (self.dtype != "float32")
        notes += ["transposed"] * self.transposed + ["a sigma per feature"] * self.per_feature
        notes += ["NumPy arrays"] * self.numpy + ["softmax outputs"] * self.softmax
        return ", ".join([f"{self.kernel} {what.get(self.operation, 'matrix')}", size, *notes])

    def tensors(self, device):
        import torch

        arrays = inputs(self.batch * self.n, self.batch * self.m, self.d, self.t)
        x, y, v = (
            torch.from_numpy(z)
            .to(device, getattr(torch, self.dtype))
            .unflatten(0, (self.batch, -1))
            for z in arrays
        )
        if self.softmax:
            x, y = ((z * (4 / z.std())).softmax(-1) for z in (x, y))
        if self.transposed:
            x, y, v = (z.mT.contiguous().mT for z in (x, y, v))
        return x, x if self.operation == "symmetric" else y, v

    def ours(self, x, y, v):
        k = gaussian_per_feature(self.d, x.device) if self.per_feature else KERNELS[self.kernel]
        if self.operation in ("matrix", "symmetric"):
            return xkern.kernel_matrix(k, x, y)
        product = xkern.kernel_matmul if self.operation == "matmul" else xkern.kernel_normal_matmul
        return product(k, x, y, v)

    def verifier(self, tensors):
        """Checks a few rows of the last problem by the accuracy bound."""
        import torch

        x, y, v = (z[-1].double().cpu() for z in tensors)
        k, working = KERNELS[self.kernel], "float64" if self.dtype == "float64" else "float32"
        if self.operation == "normal":
            # The bounds of the two products add, so the inner one's is carried through.
            matrices = [self.values(part[None], y[None], exact=True)[0] for part in x.split(512)]
            inner, size = (torch.cat([z @ u for z in matrices]) for u in (v, v.abs()))
            x, y, v = y, x, inner
        rows = np.unique(np.linspace(0, len(x) - 1, 4).astype(int))
        pairs = Pairs(
            k._profile(), (x[rows].numpy(), y.numpy(), *k._parameters(), None, None), working
        )
        value, bound = (
            pairs.matrix() if self.operation in ("matrix", "symmetric") else pairs.matmul(v.numpy())
        )
        if self.operation == "normal":
            bound = 2 * pairs.matmul(size.numpy()).bound
        bound = bound + torch.finfo(tensors[0].dtype).eps * np.abs(value)

        def verify(result, slack=1):
            got = torch.as_tensor(result).reshape(self.batch, len(x), -1)[-1, rows]
            Expected(value, slack * bound).verify(got.double().cpu().numpy(), "float64")

        return verify

    def values(self, x, y, exact=False):
        """The kernel matrix in torch, in place, from a matrix product or else from `cdist`."""
        import torch

        if self.kernel in ("Linear", "Polynomial"):
            return x @ y.mT if self.kernel == "Linear" else (x @ y.mT).add_(1).pow_(3)
        if exact:
            r = torch.cdist(x, y)
            if self.kernel == "Gaussian":
                return r.square_().mul_(-0.5).exp_()
        else:
            left, right = ((z * z).sum(2) * -0.5 for z in (x, y))
            exponent = (left[:, :, None] + right[:, None]).baddbmm_(x, y.mT)
            if self.kernel == "Gaussian":
                return exponent.exp_()
            r = exponent.mul_(-2).clamp_(min=0).sqrt_()
        if self.kernel == "Laplacian":
            return r.neg_().exp_()
        u = r.mul_(-(5**0.5))
        return (u / 3).sub_(1).mul_(u).add_(1).mul_(u.exp_())

    def in_torch(self, x, y, v, cdist=False):
        """Products go by tiles. Half precision is widened, as a distance would miss the bound."""

        dtype = x.dtype
        x, y, v = (z if z.element_size() > 2 else z.float() for z in (x, y, v))
        if self.per_feature:
            x, y = (z / gaussian_per_feature(self.d, x.device).sigma for z in (x, y))
        if self.operation in ("matrix", "symmetric"):
            return self.values(x, y, cdist).to(dtype)
        pairs = 2**27 if x.is_cuda else 2 * _TILE_PAIRS
        whole = self.operation == "normal"
        columns = self.m if whole else min(self.m, pairs // min(self.n, int(pairs**0.5)))
        rows = min(self.n, max(pairs // columns, 1))
        together = max(pairs // (rows * columns), 1)
        out = x.new_zeros(self.batch, self.m if whole else self.n, self.t)
        for xs, ys, vs, outs in zip(*(z.split(together) for z in (x, y, v, out)), strict=True):
            for i, j in itertools.product(range(0, self.n, rows), range(0, self.m, columns)):
                tile = self.values(xs[:, i : i + rows], ys[:, j : j + columns], cdist)
                if whole:
                    outs.baddbmm_(tile.mT, tile @ vs)
                else:
                    outs[:, i : i + rows] += tile @ vs[:, j : j + columns]
        return out.to(dtype)

    def in_scikit_learn(self, x, y):
        from sklearn.metrics import pairwise

        x, y = x[0].numpy(), None if y is x else y[0].numpy()
        if self.kernel == "Gaussian":
            return pairwise.rbf_kernel(x, y, gamma=0.5)[None]
        return pairwise.linear_kernel(x, y)[None]

    def contest(self, device):
        tensors = self.tensors(device)
        peers = {"torch": lambda: functools.partial(self.in_torch, *tensors)}
        if self.kernel not in ("Linear", "Polynomial"):
            peers["torch.cdist"] = lambda: functools.partial(self.in_torch, *tensors, cdist=True)
        if (
            device == "cpu"
            and self.operation in ("matrix", "symmetric")
            and self.batch == 1
            and self.dtype != "bfloat16"
            and self.kernel in ("Gaussian", "Linear")
        ):
            peers["scikit-learn"] = lambda: functools.partial(self.in_scikit_learn, *tensors[:2])
        if (self.operation, self.kernel) == ("matrix", "Linear"):
            left, right = (z.squeeze(0) for z in tensors[:2])
            peers["torch.matmul"] = lambda: lambda: left @ right.mT
            if device == "cpu" and self.dtype != "bfloat16":
                x, y = (z.numpy() for z in tensors[:2])
                peers["NumPy"] = lambda: lambda: x @ y.mT
        return Contest(
            functools.partial(self.ours, *(z.numpy() if self.numpy else z for z in tensors)),
            verify := self.verifier(tensors),
            peers,
            verify_peer=functools.partial(verify, slack=10),
        )


def BESIDE(device):
    n, long = (16_384, 4_000_000) if device == "cuda" else (2048, 200_000)
    cases = {
        "deep": Case(n, n, 1024),
        "float64": Case(n, n, 64, dtype="float64"),
        "bfloat16": Case(n, n, 64, dtype="bfloat16"),
        "odd": Case(n - 47, n + 1009, 37, 5, kernel="Matern"),
        "tall": Case(long, 10, 32),
        "wide": Case(10, long, 32),
        "small": Case(100, 100, 8),
        "batch-2": Case(n, n, 16, batch=2, kernel="Laplacian"),
        "batch-64": Case(n // 8, n // 8, 64, batch=64),
        "transposed": Case(n, n, 128, 8, transposed=True),
        "polynomial": Case(n, n, 256, kernel="Polynomial"),
        "normal": Case(4 * n, n // 2, 32, operation="normal"),
        "matrix": Case(n, n, 64, operation="matrix"),
        "matrix-symmetric": Case(n, n, 256, operation="symmetric"),
        "matrix-linear": Case(n, n, 256, operation="matrix", kernel="Linear"),
        "few-points": Case(100, 100, 20_000),
        "few-points-matrix": Case(500, 500, 20_000, operation="matrix"),
        "few-points-linear": Case(200, 200, 50_000, operation="matrix", kernel="Linear"),
        "few-points-float64": Case(300, 300, 20_000, operation="symmetric", dtype="float64"),
        "thin-linear": Case(10, 8000, 4096, operation="matrix", kernel="Linear"),
    }
    half = functools.partial(Case, operation="matrix", kernel="Linear", dtype="bfloat16")
    if device == "cpu":
        linear = functools.partial(Case, operation="matrix", kernel="Linear")
        cases |= {
            "narrow-linear": linear(1000, 32, 128),
            "shallow-linear": linear(1000, 1000, 16),
            "one-column": linear(10_000, 1, 100),
            "one-column-transposed": linear(1000, 1, 4000, transposed=True),
            "few-points-linear-transposed": linear(30, 30, 4000, transposed=True),
            "thin-linear-transposed": linear(10, 8000, 4096, transposed=True),
            "few-points-transposed": Case(100, 100, 5000, transposed=True),
            "few-points-odd": Case(300, 200, 2000, operation="matrix"),
            "few-features-matrix": Case(2000, 2000, 3, operation="matrix"),
            "few-points-polynomial": Case(100, 100, 5000, operation="matrix", kernel="Polynomial"),
            "matrix-linear-transposed": linear(1000, 1000, 256, transposed=True),
            "thin-polynomial": Case(4, 3000, 12, operation="matrix", kernel="Polynomial"),
            "short-linear-transposed": linear(96, 700, 400, transposed=True),
            "narrow-matrix": Case(5000, 20, 20, operation="matrix"),
            "small-linear": linear(10, 118, 413, numpy=True),
            "small-linear-deep": linear(15, 4, 2584, dtype="float64", numpy=True),
            "small-linear-odd": linear(235, 50, 51, transposed=True, numpy=True),
            "small-linear-shallow": linear(
                423, 98, 7, dtype="float64", transposed=True, numpy=True
            ),
            "tiny-linear": linear(6, 4, 9),
            "tiny-linear-numpy": linear(6, 4, 9, numpy=True),
            "half-linear": half(2048, 2048, 256),
            "half-linear-shallow": half(1000, 1000, 64),
            "half-linear-few-points": half(200, 200, 5000),
            "half-linear-thin": half(10, 8000, 1024),
            "half-linear-batch": half(64, 64, 64, batch=32),
            "half-linear-small": half(16, 16, 16),
            "half-linear-float16": half(10_000, 1, 100, dtype="float16"),
            "small-polynomial": Case(20, 30, 8, operation="matrix", kernel="Polynomial"),
        }
    else:
        double, odd = functools.partial(Case, dtype="float64"), 8193
        cases |= {
            "float64-deep": double(4096, 4096, 2048),
            "float64-vectors": double(8192, 8192, 32, 256),
            "float64-matrix-linear": double(8192, 8192, 256, operation="matrix", kernel="Linear"),
            "float64-matrix-linear-deep": double(
                4096, 4096, 2048, operation="matrix", kernel="Linear"
            ),
            "float64-matrix-linear-shallow": double(
                8192, 8192, 32, operation="matrix", kernel="Linear"
            ),
            "float64-matrix-linear-medium": double(
                1500, 1500, 512, operation="matrix", kernel="Linear"
            ),
            "float64-normal": double(16_384, 4096, 256, operation="normal"),
            "float64-normal-vectors": double(16_384, 4096, 512, 16, operation="normal"),
            "float64-deep-vectors": double(8192, 8192, 256, 256),
            "matrix-linear-small": Case(1000, 1000, 64, operation="matrix", kernel="Linear"),
            "matrix-linear-medium": Case(2000, 2000, 128, operation="matrix", kernel="Linear"),
            "matrix-few-features": Case(odd, odd, 3, operation="matrix", kernel="Linear"),
            "few-points-batch": Case(100, 100, 20_000, batch=16),
            "few-points-bfloat16": Case(500, 500, 4096, operation="matrix", dtype="bfloat16"),
            "per-feature": Case(1000, 1000, 256, operation="matrix", per_feature=True),
            "float64-matrix-deep": double(1500, 1500, 4096, operation="matrix"),
            "float64-matrix-per-feature": double(
                1500, 1500, 4096, operation="matrix", per_feature=True
            ),
            "float64-matrix-odd": double(1801, 1799, 3001, operation="matrix"),
            "float64-matrix-linear-few-tiles": double(
                700, 700, 2048, operation="matrix", kernel="Linear"
            ),
            "float64-matrix-linear-oblong": double(
                928, 562, 2062, operation="matrix", kernel="Linear"
            ),
            "float64-matrix-linear-split": double(
                900, 900, 6000, operation="matrix", kernel="Linear", transposed=True
            ),
            "float64-matrix-medium": double(1000, 1000, 3000, operation="matrix"),
            "float64-matrix-ragged": double(1200, 1200, 12_000, operation="matrix"),
            "float64-matrix-linear-ragged": double(
                1200, 1200, 12_000, operation="matrix", kernel="Linear", transposed=True
            ),
            "float64-matrix-linear-small": double(
                432, 608, 650, operation="matrix", kernel="Linear"
            ),
            "float64-matrix-linear-few-features": double(
                7224, 7112, 24, operation="matrix", kernel="Linear"
            ),
            "matrix-linear-odd": Case(602, 928, 1230, operation="matrix", kernel="Linear"),
            "matrix-linear-shallow": Case(2312, 2408, 16, operation="matrix", kernel="Linear"),
            "float64-many-vectors": Case(4096, 4096, 16, 1024, dtype="float64"),
            "half-linear": half(4096, 4096, 4096),
            "half-linear-shallow": half(8192, 8192, 256),
            "half-linear-float16": half(4096, 4096, 1024, dtype="float16"),
            "half-linear-float16-thin": half(10, 8000, 4096, dtype="float16"),
            "matrix-linear-softmax": Case(
                4096, 4096, 1024, operation="matrix", kernel="Linear", softmax=True
            ),
            "half-linear-small": half(1000, 1000, 512),
            "half-linear-odd": half(3001, 2999, 1001),
            "half-linear-transposed": half(4096, 2048, 1024, transposed=True),
            "half-linear-batch": half(512, 512, 512, batch=32),
            "half-linear-thin": half(10, 8000, 4096),
            "half-linear-few-points": half(200, 200, 50_000),
            "half-linear-ragged": half(280, 14_288, 7760),
            "half-linear-float16-ragged": half(280, 14_288, 7760, dtype="float16"),
            "half-linear-float16-small": half(1000, 1000, 512, dtype="float16"),
            "half-linear-few-tiles": half(896, 88, 3168),
            "half-linear-small-odd": half(190, 402, 207),
            "half-linear-split": half(480, 2328, 11_936),
            "one-row": Case(1, 100_000, 768, operation="matrix", kernel="Linear"),
            "linear-deep": Case(4097, 4097, 2048, kernel="Linear"),
        }
    return [
        Row(f"kernel-{name}", str(case), device, 0.9, functools.partial(case.contest, device))
        for name, case in cases.items()
    ]
