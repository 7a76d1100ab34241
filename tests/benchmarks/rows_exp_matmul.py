"""exp_matmul with one `a` for the batch. Shapes are (batch, n, m)."""

import functools
import math

import numpy as np

import xkern
from benchmarks.harness import Contest, Row


def inputs(shape, device, wide=False, dtype="float32", layout="shared"):
    """Torch tensors a, c, d and u. If `wide`, exponents span 10⁴ and each row's largest is 0."""
    import torch

    batch, n, m = shape
    keywords = {"generator": torch.Generator(device).manual_seed(0), "device": device}
    shapes = [shape if layout == "per-problem" else (n, m), (batch, m), (batch, n), (batch, m)]
    a, c, d, u = (torch.randn(s, **keywords) for s in shapes)
    if wide:
        a, c = (1e4 * torch.rand(x.shape, **keywords) for x in (a, c))
        d = torch.stack([-(row - a).amax(-1) for row in c])
    if layout == "transposed":
        a = a.T.contiguous().T
    return tuple(x.to(getattr(torch, dtype)) for x in (a, c, d, u))


def formula(xp, a, c, d, u):
    return (xp.exp(-a + c[:, None, :] + d[:, :, None]) * u[:, None, :]).sum(-1)


def to_numpy(x):
    if hasattr(x, "copy_to_host"):
        return x.copy_to_host()
    if hasattr(x, "get"):
        return x.get()
    return x.detach().cpu().numpy() if hasattr(x, "cpu") else np.asarray(x)


def verifier(tensors, slack=1):
    """Checks 16 whole problems of the batch against float64, by the accuracy bound."""
    import torch

    a, c, d, u = tensors
    a = a.expand(len(c), *a.shape[-2:])
    eps, rounding = min(torch.finfo(a.dtype).eps, 2.0**-23), torch.finfo(a.dtype).eps / 2

    def verify(result):
        result = torch.tensor(to_numpy(result), device=a.device)
        for b in np.unique(np.linspace(0, len(c) - 1, 16).astype(int)):
            for rows in torch.arange(d.shape[1], device=a.device).split(1 + 2**22 // c.shape[1]):
                parts = -a[b, rows].double(), c[b].double(), d[b, rows, None].double()
                terms = sum(parts).exp() * u[b]
                bound = 8 * eps * (terms.abs() * (8 + sum(map(abs, parts)))).sum(-1)
                bound += rounding * terms.sum(-1).abs()
                got, exact = result[b, rows], terms.sum(-1)
                # A float16 result may rightly overflow.
                error = (got - exact).abs().masked_fill(got == exact.to(got.dtype), 0)
                assert (error <= slack * bound).all(), f"{(error / bound).max():.3g} of the bound"

    return verify


def torch_compile(tensors):
    import torch

    torch.compiler.reset()
    compiled = torch.compile(lambda *args: formula(torch, *args), dynamic=False)
    return lambda: compiled(*tensors)


def jax_jit(tensors):
    import jax

    device = jax.devices(tensors[0].device.type)[0]
    with jax.enable_x64():
        arrays = [jax.device_put(to_numpy(x), device) for x in tensors]
    compiled = jax.jit(functools.partial(formula, jax.numpy))
    return functools.partial(
        jax.enable_x64()(compiled) if arrays[0].itemsize == 8 else compiled, *arrays
    )


def numba_loop(tensors):
    import numba

    @numba.njit(parallel=True, fastmath=True)
    def loop(a, c, d, u):
        out = np.empty_like(d)
        for output in numba.prange(d.size):
            b, n = output // d.shape[1], output % d.shape[1]
            total = np.float32(0)
            for m in range(a.shape[1]):
                total += math.exp(-a[n, m] + c[b, m] + d[b, n]) * u[b, m]
            out[b, n] = total
        return out

    return functools.partial(loop, *map(to_numpy, tensors))


def numba_thread_per_output(tensors):
    from xkern_numba_cuda._numba import cuda

    @cuda.jit
    def kernel(a, c, d, u, out):
        n, b = cuda.grid(2)
        if b < out.shape[0] and n < out.shape[1]:
            total = np.float32(0)
            for m in range(a.shape[1]):
                total += math.exp(-a[n, m] + c[b, m] + d[b, n]) * u[b, m]
            out[b, n] = total

    arrays = [cuda.as_cuda_array(x) for x in tensors]
    out = cuda.device_array_like(arrays[2])
    grid = (-(-out.shape[1] // 16), -(-out.shape[0] // 16))

    def call():
        kernel[grid, (16, 16)](*arrays, out)
        return out

    return call


def contest(shape, device, wide=False, backend=None):
    tensors = inputs(shape, device, wide)
    arrays = tensors if device == "cuda" else [x.numpy() for x in tensors]
    keywords = {"backend": backend} if backend else {}
    if backend:
        peers = {"Numba kernel": numba_thread_per_output}
    elif device == "cuda":
        peers = {"torch.compile": torch_compile, "jax.jit": jax_jit}
    else:
        peers = {"torch.compile": torch_compile, "jax.jit": jax_jit, "Numba loop": numba_loop}
    return Contest(
        lambda: xkern.exp_matmul(*arrays, **keywords),
        verifier(tensors),
        {name: functools.partial(peer, tensors) for name, peer in peers.items()},
        verify_peer=verifier(tensors, slack=10),
    )


def cublas_contest(shape):
    """Against one float32 product of the same size, which takes no exponential at all."""
    tensors = a, c, _, _ = inputs(shape, "cuda")
    peers = {"float32 cuBLAS": lambda: lambda: c @ a.T}
    return Contest(lambda: xkern.exp_matmul(*tensors), verifier(tensors), peers)


def beside_contest(shape, device, library="torch", **kind):
    tensors = arrays = inputs(shape, device, **kind)
    if device == "cpu":
        arrays = [x.numpy() for x in tensors]
    elif library == "cupy":
        import cupy

        arrays = [cupy.from_dlpack(x) for x in tensors]
    peers = {"torch.compile": torch_compile, "jax.jit": jax_jit}
    return Contest(
        lambda: xkern.exp_matmul(*arrays),
        verifier(tensors),
        {name: functools.partial(peer, tensors) for name, peer in peers.items()},
        verify_peer=verifier(tensors, slack=10),
    )


def tiny_contest():
    tensors = inputs((1, 4, 4), "cpu")
    arrays = [x.numpy() for x in tensors]
    peers = {"NumPy": lambda: lambda: formula(np, *arrays)}
    return Contest(lambda: xkern.exp_matmul(*arrays), verifier(tensors), peers)


def row(name, shape, target, wide=False, backend=None):
    device = "cuda" if name.startswith("G") else "cpu"
    case = f"exp_matmul {shape}" + ", wide" * wide + (f", on {backend}" if backend else "")
    build = functools.partial(contest, shape, device, wide, backend)
    return Row(name, case, device, target, build, slow_peers=("jax.jit", "Numba loop"))


ROWS = [
    row("C1", (256, 2048, 2048), 12),
    row("C2", (100, 200, 300), 4),
    row("C3", (1, 8192, 8192), 1.2),
    row("C4", (256, 2048, 2048), 4, wide=True),
    Row("C-tiny", "exp_matmul (1, 4, 4)", "cpu", 0.333, tiny_contest),
    row("G1", (1024, 4096, 4096), 15),
    row("G1-numba-cuda", (1024, 4096, 4096), 15, backend="numba-cuda"),
    Row(
        "G1-cublas",
        "G1, against a bare matrix product",
        "cuda",
        1.5,
        functools.partial(cublas_contest, (1024, 4096, 4096)),
    ),
    row("G2", (100, 200, 300), 1.1),
    row("G3", (1, 16384, 16384), 1),
    row("G4", (1024, 4096, 4096), 2, wide=True),
]


def BESIDE(device):
    n, many = (8192, 16) if device == "cuda" else (2048, 1)
    cases = {
        **{f"batch-{batch}": ((batch, n, n), {}) for batch in (2, 4, 8, 64)},
        "odd": ((7, 301 * many, 1013), {}),
        "tall": ((1, 1_000_000 * many, 3), {}),
        "flat": ((1, 3, 1_000_000 * many), {}),
        "many-tiny": ((100_000 * many, 4, 4), {}),
        "per-problem": ((16 * many, 512, 512), {"layout": "per-problem"}),
        "per-problem-small": ((10_000 * many, 16, 16), {"layout": "per-problem"}),
        "per-problem-tiny": ((100_000 * many, 4, 4), {"layout": "per-problem"}),
        "transposed": ((1, n, n), {"layout": "transposed"}),
        "wide": ((4, n, n), {"wide": True}),
        "float64": ((1, n, n), {"dtype": "float64"}),
        "float16": ((1, n, n), {"dtype": "float16"}),
    }
    if device == "cuda":
        cases["cupy"] = (100, 200, 300), {"library": "cupy"}
    return [
        Row(
            f"exp-{name}",
            ", ".join([f"exp_matmul {shape}", *(k if v is True else v for k, v in kind.items())]),
            device,
            0.9,
            functools.partial(beside_contest, shape, device, **kind),
        )
        for name, (shape, kind) in cases.items()
    ]
