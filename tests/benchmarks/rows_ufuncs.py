"""User functions against the same Python under Numba's own decorators."""

import functools

import numpy as np

import xkern
from benchmarks.harness import Contest, Row

SCALAR = ["float32(float32, float32)"]
ROWS_OF = ["void(float32[:], float32[:], float32[:])"]
LAYOUT = "(n),(n)->()"
EPS = 2.0**-23


def add(x, y):
    return x + y


def dot(x, y, out):
    total = np.float32(0)
    for i in range(x.shape[0]):
        total += x[i] * y[i]
    out[0] = total


def inputs(shape, device):
    """Two torch tensors, and the same as the arrays that xkern gets."""
    import torch

    generator = torch.Generator(device).manual_seed(0)
    tensors = [torch.randn(shape, generator=generator, device=device) for _ in range(2)]
    return tensors, tensors if device == "cuda" else [x.numpy() for x in tensors]


def verifier(exact, allowed):
    import torch

    def verify(result):
        error = (torch.as_tensor(result, device=exact.device) - exact).abs()
        assert (error <= allowed).all(), f"{(error / allowed).max():.3g} of the bound"

    return verify


def peers(setup, device):
    """On the CPU, Numba's serial target is sometimes the faster one."""
    targets = ["cuda"] if device == "cuda" else ["parallel", "cpu"]
    return {f"Numba {target}": functools.partial(setup, target) for target in targets}


def numba_call(decorator, declaration, function, arrays, result_like, target):
    """On the GPU, Numba gets its result's memory beforehand, as torch's allocator has it ready."""
    import numba

    if target != "cuda":
        compiled = getattr(numba, decorator)(*declaration, target=target)(function)
        return functools.partial(compiled, *arrays)
    from xkern_numba_cuda._numba import cuda

    compiled = getattr(numba, decorator)(*declaration, target="cuda")(function)
    *views, out = (cuda.as_cuda_array(x, sync=False) for x in (*arrays, result_like.clone()))
    return functools.partial(compiled, *views, out=out)


def add_contest(count, device):
    (x, y), arrays = inputs(count, device)
    ours, exact = xkern.vectorize(SCALAR)(add), x + y
    verify = verifier(exact, 0)
    peer = functools.partial(numba_call, "vectorize", (SCALAR,), add, arrays, exact)
    floors = {"torch" if device == "cuda" else "NumPy": lambda: lambda: arrays[0] + arrays[1]}
    return Contest(lambda: ours(*arrays), verify, peers(peer, device), verify, floors, 12 * count)


def dot_contest(count, device):
    (x, y), arrays = inputs((count // 16, 16), device)
    ours, terms = xkern.guvectorize(ROWS_OF, LAYOUT)(dot), x.double() * y
    verify = verifier(terms.sum(1), 16 * EPS * terms.abs().sum(1))
    peer = functools.partial(numba_call, "guvectorize", (ROWS_OF, LAYOUT), dot, arrays, x[:, 0])
    return Contest(lambda: ours(*arrays), verify, peers(peer, device), verify, {}, 33 * count // 4)


def reduce_contest(count, device):
    (x, _), (array, _) = inputs(count, device)
    ours = xkern.vectorize(SCALAR, identity=0)(add)
    verify = verifier(x.double().sum(), 64 * EPS * x.double().norm())

    def peer(target):
        import numba

        if device == "cpu":
            compiled = numba.vectorize(SCALAR, target=target, identity=0)(add)
            return lambda: compiled.reduce(array)
        from xkern_numba_cuda._numba import cuda

        # Numba's reduction overwrites its input, so it gets a copy of its own.
        compiled = numba.vectorize(SCALAR, target="cuda")(add)
        return functools.partial(compiled.reduce, cuda.as_cuda_array(x.clone(), sync=False))

    floors = {"torch" if device == "cuda" else "NumPy": lambda: array.sum}
    return Contest(lambda: ours.reduce(array), verify, peers(peer, device), None, floors, 4 * count)


def rows(name, device, power, targets):
    cases = [
        ("ufunc", "add ufunc", add_contest),
        ("reduce", "reduce of the add ufunc", reduce_contest),
        ("gufunc", "gufunc dot of 16", dot_contest),
    ]
    for (suffix, case, contest), target in zip(cases, targets, strict=True):
        build = functools.partial(contest, 2**power, device)
        yield Row(f"{name}-{suffix}", f"{case} on 2^{power} values", device, target, build)


ROWS = [*rows("C9", "cpu", 25, (1, 1, 1)), *rows("G14", "cuda", 27, (1.2, 20, 1.2))]
