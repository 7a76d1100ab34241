"""linear_scan in the real semiring, on standard normal gates and inputs."""

import functools
import importlib

import numpy as np

import xkern
from benchmarks.harness import Contest, Row
from benchmarks.rows_exp_matmul import to_numpy

EPS = 2.0**-23
SAMPLED_VALUES = 2**21


def inputs(shape, device, count=2):
    import torch

    generator = torch.Generator(device).manual_seed(0)
    return [torch.randn(shape, generator=generator, device=device) for _ in range(count)]


@functools.cache
def exact_scan():
    """Along the rows of float64 arrays: the states, and the E of the accuracy bound."""
    import numba

    @numba.njit
    def scan(gate, x):
        states, scales = np.empty_like(x), np.empty_like(x)
        for row in range(len(x)):
            state = size = scale = 0.0
            for t in range(x.shape[1]):
                state = gate[row, t] * state + x[row, t]
                size = abs(gate[row, t]) * size + abs(x[row, t])
                scale = abs(gate[row, t]) * scale + size
                states[row, t], scales[row, t] = state, scale
        return states, scales

    return scan


def sampled(x, axis):
    """Whole sequences from all over the batch, as rows of float64."""
    rows = np.moveaxis(to_numpy(x), axis, -1)
    count = rows[..., 0].size
    picks = np.linspace(0, count - 1, min(count, SAMPLED_VALUES // rows.shape[-1])).astype(int)
    return rows[np.unravel_index(picks, rows.shape[:-1])].astype(np.float64)


def assert_within(found, exact, bound):
    error = abs(found - exact)
    assert (error <= bound).all(), f"{np.nanmax(error / bound):.3g} of the bound"


def verifier(gate, x, axis, slack=1):
    exact, scale = exact_scan()(sampled(gate, axis), sampled(x, axis))
    return lambda result: assert_within(sampled(result, axis), exact, slack * 4 * EPS * scale)


def gradient_verifier(gate, x, cotangent, slack=1):
    """x's gradient is a scan in reverse, and the gate's is its product with the previous state."""
    gate, x, cotangent = (sampled(a, -1) for a in (gate, x, cotangent))
    before, before_scale = (np.pad(a[:, :-1], ((0, 0), (1, 0))) for a in exact_scan()(gate, x))
    flipped = (a[:, ::-1].copy() for a in (np.roll(gate, -1, 1), cotangent))
    of_x, scale = (a[:, ::-1] for a in exact_scan()(*flipped))

    def verify(gradients):
        found_gate, found_x = (sampled(a, -1) for a in gradients)
        assert_within(found_x, of_x, slack * 4 * EPS * scale)
        mixed = scale * abs(before) + abs(of_x) * before_scale + 4 * EPS * scale * before_scale
        assert_within(found_gate, of_x * before, slack * 4 * EPS * mixed)

    return verify


def torch_loop(gate, x, axis):
    import torch

    def call():
        state, states = 0, []
        for f, value in zip(gate.unbind(axis), x.unbind(axis), strict=True):
            state = f * state + value
            states.append(state)
        return torch.stack(states, axis)

    return call


def jax_scan(gate, x, axis):
    import jax
    import jax.numpy as jnp

    @jax.jit
    def scan(gate, x):
        steps = jnp.moveaxis(gate, axis, 0), jnp.moveaxis(x, axis, 0)
        start = jnp.zeros_like(steps[1][0])
        _, states = jax.lax.scan(lambda s, pair: (pair[0] * s + pair[1],) * 2, start, steps)
        return jnp.moveaxis(states, 0, axis)

    return functools.partial(
        scan, *(jax.device_put(a.numpy(), jax.devices("cpu")[0]) for a in (gate, x))
    )


def accelerated_scans(use):
    """Both kernels of accelerated-scan as peers, where `use(scan)` gives the call to time."""

    def setup(module):
        return use(importlib.import_module(f"accelerated_scan.{module}").scan)

    return {
        "accelerated-scan (Triton)": functools.partial(setup, "scalar"),
        "accelerated-scan (CUDA)": functools.partial(setup, "warp"),
    }


def forward_contest(shape, axis, device, against, backend=None):
    gate, x = inputs(shape, device)
    arrays = (gate, x) if device == "cuda" else (gate.numpy(), x.numpy())

    def ours(backend):
        keywords = {"backend": backend} if backend else {}
        return lambda: xkern.linear_scan(*arrays, axis=axis, **keywords)

    floor = {"gate * x": lambda: lambda: arrays[0] * arrays[1]}
    verify, moved = verifier(gate, x, axis), 3 * x.nbytes
    if against == "floor":
        return Contest(ours(backend), verify, floor, bytes_moved=moved)
    peers = {
        "loops": {
            "torch loop": functools.partial(torch_loop, gate, x, axis),
            "jax.lax.scan": functools.partial(jax_scan, gate, x, axis),
        },
        "kernels": accelerated_scans(lambda scan: lambda: scan(gate, x)),
        "cupy-rawkernel": {"cupy-rawkernel": lambda: ours("cupy-rawkernel")},
    }[against]
    return Contest(ours(backend), verify, peers, verifier(gate, x, axis, slack=10), floor, moved)


def training_contest(shape):
    import torch

    gate, x, cotangent = tensors = inputs(shape, "cuda", 3)
    leaves = gate.requires_grad_(), x.requires_grad_()

    def use(scan):
        return lambda: torch.autograd.grad(scan(*leaves), leaves, cotangent)

    return Contest(
        use(functools.partial(xkern.linear_scan, axis=-1)),
        gradient_verifier(*tensors),
        accelerated_scans(use),
        gradient_verifier(*tensors, slack=10),
        bytes_moved=8 * x.nbytes,
    )


def row(name, shape, axis, target, against, backend=None):
    device = "cuda" if name.startswith("G") else "cpu"
    case = f"linear_scan {shape}, axis {axis}" + (f", on {backend}" if backend else "")
    build = functools.partial(forward_contest, shape, axis, device, against, backend)
    return Row(name, case, device, target, build, SLOW)


SLOW = ("accelerated-scan (CUDA)",)
WIDE = (8, 1536, 4096)
ROWS = [
    row("C8", (8, 2048, 512), 1, 6, "loops"),
    row("G12", WIDE, 2, 1, "kernels"),
    *(row(f"G12-axis{axis}", WIDE, axis, 1 / 1.25, "floor") for axis in range(3)),
    Row(
        "G12-backward",
        f"linear_scan {WIDE}, axis 2, forward and backward",
        "cuda",
        1,
        functools.partial(training_contest, WIDE),
        SLOW,
    ),
    row("G12-numba-cuda", WIDE, 2, 0.5, "cupy-rawkernel", backend="numba-cuda"),
    row("G13", (1, 16, 2**20), 2, 4, "kernels"),
]
